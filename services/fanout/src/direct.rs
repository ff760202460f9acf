//! Direct delivery: the same decisions, written to plan pages in place of ManifestWorks.
//!
//! `write` carries a decision's actions out. `upkeep` does what the API server and the registration service
//! do for a ManifestWork, and `chores` decides that.

mod chores;
mod upkeep;
mod write;

use std::collections::BTreeMap;

use jiff::Timestamp;
use windrose_controller::Key;
use windrose_shards::{Editor, Plan, Slot, bucket_of};

use crate::reconcile::Reconciler;

/// `cluster` names the cluster of an item.
pub(crate) fn by_slot<T>(set: &Key, items: Vec<T>, cluster: fn(&T) -> &str) -> Vec<(Slot, Vec<T>)> {
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        buckets.entry(bucket_of(cluster(&item))).or_default().push(item);
    }
    buckets.into_iter().map(|(bucket, items)| (Slot { set: set.clone(), bucket }, items)).collect()
}

impl Reconciler {
    /// `change` may be called again, on a later version of the page.
    pub(crate) async fn edit_plan(&self, slot: &Slot, change: impl Fn(&mut Editor<'_>)) -> kube::Result<()> {
        let (cached, reported) = {
            let cache = self.cache.lock();
            let pages = cache.pages.of(&slot.set);
            let reports = pages.and_then(|it| it.reports.get(&slot.bucket));
            let reported = reports.map_or(0, |it| it.content.highest_generation());
            (pages.and_then(|it| it.plans.get(&slot.bucket)).cloned(), reported)
        };
        let edit = |plan: &mut Plan| change(&mut plan.edit(reported, Timestamp::now()));
        self.store.edit(slot, cached, edit).await
    }
}
