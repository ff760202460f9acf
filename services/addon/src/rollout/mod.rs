//! Reconciles one add-on across all clusters: records the rollout step, gives each cluster its assignment, and then
//! removes the add-on from deselected clusters.

mod decide;
mod placements;
mod progression;
mod remove;
mod strategy;
#[cfg(test)]
mod tests;
mod workload;

use std::sync::Arc;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use serde_json::json;
use windrose_api::addon::{ClusterManagementAddOn, ManagedClusterAddOn};
use windrose_controller::{Key, Objects, Requeue, WriteOutcome};
use windrose_hub_cache::{Targets, merge_patch};
use windrose_rollout_driver::RemovalVerifier;

use self::decide::{AddonDecision, decide};
pub(crate) use self::placements::{PlacementConfigs, dependency_cycle};
pub(crate) use self::strategy::parse_strategies;
use crate::cache::{Assignments, Cache, Name};
use crate::configs;
use crate::queues::Queues;
use crate::view::CachedAddon;

const CONCURRENT_REMOVALS: usize = 16;

/// Reconciles ClusterManagementAddOns.
pub(crate) struct AddonReconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
    queues: &'a Queues,
    verifier: RemovalVerifier,
}

impl<'a> AddonReconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>, queues: &'a Queues) -> Self {
        Self { client, cache, queues, verifier: RemovalVerifier::new(client) }
    }

    pub(crate) async fn reconcile(&self, name: Name) -> Result<Requeue> {
        let addon = self.cache.lock().addons.get(&name).filter(|addon| addon.is_managed).cloned();
        let Some(addon) = addon else {
            self.assign(&name, None);
            return Ok(Requeue::OnChange);
        };
        let decision = decide(&self.cache.lock(), &addon, Timestamp::now());
        let decision = match decision {
            Ok(decision) => decision,
            Err(retry_at) => return Ok(Requeue::at(retry_at)),
        };
        let removes = !decision.removals.is_empty() || decision.status.removal != addon.status.removal;
        if removes && !self.verify_removals(&decision).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        // Even an unchanged status is written before a removal and before this replica's first assignments, as another
        // replica may have gone further. An accepted write proves that this is the latest spec and step.
        let needs_proof = !decision.removals.is_empty() || !self.cache.lock().assignments.contains(&name);
        if (needs_proof || decision.status != addon.status) && !self.write_status(&addon, &decision).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let AddonDecision { assignments, removals, placements, targets, recheck, .. } = decision;
        self.assign(&name, Some(assignments));
        let instances = Objects::of::<ManagedClusterAddOn>(self.client);
        let removing = stream::iter(removals).map(async |(cluster, instance)| {
            let key = Key::new(cluster, name.clone());
            if self.is_still_current(&addon, &placements, &targets) {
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

    /// Stores the add-on's assignments, and enqueues what depends on them.
    fn assign(&self, addon: &Name, assignments: Option<Assignments>) {
        let mut cache = self.cache.lock();
        for cluster in cache.assignments.set(addon, assignments) {
            self.queues.add_instance(addon, &cluster);
        }
        self.queues.add_requests(&cache, |request| request.instance.name == *addon);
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

    async fn verify_removals(&self, decision: &AddonDecision) -> Result<bool> {
        let is_present = |cluster: &&str| {
            self.cache.lock().clusters.get(*cluster).is_some_and(|known| !known.cluster.terminating)
        };
        let deselected: Vec<_> =
            decision.removals.iter().map(|(cluster, _)| &**cluster).filter(is_present).collect();
        self.verifier.verify(&decision.placements, &decision.targets, &deselected).await
    }

    /// Whether the cached add-on and selections are unchanged. It is checked before each deletion, so that correcting a
    /// mistake saves the remaining clusters.
    fn is_still_current(&self, addon: &CachedAddon, placements: &[Key], targets: &Targets) -> bool {
        let cache = self.cache.lock();
        let mut selections = placements.iter().zip(&targets.0);
        cache.addons.get(&*addon.name).is_some_and(|cached| cached.is_managed && cached.has_same_spec(addon))
            && selections.all(|(key, then)| Arc::ptr_eq(&cache.placements.selections.of(key), then))
    }
}
