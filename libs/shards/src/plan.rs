//! What the clusters of one bucket should run, and the changes that can be made to that.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use windrose_api::work::Grant;
use windrose_render::Fit;

use crate::grouped::Grouped;
use crate::page::size_of;
use crate::{Content, OnDelete, Page, Stored};

/// 2025-01-01. A generation on the wire has 31 bits, so seconds from then last until 2093.
const GENERATION_EPOCH: i64 = 1_735_689_600;
/// A ConfigMap holds 1 MiB, and the rest is kept for turning every entry into a tombstone.
const MAX_STARTED_BYTES: usize = 640 << 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// Of all the generations that this page has given out.
    pub(crate) highest: i64,
    pub(crate) works: Grouped<Order, Option<Arc<Fit>>>,
}

/// What a ManifestWork's metadata would say. Clusters that were started together share it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// An [`Editor`] sets it.
    pub generation: i64,
    pub revision: Arc<str>,
    /// The label of the placement that paces the cluster.
    pub placement: Arc<str>,
    pub started: Timestamp,
    pub set_uid: Box<str>,
    pub set_generation: i64,
    /// Those of the replica set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// What the replica set's team has on the cluster, if the revision runs as that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Arc<Grant>>,
    /// The `traceparent` of the write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    /// The objects are left to the cluster, which is being removed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub released: bool,
    /// Its replica set is being deleted in this way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_delete: Option<OnDelete>,
    /// Makes it a tombstone, which stays until the agent has cleaned up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<Timestamp>,
}

/// One cluster's work. `fit` is there for a revision that is tailored to each cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub order: Arc<Order>,
    pub fit: Option<Arc<Fit>>,
}

/// Makes the changes of one write. Generations follow the clock where they can, so they still rise after
/// a page has been deleted, or restored from a backup.
pub struct Editor<'a> {
    plan: &'a mut Plan,
    generation: i64,
    now: Timestamp,
}

impl Content for Plan {
    const KIND: &'static str = "plan";

    fn of(page: Page) -> Option<Arc<Stored<Self>>> {
        if let Page::Plan(_, stored) = page { Some(stored) } else { None }
    }

    /// Only starting a cluster is ever refused.
    fn check_room(&self, old: &Self) -> Result<(), String> {
        let is_new = |(cluster, order): (&Arc<str>, &Order)| {
            old.works
                .0
                .get(cluster)
                .is_none_or(|(it, _)| (it.started, &it.revision) != (order.started, &order.revision))
        };
        match self.orders().any(is_new) && size_of(self) > MAX_STARTED_BYTES && size_of(self) > size_of(old) {
            true => Err(format!(
                "its plan page would pass {} KiB; start more clusters at a time, or divide the replica set",
                MAX_STARTED_BYTES >> 10
            )),
            false => Ok(()),
        }
    }
}

impl Plan {
    pub fn get(&self, cluster: &str) -> Option<Entry> {
        self.works.0.get(cluster).cloned().map(|(order, fit)| Entry { order, fit })
    }

    pub fn orders(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &Order)> {
        self.works.0.iter().map(|(cluster, (order, _))| (cluster, &**order))
    }

    /// `above` is a generation that some agent is known to have had.
    pub fn edit(&mut self, above: i64, now: Timestamp) -> Editor<'_> {
        let generation = self.highest.max(above).saturating_add(1).max(clock(now));
        Editor { plan: self, generation, now }
    }

    /// Whether it is empty, and a page that is begun now would give out higher generations.
    pub fn is_spent(&self, now: Timestamp) -> bool {
        self.works.0.is_empty() && self.highest < clock(now)
    }
}

impl Entry {
    /// The hash of its spec, as it was before any release.
    pub fn content(&self) -> &Arc<str> {
        self.fit.as_ref().map_or(&self.order.revision, |fit| &fit.content)
    }
}

impl Editor<'_> {
    pub fn get(&self, cluster: &str) -> Option<Entry> {
        self.plan.get(cluster)
    }

    /// As with a ManifestWork, the generation stays if the spec does.
    pub fn start(&mut self, cluster: &Arc<str>, order: Order, fit: Option<Arc<Fit>>) {
        let content = fit.as_ref().map_or(&order.revision, |fit| &fit.content);
        let is_plain =
            |old: &Entry| !old.order.released && old.order.on_delete.is_none() && old.order.deleted.is_none();
        let same = self
            .get(cluster)
            .filter(|old| old.content() == content && old.order.grant == order.grant && is_plain(old));
        let generation = same.map_or(self.generation, |old| old.order.generation);
        self.put(cluster, Order { generation, ..order }, fit);
    }

    pub fn relabel(&mut self, cluster: &Arc<str>, placement: &Arc<str>, set_uid: &str) {
        self.amend(cluster, |order| {
            order.placement = placement.clone();
            order.set_uid = set_uid.into();
        });
    }

    pub fn set_released(&mut self, cluster: &Arc<str>, released: bool) {
        let generation = self.generation;
        self.amend(cluster, |order| (order.generation, order.released) = (generation, released));
    }

    pub fn set_grant(&mut self, cluster: &Arc<str>, grant: &Arc<Grant>) {
        let generation = self.generation;
        self.amend(cluster, |order| {
            order.generation = generation;
            order.grant = Some(grant.clone());
        });
    }

    pub fn set_on_delete(&mut self, cluster: &Arc<str>, on_delete: OnDelete) {
        let generation = self.generation;
        self.amend(cluster, |order| {
            order.generation = generation;
            order.on_delete = Some(on_delete);
        });
    }

    /// As with a ManifestWork, this raises the generation by exactly one.
    pub fn delete(&mut self, cluster: &Arc<str>, trace: Option<String>) {
        let now = self.now;
        self.amend(cluster, |order| {
            (order.generation, order.deleted, order.trace) =
                (order.generation.saturating_add(1), Some(now), trace);
        });
    }

    /// Gives a work or a tombstone a generation that its agent has not had.
    pub fn restamp(&mut self, cluster: &Arc<str>) {
        if let Some(Entry { order, fit }) = self.get(cluster) {
            self.put(cluster, Order { generation: self.generation, ..Arc::unwrap_or_clone(order) }, fit);
        }
    }

    /// Drops a tombstone, and nothing else.
    pub fn forget(&mut self, cluster: &str) {
        if self.get(cluster).is_some_and(|it| it.order.deleted.is_some()) {
            self.plan.works.0.remove(cluster);
        }
    }

    /// Drops the entry of a cluster that no longer exists. With no tombstone, nothing tells its agent to delete.
    pub fn abandon(&mut self, cluster: &str) {
        self.plan.works.0.remove(cluster);
    }

    /// A tombstone stays as it is.
    fn amend(&mut self, cluster: &Arc<str>, change: impl FnOnce(&mut Order)) {
        if let Some(Entry { order, fit }) = self.get(cluster).filter(|it| it.order.deleted.is_none()) {
            let mut order = Arc::unwrap_or_clone(order);
            change(&mut order);
            self.put(cluster, order, fit);
        }
    }

    fn put(&mut self, cluster: &Arc<str>, order: Order, fit: Option<Arc<Fit>>) {
        self.plan.highest = self.plan.highest.max(order.generation);
        self.plan.works.0.insert(cluster.clone(), (Arc::new(order), fit));
    }
}

fn clock(now: Timestamp) -> i64 {
    now.as_second() - GENERATION_EPOCH
}
