//! `windrose status`, and the reading of the fleet that `windrose doctor` shares with it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use tonic::{Code, Status};
use windrose_api::work::{REMOVAL_BLOCKED, RolloutPhase};
use windrose_proto::v1::{self, ClusterState};

use crate::client::{ConnectionOptions, GatewayClient, all_pages, rpc_error};
use crate::cluster::{ORPHAN_COLUMNS, orphan_row};
use crate::describe::print_section;
use crate::get::{ListQuery, Listed, ListedState};
use crate::output::{self, Columns};

/// The most rows of one kind. `windrose get` lists the rest.
pub(crate) const MAX_ROWS: usize = 10;

#[derive(Debug, clap::Args)]
pub(crate) struct Overview {
    /// Only the rollouts in this namespace. Without it: in all, or in the context's if you may not list all
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    #[command(flatten)]
    pub connection: ConnectionOptions,
}

/// What was read from the hub. Each list has its own result, since a service may be down or the caller may lack a
/// permission.
pub(crate) struct FleetOverview {
    pub clusters: Result<Vec<v1::Cluster>, Status>,
    pub placements: Result<Vec<v1::Placement>, Status>,
    pub rollouts: Result<Vec<v1::Rollout>, Status>,
    pub addons: Result<Vec<v1::Addon>, Status>,
    /// The most widespread failures.
    pub failures: Result<v1::ListFailuresResponse, Status>,
}

impl Overview {
    pub(crate) async fn read(&self, client: &GatewayClient) -> Result<FleetOverview> {
        let fleet = Self::read_namespace(client, self.namespace.clone().unwrap_or_default()).await;
        let is_denied = fleet.rollouts.as_ref().is_err_and(|status| status.code() == Code::PermissionDenied);
        Ok(match self.connection.namespace()? {
            Some(own) if is_denied && self.namespace.is_none() => Self::read_namespace(client, own).await,
            _ => fleet,
        })
    }

    /// An empty name means all namespaces.
    async fn read_namespace(client: &GatewayClient, namespace: String) -> FleetOverview {
        let query = ListQuery { namespace, ..ListQuery::default() };
        let addons = list_addons(client);
        let failures = async {
            let scope = Some(v1::Scope { namespace: query.namespace.clone(), ..Default::default() });
            let request = v1::ListFailuresRequest { scope, page_size: 10, ..Default::default() };
            client.status().list_failures(request).await.map(tonic::Response::into_inner)
        };
        let (clusters, placements, rollouts, addons, failures) = tokio::join!(
            v1::Cluster::list(client, &query),
            v1::Placement::list(client, &query),
            v1::Rollout::list(client, &query),
            addons,
            failures
        );
        FleetOverview { clusters, placements, rollouts, addons, failures }
    }

    /// Fails only if a list cannot be read for another reason than the caller's permissions.
    pub(crate) async fn run(self) -> Result<()> {
        let fleet = self.read(&self.connection.connect().await?).await?;
        let lines = [
            (
                "Clusters:",
                fleet.clusters.as_ref().map(|clusters| {
                    count_by_state(clusters.iter().map(|cluster| format!("{:?}", cluster.state())))
                }),
            ),
            (
                "Rollouts:",
                fleet.rollouts.as_ref().map(|rollouts| {
                    count_by_state(rollouts.iter().map(|rollout| ListedState::of(rollout).to_string()))
                }),
            ),
            ("Add-ons:", fleet.addons.as_ref().map(|addons| count_by_state(addons.iter().map(addon_state)))),
            ("Failures:", fleet.failures.as_ref().map(|response| response.total_size.to_string())),
        ];
        let mut errors = lines.iter().filter_map(|(_, line)| line.as_ref().err());
        let error = errors
            .find(|status| status.code() != Code::PermissionDenied)
            .map(|&status| rpc_error(status.clone()));
        Columns::default().print(lines.map(|(title, line)| {
            vec![title.to_owned(), line.unwrap_or_else(|status| format!("unknown: {}", status.message()))]
        }))?;

        let clusters =
            fleet.clusters.iter().flatten().filter(|cluster| cluster.state() != ClusterState::Available);
        let rows = clusters
            .map(|cluster| vec![cluster.metadata().name, format!("{:?}", cluster.state()), cluster.detail()]);
        print_section("Clusters that are not available", &["NAME", "STATE", "DETAIL"], rows.take(MAX_ROWS))?;
        let orphans = fleet.clusters.iter().flatten().flat_map(|cluster| {
            cluster.orphans.iter().map(|orphan| [vec![cluster.metadata().name], orphan_row(orphan)].concat())
        });
        print_section("Orphans", &[&["CLUSTER"], ORPHAN_COLUMNS].concat(), orphans.take(MAX_ROWS))?;
        let is_in = |rollout: &v1::Rollout, phase| ListedState::of(rollout) == ListedState::Phase(phase);
        let mut rollouts: Vec<_> = fleet
            .rollouts
            .iter()
            .flatten()
            .filter(|rollout| !is_in(rollout, RolloutPhase::Complete))
            .collect();
        rollouts.sort_by_key(|rollout| is_in(rollout, RolloutPhase::Progressing));
        let rows = (rollouts.iter()).map(|rollout| {
            vec![
                rollout.metadata().namespace,
                rollout.metadata().name,
                ListedState::of(rollout).to_string(),
                rollout.detail(),
            ]
        });
        print_section(
            "Rollouts that are not complete",
            &["NAMESPACE", "NAME", "STATE", "DETAIL"],
            rows.take(MAX_ROWS),
        )?;
        let rows = fleet.addons.iter().flatten().filter_map(halted_addon_row);
        print_section("Add-ons that need attention", &["NAME", "STATE", "DETAIL"], rows.take(MAX_ROWS))?;
        let failures = fleet.failures.iter().flat_map(|response| &response.failures);
        let rows = failures.map(|failure| {
            let cause = output::cause(failure.cause.as_ref());
            vec![failure.work_count.to_string(), owners_of(failure), clusters_of(failure), cause]
        });
        print_section("Failures", &["WORKS", "OF", "ON", "CAUSE"], rows)?;
        error.map_or(Ok(()), Err)
    }
}

/// Like `edge-1, edge-2, edge-3 and more`.
pub(crate) fn clusters_of(failure: &v1::Failure) -> String {
    let clusters: BTreeSet<_> = failure.works.iter().map(|work| work.cluster.as_str()).collect();
    let has_more = clusters.len() > 3
        || usize::try_from(failure.work_count).is_ok_and(|count| count > failure.works.len());
    clusters.into_iter().take(3).collect::<Vec<_>>().join(", ") + if has_more { " and more" } else { "" }
}

/// The rollouts of the works that the failure lists, like `default/shop`. A work with no rollout is named itself.
pub(crate) fn owners_of(failure: &v1::Failure) -> String {
    let owner = |work: &v1::WorkStatus| match &work.rollout {
        Some(rollout) => format!("{}/{}", rollout.namespace, rollout.name),
        None => work.work.clone(),
    };
    Vec::from_iter(failure.works.iter().map(owner).collect::<BTreeSet<_>>()).join(", ")
}

pub(crate) async fn list_addons(client: &GatewayClient) -> Result<Vec<v1::Addon>, Status> {
    all_pages(async |page_token| {
        let request = v1::ListAddonsRequest { page_token, ..Default::default() };
        let page = client.addons().list_addons(request).await?.into_inner();
        Ok((page.addons, page.next_page_token))
    })
    .await
}

pub(crate) fn blocked_removal(addon: &v1::Addon) -> Option<&v1::Condition> {
    addon.conditions.iter().find(|condition| condition.r#type == REMOVAL_BLOCKED)
}

/// The phase and the condition of an add-on whose rollout goes no further by itself.
pub(crate) fn halted_rollout(addon: &v1::Addon) -> Option<(RolloutPhase, &v1::Condition)> {
    let of_placements = addon.placements.iter().flat_map(|placement| &placement.conditions);
    let conditions = || addon.conditions.iter().chain(of_placements.clone());
    [RolloutPhase::Blocked, RolloutPhase::Paused, RolloutPhase::Waiting]
        .into_iter()
        .find_map(|phase| Some((phase, conditions().find(|condition| condition.reason == phase.reason())?)))
}

pub(crate) fn addon_state(addon: &v1::Addon) -> String {
    match halted_rollout(addon) {
        _ if blocked_removal(addon).is_some() => REMOVAL_BLOCKED,
        _ if addon.failed_count > 0 => "Failed",
        Some((phase, _)) => phase.reason(),
        None if addon.cluster_count == 0 => "Unused",
        None if addon.available_count == addon.cluster_count => "Available",
        None => "Progressing",
    }
    .to_owned()
}

/// The row of an add-on that needs attention.
fn halted_addon_row(addon: &v1::Addon) -> Option<Vec<String>> {
    let condition = blocked_removal(addon).or(halted_rollout(addon).map(|(_, condition)| condition));
    let failures = || (addon.failed_count > 0).then(|| format!("see `windrose addon status {}`", addon.name));
    let detail = condition.map(|condition| condition.message.clone()).or_else(failures)?;
    Some(vec![addon.name.clone(), addon_state(addon), detail])
}

/// Like `3 (2 Available, 1 Unreachable)`.
fn count_by_state(states: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    let each: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
    if each.is_empty() {
        "0".to_owned()
    } else {
        format!("{} ({})", counts.values().sum::<usize>(), each.join(", "))
    }
}
