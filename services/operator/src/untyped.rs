//! Naming, writing and deleting objects of any kind, as JSON.

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde_json::{Value, json};
use windrose_api::object::Object;
use windrose_api::operator::RelatedResource;
use windrose_controller::{Key, Objects, simplify_api_error};

use crate::installation::{StageError, StageResult};
use crate::owner::FIELD_MANAGER;

pub(crate) fn kind<K: Resource<DynamicType = ()>>() -> ApiResource {
    ApiResource::erase::<K>(&())
}

pub(crate) fn id(kind: &ApiResource, object: &Value) -> RelatedResource {
    let [namespace, name] =
        ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default().into());
    let group = kind.group.clone();
    let version = kind.version.clone();
    let resource = kind.plural.clone();
    RelatedResource { group, version, resource, namespace, name }
}

pub(crate) fn key(object: &Value) -> Key {
    let [namespace, name] =
        ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap_or_default());
    Key::new(namespace, name)
}

pub(crate) fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Forces the apply, which reverts any field that somebody has edited. Returns what is stored.
pub(crate) async fn server_side_apply(client: &Client, object: &Object) -> StageResult<Value> {
    let api: Api<DynamicObject> = match object.namespace() {
        "" => Api::all_with(client.clone(), &object.resource),
        namespace => Api::namespaced_with(client.clone(), namespace, &object.resource),
    };
    tracing::info!(%object, "applying");
    match api
        .patch(object.name(), &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(&object.body))
        .await
    {
        Err(kube::Error::Api(status)) if status.is_conflict() => Err(StageError::Conflict),
        stored => {
            Ok(json!(stored.map_err(simplify_api_error).with_context(|| format!("applying the {object}"))?))
        }
    }
}

/// Deletes the object with its uid as a precondition, so never one that has since taken its name.
pub(crate) async fn delete(client: &Client, kind: &ApiResource, object: &Value) -> Result<()> {
    delete_at(client, kind, object, None).await.map(drop)
}

/// Deletes the object only at this resource version. Returns false if it has changed or gone since.
pub(crate) async fn delete_unchanged(client: &Client, kind: &ApiResource, object: &Value) -> Result<bool> {
    delete_at(client, kind, object, object["metadata"]["resourceVersion"].as_str()).await
}

async fn delete_at(
    client: &Client,
    kind: &ApiResource,
    object: &Value,
    version: Option<&str>,
) -> Result<bool> {
    if is_terminating(object) {
        return Ok(true);
    }
    let key = key(object);
    let uid = object["metadata"]["uid"].as_str().unwrap_or_default();
    tracing::info!(kind = kind.kind, %key, "deleting");
    let deleted = Objects::of_resource(client, kind.clone()).delete(&key, uid, version).await;
    deleted.map_err(simplify_api_error).with_context(|| format!("deleting the {} {key}", kind.kind))
}
