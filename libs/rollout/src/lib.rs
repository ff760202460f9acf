//! Decides which clusters a rollout starts next, which lose their work, and when it turns round.
//!
//! [`plan`] is a pure function of the strategy, what each cluster reports, the time, and the step
//! that was last recorded. The caller must record the plan's step by compare-and-swap before it
//! delivers anything. That is what keeps the limits when reports are stale, when a controller
//! restarts, and when two of them run at once. Gates, [`history`] and [`Failover`] work the same way.

mod cycle;
mod gate;
pub mod history;
mod planner;
mod removal;
mod stages;
mod standing;
mod strategy;

pub use cycle::CycleSearch;
pub use gate::{Evidence, Gate, GateCompiler};
use jiff::Timestamp;
pub use planner::{Hold, Plan, Restraints, Verdict, plan, plan_within};
pub use removal::{
    Block, Failover, Health, Loss, Member, RemovalInput, Removals, WorkloadCopy, default_block,
};
pub use stages::{Wave, waves};
pub use standing::{Cluster, Group, Progress, Report, Role};
pub use strategy::{InvalidStrategy, Strategy};

/// A status and a work keep no more, and what is recorded must read back equal.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
