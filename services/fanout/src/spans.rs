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
            stamp.zip(placement.metadata.generation).and_then(|(it, of)| TraceParent::from_stamp(it, of));
        Self(placement.into(), trace)
    }
}

/// Where each placement's selection was made.
#[derive(Default)]
pub(crate) struct Schedulings(HashMap<Key, TraceParent>);

impl Schedulings {
    /// Keeps the trace, and passes the rest of the change on.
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

    fn of(&self, Snapshot { key, set, .. }: &Snapshot) -> Vec<TraceParent> {
        let keys = set.placements.iter().map(|it| Key::new(key.namespace.clone(), it.name.as_str()));
        keys.filter_map(|key| self.0.get(&key).copied()).collect()
    }
}

/// One generation of a replica set, as traces tell it.
///
/// Until its rollout has ended, every write belongs to the trace of the generation. From then on, each
/// new selection begins a chapter in the trace of the scheduling that made it.
#[derive(Debug, Default)]
pub(crate) struct Story {
    schedulings: Vec<TraceParent>,
    has_ended: bool,
    chapter: Chapter,
}

#[derive(Debug, Default)]
struct Chapter {
    rescheduling: Option<TraceParent>,
    /// Past the cap a pass has no span, and failures hang from the last one that had.
    last_pass: Option<TraceParent>,
    clusters: u32,
    began: Option<Instant>,
}

impl Story {
    fn follow(&mut self, schedulings: Vec<TraceParent>) {
        let new = schedulings.iter().find(|it| !self.schedulings.contains(it));
        if self.has_ended && new.is_some() {
            self.chapter = Chapter { rescheduling: new.copied(), ..Chapter::default() };
        }
        self.schedulings = schedulings;
    }

    /// Notes a pass that has nothing to write.
    fn rest(&mut self, reason: &str) {
        self.has_ended |=
            [rollout_reason::COMPLETE, rollout_reason::FAILED, rollout_reason::ABORTED].contains(&reason);
        if let Some(began) = self.chapter.began.take_if(|_| reason == rollout_reason::COMPLETE) {
            let cause = if self.chapter.rescheduling.is_some() { "rescheduling" } else { "change" };
            DURATIONS.get_or_create(&[("cause", cause)]).observe(began.elapsed().as_secs_f64());
        }
    }

    fn open_pass(&mut self, snapshot: &Snapshot, actions: &[Action]) -> Span {
        let chapter = &mut self.chapter;
        let generation = snapshot.set.trace;
        let cause = chapter.rescheduling.unwrap_or(generation);
        if chapter.clusters >= TRACED_CLUSTERS {
            return cause.sampled(false).adopt(tracing::info_span!("reconcile"));
        }
        let span = cause.adopt(pass_span(snapshot, actions));
        self.schedulings.iter().chain([&generation]).for_each(|other| other.link_from(&span));
        if chapter.clusters == 0 {
            chapter.began.get_or_insert_with(Instant::now);
        }
        chapter.last_pass = TraceParent::of(&span);
        span
    }

    pub(crate) fn open_write(&mut self, action: &Action) -> WriteSpan {
        let Chapter { last_pass: pass, clusters, .. } = &mut self.chapter;
        *clusters = clusters.saturating_add(1);
        let (span, stamp) = match pass.map(|it| it.sampled(it.is_sampled() && *clusters <= TRACED_CLUSTERS)) {
            None => (Span::none(), None),
            Some(pass) if pass.is_sampled() => {
                let span = pass.adopt(write_span(action));
                (span.clone(), TraceParent::of(&span))
            }
            Some(pass) => (pass.adopt(tracing::info_span!("write")), Some(pass)),
        };
        WriteSpan { span, stamp }
    }
}

/// The place of one write in its trace.
pub(crate) struct WriteSpan {
    pub span: Span,
    /// For the work to carry.
    pub stamp: Option<TraceParent>,
}

impl WriteSpan {
    /// Records the failure even past the cap, and returns the span that shows it.
    pub(crate) fn fail(self, action: &Action, refusal: &str) -> Span {
        let unrecorded = self.stamp.filter(|it| !it.is_sampled());
        let span = unrecorded.map_or(self.span, |pass| pass.sampled(true).adopt(write_span(action)));
        record_failure(&span, refusal);
        span
    }
}

/// To be called with every decision. Only one that writes works is worth a span.
pub(crate) fn of_pass(cache: &mut Cache, snapshot: &Snapshot, decision: &Decision) -> Span {
    let story = &mut cache.ledgers.entry(snapshot.key.clone()).or_default().story;
    story.follow(cache.schedulings.of(snapshot));
    if decision.actions.is_empty() {
        let verdict = decision.status.conditions.current(PLACEMENT_ROLLED_OUT, snapshot.set.generation);
        story.rest(verdict.map_or("", |it| &it.reason));
        return Span::none();
    }
    story.open_pass(snapshot, &decision.actions)
}

/// To be held and not entered, or each of the deletions would get a span.
pub(crate) fn of_teardown(key: &Key, set: &ReplicaSet, works: usize) -> Span {
    if works == 0 {
        return Span::none();
    }
    set.trace.adopt(tracing::info_span!(
        "teardown",
        otel.name = "tear down ManifestWorkReplicaSet",
        k8s.namespace.name = %key.namespace,
        windrose.name = %key.name,
        windrose.clusters.removed = works as i64,
    ))
}

fn pass_span(Snapshot { key, set, targets, .. }: &Snapshot, actions: &[Action]) -> Span {
    let count =
        |wanted: fn(&Write) -> bool| actions.iter().filter(|action| wanted(&action.change)).count() as i64;
    let selected: usize = (0..targets.0.len()).map(|it| targets.count_paced_by(it)).sum();
    let verb = if set.aborted_to().is_some() { "roll back" } else { "reconcile" };
    tracing::info_span!(
        "reconcile",
        otel.name = format!("{verb} ManifestWorkReplicaSet"),
        k8s.namespace.name = %key.namespace,
        windrose.name = %key.name,
        windrose.generation = set.generation,
        windrose.abort_cause = set.aborted_to().and(set.status.abort_cause.as_deref()),
        windrose.clusters.selected = selected as i64,
        windrose.clusters.started = count(|it| matches!(it, Write::Create { .. } | Write::Update { .. })),
        windrose.clusters.removed = count(|it| matches!(it, Write::Delete { .. })),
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
