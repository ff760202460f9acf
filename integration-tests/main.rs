//! Tests that run the real binary against real API servers and a real Jaeger.
//!
//! They are one binary, since linking costs more than most of them do.

// Tells clippy that the helpers are test code too.
#![cfg(test)]

mod addon;
mod agent;
mod broker;
mod bundles;
mod chart;
mod cli;
mod deploy;
mod direct;
mod faults;
mod gateway;
mod kube_client;
mod mixed;
mod network;
mod operator;
mod placement;
mod registration;
mod release;
mod rollouts;
mod sandbox;
mod scaling;
mod source;
mod status;
mod support;
mod takeover;
mod teams;
mod telemetry;
