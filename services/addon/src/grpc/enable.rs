//! Enables or disables an add-on, for some clusters or for a placement, with the caller's permissions.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tonic::Status;
use tracing::Span;
use windrose_api::addon::{
    ALPHA, ClusterManagementAddOn, InstallPlacement, InstallType, ManagedClusterAddOn,
};
use windrose_api::cluster::Placement;
use windrose_api::work::{RemovalConfirmation, RolloutPhase};
use windrose_controller::Key;
use windrose_grpc_server::Caller;
use windrose_grpc_server::errors::{self, from_kubernetes};
use windrose_proto::v1::addon_target::Where;
use windrose_proto::v1::{AddonTarget, DisableAddonResponse, EnableAddonResponse, ResourceName};
use windrose_rollout::whole_seconds;
use windrose_telemetry::TraceParent;

use super::documents;
use super::edit::{patch_spec, read_addon};
use crate::cache::Cache;
use crate::view::CachedAddon;

const CONFIRMATION_LIFETIME: SignedDuration = SignedDuration::from_mins(10);

pub(super) async fn enable(
    caller: &Caller,
    name: &str,
    target: Option<AddonTarget>,
    validate_only: bool,
) -> Result<EnableAddonResponse, Status> {
    let (addon, target) = resolve(caller, name, target).await?;
    let changed = match target {
        Where::Placement(placement) => add_placement(caller, &addon, &placement, validate_only).await?,
        Where::Clusters(clusters) => {
            if let Some((RolloutPhase::Blocked, why)) = CachedAddon::from(addon.clone()).suspension() {
                return Err(Status::failed_precondition(why));
            }
            let mut lacking = Vec::new();
            for cluster in &clusters.names {
                if instances(caller, cluster).get_metadata_opt(name).await.map_err(from_kubernetes)?.is_none()
                {
                    lacking.push(cluster.as_str());
                }
            }
            let object = json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn",
                "metadata": {"name": name}, "spec": {}});
            for dry_run in dry_run_flags(validate_only) {
                for cluster in &lacking {
                    documents::write::<ManagedClusterAddOn>(caller, &object, Some(cluster), dry_run).await?;
                }
            }
            !lacking.is_empty()
        }
    };
    let trace_id = TraceParent::of(&Span::current()).map(TraceParent::trace_id).unwrap_or_default();
    Ok(EnableAddonResponse { changed, trace_id, paused: addon.spec.install.paused == Some(true) })
}

pub(super) async fn disable(
    caller: &Caller,
    cache: &Mutex<Cache>,
    name: &str,
    target: Option<AddonTarget>,
    validate_only: bool,
) -> Result<DisableAddonResponse, Status> {
    let (addon, target) = resolve(caller, name, target).await?;
    match target {
        Where::Placement(placement) => {
            let strategy = &addon.spec.install.install_strategy;
            let mut others = strategy.placements.clone();
            others.retain(|other| (&other.namespace, &other.name) != (&placement.namespace, &placement.name));
            let changed = others != strategy.placements;
            if changed {
                let confirmation = confirmation(&cache.lock(), &placement, &others);
                let strategy = json!({"placements": others, "confirmRemoval": confirmation});
                patch_spec(caller, &addon, json!({"installStrategy": strategy}), validate_only).await?;
            }
            Ok(DisableAddonResponse { changed, paused: addon.spec.install.paused == Some(true) })
        }
        Where::Clusters(clusters) => {
            let mut changed = false;
            for dry_run in dry_run_flags(validate_only) {
                for cluster in &clusters.names {
                    match instances(caller, cluster)
                        .delete(name, &DeleteParams { dry_run, ..DeleteParams::background() })
                        .await
                    {
                        Err(kube::Error::Api(status)) if status.is_not_found() => {}
                        deleted => changed |= deleted.map(|_| true).map_err(from_kubernetes)?,
                    }
                }
            }
            Ok(DisableAddonResponse { changed, paused: false })
        }
    }
}

/// Disabling the add-on for a placement asks for its removal from the clusters that no other placement selects.
fn confirmation(cache: &Cache, placement: &ResourceName, others: &[InstallPlacement]) -> RemovalConfirmation {
    let selection = |namespace: &str, name: &str| cache.placements.selections.of(&Key::new(namespace, name));
    let others: Vec<_> = others.iter().map(|other| selection(&other.namespace, &other.name)).collect();
    let disabled = selection(&placement.namespace, &placement.name);
    let clusters =
        disabled.members.keys().filter(|&name| others.iter().all(|other| !other.members.contains_key(name)));
    RemovalConfirmation {
        clusters: clusters.map(ToString::to_string).collect(),
        expires: Time(whole_seconds(Timestamp::now() + CONFIRMATION_LIFETIME)),
    }
}

/// The value of `dry_run` for each round of writes. A dry run for every cluster comes first, so that a mistake in one
/// changes nothing.
fn dry_run_flags(validate_only: bool) -> impl Iterator<Item = bool> {
    [true, false].into_iter().take(if validate_only { 1 } else { 2 })
}

fn instances(caller: &Caller, cluster: &str) -> Api<ManagedClusterAddOn> {
    Api::namespaced(caller.client().clone(), cluster)
}

async fn resolve(
    caller: &Caller,
    name: &str,
    target: Option<AddonTarget>,
) -> Result<(ClusterManagementAddOn, Where), Status> {
    errors::require("name", name)?;
    let target = target
        .and_then(|target| target.r#where)
        .ok_or_else(|| errors::invalid("target", "must name clusters or a placement"))?;
    let addon = read_addon(caller, name).await?;
    match &target {
        Where::Placement(placement) => {
            errors::require("target.placement.namespace", &placement.namespace)?;
            errors::require("target.placement.name", &placement.name)?;
        }
        Where::Clusters(_) if addon.spec.install.install_strategy.r#type == InstallType::Placements => {
            return Err(Status::failed_precondition(format!(
                "the placements of {name} decide where it runs, and would undo this; change them instead"
            )));
        }
        Where::Clusters(clusters) => {
            clusters
                .names
                .iter()
                .try_for_each(|cluster| errors::require("target.clusters.names", cluster))?;
        }
    }
    Ok((addon, target))
}

async fn add_placement(
    caller: &Caller,
    addon: &ClusterManagementAddOn,
    placement: &ResourceName,
    validate_only: bool,
) -> Result<bool, Status> {
    let strategy = &addon.spec.install.install_strategy;
    let name = addon.name_any();
    let is_listed = strategy
        .placements
        .iter()
        .any(|listed| (&listed.namespace, &listed.name) == (&placement.namespace, &placement.name));
    let placements = Api::<Placement>::namespaced(caller.client().clone(), &placement.namespace);
    placements.get_metadata(&placement.name).await.map_err(from_kubernetes)?;
    if strategy.r#type == InstallType::Manual {
        let named = ListParams::default().fields(&format!("metadata.name={name}"));
        let enabled = Api::<ManagedClusterAddOn>::all(caller.client().clone()).list_metadata(&named).await;
        if let Some(cluster) =
            enabled.map_err(from_kubernetes)?.items.first().and_then(ResourceExt::namespace)
        {
            return Err(Status::failed_precondition(format!(
                "{name} was enabled by hand, as on {cluster}, and a placement would remove it wherever it does \
                 not select; if you mean that, change its installStrategy"
            )));
        }
    } else if is_listed {
        return Ok(false);
    }
    let mut gates = strategy.placements.iter().flat_map(|listed| &listed.rollout_strategy.gates);
    if let Some(gate) = gates.next().filter(|_| !is_listed) {
        return Err(Status::failed_precondition(format!(
            "the clusters of a further placement would skip the gate {} of {name}; add it to the installStrategy, \
             with a rolloutStrategy of its own",
            gate.name
        )));
    }
    let added = (!is_listed).then(|| json!({"namespace": placement.namespace, "name": placement.name}));
    let all: Vec<_> = strategy.placements.iter().map(|listed| json!(listed)).chain(added).collect();
    // What an earlier `disable` has confirmed must not let a later mistake through.
    let strategy = json!({"type": InstallType::Placements, "placements": all, "confirmRemoval": null});
    patch_spec(caller, addon, json!({"installStrategy": strategy}), validate_only).await?;
    Ok(true)
}
