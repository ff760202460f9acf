use serde_json::json;

use super::*;

fn manifest(kind: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}})
}

fn template(mut settings: Value) -> Value {
    let mut annotated = manifest("Secret");
    annotated["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    let [config, namespace, claim] = ["ConfigMap", "Namespace", "PersistentVolumeClaim"].map(manifest);
    settings["workload"] = json!({"manifests": [config, namespace, claim, annotated]});
    settings
}

fn names(text: &str) -> ClusterNames {
    text.split_whitespace().map(String::from).collect()
}

#[test]
fn each_object_has_the_fate_that_its_agent_gives_it() {
    use RemovalFate::{Annotated, Deleted, DeletedIfEmpty, DeletedWithData, HoldsData, Orphaned, ReadOnly};
    let config = json!({"resource": "configmaps", "name": "a"});
    let selective =
        json!({"propagationPolicy": "SelectivelyOrphan", "selectivelyOrphans": {"orphaningRules": [config]}});
    let expiring = json!({"propagationPolicy": "Foreground", "ttlSecondsAfterFinished": 5});
    let read_only = json!([{"resourceIdentifier": config, "updateStrategy": {"type": "ReadOnly"}}]);
    let with_data = [Deleted, DeletedWithData, DeletedWithData, DeletedWithData];
    for (settings, allows_data_loss, expected) in [
        (json!({}), false, [Deleted, DeletedIfEmpty, HoldsData, Annotated]),
        (json!({}), true, with_data),
        (json!({"deleteOption": {"propagationPolicy": "Foreground"}}), false, with_data),
        (json!({"deleteOption": expiring}), false, [Deleted, DeletedIfEmpty, HoldsData, Annotated]),
        (json!({"deleteOption": {"propagationPolicy": "Orphan"}}), true, [Orphaned; 4]),
        (json!({"deleteOption": selective}), false, [Orphaned, DeletedIfEmpty, HoldsData, Annotated]),
        (json!({"manifestConfigs": read_only}), false, [ReadOnly, DeletedIfEmpty, HoldsData, Annotated]),
    ] {
        let template = template(settings);
        let fate = |manifest: &Value| {
            RemovalFate::of(&AppObject::new(manifest.clone()), &template, allows_data_loss)
        };
        assert_eq!(manifests(&template).iter().map(fate).collect::<Vec<_>>(), expected, "{template}");
    }
}

#[test]
fn data_is_not_left_to_an_agent_that_would_delete_it() {
    let impact = ClusterImpact { unprotected: names("old"), ..ClusterImpact::default() };
    let check = |clusters, template| {
        impact.check_agents(&names(clusters), &RemovedObjects::of_template(&template), "")
    };
    let refusal = check("new old", template(json!({}))).unwrap_err();
    assert!(
        refusal.message().contains("PersistentVolumeClaim a, Namespace a, Secret a, with all"),
        "{refusal}"
    );
    assert!(refusal.message().contains("from old, where"), "{refusal}");
    check("new", template(json!({}))).unwrap();
    check("old", template(json!({"deleteOption": {"propagationPolicy": "Orphan"}}))).unwrap();
    check("old", json!({"workload": {"manifests": [manifest("ConfigMap")]}})).unwrap();
}

#[test]
fn an_answer_about_a_large_fleet_is_bounded() {
    let leaving: ClusterNames = (0..10_000).map(|number| format!("edge-{number:05}")).collect();
    assert!(abbreviate(&leaving).ends_with("edge-00004 and 9995 more"));
    let objects =
        RemovedObjects::of_template(&json!({"workload": {"manifests": vec![manifest("ConfigMap"); 5000]}}));
    let removal =
        ClusterImpact { leaving, ..ClusterImpact::default() }.removal(ResourceName::default(), &objects);
    let clusters = removal.clusters.unwrap();
    assert_eq!((clusters.count, clusters.names.len()), (10_000, MAX_LISTED));
    assert_eq!((removal.objects[0].count, removal.objects[0].objects.len()), (5000, MAX_LISTED));
}

#[test]
fn no_flag_prunes_the_namespace_of_an_object_that_stays() {
    let mut inside = manifest("ConfigMap");
    inside["metadata"]["namespace"] = "a".into();
    let before = [manifest("Namespace"), manifest("PersistentVolumeClaim"), inside].map(AppObject::new);
    let pruned = RemovedObjects::pruned(&before, &before[2..], &json!({}), true);
    assert_eq!(abbreviate(pruned.deleted_with_data()), "PersistentVolumeClaim a");
    assert_eq!(abbreviate(pruned.in_use().all()), "Namespace a");
}
