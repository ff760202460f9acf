//! Puts the clusters on the hub, with no joining.
//!
//! The registration service is stopped, as nobody renews a Lease. A cluster is an accepted ManagedCluster,
//! with a namespace if ManifestWorks need one, and all agents share one binding. With `--as-joined` it has
//! what that service and a real agent would have written. The placement has decided before any clock starts.

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;
use jiff::Timestamp;
use kube::Client;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use windrose_api::HubService;
use windrose_api::cluster::{
    BUNDLES_FEATURE, CLUSTER_ACCEPTED, CLUSTER_AVAILABLE, CLUSTER_JOINED, CLUSTER_LEASE, CLUSTER_SET_LABEL,
    agent_group,
};
use windrose_api::work::WorkDriver;
use windrose_rbac::cluster_agent;
use windrose_sandbox::Sandbox;
use windrose_simulator::shared_rbac;

use crate::until;

/// The sandbox binds its cluster set in this namespace.
pub(crate) const NAMESPACE: &str = "default";
pub(crate) const PLACEMENT: &str = "everywhere";
/// Each cluster has 0, 1 or 2.
pub(crate) const TIER_LABEL: &str = "tier";
const CLUSTER_API: &str = "cluster.open-cluster-management.io";
const RBAC: &str = "rbac.authorization.k8s.io";
const WRITERS: usize = 32;

/// Returns the clusters' names.
pub(crate) async fn create_clusters(
    sandbox: &Sandbox,
    size: usize,
    driver: WorkDriver,
    as_joined: bool,
) -> Result<Vec<String>> {
    sandbox.scale(HubService::Registration, 0).await?;
    let hub = &Hub(sandbox.hub().client()?);
    if as_joined {
        hub.create_role("agents:registration", json!(cluster_agent::registration())).await?;
        hub.create_role("agents:work", json!(cluster_agent::work())).await?;
    } else {
        sandbox.hub().apply(shared_rbac()).await?;
    }
    let names: Vec<_> = (1..=size).map(|number| format!("cluster-{number:05}")).collect();
    let add = async |(number, name): (usize, &String)| {
        let metadata = json!({"name": name, "labels": {CLUSTER_SET_LABEL: "sandbox", TIER_LABEL: (number % 3).to_string()}});
        let cluster = json!({"apiVersion": format!("{CLUSTER_API}/v1"), "kind": "ManagedCluster",
                             "metadata": metadata, "spec": {"hubAcceptsClient": true}});
        let cluster = hub.send("POST", &format!("/apis/{CLUSTER_API}/v1/managedclusters"), &cluster).await?;
        if as_joined || driver == WorkDriver::Kube {
            hub.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}})).await?;
        }
        if as_joined {
            hub.add_joined_state(name, cluster).await?;
        }
        anyhow::Ok(())
    };
    stream::iter(names.iter().enumerate()).map(Ok).try_for_each_concurrent(WRITERS, &add).await?;

    let placements = format!("/apis/{CLUSTER_API}/v1beta1/namespaces/{NAMESPACE}/placements");
    let placement = json!({"apiVersion": format!("{CLUSTER_API}/v1beta1"), "kind": "Placement",
                           "metadata": {"name": PLACEMENT}, "spec": {}});
    hub.send("POST", &placements, &placement).await?;
    let has_decided = async || {
        let placement: Value =
            hub.0.request(Request::get(format!("{placements}/{PLACEMENT}")).body(Vec::new())?).await?;
        Ok(placement["status"]["numberOfSelectedClusters"] == size)
    };
    until("the placement to decide", has_decided).await.map(|()| names)
}

/// A client of the hub's administrator, whose requests bypass RBAC.
struct Hub(Client);

impl Hub {
    async fn send(&self, method: &str, path: &str, object: &Value) -> Result<Value> {
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
        Ok(self.0.request(request.body(serde_json::to_vec(object)?)?).await?)
    }

    async fn create_role(&self, name: &str, rules: Value) -> Result<Value> {
        let role = json!({"metadata": {"name": name}, "rules": rules});
        self.send("POST", &format!("/apis/{RBAC}/v1/clusterroles"), &role).await
    }

    /// Adds what joining leaves on a hub.
    async fn add_joined_state(&self, name: &str, mut cluster: Value) -> Result<()> {
        let own = format!("agent:{name}");
        let local = format!("namespaces/{name}/rolebindings");
        self.create_role(&own, json!(cluster_agent::cluster_wide(name, false))).await?;
        for (collection, role) in
            [("clusterrolebindings", &*own), (&*local, "agents:registration"), (&*local, "agents:work")]
        {
            let binding = json!({"metadata": {"name": role},
                                 "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
                                 "subjects": [{"apiGroup": RBAC, "kind": "Group", "name": agent_group(name)}]});
            self.send("POST", &format!("/apis/{RBAC}/v1/{collection}"), &binding).await?;
        }
        let now = Timestamp::now();
        let lease = json!({"metadata": {"name": CLUSTER_LEASE, "labels": {windrose_api::cluster::CLUSTER_NAME_LABEL: name}},
                           "spec": {"holderIdentity": CLUSTER_LEASE, "renewTime": format!("{now:.6}")}});
        self.send("POST", &format!("/apis/coordination.k8s.io/v1/namespaces/{name}/leases"), &lease).await?;

        let conditions = [CLUSTER_ACCEPTED, CLUSTER_JOINED, CLUSTER_AVAILABLE].map(|name| {
            json!({"type": name, "status": "True", "reason": name, "message": "the cluster is simulated",
                   "lastTransitionTime": format!("{now:.0}")})
        });
        let resources = json!({"cpu": "24", "memory": "96Gi", "ephemeral-storage": "300Gi", "pods": "330"});
        cluster["status"] = json!({"conditions": conditions, "capacity": resources, "allocatable": resources,
                                   "version": {"kubernetes": "v1.34.3"}, "agentFeatures": [BUNDLES_FEATURE],
                                   "agentPublicKey": BASE64_STANDARD.encode(Sha256::digest(name))});
        self.send("PUT", &format!("/apis/{CLUSTER_API}/v1/managedclusters/{name}/status"), &cluster).await?;
        Ok(())
    }
}
