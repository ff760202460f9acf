//! Windrose's agent under Open Cluster Management's work controller, as a source over MQTT.

use std::io::Write;

use windrose_api::work::WorkDriver;
use windrose_cloudevents::{Action, DataType, DriverConfig, OUTBOUND_SOURCE, PeerRole};

use super::fleet::{LogsOnFailure, MQTT, MixedFleet};
use crate::broker::foreign::bare_work;
use crate::broker::until_logged;
use crate::support::{BINARY, config_map};

/// OCM's work controller leaves a work's name to the API server, and its source client needs one.
const NAMELESS: &str = "metadata.name: Required value";

pub(super) async fn talks_to_our_agent_over_mqtt(fleet: &MixedFleet) {
    let (_mosquitto, config) = fleet.mosquitto().await;
    let agent = (fleet.sandbox.process_group().windrose(MQTT, BINARY, ["agent", "work"]).unwrap())
        .args(["--disable-leader-election", "--cluster-name", MQTT, "--agent-id", MQTT])
        .args(["--workload-source-driver=mqtt"])
        .flag("--workload-source-config", &config)
        .flag("--spoke-kubeconfig", fleet.plane(MQTT).kubeconfig());
    let mut running = LogsOnFailure(vec![agent.start().await.unwrap()]);

    // A work from an earlier run of the source, for the source to ask about.
    let map = config_map("earlier", "1");
    let cluster = fleet.cluster(MQTT);
    let role = PeerRole::Source { id: OUTBOUND_SOURCE.into(), client_id: "earlier".into() };
    let (earlier, inbox) =
        DriverConfig::load(WorkDriver::Mqtt, &config).unwrap().connect(&role).await.unwrap();
    let work = bare_work("earlier-work", std::slice::from_ref(&map));
    earlier.publish(work.event(Action::Create, OUTBOUND_SOURCE, MQTT)).await.unwrap();
    let before = cluster.until(&map, |live| !live.is_null()).await;
    drop(inbox);

    let manager =
        fleet.work_manager("source").args(["--work-driver=mqtt", "--cloudevents-client-id=ocm", "-v=2"]);
    running.0.push(manager.flag("--work-driver-config", &config).spawn().unwrap());
    let manager = &running.0[1];
    // The source asks for every status on connecting, and the agent then asks for the specs.
    for kind in [DataType::Works.status(Action::Update), DataType::Works.spec(Action::Resync)] {
        let line = until_logged(manager, &[&format!("\"Received event\" eventType=\"{kind}\"")]).await;
        assert!(line.contains(MQTT), "{line}");
    }
    tokio::select! {
        () = fleet.rolls_out("directly", &[MQTT]) => {}
        _ = until_logged(manager, &[NAMELESS]) => {
            let note = "the rollout over MQTT is skipped: this build of OCM refuses its own works as nameless";
            writeln!(std::io::stderr(), "{note}").unwrap();
        }
    }
    let log = manager.log();
    assert!(
        !["failed to decode", "failed to resync", "invalid sequenceID"]
            .iter()
            .any(|failure| log.contains(failure))
    );
    assert_eq!(cluster.get(&map).await, before, "a source that has lost its works deletes none");
}
