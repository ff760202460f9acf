//! What a team is granted on each cluster. No I/O.

use std::collections::HashMap;
use std::sync::Arc;

use windrose_api::work::Grant;
use windrose_hub_cache::ClusterSets;
use windrose_render::{ClusterFacts, Grants};

/// Why a cluster with another agent gets no work: that agent knows no grants, so it could apply nothing as the team.
const UNSUPPORTED: &str = "its agent cannot keep a team within its namespaces; upgrade it to Windrose's";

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

    /// The grant that a work should get in place of the one with this `hash`, if they differ. A work on a cluster that
    /// has left the team's cluster sets needs its grant to remove its objects, and keeps it while a binding gives it.
    pub(crate) fn replacement_for(&mut self, hash: &str, cluster: &ClusterFacts) -> Option<Arc<Grant>> {
        let grant = self.on(cluster).or_else(|| {
            let by_binding =
                self.cluster_sets.grants_to(self.team).map(|(added, _)| Grant::of_team(self.team, [added]));
            let is_given = by_binding.chain([self.on_any()]).any(|grant| grant.content_hash() == hash);
            (!is_given).then(|| Arc::new(Grant::of_team(self.team, [])))
        });
        grant.filter(|grant| grant.content_hash() != hash)
    }

    /// All that the team has on some cluster.
    pub(crate) fn on_any(&self) -> Grant {
        Grant::of_team(self.team, self.cluster_sets.grants_to(self.team).map(|(grant, _)| grant))
    }

    pub(crate) fn on_each(mut self, clusters: &[(Arc<str>, Arc<ClusterFacts>)]) -> Grants {
        let grant = |(name, facts): &(Arc<str>, Arc<ClusterFacts>)| {
            let grant = self.on(facts)?;
            Some((name.clone(), if facts.supports_teams { Ok(grant) } else { Err(UNSUPPORTED) }))
        };
        clusters.iter().filter_map(grant).collect()
    }
}
