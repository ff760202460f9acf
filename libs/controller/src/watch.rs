//! Follows a collection of objects, through disconnections and past objects that cannot be read.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::Debug;
use std::time::Duration;

use futures::stream::{self, BoxStream, Stream, StreamExt};
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio::time::Instant;
use windrose_telemetry::Readiness;

use crate::{Backoff, Key};

const RECONNECT: Backoff = Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(8) };
/// A watch that has not failed for this long starts its backoff afresh.
const RECOVERED_AFTER: Duration = Duration::from_secs(90);
/// A page is held in memory twice while it is parsed, and works can be large.
const PAGE_SIZE: u32 = 250;

/// What a watch has learnt.
#[derive(Debug)]
pub enum Change<T> {
    /// The object exists, with this content. It may be the same content as before.
    Seen(Key, T),
    /// The object exists, but is not a `T`. Whatever depends on it should stay as it is.
    Unreadable(Key, String),
    /// The object is gone, or no longer matches the selectors.
    Gone(Key),
    /// Every object has been reported. Comes again after each new listing.
    Synced,
    /// The server could not be asked. The watch keeps trying.
    Interrupted(kube::Error),
}

impl<T> Change<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Change<U> {
        match self {
            Self::Seen(key, object) => Change::Seen(key, convert(object)),
            Self::Unreadable(key, error) => Change::Unreadable(key, error),
            Self::Gone(key) => Change::Gone(key),
            Self::Synced => Change::Synced,
            Self::Interrupted(error) => Change::Interrupted(error),
        }
    }

    /// Logs it if it is trouble.
    pub(crate) fn log(&self, resource: &str) {
        match self {
            Self::Unreadable(key, error) => tracing::warn!(resource, %key, error, "cannot read an object"),
            Self::Interrupted(error) => tracing::warn!(resource, %error, "cannot watch; trying again"),
            Self::Seen(..) | Self::Gone(_) | Self::Synced => {}
        }
    }
}

/// Which objects to follow.
#[must_use]
pub struct Watch {
    client: Client,
    resource: ApiResource,
    namespace: Option<String>,
    config: watcher::Config,
}

impl Watch {
    /// Every object of the kind `K`.
    pub fn of<K: Resource<DynamicType = ()>>(client: &Client) -> Self {
        Self::of_resource(client, ApiResource::erase::<K>(&()))
    }

    pub fn of_resource(client: &Client, resource: ApiResource) -> Self {
        let config = watcher::Config::default().page_size(PAGE_SIZE);
        Self { client: client.clone(), resource, namespace: None, config }
    }

    /// Only those in one namespace. An empty name leaves it at all of them.
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: (!namespace.is_empty()).then(|| namespace.to_owned()), ..self }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    /// The changes, without end. `T` is any view of the object's JSON; what it leaves out is never
    /// allocated.
    pub fn changes<T>(self) -> impl Stream<Item = Change<T>> + Send + use<T>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        stream::unfold((self.events(), Tracker::default(), self), |(mut events, mut tracker, watch)| async {
            Some((stream::iter(watch.next(&mut events, &mut tracker).await?), (events, tracker, watch)))
        })
        .flatten()
    }

    /// Hands each change to `index` and logs trouble, for as long as the future is polled.
    ///
    /// `readiness` waits from this call until the first listing has been indexed. When it asks for a
    /// refresh, everything is listed again.
    pub fn feed<T, F>(
        self,
        readiness: &Readiness,
        mut index: F,
    ) -> impl Future<Output = ()> + Send + use<T, F>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
        F: FnMut(Change<T>) + Send,
    {
        let gate = readiness.gate(&self.resource.plural);
        let mut refreshes = readiness.refreshes();
        async move {
            let mut events = self.events();
            let mut tracker = Tracker::default();
            let mut refresh = None;
            loop {
                let changes = tokio::select! {
                    Some(changes) = self.next(&mut events, &mut tracker) => changes,
                    asked = refreshes.next() => {
                        (events, refresh, tracker.failures) = (self.events(), Some(asked), 0);
                        continue;
                    }
                };
                for change in changes {
                    let synced = matches!(change, Change::Synced);
                    change.log(&self.resource.plural);
                    index(change);
                    if synced {
                        gate.open();
                        drop(refresh.take());
                    }
                }
            }
        }
    }

    /// A server that was away may come back from an older snapshot. It accepts a watch from a resource version
    /// that it has yet to reach, and stays silent until it has. So an outage is followed by a new listing.
    async fn next<T>(&self, events: &mut Events<T>, tracker: &mut Tracker) -> Option<Vec<Change<T>>>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        if let Some(wait) = tracker.wait.take() {
            tokio::time::sleep(wait).await;
        }
        let changes = tracker.digest(events.next().await?);
        if matches!(&changes[..], [Change::Interrupted(error)] if is_outage(error)) {
            *events = self.events();
        }
        Some(changes)
    }

    /// They begin with a listing.
    fn events<T: DeserializeOwned + Clone + Debug + Send + 'static>(&self) -> Events<T> {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
            None => Api::all_with(self.client.clone(), &self.resource),
        };
        watcher::watcher(api, self.config.clone()).boxed()
    }
}

type Events<T> = BoxStream<'static, watcher::Result<Event<Item<T>>>>;

/// Turns kube's events into changes, and finds the objects that vanished between two listings.
#[derive(Default)]
struct Tracker {
    /// Each known object, with the number of the last listing that it was seen in or after.
    known: HashMap<Key, u32>,
    listing: u32,
    failures: u32,
    last_failure: Option<Instant>,
    wait: Option<Duration>,
}

impl Tracker {
    fn digest<T>(&mut self, event: watcher::Result<Event<Item<T>>>) -> Vec<Change<T>> {
        match event {
            Ok(Event::Init) => {
                self.listing = self.listing.wrapping_add(1);
                Vec::new()
            }
            Ok(Event::InitApply(item) | Event::Apply(item)) => {
                // The stored key is handed out again, so that indexes share its text.
                let entry = self.known.entry(Key::of(&item.meta)).insert_entry(self.listing);
                vec![match item.view {
                    Ok(view) => Change::Seen(entry.key().clone(), view),
                    Err(error) => Change::Unreadable(entry.key().clone(), error),
                }]
            }
            Ok(Event::Delete(item)) => {
                let key = Key::of(&item.meta);
                self.known.remove(&key);
                vec![Change::Gone(key)]
            }
            Ok(Event::InitDone) => {
                let vanished = self.known.extract_if(|_, seen| *seen != self.listing);
                vanished.map(|(key, _)| Change::Gone(key)).chain([Change::Synced]).collect()
            }
            Err(error) => {
                self.back_off();
                interruption(error).map(Change::Interrupted).into_iter().collect()
            }
        }
    }

    fn back_off(&mut self) {
        let recovered =
            self.last_failure.replace(Instant::now()).is_none_or(|at| at.elapsed() > RECOVERED_AFTER);
        self.failures = if recovered { 1 } else { self.failures.saturating_add(1) };
        self.wait = Some(RECONNECT.after(self.failures));
    }
}

/// `None` where the server only asks for a new listing, which is routine.
fn interruption(error: watcher::Error) -> Option<kube::Error> {
    use watcher::Error::{InitialListFailed, NoResourceVersion, WatchError, WatchFailed, WatchStartFailed};
    match error {
        WatchError(status) if status.code == 410 => None,
        WatchError(status) => Some(kube::Error::Api(status)),
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => Some(error),
        NoResourceVersion => Some(kube::Error::Service(error.into())),
    }
}

fn is_outage(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if status.code < 500)
}

/// An object as the watcher needs it, with the caller's view of it. A view that does not parse
/// fails this item alone and not the page that it came in.
#[derive(Clone, Debug)]
struct Item<T> {
    meta: ObjectMeta,
    view: Result<T, String>,
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Item<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Named {
            metadata: Name,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Name {
            name: Option<String>,
            namespace: Option<String>,
            resource_version: Option<String>,
        }

        let json = <&RawValue>::deserialize(deserializer)?.get();
        let Name { name, namespace, resource_version } =
            serde_json::from_str::<Named>(json).map_err(D::Error::custom)?.metadata;
        Ok(Self {
            meta: ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() },
            view: serde_json::from_str(json).map_err(|error| error.to_string()),
        })
    }
}

impl<T> Resource for Item<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.meta
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.meta
    }
}

#[cfg(test)]
mod tests {
    use kube::api::WatchEvent;

    use super::*;

    #[derive(Clone, Debug, Deserialize)]
    struct Sized {
        size: u8,
    }

    fn item(name: &str, size: &str) -> Item<Sized> {
        let line = format!(r#"{{"type":"ADDED","object":{{"metadata":{{"name":"{name}"}},"size":{size}}}}}"#);
        let Ok(WatchEvent::Added(item)) = serde_json::from_str(&line) else { panic!("{line}") };
        item
    }

    fn replay(events: Vec<Event<Item<Sized>>>) -> Vec<String> {
        let mut tracker = Tracker::default();
        let changes = events.into_iter().flat_map(|event| tracker.digest(Ok(event)));
        changes
            .map(|change| match change {
                Change::Seen(key, view) => format!("{key}={}", view.size),
                Change::Unreadable(key, _) => format!("{key}?"),
                Change::Gone(key) => format!("-{key}"),
                other => format!("{other:?}"),
            })
            .collect()
    }

    #[test]
    fn a_new_listing_reports_what_vanished_but_only_once_it_is_whole() {
        let changes = replay(vec![
            Event::Init,
            Event::InitApply(item("a", "1")),
            Event::InitDone,
            Event::Apply(item("b", "2")),
            Event::Init,
            Event::InitApply(item("a", "1")),
            Event::Init,
            Event::InitApply(item("b", "3")),
            Event::InitDone,
        ]);
        assert_eq!(changes, ["a=1", "Synced", "b=2", "a=1", "b=3", "-a", "Synced"]);
    }

    #[test]
    fn an_unreadable_object_is_not_gone_and_stops_no_other() {
        let listing = |a| {
            [Event::Init, Event::InitApply(item("a", a)), Event::InitApply(item("b", "2")), Event::InitDone]
        };
        let changes = replay(listing("1").into_iter().chain(listing(r#""large""#)).collect());
        assert_eq!(changes, ["a=1", "b=2", "Synced", "a?", "b=2", "Synced"]);
    }
}
