//! Simulates a workload that moves between clusters: failover, a dependency and a replica split.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use fastrand::Rng;
use jiff::SignedDuration;
use serde_json::json;
use windrose_rollout::Progress;

use super::FanoutReplica;
use super::hub::{CLUSTERS, FakeHub};
use crate::decide::snapshot::DependencyStatus;

const COPIES: usize = 2;
const TOTAL: u64 = 11;

struct MoveSimulation {
    random: Rng,
    hub: FakeHub,
    replicas: [FanoutReplica; 2],
    selected: Vec<&'static str>,
    /// The clusters that have not been selected yet.
    spare: Vec<&'static str>,
    /// The clusters on which the dependency has succeeded.
    dependency_ready: HashSet<Arc<str>>,
    /// The clusters that have reported healthy.
    healthy: BTreeSet<&'static str>,
    /// A cache that lacks a work can miss that one cluster replaces another, and then errs towards a block.
    has_stale_works: bool,
    /// The healthy copies that must remain. Only `keepUntilReplaced: true` waits for every selected cluster.
    min_copies: usize,
}

impl MoveSimulation {
    fn new(seed: u64, is_split: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut hub = FakeHub::new(&json!({"type": "All"}));
        let keeps_all = is_split || random.bool();
        let split = is_split.then(|| json!({"total": TOTAL, "target": {"kind": "App", "name": "web"}}));
        let manifest =
            json!({"apiVersion": "v1", "kind": "App", "metadata": {"name": "web"}, "spec": {"replicas": 0}});
        hub.edit(&json!({
            "manifestWorkTemplate": {"workload": {"manifests": [manifest]}},
            "failover": {"keepUntilReplaced": keeps_all.then_some(true)},
            "dependsOn": [{"name": "base"}],
            "replicaSplit": split,
        }));
        let mut spare = CLUSTERS.to_vec();
        random.shuffle(&mut spare);
        let selected = spare.split_off(spare.len() - COPIES);
        spare.iter().for_each(|cluster| hub.toggle(cluster));
        let replicas = [(); 2].map(|()| FanoutReplica { seen: hub.latest(), unsent: Vec::new() });
        Self {
            min_copies: if keeps_all { COPIES } else { 1 },
            has_stale_works: random.u8(0..3) > 0,
            random,
            hub,
            replicas,
            selected,
            spare,
            dependency_ready: HashSet::new(),
            healthy: BTreeSet::new(),
        }
    }

    fn step(&mut self) {
        let replica = self.random.usize(0..2);
        let cluster = self.random.choice(CLUSTERS).unwrap();
        match self.random.u32(0..100) {
            0..2 => self.replace_one(),
            2 => self.replicas[replica] = FanoutReplica { seen: self.hub.latest(), unsent: Vec::new() },
            3..15 => _ = self.dependency_ready.insert(cluster.into()),
            15..30 => self.report(cluster),
            30..60 => {
                let watch = self.random.usize(0..3);
                let seen = &mut self.replicas[replica].seen[watch];
                *seen = self.random.usize(*seen..=self.hub.latest()[watch]);
            }
            60..80 if self.replicas[replica].unsent.is_empty() => self.reconcile(replica),
            _ => self.send(replica),
        }
    }

    fn replace_one(&mut self) {
        let Some(new) = self.spare.pop() else { return };
        self.selected[self.random.usize(0..COPIES)] = new;
        self.hub.select(&self.selected.iter().copied().collect());
    }

    fn report(&mut self, cluster: &'static str) {
        self.healthy.extend(self.hub.report(cluster, true).then_some(cluster));
    }

    fn reconcile(&mut self, replica: usize) {
        if !self.has_stale_works {
            self.replicas[replica].seen[1] = self.hub.latest()[1];
        }
        let mut snapshot = self.hub.snapshot(self.replicas[replica].seen);
        snapshot.dependencies =
            vec![DependencyStatus { name: "base".into(), succeeded_on: Some(self.dependency_ready.clone()) }];
        let Some(decision) = self.hub.decide(&snapshot) else { return };
        if !self.hub.record_status(&snapshot.replica_set, &decision.status) {
            return;
        }
        self.replicas[replica].unsent =
            decision.writes.into_iter().map(|write| (snapshot.clone(), write)).collect();
    }

    fn send(&mut self, replica: usize) {
        let unsent = &mut self.replicas[replica].unsent;
        self.random.shuffle(unsent);
        let Some((snapshot, write)) = unsent.pop() else { return };
        let before = self.healthy_copies();
        self.hub.write(&snapshot, &write);
        assert!(
            self.dependency_ready.contains(&write.work.namespace),
            "{write:?} is ahead of the dependency"
        );
        let cluster = &write.work.namespace;
        assert!(
            self.healthy_copies() >= before.min(self.min_copies),
            "{cluster} lost a copy that has no replacement"
        );
    }

    fn healthy_copies(&self) -> usize {
        self.healthy.iter().filter(|cluster| self.hub.manifest_on(cluster).is_some()).count()
    }

    /// Left alone, the selected clusters and no others run the workload.
    fn settle(&mut self) {
        self.dependency_ready.extend(CLUSTERS.map(Arc::from));
        (0..CLUSTERS.len() * 2).for_each(|index| self.send(index % 2));
        for round in 0..6 {
            if round == 3 && self.has_stale_works {
                self.hub.confirm_removal();
            }
            self.replicas[0].seen = self.hub.latest();
            self.reconcile(0);
            (0..CLUSTERS.len()).for_each(|_| self.send(0));
            CLUSTERS.into_iter().for_each(|cluster| self.report(cluster));
            self.hub.now += SignedDuration::from_secs(1);
        }
        let works = self.hub.snapshot(self.hub.latest()).works;
        self.selected.sort_unstable();
        assert_eq!(
            works.iter().map(|(key, _)| &*key.namespace).collect::<Vec<_>>(),
            self.selected,
            "{:?}",
            self.hub.replica_set().status.removal
        );
        assert!(works.iter().all(|(_, work)| matches!(work.progress, Progress::Succeeded { .. })));
    }
}

#[test]
fn a_move_keeps_the_copies_follows_the_dependency_and_ends_with_the_whole_total() {
    for seed in 0..std::env::var("WINDROSE_SEEDS").map_or(100, |count| count.parse().unwrap()) {
        // Shown only if the test fails, where the last line names the seed.
        println!("seed {seed}");
        let is_split = seed % 3 == 0;
        let mut run = MoveSimulation::new(seed, is_split);
        (0..500).for_each(|_| run.step());
        run.settle();
        let share =
            |cluster: &&str| run.hub.manifest_on(cluster).unwrap()["spec"]["replicas"].as_u64().unwrap();
        assert_eq!(run.selected.iter().map(share).sum::<u64>(), if is_split { TOTAL } else { 0 });
    }
}
