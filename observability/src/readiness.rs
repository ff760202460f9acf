//! Whether a process can do its job, and if not, what it is waiting for.

use std::collections::BTreeSet;

use tokio::sync::watch;

/// Ready while every gate is open. Clones share their gates.
#[derive(Clone, Debug, Default)]
pub struct Readiness {
    closed: watch::Sender<BTreeSet<String>>,
}

/// One named thing that readiness depends on.
#[derive(Debug)]
pub struct Gate {
    name: String,
    readiness: Readiness,
}

impl Readiness {
    /// Adds a closed gate. Add every gate before anything waits, or the wait may end early.
    pub fn gate(&self, name: impl Into<String>) -> Gate {
        let gate = Gate { name: name.into(), readiness: self.clone() };
        gate.close();
        gate
    }

    /// The names of the closed gates.
    pub fn waiting_for(&self) -> Vec<String> {
        self.closed.borrow().iter().cloned().collect()
    }

    pub async fn ready(&self) {
        self.wait_for(BTreeSet::is_empty).await;
    }

    pub async fn unready(&self) {
        self.wait_for(|closed| !closed.is_empty()).await;
    }

    async fn wait_for(&self, condition: impl FnMut(&BTreeSet<String>) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.closed.subscribe().wait_for(condition).await;
    }
}

impl Gate {
    /// Returns once readiness waits for nothing but this gate.
    pub async fn others_open(&self) {
        self.readiness.wait_for(|closed| closed.iter().all(|name| *name == self.name)).await;
    }

    pub fn open(&self) {
        self.readiness.closed.send_if_modified(|closed| closed.remove(&self.name));
    }

    pub fn close(&self) {
        self.readiness.closed.send_if_modified(|closed| closed.insert(self.name.clone()));
    }
}
