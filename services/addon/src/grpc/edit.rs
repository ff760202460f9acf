//! Changes to a stored add-on's spec, made with the caller's permissions.

use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tonic::Status;
use tracing::Span;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::addon::ClusterManagementAddOn;
use windrose_grpc_server::Caller;
use windrose_grpc_server::errors::{self, from_kubernetes};
use windrose_telemetry::TraceParent;

pub(super) async fn read_addon(caller: &Caller, name: &str) -> Result<ClusterManagementAddOn, Status> {
    errors::require("name", name)?;
    Api::all(caller.client().clone()).get(name).await.map_err(from_kubernetes)
}

/// Merges `spec` into the add-on's, unless that has changed since it was read. A conflict with a status write is
/// retried.
pub(super) async fn patch_spec(
    caller: &Caller,
    addon: &ClusterManagementAddOn,
    spec: Value,
    dry_run: bool,
) -> Result<(), Status> {
    let api = Api::<ClusterManagementAddOn>::all(caller.client().clone());
    let name = addon.name_any();
    let generation = addon.metadata.generation.unwrap_or_default();
    let stamp = TraceParent::of(&Span::current()).map(|trace| trace.stamp(generation + 1));
    let mut read = addon.metadata.clone();
    loop {
        let metadata =
            json!({"resourceVersion": read.resource_version, "annotations": {TRACE_ANNOTATION: stamp}});
        let patch = Patch::Merge(json!({"metadata": metadata, "spec": spec}));
        let conflict =
            match api.patch_metadata(&name, &PatchParams { dry_run, ..PatchParams::default() }, &patch).await
            {
                Err(kube::Error::Api(status)) if status.is_conflict() => kube::Error::Api(status),
                outcome => return outcome.map(drop).map_err(from_kubernetes),
            };
        let now = api.get_metadata(&name).await.map_err(from_kubernetes)?.metadata;
        if (&now.uid, now.generation) != (&read.uid, read.generation)
            || now.resource_version == read.resource_version
        {
            return Err(from_kubernetes(conflict));
        }
        read = now;
    }
}
