//! Caches of objects that no work declares, such as a workload's pods. Each watch runs only while its cache is in use.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Debug;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use kube::api::ApiResource;
use kube::{Client, Resource};
use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use windrose_controller::{Key, Queue, Watch, WatchEvent};

use crate::reconcile::WorkKey;

/// The pods of a large workload change many times a second.
const DEBOUNCE: Duration = Duration::from_millis(500);
/// How long to wait for the initial list. A slower one enqueues the work when it arrives.
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(2);

/// Selects objects of a kind. An empty field selects all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ListSelector {
    pub(crate) namespace: String,
    pub(crate) labels: String,
    pub(crate) fields: String,
}

/// The informers of one kind, whose objects are read as `T`. Works with the same query share one.
pub(crate) struct Informers<T> {
    client: Client,
    resource: ApiResource,
    work_queue: Queue<WorkKey>,
    running: Mutex<HashMap<ListSelector, Weak<Informer<T>>>>,
}

/// One watch and its cache. Dropping this stops the watch.
pub(crate) struct Informer<T> {
    cache: Arc<InformerCache<T>>,
    _task: AbortOnDropHandle<()>,
}

struct InformerCache<T> {
    objects: Mutex<BTreeMap<Key, T>>,
    subscribers: Mutex<HashSet<WorkKey>>,
    /// The initial list has completed or failed.
    is_listed: watch::Sender<bool>,
}

impl<T: DeserializeOwned + Clone + Debug + Send + 'static> Informers<T> {
    pub(crate) fn of<K: Resource<DynamicType = ()>>(client: &Client, work_queue: &Queue<WorkKey>) -> Self {
        let resource = ApiResource::erase::<K>(&());
        Self { client: client.clone(), resource, work_queue: work_queue.clone(), running: Mutex::default() }
    }

    /// Returns the informer for `query`. Its changes enqueue `work` for as long as the informer lives.
    pub(crate) async fn subscribe(&self, query: &ListSelector, work: &WorkKey) -> Arc<Informer<T>> {
        let existing = self.running.lock().get(query).and_then(Weak::upgrade);
        let is_new = existing.is_none();
        let informer = existing.unwrap_or_else(|| self.start(query));
        informer.cache.subscribers.lock().insert(work.clone());
        if is_new {
            let mut is_listed = informer.cache.is_listed.subscribe();
            let _ =
                tokio::time::timeout(INITIAL_LIST_TIMEOUT, is_listed.wait_for(|is_listed| *is_listed)).await;
        }
        informer
    }

    fn start(&self, query: &ListSelector) -> Arc<Informer<T>> {
        let cache = Arc::new(InformerCache {
            objects: Mutex::default(),
            subscribers: Mutex::default(),
            is_listed: watch::Sender::new(false),
        });
        let watch = Watch::of_resource(&self.client, self.resource.clone());
        let watch = watch.namespace(&query.namespace).labels(&query.labels).fields(&query.fields);
        let task = tokio::spawn(cache.clone().fill(watch, self.work_queue.clone()));
        let informer = Arc::new(Informer { cache, _task: AbortOnDropHandle::new(task) });
        let mut running = self.running.lock();
        running.retain(|_, informer| informer.strong_count() > 0);
        running.insert(query.clone(), Arc::downgrade(&informer));
        informer
    }
}

impl<T> Informer<T> {
    pub(crate) fn objects(&self) -> MutexGuard<'_, BTreeMap<Key, T>> {
        self.cache.objects.lock()
    }
}

impl<T: DeserializeOwned + Clone + Debug + Send + 'static> InformerCache<T> {
    async fn fill(self: Arc<Self>, watch: Watch, work_queue: Queue<WorkKey>) {
        let mut changes = watch.into_stream::<T>().boxed();
        while let Some(change) = changes.next().await {
            match change {
                WatchEvent::Seen(key, object) => drop(self.objects.lock().insert(key, object)),
                WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => {
                    drop(self.objects.lock().remove(&key));
                }
                WatchEvent::Synced => drop(self.is_listed.send_replace(true)),
                WatchEvent::Interrupted(error) => {
                    if !self.is_listed.send_replace(true) {
                        tracing::warn!(%error, "cannot watch for the cause of an unhealthy object");
                    }
                    continue;
                }
            }
            self.subscribers.lock().iter().for_each(|work| work_queue.add_within(work.clone(), DEBOUNCE));
        }
    }
}
