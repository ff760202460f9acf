//! Traces, logs, metrics, alert rules and the dashboard.
