//! Agents with no cluster behind them, for the benchmarks and the fault suite.
//!
//! An [`Agent`] has the real agent's protocol client, its own connection and its own certificate. It follows
//! works only: it does not register, and renews no Lease. Its `inventory` stands in for the cluster, and each
//! [`AgentEvent`] goes to an observer, such as an [`EventCounter`].

mod agent;
mod counter;
mod identity;
mod inventory;
mod status;

use std::sync::Arc;
use std::time::Duration;

use windrose_cloudevents::work::WireSpec;

pub use crate::agent::{Agent, Observer};
pub use crate::counter::{EventCounter, EventCounts};
pub use crate::identity::{credentials, shared_rbac};

/// Something that a simulated agent did or received. Each `String` is the name of a work.
#[derive(Clone, Debug)]
pub enum AgentEvent {
    /// The source has finished answering the agent's resync request.
    Synced,
    /// The connection has failed, and the agent tries again after this long.
    Lost(Duration),
    /// The agent was sent a work or a deletion, whether or not that changed anything.
    Received,
    /// The agent has applied a generation that it did not have.
    Applied(String, Arc<WireSpec>),
    /// The agent is about to report the work healthy.
    BecameHealthy(String, Arc<WireSpec>),
    /// The source has acknowledged a status.
    Reported,
    /// The source has deleted the work, or has denied having it.
    Removed(String),
}
