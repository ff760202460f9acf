//! `windrose dev scale`, as a user runs it beside a detached sandbox.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Machine;
use crate::support::{BINARY, eventually};

pub(super) async fn every_component_is_scaled_from_outside(machine: &Machine) {
    for count in [3, 0, 1] {
        scale(machine, "fanout", count).await;
    }
    let cluster = json!({"apiVersion": "cluster.open-cluster-management.io/v1", "kind": "ManagedCluster",
                         "metadata": {"name": "x"}});
    fs::write(machine.process_group.scratch().join("cluster.json"), cluster.to_string()).unwrap();
    let admit = "kubectl create --dry-run=server -f cluster.json";
    the_address_leads_to_a_new_replica(machine, "gateway", r#""$WINDROSE" get clusters"#).await;
    the_address_leads_to_a_new_replica(machine, "webhook", admit).await;
    an_operator_is_started(machine).await;
    shell(machine, admit).unwrap();

    let absent = machine.dev("absent", &["scale", "broker", "2"]);
    assert!(!absent.exited().await.success() && absent.log().contains("runs no broker"), "{}", absent.log());

    let control = machine.dir.join("control");
    let mut access: Value = serde_json::from_slice(&fs::read(&control).unwrap()).unwrap();
    access["secret"] = "wrong".into();
    fs::write(control, access.to_string()).unwrap();
    let refused = machine.dev("refused", &["scale", "fanout", "2"]);
    assert!(!refused.exited().await.success());
    assert!(refused.log().contains("not this sandbox's secret"), "{}", refused.log());
}

/// The first replica is killed, so only another can answer `call`.
async fn the_address_leads_to_a_new_replica(machine: &Machine, component: &str, call: &str) {
    let first = &scale(machine, component, 2).await[0];
    shell(machine, &format!("kill -s KILL {}", first.pid)).unwrap();
    eventually(async || shell(machine, call)).await;
    let rows = scale(machine, component, 2).await;
    assert_ne!(rows[0].pid, first.pid);
    // Restarting the replica has reset its count of calls.
    eventually(async || {
        shell(machine, call)?;
        ensure!(scale(machine, component, 2).await.iter().any(|row| row.load > 0), "no call is counted");
        Ok(())
    })
    .await;
    scale(machine, component, 1).await;
    eventually(async || shell(machine, call)).await;
}

async fn an_operator_is_started(machine: &Machine) {
    scale(machine, "operator", 2).await;
    shell(machine, concat!("kubectl apply -k '", env!("CARGO_MANIFEST_DIR"), "/../k8s/agent'")).unwrap();
    shell(machine, "kubectl wait --timeout=120s --for=condition=Applied klusterlet/klusterlet").unwrap();
    eventually(async || {
        ensure!(
            scale(machine, "operator", 2).await.iter().any(|row| row.load > 0),
            "no reconcile is counted"
        );
        Ok(())
    })
    .await;
    scale(machine, "operator", 0).await;
}

/// One replica in the table that `windrose dev scale` prints.
struct ReplicaRow {
    pid: u32,
    load: u64,
}

/// Checks that just the first `count` replicas run, and are shown as ready.
async fn scale(machine: &Machine, component: &str, count: usize) -> Vec<ReplicaRow> {
    let command =
        machine.dev(&format!("scale-{}", fastrand::u64(..)), &["scale", component, &count.to_string()]);
    assert!(command.exited().await.success(), "{}", command.log());
    let log = command.log();
    let rows = log.lines().filter(|row| row.contains(" yes "));
    let rows: Vec<Vec<_>> = rows.map(|row| row.split_whitespace().collect()).collect();
    let names = [component.to_owned(), format!("{component}-2"), format!("{component}-3")];
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), names[..count], "{log}");
    let running = machine.processes();
    let running =
        running.iter().filter(|process| process.args[1..].starts_with(&["serve".into(), component.into()]));
    assert_eq!(running.count(), count);
    rows.iter()
        .map(|row| ReplicaRow { pid: row[1].parse().unwrap(), load: row[3].parse().unwrap() })
        .collect()
}

/// Runs a line with the sandbox's `env`, and with kubectl as the hub's administrator.
fn shell(machine: &Machine, line: &str) -> Result<()> {
    let output = Command::new("/bin/sh")
        .args(["-c", &format!(r#". "$0/env" && {line}"#)])
        .arg(&machine.dir)
        .current_dir(machine.process_group.scratch())
        .env_clear()
        .envs([("HOME", machine.process_group.scratch()), ("PATH", &machine.tools)])
        .env("KUBECONFIG", machine.dir.join("hub.kubeconfig"))
        .env("WINDROSE", BINARY)
        .output()?;
    ensure!(output.status.success(), "`{line}` failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
