//! The operators, each with no more permissions than `k8s/` gives it.
//!
//! No pod runs here. Where a test needs one, it starts a process from the pod's template.

mod agent_operator;
mod agents;
mod api;
mod broker;
mod delivery;
mod failures;
mod hosted;
mod hub;
mod joining;
mod migration;
mod no_signer;
mod removal;

use std::path::Path;

use anyhow::ensure;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Process, ProcessGroup, ProcessSpec, TcpProxy};

use crate::support::{BINARY, Rest, condition, eventually};

const MANAGERS: &str = "/apis/operator.open-cluster-management.io/v1/clustermanagers";
pub(crate) const KLUSTERLETS: &str = "/apis/operator.open-cluster-management.io/v1/klusterlets";
pub(crate) const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const K8S: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../k8s");

/// Applies the operator's manifests, and runs it as their account.
pub(crate) async fn start_operator(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    side: &str,
    flags: &[&str],
) -> Process {
    prepare_operator(process_group, plane, side, flags).await.start().await.unwrap()
}

pub(crate) async fn prepare_operator(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    side: &str,
    flags: &[&str],
) -> ProcessSpec {
    prepare_operator_behind(None, process_group, plane, side, flags).await
}

pub(crate) async fn prepare_operator_behind(
    link: Option<&TcpProxy>,
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    side: &str,
    flags: &[&str],
) -> ProcessSpec {
    let name = format!("windrose-{side}-operator");
    let address = process_group.reserve_address().unwrap();
    plane.kubectl(["apply", "-k", &format!("{K8S}/{side}/operator")]).await.unwrap();
    let credentials = plane.service_account(&name, &name).await.unwrap();
    let kubeconfig =
        link.map_or(credentials.kubeconfig().to_owned(), |proxy| proxy.kubeconfig(&credentials).unwrap());
    let label = format!("{name}-{}", address.port());
    let args = ["serve", "operator", "--installs", side];
    process_group
        .windrose(&label, Path::new(BINARY), args)
        .unwrap()
        .args(["--image=own:1", "--enable-sync-labels", "--kube-api-qps=1000", "--namespace", &name])
        .args(flags)
        .flag("--kubeconfig", kubeconfig)
        .flag("--listen", address.to_string())
}

/// The API server's reason for refusing this change of a spec.
async fn refusal(plane: &ControlPlane, resource: &str, spec: Value) -> String {
    let patch = json!({"spec": spec}).to_string();
    plane.kubectl(["patch", resource, "--type=merge", "-p", &patch]).await.unwrap_err().to_string()
}

/// Checks that a namespace is not being deleted, and that no installation or cluster claims it.
async fn assert_namespace_released(rest: &Rest, name: &str) {
    let metadata = rest.get(&format!("/api/v1/namespaces/{name}")).await.unwrap()["metadata"].take();
    let labels = metadata["labels"].to_string();
    let is_claimed =
        ["windrose-operator", "klusterlet", "cluster-name"].iter().any(|label| labels.contains(label));
    assert!(metadata["deletionTimestamp"].is_null() && !is_claimed, "{metadata}");
}

/// Runs the command on the cluster. Returns whether it succeeded, and all that it printed.
async fn windrose(plane: &ControlPlane, args: &str) -> (bool, String) {
    let mut command = tokio::process::Command::new(BINARY);
    command.args(args.split(' ')).arg("--kubeconfig").arg(plane.kubeconfig());
    let output = command.stdin(std::process::Stdio::null()).kill_on_drop(true).output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Waits until the object's condition contains this text, and returns the object.
async fn wait_for_condition(rest: &Rest, path: &str, r#type: &str, text: &str) -> Value {
    eventually(async || {
        let object = rest.get(path).await?;
        ensure!(condition(&object, r#type).contains(text), "{type} is not {text:?}: {}", object["status"]);
        Ok(object)
    })
    .await
}

pub(crate) async fn wait_for_object(rest: &Rest, path: &str, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(async || {
        let object = rest.get(path).await?;
        ensure!(holds(&object), "{path} is {}", object["metadata"]);
        Ok(object)
    })
    .await
}

pub(crate) async fn wait_until_gone(rest: &Rest, path: &str) {
    eventually(async || rest.ensure_absent(path).await).await;
}

fn deployment(namespace: &str, name: &str) -> String {
    format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}")
}

fn secret(namespace: &str, name: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/secrets/{name}")
}

pub(crate) fn installation(kind: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": "operator.open-cluster-management.io/v1", "kind": kind,
           "metadata": {"name": name}, "spec": spec})
}

/// An empty shard of direct delivery.
fn shard(namespace: &str, kind: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": format!("windrose-{kind}-0"),
                          "labels": {"windrose.dev/page": kind}});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
}

/// A namespace that refuses any pod which is not `restricted`.
async fn restricted_namespace(plane: &ControlPlane, name: &str) {
    let metadata = json!({"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    plane.apply([json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})]).await.unwrap();
}

pub(crate) async fn put_secret(plane: &ControlPlane, namespace: &str, name: &str, key: &str, value: &str) {
    let metadata = json!({"namespace": namespace, "name": name});
    plane
        .apply([
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {key: value}}),
        ])
        .await
        .unwrap();
}

async fn put_tls_profile(rest: &Rest, namespace: &str) {
    let suites = "TLS_AES_128_GCM_SHA256, TLS_AES_256_GCM_SHA384";
    let data = json!({"minTLSVersion": "VersionTLS13", "cipherSuites": suites});
    let profile = json!({"metadata": {"name": "ocm-tls-profile"}, "data": data});
    rest.create(&format!("/api/v1/namespaces/{namespace}/configmaps"), profile).await;
}

fn kubeconfig_of(plane: &ControlPlane) -> String {
    std::fs::read_to_string(plane.kubeconfig()).unwrap()
}

async fn secret_entries(rest: &Rest, path: &str) -> Vec<(String, Vec<u8>)> {
    let secret: Secret = serde_json::from_value(rest.get(path).await.unwrap()).unwrap();
    secret.data.unwrap().into_iter().map(|(key, value)| (key, value.0)).collect()
}

/// A Deployment's container as a process: its own flags, with its volumes as files, and no listener yet.
async fn as_process(process_group: &ProcessGroup, rest: &Rest, namespace: &str, name: &str) -> ProcessSpec {
    let pod = rest.get(&deployment(namespace, name)).await.unwrap()["spec"]["template"]["spec"].take();
    let container = &pod["containers"][0];
    let root = process_group.scratch().join(name);
    let moved = |text: &str| {
        ["/var/run/", "/spoke/"].iter().fold(text.to_owned(), |text, prefix| {
            text.replace(prefix, &format!("{}{prefix}", root.display()))
        })
    };
    for (mount, volume) in
        container["volumeMounts"].as_array().unwrap().iter().zip(pod["volumes"].as_array().unwrap())
    {
        let folder = moved(mount["mountPath"].as_str().unwrap());
        std::fs::create_dir_all(&folder).unwrap();
        if let Some(source) = volume["secret"]["secretName"].as_str() {
            for (key, value) in secret_entries(rest, &secret(namespace, source)).await {
                let content =
                    str::from_utf8(&value).map_or_else(|_| value.clone(), |text| moved(text).into_bytes());
                std::fs::write(Path::new(&folder).join(key), content).unwrap();
            }
        } else if let (Some(source), None) =
            (volume["configMap"]["name"].as_str(), volume["configMap"]["optional"].as_bool())
        {
            let found =
                rest.get(&format!("/api/v1/namespaces/{namespace}/configmaps/{source}")).await.unwrap();
            for (key, value) in found["data"].as_object().unwrap() {
                std::fs::write(Path::new(&folder).join(key), value.as_str().unwrap()).unwrap();
            }
        }
    }
    let args = container["args"].as_array().unwrap().iter().map(|arg| moved(arg.as_str().unwrap()));
    let args: Vec<_> = args.filter(|arg| !arg.contains("listen=")).collect();
    let process_spec =
        process_group.windrose(name, Path::new(BINARY), args.iter().map(String::as_str)).unwrap();
    process_spec.flag("--namespace", namespace)
}
