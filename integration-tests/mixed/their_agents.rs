//! Open Cluster Management's agents under Windrose's hub.

use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_api::cluster::{AVAILABLE_MESSAGE, TEAMS_FEATURE};
use windrose_api::work::{Executor, WorkDriver};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Options, ProcessSpec, SYSTEM_NAMESPACE, Sandbox};

use super::fleet::{GRPC, KUBE, LogsOnFailure, MQTT, MixedFleet, until_exists};
use crate::agent::objects::{WORK_API, cluster_scoped, configured, with};
use crate::broker::{is_condition_true, until_logged};
use crate::support::{BINARY, Cli, Fleet, Rest, config_map, eventually, joined_status, upstream};

fn work_agent(fleet: &MixedFleet, cluster: &str, driver: &str, config: &std::path::Path) -> ProcessSpec {
    (fleet.upstream(&format!("{cluster}-work"), "work agent", fleet.plane(cluster)))
        .args(["--spoke-cluster-name", cluster, "--agent-id", cluster, "--status-sync-interval=1s"])
        .args(["--workload-source-driver", driver, "--cloudevents-client-id", cluster])
        .flag("--workload-source-config", config)
}

#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn they_join_our_hub_and_carry_rollouts_and_an_add_on() {
    let binaries = upstream::binaries();
    let options = Options { clusters: 0, broker: true, ..Options::new(BINARY) };
    let fleet = &MixedFleet::new(Sandbox::start(&options, |_| {}).await.unwrap(), binaries).await;
    let sandbox = &fleet.sandbox;
    let mut running = LogsOnFailure(Vec::new());
    let brokers = sandbox.brokers().unwrap();
    // The broker shows an agent its own cluster's objects only, so a plain join token is enough for gRPC.
    for (name, driver, file) in [(GRPC, "grpc", "config.yaml"), (KUBE, "kube", "kubeconfig")] {
        if name == KUBE {
            fleet.widen_join_permissions().await;
        }
        let agent = fleet.upstream(&format!("{name}-registration"), "registration agent", fleet.plane(name));
        let agent =
            fleet.with_join_flags(agent, name, (brokers.load_balancer().address(), brokers.ca_file())).await;
        running.0.push(agent.spawn().unwrap());
        eventually(async || {
            let said =
                Cli(sandbox).run(&format!("cluster accept {name}"), "").await.map_err(anyhow::Error::msg)?;
            anyhow::ensure!(said.contains("windrose-bootstrap"), "it has approved no request: {said}");
            Ok(())
        })
        .await;
        fleet.until_available(name).await;
        until_exists(&fleet.credentials_dir(name).join(file)).await;
        running
            .0
            .push(work_agent(fleet, name, driver, &fleet.credentials_dir(name).join(file)).spawn().unwrap());
    }
    fleet.rolls_out("as-works", &[KUBE, GRPC]).await;
    fleet.runs_an_add_on().await;
    fleet.renews_its_lease(GRPC).await;

    let (_mosquitto, config) = fleet.mosquitto().await;
    let account = sandbox
        .hub()
        .install_identity(&ServiceIdentity::of_service(HubService::Broker, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    let source = (sandbox.process_group().windrose("source", BINARY, ["serve", "broker"]).unwrap())
        .args(["--work-driver=mqtt", "--namespace", SYSTEM_NAMESPACE])
        .flag("--work-driver-config", &config)
        .flag("--kubeconfig", account.kubeconfig());
    running.0.push(source.start().await.unwrap());
    let spec = json!({"workload": {"manifests": [config_map("single", "1")]}});
    let work = cluster_scoped(
        WORK_API,
        "ManifestWork",
        "single",
        json!({"metadata": {"namespace": MQTT}, "spec": spec}),
    );
    fleet.hub.create(&work).await;
    until_logged(running.0.last().unwrap(), &["publishing works"]).await;
    running.0.push(work_agent(fleet, MQTT, "mqtt", &config).spawn().unwrap());
    fleet.hub.until(&work, |live| is_condition_true(live, "Available")).await;
    fleet.hub.delete(&work).await;
    fleet.hub.until(&work, Value::is_null).await;

    sandbox.set_work_driver(WorkDriver::Broker).await.unwrap();
    fleet.rolls_out("directly", &[GRPC, MQTT]).await;
}

/// The hub cannot tell that only the work agent was replaced, so the cluster still gets the team's works.
#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn their_work_agent_reads_nothing_for_a_team() {
    let binaries = upstream::binaries();
    let options = Options { clusters: 0, ..Options::new(BINARY) };
    let fleet = &MixedFleet::new(Sandbox::start(&options, |_| {}).await.unwrap(), binaries).await;
    let hub = fleet.sandbox.hub();
    let cluster = Fleet::new(hub, "shop", 1).await.cluster(1);
    let member =
        cluster_scoped("cluster.open-cluster-management.io/v1", "ManagedCluster", &cluster, json!({}));
    let mut status = joined_status(true);
    status["conditions"].as_array_mut().unwrap().iter_mut().for_each(|condition| {
        condition["message"] = AVAILABLE_MESSAGE.into();
    });
    fleet.hub.set_status(&member, with(&status, json!({"agentFeatures": [TEAMS_FEATURE]}))).await;

    let foreign = config_map("foreign", "not-for-the-team");
    fleet.cluster(KUBE).create(&foreign).await;
    let rules = json!({
        "updateStrategy": {"type": "ReadOnly"},
        "feedbackRules": [{"type": "JSONPaths", "jsonPaths": [{"name": "data", "path": ".data.*"}]}],
        "conditionRules": [{"type": "CEL", "condition": "Read", "celExpressions": ["true"],
            "messageExpression": "object.data.map(key, object.data[key])[0]"}],
    });
    let workload = json!({"workload": {"manifests": [foreign]}, "executor": Executor::of_team("shop")});
    let spec = json!({"placementRefs": [{"name": "all"}],
        "manifestWorkTemplate": with(&configured(&[&foreign], &rules), workload)});
    let body = json!({"metadata": {"namespace": "shop"}, "spec": spec});
    let rollout = "work.open-cluster-management.io/v1alpha1";
    fleet.hub.create(&cluster_scoped(rollout, "ManifestWorkReplicaSet", "reader", body)).await;

    let _running =
        LogsOnFailure(vec![work_agent(fleet, &cluster, "kube", hub.kubeconfig()).spawn().unwrap()]);
    let works = format!("/apis/{WORK_API}/namespaces/{cluster}/manifestworks");
    let status = eventually(async || {
        let status = json!(Rest::of(hub).list(&works).await?)[0]["status"].to_string();
        anyhow::ensure!(status.contains("StatusFeedbackSynced"), "{status}");
        Ok(status)
    })
    .await;
    assert!(!status.contains("not-for-the-team"), "{status}");
}
