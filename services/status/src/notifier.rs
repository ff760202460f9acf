//! Notifies the watch RPCs that a change affects, and no others.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use windrose_controller::Key;

/// The part of the cache that a watch RPC depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Rollout(Key),
    Cluster(Arc<str>),
    Failures,
    Feedback,
}

/// One notification channel for each topic that has subscribers.
#[derive(Default)]
pub(crate) struct Notifier(HashMap<Topic, watch::Sender<()>>);

impl Notifier {
    pub(crate) fn subscribe(&mut self, topic: Topic) -> watch::Receiver<()> {
        // Closed channels are dropped only when the map would grow, so that a subscription does not scan all the
        // others.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, sender| !sender.is_closed());
        }
        self.0.entry(topic).or_default().subscribe()
    }

    pub(crate) fn notify(&self, topic: &Topic) {
        if let Some(sender) = self.0.get(topic) {
            sender.send_replace(());
        }
    }

    pub(crate) fn notify_all(&self) {
        self.0.values().for_each(|sender| sender.send_replace(()));
    }
}
