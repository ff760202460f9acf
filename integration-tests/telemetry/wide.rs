//! A hub with many clusters and no agents, as cheap as one can be. The tracing benchmark uses it too.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use http::{Method, Request};
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Credentials, ProcessGroup, ProcessSpec, SYSTEM_NAMESPACE};

const CLUSTER_API: &str = "cluster.open-cluster-management.io";
const WORK_API: &str = "work.open-cluster-management.io";
const WRITERS: usize = 16;

/// One placement selects every cluster. It and the replica set are `default/wide`.
pub(crate) struct WideHub {
    plane: ControlPlane,
    client: kube::Client,
    process_group: ProcessGroup,
}

impl WideHub {
    /// With clusters from `cluster-0000` on. Those from `writable` on have no namespace to take a work.
    pub(crate) async fn start(
        process_group: &ProcessGroup,
        clusters: usize,
        writable: usize,
    ) -> Result<Self> {
        let plane = ControlPlane::start(process_group, "hub", &crds::hub(), Controllers::None).await?;
        let hub = Self { client: plane.client()?, plane, process_group: process_group.clone() };
        let object = |version: &str, kind: &str, metadata: Value, spec: Value| json!({"apiVersion": format!("{CLUSTER_API}/{version}"), "kind": kind, "metadata": metadata, "spec": spec});
        let join = async |number: usize| {
            let name = json!({"name": format!("cluster-{number:04}")});
            if number < writable {
                hub.send(Method::POST, "/api/v1/namespaces", &json!({"metadata": name})).await?;
            }
            let path = format!("/apis/{CLUSTER_API}/v1/managedclusters");
            let cluster = object("v1", "ManagedCluster", name, json!({"hubAcceptsClient": true}));
            hub.send(Method::POST, &path, &cluster).await.map(drop)
        };
        stream::iter(0..clusters).map(Ok).try_for_each_concurrent(WRITERS, &join).await?;
        let everything = json!({"clusterSelector": {"selectorType": "LabelSelector", "labelSelector": {}}});
        let ours = || json!({"name": "wide", "namespace": "default"});
        let objects = [
            object("v1beta2", "ManagedClusterSet", json!({"name": "wide"}), everything),
            object("v1beta2", "ManagedClusterSetBinding", ours(), json!({"clusterSet": "wide"})),
            object("v1beta1", "Placement", ours(), json!({})),
        ];
        hub.plane.apply(objects).await?;
        Ok(hub)
    }

    pub(crate) async fn admit(&self, service: HubService) -> Result<Credentials> {
        self.plane.install_identity(&ServiceIdentity::of_service(service, SYSTEM_NAMESPACE)).await
    }

    pub(crate) fn prepare(&self, service: HubService, credentials: &Credentials) -> Result<ProcessSpec> {
        let name = service.name();
        self.configure(
            self.process_group.windrose(name, env!("CARGO_BIN_EXE_windrose"), ["serve", name])?,
            credentials,
        )
    }

    /// Points a service at this hub.
    pub(crate) fn configure(
        &self,
        process_spec: ProcessSpec,
        credentials: &Credentials,
    ) -> Result<ProcessSpec> {
        Ok(process_spec
            .flag("--kubeconfig", credentials.kubeconfig())
            .flag("--namespace", SYSTEM_NAMESPACE)
            .flag("--listen", self.process_group.reserve_address()?.to_string()))
    }

    /// Creates or changes the replica set, as `kubectl` would.
    pub(crate) async fn roll_out(&self, version: usize) -> Result<()> {
        let manifest = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"version": version.to_string()},
                              "metadata": {"name": "wide", "namespace": "default"}});
        let replica_set = json!({
            "apiVersion": format!("{WORK_API}/v1alpha1"), "kind": "ManifestWorkReplicaSet",
            "metadata": {"name": "wide", "namespace": "default"},
            "spec": {"placementRefs": [{"name": "wide"}], "manifestWorkTemplate": {"workload": {"manifests": [manifest]}}},
        });
        self.plane.apply([replica_set]).await
    }

    /// The replica set's summary.
    pub(crate) async fn counts(&self) -> Result<Value> {
        let path = format!("/apis/{WORK_API}/v1alpha1/namespaces/default/manifestworkreplicasets/wide");
        Ok(self.send(Method::GET, &path, &Value::Null).await?["status"]["summary"].take())
    }

    pub(crate) async fn works(&self) -> Result<Vec<Value>> {
        let mut list =
            self.send(Method::GET, &format!("/apis/{WORK_API}/v1/manifestworks"), &Value::Null).await?;
        Ok(serde_json::from_value(list["items"].take())?)
    }

    /// Reports in place of the works' agents.
    pub(crate) async fn report(&self, works: &[Value], is_healthy: bool) -> Result<()> {
        let report = async |work: &Value| {
            let [cluster, name] =
                ["namespace", "name"].map(|field| work["metadata"][field].as_str().unwrap_or_default());
            let conditions = ["Applied", "Available"].map(|r#type| {
                json!({"type": r#type, "status": if is_healthy { "True" } else { "False" }, "reason": "Test",
                       "message": "", "observedGeneration": work["metadata"]["generation"],
                       "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())})
            });
            let path = format!("/apis/{WORK_API}/v1/namespaces/{cluster}/manifestworks/{name}/status");
            self.send(Method::PATCH, &path, &json!({"status": {"conditions": conditions}})).await.map(drop)
        };
        stream::iter(works).map(Ok).try_for_each_concurrent(WRITERS, &report).await
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = Request::builder().method(method).uri(path).header("content-type", content_type);
        Ok(self.client.request(request.body(body)?).await?)
    }
}
