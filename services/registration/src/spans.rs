//! Carries the trace of an RPC on a cluster to the controllers that act on the change.

use kube::ResourceExt;
use serde_json::{Value, json};
use tracing::Span;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::{CLUSTER_ACCEPTED, ManagedCluster};
use windrose_api::work::DELETING;
use windrose_grpc_server::trace_of;
use windrose_telemetry::TraceParent;

use crate::status;

/// Adds `trace` to a merge patch, unless the patch changes nothing.
pub(crate) fn add_trace_annotation(patch: &mut Value, cluster: &ManagedCluster, trace: TraceParent) {
    let mut patched = json!(cluster);
    json_patch::merge(&mut patched, patch);
    let Ok(new) = serde_json::from_value::<ManagedCluster>(patched) else { return };
    let has_new_spec = new.spec != cluster.spec;
    if has_new_spec || (new.labels(), new.annotations()) != (cluster.labels(), cluster.annotations()) {
        let generation = cluster.metadata.generation.unwrap_or_default() + i64::from(has_new_spec);
        patch["metadata"]["annotations"][TRACE_ANNOTATION] = trace.stamp(generation).into();
    }
}

/// Only a reconcile that accepts, denies or removes a cluster gets a span.
pub(crate) fn reconcile_span(cluster: &ManagedCluster) -> Span {
    let verb = match (cluster.spec.hub_accepts_client, status::is_true(cluster, CLUSTER_ACCEPTED)) {
        // A removal that has to wait is polled many times.
        _ if status::condition(cluster, DELETING).is_some() => return Span::none(),
        _ if cluster.metadata.deletion_timestamp.is_some() => "remove",
        (true, false) => "accept",
        (false, true) => "deny",
        _ => return Span::none(),
    };
    let name = cluster.name_any();
    let generation = cluster.metadata.generation.unwrap_or_default();
    trace_of(&cluster.metadata).adopt(tracing::info_span!(
        "reconcile",
        otel.name = format!("{name}: {verb} ManagedCluster"),
        k8s.cluster.name = name,
        windrose.generation = generation,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cluster;

    #[test]
    fn only_a_change_is_stamped_and_with_the_generation_that_it_makes() {
        let trace = TraceParent::parse("00-0123456789abcdef0123456789abcdef-0123456789abcdef-01").unwrap();
        let mut cluster = cluster(true, "");
        cluster.metadata.generation = Some(4);
        for (mut patch, generation) in [
            (json!({"metadata": {"labels": {"absent": null}}}), None),
            (json!({"spec": {"hubAcceptsClient": true}}), None),
            (json!({"metadata": {"labels": {"tier": "gold"}}}), Some(4)),
            (json!({"spec": {"hubAcceptsClient": false}}), Some(5)),
        ] {
            add_trace_annotation(&mut patch, &cluster, trace);
            let expected = json!(generation.map(|generation| trace.stamp(generation)));
            assert_eq!(patch["metadata"]["annotations"][TRACE_ANNOTATION], expected, "{patch}");
        }
    }
}
