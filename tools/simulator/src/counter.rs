//! Counts the events of simulated agents.

use parking_lot::Mutex;

use crate::Deed;

/// How many of each [`AgentEvent`] there have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub synced: usize,
    pub lost: usize,
    pub received: usize,
    pub applied: usize,
    pub reported: usize,
    pub removed: usize,
}

/// Counts [`AgentEvent`]s by kind, for any number of agents.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

impl Tally {
    pub fn add(&self, agent_event: &Deed) {
        let mut counts = self.0.lock();
        match agent_event {
            Deed::Synced => counts.synced += 1,
            Deed::Lost(_) => counts.lost += 1,
            Deed::Received => counts.received += 1,
            Deed::Applied(..) => counts.applied += 1,
            Deed::Reported => counts.reported += 1,
            Deed::Removed(_) => counts.removed += 1,
            Deed::Settled(..) => {}
        }
    }

    pub fn counts(&self) -> Counts {
        *self.0.lock()
    }

    /// Returns the counts, and starts again from nothing.
    pub fn take(&self) -> Counts {
        std::mem::take(&mut self.0.lock())
    }
}
