//! The registry of the streams that are open to agents. Each stream has a *feed*, which produces its events, and is
//! notified here of changed objects and of the agent's requests. Nothing here ever waits.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock, OnceLock};

use parking_lot::Mutex;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::Notify;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::{DataType, Event};
use windrose_telemetry::metrics;

/// How many responses may queue for an agent that does not read. Beyond that, the oldest is dropped.
const MAX_RESPONSES: usize = 64;

static STREAMS: LazyLock<Family<[(&str, &str); 1], Gauge>> =
    LazyLock::new(|| metrics::register("broker_streams", "Streams of events that are open to agents"));

/// The open subscriptions, by cluster.
#[derive(Default)]
pub(crate) struct Subscriptions {
    open: Mutex<HashMap<Arc<str>, Vec<Arc<Subscription>>>>,
    works_listener: OnceLock<WorksListener>,
}

/// A callback that is given the name of each cluster whose works have changed.
type WorksListener = Box<dyn Fn(&str) + Send + Sync>;

/// The user and the connection that opened a subscription.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SubscriberId {
    pub user: String,
    pub connection_id: u64,
}

/// One agent's open stream of one data type. Other tasks use it to notify that stream's feed.
pub(crate) struct Subscription {
    pub cluster: Arc<str>,
    pub data: DataType,
    /// `None` if the events are published to an external server. [`Subscriptions::of_subscriber`] leaves those out.
    subscriber: Option<SubscriberId>,
    pub changed: Notify,
    pub mailbox: Mutex<Mailbox>,
}

/// The requests and responses that a subscription's stream has yet to handle.
#[derive(Default)]
pub(crate) struct Mailbox {
    pub resync: Option<SpecResync>,
    /// The hub lacks the status of some work, so the agent must be asked to report again.
    pub status_lost: bool,
    pub responses: VecDeque<Event>,
}

/// Keeps a subscription registered until it is dropped.
pub(crate) struct SubscriptionGuard {
    pub subscription: Arc<Subscription>,
    subscriptions: Arc<Subscriptions>,
}

impl Subscriptions {
    pub(crate) fn open(
        self: &Arc<Self>,
        cluster: &str,
        data: DataType,
        subscriber: Option<SubscriberId>,
    ) -> SubscriptionGuard {
        let subscription = Arc::new(Subscription {
            cluster: cluster.into(),
            data,
            subscriber,
            changed: Notify::new(),
            mailbox: Mutex::default(),
        });
        self.open.lock().entry(subscription.cluster.clone()).or_default().push(subscription.clone());
        STREAMS.get_or_create(&[("type", data.name())]).inc();
        SubscriptionGuard { subscription, subscriptions: self.clone() }
    }

    /// Notifies the cluster's feeds that an object of this type has changed.
    pub(crate) fn mark_dirty(&self, cluster: &str, data: DataType) {
        let is_concerned = |subscribed: DataType| {
            subscribed == data || (subscribed, data) == (DataType::BetaAddons, DataType::Addons)
        };
        for subscription in self
            .open
            .lock()
            .get(cluster)
            .into_iter()
            .flatten()
            .filter(|subscription| is_concerned(subscription.data))
        {
            subscription.changed.notify_one();
        }
        if let Some(listener) = self.works_listener.get().filter(|_| data == DataType::Works) {
            listener(cluster);
        }
    }

    /// Makes the cluster's feeds ask the agent for each status that the source lacks.
    pub(crate) fn request_status(&self, cluster: &str) {
        for subscription in self
            .open
            .lock()
            .get(cluster)
            .into_iter()
            .flatten()
            .filter(|subscription| subscription.data == DataType::Works)
        {
            subscription.mailbox.lock().status_lost = true;
            subscription.changed.notify_one();
        }
    }

    /// Sets the one listener that is called with each cluster whose works change, whether or not it has a
    /// subscription.
    pub(crate) fn on_works_changed(&self, listener: impl Fn(&str) + Send + Sync + 'static) {
        self.works_listener.get_or_init(|| Box::new(listener));
    }

    /// The subscriptions that get the response to this subscriber's request: those on its connection, or else all of
    /// its user's.
    pub(crate) fn of_subscriber(
        &self,
        subscriber: &SubscriberId,
        cluster: &str,
        data: DataType,
    ) -> Vec<Arc<Subscription>> {
        let mut subscriptions = self.open.lock().get(cluster).cloned().unwrap_or_default();
        subscriptions.retain(|subscription| {
            subscription.data == data
                && subscription.subscriber.as_ref().is_some_and(|other| other.user == subscriber.user)
        });
        let is_same = |subscription: &Arc<Subscription>| subscription.subscriber.as_ref() == Some(subscriber);
        if subscriptions.iter().any(is_same) {
            subscriptions.retain(is_same);
        }
        subscriptions
    }
}

impl Subscription {
    /// Passes a resync request to the feed, replacing any that has not been handled yet.
    pub(crate) fn resync(&self, request: SpecResync) {
        self.mailbox.lock().resync = Some(request);
        self.changed.notify_one();
    }

    pub(crate) fn respond(&self, event: Event) {
        let responses = &mut self.mailbox.lock().responses;
        if responses.len() == MAX_RESPONSES {
            responses.pop_front();
        }
        responses.push_back(event);
        self.changed.notify_one();
    }
}

impl Drop for SubscriptionGuard {
    fn drop(&mut self) {
        STREAMS.get_or_create(&[("type", self.subscription.data.name())]).dec();
        let mut all = self.subscriptions.open.lock();
        if let Some(subscriptions) = all.get_mut(&self.subscription.cluster) {
            subscriptions.retain(|subscription| !Arc::ptr_eq(subscription, &self.subscription));
            if subscriptions.is_empty() {
                all.remove(&self.subscription.cluster);
            }
        }
    }
}
