//! Clusters that join, go offline or return in the middle of a rollout.

use serde_json::{Value, json};
use windrose_api::cluster::Connectivity;
use windrose_api::work::PLACEMENT_ROLLED_OUT;

use super::hub::{CLUSTERS, FakeHub};

/// Version 1 is good on every cluster but `g`, which is not selected.
fn hub() -> FakeHub {
    let mut hub = FakeHub::new(&json!({"type": "All"}));
    hub.toggle("g");
    settle(&mut hub, |_| true);
    hub
}

fn settle(hub: &mut FakeHub, is_healthy: impl Fn(&str) -> bool) {
    for _ in 0..=CLUSTERS.len() {
        hub.reconcile();
        CLUSTERS.into_iter().for_each(|cluster| _ = hub.report(cluster, is_healthy(cluster)));
    }
}

fn use_strategy(hub: &mut FakeHub, strategy: &Value) {
    hub.edit(&json!({"placementRefs": [{"name": "all", "rolloutStrategy": strategy}]}));
}

#[test]
fn a_cluster_that_joins_a_rollout_that_cannot_go_on_gets_the_last_good_revision() {
    let gate = json!([{"name": "go", "after": {"groupIndex": 0}, "approval": true}]);
    for (gates, is_paused, is_canary_healthy) in
        [(gate, false, true), (json!([]), true, true), (json!([]), false, false)]
    {
        let mut hub = hub();
        use_strategy(&mut hub, &json!({"type": "ProgressivePerGroup", "gates": gates}));
        hub.change_template();
        assert_eq!(hub.reconcile(), "a");
        hub.edit(&json!({"paused": is_paused}));
        hub.toggle("g");
        settle(&mut hub, |cluster| cluster != "a" || is_canary_healthy);
        assert_eq!(hub.version_on("g"), Some(1), "{:?}", hub.replica_set().status);

        use_strategy(&mut hub, &json!({"type": "All"}));
        hub.edit(&json!({"paused": false}));
        hub.reconcile();
        assert_eq!(hub.version_on("g"), Some(hub.version()));
    }
}

#[test]
fn a_revision_becomes_good_without_an_offline_cluster_which_then_catches_up() {
    let mut hub = hub();
    use_strategy(&mut hub, &json!({"type": "Progressive", "progressive": {"maxConcurrency": 1}}));
    hub.connect("b", Connectivity::Offline);
    hub.change_template();
    settle(&mut hub, |_| true);
    let replica_set = hub.replica_set();
    assert_eq!(replica_set.status.current_revision.as_deref(), Some(&*replica_set.revision_id));
    let condition = replica_set.status.conditions.get(PLACEMENT_ROLLED_OUT).unwrap();
    assert!(condition.is_true() && condition.message.ends_with("; b is offline"), "{condition:?}");

    hub.connect("b", Connectivity::default());
    assert_eq!(hub.reconcile(), "b");
}

#[test]
fn a_revision_does_not_become_good_while_every_cluster_is_offline() {
    let mut hub = hub();
    CLUSTERS.into_iter().for_each(|cluster| hub.connect(cluster, Connectivity::Offline));
    hub.change_template();
    hub.reconcile();
    hub.reconcile();
    let replica_set = hub.replica_set();
    assert_ne!(replica_set.status.current_revision.as_deref(), Some(&*replica_set.revision_id));
    assert!(!replica_set.status.conditions.is_true(PLACEMENT_ROLLED_OUT));
}
