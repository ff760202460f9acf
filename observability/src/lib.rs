//! Logs, traces, metrics and the admin endpoint, the same for every Windrose process.

pub mod admin;
mod logs;
pub mod metrics;
mod otlp;
mod readiness;
mod sdk_settings;
mod setup;
mod trace;

pub use otlp::check_otlp_endpoint;
pub use readiness::{Readiness, ReadinessCheck, RefreshRequest, RefreshRequests};
pub use setup::{Telemetry, exports_spans};
pub use trace::{TraceParent, batch_span, record_failure, record_failure_of_type};
