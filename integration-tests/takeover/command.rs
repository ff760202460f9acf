//! `windrose migrate`, and the manual's way back, as their user runs them.

use std::collections::BTreeSet;
use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use windrose_sandbox::Tool;

use super::fleet::{FleetCluster, OCM};

const MANUAL: &str = include_str!("../../docs/migrate.md");

fn migrate(cluster: &FleetCluster) -> Command {
    let mut command = Command::new(crate::support::BINARY);
    command.args(["migrate", cluster.kind.short_name(), "--image=own:1", "--timeout=3m", "--kubeconfig"]);
    command.arg(cluster.plane.kubeconfig()).stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

pub(super) async fn a_dry_run_writes_nothing(cluster: &FleetCluster) {
    let dry = migrate(cluster).args(["--dry-run", "--yes"]).output().await.unwrap();
    let printed = String::from_utf8_lossy(&dry.stdout);
    assert!(dry.status.success() && printed.contains("1. Stop OCM's operator"), "{dry:?}");
    let replica_sets =
        cluster.rest.list("/apis/work.open-cluster-management.io/v1alpha1/manifestworkreplicasets").await;
    for replica_set in replica_sets.into_iter().flatten() {
        let [namespace, name] =
            ["namespace", "name"].map(|field| replica_set["metadata"][field].as_str().unwrap());
        assert!(printed.contains(&format!("\n  {namespace}/{name}\n")), "{printed}");
    }
    let unconfirmed = migrate(cluster).output().await.unwrap();
    assert!(String::from_utf8_lossy(&unconfirmed.stderr).contains("give --yes"), "{unconfirmed:?}");
    let operators = cluster.rest.list(&format!("/apis/apps/v1/namespaces/{OCM}/deployments")).await.unwrap();
    assert_eq!(operators[0]["metadata"]["generation"], 1);
    cluster
        .rest
        .ensure_absent(&format!("/api/v1/namespaces/{}", cluster.kind.operator_name()))
        .await
        .unwrap();
}

/// Kills the command at the first write, wait or finished step that is not among the `seen`, and returns
/// that line. `None` once the command has come to its end.
pub(super) async fn interrupt(cluster: &FleetCluster, seen: &mut BTreeSet<String>) -> Option<String> {
    let mut child = migrate(cluster).arg("--yes").spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut is_past_plan = false;
    while let Some(line) = lines.next_line().await.unwrap() {
        if line.starts_with("Windrose runs the ") {
            assert!(child.wait().await.unwrap().success());
            return None;
        }
        if is_past_plan && seen.insert(line.clone()) {
            child.kill().await.unwrap();
            return Some(line);
        }
        is_past_plan |= line.contains("Never delete it");
    }
    panic!("the command has failed on {} ({:?})", cluster.plane.name(), child.wait().await);
}

pub(super) async fn run_through(cluster: &FleetCluster) {
    let output = migrate(cluster).arg("--yes").output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

pub(super) async fn go_back(cluster: &FleetCluster) {
    let section = MANUAL.split("## The way back").nth(1).unwrap();
    let mut scripts = section.split("```sh").skip(1).map(|block| block.split("```").next().unwrap());
    let script = scripts.find(|script| script.contains(&cluster.kind.operator_name())).unwrap();
    let kubectl = Tool::Kubectl.find().await.unwrap();
    let kubeconfig = cluster.plane.kubeconfig();
    let mut shell = Command::new("/bin/sh");
    shell.args(["-exc", script]).env_clear().env("PATH", kubectl.parent().unwrap());
    shell.env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", kubeconfig.with_extension("cache"));
    let output = shell.kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
