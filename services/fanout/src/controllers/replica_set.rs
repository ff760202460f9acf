//! The controller of ManifestWorkReplicaSets.
//!
//! Each reconcile keeps the works' grants and sealed keys up to date (`access`), and then does one of three things. A replica set that
//! is being deleted goes through `teardown`. One that has lost its status gets it back from `restore`. For any other,
//! `prepare` takes a snapshot, and `execute` carries out the decision on it.

mod access;
mod client;
mod execute;
mod on_delete;
mod parts;
mod prepare;
mod restore;
mod teardown;
mod writes;

use anyhow::Result;
use kube::Client;
use parking_lot::Mutex;
use windrose_controller::{Key, Peers, QueueRunner, Requeue};
use windrose_hub_cache::{BundleStore, RevisionArchive};
use windrose_work_store::WorkStore;

use self::client::{ReplicaSetClient, has_finalizer};
use self::execute::RolloutExecutor;
use self::prepare::SnapshotBuilder;
use self::teardown::Teardown;
use crate::cache::Cache;
use crate::secrets::SecretCache;

/// Replica sets reconciled at once. Their writes share one limit.
const WORKERS: usize = 16;

/// Chooses the steps of each replica set's reconcile.
pub(crate) struct Reconciler<'a> {
    cache: &'a Mutex<Cache>,
    works: &'a WorkStore,
    archive: &'a RevisionArchive,
    bundles: &'a BundleStore,
    replica_sets: ReplicaSetClient,
    snapshots: SnapshotBuilder<'a>,
    executor: RolloutExecutor<'a>,
    teardown: Teardown<'a>,
}

impl<'a> Reconciler<'a> {
    pub(crate) fn new(
        client: &Client,
        cache: &'a Mutex<Cache>,
        works: &'a WorkStore,
        archive: &'a RevisionArchive,
        bundles: &'a BundleStore,
        secrets: &'a SecretCache,
    ) -> Self {
        Self {
            cache,
            works,
            archive,
            bundles,
            replica_sets: ReplicaSetClient::new(client),
            snapshots: SnapshotBuilder { cache, archive, bundles, secrets },
            executor: RolloutExecutor::new(client, cache, works, archive),
            teardown: Teardown::new(client, cache, works, archive),
        }
    }

    /// Reconciles this replica's share of the queue, for as long as the future is polled.
    pub(crate) async fn run(&self, runner: QueueRunner<Key>, peers: &Peers) {
        let keys = || {
            let mut keys = self.works.replica_sets_to_maintain();
            keys.extend(self.cache.lock().keys().cloned());
            keys
        };
        let runner = runner.shared(peers, keys).on_unowned(|key| {
            self.cache.lock().reconcile_states.remove(key);
            Requeue::OnChange
        });
        runner.run(WORKERS, |key| self.reconcile(key)).await;
    }

    async fn reconcile(&self, key: Key) -> Result<Requeue> {
        // A failure in one of these three steps does not skip the others.
        let access_updated = access::update(self.cache, self.works, self.bundles, &key).await;
        let maintained = self.works.maintain(&key, self.cache).await;
        let requeue = self.reconcile_rollout(&key).await?;
        access_updated?;
        Ok(requeue.sooner(maintained?.map_or(Requeue::OnChange, Requeue::at)))
    }

    async fn reconcile_rollout(&self, key: &Key) -> Result<Requeue> {
        let cached = self.cache.lock().replica_sets.get(key).cloned();
        let Some(replica_set) = cached else { return self.teardown.clean_up_after_deletion(key).await };
        if replica_set.terminating {
            return self.teardown.finalize(key, &replica_set).await;
        }
        if !has_finalizer(&replica_set) {
            return self.replica_sets.add_finalizer(key, &replica_set).await;
        }
        if let Some(status) = restore::lost_status(self.cache, self.archive, key, &replica_set).await? {
            let _ = self.replica_sets.record_status(key, &replica_set, &status).await?;
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let snapshot = self.snapshots.build(key, replica_set).await?;
        let requeue = self.executor.roll_out(&snapshot).await?;
        Ok(requeue.sooner(
            parts::delete_replaced(self.cache, &self.replica_sets, key, &snapshot.replica_set).await?,
        ))
    }
}
