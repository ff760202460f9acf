//! Caches the works' objects, and enqueues a work when one of its objects changes.
//!
//! Written objects carry a label, and one watch for each kind selects that label, so other objects cost nothing. An
//! object that the agent may not write gets a watch by name. An object that no watch covers is cached for one sync
//! interval.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use windrose_controller::{Backoff, Key, Queue, Watch, WatchEvent};

use super::cached_object::{CachedObject, Freshness};
use super::{ClusterApi, Kind, LiveObject, Result, TargetObject};
use crate::content::WATCH_LABEL;
use crate::reconcile::WorkKey;

const RECONNECT: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };
/// Missing permissions are seldom granted soon, and the objects are polled meanwhile.
const RETRY_FORBIDDEN: Duration = Duration::from_secs(60);
/// An API server that is starting answers 403 for a moment, so this many in a row are retried with the usual backoff.
const QUICK_FORBIDDEN_RETRIES: u32 = 5;
/// How long to wait for the initial list. It only saves requests, so a reconcile can go ahead without it.
const INITIAL_LIST_TIMEOUT: Duration = Duration::from_secs(5);

/// What a watch covers: the labelled objects of a kind or, with a key, that one object.
type WatchScope = (Arc<Kind>, Option<Key>);

/// Starts the watches that the works' objects need, and shares them among the works.
pub(crate) struct ObjectTracker {
    api: ClusterApi,
    work_queue: Queue<WorkKey>,
    interval: Duration,
    watches_by_name: Arc<Semaphore>,
    watches: Mutex<HashMap<WatchScope, Weak<WatchHandle>>>,
}

/// Keeps one watch running. It is dropped when no work needs the watch.
struct WatchHandle {
    cache: Arc<WatchCache>,
    _task: Option<AbortOnDropHandle<()>>,
    _permit: Option<OwnedSemaphorePermit>,
}

/// The objects of one watch, shared between the watch's task and the works.
struct WatchCache {
    api: ClusterApi,
    work_queue: Queue<WorkKey>,
    interval: Duration,
    scope: WatchScope,
    started: Instant,
    status: watch::Sender<WatchStatus>,
    entries: Mutex<HashMap<Key, TrackerEntry>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WatchStatus {
    Starting,
    Up,
    Down,
}

/// One object, and the works to enqueue when it changes.
#[derive(Default)]
struct TrackerEntry {
    cached: CachedObject,
    subscribers: Vec<WorkKey>,
}

/// One work's cached access to one object. Until this is dropped, changes to the object enqueue the work.
pub(crate) struct TrackedObject {
    pub(crate) target: TargetObject,
    watch: Arc<WatchHandle>,
    work: WorkKey,
}

impl ObjectTracker {
    pub(crate) fn new(
        api: ClusterApi,
        work_queue: Queue<WorkKey>,
        interval: Duration,
        watches_by_name: u16,
    ) -> Self {
        let watches_by_name = Arc::new(Semaphore::new(watches_by_name.into()));
        Self { api, work_queue, interval, watches_by_name, watches: Mutex::default() }
    }

    /// `by_name` is for an object that will not get the label.
    pub(crate) async fn track(&self, target: &TargetObject, by_name: bool, work: &WorkKey) -> TrackedObject {
        let handle = self.watch_for((target.kind.clone(), by_name.then(|| target.key.clone())));
        handle.cache.entries.lock().entry(target.key.clone()).or_default().subscribers.push(work.clone());
        let tracked = TrackedObject { target: target.clone(), watch: handle, work: work.clone() };
        let status = &tracked.watch.cache.status;
        if *status.borrow() == WatchStatus::Starting {
            let mut status = status.subscribe();
            let deadline = tracked.watch.cache.started + INITIAL_LIST_TIMEOUT;
            let _ =
                tokio::time::timeout_at(deadline, status.wait_for(|status| *status != WatchStatus::Starting))
                    .await;
        }
        tracked
    }

    fn watch_for(&self, scope: WatchScope) -> Arc<WatchHandle> {
        let mut watches = self.watches.lock();
        if let Some(handle) = watches.get(&scope).and_then(Weak::upgrade) {
            return handle;
        }
        let permit = scope.1.as_ref().and_then(|_| self.watches_by_name.clone().try_acquire_owned().ok());
        let watched = scope.1.is_none() || permit.is_some();
        let cache = Arc::new(WatchCache {
            api: self.api.clone(),
            work_queue: self.work_queue.clone(),
            interval: self.interval,
            scope: scope.clone(),
            started: Instant::now(),
            status: watch::Sender::new(if watched { WatchStatus::Starting } else { WatchStatus::Down }),
            entries: Mutex::default(),
        });
        let task = watched.then(|| AbortOnDropHandle::new(tokio::spawn(cache.clone().run())));
        let handle = Arc::new(WatchHandle { cache, _task: task, _permit: permit });
        if watches.len() == watches.capacity() {
            watches.retain(|_, handle| handle.strong_count() > 0);
        }
        watches.insert(scope, Arc::downgrade(&handle));
        handle
    }
}

impl WatchCache {
    /// Runs the watch, and relists after each interruption. A resumed watch would give no sign that it is working
    /// again.
    async fn run(self: Arc<Self>) {
        let mut failures = 0;
        let mut forbidden_count = 0;
        loop {
            let started = Instant::now();
            let error = self.watch_until_interrupted().await;
            failures = if started.elapsed() > RECONNECT.limit { 1 } else { failures + 1 };
            if failures == 1 {
                let kind = &self.scope.0.name;
                let error = error.as_ref().map(tracing::field::display);
                tracing::warn!(kind, error, "cannot watch; reading at the sync interval meanwhile");
            }
            self.mark_watch_down();
            let forbidden = matches!(error, Some(kube::Error::Api(status)) if status.is_forbidden());
            forbidden_count = if forbidden { forbidden_count + 1 } else { 0 };
            tokio::time::sleep(retry_delay(failures, forbidden_count)).await;
        }
    }

    async fn watch_until_interrupted(&self) -> Option<kube::Error> {
        let watch = Watch::of_resource(self.api.client(), self.scope.0.resource());
        let watch = match &self.scope.1 {
            None => watch.labels(WATCH_LABEL),
            Some(key) => {
                let name = key.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
                watch.namespace(&key.namespace).fields(&format!("metadata.name={name}"))
            }
        };
        let mut changes = watch.into_stream::<Arc<LiveObject>>().boxed();
        loop {
            match changes.next().await? {
                WatchEvent::Seen(key, object) => {
                    let mut entries = self.entries.lock();
                    let entry = entries.entry(key).or_default();
                    if entry.cached.on_watch_event(object) {
                        self.enqueue_subscribers(entry, Duration::ZERO);
                    }
                }
                // Losing the label looks the same as being deleted.
                WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => {
                    let mut entries = self.entries.lock();
                    if entries.get_mut(&key).is_some_and(|entry| !self.invalidate(entry)) {
                        entries.remove(&key);
                    }
                }
                WatchEvent::Synced => {
                    // An object that the list lacks may have been deleted before the watch ever reported it.
                    self.entries.lock().retain(|_, entry| {
                        let unlisted = matches!(entry.cached.freshness, Freshness::Fetched(_))
                            && entry.cached.object.as_deref().is_some_and(|object| self.selects(object));
                        !unlisted || self.invalidate(entry)
                    });
                    self.status.send_replace(WatchStatus::Up);
                }
                WatchEvent::Interrupted(error) => return Some(error),
            }
        }
    }

    /// Objects that were watched until now stay valid for one interval, so a short interruption costs no reads.
    fn mark_watch_down(&self) {
        let mut entries = self.entries.lock();
        let now = Instant::now();
        self.status.send_replace(WatchStatus::Down);
        for entry in entries.values_mut() {
            if entry.cached.freshness == Freshness::Watched {
                entry.cached.freshness = Freshness::Fetched(now);
            }
            self.enqueue_subscribers(entry, self.interval);
        }
    }

    /// Marks the entry as stale and enqueues its works. Returns whether it has any.
    fn invalidate(&self, entry: &mut TrackerEntry) -> bool {
        entry.cached.invalidate();
        self.enqueue_subscribers(entry, Duration::ZERO);
        !entry.subscribers.is_empty()
    }

    fn enqueue_subscribers(&self, entry: &TrackerEntry, within: Duration) {
        entry.subscribers.iter().for_each(|work| self.work_queue.add_within(work.clone(), within));
    }

    fn selects(&self, object: &LiveObject) -> bool {
        self.scope.1.is_some() || object.labelled
    }

    fn covers(&self, cached: &CachedObject) -> bool {
        *self.status.borrow() == WatchStatus::Up
            && cached.object.as_deref().is_none_or(|object| self.selects(object))
    }
}

impl TrackedObject {
    pub(crate) fn work(&self) -> &WorkKey {
        &self.work
    }

    pub(crate) fn is_by_name(&self) -> bool {
        self.watch.cache.scope.1.is_some()
    }

    /// Whether the object has been neither fetched nor reported by a watch yet.
    pub(crate) fn is_unknown(&self) -> bool {
        self.with_entry(|entry| entry.cached.freshness == Freshness::Unknown)
    }

    /// Whether a change to the object will enqueue the work. If not, the work must poll.
    pub(crate) fn is_watched(&self) -> bool {
        self.with_entry(|entry| {
            entry.cached.freshness != Freshness::Stale && self.watch.cache.covers(&entry.cached)
        })
    }

    /// The last version seen, even of an object that has just been deleted.
    pub(crate) fn last_seen(&self) -> Option<Arc<LiveObject>> {
        self.with_entry(|entry| entry.cached.object.clone())
    }

    /// The object, or `None` if it does not exist. It comes from the cache if that is fresh.
    pub(crate) async fn read(&self) -> Result<Option<Arc<LiveObject>>> {
        let cache = &self.watch.cache;
        let (known, revision) = self.with_entry(|TrackerEntry { cached, .. }| {
            let is_fresh = match cached.freshness {
                Freshness::Unknown | Freshness::Stale => false,
                Freshness::Watched => true,
                Freshness::Fetched(at) => cache.covers(cached) || at.elapsed() < cache.interval,
            };
            (is_fresh.then(|| cached.object.clone()), cached.revision)
        });
        if let Some(known) = known {
            return Ok(known);
        }
        let response = cache.api.get(&self.target).await?;
        self.store(revision, response.clone());
        Ok(response)
    }

    /// Runs a write to the object and caches the result. After a failure the next read asks the server.
    pub(crate) async fn write(
        &self,
        write: impl Future<Output = Result<Arc<LiveObject>>>,
    ) -> Result<Arc<LiveObject>> {
        let revision = self.with_entry(|entry| entry.cached.revision);
        let response = write.await;
        match &response {
            Ok(object) => self.store(revision, Some(object.clone())),
            Err(_) => self.invalidate(),
        }
        response
    }

    /// Makes the next read ask the server.
    pub(crate) fn invalidate(&self) {
        self.with_entry(|entry| entry.cached.invalidate());
    }

    fn store(&self, revision: u64, response: Option<Arc<LiveObject>>) {
        self.with_entry(|entry| {
            // The watch event for this version will be ignored as a duplicate, so the other works are enqueued here.
            if entry.cached.on_response(revision, response, Instant::now()) {
                let others = entry.subscribers.iter().filter(|work| **work != self.work);
                others.for_each(|work| self.watch.cache.work_queue.add(work.clone()));
            }
        });
    }

    fn with_entry<T>(&self, act: impl FnOnce(&mut TrackerEntry) -> T) -> T {
        act(self.watch.cache.entries.lock().entry(self.target.key.clone()).or_default())
    }
}

impl Drop for TrackedObject {
    fn drop(&mut self) {
        let mut entries = self.watch.cache.entries.lock();
        let Some(entry) = entries.get_mut(&self.target.key) else { return };
        if let Some(position) = entry.subscribers.iter().position(|work| *work == self.work) {
            entry.subscribers.swap_remove(position);
        }
        // The watch removes the entries that it made, when their objects are deleted.
        if entry.subscribers.is_empty() && entry.cached.freshness != Freshness::Watched {
            entries.remove(&self.target.key);
        }
    }
}

/// The delay before restarting a watch, from how many times in a row it has failed and has been forbidden.
fn retry_delay(failures: u32, forbidden_count: u32) -> Duration {
    if forbidden_count > QUICK_FORBIDDEN_RETRIES { RETRY_FORBIDDEN } else { RECONNECT.after(failures) }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_listing_that_hangs_is_waited_for_once_and_not_for_each_object() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let config = kube::Config::new(format!("http://{}", silent.local_addr().unwrap()).parse().unwrap());
        let api = ClusterApi::new(windrose_controller::connect_with(config, None).unwrap());
        let (queue, _runner) = Queue::new("test");
        let tracker = ObjectTracker::new(api, queue, Duration::from_secs(10), 0);
        let work = WorkKey::Work("w".into());
        let [first, second] =
            ["a", "b"].map(|name| TargetObject::new(Kind::named("v1 ConfigMap"), "shop", name));
        let _first = tracker.track(&first, false, &work).await;
        assert!(tracker.track(&second, false, &work).now_or_never().is_some());
    }

    #[test]
    fn only_a_refusal_that_lasts_stops_a_watch_for_long() {
        assert!(retry_delay(1, 1) <= RECONNECT.first && retry_delay(50, 1) <= RECONNECT.limit);
        assert_eq!(retry_delay(6, 6), RETRY_FORBIDDEN);
    }
}
