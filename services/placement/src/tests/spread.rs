//! Spread policies. Clusters rank by name here.

use super::*;

const STRICT: &str = "DoNotSchedule";
const LOOSE: &str = "ScheduleAnyway";

pub(super) fn over(key: &str, max_skew: usize, when: &str) -> Value {
    json!({"topologyKey": key, "topologyKeyType": "Label", "maxSkew": max_skew, "whenUnsatisfiable": when})
}

pub(super) fn spreading(wanted: Option<usize>, constraints: &[Value]) -> Value {
    json!({"numberOfClusters": wanted, "spreadPolicy": {"spreadConstraints": constraints}})
}

#[test]
fn the_best_are_taken_as_far_as_the_skew_allows() {
    let clusters = ["a", "b zone=1", "c zone=1", "d zone=1", "e zone=1", "f zone=2"].map(cluster);
    for (wanted, max_skew, when, expected) in [
        (Some(2), 1, STRICT, "b f"),
        (Some(2), 2, STRICT, "b c"),
        (Some(4), 1, STRICT, "b c f"),
        (None, 2, STRICT, "b c d f"),
        (Some(2), 1, LOOSE, "b f"),
        (Some(5), 1, LOOSE, "b c d e f"),
        (None, 1, LOOSE, "a b c d e f"),
    ] {
        let spec = spreading(wanted, &[over("zone", max_skew, when)]);
        assert_eq!(hub(clusters.clone()).place("app", spec.clone()), expected, "{spec}");
    }
}

#[test]
fn an_earlier_constraint_counts_for_more() {
    let clusters = ["a zone=1 cloud=x", "b zone=1 cloud=y", "c zone=2 cloud=x"].map(cluster);
    for (keys, expected) in [(["zone", "cloud"], "a c"), (["cloud", "zone"], "a b")] {
        let spec = spreading(Some(2), &keys.map(|key| over(key, 1, LOOSE)));
        assert_eq!(hub(clusters.clone()).place("app", spec), expected);
    }
}

#[test]
fn claims_can_be_the_topology_and_the_built_in_name_is_accepted() {
    let claiming =
        |(name, zone)| with(cluster(name), "status.clusterClaims", json!([{"name": "zone", "value": zone}]));
    let spec = spreading(Some(2), &[json!({"topologyKey": "zone", "topologyKeyType": "Claim"})]);
    let spec = with(spec, "prioritizerPolicy.configurations", json!([built_in("Spread", 1)]));
    assert_eq!(hub([("a", "1"), ("b", "1"), ("c", "2")].map(claiming)).place("app", spec), "a c");
}

#[test]
fn a_new_domain_never_shrinks_the_selection() {
    let mut model = hub(["a zone=1", "b zone=1", "c zone=1", "d zone=1"].map(cluster));
    assert_eq!(model.place("app", spreading(None, &[over("zone", 1, STRICT)])), "a b c d");
    model.put(cluster("e zone=2"));
    model.put(cluster("f zone=1"));
    assert_eq!(model.reschedule("app"), "a b c d e");
}

#[test]
fn a_fixed_number_moves_into_a_new_domain() {
    let mut model = hub(["a zone=1", "b zone=1"].map(cluster));
    assert_eq!(model.place("app", spreading(Some(2), &[over("zone", 1, STRICT)])), "a b");
    model.put(cluster("c zone=2"));
    assert_eq!(model.reschedule("app"), "a c");
}
