//! Starts a cluster's removal, and lists the workloads that are deleted or kept with it.

use std::time::Duration;

use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::Status;
use windrose_api::cluster::{
    CLUSTER_AVAILABLE, KEEPS_DATA_FEATURE, ManagedCluster, REMOVE_WORKLOADS_ANNOTATION,
};
use windrose_api::work::{DeleteOption, Retention};
use windrose_grpc_server::{Caller, convert, errors};
use windrose_hub_cache::BundleStore;
use windrose_hub_cache::ownership::RELEASED_ANNOTATION;
use windrose_proto::v1::{ObjectName, RemoveClusterRequest, Workload};
use windrose_work_store::{
    ClusterWork, PendingRelease, ReleaseConfirmation, ReleaseStage, StoreError, WorkStore,
};

use super::{ClusterResources, read, update};
use crate::{metadata, status};

/// How long the agent gets to orphan the objects that are to be kept.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(60);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// `store` must be the caller's.
pub(super) async fn remove(
    caller: &Caller,
    (store, bundles): (&WorkStore, &BundleStore),
    request: &RemoveClusterRequest,
) -> Result<Vec<Workload>, Status> {
    let RemoveClusterRequest { name, keep_workloads, force, validate_only } = request;
    let cluster = read(caller, name).await?.object;
    let works = store.list_on_cluster(name).await.map_err(to_status)?;
    let mut features = cluster.status.iter().flat_map(|status| &status.agent_features);
    let keeps_data = features.any(|feature| feature == KEEPS_DATA_FEATURE);
    let needs_agent = works.iter().any(|work| work.needs_agent);
    let mut workloads = Vec::new();
    for work in &works {
        let owner = work.owner.as_ref().map_or("", |owner| &owner.namespace);
        // A work whose bundle cannot be read is listed with no objects.
        let spec = bundles.outlined(owner, work.spec.clone()).await.unwrap_or_default();
        workloads.extend(split_by_retention(describe(work, *keep_workloads), &spec, keeps_data));
    }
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
        let confirmation = match (force, keeps_data) {
            (true, _) => ReleaseConfirmation::None,
            (false, true) => ReleaseConfirmation::Observed,
            (false, false) => ReleaseConfirmation::Applied,
        };
        release(caller, store, name, confirmation).await?;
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
async fn release(
    caller: &Caller,
    store: &WorkStore,
    cluster: &str,
    confirmation: ReleaseConfirmation,
) -> Result<(), Status> {
    let mut deadline = Instant::now() + RELEASE_TIMEOUT;
    let mut has_asked_fanout = false;
    while let Some(PendingRelease { work, stage }) =
        store.release(cluster, confirmation).await.map_err(to_status)?
    {
        if stage == ReleaseStage::AwaitsFanout && !has_asked_fanout {
            let annotate = json!({"metadata": {"annotations": {RELEASED_ANNOTATION: "true"}}});
            update(caller, cluster, false, |_| Ok(annotate.clone())).await?;
            has_asked_fanout = true;
            deadline = Instant::now() + RELEASE_TIMEOUT;
        } else if Instant::now() >= deadline {
            let who = match stage {
                ReleaseStage::AwaitsFanout => "the fanout service",
                ReleaseStage::AwaitsAgent => "the agent",
            };
            return Err(Status::failed_precondition(format!(
                "{who} has not confirmed that it has orphaned the objects of the work {work}; nothing was removed, \
                 and the cluster gets no new versions: remove it again, or force the removal"
            )));
        }
        sleep(RELEASE_POLL_INTERVAL).await;
    }
    Ok(())
}

fn to_status(error: StoreError) -> Status {
    match error {
        StoreError::Api(error) => errors::from_kubernetes(error),
        StoreError::Unavailable(why) => Status::unavailable(why),
        StoreError::NoSpec(why) => Status::failed_precondition(why),
    }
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

/// The work's entry, with no objects filled in yet.
fn describe(work: &ClusterWork, keep: bool) -> Workload {
    Workload {
        work: work.name.clone(),
        rollout: work.owner.as_ref().map(convert::name),
        objects: Vec::new(),
        kept: work.has_orphan_policy() || (keep && work.is_releasable),
    }
}
