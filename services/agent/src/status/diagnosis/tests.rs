use serde_json::json;

use super::*;

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// Created at second 0.
fn pod(name: &str, owner: &str, status: &Value) -> PodView {
    let metadata = json!({"name": name, "uid": name, "creationTimestamp": at(0), "ownerReferences": [{"uid": owner}],
                          "labels": {"controller-revision-hash": name}});
    serde_json::from_value(json!({"metadata": metadata, "status": status})).unwrap()
}

fn waiting(reason: &str, restarts: i32) -> Value {
    let state = json!({"waiting": {"reason": reason, "message": "why"}});
    let last = (restarts > 0).then(|| json!({"exitCode": 1, "reason": "Error", "finishedAt": at(0)}));
    json!({"containerStatuses": [{"name": "web", "image": "web:2", "restartCount": restarts, "state": state,
                                  "lastState": {"terminated": last}}]})
}

fn warning(uid: &str, second: i64, message: &str) -> EventView {
    let event = json!({"involvedObject": {"uid": uid}, "reason": "Why", "message": message, "lastTimestamp": at(second)});
    serde_json::from_value(event).unwrap()
}

fn explain(kind: &str, mut object: Value, related: &RelatedObjects<'_>, second: i64) -> String {
    json::set(&mut object, &["metadata", "uid"], "workload".into());
    let query = RelatedQuery::of(&Kind::named(kind), &object).unwrap();
    match query.explain(&ObjectHealth::Progressing("own".to_owned()), related, at(second)).health {
        ObjectHealth::Healthy => "healthy".to_owned(),
        ObjectHealth::Progressing(cause) => cause,
        ObjectHealth::Degraded(cause) => format!("DEGRADED {cause}"),
    }
}

#[test]
fn a_fault_is_named_at_once_and_degrades_when_it_lasts() {
    let crash = "container web of pod a is in CrashLoopBackOff, exit code 1";
    let pull = "container web of pod a cannot pull the image web:2 (ErrImagePull): why";
    let unscheduled =
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no nodes"}]});
    for (status, second, expected) in [
        (waiting("CrashLoopBackOff", 1), 10, crash.to_owned()),
        (waiting("CrashLoopBackOff", 1), 45, format!("DEGRADED {crash}")),
        (waiting("CrashLoopBackOff", 5), 10, format!("DEGRADED {crash}")),
        (waiting("", 3), 50, format!("DEGRADED {crash}")),
        (waiting("", 3), 5000, "own".to_owned()),
        (waiting("ErrImagePull", 0), 10, pull.to_owned()),
        (waiting("ErrImagePull", 0), 45, format!("DEGRADED {pull}")),
        (unscheduled, 5000, "pod a cannot be scheduled: no nodes".to_owned()),
        (waiting("ContainerCreating", 0), 5000, "own".to_owned()),
    ] {
        let pod = pod("a", "workload", &status);
        let related = RelatedObjects { pods: vec![&pod], ..RelatedObjects::default() };
        assert_eq!(explain("apps/v1 ReplicaSet", json!({}), &related, second), expected);
    }
}

#[test]
fn only_pods_of_the_current_revision_degrade_a_workload() {
    let crashing = waiting("CrashLoopBackOff", 9);
    let replica_set = |uid: &str| -> ReplicaSetView {
        let metadata = json!({"uid": uid, "ownerReferences": [{"uid": "workload"}], "annotations": {DEPLOYMENT_REVISION: uid}});
        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    };
    let [first, second] = ["1", "2"].map(replica_set);
    let [of_second, of_workload] = ["2", "workload"].map(|owner| pod("a", owner, &crashing));
    let related = RelatedObjects {
        pods: vec![&of_second],
        replica_sets: vec![&first, &second],
        ..RelatedObjects::default()
    };
    let deployment = |revision: &str| json!({"metadata": {"annotations": {DEPLOYMENT_REVISION: revision}}, "status": {"updatedReplicas": 1}});
    assert!(explain("apps/v1 Deployment", deployment("2"), &related, 0).starts_with("DEGRADED"));
    assert_eq!(explain("apps/v1 Deployment", deployment("1"), &related, 0), "own");
    assert_eq!(explain("batch/v1 Job", json!({}), &related, 0), "own", "the pod is another workload's");

    let related = RelatedObjects { pods: vec![&of_workload], ..RelatedObjects::default() };
    let stateful = |revision| {
        explain("apps/v1 StatefulSet", json!({"status": {"updateRevision": revision}}), &related, 0)
    };
    assert!(stateful("a").starts_with("DEGRADED"));
    assert!(stateful("b").starts_with("container web") && stateful("b").contains("earlier revision"));
}

#[test]
fn the_latest_warning_explains_what_pods_do_not() {
    let pod = pod("a", "workload", &waiting("ContainerCreating", 0));
    let events =
        [warning("a", 2, "no secret"), warning("a", 1, "older"), warning("workload", 1, "over quota")];
    let mut related =
        RelatedObjects { pods: vec![&pod], warnings: events.iter().collect(), ..RelatedObjects::default() };
    assert_eq!(explain("batch/v1 Job", json!({}), &related, 0), "pod a: Why: no secret");
    related.pods.clear();
    assert_eq!(explain("batch/v1 Job", json!({}), &related, 0), "own: over quota");
}

#[test]
fn a_claim_is_healthy_only_until_it_has_a_consumer() {
    let class = serde_json::from_value(json!({"volumeBindingMode": "WaitForFirstConsumer"})).unwrap();
    let related = RelatedObjects { storage_class: Some(&class), ..RelatedObjects::default() };
    let mut claim = json!({"spec": {"storageClassName": "lazy"}});
    assert_eq!(explain("v1 PersistentVolumeClaim", claim.clone(), &related, 0), "healthy");
    claim["metadata"] = json!({"annotations": {"volume.kubernetes.io/selected-node": "node"}});
    assert_eq!(
        RelatedQuery::of(&Kind::named("v1 PersistentVolumeClaim"), &claim).unwrap().storage_class(),
        None
    );
}

#[test]
fn a_selector_is_spelt_as_for_kubectl() {
    let expressions =
        json!([{"key": "b", "operator": "NotIn", "values": ["1", "2"]}, {"key": "c", "operator": "Exists"}]);
    assert_eq!(
        label_query(&json!({"matchLabels": {"a": "1"}, "matchExpressions": expressions})),
        "a=1,b notin (1,2),c"
    );
}
