//! Which changes lead to a reconcile.

use super::decisions::grouping;
use super::spread::{over, spreading};
use super::*;
use crate::last_reconcile::{LastReconcile, ReconcileStart};

#[test]
fn one_label_change_among_1000_placements_enqueues_those_that_it_affects() {
    let mut model = hub((0..20).map(|number| cluster(&format!("c{number} env=prod team={number}"))));
    for team in (0..1000).map(|team| team.to_string()) {
        model.place(&format!("team-{team}"), requiring(&labelled("team", &team)));
    }
    model.place("prod", requiring(&labelled("env", "prod")));
    assert_eq!(model.put(cluster("c7 env=prod team=7 owner=ada")), "");
    assert_eq!(model.put(cluster("c7 env=prod team=500")), "team-500 team-7");
}

#[test]
fn a_placement_is_enqueued_for_what_it_reads() {
    let base = || cluster("a env=prod");
    let by_cpu = json!({"prioritizerPolicy": {"configurations": [built_in("ResourceAllocatableCPU", 1)]}});
    let placements = [
        ("plain", json!({})),
        ("none", requiring(&labelled("env", "dev"))),
        ("cel", requiring(&cel("true"))),
        ("celscore", requiring(&cel("size(managedCluster.scores('other')) > 0"))),
        ("cpu", by_cpu),
        ("addon", by_usage()),
        ("groups", grouping(&["canary"], &json!("100%"))),
        ("spread", spreading(None, &[over("zone", 1, "DoNotSchedule")])),
    ];
    let taint = json!([{"key": "down", "effect": "NoSelect"}]);
    let all = "addon cel celscore cpu groups none plain spread";
    type Edit<'a> = &'a dyn Fn(&mut InMemoryScheduler) -> String;
    let cases: [(Edit<'_>, &str); 13] = [
        (&|model| model.put(with(base(), "metadata.resourceVersion", "2".into())), ""),
        (&|model| model.put(with(base(), "status.version.kubernetes", "v1.34".into())), "cel celscore"),
        (&|model| model.put(with_cpu(base(), "4")), "cel celscore cpu"),
        (&|model| model.put(cluster("a env=prod canary=yes")), "cel celscore groups"),
        (&|model| model.put(cluster("a env=prod zone=1")), "cel celscore spread"),
        (&|model| model.put(cluster("a env=dev")), "cel celscore none"),
        (
            &|model| model.put(with(base(), "spec.taints", taint.clone())),
            "addon cel celscore cpu groups plain spread",
        ),
        (&|model| model.score("a", "usage", 1, None), "addon celscore"),
        (&|model| model.score("a", "other", 1, None), "celscore"),
        (&|model| model.score("unknown", "usage", 1, None), ""),
        (&|model| model.remove("a"), all),
        (&|model| names(&model.bind("more", &json!({})).unwrap()), all),
        (&|model| names(&model.bind("all", &set_by(&json!({}))).unwrap()), ""),
    ];
    for (index, (edit, expected)) in cases.into_iter().enumerate() {
        let mut model = hub([base()]);
        placements.iter().for_each(|(name, spec)| drop(model.place(name, spec.clone())));
        assert_eq!(edit(&mut model), expected, "case {index}");
    }
}

#[test]
fn a_reconcile_follows_within_ten_minutes_or_when_a_score_expires() {
    for (valid_until, expected) in [(None, 600), (Some(3600), 600), (Some(60), 60)] {
        let mut model = hub([cluster("a")]);
        model.score("a", "usage", 1, valid_until);
        model.put_placement("app", by_usage()).unwrap();
        assert_eq!(model.decide("app").unwrap().next_reconcile(at(0)), at(expected));
    }
}

#[test]
fn own_writes_start_no_reconcile_and_a_stale_cache_is_not_trusted() {
    let mut model = hub([cluster("a")]);
    model.place("app", json!({}));
    let written = model.decisions("app");
    let behind = StoredDecisions::new();
    let last = LastReconcile {
        version_before: "1".to_owned(),
        version_after: "2".to_owned(),
        decisions: Some(
            written.iter().map(|(name, decision)| (name.clone(), decision.version.clone())).collect(),
        ),
        ended: at(10),
        recheck: at(60),
    };
    for (version, decisions, dirty, now, expected) in [
        ("2", &written, false, 10, ReconcileStart::NotBefore(at(60))),
        ("2", &written, false, 60, ReconcileStart::FromCache),
        ("2", &written, true, 10, ReconcileStart::FromCache),
        ("3", &written, false, 10, ReconcileStart::FromCache),
        ("1", &written, true, 20, ReconcileStart::NotBefore(at(21))),
        ("2", &behind, true, 10, ReconcileStart::NotBefore(at(11))),
        ("2", &behind, false, 11, ReconcileStart::FromLiveDecisions),
        // The clock was set back.
        ("2", &behind, false, 0, ReconcileStart::FromLiveDecisions),
    ] {
        assert_eq!(last.next(version, decisions, dirty, at(now)), expected, "{version} {dirty} {now}");
    }
    assert_eq!(
        LastReconcile::default().next("2", &written, false, at(10)),
        ReconcileStart::FromLiveDecisions
    );
}
