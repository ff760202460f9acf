//! Changes to a stored replica set's spec, made with the caller's permissions.

use std::collections::BTreeMap;

use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};
use tonic::{Code, Status};
use tracing::Span;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_grpc_server::{Caller, errors};
use windrose_hub_cache::CachedReplicaSet;
use windrose_telemetry::TraceParent;

/// How often a write is tried. Each status update causes a conflict, and a busy rollout has a few a second.
const ATTEMPTS: usize = 20;
const FIELD_MANAGER: &str = "windrose-rollout";
pub(super) const UNDO_MANAGER: &str = "windrose-undo";

/// Reads and edits one replica set as the caller, and retries on conflict.
pub(super) struct SpecEditor<'a> {
    api: Api<DynamicObject>,
    name: &'a str,
    dry_run: bool,
    pub manager: &'static str,
    /// Written along with a change to the spec.
    pub annotations: BTreeMap<String, String>,
}

impl<'a> SpecEditor<'a> {
    pub(super) fn new(
        caller: &Caller,
        namespace: &str,
        name: &'a str,
        dry_run: bool,
    ) -> Result<Self, Status> {
        errors::require("namespace", namespace).and(errors::require("name", name))?;
        let resource = ApiResource::erase::<ManifestWorkReplicaSet>(&());
        let api = Api::namespaced_with(caller.client().clone(), namespace, &resource);
        Ok(Self { api, name, dry_run, manager: FIELD_MANAGER, annotations: BTreeMap::new() })
    }

    pub(super) async fn read(&self) -> Result<CachedReplicaSet, Status> {
        parse_replica_set(&self.stored().await?)
    }

    pub(super) async fn stored(&self) -> Result<DynamicObject, Status> {
        self.api.get(self.name).await.map_err(errors::from_kubernetes)
    }

    /// Lets `change` edit the spec, and writes the result if the replica set, including its status, is still as
    /// `change` saw it. Returns the output of `change`, and the id of the replica set's trace from now on.
    pub(super) async fn edit<T>(
        &self,
        change: impl Fn(&CachedReplicaSet, &mut Value) -> Result<T, Status>,
    ) -> Result<(T, String), Status> {
        let patch_for = |live: &DynamicObject| {
            let replica_set = parse_replica_set(live)?;
            let mut spec = live.data["spec"].clone();
            if replica_set.terminating {
                return Err(Status::failed_precondition(format!("{} is being deleted", self.name)));
            }
            let output = change(&replica_set, &mut spec)?;
            if spec == live.data["spec"] {
                return Ok((Vec::new(), output));
            }
            let stamp =
                TraceParent::of(&Span::current()).map(|trace| trace.stamp(replica_set.generation + 1));
            let mut annotations = live.annotations().clone();
            annotations.extend(self.annotations.clone());
            annotations.extend(stamp.map(|stamp| (TRACE_ANNOTATION.to_owned(), stamp)));
            Ok((vec![("/spec", spec), ("/metadata/annotations", json!(annotations))], output))
        };
        let (written, output) = self.write(patch_for).await?;
        Ok((output, parse_replica_set(&written)?.trace.trace_id()))
    }

    /// Transfers the fields that an undo has written to the field managers that apply the replica set server-side.
    /// Their next apply would otherwise leave a field that it does not name, such as an override that the undo brought
    /// back.
    pub(super) async fn return_field_ownership(&self) -> Result<(), Status> {
        let patch_for = |live: &DynamicObject| {
            let all = live.meta().managed_fields.clone().unwrap_or_default();
            let (ours, mut others): (Vec<_>, Vec<_>) =
                all.into_iter().partition(|entry| entry.manager.as_deref() == Some(UNDO_MANAGER));
            let written = ours.into_iter().find_map(|entry| entry.fields_v1?.0.get("f:spec").cloned());
            let appliers = others.iter_mut().filter(|entry| entry.operation.as_deref() == Some("Apply"));
            let specs = appliers.filter_map(|entry| entry.fields_v1.as_mut()?.0.get_mut("f:spec"));
            let mut is_returned = false;
            for (owned, written) in
                specs.filter(|fields| fields.get("f:placementRefs").is_some()).zip(written.iter().cycle())
            {
                json_patch::merge(owned, written);
                is_returned = true;
            }
            Ok((Vec::from_iter(is_returned.then(|| ("/metadata/managedFields", json!(others)))), ()))
        };
        self.write(patch_for).await.map(drop)
    }

    /// Replaces whole fields by a JSON patch. A merge patch would lose each null in a manifest or an override.
    async fn write<T>(
        &self,
        patch_for: impl Fn(&DynamicObject) -> Result<(Vec<(&'static str, Value)>, T), Status>,
    ) -> Result<(DynamicObject, T), Status> {
        let params = PatchParams { dry_run: self.dry_run, ..PatchParams::apply(self.manager) };
        for _ in 0..ATTEMPTS {
            let live = self.stored().await?;
            let (mut fields, output) = patch_for(&live)?;
            fields.push(("/metadata/resourceVersion", json!(live.meta().resource_version)));
            let steps =
                fields.into_iter().map(|(path, value)| json!({"op": "add", "path": path, "value": value}));
            let patch = serde_json::from_value(steps.collect())
                .map_err(|error| Status::internal(error.to_string()))?;
            match self
                .api
                .patch(self.name, &params, &Patch::<()>::Json(patch))
                .await
                .map_err(errors::from_kubernetes)
            {
                Err(conflict) if conflict.code() == Code::Aborted => {}
                written => return Ok((written?, output)),
            }
        }
        Err(Status::aborted(format!("rollout {}: conflict after {ATTEMPTS} attempts; try again", self.name)))
    }
}

pub(super) fn parse_replica_set(object: &DynamicObject) -> Result<CachedReplicaSet, Status> {
    let replica_set = serde_json::to_string(object).and_then(|text| serde_json::from_str(&text));
    replica_set.map_err(|error| Status::failed_precondition(format!("the rollout cannot be read: {error}")))
}

/// Sets a field of the spec, or with null removes it.
pub(super) fn set_field(spec: &mut Value, field: &str, value: Value) {
    match spec.as_object_mut() {
        Some(fields) if value.is_null() => _ = fields.remove(field),
        Some(fields) => _ = fields.insert(field.to_owned(), value),
        None => {}
    }
}
