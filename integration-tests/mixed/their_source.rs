//! Windrose's agent under Open Cluster Management's work controller, as a source over MQTT.

use std::path::PathBuf;

use serde_json::json;
use tokio::time::timeout;
use windrose_api::work::WorkDriver;
use windrose_cloudevents::{Action, DataType, DriverConfig, OUTBOUND_SOURCE, PeerRole};
use windrose_sandbox::{Options, Process, Sandbox};

use super::fleet::{LogsOnFailure, MQTT, MixedFleet};
use crate::broker::foreign::bare_work;
use crate::broker::until_logged;
use crate::support::{BINARY, WAIT_TIMEOUT, config_map, upstream};

/// What the source logs once it has decoded a resync request, while it has no works.
const READ_RESYNC: &str = "no objs from the list";
/// What the source logs for a status that it cannot decode.
const UNREADABLE_STATUS: &str = "failed to decode status";
const BROKEN: &str = "broken-on-purpose";
/// What the source logs if it leaves a work's name to an API server, which MQTT does not have.
const NAMELESS: &str = "metadata.name: Required value";

/// Our agent, connected to Mosquitto, and a hub on which nothing of ours rolls out.
struct Fixture {
    _running: LogsOnFailure,
    config: PathBuf,
    fleet: MixedFleet,
}

impl Fixture {
    async fn start() -> Self {
        let binaries = upstream::binaries();
        let sandbox = Sandbox::start(&Options { clusters: 0, ..Options::new(BINARY) }, |_| {}).await.unwrap();
        for service in ["fanout", "status"] {
            sandbox.process(service).unwrap().stop().await.unwrap();
        }
        let fleet = MixedFleet::new(sandbox, binaries).await;
        let (mosquitto, config) = fleet.mosquitto().await;
        let agent = (fleet.sandbox.process_group().windrose(MQTT, BINARY, ["agent", "work"]).unwrap())
            .args(["--disable-leader-election", "--cluster-name", MQTT, "--agent-id", MQTT])
            .args(["--workload-source-driver=mqtt"])
            .flag("--workload-source-config", &config)
            .flag("--spoke-kubeconfig", fleet.plane(MQTT).kubeconfig());
        Self { _running: LogsOnFailure(vec![agent.start().await.unwrap(), mosquitto]), config, fleet }
    }

    fn start_source(&self) -> Process {
        let flags = ["--work-driver=mqtt", "--cloudevents-client-id=ocm", "-v=4"];
        self.fleet
            .work_manager("source")
            .args(flags)
            .flag("--work-driver-config", &self.config)
            .spawn()
            .unwrap()
    }
}

#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn it_reads_our_agents_status_and_resync_request() {
    let fixture = Fixture::start().await;
    let server = DriverConfig::load(WorkDriver::Mqtt, &fixture.config).unwrap();

    // A work from an earlier run of the source, for the agent to report on.
    let map = config_map("earlier", "1");
    let cluster = fixture.fleet.cluster(MQTT);
    let role = PeerRole::Source { id: OUTBOUND_SOURCE.into(), client_id: "earlier".into() };
    let (earlier, mut inbox) = server.connect(&role).await.unwrap();
    let work = bare_work("earlier-work", std::slice::from_ref(&map));
    earlier.publish(work.event(Action::Create, OUTBOUND_SOURCE, MQTT)).await.unwrap();
    let before = cluster.until(&map, |live| !live.is_null()).await;
    let status = async {
        loop {
            let event = inbox.next().await.unwrap();
            if event.kind == DataType::Works.status(Action::Update) {
                return event;
            }
        }
    };
    let status = timeout(WAIT_TIMEOUT, status).await.unwrap();
    drop(inbox);

    // The source asks for every status on connecting, and the agent then asks for the specs.
    let running = LogsOnFailure(vec![fixture.start_source()]);
    let source = &running.0[0];
    let received = format!("\"Received event\" eventType=\"{}\"", status.kind);
    let line = until_logged(source, &[&received]).await;
    assert!(line.contains(MQTT), "{line}");
    until_logged(source, &[READ_RESYNC]).await;

    // The source logs nothing for a status that it can read. One that it cannot shows that it would have complained,
    // and that it has handled those before.
    let role = PeerRole::Agent { cluster: MQTT.into(), id: "other".into() };
    let (other_agent, _inbox) = server.connect(&role).await.unwrap();
    other_agent.publish(status.with_data(&json!({"conditions": BROKEN}))).await.unwrap();
    until_logged(source, &[BROKEN]).await;
    let log = source.log();
    let complaints: Vec<_> = log
        .lines()
        .filter(|line| line.contains(UNREADABLE_STATUS) || line.contains("failed to resync"))
        .collect();
    assert!(matches!(complaints[..], [only] if only.contains(BROKEN)), "{complaints:?}");
    assert_eq!(cluster.get(&map).await, before, "a source that has lost its works deletes none");
}

#[tokio::test]
#[ignore = "needs a build of OCM whose work controller names its works, in WINDROSE_OCM_BINARIES"]
async fn a_build_that_names_its_works_rolls_out_to_our_agent() {
    let fixture = Fixture::start().await;
    let running = LogsOnFailure(vec![fixture.start_source()]);
    tokio::select! {
        () = fixture.fleet.rolls_out("directly", &[MQTT]) => {}
        line = until_logged(&running.0[0], &[NAMELESS]) => panic!("this build of OCM refuses its own works: {line}"),
    }
}
