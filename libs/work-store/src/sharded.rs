//! The backend of direct delivery, which stores each work as an entry in a plan shard.
//!
//! `edits` turns a write into a change to an entry, and `object` presents an entry as a ManifestWork. `maintenance`
//! does what no rollout asks for, and `entry_action` decides what each entry needs of that.

mod edits;
mod entry_action;
mod maintenance;
mod object;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use futures::future::try_join_all;
use jiff::Timestamp;
use kube::Client;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use windrose_api::cluster::ManagedCluster;
use windrose_api::work::DeliveryMode;
use windrose_controller::{ErrorExt, Key, Objects, WatchEvent, WriteOutcome};
use windrose_hub_cache::{CachedWork, OnDelete, WorkReport};
use windrose_shards::{
    PlanEditor, PlanShard, PlannedWork, RolloutShards, Shard, ShardIndex, ShardKey, ShardStore, StoredShard,
    bucket_of,
};
use windrose_telemetry::{Readiness, TraceParent};

use crate::backend::{Backend, Listing};
use crate::limit::WriteLimit;
use crate::{
    AccessUpdate, ClusterWork, DesiredState, KeyedWorks, PendingRelease, ReleaseConfirmation, ReleaseStage,
    StoreError, WorkChange, WorkEvent, WorkWrite, WriteObserver,
};

/// Reads and writes planned works, with one request for each shard.
#[derive(Clone)]
pub(crate) struct ShardedWorks {
    pub shards: ShardStore,
    clusters: Objects,
    /// What the watch has seen. Never locked together with a caller's cache.
    index: Arc<Mutex<ShardIndex>>,
    limit: WriteLimit,
}

/// A plan shard as it was listed, and the clusters whose works are to be deleted from it.
pub(crate) struct ShardDeletion {
    key: ShardKey,
    listed: Arc<StoredShard<PlanShard>>,
    clusters: Vec<Arc<str>>,
}

impl ShardedWorks {
    pub(crate) fn new(client: &Client, namespace: &str, limit: WriteLimit) -> Self {
        Self {
            shards: ShardStore::new(client, namespace),
            clusters: Objects::of::<ManagedCluster>(client),
            index: Arc::default(),
            limit,
        }
    }

    pub(crate) fn watch_for_writing<F: Fn(WorkEvent<CachedWork>) + Clone + Send>(
        &self,
        readiness: &Readiness,
        handle: F,
    ) -> impl Future<Output = ()> + Send + use<F> {
        self.shards.feed(readiness, indexer(self.index.clone(), PlannedWork::to_work, handle)).map(drop)
    }

    pub(crate) fn watch_reports<F: Fn(WorkEvent<WorkReport>) + Clone + Send>(
        &self,
        readiness: &Readiness,
        handle: F,
    ) -> impl Future<Output = ()> + Send + use<F> {
        let watch = self.shards.watch_without_revisions();
        watch.feed(readiness, indexer(self.index.clone(), PlannedWork::to_report, handle))
    }

    pub(crate) fn replica_sets(&self) -> Vec<Key> {
        self.index.lock().replica_sets().cloned().collect()
    }

    pub(crate) async fn count_on_cluster(&self, cluster: &str) -> kube::Result<usize> {
        Ok(self.shards.works_on(cluster).await?.len())
    }

    /// Edits one plan shard. After a conflict, `change` is called again on the newer shard.
    async fn edit_plan(&self, key: &ShardKey, change: impl Fn(&mut PlanEditor<'_>)) -> kube::Result<()> {
        let (cached, reported) = {
            let index = self.index.lock();
            let shards = index.of(&key.replica_set);
            let status = shards.and_then(|shards| shards.statuses.get(&key.bucket));
            let reported = status.map_or(0, |status| status.content.highest_generation());
            (shards.and_then(|shards| shards.plans.get(&key.bucket)).cloned(), reported)
        };
        let edit = |plan: &mut PlanShard| change(&mut plan.edit(reported, Timestamp::now()));
        self.shards.edit(key, cached, edit).await
    }

    /// Calls `change` for each item, on the plan shard of the item's cluster. Stops at the first failure.
    async fn edit_entries<T>(
        &self,
        replica_set: &Key,
        items: Vec<T>,
        cluster: fn(&T) -> &str,
        change: impl Fn(&mut PlanEditor<'_>, &T),
    ) -> kube::Result<()> {
        for (key, items) in by_shard(replica_set, items, cluster) {
            self.edit_plan(&key, |editor| items.iter().for_each(|item| change(editor, item))).await?;
        }
        Ok(())
    }

    /// Stores the revisions that the writes deliver, before any plan shard names them.
    async fn store_revisions(&self, desired: DesiredState<'_>, writes: &[WorkWrite]) -> Result<(), String> {
        let mut revisions = BTreeMap::new();
        for WorkWrite { change, .. } in writes {
            if matches!(change, WorkChange::Create { .. } | WorkChange::Update { .. }) {
                let rendered = desired.revision_for(change)?;
                revisions.insert(&rendered.id, &rendered.revision);
            }
        }
        for (id, revision) in revisions {
            if !self.index.lock().of(desired.key).is_some_and(|shards| shards.revisions.contains_key(id)) {
                self.shards
                    .add_revision(desired.key, id, revision)
                    .await
                    .map_err(|error| error.one_line())?;
            }
        }
        Ok(())
    }
}

impl Backend for ShardedWorks {
    type DeleteTargets = Vec<ShardDeletion>;

    fn work_name(replica_set: &Key) -> String {
        windrose_shards::work_name(replica_set)
    }

    async fn get(&self, key: &Key) -> Result<Option<DynamicObject>, StoreError> {
        let found = self.index.lock().on_cluster(&key.namespace).find(|work| work.key == *key);
        let Some(mut work) = found else { return Ok(None) };
        if work.template.is_none() {
            let read = self.shards.with_template(work).await;
            work = read.map_err(|error| StoreError::Unavailable(error.to_string()))?;
        }
        object::as_manifest_work(&work).map(Some).map_err(StoreError::NoSpec)
    }

    async fn list_on_cluster(&self, cluster: &str) -> Result<Vec<ClusterWork>, StoreError> {
        let describe = async |work| {
            let work = self.shards.with_template(work).await.map_err(unavailable)?;
            Ok(ClusterWork {
                name: work.key.name.to_string(),
                spec: work.spec().ok().and_then(|raw| raw.get().parse().ok()).unwrap_or_default(),
                is_releasable: work.entry.assignment.deleted.is_none(),
                needs_agent: true,
                owner: Some(work.replica_set),
            })
        };
        try_join_all(self.shards.works_on(cluster).await.map_err(unavailable)?.into_iter().map(describe))
            .await
    }

    async fn list(&self, replica_set: &Key, delivery: Option<DeliveryMode>) -> Result<Listing<Self>> {
        let mut listing = Listing::<Self> { total: 0, undeleted: 0, targets: Vec::new() };
        if delivery != Some(DeliveryMode::Direct) && self.index.lock().of(replica_set).is_none() {
            return Ok(listing);
        }
        let live = self.shards.plans_of(replica_set).await.context("listing the plan shards")?;
        let Some(shards) = live.of(replica_set) else { return Ok(listing) };
        if let Some(why) = shards.read_error() {
            bail!("{why}");
        }
        for (&bucket, plan) in &shards.plans {
            let undeleted = plan.content.assignments().filter(|(_, assignment)| assignment.deleted.is_none());
            let clusters: Vec<_> = undeleted.map(|(cluster, _)| cluster.clone()).collect();
            listing.total += plan.content.assignments().len();
            listing.undeleted += clusters.len();
            let key = ShardKey { replica_set: replica_set.clone(), bucket };
            listing.targets.push(ShardDeletion { key, listed: plan.clone(), clusters });
        }
        Ok(listing)
    }

    fn list_cached(&self, replica_set: &Key, works: KeyedWorks) -> Listing<Self> {
        let total = works.len();
        let clusters = works.into_iter().map(|(key, _)| key.namespace).collect();
        let deletion = |(key, clusters): (ShardKey, _)| {
            let listed = self.index.lock().of(replica_set)?.plans.get(&key.bucket)?.clone();
            Some(ShardDeletion { key, listed, clusters })
        };
        let targets =
            by_shard(replica_set, clusters, AsRef::as_ref).into_iter().filter_map(deletion).collect();
        Listing { total, undeleted: total, targets }
    }

    async fn apply(&self, desired: DesiredState<'_>, writes: Vec<WorkWrite>, observer: &impl WriteObserver) {
        let revisions_stored = self.store_revisions(desired, &writes).await;
        let apply = async |(key, writes): (ShardKey, Vec<WorkWrite>)| {
            let Some(attempts) = observer.begin(&writes) else { return };
            let edit = |editor: &mut PlanEditor<'_>| {
                for (write, attempt) in writes.iter().zip(&attempts) {
                    edits::apply(editor, desired, write, attempt.traceparent);
                }
            };
            let outcome = match &revisions_stored {
                Ok(()) => self.edit_plan(&key, edit).await.map_err(|error| error.one_line()),
                Err(refusal) => Err(refusal.clone()),
            };
            if let Err(refusal) = outcome {
                tracing::warn!(page = %key, refusal, "cannot write a plan shard; trying again");
                observer.refused(&writes, attempts, &refusal);
            }
        };
        self.limit.for_each(by_shard(desired.key, writes, |write| &write.work.namespace), apply).await;
    }

    async fn set_access(&self, replica_set: &Key, updates: Vec<AccessUpdate>) -> Result<()> {
        self.edit_entries(replica_set, updates, |update| &update.key.namespace, edits::set_access)
            .await
            .context("changing a grant or a sealed key in a plan shard")
    }

    async fn advance_deletions(
        &self,
        replica_set: &Key,
        works: KeyedWorks,
        on_delete: OnDelete,
    ) -> Result<()> {
        self.edit_entries(
            replica_set,
            works,
            |(key, _)| &key.namespace,
            |editor, (key, work)| edits::advance_deletion(editor, &key.namespace, work, on_delete),
        )
        .await
        .context("deleting the planned works")
    }

    /// Needs no `has_successor`: a recreated replica set that adopts a work changes its shard, which fails the write.
    async fn delete(
        &self,
        _: &Key,
        targets: Self::DeleteTargets,
        trace: Option<TraceParent>,
        _has_successor: impl Fn() -> bool,
    ) -> Result<bool> {
        let mut is_done = true;
        for ShardDeletion { key, listed, clusters } in targets {
            let mut plan = listed.content.clone();
            let mut editor = plan.edit(0, Timestamp::now());
            clusters.iter().for_each(|cluster| editor.delete(cluster, trace.map(|trace| trace.to_string())));
            if plan != listed.content {
                let outcome = self.shards.write(&key, Some(&listed), &plan).await;
                is_done &= outcome.context("deleting the planned works")? != WriteOutcome::Stale;
            }
        }
        Ok(is_done)
    }

    /// Only reads, since fan-out is the one writer of plan shards.
    async fn release(
        &self,
        cluster: &str,
        confirmation: ReleaseConfirmation,
    ) -> Result<Option<PendingRelease>, StoreError> {
        let pending = |work: &PlannedWork| {
            let flags = work.to_work().flags;
            let stage = match &*work.entry.assignment {
                assignment if assignment.deleted.is_some() => return None,
                assignment if !assignment.released => ReleaseStage::AwaitsFanout,
                _ if confirmation.is_met_by(flags.reported.then_some(flags.applied)) => return None,
                _ => ReleaseStage::AwaitsAgent,
            };
            Some(PendingRelease { work: work.key.name.to_string(), stage })
        };
        let works = self.shards.works_on(cluster).await.map_err(unavailable)?;
        Ok(works.iter().filter_map(pending).min_by_key(|pending| pending.stage))
    }
}

/// The watch handler that updates the index, and then reports the affected works as `view` presents them.
fn indexer<T, F: Fn(WorkEvent<T>) + Clone + Send>(
    index: Arc<Mutex<ShardIndex>>,
    view: fn(&PlannedWork) -> T,
    handle: F,
) -> impl Fn(WatchEvent<Shard>) + Clone + Send {
    move |event| {
        if matches!(event, WatchEvent::Synced) {
            return handle(WorkEvent::Synced(DeliveryMode::Direct));
        }
        let mut index = index.lock();
        let Some(change) = index.update(event) else { return };
        let works = index.works(&change).map(|(key, work)| (key, work.as_ref().map(view))).collect();
        let read_error = index.of(&change.replica_set).and_then(RolloutShards::read_error).map(str::to_owned);
        drop(index);
        handle(WorkEvent::Batch { replica_set: change.replica_set, works, read_error });
    }
}

/// Groups the items by the shard of their cluster, which `cluster` returns.
fn by_shard<T>(replica_set: &Key, items: Vec<T>, cluster: fn(&T) -> &str) -> Vec<(ShardKey, Vec<T>)> {
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for item in items {
        buckets.entry(bucket_of(cluster(&item))).or_default().push(item);
    }
    buckets
        .into_iter()
        .map(|(bucket, items)| (ShardKey { replica_set: replica_set.clone(), bucket }, items))
        .collect()
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn unavailable(error: kube::Error) -> StoreError {
    StoreError::Unavailable(format!("cannot read the plan shards of direct delivery: {}", error.one_line()))
}
