//! Seeded runs of two replicas against a model of the hub, with stale caches, pauses and kills.
//!
//! The decisions, the bodies of the writes and the parsing of what is stored are the real ones.

mod hub;
mod joiners;
mod moves;
mod removals;
mod safeguards;
mod values;

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use windrose_api::work::{PLACEMENT_ROLLED_OUT, RolloutStep};
use windrose_rollout::Progress;
use windrose_work_store::WorkWrite;

use self::hub::{CLUSTERS, FakeHub};
use crate::decide::snapshot::Snapshot;

const DEADLINE: SignedDuration = SignedDuration::from_secs(40);

/// The rollout strategy and the faults of one seeded run.
#[derive(Clone, Copy, Debug)]
struct SimulationSettings {
    /// `None` goes group by group.
    max_concurrency: Option<usize>,
    max_failures: usize,
    has_canary: bool,
    has_churn: bool,
}

/// A fanout process. Each of its three watches lags by itself.
#[derive(Default)]
struct FanoutReplica {
    seen: [usize; 3],
    unsent: Vec<(Snapshot, WorkWrite)>,
}

/// One seeded run, which checks the strategy's limits after every step.
struct RolloutSimulation {
    random: Rng,
    settings: SimulationSettings,
    hub: FakeHub,
    replicas: [FanoutReplica; 2],
    /// What each cluster last reported for the current template: healthy or not.
    reports: BTreeMap<&'static str, bool>,
    /// The clusters that have at some time reported the current template healthy.
    passed: BTreeSet<&'static str>,
    /// The clusters that have left or joined the selection. One that leaves gives up its concurrency slot, and may come
    /// back with its work.
    churned: BTreeSet<&'static str>,
}

impl RolloutSimulation {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let settings = SimulationSettings {
            max_concurrency: Some(random.usize(0..4)).filter(|&slots| slots > 0),
            max_failures: random.usize(0..3),
            has_canary: random.bool(),
            has_churn: random.bool(),
        };
        let limits = json!({
            "maxConcurrency": settings.max_concurrency,
            "maxFailures": settings.max_failures,
            "progressDeadline": "40s",
            "minSuccessTime": if random.bool() { "0" } else { "5s" },
            "mandatoryDecisionGroups": Vec::from_iter(settings.has_canary.then(|| json!({"groupIndex": 0}))),
        });
        let mut hub = FakeHub::new(&match settings.max_concurrency {
            Some(_) => json!({"type": "Progressive", "progressive": limits}),
            None => json!({"type": "ProgressivePerGroup", "progressivePerGroup": limits}),
        });
        hub.edit(&json!({"failover": {"maxRemovals": "100%", "keepUntilReplaced": false}}));
        Self {
            random,
            settings,
            hub,
            replicas: Default::default(),
            reports: BTreeMap::new(),
            passed: BTreeSet::new(),
            churned: BTreeSet::new(),
        }
    }

    fn step(&mut self) {
        let replica = self.random.usize(0..2);
        let cluster = self.random.choice(CLUSTERS).unwrap();
        match self.random.u32(0..200) {
            0 => self.change_template(),
            1..5 => self.replicas[replica] = FanoutReplica { seen: self.hub.latest(), unsent: Vec::new() },
            5..9 if self.settings.has_churn && cluster > CLUSTERS[1] => {
                self.churned.insert(cluster);
                self.hub.toggle(cluster);
            }
            9..13 => self.report(cluster, false),
            13..60 => self.report(cluster, true),
            60..80 => self.hub.now += SignedDuration::from_secs(1),
            80..140 => {
                let watch = self.random.usize(0..3);
                let seen = &mut self.replicas[replica].seen[watch];
                *seen = self.random.usize(*seen..=self.hub.latest()[watch]);
            }
            140..170 if self.replicas[replica].unsent.is_empty() => self.reconcile(replica),
            _ => self.send(replica),
        }
        self.check_strategy();
    }

    fn change_template(&mut self) {
        self.hub.change_template();
        self.reports.clear();
        self.passed.clear();
    }

    fn report(&mut self, cluster: &'static str, healthy: bool) {
        if self.hub.report(cluster, healthy) && self.hub.current_work(cluster).is_some() {
            self.reports.insert(cluster, healthy);
            self.passed.extend(healthy.then_some(cluster));
        }
    }

    /// As the reconciler does: record the step, and only then write.
    fn reconcile(&mut self, replica: usize) {
        let snapshot = self.hub.snapshot(self.replicas[replica].seen);
        let Some(decision) = self.hub.decide(&snapshot) else { return };
        if !self.hub.record_status(&snapshot.replica_set, &decision.status) {
            return;
        }
        if decision.status.conditions.is_true(PLACEMENT_ROLLED_OUT) {
            check_completion(&snapshot);
        }
        let step = snapshot
            .replica_set
            .status
            .rollout
            .clone()
            .filter(|step| *step.revision == *snapshot.replica_set.revision_id);
        let step = step.unwrap_or_default();
        self.check_step_is_kept(&snapshot, &step, decision.status.rollout.as_ref().unwrap());
        let had_slot = |cluster: &str| {
            step.in_flight.iter().any(|started| started.cluster == cluster)
                || step.failed.iter().any(|failure| failure.cluster == cluster)
        };
        let mut in_flight = decision.status.rollout.iter().flat_map(|step| &step.in_flight);
        let has_work = |cluster: &str| {
            snapshot.works.iter().any(|(key, work)| {
                *key.namespace == *cluster && work.revision == snapshot.replica_set.revision_id
            })
        };
        if in_flight.any(|started| !had_slot(&started.cluster) && !has_work(&started.cluster))
            && self.settings.max_concurrency.is_some()
        {
            let seen_failing = snapshot.works.iter().filter(|(_, work)| {
                work.progress == Progress::Failed && work.revision == snapshot.replica_set.revision_id
            });
            let known = seen_failing
                .map(|(key, _)| &*key.namespace)
                .chain(step.failed.iter().map(|failure| &*failure.cluster));
            let still_failing: BTreeSet<_> = known
                .filter(|cluster| {
                    self.reports.get(cluster) == Some(&false) && !self.hub.has_recovered(cluster)
                })
                .collect();
            assert!(
                still_failing.len() <= self.settings.max_failures,
                "a cluster started past {still_failing:?}"
            );
        }
        self.replicas[replica].unsent =
            decision.writes.into_iter().map(|write| (snapshot.clone(), write)).collect();
    }

    fn send(&mut self, replica: usize) {
        let unsent = &mut self.replicas[replica].unsent;
        self.random.shuffle(unsent);
        let Some((snapshot, write)) = unsent.pop() else { return };
        let cluster = &*write.work.namespace;
        let before = self.hub.version_on(cluster);
        self.hub.write(&snapshot, &write);
        match self.hub.version_on(cluster) {
            None if before.is_some() => assert!(self.churned.contains(cluster), "{cluster} lost its work"),
            after => assert!(after >= before, "{cluster} went back from {before:?} to {after:?}"),
        }
    }

    /// However stale the cached works are, only a report, a deadline or leaving frees a concurrency slot, and only a
    /// success clears a failure.
    fn check_step_is_kept(&self, snapshot: &Snapshot, before: &RolloutStep, after: &RolloutStep) {
        for started_cluster in &before.in_flight {
            let may_end = self.reports.contains_key(&*started_cluster.cluster)
                || started_cluster.since.0 + DEADLINE <= self.hub.now
                || snapshot.targets.placement_of(&started_cluster.cluster).is_none();
            assert!(may_end || after.in_flight.contains(started_cluster), "{started_cluster:?} is forgotten");
        }
        for failure in before.failed.iter().filter(|failure| !self.passed.contains(&*failure.cluster)) {
            assert!(after.failed.contains(failure), "{failure:?} is forgotten");
        }
    }

    fn check_strategy(&self) {
        let started =
            CLUSTERS.into_iter().filter_map(|cluster| Some((cluster, self.hub.current_work(cluster)?)));
        let started: Vec<_> = started.collect();
        if self.settings.has_canary && !self.passed.contains(CLUSTERS[0]) {
            assert!(started.iter().all(|(cluster, _)| *cluster == CLUSTERS[0]), "the canary was overtaken");
        }
        let holds_slot = |since: Timestamp| self.hub.now < since + DEADLINE;
        let running = started.iter().filter(|(cluster, work)| {
            !self.churned.contains(cluster)
                && matches!(work.progress, Progress::Running { since } if holds_slot(since))
        });
        let running: Vec<_> = running.map(|(cluster, _)| *cluster).collect();
        match self.settings.max_concurrency {
            Some(slots) => assert!(running.len() <= slots, "{running:?} run at once"),
            None if self.settings.has_churn => {}
            None => assert!(
                running.windows(2).all(|pair| hub::group_of(pair[0]) == hub::group_of(pair[1])),
                "{running:?}"
            ),
        }
    }

    /// With no further faults the rollout completes. A failure of a cluster that has left counts until the template
    /// changes.
    fn converge(&mut self) {
        (0..CLUSTERS.len() * 2).for_each(|index| self.send(index % 2));
        if self.settings.has_churn {
            self.change_template();
        }
        for _ in 0..CLUSTERS.len() * 4 {
            self.replicas[0].seen = self.hub.latest();
            self.reconcile(0);
            (0..CLUSTERS.len()).for_each(|_| self.send(0));
            self.check_strategy();
            CLUSTERS.into_iter().for_each(|cluster| self.report(cluster, true));
            self.hub.now += SignedDuration::from_secs(5);
        }
        let Snapshot { replica_set, targets, works, .. } = self.hub.snapshot(self.hub.latest());
        assert!(replica_set.status.conditions.is_true(PLACEMENT_ROLLED_OUT), "{:?}", replica_set.status);
        assert!(works.iter().map(|(key, _)| &key.namespace).eq(targets.0[0].members.keys()));
        assert!(works.iter().all(|(_, work)| work.revision == replica_set.revision_id));
    }
}

fn check_completion(Snapshot { replica_set, targets, works, .. }: &Snapshot) {
    for cluster in targets.0[0].members.keys() {
        let current = works
            .iter()
            .find(|(key, work)| key.namespace == *cluster && work.revision == replica_set.revision_id);
        let progress = current.map(|(_, work)| work.progress);
        assert!(matches!(progress, Some(Progress::Succeeded { .. })), "complete with {cluster} {progress:?}");
    }
}

#[test]
fn limits_hold_through_any_history_and_the_rollout_converges() {
    let seeds = std::env::var("WINDROSE_SEEDS").map_or(200, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let mut run = RolloutSimulation::new(seed);
        // Shown only if the test fails, where the last line names the seed.
        println!("seed {seed}: {:?}", run.settings);
        (0..1000).for_each(|_| run.step());
        run.converge();
    }
}
