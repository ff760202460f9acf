//! Agents that stall or restart, and brokers that lag or die.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;
use windrose_sandbox::{Process, TcpProxy, Traffic};

use super::until_logged;
use crate::agent::case::{Case, requests};
use crate::agent::drivers::Driver;
use crate::agent::objects::{configured, uid, with};
use crate::support::condition;

const EVICT_AT_ONCE: &str = "--appliedmanifestwork-eviction-grace-period=0s";
const WRITES: [&str; 4] = ["POST", "PUT", "PATCH", "DELETE"];

/// One address in front of several replicas, like a Service. A connection goes to the first that accepts it.
struct Balancer {
    address: SocketAddr,
    replicas: Arc<Mutex<Vec<SocketAddr>>>,
    _task: AbortOnDropHandle<()>,
}

impl Balancer {
    async fn new(replicas: &[SocketAddr]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let replicas = Arc::new(Mutex::new(replicas.to_vec()));
        let known = replicas.clone();
        let task = tokio::spawn(async move {
            while let Ok((mut agent, _)) = listener.accept().await {
                let candidates = known.lock().clone();
                if let Ok(mut replica) = TcpStream::connect(&candidates[..]).await {
                    tokio::spawn(
                        async move { tokio::io::copy_bidirectional(&mut agent, &mut replica).await },
                    );
                }
            }
        });
        Self { address, replicas, _task: AbortOnDropHandle::new(task) }
    }
}

async fn replica(case: &Case) -> (SocketAddr, Process) {
    let address = case.world.process_group.reserve_address().unwrap();
    (address, case.world.brokers.replica(address, case.world.broker.kubeconfig()).start().await.unwrap())
}

pub(super) fn unready() -> Value {
    json!({"conditions": [{"type": "Ready", "status": "False"}]})
}

#[tokio::test]
async fn a_stalled_agent_delays_no_other_and_skips_to_the_latest() {
    let stalled = Case::new(Driver::Grpc, "stalled").await;
    let (lively, _agent) = Case::start(Driver::Grpc, "lively").await;
    let (link, route) = stalled.proxy();
    let agent = stalled.without_leader_election(&route).start().await.unwrap();
    let work = stalled.applied(&[&stalled.map("a", "0")], json!({})).await;
    let other = lively.applied(&[&lively.map("a", "0")], json!({})).await;

    link.set_traffic(Traffic::Stalled);
    // Several times what HTTP/2 lets the broker send unanswered.
    let padding = json!({"data": {"padding": "x".repeat(400_000)}});
    for round in (1..=16).map(|number| number.to_string()) {
        work.set_manifests(&[&with(&stalled.map("a", &round), padding.clone())]).await;
        other.apply(&[&lively.map("a", &round)]).await;
    }
    assert_eq!([stalled.value("a").await, lively.value("a").await], ["0", "16"]);
    link.set_traffic(Traffic::Flowing);
    work.until("Applied", "True").await;
    assert_eq!(stalled.value("a").await, "16");
    assert!(requests(&agent, &["PUT"]).await < 16);
}

/// The hub's copy of the status is wiped, as a source that keeps none would have it.
#[tokio::test]
async fn a_restarted_agent_does_not_run_a_completed_job_again() {
    for driver in [Driver::Grpc, Driver::Mqtt] {
        let (case, agent) = Case::start(driver, "once").await;
        let job = with(&case.job("job"), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
        let rules = json!({"conditionRules": [{"type": "WellKnownConditions", "condition": "Complete"}]});
        let work = case.applied(&[&job], configured(&[&job], &rules)).await;
        work.until("Complete", "True").await;
        work.until("Available", "False").await;
        agent.kill();
        case.hub.set_status(&work.object, Value::Null).await;
        // Once the broker has seen this change, it has also seen the wiped status.
        work.set(json!({"deleteOption": {"propagationPolicy": "Foreground"}})).await;
        agent.restart().await.unwrap();
        work.until("Complete", "True").await;
        assert_eq!((requests(&agent, &["POST"]).await, case.cluster.get(&job).await), (0, Value::Null));
    }
}

#[tokio::test]
async fn a_broker_that_is_starting_or_stale_has_nothing_deleted() {
    let case = Case::new(Driver::Grpc, "stale").await;
    let process_group = &case.world.process_group;
    let (fresh_address, fresh) = replica(&case).await;
    let link = TcpProxy::to(process_group, case.world.hub.address()).unwrap();
    let address = process_group.reserve_address().unwrap();
    link.set_traffic(Traffic::Cut);
    let stale =
        case.world.brokers.replica(address, &link.kubeconfig(&case.world.broker).unwrap()).spawn().unwrap();
    until_logged(&stale, &["cannot watch"]).await;
    assert!(TcpStream::connect(address).await.is_err(), "it takes agents before it knows their works");
    link.set_traffic(Traffic::Flowing);
    stale.ready().await.unwrap();

    let front = Balancer::new(&[address]).await;
    let agent = case
        .without_leader_election(&case.driver_config_for(front.address))
        .args([EVICT_AT_ONCE])
        .start()
        .await
        .unwrap();
    let a = case.map("a", "1");
    let b = case.map("b", "1");
    let c = case.map("c", "1");
    let grown = case.applied(&[&a], json!({})).await;
    // From here on, one replica knows neither the new work nor the new manifest.
    link.set_traffic(Traffic::Cut);
    *front.replicas.lock() = vec![fresh_address, address];
    agent.restart().await.unwrap();
    grown.apply(&[&a, &b]).await;
    let new = case.applied(&[&c], json!({})).await;
    let state = async || {
        (
            futures::future::join_all([&a, &b, &c].map(|manifest| case.cluster.get(manifest))).await,
            case.applied_works().await,
        )
    };
    let before = state().await;

    agent.kill();
    fresh.kill();
    let agent = case
        .without_leader_election(&case.driver_config_for(front.address))
        .args([EVICT_AT_ONCE])
        .spawn()
        .unwrap();
    until_logged(&stale, &["holding back events", "cannot review a caller"]).await;
    assert_eq!(state().await, before);
    link.set_traffic(Traffic::Flowing);
    for work in [grown, new] {
        work.bump_generation().await;
    }
    assert_eq!((state().await, requests(&agent, &["DELETE"]).await), (before, 0));
}

#[tokio::test]
async fn the_agents_of_a_killed_replica_move_apart_and_lose_no_status() {
    let cases = [Case::new(Driver::Grpc, "moving-1").await, Case::new(Driver::Grpc, "moving-2").await];
    let (address, doomed) = replica(&cases[0]).await;
    let front = Balancer::new(&[address, cases[0].server()]).await;
    let mut fleet = Vec::new();
    for case in &cases {
        let agent =
            case.without_leader_election(&case.driver_config_for(front.address)).start().await.unwrap();
        fleet.push((case, agent, case.applied(&[&case.widget("w")], json!({})).await));
    }
    assert_eq!(doomed.metric("windrose_broker_streams", &[]).await.unwrap(), 2.0);

    // What the agents report now is taken by a replica that never stores it.
    doomed.pause().unwrap();
    let mut written = Vec::new();
    for (case, agent, _) in &fleet {
        written.push(requests(agent, &WRITES).await);
        case.cluster.set_status(&case.widget("w"), unready()).await;
    }
    doomed.kill();
    let mut pauses = Vec::new();
    for ((case, agent, work), written) in fleet.iter().zip(written) {
        work.until_not_ready().await;
        assert_eq!(requests(agent, &WRITES).await, written, "the work was applied again");
        work.apply(&[&case.map("a", "1")]).await;
        let line = until_logged(agent, &["trying again in"]).await;
        pauses.push(line.split_once("trying again in").unwrap().1.to_owned());
    }
    assert_ne!(pauses[0], pauses[1]);
}

#[tokio::test]
async fn over_mqtt_both_sides_catch_up_when_the_hub_or_mosquitto_returns() {
    let case = Case::new(Driver::Mqtt, "returning").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let mosquitto = brokers.mosquitto(address).await.unwrap();
    let hub =
        brokers.replica(case.world.process_group.reserve_address().unwrap(), case.world.broker.kubeconfig());
    let hub = hub.args(["--work-driver=mqtt", "--disable-leader-election"]);
    let hub = hub.flag("--work-driver-config", brokers.mqtt_config(address, "hub")).start().await.unwrap();
    let _agent = case
        .without_leader_election(&case.driver_config_for(address))
        .args([EVICT_AT_ONCE])
        .start()
        .await
        .unwrap();

    for (name, part) in [("hub", &hub), ("mosquitto", &mosquitto)] {
        let widget = case.widget(name);
        let map = case.map(name, "1");
        let kept = case.applied(&[&widget], json!({})).await;
        let deleted = case.applied(&[&map], json!({})).await;
        let before = case.cluster.get(&widget).await;
        part.kill();
        case.cluster.set_status(&widget, unready()).await;
        case.hub.delete(&deleted.object).await;
        let created = case.work(&[&case.map(&format!("new-{name}"), "1")], json!({})).await;
        assert!(!condition(&case.hub.get(&kept.object).await, "Progressing").contains("it is not ready"));
        part.restart().await.unwrap();
        kept.until_not_ready().await;
        deleted.until_matches(Value::is_null).await;
        created.until("Applied", "True").await;
        assert_eq!((uid(&case.cluster.get(&widget).await), &*case.value(name).await), (uid(&before), ""));
    }
}
