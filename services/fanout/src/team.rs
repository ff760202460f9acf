//! Works out a team's grant on each cluster, and refuses up front the objects that no cluster grants it. No I/O.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;
use windrose_api::work::{Executor, Grant, ObjectReference, is_plain_namespace};
use windrose_hub_cache::ClusterSets;
use windrose_render::ClusterFacts;

/// Why a cluster with another agent gets no work: that agent would report on objects that the executor may not read.
const UNSUPPORTED: &str = "its agent cannot keep a team within its namespaces; upgrade it to Windrose's";

/// By cluster: a team's grant, or why it can have no work there.
pub(crate) type Grants = HashMap<Arc<str>, Result<Arc<Grant>, &'static str>>;

/// Works out one team's grant on each cluster. Clusters that are in the same cluster sets share one grant.
pub(crate) struct GrantResolver<'a> {
    team: &'a str,
    cluster_sets: &'a ClusterSets,
    by_bindings: HashMap<Vec<&'a Grant>, Arc<Grant>>,
}

impl<'a> GrantResolver<'a> {
    pub(crate) fn new(team: &'a str, cluster_sets: &'a ClusterSets) -> Self {
        Self { team, cluster_sets, by_bindings: HashMap::new() }
    }

    /// `None` for a cluster in no cluster set that is bound to the team.
    pub(crate) fn on(&mut self, cluster: &ClusterFacts) -> Option<Arc<Grant>> {
        let bound = self
            .cluster_sets
            .grants_to(self.team)
            .filter(|(_, cluster_set)| cluster_set.contains(|key| cluster.label(key)));
        let added: Vec<_> = bound.map(|(grant, _)| grant).collect();
        added.first()?;
        let whole = |added: &Vec<&Grant>| Arc::new(Grant::of_team(self.team, added.iter().copied()));
        Some(self.by_bindings.entry(added).or_insert_with_key(whole).clone())
    }

    pub(crate) fn on_each(mut self, clusters: &[(Arc<str>, Arc<ClusterFacts>)]) -> Grants {
        let grant = |(name, facts): &(Arc<str>, Arc<ClusterFacts>)| {
            let grant = self.on(facts)?;
            Some((name.clone(), if facts.supports_teams { Ok(grant) } else { Err(UNSUPPORTED) }))
        };
        clusters.iter().filter_map(grant).collect()
    }
}

/// Names the objects in a team's replica set that none of its bindings grants. This only reads the manifests, to save
/// the author a failed rollout. Each cluster's agent enforces the grant.
pub(crate) fn refuse_ungranted(team: &str, spec: &Value, cluster_sets: &ClusterSets) -> Result<(), String> {
    let template = &spec["manifestWorkTemplate"];
    let runs_as_team =
        Executor::deserialize(&template["executor"]).is_ok_and(|executor| executor.team() == Some(team));
    // An override may move an object to another namespace, as a value may rename a Namespace.
    if !runs_as_team || !spec["overrides"].is_null() {
        return Ok(());
    }
    let grant = Grant::of_team(team, cluster_sets.grants_to(team).map(|(grant, _)| grant));
    let lists = [&template["workload"]["manifests"], &template["lifecycle"]["hooks"]];
    let manifests = lists.into_iter().filter_map(Value::as_array).flatten();
    let objects = manifests.map(|manifest| (ObjectReference::of(manifest), is_plain_namespace(manifest)));
    let mut refusals = objects
        .filter(|(object, _)| !object.name.contains("{{"))
        .filter_map(|(object, only_reads)| grant.check(&object, only_reads).err());
    let Some(mut first) = refusals.next() else { return Ok(()) };
    let mut others = 0;
    for refusal in refusals {
        first.missing.add(&refusal.missing);
        others += 1;
    }
    Err(first.describe(team, others))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_command_grants_all_that_is_missing() {
        let object = |api: &str, kind: &str, namespace: &str| json!({"apiVersion": api, "kind": kind, "metadata": {"name": "shop", "namespace": namespace}});
        let manifests = [
            object("v1", "Namespace", ""),
            object("v1", "Secret", "shop"),
            object("v1", "Secret", "bank"),
            object("storage.k8s.io/v1", "StorageClass", ""),
        ];
        let refusal = |executor| {
            let template = json!({"workload": {"manifests": manifests}, "executor": executor});
            refuse_ungranted("shop", &json!({"manifestWorkTemplate": template}), &ClusterSets::default())
                .err()
        };
        assert_eq!(refusal(None), None);
        assert_eq!(
            refusal(Some(Executor::of_team("shop"))).unwrap(),
            "Secret bank/shop and 1 more are not granted to the team shop; ask an administrator to run \
             `windrose team grant shop --target-namespace bank --kind StorageClass.storage.k8s.io`"
        );
    }
}
