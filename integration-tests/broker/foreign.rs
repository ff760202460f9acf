//! The agent under a source that is not Windrose's, and that numbers no generations.

use serde_json::{Value, json};
use tokio::time::timeout;
use windrose_cloudevents::resync::StatusResync;
use windrose_cloudevents::work::{Delivery, StatusReport, WireSpec, WorkPresence};
use windrose_cloudevents::{Action, DataType, PeerRole, Subscription};

use super::relay::Relay;
use super::{agent_of, client};
use crate::agent::case::Case;
use crate::agent::drivers::Driver;
use crate::agent::objects::with;
use crate::support::WAIT_TIMEOUT;

const SOURCE: &str = "library";

/// A work with no name. Without manifests it is a deletion, which carries no data.
pub(crate) fn bare_work(uid: &str, manifests: &[Value]) -> Delivery {
    let json = json!({"workload": {"manifests": manifests}}).to_string();
    let spec = (!manifests.is_empty()).then(|| WireSpec::of_spec(&json).unwrap().into());
    let presence = if spec.is_some() { WorkPresence::Live } else { WorkPresence::Terminating };
    Delivery { presence, spec, ..Delivery::vanished(uid, None, 0) }
}

/// The next report on the work that has this condition.
async fn report(events: &mut Subscription, uid: &str, condition: &str) -> StatusReport {
    loop {
        let event = timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap();
        let Ok(report) = StatusReport::of(&event) else { continue };
        assert_eq!(event.kind, DataType::Works.status(Action::Update));
        if report.uid == uid && report.status.conditions.get(condition).is_some() {
            return report;
        }
    }
}

#[tokio::test]
async fn the_agent_serves_a_source_that_sends_only_what_the_protocol_requires() {
    let case = Case::new(Driver::Grpc, "foreign").await;
    let relay = Relay::start();
    let route = case.world.brokers.file(&format!("url: {}", relay.address));
    let grpc = client(&route);
    let role = PeerRole::Source { id: SOURCE.into(), client_id: String::new() };
    let send = async |action, cluster, work: Delivery| {
        grpc.publish(work.event(action, SOURCE, cluster)).await.unwrap();
    };
    let mut events = grpc.subscribe(&role, DataType::Works).await.unwrap();
    // A request for a resync that fails is made again.
    relay.refuse_one();
    let _agent = case.without_leader_election(&route).start().await.unwrap();
    let first = timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap();
    assert_eq!(
        (first.kind, first.cluster(), &first.source),
        (DataType::Works.spec(Action::Resync), case.name, &format!("{}-work-agent", case.name))
    );

    // The relay gives an event that names no cluster to every agent.
    send(Action::Create, "", bare_work("stray", &[case.map("stray", "1")])).await;
    let mut lease = bare_work("mistyped", &[case.map("stray", "2")]).event(Action::Create, SOURCE, case.name);
    lease.kind = DataType::Leases.spec(Action::Create);
    grpc.publish(lease).await.unwrap();
    let generated = with(&case.map("b", "1"), json!({"metadata": {"name": null, "generateName": "b-"}}));
    send(Action::Create, case.name, bare_work("the-id", &[case.map("a", "1"), generated])).await;
    let StatusReport { status, metadata, source, generation, .. } =
        report(&mut events, "the-id", "Applied").await;
    let applied =
        status.resource_status.manifests.iter().map(|manifest| manifest.conditions.is_true("Applied"));
    assert_eq!((Vec::from_iter(applied), &*source, generation), (vec![true, false], SOURCE, 0));
    let prefix = "cloudevents.open-cluster-management.io";
    assert_eq!(metadata.labels.unwrap()[&format!("{prefix}/originalsource")], SOURCE);
    assert_eq!(metadata.annotations.unwrap()[&format!("{prefix}/datatype")], DataType::Works.name());
    let owner = case.cluster.get(&case.map("a", "")).await["metadata"]["ownerReferences"][0]["name"].take();
    assert!(owner.as_str().unwrap().ends_with("-the-id"), "{owner}");

    // Whatever the action, and though the generation stays.
    for (action, value) in [(Action::Update, "2"), (Action::ResyncResponse, "3"), (Action::Create, "4")] {
        send(action, case.name, bare_work("the-id", &[case.map("a", value)])).await;
        case.until_value("a", value).await;
    }
    while !report(&mut events, "the-id", "Applied").await.status.conditions.is_true("Applied") {}
    let request = StatusResync::new([("the-id".into(), "another hash".into())]);
    let asked = StatusReport::next_sequence();
    grpc.publish(request.event(SOURCE, "")).await.unwrap();
    while report(&mut events, "the-id", "Applied").await.sequence < asked {}

    for uid in ["the-id", "never-sent"] {
        send(Action::Update, case.name, bare_work(uid, &[])).await;
        let last = report(&mut events, uid, "Deleted").await;
        assert!(last.is_deleted());
        assert_eq!(last.status.conditions.get("Deleted").unwrap().reason, "ManifestsDeleted");
        // The agent has nothing else to report, so the event that is lost is the next work's first report.
        relay.refuse_one();
    }
    assert_eq!([case.value("a").await, case.value("stray").await], ["", ""]);

    relay.stop_confirming();
    let refusal = grpc.subscribe(&agent_of(case.name), DataType::Works).await.err().unwrap();
    assert!(refusal.message().contains("did not confirm"), "{refusal}");
}
