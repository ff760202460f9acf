//! Several works of one replica set on one cluster, as Open Cluster Management's generated names can leave.

use super::*;

fn check<const N: usize>(rows: [(&str, &[&str], &str); N]) {
    for (behaviour, works, expected) in rows {
        assert_eq!(writes(&selecting("east", works)), expected, "{behaviour}");
    }
}

#[test]
#[rustfmt::skip]
fn a_duplicate_goes_only_once_the_kept_work_owns_the_objects() {
    check([
        ("the first by name stays", &["east/a new applied", "east/b new applied"], "delete east/b"),
        ("all others go", &["east/a new applied", "east/b new", "east/c new"], "delete east/b, delete east/c"),
        ("the kept one is silent", &["east/a new", "east/b new applied"], ""),
        ("it has failed", &["east/a new failed", "east/b new applied"], ""),
        ("its report is out of date", &["east/a new edited applied stale", "east/b new applied"], ""),
        ("it is outdated", &["east/a applied", "east/b new applied"], "update east/a"),
        ("it is being deleted", &["east/a new applied terminating", "east/b new applied"], ""),
        ("the duplicate is", &["east/a new applied", "east/b new terminating"], ""),
    ]);
}

/// Otherwise the duplicate would delete objects that the template now orphans, which the kept work does not own.
#[test]
#[rustfmt::skip]
fn an_outdated_duplicate_is_told_of_the_template_before_it_goes() {
    check([
        ("not before the kept one is applied", &["east/a new", "east/b applied"], ""),
        ("it is updated", &["east/a new applied", "east/b applied"], "update east/b"),
        ("its agent has to answer", &["east/a new applied", "east/b new edited applied stale"], ""),
        ("and to succeed", &["east/a new applied", "east/b new edited failed"], ""),
        ("then it goes", &["east/a new applied", "east/b new edited applied"], "delete east/b"),
        ("a released one is left", &["east/a new applied", "east/b edited applied released"], ""),
    ]);
}

#[test]
fn a_duplicate_is_never_given_a_job_that_may_have_run() {
    for (deletion, expected) in [("Foreground", "delete east/b"), ("Orphan", "")] {
        let mut snapshot = selecting("east", &["east/a new applied", "east/b applied"]);
        let template = json!({
            "manifestConfigs": [{"conditionRules": [{"type": "WellKnownConditions", "condition": "Complete"}]}],
            "deleteOption": {"propagationPolicy": deletion},
        });
        let source =
            (snapshot.replica_set.revision_id.clone(), parse(&json!({"manifestWorkTemplate": template})));
        snapshot.desired =
            RenderedRevision::new(&snapshot.key, source, RevisionSources::default(), &Vec::new(), None)
                .map(Arc::new);
        assert_eq!(writes(&snapshot), expected);
    }
}

#[test]
fn works_on_other_clusters_are_no_duplicates() {
    assert_eq!(writes(&selecting("east west", &["east/a new applied", "west/b new applied"])), "");
}

#[test]
fn a_cluster_that_has_left_loses_all_its_works_unless_the_rollout_is_paused() {
    let mut snapshot = selecting("east", &["east/a new applied", "west/a new applied", "west/b"]);
    assert_eq!(writes(&snapshot), "delete west/a, delete west/b");
    Arc::make_mut(&mut snapshot.replica_set).paused = true;
    assert_eq!(writes(&snapshot), "");
}

#[test]
fn no_duplicate_goes_while_the_placement_is_in_doubt() {
    for consistency in [
        DecisionConsistency::Missing,
        DecisionConsistency::Pending,
        DecisionConsistency::Misconfigured(String::new()),
    ] {
        let mut snapshot = selecting("east", &["east/a new applied", "east/b new applied"]);
        snapshot.targets.0[0] = selection("east", consistency);
        assert_eq!(writes(&snapshot), "");
    }
}

#[test]
fn replicas_with_any_two_views_of_the_reports_never_delete_one_work_each() {
    let states = ["", "applied", "new", "new applied", "new failed", "new edited applied stale"];
    for (first, second) in states.iter().flat_map(|first| states.map(|second| (first, second))) {
        let written = writes(&selecting("east", &[&format!("east/a {first}"), &format!("east/b {second}")]));
        assert!(!written.contains("delete east/a"), "{first}; {second}");
    }
}
