//! An MQTT broker that drops events, or refuses large ones.

use std::path::PathBuf;

use serde_json::{Value, json};
use tokio::time::timeout;
use windrose_api::work::{ManifestWorkStatus, WorkDriver};
use windrose_cloudevents::resync::{SpecResync, StatusResync};
use windrose_cloudevents::work::{Delivery, StatusReport, status_hash};
use windrose_cloudevents::{Action, DataType, DriverConfig, Event, Inbox};
use windrose_sandbox::Process;

use super::dialling::source;
use super::faults::unready;
use super::{agent_of, until_logged};
use crate::agent::case::Case;
use crate::agent::drivers::Driver;
use crate::support::{WAIT_TIMEOUT, condition};

/// A Mosquitto of the test's own, and a hub that dials it.
struct Link {
    mosquitto: Process,
    hub: Process,
    agent_config: PathBuf,
}

impl Link {
    async fn start(case: &Case, settings: &str) -> Self {
        let brokers = &case.world.brokers;
        let address = case.world.process_group.reserve_address().unwrap();
        let settings = format!("allow_anonymous true\n{settings}");
        let mosquitto = brokers.mosquitto_with(address, &settings).await.unwrap();
        let config = std::fs::read_to_string(brokers.mqtt_config(address, "hub")).unwrap();
        let hub = source(case, "hub", "mqtt", &config).args(["--disable-leader-election"]);
        let hub = hub.start().await.unwrap();
        until_logged(&hub, &["publishing works"]).await;
        Self { mosquitto, hub, agent_config: brokers.mqtt_config(address, case.name) }
    }

    async fn agent(&self, case: &Case) -> Process {
        case.without_leader_election(&self.agent_config).start().await.unwrap()
    }

    async fn until_dropped_for(&self, client: &str) {
        until_logged(&self.mosquitto, &[&format!("being dropped for client {client}")]).await;
    }

    fn hub_connections(&self) -> usize {
        self.hub.log().matches("publishing works").count()
    }
}

/// Mosquitto holds 10 events for a client, in place of 1,020.
const SHORT_QUEUE: &str = "max_inflight_messages 2\nmax_queued_messages 8";

#[tokio::test]
async fn what_mosquitto_drops_for_a_paused_agent_still_arrives() {
    let case = Case::new(Driver::Mqtt, "paused-agent").await;
    let link = Link::start(&case, SHORT_QUEUE).await;
    let agent = link.agent(&case).await;
    let changed = case.applied(&[&case.map("changed", "1")], json!({})).await;
    let deleted = case.applied(&[&case.map("deleted", "1")], json!({})).await;

    agent.pause().unwrap();
    let mut works = Vec::new();
    for number in 0..25 {
        works.push(case.work(&[&case.map(&format!("m{number}"), "1")], json!({})).await);
    }
    link.until_dropped_for(case.name).await;
    changed.set_manifests(&[&case.map("changed", "2")]).await;
    case.hub.delete(&deleted.object).await;
    agent.resume().unwrap();

    for work in works.iter().chain([&changed]) {
        work.until("Applied", "True").await;
    }
    deleted.until_matches(Value::is_null).await;
    assert_eq!([case.value("changed").await, case.value("deleted").await], ["2", ""]);
    assert_eq!(link.hub_connections(), 1);
}

#[tokio::test]
async fn what_mosquitto_drops_for_a_paused_hub_still_arrives() {
    let case = Case::new(Driver::Mqtt, "paused-hub").await;
    let link = Link::start(&case, SHORT_QUEUE).await;
    let _agent = link.agent(&case).await;
    let widgets: Vec<_> = (0..20).map(|number| case.widget(&format!("w{number}"))).collect();
    let mut works = Vec::new();
    for widget in &widgets {
        works.push(case.applied(&[widget], json!({})).await);
    }

    // No generation changes, so only the agent knows that the hub has missed something.
    link.hub.pause().unwrap();
    for widget in &widgets {
        case.cluster.set_status(widget, unready()).await;
    }
    link.until_dropped_for("mwrsctrl").await;
    link.hub.resume().unwrap();
    for work in &works {
        work.until_not_ready().await;
    }
    assert_eq!(link.hub_connections(), 1);
}

async fn next_where(inbox: &mut Inbox, is_wanted: impl Fn(&Event) -> bool) -> Event {
    loop {
        let event = timeout(WAIT_TIMEOUT, inbox.next()).await.unwrap().unwrap();
        if is_wanted(&event) {
            return event;
        }
    }
}

#[tokio::test]
async fn an_agent_that_never_asks_again_is_sent_what_it_has_not_reported_on() {
    let case = Case::new(Driver::Mqtt, "silent").await;
    let link = Link::start(&case, "").await;
    let driver = DriverConfig::load(WorkDriver::Mqtt, &link.agent_config).unwrap();
    let (publisher, mut inbox) = driver.connect(&agent_of(case.name)).await.unwrap();
    publisher.publish(SpecResync::default().event(DataType::Works, "other", case.name)).await.unwrap();
    case.work(&[&case.map("a", "1")], json!({})).await;

    let is_work = |event: &Event| Delivery::of(event).is_ok();
    let ignored = next_where(&mut inbox, is_work).await;
    let Delivery { uid, generation, metadata, .. } =
        Delivery::of(&next_where(&mut inbox, is_work).await).unwrap();
    assert_eq!(ignored.resource_id().unwrap(), uid);

    let status = ManifestWorkStatus::default();
    let report = StatusReport { uid, generation, metadata, source: "mwrsctrl".into(), sequence: 1, status };
    publisher.publish(report.event(Action::Update, "other", case.name)).await.unwrap();
    let request = next_where(&mut inbox, |event| event.kind.action == Action::Resync).await;
    let request: StatusResync = request.data().unwrap();
    assert!(request.asks_for(&report.uid, || "another hash".to_owned()));
    assert!(!request.asks_for(&report.uid, || status_hash(&report.status)));
}

/// Returns how often the hub has connected.
async fn a_large_work_fails_alone(name: &str, limit: &str) -> usize {
    let case = Case::new(Driver::Mqtt, name).await;
    let link = Link::start(&case, limit).await;
    let _agent = link.agent(&case).await;
    let large = case.map("large", &"x".repeat(20_000));
    let work = case.applied(&[&case.map("large", "1")], json!({})).await;
    work.set_manifests(&[&large]).await;
    work.until("Applied", "False EventTooLarge: the work is too large to send to the cluster").await;
    case.applied(&[&case.map("small", "1")], json!({})).await;
    assert_eq!(case.value("large").await, "1");

    work.apply(&[&case.map("large", "2")]).await;
    work.set_manifests(&[&large]).await;
    work.until("Applied", "False EventTooLarge").await;
    work.remove().await;
    assert_eq!(case.value("large").await, "");
    link.hub_connections()
}

#[tokio::test]
async fn a_work_over_the_announced_packet_size_fails_alone() {
    assert_eq!(a_large_work_fails_alone("packet-size", "max_packet_size 10000").await, 1);
}

#[tokio::test]
async fn a_work_over_a_limit_that_is_not_announced_fails_alone() {
    assert_eq!(a_large_work_fails_alone("message-size", "message_size_limit 10000").await, 2);
}

#[tokio::test]
async fn a_status_and_a_list_of_works_over_the_packet_size_get_through() {
    let case = Case::new(Driver::Mqtt, "large-status").await;
    let link = Link::start(&case, "max_packet_size 4000").await;
    let agent = link.agent(&case).await;
    let maps: Vec<_> = (0..10).map(|number| case.map(&format!("m{number}"), "1")).collect();
    let work = case.applied(&Vec::from_iter(&maps), json!({})).await;
    work.until("StatusTruncated", "True EventTooLarge").await;
    work.set_manifests(&[&maps[0]]).await;
    work.until_matches(|work| {
        condition(work, "Applied").starts_with("True") && !work.to_string().contains("EventTooLarge")
    })
    .await;

    for number in 0..50 {
        case.applied(&[&case.map(&format!("n{number}"), "1")], json!({})).await;
    }
    // A restarted agent gets its works only by listing them.
    agent.kill();
    case.cluster.delete(&maps[0]).await;
    agent.restart().await.unwrap();
    case.until_value("m0", "1").await;
    assert!(!agent.log().contains("cannot receive works"), "{}", agent.log());
}
