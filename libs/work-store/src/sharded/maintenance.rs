//! Updates a replica set's plan shards for removed clusters and for agents' reports, and deletes the shards and
//! revision Secrets that are no longer needed.

use std::sync::Arc;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use windrose_controller::Key;
use windrose_render::{ClusterFacts, RenderedRevision};
use windrose_shards::{RolloutShards, WorkAssignment};

use super::ShardedWorks;
use super::entry_action::EntryAction;
use crate::RolloutCache;

/// How many clusters one reconcile reads at once.
const CONCURRENT_READS: usize = 8;
/// How long a status shard is kept without its plan shard. A restore from a backup may bring the status shard back
/// first, and keeping it saves asking every agent to report again.
const ORPHAN_TIMEOUT: SignedDuration = SignedDuration::from_hours(1);

/// A cluster, the generation of its entry, and the action on that entry.
type PendingEntryAction = (Arc<str>, i64, EntryAction);

impl ShardedWorks {
    /// Updates the replica set's plan entries, and deletes what is unused. Returns when to run again, if an unused
    /// shard cannot be deleted yet.
    pub(crate) async fn maintain(
        &self,
        replica_set: &Key,
        cache: &Mutex<impl RolloutCache>,
    ) -> anyhow::Result<Option<Timestamp>> {
        let shards =
            self.index.lock().of(replica_set).filter(|shards| shards.read_error().is_none()).cloned();
        let Some(shards) = shards else { return Ok(None) };
        let actions = self.entry_actions(replica_set, &shards, cache).await?;
        self.edit_entries(
            replica_set,
            actions,
            |(cluster, ..)| cluster,
            |editor, (cluster, generation, action)| action.apply(editor, cluster, *generation),
        )
        .await
        .context("updating the entries of a plan shard")?;
        let deliverable = cache.lock().deliverable_revisions(replica_set);
        self.sync_revision_secrets(replica_set, &shards, &deliverable)
            .await
            .context("updating the revision Secrets")?;
        self.delete_unused_shards(replica_set, &shards).await.context("deleting an unused shard")
    }

    /// An action that depends on a cluster's state is returned only if a live read of the cluster confirms it.
    async fn entry_actions(
        &self,
        replica_set: &Key,
        shards: &RolloutShards,
        cache: &Mutex<impl RolloutCache>,
    ) -> anyhow::Result<Vec<PendingEntryAction>> {
        let cached = cache.lock().replica_set(replica_set).cloned();
        let set_uid = cached.as_ref().map(|replica_set| replica_set.uid.as_str());
        let mut actions = Vec::new();
        let mut unconfirmed = Vec::<(Arc<str>, WorkAssignment)>::new();
        for (bucket, plan) in &shards.plans {
            let cache = cache.lock();
            let status = shards.statuses.get(bucket);
            for (cluster, assignment) in plan.content.assignments() {
                if status
                    .is_some_and(|status| status.content.confirms_deletion(cluster, assignment.generation))
                {
                    actions.push((cluster.clone(), assignment.generation, EntryAction::RemoveTombstone));
                } else if status
                    .is_some_and(|status| status.content.is_ahead_of(cluster, assignment.generation))
                {
                    actions.push((cluster.clone(), assignment.generation, EntryAction::BumpGeneration));
                } else if EntryAction::of(assignment, cache.cluster(cluster), set_uid).is_some() {
                    unconfirmed.push((cluster.clone(), assignment.clone()));
                }
            }
        }
        let checks = stream::iter(unconfirmed).map(|(cluster, assignment)| async move {
            let live = self.clusters.get::<ClusterFacts>(&Key::new("", cluster.clone())).await;
            let live = live.with_context(|| format!("reading the ManagedCluster {cluster}"))?;
            anyhow::Ok(
                EntryAction::of(&assignment, live.as_ref(), set_uid)
                    .map(|action| (cluster, assignment.generation, action)),
            )
        });
        let checked: Vec<_> = checks.buffer_unordered(CONCURRENT_READS).try_collect().await?;
        Ok(actions.into_iter().chain(checked.into_iter().flatten()).collect())
    }

    /// Deletes the unused revision Secrets. Another replica may delete one just as this replica plans it, so a
    /// `deliverable` revision is put back if it is missing.
    async fn sync_revision_secrets(
        &self,
        replica_set: &Key,
        shards: &RolloutShards,
        deliverable: &[Arc<RenderedRevision>],
    ) -> kube::Result<()> {
        for rendered in deliverable {
            if !shards.revisions.contains_key(&rendered.id) && shards.uses_revision(&rendered.id) {
                self.shards.add_revision(replica_set, &rendered.id, &rendered.revision).await?;
            }
        }
        let is_unused = |id: &Arc<str>| {
            deliverable.iter().all(|rendered| rendered.id != *id) && !shards.uses_revision(id)
        };
        let unused: Vec<_> = shards.revisions.iter().filter(|(id, _)| is_unused(id)).collect();
        if !unused.is_empty() {
            let live = self.shards.plans_of(replica_set).await?;
            for (id, shard) in unused {
                if live.of(replica_set).is_none_or(|live_shards| {
                    live_shards.read_error().is_none() && !live_shards.uses_revision(id)
                }) {
                    self.shards.delete_revision(shard).await?;
                }
            }
        }
        Ok(())
    }

    async fn delete_unused_shards(
        &self,
        replica_set: &Key,
        shards: &RolloutShards,
    ) -> kube::Result<Option<Timestamp>> {
        let now = Timestamp::now();
        let mut requeue_times = Vec::new();
        for shard in shards.plans.values().filter(|plan| plan.content.assignments().len() == 0) {
            match shard.content.can_be_deleted(now) {
                true => self.shards.delete(shard).await?,
                false => requeue_times.push(now + SignedDuration::from_secs(1)),
            }
        }
        let mut due = Vec::new();
        for (bucket, shard) in shards.statuses.iter().filter(|(bucket, _)| !shards.plans.contains_key(bucket))
        {
            match shard
                .created
                .checked_add(ORPHAN_TIMEOUT)
                .ok()
                .filter(|&expiry| expiry > now && !shard.content.can_be_deleted())
            {
                Some(expiry) => requeue_times.push(expiry),
                None => due.push((*bucket, shard)),
            }
        }
        if !due.is_empty() {
            // A plan shard may be created after this read. Any report on it changes the status shard's
            // resourceVersion, so the conditional delete then leaves that shard.
            let live = self.shards.plans_of(replica_set).await?;
            for (bucket, shard) in due {
                if live.of(replica_set).is_none_or(|live_shards| {
                    live_shards.read_error().is_none() && !live_shards.plans.contains_key(&bucket)
                }) {
                    self.shards.delete(shard).await?;
                }
            }
        }
        Ok(requeue_times.into_iter().min())
    }
}
