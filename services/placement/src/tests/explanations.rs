//! What a caller is told.

use windrose_proto::v1::{ClusterOutcome, ConditionStatus, ExplainPlacementResponse};

use super::spread::{over, spreading};
use super::*;
use crate::explain::{ExplainQuery, explain};

pub(super) fn everything() -> ExplainQuery {
    ExplainQuery { cluster: String::new(), sees_all: true, page_size: 1000, page_token: String::new() }
}

pub(super) fn ask(model: &InMemoryScheduler, spec: &Value, query: &ExplainQuery) -> ExplainPlacementResponse {
    let placement = json!({"metadata": {"name": "app", "namespace": NAMESPACE}, "spec": spec});
    explain(&model.cache, serde_json::from_value(placement).unwrap(), query, model.now).unwrap()
}

fn reasons(model: &InMemoryScheduler, spec: &Value) -> Vec<String> {
    let clusters = ask(model, spec, &everything()).clusters;
    clusters
        .iter()
        .map(|explanation| {
            format!("{} {:?}: {}", explanation.cluster, explanation.outcome(), explanation.reason)
        })
        .collect()
}

#[test]
fn every_cluster_gets_its_reason() {
    let mut model = InMemoryScheduler::default();
    model.now = at(100);
    model.bind("fleet", &set_by(&json!({"matchLabels": {"in": "yes"}}))).unwrap();
    let canary = |name| cluster(&format!("{name} in=yes canary=yes"));
    let tainted = |name, taint| with(canary(name), "spec.taints", json!([taint]));
    for cluster in [
        canary("a"),
        canary("b"),
        cluster("c in=yes"),
        cluster("d"),
        with(canary("e"), "metadata.deletionTimestamp", json!(at(1))),
        tainted("f", json!({"key": "gpu", "value": "busy", "effect": "NoSelect"})),
        tainted("g", json!({"key": "down", "effect": "NoSelect", "timeAdded": at(0)})),
        tainted("h", json!({"key": "down", "effect": "NoSelect"})),
    ] {
        model.put(cluster);
    }
    let spec = with(requiring(&labelled("canary", "yes")), "numberOfClusters", 1.into());
    let spec = with(spec, "tolerations", json!([{"key": "down", "tolerationSeconds": 60}]));
    assert_eq!(
        reasons(&model, &spec),
        [
            "a Selected: passes every test and ranks 1 of 2",
            "b Outranked: ranks 2 of 2, and numberOfClusters is 1",
            "c Unmatched: label canary is missing",
            "d NotCandidate: not in any of the placement's cluster sets",
            "e NotCandidate: being deleted",
            "f Tainted: taint gpu=busy:NoSelect is not tolerated",
            "g Tainted: taint down:NoSelect was tolerated until 1970-01-01T00:01:00Z",
            "h Tainted: taint down:NoSelect has no timeAdded for tolerationSeconds to count from",
        ]
    );
    let restricted = ask(&model, &spec, &ExplainQuery { sees_all: false, ..everything() });
    assert_eq!(
        restricted.clusters.iter().map(|explanation| &*explanation.cluster).collect::<String>(),
        "abcefgh"
    );
}

#[test]
fn each_predicate_gives_a_reason() {
    let claim = json!({"claimSelector": {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}});
    let alternatives = [claim, cel("false"), cel("managedCluster.metadata.lables.env == 'prod'")];
    let spec =
        json!({"predicates": alternatives.map(|selector| json!({"requiredClusterSelector": selector}))});
    let reason = reasons(&hub([cluster("a")]), &spec).remove(0);
    let expected = "a Unmatched: predicates[0]: claim gpu is missing; \
                    predicates[1]: celExpressions[0] is false; \
                    predicates[2]: celExpressions[0]: evaluation failed";
    assert!(reason.starts_with(expected) && reason.contains("lables"), "{reason}");
}

#[test]
fn a_long_reason_is_cut() {
    let predicate = json!({"requiredClusterSelector": labelled("env", "prod")});
    let reason = reasons(&hub([cluster("a")]), &json!({"predicates": vec![predicate; 1000]})).remove(0);
    assert!(reason.len() < 1100 && reason.ends_with("..."), "{reason}");
}

#[test]
fn the_spread_policy_gives_a_reason() {
    let model = hub(["a", "b zone=1", "c zone=1", "d zone=1", "e zone=2", "f zone=2"].map(cluster));
    let reasons = reasons(&model, &spreading(Some(3), &[over("zone", 1, "DoNotSchedule")]));
    assert_eq!(reasons[0], "a Skewed: label zone, which the spread policy needs, is missing");
    assert_eq!(reasons[3], "d Skewed: one more with label zone=1 would exceed maxSkew 1");
    assert_eq!(reasons[5], "f Outranked: ranks 6 of 6, and numberOfClusters is 3");
}

#[test]
fn a_draft_is_scored_against_the_saved_decisions_and_changes_nothing() {
    let mut model = hub([with_cpu(cluster("a"), "1"), with_cpu(cluster("b"), "8")]);
    model.place("app", json!({"numberOfClusters": 1}));
    let by_cpu = json!({"configurations": [built_in("ResourceAllocatableCPU", 2)]});
    let answer = ask(&model, &json!({"numberOfClusters": 1, "prioritizerPolicy": by_cpu}), &everything());
    let weights: Vec<_> =
        answer.prioritizers.iter().map(|prioritizer| (&*prioritizer.name, prioritizer.weight)).collect();
    assert_eq!(weights, [("Balance", 1), ("Steady", 1), ("ResourceAllocatableCPU", 2)]);
    let rows = answer.clusters.iter().map(|explanation| {
        (explanation.outcome(), explanation.in_decisions, explanation.total_score, &explanation.scores[..])
    });
    let expected = [
        (ClusterOutcome::Outranked, true, 0, &[100, 100, -100][..]),
        (ClusterOutcome::Selected, false, 300, &[100, 0, 100]),
    ];
    assert_eq!(rows.collect::<Vec<_>>(), expected);
    assert_eq!(model.place("other", json!({"numberOfClusters": 1})), "b");
}

#[test]
fn a_misconfiguration_is_the_whole_answer() {
    let answer = ask(&hub([cluster("a")]), &json!({"numberOfClusters": -1}), &everything());
    assert_eq!((answer.conditions[0].status(), answer.clusters.len()), (ConditionStatus::True, 0));
}
