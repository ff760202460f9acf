//! `windrose addon status` and `windrose describe addon`.

use anyhow::{Context, Result};
use jiff::Timestamp;
use windrose_proto::v1::{self, AddonPhase};

use crate::client::{GatewayClient, rpc_error};
use crate::describe::{print_conditions, print_section};
use crate::output::{self, Columns};

const CLUSTER_COLUMNS: &[&str] = &["CLUSTER", "PHASE", "AVAILABLE", "CONFIGS", "CAUSE"];

pub(super) async fn status(client: &GatewayClient, name: &str) -> Result<()> {
    let (addon, clusters) = read(client, name).await?;
    for condition in &addon.conditions {
        output::line(format!("{}: {}", condition.r#type, condition.message))?;
    }
    for placement in &addon.placements {
        for v1::Condition { reason, message, .. } in &placement.conditions {
            output::line(format!("placement {}: {reason}: {message}", placement_name(placement)))?;
        }
    }
    if clusters.is_empty() {
        output::note(format!("{} is enabled on no cluster.", addon.name));
        return Ok(());
    }
    output::table(CLUSTER_COLUMNS, clusters.into_iter().map(cluster_row))
}

pub(crate) async fn describe(client: &GatewayClient, name: &str) -> Result<()> {
    let (addon, clusters) = read(client, name).await?;
    let fields = [
        ("Name:", addon.name.clone()),
        ("Paused:", addon.paused.to_string()),
        ("Available:", format!("{}/{}", addon.available_count, addon.cluster_count)),
        ("Depends on:", addon.depends_on.join(",")),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_empty());
    Columns::default().print(fields.map(|(key, value)| vec![key.to_owned(), value]))?;
    print_conditions(&addon.conditions)?;
    let placements = addon.placements.iter().map(placement_row);
    print_section("Placements", &["NAME", "REVISION", "CONFIGS", "STATE", "DETAIL"], placements)?;
    let gates = addon
        .placements
        .iter()
        .flat_map(|placement| placement.gates.iter().map(|gate| gate_row(placement, gate)));
    print_section("Gates", &["NAME", "PLACEMENT", "STATE", "SINCE", "APPROVED BY"], gates)?;
    print_section("Clusters", CLUSTER_COLUMNS, clusters.into_iter().map(cluster_row))
}

/// The add-on, and all its clusters.
async fn read(client: &GatewayClient, name: &str) -> Result<(v1::Addon, Vec<v1::ClusterAddon>)> {
    let mut request =
        v1::GetAddonStatusRequest { name: name.to_owned(), page_size: 1000, page_token: String::new() };
    let mut clusters = Vec::new();
    loop {
        let page = client.addons().get_addon_status(request.clone()).await.map_err(rpc_error)?.into_inner();
        clusters.extend(page.clusters);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            let addon = page.addon.with_context(|| format!("the hub's response lacks the add-on {name}"))?;
            return Ok((addon, clusters));
        }
    }
}

fn placement_name(placement: &v1::AddonPlacement) -> String {
    let v1::ResourceName { namespace, name } = placement.placement.clone().unwrap_or_default();
    format!("{namespace}/{name}")
}

fn placement_row(placement: &v1::AddonPlacement) -> Vec<String> {
    let v1::Condition { reason, message, .. } = placement.conditions.first().cloned().unwrap_or_default();
    vec![
        placement_name(placement),
        placement.revision.clone(),
        config_names(&placement.configs),
        reason,
        message,
    ]
}

fn gate_row(placement: &v1::AddonPlacement, gate: &v1::AddonGate) -> Vec<String> {
    let state = match gate.pass_time {
        Some(_) => "Open",
        None if gate.awaits_approval => "AwaitsApproval",
        None => "Shut",
    };
    let since = gate.pass_time.or(gate.reach_time).and_then(|time| Timestamp::from_second(time.seconds).ok());
    let since = since.map(|time| time.to_string()).unwrap_or_default();
    vec![gate.name.clone(), placement_name(placement), state.to_owned(), since, gate.approved_by.clone()]
}

fn cluster_row(addon: v1::ClusterAddon) -> Vec<String> {
    let phase = match addon.phase() {
        AddonPhase::Unspecified => "Unknown".to_owned(),
        phase => format!("{phase:?}"),
    };
    let available = addon
        .conditions
        .iter()
        .find(|condition| condition.r#type == "Available")
        .map_or(v1::ConditionStatus::Unknown, v1::Condition::status);
    vec![addon.cluster, phase, format!("{available:?}"), config_names(&addon.configs), addon.cause]
}

fn config_names(configs: &[v1::AddonConfig]) -> String {
    configs.iter().map(|config| config.name.as_str()).collect::<Vec<_>>().join(",")
}
