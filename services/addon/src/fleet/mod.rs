//! One add-on across all clusters: record the step, then give the orders, then remove.

mod decide;
mod layout;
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
use windrose_controller::{Key, Next, Objects, Outcome};
use windrose_hub_cache::{Page, PlacementState, Selection, merge_patch};

use self::decide::{Decision, decide};
pub(crate) use self::layout::{Layout, cycle};
use crate::cache::{Cache, Name};
use crate::configs::{self, Pinned};
use crate::view::Addon;

const CONCURRENT_REMOVALS: usize = 16;

/// What each cluster should do, by a step that the add-on's status has recorded.
pub(crate) struct Orders {
    pub addon: Arc<Addon>,
    pub by_cluster: BTreeMap<Name, Order>,
}

impl Orders {
    pub(crate) fn are_for(&self, addon: &Addon) -> bool {
        (&self.addon.uid, self.addon.generation) == (&addon.uid, addon.generation)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Order {
    /// A placement selects it, so it should have a ManagedClusterAddOn.
    pub install: bool,
    pub traced: bool,
    pub directive: Directive,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Directive {
    /// Take these configs, under the cluster's own, when it is its turn.
    Follow { configs: Arc<[Pinned]>, turn: Turn },
    /// Keep what runs, since its configs are not known.
    Hold { reason: &'static str, why: Box<str> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Turn {
    /// Nothing paces it.
    Now,
    Since(Timestamp),
    Later,
}

pub(crate) struct Reconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
}

impl<'a> Reconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>) -> Self {
        Self { client, cache }
    }

    pub(crate) async fn reconcile(&self, name: Name) -> Result<Next> {
        let addon = self.cache.lock().addons.get(&name).filter(|it| it.is_managed).cloned();
        let Some(addon) = addon else {
            self.cache.lock().set_orders(&name, None);
            return Ok(Next::Idle);
        };
        let decision = decide(&self.cache.lock(), &addon, Timestamp::now());
        let decision = match decision {
            Ok(decision) => decision,
            Err(settled) => return Ok(Next::at(settled)),
        };
        let removes = !decision.removals.is_empty() || decision.status.removal != addon.status.removal;
        if removes && !self.are_live(&decision.selections).await? {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        // Even an unchanged status is sent before a removal, and before this replica's first orders, as
        // another may have gone further. Being accepted proves that this is the latest spec and step.
        let needs_proof = !decision.removals.is_empty() || !self.cache.lock().orders.contains_key(&name);
        if (needs_proof || decision.status != addon.status) && !self.record(&addon, &decision).await? {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        let Decision { orders, removals, selections, recheck, .. } = decision;
        self.cache.lock().set_orders(&name, Some(orders));
        let instances = Objects::of::<ManagedClusterAddOn>(self.client);
        let removing = stream::iter(removals).map(async |(cluster, instance)| {
            let key = Key::new(cluster, name.clone());
            if self.still_holds(&addon, &selections) {
                instances
                    .delete(&key, &instance.uid, None)
                    .await
                    .with_context(|| format!("removing {key}"))?;
            }
            anyhow::Ok(())
        });
        // One that is refused holds up no other.
        removing.buffer_unordered(CONCURRENT_REMOVALS).fold(Ok(()), async |all, one| all.and(one)).await?;
        Ok(recheck.map_or(Next::Idle, Next::at))
    }

    /// Returns false if the decision turned out to rest on stale facts.
    async fn record(&self, addon: &Addon, decision: &Decision) -> Result<bool> {
        let new = layout::recorded(&Addon { status: decision.status.clone(), ..addon.clone() });
        if addon.is_template() && !configs::are_live(self.client, &new, &layout::recorded(addon)).await? {
            return Ok(false);
        }
        let status = merge_patch::between(&json!(addon.status), &json!(decision.status));
        let addons = Objects::of::<ClusterManagementAddOn>(self.client);
        let key = Key::new("", addon.name.as_str());
        Ok(addons.merge_status(&key, addon.guard(), status).await.context("recording the step")?
            != Outcome::Stale)
    }

    /// The watches of placements and pages may both be behind, and agree on what no longer holds.
    async fn are_live(&self, selections: &[(Key, Arc<Selection>)]) -> Result<bool> {
        for (key, cached) in selections {
            let selector = format!("{PLACEMENT_LABEL}={}", placement_label_value(&key.name));
            let placement: Option<PlacementState> =
                Objects::of::<Placement>(self.client).get(key).await.context("reading a placement")?;
            let pages: Vec<Page> = Objects::of::<PlacementDecision>(self.client)
                .list(&key.namespace, &selector)
                .await
                .context("listing decisions")?;
            if Selection::new(placement.as_ref(), &pages, cached.changed) != **cached {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whoever corrects a mistake while its removals are under way saves the remaining clusters.
    fn still_holds(&self, addon: &Addon, selections: &[(Key, Arc<Selection>)]) -> bool {
        let cache = self.cache.lock();
        cache
            .addons
            .get(&*addon.name)
            .is_some_and(|it| it.is_managed && (&it.uid, it.generation) == (&addon.uid, addon.generation))
            && selections.iter().all(|(key, then)| Arc::ptr_eq(&cache.selections.of(key), then))
    }
}
