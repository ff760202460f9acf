//! Gathers a snapshot. Beyond the cache that takes the archive and the rendering of works, and the
//! ledger remembers both.

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use windrose_api::work::RevisionRecord;
use windrose_controller::Key;
use windrose_hub_cache::{ReplicaSet, Targets};
use windrose_render::Revision;

use crate::reconcile::Reconciler;
use crate::serving::Serving;
use crate::snapshot::Snapshot;

type Source = (Arc<str>, Arc<Revision>);

impl Reconciler {
    pub(crate) async fn prepare(&self, key: &Key, set: Arc<ReplicaSet>) -> anyhow::Result<Snapshot> {
        let targets = {
            let mut cache = self.cache.lock();
            cache.ledger(key).open(&set);
            cache.ledger(key).lacks_last_good = false;
            cache.selections.targets(&key.namespace, &set)
        };
        let serving = match self.source(key, &set).await? {
            Ok(source) => self.serve(key, source, &targets).await,
            Err(why) => Err(why),
        };
        let is_sound = serving.is_ok() && targets.0.iter().all(|selection| selection.is_sound());
        let archived = if is_sound { self.archive(key, &set).await } else { None };
        let snapshot = self.cache.lock().snapshot(key, set, targets, serving);
        Ok(Snapshot { archived, last_good: self.last_good(&snapshot).await?, ..snapshot })
    }

    /// The last good revision, made ready for the selected clusters, if one of them may need it.
    async fn last_good(&self, snapshot: &Snapshot) -> anyhow::Result<Option<Arc<Serving>>> {
        let Snapshot { key, set, targets, works, .. } = snapshot;
        let earlier = self.cache.lock().ledger(key).last_good.take();
        let Some(good) = good_record(set)
            .filter(|good| snapshot.serving.as_ref().is_ok_and(|served| *served.id != *good.revision))
        else {
            return Ok(None);
        };
        let has_work =
            |cluster: &Arc<str>| works.binary_search_by_key(&cluster, |(work, _)| &work.namespace).is_ok();
        if targets.0.iter().all(|selection| selection.members.keys().all(has_work)) {
            return Ok(None);
        }
        let Some(source) = self.load(key, set, good, earlier.as_deref()).await? else { return Ok(None) };
        let serving = self.fit(key, source, targets, earlier).await.ok();
        self.cache.lock().ledger(key).last_good.clone_from(&serving);
        Ok(serving)
    }

    /// Reads a revision from the archive, unless it is the one that is `known`.
    async fn load(
        &self,
        key: &Key,
        set: &ReplicaSet,
        record: &RevisionRecord,
        known: Option<&Serving>,
    ) -> anyhow::Result<Option<Source>> {
        if let Some(serving) = known.filter(|serving| *serving.id == *record.revision) {
            return Ok(Some((serving.id.clone(), serving.revision.clone())));
        }
        let stored =
            self.archive.load((key, &set.uid), record).await.context("reading the last good revision")?;
        self.cache.lock().ledger(key).lacks_last_good = stored.is_none();
        Ok(stored.map(|revision| (record.revision.as_str().into(), Arc::new(revision))))
    }

    /// The spec's revision or, after an abort, the last good one.
    async fn source(&self, key: &Key, set: &ReplicaSet) -> anyhow::Result<Result<Source, String>> {
        if !set.intent().is_aborted(&set.status) {
            let source = set.content.clone().map(|content| (set.revision.clone(), content));
            return Ok(source.ok_or_else(|| "manifestWorkTemplate has no manifest".to_owned()));
        }
        let Some(good) = good_record(set) else {
            return Ok(Err("the rollout is aborted, and there is no good revision to go back to".to_owned()));
        };
        let known = self.cache.lock().ledger(key).serving.clone().map(|(serving, _)| serving);
        let source = self.load(key, set, good, known.as_deref()).await?;
        Ok(source.ok_or_else(|| format!("the rollout is aborted, and revision {} is lost", good.number)))
    }

    /// Fits the revision to the clusters again only if they or their facts have changed.
    async fn serve(&self, key: &Key, source: Source, targets: &Targets) -> Result<Arc<Serving>, String> {
        let earlier = {
            let mut cache = self.cache.lock();
            let ledger = cache.ledger(key);
            let earlier = ledger.serving.take().filter(|(serving, _)| serving.id == source.0);
            let has_new_facts = std::mem::take(&mut ledger.has_new_facts);
            ledger.follows_facts = earlier.as_ref().is_none_or(|(serving, _)| serving.follows_facts());
            if let Some((serving, made_for)) = &earlier
                && (!ledger.follows_facts || (made_for.are(targets) && !has_new_facts))
            {
                ledger.serving = Some((serving.clone(), targets.clone()));
                return Ok(serving.clone());
            }
            earlier.map(|(serving, _)| serving)
        };
        let serving = self.fit(key, source, targets, earlier).await?;
        let mut cache = self.cache.lock();
        let ledger = cache.ledger(key);
        ledger.follows_facts = serving.follows_facts();
        ledger.serving = Some((serving.clone(), targets.clone()));
        Ok(serving)
    }

    async fn fit(
        &self,
        key: &Key,
        source: Source,
        targets: &Targets,
        earlier: Option<Arc<Serving>>,
    ) -> Result<Arc<Serving>, String> {
        let needs_facts = !source.1.is_uniform() || source.1.runs_as(&key.namespace);
        let clusters =
            if needs_facts { self.cache.lock().facts_of(&key.namespace, targets) } else { Vec::new() };
        let grants = self.cache.lock().grants(key, &source.1, &clusters);
        Serving::prepare(key, source, clusters, grants, earlier).await
    }

    /// Stores the spec's revision if the history lacks it. The rollout goes on without, should that fail.
    async fn archive(&self, key: &Key, set: &ReplicaSet) -> Option<RevisionRecord> {
        let new = set.intent().new_record(&set.status, set.trace.trace_id(), Timestamp::now());
        // A replica set may have been restored without its revisions.
        let restored = set
            .status
            .history
            .last()
            .filter(|last| last.stored_under.as_ref().is_some_and(|uid| *uid != set.uid));
        let record = RevisionRecord { stored_under: Some(set.uid.clone()), ..new.or(restored.cloned())? };
        if self.cache.lock().ledger(key).archived != Some(record.number) {
            let stored = self.archive.store((key, &set.uid), &record, set.content.as_deref()?).await;
            let mut cache = self.cache.lock();
            cache.ledger(key).lacks_archive = stored.is_err();
            stored.inspect_err(|error| tracing::warn!(set = %key, %error, "cannot store a revision")).ok()?;
            cache.ledger(key).archived = Some(record.number);
        }
        Some(record)
    }
}

fn good_record(set: &ReplicaSet) -> Option<&RevisionRecord> {
    set.status.history.iter().find(|record| Some(&record.revision) == set.status.current_revision.as_ref())
}
