//! What direct delivery promises when agents and brokers fail, one fault at a time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::work::{Delivery, StatusReport};
use windrose_cloudevents::{Action, DataType, PeerRole};
use windrose_proto::v1::{GetRolloutStatusRequest, WorkState};
use windrose_sandbox::{Process, SYSTEM_NAMESPACE, Sandbox, Traffic};
use windrose_simulator::{Agent, AgentEvent, Observer, credentials};

use crate::support::{Fleet, Grpc, Rest, Rollout, eventually};

const SIZE: usize = 4;

/// A rollout to all simulated clusters at once, and what their agents have done.
struct BrokerFixture<'a> {
    sandbox: &'a Sandbox,
    fleet: Fleet,
    rollout: Rollout,
    agents: Vec<Agent>,
    /// Each event, with the number of its agent's cluster.
    events: Arc<Mutex<Vec<(usize, AgentEvent)>>>,
}

/// Runs the cases in order. They leave no rollout behind.
pub(super) async fn scripted_cases(sandbox: &Sandbox) {
    let fleet = Fleet::new(sandbox.hub(), "scene", SIZE).await;
    let events = Arc::<Mutex<Vec<_>>>::default();
    let noted = events.clone();
    let observer: Observer = Arc::new(move |cluster, agent_event| {
        noted.lock().push((cluster["scene-".len()..].parse().unwrap(), agent_event));
    });
    let agents = fleet.start_simulated_agents(sandbox, SIZE, Duration::ZERO, &observer).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    let fixture = BrokerFixture { sandbox, fleet, rollout, agents, events };
    fixture.expect_states("SSSS").await;
    fixture.expect_changes("1:v1 2:v1 3:v1 4:v1").await;

    fixture.a_stalled_agent_delays_no_other().await;
    fixture.an_agent_sees_and_reports_for_its_own_cluster_only().await;
    fixture.a_stale_or_starting_broker_has_nothing_deleted().await;
    fixture.the_agents_of_a_killed_replica_move_apart_and_lose_no_status().await;
    fixture.deletions_wait_for_an_agent_that_is_away().await;
    a_restarted_agent_does_not_run_a_completed_job_again(sandbox).await;
}

impl BrokerFixture<'_> {
    async fn a_stalled_agent_delays_no_other(&self) {
        self.agents[0].set_stalled(true);
        for version in [2, 3] {
            self.rollout.change(version).await;
            self.expect_changes(&format!("2:v{version} 3:v{version} 4:v{version}")).await;
            self.expect_states("PSSS").await;
        }
        self.agents[0].set_stalled(false);
        self.expect_states("SSSS").await;
        self.expect_changes("1:v2 1:v3").await;
    }

    async fn an_agent_sees_and_reports_for_its_own_cluster_only(&self) {
        let brokers = self.sandbox.brokers().unwrap();
        let [own, other] = [1, 2].map(|number| self.fleet.cluster(number));
        let connect = async |holder: &str, cluster: &str| {
            let role = PeerRole::Agent { cluster: cluster.to_owned(), id: "test".to_owned() };
            credentials(brokers, brokers.load_balancer().address(), holder).unwrap().connect(&role).await
        };
        let failure_of = async |cluster: &str| {
            let (publisher, mut inbox) = connect(cluster, cluster).await.unwrap();
            let request = SpecResync::default().event(DataType::Works, "test", cluster);
            publisher.publish(request).await.unwrap();
            let event = inbox.next().await.unwrap();
            let Delivery { uid, generation, metadata, .. } = Delivery::of(&event).unwrap();
            let failed = json!({"type": "Applied", "status": "False", "reason": "Said", "message": "",
                                "observedGeneration": generation,
                                "lastTransitionTime": "2026-01-01T00:00:00Z"});
            let status = serde_json::from_value(json!({"conditions": [failed]})).unwrap();
            StatusReport {
                uid,
                generation,
                metadata,
                source: event.source,
                sequence: StatusReport::next_sequence(),
                status,
            }
        };
        let forged = failure_of(&other).await;
        let honest = failure_of(&own).await;

        assert!(connect(&own, &other).await.err().unwrap().to_string().contains("may not watch"));
        let (publisher, _inbox) = connect(&own, &own).await.unwrap();
        let refusal = publisher.publish(forged.event(Action::Update, "test", &other)).await.unwrap_err();
        assert!(refusal.to_string().contains("may not update"), "{refusal}");
        for report in [forged, honest] {
            publisher.publish(report.event(Action::Update, "test", &own)).await.unwrap();
        }
        self.expect_states("FSSS").await;
        // The report from the newest connection wins.
        self.agents[0].restart();
        self.expect_states("SSSS").await;
    }

    async fn a_stale_or_starting_broker_has_nothing_deleted(&self) {
        self.sandbox.scale(HubService::Broker, 2).await.unwrap();
        let [starting, stale] = self.brokers();
        let link = |broker: &Process| self.sandbox.proxy(broker.name()).unwrap();
        // From here on, one replica knows neither the new version nor the new rollout.
        link(stale).set_traffic(Traffic::Cut);
        self.rollout.change(4).await;
        self.expect_changes("1:v4 2:v4 3:v4 4:v4").await;
        let second = self.fleet.roll_out("second", json!([{"name": "all"}])).await;
        self.expect_changes("1:v1 2:v1 3:v1 4:v1").await;
        second.until_rolled_out_contains("True Complete").await;

        link(starting).set_traffic(Traffic::Cut);
        starting.kill();
        // These two agents no longer know their generations, and would take an older one.
        self.agents[..2].iter().for_each(Agent::restart);
        let meanwhile = async {
            eventually(async || {
                let log = stale.log();
                let is_blocked =
                    |cluster| log.lines().any(|line| line.contains("holding back") && line.contains(cluster));
                ensure!(self.agents.iter().map(Agent::cluster).all(is_blocked), "{log}");
                Ok(())
            })
            .await;
            link(stale).set_traffic(Traffic::Flowing);
            self.all_are_synced().await;
            link(starting).set_traffic(Traffic::Flowing);
        };
        tokio::join!(starting.restart(), meanwhile).0.unwrap();
        self.expect_changes("").await;

        self.fleet.hub.delete(&second.path).await;
        self.expect_changes("1:gone 2:gone 3:gone 4:gone").await;
        eventually(async || self.fleet.hub.ensure_absent(&second.path).await).await;
    }

    /// The case before has left every agent with the second replica.
    async fn the_agents_of_a_killed_replica_move_apart_and_lose_no_status(&self) {
        let [_, doomed] = self.brokers();
        self.agents.iter().for_each(|agent| agent.set_stalled(true));
        self.events.lock().clear();
        self.rollout.change(5).await;
        self.wait_for_each_agent(|agent_event| matches!(agent_event, AgentEvent::Received)).await;
        // What they report now is taken by a replica that never stores it.
        doomed.pause().unwrap();
        self.agents.iter().for_each(|agent| agent.set_stalled(false));
        self.expect_changes("1:v5 2:v5 3:v5 4:v5").await;
        self.expect_states("PPPP").await;

        doomed.kill();
        self.expect_states("SSSS").await;
        let pause = |(_, agent_event): &(usize, AgentEvent)| {
            if let AgentEvent::Lost(pause) = agent_event { Some(*pause) } else { None }
        };
        let pauses: BTreeSet<_> = self.events.lock().iter().filter_map(pause).collect();
        assert!(pauses.len() >= SIZE, "they wait in step: {pauses:?}");
        self.expect_changes("").await;
    }

    async fn deletions_wait_for_an_agent_that_is_away(&self) {
        self.agents[..2].iter().for_each(Agent::kill);
        self.fleet.leave(1).await;
        self.expect_states("DSSS").await;
        self.brokers()[0].restart().await.unwrap();
        self.agents[0].restart();
        self.expect_changes("1:gone").await;
        self.expect_states("SSS").await;

        self.fleet.hub.delete(&self.rollout.path).await;
        self.expect_changes("3:gone 4:gone").await;
        eventually(async || self.fleet.hub.ensure_absent(&self.rollout.path).await).await;
        self.agents[1].restart();
        self.expect_changes("2:gone").await;
        // The agent's report removes the tombstone.
        let shards =
            format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}/configmaps?labelSelector=windrose.dev/page");
        eventually(async || {
            let left = self.fleet.hub.list(&shards).await?;
            ensure!(left.is_empty(), "{left:?}");
            Ok(())
        })
        .await;
    }

    fn brokers(&self) -> [&Process; 2] {
        ["broker", "broker-2"].map(|name| self.sandbox.process(name).unwrap())
    }

    /// Waits until the `expected` changes, like `1:v2 3:gone`, are all that agents have done since the last call.
    async fn expect_changes(&self, expected: &str) {
        let describe = |(number, agent_event): &(usize, AgentEvent)| match agent_event {
            AgentEvent::Applied(_, bundle) => {
                let manifest: Value = serde_json::from_str(bundle.manifests()[0].get()).unwrap();
                Some(format!("{number}:v{}", manifest["data"]["value"].as_str().unwrap()))
            }
            AgentEvent::Removed(_) => Some(format!("{number}:gone")),
            _ => None,
        };
        eventually(async || {
            let mut events = self.events.lock();
            events.sort_by_key(|(number, _)| *number);
            let changes: Vec<_> = events.iter().filter_map(describe).collect();
            ensure!(changes.len() >= expected.split_whitespace().count(), "{changes:?} is not {expected:?}");
            assert_eq!(changes.join(" "), expected);
            events.clear();
            Ok(())
        })
        .await;
    }

    async fn wait_for_each_agent(&self, wanted: impl Fn(&AgentEvent) -> bool) {
        eventually(async || {
            let events = self.events.lock();
            let lacks = |&number: &usize| {
                !events
                    .iter()
                    .any(|(cluster_number, agent_event)| *cluster_number == number && wanted(agent_event))
            };
            ensure!(!(1..=SIZE).any(|number| lacks(&number)), "{events:?}");
            Ok(())
        })
        .await;
    }

    async fn all_are_synced(&self) {
        eventually(async || {
            let late = self.agents.iter().find(|agent| !agent.is_synced());
            ensure!(late.is_none(), "{:?} is not in sync", late.map(Agent::cluster));
            Ok(())
        })
        .await;
    }

    /// Waits until the status service gives the clusters states with these initials.
    async fn expect_states(&self, expected: &str) {
        let grpc = Grpc::of(self.sandbox);
        eventually(async || {
            let namespace = self.fleet.name.to_owned();
            let name = "app".to_owned();
            let request = grpc.request(GetRolloutStatusRequest { namespace, name, ..Default::default() });
            let clusters = grpc.status().get_rollout_status(request).await?.into_inner().clusters;
            let initial = |state: WorkState| format!("{state:?}").remove(0);
            let states: String = clusters.iter().map(|cluster| initial(cluster.state())).collect();
            ensure!(states == expected, "the states are {states}, not {expected}: {clusters:?}");
            Ok(())
        })
        .await;
    }
}

/// With the real agent. The Job is removed as soon as it has run, so nothing on the cluster shows that it has.
async fn a_restarted_agent_does_not_run_a_completed_job_again(sandbox: &Sandbox) {
    let fleet = Fleet::new(sandbox.hub(), "once", 0).await;
    let cluster = Rest::of(&sandbox.clusters()[0]);
    let rollout = fleet.roll_out("job", json!([{"name": "all"}])).await;
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "job", "image": "job:1"}]});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job",
                     "metadata": {"name": "once", "namespace": "default"},
                     "spec": {"ttlSecondsAfterFinished": 0, "template": {"spec": pod}}});
    let config = json!({
        "resourceIdentifier": {"group": "batch", "resource": "jobs", "name": "once", "namespace": "default"},
        "conditionRules": [{"type": "WellKnownConditions", "condition": "Complete"}],
    });
    let template = json!({"workload": {"manifests": [job]}, "manifestConfigs": [config]});
    fleet.hub.merge(&rollout.path, json!({"spec": {"manifestWorkTemplate": template}})).await;
    let label =
        json!({"metadata": {"labels": {"cluster.open-cluster-management.io/clusterset": fleet.name}}});
    fleet.hub.merge("/apis/cluster.open-cluster-management.io/v1/managedclusters/cluster1", label).await;
    eventually(async || {
        let summary = fleet.hub.get(&rollout.path).await?["status"]["summary"].take();
        ensure!(
            summary["applied"] == 1 && summary["available"] != 1,
            "the agent still sees the Job: {summary}"
        );
        cluster.ensure_absent("/apis/batch/v1/namespaces/default/jobs/once").await
    })
    .await;

    sandbox.process("cluster1-agent").unwrap().restart().await.unwrap();
    // The agent is sent the Job's work before this one.
    let later = fleet.roll_out("later", json!([{"name": "all"}])).await;
    later.until_rolled_out_contains("True Complete").await;
    fleet.hub.delete(&later.path).await;
    fleet.hub.delete(&rollout.path).await;
    eventually(async || {
        let applied_works =
            cluster.list("/apis/work.open-cluster-management.io/v1/appliedmanifestworks").await?;
        ensure!(applied_works.is_empty(), "{applied_works:?}");
        Ok(())
    })
    .await;
    let metrics = sandbox.clusters()[0].kubectl(["get", "--raw", "/metrics"]).await.unwrap();
    let creations = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{code=\"201\"") && line.contains("\"jobs\""));
    assert_eq!(creations.filter_map(|line| line.rsplit(' ').next()).collect::<Vec<_>>(), ["1"]);
}
