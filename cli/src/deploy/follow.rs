//! Watches an app's rollout until it has an outcome.

mod decide;

use std::time::Duration;

use anyhow::Result;
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, interval, sleep};
use tonic::{Code, Status};
use windrose_api::cluster::PLACEMENT_SATISFIED;
use windrose_proto::v1::{
    DeployResponse, GetPlacementRequest, GetRolloutRequest, GroupProgress, RolloutState, RolloutStatus,
    WatchRolloutStatusRequest, WatchRolloutStatusResponse, WorkState, WorkStatus,
};

use self::decide::{WaitDecision, decide, timeout_outcome};
use super::report::{DeployOutcome, DeployReport};
use crate::client::{GatewayClient, RECONNECT_DELAY, is_transient, rpc_error};
use crate::output::{BarState, ProgressBars};
use crate::rollout::{describe_work, has_current_secrets};

/// A failure that clears this soon, as when a CRD is not served yet, does not end the wait.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
/// How often the timeouts are checked and, when the outcome depends on it, the placement is read.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often to print a cluster that is still in progress, with what it is waiting for.
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);
/// The most clusters to follow by name. The failed ones come first.
const NAMED_CLUSTERS: i32 = 20;

/// Watches the rollout of an app, and prints its progress until there is an outcome.
pub(crate) struct AppWatcher<'a> {
    pub client: &'a GatewayClient,
    pub namespace: &'a str,
    pub name: &'a str,
    /// How long to wait for an outcome. Zero means no limit.
    pub timeout: Duration,
}

/// The latest known state of the app's rollout.
struct RolloutProgress {
    generation: i64,
    /// The latest status for `generation` or a later one.
    status: Option<RolloutStatus>,
    /// The first cluster in that status that is in progress, still removing an earlier work, or offline.
    slowest: Option<WorkStatus>,
}

impl AppWatcher<'_> {
    /// The wait ends as `Overtaken` when the app is at any other revision than the `deployed` one.
    pub(crate) async fn wait(
        &self,
        deployed: &DeployResponse,
        mut bars: ProgressBars,
    ) -> Result<DeployReport> {
        let request = GetRolloutRequest { namespace: self.namespace.to_owned(), name: self.name.to_owned() };
        let stored = self.client.rollouts().get_rollout(request).await.map_err(rpc_error)?.into_inner();
        let stored = stored.rollout.unwrap_or_default();
        let placements = stored.placements;
        let generation = stored.metadata.unwrap_or_default().generation;
        let mut progress = RolloutProgress { generation, status: None, slowest: None };
        let revision = deployed.revisions.last().map_or("", String::as_str);
        let unreported = RolloutStatus {
            message: "the status service has not reported".to_owned(),
            revision: revision.to_owned(),
            ..Default::default()
        };
        let mut reports =
            status_updates(self.client.clone(), self.namespace.to_owned(), self.name.to_owned());
        let mut ticks = interval(POLL_INTERVAL);
        let began = Instant::now();
        let mut reminded = began;
        let mut failing_since = None;
        let app = format!("{} -n {}", self.name, self.namespace);
        loop {
            tokio::select! {
                Some(report) = reports.next() => match report {
                    Ok(report) => progress.update(report, &mut bars)?,
                    Err(error) if is_transient(&error) => bars.print_if_changed("connection", format!("  {}; trying again", rpc_error(error)))?,
                    Err(gone) if gone.code() == Code::NotFound => {
                        return Ok(DeployReport { outcome: DeployOutcome::Deleted, message: gone.message().to_owned(), status: None });
                    }
                    Err(status) => return Err(rpc_error(status).context("it is stored, but cannot be followed")),
                },
                _ = ticks.tick() => {}
            }
            let status = progress.status.as_ref().unwrap_or(&unreported);
            bars.show(
                &status.groups.iter().map(|group| progress_bar(group, &status.groups)).collect::<Vec<_>>(),
            )?;
            let end = |outcome, message| Ok(DeployReport { outcome, message, status: Some(status.clone()) });
            let earlier_failure = failing_since.take();
            match decide(&app, revision, status) {
                WaitDecision::Ended(outcome, message) => return end(outcome, message),
                WaitDecision::EndedIfScheduled(outcome, message)
                    if self.is_scheduled(status, &placements).await?
                        && (outcome != DeployOutcome::Complete
                            || self.has_current_secrets(status).await?) =>
                {
                    return end(outcome, message);
                }
                WaitDecision::EndedAfterGrace(outcome, message) => {
                    let since = failing_since.insert(earlier_failure.unwrap_or_else(Instant::now));
                    if since.elapsed() > FAILURE_GRACE && self.is_scheduled(status, &placements).await? {
                        return end(outcome, message);
                    }
                }
                WaitDecision::PausedOrWaiting if self.is_scheduled(status, &placements).await? => {
                    bars.print_if_changed("state", format!("  {}", status.message))?;
                }
                _ => {}
            }
            let wait_reason = progress.slowest.as_ref().map(describe_work);
            if let Some(wait_reason) = wait_reason.as_ref().filter(|_| reminded.elapsed() > REMINDER_INTERVAL)
            {
                bars.print_if_changed("obstacle", format!("  {wait_reason}"))?;
                reminded = Instant::now();
            }
            if !self.timeout.is_zero() && began.elapsed() > self.timeout {
                let cause = wait_reason.filter(|_| status.state() == RolloutState::Progressing);
                let cause = cause.unwrap_or_else(|| status.message.clone());
                let timeout = humantime::format_duration(self.timeout);
                return end(
                    timeout_outcome(status),
                    format!("it is not complete after {timeout}, and goes on: {cause}"),
                );
            }
        }
    }

    async fn has_current_secrets(&self, status: &RolloutStatus) -> Result<bool> {
        match has_current_secrets(self.client, self.namespace, self.name, status).await {
            Err(error) if is_transient(&error) => Ok(false),
            checked => checked.map_err(rpc_error),
        }
    }

    /// Whether the app's own placement has observed its latest spec, and `status` is about that selection. Until then,
    /// `status` may be about clusters that the placement is about to replace.
    async fn is_scheduled(&self, status: &RolloutStatus, placements: &[String]) -> Result<bool> {
        let request =
            GetPlacementRequest { namespace: self.namespace.to_owned(), name: self.name.to_owned() };
        let placement = match self.client.placements().get_placement(request).await {
            Err(error) if is_transient(&error) => return Ok(false),
            response => response.map_err(rpc_error)?.into_inner().placement.unwrap_or_default(),
        };
        let generation = placement.metadata.unwrap_or_default().generation;
        // OCM's scheduler does not say which generation it has seen.
        let is_current = placement.conditions.iter().any(|condition| {
            condition.r#type == PLACEMENT_SATISFIED
                && [0, generation].contains(&condition.observed_generation)
        });
        let selected = placement.selected_cluster_count;
        let own_groups = status.groups.iter().filter(|group| group.placement == self.name);
        Ok(is_current
            && match placements.iter().position(|name| name == self.name) {
                Some(_) if placements.len() == 1 => selected == status.cluster_count,
                // A cluster counts in the first placement that selects it.
                Some(0) => selected == own_groups.map(|group| group.cluster_count).sum::<i32>(),
                Some(_) => selected <= status.cluster_count,
                None => true,
            })
    }
}

impl RolloutProgress {
    fn update(&mut self, report: WatchRolloutStatusResponse, bars: &mut ProgressBars) -> Result<()> {
        self.status = report.status.filter(|status| status.generation >= self.generation);
        let current = report.clusters.into_iter().filter(|_| self.status.is_some());
        let (failures, others): (Vec<_>, Vec<_>) =
            current.partition(|work| matches!(work.state(), WorkState::Failed | WorkState::Degraded));
        self.slowest = others.into_iter().min_by_key(|work| work.state() == WorkState::Offline);
        for failed in failures {
            bars.print_if_changed(
                &format!("cluster/{}", failed.cluster),
                format!("  {}", describe_work(&failed)),
            )?;
        }
        Ok(())
    }
}

/// The status updates of one rollout. The stream never ends: it reconnects after each break.
fn status_updates(
    client: GatewayClient,
    namespace: String,
    name: String,
) -> LocalBoxStream<'static, Result<WatchRolloutStatusResponse, Status>> {
    use WorkState::{Degraded, Deleting, Failed, Offline, Progressing};
    let states = [Failed, Degraded, Progressing, Deleting, Offline].map(Into::into).into();
    let request = WatchRolloutStatusRequest { namespace, name, states, limit: NAMED_CLUSTERS };
    let pauses = stream::iter(std::iter::once(Duration::ZERO).chain(std::iter::repeat(RECONNECT_DELAY)));
    let calls = pauses.then(move |pause| {
        let mut service = client.status();
        let request = request.clone();
        async move {
            sleep(pause).await;
            service.watch_rollout_status(request).await.map(tonic::Response::into_inner)
        }
    });
    calls.try_flatten().boxed_local()
}

/// The progress bar for one decision group. `all` are the groups of every placement.
fn progress_bar(group: &GroupProgress, all: &[GroupProgress]) -> BarState {
    let siblings = all.iter().filter(|other| other.placement == group.placement).count();
    let name = match group.name.as_str() {
        "" if siblings == 1 => "clusters",
        "" => "others",
        name => name,
    };
    let label =
        if siblings == all.len() { name.to_owned() } else { format!("{name} of {}", group.placement) };
    let mut text = format!("{}/{} healthy", group.succeeded_count, group.cluster_count);
    for (count, word) in [
        (group.progressing_count, "under way"),
        (group.failed_count, "failed"),
        (group.offline_count, "offline"),
    ] {
        if count > 0 {
            text += &format!(", {count} {word}");
        }
    }
    let [done, total] = [group.succeeded_count, group.cluster_count].map(|count| count.unsigned_abs().into());
    BarState { label, done, total, text }
}
