//! Sends each operation to the backends that it concerns.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::Client;
use kube::api::DynamicObject;
use parking_lot::Mutex;
use windrose_api::work::{DeliveryMode, REPLICA_SET_LABEL};
use windrose_controller::{Key, Watch};
use windrose_hub_cache::{CachedWork, OnDelete, WorkReport};
use windrose_telemetry::{Readiness, TraceParent};

use crate::backend::{Backend, Listing};
use crate::limit::WriteLimit;
use crate::manifest_works::ManifestWorks;
use crate::sharded::ShardedWorks;
use crate::{
    AccessUpdate, ClusterWork, DesiredState, KeyedWorks, PendingRelease, ReleaseConfirmation, RolloutCache,
    StoreError, WorkEvent, WorkWrite, WriteObserver,
};

/// All of a hub's works. Every write is conditional, so it is safe to repeat and to race.
///
/// Clones share one limit on writes, and what the store's watch has seen. Start at most one watch.
#[derive(Clone)]
pub struct WorkStore {
    manifest_works: ManifestWorks,
    sharded: ShardedWorks,
}

/// Works of one replica set, as they were listed. [`WorkStore::delete`] deletes these, and none that came later.
pub struct WorkList {
    replica_set: Key,
    manifest_works: Listing<ManifestWorks>,
    sharded: Listing<ShardedWorks>,
}

impl WorkList {
    pub fn is_empty(&self) -> bool {
        self.manifest_works.total + self.sharded.total == 0
    }

    /// How many of the works are not being deleted yet.
    pub fn undeleted(&self) -> usize {
        self.manifest_works.undeleted + self.sharded.undeleted
    }
}

impl WorkStore {
    /// `namespace` is the one that Windrose runs in.
    pub fn new(client: &Client, namespace: &str) -> Self {
        let limit = WriteLimit::new();
        Self {
            manifest_works: ManifestWorks::new(client, limit.clone()),
            sharded: ShardedWorks::new(client, namespace, limit),
        }
    }

    /// The same store, for the caller of an RPC. Requests for ManifestWorks use the caller's client, and come first. So
    /// the caller's permissions on a cluster's ManifestWorks also guard its other works, which RBAC cannot name.
    #[must_use]
    pub fn for_caller(&self, client: &Client) -> Self {
        Self { manifest_works: self.manifest_works.with_client(client), sharded: self.sharded.clone() }
    }

    /// The name of the replica set's new works.
    pub fn work_name(replica_set: &Key, delivery: DeliveryMode) -> String {
        match delivery {
            DeliveryMode::ManifestWorks => ManifestWorks::work_name(replica_set),
            DeliveryMode::Direct => ShardedWorks::work_name(replica_set),
        }
    }

    /// Watches the works of replica sets, for as long as the future is polled. Writing needs this watch.
    pub fn watch_for_writing<F>(
        &self,
        readiness: &Readiness,
        handle: F,
    ) -> impl Future<Output = ()> + Send + use<F>
    where
        F: Fn(WorkEvent<CachedWork>) + Clone + Send,
    {
        let manifest_works = self.manifest_works.watch(Some(REPLICA_SET_LABEL), readiness, handle.clone());
        let sharded = self.sharded.watch_for_writing(readiness, handle);
        async {
            tokio::join!(manifest_works, sharded);
        }
    }

    /// Watches every work and its agent's report, for as long as the future is polled. It reads no Secret.
    pub fn watch_reports<F>(
        &self,
        readiness: &Readiness,
        handle: F,
    ) -> impl Future<Output = ()> + Send + use<F>
    where
        F: Fn(WorkEvent<WorkReport>) + Clone + Send,
    {
        let manifest_works = self.manifest_works.watch(None, readiness, handle.clone());
        let sharded = self.sharded.watch_reports(readiness, handle);
        async {
            tokio::join!(manifest_works, sharded);
        }
    }

    /// A work that the watch has reported, with its spec and status, in the shape of a ManifestWork.
    pub async fn get(&self, work: &Key, delivery: DeliveryMode) -> Result<Option<DynamicObject>, StoreError> {
        match delivery {
            DeliveryMode::ManifestWorks => self.manifest_works.get(work).await,
            DeliveryMode::Direct => self.sharded.get(work).await,
        }
    }

    /// Lists the cluster's works from the API server.
    pub async fn list_on_cluster(&self, cluster: &str) -> Result<Vec<ClusterWork>, StoreError> {
        let mut works = self.manifest_works.list_on_cluster(cluster).await?;
        works.extend(self.sharded.list_on_cluster(cluster).await?);
        Ok(works)
    }

    /// Counts the cluster's works that cleaning out its namespace would miss. Fan-out deletes them.
    pub async fn count_outside_namespace(&self, cluster: &str) -> Result<usize> {
        self.sharded.count_on_cluster(cluster).await.context("reading the plan shards")
    }

    /// Lists the replica set's works from the API server, and fails if any cannot be read. `delivery` is from the
    /// replica set's status, and may save a request.
    pub async fn list(&self, replica_set: &Key, delivery: Option<DeliveryMode>) -> Result<WorkList> {
        Ok(WorkList {
            replica_set: replica_set.clone(),
            manifest_works: self.manifest_works.list(replica_set, delivery).await?,
            sharded: self.sharded.list(replica_set, delivery).await?,
        })
    }

    /// Like [`WorkStore::list`], but from cached `works`, with no request. None of them may be terminating.
    pub fn list_cached(&self, replica_set: &Key, works: KeyedWorks) -> WorkList {
        let (manifest_works, sharded) = by_backend(works, |(_, work)| work.delivery);
        WorkList {
            replica_set: replica_set.clone(),
            manifest_works: self.manifest_works.list_cached(replica_set, manifest_works),
            sharded: self.sharded.list_cached(replica_set, sharded),
        }
    }

    /// Sends the writes. A write does nothing if its work has changed since the decision. A refusal goes to the
    /// observer, and blocks no other request.
    pub async fn apply(
        &self,
        desired: DesiredState<'_>,
        writes: Vec<WorkWrite>,
        observer: &impl WriteObserver,
    ) {
        let (manifest_works, sharded) =
            by_backend(writes, |write| write.change.old().map_or(desired.delivery, |old| old.delivery));
        tokio::join!(
            self.sharded.apply(desired, sharded, observer),
            self.manifest_works.apply(desired, manifest_works, observer),
        );
    }

    /// Gives each work another grant or sealed key, and leaves it at its revision. A work that has changed meanwhile is skipped.
    pub async fn set_access(&self, replica_set: &Key, updates: Vec<AccessUpdate>) -> Result<()> {
        let (manifest_works, sharded) = by_backend(updates, |update| update.work.delivery);
        self.sharded.set_access(replica_set, sharded).await?;
        self.manifest_works.set_access(replica_set, manifest_works).await
    }

    /// Takes the next step in deleting each work: writes the delete option that `on_delete` asks for or, if the work
    /// has that already, deletes the work. A work that has changed meanwhile is skipped.
    pub async fn advance_deletions(
        &self,
        replica_set: &Key,
        works: KeyedWorks,
        on_delete: OnDelete,
    ) -> Result<()> {
        let (manifest_works, sharded) = by_backend(works, |(_, work)| work.delivery);
        self.sharded.advance_deletions(replica_set, sharded, on_delete).await?;
        self.manifest_works.advance_deletions(replica_set, manifest_works, on_delete).await
    }

    /// Deletes the listed works. Returns false if the list has turned out to be stale, and some are left.
    ///
    /// `has_successor` says whether the replica set has been created again, and so adopts the works. A backend asks it
    /// before each deletion whose precondition would not notice the adoption.
    pub async fn delete(
        &self,
        WorkList { replica_set, manifest_works, sharded }: WorkList,
        trace: Option<TraceParent>,
        has_successor: impl Fn() -> bool,
    ) -> Result<bool> {
        let is_done =
            self.manifest_works.delete(&replica_set, manifest_works.targets, trace, &has_successor).await?;
        Ok(self.sharded.delete(&replica_set, sharded.targets, trace, &has_successor).await? && is_done)
    }

    /// Takes the next step towards having the cluster's works orphan their objects. Call it until it returns `None`.
    pub async fn release(
        &self,
        cluster: &str,
        confirmation: ReleaseConfirmation,
    ) -> Result<Option<PendingRelease>, StoreError> {
        match self.manifest_works.release(cluster, confirmation).await? {
            None => self.sharded.release(cluster, confirmation).await,
            pending => Ok(pending),
        }
    }

    /// Does the upkeep that no rollout asks for, such as dropping the works whose deletion an agent has confirmed. The
    /// API server and the registration service do it for ManifestWorks.
    ///
    /// Call it in each reconcile of a replica set, even a deleted one, and again at the time that it returns.
    pub async fn maintain(
        &self,
        replica_set: &Key,
        cache: &Mutex<impl RolloutCache>,
    ) -> Result<Option<Timestamp>> {
        self.sharded.maintain(replica_set, cache).await
    }

    /// The replica sets that need [`WorkStore::maintain`], even if neither they nor their works exist.
    pub fn replica_sets_to_maintain(&self) -> Vec<Key> {
        self.sharded.replica_sets()
    }

    /// Watches the objects that version 0.1.0 has stored, and that need [`WorkStore::migrate`].
    pub fn watch_unmigrated(&self) -> Watch {
        self.sharded.shards.watch_unmigrated()
    }

    /// Moves an object from [`WorkStore::watch_unmigrated`] to where this version stores it. Safe to repeat.
    pub async fn migrate(&self, object: &Key) -> kube::Result<()> {
        self.sharded.shards.migrate(object).await
    }
}

/// Splits the items into those for the ManifestWork backend and those for the sharded one.
fn by_backend<T>(items: Vec<T>, delivery: impl Fn(&T) -> DeliveryMode) -> (Vec<T>, Vec<T>) {
    items.into_iter().partition(|item| match delivery(item) {
        DeliveryMode::ManifestWorks => true,
        DeliveryMode::Direct => false,
    })
}
