//! Deletes the works of a replica set that is being deleted, or has been.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use parking_lot::Mutex;
use windrose_api::work::{CascadeDeletionPolicy, RevisionHistoryEntry};
use windrose_controller::{Key, Requeue};
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Checkpoint, OnDelete, RevisionArchive};
use windrose_telemetry::TraceParent;
use windrose_work_store::WorkStore;

use super::client::{ReplicaSetClient, has_finalizer};
use super::on_delete::reported_works;
use crate::cache::Cache;
use crate::spans;

/// For this long after a teardown, another replica may still create a work that it had decided on.
const LATE_WRITE_WINDOW: SignedDuration = SignedDuration::from_mins(1);

/// Deletes what a deleted replica set leaves: its works and its revisions.
pub(super) struct Teardown<'a> {
    cache: &'a Mutex<Cache>,
    works: &'a WorkStore,
    archive: &'a RevisionArchive,
    replica_sets: ReplicaSetClient,
    recent: Mutex<RecentTeardowns>,
}

/// The uid of each replica set whose works this process has lately deleted, and when it did.
#[derive(Default)]
struct RecentTeardowns(HashMap<Key, (String, Timestamp)>);

impl RecentTeardowns {
    fn add(&mut self, replica_set: &Key, uid: &str, now: Timestamp) {
        self.0.retain(|_, (_, time)| now.duration_since(*time) < LATE_WRITE_WINDOW);
        self.0.insert(replica_set.clone(), (uid.to_owned(), now));
    }

    fn uid_of(&self, replica_set: &Key, now: Timestamp) -> Option<String> {
        let (uid, time) = self.0.get(replica_set)?;
        (now.duration_since(*time) < LATE_WRITE_WINDOW).then(|| uid.clone())
    }
}

impl<'a> Teardown<'a> {
    pub(super) fn new(
        client: &Client,
        cache: &'a Mutex<Cache>,
        works: &'a WorkStore,
        archive: &'a RevisionArchive,
    ) -> Self {
        Self { cache, works, archive, replica_sets: ReplicaSetClient::new(client), recent: Mutex::default() }
    }

    /// For a replica set that is being deleted: deletes its works and revisions, and then removes the finalizer.
    pub(super) async fn finalize(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<Requeue> {
        let CachedReplicaSet { uid, status, .. } = replica_set;
        if !has_finalizer(replica_set) {
            return Ok(Requeue::OnChange);
        }
        if self.replica_sets.is_deleted_in_bulk(key).await? {
            tracing::warn!(set = %key, "the replica set's namespace or CRD is being deleted; its works and revisions stay");
            if let Some(checkpoint) = Checkpoint::of(key, uid, status) {
                self.archive
                    .store_checkpoint((key, uid), &checkpoint)
                    .await
                    .context("storing the checkpoint")?;
            }
        } else {
            if let Some(requeue) = self.delete_works(key, replica_set).await? {
                return Ok(requeue);
            }
            self.delete_revisions((key, uid), &status.history, !status.history.is_empty()).await?;
            self.recent.lock().add(key, uid, Timestamp::now());
        }
        self.cache.lock().reconcile_states.remove(key);
        self.replica_sets.remove_finalizer(key, replica_set).await
    }

    /// For a replica set that no longer exists: deletes its revisions, and the works that were created during its
    /// teardown.
    ///
    /// Any other work is left, since a restore from a backup may bring the works back before their replica set.
    pub(super) async fn clean_up_after_deletion(&self, key: &Key) -> Result<Requeue> {
        // A replica set whose finalizer was removed by hand has had no teardown.
        let known = self
            .cache
            .lock()
            .reconcile_states
            .get(key)
            .map(|state| (state.replica_set_uid().to_owned(), state.archive.has_failed));
        if let Some((uid, lacks_archive)) = known
            && !self.replica_sets.is_deleted_in_bulk(key).await?
            && self.replica_sets.live_metadata(key).await?.is_none()
        {
            self.delete_revisions((key, &uid), &[], !lacks_archive).await?;
        }
        self.cache.lock().reconcile_states.remove(key);
        let torn_down = self.recent.lock().uid_of(key, Timestamp::now());
        if let Some(uid) = torn_down {
            self.delete_late_works(key, &uid).await?;
        }
        Ok(Requeue::OnChange)
    }

    /// Returns `None` once the finalizer need not wait for the works any more.
    async fn delete_works(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<Option<Requeue>> {
        let is_foreground = replica_set.cascade == CascadeDeletionPolicy::Foreground;
        if is_foreground && self.are_all_terminating(key) {
            return Ok(Some(Requeue::OnChange));
        }
        if let Some(requeue) = self.apply_on_delete(key, replica_set).await? {
            return Ok(Some(requeue));
        }
        // The cache may lack works that were created a moment ago.
        let works = self.works.list(key, replica_set.status.delivery).await?;
        // Read after the works: if the uid is unchanged, none of them belongs to a recreated replica set.
        let live = self.replica_sets.live_metadata(key).await?;
        if live.is_none_or(|live| live.uid.as_ref() != Some(&replica_set.uid)) {
            return Ok(Some(Requeue::WHEN_CAUGHT_UP));
        }
        let must_wait = is_foreground && !works.is_empty();
        let span = spans::of_teardown(key, replica_set, works.undeleted());
        let trace = TraceParent::of(&span).map(|trace| trace.sampled(false));
        let is_done =
            self.works.delete(works, trace, || self.has_successor(key, Some(&replica_set.uid))).await?;
        Ok((must_wait || !is_done).then_some(Requeue::WHEN_CAUGHT_UP))
    }

    /// Deletes the works as the replica set's [`OnDelete`] says. Returns `None` if it has none, or once no work is left
    /// to delete.
    async fn apply_on_delete(&self, key: &Key, replica_set: &CachedReplicaSet) -> Result<Option<Requeue>> {
        let live = self.replica_sets.live_metadata(key).await?;
        let Some(live) = live.filter(|live| live.uid.as_ref() == Some(&replica_set.uid)) else {
            return Ok(None);
        };
        let Some(on_delete) = OnDelete::of(&live).map_err(|problem| anyhow!(problem))? else {
            return Ok(None);
        };
        let reported = reported_works(&self.cache.lock(), key, on_delete);
        let Some(reported) = reported else {
            // The cache may lack works that were created a moment ago.
            let works = self.works.list(key, replica_set.status.delivery).await?;
            return Ok((works.undeleted() > 0).then_some(Requeue::WHEN_CAUGHT_UP));
        };
        self.works.advance_deletions(key, reported, on_delete).await?;
        Ok(Some(Requeue::OnChange))
    }

    /// `uid` is that of the replica set that has been torn down.
    async fn delete_late_works(&self, key: &Key, uid: &str) -> Result<()> {
        let is_late = |work: &CachedWork| {
            work.written_by.is_some() && !work.is_restored(uid) && !work.is_from_backup && !work.terminating
        };
        let mut cached = self.cache.lock().works_of(key);
        cached.retain(|(_, work)| is_late(work));
        let works = self.works.list_cached(key, cached);
        if !works.is_empty() && self.replica_sets.live_metadata(key).await?.is_none() {
            // A stale list needs no retry, since the change that outdated it triggers another reconcile.
            self.works.delete(works, None, || self.has_successor(key, None)).await?;
        }
        Ok(())
    }

    async fn delete_revisions(
        &self,
        replica_set: (&Key, &str),
        history: &[RevisionHistoryEntry],
        has_any: bool,
    ) -> Result<()> {
        ignore_forbidden(self.archive.prune(replica_set, history, &[]).await, has_any)
            .context("deleting the revisions")
    }

    /// False if the replica set has no works.
    fn are_all_terminating(&self, replica_set: &Key) -> bool {
        let works = &self.cache.lock().works;
        works.count_of_replica_set(replica_set) > 0
            && works.of_replica_set(replica_set).all(|(_, work)| work.terminating)
    }

    /// Whether a replica set of this name, but with another uid, has appeared.
    fn has_successor(&self, key: &Key, uid: Option<&str>) -> bool {
        self.cache.lock().replica_sets.get(key).is_some_and(|cached| Some(cached.uid.as_str()) != uid)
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
