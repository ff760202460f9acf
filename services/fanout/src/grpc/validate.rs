//! Refuses up front a replica set that the API server would accept, and whose rollout would then be blocked.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use tonic::{Code, Status};
use windrose_api::work::{Dependency, ManifestWorkReplicaSet, awaits_source, check_manifests};
use windrose_bundle::BundleContents;
use windrose_controller::{Key, Objects};
use windrose_grpc_server::{Caller, errors};
use windrose_hub_cache::CachedReplicaSet;
use windrose_render::{Renderer, check_config_limits};
use windrose_rollout::CycleSearch;

/// The most replica sets to read in search of a cycle. The controller finds a longer cycle.
const MAX_READS: usize = 200;

/// `contents` are those of the bundle that the replica set names.
pub(crate) fn validate(replica_set: &Value, contents: Option<&BundleContents>) -> Result<(), Status> {
    let spec = &replica_set["spec"];
    let template = &spec["manifestWorkTemplate"];
    let manifests = if awaits_source(spec) { Ok(()) } else { check_manifests(template) };
    manifests.and_then(|()| check_config_limits(template)).map_err(|fault| {
        errors::invalid(&format!("spec.manifestWorkTemplate.{}", fault.field), fault.problem)
    })?;
    let replica_set =
        serde_json::from_str::<CachedReplicaSet>(&json!({"metadata": {}, "spec": spec}).to_string());
    let replica_set = replica_set.map_err(|error| errors::invalid("spec", error.to_string()))?;
    for placement in &replica_set.placements {
        if let Err(invalid) = &placement.strategy {
            let mut all = spec["placementRefs"].as_array().into_iter().flatten();
            let index = all.position(|reference| reference["name"] == placement.name).unwrap_or_default();
            let field = format!("spec.placementRefs[{index}].rolloutStrategy.{}", invalid.field);
            return Err(errors::invalid(&field, &invalid.problem));
        }
    }
    replica_set.failover.map_err(|problem| errors::invalid("spec.failover.maxRemovals", problem))?;
    let Some(revision) = replica_set.content.filter(|revision| !revision.is_uniform()) else { return Ok(()) };
    let checked = contents
        .map_or_else(|| Renderer::new(&revision), |contents| Renderer::of_bundle(&revision, contents))
        .and_then(|renderer| renderer.check_growth());
    checked.map_err(|fault| errors::invalid(&format!("spec.{}", fault.field), fault.problem))
}

/// Follows `dependsOn` from a new spec through the stored replica sets that the caller may read.
pub(crate) async fn refuse_cycle(caller: &Caller, key: &Key, spec: &Value) -> Result<(), Status> {
    let named = Vec::<Dependency>::deserialize(&spec["dependsOn"]).unwrap_or_default();
    let replica_sets = Objects::of::<ManifestWorkReplicaSet>(caller.client());
    let mut search = CycleSearch::new(key.name.clone());
    for _ in 0..MAX_READS {
        let Some(name) = search.next_name() else { break };
        let dependencies = if name == key.name {
            named.iter().map(|dependency| Arc::from(dependency.name.as_str())).collect()
        } else {
            let saved =
                replica_sets.get::<CachedReplicaSet>(&Key::new(key.namespace.clone(), name.clone())).await;
            match saved.map_err(errors::from_kubernetes) {
                Err(refusal) if refusal.code() == Code::Unavailable => return Err(refusal),
                saved => saved.ok().flatten().map(|replica_set| replica_set.depends_on).unwrap_or_default(),
            }
        };
        search.visit(&name, &dependencies);
    }
    search
        .cycle()
        .map_or(Ok(()), |cycle| Err(errors::invalid("spec.dependsOn", format!("has a cycle: {cycle}"))))
}
