//! `windrose doctor`: from the connection to the clusters, what is broken and what to do about it.

use anyhow::{Context, Result, ensure};
use tonic::{Code, Status};
use windrose_api::cluster::PLACEMENT_MISCONFIGURED;
use windrose_api::work::rollout_reason::{ABORTED, BLOCKED, FAILED};
use windrose_api::work::{APP_LABEL, DEGRADED, REMOVAL_BLOCKED};
use windrose_proto::v1::{self, ClusterState, ConditionStatus, Metadata};

use crate::client::{self, Client, NO_HUB, dial, refusal};
use crate::get::{DELETION_STUCK, Listed, rollout_state};
use crate::output::{self, counted};
use crate::overview::{Fleet, Overview, SHOWN, blocked_removal, owners_of, where_of};
use crate::removal::first_of;
use crate::version::{self, Health};

/// The most rollouts that are named for running as administrator.
const MAX_UNCONFINED: usize = 100;

#[derive(Debug, clap::Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    overview: Overview,
}

/// A failed check, and what to do about it.
struct Problem {
    what: String,
    remedy: String,
}

/// Prints the result of each check, and counts the problems.
#[derive(Default)]
struct Report {
    problems: usize,
}

impl Doctor {
    pub(crate) async fn run(self) -> Result<()> {
        let mut report = Report::default();
        if let Err(error) = self.examine(&mut report).await {
            let hint = client::advice(&error).unwrap_or_default().to_owned();
            report.fail(&Problem { what: format!("{error:#}"), remedy: hint })?;
        }
        ensure!(report.problems == 0, "{} found", counted(report.problems, "problem"));
        Ok(())
    }

    /// Returns an error for a problem that prevents the later checks.
    async fn examine(&self, report: &mut Report) -> Result<()> {
        let hub = self.overview.connection.hub()?.context(NO_HUB)?;
        let channel = dial(&hub).await?;
        output::verdict(
            true,
            &format!("the gateway at {} answers, and its certificate is trusted", hub.server),
        )?;
        report.services(&version::probe(&channel).await)?;

        let client = Client::new(channel, &hub.token().await?)?;
        let Fleet { clusters, placements, rollouts, addons, failures } = self.overview.read(&client).await;
        for status in [clusters.as_ref().err(), rollouts.as_ref().err(), failures.as_ref().err()] {
            if let Some(status) = status.filter(|status| status.code() == Code::Unauthenticated) {
                return Err(refusal(status.clone()));
            }
        }
        match clusters {
            Ok(none) if none.is_empty() => report.fail(&Problem {
                what: "no cluster has joined".to_owned(),
                remedy: "`windrose cluster token NAME` prints the command that joins one".to_owned(),
            })?,
            clusters => report.each("cluster", clusters, cluster)?,
        }
        report.each("placement", placements, placement)?;
        let as_admin = rollouts.iter().flatten().filter(|rollout| rollout.executor.is_empty());
        let as_admin: Vec<_> = as_admin
            .map(Listed::metadata)
            .map(|metadata| format!("{}/{}", metadata.namespace, metadata.name))
            .collect();
        report.each("rollout", rollouts, rollout)?;
        if !as_admin.is_empty() {
            let names = first_of(as_admin.iter().cloned(), MAX_UNCONFINED, as_admin.len().try_into()?);
            output::line(format!(
                "note  running as administrator on the clusters, and not as a team: {names}"
            ))?;
        }
        report.each("add-on", addons, addon)?;
        let one_work = v1::ListWorksRequest { page_size: 1, ..Default::default() };
        if let Err(status) = client.status().list_works(one_work).await
            && status.code() == Code::NotFound
        {
            report.fail(&Problem {
                what: format!("works cannot be read: {}", status.message()),
                remedy: String::new(),
            })?;
        }
        report
            .each("failing work", failures.map(|response| response.failures), |failed| Some(failure(failed)))
    }
}

impl Report {
    fn fail(&mut self, Problem { what: message, remedy: hint }: &Problem) -> Result<()> {
        self.problems += 1;
        output::verdict(false, message)?;
        if hint.is_empty() { Ok(()) } else { output::line(format!("      {hint}")) }
    }

    fn services(&mut self, services: &[(&str, Health)]) -> Result<()> {
        let mut serving = Vec::new();
        for (name, health) in services {
            match health {
                Health::Serving(version) if version == version::OWN => serving.push((*name).to_owned()),
                Health::Serving(version) => serving.push(format!("{name} (version {version})")),
                Health::Absent => {}
                Health::Down => self.fail(&Problem {
                    what: format!("the {name} service is not serving"),
                    remedy: format!(
                        "read the log of windrose-{name} on the hub, or logs/ in a sandbox's folder"
                    ),
                })?,
            }
        }
        if serving.is_empty() {
            Ok(())
        } else {
            output::verdict(true, &format!("serving: {}", serving.join(", ")))
        }
    }

    fn each<T>(
        &mut self,
        noun: &str,
        all: Result<Vec<T>, Status>,
        check: fn(&T) -> Option<Problem>,
    ) -> Result<()> {
        let all = match all {
            Ok(all) => all,
            Err(status) if matches!(status.code(), Code::PermissionDenied | Code::Unimplemented) => {
                return output::line(format!("skip  {noun}s: {}", status.message()));
            }
            Err(status) => {
                let message = format!("{noun}s cannot be read: {}", refusal(status));
                return self.fail(&Problem { what: message, remedy: String::new() });
            }
        };
        let problems: Vec<_> = all.iter().filter_map(check).collect();
        problems.iter().take(SHOWN).try_for_each(|problem| self.fail(problem))?;
        match problems.len() {
            0 => output::verdict(true, &counted(all.len(), noun)),
            count if count > SHOWN => {
                self.problems += count - SHOWN;
                output::verdict(false, &format!("and {} more like these", count - SHOWN))
            }
            _ => Ok(()),
        }
    }
}

fn cluster(cluster: &v1::Cluster) -> Option<Problem> {
    let name = cluster.metadata().name;
    let hint = match cluster.state() {
        ClusterState::Pending => format!("if you know it, run `windrose cluster accept {name}`"),
        ClusterState::Joining | ClusterState::Unreachable => {
            "check that its agent runs, and that it can reach the hub".to_owned()
        }
        ClusterState::Unavailable => "check its API server".to_owned(),
        _ => return orphans(cluster),
    };
    Some(Problem {
        what: format!("cluster {name} is {:?}: {}", cluster.state(), cluster.message),
        remedy: hint,
    })
}

fn orphans(cluster: &v1::Cluster) -> Option<Problem> {
    let name = cluster.metadata().name;
    let first = &cluster.orphans.first()?.work;
    Some(Problem {
        what: format!(
            "cluster {name} runs {} that the hub no longer has, such as {first}",
            counted(cluster.orphans.len(), "work")
        ),
        remedy: format!("restore them on the hub, or run `windrose cluster prune {name}`"),
    })
}

fn placement(placement: &v1::Placement) -> Option<Problem> {
    let Metadata { namespace, name, .. } = placement.metadata();
    let is_misconfigured = placement.conditions.iter().any(|condition| {
        condition.r#type == PLACEMENT_MISCONFIGURED && condition.status() == ConditionStatus::True
    });
    let fault = match placement.selected_cluster_count {
        _ if is_misconfigured => "is misconfigured",
        0 => "selects no cluster",
        _ => return None,
    };
    Some(Problem {
        what: format!("placement {namespace}/{name} {fault}: {}", placement.detail()),
        remedy: format!("see `windrose explain placement {name} -n {namespace}`"),
    })
}

fn rollout(rollout: &v1::Rollout) -> Option<Problem> {
    let Metadata { namespace, name, labels, .. } = rollout.metadata();
    let kind = if labels.get(APP_LABEL) == Some(&name) { "app" } else { "rollout" };
    let state = rollout_state(rollout);
    let describe = format!("see `windrose describe {kind} {name} -n {namespace}`");
    let (message, hint) = match state.as_str() {
        BLOCKED | FAILED | ABORTED | DEGRADED => (format!("is {state}"), describe),
        DELETION_STUCK => ("cannot be deleted".to_owned(), describe),
        REMOVAL_BLOCKED => (
            "has a removal blocked".to_owned(),
            format!(
                "select those clusters again, or see `windrose rollout confirm {name} -n {namespace} --dry-run`"
            ),
        ),
        _ => return None,
    };
    Some(Problem { what: format!("{kind} {namespace}/{name} {message}: {}", rollout.detail()), remedy: hint })
}

fn addon(addon: &v1::Addon) -> Option<Problem> {
    if let Some(blocked) = blocked_removal(addon) {
        return Some(Problem {
            what: format!("add-on {} has a removal blocked: {}", addon.name, blocked.message),
            remedy: "select those clusters again, or set its spec.installStrategy.confirmRemoval".to_owned(),
        });
    }
    let mut conditions = addon.placements.iter().flat_map(|placement| &placement.conditions);
    if let Some(blocked) = conditions.find(|condition| condition.reason == BLOCKED) {
        return Some(Problem {
            what: format!("add-on {} is blocked: {}", addon.name, blocked.message),
            remedy: format!("see `windrose addon status {}`", addon.name),
        });
    }
    (addon.failed_count > 0).then(|| Problem {
        what: format!("add-on {} has failed on {}", addon.name, counted(addon.failed_count, "cluster")),
        remedy: format!("see `windrose addon status {}`", addon.name),
    })
}

fn failure(failure: &v1::Failure) -> Problem {
    let describe =
        |work: &v1::WorkStatus| format!("see `windrose describe work {} -n {}`", work.work, work.cluster);
    Problem {
        what: format!(
            "{} on {}: {}",
            owners_of(failure),
            where_of(failure),
            output::cause(failure.cause.as_ref())
        ),
        remedy: failure.works.first().map(describe).unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_add_on_whose_placement_is_blocked_is_a_problem() {
        for (reason, is_problem) in [(BLOCKED, true), ("Completed", false)] {
            let conditions = vec![v1::Condition { reason: reason.to_owned(), ..Default::default() }];
            let placements = vec![v1::AddonPlacement { placement: None, conditions }];
            assert_eq!(addon(&v1::Addon { placements, ..Default::default() }).is_some(), is_problem);
        }
    }
}
