//! What stays true when components die. These cases run one after another on a sandbox of their own.

use anyhow::ensure;
use serde_json::json;
use tonic::Code;
use windrose_api::HubService;
use windrose_proto::v1;
use windrose_sandbox::{Options, Sandbox};

use crate::support::{BINARY, Cli, FAILED, Fleet, Grpc, HEALTHY, Rest, eventually};

#[tokio::test]
async fn the_hub_outlives_the_death_of_each_part() {
    let sandbox = Sandbox::start(&Options { clusters: 1, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    a_dead_service_is_named_and_the_others_answer(&sandbox).await;
    kills_during_a_fan_out_leave_one_work_on_each_cluster(&sandbox).await;
    a_restart_neither_forgets_a_concurrency_slot_nor_leaks_a_work(&sandbox).await;
    another_replica_keeps_a_gate_an_abort_and_a_blocked_removal(&sandbox).await;
    changes_flow_again_after_an_outage_of_the_api_server_and_of_jaeger(&sandbox).await;
    for name in ["gateway", "placement", "fanout", "status", "cluster1-agent"] {
        assert!(sandbox.process(name).unwrap().stop().await.unwrap().success(), "{name}");
    }
}

async fn a_dead_service_is_named_and_the_others_answer(sandbox: &Sandbox) {
    let grpc = Grpc::of(sandbox);
    let cli = Cli(sandbox);
    let fanout = sandbox.process("fanout").unwrap();
    let request = grpc.request(v1::WatchRolloutsRequest::default());
    let mut open = grpc.rollouts().watch_rollouts(request).await.unwrap().into_inner();
    open.message().await.unwrap();
    fanout.kill();
    let cut = open.message().await.unwrap_err();
    let refused = grpc.rollouts().list_rollouts(grpc.request(Default::default())).await.unwrap_err();
    for status in [cut, refused] {
        assert_eq!(status.code(), Code::Unavailable);
        assert!(status.message().starts_with("the fanout service is unavailable"), "{status}");
    }
    cli.ok("get placements").await;
    cli.ok("get works").await;
    fanout.restart().await.unwrap();
    cli.ok("get rollouts").await;
}

async fn kills_during_a_fan_out_leave_one_work_on_each_cluster(sandbox: &Sandbox) {
    let fleet = Fleet::new(sandbox.hub(), "crash", 150).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    for mark in [1, 50, 100, 150] {
        eventually(async || {
            ensure!(rollout.works().await?.len() >= mark, "fewer than {mark} works");
            Ok(())
        })
        .await;
        let services = ["fanout", "placement", "status"].map(|name| sandbox.process(name).unwrap().restart());
        futures::future::try_join_all(services).await.unwrap();
    }
    rollout.change(2).await;
    let mut clusters: Vec<_> = (1..=150).map(|number| number.to_string()).collect();
    clusters.sort();
    rollout
        .reaches(&clusters.iter().map(|cluster| format!("{cluster}:v2")).collect::<Vec<_>>().join(" "))
        .await;
}

async fn a_restart_neither_forgets_a_concurrency_slot_nor_leaks_a_work(sandbox: &Sandbox) {
    let fleet = Fleet::new(sandbox.hub(), "slots", 3).await;
    let fanout = sandbox.process("fanout").unwrap();
    let strategy = json!({"type": "Progressive", "progressive": {"maxConcurrency": 1}});
    let rollout = fleet.roll_out("app", json!([{"name": "all", "rolloutStrategy": strategy}])).await;
    rollout.reaches("1:v1").await;
    fanout.kill();
    rollout.report(1, HEALTHY).await;
    fanout.restart().await.unwrap();
    rollout.reaches("1:v1 2:v1").await;

    // The replica set is removed by force while nothing can clean up after it.
    fanout.kill();
    fleet.hub.merge(&rollout.path, json!({"metadata": {"finalizers": null}})).await;
    fleet.hub.delete(&rollout.path).await;
    fanout.restart().await.unwrap();
    rollout.stays_at("1:v1 2:v1").await;

    // A missing replica set deletes nothing. The next one of that name adopts the works, and deletes them.
    let successor = fleet.roll_out("app", json!([{"name": "all"}])).await;
    successor.reaches("1:v1 2:v1 3:v1").await;
    fleet.hub.delete(&successor.path).await;
    successor.reaches("").await;
}

async fn another_replica_keeps_a_gate_an_abort_and_a_blocked_removal(sandbox: &Sandbox) {
    let fleet = Fleet::new(sandbox.hub(), "heirs", 3).await;
    let cli = Cli(sandbox);
    sandbox.scale(HubService::Fanout, 2).await.unwrap();
    let replicas = ["fanout", "fanout-2"].map(|name| sandbox.process(name).unwrap());
    replicas[1].stop().await.unwrap();
    // The successor is a new process, and then the only replica.
    let hand_over_to = async |successor: usize| {
        replicas[successor].restart().await.unwrap();
        replicas[1 - successor].stop().await.unwrap();
        eventually(async || cli.run("get rollouts", "").await.map_err(anyhow::Error::msg)).await;
    };
    let by_one = json!({"decisionStrategy": {"groupStrategy": {"clustersPerDecisionGroup": 1}}});
    fleet.place("grouped", by_one).await;
    let gates = json!([{"name": "go", "after": {"groupIndex": 0}, "approval": true}]);
    let strategy = json!({"type": "ProgressivePerGroup", "failureStrategy": "AbortAll", "gates": gates});
    let rollout = fleet.roll_out("app", json!([{"name": "grouped", "rolloutStrategy": strategy}])).await;
    rollout.reaches("1:v1").await;
    rollout.report(1, HEALTHY).await;
    rollout.until_rolled_out_contains("gate go is shut").await;

    hand_over_to(1).await;
    cli.ok("rollout pause app -n heirs").await;
    rollout.until_rolled_out_contains("False Paused").await;
    cli.ok("rollout resume app -n heirs").await;
    rollout.until_rolled_out_contains("gate go is shut").await;
    assert_eq!(rollout.versions().await.unwrap(), "1:v1");
    cli.ok("rollout approve app -n heirs").await;
    for (number, spread) in [(2, "1:v1 2:v1"), (3, "1:v1 2:v1 3:v1")] {
        rollout.reaches(spread).await;
        rollout.report(number, HEALTHY).await;
    }
    rollout.until_rolled_out_contains("True Complete").await;
    rollout.change(2).await;
    rollout.reaches("1:v2 2:v1 3:v1").await;
    rollout.report(1, FAILED).await;
    rollout.until_rolled_out_contains("False Aborted").await;

    hand_over_to(0).await;
    fleet.join(4).await;
    rollout.reaches("1:v1 2:v1 3:v1 4:v1").await;
    fleet.hub.merge(&rollout.path, json!({"spec": {"failover": {"maxRemovals": 0}}})).await;
    let blocked_removal = async |earlier: &str| {
        let replica_set = fleet.hub.get(&rollout.path).await?;
        let gate = replica_set["status"]["removal"]["gate"].as_str().filter(|&gate| gate != earlier);
        gate.map(str::to_owned).ok_or_else(|| anyhow::anyhow!("no new removal is blocked"))
    };
    fleet.leave(4).await;
    let first = eventually(async || blocked_removal("").await).await;

    hand_over_to(1).await;
    fleet.leave(3).await;
    eventually(async || blocked_removal(&first).await).await;
    assert_eq!(rollout.versions().await.unwrap(), "1:v1 2:v1 3:v1 4:v1");
    cli.ok("rollout approve app -n heirs").await;
    rollout.reaches("1:v1 2:v1").await;
    hand_over_to(0).await;
}

async fn changes_flow_again_after_an_outage_of_the_api_server_and_of_jaeger(sandbox: &Sandbox) {
    let cli = Cli(sandbox);
    let hub = sandbox.hub().api_server();
    sandbox.jaeger().process().kill();
    hub.kill();
    assert!(cli.run("get rollouts", "").await.unwrap_err().contains("cannot reach the hub's API server"));
    hub.restart().await.unwrap();
    eventually(async || cli.run("apply -f examples/hello.yaml", "").await.map_err(anyhow::Error::msg)).await;
    eventually(async || cli.run("rollout status hello --timeout 1m", "").await.map_err(anyhow::Error::msg))
        .await;
    Rest::of(&sandbox.clusters()[0]).get("/api/v1/namespaces/hello/services/hello").await.unwrap();
}
