//! Queries about the fleet, computed from the cache. No I/O, and no permission checks.

mod degraded;
mod fleet;
mod rollout;
mod row;
mod state;
#[cfg(test)]
mod tests;

pub(crate) use degraded::degradation;
pub(crate) use fleet::{WorkFeedback, failure_order, failures, feedback, on_cluster};
pub(crate) use rollout::rollout;
pub(crate) use row::{StatusRow, most_urgent, next_change};
