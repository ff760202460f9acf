//! Health, and the root cause of its absence.

use serde_json::{Value, json};

use super::case::{Case, requests};
use super::drivers::Driver;
use super::objects::*;
use crate::support::condition;

fn workload(case: &Case, kind: &str, tag: &str) -> Value {
    let replicas = if kind == "DaemonSet" { Value::Null } else { json!(1) };
    let object =
        with(&case.deployment(&kind.to_lowercase()), json!({"kind": kind, "spec": {"replicas": replicas}}));
    with(&object, image(tag))
}

#[tokio::test]
async fn a_lasting_crash_loop_degrades_each_kind_and_going_back_does_not() {
    let (case, _agent) = Case::start(Driver::Kube, "crashing").await;
    for kind in ["Deployment", "DaemonSet", "StatefulSet"] {
        let name = kind.to_lowercase();
        let good = workload(&case, kind, "app:1");
        let work = case.applied(&[&good], json!({})).await;
        work.until("Progressing", "False").await;
        work.set_manifests(&[&workload(&case, kind, "app:broken")]).await;
        let says = format!(
            "True ConditionRulesAggregated: {kind} {}/{name}: container app of pod {name}-",
            case.name
        );
        let cause = condition(&work.until("Degraded", &says).await, "Degraded");
        assert!(cause.ends_with("is in CrashLoopBackOff, exit code 1"), "{cause}");

        work.set_manifests(&[&good]).await;
        // Kubernetes does not replace a StatefulSet's broken pod.
        let ends = if kind == "StatefulSet" {
            "delete it if it is not replaced)"
        } else {
            "every object is healthy"
        };
        work.until_matches(|work| {
            assert!(!condition(work, "Degraded").starts_with("True"), "{work}");
            condition(work, "Progressing").ends_with(ends)
        })
        .await;
    }
}

#[tokio::test]
async fn going_back_from_an_overdue_deployment_reports_no_failure() {
    let (case, _agent) = Case::start(Driver::Kube, "overdue").await;
    let good = workload(&case, "Deployment", "app:1");
    let nowhere = json!({"spec": {"progressDeadlineSeconds": 1, "template": {"spec": {"nodeSelector": {"no": "node"}}}}});
    let work = case.applied(&[&good], json!({})).await;
    work.until("Progressing", "False").await;
    work.set_manifests(&[&with(&good, nowhere)]).await;
    let cause = condition(&work.until("Degraded", "True").await, "Degraded");
    assert!(
        cause.contains("deadline has passed: pod deployment-") && cause.contains("cannot be scheduled"),
        "{cause}"
    );
    work.set_manifests(&[&good]).await;
    work.until_matches(|work| {
        assert!(!condition(work, "Degraded").starts_with("True"), "{work}");
        condition(work, "Progressing").starts_with("False")
    })
    .await;
}

#[tokio::test]
async fn what_keeps_a_workload_from_starting_is_named() {
    let (case, _agent) = Case::start(Driver::Kube, "not-starting").await;
    let no_account = json!({"spec": {"template": {"spec": {"priorityClassName": "absent"}}}});
    for (object, says) in [
        (workload(&case, "DaemonSet", "app:missing"), "cannot pull the image app:missing"),
        (with(&workload(&case, "StatefulSet", "app:1"), no_account), "no PriorityClass with name absent"),
        (with(&workload(&case, "Deployment", "app:1"), json!({"spec": {"paused": true}})), "it is paused"),
    ] {
        let work = case.applied(&[&object], json!({})).await;
        work.until_matches(|work| condition(work, "Progressing").contains(says)).await;
    }
}

#[tokio::test]
async fn nothing_waits_for_a_consumer_or_an_address_and_the_healthy_cost_nothing() {
    let (case, agent) = Case::start(Driver::Kube, "no-wait").await;
    let lazy = json!({"provisioner": "example.com/disk", "volumeBindingMode": "WaitForFirstConsumer"});
    case.cluster.create(&cluster_scoped("storage.k8s.io/v1", "StorageClass", case.name, lazy)).await;
    let spec = json!({"storageClassName": case.name, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = case.object("v1", "PersistentVolumeClaim", "data", json!({"spec": spec}));
    let service = case.object(
        "v1",
        "Service",
        "web",
        json!({"spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}}),
    );
    let work = case.applied(&[&claim, &service, &case.deployment("web")], json!({})).await;
    work.until("Progressing", "False").await;
    work.bump_generation().await;
    let reads = requests(&agent, &["GET"]).await;
    work.bump_generation().await;
    assert_eq!(requests(&agent, &["GET"]).await, reads);
}

#[tokio::test]
async fn a_custom_resource_waits_for_its_controller_but_not_for_long() {
    let (case, _agent) = Case::start(Driver::Kube, "unanswered").await;
    let widget = case.widget("w");
    let work = case.work(&[&widget], json!({})).await;
    let first_report = work.until_matches(|work| !work["status"].is_null()).await;
    assert!(
        condition(&first_report, "Progressing").ends_with("has not reported on it yet"),
        "{first_report}"
    );
    work.until("Progressing", "False").await;
    case.cluster.set_status(&widget, json!({"conditions": [{"type": "Stalled", "status": "True"}]})).await;
    work.until("Degraded", "True").await;
}
