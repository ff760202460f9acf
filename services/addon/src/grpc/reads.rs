//! The RPCs that only read. They answer from the cache.

use parking_lot::Mutex;
use serde_json::json;
use tonic::Status;
use windrose_api::addon::{
    AddOnDeploymentConfig, AddOnTemplate, ClusterManagementAddOn, InstallProgression, ManagedClusterAddOn,
};
use windrose_api::cluster::ManagedCluster;
use windrose_api::condition::ConditionStatus;
use windrose_api::work::{GateStatus, ManifestWork};
use windrose_controller::{Key, Objects};
use windrose_grpc_server::{Caller, Permission, convert, errors, paging};
use windrose_proto::v1::{self, AddonPhase};
use windrose_rollout::Progress;

use crate::cache::{Cache, Name};
use crate::configs::{self, PinnedConfig};
use crate::instance::live_works;
use crate::render::{RenderedAddon, hook_work};
use crate::rollout::PlacementConfigs;
use crate::view::{AddonInstance, CachedAddon};

pub(super) fn list(cache: &Cache, request: &v1::ListAddonsRequest) -> Result<v1::ListAddonsResponse, Status> {
    let (page, next_page_token) = paging::page(
        cache.addons.values(),
        |addon| addon.name.clone(),
        request.page_size,
        &request.page_token,
    )?;
    Ok(v1::ListAddonsResponse {
        addons: page.into_iter().map(|addon| summary(cache, addon)).collect(),
        next_page_token,
    })
}

pub(super) fn status(
    cache: &Cache,
    request: &v1::GetAddonStatusRequest,
) -> Result<v1::GetAddonStatusResponse, Status> {
    let addon = find(cache, &request.name)?;
    let all = cache.instances.of_addon(&addon.name);
    let (page, next_page_token) =
        paging::page(all, |(name, _)| name.to_string(), request.page_size, &request.page_token)?;
    let clusters = page.into_iter().map(|(cluster, instance)| cluster_addon(cluster, instance)).collect();
    Ok(v1::GetAddonStatusResponse { addon: Some(summary(cache, addon)), clusters, next_page_token })
}

fn find<'a>(cache: &'a Cache, name: &str) -> Result<&'a CachedAddon, Status> {
    cache
        .addons
        .get(name)
        .map(|addon| &**addon)
        .ok_or_else(|| Status::not_found(format!("there is no add-on {name}")))
}

fn summary(cache: &Cache, addon: &CachedAddon) -> v1::Addon {
    let count = |predicate: fn(&AddonInstance) -> bool| {
        convert::count(
            cache.instances.of_addon(&addon.name).filter(|(_, instance)| predicate(instance)).count(),
        )
    };
    v1::Addon {
        name: addon.name.clone(),
        display_name: addon
            .spec
            .install
            .add_on_meta
            .as_ref()
            .and_then(|meta| meta.display_name.clone())
            .unwrap_or_default(),
        generation: addon.generation,
        from_template: addon.is_template(),
        depends_on: addon.spec.install.depends_on.clone(),
        paused: addon.is_paused(),
        placements: addon.status.install_progressions.iter().map(placement).collect(),
        conditions: convert::conditions(&addon.status.conditions),
        cluster_count: count(|_| true),
        available_count: count(|instance| instance.summary.available == ConditionStatus::True),
        completed_count: count(|instance| phase(instance) == AddonPhase::Completed),
        failed_count: count(|instance| phase(instance) == AddonPhase::Failed),
    }
}

fn placement(progression: &InstallProgression) -> v1::AddonPlacement {
    let references = progression.config_references.iter();
    let desired = references
        .filter_map(|reference| PinnedConfig::of(&reference.kind, reference.desired_config.as_ref()));
    v1::AddonPlacement {
        placement: Some(v1::ResourceName {
            namespace: progression.namespace.clone(),
            name: progression.name.clone(),
        }),
        conditions: convert::conditions(&progression.conditions),
        revision: progression.revision().unwrap_or_default().to_owned(),
        gates: progression.gates.iter().map(gate).collect(),
        configs: desired.map(|pinned| config(&pinned)).collect(),
    }
}

fn gate(status: &GateStatus) -> v1::AddonGate {
    v1::AddonGate {
        name: status.name.clone(),
        reach_time: Some(convert::time(status.reached_time.0)),
        pass_time: status.passed_time.as_ref().map(|time| convert::time(time.0)),
        awaits_approval: status.awaits_approval,
        approved_by: status.approved_by.clone().unwrap_or_default(),
    }
}

fn phase(instance: &AddonInstance) -> AddonPhase {
    match instance.summary.progress {
        _ if instance.terminating => AddonPhase::Deleting,
        _ if !instance.summary.is_configured => AddonPhase::Waiting,
        Progress::Running { .. } => AddonPhase::Progressing,
        Progress::Succeeded { .. } => AddonPhase::Completed,
        Progress::Failed => AddonPhase::Failed,
    }
}

fn cluster_addon(cluster: &Name, instance: &AddonInstance) -> v1::ClusterAddon {
    let status = instance.status();
    let conditions = &status.state.conditions;
    let hook = conditions.get(crate::instance::HOOK_COMPLETED).filter(|_| instance.terminating);
    v1::ClusterAddon {
        cluster: cluster.to_string(),
        phase: phase(instance).into(),
        cause: hook.map_or(&*instance.summary.cause, |condition| &condition.message).to_owned(),
        configs: configs::from_status(&status).iter().map(config).collect(),
        conditions: convert::conditions(conditions),
    }
}

fn config(PinnedConfig { kind, version }: &PinnedConfig) -> v1::AddonConfig {
    v1::AddonConfig {
        group: kind.group.clone(),
        resource: kind.resource.clone(),
        namespace: version.name.namespace.clone(),
        name: version.name.name.clone(),
        spec_hash: version.spec_hash.clone(),
    }
}

/// Renders with the same code that writes the works, from the configs that the cluster has or will get next.
pub(super) async fn render(
    caller: &Caller,
    cache: &Mutex<Cache>,
    request: &v1::RenderAddonRequest,
) -> Result<v1::RenderAddonResponse, Status> {
    let v1::RenderAddonRequest { name, cluster } = request;
    errors::require("name", name)?;
    errors::require("cluster", cluster)?;
    caller.require_and_wait_ready(&Permission::to::<ClusterManagementAddOn>("get", "").named(name)).await?;
    caller.require_and_wait_ready(&Permission::to::<ManagedCluster>("get", "").named(cluster)).await?;
    caller.require_and_wait_ready(&Permission::to::<ManagedClusterAddOn>("get", cluster).named(name)).await?;
    let key = Key::new(cluster.as_str(), name.as_str());
    let (configs, rendering) = rendering_for(&cache.lock(), &key)?;
    for config in configs.iter().filter(|config| config.is_built_in()) {
        let permission = match config.kind.is_template() {
            true => Permission::to::<AddOnTemplate>("get", ""),
            false => Permission::to::<AddOnDeploymentConfig>("get", &config.version.name.namespace),
        };
        caller.require_and_wait_ready(&permission.named(&config.version.name.name)).await?;
    }
    let rendering = rendering.map_err(Status::failed_precondition)?;
    let existing = live_works(&Objects::of::<ManifestWork>(caller.client()), &key)
        .await
        .map_err(errors::from_kubernetes)?;
    let document = |mut work: ManifestWork| {
        work.metadata.generation = None;
        work.metadata
            .annotations
            .iter_mut()
            .for_each(|all| all.retain(|key, _| !key.starts_with("windrose.dev/")));
        json!(work).to_string()
    };
    Ok(v1::RenderAddonResponse {
        works: rendering.works(&key, &existing).into_iter().map(document).collect(),
        pre_delete_work: rendering.hook.map(|spec| document(hook_work(&key, spec))).unwrap_or_default(),
        configs: configs.iter().map(config).collect(),
    })
}

/// The inner error reveals the configs' content, so only a caller who may read the configs may see it.
fn rendering_for(
    cache: &Cache,
    key: &Key,
) -> Result<(Vec<PinnedConfig>, Result<RenderedAddon, String>), Status> {
    let addon = find(cache, &key.name)?;
    if !cache.clusters.contains_key(&key.namespace) {
        return Err(Status::not_found(format!("there is no cluster {}", key.namespace)));
    }
    if !addon.is_template() {
        return Err(Status::failed_precondition(format!(
            "{} has no template: its own manager renders it",
            key.name
        )));
    }
    let placement_configs = PlacementConfigs::of(cache, addon);
    let placed = placement_configs
        .configs_at(placement_configs.position_of(&key.namespace).map_err(Status::failed_precondition)?);
    let configs = cache.configs.overlay(
        addon,
        placed,
        cache.instances.get(key).map_or(&[], |instance| &instance.configs),
        &[],
    );
    let rendering = crate::render::render(&cache.configs, &configs, &cache.render_target(key));
    Ok((configs, rendering))
}
