//! Simulates rollout gates, aborts, pauses and per-cluster values, with users who change the spec at random.

use std::collections::BTreeSet;

use fastrand::Rng;
use jiff::SignedDuration;
use serde_json::json;
use windrose_api::work::{PLACEMENT_ROLLED_OUT, StartedCluster};
use windrose_controller::Expectations;
use windrose_rollout::Progress;
use windrose_work_store::WorkChange;

use super::FanoutReplica;
use super::hub::{CLUSTERS, FakeHub};
use crate::decide::decide;

const CANARY: &str = CLUSTERS[0];
const SLOTS: usize = 2;

struct SafeguardSimulation {
    random: Rng,
    hub: FakeHub,
    replicas: [FanoutReplica; 2],
    /// The versions of the template that fail wherever they run.
    broken: BTreeSet<i64>,
    approved: BTreeSet<i64>,
}

impl SafeguardSimulation {
    fn new(seed: u64) -> Self {
        let mut hub = FakeHub::new(&json!({
            "type": "Progressive",
            "progressive": {"maxConcurrency": SLOTS, "mandatoryDecisionGroups": [{"groupIndex": 0}]},
            "failureStrategy": "AbortAll",
            "gates": [{"name": "go", "after": {"groupIndex": 0}, "wait": "2s", "approval": true}],
        }));
        let values = json!([{"name": "tier", "from": "Label", "key": "tier"}]);
        hub.edit(&json!({"clusterValues": values, "revisionHistoryLimit": 0}));
        hub.edit(&json!({"failover": {"maxRemovals": "100%", "keepUntilReplaced": false}}));
        let replicas = [(); 2].map(|()| FanoutReplica { seen: hub.latest(), unsent: Vec::new() });
        Self {
            random: Rng::with_seed(seed),
            hub,
            replicas,
            broken: BTreeSet::new(),
            approved: BTreeSet::new(),
        }
    }

    fn interfere(&mut self) {
        let replica_set = self.hub.replica_set();
        let cluster = self.random.choice(CLUSTERS).unwrap();
        match self.random.u32(0..12) {
            0..2 => {
                self.hub.change_template();
                self.broken.extend(self.random.bool().then(|| self.hub.version()));
            }
            2..5 => self.approve(),
            5 => self.hub.edit(&json!({"paused": !replica_set.paused})),
            6 => self.hub.edit(&json!({"abortRevision": replica_set.revision_id})),
            7 => self.hub.edit(&json!({"retry": replica_set.generation, "abortRevision": null})),
            8 if cluster != CANARY => self.hub.toggle(cluster),
            9 => self.hub.tiers.extend([(cluster, self.random.u32(..))]),
            _ => {
                self.replicas[self.random.usize(0..2)] =
                    FanoutReplica { seen: self.hub.latest(), unsent: Vec::new() }
            }
        }
    }

    fn approve(&mut self) {
        let approval =
            json!({"revision": self.hub.replica_set().revision_id, "gate": "go", "approvedBy": "approver"});
        self.hub.edit(&json!({"approvals": [approval]}));
        self.approved.insert(self.hub.version());
    }

    fn step(&mut self) {
        let replica = self.random.usize(0..2);
        let cluster = self.random.choice(CLUSTERS).unwrap();
        match self.random.u32(0..10) {
            0..2 => self.report(cluster),
            2 => self.hub.now += SignedDuration::from_secs(1),
            3..6 => {
                let watch = self.random.usize(0..3);
                let seen = &mut self.replicas[replica].seen[watch];
                *seen = self.random.usize(*seen..=self.hub.latest()[watch]);
            }
            6..8 if self.replicas[replica].unsent.is_empty() => self.reconcile(replica),
            _ => self.send(replica),
        }
    }

    fn report(&mut self, cluster: &'static str) {
        let is_healthy = self.hub.version_on(cluster).is_some_and(|version| !self.broken.contains(&version));
        self.hub.report(cluster, is_healthy);
    }

    fn reconcile(&mut self, replica: usize) {
        let snapshot = self.hub.snapshot(self.replicas[replica].seen);
        let decision = decide(&snapshot, &Expectations::default(), |_| true, self.hub.now);
        if !self.hub.record_status(&snapshot.replica_set, &decision.status) {
            return;
        }
        let before = &snapshot.replica_set.status;
        let after = &decision.status;
        if after.current_revision != before.current_revision {
            assert!(!self.broken.contains(&self.hub.version()), "a broken revision counts as good");
        }
        let is_kept = |good: &String| after.history.iter().any(|entry| entry.revision == *good);
        assert!(after.current_revision.iter().all(is_kept) && after.history.len() <= 2, "{after:?}");
        if snapshot.replica_set.paused {
            let had_slot = |started: &StartedCluster| {
                before
                    .rollout
                    .iter()
                    .flat_map(|step| &step.in_flight)
                    .any(|earlier| earlier.cluster == started.cluster)
            };
            assert!(
                after.rollout.iter().flat_map(|step| &step.in_flight).all(had_slot),
                "a start during a pause"
            );
            assert!(decision.writes.iter().all(|write| !matches!(write.change, WorkChange::Delete { .. })));
        }
        self.replicas[replica].unsent =
            decision.writes.into_iter().map(|write| (snapshot.clone(), write)).collect();
    }

    fn send(&mut self, replica: usize) {
        let unsent = &mut self.replicas[replica].unsent;
        self.random.shuffle(unsent);
        let Some((snapshot, write)) = unsent.pop() else { return };
        self.hub.write(&snapshot, &write);
        let cluster = &*write.work.namespace;
        let Some(version) = self.hub.version_on(cluster).filter(|_| cluster != CANARY) else { return };
        assert!(!self.broken.contains(&version), "the broken version {version} has reached {cluster}");
        // A revision is good without approval if the canary was the only cluster.
        let is_rollback = snapshot.replica_set.abort_target_revision().is_some()
            || matches!(
                write.change,
                WorkChange::Delete { .. } | WorkChange::Create { is_last_good: true, .. }
            );
        assert!(is_rollback || self.approved.contains(&version), "{cluster} has {version} without approval");
    }

    /// Left alone, the fleet ends at the spec's revision or, if that is aborted, at the last good one.
    fn settle(&mut self) {
        (0..CLUSTERS.len() * 2).for_each(|index| self.send(index % 2));
        for _ in 0..CLUSTERS.len() * 3 {
            self.replicas[0].seen = self.hub.latest();
            self.reconcile(0);
            (0..CLUSTERS.len()).for_each(|_| self.send(0));
            CLUSTERS.into_iter().for_each(|cluster| self.report(cluster));
            self.hub.now += SignedDuration::from_secs(3);
        }
        let snapshot = self.hub.snapshot(self.hub.latest());
        let replica_set = &snapshot.replica_set;
        let reason = &snapshot.replica_set.status.conditions.get(PLACEMENT_ROLLED_OUT).unwrap().reason;
        let is_aborted = self.broken.contains(&self.hub.version())
            || replica_set.desired_revision().is_aborted(&replica_set.status);
        assert_eq!(reason, if is_aborted { "Aborted" } else { "Complete" }, "{:?}", replica_set.status);
        assert!(
            snapshot.works.iter().map(|(key, _)| &key.namespace).eq(snapshot.targets.0[0].members.keys())
        );
        for (key, work) in &snapshot.works {
            assert_eq!(Some(&*work.revision), replica_set.status.current_revision.as_deref(), "on {key}");
            assert_eq!(
                self.hub.manifest_on(&key.namespace).unwrap()["tier"],
                self.hub.tiers[&*key.namespace].to_string()
            );
        }
    }

    /// Every cluster's value changes at once, and lagging replicas still keep to the strategy.
    fn change_all_values(&mut self) {
        self.replicas = [(); 2].map(|()| FanoutReplica { seen: self.hub.latest(), unsent: Vec::new() });
        self.hub.tiers.values_mut().for_each(|tier| *tier = tier.wrapping_add(1));
        for _ in 0..200 {
            self.step();
            let works = self.hub.snapshot(self.hub.latest()).works;
            let running = works.iter().filter(|(_, work)| matches!(work.progress, Progress::Running { .. }));
            assert!(running.count() <= SLOTS, "changed values outran maxConcurrency");
        }
    }
}

#[test]
fn nothing_broken_or_unapproved_passes_the_canary_and_the_fleet_ends_on_a_good_revision() {
    let mut aborted = 0;
    for seed in 0..std::env::var("WINDROSE_SEEDS").map_or(20, |count| count.parse().unwrap()) {
        // Shown only if the test fails, where the last line names the seed.
        println!("seed {seed}");
        let mut run = SafeguardSimulation::new(seed);
        run.approve();
        run.settle();
        for _ in 0..40 {
            run.interfere();
            (0..run.random.u32(0..50)).for_each(|_| run.step());
        }
        run.hub.edit(&json!({"paused": null}));
        run.approve();
        run.settle();
        run.change_all_values();
        run.settle();
        aborted += usize::from(run.hub.replica_set().status.abort_cause.is_some());
    }
    assert!(aborted > 0, "no run has ended in an automatic abort");
}
