//! What the status service knows of the hub, and whom each change concerns.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tracing::Span;
use windrose_api::cluster::{Connectivity, ManagedCluster, Placement, PlacementDecision};
use windrose_api::work::{ManifestWork, ManifestWorkReplicaSet};
use windrose_controller::{Change, Key, Peers, Queue, Watch};
use windrose_hub_cache::{ReplicaSet, ReplicaSets, Selections, Work, WorkIndex, WorkReport};
use windrose_rollout::Progress;
use windrose_shards::{Page, Pages, Store};
use windrose_telemetry::Readiness;

use crate::signals::{Signals, Topic};
use crate::spans;
use crate::tally::Tally;

/// Reports gather for longer in a larger set, so a burst costs a few writes at any size.
const GATHER_PER_CLUSTER: Duration = Duration::from_micros(500);
const GATHER_AT_LEAST: Duration = Duration::from_millis(25);
const GATHER_AT_MOST: Duration = Duration::from_secs(1);

pub(crate) struct Cache {
    pub sets: ReplicaSets,
    pub selections: Selections,
    /// ManifestWorks and planned works alike.
    pub works: WorkIndex<Entry>,
    pub pages: Pages,
    connectivity: HashMap<Arc<str>, Connectivity>,
    /// For each replica set that has works, whether or not the set itself is known.
    pub aggregates: HashMap<Key, Aggregate>,
    pub signals: Signals,
    unpublished: Queue<Key>,
    /// `None` if there can be no other replica.
    peers: Option<Peers>,
    /// What a first listing shows happened before this process was there to trace it.
    listed: Listed,
}

#[derive(Default)]
struct Listed {
    works: bool,
    pages: bool,
}

pub(crate) struct Entry {
    pub report: WorkReport,
    reached: Reached,
}

/// The best outcome that a generation has had. Each step up gets one span.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reached {
    Nothing,
    Failure,
    Success,
}

#[derive(Default)]
pub(crate) struct Aggregate {
    pub tally: Tally,
    /// One for each outcome that the set's status does not show yet. They end when it does.
    pub spans: Vec<Span>,
    /// When time alone will next change a work's state.
    pub deadline: Option<Timestamp>,
}

impl AsRef<Work> for Entry {
    fn as_ref(&self) -> &Work {
        &self.report.work
    }
}

impl Cache {
    pub(crate) fn new(unpublished: Queue<Key>, peers: Option<Peers>) -> Self {
        Self {
            sets: ReplicaSets::default(),
            selections: Selections::default(),
            works: WorkIndex::default(),
            pages: Pages::default(),
            connectivity: HashMap::new(),
            aggregates: HashMap::new(),
            signals: Signals::default(),
            unpublished,
            peers,
            listed: Listed::default(),
        }
    }

    /// Every set that exists, or that a work names.
    pub(crate) fn keys(&self) -> Vec<Key> {
        self.sets.keys().chain(self.aggregates.keys()).cloned().collect()
    }

    /// Every replica sees every work, and one of them tells of its outcome.
    fn speaks_for(&self, key: &Key, work: &Work) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.owns(work.owner.as_ref().unwrap_or(key)))
    }

    pub(crate) fn update_set(&mut self, change: Change<ReplicaSet>) {
        let count = self.sets.keys().len();
        if let Some(set) = self.sets.update(change) {
            if self.sets.keys().len() != count {
                self.signals.wake(&Topic::Failures);
            }
            self.touch(&set);
        }
    }

    pub(crate) fn connectivity(&self, cluster: &str) -> Connectivity {
        self.connectivity.get(cluster).copied().unwrap_or_default()
    }

    pub(crate) fn update_cluster(&mut self, change: Change<Connectivity>) {
        let (cluster, old) = match change {
            Change::Seen(key, new) => (key.name.clone(), self.connectivity.insert(key.name, new)),
            Change::Gone(key) => (key.name.clone(), self.connectivity.remove(&key.name)),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        if old.unwrap_or_default() != self.connectivity(&cluster) {
            self.touch_users_of(self.selections.selecting(&cluster).cloned());
            self.signals.wake(&Topic::Failures);
            self.signals.wake(&Topic::Cluster(cluster));
        }
    }

    pub(crate) fn update_work(&mut self, change: Change<WorkReport>) {
        match change {
            Change::Seen(key, report) => self.put(key, Some(report)),
            Change::Gone(key) | Change::Unreadable(key, _) => self.put(key, None),
            Change::Synced => self.listed.works = true,
            Change::Interrupted(_) => {}
        }
    }

    fn update_page(&mut self, change: Change<Page>) {
        self.listed.pages |= matches!(change, Change::Synced);
        let Some(news) = self.pages.update(change) else { return };
        let works: Vec<_> =
            self.pages.works(&news).map(|(key, it)| (key, it.map(|it| it.to_report()))).collect();
        works.into_iter().for_each(|(key, report)| self.put(key, report));
    }

    fn put(&mut self, key: Key, report: Option<WorkReport>) {
        let new = report.map(|report| Arc::new(self.enter(&key, report)));
        let old = self.works.set(&key, new.clone());
        let [old, new] = [&old, &new].map(|entry| entry.as_ref().map(|entry| &entry.report));
        self.recount(old, Tally::remove);
        self.recount(new, Tally::add);

        self.signals.wake(&Topic::Cluster(key.namespace));
        let mut versions = old.into_iter().chain(new);
        // A work that is under way may be past its deadline.
        if versions.clone().any(|report| {
            report.work.cause.is_some() || !matches!(report.work.progress, Progress::Succeeded { .. })
        }) {
            self.signals.wake(&Topic::Failures);
        }
        if versions.any(|it| !it.feedback.is_empty()) {
            self.signals.wake(&Topic::Feedback);
        }
    }

    /// Joins the work's trace if this is the first outcome of its generation, or its first success.
    fn enter(&mut self, key: &Key, report: WorkReport) -> Entry {
        let work = &report.work;
        let is_same = |old: &Work| (&old.uid, old.generation) == (&work.uid, work.generation);
        let old = self.works.get(key).filter(|old| is_same(&old.report.work));
        let before = old.map_or(Reached::Nothing, |old| old.reached);
        let reached = match work.progress {
            Progress::Running { .. } => Reached::Nothing,
            Progress::Failed => Reached::Failure,
            Progress::Succeeded { .. } => Reached::Success,
        };
        if reached > before
            && if work.is_planned { self.listed.pages } else { self.listed.works }
            && self.speaks_for(key, work)
            && let Some(span) = spans::of_outcome(key, &report)
            && let Some(set) = &work.owner
        {
            self.aggregates.entry(set.clone()).or_default().spans.push(span);
        }
        Entry { reached: reached.max(before), report }
    }

    fn recount(&mut self, report: Option<&WorkReport>, count: fn(&mut Tally, &Work)) {
        let Some(work @ Work { owner: Some(set), .. }) = report.map(|it| &it.work) else { return };
        count(&mut self.aggregates.entry(set.clone()).or_default().tally, work);
        if self.works.count_of_set(set) == 0 {
            self.aggregates.remove(set);
        }
        self.touch(set);
    }

    fn touch_users_of(&self, placements: impl IntoIterator<Item = Key>) {
        for placement in placements {
            self.sets.using(&placement).for_each(|set| self.touch(set));
        }
    }

    fn touch(&self, set: &Key) {
        self.signals.wake(&Topic::Rollout(set.clone()));
        let desired = self.sets.get(set).and_then(|set| set.status.summary).map(|it| it.desired_total);
        let size = self.works.count_of_set(set).max(desired.and_then(|it| it.try_into().ok()).unwrap_or(0));
        let gather = GATHER_PER_CLUSTER.saturating_mul(size.try_into().unwrap_or(u32::MAX));
        self.unpublished.add_within(set.clone(), gather.clamp(GATHER_AT_LEAST, GATHER_AT_MOST));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn follow<'a>(
    client: &Client,
    readiness: &Readiness,
    store: &Store,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let sets = Watch::of::<ManifestWorkReplicaSet>(client).feed(readiness, |it| cache.lock().update_set(it));
    let works = Watch::of::<ManifestWork>(client).feed(readiness, |it| cache.lock().update_work(it));
    let plans = store.watch_without_revisions().feed(readiness, |it| cache.lock().update_page(it));
    let placements = Watch::of::<Placement>(client).feed(readiness, |change| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_placement(change, Timestamp::now());
        cache.touch_users_of(changed);
    });
    let pages = Watch::of::<PlacementDecision>(client).feed(readiness, |change| {
        let mut cache = cache.lock();
        let changed = cache.selections.update_page(change, Timestamp::now());
        cache.touch_users_of(changed);
    });
    let clusters =
        Watch::of::<ManagedCluster>(client).feed(readiness, |change| cache.lock().update_cluster(change));
    async {
        tokio::join!(clusters, sets, works, plans, placements, pages);
    }
}
