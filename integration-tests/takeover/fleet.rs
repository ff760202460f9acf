//! A hub and two clusters, installed by OCM's operators and populated by OCM's controllers.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_install::operator::InstallKind;
use windrose_sandbox::{ControlPlane, Controllers, ProcessGroup};

use super::items;
use super::node::Node;
use crate::support::{Rest, eventually};

pub(super) const OCM: &str = "open-cluster-management";
pub(super) const CLUSTERS: &str = "/apis/cluster.open-cluster-management.io/v1/managedclusters";

/// The hub or a managed cluster, with the simulated node that runs its pods.
pub(super) struct FleetCluster {
    pub kind: InstallKind,
    pub plane: Arc<ControlPlane>,
    pub rest: Rest,
    pub node: Node,
}

pub(super) struct Fleet {
    pub hub: FleetCluster,
    /// The first has its agent in one pod, and the second in two.
    pub clusters: [FleetCluster; 2],
    began: Instant,
}

impl Fleet {
    pub(super) async fn start(ocm: &Path) -> Self {
        let process_group = ProcessGroup::new().unwrap();
        let began = Instant::now();
        let start_cluster = async |name, side, controllers| {
            let plane = Arc::new(ControlPlane::start(&process_group, name, &[], controllers).await.unwrap());
            install_operator(&plane, side, ocm).await;
            FleetCluster {
                kind: side,
                rest: Rest::of(&plane),
                node: Node::start(&process_group, &plane, ocm.to_owned()),
                plane,
            }
        };
        let (hub, first, second) = tokio::join!(
            start_cluster("hub", InstallKind::Hub, Controllers::Hub { certificate_seconds: 86_400 }),
            start_cluster("cluster1", InstallKind::Agent, Controllers::Cleanup),
            start_cluster("cluster2", InstallKind::Agent, Controllers::Cleanup),
        );
        Self { hub, clusters: [first, second], began }
    }

    /// Has the operators install the hub and the agents.
    pub(super) async fn join(&self) {
        let Self { hub, clusters: [first, second], .. } = self;
        apply(hub, &cluster_manager()).await;
        let webhooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
        eventually(async || {
            ensure!(hub.rest.list(webhooks).await?.len() == 3, "OCM has not turned its admission on");
            Ok(())
        })
        .await;
        let bootstrap_kubeconfig = std::fs::read_to_string(hub.plane.kubeconfig()).unwrap();
        for (cluster, mode) in [(first, "Singleton"), (second, "Default")] {
            apply(cluster, &klusterlet(cluster.plane.name(), mode, &bootstrap_kubeconfig)).await;
        }
        self.wait_until_available().await;
    }

    /// A failure then shows how far the test has come.
    pub(super) fn log_stage(&self, stage: &str) {
        eprintln!("[{:3} s] {stage}", self.began.elapsed().as_secs());
    }

    pub(super) fn all_clusters(&self) -> impl Iterator<Item = &FleetCluster> {
        [&self.hub].into_iter().chain(&self.clusters)
    }

    pub(super) async fn wait_until_available(&self) {
        eventually(async || {
            let clusters = self.hub.rest.list(CLUSTERS).await?;
            let available = clusters
                .iter()
                .filter(|cluster| is_condition_true(cluster, "ManagedClusterConditionAvailable"));
            ensure!(available.count() == 2, "the clusters are {}", json!(clusters));
            Ok(())
        })
        .await;
    }
}

/// OCM does not say which generation each of its conditions is of.
pub(super) fn is_condition_true(object: &Value, r#type: &str) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|condition| condition["type"] == r#type && condition["status"] == "True")
}

/// Waits for the kinds to be served, and for admission to answer.
pub(super) async fn apply(cluster: &FleetCluster, objects: &[Value]) {
    eventually(async || cluster.plane.apply(objects).await).await;
}

/// `hub.crd.yaml` and `agent.crd.yaml` beside OCM's programs are its own CRDs. Ours stand in for them.
async fn install_operator(plane: &ControlPlane, side: InstallKind, ocm: &Path) {
    let own = ocm.join(format!("{}.crd.yaml", side.short_name()));
    let name = side.ocm_operator().1;
    if own.exists() {
        plane.kubectl(["apply", "-f", own.to_str().unwrap()]).await.unwrap();
    } else {
        plane.install_crds(&[side.crd()]).await.unwrap();
    }
    let args = match side {
        InstallKind::Hub => vec!["/registration-operator", "hub", "--skip-remove-crds"],
        InstallKind::Agent => vec!["/registration-operator", "klusterlet"],
    };
    let metadata = json!({"namespace": OCM, "name": name});
    let labels = json!({"app": name});
    let pod =
        json!({"serviceAccountName": name, "containers": [{"name": name, "image": "ocm", "args": args}]});
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let objects = [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": OCM}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"namespace": OCM, "name": windrose_install::PULL_SECRET},
            "stringData": {"key": "value"},
        }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "ClusterRoleBinding",
            "metadata": {"name": name},
            "roleRef": role,
            "subjects": [{"kind": "ServiceAccount", "namespace": OCM, "name": name}],
        }),
        json!({
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }),
    ];
    plane.apply(objects).await.unwrap();
}

fn cluster_manager() -> [Value; 1] {
    let on = |feature| json!({"feature": feature, "mode": "Enable"});
    // The three webhooks share one network here.
    let bind = |n: u16| {
        let ports = json!({"port": 9443 + n, "healthProbePort": 8000 + n, "metricsPort": 8080 + n});
        json!({"bindConfiguration": ports})
    };
    let webhooks = json!({
        "addonWebhookConfiguration": bind(0),
        "registrationWebhookConfiguration": bind(1),
        "workWebhookConfiguration": bind(2),
    });
    [json!({
        "apiVersion": "operator.open-cluster-management.io/v1",
        "kind": "ClusterManager",
        "metadata": {"name": "cluster-manager"},
        "spec": {
            "registrationImagePullSpec": "ocm",
            "workImagePullSpec": "ocm",
            "placementImagePullSpec": "ocm",
            "addOnManagerImagePullSpec": "ocm",
            "deployOption": {"mode": "Default", "default": webhooks},
            "registrationConfiguration": {
                "autoApproveUsers": ["admin"],
                "featureGates": [on("ManagedClusterAutoApproval"), on("DefaultClusterSet")],
            },
            "workConfiguration": {"featureGates": [on("ManifestWorkReplicaSet")]},
        },
    })]
}

fn klusterlet(cluster: &str, mode: &str, bootstrap_kubeconfig: &str) -> [Value; 3] {
    let namespace = windrose_install::agent::NAMESPACE;
    [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"namespace": namespace, "name": "bootstrap-hub-kubeconfig"},
            "stringData": {"kubeconfig": bootstrap_kubeconfig},
        }),
        json!({
            "apiVersion": "operator.open-cluster-management.io/v1",
            "kind": "Klusterlet",
            "metadata": {"name": "klusterlet"},
            "spec": {
                "clusterName": cluster,
                "namespace": namespace,
                "deployOption": {"mode": mode},
                "imagePullSpec": "ocm",
                "registrationImagePullSpec": "ocm",
                "workImagePullSpec": "ocm",
                "workConfiguration": {"statusSyncInterval": "3s"},
            },
        }),
    ]
}
