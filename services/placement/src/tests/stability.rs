//! What must not move a running workload, and who must not get one.

use windrose_api::cluster::{UNAVAILABLE_TAINT, UNREACHABLE_TAINT};

use super::*;
use crate::decisions::DecisionWrite;

fn tainted(name: &str, key: &str) -> Value {
    with(cluster(name), "spec.taints", json!([{"key": key, "effect": "NoSelect", "timeAdded": at(0)}]))
}

#[test]
fn an_offline_cluster_stays_selected_unless_toleration_seconds_say_otherwise_and_does_not_join() {
    for key in [UNREACHABLE_TAINT, UNAVAILABLE_TAINT] {
        let mut model = hub(["a", "b"].map(cluster));
        let timed = json!({"tolerations": [{"key": key, "operator": "Exists", "tolerationSeconds": 60}]});
        assert_eq!([model.place("plain", json!({})), model.place("timed", timed)], ["a b", "a b"]);
        model.put(tainted("a", key));
        model.now = at(60);
        assert_eq!(
            [model.reschedule("plain"), model.reschedule("timed"), model.place("new", json!({}))],
            ["a b", "b", "b"]
        );
    }
}

#[test]
fn an_offline_cluster_returns_when_a_mistake_is_corrected() {
    let mut model = hub(["a env=prod", "b env=prod"].map(cluster));
    let selecting = |env| requiring(&labelled("env", env));
    assert_eq!(model.place("app", selecting("prod")), "a b");
    model.put(tainted("a env=prod", UNREACHABLE_TAINT));
    model.put(tainted("c env=prod", UNREACHABLE_TAINT));
    assert_eq!([model.place("app", selecting("prdo")), model.place("app", selecting("prod"))], ["", "a b"]);
}

#[test]
fn an_offline_cluster_is_not_outranked_when_its_score_runs_out() {
    let mut model = hub(["a", "b"].map(cluster));
    model.score("a", "usage", 90, Some(60));
    model.score("b", "usage", 10, None);
    assert_eq!(model.place("app", with(by_usage(), "numberOfClusters", 1.into())), "a");
    model.put(tainted("a", UNREACHABLE_TAINT));
    model.now = at(60);
    assert_eq!(model.reschedule("app"), "a");
    model.put(cluster("a"));
    assert_eq!(model.reschedule("app"), "b");
}

#[test]
fn balance_chooses_for_a_new_placement_and_moves_none() {
    let only_balance = json!({"mode": "Exact", "configurations": [built_in("Balance", 10)]});
    for policy in [json!({}), only_balance] {
        let spec = json!({"numberOfClusters": 1, "prioritizerPolicy": policy});
        let mut model = hub([cluster("b env=prod")]);
        assert_eq!(model.place("app", spec.clone()), "b");
        model.place("other", requiring(&labelled("env", "prod")));
        model.put(cluster("a"));
        assert_eq!([model.reschedule("app"), model.place("new", spec)], ["b", "a"]);
    }
}

#[test]
fn deleting_the_decisions_moves_nothing() {
    let mut model = hub(["b", "c"].map(cluster));
    assert_eq!(model.place("app", json!({"numberOfClusters": 2})), "b c");
    model.put(cluster("a"));
    model.put(tainted("b", UNREACHABLE_TAINT));
    model
        .decisions("app")
        .into_keys()
        .for_each(|decision| model.apply_write("app", &DecisionWrite::Delete(decision)));
    assert_eq!(model.reschedule("app"), "b c");
}

#[test]
fn a_restored_placement_chooses_the_same_cluster_whichever_comes_back_first() {
    let mut before = hub([cluster("b")]);
    assert_eq!(before.place("app", json!({"numberOfClusters": 1})), "b");
    for (second, expected) in [(599, "b"), (600, "a")] {
        let mut model = hub([cluster("a")]);
        let restore = |placement: &mut Value| {
            placement["metadata"]["uid"] = "restored".into();
            placement["metadata"]["annotations"] =
                before.placements["app"]["metadata"]["annotations"].clone();
        };
        model.put_placement("app", json!({"numberOfClusters": 1})).unwrap();
        model.edit_placement("app", restore).unwrap();
        assert_eq!(model.reschedule("app"), "a");
        model.now = at(second);
        model.put(cluster("b"));
        assert_eq!([model.reschedule("app"), model.reschedule("app")], [expected; 2]);
    }
}

#[test]
fn a_placement_goes_back_to_its_cluster_when_a_mistake_is_corrected() {
    let one = |env| with(requiring(&labelled("env", env)), "numberOfClusters", 1.into());
    let mut model = hub([cluster("b env=prod")]);
    assert_eq!(model.place("app", one("prod")), "b");
    model.put(cluster("a env=prod"));
    assert_eq!(
        [model.place("app", one("prdo")), model.reschedule("app"), model.place("app", one("prod"))],
        ["", "", "b"]
    );

    let key = Key::new(NAMESPACE, "app");
    model
        .decisions("app")
        .into_keys()
        .for_each(|decision| model.apply_write("app", &DecisionWrite::Delete(decision)));
    model.cache.get_mut().update_placement(WatchEvent::Gone(key), model.now);
    model.placements.clear();
    assert_eq!(model.place("app", one("prod")), "b");
}

#[test]
fn a_new_placement_chooses_the_cluster_that_still_runs_its_app() {
    let work = windrose_hub_cache::ownership::work_name(&Key::new(NAMESPACE, "app"));
    let mut model = hub([cluster("a"), with(cluster("b"), "status.orphanedWorks", json!([{"name": work}]))]);
    assert_eq!(model.place("app", json!({"numberOfClusters": 1})), "b");
}

#[test]
fn a_cluster_that_was_never_accepted_is_not_selected_whatever_is_tolerated() {
    let unaccepted = |name| with(cluster(name), "spec.hubAcceptsClient", false.into());
    let joined = json!([{"type": "ManagedClusterJoined", "status": "True"}]);
    let mut model = hub([unaccepted("applicant"), with(unaccepted("denied"), "status.conditions", joined)]);
    assert_eq!(model.place("app", json!({"tolerations": [{"operator": "Exists"}]})), "denied");
    assert_eq!(model.put(cluster("applicant")), "app");
    assert_eq!(model.reschedule("app"), "applicant denied");
}
