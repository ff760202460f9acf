//! The pages that a watch or a listing has shown, and whom each change to them concerns.

use std::collections::{BTreeMap, HashMap};
use std::mem::discriminant;
use std::sync::Arc;

use windrose_controller::{Change, Key};

use crate::{Damage, Page, Plan, PlannedWork, Reports, Stored, Template, bucket_of, work_name};

#[derive(Debug, Default)]
pub struct Pages {
    sets: BTreeMap<Key, SetPages>,
    /// A watch names a page that is gone, and says no more.
    by_name: HashMap<Arc<str>, Page>,
}

/// Those of one replica set, which itself may be gone.
#[derive(Clone, Debug)]
pub struct SetPages {
    set: Key,
    work: Arc<str>,
    /// By bucket.
    pub plans: BTreeMap<u8, Arc<Stored<Plan>>>,
    pub reports: BTreeMap<u8, Arc<Stored<Reports>>>,
    /// By id.
    pub revisions: BTreeMap<Arc<str>, Arc<Stored<Template>>>,
    /// By name. These are missing from the others.
    unreadable: BTreeMap<Arc<str>, Arc<Damage>>,
}

/// What one change to a page has changed.
#[derive(Debug)]
pub struct News {
    pub set: Key,
    pub clusters: Vec<Arc<str>>,
    /// That of the page, if it is one of reports.
    reported_in: Option<u8>,
}

impl News {
    /// It is what the clusters have said that has changed, and not what they should run.
    pub fn is_status(&self) -> bool {
        self.reported_in.is_some()
    }
}

impl Pages {
    pub fn update(&mut self, change: Change<Page>) -> Option<News> {
        let (old, new) = match change {
            Change::Seen(key, page) => (self.by_name.insert(key.name, page.clone()), Some(page)),
            Change::Gone(key) => (self.by_name.remove(&key.name), None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return None,
        };
        let set = new.as_ref().or(old.as_ref())?.set().clone();
        let reported_in = old.iter().chain(&new).find_map(|it| match it {
            Page::Reports(slot, _) => Some(slot.bucket),
            _ => None,
        });
        let pages = self.sets.entry(set.clone()).or_insert_with_key(SetPages::new);
        let replaced =
            old.filter(|old| new.as_ref().is_none_or(|new| discriminant(new) != discriminant(old)));
        let changes = replaced.map(|it| (it, false)).into_iter().chain(new.map(|it| (it, true)));
        let clusters = changes.flat_map(|(page, exists)| pages.update(page, exists)).collect();
        if pages.is_empty() {
            self.sets.remove(&set);
        }
        Some(News { set, clusters, reported_in })
    }

    /// The works that the news is about, with `None` for those that are not planned any more.
    pub fn works<'a>(&'a self, news: &'a News) -> impl Iterator<Item = (Key, Option<PlannedWork>)> + 'a {
        let pages = self.of(&news.set);
        let name = pages.map_or_else(|| work_name(&news.set).into(), |it| it.work.clone());
        let keys = news.clusters.iter().map(move |cluster| Key::new(cluster.clone(), name.clone()));
        keys.map(move |key| (key.clone(), pages.and_then(|it| it.work(&key.namespace))))
    }

    /// The clusters that news of a status leaves without a report on the generation that is planned.
    pub fn unreported<'a>(&'a self, news: &'a News) -> impl Iterator<Item = &'a Arc<str>> {
        let pages = self.of(&news.set).zip(news.reported_in);
        let plan = pages.and_then(|(it, bucket)| it.plans.get(&bucket));
        let reports = pages.and_then(|(it, bucket)| it.reports.get(&bucket));
        news.clusters.iter().filter(move |&cluster| {
            let planned = plan.and_then(|it| Some(it.content.works.0.get(cluster)?.0.generation));
            let reported = reports.and_then(|it| Some(it.content.works.0.get(cluster)?.0.generation));
            planned.is_some() && planned != reported
        })
    }

    pub fn of(&self, set: &Key) -> Option<&SetPages> {
        self.sets.get(set)
    }

    pub fn sets(&self) -> impl Iterator<Item = &Key> {
        self.sets.keys()
    }

    pub fn on_cluster<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = PlannedWork> + 'a {
        let bucket = bucket_of(cluster);
        self.sets.values().filter_map(move |pages| pages.work_in(bucket, cluster))
    }

    /// The names of the works that the cluster may or may not have, as their plans cannot be read.
    pub fn in_doubt_on(&self, cluster: &str) -> impl Iterator<Item = (&Arc<str>, &Damage)> + use<'_> {
        let bucket = Some(bucket_of(cluster));
        let all = self.sets.values().flat_map(|set| set.unreadable.values().map(|it| (&set.work, &**it)));
        all.filter(move |(_, damage)| damage.plan == bucket)
    }
}

impl FromIterator<Page> for Pages {
    fn from_iter<I: IntoIterator<Item = Page>>(listed: I) -> Self {
        let mut pages = Self::default();
        for page in listed {
            pages.update(Change::Seen(page.key().clone(), page));
        }
        pages
    }
}

impl SetPages {
    fn new(set: &Key) -> Self {
        let (plans, reports, revisions, unreadable) = Default::default();
        Self { set: set.clone(), work: work_name(set).into(), plans, reports, revisions, unreadable }
    }

    /// Why one of them cannot be read. Then the others are not the whole truth.
    pub fn damage(&self) -> Option<&str> {
        self.unreadable.values().next().map(|it| it.why.as_str())
    }

    fn is_empty(&self) -> bool {
        self.plans.len() + self.reports.len() + self.revisions.len() + self.unreadable.len() == 0
    }

    pub fn work(&self, cluster: &str) -> Option<PlannedWork> {
        self.work_in(bucket_of(cluster), cluster)
    }

    /// Whether some entry names the revision. A tombstone does too, as its spec says what to keep.
    pub fn uses(&self, revision: &str) -> bool {
        self.users_of(revision).next().is_some()
    }

    fn users_of<'a>(&'a self, revision: &'a str) -> impl Iterator<Item = &'a Arc<str>> {
        let orders = self.plans.values().flat_map(|plan| plan.content.orders());
        orders.filter(move |(_, order)| *order.revision == *revision).map(|(cluster, _)| cluster)
    }

    fn work_in(&self, bucket: u8, cluster: &str) -> Option<PlannedWork> {
        let plan = self.plans.get(&bucket)?;
        let (cluster, entry) = (plan.content.works.0.get_key_value(cluster)?.0, plan.content.get(cluster)?);
        Some(PlannedWork {
            set: self.set.clone(),
            key: Key::new(cluster.clone(), self.work.clone()),
            template: self.revisions.get(&entry.order.revision).cloned(),
            entry,
            plan: plan.clone(),
            reports: self.reports.get(&bucket).cloned(),
        })
    }

    /// Returns the clusters that it concerns.
    fn update(&mut self, page: Page, exists: bool) -> Vec<Arc<str>> {
        match page {
            Page::Plan(slot, new) => replace(&mut self.plans, slot.bucket, exists.then_some(&new), |a, b| {
                a.works.differences(&b.works)
            }),
            Page::Reports(slot, new) => {
                replace(&mut self.reports, slot.bucket, exists.then_some(&new), |a, b| {
                    a.works.differences(&b.works)
                })
            }
            Page::Unreadable(_, damage) => {
                self.unreadable.remove(&damage.key.name);
                self.unreadable.extend(exists.then(|| (damage.key.name.clone(), damage)));
                Vec::new()
            }
            Page::Revision(_, id, new) => {
                let old =
                    if exists { self.revisions.insert(id.clone(), new) } else { self.revisions.remove(&id) };
                self.users_of(&id).take_while(|_| old.is_some() != exists).cloned().collect()
            }
        }
    }
}

fn replace<T: Default>(
    pages: &mut BTreeMap<u8, Arc<Stored<T>>>,
    bucket: u8,
    new: Option<&Arc<Stored<T>>>,
    differences: fn(&T, &T) -> Vec<Arc<str>>,
) -> Vec<Arc<str>> {
    let old = pages.remove(&bucket);
    let empty = T::default();
    pages.extend(new.map(|new| (bucket, new.clone())));
    let [old, new] = [old.as_ref(), new].map(|page| page.map_or(&empty, |it| &it.content));
    differences(old, new)
}
