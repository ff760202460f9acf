//! Writes the fixtures.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tokio::process::Command;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{ControlPlane, Sandbox};

use super::fixture::{self, Placeholders};
use super::scenario::Scenario;
use super::{list, release_binary, run, start_release, text};

const ON_HUB: [&str; 4] = [
    "managedclusters,managedclustersets,managedclustersetbindings,placements,placementdecisions --all-namespaces",
    "manifestworkreplicasets,manifestworks --all-namespaces",
    "controllerrevisions,configmaps --namespace=windrose-system",
    "namespaces,clusterroles,clusterrolebindings,rolebindings --all-namespaces",
];
const ON_CLUSTERS: [&str; 3] = [
    "appliedmanifestworks,configmaps,secrets,serviceaccounts",
    "deployments,replicasets,statefulsets,controllerrevisions,jobs,pods",
    "secrets --namespace=windrose-system",
];

#[tokio::test]
#[ignore = "it overwrites the fixtures"]
async fn record() {
    // A run of all ignored tests must leave the fixtures alone.
    assert!(std::env::var_os("WINDROSE_WRITE_FIXTURES").is_some(), "set WINDROSE_WRITE_FIXTURES to record");
    let release = release_binary();
    tokio::join!(record_under(&release, WorkDriver::Kube), record_under(&release, WorkDriver::Broker));
}

async fn record_under(release: &Path, driver: WorkDriver) {
    let sandbox = start_release(release, driver).await;
    let scenario = Scenario { sandbox: &sandbox, clusters: sandbox.clusters() };
    scenario.roll_out_with(release).await;
    if driver == WorkDriver::Kube {
        record_contexts(release, &sandbox).await;
        let command = scenario.cli(release, "cluster token").await;
        write(&fixture::path("join-token"), &format!("{}\n", command.split_whitespace().last().unwrap()));
    }
    record_objects(&sandbox, driver, sandbox.hub(), &ON_HUB).await;
    for cluster in sandbox.clusters() {
        record_objects(&sandbox, driver, cluster, &ON_CLUSTERS).await;
    }
}

async fn record_objects(sandbox: &Sandbox, driver: WorkDriver, plane: &ControlPlane, queries: &[&str]) {
    let placeholders = Placeholders::of(sandbox);
    let mut lines = String::new();
    for query in queries {
        for mut object in list(plane, query).await.into_iter().filter(|object| !is_preinstalled(object)) {
            // etcd does not store it either.
            object["metadata"].as_object_mut().unwrap().remove("resourceVersion");
            lines += &format!("{}\n", placeholders.insert(object));
        }
    }
    write(&fixture::objects_path(driver, plane.name()), &lines);
}

/// Whether only Kubernetes or the sandbox has written a namespace or an RBAC object.
fn is_preinstalled(object: &Value) -> bool {
    let mut entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    let is_release = |entry: &Value| {
        let manager = text(entry, "/manager");
        manager.starts_with("windrose") && !manager.starts_with("windrose-sandbox")
    };
    (object["kind"] == "Namespace" || text(object, "/apiVersion").starts_with("rbac."))
        && !entries.any(is_release)
}

/// One context for each kind of credential.
async fn record_contexts(release: &Path, sandbox: &Sandbox) {
    let file = sandbox.process_group().scratch().join("contexts.json");
    let kubeconfig = sandbox.hub().kubeconfig().to_str().unwrap();
    let logins: [(&str, &[&str]); 3] = [
        ("token", &["--token", sandbox.token()]),
        ("kubeconfig", &["--kubeconfig", kubeconfig, "--namespace", "shop"]),
        ("account", &["--kubeconfig", kubeconfig, "--service-account", "windrose-system/sandbox-user"]),
    ];
    for (name, flags) in logins {
        let mut login = Command::new(release);
        login.env_clear().env("WINDROSE_CONFIG", &file).args(["login", "--context", name]).args(flags);
        login.args(["--server", &sandbox.gateway_address().to_string(), "--ca"]).arg(sandbox.ca_file());
        run(&mut login).await;
    }
    let contexts = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
    write(&fixture::path("contexts.json"), &format!("{:#}\n", Placeholders::of(sandbox).insert(contexts)));
}

fn write(path: &Path, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}
