//! What real charts need of a cluster whose pods are simulated.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Controllers, ProcessGroup};

use crate::support::eventually;

struct Cluster(ControlPlane);

impl Cluster {
    async fn kubectl(&self, line: &str) -> String {
        self.0.kubectl(line.split(' ')).await.unwrap()
    }

    async fn get(&self, what: &str, path: &str) -> String {
        self.kubectl(&format!("get {what} -o jsonpath={{{path}}}")).await
    }

    async fn wait_for_field(&self, what: &str, path: &str, expected: &str) {
        eventually(async || {
            let found = self.get(&format!("{what} --ignore-not-found"), path).await;
            ensure!(found == expected, "{what}: {path} is {found:?}, not {expected:?}");
            Ok(())
        })
        .await;
    }

    async fn apply(&self, objects: impl IntoIterator<Item = Value>) {
        self.0.apply(objects).await.unwrap();
    }
}

fn object(api_version: &str, kind: &str, name: &str, mut fields: Value) -> Value {
    fields["apiVersion"] = api_version.into();
    fields["kind"] = kind.into();
    fields["metadata"]["name"] = name.into();
    fields
}

fn pod(name: &str, image: &str, mut spec: Value) -> Value {
    spec["containers"] = json!([{"name": "app", "image": image, "securityContext": {"privileged": true}}]);
    object("v1", "Pod", name, json!({"spec": spec}))
}

fn claim(name: &str, class: Option<&str>) -> Value {
    let mut spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    if let Some(class) = class {
        spec["storageClassName"] = class.into();
    }
    object("v1", "PersistentVolumeClaim", name, json!({"spec": spec}))
}

fn consumer(claim: &str) -> Value {
    pod(claim, "app:1", json!({"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]}))
}

#[tokio::test]
async fn a_simulated_cluster_has_what_charts_need() {
    let process_group = ProcessGroup::new().unwrap();
    let plane = ControlPlane::start(&process_group, "one", &[], Controllers::WorkloadsWithoutWebhooks).await;
    let cluster = Cluster(plane.unwrap());
    cluster.wait_for_field("node/simulated", ".status.conditions[0].status", "True").await;
    pods_are_scheduled_or_say_why_not(&cluster).await;
    claims_are_bound_and_released(&cluster).await;
    a_service_without_a_process_blocks_nothing(&cluster).await;
}

async fn pods_are_scheduled_or_say_why_not(cluster: &Cluster) {
    let on_linux =
        json!({"nodeSelector": {"kubernetes.io/os": "linux"}, "priorityClassName": "system-node-critical"});
    let labels = json!({"app": "daemon"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", "app:1", on_linux)["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    cluster
        .apply([
            object("apps/v1", "DaemonSet", "daemon", json!({"spec": spec})),
            pod("picky", "app:1", json!({"nodeSelector": {"disk": "fast"}})),
            pod("missing", "app:missing", json!({})),
        ])
        .await;
    cluster.wait_for_field("daemonset/daemon", ".status.numberAvailable", "1").await;
    cluster.kubectl("set image daemonset/daemon app=app:2").await;
    cluster.kubectl("rollout status --timeout=120s daemonset/daemon").await;
    cluster
        .wait_for_field(
            "pod/missing",
            ".status.containerStatuses[0].state.waiting.reason",
            "ImagePullBackOff",
        )
        .await;

    let message = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector.";
    cluster.wait_for_field("pod/picky", ".status.conditions[0].message", message).await;
    cluster.kubectl("label node simulated disk=fast").await;
    cluster.wait_for_field("pod/picky", ".status.phase", "Running").await;
}

async fn claims_are_bound_and_released(cluster: &Cluster) {
    let class = |name, fields| object("storage.k8s.io/v1", "StorageClass", name, fields);
    cluster
        .apply([
            class(
                "lazy",
                json!({"provisioner": "sandbox.windrose.dev", "volumeBindingMode": "WaitForFirstConsumer"}),
            ),
            class("foreign", json!({"provisioner": "example.com/disk"})),
            claim("lazy", Some("lazy")),
            claim("foreign", Some("foreign")),
            consumer("foreign"),
            consumer("plain"),
            claim("plain", None),
        ])
        .await;
    cluster.wait_for_field("pod/plain", ".status.phase", "Running").await;
    cluster.wait_for_field("pod/foreign", ".status.conditions[0].reason", "Unschedulable").await;
    let phases = cluster.get("pvc plain lazy foreign", ".items[*].status.phase").await;
    assert_eq!(phases, "Bound Pending Pending");
    cluster.apply([consumer("lazy")]).await;
    cluster.wait_for_field("pod/lazy", ".status.phase", "Running").await;

    cluster.kubectl("delete pvc plain lazy foreign --wait=false").await;
    cluster.wait_for_field("pvc", ".items[*].metadata.name", "lazy plain").await;
    cluster.kubectl("delete pods plain lazy --timeout=120s").await;
    cluster.wait_for_field("pvc,pv", ".items[*].metadata.name", "").await;
}

async fn a_service_without_a_process_blocks_nothing(cluster: &Cluster) {
    let service = json!({"namespace": "chart", "name": "absent"});
    let webhooks = json!({"webhooks": [{
        "name": "check.example.com",
        "clientConfig": {"service": service},
        "rules": [{"apiGroups": [""], "apiVersions": ["*"], "resources": ["*"], "operations": ["*"]}],
        "failurePolicy": "Fail",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }]});
    let api = json!({"spec": {
        "group": "metrics.example.com", "version": "v1", "service": service, "insecureSkipTLSVerify": true,
        "groupPriorityMinimum": 100, "versionPriority": 100,
    }});
    let version = |name| json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": {"type": "object"}}});
    let definition = json!({"spec": {
        "group": "example.com", "scope": "Cluster", "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [version("v1"), version("v2")],
        "conversion": {"strategy": "Webhook",
                       "webhook": {"clientConfig": {"service": service}, "conversionReviewVersions": ["v1"]}},
    }});
    let admission = "admissionregistration.k8s.io/v1";
    cluster
        .apply([
            object(admission, "ValidatingWebhookConfiguration", "chart", webhooks.clone()),
            object(admission, "MutatingWebhookConfiguration", "chart", webhooks),
            object("apiextensions.k8s.io/v1", "CustomResourceDefinition", "widgets.example.com", definition),
            object("apiregistration.k8s.io/v1", "APIService", "v1.metrics.example.com", api),
        ])
        .await;
    cluster
        .wait_for_field("apiservice/v1.metrics.example.com", ".status.conditions[0].status", "False")
        .await;
    for line in [
        "create namespace chart",
        "-n chart create service loadbalancer web --tcp=80",
        "-n chart run web --image=app:1",
        "-n chart wait --timeout=120s --for=condition=Ready pod/web",
        "delete namespace chart --timeout=120s",
    ] {
        cluster.kubectl(line).await;
    }
    assert_eq!(cluster.get("pods,services -n chart", ".items[*].metadata.name").await, "");

    // A call that cannot be skipped ends at the closed proxy, before any name is resolved.
    let refusal = cluster.0.apply([object("example.com/v2", "Widget", "a", json!({}))]).await.unwrap_err();
    assert!(format!("{refusal:#}").contains("proxyconnect tcp: dial tcp 127.0.0.1:"), "{refusal:#}");
}
