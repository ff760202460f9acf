//! The broker: whom it serves, joining through it, and what happens when parts of it fail.
//!
//! The agent's own tests run through it too.

mod access;
mod dialling;
mod faults;
pub(crate) mod foreign;
mod joining;
mod limits;
pub(crate) mod relay;
mod rotation;

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use windrose_cloudevents::config::GrpcConfig;
use windrose_cloudevents::{Grpc, Role};
use windrose_sandbox::Process;

use crate::support::eventually;

fn client(config: &Path) -> Grpc {
    Grpc::new(Arc::new(GrpcConfig::load(config).unwrap())).unwrap()
}

fn agent_of(cluster: &str) -> Role {
    Role::Agent { cluster: cluster.to_owned(), id: format!("{cluster}-test") }
}

/// Returns the first line of the log that has one of these texts.
pub(crate) async fn until_logged(process: &Process, texts: &[&str]) -> String {
    eventually(async || {
        let log = process.log();
        let line = log.lines().find(|line| texts.iter().any(|text| line.contains(text)));
        ensure!(line.is_some(), "{} does not say {texts:?}: {log}", process.name());
        Ok(line.unwrap().to_owned())
    })
    .await
}
