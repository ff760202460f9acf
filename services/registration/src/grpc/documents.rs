//! Applies and deletes the kinds that describe clusters and cluster sets, with the caller's permissions.

use kube::Resource;
use kube::api::DeleteParams;
use serde_json::Value;
use tonic::Status;
use windrose_api::cluster::{
    AddOnPlacementScore, ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding, PlacementDecision,
};
use windrose_grpc_server::{ApplyResult, Caller, Resources, StoredResource, errors, parse_single_document};
use windrose_proto::v1;

const KINDS: &str = "ManagedClusterSet, ManagedClusterSetBinding, PlacementDecision or AddOnPlacementScore";

pub(super) async fn apply(
    caller: &Caller,
    request: &v1::ApplyClusterResourceRequest,
) -> Result<v1::ApplyClusterResourceResponse, Status> {
    let value = parse_single_document(&request.document)?;
    match value["kind"].as_str().unwrap_or_default() {
        "ManagedCluster" => write::<ManagedCluster>(caller, request, value, false).await,
        "ManagedClusterSet" => write::<ManagedClusterSet>(caller, request, value, false).await,
        "ManagedClusterSetBinding" => write::<ManagedClusterSetBinding>(caller, request, value, true).await,
        "PlacementDecision" => write::<PlacementDecision>(caller, request, value, true).await,
        "AddOnPlacementScore" => write::<AddOnPlacementScore>(caller, request, value, true).await,
        _ => Err(errors::invalid("kind", format!("must be ManagedCluster, {KINDS}"))),
    }
}

async fn write<K: Resource<DynamicType = ()> + 'static>(
    caller: &Caller,
    request: &v1::ApplyClusterResourceRequest,
    value: Value,
    has_namespace: bool,
) -> Result<v1::ApplyClusterResourceResponse, Status> {
    let namespace = if has_namespace { request.namespace.as_str() } else { "" };
    let mut desired = Resources::<K, StoredResource>::read_value(value, namespace)?;
    desired.metadata.namespace.take_if(|_| !has_namespace);
    let resources = Resources::<K, StoredResource>::new(|stored| stored);
    let ApplyResult { resource: StoredResource { metadata, document, .. }, action, trace_id } =
        resources.apply_object(caller, desired, request.validate_only, |_| Ok(())).await?;
    Ok(v1::ApplyClusterResourceResponse { metadata, document, action: action.into(), trace_id })
}

pub(super) async fn delete(
    caller: &Caller,
    request: &v1::DeleteClusterResourceRequest,
) -> Result<(), Status> {
    errors::require("name", &request.name)?;
    let namespace = || errors::require("namespace", &request.namespace).map(|()| request.namespace.as_str());
    let api = match request.kind.as_str() {
        "ManagedClusterSet" => Resources::<ManagedClusterSet, ()>::api(caller, ""),
        "ManagedClusterSetBinding" => Resources::<ManagedClusterSetBinding, ()>::api(caller, namespace()?),
        "PlacementDecision" => Resources::<PlacementDecision, ()>::api(caller, namespace()?),
        "AddOnPlacementScore" => Resources::<AddOnPlacementScore, ()>::api(caller, namespace()?),
        _ => return Err(errors::invalid("kind", format!("must be {KINDS}"))),
    };
    let params = DeleteParams { dry_run: request.validate_only, ..DeleteParams::background() };
    api.delete(&request.name, &params).await.map(drop).map_err(errors::from_kubernetes)
}
