//! What outlives its work: data, and whatever is not Windrose's.

use serde_json::{Value, json};

use super::case::Case;
use super::drivers::{Driver, under_each_driver};
use super::objects::*;

under_each_driver!(data_goes_only_when_the_work_asks_for_that, a_work_from_an_older_backup_prunes_nothing);

fn claim(case: &Case, name: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    case.object("v1", "PersistentVolumeClaim", name, json!({"spec": spec}))
}

fn is_terminating(object: &Value) -> bool {
    object.is_null() || object["metadata"]["deletionTimestamp"].is_string()
}

/// Asserts that the object exists, and that the garbage collector has no reason to delete it.
async fn assert_stays(case: &Case, object: &Value) {
    let live = case.cluster.get(object).await;
    assert!(!is_terminating(&live) && owners(&live) == 0, "{object} is {live}");
}

async fn data_goes_only_when_the_work_asks_for_that(driver: Driver) {
    let (case, _agent) = Case::start(driver, "data").await;
    let [pruned, agreed, last] = ["pruned", "agreed", "last"].map(|name| claim(&case, name));
    let kept = annotated(&case.map("kept", "1"), json!({"helm.sh/resource-policy": "keep"}));
    let work = case.applied(&[&pruned, &agreed, &last, &kept], json!({})).await;
    assert_stays(&case, &last).await;

    let mut forced = annotated(&last, json!({"argocd.argoproj.io/sync-options": "Force=true"}));
    forced["spec"]["accessModes"] = json!(["ReadWriteMany"]);
    work.set_manifests(&[&pruned, &agreed, &forced, &kept]).await;
    let refusal = manifest_condition(&work.until("Applied", "False").await, 2, "Applied");
    assert!(refusal.contains("replacing the object would lose its data"), "{refusal}");

    let reference = |name| json!({"kind": "PersistentVolumeClaim", "namespace": case.name, "name": name});
    let lifecycle = json!({"allowDataLoss": [reference("agreed"), reference("last")]});
    work.set(json!({"workload": {"manifests": [last, kept]}, "lifecycle": lifecycle})).await;
    case.cluster.until(&agreed, Value::is_null).await;
    work.remove().await;
    for object in [&pruned, &last, &kept] {
        assert_stays(&case, object).await;
    }

    let explicit = json!({"deleteOption": {"propagationPolicy": "Foreground"}});
    case.applied(&[&last, &kept], explicit).await.remove().await;
    assert!(case.cluster.get(&last).await.is_null() && case.cluster.get(&kept).await.is_null());
}

async fn a_work_from_an_older_backup_prunes_nothing(driver: Driver) {
    let (case, agent) = Case::start(driver, "backup").await;
    let [old, new] = ["old", "new"].map(|name| case.map(name, "1"));
    let work = case.applied(&[&old], json!({})).await;
    work.apply(&[&old, &new]).await;
    agent.kill();
    work.force_delete().await;
    case.hub.create(&work.object).await;
    agent.restart().await.unwrap();
    let status = work.until("PrunePending", "True").await;
    assert!(status["status"].to_string().contains("restored from a backup"), "{status}");
    assert_eq!(case.value("new").await, "1");

    work.apply(&[&case.map("old", "2")]).await;
    case.cluster.until(&new, Value::is_null).await;
}

#[tokio::test]
async fn an_object_that_was_there_first_stays_unless_the_work_takes_ownership() {
    let (case, agent) = Case::start(Driver::Kube, "adopting").await;
    for name in ["Update", "CreateOnly", "ServerSideApply"] {
        let map = case.map(&name.to_lowercase(), "1");
        case.cluster.create(&map).await;
        let explicit = json!({"deleteOption": {"propagationPolicy": "Foreground"}});
        let work = case.applied(&[&map], with(&strategy(&map, name), explicit)).await;
        assert_stays(&case, &map).await;
        agent.restart().await.unwrap();
        work.remove().await;
        assert_stays(&case, &map).await;

        let taking = with(&strategy(&map, name), json!({"lifecycle": {"takeOwnership": true}}));
        let work = case.applied(&[&map], taking).await;
        work.set(json!({"lifecycle": null})).await;
        work.until("Applied", "True").await;
        work.remove().await;
        assert!(case.cluster.get(&map).await.is_null(), "{name}");
    }

    let sealed = |value| with(&case.map("sealed", value), json!({"immutable": true}));
    let before = case.cluster.create(&sealed("theirs")).await;
    case.work(&[&sealed("ours")], json!({})).await.until("Applied", "False").await;
    assert_eq!(case.cluster.get(&before).await, before);
}

#[tokio::test]
async fn a_namespace_or_a_crd_goes_only_if_nothing_else_lives_in_it() {
    let (case, _agent) = Case::start(Driver::Kube, "containers").await;
    let namespace = cluster_scoped("v1", "Namespace", "containers-own", json!({}));
    let inside = |object: &Value| with(object, json!({"metadata": {"namespace": "containers-own"}}));
    let definition = widget_definition("containers-kube.example.com");
    let widget = |name| with(&case.widget(name), json!({"apiVersion": "containers-kube.example.com/v1"}));
    let manifests = [&namespace, &definition, &inside(&case.deployment("web")), &widget("ours")];
    let foreign = [inside(&case.map("theirs", "1")), widget("theirs")];

    let work = case.applied(&manifests, json!({})).await;
    for object in &foreign {
        case.cluster.create(object).await;
    }
    work.remove().await;
    for object in [&namespace, &definition].into_iter().chain(&foreign) {
        assert_stays(&case, object).await;
    }
    assert!(case.cluster.get(manifests[2]).await.is_null() && case.cluster.get(manifests[3]).await.is_null());

    for object in &foreign {
        case.cluster.delete(object).await;
    }
    let work = case.applied(&manifests, json!({})).await;
    case.hub.delete(&work.object).await;
    case.cluster.until(&namespace, is_terminating).await;
    case.cluster.until(&definition, is_terminating).await;
}

#[tokio::test]
async fn no_agreement_to_lose_data_deletes_the_namespace_of_a_declared_object() {
    let (case, _agent) = Case::start(Driver::Kube, "inhabited").await;
    let namespace = cluster_scoped("v1", "Namespace", "inhabited-own", json!({}));
    let inside = |name| with(&case.map(name, "1"), json!({"metadata": {"namespace": "inhabited-own"}}));
    let explicit = json!({"deleteOption": {"propagationPolicy": "Foreground"}});
    let work = case.applied(&[&namespace, &inside("own")], explicit.clone()).await;
    work.apply(&[&inside("own")]).await;
    assert_stays(&case, &namespace).await;

    case.applied(&[&namespace], explicit).await.remove().await;
    assert_stays(&case, &namespace).await;
}

#[tokio::test]
async fn claims_outlive_the_objects_that_own_them() {
    let (case, _agent) = Case::start(Driver::Kube, "claim-owners").await;
    let template = json!({"metadata": {"name": "data"}, "spec": claim(&case, "")["spec"]});
    let spec = json!({"replicas": 1, "volumeClaimTemplates": [template],
                      "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete"}});
    let database = with(&case.deployment("db"), json!({"kind": "StatefulSet", "spec": spec}));
    let widget = case.widget("operated");
    let work = case.applied(&[&database, &widget], json!({})).await;
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "operated",
                       "uid": uid(&case.cluster.get(&widget).await)});
    let claims = [claim(&case, "data-db-0"), claim(&case, "operated")];
    case.cluster.create(&with(&claims[1], json!({"metadata": {"ownerReferences": [owner]}}))).await;
    case.cluster.until(&claims[0], |claim| claim.is_object() && owners(claim) == 1).await;
    work.remove().await;
    assert!(case.cluster.get(&database).await.is_null());
    for claim in &claims {
        assert_stays(&case, claim).await;
    }
}

#[tokio::test]
async fn a_claim_that_changes_while_its_owner_is_removed_outlives_it() {
    let (case, _agent) = Case::start(Driver::Kube, "busy-claim").await;
    let widget = case.widget("operated");
    let work = case.applied(&[&widget], json!({})).await;
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "operated",
                       "uid": uid(&case.cluster.get(&widget).await)});
    let claims: Vec<_> = (0..10).map(|index| claim(&case, &format!("data-{index}"))).collect();
    for claim in &claims {
        case.cluster.create(&with(claim, json!({"metadata": {"ownerReferences": [owner]}}))).await;
    }

    // The agent lists the claims and then writes them in order, so it finds the last one changed.
    case.hub.delete(&work.object).await;
    let mut changes = 0;
    while owners(&case.cluster.get(&claims[7]).await) == 1 {
        changes += 1;
        case.cluster.merge(&claims[9], json!({"metadata": {"labels": {"n": changes.to_string()}}})).await;
    }
    work.until_matches(Value::is_null).await;
    for claim in &claims {
        assert_stays(&case, claim).await;
    }
}

#[tokio::test]
async fn what_an_earlier_agent_tied_to_its_work_is_untied() {
    let (case, agent) = Case::start(Driver::Kube, "untied").await;
    let [running, deleted] = ["running", "deleted"].map(|name| claim(&case, name));
    let explicit = json!({"deleteOption": {"propagationPolicy": "Foreground"}});
    let works =
        [case.applied(&[&running], explicit.clone()).await, case.applied(&[&deleted], explicit).await];
    agent.kill();
    for (work, claim) in works.iter().zip([&running, &deleted]) {
        let unlabelled = json!({"metadata": {"labels": {"windrose.dev/owned": null}}});
        assert_eq!(owners(&case.cluster.merge(claim, unlabelled).await), 1);
        work.set(json!({"deleteOption": null})).await;
    }
    case.hub.delete(&works[1].object).await;
    agent.restart().await.unwrap();
    works[0].until("Applied", "True").await;
    works[1].until_matches(Value::is_null).await;
    assert_stays(&case, &running).await;
    assert_stays(&case, &deleted).await;
}

#[tokio::test]
async fn of_two_works_that_differ_the_first_keeps_the_object() {
    let (case, agent) = Case::start(Driver::Kube, "conflict").await;
    let first = case.app(&[&case.map("shared", "first")], json!({})).await;
    first.until("Applied", "True").await;
    let before = case.cluster.get(&case.map("shared", "")).await;
    let second = case.work(&[&case.map("shared", "second")], json!({})).await;
    let failed = second.until("Applied", "False").await;
    let cause = format!("the app {} already has this object, with a different manifest", case.name);
    assert!(manifest_condition(&failed, 0, "Applied").ends_with(&cause), "{failed}");

    agent.restart().await.unwrap();
    second.bump_generation().await;
    first.bump_generation().await;
    assert_eq!(case.cluster.get(&before).await, before);

    first.remove().await;
    second.until("Applied", "True").await;
    let after = case.cluster.get(&before).await;
    assert_eq!((uid(&after), &after["data"]["value"]), (uid(&before), &json!("second")));
    second.remove().await;
    assert!(case.cluster.get(&before).await.is_null());
}
