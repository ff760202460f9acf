//! What is deleted, and what is not.

use serde_json::{Value, json};

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::objects::*;

under_each_driver!(
    a_shared_object_goes_with_its_last_work,
    orphaning_can_be_selective_and_be_undone,
    orphaning_counts_even_if_it_comes_with_the_deletion,
    an_object_that_is_no_longer_ours_is_not_deleted,
    another_version_or_a_misspelling_deletes_nothing,
    an_object_stays_in_the_inventory_and_keeps_its_work_until_it_is_gone,
    deleting_the_applied_work_of_a_live_work_keeps_its_objects,
    a_manifest_dropped_during_the_first_apply_leaves_nothing,
);

fn orphan() -> Value {
    json!({"deleteOption": {"propagationPolicy": "Orphan"}})
}

async fn a_shared_object_goes_with_its_last_work(driver: Driver) {
    let (case, _agent) = Case::start(driver, "shared").await;
    for name in ["Update", "CreateOnly", "ServerSideApply"] {
        let map = case.map(&name.to_lowercase(), "1");
        let first = case.applied(&[&map], strategy(&map, name)).await;
        let second = case.applied(&[&map], strategy(&map, name)).await;
        let before = case.cluster.get(&map).await;
        assert_eq!(owners(&before), 2, "{name}");
        first.remove().await;
        let after = case.cluster.get(&map).await;
        assert_eq!((owners(&after), uid(&after)), (1, uid(&before)), "{name}");
        second.remove().await;
        assert!(case.cluster.get(&map).await.is_null(), "{name}");
    }
}

async fn orphaning_can_be_selective_and_be_undone(driver: Driver) {
    let (case, _agent) = Case::start(driver, "orphans").await;
    let [kept, dropped, other] = ["kept", "dropped", "other"].map(|name| case.map(name, "1"));
    let work =
        case.applied(&[&kept, &dropped, &other], with(&strategy(&kept, "ServerSideApply"), orphan())).await;
    assert_eq!(owners(&case.cluster.get(&kept).await), 0);
    work.set(json!({"deleteOption": null})).await;
    work.until("Applied", "True").await;
    assert_eq!(owners(&case.cluster.get(&kept).await), 1);

    let rules = json!({"orphaningRules": [id(&kept), id(&dropped)]});
    work.set(json!({
        "deleteOption": {"propagationPolicy": "SelectivelyOrphan", "selectivelyOrphans": rules},
        "workload": {"manifests": [case.map("kept", "2"), other]},
    }))
    .await;
    work.until("Applied", "True").await;
    assert_eq!(owners(&case.cluster.get(&kept).await), 0);
    work.remove().await;
    assert_eq!(case.value("other").await, "");
    for map in [&kept, &dropped] {
        let live = case.cluster.get(map).await;
        assert_eq!(
            (owners(&live), &live["metadata"]["labels"]),
            (0, &json!({"windrose.dev/owned": "true"})),
            "{live}"
        );
    }
}

async fn orphaning_counts_even_if_it_comes_with_the_deletion(driver: Driver) {
    let (case, agent) = Case::start(driver, "last-minute").await;
    let map = case.map("a", "1");
    let work = case.applied(&[&map], json!({})).await;
    agent.kill();
    work.set(orphan()).await;
    case.hub.delete(&work.object).await;
    agent.restart().await.unwrap();
    work.until_matches(Value::is_null).await;
    assert_eq!(owners(&case.cluster.get(&map).await), 0);
}

async fn an_object_that_is_no_longer_ours_is_not_deleted(driver: Driver) {
    let (case, agent) = Case::start(driver, "not-ours").await;
    let [replaced, disowned, read] = ["replaced", "disowned", "read"].map(|name| case.map(name, "1"));
    let work = case.applied(&[&replaced, &disowned, &read], json!({})).await;
    work.set(strategy(&read, "ReadOnly")).await;
    work.until("Applied", "True").await;
    agent.kill();
    case.cluster.delete(&replaced).await;
    case.cluster.create(&replaced).await;
    case.cluster.merge(&disowned, json!({"metadata": {"ownerReferences": null}})).await;
    work.set(json!({"manifestConfigs": null})).await;
    case.hub.delete(&work.object).await;
    agent.restart().await.unwrap();
    work.until_matches(Value::is_null).await;
    for map in [&replaced, &disowned, &read] {
        assert_eq!(owners(&case.cluster.get(map).await), 0);
    }
}

async fn another_version_or_a_misspelling_deletes_nothing(driver: Driver) {
    let (case, _agent) = Case::start(driver, "versions").await;
    let widget = case.widget("w");
    let work = case.applied(&[&widget], json!({})).await;
    let before = case.cluster.get(&widget).await;
    work.apply(&[&with(&widget, json!({"apiVersion": "example.com/v2"}))]).await;
    assert_eq!(case.applied_works().await[0]["status"]["appliedResources"][0]["version"], "v2");
    for typo in [json!({"apiVersion": "example.com/v9"}), json!({"kind": "Widgit"})] {
        work.set_manifests(&[&with(&widget, typo)]).await;
        work.until("Applied", "False").await;
        assert_eq!(uid(&case.cluster.get(&widget).await), uid(&before));
    }
    work.remove().await;
    assert!(case.cluster.get(&widget).await.is_null());
}

async fn an_object_stays_in_the_inventory_and_keeps_its_work_until_it_is_gone(driver: Driver) {
    let (case, _agent) = Case::start(driver, "lingering").await;
    let with_finalizer =
        with(&case.map("held", "1"), json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    let work = case.applied(&[&with_finalizer], json!({})).await;
    work.apply(&[&case.map("other", "1")]).await;
    assert!(case.cluster.get(&with_finalizer).await["metadata"]["deletionTimestamp"].is_string());
    assert_eq!(case.applied_works().await[0]["status"]["appliedResources"][0]["name"], "held");

    case.hub.delete(&work.object).await;
    let waits =
        r#"True WorkDeleting: ConfigMap lingering/held waits for its finalizers ["example.com/hold"]"#;
    work.until("Deleting", &waits.replace("lingering", case.name)).await;
    assert!(case.applied_works().await[0]["metadata"]["deletionTimestamp"].is_string());
    case.cluster.merge(&with_finalizer, json!({"metadata": {"finalizers": null}})).await;
    work.until_matches(Value::is_null).await;
    assert!(case.applied_works().await.is_empty());
}

async fn deleting_the_applied_work_of_a_live_work_keeps_its_objects(driver: Driver) {
    let (case, _agent) = Case::start(driver, "applied-lost").await;
    let map = case.map("a", "1");
    let work = case.applied(&[&map], json!({})).await;
    let before = case.cluster.get(&map).await;
    let applied_work = case.applied_works().await.remove(0);
    case.cluster.delete(&applied_work).await;
    let is_readopted = |live: &Value| {
        live["metadata"]["ownerReferences"][0]["uid"]
            .as_str()
            .is_some_and(|owner_uid| owner_uid != uid(&applied_work))
    };
    assert_eq!(uid(&case.cluster.until(&map, is_readopted).await), uid(&before));
    work.remove().await;
    assert_eq!(case.value("a").await, "");
}

async fn a_manifest_dropped_during_the_first_apply_leaves_nothing(driver: Driver) {
    let (case, _agent) = Case::start(driver, "hasty").await;
    for round in 0..8 {
        let dropped = case.map(&format!("dropped-{round}"), "1");
        let kept = format!("kept-{round}");
        let work = case.work(&[&dropped, &case.map(&kept, "1")], json!({})).await;
        if round % 2 == 0 {
            case.cluster.until(&dropped, Value::is_object).await;
        }
        work.apply(&[&case.map(&kept, "2")]).await;
        assert!(case.cluster.get(&dropped).await.is_null());
    }
}
