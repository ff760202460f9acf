//! The status that the agent reports to the hub.

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::Jaeger;

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::{condition, eventually};

under_each_driver!(
    a_broken_generation_never_looks_finished,
    each_workload_kind_has_health,
    feedback_and_rules_follow_the_object_by_watch,
    a_complete_work_is_left_alone_until_its_rule_goes,
    a_complete_manifest_is_left_alone_while_the_work_goes_on,
    the_apply_joins_the_trace_of_the_change,
);

fn until_complete(objects: &[&Value]) -> Value {
    configured(
        objects,
        &json!({"conditionRules": [{"type": "WellKnownConditions", "condition": "Complete"}]}),
    )
}

async fn a_broken_generation_never_looks_finished(driver: Driver) {
    let (case, _agent) = Case::start(driver, "health").await;
    let app = case.deployment("web");
    let work = case
        .applied(&[&app], configured(&[&app], &json!({"feedbackRules": [{"type": "WellKnownStatus"}]})))
        .await;
    let status = work.until("Progressing", "False").await;
    assert_eq!(
        feedback(&status, 0)[0],
        json!({"name": "ReadyReplicas", "fieldValue": {"type": "Integer", "integer": 2}})
    );
    assert!(manifest_condition(&status, 0, "StatusFeedbackSynced").starts_with("True StatusFeedbackSynced"));

    work.set_manifests(&[&with(
        &with(&app, image("app:broken")),
        json!({"spec": {"progressDeadlineSeconds": 1}}),
    )])
    .await;
    let is_degraded = |work: &Value| {
        let is_reported = !condition(work, "Applied").is_empty();
        assert_eq!(condition(work, "Progressing").starts_with("True"), is_reported, "{work}");
        condition(work, "Degraded")
            .starts_with(&format!("True ConditionRulesAggregated: Deployment {}/web: ", case.name))
    };
    assert!(condition(&work.until_matches(is_degraded).await, "Available").starts_with("True"));
    work.set_manifests(&[&app]).await;
    assert!(condition(&work.until("Progressing", "False").await, "Degraded").starts_with("False"));
}

async fn each_workload_kind_has_health(driver: Driver) {
    let (case, _agent) = Case::start(driver, "kinds").await;
    let of_kind = |kind: &str| with(&case.deployment(&kind.to_lowercase()), json!({"kind": kind}));
    let stateful_set = of_kind("StatefulSet");
    let daemons = with(&of_kind("DaemonSet"), json!({"spec": {"replicas": null}}));
    case.applied(&[&stateful_set, &daemons, &case.job("good")], json!({}))
        .await
        .until("Progressing", "False")
        .await;

    let pod = case.object("v1", "Pod", "pod", image("app:broken")["spec"]["template"].take());
    let storage = json!({"storageClassName": "absent", "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claim = case.object("v1", "PersistentVolumeClaim", "claim", json!({"spec": storage}));
    for (object, name, says) in [
        (pod, "Degraded", "Pod kinds/pod: container app of pod pod is in CrashLoopBackOff"),
        (with(&case.job("bad"), image("job:broken")), "Degraded", "Job kinds/bad: it failed"),
        (claim, "Progressing", "PersistentVolumeClaim kinds/claim: it is not bound"),
    ] {
        let says = format!("True ConditionRulesAggregated: {}", says.replace("kinds", case.name));
        case.applied(&[&object], json!({})).await.until(name, &says).await;
    }
}

async fn feedback_and_rules_follow_the_object_by_watch(driver: Driver) {
    let case = Case::new(driver, "feedback").await;
    let _agent =
        case.agent(&["--status-sync-interval=1h", "--feature-gates=RawFeedbackJsonString=true"]).await;
    let widget = case.widget("w");
    let paths = json!([
        {"name": "up", "path": r#".status.conditions[?(@.type=="Up")].status"#},
        {"name": "spec", "path": ".spec"},
        {"name": "old", "path": ".spec", "version": "v0"},
    ]);
    let runaway = "object.status.list.all(a, object.status.list.all(b, object.status.list.all(c, true)))";
    let rules = json!([
        {"type": "CEL", "condition": "Up", "celExpressions": ["hasConditions(object.status)"],
         "message": "it is up"},
        {"type": "CEL", "condition": "Runaway", "celExpressions": [runaway]},
    ]);
    let settings =
        json!({"feedbackRules": [{"type": "JSONPaths", "jsonPaths": paths}], "conditionRules": rules});
    let work = case.applied(&[&widget], configured(&[&widget], &settings)).await;
    let foreign = json!({"type": "Audited", "status": "True", "reason": "Why", "message": "",
                         "lastTransitionTime": "2026-01-01T00:00:00Z"});
    case.hub.set_status(&work.object, json!({"conditions": [foreign]})).await;

    let up = json!({"conditions": [{"type": "Up", "status": "True"}], "list": vec![0; 1000]});
    case.cluster.set_status(&widget, up).await;
    let status = work.until("Up", "True ConditionRulesAggregated: it is up").await;
    let values = json!([
        {"name": "up", "fieldValue": {"type": "String", "string": "True"}},
        {"name": "spec", "fieldValue": {"type": "JsonRaw", "jsonRaw": r#"{"size":1}"#}},
    ]);
    assert_eq!(*feedback(&status, 0), values);
    assert!(
        manifest_condition(&status, 0, "StatusFeedbackSynced")
            .starts_with("False StatusFeedbackSyncFailed: old")
    );
    let stopped = manifest_condition(&status, 0, "Runaway");
    assert!(
        stopped.starts_with("False ConditionRuleExpressionError") && stopped.contains("cost limit"),
        "{stopped}"
    );

    work.set(json!({"manifestConfigs": null})).await;
    let status = work.until("Applied", "True").await;
    let types: Vec<_> = status["status"]["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|condition| &condition["type"])
        .collect();
    assert_eq!(types, ["Applied", "Available", "Progressing", "Degraded", "Audited"]);
    assert!(
        manifest_condition(&status, 0, "StatusFeedbackSynced").starts_with("True NoStatusFeedbackSynced")
    );
    assert!(feedback(&status, 0).is_null() && manifest_condition(&status, 0, "Up").is_empty());
}

async fn a_complete_work_is_left_alone_until_its_rule_goes(driver: Driver) {
    let (case, agent) = Case::start(driver, "complete").await;
    // Kubernetes deletes this Job the moment it finishes.
    let job = with(&case.job("job"), json!({"spec": {"ttlSecondsAfterFinished": 0}}));
    let work = case.applied(&[&job, &case.map("a", "1")], until_complete(&[&job])).await;
    work.until("Complete", "True ConditionRulesAggregated: Job is finished").await;
    work.until("Available", "False").await;
    assert!(condition(&work.bump_generation().await, "Applied").starts_with("True"));
    work.set_manifests(&[&job, &case.map("a", "2")]).await;
    work.until("Applied", "False").await;
    agent.restart().await.unwrap();
    work.set_manifests(&[&job, &case.map("b", "1")]).await;
    let status = work.until("Complete", "True").await;
    assert!(condition(&status, "Applied").contains("/b: the work is Complete"), "{status}");
    assert_eq!([case.value("a").await, case.value("b").await], ["1", ""]);
    // Each generation gets its conditions, or a rollout would wait for them until its deadline.
    let grown = with(&case.map("a", "1"), json!({"data": {"more": "1"}}));
    let labelled = with(&case.map("a", "1"), json!({"metadata": {"labels": {"more": "1"}}}));
    let same = case.map("a", "1");
    let changed = with(&job, image("job:2"));
    for (manifests, says) in [
        (&[&job, &grown][..], "/a: the work is Complete"),
        (&[&job, &labelled], "/a: the work is Complete"),
        (&[&changed, &same], "give it a new name"),
        (&[&job], "nothing leaves the work"),
        (&[&job, &same], "True"),
    ] {
        work.set_manifests(manifests).await;
        let status = work.until_matches(|live| !condition(live, "Applied").is_empty()).await;
        assert!(condition(&status, "Applied").contains(says), "{status}");
        assert!(condition(&status, "Progressing").starts_with("False"), "{status}");
    }
    assert_eq!(super::case::requests(&agent, &["POST"]).await, 0);

    work.set(json!({"manifestConfigs": null, "workload": {"manifests": [job, case.map("b", "1")]}})).await;
    assert_eq!(condition(&work.until("Applied", "True").await, "Complete"), "");
    assert_eq!([case.value("a").await, case.value("b").await], ["", "1"]);
}

async fn a_complete_manifest_is_left_alone_while_the_work_goes_on(driver: Driver) {
    let (case, _agent) = Case::start(driver, "half-complete").await;
    let done = case.job("done");
    let waiting = with(&case.job("waiting"), json!({"spec": {"suspend": true}}));
    let work = case.applied(&[&done, &waiting], until_complete(&[&done, &waiting])).await;
    work.until_matches(|live| manifest_condition(live, 0, "Complete").starts_with("True")).await;
    // The server would refuse this change, had it been sent.
    work.set_manifests(&[&with(&done, image("job:2")), &waiting, &case.map("a", "1")]).await;
    let status = work.until("Applied", "False").await;
    assert!(condition(&status, "Applied").contains("/done: it has finished"), "{status}");
    assert!(condition(&status, "Complete").starts_with("False"));
    assert_eq!(case.value("a").await, "1");
    work.remove().await;
    assert!(case.cluster.get(&done).await.is_null());
}

async fn the_apply_joins_the_trace_of_the_change(driver: Driver) {
    let case = Case::new(driver, "traced").await;
    let jaeger = Jaeger::start(&case.world.process_group).await.unwrap();
    let _agent =
        jaeger.collect_from(case.without_leader_election(&case.driver_config())).start().await.unwrap();
    let work = case.applied(&[&case.map("a", "1")], json!({})).await;
    let parent = "00000000000000aa";
    // The failure is kept although its parent was not sampled.
    for (generation, sampled, name, outcome, removed) in
        [(2, "01", "b", "applied", 1), (3, "00", "Invalid", "failed: ConfigMap", 0)]
    {
        let trace = generation.to_string().repeat(32);
        let stamp = format!("00-{trace}-{parent}-{sampled};generation={generation}");
        let spec = json!({"workload": {"manifests": [case.map(name, "1")]}});
        let change = json!({"metadata": {"annotations": {"windrose.dev/traceparent": stamp}}, "spec": spec});
        case.hub.merge(&work.object, change).await;
        let status = work.until_matches(|live| !condition(live, "Applied").is_empty()).await;
        let spans = eventually(async || {
            let mut spans: Vec<Value> = serde_json::from_value(jaeger.trace(&trace).await?["spans"].take())?;
            spans.retain(|span| !span["tags"].to_string().contains("http.request.method"));
            ensure!(spans.len() == if sampled == "01" { 3 } else { 1 }, "{}", json!(spans));
            Ok(spans)
        })
        .await;
        let apply = spans
            .iter()
            .find(|span| span["operationName"] == format!("{}: apply ManifestWork", case.name))
            .unwrap();
        let tag = |key: &str| {
            &apply["tags"].as_array().unwrap().iter().find(|tag| tag["key"] == key).unwrap()["value"]
        };
        // In a recorded trace, the broker's span comes between.
        let is_direct_child = matches!(driver, Driver::Kube) || sampled == "00";
        assert_eq!(apply["references"][0]["spanID"].as_str().unwrap() == parent, is_direct_child, "{apply}");
        assert_eq!(
            (tag("k8s.cluster.name"), tag("windrose.objects.removed")),
            (&json!(case.name), &json!(removed))
        );
        assert!(tag("windrose.outcome").as_str().unwrap().starts_with(outcome), "{apply}");
        let span = apply["spanID"].as_str().unwrap();
        assert_eq!(status["status"]["traceparent"], format!("00-{trace}-{span}-01;generation={generation}"));
    }
}
