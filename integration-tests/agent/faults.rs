//! Crashes, outages, lost works and a change of agent.

use serde_json::{Value, json};
use windrose_sandbox::{TcpProxy, Traffic};

use super::case::{Case, requests};
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::{condition, eventually};

under_each_driver!(
    nothing_leaks_wherever_the_agent_is_killed,
    a_creation_that_lands_after_its_manifest_has_left_is_undone,
    without_the_hub_workloads_stay_and_drift_is_repaired,
    what_changed_while_the_cluster_was_unreachable_is_caught_up_with,
    a_vanished_work_is_evicted_after_its_grace_period_unless_it_returns,
    a_new_hub_address_keeps_what_the_works_still_want,
    taking_over_restarts_and_recreates_nothing,
    what_finishes_and_goes_during_a_slow_reconcile_is_not_run_again,
    what_is_deleted_while_the_agent_is_away_goes_when_it_returns,
);

const EVICT_AT_ONCE: &str = "--appliedmanifestwork-eviction-grace-period=0s";

async fn nothing_leaks_wherever_the_agent_is_killed(driver: Driver) {
    let (case, agent) = Case::start(driver, "killed").await;
    let maps: Vec<_> = (0..60).map(|index| case.map(&format!("map-{index}"), "1")).collect();
    let path = format!("/api/v1/namespaces/{}/configmaps", case.name);
    let count = async || case.cluster.0.list(&path).await.unwrap().len();
    // Before and after the point where the AppliedManifestWork's first list ends.
    for reached in [0, 20, 52] {
        let work = case.work(&maps.iter().collect::<Vec<_>>(), json!({})).await;
        case.cluster.until(&maps[reached], Value::is_object).await;
        agent.kill();
        // The work lives on, so the garbage collector cannot cover for the agent.
        work.set_manifests(&[&case.map("only", "1")]).await;
        agent.restart().await.unwrap();
        work.until("Applied", "True").await;
        eventually(async || {
            anyhow::ensure!(count().await == 1, "a dropped object is still there");
            Ok(())
        })
        .await;

        work.apply(&maps.iter().collect::<Vec<_>>()).await;
        case.hub.delete(&work.object).await;
        case.cluster.until(&maps[reached], Value::is_null).await;
        agent.restart().await.unwrap();
        work.until_matches(Value::is_null).await;
        assert_eq!((count().await, case.applied_works().await.len()), (0, 0));
    }
}

async fn a_creation_that_lands_after_its_manifest_has_left_is_undone(driver: Driver) {
    let (case, _agent) = Case::start(driver, "overtaken").await;
    let late = case.map("late", "1");
    // A refused creation leaves what a lost response does: an entry with no uid in the AppliedManifestWork.
    let work = case.work(&[&with(&late, json!({"data": {"no spaces": ""}}))], json!({})).await;
    work.until("Applied", "False").await;
    work.apply(&[&case.map("other", "1")]).await;
    let marks = &case.cluster.get(&case.map("other", "")).await["metadata"];
    let marks = json!({"metadata": {"labels": marks["labels"], "ownerReferences": marks["ownerReferences"]}});
    case.cluster.create(&with(&late, marks)).await;
    case.cluster.until(&late, Value::is_null).await;
}

async fn without_the_hub_workloads_stay_and_drift_is_repaired(driver: Driver) {
    let case = Case::new(driver, "cut-off").await;
    let (link, route) = case.proxy();
    let agent = case.without_leader_election(&route).args([EVICT_AT_ONCE]).start().await.unwrap();
    let map = case.map("a", "1");
    let widget = case.widget("w");
    let work = case.applied(&[&map, &widget], json!({})).await;

    link.set_traffic(Traffic::Cut);
    case.cluster.set_status(&widget, json!({"conditions": [{"type": "Ready", "status": "False"}]})).await;
    case.cluster.delete(&map).await;
    case.until_value("a", "1").await;
    link.set_traffic(Traffic::Flowing);
    work.until_not_ready().await;

    // An agent that starts without the hub must not take its silence for an empty list.
    agent.kill();
    link.set_traffic(Traffic::Cut);
    let before = case.cluster.get(&map).await;
    let agent = case.without_leader_election(&route).args([EVICT_AT_ONCE]).spawn().unwrap();
    eventually(async || {
        anyhow::ensure!(agent.log().matches("trying again").count() >= 3, "{}", agent.log());
        Ok(())
    })
    .await;
    link.set_traffic(Traffic::Flowing);
    work.bump_generation().await;
    assert_eq!(case.cluster.get(&map).await, before);
}

async fn what_changed_while_the_cluster_was_unreachable_is_caught_up_with(driver: Driver) {
    let case = Case::new(driver, "unreachable").await;
    let link = TcpProxy::to(&case.world.process_group, case.world.cluster.address()).unwrap();
    let process_spec = case.process_spec(&case.driver_config(), &link.kubeconfig(&case.world.agent).unwrap());
    let _agent = process_spec
        .args(["--disable-leader-election", "--status-sync-interval=300ms"])
        .start()
        .await
        .unwrap();
    let a = case.map("a", "1");
    let b = case.map("b", "1");
    let work = case.applied(&[&a, &b], json!({})).await;
    link.set_traffic(Traffic::Cut);
    let status = work.until("Available", "Unknown").await;
    assert!(condition(&status, "Applied").starts_with("True"), "an outage undoes no apply: {status}");
    case.cluster.delete(&a).await;
    work.set_manifests(&[&a]).await;
    link.set_traffic(Traffic::Flowing);
    work.until("Available", "True").await;
    case.until_value("a", "1").await;
    case.cluster.until(&b, Value::is_null).await;
}

async fn a_vanished_work_is_evicted_after_its_grace_period_unless_it_returns(driver: Driver) {
    let case = Case::new(driver, "evicted").await;
    let agent = case.agent(&["--appliedmanifestwork-eviction-grace-period=1h"]).await;
    let returning = case.map("returning", "1");
    let lost = case.map("lost", "1");
    let works = [case.applied(&[&returning], json!({})).await, case.applied(&[&lost], json!({})).await];
    let applied_works = case.applied_works().await;
    let before = case.cluster.get(&returning).await;
    let spec = json!({"spec": {"hubHash": "h", "manifestWorkName": "w", "agentID": "another"}});
    let foreign =
        case.cluster.create(&cluster_scoped(WORK_API, "AppliedManifestWork", case.name, spec)).await;
    agent.kill();
    for work in &works {
        work.force_delete().await;
    }
    agent.restart().await.unwrap();
    for applied_work in &applied_works {
        case.cluster.until(applied_work, |live| live["status"]["evictionStartTime"].is_string()).await;
    }
    assert_eq!(case.value("lost").await, "1");
    case.hub.create(&works[0].object).await;
    case.cluster.until(&applied_works[0], |live| live["status"]["evictionStartTime"].is_null()).await;

    agent.kill();
    let agent = case.agent(&[]).await;
    case.cluster
        .until(&applied_works[1], |applied_work| applied_work["status"]["evictionStartTime"].is_null())
        .await;
    agent.kill();
    let _agent = case.agent(&["--appliedmanifestwork-eviction-grace-period=2s"]).await;
    case.cluster.until(&applied_works[1], Value::is_null).await;
    assert_eq!(case.value("lost").await, "");
    assert_eq!(uid(&case.cluster.get(&returning).await), uid(&before));
    assert_eq!(case.cluster.get(&foreign).await, foreign);
}

async fn a_new_hub_address_keeps_what_the_works_still_want(driver: Driver) {
    let (case, agent) = Case::start(driver, "moved").await;
    let kept = case.map("kept", "1");
    let dropped = case.map("dropped", "1");
    let work = case.applied(&[&kept, &dropped], json!({})).await;
    let old_applied_work = case.applied_works().await.remove(0);
    let before = case.cluster.get(&kept).await;
    agent.kill();
    work.set_manifests(&[&kept]).await;

    let (_link, route) = case.proxy();
    let agent =
        case.without_leader_election(&route).args(["--status-sync-interval=300ms"]).start().await.unwrap();
    let lists_one =
        |applied_work: &Value| applied_work["status"]["appliedResources"].as_array().unwrap().len() == 1;
    case.cluster.until(&old_applied_work, lists_one).await;
    assert_eq!(uid(&case.cluster.until(&kept, |live| owners(live) == 1).await), uid(&before));
    assert_eq!(case.value("dropped").await, "1");

    agent.kill();
    let _agent = case.without_leader_election(&route).args([EVICT_AT_ONCE]).start().await.unwrap();
    case.cluster.until(&old_applied_work, Value::is_null).await;
    assert_eq!(case.value("dropped").await, "");
    work.remove().await;
    case.until_no_applied_works().await;
}

/// The objects are left as Open Cluster Management's agent leaves them: owned and recorded, with none of
/// our marks, and with hashes that we cannot reproduce.
async fn taking_over_restarts_and_recreates_nothing(driver: Driver) {
    let (case, agent) = Case::start(driver, "takeover").await;
    let updated = case.deployment("updated");
    let ignoring = case.deployment("ignoring");
    let job = case.job("job");
    let secret =
        case.object("v1", "Secret", "sealed", json!({"immutable": true, "stringData": {"key": "1"}}));
    let service = case.object("v1", "Service", "web", json!({"spec": {"ports": [{"port": 80}]}}));
    let objects = [&updated, &ignoring, &job, &secret, &service];
    let settings = json!({"force": true, "ignoreFields": [{"jsonPaths": [".spec.replicas"]}]});
    let work = case.applied(&objects, server_side(&ignoring, &settings)).await;
    work.until("Progressing", "False").await;
    agent.kill();

    let restarted = json!({"spec": {"template": {"metadata": {"annotations": {"restartedAt": "then"}}}}});
    case.cluster.merge(&updated, restarted).await;
    case.cluster.merge(&ignoring, image("edited:1")).await;
    let mut before = Vec::new();
    for object in objects {
        let annotations = json!({
            "windrose.dev/manifest-digest": null,
            "windrose.dev/applied-fields": null,
            "windrose.dev/run": null,
            "open-cluster-management.io/config-spec-hash": "theirs",
            "operator.openshift.io/spec-hash": "theirs",
        });
        let theirs =
            json!({"metadata": {"labels": {"windrose.dev/watched": null}, "annotations": annotations}});
        before.push(case.cluster.merge(object, theirs).await);
    }
    agent.restart().await.unwrap();
    for before in &before {
        let after = case
            .cluster
            .until(before, |live| live["metadata"]["labels"]["windrose.dev/watched"] == "true")
            .await;
        assert_eq!((uid(&after), &after["spec"], owners(&after)), (uid(before), &before["spec"], 1));
        assert_eq!(after["metadata"]["generation"], before["metadata"]["generation"]);
    }
    work.bump_generation().await;
    assert_eq!(requests(&agent, &["POST", "DELETE"]).await, 0);
    assert_eq!(case.cluster.get(&ignoring).await["spec"], before[1]["spec"]);

    // The first change removes what the earlier agent wrote and the manifest has lost, and nothing else.
    let bare = json!({"spec": {"template": {"spec": {"containers": [{"name": "app", "image": "app:2"}]}}}});
    work.apply(&[&with(&updated, bare), &ignoring, &job, &secret, &service]).await;
    let template = &case.cluster.get(&updated).await["spec"]["template"];
    assert_eq!(template["spec"]["containers"][0]["resources"], json!({}));
    assert_eq!(template["metadata"]["annotations"]["restartedAt"], "then");
}

async fn what_finishes_and_goes_during_a_slow_reconcile_is_not_run_again(driver: Driver) {
    let (case, _agent) = Case::start(driver, "slow-apply").await;
    let task = case.widget("task");
    let rule = json!({"condition": "Complete", "type": "CEL", "celExpressions": ["has(object.status)"]});
    let rules = configured(&[&task], &json!({"conditionRules": [rule]}));
    let work = case.applied(&[&case.map("a", "0"), &task], rules).await;

    // A webhook that never answers blocks the agent at the ConfigMap.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let hooks = json!({"webhooks": [{
        "name": "slow.example.com",
        "clientConfig": {"url": format!("https://{}", listener.local_addr().unwrap())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": case.name}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"],
                   "operations": ["UPDATE"]}],
        "failurePolicy": "Ignore",
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }]});
    let api = "admissionregistration.k8s.io/v1";
    case.cluster.create(&cluster_scoped(api, "ValidatingWebhookConfiguration", case.name, hooks)).await;
    let changing = async {
        for round in 1..1000 {
            work.apply(&[&case.map("a", &round.to_string()), &task]).await;
        }
    };
    let connection = tokio::select! {
        connection = listener.accept() => connection.unwrap(),
        () = changing => panic!("the webhook was never called"),
    };
    case.cluster.set_status(&task, json!({"done": true})).await;
    case.cluster.delete(&task).await;
    drop((listener, connection));
    work.until("Complete", "True").await;
    assert!(case.cluster.get(&task).await.is_null());
}

async fn what_is_deleted_while_the_agent_is_away_goes_when_it_returns(driver: Driver) {
    let (case, agent) = Case::start(driver, "away").await;
    let gone = case.map("gone", "1");
    let spared = case.map("spared", "1");
    let works = [case.applied(&[&gone], json!({})).await, case.applied(&[&spared], json!({})).await];
    agent.kill();
    works[1].set(json!({"deleteOption": {"propagationPolicy": "Orphan"}})).await;
    for work in &works {
        case.hub.delete(&work.object).await;
    }
    agent.restart().await.unwrap();
    for work in &works {
        work.until_matches(Value::is_null).await;
    }
    assert_eq!([case.value("gone").await, case.value("spared").await], ["", "1"]);
    assert_eq!(case.applied_works().await, Vec::<Value>::new());
}
