//! Follows a rollout until it ends.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Status;
use windrose_proto::v1::{
    RolloutState, RolloutStatus, WatchRolloutStatusRequest, WatchRolloutStatusResponse, WorkState, WorkStatus,
};

use crate::client::{Client, RECONNECT_PAUSE, is_transient, refusal, retold};
use crate::output;

/// A failure that clears this soon, as when a work's CRD is not served yet, does not end the wait.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
/// The most clusters to follow by name. The failed ones come first.
const NAMED_CLUSTERS: i32 = 20;

/// Prints the rollout's progress until it is complete, and returns the id of its trace.
pub(crate) async fn wait(client: &Client, namespace: &str, name: &str, timeout: Duration) -> Result<String> {
    let namespace = namespace.to_owned();
    let name = name.to_owned();
    let request = WatchRolloutStatusRequest { namespace, name, states: Vec::new(), limit: NAMED_CLUSTERS };
    let mut progress = Progress::default();
    let outcome = tokio::select! {
        outcome = follow(client, &request, &mut progress) => outcome,
        () = sleep(timeout), if !timeout.is_zero() => {
            Err(anyhow!("is not complete after {}{}", humantime::format_duration(timeout), progress.obstacle()))
        }
    };
    let rollout = format!("rollout {}/{}", request.namespace, request.name);
    outcome.map_err(|error| retold(&rollout, &error))?;
    output::line(format!("{rollout} is complete"))?;
    Ok(progress.status.trace_id)
}

/// Reconnects after a restart of the gateway or of the status service, but fails if the first call does.
async fn follow(client: &Client, request: &WatchRolloutStatusRequest, progress: &mut Progress) -> Result<()> {
    loop {
        match watch(client, request.clone(), progress).await {
            Ok(outcome) => return outcome,
            Err(error) if progress.has_begun() && is_transient(&error) => {
                if !std::mem::replace(&mut progress.is_cut_off, true) {
                    output::note(format!("{}; trying again", refusal(error)));
                }
                sleep(RECONNECT_PAUSE).await;
            }
            Err(status) => return Err(refusal(status).context("cannot be followed")),
        }
    }
}

/// The outer error is the stream's, and the inner one the rollout's.
async fn watch(
    client: &Client,
    request: WatchRolloutStatusRequest,
    progress: &mut Progress,
) -> Result<Result<()>, Status> {
    let mut responses = client.status().watch_rollout_status(request).await?.into_inner();
    let mut fail_at = None;
    loop {
        let response = tokio::select! {
            message = responses.message() => message?.ok_or_else(|| Status::unavailable("the stream has ended"))?,
            () = sleep_until(fail_at.unwrap_or_else(Instant::now)), if fail_at.is_some() => {
                let verb = match progress.status.state() {
                    RolloutState::Aborted => "was",
                    RolloutState::Degraded => "is degraded:",
                    _ => "has failed:",
                };
                return Ok(Err(anyhow!("{verb} {}", progress.status.message)));
            }
        };
        if let Err(error) = progress.update(response).iter().try_for_each(output::line) {
            return Ok(Err(error));
        }
        let is_settled = progress.status.progressing_count + progress.status.waiting_count == 0;
        fail_at = match progress.status.state() {
            RolloutState::Complete => return Ok(Ok(())),
            RolloutState::Deleting => return Ok(Err(anyhow!("is being deleted"))),
            RolloutState::Failed | RolloutState::Degraded => fail_at.or(Some(Instant::now() + FAILURE_GRACE)),
            // An aborted rollout is followed until its clusters have rolled back.
            RolloutState::Aborted if is_settled => fail_at.or(Some(Instant::now() + FAILURE_GRACE)),
            _ => None,
        };
    }
}

/// The latest status and the lines that have been printed, so that only changes are printed.
#[derive(Default)]
struct Progress {
    status: RolloutStatus,
    clusters: Vec<WorkStatus>,
    shown: HashMap<String, String>,
    is_cut_off: bool,
}

impl Progress {
    fn has_begun(&self) -> bool {
        self.status.generation > 0
    }

    /// Returns the lines to print.
    fn update(&mut self, response: WatchRolloutStatusResponse) -> Vec<String> {
        (self.status, self.clusters, self.is_cut_off) =
            (response.status.unwrap_or_default(), response.clusters, false);
        let started = self.clusters.iter().filter(|work| work.state() != WorkState::Waiting);
        let lines = started.map(|work| (work.cluster.clone(), format!("  {}", describe(work))));
        let lines = lines.chain([(String::new(), headline(&self.status))]);
        let is_changed = |(subject, line): &(String, String)| {
            self.shown.insert(subject.clone(), line.clone()).as_ref() != Some(line)
        };
        lines.filter(is_changed).map(|(_, line)| line).collect()
    }

    /// What the rollout waits for, as the end of a sentence.
    fn obstacle(&self) -> String {
        let first = self.clusters.first().filter(|cluster| {
            matches!(cluster.state(), WorkState::Failed | WorkState::Degraded | WorkState::Progressing)
        });
        match (self.status.state(), first) {
            _ if self.is_cut_off || !self.has_begun() => ": the status service does not answer".to_owned(),
            (RolloutState::Progressing, Some(cluster)) => {
                format!(": {}; {}", describe(cluster), self.status.message)
            }
            _ => format!(": {}", self.status.message),
        }
    }
}

fn headline(status: &RolloutStatus) -> String {
    let mut line = format!("{} of {} clusters healthy", status.succeeded_count, status.cluster_count);
    for (count, word) in [
        (status.progressing_count, "under way"),
        (status.waiting_count, "waiting"),
        (status.failed_count, "failed"),
        (status.offline_count, "offline"),
    ] {
        if count > 0 {
            line += &format!(", {count} {word}");
        }
    }
    let is_moving = status.state() == RolloutState::Progressing && status.progressing_count > 0;
    if is_moving || status.state() == RolloutState::Complete {
        line
    } else {
        format!("{line}: {}", status.message)
    }
}

pub(crate) fn describe(work: &WorkStatus) -> String {
    let state = match work.state() {
        WorkState::Succeeded => "is healthy",
        WorkState::Failed => "has failed",
        WorkState::Degraded => "is degraded",
        WorkState::Offline => "is offline",
        WorkState::Kept => "is no longer selected, and keeps its copy",
        WorkState::Deleting => "is removing its work",
        WorkState::Progressing if work.cause.is_none() => "has not reported yet",
        _ => "is under way",
    };
    let cause =
        work.cause.as_ref().map(|cause| format!(": {}", output::cause(Some(cause)))).unwrap_or_default();
    format!("{} {state}{cause}", work.cluster)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_gives_the_rollouts_message_beside_the_cluster_in_progress() {
        let status = RolloutStatus {
            generation: 1,
            state: RolloutState::Progressing.into(),
            message: "b: its work cannot be written".to_owned(),
            ..RolloutStatus::default()
        };
        let work = WorkStatus {
            cluster: "a".to_owned(),
            state: WorkState::Progressing.into(),
            ..WorkStatus::default()
        };
        let progress = Progress { status, clusters: vec![work], ..Progress::default() };
        assert_eq!(progress.obstacle(), ": a has not reported yet; b: its work cannot be written");
    }
}
