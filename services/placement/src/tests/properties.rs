//! Seeded random fleets, specs and interruptions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fastrand::Rng;
use windrose_api::cluster::{GROUP_INDEX_LABEL, GROUP_NAME_LABEL, membership_hash};
use windrose_proto::v1::ClusterOutcome;

use super::decisions::grouping;
use super::explanations::{ask, everything};
use super::spread::{over, spreading};
use super::*;
use crate::decide::SchedulePlan;
use crate::decisions::{DecisionContent, DecisionEntry, DecisionWrite, StoredDecision, decision_name, plan};

fn any_cluster(rng: &mut Rng, number: usize) -> Value {
    let mut yes_or_no = |one_in| if rng.usize(..one_in) == 0 { "yes" } else { "no" };
    let labels = format!("canary={} edge={} off={}", yes_or_no(8), yes_or_no(3), yes_or_no(5));
    let cluster = cluster(&format!("c{number:03} {labels} zone={}", rng.u8(..3)));
    let effect = rng.choice(["NoSelect", "NoSelectIfNew"]);
    let taints = if rng.u8(..10) == 0 { json!([{"key": "down", "effect": effect}]) } else { json!([]) };
    with_cpu(with(cluster, "spec.taints", taints), &rng.u8(1..9).to_string())
}

fn any_spec(rng: &mut Rng, fleet: usize) -> Value {
    let groups = rng.choice([&[][..], &[], &["canary"], &["canary", "edge"], &["edge", "canary"]]).unwrap();
    let mut spec =
        grouping(groups, &rng.choice([json!("100%"), json!("100%"), json!("30%"), json!(120)]).unwrap());
    let in_cel = cel("managedCluster.metadata.labels.off == 'no'");
    spec["predicates"] =
        requiring(&rng.choice([json!({}), labelled("off", "no"), in_cel]).unwrap())["predicates"].take();
    spec["numberOfClusters"] = json!(rng.bool().then(|| rng.usize(..=fleet)));
    spec["sortBy"] = json!(rng.choice(["ClusterName", "Score"]));
    spec["scoreRateLimit"] = "0s".into();
    spec["prioritizerPolicy"] =
        json!({"configurations": [built_in("ResourceAllocatableCPU", rng.i32(-1..=1))]});
    if rng.u8(..4) == 0 {
        let constraint =
            over("zone", rng.usize(1..4), rng.choice(["DoNotSchedule", "ScheduleAnyway"]).unwrap());
        spec["spreadPolicy"] = json!({"spreadConstraints": [constraint]});
    }
    spec
}

fn decision_hash_of(decisions: &StoredDecisions) -> String {
    membership_hash(decisions.values().map(|stored| &stored.content).flat_map(
        |DecisionContent { labels, entries, .. }| {
            let index = labels[GROUP_INDEX_LABEL].parse().unwrap();
            let name = labels[GROUP_NAME_LABEL].as_str();
            entries.iter().map(move |entry| (&*entry.cluster_name, index, name))
        },
    ))
}

/// The writes of each batch in a random order.
fn shuffled(rng: &mut Rng, mut batches: Vec<Vec<DecisionWrite>>) -> Vec<DecisionWrite> {
    batches.iter_mut().for_each(|batch| rng.shuffle(batch));
    batches.concat()
}

#[test]
fn a_cluster_that_stays_selected_is_in_some_decision_at_every_moment() {
    let mut confirmations = 0;
    let mut copies = 0;
    for seed in 0..25 {
        let rng = &mut Rng::with_seed(seed);
        let size = rng.usize(150..400);
        let mut model = hub((0..size).map(|number| any_cluster(rng, number)));
        model.place("app", any_spec(rng, size));
        for _ in 0..8 {
            for _ in 0..rng.usize(..20) {
                let number = rng.usize(..size + 20);
                drop(if rng.bool() {
                    model.put(any_cluster(rng, number))
                } else {
                    model.remove(&format!("c{number:03}"))
                });
            }
            if rng.bool() {
                model.put_placement("app", any_spec(rng, size)).unwrap();
            }
            let explained = ask(&model, &model.placements["app"]["spec"], &everything()).clusters;
            let selected =
                explained.into_iter().filter(|explanation| explanation.outcome() == ClusterOutcome::Selected);
            let selected: BTreeSet<_> = selected.map(|explanation| explanation.cluster).collect();
            let staying = &selected & &model.decided("app");

            let SchedulePlan { write_batches: batches, status, .. } = model.decide("app").unwrap();
            let writes = shuffled(rng, batches);
            let crash_after = if rng.bool() { rng.usize(..=writes.len()) } else { writes.len() };
            for write in &writes[..crash_after] {
                model.apply_write("app", write);
                assert!(staying.is_subset(&model.decided("app")), "seed {seed}");
                assert!(model.decisions("app").values().all(|stored| stored.content.entries.len() <= 100));
                confirmations += usize::from(matches!(write, DecisionWrite::Confirm(_)));
                copies += usize::from(
                    matches!(write, DecisionWrite::Put(name, _) if writes.contains(&DecisionWrite::Delete(name.clone()))),
                );
            }
            if crash_after == writes.len() {
                assert_eq!(model.decided("app"), selected, "seed {seed}: the explanation holds");
                assert_eq!(
                    status.decision_digest,
                    Some(decision_hash_of(&model.decisions("app"))),
                    "seed {seed}"
                );
                assert_is_tidy(&model, &status);
                assert_eq!(model.plan("app").unwrap(), 0, "seed {seed}: it has settled");
            }
        }
    }
    assert!(confirmations > 0 && copies > 0, "the hard cases came up: {confirmations}, {copies}");
}

/// No spare PlacementDecision, no empty one, no cluster twice, and each group in order across its PlacementDecisions.
fn assert_is_tidy(model: &InMemoryScheduler, status: &PlacementStatus) {
    let decisions = model.decisions("app");
    assert_eq!(
        decisions.len(),
        status.decision_groups.iter().map(|group| group.decisions.len()).sum::<usize>()
    );
    let by_score = model.placements["app"]["spec"]["sortBy"] == "Score";
    for group in &status.decision_groups {
        let entries = group.decisions.iter().flat_map(|name| &decisions[name.as_str()].content.entries);
        let order: Vec<_> = entries
            .map(|entry| (entry.score.filter(|_| by_score).map(|score| -score), &entry.cluster_name))
            .collect();
        assert!(order.is_sorted_by(|a, b| a < b));
        assert_eq!(order.len(), usize::try_from(group.cluster_count).unwrap());
        assert_eq!(group.decisions.len(), order.len().div_ceil(100).max(1));
    }
}

/// A scheduler part-way through a plan, and the versions that it believes the PlacementDecisions have.
#[derive(Default)]
struct Replica {
    cached: StoredDecisions,
    writes: Vec<DecisionWrite>,
}

impl Replica {
    /// Plans, from a view of any age, to distribute the same six clusters anew.
    fn new(rng: &mut Rng, view: &StoredDecisions) -> Self {
        let mut entry_lists = vec![Vec::new(); rng.usize(1..4)];
        for cluster in ["a", "b", "c", "d", "e", "f"] {
            let hand = rng.usize(..entry_lists.len());
            entry_lists[hand].push(DecisionEntry { cluster_name: cluster.into(), score: None });
        }
        let content = |entries| DecisionContent { owner: String::new(), labels: BTreeMap::new(), entries };
        let wanted = entry_lists
            .into_iter()
            .zip(1..)
            .map(|(hand, number)| (decision_name("app", number), content(hand)));
        let mut writes = shuffled(rng, plan("app", view, &wanted.collect()));
        writes.reverse();
        Self { cached: view.clone(), writes }
    }

    /// Takes the next write as the API server would: only if the PlacementDecision is unchanged since it was read.
    fn write(&mut self, hub: &mut StoredDecisions, version: usize) {
        let Some(write) = self.writes.pop() else { return };
        let (DecisionWrite::Put(name, _) | DecisionWrite::Confirm(name) | DecisionWrite::Delete(name)) =
            &write;
        if hub.get(name) != self.cached.get(name) {
            return self.writes.clear();
        }
        let content = match &write {
            DecisionWrite::Put(_, content) => Some(content.clone()),
            DecisionWrite::Confirm(_) => Some(hub[name].content.clone()),
            DecisionWrite::Delete(_) => None,
        };
        let stored = content.map(|content| {
            let name = name.clone();
            let version = version.to_string();
            Arc::new(StoredDecision {
                name,
                uid: String::new(),
                version,
                terminating: false,
                placement: "app".into(),
                content,
            })
        });
        for decisions in [hub, &mut self.cached] {
            decisions.remove(name);
            decisions.extend(stored.clone().map(|stored| (name.clone(), stored)));
        }
    }
}

#[test]
fn racing_schedulers_with_stale_views_lose_no_cluster() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut hub = StoredDecisions::new();
        let mut first = Replica::new(rng, &hub);
        (0..3).for_each(|version| first.write(&mut hub, version));
        let mut history = vec![hub.clone()];
        let mut replicas = <[Replica; 3]>::default();
        for version in 3..120 {
            let replica = &mut replicas[rng.usize(..3)];
            if replica.writes.is_empty() || rng.u8(..10) == 0 {
                let age = rng.usize(..history.len().min(4));
                *replica = Replica::new(rng, &history[history.len() - 1 - age]);
            }
            replica.write(&mut hub, version);
            assert_eq!(clusters_in(&hub).collect::<BTreeSet<_>>().len(), 6, "seed {seed}, version {version}");
            history.push(hub.clone());
        }
    }
}

#[test]
fn a_placement_that_is_not_enqueued_has_nothing_to_write() {
    let mut not_enqueued = 0;
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let mut model = hub((0..6).map(|number| any_cluster(rng, number)));
        model.place("app", any_spec(rng, 6));
        for _ in 0..60 {
            let number = rng.usize(..8);
            let enqueued = if rng.u8(..4) == 0 {
                model.remove(&format!("c{number:03}"))
            } else {
                model.put(any_cluster(rng, number))
            };
            let status = model.status("app");
            let writes = model.schedule("app").unwrap();
            if enqueued.is_empty() {
                assert_eq!((writes, model.status("app")), (0, status), "seed {seed}");
                not_enqueued += 1;
            }
        }
    }
    assert!(not_enqueued > 100, "{not_enqueued}");
}

#[test]
fn a_first_selection_keeps_within_every_strict_skew() {
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let clusters: Vec<_> = (0..rng.usize(1..30)).map(|number| any_cluster(rng, number)).collect();
        let skews = [("zone", rng.usize(1..4)), ("edge", rng.usize(1..4))];
        let spec = spreading(
            rng.bool().then(|| rng.usize(1..20)),
            &skews.map(|(key, skew)| over(key, skew, "DoNotSchedule")),
        );
        let mut model = hub(clusters.clone());
        model.place("app", with(spec, "tolerations", json!([{"key": "down"}])));
        let selected = model.decided("app");
        assert!(!selected.is_empty());
        for (key, skew) in skews {
            let mut counts = BTreeMap::<_, usize>::new();
            for metadata in clusters.iter().map(|cluster| &cluster["metadata"]) {
                let is_selected = selected.contains(metadata["name"].as_str().unwrap());
                *counts.entry(metadata["labels"][key].as_str()).or_default() += usize::from(is_selected);
            }
            assert!(counts.values().max().unwrap() - counts.values().min().unwrap() <= skew, "seed {seed}");
        }
    }
}
