//! Drives a rollout over the clusters that some placements select. `fanout` rolls out replica sets with it, and `addon`
//! the configs of add-ons.
//!
//! The planner in `windrose_rollout` knows one placement and a list of clusters. This crate connects it to the hub. A
//! controller describes its clusters as a [`RolloutWorkload`], and each of its reconciles takes these steps:
//!
//! 1. Wait while a placement's decisions are being rewritten: [`rewrite_deadline`].
//! 2. Plan each placement with [`RolloutDriver::plan`], and add each plan to a [`RolloutRecord`].
//! 3. Plan the removals, which [`RolloutDriver::suspends_removals`] may put off.
//! 4. Check any removal against the API server: [`RemovalVerifier`]. This is the only I/O in the crate.
//! 5. Write the record to the status by compare-and-swap. Only then start or remove a cluster.

mod driver;
mod quiet_period;
mod record;
#[cfg(test)]
mod tests;
mod verify;
mod workload;

pub use driver::{PlacementInput, PlacementPlan, RolloutDriver};
pub use quiet_period::{QUIET_PERIOD, rewrite_deadline};
pub use record::RolloutRecord;
pub use verify::RemovalVerifier;
pub use workload::{ObservedCluster, RolloutWorkload};
