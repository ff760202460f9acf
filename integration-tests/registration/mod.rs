//! Clusters that join with real certificates. Most share one sandbox, and the API server of its last cluster.

mod admission;
mod joining;
mod outages;
mod removal;
mod reports;
mod revoking;

use std::path::PathBuf;

use anyhow::ensure;
use serde_json::Value;
use windrose_sandbox::{Process, ProcessSpec, Sandbox};

use crate::support::{Cli, Rest, eventually};

const CLUSTERS: &str = "/apis/cluster.open-cluster-management.io/v1/managedclusters";
const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

/// A managed cluster on a sandbox's hub, which need not have joined yet.
#[derive(Clone, Copy)]
struct Member<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
}

impl Member<'_> {
    /// Prepares an agent with both of its components, and a new join token.
    async fn process_spec(self) -> ProcessSpec {
        self.sandbox.agent(self.name, self.sandbox.clusters().last().unwrap(), None).await.unwrap()
    }

    async fn join(self, process_spec: ProcessSpec) -> Process {
        let agent = process_spec.spawn().unwrap();
        self.accept().await;
        agent
    }

    /// Returns what the command printed, once the cluster is available.
    async fn accept(self) -> String {
        self.wait_for_state("Pending", "awaiting acceptance").await;
        let printed = self.command("accept").await.unwrap();
        self.wait_for_state("Available", "").await;
        printed
    }

    /// `windrose cluster <line>`, with the name after the verb.
    async fn command(self, line: &str) -> Result<String, String> {
        let (verb, rest) = line.split_once(' ').unwrap_or((line, ""));
        Cli(self.sandbox).run(format!("cluster {verb} {} {rest}", self.name).trim(), "").await
    }

    /// Waits until `get clusters` shows this state, and a detail that ends so. Returns the row.
    async fn wait_for_state(self, state: &str, detail: &str) -> String {
        eventually(async || {
            let table = Cli(self.sandbox)
                .run(&format!("get clusters {}", self.name), "")
                .await
                .map_err(anyhow::Error::msg)?;
            let row = table.lines().nth(1).unwrap().to_owned();
            ensure!(row.split_whitespace().nth(1) == Some(state) && row.ends_with(detail), "{row}");
            Ok(row)
        })
        .await
    }

    fn hub(self) -> Rest {
        Rest::of(self.sandbox.hub())
    }

    fn cluster(self) -> Rest {
        Rest::of(self.sandbox.clusters().last().unwrap())
    }

    fn path(self) -> String {
        format!("{CLUSTERS}/{}", self.name)
    }

    /// Waits until the ManagedCluster is as wanted.
    async fn wait_for_cluster(self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(async || {
            let cluster = self.hub().get(&self.path()).await?;
            ensure!(is_wanted(&cluster), "{} {}", cluster["spec"], cluster["status"]);
            Ok(cluster)
        })
        .await
    }

    async fn csrs(self) -> Vec<Value> {
        let selector = format!("open-cluster-management.io/cluster-name%3D{}", self.name);
        self.hub().list(&format!("{CSRS}?labelSelector={selector}")).await.unwrap()
    }

    fn credentials_dir(self) -> PathBuf {
        self.sandbox.process_group().scratch().join(format!("{}-credentials", self.name))
    }

    /// kubectl on the hub, with the agent's certificate.
    async fn kubectl(self, line: &str, input: &str) -> Result<String, String> {
        let kubeconfig = format!("--kubeconfig={}", self.credentials_dir().join("kubeconfig").display());
        let args = line.split(' ').chain([kubeconfig.as_str()]);
        self.sandbox.hub().kubectl_with_input(args, input).await.map_err(|error| error.to_string())
    }

    async fn wait_until_forbidden(self, line: &str) {
        eventually(async || {
            let outcome = self.kubectl(line, "").await;
            ensure!(outcome.as_ref().is_err_and(|error| error.contains("Forbidden")), "{line}: {outcome:?}");
            Ok(())
        })
        .await;
    }

    /// A work of one ConfigMap, both named after the cluster. Returns the ConfigMap's path, once it exists.
    async fn deploy(self) -> String {
        self.hub().create(&self.works(), work(self.name, self.name)).await;
        let path = format!("/api/v1/namespaces/default/configmaps/{}", self.name);
        eventually(async || self.cluster().get(&path).await).await;
        path
    }

    fn works(self) -> String {
        format!("/apis/work.open-cluster-management.io/v1/namespaces/{}/manifestworks", self.name)
    }
}

fn work(name: &str, config_map: &str) -> Value {
    serde_json::json!({
        "apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork", "metadata": {"name": name},
        "spec": {"workload": {"manifests": [crate::support::config_map(config_map, "1")]}},
    })
}

/// A condition's status and reason, like `True Reason`. Empty if the condition is missing.
fn condition_summary(object: &Value, r#type: &str) -> String {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    let found = all.find(|condition| condition["type"] == r#type);
    found
        .map(|condition| {
            format!("{} {}", condition["status"].as_str().unwrap(), condition["reason"].as_str().unwrap())
        })
        .unwrap_or_default()
}

/// The last part of each taint's key.
fn taints(cluster: &Value) -> Vec<&str> {
    let all = cluster["spec"]["taints"].as_array().into_iter().flatten();
    all.map(|taint| taint["key"].as_str().unwrap().rsplit('/').next().unwrap()).collect()
}
