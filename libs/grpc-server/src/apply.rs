//! Creates or updates a resource from its document, and starts the trace of that change.

mod pending;

use kube::api::{DynamicObject, ObjectMeta};
use kube::{Resource, ResourceExt};
use serde_json::Value;
use tonic::Status;
use tracing::{Instrument, Span, field};
use windrose_proto::v1::{ApplyAction, View};
use windrose_telemetry::{TraceParent, record_failure};

pub use self::pending::PendingApply;
use crate::{Caller, Resources, errors, trace_of};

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
        let span = Self::apply_span(&desired, validate_only);
        let api = Self::api(caller, &desired.namespace().unwrap_or_default());
        let apply = async {
            let (preview, pending) = PendingApply::prepare(api, desired, None, validate).await?;
            let action = pending.action();
            Ok((if validate_only { preview } else { pending.write().await? }, action))
        };
        let (stored, action) = in_span(&span, apply).await?;
        Ok(self.result(&span, stored, action, validate_only))
    }

    /// The first half of [`Self::apply_object`], for a caller that checks several objects before it writes any.
    ///
    /// `desired` was derived from the stored object. This and [`Self::commit`] fail with ABORTED unless that object is
    /// still at `base_generation`, where 0 means that it does not exist.
    pub async fn dry_run(
        &self,
        caller: &Caller,
        desired: DynamicObject,
        base_generation: i64,
        validate: impl Validate,
    ) -> Result<(ApplyResult<M>, PendingApply), Status> {
        let span = Self::apply_span(&desired, true);
        let api = Self::api(caller, &desired.namespace().unwrap_or_default());
        let prepare = PendingApply::prepare(api, desired, Some(base_generation), validate);
        let (preview, pending) = in_span(&span, prepare).await?;
        Ok((self.result(&span, preview, pending.action(), true), pending))
    }

    /// Writes what [`Self::dry_run`] has checked.
    pub async fn commit(&self, pending: PendingApply) -> Result<ApplyResult<M>, Status> {
        let span = Self::apply_span(pending.desired(), false);
        let action = pending.action();
        let stored = in_span(&span, pending.write()).await?;
        Ok(self.result(&span, stored, action, false))
    }

    fn apply_span(desired: &DynamicObject, validate_only: bool) -> Span {
        tracing::info_span!(
            "apply",
            otel.name = format!("write {} to Kubernetes", K::kind(&())),
            otel.kind = "client",
            k8s.namespace.name = desired.namespace().unwrap_or_default(),
            windrose.name = desired.name_any(),
            windrose.validate_only = validate_only,
            windrose.action = field::Empty,
            windrose.generation = field::Empty,
        )
    }

    /// Also records the outcome on the apply's `span`.
    fn result(
        &self,
        span: &Span,
        stored: DynamicObject,
        action: ApplyAction,
        validate_only: bool,
    ) -> ApplyResult<M> {
        span.record("windrose.action", format!("{action:?}"));
        span.record("windrose.generation", stored.metadata.generation);
        let trace = if validate_only { TraceParent::of(span) } else { Some(trace_of(&stored.metadata)) };
        let trace_id = trace.map(TraceParent::trace_id).unwrap_or_default();
        ApplyResult { resource: self.message(stored, View::Full), action, trace_id }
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

/// Runs `step` in `span`, and marks the span if the step fails.
async fn in_span<T>(span: &Span, step: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    step.instrument(span.clone())
        .await
        .inspect_err(|status| record_failure(span, format!("{:?}", status.code())))
}

/// The one resource in a request's YAML or JSON.
pub fn parse_single_document(text: &str) -> Result<Value, Status> {
    let invalid = |problem| errors::invalid("document", problem);
    let documents = windrose_document::parse(text).map_err(|error| invalid(error.to_string()))?;
    let [only] = <[_; 1]>::try_from(documents)
        .map_err(|resources| invalid(format!("holds {} resources, and must hold one", resources.len())))?;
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
