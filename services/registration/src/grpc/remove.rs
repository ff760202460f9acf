//! Starts a cluster's removal, and lists the workloads that are deleted or kept with it.

use std::time::Duration;

use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::Status;
use windrose_api::cluster::{
    ADDON_NAME_LABEL, CLUSTER_AVAILABLE, KEEPS_DATA_FEATURE, ManagedCluster, REMOVE_WORKLOADS_ANNOTATION,
};
use windrose_api::work::{APPLIED, DeleteOption, ManifestWork, Retention};
use windrose_controller::Objects;
use windrose_grpc_server::{Caller, Resources, convert, errors};
use windrose_hub_cache::ownership;
use windrose_proto::v1::{ObjectName, RemoveClusterRequest, Workload};
use windrose_shards::ShardStore;

use super::{ClusterResources, planned, read, update};
use crate::{metadata, status};

/// How long the agent gets to orphan the objects that are to be kept.
pub(super) const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
pub(super) const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn remove(
    caller: &Caller,
    shards: &ShardStore,
    request: &RemoveClusterRequest,
) -> Result<Vec<Workload>, Status> {
    let RemoveClusterRequest { name, keep_workloads, force, validate_only } = request;
    let cluster = read(caller, name).await?.object;
    let works = works_of(caller, name).await?;
    let mut features = cluster.status.iter().flat_map(|status| &status.agent_features);
    let keeps_data = features.any(|feature| feature == KEEPS_DATA_FEATURE);
    let planned = planned::workloads(shards, name, *keep_workloads).await?;
    let needs_agent = !planned.is_empty() || works.iter().any(|work| !work.finalizers().is_empty());
    let described = works.iter().map(|work| describe(work, *keep_workloads)).chain(planned);
    let workloads =
        described.flat_map(|(workload, spec)| split_by_retention(workload, &spec, keeps_data)).collect();
    let delete = async |dry_run| {
        let same = Preconditions { uid: cluster.uid(), resource_version: None };
        let params = DeleteParams { dry_run, ..DeleteParams::background().preconditions(same) };
        ClusterResources::api(caller, "").delete(name, &params).await.map_err(errors::from_kubernetes)
    };
    // No work is changed for a caller who may not go on to delete the cluster.
    delete(true).await?;
    if *validate_only {
        return Ok(workloads);
    }
    check_removable(&cluster, needs_agent, request)?;
    if *keep_workloads {
        release(caller, name, *force).await?;
        planned::release(caller, shards, name, *force).await?;
    }
    // A forced removal leaves the cluster's workloads running, unless an earlier call has asked otherwise.
    let annotation = if *force { metadata::FORCE_REMOVAL_ANNOTATION } else { REMOVE_WORKLOADS_ANNOTATION };
    update(caller, name, false, |_| Ok(json!({"metadata": {"annotations": {annotation: "true"}}}))).await?;
    match delete(false).await {
        // A removal that was waiting for the agent may have ended as soon as it was forced.
        Err(refusal) if refusal.code() != tonic::Code::NotFound => Err(refusal),
        _ => Ok(workloads),
    }
}

fn check_removable(
    cluster: &ManagedCluster,
    needs_agent: bool,
    request: &RemoveClusterRequest,
) -> Result<(), Status> {
    let name = &request.name;
    let has_agent = cluster.spec.hub_accepts_client && status::is_true(cluster, CLUSTER_AVAILABLE);
    if request.keep_workloads && !request.force && cluster.metadata.deletion_timestamp.is_some() {
        return Err(Status::failed_precondition(format!(
            "{name} is being removed already; it is too late to keep its workloads"
        )));
    }
    if !has_agent && !request.force && needs_agent {
        return Err(Status::failed_precondition(format!(
            "{name} is not available, so its agent cannot remove or orphan its works; \
             force the removal, and what runs there will stay"
        )));
    }
    Ok(())
}

/// Tells the agent to orphan the objects of each work, and waits until it has. An agent that saw the deletion first
/// could still delete them.
async fn release(caller: &Caller, cluster: &str, force: bool) -> Result<(), Status> {
    let patch = Patch::Merge(metadata::release_patch());
    let api = Resources::<ManifestWork, ()>::api(caller, cluster);
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        let mut waiting = works_of(caller, cluster).await?;
        waiting.retain(|work| can_be_kept(work) && !(is_released(work) && has_reported(work)));
        for work in waiting.iter().filter(|work| !is_released(work)) {
            api.patch(&work.name_any(), &PatchParams::default(), &patch)
                .await
                .map_err(errors::from_kubernetes)?;
        }
        match waiting.first() {
            Some(_) if !force && Instant::now() < deadline => sleep(RELEASE_POLL_INTERVAL).await,
            Some(work) if !force => {
                return Err(Status::failed_precondition(format!(
                    "the agent has not confirmed that it has orphaned the objects of the work {}; \
                     nothing was removed",
                    work.name_any()
                )));
            }
            _ => return Ok(()),
        }
    }
}

async fn works_of(caller: &Caller, cluster: &str) -> Result<Vec<ManifestWork>, Status> {
    Objects::of::<ManifestWork>(caller.client()).list(cluster, "").await.map_err(errors::from_kubernetes)
}

/// An add-on's agent is of no use without the hub.
fn can_be_kept(work: &ManifestWork) -> bool {
    !work.labels().contains_key(ADDON_NAME_LABEL) && work.metadata.deletion_timestamp.is_none()
}

pub(super) fn has_orphan_policy(spec: &Value) -> bool {
    spec["deleteOption"]["propagationPolicy"] == "Orphan"
}

fn is_released(work: &ManifestWork) -> bool {
    work.annotations().contains_key(ownership::RELEASED_ANNOTATION) && has_orphan_policy(&json!(work.spec))
}

/// Requires `Applied` to be True: if the work could not be applied, its objects may not be orphaned either.
fn has_reported(work: &ManifestWork) -> bool {
    let generation = work.metadata.generation.unwrap_or_default();
    work.status
        .as_ref()
        .and_then(|status| status.conditions.current(APPLIED, generation))
        .is_some_and(|applied| applied.is_true())
}

/// Up to two entries for the work: one with the objects that are deleted, and one with those that are kept.
fn split_by_retention(workload: Workload, spec: &Value, keeps_data: bool) -> Vec<Workload> {
    let deletes_data =
        DeleteOption::deserialize(&spec["deleteOption"]).is_ok_and(|option| option.deletes_data());
    let keeps_data = keeps_data && !deletes_data;
    let stays = |manifest: &&Value| {
        workload.kept || (keeps_data && Retention::of_manifest(manifest) == Retention::Keep)
    };
    let (kept_objects, deleted_objects): (Vec<_>, Vec<_>) =
        spec["workload"]["manifests"].as_array().into_iter().flatten().partition(stays);
    let rows = [(false, deleted_objects), (true, kept_objects)]
        .into_iter()
        .filter(|(_, manifests)| !manifests.is_empty());
    let row = |(kept, manifests): (bool, Vec<&Value>)| Workload {
        kept,
        objects: manifests.into_iter().map(name_of).collect(),
        ..workload.clone()
    };
    let rows: Vec<_> = rows.map(row).collect();
    if rows.is_empty() { vec![workload] } else { rows }
}

fn name_of(manifest: &Value) -> ObjectName {
    let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
    ObjectName {
        group: text("/apiVersion").split_once('/').map(|(group, _)| group.to_owned()).unwrap_or_default(),
        kind: text("/kind"),
        namespace: text("/metadata/namespace"),
        name: text("/metadata/name"),
    }
}

/// The work's entry, with no objects filled in yet, and its spec.
fn describe(work: &ManifestWork, keep: bool) -> (Workload, Value) {
    let spec = json!(work.spec);
    let owner = work.labels().get(windrose_api::work::REPLICA_SET_LABEL);
    let owner = owner.and_then(|label| {
        ownership::owner(label, work.annotations().get(ownership::REPLICA_SET_ANNOTATION).map(String::as_str))
    });
    let workload = Workload {
        work: work.name_any(),
        rollout: owner.as_ref().map(convert::name),
        objects: Vec::new(),
        kept: has_orphan_policy(&spec) || (keep && can_be_kept(work)),
    };
    (workload, spec)
}
