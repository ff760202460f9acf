//! Keeps the objects of the works current, and wakes a work when one of them changes.
//!
//! Written objects carry a label, and one watch for each kind selects it, so other objects cost
//! nothing. An object that the agent may not write gets a watch by name. Whatever no watch covers is
//! trusted for one sync interval.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use windrose_controller::{Backoff, Change, Key, Queue, Watch};

use super::sightings::{Sighting, Trust};
use super::{Api, Kind, Live, Result, Target};
use crate::content::WATCH_LABEL;
use crate::reconcile::Subject;

const RECONNECT: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(15) };
/// Rights are seldom granted, and polling covers the wait.
const RETRY_FORBIDDEN: Duration = Duration::from_secs(60);
/// An API server that is starting refuses everyone for a moment.
const DOUBTED_REFUSALS: u32 = 5;
/// The first listing only spares requests, so a slow one is not waited for.
const FIRST_LISTING: Duration = Duration::from_secs(5);

/// A kind, and the one object of a watch by name.
type Scope = (Arc<Kind>, Option<Key>);

pub(crate) struct Tracker {
    api: Api,
    agent: Queue<Subject>,
    interval: Duration,
    watches_by_name: Arc<Semaphore>,
    feeds: Mutex<HashMap<Scope, Weak<Feed>>>,
}

/// A watch, for as long as some work needs it.
struct Feed {
    state: Arc<State>,
    _task: Option<AbortOnDropHandle<()>>,
    _permit: Option<OwnedSemaphorePermit>,
}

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

#[derive(Default)]
struct Entry {
    sighting: Sighting,
    followers: Vec<Subject>,
}

/// One work's interest in one object. It ends when this is dropped.
pub(crate) struct Tracked {
    pub(crate) target: Target,
    feed: Arc<Feed>,
    work: Subject,
}

impl Tracker {
    pub(crate) fn new(api: Api, agent: Queue<Subject>, interval: Duration, watches_by_name: u16) -> Self {
        let watches_by_name = Arc::new(Semaphore::new(watches_by_name.into()));
        Self { api, agent, interval, watches_by_name, feeds: Mutex::default() }
    }

    /// `by_name` is for an object that will not get the label.
    pub(crate) async fn track(&self, target: &Target, by_name: bool, work: &Subject) -> Tracked {
        let feed = self.feed((target.kind.clone(), by_name.then(|| target.key.clone())));
        feed.state.entries.lock().entry(target.key.clone()).or_default().followers.push(work.clone());
        let tracked = Tracked { target: target.clone(), feed, work: work.clone() };
        let link = &tracked.feed.state.link;
        if *link.borrow() == Link::Starting {
            let mut link = link.subscribe();
            let deadline = tracked.feed.state.started + FIRST_LISTING;
            let _ = tokio::time::timeout_at(deadline, link.wait_for(|link| *link != Link::Starting)).await;
        }
        tracked
    }

    fn feed(&self, scope: Scope) -> Arc<Feed> {
        let mut feeds = self.feeds.lock();
        if let Some(feed) = feeds.get(&scope).and_then(Weak::upgrade) {
            return feed;
        }
        let permit = scope.1.as_ref().and_then(|_| self.watches_by_name.clone().try_acquire_owned().ok());
        let watched = scope.1.is_none() || permit.is_some();
        let state = Arc::new(State {
            api: self.api.clone(),
            agent: self.agent.clone(),
            interval: self.interval,
            scope: scope.clone(),
            started: Instant::now(),
            link: watch::Sender::new(if watched { Link::Starting } else { Link::Down }),
            entries: Mutex::default(),
        });
        let task = watched.then(|| AbortOnDropHandle::new(tokio::spawn(state.clone().follow())));
        let feed = Arc::new(Feed { state, _task: task, _permit: permit });
        if feeds.len() == feeds.capacity() {
            feeds.retain(|_, feed| feed.strong_count() > 0);
        }
        feeds.insert(scope, Arc::downgrade(&feed));
        feed
    }
}

impl State {
    /// Starts over with a listing after each interruption. A resumed watch would not say that it works.
    async fn follow(self: Arc<Self>) {
        let mut failures = 0;
        let mut refusals = 0;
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
            refusals = if forbidden { refusals + 1 } else { 0 };
            tokio::time::sleep(pause(failures, refusals)).await;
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
                    // What the listing lacks may have gone before the watch ever knew of it.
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

    /// What was watched until now is good for one interval, so a short break costs no reads.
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

    /// Returns whether any work follows the entry.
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

    fn covers(&self, sighting: &Sighting) -> bool {
        *self.link.borrow() == Link::Up
            && sighting.object.as_deref().is_none_or(|object| self.selects(object))
    }
}

impl Tracked {
    pub(crate) fn work(&self) -> &Subject {
        &self.work
    }

    pub(crate) fn is_by_name(&self) -> bool {
        self.feed.state.scope.1.is_some()
    }

    /// Whether nobody has looked for the object yet, and no watch has reported it.
    pub(crate) fn is_unknown(&self) -> bool {
        self.with(|entry| entry.sighting.trust == Trust::Unknown)
    }

    /// Whether a change to the object will wake the work. If not, the work must poll.
    pub(crate) fn is_watched(&self) -> bool {
        self.with(|entry| entry.sighting.trust != Trust::Doubted && self.feed.state.covers(&entry.sighting))
    }

    /// The last version seen, even of an object that has just been deleted.
    pub(crate) fn last_seen(&self) -> Option<Arc<Live>> {
        self.with(|entry| entry.sighting.object.clone())
    }

    /// The object, or that there is none, from memory where that can be trusted.
    pub(crate) async fn read(&self) -> Result<Option<Arc<Live>>> {
        let state = &self.feed.state;
        let (known, revision) = self.with(|Entry { sighting, .. }| {
            let trusted = match sighting.trust {
                Trust::Unknown | Trust::Doubted => false,
                Trust::Watched => true,
                Trust::Fetched(at) => state.covers(sighting) || at.elapsed() < state.interval,
            };
            (trusted.then(|| sighting.object.clone()), sighting.revision)
        });
        if let Some(known) = known {
            return Ok(known);
        }
        let answer = state.api.get(&self.target).await?;
        self.store(revision, answer.clone());
        Ok(answer)
    }

    /// Runs a write to the object and remembers the result. After a failure the next read asks the server.
    pub(crate) async fn write(&self, write: impl Future<Output = Result<Arc<Live>>>) -> Result<Arc<Live>> {
        let revision = self.with(|entry| entry.sighting.revision);
        let answer = write.await;
        match &answer {
            Ok(object) => self.store(revision, Some(object.clone())),
            Err(_) => self.doubt(),
        }
        answer
    }

    /// Makes the next read ask the server.
    pub(crate) fn doubt(&self) {
        self.with(|entry| entry.sighting.doubt());
    }

    fn store(&self, revision: u64, answer: Option<Arc<Live>>) {
        self.with(|entry| {
            // The watch's report of this version will not count as news, so other works hear of it here.
            if entry.sighting.answered(revision, answer, Instant::now()) {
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
        // The watch removes the entries that it made, when their objects go.
        if entry.followers.is_empty() && entry.sighting.trust != Trust::Watched {
            entries.remove(&self.target.key);
        }
    }
}

/// Before the next try at a watch that has failed, and been forbidden, so many times in a row.
fn pause(failures: u32, refusals: u32) -> Duration {
    if refusals > DOUBTED_REFUSALS { RETRY_FORBIDDEN } else { RECONNECT.after(failures) }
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
