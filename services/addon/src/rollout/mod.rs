//! Reconciles one add-on across all clusters: records the rollout step, gives each cluster its assignment, and then
//! removes the add-on from deselected clusters.
//!
//! An [`Assignment`] is how this reconciler instructs the one for instances (ManagedClusterAddOns).

mod decide;
mod placements;
mod remove;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use windrose_api::addon::{ClusterManagementAddOn, ManagedClusterAddOn};
use windrose_api::cluster::{PLACEMENT_LABEL, Placement, PlacementDecision, placement_label_value};
use windrose_controller::{Key, Objects, Requeue, WriteOutcome};
use windrose_hub_cache::{CachedDecision, PlacementState, Selection, merge_patch};

use self::decide::{AddonDecision, decide};
pub(crate) use self::placements::{PlacementConfigs, dependency_cycle};
use crate::cache::{Cache, Name};
use crate::configs::{self, PinnedConfig};
use crate::view::CachedAddon;

const CONCURRENT_REMOVALS: usize = 16;

/// What each cluster should do for one add-on, according to a rollout step that the add-on's status has recorded.
pub(crate) struct Assignments {
    pub addon: Arc<CachedAddon>,
    pub by_cluster: BTreeMap<Name, Assignment>,
}

impl Assignments {
    pub(crate) fn are_for(&self, addon: &CachedAddon) -> bool {
        (&self.addon.uid, self.addon.generation) == (&addon.uid, addon.generation)
    }
}

/// What the instance reconciler should do for one add-on on one cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    /// A placement selects the cluster, so it should have a ManagedClusterAddOn.
    pub install: bool,
    /// The cluster gets spans in the trace of the change.
    pub traced: bool,
    pub action: ConfigAction,
}

/// What an instance should do about its configs.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ConfigAction {
    /// Apply these configs, overlaid with the instance's own, once the cluster may start.
    Apply { configs: Arc<[PinnedConfig]>, start: StartTime },
    /// Keep the current configs, since the desired ones are not known.
    Keep { reason: &'static str, why: Box<str> },
}

/// When a cluster may start to apply new configs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum StartTime {
    /// No progressive rollout applies to the cluster.
    Now,
    /// The rollout started the cluster at this time.
    At(Timestamp),
    /// The rollout has not reached the cluster yet.
    Later,
}

/// Reconciles ClusterManagementAddOns.
pub(crate) struct AddonReconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
}

impl<'a> AddonReconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>) -> Self {
        Self { client, cache }
    }

    pub(crate) async fn reconcile(&self, name: Name) -> Result<Requeue> {
        let addon = self.cache.lock().addons.get(&name).filter(|addon| addon.is_managed).cloned();
        let Some(addon) = addon else {
            self.cache.lock().set_assignments(&name, None);
            return Ok(Requeue::OnChange);
        };
        let decision = decide(&self.cache.lock(), &addon, Timestamp::now());
        let decision = match decision {
            Ok(decision) => decision,
            Err(retry_at) => return Ok(Requeue::at(retry_at)),
        };
        let removes = !decision.removals.is_empty() || decision.status.removal != addon.status.removal;
        if removes && !self.selections_match_live(&decision.selections).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        // Even an unchanged status is written before a removal and before this replica's first assignments, as another
        // replica may have gone further. An accepted write proves that this is the latest spec and step.
        let needs_proof = !decision.removals.is_empty() || !self.cache.lock().assignments.contains_key(&name);
        if (needs_proof || decision.status != addon.status) && !self.write_status(&addon, &decision).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let AddonDecision { assignments, removals, selections, recheck, .. } = decision;
        self.cache.lock().set_assignments(&name, Some(assignments));
        let instances = Objects::of::<ManagedClusterAddOn>(self.client);
        let removing = stream::iter(removals).map(async |(cluster, instance)| {
            let key = Key::new(cluster, name.clone());
            if self.is_still_current(&addon, &selections) {
                instances
                    .delete(&key, &instance.uid, None)
                    .await
                    .with_context(|| format!("deleting ManagedClusterAddOn {key}"))?;
            }
            anyhow::Ok(())
        });
        // A deletion that fails does not stop the others.
        removing.buffer_unordered(CONCURRENT_REMOVALS).fold(Ok(()), async |all, one| all.and(one)).await?;
        Ok(recheck.map_or(Requeue::OnChange, Requeue::at))
    }

    /// Returns false if the decision turned out to be based on a stale cache.
    async fn write_status(&self, addon: &CachedAddon, decision: &AddonDecision) -> Result<bool> {
        let new =
            placements::configs_in_status(&CachedAddon { status: decision.status.clone(), ..addon.clone() });
        if addon.is_template()
            && !configs::match_live_objects(self.client, &new, &placements::configs_in_status(addon)).await?
        {
            return Ok(false);
        }
        let status = merge_patch::between(&json!(addon.status), &json!(decision.status));
        let addons = Objects::of::<ClusterManagementAddOn>(self.client);
        let key = Key::new("", addon.name.as_str());
        Ok(addons
            .merge_status(&key, addon.preconditions(), status)
            .await
            .context("writing the ClusterManagementAddOn's status")?
            != WriteOutcome::Stale)
    }

    /// Whether the API server confirms the cached selections. The watches of Placements and PlacementDecisions may both
    /// be behind, and so agree with each other.
    async fn selections_match_live(&self, selections: &[(Key, Arc<Selection>)]) -> Result<bool> {
        for (key, cached) in selections {
            let selector = format!("{PLACEMENT_LABEL}={}", placement_label_value(&key.name));
            let placement: Option<PlacementState> = Objects::of::<Placement>(self.client)
                .get(key)
                .await
                .with_context(|| format!("reading Placement {key}"))?;
            let decisions: Vec<CachedDecision> = Objects::of::<PlacementDecision>(self.client)
                .list(&key.namespace, &selector)
                .await
                .with_context(|| format!("listing the PlacementDecisions of {key}"))?;
            if Selection::new(placement.as_ref(), &decisions, cached.changed) != **cached {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether the cached add-on and selections are unchanged. It is checked before each deletion, so that correcting a
    /// mistake saves the remaining clusters.
    fn is_still_current(&self, addon: &CachedAddon, selections: &[(Key, Arc<Selection>)]) -> bool {
        let cache = self.cache.lock();
        cache.addons.get(&*addon.name).is_some_and(|cached| {
            cached.is_managed && (&cached.uid, cached.generation) == (&addon.uid, addon.generation)
        }) && selections.iter().all(|(key, then)| Arc::ptr_eq(&cache.selections.of(key), then))
    }
}
