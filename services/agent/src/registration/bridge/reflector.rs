//! Caches this cluster's hub objects of one kind, from one stream of CloudEvents.
//!
//! A reflector ends with its stream. The next reader starts another, with the backoff that it would use against an API
//! server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use kube::core::response::StatusDetails;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::{Action, DataType, Event, object, to_kube_status};

use super::{BrokerConnection, Result, failure, unavailable};

const LISTING_DEADLINE: Duration = Duration::from_secs(30);
/// How long to wait for the list from a server that does not mark the end of a resync.
const UNMARKED_LISTING: Duration = Duration::from_secs(2);
/// A reflector that nobody has watched or read for this long is stopped.
const IDLE: Duration = Duration::from_secs(30);

/// The task that fills the cache. Dropping this stops it.
pub(super) struct Reflector {
    state: watch::Receiver<ReflectorState>,
    was_read: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

/// Reads a reflector's cache, and keeps the reflector from being stopped as idle.
pub(super) struct ReflectorReader(watch::Receiver<ReflectorState>);

#[derive(Default)]
struct ReflectorState {
    objects: ObjectsByUid,
    /// The resource version of a list of `objects`. No two reflectors share one.
    version: u64,
    /// `None` until the objects are listed.
    outcome: Option<Result<()>>,
}

/// By uid.
type ObjectsByUid = BTreeMap<String, Arc<Value>>;

impl Reflector {
    pub(super) fn start(broker: BrokerConnection, data: DataType) -> Self {
        let (sender, state) =
            watch::channel(ReflectorState { version: next_version(), ..ReflectorState::default() });
        let was_read = Arc::<AtomicBool>::default();
        let read = was_read.clone();
        let task = tokio::spawn(async move {
            let unwatched = async {
                sleep(IDLE).await;
                while read.swap(false, Ordering::Relaxed) || sender.receiver_count() > 1 {
                    sleep(IDLE).await;
                }
            };
            tokio::select! {
                ended = reflect(&broker, data, &sender) => sender.send_modify(|state| state.outcome = Some(ended)),
                () = unwatched => {}
            }
        });
        Self { state, was_read, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn is_running(&self) -> bool {
        self.state.has_changed().is_ok()
    }

    pub(super) fn reader(&self) -> ReflectorReader {
        self.was_read.store(true, Ordering::Relaxed);
        ReflectorReader(self.state.clone())
    }
}

impl ReflectorReader {
    pub(super) async fn wait_until_listed(mut self) -> Result<Self> {
        let waited = timeout(LISTING_DEADLINE, self.0.wait_for(|state| state.outcome.is_some())).await;
        let outcome = waited.ok().and_then(|state| state.ok()?.outcome.clone());
        outcome.unwrap_or_else(|| Err(unavailable("the broker does not answer"))).map(|()| self)
    }

    pub(super) fn get(&self, name: &str) -> Result<Value> {
        let found =
            self.0.borrow().objects.values().find(|object| object["metadata"]["name"] == name).cloned();
        found.map(Arc::unwrap_or_clone).ok_or_else(|| {
            let mut absent = failure(404, "NotFound", &format!("the hub has no {name}"));
            absent.details = serde_json::from_value::<StatusDetails>(json!({"name": name})).ok();
            absent
        })
    }

    pub(super) fn list(&self) -> Value {
        let ReflectorState { objects, version, .. } = &*self.0.borrow();
        let items: Vec<_> = objects.values().collect();
        json!({"metadata": {"resourceVersion": version.to_string()}, "items": items})
    }

    /// The events of a watch that starts at the list with this version. The last one is a 410, which causes a relist.
    pub(super) fn watch_events(self, version: &str) -> impl Stream<Item = Value> + Send + use<> {
        let known = Some(self.0.borrow())
            .filter(|state| state.version.to_string() == version)
            .map(|state| state.objects.clone());
        let changes = stream::unfold((self.0, known), |(mut state, known)| async {
            let known = known?;
            state.changed().await.ok()?;
            let objects = state.borrow_and_update().objects.clone();
            let gone = known
                .iter()
                .filter(|(uid, _)| !objects.contains_key(*uid))
                .map(|(_, object)| ("DELETED", object));
            let changed = objects
                .iter()
                .filter(|(uid, object)| known.get(*uid) != Some(object))
                .map(|(_, object)| ("MODIFIED", object));
            let events: Vec<_> =
                gone.chain(changed).map(|(kind, object)| json!({"type": kind, "object": object})).collect();
            Some((stream::iter(events), (state, Some(objects))))
        });
        let expired = json!({"type": "ERROR", "object": failure(410, "Expired", "the stream has ended")});
        changes.flatten().chain(stream::iter([expired]))
    }
}

/// Returns only with an error.
async fn reflect(
    broker: &BrokerConnection,
    data: DataType,
    state: &watch::Sender<ReflectorState>,
) -> Result<()> {
    let mut events =
        broker.grpc.subscribe(&broker.role(), data).await.map_err(|status| to_kube_status(&status))?;
    // Ask for a confirmed list, as a missing object has effects: an add-on's Secret is deleted, a cluster joins again.
    let request = SpecResync::new(Vec::new(), true).event(data, &broker.cluster, &broker.cluster);
    broker.grpc.publish(request).await.map_err(|status| to_kube_status(&status))?;
    let mut unmarked_end = (!events.marks_ends()).then(|| Instant::now() + UNMARKED_LISTING);
    loop {
        let event = match unmarked_end {
            Some(end) => timeout_at(end, events.next()).await.ok(),
            None => Some(events.next().await),
        };
        match event.transpose().map_err(|status| to_kube_status(&status))? {
            Some(event) if event.kind.action != Action::ResyncEnd => {
                if (event.kind.data, event.cluster()) == (data, &broker.cluster) {
                    state.send_modify(|state| state.apply_event(&event));
                }
            }
            _ => {
                unmarked_end = None;
                state.send_modify(|state| state.outcome = Some(Ok(())));
            }
        }
    }
}

impl ReflectorState {
    fn apply_event(&mut self, event: &Event) {
        self.version = next_version();
        match (event.resource_id(), event.data::<Value>()) {
            (Ok(uid), _) if object::is_removal(event) => drop(self.objects.remove(uid)),
            (Ok(uid), Ok(object)) if object["metadata"]["name"].is_string() => {
                self.objects.retain(|_, cached| cached["metadata"]["name"] != object["metadata"]["name"]);
                self.objects.insert(uid.to_owned(), object.into());
            }
            _ => tracing::warn!(?event, "ignoring an event that holds no object"),
        }
    }
}

fn next_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
