//! Follows a rollout until it ends.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::{Instant, sleep, sleep_until};
use tonic::Status;
use windrose_api::work::RolloutPhase;
use windrose_proto::v1::{
    DiffAction, DiffRolloutRequest, Rollout, RolloutState, RolloutStatus, WatchRolloutStatusRequest,
    WatchRolloutStatusResponse, WorkState, WorkStatus, diff_rollout_request,
};

use crate::client::{GatewayClient, RECONNECT_DELAY, is_transient, rpc_error, with_prefix};
use crate::get::{Listed, ListedState};
use crate::output;

/// A failure that clears this soon, as when a work's CRD is not served yet, does not end the wait.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
const SECRETS_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The most clusters to follow by name. The failed ones come first.
const NAMED_CLUSTERS: i32 = 20;

/// Prints the rollout's progress until it is complete, and returns the id of its trace.
pub(crate) async fn wait(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    timeout: Duration,
) -> Result<String> {
    let namespace = namespace.to_owned();
    let name = name.to_owned();
    let request = WatchRolloutStatusRequest { namespace, name, states: Vec::new(), limit: NAMED_CLUSTERS };
    let mut progress = RolloutProgress::default();
    let outcome = tokio::select! {
        outcome = follow(client, &request, &mut progress) => outcome,
        () = sleep(timeout), if !timeout.is_zero() => {
            Err(anyhow!("is not complete after {}{}", humantime::format_duration(timeout), progress.wait_reason()))
        }
    };
    let rollout = format!("rollout {}/{}", request.namespace, request.name);
    outcome.map_err(|error| with_prefix(&rollout, &error))?;
    output::line(format!("{rollout} is complete"))?;
    Ok(progress.status.trace_id)
}

/// Reconnects after a restart of the gateway or of the status service, but fails if the first call does.
async fn follow(
    client: &GatewayClient,
    request: &WatchRolloutStatusRequest,
    progress: &mut RolloutProgress,
) -> Result<()> {
    loop {
        match watch(client, request.clone(), progress).await {
            Ok(Ok(())) => {
                match has_current_secrets(client, &request.namespace, &request.name, &progress.status).await {
                    Ok(true) => return Ok(()),
                    Err(refusal) if !is_transient(&refusal) => return Err(rpc_error(refusal)),
                    _ => {
                        progress.status.message =
                            "fanout has not shown that its Secrets are rolled out".to_owned();
                        sleep(SECRETS_POLL_INTERVAL).await;
                    }
                }
            }
            Ok(failure) => return failure,
            Err(error) if progress.has_begun() && is_transient(&error) => {
                if !std::mem::replace(&mut progress.is_disconnected, true) {
                    output::note(format!("{}; trying again", rpc_error(error)));
                }
                sleep(RECONNECT_DELAY).await;
            }
            Err(status) => return Err(rpc_error(status).context("cannot be followed")),
        }
    }
}

/// A change to a referenced Secret raises no generation, so a complete `status` may be from before it. A script that
/// revokes the old password next must not go on.
pub(crate) async fn has_current_secrets(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    status: &RolloutStatus,
) -> Result<bool, Status> {
    if !status.reads_secrets {
        return Ok(true);
    }
    let rollout = Some(diff_rollout_request::Rollout::Name(name.to_owned()));
    let request = DiffRolloutRequest { namespace: namespace.to_owned(), rollout, placements: Vec::new() };
    let diff = client.rollouts().diff_rollout(request).await?.into_inner();
    let outdated =
        diff.diffs.iter().filter(|group| matches!(group.action(), DiffAction::Change | DiffAction::Fail));
    let outdated: usize = outdated.map(|group| group.clusters.len()).sum();
    // Fanout changes the condition before it writes a work, so this read comes second.
    let rollout = Rollout::get(client, namespace.to_owned(), name.to_owned()).await?;
    let is_under_way = matches!(
        ListedState::of(&rollout),
        ListedState::Phase(RolloutPhase::Progressing | RolloutPhase::Waiting | RolloutPhase::Paused)
    );
    let excused = status.offline_count + status.failed_count;
    Ok(!is_under_way
        && i32::try_from(outdated).is_ok_and(|count| count + diff.omitted_cluster_count <= excused))
}

/// The outer error is the stream's, and the inner one the rollout's.
async fn watch(
    client: &GatewayClient,
    request: WatchRolloutStatusRequest,
    progress: &mut RolloutProgress,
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
        fail_at = match progress.status.state() {
            RolloutState::Complete | RolloutState::Blocked if !progress.status.source_problem.is_empty() => {
                return Ok(Err(anyhow!("is behind its source: {}", progress.status.source_problem)));
            }
            RolloutState::Complete => return Ok(Ok(())),
            RolloutState::Deleting => return Ok(Err(anyhow!("is being deleted"))),
            RolloutState::Failed | RolloutState::Degraded => fail_at.or(Some(Instant::now() + FAILURE_GRACE)),
            // An aborted rollout is followed until its clusters have rolled back.
            RolloutState::Aborted if progress.status.is_settled() => {
                fail_at.or(Some(Instant::now() + FAILURE_GRACE))
            }
            _ => None,
        };
    }
}

/// The latest status and the lines that have been printed, so that only changes are printed.
#[derive(Default)]
struct RolloutProgress {
    status: RolloutStatus,
    clusters: Vec<WorkStatus>,
    shown: HashMap<String, String>,
    is_disconnected: bool,
}

impl RolloutProgress {
    fn has_begun(&self) -> bool {
        self.status.generation > 0
    }

    /// Returns the lines to print.
    fn update(&mut self, response: WatchRolloutStatusResponse) -> Vec<String> {
        (self.status, self.clusters, self.is_disconnected) =
            (response.status.unwrap_or_default(), response.clusters, false);
        let started = self.clusters.iter().filter(|work| work.state() != WorkState::Waiting);
        let lines = started.map(|work| (work.cluster.clone(), format!("  {}", describe_work(work))));
        let lines = lines.chain([(String::new(), summary_line(&self.status))]);
        let is_changed = |(subject, line): &(String, String)| {
            self.shown.insert(subject.clone(), line.clone()).as_ref() != Some(line)
        };
        lines.filter(is_changed).map(|(_, line)| line).collect()
    }

    /// What the rollout waits for, as the end of a sentence.
    fn wait_reason(&self) -> String {
        let first = self.clusters.first().filter(|cluster| {
            matches!(cluster.state(), WorkState::Failed | WorkState::Degraded | WorkState::Progressing)
        });
        match (self.status.state(), first) {
            _ if self.is_disconnected || !self.has_begun() => {
                ": the status service does not answer".to_owned()
            }
            (RolloutState::Progressing, Some(cluster)) => {
                format!(": {}; {}", describe_work(cluster), self.status.message)
            }
            _ => format!(": {}", self.status.message),
        }
    }
}

fn summary_line(status: &RolloutStatus) -> String {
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

pub(crate) fn describe_work(work: &WorkStatus) -> String {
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
        let progress = RolloutProgress { status, clusters: vec![work], ..RolloutProgress::default() };
        assert_eq!(progress.wait_reason(), ": a has not reported yet; b: its work cannot be written");
    }
}
