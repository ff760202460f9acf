//! Applies a deleted replica set's [`OnDelete`]: each work gets its `deleteOption` before it is deleted.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use kube::api::PartialObjectMeta;
use parking_lot::Mutex;
use serde_json::{Value, json};
use windrose_api::work::{DeliveryMode, REPLICA_SET_LABEL};
use windrose_controller::{Key, Preconditions, Requeue, WriteOutcome};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, ownership};
use windrose_shards::OnDelete;

use crate::direct::by_shard;
use crate::controllers::replica_set::Reconciler;

type KeyedWorks = Vec<(Key, Arc<CachedWork>)>;

impl Reconciler {
    /// Returns `None` once no work is left to delete in this way, and the teardown may go on.
    ///
    /// A work is deleted only when its agent has reported on the new option. A deletion may reach an agent without the
    /// spec, and the agent would then act on the old option.
    pub(crate) async fn apply_on_delete(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> Result<Option<Requeue>> {
        let live =
            self.replica_sets.get::<PartialObjectMeta>(key).await.context("reading the replica set")?;
        let Some(live) = live.filter(|live| live.metadata.uid.as_ref() == Some(&replica_set.uid)) else {
            return Ok(None);
        };
        let Some(on_delete) = OnDelete::of(&live.metadata).map_err(|problem| anyhow!(problem))? else {
            return Ok(None);
        };
        let Some(reported) = self.reported_works(key, on_delete) else {
            return Ok(self.has_undeleted_works(key, replica_set).await?.then_some(Requeue::WHEN_CAUGHT_UP));
        };
        let (planned, stored) = reported.into_iter().partition(|(_, work)| work.is_planned);
        self.advance_planned_deletions(key, planned, on_delete).await?;
        let failure = Mutex::new(Ok(()));
        let advance = async |(name, work): (Key, Arc<CachedWork>)| {
            if let Err(error) = self.advance_deletion(&name, &work, on_delete).await {
                *failure.lock() = Err(error).with_context(|| format!("deleting the work {name}"));
            }
        };
        self.writer.for_each(stored, &advance).await;
        failure.into_inner().map(|()| Some(Requeue::OnChange))
    }

    /// The works whose agent has reported on their current spec. `None` if every work is being deleted.
    fn reported_works(&self, replica_set: &Key, on_delete: OnDelete) -> Option<KeyedWorks> {
        let cache = self.cache.lock();
        let mut works =
            cache.works.of_replica_set(replica_set).filter(|(_, work)| !work.terminating).peekable();
        works.peek()?;
        let has_reported = |(name, work): &(&Key, &Arc<CachedWork>)| match cache.cluster(&name.namespace) {
            None => true,
            // Agents other than Windrose's orphan an object only once they have applied it.
            Some(facts) if on_delete == OnDelete::KeepWorkloads && !facts.keeps_data => work.flags.applied,
            Some(_) => work.flags.reported,
        };
        Some(works.filter(has_reported).map(|(name, work)| (name.clone(), work.clone())).collect())
    }

    /// Sets the option or, if that changes nothing, deletes the work.
    async fn advance_deletion(&self, name: &Key, work: &CachedWork, on_delete: OnDelete) -> kube::Result<()> {
        let mut option = on_delete.delete_option();
        option["ttlSecondsAfterFinished"] = Value::Null;
        let preconditions = Preconditions { uid: &work.uid, resource_version: &work.resource_version };
        let outcome =
            self.writer.works.merge(name, preconditions, json!({"spec": {"deleteOption": option}})).await?;
        if matches!(outcome, WriteOutcome::Written { resource_version } if *resource_version == *work.resource_version)
        {
            self.writer.works.delete(name, &work.uid, Some(&work.resource_version)).await?;
        }
        Ok(())
    }

    async fn advance_planned_deletions(
        &self,
        replica_set: &Key,
        works: KeyedWorks,
        on_delete: OnDelete,
    ) -> Result<()> {
        for (key, works) in by_shard(replica_set, works, |(name, _)| &name.namespace) {
            let edited = self.edit_plan(&key, |editor| {
                for (Key { namespace: cluster, .. }, work) in &works {
                    match editor.get(cluster).filter(|entry| entry.assignment.generation == work.generation) {
                        Some(entry) if entry.assignment.on_delete == Some(on_delete) => {
                            editor.delete(cluster, None);
                        }
                        Some(_) => editor.set_on_delete(cluster, on_delete),
                        None => {}
                    }
                }
            });
            edited.await.context("deleting the planned works")?;
        }
        Ok(())
    }

    /// The cache may lack works that were created a moment ago.
    async fn has_undeleted_works(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<bool> {
        let selector = format!("{REPLICA_SET_LABEL}={}", ownership::owner_label(key));
        let works = self.writer.works.list_metadata("", &selector).await.context("listing the works")?;
        if works.iter().any(|work| work.deletion_timestamp.is_none()) {
            return Ok(true);
        }
        if replica_set.status.delivery != Some(DeliveryMode::Direct) {
            return Ok(false);
        }
        let plans = self.store.plans_of(key).await.context("listing the plan shards")?;
        let shards = plans.of(key).into_iter().flat_map(|pages| pages.plans.values());
        Ok(shards.flat_map(|shard| shard.content.assignments()).any(|(_, order)| order.deleted.is_none()))
    }
}
