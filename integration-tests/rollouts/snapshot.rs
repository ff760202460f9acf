//! The whole hub goes back to an older etcd snapshot. The cluster has an etcd of its own.

use anyhow::{Context, anyhow, ensure};
use serde_json::Value;
use tokio::process::Command;
use windrose_api::crds;
use windrose_api::work::WorkDriver;
use windrose_proto::v1::DeleteRolloutRequest;
use windrose_sandbox::{ControlPlane, Controllers, Options, ProcessGroup, Sandbox};

use crate::support::snapshot::Snapshot;
use crate::support::{BINARY, Cli, Grpc, Rest, config_map, eventually};

#[tokio::test]
async fn the_services_carry_on_from_an_older_snapshot_under_the_driver_kube() {
    restore_a_snapshot(WorkDriver::Kube).await;
}

#[tokio::test]
async fn the_services_carry_on_from_an_older_snapshot_under_the_driver_broker() {
    restore_a_snapshot(WorkDriver::Broker).await;
}

async fn restore_a_snapshot(work_driver: WorkDriver) {
    let options = Options { clusters: 0, work_driver, ..Options::new(BINARY) };
    let sandbox = &Sandbox::start(&options, |_| {}).await.unwrap();
    let process_group = ProcessGroup::new().unwrap();
    let cluster =
        ControlPlane::start(&process_group, "edge", &crds::agent(), Controllers::None).await.unwrap();
    let _agent = sandbox.agent("edge", &cluster, None).await.unwrap().spawn().unwrap();
    let run =
        async |args: &str, input: &str| Cli(sandbox).run(args, input).await.map_err(|said| anyhow!(said));
    eventually(async || {
        run("cluster accept edge", "").await?;
        let row = run("get cluster edge --no-headers", "").await?;
        ensure!(row.contains("Available"), "{row}");
        Ok(())
    })
    .await;
    Cli(sandbox).ok("cluster label edge cluster.open-cluster-management.io/clusterset=sandbox").await;
    let deploy = async |app: &str, objects: &[(&str, &str)]| {
        let files: String =
            objects.iter().map(|(name, value)| format!("{}\n", config_map(name, value))).collect();
        eventually(async || run(&format!("deploy {app} -f - --timeout 1m"), &files).await).await;
    };
    let api = Rest::of(&cluster);
    let get = async |name: &str| api.get(&format!("/api/v1/namespaces/default/configmaps/{name}")).await;
    let uids = async || {
        let objects = [get("old").await, get("added").await, get("late").await];
        objects.map(|object| object.map_or(Value::Null, |mut object| object["metadata"]["uid"].take()))
    };

    deploy("shop", &[("old", "1")]).await;
    let snapshot = Snapshot::take(sandbox.process_group(), sandbox.hub()).await;
    for value in ["2", "3", "4"] {
        deploy("shop", &[("old", value), ("added", value)]).await;
    }
    deploy("late", &[("late", "1")]).await;
    let [old, added, late] = uids().await;

    snapshot.restore().await;
    eventually(async || {
        ensure!(get("old").await?["data"]["value"] == "1", "the snapshot's version is not back");
        let status = run("status", "").await?;
        let (_, orphans) = status.split_once("Orphans").context(status.clone())?;
        ensure!(orphans.contains("late-") && status.contains("default/added is not pruned"), "{status}");
        Ok(())
    })
    .await;
    assert_eq!(uids().await, [old.clone(), added, late.clone()]);
    eventually(async || {
        let said = run("deploy shop -f - --dry-run -o json", &config_map("old", "5").to_string()).await?;
        ensure!(said.contains("default/added is not pruned"), "{said}");
        Ok(())
    })
    .await;

    let deletion = DeleteRolloutRequest {
        namespace: "default".into(),
        name: "shop".into(),
        validate_only: true,
        ..Default::default()
    };
    let grpc = Grpc::of(sandbox);
    let removal = grpc.rollouts().delete_rollout(grpc.request(deletion)).await.unwrap().into_inner().removal;
    assert!(removal.unwrap().unlisted_message.contains("default/added"));

    deploy("shop", &[("old", "5")]).await;
    assert_eq!(get("old").await.unwrap()["data"]["value"], "5");
    eventually(async || api.ensure_absent("/api/v1/namespaces/default/configmaps/added").await).await;
    deploy("late", &[("late", "2")]).await;
    assert_eq!(uids().await, [old, Value::Null, late]);

    let crd = "manifestworks.work.open-cluster-management.io";
    sandbox.hub().kubectl(["delete", "crd", crd]).await.unwrap();
    eventually(async || {
        let said = Command::new(BINARY).arg("doctor").envs(sandbox.env()).output().await?.stdout;
        let said = String::from_utf8(said)?;
        ensure!(said.contains("works cannot be read: the hub lacks the CRD"), "{said}");
        Ok(())
    })
    .await;
}
