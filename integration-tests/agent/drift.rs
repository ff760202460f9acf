//! Changes that others make on the cluster.

use serde_json::json;

use super::case::{Case, cluster_grant};
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use super::webhook;
use crate::support::condition;

under_each_driver!(
    a_watch_brings_every_kind_of_drift,
    a_rival_is_named_and_not_raced,
    a_mutating_webhook_is_not_fought,
    a_count_that_the_manifest_leaves_out_belongs_to_the_autoscaler,
    without_the_right_to_watch_the_interval_is_used,
);

/// Longer than any test waits, so the agent can learn of a change only from a watch.
const NO_POLLING: &str = "--status-sync-interval=1h";

async fn a_watch_brings_every_kind_of_drift(driver: Driver) {
    let case = Case::new(driver, "drift").await;
    let _agent = case.agent(&[NO_POLLING]).await;
    let maps = ["edited", "deleted", "unlabelled", "applied"].map(|name| case.map(name, "1"));
    let work = case.applied(&maps.each_ref(), server_side(&maps[3], &json!({"force": true}))).await;
    case.cluster.merge(&maps[0], json!({"data": {"value": "2", "undeclared": "stays"}})).await;
    case.cluster.delete(&maps[1]).await;
    case.cluster.merge(&maps[2], json!({"data": {"value": "2"}, "metadata": {"labels": null}})).await;
    case.cluster.merge(&maps[3], json!({"data": {"value": "2"}})).await;
    for map in &maps {
        let live = case.cluster.until(map, |current| current["data"]["value"] == "1").await;
        assert_eq!(live["metadata"]["labels"]["windrose.dev/watched"], "true");
    }
    assert_eq!(case.cluster.get(&maps[0]).await["data"]["undeclared"], "stays");
    assert_eq!(condition(&work.bump_generation().await, "Contested"), "", "one repair is no contest");
    work.remove().await;
    assert_eq!(case.value("deleted").await, "", "the AppliedManifestWork did not follow the new object");
}

async fn a_rival_is_named_and_not_raced(driver: Driver) {
    let (case, agent) = Case::start(driver, "rival").await;
    let widget = case.widget("w");
    let work = case.applied(&[&widget], json!({})).await;
    let started = std::time::Instant::now();
    for size in 2..100 {
        case.cluster.merge(&widget, json!({"spec": {"size": size}})).await;
    }
    case.cluster.until(&widget, |live| live["spec"]["size"] == 1).await;
    case.cluster.merge(&widget, json!({"spec": {"size": 0}})).await;
    work.until(
        "Contested",
        &format!(
            "True RepeatedDrift: Widget {}/w: spec.size was changed by the field manager rival",
            case.name
        ),
    )
    .await;
    case.cluster.until(&widget, |live| live["spec"]["size"] == 1).await;
    // Each repair doubles the wait, from half a second at least.
    let repairs = agent.log().matches("repaired").count();
    assert!(repairs <= 2 + (2 * started.elapsed().as_secs() + 2).ilog2() as usize, "{repairs} repairs");
}

async fn a_mutating_webhook_is_not_fought(driver: Driver) {
    let (case, agent) = Case::start(driver, "mutated").await;
    webhook::resize_widgets(&case).await;
    let updated = case.widget("updated");
    let applied = case.widget("applied");
    let settings = server_side(&applied, &json!({"force": true}));
    let work = case.applied(&[&updated, &applied], settings).await;
    // A new agent cannot tell the webhook's mutation from drift, and may write once.
    for (ready, progressing) in [("False", "True"), ("True", "False")] {
        let before = [case.cluster.get(&updated).await, case.cluster.get(&applied).await];
        for widget in &before {
            case.cluster
                .set_status(widget, json!({"conditions": [{"type": "Ready", "status": ready}]}))
                .await;
        }
        work.until("Progressing", progressing).await;
        assert_eq!(condition(&work.bump_generation().await, "Contested"), "");
        for widget in &before {
            assert_ne!(widget["spec"]["size"], 1);
            assert_eq!(case.cluster.get(widget).await["spec"], widget["spec"]);
        }
        agent.restart().await.unwrap();
        work.bump_generation().await;
    }
}

async fn a_count_that_the_manifest_leaves_out_belongs_to_the_autoscaler(driver: Driver) {
    let (case, _agent) = Case::start(driver, "autoscaled").await;
    let app = with(&case.deployment("web"), json!({"spec": {"replicas": null}}));
    let work = case.applied(&[&app], json!({})).await;
    case.cluster.merge(&app, json!({"spec": {"replicas": 3}})).await;
    let status = work.apply(&[&with(&app, image("app:2"))]).await;
    assert_eq!(case.cluster.get(&app).await["spec"]["replicas"], 3);
    assert_eq!(condition(&status, "Contested"), "");
}

async fn without_the_right_to_watch_the_interval_is_used(driver: Driver) {
    let case = Case::new(driver, "unwatched").await;
    let account = case.world.cluster.service_account(case.name, "agent").await.unwrap();
    let rules = json!([
        {"apiGroups": ["work.open-cluster-management.io"], "resources": ["*"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["configmaps"],
         "verbs": ["get", "create", "update", "patch", "delete"]},
    ]);
    case.world.cluster.apply(cluster_grant(case.name, (case.name, "agent"), &rules)).await.unwrap();
    let process_spec = case.process_spec(&case.driver_config(), account.kubeconfig());
    let _agent = process_spec
        .args(["--disable-leader-election", "--status-sync-interval=300ms"])
        .start()
        .await
        .unwrap();

    let map = case.map("a", "1");
    let forbidden = case.widget("w");
    let work = case.work(&[&map, &forbidden], json!({})).await;
    let status = work.until("Applied", "False").await;
    assert!(
        manifest_condition(&status, 1, "Available").starts_with("Unknown FetchingResourceFailed"),
        "{status}"
    );
    case.cluster.merge(&map, json!({"data": {"value": "2"}})).await;
    case.until_value("a", "1").await;
    work.remove().await;
    assert_eq!(case.value("a").await, "");
}
