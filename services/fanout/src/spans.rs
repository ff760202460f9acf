//! Which trace each write belongs to, how many clusters it shows, and how long the rollout took.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Instant;

use serde::Deserialize;
use tracing::Span;
use windrose_api::cluster::Placement;
use windrose_api::work::RolloutPhase;
use windrose_controller::{Key, WatchEvent};
use windrose_hub_cache::{CachedReplicaSet, PlacementState};
use windrose_telemetry::metrics::{self, Durations};
use windrose_telemetry::{TraceParent, record_failure};
use windrose_work_store::{WorkChange, WorkWrite, WriteAttempt};

use crate::cache::Cache;
use crate::decide::ReconcileDecision;
use crate::decide::snapshot::Snapshot;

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
pub(crate) struct TracedPlacement(PlacementState, Option<TraceParent>);

impl From<Placement> for TracedPlacement {
    fn from(placement: Placement) -> Self {
        let stamp = placement.status.as_ref().and_then(|status| status.traceparent.as_deref());
        let trace = stamp
            .zip(placement.metadata.generation)
            .and_then(|(stamp, of)| TraceParent::from_stamp(stamp, of));
        Self(placement.into(), trace)
    }
}

/// By placement, the span in which its selection last changed.
#[derive(Default)]
pub(crate) struct SchedulingTraces(HashMap<Key, TraceParent>);

impl SchedulingTraces {
    /// Stores the placement's trace context, and returns the event without it.
    pub(crate) fn record(&mut self, change: WatchEvent<TracedPlacement>) -> WatchEvent<PlacementState> {
        match change {
            WatchEvent::Seen(key, TracedPlacement(state, trace)) => {
                self.0.extend(trace.map(|trace| (key.clone(), trace)));
                WatchEvent::Seen(key, state)
            }
            WatchEvent::Gone(key) => {
                self.0.remove(&key);
                WatchEvent::Gone(key)
            }
            WatchEvent::Unreadable(key, why) => WatchEvent::Unreadable(key, why),
            WatchEvent::Synced => WatchEvent::Synced,
            WatchEvent::Interrupted(error) => WatchEvent::Interrupted(error),
        }
    }

    fn of(&self, Snapshot { key, replica_set, .. }: &Snapshot) -> Vec<TraceParent> {
        let keys = replica_set
            .placements
            .iter()
            .map(|placement| Key::new(key.namespace.clone(), placement.name.as_str()));
        keys.filter_map(|key| self.0.get(&key).copied()).collect()
    }
}

/// The tracing state of one generation of a replica set.
///
/// Until the rollout has ended, every write belongs to the generation's trace. From then on, each new selection begins
/// a [`TraceSegment`] in the trace of the scheduling that made it.
#[derive(Debug, Default)]
pub(crate) struct GenerationTrace {
    scheduling_traces: Vec<TraceParent>,
    has_ended: bool,
    segment: TraceSegment,
}

/// The writes that have one cause: the change to the spec, or a later rescheduling.
#[derive(Debug, Default)]
struct TraceSegment {
    rescheduling: Option<TraceParent>,
    /// Past [`TRACED_CLUSTERS`] a reconcile has no recorded span, so failures become children of the last one that had.
    last_reconcile: Option<TraceParent>,
    clusters: u32,
    began: Option<Instant>,
}

impl GenerationTrace {
    fn observe_scheduling(&mut self, scheduling_traces: Vec<TraceParent>) {
        let new = scheduling_traces.iter().find(|trace| !self.scheduling_traces.contains(trace));
        if self.has_ended && new.is_some() {
            self.segment = TraceSegment { rescheduling: new.copied(), ..TraceSegment::default() };
        }
        self.scheduling_traces = scheduling_traces;
    }

    /// Records a reconcile that has nothing to write.
    fn record_idle(&mut self, phase: RolloutPhase) {
        self.has_ended |=
            matches!(phase, RolloutPhase::Complete | RolloutPhase::Failed | RolloutPhase::Aborted);
        if let Some(began) = self.segment.began.take_if(|_| phase == RolloutPhase::Complete) {
            let cause = if self.segment.rescheduling.is_some() { "rescheduling" } else { "change" };
            DURATIONS.get_or_create(&[("cause", cause)]).observe(began.elapsed().as_secs_f64());
        }
    }

    fn start_reconcile_span(&mut self, snapshot: &Snapshot, writes: &[WorkWrite]) -> Span {
        let segment = &mut self.segment;
        let generation = snapshot.replica_set.trace;
        let cause = segment.rescheduling.unwrap_or(generation);
        if segment.clusters >= TRACED_CLUSTERS {
            return cause.sampled(false).adopt(tracing::info_span!("reconcile"));
        }
        let span = cause.adopt(reconcile_span(snapshot, writes));
        self.scheduling_traces.iter().chain([&generation]).for_each(|other| other.link_from(&span));
        if segment.clusters == 0 {
            segment.began.get_or_insert_with(Instant::now);
        }
        segment.last_reconcile = TraceParent::of(&span);
        span
    }

    /// Returns the span, and the trace context to store on the work.
    pub(crate) fn start_write_span(&mut self, write: &WorkWrite) -> (Span, Option<TraceParent>) {
        let TraceSegment { last_reconcile: reconcile, clusters, .. } = &mut self.segment;
        *clusters = clusters.saturating_add(1);
        match reconcile.map(|parent| parent.sampled(parent.is_sampled() && *clusters <= TRACED_CLUSTERS)) {
            None => (Span::none(), None),
            Some(reconcile) if reconcile.is_sampled() => {
                let span = reconcile.adopt(write_span(write));
                (span.clone(), TraceParent::of(&span))
            }
            Some(reconcile) => (reconcile.adopt(tracing::info_span!("write")), Some(reconcile)),
        }
    }
}

/// Records the failure even past [`TRACED_CLUSTERS`], and returns the span that shows it.
pub(crate) fn of_failed_write(write: &WorkWrite, attempt: WriteAttempt, refusal: &str) -> Span {
    let unrecorded = attempt.traceparent.filter(|parent| !parent.is_sampled());
    let span = unrecorded.map_or(attempt.span, |reconcile| reconcile.sampled(true).adopt(write_span(write)));
    record_failure(&span, refusal);
    span
}

/// Must be called with every decision. Only a decision that writes works gets a span.
pub(crate) fn of_reconcile(cache: &mut Cache, snapshot: &Snapshot, decision: &ReconcileDecision) -> Span {
    let trace = &mut cache.reconcile_states.entry(snapshot.key.clone()).or_default().trace;
    trace.observe_scheduling(cache.scheduling_traces.of(snapshot));
    if decision.writes.is_empty() {
        if let Some((phase, _)) = decision.status.phase(snapshot.replica_set.generation) {
            trace.record_idle(phase);
        }
        return Span::none();
    }
    trace.start_reconcile_span(snapshot, &decision.writes)
}

/// Keep the span alive but do not enter it, or each of the deletions would get a span.
pub(crate) fn of_teardown(key: &Key, replica_set: &CachedReplicaSet, works: usize) -> Span {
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

fn reconcile_span(Snapshot { key, replica_set, targets, .. }: &Snapshot, writes: &[WorkWrite]) -> Span {
    let count =
        |wanted: fn(&WorkChange) -> bool| writes.iter().filter(|write| wanted(&write.change)).count() as i64;
    let selected: usize = (0..targets.0.len()).map(|position| targets.count_clusters_of(position)).sum();
    let verb = if replica_set.abort_target_revision().is_some() { "roll back" } else { "reconcile" };
    tracing::info_span!(
        "reconcile",
        otel.name = format!("{verb} ManifestWorkReplicaSet"),
        k8s.namespace.name = %key.namespace,
        windrose.name = %key.name,
        windrose.generation = replica_set.generation,
        windrose.abort_cause = replica_set.abort_target_revision().and(replica_set.status.abort_cause.as_deref()),
        windrose.clusters.selected = selected as i64,
        windrose.clusters.started = count(|change| matches!(change, WorkChange::Create { .. } | WorkChange::Update { .. })),
        windrose.clusters.removed = count(|change| matches!(change, WorkChange::Delete { .. })),
    )
}

fn write_span(WorkWrite { work: Key { namespace: cluster, name }, change, .. }: &WorkWrite) -> Span {
    let verb = match change {
        WorkChange::Create { .. } => "create",
        WorkChange::Update { .. } => "update",
        WorkChange::Relabel { .. } => "relabel",
        WorkChange::Delete { .. } => "delete",
    };
    tracing::info_span!(
        "write",
        otel.name = format!("{cluster}: {verb} ManifestWork"),
        otel.kind = "client",
        k8s.cluster.name = %cluster,
        windrose.work = %name,
    )
}
