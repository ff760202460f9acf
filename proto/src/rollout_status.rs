//! What a `RolloutStatus` means for a client that waits for the rollout.

use crate::v1::{RolloutState, RolloutStatus};

impl RolloutStatus {
    /// Whether the rollout has reached its end: it is complete, or has only the failures that its strategy tolerates.
    pub fn is_rolled_out(&self) -> bool {
        match self.state() {
            RolloutState::Complete => true,
            RolloutState::Failed => self.revision_is_good,
            _ => false,
        }
    }

    /// Whether no cluster is in progress or yet to start.
    pub fn is_settled(&self) -> bool {
        self.waiting_count + self.progressing_count == 0
    }
}
