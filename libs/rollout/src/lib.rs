//! Decides which clusters a rollout starts next, which lose their work, and when the rollout is aborted.
//!
//! [`plan`] is a pure function of the strategy, what each cluster reports, the time, and the step that was last
//! recorded in the status. The caller must record the plan's step by compare-and-swap before it delivers anything. That
//! is what keeps the limits when reports are stale, when a controller restarts, and when two controllers run at once.
//! Rollout gates, [`history`] and [`Failover`] work the same way.

mod cluster;
mod cycle;
mod gate;
pub mod history;
mod planner;
mod removal;
mod stages;
mod strategy;

pub use cluster::{ClusterRolloutRole, ClusterState, DecisionGroupId, Progress, ProgressReport};
pub use cycle::CycleSearch;
pub use gate::{GateCompiler, GateInputs, RolloutGate};
use jiff::Timestamp;
pub use planner::{Constraints, RolloutPlan, RolloutState, WaitReason, plan, plan_with_constraints};
pub use removal::{
    CopyHealth, Failover, RemovalBlock, RemovalInput, RemovalSize, Removals, WorkloadCluster, WorkloadCopy,
    default_block_reason,
};
pub use stages::{Wave, waves};
pub use strategy::{InvalidStrategy, Strategy};

/// Drops the fraction of a second. Kubernetes stores whole seconds, and a recorded time must read back equal.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
