//! Open Cluster Management's agents under Windrose's hub.

use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_api::work::WorkDriver;
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Options, ProcessSpec, SYSTEM_NAMESPACE, Sandbox};

use super::fleet::{GRPC, KUBE, LogsOnFailure, MQTT, MixedFleet, until_exists};
use crate::agent::objects::{WORK_API, cluster_scoped};
use crate::broker::{is_condition_true, until_logged};
use crate::support::{BINARY, Cli, config_map, eventually, upstream};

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
