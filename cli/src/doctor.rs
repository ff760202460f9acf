//! `windrose doctor`: from the connection to the clusters, what is broken and what to do about it.

use anyhow::{Context, Result, ensure};
use tonic::{Code, Status};
use windrose_api::cluster::PLACEMENT_MISCONFIGURED;
use windrose_api::message::truncated_list;
use windrose_api::work::{APP_LABEL, RolloutPhase};
use windrose_proto::v1::{self, ClusterState, ConditionStatus, Metadata};

use crate::client::{self, GatewayClient, NO_HUB, dial, rpc_error};
use crate::get::{Listed, ListedState};
use crate::output::{self, counted};
use crate::overview::{
    FleetOverview, MAX_ROWS, Overview, blocked_removal, clusters_of, halted_rollout, owners_of,
};
use crate::version::{self, ServiceHealth};

/// The most rollouts that are named for running as administrator.
const MAX_ADMIN_ROLLOUTS: usize = 100;

#[derive(Debug, clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    overview: Overview,
}

/// A failed check, and what to do about it.
struct FailedCheck {
    message: String,
    hint: String,
}

/// Prints the result of each check, and counts the problems.
#[derive(Default)]
struct DoctorReport {
    problems: usize,
}

impl Doctor {
    pub(crate) async fn run(self) -> Result<()> {
        let mut report = DoctorReport::default();
        if let Err(error) = self.run_checks(&mut report).await {
            let hint = client::hint_of(&error).unwrap_or_default().to_owned();
            report.fail(&FailedCheck { message: format!("{error:#}"), hint })?;
        }
        ensure!(report.problems == 0, "{} found", counted(report.problems, "problem"));
        Ok(())
    }

    /// Returns an error for a problem that prevents the later checks.
    async fn run_checks(&self, report: &mut DoctorReport) -> Result<()> {
        let hub = self.overview.connection.hub()?.context(NO_HUB)?;
        let channel = dial(&hub).await?;
        output::print_check(
            true,
            &format!("the gateway at {} answers, and its certificate is trusted", hub.server),
        )?;
        report.check_services(&version::probe(&channel).await)?;

        let client = GatewayClient::new(channel, &hub.token().await?)?;
        let FleetOverview { clusters, placements, rollouts, addons, failures } =
            self.overview.read(&client).await?;
        for status in [clusters.as_ref().err(), rollouts.as_ref().err(), failures.as_ref().err()] {
            if let Some(status) = status.filter(|status| status.code() == Code::Unauthenticated) {
                return Err(rpc_error(status.clone()));
            }
        }
        match clusters {
            Ok(none) if none.is_empty() => report.fail(&FailedCheck {
                message: "no cluster has joined".to_owned(),
                hint: "`windrose cluster token NAME` prints the command that joins one".to_owned(),
            })?,
            clusters => report.check_each("cluster", clusters, check_cluster)?,
        }
        report.check_each("placement", placements, check_placement)?;
        let as_admin = rollouts.iter().flatten().filter(|rollout| rollout.executor.is_empty());
        let as_admin: Vec<_> = as_admin
            .map(Listed::metadata)
            .map(|metadata| format!("{}/{}", metadata.namespace, metadata.name))
            .collect();
        report.check_each("rollout", rollouts, check_rollout)?;
        if !as_admin.is_empty() {
            let names = truncated_list(&as_admin, MAX_ADMIN_ROLLOUTS, as_admin.len());
            output::line(format!(
                "note  running as administrator on the clusters, and not as a team: {names}"
            ))?;
        }
        report.check_each("add-on", addons, check_addon)?;
        let one_work = v1::ListWorksRequest { page_size: 1, ..Default::default() };
        if let Err(status) = client.status().list_works(one_work).await
            && status.code() == Code::NotFound
        {
            report.fail(&FailedCheck {
                message: format!("works cannot be read: {}", status.message()),
                hint: String::new(),
            })?;
        }
        report.check_each("failing work", failures.map(|response| response.failures), |failed| {
            Some(describe_failure(failed))
        })
    }
}

impl DoctorReport {
    fn fail(&mut self, FailedCheck { message, hint }: &FailedCheck) -> Result<()> {
        self.problems += 1;
        output::print_check(false, message)?;
        if hint.is_empty() { Ok(()) } else { output::line(format!("      {hint}")) }
    }

    fn check_services(&mut self, services: &[(&str, ServiceHealth)]) -> Result<()> {
        let mut serving = Vec::new();
        for (name, health) in services {
            match health {
                ServiceHealth::Serving(version) if version == version::CLIENT_VERSION => {
                    serving.push((*name).to_owned());
                }
                ServiceHealth::Serving(version) => serving.push(format!("{name} (version {version})")),
                ServiceHealth::Absent => {}
                ServiceHealth::Down => self.fail(&FailedCheck {
                    message: format!("the {name} service is not serving"),
                    hint: format!(
                        "read the log of windrose-{name} on the hub, or logs/ in a sandbox's folder"
                    ),
                })?,
            }
        }
        if serving.is_empty() {
            Ok(())
        } else {
            output::print_check(true, &format!("serving: {}", serving.join(", ")))
        }
    }

    fn check_each<T>(
        &mut self,
        noun: &str,
        all: Result<Vec<T>, Status>,
        check: fn(&T) -> Option<FailedCheck>,
    ) -> Result<()> {
        let all = match all {
            Ok(all) => all,
            Err(status) if matches!(status.code(), Code::PermissionDenied | Code::Unimplemented) => {
                return output::line(format!("skip  {noun}s: {}", status.message()));
            }
            Err(status) => {
                let message = format!("{noun}s cannot be read: {}", rpc_error(status));
                return self.fail(&FailedCheck { message, hint: String::new() });
            }
        };
        let problems: Vec<_> = all.iter().filter_map(check).collect();
        problems.iter().take(MAX_ROWS).try_for_each(|problem| self.fail(problem))?;
        match problems.len() {
            0 => output::print_check(true, &counted(all.len(), noun)),
            count if count > MAX_ROWS => {
                self.problems += count - MAX_ROWS;
                output::print_check(false, &format!("and {} more like these", count - MAX_ROWS))
            }
            _ => Ok(()),
        }
    }
}

fn check_cluster(cluster: &v1::Cluster) -> Option<FailedCheck> {
    let name = cluster.metadata().name;
    let hint = match cluster.state() {
        _ if !cluster.unsigned_request.is_empty() => format!(
            "a hub that signs no certificates, such as EKS, is joined through its broker: run `windrose install \
             --broker` on the hub, and then the command from `windrose cluster token {name} --broker`"
        ),
        ClusterState::Pending => format!("if you know it, run `windrose cluster accept {name}`"),
        ClusterState::Joining | ClusterState::Unreachable => {
            "check that its agent runs, and that it can reach the hub".to_owned()
        }
        ClusterState::Unavailable => "check its API server".to_owned(),
        _ => return check_orphans(cluster),
    };
    Some(FailedCheck {
        message: format!("cluster {name} is {:?}: {}", cluster.state(), cluster.message),
        hint,
    })
}

fn check_orphans(cluster: &v1::Cluster) -> Option<FailedCheck> {
    let name = cluster.metadata().name;
    let first = &cluster.orphans.first()?.work;
    Some(FailedCheck {
        message: format!(
            "cluster {name} runs {} that the hub no longer has, such as {first}",
            counted(cluster.orphans.len(), "work")
        ),
        hint: format!("restore them on the hub, or run `windrose cluster prune {name}`"),
    })
}

fn check_placement(placement: &v1::Placement) -> Option<FailedCheck> {
    let Metadata { namespace, name, .. } = placement.metadata();
    let is_misconfigured = placement.conditions.iter().any(|condition| {
        condition.r#type == PLACEMENT_MISCONFIGURED && condition.status() == ConditionStatus::True
    });
    let fault = match placement.selected_cluster_count {
        _ if is_misconfigured => "is misconfigured",
        0 => "selects no cluster",
        _ => return None,
    };
    Some(FailedCheck {
        message: format!("placement {namespace}/{name} {fault}: {}", placement.detail()),
        hint: format!("see `windrose explain placement {name} -n {namespace}`"),
    })
}

fn check_rollout(rollout: &v1::Rollout) -> Option<FailedCheck> {
    let Metadata { namespace, name, labels, .. } = rollout.metadata();
    let kind = if labels.get(APP_LABEL) == Some(&name) { "app" } else { "rollout" };
    let state = ListedState::of(rollout);
    let describe = format!("see `windrose describe {kind} {name} -n {namespace}`");
    let (message, hint) = match state {
        ListedState::Phase(RolloutPhase::Blocked | RolloutPhase::Failed | RolloutPhase::Aborted)
        | ListedState::Degraded => (format!("is {state}"), describe),
        ListedState::SourceFailed | ListedState::SourceWaiting => {
            ("is behind its source".to_owned(), describe)
        }
        ListedState::DeletionStuck => ("cannot be deleted".to_owned(), describe),
        ListedState::RemovalBlocked => (
            "has a removal blocked".to_owned(),
            format!(
                "select those clusters again, or see `windrose rollout confirm {name} -n {namespace} --dry-run`"
            ),
        ),
        _ => return None,
    };
    Some(FailedCheck { message: format!("{kind} {namespace}/{name} {message}: {}", rollout.detail()), hint })
}

fn check_addon(addon: &v1::Addon) -> Option<FailedCheck> {
    if let Some(blocked) = blocked_removal(addon) {
        return Some(FailedCheck {
            message: format!("add-on {} has a removal blocked: {}", addon.name, blocked.message),
            hint: "select those clusters again, or set its spec.installStrategy.confirmRemoval".to_owned(),
        });
    }
    if let Some((RolloutPhase::Blocked, blocked)) = halted_rollout(addon) {
        return Some(FailedCheck {
            message: format!("add-on {} is blocked: {}", addon.name, blocked.message),
            hint: format!("see `windrose addon status {}`", addon.name),
        });
    }
    (addon.failed_count > 0).then(|| FailedCheck {
        message: format!("add-on {} has failed on {}", addon.name, counted(addon.failed_count, "cluster")),
        hint: format!("see `windrose addon status {}`", addon.name),
    })
}

fn describe_failure(failure: &v1::Failure) -> FailedCheck {
    let describe =
        |work: &v1::WorkStatus| format!("see `windrose describe work {} -n {}`", work.work, work.cluster);
    FailedCheck {
        message: format!(
            "{} on {}: {}",
            owners_of(failure),
            clusters_of(failure),
            output::cause(failure.cause.as_ref())
        ),
        hint: failure.works.first().map(describe).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_add_on_whose_placement_is_blocked_is_a_problem() {
        for (reason, is_problem) in [("Blocked", true), ("Completed", false)] {
            let conditions = vec![v1::Condition { reason: reason.to_owned(), ..Default::default() }];
            let placements = vec![v1::AddonPlacement { conditions, ..Default::default() }];
            assert_eq!(check_addon(&v1::Addon { placements, ..Default::default() }).is_some(), is_problem);
        }
    }
}
