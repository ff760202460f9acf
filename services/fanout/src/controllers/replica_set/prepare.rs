//! Builds a snapshot: reads the cache, loads revisions from the archive and renders the works. The replica set's
//! `ReconcileState` caches the results of the last two.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use parking_lot::Mutex;
use windrose_api::work::RevisionHistoryEntry;
use windrose_controller::Key;
use windrose_hub_cache::{BundleStore, BundleStoreError, CachedReplicaSet, RevisionArchive, Targets};
use windrose_render::{RenderedRevision, RevisionSources};
use windrose_rollout::history;

use crate::cache::Cache;
use crate::cache::state::CachedRender;
use crate::decide::snapshot::Snapshot;
use crate::render::{RevisionWithId, SECRETS_UNREADABLE, needs_facts, open_bundles, render, secret_source};
use crate::secrets::SecretCache;

/// Gathers the input of a replica set's decision.
pub(super) struct SnapshotBuilder<'a> {
    pub cache: &'a Mutex<Cache>,
    pub archive: &'a RevisionArchive,
    pub bundles: &'a BundleStore,
    pub secrets: &'a SecretCache,
}

impl SnapshotBuilder<'_> {
    pub(super) async fn build(
        &self,
        key: &Key,
        replica_set: Arc<CachedReplicaSet>,
    ) -> anyhow::Result<Snapshot> {
        let targets = {
            let mut cache = self.cache.lock();
            let state = cache.reconcile_state(key);
            state.reset_if_changed(&replica_set);
            state.archive.lacks_last_good = false;
            state.archive.lacks_bundle = false;
            cache.selections.targets(&key.namespace, &replica_set)
        };
        let rendered = match self.desired_revision(key, &replica_set).await? {
            Ok(source) => self.render_cached(key, source, &targets).await?,
            Err(why) => Err(why),
        };
        let is_valid = rendered.is_ok() && targets.is_consistent();
        let archived = if is_valid { self.archive_revision(key, &replica_set).await } else { None };
        let snapshot = self.cache.lock().snapshot(key, replica_set, targets, rendered);
        Ok(Snapshot { archived, last_good: self.last_good(&snapshot).await?, ..snapshot })
    }

    /// The last good revision, rendered for the selected clusters, if one of them may need it.
    async fn last_good(&self, snapshot: &Snapshot) -> anyhow::Result<Option<Arc<RenderedRevision>>> {
        let Snapshot { key, replica_set, targets, works, .. } = snapshot;
        let earlier = self.cache.lock().reconcile_state(key).rendered.last_good.take();
        let Some(good) = history::last_good(&replica_set.status)
            .filter(|good| snapshot.desired.as_ref().is_ok_and(|desired| *desired.id != *good.revision))
        else {
            return Ok(None);
        };
        let has_work =
            |cluster: &Arc<str>| works.binary_search_by_key(&cluster, |(work, _)| &work.namespace).is_ok();
        if targets.0.iter().all(|selection| selection.members.keys().all(has_work)) {
            return Ok(None);
        }
        let Some(source) = self.load_revision(key, replica_set, good, earlier.as_deref()).await? else {
            return Ok(None);
        };
        let rendered = self.render(key, source, targets, earlier).await?.ok();
        self.cache.lock().reconcile_state(key).rendered.last_good.clone_from(&rendered);
        Ok(rendered)
    }

    /// Reads a revision from the archive, unless `known` is that revision already.
    async fn load_revision(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
        entry: &RevisionHistoryEntry,
        known: Option<&RenderedRevision>,
    ) -> anyhow::Result<Option<RevisionWithId>> {
        if let Some(rendered) = known.filter(|rendered| *rendered.id == *entry.revision) {
            return Ok(Some((rendered.id.clone(), rendered.revision.clone())));
        }
        let stored = self
            .archive
            .load((key, &replica_set.uid), entry)
            .await
            .context("reading the last good revision")?;
        self.cache.lock().reconcile_state(key).archive.lacks_last_good = stored.is_none();
        Ok(stored.map(|revision| (entry.revision.as_str().into(), Arc::new(revision))))
    }

    /// The spec's revision or, after an abort, the last good one.
    async fn desired_revision(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> anyhow::Result<Result<RevisionWithId, String>> {
        if !replica_set.desired_revision().is_aborted(&replica_set.status) {
            let source =
                replica_set.content.clone().map(|content| (replica_set.revision_id.clone(), content));
            let lack = match replica_set.has_source {
                true => "its source has not given it any manifest yet",
                false => "manifestWorkTemplate has no manifest",
            };
            return Ok(source.ok_or_else(|| lack.to_owned()));
        }
        let Some(good) = history::last_good(&replica_set.status) else {
            return Ok(Err("the rollout is aborted, and there is no good revision to go back to".to_owned()));
        };
        let known = self.cache.lock().reconcile_state(key).rendered.desired().cloned();
        let source = self.load_revision(key, replica_set, good, known.as_deref()).await?;
        Ok(source.ok_or_else(|| format!("the rollout is aborted, and revision {} is lost", good.number)))
    }

    /// Renders the revision again only if it, the selected clusters, their facts or the referenced Secrets have changed.
    async fn render_cached(
        &self,
        key: &Key,
        source: RevisionWithId,
        targets: &Targets,
    ) -> anyhow::Result<Result<Arc<RenderedRevision>, String>> {
        let cached = self.cache.lock().reconcile_state(key).rendered.look_up_desired(&source.0, targets);
        let earlier = match cached {
            CachedRender::Current(rendered) => return Ok(Ok(rendered)),
            CachedRender::Outdated { earlier } => earlier,
        };
        let rendered = self.render(key, source, targets, earlier).await?;
        if let Ok(rendered) = &rendered {
            self.cache.lock().reconcile_state(key).rendered.set_desired(rendered.clone(), targets);
        }
        Ok(rendered)
    }

    async fn render(
        &self,
        key: &Key,
        source: RevisionWithId,
        targets: &Targets,
        earlier: Option<Arc<RenderedRevision>>,
    ) -> anyhow::Result<Result<Arc<RenderedRevision>, String>> {
        let bundles = match open_bundles(self.bundles, key, &source, earlier.as_deref()).await {
            Err(unusable @ BundleStoreError::Unusable(..)) => {
                self.cache.lock().reconcile_state(key).archive.lacks_bundle = true;
                return Ok(Err(unusable.to_string()));
            }
            opened => opened?,
        };
        let mut sources = RevisionSources { bundles, secrets: None };
        if source.1.reads_secrets() {
            let subscription = self.secrets.subscribe(&key.namespace);
            self.cache.lock().reconcile_state(key).secrets = Some(subscription.clone());
            sources.secrets = secret_source(self.bundles, key, subscription).await?;
            if sources.secrets.is_none() {
                return Ok(Err(SECRETS_UNREADABLE.to_owned()));
            }
        }
        let clusters = if needs_facts(key, &source.1) {
            self.cache.lock().selected_clusters(&key.namespace, targets)
        } else {
            Vec::new()
        };
        let grants = self.cache.lock().grants(key, &source.1, &clusters);
        Ok(render(key, source, sources, clusters, grants, earlier).await)
    }

    /// Stores the spec's revision if the history lacks it. The rollout goes on even if storing fails.
    async fn archive_revision(
        &self,
        key: &Key,
        replica_set: &CachedReplicaSet,
    ) -> Option<RevisionHistoryEntry> {
        let new = replica_set.desired_revision().new_entry(
            &replica_set.status,
            replica_set.trace.trace_id(),
            Timestamp::now(),
        );
        let new = new.map(|entry| RevisionHistoryEntry { origin: replica_set.origin.clone(), ..entry });
        // A replica set may have been restored without its revisions.
        let restored = replica_set
            .status
            .history
            .last()
            .filter(|last| last.stored_under.as_ref().is_some_and(|uid| *uid != replica_set.uid));
        let entry = RevisionHistoryEntry {
            stored_under: Some(replica_set.uid.clone()),
            ..new.or(restored.cloned())?
        };
        if self.cache.lock().reconcile_state(key).archive.stored_as != Some(entry.number) {
            let stored =
                self.archive.store((key, &replica_set.uid), &entry, replica_set.content.as_deref()?).await;
            let mut cache = self.cache.lock();
            cache.reconcile_state(key).archive.has_failed = stored.is_err();
            stored.inspect_err(|error| tracing::warn!(set = %key, %error, "cannot store a revision")).ok()?;
            cache.reconcile_state(key).archive.stored_as = Some(entry.number);
        }
        Some(entry)
    }
}
