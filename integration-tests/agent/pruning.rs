//! When an object that has left its work is deleted, and in which order.

use serde_json::{Value, json};

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::condition;

under_each_driver!(an_app_keeps_its_old_objects_until_it_is_healthy_or_forced);

fn with_finalizer(object: &Value) -> Value {
    with(object, json!({"metadata": {"finalizers": ["example.com/clean-up"]}}))
}

async fn an_app_keeps_its_old_objects_until_it_is_healthy_or_forced(driver: Driver) {
    let (case, _agent) = Case::start(driver, "deferred").await;
    let version = |tag: &str| with(&case.deployment("web"), image(tag));
    let work = case.app(&[&version("app:1"), &case.map("first", "1")], json!({})).await;
    work.until("Progressing", "False").await;
    work.set_manifests(&[&version("app:broken"), &case.map("second", "1")]).await;
    let waits = format!("ConfigMap {}/first is not pruned until the app is healthy", case.name);
    assert!(condition(&work.until("Degraded", "True").await, "PrunePending").ends_with(&waits));
    assert_eq!(case.value("first").await, "1");

    work.set_manifests(&[&version("app:2"), &case.map("second", "1")]).await;
    assert_eq!(condition(&work.until("Progressing", "False").await, "PrunePending"), "");
    assert_eq!(case.value("first").await, "");

    work.set(json!({"workload": {"manifests": [version("app:broken")]}, "lifecycle": {"forcePrune": true}}))
        .await;
    work.until("Applied", "True").await;
    assert_eq!(case.value("second").await, "");
}

#[tokio::test]
async fn an_operator_outlives_the_finalizers_of_its_custom_resources() {
    let (case, _agent) = Case::start(Driver::Kube, "in-order").await;
    let widget = with_finalizer(&case.widget("w"));
    let operator = [case.deployment("operator"), case.object("v1", "ServiceAccount", "operator", json!({}))];
    let waits = format!("Widget {}/w waits for its finalizers", case.name);
    for is_deletion in [false, true] {
        let work = case.applied(&[&operator[1], &widget, &operator[0]], json!({})).await;
        let says = if is_deletion {
            case.hub.delete(&work.object).await;
            "Deleting"
        } else {
            work.set_manifests(&[&case.map("other", "1")]).await;
            "PrunePending"
        };
        work.until_matches(|work| condition(work, says).contains(&waits)).await;
        for object in &operator {
            assert_eq!(owners(&case.cluster.get(object).await), 1);
        }
        case.cluster.merge(&widget, json!({"metadata": {"finalizers": null}})).await;
        case.cluster.until(&operator[1], Value::is_null).await;
    }
}

#[tokio::test]
async fn an_earlier_part_of_an_app_is_deleted_after_the_last() {
    let (case, _agent) = Case::start(Driver::Kube, "parts").await;
    let labels = json!({"windrose.dev/app": case.name, "windrose.dev/earlier-part": "true"});
    let earlier = case.labelled_work(&[&case.map("settings", "1")], json!({}), labels).await;
    let widget = with_finalizer(&case.widget("w"));
    let last = case.app(&[&widget], json!({})).await;
    for work in [&earlier, &last] {
        work.until("Applied", "True").await;
    }
    for work in [&last, &earlier] {
        case.hub.delete(&work.object).await;
    }
    earlier.until("Deleting", "True WorkDeleting: waits for the deletion of the work").await;
    assert_eq!(case.value("settings").await, "1");
    case.cluster.merge(&widget, json!({"metadata": {"finalizers": null}})).await;
    earlier.until_matches(Value::is_null).await;
    assert_eq!(case.value("settings").await, "");
}

#[tokio::test]
async fn what_an_annotation_keeps_is_neither_pruned_nor_deleted() {
    let (case, _agent) = Case::start(Driver::Kube, "kept").await;
    let pruned =
        annotated(&case.map("pruned", "1"), json!({"argocd.argoproj.io/sync-options": "Prune=false"}));
    let deleted = annotated(&case.map("deleted", "1"), json!({"helm.sh/resource-policy": "keep"}));
    let by_hand = case.map("by-hand", "1");
    let work = case.applied(&[&pruned, &deleted, &by_hand], json!({})).await;
    case.cluster.merge(&by_hand, annotated(&json!({}), json!({"helm.sh/resource-policy": "keep"}))).await;
    work.apply(&[&deleted, &by_hand]).await;
    work.remove().await;
    for object in [&pruned, &deleted, &by_hand] {
        assert_eq!(owners(&case.cluster.get(object).await), 0);
    }
}
