//! Does the chores of a set's planned works, and deletes the pages that nothing needs.

use std::sync::Arc;

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use windrose_controller::Key;
use windrose_render::Facts;
use windrose_shards::{Order, SetPages};

use super::by_slot;
use super::chores::Chore;
use crate::reconcile::Reconciler;

/// Clusters that one set reads at once.
const READS: usize = 8;
/// A restore from a backup may bring a status page back before its plan. Keeping it spares asking every agent.
const ORPHAN_PATIENCE: SignedDuration = SignedDuration::from_hours(1);

/// A chore for a cluster's order of this generation.
type Task = (Arc<str>, i64, Chore);

impl Reconciler {
    /// Returns when time alone may bring more to do.
    pub(crate) async fn keep_pages(&self, set: &Key) -> anyhow::Result<Option<Timestamp>> {
        let pages = self.cache.lock().pages.of(set).filter(|it| it.damage().is_none()).cloned();
        let Some(pages) = pages else { return Ok(None) };
        for (slot, tasks) in by_slot(set, self.tasks(set, &pages).await?, |task| &task.0) {
            let edited = self.edit_plan(&slot, |editor| {
                tasks
                    .iter()
                    .for_each(|(cluster, generation, chore)| chore.apply(editor, cluster, *generation));
            });
            edited.await.context("tidying the plan")?;
        }
        self.keep_revisions(set, &pages).await.context("tidying the plan's revisions")?;
        self.delete_spent(set, &pages).await.context("deleting an empty page")
    }

    /// What the cache says of a cluster is checked with the API server before anything rests on it.
    async fn tasks(&self, set: &Key, pages: &SetPages) -> anyhow::Result<Vec<Task>> {
        let set = self.cache.lock().sets.get(set).cloned();
        let set_uid = set.as_ref().map(|set| set.uid.as_str());
        let mut tasks = Vec::new();
        let mut doubtful = Vec::<(Arc<str>, Order)>::new();
        for (bucket, plan) in &pages.plans {
            let cache = self.cache.lock();
            let reports = pages.reports.get(bucket);
            for (cluster, order) in plan.content.orders() {
                if reports.is_some_and(|it| it.content.confirms_deletion(cluster, order.generation)) {
                    tasks.push((cluster.clone(), order.generation, Chore::Forget));
                } else if reports.is_some_and(|it| it.content.is_ahead_of(cluster, order.generation)) {
                    tasks.push((cluster.clone(), order.generation, Chore::Restamp));
                } else if Chore::of(order, cache.cluster(cluster), set_uid).is_some() {
                    doubtful.push((cluster.clone(), order.clone()));
                }
            }
        }
        let checks = stream::iter(doubtful).map(|(cluster, order)| async move {
            let live = self.clusters.get::<Facts>(&Key::new("", cluster.clone())).await?;
            anyhow::Ok(
                Chore::of(&order, live.as_ref(), set_uid).map(|chore| (cluster, order.generation, chore)),
            )
        });
        let checked: Vec<_> =
            checks.buffer_unordered(READS).try_collect().await.context("reading a cluster")?;
        Ok(tasks.into_iter().chain(checked.into_iter().flatten()).collect())
    }

    /// Another replica may delete a revision just as this one plans it, so the served one is put back.
    async fn keep_revisions(&self, set: &Key, pages: &SetPages) -> kube::Result<()> {
        let served: Vec<_> = {
            let cache = self.cache.lock();
            let is_live = cache.sets.get(set).is_some_and(|set| !set.terminating);
            let ledger = cache.ledgers.get(set).filter(|_| is_live).into_iter();
            let served = ledger.flat_map(|ledger| {
                ledger.serving.iter().map(|(serving, _)| serving).chain(&ledger.last_good)
            });
            served.cloned().collect()
        };
        for serving in &served {
            if !pages.revisions.contains_key(&serving.id) && pages.uses(&serving.id) {
                self.store.add_revision(set, &serving.id, &serving.revision).await?;
            }
        }
        let is_unused = |id: &Arc<str>| served.iter().all(|serving| serving.id != *id) && !pages.uses(id);
        let unused: Vec<_> = pages.revisions.iter().filter(|(id, _)| is_unused(id)).collect();
        if !unused.is_empty() {
            let live = self.store.plans_of(set).await?;
            for (id, page) in unused {
                if live.of(set).is_none_or(|it| it.damage().is_none() && !it.uses(id)) {
                    self.store.delete_revision(page).await?;
                }
            }
        }
        Ok(())
    }

    async fn delete_spent(&self, set: &Key, pages: &SetPages) -> kube::Result<Option<Timestamp>> {
        let now = Timestamp::now();
        let mut later = Vec::new();
        for page in pages.plans.values().filter(|it| it.content.orders().len() == 0) {
            match page.content.is_spent(now) {
                true => self.store.delete(page).await?,
                false => later.push(now + SignedDuration::from_secs(1)),
            }
        }
        let mut due = Vec::new();
        for (bucket, page) in pages.reports.iter().filter(|(bucket, _)| !pages.plans.contains_key(bucket)) {
            match page
                .created
                .checked_add(ORPHAN_PATIENCE)
                .ok()
                .filter(|&at| at > now && !page.content.is_spent())
            {
                Some(at) => later.push(at),
                None => due.push((*bucket, page)),
            }
        }
        if !due.is_empty() {
            // Read after those versions were: a report on a new plan has changed its page, which then stays.
            let live = self.store.plans_of(set).await?;
            for (bucket, page) in due {
                if live.of(set).is_none_or(|it| it.damage().is_none() && !it.plans.contains_key(&bucket)) {
                    self.store.delete(page).await?;
                }
            }
        }
        Ok(later.into_iter().min())
    }
}
