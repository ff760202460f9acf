//! What the clusters of one bucket have last said, reduced to what rollouts and status queries read.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use windrose_api::work::ManifestWorkStatus;
use windrose_hub_cache::{Cause, Feedback, Flags, Verdict};
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::grouped::Grouped;
use crate::page::size_of;
use crate::{Content, Page, Plan, Stored};

/// A ConfigMap holds 1 MiB, and a request 3, after the quotes in it have been escaped.
const MAX_PAGE_BYTES: usize = 1_000_000;
/// About the size of a digest that has been abridged as far as it goes.
const MIN_DIGEST_BYTES: usize = 256;
const ABRIDGED_CAUSE_BYTES: usize = 100;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reports {
    pub(crate) works: Grouped<Digest, Heard>,
}

/// One cluster's report, ready to be stored.
#[derive(Clone, Debug)]
pub struct Answer(Arc<Digest>, Heard);

/// Clusters that are in the same state share it.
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

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum State {
    Running,
    Succeeded,
    Failed,
    Deleted,
    /// The agent has a later generation than the plan, which must have been restored from a backup.
    Ahead,
}

/// Puts the reports of one cluster in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(i64, i64, i64)", into = "(i64, i64, i64)")]
pub struct Heard {
    /// When a broker learnt of the agent's connection, in milliseconds, or 0.
    epoch: i64,
    /// It follows the agent's clock.
    sequence: i64,
    /// The second since which the work has been in its state.
    since: i64,
}

impl From<(i64, i64, i64)> for Heard {
    fn from((epoch, sequence, since): (i64, i64, i64)) -> Self {
        Self { epoch, sequence, since }
    }
}

impl From<Heard> for (i64, i64, i64) {
    fn from(it: Heard) -> Self {
        (it.epoch, it.sequence, it.since)
    }
}

impl Heard {
    pub fn new(epoch: Option<i64>, sequence: i64) -> Self {
        Self { epoch: epoch.unwrap_or(0), sequence, since: 0 }
    }

    pub(crate) fn since(self) -> Timestamp {
        Timestamp::from_second(self.since).unwrap_or_default()
    }

    /// Either sign will do, so neither an agent's clock that is set back nor a broker's that is behind
    /// can silence a cluster. A report that a paused broker has sat on shows neither.
    fn is_after(self, other: Self) -> bool {
        self.sequence > other.sequence || self.epoch > other.epoch
    }
}

impl Answer {
    /// `has_health_rule` is that of the work's [`Template`](crate::Template).
    pub fn of(status: &ManifestWorkStatus, generation: i64, has_health_rule: bool, heard: Heard) -> Self {
        let Verdict { flags, progress, cause } =
            Verdict::of(status, generation, Timestamp::UNIX_EPOCH, || has_health_rule);
        let (state, since) = match progress {
            Progress::Running { since } => (State::Running, since.as_second()),
            Progress::Succeeded { since } => (State::Succeeded, since.as_second()),
            Progress::Failed => (State::Failed, 0),
        };
        let trace = status.traceparent.as_deref().and_then(|it| TraceParent::from_stamp(it, generation));
        let trace = trace.filter(|it| it.is_sampled()).map(|it| it.to_string());
        let digest = Digest { generation, state, flags, cause, feedback: Feedback::of(status), trace };
        Self(Arc::new(digest), Heard { since, ..heard })
    }

    /// The agent has cleaned up after the tombstone of this generation.
    pub fn deleted(generation: i64, heard: Heard) -> Self {
        Self::bare(State::Deleted, generation, heard)
    }

    /// The agent has a later generation than this one, and so ignores it.
    pub fn ahead_of(generation: i64, heard: Heard) -> Self {
        Self::bare(State::Ahead, generation, heard)
    }

    fn bare(state: State, generation: i64, heard: Heard) -> Self {
        let (flags, cause, feedback, trace) = Default::default();
        Self(Arc::new(Digest { generation, state, flags, cause, feedback, trace }), heard)
    }
}

impl Content for Reports {
    const KIND: &'static str = "status";

    fn of(page: Page) -> Option<Arc<Stored<Self>>> {
        if let Page::Reports(_, stored) = page { Some(stored) } else { None }
    }
}

impl Reports {
    /// Keeps the later of this answer and the one that is there.
    pub fn take(&mut self, cluster: &Arc<str>, Answer(digest, heard): Answer) {
        let is_later = self.works.0.get(cluster).is_none_or(|(old, then)| {
            digest.generation > old.generation
                || (digest.generation == old.generation && heard.is_after(*then))
        });
        if is_later {
            self.works.0.insert(cluster.clone(), (digest, heard));
        }
    }

    /// Takes a batch, drops the clusters that have left the plan, and makes the rest fit a page.
    ///
    /// `plan` may be stale: a cluster that it has yet to see has a generation above its highest.
    pub fn merge(&mut self, batch: &Self, plan: &Plan) {
        for (cluster, (digest, heard)) in &batch.works.0 {
            self.take(cluster, Answer(digest.clone(), *heard));
        }
        self.works.0.retain(|name, (it, _)| it.generation > plan.highest || plan.works.0.contains_key(name));
        // The largest give way first, so one cluster's feedback cannot crowd out the others'.
        let mut allowance = MAX_PAGE_BYTES;
        while size_of(self) > MAX_PAGE_BYTES && allowance > MIN_DIGEST_BYTES {
            allowance /= 2;
            for (digest, _) in self.works.0.values_mut().filter(|(it, _)| size_of(it) > allowance) {
                Arc::make_mut(digest).abridge();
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
        self.works.0.get(cluster).is_some_and(|(it, _)| (it.generation, it.state) == (generation, state))
    }

    /// Whether it says nothing of a work that could still be there.
    pub fn is_spent(&self) -> bool {
        self.works.0.values().all(|(it, _)| it.state == State::Deleted)
    }

    pub fn highest_generation(&self) -> i64 {
        self.works.0.values().map(|(it, _)| it.generation).max().unwrap_or(0)
    }
}

impl Digest {
    /// A gate must not pass on values that it was never shown, so losing them undoes a success.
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
