//! The broker: whom it serves, joining through it, and what happens when replicas or agents fail.
//!
//! The agent's own tests run through it too.

mod access;
mod dialling;
mod faults;
pub(crate) mod foreign;
mod joining;
mod limits;
mod losses;
pub(crate) mod relay;
mod rotation;

use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_certs::JoinToken;
use windrose_cloudevents::config::GrpcConfig;
use windrose_cloudevents::{DataType, GrpcClient, PeerRole};
use windrose_sandbox::{Process, Sandbox};

use crate::agent::objects::cluster_scoped;
use crate::support::{Cli, eventually};

fn client(config: &Path) -> GrpcClient {
    GrpcClient::new(Arc::new(GrpcConfig::load(config).unwrap())).unwrap()
}

fn agent_of(cluster: &str) -> PeerRole {
    PeerRole::Agent { cluster: cluster.to_owned(), id: format!("{cluster}-test") }
}

pub(crate) async fn a_join_token_works_for_its_own_name(sandbox: &Sandbox) {
    let command = Cli(sandbox).ok("cluster token named").await;
    let join_token: JoinToken = command.split_whitespace().last().unwrap().parse().unwrap();
    let brokers = sandbox.brokers().unwrap();
    let config = json!({"url": brokers.load_balancer().address(), "caFile": brokers.ca_file(), "token": join_token.token});
    let file = sandbox.process_group().scratch().join("named-token");
    std::fs::write(&file, config.to_string()).unwrap();
    let grpc = client(&file);
    grpc.subscribe(&agent_of("named"), DataType::Clusters).await.unwrap();
    let refusal = grpc.subscribe(&agent_of("other"), DataType::Clusters).await.err().unwrap();
    assert!(refusal.message().contains("this join token is for the cluster named"), "{refusal}");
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

pub(crate) fn is_condition_true(object: &Value, name: &str) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == name && condition["status"] == "True")
}

pub(crate) fn managed_cluster(name: &str) -> Value {
    cluster_scoped("cluster.open-cluster-management.io/v1", "ManagedCluster", name, json!({}))
}
