//! The two requests of an apply: a dry run, and then the write.

use kube::api::{DynamicObject, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::Value;
use tonic::{Code, Status};
use tracing::Span;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::APP_LABEL;
use windrose_proto::v1::ApplyAction;
use windrose_telemetry::TraceParent;

use super::Validate;
use crate::errors;

const FIELD_MANAGER: &str = "windrose";
/// Fanout's copy of a replica set's status. Only a document that creates the replica set, as in a restore, may set it.
const CHECKPOINT_ANNOTATION: &str = "windrose.dev/checkpoint";
/// How many times a write with a resource version precondition is tried.
const MAX_WRITE_ATTEMPTS: usize = 10;
/// The fields inside which nulls are kept. A null means something in users' own JSON, and a selector that lost a label
/// would select more.
const VERBATIM_FIELDS: [&str; 4] = ["manifests", "mergePatch", "jsonPatch", "matchLabels"];
/// The fields that hold whole Kubernetes objects.
const MANIFEST_LISTS: [&str; 2] = ["manifests", "hooks"];

/// An apply that has passed its dry run and its validation, and is yet to be written.
pub struct PendingApply {
    api: Api<DynamicObject>,
    desired: DynamicObject,
    method: WriteMethod,
    base_generation: Option<i64>,
    action: ApplyAction,
    /// The generation that the write will start, if it changes the spec.
    new_generation: Option<i64>,
}

#[derive(Clone, Copy)]
enum WriteMethod {
    ServerSideApply,
    /// An apply cannot remove a field that another field manager owns too.
    MergePatch,
}

impl PendingApply {
    /// Sends `desired` as a dry run. Also returns the object as the API server would store it.
    pub(super) async fn prepare(
        api: Api<DynamicObject>,
        mut desired: DynamicObject,
        base_generation: Option<i64>,
        validate: impl Validate,
    ) -> Result<(DynamicObject, Self), Status> {
        drop_nulls(&mut desired.data);
        let live = get_replaceable(&api, &desired, base_generation).await?;
        if let (Some(_), Some(annotations)) = (&live, &mut desired.metadata.annotations) {
            annotations.remove(CHECKPOINT_ANNOTATION);
        }
        set_trace_stamp(
            &mut desired,
            live.as_ref().and_then(|live| live.annotations().get(TRACE_ANNOTATION).cloned()),
        );
        let mut method = WriteMethod::ServerSideApply;
        let mut preview = send(&api, &desired, method, true).await;
        // What another field manager keeps of a dropped field may be invalid by itself.
        if let Some(live) = live.as_ref().filter(|_| base_generation.is_some())
            && preview.as_ref().is_err_and(|refusal| refusal.code() == Code::InvalidArgument)
            && null_retained_fields(&mut desired.data["spec"], &live.data["spec"], &live.data["spec"])
        {
            method = WriteMethod::MergePatch;
            preview = send(&api, &desired, method, true).await;
        }
        let mut preview = preview?;
        // Manifests that differ from the live ones only in their form make the dry run show a change that is none.
        if adopt_stored_manifests(&mut desired.data, &preview.data)
            && live.as_ref().is_some_and(|live| has_same_manifests(&desired.data, &live.data))
        {
            preview = send(&api, &desired, method, true).await?;
        }
        // A spec that was derived from the live one is whole, so what it lacks must go.
        if let Some(live) = live.as_ref().filter(|_| base_generation.is_some())
            && null_retained_fields(&mut desired.data["spec"], &live.data["spec"], &preview.data["spec"])
        {
            method = WriteMethod::MergePatch;
            preview = send(&api, &desired, method, true).await?;
        }
        validate(&preview.data)?;
        let generation = preview.metadata.generation.unwrap_or(1);
        let is_new_spec = live.as_ref().is_none_or(|live| live.metadata.generation != Some(generation));
        let action = match &live {
            None => ApplyAction::Created,
            Some(live) if is_new_spec || declared_metadata(live) != declared_metadata(&preview) => {
                ApplyAction::Updated
            }
            Some(_) => ApplyAction::Unchanged,
        };
        let new_generation = is_new_spec.then_some(generation);
        Ok((preview, Self { api, desired, method, base_generation, action, new_generation }))
    }

    pub(super) fn desired(&self) -> &DynamicObject {
        &self.desired
    }

    pub(super) fn action(&self) -> ApplyAction {
        self.action
    }

    /// Writes the object. Only a new spec gets the current span as its trace, so applying the same document twice
    /// changes the object once.
    pub(super) async fn write(self) -> Result<DynamicObject, Status> {
        let Self { api, mut desired, method, base_generation, new_generation, .. } = self;
        if let Some(generation) = new_generation {
            let stamp = TraceParent::of(&Span::current()).map(|parent| parent.stamp(generation));
            set_trace_stamp(&mut desired, stamp);
        }
        if base_generation.is_none() {
            return send(&api, &desired, method, false).await;
        }
        // Only the resource version can be a precondition, and each status update changes it.
        let mut attempts = 1;
        loop {
            let live = get_replaceable(&api, &desired, base_generation).await?;
            desired.metadata.resource_version = live.and_then(|live| live.metadata.resource_version);
            match send(&api, &desired, method, false).await {
                Err(conflict) if conflict.code() == Code::Aborted && attempts < MAX_WRITE_ATTEMPTS => {
                    attempts += 1;
                }
                outcome => return outcome,
            }
        }
    }
}

async fn send(
    api: &Api<DynamicObject>,
    desired: &DynamicObject,
    method: WriteMethod,
    dry_run: bool,
) -> Result<DynamicObject, Status> {
    let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).validation_strict() };
    let (params, patch) = match method {
        WriteMethod::ServerSideApply => (params.force(), Patch::Apply(desired)),
        WriteMethod::MergePatch => (params, Patch::Merge(desired)),
    };
    api.patch(&desired.name_any(), &params, &patch).await.map_err(errors::from_kubernetes)
}

/// Sets to null each field that `desired` has dropped from `live`, and that the apply's `preview` still has. Says
/// whether there is one.
fn null_retained_fields(desired: &mut Value, live: &Value, preview: &Value) -> bool {
    let (Value::Object(desired), Value::Object(preview)) = (desired, preview) else { return false };
    let mut is_changed = false;
    for (name, retained) in preview.iter().filter(|(name, _)| live.get(name).is_some()) {
        let field = desired.entry(name).or_insert(Value::Null);
        is_changed |= field.is_null() || null_retained_fields(field, &live[name], retained);
    }
    is_changed
}

/// Reads the live object, and fails unless `desired` may replace it.
async fn get_replaceable(
    api: &Api<DynamicObject>,
    desired: &DynamicObject,
    base_generation: Option<i64>,
) -> Result<Option<DynamicObject>, Status> {
    let name = desired.name_any();
    let live = api.get_opt(&name).await.map_err(errors::from_kubernetes)?;
    if live.as_ref().is_some_and(|live| live.metadata.deletion_timestamp.is_some()) {
        return Err(Status::failed_precondition(format!(
            "{name} is being deleted; apply it again once it is gone"
        )));
    }
    let generation = live.as_ref().and_then(|live| live.metadata.generation).unwrap_or(0);
    if base_generation.is_some_and(|base_generation| base_generation != generation) {
        return Err(Status::aborted(format!("someone else has changed {name} meanwhile; try again")));
    }
    check_same_app(desired, live.as_ref())?;
    Ok(live)
}

/// Refuses a document that merely shares its name with one of an app's resources, since it would replace the app's
/// workload or selector.
fn check_same_app(desired: &DynamicObject, live: Option<&DynamicObject>) -> Result<(), Status> {
    match live.and_then(|live| live.labels().get(APP_LABEL)) {
        Some(app) if desired.labels().get(APP_LABEL) != Some(app) => {
            Err(Status::failed_precondition(format!(
                "{} belongs to the app {app}, and this would replace it; choose another name, use `windrose deploy`, \
             or give the document the label {APP_LABEL}={app}",
                desired.name_any()
            )))
        }
        _ => Ok(()),
    }
}

/// Removes null fields, except inside [`VERBATIM_FIELDS`]. `kubectl apply` treats a key with no value as omitted, but
/// server-side apply refuses it.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        Value::Object(fields) => {
            fields.retain(|_, value| !value.is_null());
            let inner = fields.iter_mut().filter(|(name, _)| !VERBATIM_FIELDS.contains(&name.as_str()));
            inner.for_each(|(_, value)| drop_nulls(value));
        }
        _ => {}
    }
}

/// Replaces manifests with the form in which the API server returns them, and says whether that differs.
///
/// The server normalises their metadata when it reads an object, but not in an apply. So `annotations: null`
/// or `labels: {}` would differ from what is stored every time, and start a new generation.
fn adopt_stored_manifests(desired: &mut Value, stored: &Value) -> bool {
    let mut is_changed = false;
    for (name, value) in desired.as_object_mut().into_iter().flatten() {
        let stored = &stored[name];
        if MANIFEST_LISTS.contains(&name.as_str()) && stored.is_array() && value != stored {
            value.clone_from(stored);
            is_changed = true;
        } else {
            is_changed |= adopt_stored_manifests(value, stored);
        }
    }
    is_changed
}

/// Whether `live` has each list of manifests that `desired` has.
fn has_same_manifests(desired: &Value, live: &Value) -> bool {
    desired.as_object().into_iter().flatten().all(|(name, value)| {
        match MANIFEST_LISTS.contains(&name.as_str()) && value.is_array() {
            true => *value == live[name],
            false => has_same_manifests(value, &live[name]),
        }
    })
}

fn set_trace_stamp(object: &mut DynamicObject, stamp: Option<String>) {
    if let Some(stamp) = stamp {
        object.annotations_mut().insert(TRACE_ANNOTATION.to_owned(), stamp);
    } else if let Some(annotations) = &mut object.metadata.annotations {
        annotations.remove(TRACE_ANNOTATION);
    }
}

fn declared_metadata(object: &DynamicObject) -> impl PartialEq {
    let mut annotations = object.annotations().clone();
    annotations.remove(CHECKPOINT_ANNOTATION);
    (object.labels(), annotations, object.owner_references())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_null_is_a_field_left_out_except_in_a_patch() {
        let mut spec = json!({"paused": null, "overrides": [{"target": null, "mergePatch": {"a": null}}]});
        drop_nulls(&mut spec);
        assert_eq!(spec, json!({"overrides": [{"mergePatch": {"a": null}}]}));
        let mut selector = json!({"matchLabels": {"env": null}});
        drop_nulls(&mut selector);
        assert_eq!(selector, json!({"matchLabels": {"env": null}}));
    }
}
