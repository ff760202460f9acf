//! What a reconcile costs, from the cache to the list of writes. Run with `cargo bench -p windrose-placement`.

#![allow(clippy::unwrap_used, reason = "a benchmark that cannot be set up should stop")]

use std::hint::black_box;

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use serde_json::{Value, json};
use windrose_api::cluster::CLUSTER_SET_LABEL;
use windrose_placement::model::InMemoryScheduler;

const CLUSTERS: usize = 10_000;
const PLACEMENTS: usize = 1_000;

fn cluster(number: usize, team: usize) -> Value {
    let labels = json!({
        CLUSTER_SET_LABEL: "fleet",
        "env": "prod",
        "team": team.to_string(),
        "zone": (number % 12).to_string(),
    });
    let resources = json!({"cpu": number * 7919 % 512, "memory": "64Gi"});
    json!({
        "metadata": {"name": format!("cluster-{number}"), "labels": labels},
        "spec": {"hubAcceptsClient": true},
        "status": {"allocatable": resources, "capacity": resources},
    })
}

fn fleet() -> InMemoryScheduler {
    let mut model = InMemoryScheduler::default();
    model.bind("fleet", &json!({})).unwrap();
    for number in 0..CLUSTERS {
        model.put_cluster(cluster(number, number % PLACEMENTS)).unwrap();
    }
    model
}

fn with_label(key: &str, value: &str) -> Value {
    json!({"predicates": [{"requiredClusterSelector": {"labelSelector": {"matchLabels": {key: value}}}}]})
}

fn one_placement(criterion: &mut Criterion) {
    let by_cpu = json!({"configurations": [{"scoreCoordinate": {"builtIn": "ResourceAllocatableCPU"}}]});
    let over_zones = json!({"spreadConstraints": [{"topologyKey": "zone", "topologyKeyType": "Label"}]});
    let cel = json!({"celSelector": {"celExpressions": ["managedCluster.metadata.labels.env == 'prod'"]}});
    let mut group = criterion.benchmark_group("one placement over 10,000 clusters");
    for (name, spec) in [
        ("all by label", with_label("env", "prod")),
        ("best 100 by CPU", json!({"numberOfClusters": 100, "prioritizerPolicy": by_cpu})),
        ("100 spread over zones", json!({"numberOfClusters": 100, "spreadPolicy": over_zones})),
        ("all by CEL, results cached", json!({"predicates": [{"requiredClusterSelector": cel}]})),
    ] {
        let mut model = fleet();
        model.put_placement("app", spec).unwrap();
        model.schedule("app").unwrap();
        group.bench_function(name, |bencher| bencher.iter(|| model.plan(black_box("app")).unwrap()));
    }
    let unscheduled = || {
        let mut model = fleet();
        model.put_placement("app", with_label("env", "prod")).unwrap();
        model
    };
    group.sample_size(10).bench_function("all by label, first reconcile", |bencher| {
        let plan = |model: &mut InMemoryScheduler| assert_eq!(model.plan("app").unwrap(), CLUSTERS / 100);
        bencher.iter_batched_ref(unscheduled, plan, BatchSize::PerIteration);
    });
    group.finish();
}

/// A cluster moves between two teams, each of which has a placement.
fn one_label_change(criterion: &mut Criterion) {
    let mut model = fleet();
    for team in (0..PLACEMENTS).map(|team| team.to_string()) {
        model.put_placement(&team, with_label("team", &team)).unwrap();
        model.schedule(&team).unwrap();
    }
    let mut team = 0;
    criterion.bench_function("one label change among 1,000 placements", |bencher| {
        bencher.iter(|| {
            team = 1 - team;
            let enqueued = model.put_cluster(cluster(0, team)).unwrap();
            assert_eq!(enqueued.len(), 2);
            for placement in enqueued {
                assert_eq!(model.schedule(&placement.name).unwrap(), 1);
            }
        });
    });
}

criterion_group!(benches, one_placement, one_label_change);
criterion_main!(benches);
