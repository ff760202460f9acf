//! The hub as a CloudEvents source that connects to a third party's server.

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tokio::time::timeout;
use windrose_cloudevents::DataType;
use windrose_cloudevents::resync::{KnownVersion, SpecResync};
use windrose_cloudevents::work::{Delivery, WorkPresence};
use windrose_sandbox::{ProcessSpec, SYSTEM_NAMESPACE};

use super::faults::unready;
use super::relay::Relay;
use super::{agent_of, client, until_logged};
use crate::agent::case::{Case, requests};
use crate::agent::drivers::Driver;
use crate::agent::objects::uid;
use crate::support::{BINARY, WAIT_TIMEOUT, eventually};

/// `sesame`, as Mosquitto stores it.
const PASSWORD_HASH: &str = "$6$d2luZHJvc2VzYWx0$lgkc3D3pv96+0+yXwBwsAUbwgoRKZY1\
                             cI5iGcm7s6/E8qK8Ope55wKGrw02zVC2dmEZj8Il0yEtKb7whTK3SKg==";

/// A replica with no certificate, which only dials.
pub(super) fn source(case: &Case, name: &str, driver: &str, config: &str) -> ProcessSpec {
    let process_spec =
        case.world.process_group.windrose(&format!("{}-{name}", case.name), BINARY, ["serve", "broker"]);
    (process_spec.unwrap().flag("--kubeconfig", case.world.broker.kubeconfig()))
        .args(["--namespace", SYSTEM_NAMESPACE, "--work-driver", driver])
        .flag("--work-driver-config", case.world.brokers.file(config))
}

#[tokio::test]
async fn behind_a_grpc_server_one_replica_publishes_and_the_next_catches_up() {
    let case = Case::new(Driver::Grpc, "relayed").await;
    let relay = Relay::start();
    let config = format!("url: {}", relay.address);
    let route = case.world.brokers.file(&config);
    let one_source = async || {
        eventually(async || {
            ensure!(relay.sources() == ["mwrsctrl"], "{:?}", relay.sources());
            Ok(())
        })
        .await;
    };
    // The agent connects first, and has no work to report on.
    let agent = case.without_leader_election(&route).start().await.unwrap();
    let first = source(&case, "first", "grpc", &config).start().await.unwrap();
    let widget = case.widget("w");
    let map = case.map("a", "1");
    let kept = case.applied(&[&widget], json!({})).await;
    let deleted = case.applied(&[&map], json!({})).await;
    let second = source(&case, "second", "grpc", &config).start().await.unwrap();
    one_source().await;

    // The relay takes what the agent reports now, and has nobody to give it to.
    let is_active = |log: String| log.rfind("publishing works") > log.rfind("leaving the dialling");
    let active = || [&first, &second].into_iter().find(|replica| is_active(replica.log()));
    eventually(async || active().context("the active replica is changing")).await.kill();
    case.cluster.set_status(&widget, unready()).await;
    case.hub.delete(&deleted.object).await;
    kept.until_not_ready().await;
    deleted.until_matches(Value::is_null).await;
    assert_eq!(case.value("a").await, "");

    let before = case.cluster.get(&widget).await;
    relay.hang_up();
    kept.apply(&[&widget, &case.map("b", "1")]).await;
    one_source().await;
    assert_eq!((case.cluster.get(&widget).await, requests(&agent, &["PUT"]).await), (before, 0));

    // Another agent lists the works of all its sources, and would drop one that is denied.
    agent.kill();
    let grpc = client(&route);
    let stored = case.hub.get(&kept.object).await;
    let mut events = grpc.subscribe(&agent_of(case.name), DataType::Works).await.unwrap();
    let known = ["of-another-source", uid(&stored)].map(|id| KnownVersion::new(id, 1)).into();
    let request = SpecResync { known, ..SpecResync::default() };
    grpc.publish(request.event(DataType::Works, "other", case.name)).await.unwrap();
    let answer = timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap();
    let Delivery { uid: sent, presence, .. } = Delivery::of(&answer).unwrap();
    assert_eq!((&*answer.source, &*sent, presence), ("mwrsctrl", uid(&stored), WorkPresence::Live));
}

#[tokio::test]
async fn over_mqtt_a_password_and_the_two_required_topics_are_enough() {
    let case = Case::new(Driver::Mqtt, "plain").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let passwords = brokers.file(&format!("hub:{PASSWORD_HASH}\n{}:{PASSWORD_HASH}\n", case.name));
    let admission = format!("password_file {}", passwords.display());
    let mosquitto = brokers.mosquitto_with(address, &admission);
    let mosquitto = mosquitto.await.unwrap();
    let config = |user: &str, password: &str, share: &str| {
        let topics = json!({
            "sourceEvents": "sources/mwrsctrl/clusters/+/sourceevents",
            "agentEvents": format!("{share}sources/mwrsctrl/clusters/+/agentevents"),
        });
        let ca = &brokers.serving.ca_file;
        json!({
            "brokerHost": address, "caFile": ca, "topics": topics,
            "username": user, "password": password,
        })
        .to_string()
    };
    let refused =
        case.without_leader_election(&brokers.file(&config(case.name, "guessed", ""))).spawn().unwrap();
    until_logged(&refused, &["NotAuthorized"]).await;
    assert!(!refused.log().contains("guessed"));
    refused.kill();

    // With no broadcast to announce the hub, the hub sends a request to each cluster that has a work.
    let _agent =
        case.without_leader_election(&brokers.file(&config(case.name, "sesame", ""))).start().await.unwrap();
    let hub = source(&case, "hub", "mqtt", &config("hub", "sesame", "$share/hubs/"));
    let hub = hub.args(["--disable-leader-election", "--cloudevents-client-id=work-controller-1"]);
    let hub = hub.start().await.unwrap();
    let work = case.applied(&[&case.widget("w")], json!({})).await;
    until_logged(&mosquitto, &[" as work-controller-1 "]).await;
    hub.kill();
    case.cluster.set_status(&case.widget("w"), unready()).await;
    hub.restart().await.unwrap();
    work.until_not_ready().await;

    for (driver, config, complaint) in [
        ("mqtt", config("hub", "", "").replace("mwrsctrl", "other"), "source id, mwrsctrl"),
        ("pubsub", String::new(), "Google Pub/Sub"),
    ] {
        let process = source(&case, driver, driver, &config).spawn().unwrap();
        assert!(!process.exited().await.success() && process.log().contains(complaint), "{}", process.log());
    }
}
