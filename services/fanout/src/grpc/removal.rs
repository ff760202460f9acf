//! Which clusters a change would take a rollout off, and the confirmation of a removal that is blocked.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::Placement;
use windrose_api::work::{Executor, Grant, ManifestWorkReplicaSet};
use windrose_controller::{ErrorExt, Key};
use windrose_deploy::{ClusterImpact, ClusterNames, FleetView, RemovedObjects, Reselection};
use windrose_grpc_server::{Caller, Permission, convert};
use windrose_hub_cache::{CachedReplicaSet, DecisionConsistency, Selection, Targets};
use windrose_proto::v1::{self, SelectionChange};
use windrose_rollout::{DecisionGroupId, history};

use super::RolloutApi;
use super::control::edit_all_parts;
use super::edit::{parse_replica_set, set_field};
use crate::cache::Cache;
use crate::decide::{Planner, removals};

/// How many removals one response lists. The rest are only counted.
const MAX_LISTED_REMOVALS: usize = 100;

impl FleetView for RolloutApi {
    fn team_grant(&self, namespace: &str, spec: &Value) -> Option<Grant> {
        let executor = Executor::deserialize(&spec["manifestWorkTemplate"]["executor"]).ok()?;
        (executor.team() == Some(namespace)).then(|| self.cache.lock().grant_resolver(namespace).on_any())
    }

    async fn cluster_impact(
        &self,
        rollout: &DynamicObject,
        reselection: Option<&Reselection>,
    ) -> Result<ClusterImpact, Status> {
        let key = Key::of(&rollout.metadata);
        let replica_set = Arc::new(parse_replica_set(rollout)?);
        let targets = {
            let cache = self.cache.lock();
            let mut targets = cache.selections.targets(&key.namespace, &replica_set);
            for (placement, selection) in replica_set.placements.iter().zip(&mut targets.0) {
                if let Some(change) = reselection.filter(|change| change.placement == placement.name) {
                    *selection = reselect(&cache, &key, selection, change);
                }
            }
            targets
        };
        let earlier_templates = self.earlier_templates(&key, &replica_set).await?;
        Ok(ClusterImpact { earlier_templates, ..self.forecast(&key, replica_set, targets).await })
    }
}

impl RolloutApi {
    /// The templates of the last good revision and of later ones, which clusters may run until the spec's revision has
    /// replaced them all.
    async fn earlier_templates(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> Result<Vec<Value>, Status> {
        let first = history::last_good(&replica_set.status).map(|entry| entry.number);
        let since_last_good = replica_set
            .status
            .history
            .iter()
            .skip_while(|entry| first.is_some_and(|first| entry.number != first));
        let mut templates = Vec::new();
        for entry in since_last_good.filter(|entry| *entry.revision != *replica_set.revision_id) {
            let revision = self.archive.load((key, &replica_set.uid), entry).await;
            let revision = revision.map_err(|error| {
                Status::unavailable(format!("cannot read revision {}: {}", entry.number, error.one_line()))
            })?;
            if let Some(revision) = revision {
                templates.push(self.with_known_objects(&key.namespace, &json!(revision)).await?);
            }
        }
        Ok(templates)
    }

    /// The removals that `changes` to placements would cause, in the rollouts that the caller may read.
    pub(super) async fn removals_after(
        &self,
        caller: &Caller,
        changes: &[SelectionChange],
    ) -> Result<v1::ExplainRemovalsResponse, Status> {
        caller.require_and_wait_ready(&Permission::to::<Placement>("list", "")).await?;
        let mut response = v1::ExplainRemovalsResponse::default();
        for key in self.rollouts_losing_clusters(changes) {
            let permission = Permission::to::<ManifestWorkReplicaSet>("get", &key.namespace);
            if !caller.is_allowed(&permission).await?
                && !caller.is_allowed(&permission.named(&key.name)).await?
            {
                continue;
            }
            if response.removals.len() == MAX_LISTED_REMOVALS {
                response.omitted_count += 1;
                continue;
            }
            let Some(replica_set) = self.cache.lock().replica_sets.get(&key).cloned() else {
                continue;
            };
            let mut targets = self.cache.lock().selections.targets(&key.namespace, &replica_set);
            for (placement, selection) in replica_set.placements.iter().zip(&mut targets.0) {
                let placement = Key::new(key.namespace.clone(), placement.name.as_str());
                if let Some(change) = changes.iter().find(|change| placement_of(change) == placement) {
                    let stays = |cluster: &str| !change.removed.iter().any(|removed| removed == cluster);
                    *selection = assumed_selection(
                        selection,
                        stays,
                        change.added.iter().map(|added| added.as_str().into()),
                    );
                }
            }
            let revision = revision_of(&replica_set);
            let impact = self.forecast(&key, replica_set, targets).await;
            if !impact.leaving.is_empty() {
                let objects =
                    RemovedObjects::of_template(&self.with_known_objects(&key.namespace, &revision).await?);
                response.removals.push(impact.removal(convert::name(&key), &objects));
            }
        }
        Ok(response)
    }

    fn rollouts_losing_clusters(&self, changes: &[SelectionChange]) -> BTreeSet<Key> {
        let cache = self.cache.lock();
        let mut rollouts = BTreeSet::new();
        for change in changes.iter().filter(|change| !change.removed.is_empty()) {
            rollouts.extend(cache.replica_sets.using(&placement_of(change)).cloned());
        }
        rollouts
    }

    pub(super) async fn confirm(
        &self,
        caller: &Caller,
        request: v1::ConfirmRemovalRequest,
    ) -> Result<v1::ConfirmRemovalResponse, Status> {
        let v1::ConfirmRemovalRequest { namespace, name, validate_only } = &request;
        let confirm = |replica_set: &CachedReplicaSet, spec: &mut Value| {
            let Some(removal) =
                replica_set.status.removal.as_ref().filter(|removal| !removal.blocked.is_empty())
            else {
                return Ok(None);
            };
            if let Some(gate) = &removal.gate {
                return Err(Status::failed_precondition(format!(
                    "the removal goes beyond failover.maxRemovals, so it needs an approval of the gate {gate}: \
                     `windrose rollout approve {name} -n {namespace} --gate {gate}`"
                )));
            }
            let confirmation = windrose_deploy::confirmation(removal.blocked.clone(), Timestamp::now());
            set_field(spec, "confirmRemoval", json!(confirmation));
            Ok(Some((ClusterNames::from_iter(confirmation.clusters), revision_of(replica_set))))
        };
        let mut removals = Vec::new();
        for edited in edit_all_parts(caller, namespace, name, *validate_only, confirm).await? {
            let Some((confirmed, revision)) = edited.output else { continue };
            let key = Key::new(namespace.as_str(), edited.name);
            let template = self.with_known_objects(namespace, &revision).await?;
            let mut impact = current_impact(&self.cache.lock(), &key);
            impact.staying = &impact.staying - &confirmed;
            impact.leaving = confirmed;
            removals.push(impact.removal(convert::name(&key), &RemovedObjects::of_template(&template)));
        }
        if removals.is_empty() {
            return Err(Status::failed_precondition(format!("no removal of {name} is blocked")));
        }
        Ok(v1::ConfirmRemovalResponse { removals })
    }

    /// Predicts which clusters would lose their copy if the placements selected `targets`, by running the controller's
    /// own decision. If the controller would change no work, no cluster counts as leaving.
    async fn forecast(
        &self,
        key: &Key,
        replica_set: Arc<CachedReplicaSet>,
        targets: Targets,
    ) -> ClusterImpact {
        let mut impact = current_impact(&self.cache.lock(), key);
        let selected = targets.0.iter().flat_map(|selection| selection.members.keys());
        let selected: ClusterNames = selected.map(ToString::to_string).collect();
        let leaving = &impact.staying - &selected;
        impact.arriving = &selected - &impact.staying;
        if leaving.is_empty() {
            return impact;
        }
        let clusters = self.cache.lock().selected_clusters(&key.namespace, &targets);
        let desired = self
            .render_revision(key, &replica_set, None, clusters)
            .await
            .map_err(|refusal| refusal.message().to_owned());
        let snapshot = self.cache.lock().snapshot(key, replica_set, targets, desired);
        let Ok(planner) = Planner::new(&snapshot, Timestamp::now()) else { return impact };
        if let Some(block) = removals(&planner).block {
            impact.blocked = block.clusters.into_iter().collect();
            impact.needs_approval = block.gate.is_some();
            impact.block_message = block.message;
        }
        ClusterImpact { staying: &impact.staying - &leaving, leaving, ..impact }
    }
}

/// The impact of changing nothing: every cluster that has a copy stays.
pub(super) fn current_impact(cache: &Cache, rollout: &Key) -> ClusterImpact {
    let copies = cache.works.of_replica_set(rollout).filter(|(_, work)| !work.terminating);
    let staying: ClusterNames = copies.map(|(work, _)| work.namespace.to_string()).collect();
    let is_unprotected = |cluster: &&String| cache.cluster(cluster).is_some_and(|facts| !facts.keeps_data);
    let unprotected = staying.iter().filter(is_unprotected).cloned().collect();
    let with_extra = cache.works.of_replica_set(rollout).filter(|(_, work)| work.flags.has_extra_objects);
    let extra_objects = with_extra
        .filter_map(|(key, work)| Some((key.namespace.to_string(), work.cause.as_ref()?.text().to_owned())));
    let revision = cache.replica_sets.get(rollout).and_then(|replica_set| replica_set.content.as_ref());
    let runs_as_team = revision.is_some_and(|revision| revision.runs_as(&rollout.namespace));
    let grant = runs_as_team.then(|| cache.grant_resolver(&rollout.namespace).on_any());
    ClusterImpact {
        staying,
        unprotected,
        extra_objects: extra_objects.collect(),
        grant,
        ..ClusterImpact::default()
    }
}

/// The spec's `REVISION_FIELDS`, or null if its template has no manifest.
pub(super) fn revision_of(replica_set: &CachedReplicaSet) -> Value {
    json!(replica_set.content)
}

/// The selection that a placement would have after `change` to its selector or its number of clusters.
fn reselect(cache: &Cache, rollout: &Key, selection: &Selection, change: &Reselection) -> Arc<Selection> {
    let keeps = |cluster: &str| {
        cache
            .bound_cluster(&rollout.namespace, cluster)
            .is_some_and(|facts| change.keeps(&|key| facts.label(key)))
    };
    // PlacementDecisions that are being rewritten may lack a cluster that has a copy.
    let copies =
        if selection.is_consistent() { ClusterNames::new() } else { current_impact(cache, rollout).staying };
    let mut added: Vec<Arc<str>> =
        copies.iter().filter(|cluster| keeps(cluster)).map(|cluster| cluster.as_str().into()).collect();
    let kept = selection.members.keys().filter(|cluster| keeps(cluster)).count();
    let admitted = cache.clusters_bound_to(&rollout.namespace).filter(|(cluster, facts)| {
        !selection.members.contains_key(*cluster)
            && !facts.terminating
            && change.admits(&|key| facts.label(key))
    });
    let admitted: BTreeSet<_> = admitted.map(|(cluster, _)| cluster.clone()).collect();
    added.extend(
        admitted.into_iter().take(change.limit.map_or(usize::MAX, |limit| limit.saturating_sub(kept))),
    );
    assumed_selection(selection, keeps, added)
}

/// The selection after a change. Every cluster is put in one decision group, since groups do not affect removals.
fn assumed_selection(
    selection: &Selection,
    stays: impl Fn(&str) -> bool,
    added: impl IntoIterator<Item = Arc<str>>,
) -> Arc<Selection> {
    let kept = selection.members.keys().filter(|cluster| stays(cluster)).cloned();
    let members =
        kept.chain(added).map(|cluster| (cluster, DecisionGroupId { index: 0, name: "".into() })).collect();
    Arc::new(Selection::of(members, DecisionConsistency::Unverified, Timestamp::UNIX_EPOCH))
}

fn placement_of(change: &SelectionChange) -> Key {
    let v1::ResourceName { namespace, name } = change.placement.clone().unwrap_or_default();
    Key::new(namespace, name)
}
