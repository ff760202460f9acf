use jiff::{SignedDuration, Timestamp};
use serde_json::json;
use windrose_api::cluster::Connectivity;
use windrose_api::work::DeliveryMode;
use windrose_proto::v1::{RolloutState, RolloutStatus, Scope, WorkState};
use windrose_work_store::WorkEvent;

use super::*;
use crate::notifier::Topic;
use crate::testing::{AVAILABLE, DEGRADED, PROGRESSING, REFUSED, SILENT, START, TestHub};

fn view(hub: &TestHub, now: Timestamp) -> (RolloutStatus, Vec<WorkState>) {
    let replica_set = hub.cache.replica_sets.get(&hub.key).unwrap();
    let targets = hub.cache.selections.targets(&hub.key.namespace, replica_set);
    let (status, rows) = rollout(&hub.cache, &hub.key, replica_set, &targets, now);
    (status, rows.iter().map(|row| row.state).collect())
}

fn say_complete(hub: &mut TestHub, generation: i64) {
    let revision = hub.cache.replica_sets.get(&hub.key).unwrap().revision_id.clone();
    hub.set_status(
        &json!({"updateRevision": revision, "conditions": [{"type": "PlacementRolledOut", "status": "True", "reason": "Complete",
        "message": "", "observedGeneration": generation, "lastTransitionTime": START}]}),
    );
}

#[test]
fn each_selected_cluster_is_counted_once() {
    let mut hub = TestHub::selecting(&["a", "b", "c", "d", "e"]);
    hub.report("e", AVAILABLE);
    hub.change_template();
    for (cluster, report) in [("a", AVAILABLE), ("b", DEGRADED), ("c", SILENT), ("left", AVAILABLE)] {
        hub.report(cluster, report);
    }
    let (status, states) = view(&hub, START);
    use WorkState::{Failed, Kept, Progressing, Succeeded, Waiting};
    assert_eq!(states, [Succeeded, Failed, Progressing, Waiting, Waiting, Kept]);
    let counts =
        [status.succeeded_count, status.failed_count, status.progressing_count, status.waiting_count];
    assert_eq!((status.cluster_count, counts), (5, [1, 1, 1, 2]));
}

#[test]
fn complete_needs_both_fanout_and_the_reports() {
    let state = |hub: &TestHub| view(hub, START).0.state();
    let mut hub = TestHub::selecting(&["a"]);
    hub.report("a", AVAILABLE);
    assert_eq!(state(&hub), RolloutState::Progressing);
    say_complete(&mut hub, 1);
    assert_eq!(state(&hub), RolloutState::Complete);
    hub.report("a", PROGRESSING);
    assert_eq!(state(&hub), RolloutState::Progressing);

    hub.change_template();
    hub.report("a", AVAILABLE);
    say_complete(&mut hub, 1);
    assert_eq!(state(&hub), RolloutState::Progressing);

    let mut empty = TestHub::selecting(&[]);
    say_complete(&mut empty, 1);
    assert_eq!(state(&empty), RolloutState::Progressing);
}

#[test]
fn an_offline_cluster_is_shown_as_that_and_keeps_no_rollout_from_being_complete() {
    let mut hub = TestHub::selecting(&["a", "b", "c", "d"]);
    for (cluster, report) in [("a", AVAILABLE), ("b", AVAILABLE), ("c", SILENT)] {
        hub.report(cluster, report);
    }
    ["b", "c", "d"].into_iter().for_each(|cluster| hub.connect(cluster, Connectivity::Offline));
    say_complete(&mut hub, 1);
    let later = START + SignedDuration::from_hours(1);
    let (status, states) = view(&hub, later);
    assert_eq!(states, [WorkState::Succeeded, WorkState::Offline, WorkState::Offline, WorkState::Offline]);
    assert_eq!((status.state(), status.offline_count, status.waiting_count), (RolloutState::Complete, 3, 0));
    assert!(failures(&hub.cache, &Scope::default(), later).is_empty());

    hub.connect("c", Connectivity::Online { since: later });
    assert_eq!(view(&hub, later).1[2], WorkState::Progressing);
}

#[test]
fn an_offline_cluster_holds_up_a_deletion_visibly_and_no_later_rollout() {
    let mut hub = TestHub::selecting(&["a", "b"]);
    hub.report("a", AVAILABLE);
    hub.report("b", "Deleting=True");
    hub.connect("b", Connectivity::Offline);
    say_complete(&mut hub, 1);
    assert_eq!(view(&hub, START).0.state(), RolloutState::Complete);

    hub.report("b", AVAILABLE);
    hub.delete_replica_set();
    let replica_set = hub.cache.replica_sets.get(&hub.key).unwrap();
    let targets = hub.cache.selections.targets(&hub.key.namespace, replica_set);
    let stuck = degradation(&hub.cache, &hub.key, replica_set, &targets, START).unwrap();
    assert_eq!(stuck.message, "b cannot delete its copy: the cluster is unreachable or unavailable");
}

#[test]
fn what_breaks_after_the_rollout_has_completed_is_degraded() {
    let object = "Deployment shop/web";
    for (report, seconds, is_complete, expected) in [
        (PROGRESSING, 29, true, None),
        (PROGRESSING, 30, true, Some(format!("a is not healthy: {object}: Progressing is True"))),
        (PROGRESSING, 30, false, None),
        (DEGRADED, 0, true, Some(format!("a has failed: {object}: Degraded is True"))),
        (DEGRADED, 0, false, None),
        ("Deleting=True", 44, true, None),
        ("Deleting=True", 45, true, Some("a cannot delete its copy: Deleting is True".to_owned())),
        (
            "Deleting=False",
            45,
            true,
            Some("a cannot delete its copy: its agent has not confirmed the deletion".to_owned()),
        ),
    ] {
        let mut hub = TestHub::selecting(&["a"]);
        hub.report("a", report);
        if is_complete {
            say_complete(&mut hub, 1);
        }
        let now = START + SignedDuration::from_secs(seconds);
        let (status, _) = view(&hub, now);
        assert!(expected.is_none() || !failures(&hub.cache, &Scope::default(), now).is_empty(), "{report}");
        assert_eq!(
            (status.state() == RolloutState::Degraded).then_some(status.message),
            expected,
            "{report}"
        );
    }
}

#[test]
fn a_good_revision_is_not_good_while_more_clusters_fail_than_are_tolerated() {
    for (report, is_good) in [(AVAILABLE, true), (REFUSED, false)] {
        let mut hub = TestHub::selecting(&["a", "b"]);
        hub.report("a", AVAILABLE);
        hub.report("b", report);
        let revision = hub.cache.replica_sets.get(&hub.key).unwrap().revision_id.clone();
        hub.set_status(&json!({"currentRevision": revision}));
        assert_eq!(view(&hub, START).0.revision_is_good, is_good);
    }
}

#[test]
fn a_contested_work_has_succeeded_and_is_listed_with_the_failures() {
    let mut hub = TestHub::selecting(&["a"]);
    hub.report("a", &format!("{AVAILABLE} Contested=True"));
    assert_eq!(view(&hub, START).1, [WorkState::Succeeded]);
    let found = failures(&hub.cache, &Scope::default(), START);
    assert_eq!(found[0].cause.as_ref().unwrap().message, "Contested is True");
}

#[test]
fn a_recorded_failure_outlasts_silence() {
    let mut hub = TestHub::selecting(&["a"]);
    hub.report("a", SILENT);
    let revision = hub.cache.replica_sets.get(&hub.key).unwrap().revision_id.clone();
    let failed = json!([{"cluster": "a", "placement": "all", "groupIndex": 0, "cause": "it broke"}]);
    hub.set_status(&json!({"rollout": {"revision": revision, "failed": failed}}));
    assert_eq!(view(&hub, START).1, [WorkState::Failed]);
}

#[test]
fn a_deletion_counts_as_a_failure_once_it_is_stuck() {
    let mut hub = TestHub::selecting(&[]);
    hub.report("a", "Deleting=True");
    let after = |seconds| failures(&hub.cache, &Scope::default(), START + SignedDuration::from_secs(seconds));
    assert!(after(10).is_empty());
    assert_eq!(after(60)[0].cause.as_ref().unwrap().message, "Deleting is True");
}

#[test]
fn failures_are_grouped_by_cause_with_the_most_widespread_first() {
    let mut hub = TestHub::selecting(&[]);
    for (cluster, report) in
        [("a", REFUSED), ("b", DEGRADED), ("c", DEGRADED), ("d", AVAILABLE), ("e", SILENT)]
    {
        hub.report(cluster, report);
    }
    let found = |scope: Scope, now| -> Vec<_> {
        let failures = failures(&hub.cache, &scope, now).into_iter();
        failures
            .map(|failure| format!("{} x{}", failure.cause.unwrap().message, failure.work_count))
            .collect()
    };
    assert_eq!(found(Scope::default(), START), ["Degraded is True x2", "Applied is False x1"]);
    let silent = Scope { cluster: "e".into(), ..Scope::default() };
    let later = START + SignedDuration::from_mins(1);
    assert_eq!(found(silent, later), ["no report within progressDeadline x1"]);
    let scope = |namespace: &str, rollout: &str| Scope {
        namespace: namespace.into(),
        rollout: rollout.into(),
        cluster: "a".into(),
    };
    assert_eq!(found(scope("shop", "web"), START).len(), 1);
    assert_eq!(found(scope("shop", "other"), START).len(), 0);
    assert_eq!(found(scope("other", ""), START).len(), 0);
}

#[test]
fn feedback_has_its_sum_and_its_extremes() {
    let mut hub = TestHub::selecting(&[]);
    for (cluster, replicas) in [("a", Some(3)), ("b", None), ("c", Some(1)), ("d", Some(5))] {
        hub.report_replicas(cluster, AVAILABLE, replicas);
    }
    let figures = |name| {
        let summary = feedback(&hub.cache, &Scope::default(), name).0;
        (summary.reading_count, summary.sum, summary.minimum, summary.maximum)
    };
    assert_eq!(figures("Replicas"), (3, Some(9), Some(1), Some(5)));
    assert_eq!(figures("Other"), (0, None, None, None));
}

#[test]
fn a_report_wakes_only_the_streams_that_it_concerns() {
    let mut hub = TestHub::selecting(&["a", "b"]);
    let topics = [
        Topic::Rollout(hub.key.clone()),
        Topic::Cluster("a".into()),
        Topic::Cluster("b".into()),
        Topic::Failures,
    ];
    let streams = topics.map(|topic| hub.cache.notifier.subscribe(topic));
    hub.report("a", AVAILABLE);
    assert_eq!(streams.map(|stream| stream.has_changed().unwrap()), [true, true, false, false]);
}

#[test]
fn a_generation_joins_its_trace_once_and_not_again_after_a_restart() {
    let mut hub = TestHub::selecting(&["a", "b"]);
    hub.report("b", AVAILABLE);
    hub.cache.update_work(WorkEvent::Synced(DeliveryMode::ManifestWorks));
    for report in [SILENT, PROGRESSING, AVAILABLE, PROGRESSING, AVAILABLE] {
        hub.report("a", report);
        hub.report("b", report);
    }
    assert_eq!(hub.cache.aggregates[&hub.key].spans.len(), 1);
    hub.change_template();
    hub.report("a", REFUSED);
    assert_eq!(hub.cache.aggregates[&hub.key].spans.len(), 2);
}
