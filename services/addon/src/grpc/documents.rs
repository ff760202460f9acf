//! Applies and deletes resources of the four add-on kinds, with the caller's permissions.

use kube::Resource;
use kube::api::DeleteParams;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tonic::Status;
use windrose_api::addon::{
    ALPHA, AddOnDeploymentConfig, AddOnTemplate, ClusterManagementAddOn, ManagedClusterAddOn, convert,
};
use windrose_grpc_server::{
    ApplyResult, Caller, Permission, Resources, StoredResource, errors, parse_single_document,
};
use windrose_proto::v1::{self, AddonResourceKind};

use crate::cache::Cache;
use crate::lint;
use crate::rollout::dependency_cycle;

/// Both API versions are written as `v1alpha1`, which is served with or without the conversion webhook.
pub(super) async fn apply(
    caller: &Caller,
    cache: &Mutex<Cache>,
    request: &v1::ApplyAddonResourceRequest,
) -> Result<v1::ApplyAddonResourceResponse, Status> {
    let object = convert(parse_single_document(&request.document)?, ALPHA)
        .map_err(|problem| errors::invalid("document", problem))?;
    let namespace = Some(request.namespace.as_str());
    let dry_run = request.validate_only;
    let ApplyResult { resource, action, trace_id } = match object["kind"].as_str().unwrap_or_default() {
        "AddOnTemplate" => write::<AddOnTemplate>(caller, &object, None, dry_run).await?,
        "AddOnDeploymentConfig" => {
            write::<AddOnDeploymentConfig>(caller, &object, namespace, dry_run).await?
        }
        "ManagedClusterAddOn" => write::<ManagedClusterAddOn>(caller, &object, namespace, dry_run).await?,
        _ => {
            refuse_cycle(caller, cache, &object).await?;
            write::<ClusterManagementAddOn>(caller, &object, None, dry_run).await?
        }
    };
    Ok(v1::ApplyAddonResourceResponse {
        metadata: resource.metadata,
        document: resource.document,
        action: action.into(),
        trace_id,
    })
}

/// `namespace` is `None` for a kind that has none.
pub(super) async fn write<K: Resource<DynamicType = ()> + 'static>(
    caller: &Caller,
    object: &Value,
    namespace: Option<&str>,
    validate_only: bool,
) -> Result<ApplyResult<StoredResource>, Status> {
    let mut desired =
        Resources::<K, StoredResource>::read_value(object.clone(), namespace.unwrap_or_default())?;
    desired.metadata.namespace.take_if(|_| namespace.is_none());
    let validate =
        |stored: &Value| lint::check(stored).map_err(|problem| errors::invalid("document", problem));
    Resources::<K, StoredResource>::new(|stored| stored)
        .apply_object(caller, desired, validate_only, validate)
        .await
}

async fn refuse_cycle(caller: &Caller, cache: &Mutex<Cache>, addon: &Value) -> Result<(), Status> {
    let Ok(own) = Vec::<String>::deserialize(&addon["spec"]["dependsOn"]) else { return Ok(()) };
    // The error may name other add-ons.
    caller.require_and_wait_ready(&Permission::to::<ClusterManagementAddOn>("list", "")).await?;
    let name = addon["metadata"]["name"].as_str().unwrap_or_default();
    let cache = cache.lock();
    let dependencies = |other: &str| match cache.addons.get(other) {
        _ if other == name => &own[..],
        known => known.map_or(&[][..], |cached| &cached.spec.install.depends_on),
    };
    dependency_cycle(name, dependencies).map_or(Ok(()), |cycle| Err(errors::invalid("spec", cycle)))
}

pub(super) async fn delete(caller: &Caller, request: &v1::DeleteAddonResourceRequest) -> Result<(), Status> {
    errors::require("name", &request.name)?;
    let namespace = || errors::require("namespace", &request.namespace).map(|()| request.namespace.as_str());
    let api = match request.kind() {
        AddonResourceKind::Unspecified => return Err(errors::invalid("kind", "must be set")),
        AddonResourceKind::ClusterManagementAddOn => Resources::<ClusterManagementAddOn, ()>::api(caller, ""),
        AddonResourceKind::AddOnTemplate => Resources::<AddOnTemplate, ()>::api(caller, ""),
        AddonResourceKind::ManagedClusterAddOn => {
            Resources::<ManagedClusterAddOn, ()>::api(caller, namespace()?)
        }
        AddonResourceKind::AddOnDeploymentConfig => {
            Resources::<AddOnDeploymentConfig, ()>::api(caller, namespace()?)
        }
    };
    let params = DeleteParams { dry_run: request.validate_only, ..DeleteParams::background() };
    api.delete(&request.name, &params).await.map(drop).map_err(errors::from_kubernetes)
}
