//! One cluster's phase in a rollout, from its report and from the recorded step.

use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::cluster::Connectivity;
use windrose_api::work::FailedCluster;

use crate::Strategy;

const NO_REPORT: &str = "no report within progressDeadline";

/// The index and the name of a placement's decision group. A large group is split into several indexes of one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DecisionGroupId {
    pub index: i32,
    pub name: Arc<str>,
}

/// What the planner is told about one cluster.
#[derive(Clone, Copy, Debug)]
pub struct ClusterInput<'a> {
    pub name: &'a str,
    pub role: ClusterRolloutRole<'a>,
    pub connectivity: Connectivity,
    /// `None` if the cluster does not have the revision that is being rolled out.
    pub report: Option<ProgressReport<'a>>,
}

/// How a cluster relates to the placement that is being planned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClusterRolloutRole<'a> {
    /// Selected, and follows this placement's strategy.
    Own(&'a DecisionGroupId),
    /// Selected, but follows another placement's strategy. It matters here only in a mandatory group.
    Shared(&'a DecisionGroupId),
    /// No longer selected. It matters only if it has failed.
    Deselected,
}

/// What a cluster reports about the revision that is being rolled out.
#[derive(Clone, Copy, Debug)]
pub struct ProgressReport<'a> {
    pub progress: Progress,
    /// The cluster's start time.
    pub started: Timestamp,
    /// A resource version, which increases with each report.
    pub version: &'a str,
    /// Why the cluster has not succeeded. Empty if it has not said.
    pub cause: &'a str,
}

/// How far one cluster is with a revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Running { since: Timestamp },
    Succeeded { since: Timestamp },
    Failed,
}

/// A cluster's [`Progress`], once deadlines, soak time and recorded failures are taken into account.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClusterPhase {
    Waiting,
    Running {
        since: Timestamp,
        deadline: Option<Timestamp>,
    },
    Soaking {
        until: Timestamp,
    },
    Done,
    Failed,
    /// The cluster is offline and in no mandatory group. It takes no concurrency slot, and nothing waits for it.
    Offline,
}

impl ClusterPhase {
    pub(crate) fn occupies_slot(self) -> bool {
        matches!(self, Self::Running { .. } | Self::Soaking { .. })
    }

    pub(crate) fn has_succeeded(self) -> bool {
        matches!(self, Self::Soaking { .. } | Self::Done)
    }

    /// Whether later clusters need not wait for this one.
    pub(crate) fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Failed | Self::Offline)
    }

    /// When the phase will change with no new report.
    pub(crate) fn changes_at(self) -> Option<Timestamp> {
        match self {
            Self::Running { deadline, .. } => deadline,
            Self::Soaking { until } => Some(until),
            Self::Waiting | Self::Done | Self::Failed | Self::Offline => None,
        }
    }
}

/// A cluster, with its phase and what the recorded step says about it.
pub(crate) struct TrackedCluster<'a> {
    pub cluster: ClusterInput<'a>,
    pub phase: ClusterPhase,
    /// Its start time in the recorded step.
    pub start_time: Option<Timestamp>,
    /// Its recorded failure, unless it has recovered since.
    pub failure: Option<&'a FailedCluster>,
}

impl<'a> TrackedCluster<'a> {
    pub(crate) fn new(
        mut cluster: ClusterInput<'a>,
        start_time: Option<Timestamp>,
        failure: Option<&'a FailedCluster>,
        strategy: &Strategy,
        now: Timestamp,
    ) -> Self {
        // A report from before the start time is about an earlier rollout of the same revision.
        cluster.report =
            cluster.report.filter(|report| start_time.is_none_or(|start| report.started >= start));
        let is_skipped = cluster.connectivity.is_offline()
            && match cluster.role {
                ClusterRolloutRole::Own(group) | ClusterRolloutRole::Shared(group) => {
                    !strategy.is_mandatory(group)
                }
                ClusterRolloutRole::Deselected => false,
            };
        let failure = failure.filter(|failure| {
            let has_recovered = cluster.report.is_some_and(|report| shows_recovery(report, failure));
            !(has_recovered || is_skipped && was_missing_report(cluster.report, failure))
        });
        let progress = cluster.report.map(|report| report.progress);
        let phase = match progress.or(start_time.map(|since| Progress::Running { since })) {
            _ if failure.is_some() => ClusterPhase::Failed,
            Some(Progress::Failed) => ClusterPhase::Failed,
            None | Some(Progress::Running { .. }) if is_skipped => ClusterPhase::Offline,
            None => ClusterPhase::Waiting,
            Some(Progress::Running { since }) => {
                let since = cluster.connectivity.count_from(since);
                match strategy.deadline_from(since) {
                    Some(deadline) if deadline <= now => ClusterPhase::Failed,
                    deadline => ClusterPhase::Running { since, deadline },
                }
            }
            Some(Progress::Succeeded { since }) => {
                match since.checked_add(strategy.soak).unwrap_or(Timestamp::MAX) {
                    // The cluster's clock may be ahead of ours, which must not delay a strategy with no soak time.
                    until if until <= now || strategy.soak.is_zero() => ClusterPhase::Done,
                    _ if is_skipped => ClusterPhase::Offline,
                    until => ClusterPhase::Soaking { until },
                }
            }
        };
        Self { cluster, phase, start_time, failure }
    }

    /// Why the cluster has failed.
    pub(crate) fn cause(&self) -> String {
        match (self.cluster.report, self.failure) {
            (Some(ProgressReport { progress: Progress::Failed, cause, .. }), _) => cause.to_owned(),
            (_, Some(failure)) if failure.cause.is_empty() => {
                "the cluster has failed on this revision".to_owned()
            }
            (_, Some(failure)) => failure.cause.clone(),
            (Some(ProgressReport { cause, .. }), None) if !cause.is_empty() => {
                format!("{cause}, past progressDeadline")
            }
            _ => NO_REPORT.to_owned(),
        }
    }
}

/// Whether the failure was only a missing report. A deadline can pass before the hub notices that the cluster is
/// offline.
fn was_missing_report(report: Option<ProgressReport<'_>>, failure: &FailedCluster) -> bool {
    // The causes of all but the first failures are not recorded.
    let is_unexplained = failure.cause.is_empty() && report.is_none_or(|report| report.cause.is_empty());
    !failure.mandatory && (failure.cause == NO_REPORT || is_unexplained)
}

/// Whether the report is a success that came after the failure. A stale cache may still show one from before.
fn shows_recovery(report: ProgressReport<'_>, failure: &FailedCluster) -> bool {
    let seen = report.version;
    let failed = failure.work_version.as_str();
    // Resource versions are decimal numbers with no leading zeros.
    matches!(report.progress, Progress::Succeeded { .. }) && (seen.len(), seen) > (failed.len(), failed)
}
