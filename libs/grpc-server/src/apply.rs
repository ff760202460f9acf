//! Creates or updates a resource from its document, and starts the trace of that change.

use kube::api::{DynamicObject, ObjectMeta, Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde_json::Value;
use tonic::{Code, Status};
use tracing::{Instrument, Span, field};
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::APP_LABEL;
use windrose_proto::v1::{ApplyAction, View};
use windrose_telemetry::{TraceParent, record_failure};

use crate::{Caller, Resources, errors, trace_of};

const FIELD_MANAGER: &str = "windrose";
/// Fanout's copy of a replica set's status. Only a document that creates the replica set, as in a restore, may set it.
const CHECKPOINT_ANNOTATION: &str = "windrose.dev/checkpoint";
/// How often a write with a resource version precondition is tried.
const MAX_WRITE_ATTEMPTS: usize = 10;
/// The fields inside which nulls are kept. A null means something in users' own JSON, and a selector that lost a label
/// would select more.
const VERBATIM_FIELDS: [&str; 4] = ["manifests", "mergePatch", "jsonPatch", "matchLabels"];

/// A validation that the CRD's schema cannot express. It gets the object as the API server would store it.
pub trait Validate: Fn(&Value) -> Result<(), Status> + Sync {}

impl<F: Fn(&Value) -> Result<(), Status> + Sync> Validate for F {}

/// The result of an apply: the resource as a message `M`, what was done to it, and the trace of the change.
pub struct ApplyResult<M> {
    pub resource: M,
    pub action: ApplyAction,
    pub trace_id: String,
}

impl<K: Resource<DynamicType = ()> + 'static, M: Send + 'static> Resources<K, M> {
    /// Server-side apply, taking over fields from other managers. Nothing is written unless the
    /// API server and `validate` both accept the document.
    pub async fn apply(
        &self,
        caller: &Caller,
        document: &str,
        namespace: &str,
        validate_only: bool,
        validate: impl Validate,
    ) -> Result<ApplyResult<M>, Status> {
        self.apply_object(caller, Self::read(document, namespace)?, validate_only, validate).await
    }

    /// Like [`Self::apply`], for a parsed object. An object of a cluster-scoped kind must have no namespace.
    pub async fn apply_object(
        &self,
        caller: &Caller,
        desired: DynamicObject,
        validate_only: bool,
        validate: impl Validate,
    ) -> Result<ApplyResult<M>, Status> {
        self.apply_at_generation(caller, desired, None, validate_only, validate).await
    }

    /// Like [`Self::apply_object`], for an object that was derived from the stored one. Fails with ABORTED unless the
    /// stored object is still at `base_generation`, where 0 means that it does not exist.
    pub async fn apply_at_generation(
        &self,
        caller: &Caller,
        desired: DynamicObject,
        base_generation: Option<i64>,
        validate_only: bool,
        validate: impl Validate,
    ) -> Result<ApplyResult<M>, Status> {
        let kind = K::kind(&());
        let namespace = desired.namespace().unwrap_or_default();
        let name = desired.name_any();
        let span = tracing::info_span!(
            "apply",
            otel.name = format!("write {kind} to Kubernetes"),
            otel.kind = "client",
            k8s.namespace.name = namespace,
            windrose.name = name,
            windrose.validate_only = validate_only,
            windrose.action = field::Empty,
            windrose.generation = field::Empty,
        );
        let api = Self::api(caller, &namespace);
        let written =
            write(&api, desired, base_generation, validate_only, validate).instrument(span.clone()).await;
        let (stored, action) =
            written.inspect_err(|status| record_failure(&span, format!("{:?}", status.code())))?;
        span.record("windrose.action", format!("{action:?}"));
        span.record("windrose.generation", stored.metadata.generation);
        let trace = if validate_only { TraceParent::of(&span) } else { Some(trace_of(&stored.metadata)) };
        let trace_id = trace.map(TraceParent::trace_id).unwrap_or_default();
        Ok(ApplyResult { resource: self.message(stored, View::Full), action, trace_id })
    }

    /// The one resource of the kind `K` in `document`, with its namespace filled in.
    pub fn read(document: &str, namespace: &str) -> Result<DynamicObject, Status> {
        Self::read_value(parse_single_document(document)?, namespace)
    }

    /// Like [`Self::read`], for a document that has been parsed.
    pub fn read_value(value: Value, namespace: &str) -> Result<DynamicObject, Status> {
        for (field, expected) in [("kind", K::kind(&())), ("apiVersion", K::api_version(&()))] {
            if value[field] != *expected {
                return Err(errors::invalid(field, format!("must be {expected}, not {}", value[field])));
            }
        }
        check_metadata(&value["metadata"])?;
        let mut object: DynamicObject =
            serde_json::from_value(value).map_err(|error| errors::invalid("document", error.to_string()))?;
        object.metadata.namespace =
            Some(match (object.namespace().unwrap_or_default().as_str(), namespace) {
                ("", "") => "default".to_owned(),
                ("", chosen) | (chosen, "") => chosen.to_owned(),
                (stated, requested) if stated == requested => requested.to_owned(),
                (stated, requested) => {
                    return Err(errors::invalid(
                        "metadata.namespace",
                        format!("is {stated}, but the request says {requested}"),
                    ));
                }
            });
        Ok(object)
    }
}

/// The one resource in a request's YAML or JSON.
pub fn parse_single_document(text: &str) -> Result<Value, Status> {
    let invalid = |problem| errors::invalid("document", problem);
    let documents = windrose_document::parse(text).map_err(|error| invalid(error.to_string()))?;
    let [only] = <[_; 1]>::try_from(documents)
        .map_err(|all| invalid(format!("holds {} resources, and must hold one", all.len())))?;
    Ok(only.value)
}

/// Rejects unknown or malformed metadata fields. Parsing into `ObjectMeta` would silently drop a misspelt one.
fn check_metadata(metadata: &Value) -> Result<(), Status> {
    for (name, value) in metadata.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let problem = match serde_json::from_value::<ObjectMeta>(serde_json::json!({name: value})) {
            Ok(read) if read == ObjectMeta::default() => "field not declared in schema".to_owned(),
            Ok(_) => continue,
            Err(error) => error.to_string(),
        };
        return Err(errors::invalid(&format!("metadata.{name}"), problem));
    }
    Ok(())
}

/// Applies `desired` after a dry run. The trace annotation changes only if the dry run shows a new spec, so applying
/// the same document twice writes once.
async fn write(
    api: &Api<DynamicObject>,
    mut desired: DynamicObject,
    base_generation: Option<i64>,
    validate_only: bool,
    validate: impl Validate,
) -> Result<(DynamicObject, ApplyAction), Status> {
    drop_nulls(&mut desired.data);
    let name = desired.name_any();
    let live = api.get_opt(&name).await.map_err(errors::from_kubernetes)?;
    if live.as_ref().is_some_and(|live| live.metadata.deletion_timestamp.is_some()) {
        return Err(Status::failed_precondition(format!(
            "{name} is being deleted; apply it again once it is gone"
        )));
    }
    check_generation(&name, live.as_ref(), base_generation)?;
    check_same_app(&desired, live.as_ref())?;
    if let (Some(_), Some(annotations)) = (&live, &mut desired.metadata.annotations) {
        annotations.remove(CHECKPOINT_ANNOTATION);
    }
    let send = async |desired: &DynamicObject, dry_run| {
        let params = PatchParams { dry_run, ..PatchParams::apply(FIELD_MANAGER).force().validation_strict() };
        api.patch(&name, &params, &Patch::Apply(desired)).await.map_err(errors::from_kubernetes)
    };

    set_trace_stamp(
        &mut desired,
        live.as_ref().and_then(|live| live.annotations().get(TRACE_ANNOTATION).cloned()),
    );
    let mut preview = send(&desired, true).await?;
    if adopt_stored_manifests(&mut desired.data, &preview.data) && live.is_some() {
        preview = send(&desired, true).await?;
    }
    validate(&preview.data)?;
    let generation = preview.metadata.generation.unwrap_or(1);
    let new_spec = live.as_ref().is_none_or(|live| live.metadata.generation != Some(generation));
    let action = match &live {
        None => ApplyAction::Created,
        Some(live) if new_spec || declared_metadata(live) != declared_metadata(&preview) => {
            ApplyAction::Updated
        }
        Some(_) => ApplyAction::Unchanged,
    };
    if validate_only {
        return Ok((preview, action));
    }
    if new_spec {
        set_trace_stamp(
            &mut desired,
            TraceParent::of(&Span::current()).map(|parent| parent.stamp(generation)),
        );
    }
    if base_generation.is_some() {
        // Only the resource version can be a precondition, and each status update changes it.
        for _ in 1..MAX_WRITE_ATTEMPTS {
            desired.metadata.resource_version = resource_version_at(api, &name, base_generation).await?;
            match send(&desired, false).await {
                Err(conflict) if conflict.code() == Code::Aborted => {}
                outcome => return Ok((outcome?, action)),
            }
        }
        desired.metadata.resource_version = resource_version_at(api, &name, base_generation).await?;
    }
    Ok((send(&desired, false).await?, action))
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
        if matches!(name.as_str(), "manifests" | "hooks") && stored.is_array() && value != stored {
            value.clone_from(stored);
            is_changed = true;
        } else {
            is_changed |= adopt_stored_manifests(value, stored);
        }
    }
    is_changed
}

async fn resource_version_at(
    api: &Api<DynamicObject>,
    name: &str,
    base_generation: Option<i64>,
) -> Result<Option<String>, Status> {
    let live = api.get_opt(name).await.map_err(errors::from_kubernetes)?;
    check_generation(name, live.as_ref(), base_generation)?;
    Ok(live.and_then(|live| live.metadata.resource_version))
}

fn check_generation(
    name: &str,
    live: Option<&DynamicObject>,
    base_generation: Option<i64>,
) -> Result<(), Status> {
    let generation = live.and_then(|live| live.metadata.generation).unwrap_or(0);
    match base_generation.is_none_or(|base_generation| base_generation == generation) {
        true => Ok(()),
        false => Err(Status::aborted(format!("someone else has changed {name} meanwhile; try again"))),
    }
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
