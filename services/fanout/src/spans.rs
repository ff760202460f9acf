//! Which trace each write belongs to, how many clusters it shows, and how long the rollout took.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Instant;

use serde::Deserialize;
use tracing::Span;
use windrose_api::cluster::Placement;
use windrose_api::work::{PLACEMENT_ROLLED_OUT, rollout_reason};
use windrose_controller::{Change, Key};
use windrose_hub_cache::{PlacementState, ReplicaSet};
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, record_failure};

use crate::cache::Cache;
use crate::decide::{Action, Decision, Write};
use crate::snapshot::Snapshot;

/// Clusters whose spans are recorded for one change. Jaeger cannot show many more.
const TRACED_CLUSTERS: u32 = 100;

static DURATIONS: LazyLock<Durations<[(&str, &str); 1]>> = LazyLock::new(|| {
    metrics::register_durations(
        "rollout_duration_seconds",
        "From a rollout's first write until it was complete",
    )
});

/// A placement, with the span in which its selection last changed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Placement")]
pub(crate) struct Scheduled(PlacementState, Option<TraceParent>);

impl From<Placement> for Scheduled {
    fn from(placement: Placement) -> Self {
        let stamp = placement.status.as_ref().and_then(|status| status.traceparent.as_deref());
        let trace =
            stamp.zip(placement.metadata.generation).and_then(|(stamp, of)| TraceParent::from_stamp(stamp, of));
        Self(placement.into(), trace)
    }
}

/// By placement, the span in which its selection last changed.
#[derive(Default)]
pub(crate) struct Schedulings(HashMap<Key, TraceParent>);

impl Schedulings {
    /// Stores the placement's trace context, and returns the event without it.
    pub(crate) fn note(&mut self, change: Change<Scheduled>) -> Change<PlacementState> {
        match change {
            Change::Seen(key, Scheduled(state, trace)) => {
                self.0.extend(trace.map(|trace| (key.clone(), trace)));
                Change::Seen(key, state)
            }
            Change::Gone(key) => {
                self.0.remove(&key);
                Change::Gone(key)
            }
            Change::Unreadable(key, why) => Change::Unreadable(key, why),
            Change::Synced => Change::Synced,
            Change::Interrupted(error) => Change::Interrupted(error),
        }
    }

    fn of(&self, Snapshot { key, set: replica_set, .. }: &Snapshot) -> Vec<TraceParent> {
        let keys = replica_set.placements.iter().map(|placement| Key::new(key.namespace.clone(), placement.name.as_str()));
        keys.filter_map(|key| self.0.get(&key).copied()).collect()
    }
}

/// The tracing state of one generation of a replica set.
///
/// Until the rollout has ended, every write belongs to the generation's trace. From then on, each new selection begins
/// a [`TraceSegment`] in the trace of the scheduling that made it.
#[derive(Debug, Default)]
pub(crate) struct Story {
    schedulings: Vec<TraceParent>,
    has_ended: bool,
    chapter: Chapter,
}

/// The writes that have one cause: the change to the spec, or a later rescheduling.
#[derive(Debug, Default)]
struct Chapter {
    rescheduling: Option<TraceParent>,
    /// Past [`TRACED_CLUSTERS`] a reconcile has no recorded span, so failures become children of the last one that had.
    last_pass: Option<TraceParent>,
    clusters: u32,
    began: Option<Instant>,
}

impl Story {
    fn follow(&mut self, scheduling_traces: Vec<TraceParent>) {
        let new = scheduling_traces.iter().find(|trace| !self.schedulings.contains(trace));
        if self.has_ended && new.is_some() {
            self.chapter = Chapter { rescheduling: new.copied(), ..Chapter::default() };
        }
        self.schedulings = scheduling_traces;
    }

    /// Records a reconcile that has nothing to write.
    fn rest(&mut self, reason: &str) {
        self.has_ended |=
            [rollout_reason::COMPLETE, rollout_reason::FAILED, rollout_reason::ABORTED].contains(&reason);
        if let Some(began) = self.chapter.began.take_if(|_| reason == rollout_reason::COMPLETE) {
            let cause = if self.chapter.rescheduling.is_some() { "rescheduling" } else { "change" };
            DURATIONS.get_or_create(&[("cause", cause)]).observe(began.elapsed().as_secs_f64());
        }
    }

    fn open_pass(&mut self, snapshot: &Snapshot, actions: &[Action]) -> Span {
        let segment = &mut self.chapter;
        let generation = snapshot.set.trace;
        let cause = segment.rescheduling.unwrap_or(generation);
        if segment.clusters >= TRACED_CLUSTERS {
            return cause.sampled(false).adopt(tracing::info_span!("reconcile"));
        }
        let span = cause.adopt(pass_span(snapshot, actions));
        self.schedulings.iter().chain([&generation]).for_each(|other| other.link_from(&span));
        if segment.clusters == 0 {
            segment.began.get_or_insert_with(Instant::now);
        }
        segment.last_pass = TraceParent::of(&span);
        span
    }

    pub(crate) fn open_write(&mut self, action: &Action) -> WriteSpan {
        let Chapter { last_pass: reconcile, clusters, .. } = &mut self.chapter;
        *clusters = clusters.saturating_add(1);
        let (span, stamp) = match reconcile.map(|parent| parent.sampled(parent.is_sampled() && *clusters <= TRACED_CLUSTERS)) {
            None => (Span::none(), None),
            Some(reconcile) if reconcile.is_sampled() => {
                let span = reconcile.adopt(write_span(action));
                (span.clone(), TraceParent::of(&span))
            }
            Some(reconcile) => (reconcile.adopt(tracing::info_span!("write")), Some(reconcile)),
        };
        WriteSpan { span, stamp }
    }
}

/// The span of one write to a work.
pub(crate) struct WriteSpan {
    pub span: Span,
    /// The trace context to store on the work, for its agent to continue.
    pub stamp: Option<TraceParent>,
}

impl WriteSpan {
    /// Records the failure even past [`TRACED_CLUSTERS`], and returns the span that shows it.
    pub(crate) fn fail(self, action: &Action, refusal: &str) -> Span {
        let unrecorded = self.stamp.filter(|parent| !parent.is_sampled());
        let span = unrecorded.map_or(self.span, |reconcile| reconcile.sampled(true).adopt(write_span(action)));
        record_failure(&span, refusal);
        span
    }
}

/// Must be called with every decision. Only a decision that writes works gets a span.
pub(crate) fn of_pass(cache: &mut Cache, snapshot: &Snapshot, decision: &Decision) -> Span {
    let trace = &mut cache.ledgers.entry(snapshot.key.clone()).or_default().story;
    trace.follow(cache.schedulings.of(snapshot));
    if decision.actions.is_empty() {
        let rolled_out = decision.status.conditions.current(PLACEMENT_ROLLED_OUT, snapshot.set.generation);
        trace.rest(rolled_out.map_or("", |condition| &condition.reason));
        return Span::none();
    }
    trace.open_pass(snapshot, &decision.actions)
}

/// Keep the span alive but do not enter it, or each of the deletions would get a span.
pub(crate) fn of_teardown(key: &Key, replica_set: &ReplicaSet, works: usize) -> Span {
    if works == 0 {
        return Span::none();
    }
    replica_set.trace.adopt(tracing::info_span!(
        "teardown",
        otel.name = "tear down ManifestWorkReplicaSet",
        k8s.namespace.name = %key.namespace,
        windrose.name = %key.name,
        windrose.clusters.removed = works as i64,
    ))
}

fn pass_span(Snapshot { key, set: replica_set, targets, .. }: &Snapshot, actions: &[Action]) -> Span {
    let count =
        |wanted: fn(&Write) -> bool| actions.iter().filter(|action| wanted(&action.change)).count() as i64;
    let selected: usize = (0..targets.0.len()).map(|position| targets.count_paced_by(position)).sum();
    let verb = if replica_set.aborted_to().is_some() { "roll back" } else { "reconcile" };
    tracing::info_span!(
        "reconcile",
        otel.name = format!("{verb} ManifestWorkReplicaSet"),
        k8s.namespace.name = %key.namespace,
        windrose.name = %key.name,
        windrose.generation = replica_set.generation,
        windrose.abort_cause = replica_set.aborted_to().and(replica_set.status.abort_cause.as_deref()),
        windrose.clusters.selected = selected as i64,
        windrose.clusters.started = count(|change| matches!(change, Write::Create { .. } | Write::Update { .. })),
        windrose.clusters.removed = count(|change| matches!(change, Write::Delete { .. })),
    )
}

fn write_span(Action { work: Key { namespace: cluster, name }, change, .. }: &Action) -> Span {
    let verb = match change {
        Write::Create { .. } => "create",
        Write::Update { .. } => "update",
        Write::Relabel { .. } => "relabel",
        Write::Delete { .. } => "delete",
    };
    tracing::info_span!(
        "write",
        otel.name = format!("{cluster}: {verb} ManifestWork"),
        otel.kind = "client",
        k8s.cluster.name = %cluster,
        windrose.work = %name,
    )
}
