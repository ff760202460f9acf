//! How a deploy has ended, for people and for `-o json`.

use serde::Serialize;
use serde_json::{Value, json};
use windrose_proto::v1::{DeployResponse, RolloutStatus};

use crate::output::counted;
use crate::{apply, removal};

/// How a deploy has ended. It is the `outcome` of `-o json`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum DeployOutcome {
    /// The revision is rolled out, within the failures that the strategy tolerates.
    Complete,
    /// With `--no-wait`.
    Stored,
    DryRun,
    /// At the timeout, the rollout was waiting for a rollout gate or a dependency.
    Waiting,
    /// At the timeout, the rollout was paused.
    Paused,
    /// At the timeout, clusters were still in progress.
    TimedOut,
    /// The app selects no cluster, lacks something, or its removal from clusters needs confirming.
    Blocked,
    /// Another revision has replaced the deployed one.
    Overtaken,
    Failed,
    Aborted,
    Deleted,
    /// The request was refused, or the app's status could not be watched.
    #[default]
    Error,
}

/// A deploy's outcome, with what is printed about it.
#[derive(Default)]
pub(crate) struct DeployReport {
    pub outcome: DeployOutcome,
    /// Printed after the app's name and a colon, unless the outcome is a success.
    pub message: String,
    /// The status of the app's rollout, if the app was followed.
    pub status: Option<RolloutStatus>,
}

impl DeployReport {
    pub(crate) fn is_success(&self) -> bool {
        matches!(self.outcome, DeployOutcome::Complete | DeployOutcome::Stored | DeployOutcome::DryRun)
    }

    /// `stored` is `None` if the hub has refused the app.
    pub(super) fn to_json(&self, namespace: &str, name: &str, stored: Option<&DeployResponse>) -> Value {
        let clusters = |status: &RolloutStatus| {
            json!({
                "selected": status.cluster_count,
                "succeeded": status.succeeded_count,
                "failed": status.failed_count,
                "progressing": status.progressing_count,
                "waiting": status.waiting_count,
                "offline": status.offline_count,
            })
        };
        json!({
            "namespace": namespace,
            "name": name,
            "outcome": self.outcome,
            "message": self.message,
            "clusters": self.status.as_ref().map(clusters),
            "action": stored.map(|stored| apply::action_name(stored.action())),
            "revision": stored.and_then(|stored| stored.revisions.last()),
            "traceId": stored.map(|stored| &stored.trace_id),
            "warnings": stored.map_or(&[][..], |stored| &stored.warnings),
            "pruned": stored.and_then(|stored| stored.pruned.as_ref()).map(removal::to_json),
            "deselected": stored.and_then(|stored| stored.deselected.as_ref()).map(removal::to_json),
        })
    }
}

/// Like `complete on 2 clusters; 1 offline, to catch up later`.
pub(super) fn completion_message(status: &RolloutStatus) -> String {
    let mut text = format!("complete on {}", counted(status.succeeded_count, "cluster"));
    if status.failed_count > 0 {
        text += &format!("; {} failed, which the strategy tolerates", status.failed_count);
    }
    if status.offline_count > 0 {
        text += &format!("; {} offline, to catch up later", status.offline_count);
    }
    text
}
