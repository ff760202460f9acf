//! Deletes the works of a replica set that is being deleted, or has been.

use std::sync::Arc;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use windrose_api::work::{
    CascadeDeletionPolicy, DeliveryMode, REPLICA_SET_FINALIZER, REPLICA_SET_LABEL, RevisionHistoryEntry,
};
use windrose_controller::{Key, Requeue};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Checkpoint, ownership};
use windrose_shards::{RolloutShards, ShardIndex};
use windrose_telemetry::TraceParent;

use crate::controllers::replica_set::Reconciler;
use crate::spans;

/// For this long after a teardown, another replica may still create a work that it had decided on.
const LATE_WRITE_WINDOW: SignedDuration = SignedDuration::from_mins(1);

/// Just enough of an object to delete it. Ten thousand of these may be in memory at once.
#[derive(Deserialize)]
struct PartialObject {
    metadata: PartialMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialMetadata {
    #[serde(default)]
    namespace: String,
    name: String,
    uid: String,
    deletion_timestamp: Option<IgnoredAny>,
}

impl Reconciler {
    pub(crate) async fn tear_down(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> anyhow::Result<Requeue> {
        if !replica_set.finalizers.iter().any(|finalizer| finalizer == REPLICA_SET_FINALIZER) {
            return Ok(Requeue::OnChange);
        }
        if self.is_deleted_in_bulk(key).await? {
            tracing::warn!(set = %key, "the replica set's namespace or CRD is being deleted; its works and revisions stay");
            if let Some(checkpoint) = Checkpoint::of(key, &replica_set.uid, &replica_set.status) {
                self.archive
                    .store_checkpoint((key, &replica_set.uid), &checkpoint)
                    .await
                    .context("storing the checkpoint")?;
            }
            return self.remove_finalizer(key, replica_set).await;
        }
        let waits = replica_set.cascade == CascadeDeletionPolicy::Foreground;
        let cached = self.cached_works(key);
        if waits && !cached.is_empty() && cached.iter().all(|(_, work)| work.terminating) {
            return Ok(Requeue::OnChange);
        }
        if let Some(requeue) = self.apply_on_delete(key, replica_set).await? {
            return Ok(requeue);
        }
        // The cache may lack works that were created a moment ago.
        let selector = format!("{REPLICA_SET_LABEL}={}", ownership::owner_label(key));
        let works: Vec<PartialObject> =
            self.writer.works.list("", &selector).await.context("listing the works")?;
        let has_plan = replica_set.status.delivery == Some(DeliveryMode::Direct)
            || self.cache.lock().shards.of(key).is_some();
        let plans = if has_plan {
            self.store.plans_of(key).await.context("listing the plan shards")?
        } else {
            ShardIndex::default()
        };
        if let Some(why) = plans.of(key).and_then(RolloutShards::read_error) {
            anyhow::bail!("{why}");
        }
        // Read after the works: if the uid is unchanged, none of them belongs to a recreated replica set.
        let live: Option<PartialObject> =
            self.replica_sets.get(key).await.context("reading the replica set")?;
        if live.is_none_or(|live| live.metadata.uid != replica_set.uid) {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let planned = || {
            plans
                .of(key)
                .into_iter()
                .flat_map(|shards| shards.plans.values())
                .flat_map(|plan| plan.content.assignments())
        };
        let mut must_wait = waits && (!works.is_empty() || planned().next().is_some());
        let works = undeleted(works);
        let span = spans::of_teardown(
            key,
            replica_set,
            works.len() + planned().filter(|(_, assignment)| assignment.deleted.is_none()).count(),
        );
        self.delete_works(key, Some(&replica_set.uid), works).await?;
        if let Some(shards) = plans.of(key) {
            let trace = TraceParent::of(&span).map(|trace| trace.sampled(false));
            must_wait |= !self.delete_planned(key, shards, |_| true, trace).await?;
        }
        if must_wait {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        self.delete_revisions(
            (key, &replica_set.uid),
            &replica_set.status.history,
            !replica_set.status.history.is_empty(),
        )
        .await?;
        self.note_teardown(key, replica_set);
        self.remove_finalizer(key, replica_set).await
    }

    /// Kubernetes deletes a replica set with its namespace or its CRD, though nobody has asked to delete a workload.
    async fn is_deleted_in_bulk(&self, key: &Key) -> anyhow::Result<bool> {
        self.replica_sets
            .are_deleted_in_bulk(&key.namespace)
            .await
            .context("reading the replica set's namespace and CRD")
    }

    fn note_teardown(&self, key: &Key, replica_set: &CachedReplicaSet) {
        let now = Timestamp::now();
        let torn_down = &mut self.cache.lock().torn_down;
        torn_down.retain(|_, (_, time)| now.duration_since(*time) < LATE_WRITE_WINDOW);
        torn_down.insert(key.clone(), (replica_set.uid.clone(), now));
    }

    async fn remove_finalizer(&self, key: &Key, replica_set: &CachedReplicaSet) -> anyhow::Result<Requeue> {
        self.cache.lock().reconcile_states.remove(key);
        let others = replica_set
            .finalizers
            .iter()
            .map(String::as_str)
            .filter(|finalizer| *finalizer != REPLICA_SET_FINALIZER);
        self.set_finalizers(key, replica_set, others.collect()).await
    }

    /// For a replica set that no longer exists: deletes its revisions, and the works that were created during its
    /// teardown.
    ///
    /// Any other work is left, since a restore from a backup may bring the works back before their replica set.
    pub(crate) async fn clean_up_after_deletion(&self, key: &Key) -> anyhow::Result<Requeue> {
        // A replica set whose finalizer was removed by hand has had no teardown.
        let known = self
            .cache
            .lock()
            .reconcile_states
            .get(key)
            .map(|state| (state.replica_set_uid().to_owned(), state.lacks_archive));
        if let Some((uid, lacks_archive)) = known
            && !self.is_deleted_in_bulk(key).await?
            && self.replica_sets.get::<IgnoredAny>(key).await.context("reading the replica set")?.is_none()
        {
            self.delete_revisions((key, &uid), &[], !lacks_archive).await?;
        }
        self.cache.lock().reconcile_states.remove(key);
        let torn_down = self.cache.lock().torn_down.get(key).cloned();
        let Some((uid, _)) =
            torn_down.filter(|(_, time)| Timestamp::now().duration_since(*time) < LATE_WRITE_WINDOW)
        else {
            return Ok(Requeue::OnChange);
        };
        let is_ours = |work: &CachedWork| {
            work.written_by.is_some() && !work.is_restored(&uid) && !work.is_from_backup && !work.terminating
        };
        let shards = self.cache.lock().shards.of(key).cloned();
        let mut late_works = self.cached_works(key);
        late_works.retain(|(_, work)| is_ours(work));
        if !late_works.is_empty()
            && self.replica_sets.get::<IgnoredAny>(key).await.context("reading the replica set")?.is_none()
        {
            let works = late_works.into_iter().filter(|(_, work)| !work.is_planned);
            self.delete_works(key, None, works.map(|(key, work)| (key, work.uid.to_string())).collect())
                .await?;
            if let Some(shards) = shards {
                // A conflict needs no retry, since the change to the shard triggers another reconcile.
                self.delete_planned(key, &shards, is_ours, None).await?;
            }
        }
        Ok(Requeue::OnChange)
    }

    async fn delete_revisions(
        &self,
        replica_set: (&Key, &str),
        history: &[RevisionHistoryEntry],
        has_any: bool,
    ) -> anyhow::Result<()> {
        ignore_forbidden(self.archive.prune(replica_set, history, &[]).await, has_any)
            .context("deleting the revisions")
    }

    fn cached_works(&self, replica_set: &Key) -> Vec<(Key, Arc<CachedWork>)> {
        self.cache
            .lock()
            .works
            .of_replica_set(replica_set)
            .map(|(key, work)| (key.clone(), work.clone()))
            .collect()
    }

    /// Stops if a replica set with another uid than `set_uid` appears, since that one adopts the works.
    async fn delete_works(
        &self,
        replica_set: &Key,
        set_uid: Option<&str>,
        works: Vec<(Key, String)>,
    ) -> anyhow::Result<()> {
        if !works.is_empty() {
            tracing::info!(set = %replica_set, works = works.len(), "deleting the works of a deleted replica set");
        }
        let failure = Mutex::new(Ok(()));
        let delete = async |(work, uid): (Key, String)| {
            let has_successor = self
                .cache
                .lock()
                .replica_sets
                .get(replica_set)
                .is_some_and(|now| Some(now.uid.as_str()) != set_uid);
            if !has_successor && let Err(error) = self.writer.works.delete(&work, &uid, None).await {
                *failure.lock() = Err(error).with_context(|| format!("deleting the work {work}"));
            }
        };
        self.writer.for_each(works, &delete).await;
        failure.into_inner()
    }
}

/// A missing permission on revisions must not block the deletion of a replica set that has none. One that has revisions
/// waits, since they may hold Secrets, and an API server that is starting refuses everyone for a moment.
fn ignore_forbidden(pruned: kube::Result<()>, has_revisions: bool) -> kube::Result<()> {
    match pruned {
        Err(kube::Error::Api(refusal)) if refusal.code == 403 && !has_revisions => Ok(()),
        outcome => outcome,
    }
}

/// The key and uid of each work that has no deletion timestamp.
fn undeleted(works: Vec<PartialObject>) -> Vec<(Key, String)> {
    let works = works.into_iter().map(|work| work.metadata).filter(|meta| meta.deletion_timestamp.is_none());
    works.map(|meta| (Key::new(meta.namespace, meta.name), meta.uid)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_leaves_no_revision_behind() {
        for (code, has_revisions, goes_on) in [(403, false, true), (403, true, false), (500, false, false)] {
            let refusal = serde_json::from_value(serde_json::json!({"code": code})).unwrap();
            assert_eq!(
                ignore_forbidden(Err(kube::Error::Api(refusal)), has_revisions).is_ok(),
                goes_on,
                "{code}"
            );
        }
    }
}
