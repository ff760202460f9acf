//! Follows the parts of an app, and shows them as one.

use std::time::Duration;

use anyhow::{Result, bail};
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio::time::{Instant, interval, sleep};
use tonic::Status;
use windrose_api::cluster::PLACEMENT_SATISFIED;
use windrose_proto::v1::{
    GetPlacementRequest, GroupProgress, RolloutState, RolloutStatus, View, WatchRolloutStatusRequest,
    WatchRolloutStatusResponse, WorkState, WorkStatus,
};

use crate::app;
use crate::client::{Client, RECONNECT_PAUSE, is_transient, refusal};
use crate::output::{self, Bar, Bars};
use crate::rollout::describe;

/// A failure that mends itself this soon, as when a CRD is not served yet, ends no wait.
const FAILURE_GRACE: Duration = Duration::from_secs(3);
/// How often the clock and, while it matters, the placement are looked at.
const TICK: Duration = Duration::from_millis(250);
/// How often a cluster that is under way is named, with what it waits for.
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);
/// The most clusters to follow by name in each part. The failed ones come first.
const NAMED_CLUSTERS: i32 = 20;

pub(crate) struct Outcome {
    pub cluster_count: i32,
    /// The app has been changed again since the wait began.
    pub was_overtaken: bool,
}

struct Part {
    name: String,
    generation: i64,
    /// The latest report on that generation or a later one.
    status: Option<RolloutStatus>,
    /// The first cluster in that report that is under way, or still removing an earlier work.
    slowest: Option<WorkStatus>,
}

pub(crate) async fn until_complete(
    client: &Client,
    namespace: &str,
    name: &str,
    timeout: Duration,
) -> Result<Outcome> {
    let stored = app::parts(client, namespace, name, View::Basic).await.map_err(refusal)?;
    let mut parts: Vec<_> = (stored.into_iter().filter_map(|it| it.metadata))
        .filter(|it| it.delete_time.is_none() || it.name == name)
        .map(|it| Part { name: it.name, generation: it.generation, status: None, slowest: None })
        .collect();
    let streams = parts.iter().enumerate().map(|(index, part)| {
        reports(client.clone(), namespace.to_owned(), part.name.clone()).map(move |report| (index, report))
    });
    let (mut reports, mut ticks) = (stream::select_all(streams), interval(TICK));
    let (mut bars, began, mut failing_since) = (Bars::new(), Instant::now(), None);
    let mut reminded = began;
    loop {
        tokio::select! {
            Some((index, report)) = reports.next() => match report {
                Ok(report) => parts[index].update(report, &mut bars)?,
                Err(lost) if is_transient(&lost) => bars.say("connection", format!("  {}; trying again", refusal(lost)))?,
                Err(status) => return Err(refusal(status).context("it is stored, but cannot be followed")),
            },
            _ = ticks.tick() => {}
        }
        let whole = merge(&parts);
        bars.show(&whole.groups.iter().map(|it| bar(it, whole.groups.len())).collect::<Vec<_>>())?;
        let (RolloutStatus { message, cluster_count, .. }, state) = (&whole, whole.state());
        failing_since = (state == RolloutState::Failed).then(|| failing_since.unwrap_or_else(Instant::now));
        match state {
            // The rollout may be speaking of a selection that the placement is about to replace.
            RolloutState::Complete | RolloutState::Blocked => {
                match selected(client, namespace, name).await? {
                    Some(0) => bail!(
                        "it is stored, but no cluster is selected; `windrose explain placement {name} -n {namespace}` \
                     says why"
                    ),
                    Some(count) if count == *cluster_count && state == RolloutState::Complete => {
                        let is_newer =
                            |it: &Part| it.status.as_ref().is_some_and(|now| now.generation > it.generation);
                        return Ok(Outcome {
                            cluster_count: count,
                            was_overtaken: parts.iter().any(is_newer),
                        });
                    }
                    Some(count) if count == *cluster_count => bars.say("state", format!("  {message}"))?,
                    _ => {}
                }
            }
            RolloutState::Failed if failing_since.is_some_and(|since| since.elapsed() > FAILURE_GRACE) => {
                bail!(
                    "it has failed: {message}\n{}, or see `windrose describe app {name} -n {namespace}`",
                    remedy(message)
                )
            }
            RolloutState::Aborted | RolloutState::Deleting => bail!("{message}"),
            RolloutState::Paused => bars.say("state", format!("  {message}"))?,
            _ => {}
        }
        let obstacle = parts.iter().find_map(|part| part.slowest.as_ref()).map(describe);
        if let Some(obstacle) = obstacle.as_ref().filter(|_| reminded.elapsed() > REMINDER_INTERVAL) {
            bars.say("obstacle", format!("  {obstacle}"))?;
            reminded = Instant::now();
        }
        if !timeout.is_zero() && began.elapsed() > timeout {
            let cause =
                obstacle.filter(|_| state == RolloutState::Progressing).unwrap_or_else(|| message.clone());
            bail!("it is not complete after {}, and goes on: {cause}", humantime::format_duration(timeout));
        }
    }
}

/// What to try after a rollout has failed with this message.
fn remedy(message: &str) -> &'static str {
    if message.contains(r#": namespaces ""#) {
        "Create the namespace, deploy with --create-namespace"
    } else if message.contains(" hook ") || message.contains(": Job ") {
        "Deploy a corrected version, add --retry to run it again"
    } else {
        "Deploy a corrected version"
    }
}

impl Part {
    fn update(&mut self, report: WatchRolloutStatusResponse, bars: &mut Bars) -> Result<()> {
        self.status = report.status.filter(|it| it.generation >= self.generation);
        let current = report.clusters.into_iter().filter(|_| self.status.is_some());
        let (failures, others): (Vec<_>, Vec<_>) =
            current.partition(|work| work.state() == WorkState::Failed);
        self.slowest = others.into_iter().next();
        for failed in failures {
            let line = format!("  {} has failed: {}", failed.cluster, output::cause(failed.cause.as_ref()));
            bars.say(&format!("{}/{}", self.name, failed.cluster), line)?;
        }
        Ok(())
    }
}

/// It never ends: after a break it begins again.
fn reports(
    client: Client,
    namespace: String,
    name: String,
) -> LocalBoxStream<'static, Result<WatchRolloutStatusResponse, Status>> {
    let states = [WorkState::Failed, WorkState::Progressing, WorkState::Deleting].map(Into::into).into();
    let request = WatchRolloutStatusRequest { namespace, name, states, limit: NAMED_CLUSTERS };
    let pauses = stream::iter(std::iter::once(Duration::ZERO).chain(std::iter::repeat(RECONNECT_PAUSE)));
    let calls = pauses.then(move |pause| {
        let (mut service, request) = (client.status(), request.clone());
        async move {
            sleep(pause).await;
            service.watch_rollout_status(request).await.map(tonic::Response::into_inner)
        }
    });
    calls.try_flatten().boxed_local()
}

/// How many clusters the placement selects, once it has taken up its latest spec.
async fn selected(client: &Client, namespace: &str, name: &str) -> Result<Option<i32>> {
    let request = GetPlacementRequest { namespace: namespace.to_owned(), name: name.to_owned() };
    let placement = match client.placements().get_placement(request).await {
        Err(lost) if is_transient(&lost) => return Ok(None),
        answer => answer.map_err(refusal)?.into_inner().placement.unwrap_or_default(),
    };
    let generation = placement.metadata.unwrap_or_default().generation;
    // OCM's scheduler does not say which generation it has seen.
    let is_current = (placement.conditions.iter())
        .any(|it| it.r#type == PLACEMENT_SATISFIED && [0, generation].contains(&it.observed_generation));
    Ok(is_current.then_some(placement.selected_cluster_count))
}

/// The state of the part that most needs attention. A group is as far as it is in the part that lags most.
fn merge(parts: &[Part]) -> RolloutStatus {
    let Some(all) = parts.iter().map(|part| part.status.as_ref()).collect::<Option<Vec<_>>>() else {
        return RolloutStatus {
            message: "the status service has not reported".to_owned(),
            ..Default::default()
        };
    };
    let urgency = |status: &&&RolloutStatus| match status.state() {
        RolloutState::Deleting | RolloutState::Aborted => 0,
        RolloutState::Failed => 1,
        RolloutState::Blocked | RolloutState::Paused => 2,
        RolloutState::Progressing | RolloutState::Unspecified => 3,
        RolloutState::Waiting => 4,
        RolloutState::Complete => 5,
    };
    let mut whole = all.iter().min_by_key(urgency).map(|&it| it.clone()).unwrap_or_default();
    for group in &mut whole.groups {
        let index = group.index;
        for other in all.iter().flat_map(|status| &status.groups).filter(|it| it.index == index) {
            group.succeeded_count = group.succeeded_count.min(other.succeeded_count);
            group.progressing_count = group.progressing_count.max(other.progressing_count);
            group.failed_count = group.failed_count.max(other.failed_count);
        }
    }
    whole
}

fn bar(group: &GroupProgress, group_count: usize) -> Bar {
    let label = match group.name.as_str() {
        "" if group_count == 1 => "clusters",
        "" => "others",
        name => name,
    };
    let mut text = format!("{}/{} healthy", group.succeeded_count, group.cluster_count);
    for (count, word) in [(group.progressing_count, "under way"), (group.failed_count, "failed")] {
        if count > 0 {
            text += &format!(", {count} {word}");
        }
    }
    let [done, total] = [group.succeeded_count, group.cluster_count].map(|it| it.unsigned_abs().into());
    Bar { label: label.to_owned(), done, total, text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn part(state: RolloutState, succeeded_count: i32, failed_count: i32) -> Part {
        let group = GroupProgress { cluster_count: 3, succeeded_count, failed_count, ..Default::default() };
        let status = RolloutStatus { state: state.into(), groups: vec![group], ..Default::default() };
        Part { name: String::new(), generation: 0, status: Some(status), slowest: None }
    }

    #[test]
    fn an_app_is_only_as_far_as_its_slowest_part() {
        let complete = || part(RolloutState::Complete, 3, 0);
        let whole = merge(&[complete(), part(RolloutState::Waiting, 1, 0), part(RolloutState::Failed, 2, 1)]);
        assert_eq!(whole.state(), RolloutState::Failed);
        assert_eq!(bar(&whole.groups[0], 1).text, "1/3 healthy, 1 failed");
        assert_eq!(merge(&[complete(), complete()]).state(), RolloutState::Complete);
        assert_ne!(merge(&[complete(), Part { status: None, ..complete() }]).state(), RolloutState::Complete);
    }
}
