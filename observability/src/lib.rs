//! Logs, traces, metrics and the admin endpoint, the same for every Windrose process.

pub mod admin;
mod logs;
pub mod metrics;
mod readiness;
mod setup;
mod trace;

pub use readiness::{Gate, Readiness};
pub use setup::Telemetry;
pub use trace::{TraceParent, record_failure, record_failure_of_type, serving_all};
