//! The status shard: each cluster's last report, reduced to what rollouts and status queries read.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use windrose_api::work::ManifestWorkStatus;
use windrose_hub_cache::{Cause, Feedback, TrueConditions, WorkOutcome};
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::grouped::Grouped;
use crate::shard::json_size;
use crate::{PlanShard, Shard, ShardContent, StoredShard};

/// The size past which reports are abridged. A ConfigMap holds 1 MiB. A request holds 3 MiB, which must cover the JSON
/// with its quotes escaped.
const MAX_SHARD_BYTES: usize = 1_000_000;
/// About the size of a summary that has been abridged as far as it goes.
const MIN_SUMMARY_BYTES: usize = 256;
const ABRIDGED_CAUSE_BYTES: usize = 100;

/// The last report of each cluster in one bucket of a replica set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatusShard {
    pub(crate) works: Grouped<ReportSummary, ReportOrder>,
}

/// One cluster's report, ready to be stored.
#[derive(Clone, Debug)]
pub struct ClusterReport(Arc<ReportSummary>, ReportOrder);

/// What is stored of a work's status. Clusters that are in the same state share one summary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReportSummary {
    pub generation: i64,
    pub state: ReportState,
    pub flags: TrueConditions,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub feedback: Vec<Feedback>,
    /// The agent's span, if it is recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
}

/// The state of a work, as its agent has reported it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ReportState {
    Running,
    Succeeded,
    Failed,
    Deleted,
    /// The agent has a later generation than the plan shard, which must have been restored from a backup.
    Ahead,
}

/// Decides which of two reports on the same generation of a work is the newer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(i64, i64, i64)", into = "(i64, i64, i64)")]
pub struct ReportOrder {
    /// When a broker learnt of the agent's connection, in milliseconds, or 0.
    epoch: i64,
    /// The agent's sequence number, which follows its clock.
    sequence: i64,
    /// The Unix time, in seconds, at which the work entered its state.
    since: i64,
}

impl From<(i64, i64, i64)> for ReportOrder {
    fn from((epoch, sequence, since): (i64, i64, i64)) -> Self {
        Self { epoch, sequence, since }
    }
}

impl From<ReportOrder> for (i64, i64, i64) {
    fn from(order: ReportOrder) -> Self {
        (order.epoch, order.sequence, order.since)
    }
}

impl ReportOrder {
    pub fn new(epoch: Option<i64>, sequence: i64) -> Self {
        Self { epoch: epoch.unwrap_or(0), sequence, since: 0 }
    }

    pub(crate) fn since(self) -> Timestamp {
        Timestamp::from_second(self.since).unwrap_or_default()
    }

    /// A higher sequence or a later epoch is enough, so a cluster's reports still count if its agent's clock is set
    /// back or its broker's clock is behind. An old report from a paused broker has neither.
    fn is_after(self, other: Self) -> bool {
        self.sequence > other.sequence || self.epoch > other.epoch
    }
}

impl ClusterReport {
    /// `has_health_rule` comes from the work's [`RevisionTemplate`](crate::RevisionTemplate).
    pub fn of(
        status: &ManifestWorkStatus,
        generation: i64,
        has_health_rule: bool,
        order: ReportOrder,
    ) -> Self {
        let WorkOutcome { flags, progress, cause } =
            WorkOutcome::of(status, generation, Timestamp::UNIX_EPOCH, || has_health_rule);
        let (state, since) = match progress {
            Progress::Running { since } => (ReportState::Running, since.as_second()),
            Progress::Succeeded { since } => (ReportState::Succeeded, since.as_second()),
            Progress::Failed => (ReportState::Failed, 0),
        };
        let trace =
            status.traceparent.as_deref().and_then(|stamp| TraceParent::from_stamp(stamp, generation));
        let trace = trace.filter(|trace| trace.is_sampled()).map(|trace| trace.to_string());
        let summary =
            ReportSummary { generation, state, flags, cause, feedback: Feedback::of(status), trace };
        Self(Arc::new(summary), ReportOrder { since, ..order })
    }

    /// A report that the agent has cleaned up after the tombstone of this generation.
    pub fn deleted(generation: i64, order: ReportOrder) -> Self {
        Self::with_state(ReportState::Deleted, generation, order)
    }

    /// A report that the agent ignores this generation, because it has seen a later one.
    pub fn ahead_of(generation: i64, order: ReportOrder) -> Self {
        Self::with_state(ReportState::Ahead, generation, order)
    }

    fn with_state(state: ReportState, generation: i64, order: ReportOrder) -> Self {
        Self(
            Arc::new(ReportSummary {
                generation,
                state,
                flags: Default::default(),
                cause: Default::default(),
                feedback: Default::default(),
                trace: Default::default(),
            }),
            order,
        )
    }
}

impl ShardContent for StatusShard {
    const KIND: &'static str = "status";

    fn from_shard(shard: Shard) -> Option<Arc<StoredShard<Self>>> {
        if let Shard::Status(_, stored) = shard { Some(stored) } else { None }
    }
}

impl StatusShard {
    /// Stores the report, unless the cluster's stored report is as new or newer.
    pub fn insert_if_newer(&mut self, cluster: &Arc<str>, ClusterReport(summary, order): ClusterReport) {
        let is_later = self.works.0.get(cluster).is_none_or(|(old, old_order)| {
            summary.generation > old.generation
                || (summary.generation == old.generation && order.is_after(*old_order))
        });
        if is_later {
            self.works.0.insert(cluster.clone(), (summary, order));
        }
    }

    /// Adds a batch of reports, drops the clusters that have left the plan shard, and abridges the rest to fit a
    /// ConfigMap.
    ///
    /// `plan` may be stale. A report whose generation is above the plan's highest is kept, since its cluster may be
    /// new.
    pub fn merge(&mut self, batch: &Self, plan: &PlanShard) {
        for (cluster, (summary, order)) in &batch.works.0 {
            self.insert_if_newer(cluster, ClusterReport(summary.clone(), *order));
        }
        self.works.0.retain(|name, (summary, _)| {
            summary.generation > plan.highest || plan.works.0.contains_key(name)
        });
        // The largest reports are abridged first, so one cluster's feedback cannot crowd out the others'.
        let mut allowance = MAX_SHARD_BYTES;
        while json_size(self) > MAX_SHARD_BYTES && allowance > MIN_SUMMARY_BYTES {
            allowance /= 2;
            for (summary, _) in
                self.works.0.values_mut().filter(|(summary, _)| json_size(summary) > allowance)
            {
                Arc::make_mut(summary).abridge();
            }
        }
    }

    /// Whether the cluster's agent has cleaned up after the tombstone of this generation.
    pub fn confirms_deletion(&self, cluster: &str, generation: i64) -> bool {
        self.has_state(cluster, generation, ReportState::Deleted)
    }

    pub fn is_ahead_of(&self, cluster: &str, generation: i64) -> bool {
        self.has_state(cluster, generation, ReportState::Ahead)
    }

    fn has_state(&self, cluster: &str, generation: i64, state: ReportState) -> bool {
        self.works
            .0
            .get(cluster)
            .is_some_and(|(summary, _)| (summary.generation, summary.state) == (generation, state))
    }

    /// Whether the shard has no report on a work that could still exist.
    pub fn can_be_deleted(&self) -> bool {
        self.works.0.values().all(|(summary, _)| summary.state == ReportState::Deleted)
    }

    pub fn highest_generation(&self) -> i64 {
        self.works.0.values().map(|(summary, _)| summary.generation).max().unwrap_or(0)
    }
}

impl ReportSummary {
    /// Drops the feedback or, if there is none, shortens the cause. A rollout gate must not pass on values that it
    /// never saw, so a work that loses its feedback no longer counts as succeeded.
    fn abridge(&mut self) {
        let had_feedback = !std::mem::take(&mut self.feedback).is_empty();
        if had_feedback && self.state == ReportState::Succeeded {
            self.state = ReportState::Running;
            self.cause = Some(Cause::new(None, "its feedback is too large for direct delivery to store"));
        } else if let Some(text) = self.cause.as_ref().map(Cause::text).filter(|_| !had_feedback) {
            self.cause = Some(Cause::new(None, &text[..text.floor_char_boundary(ABRIDGED_CAUSE_BYTES)]));
        }
    }
}
