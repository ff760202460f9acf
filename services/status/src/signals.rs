//! Wakes the streams that a change concerns, and no others.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::watch;
use windrose_controller::Key;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Rollout(Key),
    Cluster(Arc<str>),
    Failures,
    Feedback,
}

#[derive(Default)]
pub(crate) struct Signals(HashMap<Topic, watch::Sender<()>>);

impl Signals {
    pub(crate) fn subscribe(&mut self, topic: Topic) -> watch::Receiver<()> {
        // Only where the map would grow, so that a read does not cost a look at every open watch.
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, signal| !signal.is_closed());
        }
        self.0.entry(topic).or_default().subscribe()
    }

    pub(crate) fn wake(&self, topic: &Topic) {
        if let Some(signal) = self.0.get(topic) {
            signal.send_replace(());
        }
    }

    pub(crate) fn wake_all(&self) {
        self.0.values().for_each(|signal| signal.send_replace(()));
    }
}
