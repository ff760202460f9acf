//! Watches a collection of objects, surviving disconnections and objects that cannot be parsed.

use std::borrow::Cow;
use std::collections::HashMap;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, Stream, StreamExt};
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tokio::time::Instant;
use windrose_telemetry::{Readiness, ReadinessCheck, RefreshRequests};

use crate::{Backoff, ErrorExt, Key};

const RECONNECT_BACKOFF: Backoff =
    Backoff { first: Duration::from_millis(200), limit: Duration::from_secs(8) };
/// A watch that has not failed for this long starts its backoff afresh.
const RECOVERED_AFTER: Duration = Duration::from_secs(90);
/// A page is held in memory twice while it is parsed, and works can be large.
const PAGE_SIZE: u32 = 250;

/// One event of a [`Watch`]. Objects that a relist finds missing are reported as gone.
#[derive(Debug)]
pub enum WatchEvent<T> {
    /// The object exists, with this content. It may be the same content as before.
    Seen(Key, T),
    /// The object exists, but is not a `T`. Whatever depends on it should stay as it is.
    Unreadable(Key, String),
    /// The object is gone, or no longer matches the selectors.
    Gone(Key),
    /// Every object of a list has been reported. Comes again after each relist.
    Synced,
    /// A request to the API server failed. The watch keeps trying.
    Interrupted(kube::Error),
}

impl<T> WatchEvent<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> WatchEvent<U> {
        match self {
            Self::Seen(key, object) => WatchEvent::Seen(key, convert(object)),
            Self::Unreadable(key, error) => WatchEvent::Unreadable(key, error),
            Self::Gone(key) => WatchEvent::Gone(key),
            Self::Synced => WatchEvent::Synced,
            Self::Interrupted(error) => WatchEvent::Interrupted(error),
        }
    }

    /// Logs the event if it reports an error.
    pub(crate) fn log(&self, resource: &str) {
        match self {
            Self::Unreadable(key, error) => tracing::warn!(resource, %key, error, "cannot read an object"),
            Self::Interrupted(error) => {
                tracing::warn!(resource, error = error.one_line(), "cannot watch; trying again");
            }
            Self::Seen(..) | Self::Gone(_) | Self::Synced => {}
        }
    }
}

/// A watch that has not started yet: a kind, and the namespace and selectors that narrow it.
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

    /// Restricts the watch to one namespace. An empty name means all namespaces.
    pub fn namespace(self, namespace: &str) -> Self {
        Self { namespace: (!namespace.is_empty()).then(|| namespace.to_owned()), ..self }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    /// The events, as a stream that never ends. `T` is any view of the object's JSON; the fields that it leaves out
    /// are never allocated.
    pub fn into_stream<T: DeserializeOwned>(self) -> impl Stream<Item = WatchEvent<T>> + Send + use<T> {
        self.into_raw_stream().map(RawEvent::parse)
    }

    /// Passes each event to `index` and logs errors, for as long as the future is polled.
    ///
    /// This call adds a check to `readiness`, which passes once the first list has been indexed. When `readiness`
    /// asks for a refresh, everything is listed again.
    pub fn feed<T, F>(
        self,
        readiness: &Readiness,
        mut index: F,
    ) -> impl Future<Output = ()> + Send + use<T, F>
    where
        T: DeserializeOwned,
        F: FnMut(WatchEvent<T>) + Send,
    {
        let readiness_check = readiness.add_check(&self.resource.plural);
        let refreshes = readiness.subscribe_to_refreshes();
        async move {
            let mut handle = |event: RawEvent| {
                let event = event.parse();
                event.log(&self.resource.plural);
                index(event);
            };
            self.feed_raw(readiness_check, refreshes, &mut handle).await;
        }
    }

    fn into_raw_stream(self) -> BoxStream<'static, RawEvent> {
        stream::unfold(
            (self.start_watcher(), WatchState::default(), self),
            |(mut watcher, mut state, watch)| async {
                Some((stream::iter(watch.next(&mut watcher, &mut state).await?), (watcher, state, watch)))
            },
        )
        .flatten()
        .boxed()
    }

    fn feed_raw<'a>(
        &'a self,
        readiness_check: ReadinessCheck,
        mut refreshes: RefreshRequests,
        handle: &'a mut (dyn FnMut(RawEvent) + Send),
    ) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let mut watcher = self.start_watcher();
            let mut state = WatchState::default();
            let mut refresh = None;
            loop {
                let events = tokio::select! {
                    Some(events) = self.next(&mut watcher, &mut state) => events,
                    request = refreshes.next() => {
                        watcher = self.start_watcher();
                        refresh = Some(request);
                        state.failures = 0;
                        continue;
                    }
                };
                for event in events {
                    let synced = matches!(event, WatchEvent::Synced);
                    handle(event);
                    if synced {
                        readiness_check.set_ready();
                        drop(refresh.take());
                    }
                }
            }
        })
    }

    /// The next batch of events. An outage is followed by a relist, because the API server may come back from an
    /// older snapshot. It would accept a watch from a resource version that it has yet to reach, and stay silent
    /// until then.
    async fn next(&self, watcher: &mut WatcherStream, state: &mut WatchState) -> Option<Vec<RawEvent>> {
        if let Some(wait) = state.wait.take() {
            tokio::time::sleep(wait).await;
        }
        let events = state.process(watcher.next().await?);
        if matches!(&events[..], [WatchEvent::Interrupted(error)] if is_outage(error)) {
            *watcher = self.start_watcher();
        }
        Some(events)
    }

    /// Starts a kube watcher, which begins with a list.
    fn start_watcher(&self) -> WatcherStream {
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
            None => Api::all_with(self.client.clone(), &self.resource),
        };
        watcher::watcher(api, self.config.clone()).boxed()
    }
}

type WatcherStream = BoxStream<'static, watcher::Result<Event<WatchedObject>>>;

/// An event whose object is still JSON. Only [`RawEvent::parse`] is generic, so kube's watcher is compiled once, and not
/// for each view.
type RawEvent = WatchEvent<Box<RawValue>>;

impl RawEvent {
    /// A view that does not parse fails this object alone, and not the whole page of the list.
    fn parse<T: DeserializeOwned>(self) -> WatchEvent<T> {
        match self {
            Self::Seen(key, json) => match serde_json::from_str(json.get()) {
                Ok(view) => WatchEvent::Seen(key, view),
                Err(error) => WatchEvent::Unreadable(key, error.to_string()),
            },
            Self::Unreadable(key, error) => WatchEvent::Unreadable(key, error),
            Self::Gone(key) => WatchEvent::Gone(key),
            Self::Synced => WatchEvent::Synced,
            Self::Interrupted(error) => WatchEvent::Interrupted(error),
        }
    }
}

/// Converts kube's events to [`WatchEvent`]s, finds the objects that vanished between two lists, and tracks the
/// backoff.
#[derive(Default)]
struct WatchState {
    /// Each known object, with the number of the last list that it was seen in or after.
    known: HashMap<Key, u32>,
    listing: u32,
    failures: u32,
    last_failure: Option<Instant>,
    wait: Option<Duration>,
}

impl WatchState {
    fn process(&mut self, event: watcher::Result<Event<WatchedObject>>) -> Vec<RawEvent> {
        match event {
            Ok(Event::Init) => {
                self.listing = self.listing.wrapping_add(1);
                Vec::new()
            }
            Ok(Event::InitApply(item) | Event::Apply(item)) => {
                // The stored key is handed out again, so that all indexes share its allocation.
                let entry = self.known.entry(Key::of(&item.meta)).insert_entry(self.listing);
                vec![WatchEvent::Seen(entry.key().clone(), item.json)]
            }
            Ok(Event::Delete(item)) => {
                let key = Key::of(&item.meta);
                self.known.remove(&key);
                vec![WatchEvent::Gone(key)]
            }
            Ok(Event::InitDone) => {
                let vanished = self.known.extract_if(|_, seen| *seen != self.listing);
                vanished.map(|(key, _)| WatchEvent::Gone(key)).chain([WatchEvent::Synced]).collect()
            }
            Err(error) => {
                self.back_off();
                interruption(error).map(WatchEvent::Interrupted).into_iter().collect()
            }
        }
    }

    fn back_off(&mut self) {
        let recovered =
            self.last_failure.replace(Instant::now()).is_none_or(|failed| failed.elapsed() > RECOVERED_AFTER);
        self.failures = if recovered { 1 } else { self.failures.saturating_add(1) };
        self.wait = Some(RECONNECT_BACKOFF.after(self.failures));
    }
}

/// The error to report. `None` where the server only asks for a relist, which is routine.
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

/// An object's JSON, with the metadata that kube's watcher needs.
#[derive(Clone, Debug)]
struct WatchedObject {
    meta: ObjectMeta,
    json: Box<RawValue>,
}

impl<'de> Deserialize<'de> for WatchedObject {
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

        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Name { name, namespace, resource_version } =
            serde_json::from_str::<Named>(json.get()).map_err(D::Error::custom)?.metadata;
        Ok(Self { meta: ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() }, json })
    }
}

impl Resource for WatchedObject {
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
    use super::*;

    #[derive(Clone, Debug, Deserialize)]
    struct Sized {
        size: u8,
    }

    fn item(name: &str, size: &str) -> WatchedObject {
        let line = format!(r#"{{"type":"ADDED","object":{{"metadata":{{"name":"{name}"}},"size":{size}}}}}"#);
        let Ok(kube::api::WatchEvent::Added(item)) = serde_json::from_str(&line) else { panic!("{line}") };
        item
    }

    fn replay(events: Vec<Event<WatchedObject>>) -> Vec<String> {
        let mut state = WatchState::default();
        let watch_events = events.into_iter().flat_map(|event| state.process(Ok(event)));
        watch_events
            .map(RawEvent::parse::<Sized>)
            .map(|event| match event {
                WatchEvent::Seen(key, view) => format!("{key}={}", view.size),
                WatchEvent::Unreadable(key, _) => format!("{key}?"),
                WatchEvent::Gone(key) => format!("-{key}"),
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
