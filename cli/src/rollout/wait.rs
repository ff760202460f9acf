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

/// A failure that mends itself this soon, as when a work's CRD is not served yet, ends no wait.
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

/// Outlasts a restart of the gateway or of the status service, but not their absence from the start.
async fn follow(client: &Client, request: &WatchRolloutStatusRequest, progress: &mut Progress) -> Result<()> {
    loop {
        match watch(client, request.clone(), progress).await {
            Ok(outcome) => return outcome,
            Err(lost) if progress.has_begun() && is_transient(&lost) => {
                if !std::mem::replace(&mut progress.is_cut_off, true) {
                    output::note(format!("{}; trying again", refusal(lost)));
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
    let mut answers = client.status().watch_rollout_status(request).await?.into_inner();
    let mut give_up = None;
    loop {
        let answer = tokio::select! {
            answer = answers.message() => answer?.ok_or_else(|| Status::unavailable("the stream has ended"))?,
            () = sleep_until(give_up.unwrap_or_else(Instant::now)), if give_up.is_some() => {
                let verb = match progress.status.state() {
                    RolloutState::Aborted => "was",
                    RolloutState::Degraded => "is degraded:",
                    _ => "has failed:",
                };
                return Ok(Err(anyhow!("{verb} {}", progress.status.message)));
            }
        };
        if let Err(error) = progress.update(answer).iter().try_for_each(output::line) {
            return Ok(Err(error));
        }
        let is_still = progress.status.progressing_count + progress.status.waiting_count == 0;
        give_up = match progress.status.state() {
            RolloutState::Complete => return Ok(Ok(())),
            RolloutState::Deleting => return Ok(Err(anyhow!("is being deleted"))),
            RolloutState::Failed | RolloutState::Degraded => give_up.or(Some(Instant::now() + FAILURE_GRACE)),
            // The clusters are followed on their way back.
            RolloutState::Aborted if is_still => give_up.or(Some(Instant::now() + FAILURE_GRACE)),
            _ => None,
        };
    }
}

/// What has been shown, so that only news is printed.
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
    fn update(&mut self, answer: WatchRolloutStatusResponse) -> Vec<String> {
        (self.status, self.clusters, self.is_cut_off) =
            (answer.status.unwrap_or_default(), answer.clusters, false);
        let started = self.clusters.iter().filter(|it| it.state() != WorkState::Waiting);
        let lines = started.map(|it| (it.cluster.clone(), format!("  {}", describe(it))));
        let lines = lines.chain([(String::new(), headline(&self.status))]);
        let is_news = |(subject, line): &(String, String)| {
            self.shown.insert(subject.clone(), line.clone()).as_ref() != Some(line)
        };
        lines.filter(is_news).map(|(_, line)| line).collect()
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
    fn a_timeout_gives_the_sets_message_beside_the_cluster_under_way() {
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
