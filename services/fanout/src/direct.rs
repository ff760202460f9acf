//! Direct delivery: the same decisions, written to plan shards in place of ManifestWorks.
//!
//! `write` applies a decision's actions. `maintenance` does for planned works what the API server and the registration
//! service do for ManifestWorks, and `entry_action` decides what each plan entry needs.

mod entry_action;
mod maintenance;
mod write;

use std::collections::BTreeMap;

use jiff::Timestamp;
use windrose_controller::Key;
use windrose_shards::{PlanEditor, PlanShard, ShardKey, bucket_of};

use crate::controllers::replica_set::Reconciler;

/// Groups the items by the shard of their cluster, which `cluster` returns.
pub(crate) fn by_shard<T>(
    replica_set: &Key,
    items: Vec<T>,
    cluster: fn(&T) -> &str,
) -> Vec<(ShardKey, Vec<T>)> {
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        buckets.entry(bucket_of(cluster(&item))).or_default().push(item);
    }
    buckets
        .into_iter()
        .map(|(bucket, items)| (ShardKey { replica_set: replica_set.clone(), bucket }, items))
        .collect()
}

impl Reconciler {
    /// Edits one plan shard. After a conflict, `change` is called again on the newer shard.
    pub(crate) async fn edit_plan(
        &self,
        key: &ShardKey,
        change: impl Fn(&mut PlanEditor<'_>),
    ) -> kube::Result<()> {
        let (cached, reported) = {
            let cache = self.cache.lock();
            let shards = cache.shards.of(&key.replica_set);
            let status = shards.and_then(|shards| shards.statuses.get(&key.bucket));
            let reported = status.map_or(0, |status| status.content.highest_generation());
            (shards.and_then(|shards| shards.plans.get(&key.bucket)).cloned(), reported)
        };
        let edit = |plan: &mut PlanShard| change(&mut plan.edit(reported, Timestamp::now()));
        self.store.edit(key, cached, edit).await
    }
}
