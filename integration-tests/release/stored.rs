//! Restores the fixtures into real control planes, and starts today's services and agents on them.

use std::fs;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::process::Command;
use windrose_api::crds;
use windrose_api::work::WorkDriver;
use windrose_certs::{Certificate, CertificateAuthority, JoinToken, PrivateKey};
use windrose_sandbox::{ControlPlane, Controllers, Options, SYSTEM_NAMESPACE, Sandbox};

use super::fixture::{self, Placeholders};
use super::scenario::Scenario;
use super::snapshot::UNMIGRATED;
use super::{list, run, text};
use crate::support::{BINARY, Rest, eventually};

#[tokio::test]
async fn manifest_works_open_whole_and_start_no_rollout() {
    open_whole_and_start_no_rollout(WorkDriver::Kube).await;
}

#[tokio::test]
async fn shards_open_whole_and_start_no_rollout() {
    open_whole_and_start_no_rollout(WorkDriver::Broker).await;
}

#[tokio::test]
async fn each_context_reaches_its_hub_and_survives_an_edit() {
    let sandbox = crate::support::sandbox().await;
    let recorded = serde_json::from_slice(&fs::read(fixture::path("contexts.json")).unwrap()).unwrap();
    let mut contexts = Placeholders::of(sandbox).expand(recorded);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("contexts.json");
    fs::write(&file, contexts.to_string()).unwrap();
    let windrose = async |args: &[&str]| {
        run(Command::new(BINARY).env_clear().env("WINDROSE_CONFIG", &file).args(args)).await
    };

    for name in ["account", "kubeconfig", "token"] {
        assert!(windrose(&["get", "cluster", "cluster1", "--context", name]).await.contains("cluster1"));
    }
    windrose(&["context", "use", "token"]).await;
    contexts["current"] = json!("token");
    let saved: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    assert_contains(&saved, &contexts, "contexts.json");
}

#[test]
fn a_join_token_opens_whole() {
    let token = fs::read_to_string(fixture::path("join-token")).unwrap();
    let payload = BASE64_URL_SAFE_NO_PAD.decode(token.trim().strip_prefix("windrose1.").unwrap()).unwrap();
    let parsed: JoinToken = token.parse().unwrap();
    assert_contains(&json!(parsed), &serde_json::from_slice(&payload).unwrap(), "the join token");
}

async fn open_whole_and_start_no_rollout(work_driver: WorkDriver) {
    let options = Options { clusters: 0, work_driver, ..Options::new(BINARY) };
    let sandbox = Sandbox::start(&options, |_| {}).await.unwrap();
    let start_cluster = async |name| {
        ControlPlane::start(sandbox.process_group(), name, &crds::agent(), Controllers::Workloads)
            .await
            .unwrap()
    };
    let clusters = join_all(["cluster1", "cluster2"].map(start_cluster)).await;
    let agents = join_all(clusters.iter().map(|cluster| sandbox.agent(cluster.name(), cluster, None))).await;

    for stopped in join_all(sandbox.processes().map(|service| service.stop())).await {
        stopped.unwrap();
    }
    for plane in clusters.iter().chain([sandbox.hub()]) {
        restore(&sandbox, work_driver, plane).await;
    }
    let scenario = Scenario { sandbox: &sandbox, clusters: &clusters };
    let before = scenario.snapshot().await;
    scenario.edit_probes().await;

    sandbox.upgrade_hub(BINARY.as_ref()).await.unwrap();
    let _agents = join_all(agents.into_iter().map(async |agent| agent.unwrap().start().await.unwrap())).await;
    scenario.wait_for_agents().await;
    scenario.wait_for_hub().await;
    for query in UNMIGRATED {
        eventually(async || {
            anyhow::ensure!(list(sandbox.hub(), query).await.is_empty(), "there are still {query}");
            Ok(())
        })
        .await;
    }
    before.assert_same(&scenario.snapshot().await, |_| false);
    scenario.continue_rollouts(&before).await;
}

/// Writes to etcd, since an API server would give each object a new uid, generation and `managedFields`.
async fn restore(sandbox: &Sandbox, driver: WorkDriver, plane: &ControlPlane) {
    let placeholders = Placeholders::of(sandbox);
    let store = sandbox.process_group().etcd_client().await.unwrap();
    let api = Rest::of(plane);
    // Kubernetes' own controllers must not see an owner without its dependents, or the reverse.
    let controllers = plane.controller_manager().unwrap();
    controllers.kill();
    for line in fs::read_to_string(fixture::objects_path(driver, plane.name())).unwrap().lines() {
        let mut object = placeholders.expand(serde_json::from_str(line).unwrap());
        if object["kind"] == "Secret" && object["metadata"]["namespace"] == SYSTEM_NAMESPACE {
            reissue_certificate(sandbox, driver, &mut object);
        }
        let location = Location::of(&object);
        let key = format!("/{}/registry/{}", plane.name(), location.etcd_key);
        store.put(&key, object.to_string().into_bytes()).await.unwrap();
        // An API server drops the fields that today's CRDs lack.
        assert_contains(&eventually(async || api.get(&location.path).await).await, &object, &location.path);
    }
    controllers.restart().await.unwrap();
}

/// Has this hub's CA sign the recorded key and subject. The CA that signed the recorded certificate is gone.
fn reissue_certificate(sandbox: &Sandbox, driver: WorkDriver, secret: &mut Value) {
    let entry = |pointer| BASE64_STANDARD.decode(text(secret, pointer)).unwrap();
    let subject = Certificate::parse(&entry("/data/tls.crt")).unwrap().subject;
    let request = PrivateKey::parse(&entry("/data/tls.key")).unwrap().request(&subject, &[]).unwrap();
    let signer = if driver == WorkDriver::Kube { "hub-clients" } else { "broker-signer" };
    let read = |extension| {
        fs::read(sandbox.process_group().scratch().join(signer).with_extension(extension)).unwrap()
    };
    let ca = CertificateAuthority::parse(&read("crt"), &read("key")).unwrap();
    let issued = ca.issue_for(request.as_bytes(), &[], Timestamp::now(), SignedDuration::from_hours(24));
    secret["data"]["tls.crt"] = BASE64_STANDARD.encode(issued.unwrap()).into();
}

/// Where an object is served, and where it is stored.
struct Location {
    path: String,
    etcd_key: String,
}

impl Location {
    fn of(object: &Value) -> Self {
        let version = text(object, "/apiVersion");
        let plural = format!("{}s", text(object, "/kind").to_lowercase());
        let name = text(object, "/metadata/name");
        let root = if version == "v1" { "/api" } else { "/apis" };
        // Only the keys of custom resources begin with their group.
        let prefix = match version.split_once('/') {
            Some((group, _)) if group.ends_with(".open-cluster-management.io") => format!("{group}/{plural}"),
            _ => plural.clone(),
        };
        match object["metadata"]["namespace"].as_str() {
            Some(namespace) => Self {
                path: format!("{root}/{version}/namespaces/{namespace}/{plural}/{name}"),
                etcd_key: format!("{prefix}/{namespace}/{name}"),
            },
            None => Self {
                path: format!("{root}/{version}/{plural}/{name}"),
                etcd_key: format!("{prefix}/{name}"),
            },
        }
    }
}

/// Every field of `recorded` is in `opened`, which may have more.
#[track_caller]
fn assert_contains(opened: &Value, recorded: &Value, at: &str) {
    match (opened, recorded) {
        (Value::Object(_), Value::Object(fields)) => {
            for (name, field) in fields {
                assert_contains(&opened[name], field, &format!("{at} .{name}"));
            }
        }
        (Value::Array(opened), Value::Array(items)) if opened.len() == items.len() => {
            for (index, item) in items.iter().enumerate() {
                assert_contains(&opened[index], item, &format!("{at}[{index}]"));
            }
        }
        _ => assert_eq!(opened, recorded, "{at}"),
    }
}
