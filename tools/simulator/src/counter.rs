//! Counts the events of simulated agents.

use parking_lot::Mutex;

use crate::AgentEvent;

/// How many of each [`AgentEvent`] there have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCounts {
    pub synced: usize,
    pub lost: usize,
    pub received: usize,
    pub applied: usize,
    pub reported: usize,
    pub removed: usize,
}

/// Counts [`AgentEvent`]s by kind, for any number of agents.
#[derive(Default)]
pub struct EventCounter(Mutex<EventCounts>);

impl EventCounter {
    pub fn add(&self, agent_event: &AgentEvent) {
        let mut counts = self.0.lock();
        match agent_event {
            AgentEvent::Synced => counts.synced += 1,
            AgentEvent::Lost(_) => counts.lost += 1,
            AgentEvent::Received => counts.received += 1,
            AgentEvent::Applied(..) => counts.applied += 1,
            AgentEvent::Reported => counts.reported += 1,
            AgentEvent::Removed(_) => counts.removed += 1,
            AgentEvent::BecameHealthy(..) => {}
        }
    }

    pub fn counts(&self) -> EventCounts {
        *self.0.lock()
    }

    /// Returns the counts, and starts again from nothing.
    pub fn take(&self) -> EventCounts {
        std::mem::take(&mut self.0.lock())
    }
}
