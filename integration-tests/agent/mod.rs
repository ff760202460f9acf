//! The work agent between two real control planes.
//!
//! The tests share one hub and one cluster. Each has its own agent, and a namespace on either side.
//! Those that a driver could affect run under kube, grpc and mqtt, the last two through one broker and one
//! Mosquitto.

mod applying;
pub(crate) mod case;
mod drift;
pub(crate) mod drivers;
mod executor;
mod faults;
mod health;
mod hooks;
mod jobs;
mod merging;
pub(crate) mod objects;
mod ownership;
mod process;
mod pruning;
mod reporting;
mod restoring;
mod retention;
mod webhook;
