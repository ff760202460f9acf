use serde_json::json;

use super::*;

/// Each case is a status and the expected health. The object is at generation 2, and wants 2 replicas.
fn check(kind: &str, spec: &Value, cases: &[(Value, &str)]) {
    for (status, expected) in cases {
        let mut object = json!({"metadata": {"generation": 2}, "spec": spec, "status": status});
        object["spec"]["replicas"] = 2.into();
        assert_eq!(health_of(kind, &object, 0), *expected, "{kind} {status}");
    }
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn health_of(kind: &str, object: &Value, second: i64) -> String {
    match assess(&Kind::named(kind), object, false, at(second)).map(|assessment| assessment.health) {
        None => "none".to_owned(),
        Some(ObjectHealth::Healthy) => "healthy".to_owned(),
        Some(ObjectHealth::Progressing(cause)) => cause,
        Some(ObjectHealth::Degraded(cause)) => format!("DEGRADED {cause}"),
    }
}

/// At generation 2. Its spec was written at second 100, and its status at `reported`.
fn changed(spec: &Value, status: &Value, reported: i64) -> Value {
    let managed = json!([{"time": at(100), "fieldsV1": {"f:spec": {}}}, {"time": at(reported), "fieldsV1": {"f:status": {}}}]);
    json!({"metadata": {"generation": 2, "managedFields": managed}, "spec": spec, "status": status})
}

fn rolled_out(changes: &Value) -> Value {
    let mut status = json!({"observedGeneration": 2, "replicas": 2, "updatedReplicas": 2,
                            "readyReplicas": 2, "availableReplicas": 2});
    json::entries(changes).for_each(|(key, value)| status[key] = value.clone());
    status
}

fn says(name: &str, status: &str, reason: &str) -> Value {
    json!({"conditions": [{"type": name, "status": status, "reason": reason}]})
}

const UNSEEN: &str = "its controller has not seen the latest change";

#[test]
fn deployments() {
    let overdue = &says("Progressing", "False", "ProgressDeadlineExceeded")["conditions"];
    let cases = [
        (json!({}), UNSEEN),
        (rolled_out(&json!({})), "healthy"),
        (rolled_out(&json!({"observedGeneration": 1})), UNSEEN),
        (rolled_out(&json!({"readyReplicas": null})), "0 of 2 replicas are ready"),
        (rolled_out(&json!({"updatedReplicas": 1})), "1 of 2 replicas are updated"),
        (rolled_out(&json!({"replicas": 3})), "old replicas have yet to stop: 1"),
        (rolled_out(&json!({"availableReplicas": 1})), "1 of 2 replicas are available"),
        (rolled_out(&json!({"conditions": overdue})), "healthy"),
        (rolled_out(&json!({"conditions": overdue, "readyReplicas": 1, "observedGeneration": 1})), UNSEEN),
        (
            rolled_out(&json!({"conditions": overdue, "readyReplicas": 1})),
            "DEGRADED 1 of 2 replicas are ready, and its progress deadline has passed",
        ),
    ];
    check("apps/v1 Deployment", &json!({}), &cases);
    let paused = [
        (rolled_out(&json!({})), "healthy"),
        (rolled_out(&json!({"updatedReplicas": null})), "it is paused, and 0 of 2 replicas are updated"),
    ];
    check("apps/v1 Deployment", &json!({"paused": true}), &paused);
}

#[test]
fn a_deadline_that_the_version_before_missed_does_not_count() {
    for (noticed, second, is_degraded) in
        [(90, 101, false), (100, 101, false), (90, 161, true), (160, 161, true)]
    {
        let missed = json!({"type": "Progressing", "reason": "ProgressDeadlineExceeded", "lastUpdateTime": at(noticed)});
        let status = rolled_out(&json!({"replicas": 3, "conditions": [missed]}));
        let object = changed(&json!({"replicas": 2, "progressDeadlineSeconds": 60}), &status, 101);
        let health = health_of("apps/v1 Deployment", &object, second);
        assert_eq!(health.starts_with("DEGRADED"), is_degraded, "{noticed} {second}: {health}");
    }
}

#[test]
fn stateful_sets_and_daemon_sets() {
    let half = || rolled_out(&json!({"updatedReplicas": 1}));
    let unready = rolled_out(&json!({"readyReplicas": null}));
    let partitioned = json!({"rollingUpdate": {"partition": 1}});
    let on_delete = json!({"type": "OnDelete"});
    let kind = "apps/v1 StatefulSet";
    check(
        kind,
        &json!({}),
        &[(half(), "1 of 2 replicas are updated"), (unready, "0 of 2 replicas are ready")],
    );
    check(kind, &json!({"updateStrategy": partitioned}), &[(half(), "healthy")]);
    check(kind, &json!({"updateStrategy": on_delete}), &[(half(), "healthy")]);

    let pods = |updated: u8, ready: u8| {
        json!({"observedGeneration": 2, "desiredNumberScheduled": 3, "updatedNumberScheduled": updated,
               "numberReady": ready, "numberAvailable": ready})
    };
    let cases = [
        (json!({"desiredNumberScheduled": 0}), UNSEEN),
        (pods(3, 3), "healthy"),
        (pods(1, 3), "1 of 3 pods are updated"),
        (pods(3, 2), "2 of 3 pods are ready"),
    ];
    check("apps/v1 DaemonSet", &json!({}), &cases);
}

#[test]
fn jobs_and_pods() {
    let jobs = [
        (json!({}), "it has not finished"),
        (says("Complete", "True", ""), "healthy"),
        (says("Failed", "True", "BackoffLimitExceeded"), "DEGRADED it failed: BackoffLimitExceeded"),
    ];
    check("batch/v1 Job", &json!({}), &jobs);
    let pods = [
        (says("Ready", "True", ""), "healthy"),
        (json!({"phase": "Succeeded"}), "healthy"),
        (json!({"phase": "Failed", "reason": "Evicted"}), "DEGRADED it failed: Evicted"),
        (json!({"phase": "Pending"}), "it is not ready"),
    ];
    check("v1 Pod", &json!({}), &pods);
}

#[test]
fn claims_and_definitions() {
    let phases =
        [("Pending", "it is not bound"), ("Bound", "healthy"), ("Lost", "DEGRADED it has lost its volume")];
    check(
        "v1 PersistentVolumeClaim",
        &json!({}),
        &phases.map(|(phase, health)| (json!({"phase": phase}), health)),
    );
    let cases = [
        (json!({}), "it is not established"),
        (says("Established", "True", ""), "healthy"),
        (says("NamesAccepted", "False", "KindConflict"), "DEGRADED its names are refused: KindConflict"),
    ];
    check("apiextensions.k8s.io/v1 CustomResourceDefinition", &json!({}), &cases);
}

#[test]
fn custom_resources() {
    let ready = json!({"type": "Ready", "status": "True"});
    let stalled = json!({"type": "Stalled", "status": "True"});
    let cases = [
        (json!("odd"), "healthy"),
        (says("Synced", "True", ""), "healthy"),
        (json!({"observedGeneration": 1}), UNSEEN),
        (says("Reconciling", "True", "Scaling"), "it is reconciling: Scaling"),
        (says("Stalled", "True", "Quota"), "DEGRADED it is stalled: Quota"),
        (says("Ready", "True", ""), "healthy"),
        (says("Ready", "False", "Issuing"), "it is not ready: Issuing"),
        (json!({"observedGeneration": 1, "conditions": [ready]}), UNSEEN),
        (json!({"conditions": [{"type": "Ready", "status": "True", "observedGeneration": 1}]}), UNSEEN),
        (json!({"conditions": [ready, stalled]}), "DEGRADED it is stalled: no reason is given"),
    ];
    check("example.com/v1 Widget", &json!({}), &cases);
}

#[test]
fn a_controller_gets_a_short_time_to_report() {
    let waits = "its controller has not reported on it yet";
    let ready = says("Ready", "True", "");
    for (status, reported, second, expected) in [
        (&json!(null), 0, 105, waits),
        (&json!(null), 0, 110, "healthy"),
        (&json!({"observedGeneration": 2}), 100, 100, "healthy"),
        (&ready, 50, 105, waits),
        (&ready, 101, 105, "healthy"),
        // The cluster's clock is far ahead.
        (&json!(null), 0, 0, "healthy"),
    ] {
        assert_eq!(
            health_of("example.com/v1 Widget", &changed(&json!({}), status, reported), second),
            expected
        );
    }
    assert_eq!(
        health_of("v1 Service", &changed(&json!({"type": "LoadBalancer"}), &json!({}), 0), 105),
        "none"
    );
}
