//! Agents with no cluster behind them, for the benchmarks and the fault suite.
//!
//! An [`Agent`] has the real agent's protocol client, its own connection and its own certificate. It follows
//! works only: it does not register, and renews no Lease. Its `ledger` stands in for the cluster, and each
//! [`Deed`] goes to an observer, such as a [`Tally`].

mod agent;
mod identity;
mod ledger;
mod status;
mod tally;

use std::sync::Arc;
use std::time::Duration;

use windrose_cloudevents::work::Bundle;

pub use crate::agent::{Agent, Observer};
pub use crate::identity::{credentials, shared_rights};
pub use crate::tally::{Counts, Tally};

/// What an agent has done, or has had done to it. A text is the name of a work.
#[derive(Clone, Debug)]
pub enum Deed {
    /// The answer to its request for a resync has ended.
    Synced,
    /// Its connection has failed, and it tries again after this long.
    Lost(Duration),
    /// It was sent a work or a deletion, whether or not that changed anything.
    Received,
    /// A generation that it did not have.
    Applied(String, Arc<Bundle>),
    /// It is about to report the work healthy.
    Settled(String, Arc<Bundle>),
    /// The source has acknowledged a status.
    Reported,
    /// The source has deleted the work, or has denied having it.
    Removed(String),
}
