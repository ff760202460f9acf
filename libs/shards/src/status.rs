//! The status shard: each cluster's last report, reduced to what rollouts and status queries read.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use windrose_api::work::ManifestWorkStatus;
use windrose_hub_cache::{Cause, Feedback, Flags, Verdict};
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::grouped::Grouped;
use crate::shard::size_of;
use crate::{Content, Page, Plan, Stored};

/// A ConfigMap holds 1 MiB. A request holds 3 MiB, which must cover the JSON with its quotes escaped.
const MAX_PAGE_BYTES: usize = 1_000_000;
/// About the size of a summary that has been abridged as far as it goes.
const MIN_DIGEST_BYTES: usize = 256;
const ABRIDGED_CAUSE_BYTES: usize = 100;

/// The last report of each cluster in one bucket of a replica set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reports {
    pub(crate) works: Grouped<Digest, Heard>,
}

/// One cluster's report, ready to be stored.
#[derive(Clone, Debug)]
pub struct Answer(Arc<Digest>, Heard);

/// What is stored of a work's status. Clusters that are in the same state share one summary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub generation: i64,
    pub state: State,
    pub flags: Flags,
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
pub(crate) enum State {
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
pub struct Heard {
    /// When a broker learnt of the agent's connection, in milliseconds, or 0.
    epoch: i64,
    /// The agent's sequence number, which follows its clock.
    sequence: i64,
    /// The Unix time, in seconds, at which the work entered its state.
    since: i64,
}

impl From<(i64, i64, i64)> for Heard {
    fn from((epoch, sequence, since): (i64, i64, i64)) -> Self {
        Self { epoch, sequence, since }
    }
}

impl From<Heard> for (i64, i64, i64) {
    fn from(order: Heard) -> Self {
        (order.epoch, order.sequence, order.since)
    }
}

impl Heard {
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

impl Answer {
    /// `has_health_rule` comes from the work's [`RevisionTemplate`](crate::RevisionTemplate).
    pub fn of(status: &ManifestWorkStatus, generation: i64, has_health_rule: bool, order: Heard) -> Self {
        let Verdict { flags, progress, cause } =
            Verdict::of(status, generation, Timestamp::UNIX_EPOCH, || has_health_rule);
        let (state, since) = match progress {
            Progress::Running { since } => (State::Running, since.as_second()),
            Progress::Succeeded { since } => (State::Succeeded, since.as_second()),
            Progress::Failed => (State::Failed, 0),
        };
        let trace = status.traceparent.as_deref().and_then(|stamp| TraceParent::from_stamp(stamp, generation));
        let trace = trace.filter(|trace| trace.is_sampled()).map(|trace| trace.to_string());
        let summary = Digest { generation, state, flags, cause, feedback: Feedback::of(status), trace };
        Self(Arc::new(summary), Heard { since, ..order })
    }

    /// A report that the agent has cleaned up after the tombstone of this generation.
    pub fn deleted(generation: i64, order: Heard) -> Self {
        Self::bare(State::Deleted, generation, order)
    }

    /// A report that the agent ignores this generation, because it has seen a later one.
    pub fn ahead_of(generation: i64, order: Heard) -> Self {
        Self::bare(State::Ahead, generation, order)
    }

    fn bare(state: State, generation: i64, order: Heard) -> Self {
        let (flags, cause, feedback, trace) = Default::default();
        Self(Arc::new(Digest { generation, state, flags, cause, feedback, trace }), order)
    }
}

impl Content for Reports {
    const KIND: &'static str = "status";

    fn from_shard(shard: Page) -> Option<Arc<Stored<Self>>> {
        if let Page::Status(_, stored) = shard { Some(stored) } else { None }
    }
}

impl Reports {
    /// Stores the report, unless the cluster's stored report is as new or newer.
    pub fn take(&mut self, cluster: &Arc<str>, Answer(summary, order): Answer) {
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
    pub fn merge(&mut self, batch: &Self, plan: &Plan) {
        for (cluster, (summary, order)) in &batch.works.0 {
            self.take(cluster, Answer(summary.clone(), *order));
        }
        self.works.0.retain(|name, (summary, _)| summary.generation > plan.highest || plan.works.0.contains_key(name));
        // The largest reports are abridged first, so one cluster's feedback cannot crowd out the others'.
        let mut allowance = MAX_PAGE_BYTES;
        while size_of(self) > MAX_PAGE_BYTES && allowance > MIN_DIGEST_BYTES {
            allowance /= 2;
            for (summary, _) in self.works.0.values_mut().filter(|(summary, _)| size_of(summary) > allowance) {
                Arc::make_mut(summary).abridge();
            }
        }
    }

    /// Whether the cluster's agent has cleaned up after the tombstone of this generation.
    pub fn confirms_deletion(&self, cluster: &str, generation: i64) -> bool {
        self.says(cluster, generation, State::Deleted)
    }

    pub fn is_ahead_of(&self, cluster: &str, generation: i64) -> bool {
        self.says(cluster, generation, State::Ahead)
    }

    fn says(&self, cluster: &str, generation: i64, state: State) -> bool {
        self.works.0.get(cluster).is_some_and(|(summary, _)| (summary.generation, summary.state) == (generation, state))
    }

    /// Whether the shard has no report on a work that could still exist.
    pub fn is_spent(&self) -> bool {
        self.works.0.values().all(|(summary, _)| summary.state == State::Deleted)
    }

    pub fn highest_generation(&self) -> i64 {
        self.works.0.values().map(|(summary, _)| summary.generation).max().unwrap_or(0)
    }
}

impl Digest {
    /// Drops the feedback or, if there is none, shortens the cause. A rollout gate must not pass on values that it
    /// never saw, so a work that loses its feedback no longer counts as succeeded.
    fn abridge(&mut self) {
        let had_feedback = !std::mem::take(&mut self.feedback).is_empty();
        if had_feedback && self.state == State::Succeeded {
            self.state = State::Running;
            self.cause = Some(Cause::new(None, "its feedback is too large for direct delivery to store"));
        } else if let Some(text) = self.cause.as_ref().map(Cause::text).filter(|_| !had_feedback) {
            self.cause = Some(Cause::new(None, &text[..text.floor_char_boundary(ABRIDGED_CAUSE_BYTES)]));
        }
    }
}
