//! Which trace a reconcile of a ClusterManager or a Klusterlet belongs to.

use kube::{Resource, ResourceExt};
use tracing::{Instrument, Span};
use windrose_api::operator::{APPLIED, InstallationStatus};
use windrose_controller::ErrorExt;
use windrose_grpc_server::trace_of;
use windrose_telemetry::record_failure;

use crate::installation::{StageError, StageResult};

/// The first reconcile of a generation joins the trace of that change. Retries may go on for days, so each has its own
/// trace, which links to the change's. Once the generation is applied, reconciles have no span.
pub(crate) async fn traced<K: Resource<DynamicType = ()>, T>(
    resource: &K,
    status: Option<&InstallationStatus>,
    reconcile: impl Future<Output = StageResult<T>>,
) -> StageResult<T> {
    let generation = resource.meta().generation.unwrap_or_default();
    let change = trace_of(resource.meta());
    let new_span = || {
        tracing::info_span!(
            "reconcile",
            otel.name = format!("reconcile {}", K::kind(&())),
            windrose.name = resource.name_any(),
            windrose.generation = generation,
        )
    };
    let span = match status.and_then(|status| status.conditions.current(APPLIED, generation)) {
        None => change.adopt(new_span()),
        Some(applied) if applied.is_true() => Span::none(),
        Some(_) => new_span(),
    };
    change.link_from(&span);
    let outcome = reconcile.instrument(span.clone()).await;
    if let Err(StageError::Failed(error)) = &outcome {
        record_failure(&span, error.one_line());
    }
    outcome
}
