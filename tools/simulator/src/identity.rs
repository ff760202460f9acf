//! The credentials and permissions that an agent would get by joining.

use std::net::SocketAddr;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_api::cluster::{ALL_AGENTS_GROUP, agent_group, agent_user};
use windrose_certs::Subject;
use windrose_cloudevents::DriverConfig;
use windrose_cloudevents::config::{ClientTls, GrpcConfig};
use windrose_rbac::cluster_agent;
use windrose_sandbox::Brokers;

/// A driver that connects to the broker at `address`, with a new key and a certificate for the agent of `cluster`.
pub fn credentials(brokers: &Brokers, address: SocketAddr, cluster: &str) -> Result<DriverConfig> {
    let (certificate, key) = brokers.issue_client_certificate(&Subject {
        user: agent_user(cluster, "simulated"),
        groups: vec![agent_group(cluster), ALL_AGENTS_GROUP.to_owned()],
        units: Vec::new(),
    })?;
    let certificates = ClientTls {
        ca_data: Some(BASE64_STANDARD.encode(std::fs::read(brokers.ca_file())?)),
        client_cert_data: Some(BASE64_STANDARD.encode(certificate)),
        client_key_data: Some(BASE64_STANDARD.encode(key)),
        ..ClientTls::default()
    };
    Ok(DriverConfig::Grpc(
        GrpcConfig { url: address.to_string(), certificates, ..GrpcConfig::default() }.into(),
    ))
}

/// A role and one binding that let every agent handle works, in place of a binding for each cluster. The
/// broker still keeps an agent to the cluster in its certificate.
pub fn shared_rbac() -> [Value; 2] {
    let group = "rbac.authorization.k8s.io";
    let name = "simulated-agents";
    let version = format!("{group}/v1");
    let metadata = json!({"name": name});
    [
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": cluster_agent::work()}),
        json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": group, "kind": "Group", "name": ALL_AGENTS_GROUP}],
        }),
    ]
}
