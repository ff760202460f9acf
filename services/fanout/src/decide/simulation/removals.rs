//! Simulates default settings, and users who make mistakes: selections that empty, shrink or move, outages, pauses,
//! restores, and now and then a confirmation.

use std::collections::BTreeSet;

use fastrand::Rng;
use jiff::SignedDuration;
use serde_json::json;
use windrose_api::cluster::Connectivity;
use windrose_api::work::REMOVAL_BLOCKED;

use super::FanoutReplica;
use super::hub::{CLUSTERS, FakeHub};

struct RemovalSimulation {
    random: Rng,
    hub: FakeHub,
    replicas: [FanoutReplica; 2],
    /// The clusters whose removal somebody has confirmed.
    confirmed: BTreeSet<String>,
    /// The clusters that have not been selected since the last restore.
    restored: BTreeSet<&'static str>,
    blocks: usize,
    removals: usize,
}

impl RemovalSimulation {
    fn new(seed: u64) -> Self {
        let mut hub = FakeHub::new(&json!({"type": "All"}));
        hub.reconcile();
        CLUSTERS.into_iter().for_each(|cluster| _ = hub.report(cluster, true));
        hub.reconcile();
        Self {
            random: Rng::with_seed(seed),
            replicas: [(); 2].map(|()| FanoutReplica { seen: hub.latest(), unsent: Vec::new() }),
            hub,
            confirmed: BTreeSet::new(),
            restored: BTreeSet::new(),
            blocks: 0,
            removals: 0,
        }
    }

    fn interfere(&mut self, confirms: bool) {
        let cluster = self.random.choice(CLUSTERS).unwrap();
        match self.random.u32(0..16) {
            0..8 => self.select_any(),
            8 => self.hub.connect(cluster, Connectivity::Offline),
            9..11 => self.hub.connect(cluster, Connectivity::Online { since: self.hub.now }),
            11 => self.hub.edit(&json!({"paused": self.random.u8(0..4) == 0})),
            12 => self.hub.change_template(),
            13 => {
                // No write stays in flight for this long.
                self.flush();
                self.hub.now += SignedDuration::from_mins(11);
                self.restart();
            }
            14 if confirms => self.confirmed.extend(self.hub.confirm_removal()),
            15 => {
                self.flush();
                self.hub.restore();
                self.restored =
                    CLUSTERS.into_iter().filter(|cluster| self.hub.manifest_on(cluster).is_some()).collect();
                self.select_any();
                self.restart();
            }
            _ => {}
        }
    }

    fn select_any(&mut self) {
        let size = self.random.usize(0..=CLUSTERS.len());
        let selected: BTreeSet<_> = self.random.choose_multiple(CLUSTERS, size).into_iter().collect();
        self.restored.retain(|cluster| !selected.contains(cluster));
        self.hub.select(&selected);
    }

    fn restart(&mut self) {
        self.replicas = [(); 2].map(|()| FanoutReplica { seen: self.hub.latest(), unsent: Vec::new() });
    }

    fn flush(&mut self) {
        (0..CLUSTERS.len() * 2).for_each(|index| self.send(index % 2));
    }

    fn step(&mut self) {
        let replica = self.random.usize(0..2);
        match self.random.u32(0..10) {
            0..2 => _ = self.hub.report(self.random.choice(CLUSTERS).unwrap(), self.random.u8(0..8) > 0),
            2..6 => {
                let watch = self.random.usize(0..3);
                let seen = &mut self.replicas[replica].seen[watch];
                *seen = self.random.usize(*seen..=self.hub.latest()[watch]);
            }
            6..8 if self.replicas[replica].unsent.is_empty() => self.reconcile(replica),
            _ => self.send(replica),
        }
    }

    fn reconcile(&mut self, replica: usize) {
        self.hub.now += SignedDuration::from_secs(1);
        let snapshot = self.hub.snapshot(self.replicas[replica].seen);
        let Some(decision) = self.hub.decide(&snapshot) else { return };
        if !self.hub.record_status(&snapshot.replica_set, &decision.status) {
            return;
        }
        self.blocks += usize::from(decision.status.conditions.is_true(REMOVAL_BLOCKED));
        self.replicas[replica].unsent =
            decision.writes.into_iter().map(|write| (snapshot.clone(), write)).collect();
    }

    fn send(&mut self, replica: usize) {
        let unsent = &mut self.replicas[replica].unsent;
        self.random.shuffle(unsent);
        let Some((snapshot, write)) = unsent.pop() else { return };
        let cluster = &*write.work.namespace;
        let had_copy = self.hub.manifest_on(cluster).is_some();
        self.hub.write(&snapshot, &write);
        if had_copy && self.hub.manifest_on(cluster).is_none() {
            self.removals += 1;
            let is_any_left = CLUSTERS.iter().any(|other| self.hub.manifest_on(other).is_some());
            assert!(is_any_left || !self.confirmed.is_empty(), "{cluster} lost the last copy unasked");
            assert!(
                !self.restored.contains(cluster) || self.confirmed.contains(cluster),
                "a restore cost {cluster} its copy"
            );
        }
    }

    /// Once every cluster is healthy and every block confirmed, the selected clusters and no others have a copy.
    fn settle(&mut self) {
        self.flush();
        self.hub.edit(&json!({"paused": false}));
        CLUSTERS.into_iter().for_each(|cluster| self.hub.connect(cluster, Connectivity::default()));
        for _ in 0..6 {
            self.hub.now += SignedDuration::from_mins(5);
            self.hub.reconcile();
            CLUSTERS.into_iter().for_each(|cluster| _ = self.hub.report(cluster, true));
            self.hub.confirm_removal();
        }
        let snapshot = self.hub.snapshot(self.hub.latest());
        let copies = snapshot.works.iter().map(|(key, _)| &key.namespace);
        assert!(copies.eq(snapshot.targets.0[0].members.keys()), "{:?}", snapshot.replica_set.status);
    }
}

#[test]
fn no_app_loses_its_last_copy_or_a_restored_one_unasked() {
    let mut blocks = 0;
    let mut removals = 0;
    for seed in 0..std::env::var("WINDROSE_SEEDS").map_or(24, |count| count.parse().unwrap()) {
        // Shown only if the test fails, where the last line names the seed.
        println!("seed {seed}");
        let mut run = RemovalSimulation::new(seed);
        for _ in 0..40 {
            run.interfere(seed % 4 == 0);
            (0..run.random.u32(0..50)).for_each(|_| run.step());
        }
        run.settle();
        blocks += run.blocks;
        removals += run.removals;
    }
    assert!(blocks > 0 && removals > 0, "{blocks} blocks and {removals} removals prove nothing");
}
