//! The work agent between two real control planes.
//!
//! The tests share one hub and one cluster. Each has its own agent, and a namespace on either side.
//! Each runs under the kube, grpc and mqtt drivers, the last two through one broker and one Mosquitto.

mod applying;
pub(crate) mod case;
mod drift;
pub(crate) mod drivers;
mod executor;
mod faults;
pub(crate) mod objects;
mod ownership;
mod process;
mod reporting;
mod webhook;
