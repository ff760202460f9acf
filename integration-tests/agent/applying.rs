//! What reaches the cluster, under each strategy.

use serde_json::{Value, json};

use super::case::{Case, requests};
use super::drivers::{Driver, under_each_driver};
use super::objects::*;
use crate::support::condition;

under_each_driver!(
    the_cluster_follows_a_work_through_its_life,
    a_new_work_of_three_objects_costs_at_most_seven_requests,
    a_namespace_and_a_definition_come_before_what_needs_them,
    bad_manifests_block_nothing_and_a_late_kind_is_picked_up,
    update_adopts_replaces_the_body_and_keeps_the_metadata_of_others,
    what_the_server_filled_in_causes_no_write,
    only_kinds_that_hold_nothing_else_are_recreated,
    create_only_creates_and_then_only_owns,
    read_only_reports_and_never_writes,
    server_side_apply_shares_an_object_and_reports_a_conflict,
    ignored_replicas_are_set_once_in_each_path_language,
    on_spoke_change_leaves_an_edit_until_the_manifest_changes,
);

async fn the_cluster_follows_a_work_through_its_life(driver: Driver) {
    let (case, _agent) = Case::start(driver, "life").await;
    let a = case.map("a", "1");
    let b = with(&case.map("b", "1"), json!({"metadata": {"uid": "elsewhere"}}));
    let work = case.applied(&[&b, &a], json!({})).await;
    let status = work.until("Available", "True ResourcesAvailable").await;
    let managed = case.cluster.get(&a).await["metadata"]["managedFields"].take();
    assert_eq!(
        Vec::from_iter(managed.as_array().unwrap().iter().map(|entry| &entry["manager"])),
        ["work-agent"]
    );
    assert_eq!(
        status["metadata"]["finalizers"],
        json!(["cluster.open-cluster-management.io/manifest-work-cleanup"])
    );
    assert_eq!(condition(&status, "Progressing"), "", "a ConfigMap has no health");

    let applied_work = &case.applied_works().await[0];
    let name = work.object["metadata"]["name"].as_str().unwrap();
    let hash = applied_work["spec"]["hubHash"].as_str().unwrap();
    let scheme = if driver == Driver::Kube { "https://" } else { "" };
    let half_of_sha256 = windrose_api::hash::of_bytes(format!("{scheme}{}", case.server()));
    assert_eq!((hash.len(), &hash[..32]), (64, &*half_of_sha256));
    assert_eq!(applied_work["metadata"]["name"], format!("{hash}-{name}"));
    assert_eq!(
        applied_work["spec"],
        json!({"hubHash": hash, "manifestWorkName": name, "agentID": case.name})
    );
    let finalizer = "cluster.open-cluster-management.io/applied-manifest-work-cleanup";
    assert_eq!(applied_work["metadata"]["finalizers"], json!([finalizer]));
    let listed = [case.cluster.get(&a).await, case.cluster.get(&b).await].map(|live| {
        json!({"version": "v1", "resource": "configmaps", "namespace": case.name,
               "name": live["metadata"]["name"], "uid": uid(&live)})
    });
    assert_eq!(applied_work["status"]["appliedResources"], json!(listed));

    case.cluster.merge(applied_work, json!({"spec": {"agentID": "wrong"}})).await;
    case.cluster.until(applied_work, |live| live["spec"] == applied_work["spec"]).await;

    case.hub.merge(&work.object, json!({"metadata": {"labels": {"later": "1"}}})).await;
    work.apply(&[&case.map("a", "2")]).await;
    assert_eq!([case.value("a").await, case.value("b").await], ["2", ""]);
    assert_eq!(case.cluster.get(applied_work).await["metadata"]["labels"]["later"], Value::Null);
    work.remove().await;
    assert_eq!((case.value("a").await, case.applied_works().await), (String::new(), Vec::new()));
}

async fn a_new_work_of_three_objects_costs_at_most_seven_requests(driver: Driver) {
    let (case, agent) = Case::start(driver, "thrifty").await;
    let all = ["GET", "POST", "PUT", "PATCH", "DELETE"];
    let first = case.applied(&[&case.map("first", "1")], json!({})).await;
    // The watch on ConfigMaps is open once it has reported something.
    case.cluster.delete(&case.map("first", "")).await;
    case.until_value("first", "1").await;
    first.bump_generation().await;
    let before = requests(&agent, &all).await;
    for round in 0..10 {
        let maps = ["a", "b", "c"].map(|name| case.map(&format!("{name}{round}"), "1"));
        case.applied(&maps.each_ref(), json!({})).await;
    }
    // When either count is read, the last response may still be on its way.
    let spent = requests(&agent, &all).await - before;
    // The broker makes the two requests to the hub for an agent that uses it.
    let expected = if driver == Driver::Kube { 70 } else { 50 };
    assert!(spent.abs_diff(expected) <= 1, "{spent} requests for 10 works");
}

async fn a_namespace_and_a_definition_come_before_what_needs_them(driver: Driver) {
    let (case, _agent) = Case::start(driver, "ordered").await;
    let group = format!("{}.example.com", case.name);
    let home = format!("{}-2", case.name);
    let widget = with(
        &case.widget("w"),
        json!({"apiVersion": format!("{group}/v1"), "metadata": {"namespace": home}}),
    );
    let namespace = cluster_scoped("v1", "Namespace", &home, json!({"metadata": {"namespace": "ignored"}}));
    let work = case.work(&[&widget, &namespace, &widget_definition(&group)], json!({})).await;
    let first_report = work.until_matches(|live| !live["status"].is_null()).await;
    assert!(condition(&first_report, "Applied").starts_with("True"), "{first_report}");
    let meta =
        json!({"ordinal": 1, "version": "v1", "kind": "Namespace", "resource": "namespaces", "name": home});
    assert_eq!(first_report["status"]["resourceStatus"]["manifests"][1]["resourceMeta"], meta);
    work.until("Progressing", "False").await;
    work.remove().await;
    assert!(case.cluster.get(&widget_definition(&group)).await.is_null());
}

async fn bad_manifests_block_nothing_and_a_late_kind_is_picked_up(driver: Driver) {
    let case = Case::new(driver, "partly").await;
    let _agent = case.agent(&["--status-sync-interval=1s"]).await;
    let group = format!("{}.example.com", case.name);
    let late = with(&case.widget("w"), json!({"apiVersion": format!("{group}/v1")}));
    let a = case.map("a", "1");
    let invalid = with(&case.map("invalid", "1"), json!({"data": {"no spaces": ""}}));
    let homeless = cluster_scoped("v1", "ConfigMap", "homeless", json!({}));
    let work = case.work(&[&late, &invalid, &homeless, &a, &a, &case.map("b", "1")], json!({})).await;
    let status =
        work.until("Applied", &format!("False AppliedManifestWorkFailed: Widget {}/w", case.name)).await;
    for (position, says) in
        (0..).zip(["does not serve", "no spaces", "metadata.namespace", "True", "same object"])
    {
        let applied = manifest_condition(&status, position, "Applied");
        assert!(applied.contains(says), "{applied}");
    }

    work.set_manifests(&[&late, &case.map("a", "2")]).await;
    work.until("Applied", "False").await;
    assert_eq!([case.value("a").await, case.value("b").await], ["2", "1"]);
    case.cluster.create(&widget_definition(&group)).await;
    work.until("Applied", "True").await;
    assert_eq!(case.value("b").await, "");
    assert_eq!(owners(&case.cluster.get(&late).await), 1);
}

async fn update_adopts_replaces_the_body_and_keeps_the_metadata_of_others(driver: Driver) {
    let (case, _agent) = Case::start(driver, "update").await;
    let theirs = json!({"metadata": {"labels": {"keep": "1"}}, "data": {"extra": "1"}});
    let before = case.cluster.create(&with(&case.map("a", "0"), theirs)).await;
    let ours = json!({"metadata": {"labels": {"ours": "1"}}, "data": {"second": "1"}});
    let work = case.applied(&[&with(&case.map("a", "1"), ours)], strategy(&before, "Update")).await;
    let live = case.cluster.get(&before).await;
    assert_eq!(
        (uid(&live), owners(&live), &live["data"]),
        (uid(&before), 0, &json!({"value": "1", "second": "1"}))
    );

    work.apply(&[&case.map("a", "1")]).await;
    let live = case.cluster.get(&before).await;
    assert_eq!(live["data"], json!({"value": "1"}));
    assert_eq!(live["metadata"]["labels"], json!({"keep": "1", "windrose.dev/watched": "true"}));
}

async fn what_the_server_filled_in_causes_no_write(driver: Driver) {
    let (case, agent) = Case::start(driver, "defaults").await;
    let service =
        case.object("v1", "Service", "web", json!({"spec": {"type": "NodePort", "ports": [{"port": 80}]}}));
    let class = cluster_scoped(
        "storage.k8s.io/v1",
        "StorageClass",
        case.name,
        json!({"provisioner": "example.com/disk"}),
    );
    let job = case.job("job");
    let app = case.deployment("web");
    let work = case.applied(&[&job, &app, &service, &class], json!({})).await;
    work.until("Progressing", "False").await;
    work.bump_generation().await;
    assert_eq!(requests(&agent, &["PUT", "DELETE"]).await, 0);

    let state = async || {
        let live = futures::future::join_all(
            [&job, &app, &service, &class].map(|manifest| case.cluster.get(manifest)),
        )
        .await;
        live.iter()
            .map(|object| json!([uid(object), object["metadata"]["generation"], object["spec"]["clusterIP"]]))
            .collect::<Vec<_>>()
    };
    let before = state().await;
    let port = case.cluster.get(&service).await["spec"]["ports"][0]["nodePort"].take();
    agent.restart().await.unwrap();
    work.bump_generation().await;
    let status = work
        .apply(&[&job, &app, &with(&service, json!({"spec": {"selector": {"app": "web"}}})), &class])
        .await;
    assert_eq!(state().await, before, "{status}");
    assert_eq!(case.cluster.get(&service).await["spec"]["ports"][0]["nodePort"], port);
}

async fn only_kinds_that_hold_nothing_else_are_recreated(driver: Driver) {
    let (case, agent) = Case::start(driver, "recreate").await;
    let secret = case.object("v1", "Secret", "typed", json!({"stringData": {"key": "hunter2"}}));
    let sealed = with(&secret, json!({"metadata": {"name": "sealed"}, "immutable": true}));
    let class = cluster_scoped(
        "storage.k8s.io/v1",
        "StorageClass",
        case.name,
        json!({"provisioner": "example.com/a"}),
    );
    let csi = cluster_scoped(
        "storage.k8s.io/v1",
        "CSIDriver",
        case.name,
        json!({"spec": {"attachRequired": true}}),
    );
    let role =
        json!({"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"}});
    let binding = case.object(RBAC_API, "RoleBinding", "binding", role);
    let cases = [
        (&secret, json!({"type": "example.com/other"}), true),
        (&sealed, json!({"stringData": {"key": "other"}}), true),
        (&class, json!({"parameters": {"fast": "yes"}}), true),
        (&class, json!({"provisioner": "example.com/b"}), true),
        (&class, json!({"reclaimPolicy": "Retain"}), true),
        (&class, json!({"volumeBindingMode": "WaitForFirstConsumer"}), true),
        (&csi, json!({"spec": {"attachRequired": false}}), true),
        (&binding, json!({"roleRef": {"name": "edit"}}), true),
        (&with(&case.map("sealed", "1"), json!({"immutable": true})), json!({"data": {"value": "2"}}), true),
        // The new Secret would be refused, so the old one stays.
        (&with(&secret, json!({"metadata": {"name": "kept"}})), json!({"type": "kubernetes.io/tls"}), false),
    ];
    for (object, change, is_recreated) in cases {
        let work = case.applied(&[object], json!({})).await;
        let before = case.cluster.get(object).await;
        work.set_manifests(&[&with(object, change)]).await;
        let status = work.until("Applied", if is_recreated { "True" } else { "False" }).await;
        assert_eq!(uid(&case.cluster.get(object).await) != uid(&before), is_recreated, "{object}");
        assert!(!format!("{}{}", status["status"], agent.log()).contains("hunter2"));
        work.remove().await;
        assert!(case.cluster.get(object).await.is_null());
    }
}

async fn create_only_creates_and_then_only_owns(driver: Driver) {
    let (case, _agent) = Case::start(driver, "create-only").await;
    let map = case.map("a", "1");
    let work = case.applied(&[&map], strategy(&map, "CreateOnly")).await;
    case.cluster
        .merge(&map, json!({"data": {"value": "edited"}, "metadata": {"ownerReferences": null}}))
        .await;
    case.cluster.until(&map, |live| owners(live) == 1).await;
    work.apply(&[&case.map("a", "2")]).await;
    assert_eq!(case.value("a").await, "edited");
    case.cluster.delete(&map).await;
    case.until_value("a", "2").await;
}

async fn read_only_reports_and_never_writes(driver: Driver) {
    // With no watch to spare, the object is polled.
    for (name, flag) in
        [("read-watched", "--status-sync-interval=1h"), ("read-polled", "--max-feedback-watch=0")]
    {
        let case = Case::new(driver, name).await;
        let _agent = case.agent(&[flag]).await;
        let named = case.object("v1", "ConfigMap", "a", json!({}));
        let rules = json!([{"type": "JSONPaths", "jsonPaths": [{"name": "value", "path": ".data.value"}]}]);
        let filled = json!([{"type": "CEL", "condition": "Filled", "celExpressions": ["has(object.data)"]}]);
        let settings =
            json!({"updateStrategy": {"type": "ReadOnly"}, "feedbackRules": rules, "conditionRules": filled});
        let work = case.applied(&[&named], configured(&[&named], &settings)).await;
        work.until("Available", "False ResourcesNotAvailable").await;
        let created = case.cluster.create(&case.map("a", "theirs")).await;
        work.until_matches(|live| feedback(live, 0)[0]["fieldValue"]["string"] == "theirs").await;
        work.remove().await;
        assert_eq!(case.cluster.get(&named).await, created);
        if name == "read-watched" {
            let work = case.applied(&[&named], configured(&[&named], &settings)).await;
            let before = work.until("Filled", "True").await;
            case.cluster.delete(&named).await;
            let after = work.until("Available", "False").await;
            assert_eq!(feedback(&after, 0), feedback(&before, 0), "what is gone keeps its values");
            assert_eq!(condition(&after, "Filled"), condition(&before, "Filled"));
        }
    }
}

async fn server_side_apply_shares_an_object_and_reports_a_conflict(driver: Driver) {
    let (case, _agent) = Case::start(driver, "server-side").await;
    let map = case.map("a", "1");
    let work = case.applied(&[&map], server_side(&map, &json!({"fieldManager": "work-agent-a"}))).await;
    let live = case.cluster.merge(&map, json!({"data": {"theirs": "1"}})).await;
    assert!(live["metadata"]["managedFields"].to_string().contains(r#""manager":"work-agent-a""#));
    work.apply(&[&case.map("a", "2")]).await;
    assert_eq!(case.cluster.get(&map).await["data"], json!({"value": "2", "theirs": "1"}));

    case.cluster.merge(&map, json!({"data": {"value": "taken"}})).await;
    let conflict = manifest_condition(&work.until("Applied", "False").await, 0, "Applied");
    assert!(conflict.starts_with("False AppliedManifestFailed") && conflict.contains("rival"), "{conflict}");
    assert_eq!(case.value("a").await, "taken");
    work.set(server_side(&map, &json!({"fieldManager": "work-agent-a", "force": true}))).await;
    work.until("Applied", "True").await;
    assert_eq!(case.value("a").await, "2");
}

async fn ignored_replicas_are_set_once_in_each_path_language(driver: Driver) {
    let (case, _agent) = Case::start(driver, "ignoring").await;
    let ignoring = |app: &Value, fields| server_side(app, &json!({"force": true, "ignoreFields": [fields]}));
    for (name, fields) in [
        ("path", json!({"jsonPaths": [".spec.replicas"]})),
        ("pointer", json!({"jsonPointers": ["/spec/replicas"]})),
        ("jq", json!({"jqPathExpressions": [".spec.replicas"]})),
    ] {
        let app = case.deployment(name);
        let work = case.applied(&[&app], ignoring(&app, fields)).await;
        work.apply(&[&with(&app, image("app:2"))]).await;
        assert_eq!(case.cluster.get(&app).await["spec"]["replicas"], 2, "{name}");
        case.cluster.merge(&app, json!({"spec": {"replicas": 3}})).await;
        work.apply(&[&with(&app, image("app:3"))]).await;
        let spec = &case.cluster.get(&app).await["spec"];
        assert_eq!(
            (&spec["replicas"], &spec["template"]["spec"]["containers"][0]["image"]),
            (&json!(3), &json!("app:3"))
        );
    }
    let app = case.deployment("runaway");
    let work = case.work(&[&app], ignoring(&app, json!({"jqPathExpressions": ["def f: f; f"]}))).await;
    let failure = manifest_condition(&work.until("Applied", "False").await, 0, "Applied");
    assert!(failure.starts_with("False AppliedManifestSSAIgnoreFieldError"), "{failure}");
}

async fn on_spoke_change_leaves_an_edit_until_the_manifest_changes(driver: Driver) {
    let (case, _agent) = Case::start(driver, "spoke-change").await;
    let map = case.map("a", "1");
    let fields = json!([{"condition": "OnSpokeChange", "jsonPaths": [".data.value"]}]);
    let work =
        case.applied(&[&map], server_side(&map, &json!({"force": true, "ignoreFields": fields}))).await;
    case.cluster.merge(&map, json!({"data": {"value": "edited"}})).await;
    work.bump_generation().await;
    assert_eq!(case.value("a").await, "edited");
    work.apply(&[&case.map("a", "2")]).await;
    assert_eq!(case.value("a").await, "2");
}
