//! Decides which clusters a rollout starts next, which lose their work, and when the rollout is aborted.
//!
//! [`plan`] is a pure function of the strategy, what each cluster reports, the time, and the step that was last
//! recorded in the status. The caller must record the plan's step by compare-and-swap before it delivers anything. That
//! is what keeps the limits when reports are stale, when a controller restarts, and when two controllers run at once.
//! Rollout gates, [`history`] and [`FailoverPolicy`] work the same way. Controllers plan through
//! `windrose_rollout_driver`.
//!
//! # Terms
//!
//! - **Revision**: one version of a replica set's template, with its overrides, values and replica split. For an add-on
//!   it is the configs of one placement. This crate sees only its id, which is a hash of those.
//! - **Last good** revision: the one that was last rolled out to the end, within the limits on failures. It is
//!   `status.currentRevision`, and an abort returns to it.
//! - **Step**: a `RolloutStep`, kept in `status.rollout`. It names the revision and, under a progressive strategy, the
//!   clusters that are in flight and those that have failed.
//! - **Recorded**: written to the status, where the next reconcile reads it.
//! - **Stage**: clusters that must all finish before later ones start. Each mandatory decision group is one, as is
//!   every group under `ProgressivePerGroup`. The remaining clusters form the last.
//! - **Soak**: the `minSuccessTime` for which a healthy cluster keeps its concurrency slot.
//! - **Copy**: the workload on one cluster. A **removal** deletes the copies on clusters that are no longer selected,
//!   and a **replacement** is a selected cluster that had no copy while one of those was yet to go.

mod cluster;
mod cycle;
mod gate;
pub mod history;
mod planner;
mod removal;
mod stages;
mod strategy;

pub use cluster::{ClusterInput, ClusterRolloutRole, DecisionGroupId, Progress, ProgressReport};
pub use cycle::CycleSearch;
pub use gate::{GateCompiler, GateInputs, RolloutGate, gate_to_approve};
use jiff::Timestamp;
pub use planner::{Constraints, PlacementRolloutState, RolloutPlan, WaitReason, plan};
pub use removal::{
    CopyHealth, FailoverPolicy, RemovalBlock, RemovalInput, RemovalSize, Removals, WorkloadCluster,
    WorkloadCopy, default_block_reason,
};
pub use stages::{Wave, waves};
pub use strategy::{InvalidStrategy, Strategy};

/// Drops the fraction of a second. Kubernetes stores whole seconds, and a recorded time must read back equal.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
