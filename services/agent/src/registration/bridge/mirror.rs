//! The cluster's objects of one kind, from one stream of events.
//!
//! A mirror ends with its stream. Whoever reads next starts another, with the backoff that it would
//! use against an API server.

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
use windrose_cloudevents::{Action, DataType, Event, object, refusal_in};

use super::{Link, Result, failure, unavailable};

const LISTING_DEADLINE: Duration = Duration::from_secs(30);
/// How long a listing is given by a server that does not mark its end.
const UNMARKED_LISTING: Duration = Duration::from_secs(2);
/// A mirror that nobody has watched or read for this long is closed.
const IDLE: Duration = Duration::from_secs(30);

pub(super) struct Mirror {
    state: watch::Receiver<State>,
    was_read: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
}

/// Keeps its mirror open.
pub(super) struct View(watch::Receiver<State>);

#[derive(Default)]
struct State {
    objects: Objects,
    /// Stands for `objects` in a list's resource version. No two mirrors share one.
    version: u64,
    /// `None` until the objects are listed.
    outcome: Option<Result<()>>,
}

/// By uid.
type Objects = BTreeMap<String, Arc<Value>>;

impl Mirror {
    pub(super) fn start(link: Link, data: DataType) -> Self {
        let (sender, state) = watch::channel(State { version: next_version(), ..State::default() });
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
                ended = follow(&link, data, &sender) => sender.send_modify(|state| state.outcome = Some(ended)),
                () = unwatched => {}
            }
        });
        Self { state, was_read, _task: AbortOnDropHandle::new(task) }
    }

    pub(super) fn is_running(&self) -> bool {
        self.state.has_changed().is_ok()
    }

    pub(super) fn view(&self) -> View {
        self.was_read.store(true, Ordering::Relaxed);
        View(self.state.clone())
    }
}

impl View {
    pub(super) async fn listed(mut self) -> Result<Self> {
        let waited = timeout(LISTING_DEADLINE, self.0.wait_for(|it| it.outcome.is_some())).await;
        let outcome = waited.ok().and_then(|state| state.ok()?.outcome.clone());
        outcome.unwrap_or_else(|| Err(unavailable("the broker does not answer"))).map(|()| self)
    }

    pub(super) fn get(&self, name: &str) -> Result<Value> {
        let found = self.0.borrow().objects.values().find(|it| it["metadata"]["name"] == name).cloned();
        found.map(Arc::unwrap_or_clone).ok_or_else(|| {
            let mut absent = failure(404, "NotFound", &format!("the hub has no {name}"));
            absent.details = serde_json::from_value::<StatusDetails>(json!({"name": name})).ok();
            absent
        })
    }

    pub(super) fn list(&self) -> Value {
        let State { objects, version, .. } = &*self.0.borrow();
        let items: Vec<_> = objects.values().collect();
        json!({"metadata": {"resourceVersion": version.to_string()}, "items": items})
    }

    /// The events of a watch that follows the list of this version. Its last one asks for a new list.
    pub(super) fn changes(self, version: &str) -> impl Stream<Item = Value> + Send + use<> {
        let known =
            Some(self.0.borrow()).filter(|it| it.version.to_string() == version).map(|it| it.objects.clone());
        let changes = stream::unfold((self.0, known), |(mut state, known)| async {
            let known = known?;
            state.changed().await.ok()?;
            let objects = state.borrow_and_update().objects.clone();
            let gone =
                known.iter().filter(|(uid, _)| !objects.contains_key(*uid)).map(|(_, it)| ("DELETED", it));
            let changed = objects
                .iter()
                .filter(|(uid, it)| known.get(*uid) != Some(it))
                .map(|(_, it)| ("MODIFIED", it));
            let events: Vec<_> =
                gone.chain(changed).map(|(kind, it)| json!({"type": kind, "object": it})).collect();
            Some((stream::iter(events), (state, Some(objects))))
        });
        let expired = json!({"type": "ERROR", "object": failure(410, "Expired", "the stream has ended")});
        changes.flatten().chain(stream::iter([expired]))
    }
}

/// Returns only with an error.
async fn follow(link: &Link, data: DataType, state: &watch::Sender<State>) -> Result<()> {
    let mut events = link.grpc.subscribe(&link.role(), data).await.map_err(|it| refusal_in(&it))?;
    // What is missing from a listing is acted on: an add-on's secret is deleted, a cluster joins again.
    let request = SpecResync::new(Vec::new(), true).event(data, &link.cluster, &link.cluster);
    link.grpc.publish(request).await.map_err(|it| refusal_in(&it))?;
    let mut unmarked_end = (!events.marks_ends()).then(|| Instant::now() + UNMARKED_LISTING);
    loop {
        let event = match unmarked_end {
            Some(end) => timeout_at(end, events.next()).await.ok(),
            None => Some(events.next().await),
        };
        match event.transpose().map_err(|it| refusal_in(&it))? {
            Some(event) if event.kind.action != Action::ResyncEnd => {
                if (event.kind.data, event.cluster()) == (data, &link.cluster) {
                    state.send_modify(|state| state.take(&event));
                }
            }
            _ => {
                unmarked_end = None;
                state.send_modify(|state| state.outcome = Some(Ok(())));
            }
        }
    }
}

impl State {
    fn take(&mut self, event: &Event) {
        self.version = next_version();
        match (event.resource_id(), event.data::<Value>()) {
            (Ok(uid), _) if object::is_removal(event) => drop(self.objects.remove(uid)),
            (Ok(uid), Ok(object)) if object["metadata"]["name"].is_string() => {
                self.objects.retain(|_, it| it["metadata"]["name"] != object["metadata"]["name"]);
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
