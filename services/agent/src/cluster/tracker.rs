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
use windrose_controller::{Backoff, Change, Key, Queue, Watch};

use super::cached_object::{Sighting, Trust};
use super::{Api, Kind, Live, Result, Target};
use crate::content::WATCH_LABEL;
use crate::reconcile::Subject;

const RECONNECT: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };
/// Missing permissions are seldom granted soon, and the objects are polled meanwhile.
const RETRY_FORBIDDEN: Duration = Duration::from_secs(60);
/// An API server that is starting answers 403 for a moment, so this many in a row are retried with the usual backoff.
const DOUBTED_REFUSALS: u32 = 5;
/// How long to wait for the initial list. It only saves requests, so a reconcile can go ahead without it.
const FIRST_LISTING: Duration = Duration::from_secs(5);

/// What a watch covers: the labelled objects of a kind or, with a key, that one object.
type Scope = (Arc<Kind>, Option<Key>);

/// Starts the watches that the works' objects need, and shares them among the works.
pub(crate) struct Tracker {
    api: Api,
    agent: Queue<Subject>,
    interval: Duration,
    watches_by_name: Arc<Semaphore>,
    feeds: Mutex<HashMap<Scope, Weak<Feed>>>,
}

/// Keeps one watch running. It is dropped when no work needs the watch.
struct Feed {
    state: Arc<State>,
    _task: Option<AbortOnDropHandle<()>>,
    _permit: Option<OwnedSemaphorePermit>,
}

/// The objects of one watch, shared between the watch's task and the works.
struct State {
    api: Api,
    agent: Queue<Subject>,
    interval: Duration,
    scope: Scope,
    started: Instant,
    link: watch::Sender<Link>,
    entries: Mutex<HashMap<Key, Entry>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Starting,
    Up,
    Down,
}

/// One object, and the works to enqueue when it changes.
#[derive(Default)]
struct Entry {
    sighting: Sighting,
    followers: Vec<Subject>,
}

/// One work's cached access to one object. Until this is dropped, changes to the object enqueue the work.
pub(crate) struct Tracked {
    pub(crate) target: Target,
    feed: Arc<Feed>,
    work: Subject,
}

impl Tracker {
    pub(crate) fn new(api: Api, work_queue: Queue<Subject>, interval: Duration, watches_by_name: u16) -> Self {
        let watches_by_name = Arc::new(Semaphore::new(watches_by_name.into()));
        Self { api, agent: work_queue, interval, watches_by_name, feeds: Mutex::default() }
    }

    /// `by_name` is for an object that will not get the label.
    pub(crate) async fn track(&self, target: &Target, by_name: bool, work: &Subject) -> Tracked {
        let handle = self.feed((target.kind.clone(), by_name.then(|| target.key.clone())));
        handle.state.entries.lock().entry(target.key.clone()).or_default().followers.push(work.clone());
        let tracked = Tracked { target: target.clone(), feed: handle, work: work.clone() };
        let status = &tracked.feed.state.link;
        if *status.borrow() == Link::Starting {
            let mut status = status.subscribe();
            let deadline = tracked.feed.state.started + FIRST_LISTING;
            let _ = tokio::time::timeout_at(deadline, status.wait_for(|status| *status != Link::Starting)).await;
        }
        tracked
    }

    fn feed(&self, scope: Scope) -> Arc<Feed> {
        let mut watches = self.feeds.lock();
        if let Some(handle) = watches.get(&scope).and_then(Weak::upgrade) {
            return handle;
        }
        let permit = scope.1.as_ref().and_then(|_| self.watches_by_name.clone().try_acquire_owned().ok());
        let watched = scope.1.is_none() || permit.is_some();
        let cache = Arc::new(State {
            api: self.api.clone(),
            agent: self.agent.clone(),
            interval: self.interval,
            scope: scope.clone(),
            started: Instant::now(),
            link: watch::Sender::new(if watched { Link::Starting } else { Link::Down }),
            entries: Mutex::default(),
        });
        let task = watched.then(|| AbortOnDropHandle::new(tokio::spawn(cache.clone().follow())));
        let handle = Arc::new(Feed { state: cache, _task: task, _permit: permit });
        if watches.len() == watches.capacity() {
            watches.retain(|_, handle| handle.strong_count() > 0);
        }
        watches.insert(scope, Arc::downgrade(&handle));
        handle
    }
}

impl State {
    /// Runs the watch, and relists after each interruption. A resumed watch would give no sign that it is working
    /// again.
    async fn follow(self: Arc<Self>) {
        let mut failures = 0;
        let mut forbidden_count = 0;
        loop {
            let started = Instant::now();
            let error = self.follow_until_interrupted().await;
            failures = if started.elapsed() > RECONNECT.limit { 1 } else { failures + 1 };
            if failures == 1 {
                let kind = &self.scope.0.name;
                let error = error.as_ref().map(tracing::field::display);
                tracing::warn!(kind, error, "cannot watch; reading at the sync interval meanwhile");
            }
            self.lose_link();
            let forbidden = matches!(error, Some(kube::Error::Api(status)) if status.is_forbidden());
            forbidden_count = if forbidden { forbidden_count + 1 } else { 0 };
            tokio::time::sleep(pause(failures, forbidden_count)).await;
        }
    }

    async fn follow_until_interrupted(&self) -> Option<kube::Error> {
        let watch = Watch::of_resource(self.api.client(), self.scope.0.resource());
        let watch = match &self.scope.1 {
            None => watch.labels(WATCH_LABEL),
            Some(key) => {
                let name = key.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
                watch.namespace(&key.namespace).fields(&format!("metadata.name={name}"))
            }
        };
        let mut changes = watch.changes::<Arc<Live>>().boxed();
        loop {
            match changes.next().await? {
                Change::Seen(key, object) => {
                    let mut entries = self.entries.lock();
                    let entry = entries.entry(key).or_default();
                    if entry.sighting.watched(object) {
                        self.wake(entry, Duration::ZERO);
                    }
                }
                // Losing the label looks the same as being deleted.
                Change::Gone(key) | Change::Unreadable(key, _) => {
                    let mut entries = self.entries.lock();
                    if entries.get_mut(&key).is_some_and(|entry| !self.doubt(entry)) {
                        entries.remove(&key);
                    }
                }
                Change::Synced => {
                    // An object that the list lacks may have been deleted before the watch ever reported it.
                    self.entries.lock().retain(|_, entry| {
                        let unlisted = matches!(entry.sighting.trust, Trust::Fetched(_))
                            && entry.sighting.object.as_deref().is_some_and(|object| self.selects(object));
                        !unlisted || self.doubt(entry)
                    });
                    self.link.send_replace(Link::Up);
                }
                Change::Interrupted(error) => return Some(error),
            }
        }
    }

    /// Objects that were watched until now stay valid for one interval, so a short interruption costs no reads.
    fn lose_link(&self) {
        let mut entries = self.entries.lock();
        let now = Instant::now();
        self.link.send_replace(Link::Down);
        for entry in entries.values_mut() {
            if entry.sighting.trust == Trust::Watched {
                entry.sighting.trust = Trust::Fetched(now);
            }
            self.wake(entry, self.interval);
        }
    }

    /// Marks the entry as stale and enqueues its works. Returns whether it has any.
    fn doubt(&self, entry: &mut Entry) -> bool {
        entry.sighting.doubt();
        self.wake(entry, Duration::ZERO);
        !entry.followers.is_empty()
    }

    fn wake(&self, entry: &Entry, within: Duration) {
        entry.followers.iter().for_each(|work| self.agent.add_within(work.clone(), within));
    }

    fn selects(&self, object: &Live) -> bool {
        self.scope.1.is_some() || object.labelled
    }

    fn covers(&self, cached: &Sighting) -> bool {
        *self.link.borrow() == Link::Up
            && cached.object.as_deref().is_none_or(|object| self.selects(object))
    }
}

impl Tracked {
    pub(crate) fn work(&self) -> &Subject {
        &self.work
    }

    pub(crate) fn is_by_name(&self) -> bool {
        self.feed.state.scope.1.is_some()
    }

    /// Whether the object has been neither fetched nor reported by a watch yet.
    pub(crate) fn is_unknown(&self) -> bool {
        self.with(|entry| entry.sighting.trust == Trust::Unknown)
    }

    /// Whether a change to the object will enqueue the work. If not, the work must poll.
    pub(crate) fn is_watched(&self) -> bool {
        self.with(|entry| entry.sighting.trust != Trust::Doubted && self.feed.state.covers(&entry.sighting))
    }

    /// The last version seen, even of an object that has just been deleted.
    pub(crate) fn last_seen(&self) -> Option<Arc<Live>> {
        self.with(|entry| entry.sighting.object.clone())
    }

    /// The object, or `None` if it does not exist. It comes from the cache if that is fresh.
    pub(crate) async fn read(&self) -> Result<Option<Arc<Live>>> {
        let cache = &self.feed.state;
        let (known, revision) = self.with(|Entry { sighting: cached, .. }| {
            let is_fresh = match cached.trust {
                Trust::Unknown | Trust::Doubted => false,
                Trust::Watched => true,
                Trust::Fetched(at) => cache.covers(cached) || at.elapsed() < cache.interval,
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
    pub(crate) async fn write(&self, write: impl Future<Output = Result<Arc<Live>>>) -> Result<Arc<Live>> {
        let revision = self.with(|entry| entry.sighting.revision);
        let response = write.await;
        match &response {
            Ok(object) => self.store(revision, Some(object.clone())),
            Err(_) => self.doubt(),
        }
        response
    }

    /// Makes the next read ask the server.
    pub(crate) fn doubt(&self) {
        self.with(|entry| entry.sighting.doubt());
    }

    fn store(&self, revision: u64, response: Option<Arc<Live>>) {
        self.with(|entry| {
            // The watch event for this version will be ignored as a duplicate, so the other works are enqueued here.
            if entry.sighting.answered(revision, response, Instant::now()) {
                let others = entry.followers.iter().filter(|work| **work != self.work);
                others.for_each(|work| self.feed.state.agent.add(work.clone()));
            }
        });
    }

    fn with<T>(&self, act: impl FnOnce(&mut Entry) -> T) -> T {
        act(self.feed.state.entries.lock().entry(self.target.key.clone()).or_default())
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let mut entries = self.feed.state.entries.lock();
        let Some(entry) = entries.get_mut(&self.target.key) else { return };
        if let Some(position) = entry.followers.iter().position(|work| *work == self.work) {
            entry.followers.swap_remove(position);
        }
        // The watch removes the entries that it made, when their objects are deleted.
        if entry.followers.is_empty() && entry.sighting.trust != Trust::Watched {
            entries.remove(&self.target.key);
        }
    }
}

/// The delay before restarting a watch, from how many times in a row it has failed and has been forbidden.
fn pause(failures: u32, forbidden_count: u32) -> Duration {
    if forbidden_count > DOUBTED_REFUSALS { RETRY_FORBIDDEN } else { RECONNECT.after(failures) }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_listing_that_hangs_is_waited_for_once_and_not_for_each_object() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let config = kube::Config::new(format!("http://{}", silent.local_addr().unwrap()).parse().unwrap());
        let api = Api::new(windrose_controller::connect_with(config, None).unwrap());
        let (queue, _runner) = Queue::new("test");
        let tracker = Tracker::new(api, queue, Duration::from_secs(10), 0);
        let work = Subject::Work("w".into());
        let [first, second] = ["a", "b"].map(|name| Target::new(Kind::named("v1 ConfigMap"), "shop", name));
        let _first = tracker.track(&first, false, &work).await;
        assert!(tracker.track(&second, false, &work).now_or_never().is_some());
    }

    #[test]
    fn only_a_refusal_that_lasts_stops_a_watch_for_long() {
        assert!(pause(1, 1) <= RECONNECT.first && pause(50, 1) <= RECONNECT.limit);
        assert_eq!(pause(6, 6), RETRY_FORBIDDEN);
    }
}
