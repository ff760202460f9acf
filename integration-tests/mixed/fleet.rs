//! What a fleet must be able to do, whoever made its hub and its agents.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use windrose_api::cluster::BOOTSTRAP_ACCOUNT;
use windrose_api::crds;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessSpec, SYSTEM_NAMESPACE, Sandbox, Tool};

use crate::agent::objects::{Server, WORK_API, cluster_scoped, configured, with};
use crate::broker::{is_condition_true, managed_cluster};
use crate::support::{Rest, config_map, deployment, eventually, joined_status};

/// The clusters, named after the way by which their agents reach the hub.
pub(super) const KUBE: &str = "by-kube";
pub(super) const GRPC: &str = "by-grpc";
pub(super) const MQTT: &str = "by-mqtt";
pub(super) const AGENT_NAMESPACE: &str = "open-cluster-management-agent";
const ADDON_NAMESPACE: &str = "open-cluster-management-agent-addon";
const ADDON_API: &str = "addon.open-cluster-management.io/v1alpha1";
const CLUSTER_GROUP: &str = "cluster.open-cluster-management.io";

/// A hub and its clusters, on which either product's programs can run.
pub(super) struct MixedFleet {
    /// [`KUBE`] and [`GRPC`]. The agent of [`MQTT`] shares the first.
    planes: Vec<ControlPlane>,
    pub(super) hub: Server,
    binaries: PathBuf,
    pub(super) sandbox: Sandbox,
}

impl MixedFleet {
    pub(super) async fn new(sandbox: Sandbox, binaries: PathBuf) -> Self {
        let definitions = crds::agent();
        let start =
            |name| ControlPlane::start(sandbox.process_group(), name, &definitions, Controllers::Workloads);
        let planes = try_join_all([KUBE, GRPC].map(start)).await.unwrap();
        for plane in &planes {
            let namespaces = [AGENT_NAMESPACE, ADDON_NAMESPACE]
                .map(|namespace| cluster_scoped("v1", "Namespace", namespace, json!({})));
            plane.apply(namespaces).await.unwrap();
        }
        Self { planes, hub: Server(Rest::of(sandbox.hub())), binaries, sandbox }
    }

    pub(super) fn plane(&self, cluster: &str) -> &ControlPlane {
        &self.planes[usize::from(cluster == GRPC)]
    }

    pub(super) fn cluster(&self, name: &str) -> Server {
        Server(Rest::of(self.plane(name)))
    }

    /// One of Open Cluster Management's programs, like `work agent`, as the administrator of `home`.
    pub(super) fn upstream(&self, name: &str, command: &str, home: &ControlPlane) -> ProcessSpec {
        let (program, subcommand) = command.split_once(' ').unwrap();
        let process_group = self.sandbox.process_group();
        let is_hub = home.name() == self.sandbox.hub().name();
        (process_group.program(&format!("ocm-{name}"), self.binaries.join(program)).args([subcommand]))
            .args((program != "server").then_some("--disable-leader-election"))
            .flag("--kubeconfig", home.kubeconfig())
            .flag("--namespace", if is_hub { "default" } else { AGENT_NAMESPACE })
            .flag("--listen", process_group.reserve_address().unwrap().to_string())
            .env("TMPDIR", process_group.scratch())
    }

    pub(super) fn work_manager(&self, name: &str) -> ProcessSpec {
        let process_spec = self.upstream(name, "work manager", self.sandbox.hub());
        process_spec.args(["--feature-gates=ManifestWorkReplicaSet=true"])
    }

    pub(super) fn file(&self, name: &str, content: &str) -> PathBuf {
        let path = self.sandbox.process_group().scratch().join(name);
        std::fs::write(&path, content).map(|()| path).unwrap()
    }

    /// Grants join tokens the permissions that Open Cluster Management expects, with the manual's commands.
    pub(super) async fn widen_join_permissions(&self) {
        let manual = include_str!("../../docs/clusters.md").replace("\\\n", "");
        let commands = manual.lines().filter(|line| line.starts_with("kubectl create clusterrole"));
        for command in commands.map(|line| line.replace("open-cluster-management-hub", SYSTEM_NAMESPACE)) {
            self.sandbox.hub().kubectl(command.split_whitespace().skip(1)).await.unwrap();
        }
    }

    /// The flags with which either product's agent asks to join, through `broker` for [`GRPC`].
    pub(super) async fn with_join_flags(
        &self,
        agent: ProcessSpec,
        name: &str,
        broker: (SocketAddr, &Path),
    ) -> ProcessSpec {
        let bootstrap_account =
            self.sandbox.hub().service_account(SYSTEM_NAMESPACE, BOOTSTRAP_ACCOUNT).await.unwrap();
        let agent = (agent.args(["--spoke-cluster-name", name, "--agent-id", name]))
            .flag("--bootstrap-kubeconfig", bootstrap_account.kubeconfig())
            .flag("--hub-kubeconfig-dir", self.credentials_dir(name));
        if name != GRPC {
            return agent;
        }
        let config = json!({"url": broker.0, "caFile": broker.1, "token": bootstrap_account.token()});
        (agent.args(["--registration-auth=grpc"]))
            .flag("--grpc-bootstrap-config", self.file("bootstrap.yaml", &config.to_string()))
            .flag("--grpc-config", self.credentials_dir(name).join("config.yaml"))
    }

    pub(super) fn credentials_dir(&self, cluster: &str) -> PathBuf {
        self.sandbox.process_group().scratch().join(format!("{cluster}-credentials"))
    }

    /// Has the lease renewed at once, and waits for that.
    pub(super) async fn renews_its_lease(&self, name: &str) {
        let home = json!({"metadata": {"namespace": name}});
        let lease = cluster_scoped("coordination.k8s.io/v1", "Lease", "managed-cluster-lease", home);
        let renewed = self.hub.get(&lease).await["spec"]["renewTime"].take();
        self.hub.merge(&managed_cluster(name), json!({"spec": {"leaseDurationSeconds": 59}})).await;
        self.hub.until(&lease, |live| live["spec"]["renewTime"] != renewed).await;
    }

    /// Also puts the cluster in the sandbox's cluster set, with the label `cluster`.
    pub(super) async fn until_available(&self, name: &str) {
        let cluster = managed_cluster(name);
        let is_good = |live: &Value| {
            is_condition_true(live, "ManagedClusterConditionAvailable") && live["spec"]["taints"][0].is_null()
        };
        let joined = self.hub.until(&cluster, is_good).await;
        assert!(joined["status"]["version"]["kubernetes"].is_string());
        self.hub.merge(&cluster, json!({"metadata": {"labels": labels(name)}})).await;
    }

    /// Starts Mosquitto without TLS and adds the cluster [`MQTT`], which never registers.
    /// Also returns the path of the driver's configuration.
    pub(super) async fn mosquitto(&self) -> (Process, PathBuf) {
        let process_group = self.sandbox.process_group();
        let address = self.sandbox.process_group().reserve_address().unwrap();
        let settings = format!("listener {} 127.0.0.1\nallow_anonymous true\nuser root\n", address.port());
        let process_spec = process_group.program("mosquitto", Tool::Mosquitto.find().await.unwrap());
        let process_spec =
            process_spec.flag("-c", self.file("mosquitto.conf", &settings)).listening_on(address);
        let topics = json!({
            "sourceEvents": "sources/mwrsctrl/clusters/+/sourceevents",
            "agentEvents": "sources/mwrsctrl/clusters/+/agentevents",
            "sourceBroadcast": "sources/+/sourcebroadcast",
        });
        self.hub.create(&cluster_scoped("v1", "Namespace", MQTT, json!({}))).await;
        let cluster = with(&managed_cluster(MQTT), json!({"metadata": {"labels": labels(MQTT)}, "spec": {}}));
        self.hub.create(&cluster).await;
        self.hub.set_status(&cluster, joined_status(true)).await;
        let config = json!({"brokerHost": address, "topics": topics});
        (process_spec.start().await.unwrap(), self.file("mqtt.yaml", &config.to_string()))
    }

    /// Two versions reach the clusters one after the other, each only once the last has passed. Then they go.
    pub(super) async fn rolls_out(&self, name: &str, clusters: &[&str]) {
        let map = |version: &str| config_map(name, version);
        let passed = "has(object.metadata.annotations) && 'passed' in object.metadata.annotations \
                      && object.metadata.annotations.passed == object.data.value";
        let rule =
            json!({"type": "CEL", "condition": "Progressing", "celExpressions": [format!("!({passed})")]});
        let template = |version| {
            let gated = configured(&[&map(version)], &json!({"conditionRules": [rule]}));
            let template = with(&gated, json!({"workload": {"manifests": [map(version)]}}));
            json!({"spec": {"manifestWorkTemplate": template}})
        };
        let selector =
            json!({"matchExpressions": [{"key": "cluster", "operator": "In", "values": clusters}]});
        let spec = json!({
            "predicates": [{"requiredClusterSelector": {"labelSelector": selector}}],
            "tolerations": [{"operator": "Exists"}],
        });
        let at_home = json!({"metadata": {"namespace": "default"}});
        let placement =
            cluster_scoped(&format!("{CLUSTER_GROUP}/v1beta1"), "Placement", name, at_home.clone());
        self.hub.create(&with(&placement, json!({"spec": spec}))).await;
        self.hub.until(&placement, |live| live["status"]["numberOfSelectedClusters"] == clusters.len()).await;
        let strategy = json!({"type": "Progressive", "progressive": {"maxConcurrency": 1}});
        let replica_set =
            cluster_scoped(&format!("{WORK_API}alpha1"), "ManifestWorkReplicaSet", name, at_home);
        let replica_set = with(
            &replica_set,
            json!({"spec": {"placementRefs": [{"name": name, "rolloutStrategy": strategy}]}}),
        );
        self.hub.create(&with(&replica_set, template("1"))).await;

        for version in ["1", "2"] {
            self.hub.merge(&replica_set, template(version)).await;
            let mut waiting = clusters.to_vec();
            while !waiting.is_empty() {
                let reached = eventually(async || {
                    let mut reached = Vec::new();
                    for &cluster in &waiting {
                        let live = self.cluster(cluster).get(&map(version)).await;
                        reached.extend((live["data"]["value"] == version).then_some(cluster));
                    }
                    ensure!(
                        !reached.is_empty(),
                        "version {version} of {name} has reached none of {waiting:?}"
                    );
                    Ok(reached)
                })
                .await;
                assert_eq!(reached.len(), 1, "{reached:?} got version {version} at once");
                let mark = json!({"metadata": {"annotations": {"passed": version}}});
                self.cluster(reached[0]).merge(&map(version), mark).await;
                waiting.retain(|cluster| *cluster != reached[0]);
            }
            let is_done = |live: &Value| live["status"]["summary"]["available"] == clusters.len();
            self.hub
                .until(&replica_set, |live| is_done(live) && is_condition_true(live, "PlacementRolledOut"))
                .await;
        }
        self.hub.delete(&replica_set).await;
        for cluster in clusters {
            self.cluster(cluster).until(&map(""), Value::is_null).await;
        }
        self.hub.until(&replica_set, Value::is_null).await;
    }

    /// An add-on becomes available on both clusters with a certificate for the hub, and is removed again.
    pub(super) async fn runs_an_add_on(&self) {
        let workload =
            with(&deployment("probe", "probe:1"), json!({"metadata": {"namespace": ADDON_NAMESPACE}}));
        let template = json!({"spec": {
            "addonName": "probe",
            "agentSpec": {"workload": {"manifests": [workload]}},
            "registration": [{"type": "KubeClient"}],
        }});
        let definition = json!({
            "metadata": {"annotations": {"addon.open-cluster-management.io/lifecycle": "addon-manager"}},
            "spec": {"supportedConfigs": [
                {"group": "addon.open-cluster-management.io", "resource": "addontemplates",
                 "defaultConfig": {"name": "probe"}},
            ]},
        });
        self.hub.create(&cluster_scoped(ADDON_API, "AddOnTemplate", "probe", template)).await;
        self.hub.create(&cluster_scoped(ADDON_API, "ClusterManagementAddOn", "probe", definition)).await;
        let secret = cluster_scoped(
            "v1",
            "Secret",
            "probe-hub-kubeconfig",
            json!({"metadata": {"namespace": ADDON_NAMESPACE}}),
        );
        for name in [KUBE, GRPC] {
            let body = json!({"metadata": {"namespace": name}, "spec": {}});
            let addon = cluster_scoped(ADDON_API, "ManagedClusterAddOn", "probe", body);
            let cluster = self.cluster(name);
            self.hub.create(&addon).await;
            // The Secret shows the certificate. Upstream's agent drops its condition on that after a conflict.
            self.hub.until(&addon, |live| is_condition_true(live, "Available")).await;
            cluster.until(&secret, |live| live["data"]["tls.crt"].is_string()).await;
            assert!(!cluster.get(&workload).await.is_null());
            self.hub.delete(&addon).await;
            cluster.until(&workload, Value::is_null).await;
            cluster.until(&secret, Value::is_null).await;
        }
    }
}

/// Shows the end of each process's log if the test fails.
pub(super) struct LogsOnFailure(pub(super) Vec<Process>);

impl Drop for LogsOnFailure {
    fn drop(&mut self) {
        for process in self.0.iter().filter(|_| std::thread::panicking()) {
            let log = process.log();
            let lines: Vec<_> =
                log.lines().filter(|line| !line.contains("requestheader-client-ca-file")).collect();
            println!("{}:\n{}", process.name(), lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

pub(super) async fn until_exists(file: &Path) {
    eventually(async || file.exists().then_some(()).with_context(|| format!("no {}", file.display()))).await;
}

fn labels(cluster: &str) -> Value {
    json!({format!("{CLUSTER_GROUP}/clusterset"): "sandbox", "cluster": cluster})
}
