//! Clusters that exist on the hub only. The test reports for them, in place of agents.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Sandbox};
use windrose_simulator::{Agent, Observer, credentials, shared_rbac};

use super::{Rest, condition, consistently, eventually};

const CLUSTER: &str = "/apis/cluster.open-cluster-management.io";
const WORK: &str = "/apis/work.open-cluster-management.io";

pub(crate) const HEALTHY: &str = "Applied=True Available=True";
pub(crate) const FAILED: &str = "Applied=False";

/// A namespace, and a cluster set of the same name that is bound to it. Clusters are `<name>-<n>`.
#[derive(Clone)]
pub(crate) struct Fleet {
    pub hub: Rest,
    pub name: &'static str,
}

impl Fleet {
    /// Creates clusters from 1 to `size`, each labelled with its `number`, and the placement `all`.
    pub(crate) async fn new(hub: &ControlPlane, name: &'static str, size: usize) -> Self {
        let fleet = Self { hub: Rest::of(hub), name };
        let metadata = json!({"name": name});
        fleet.hub.create("/api/v1/namespaces", json!({"metadata": metadata})).await;
        let cluster_set = json!({"kind": "ManagedClusterSet", "metadata": metadata, "spec": {}});
        fleet.create("v1beta2", "managedclustersets", cluster_set).await;
        let binding =
            json!({"kind": "ManagedClusterSetBinding", "metadata": metadata, "spec": {"clusterSet": name}});
        fleet.create("v1beta2", &format!("namespaces/{name}/managedclustersetbindings"), binding).await;
        stream::iter(1..=size).for_each_concurrent(8, |number| fleet.join(number)).await;
        fleet.place("all", json!({})).await;
        fleet
    }

    pub(crate) fn cluster(&self, number: usize) -> String {
        format!("{}-{number}", self.name)
    }

    pub(crate) async fn join(&self, number: usize) {
        let name = self.cluster(number);
        self.hub.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
        let labels =
            json!({"cluster.open-cluster-management.io/clusterset": self.name, "number": number.to_string()});
        let metadata = json!({"name": name, "labels": labels});
        let cluster = json!({"kind": "ManagedCluster", "metadata": metadata, "spec": {}});
        self.create("v1", "managedclusters", cluster).await;
        self.set_available(number, true).await;
        let path = format!("{CLUSTER}/v1/managedclusters/{name}");
        eventually(async || {
            ensure!(self.hub.get(&path).await?["spec"]["taints"][0].is_null(), "{name} is still tainted");
            Ok(())
        })
        .await;
    }

    pub(crate) async fn set_available(&self, number: usize, is_available: bool) {
        let path = format!("{CLUSTER}/v1/managedclusters/{}/status", self.cluster(number));
        self.hub.merge(&path, json!({"status": joined_status(is_available)})).await;
    }

    /// Starts simulated agents for the first `count` clusters, if the sandbox has a broker.
    pub(crate) async fn start_simulated_agents(
        &self,
        sandbox: &Sandbox,
        count: usize,
        settling: Duration,
        observer: &Observer,
    ) -> Vec<Agent> {
        let Some(brokers) = sandbox.brokers() else { return Vec::new() };
        sandbox.hub().apply(shared_rbac()).await.unwrap();
        let start = |cluster: String| {
            let route = credentials(brokers, brokers.load_balancer().address(), &cluster).unwrap();
            Agent::start(&cluster, route, settling, observer.clone())
        };
        (1..=count).map(|number| start(self.cluster(number))).collect()
    }

    pub(crate) async fn leave(&self, number: usize) {
        let patch = json!({"metadata": {"labels": {"cluster.open-cluster-management.io/clusterset": null}}});
        self.hub.merge(&format!("{CLUSTER}/v1/managedclusters/{}", self.cluster(number)), patch).await;
    }

    pub(crate) async fn place(&self, name: &str, spec: Value) {
        let placement = json!({"kind": "Placement", "metadata": {"name": name}, "spec": spec});
        self.create("v1beta1", &format!("namespaces/{}/placements", self.name), placement).await;
    }

    pub(crate) fn placement(&self, name: &str) -> String {
        format!("{CLUSTER}/v1beta1/namespaces/{}/placements/{name}", self.name)
    }

    /// A replica set at version 1 of its template.
    pub(crate) async fn roll_out(&self, name: &str, placement_refs: Value) -> Rollout {
        let replica_sets = format!("{WORK}/v1alpha1/namespaces/{}/manifestworkreplicasets", self.name);
        let replica_set = json!({
            "apiVersion": "work.open-cluster-management.io/v1alpha1",
            "kind": "ManifestWorkReplicaSet",
            "metadata": {"name": name, "labels": {"fleet": self.name}},
            "spec": {"placementRefs": placement_refs, "manifestWorkTemplate": template(1)},
        });
        self.hub.create(&replica_sets, replica_set).await;
        Rollout { fleet: self.clone(), path: format!("{replica_sets}/{name}") }
    }

    async fn create(&self, version: &str, collection: &str, mut object: Value) {
        object["apiVersion"] = format!("cluster.open-cluster-management.io/{version}").into();
        self.hub.create(&format!("{CLUSTER}/{version}/{collection}"), object).await;
    }
}

/// With this status a cluster looks like one that has joined and is no longer accepted, so the hub expects no heartbeat
/// from it and lets the status stand.
pub(crate) fn joined_status(is_available: bool) -> Value {
    let conditions = [("ManagedClusterJoined", true), ("ManagedClusterConditionAvailable", is_available)];
    let conditions = conditions.map(|(r#type, holds)| {
        json!({"type": r#type, "status": if holds { "True" } else { "False" }, "reason": "Test", "message": "",
               "lastTransitionTime": jiff::Timestamp::UNIX_EPOCH})
    });
    json!({"conditions": conditions})
}

/// The one replica set of a fleet.
pub(crate) struct Rollout {
    fleet: Fleet,
    pub path: String,
}

impl Rollout {
    pub(crate) async fn change(&self, version: u32) {
        self.fleet.hub.merge(&self.path, json!({"spec": {"manifestWorkTemplate": template(version)}})).await;
    }

    pub(crate) async fn works(&self) -> Result<Vec<Value>> {
        self.fleet
            .hub
            .list(&format!("{WORK}/v1/manifestworks?labelSelector=fleet%3D{}", self.fleet.name))
            .await
    }

    /// Like `1:v2 3:v1`: the number of each work's cluster, and the version that it holds.
    pub(crate) async fn versions(&self) -> Result<String> {
        let describe = |work: &Value| {
            let number = work["metadata"]["namespace"].as_str().unwrap().rsplit('-').next().unwrap();
            format!(
                "{number}:v{}",
                work["spec"]["workload"]["manifests"][0]["data"]["value"].as_str().unwrap()
            )
        };
        Ok(self.works().await?.iter().map(describe).collect::<Vec<_>>().join(" "))
    }

    pub(crate) async fn reaches(&self, expected: &str) {
        eventually(async || {
            let spread = self.versions().await?;
            ensure!(spread == expected, "{} has {spread:?}, not {expected:?}", self.path);
            Ok(())
        })
        .await;
    }

    pub(crate) async fn uids(&self) -> Vec<Value> {
        self.works().await.unwrap().iter().map(|work| work["metadata"]["uid"].clone()).collect()
    }

    /// Watches for a while that no work is created, changed or deleted.
    pub(crate) async fn stays_at(&self, expected: &str) {
        let uids = self.uids().await;
        consistently(async || {
            let spread = self.versions().await?;
            ensure!(spread == expected, "{} has {spread:?}, not {expected:?}", self.path);
            ensure!(self.uids().await == uids, "a work of {} was created again", self.path);
            Ok(())
        })
        .await;
    }

    /// Waits until `PlacementRolledOut` contains this text.
    pub(crate) async fn until_rolled_out_contains(&self, expected: &str) {
        self.has_condition("PlacementRolledOut", expected).await;
    }

    /// Waits until the condition contains `expected` or, if `expected` is empty, until the condition is absent.
    pub(crate) async fn has_condition(&self, r#type: &str, expected: &str) {
        eventually(async || {
            let said = condition(&self.fleet.hub.get(&self.path).await?, r#type);
            ensure!(said.is_empty() == expected.is_empty(), "{} says {said:?}, not {expected:?}", self.path);
            ensure!(said.contains(expected), "{} says {said:?}, not {expected:?}", self.path);
            Ok(())
        })
        .await;
    }

    pub(crate) async fn work_path(&self, number: usize) -> String {
        let cluster = self.fleet.cluster(number);
        let works = self.works().await.unwrap();
        let work = works.iter().find(|work| work["metadata"]["namespace"] == cluster).unwrap();
        format!("{WORK}/v1/namespaces/{cluster}/manifestworks/{}", work["metadata"]["name"].as_str().unwrap())
    }

    /// Reports conditions like `Applied=True Available=False`, and the cluster's number as feedback.
    pub(crate) async fn report(&self, number: usize, conditions: &str) {
        let path = self.work_path(number).await;
        let generation = self.fleet.hub.get(&path).await.unwrap()["metadata"]["generation"].take();
        let conditions: Vec<_> = (conditions.split_whitespace().filter_map(|text| text.split_once('=')))
            .map(|(r#type, status)| {
                json!({"type": r#type, "status": status, "reason": "Test", "observedGeneration": generation,
                       "message": if status == "False" { "quota exceeded" } else { "" },
                       "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())})
            })
            .collect();
        let manifest = json!({
            "resourceMeta": {"ordinal": 0, "kind": "ConfigMap", "namespace": "default", "name": "app"},
            "conditions": conditions,
            "statusFeedback": {"values": [{"name": "Number", "fieldValue": {"type": "Integer", "integer": number}}]},
        });
        let status = json!({"conditions": conditions, "resourceStatus": {"manifests": [manifest]}});
        self.fleet.hub.merge(&format!("{path}/status"), json!({"status": status})).await;
    }
}

fn template(version: u32) -> Value {
    json!({"workload": {"manifests": [config_map("app", &version.to_string())]}})
}

pub(crate) fn config_map(name: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "default"},
           "data": {"value": value}})
}

pub(crate) fn deployment(name: &str, image: &str) -> Value {
    let pod = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "app", "image": image}]}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "default"},
           "spec": {"selector": {"matchLabels": {"app": name}}, "template": pod}})
}
