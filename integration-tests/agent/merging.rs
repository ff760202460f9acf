//! With no update strategy, an object ends up as `kubectl apply` would leave it.

use serde_json::{Value, json};

use super::case::{Case, requests};
use super::drivers::Driver;
use super::objects::*;
use crate::support::condition;

/// What a user would compare: not the identity, the status, or either tool's own marks.
fn content(mut object: Value) -> Value {
    let metadata = object["metadata"].take();
    let is_users =
        |(key, _): &(&String, &Value)| !key.contains("windrose.dev/") && !key.contains("kubernetes.io/");
    for place in ["labels", "annotations"] {
        let entries = metadata[place].as_object().into_iter().flatten().filter(is_users);
        object["metadata"][place] = entries.map(|(key, value)| (key, value.clone())).collect();
    }
    with(&object, json!({"status": null, "spec": {"clusterIP": null, "clusterIPs": null}}))
}

fn container(fields: Value) -> Value {
    let container = with(&json!({"name": "app", "image": "app:1"}), fields);
    json!({"spec": {"template": {"spec": {"containers": [container]}}}})
}

#[tokio::test]
async fn each_change_leaves_what_kubectl_apply_leaves() {
    let (case, agent) = Case::start(Driver::Kube, "like-kubectl").await;
    let tagged = json!({"metadata": {"labels": {"tier": "a"}, "annotations": {"note": "a"}}});
    let env =
        |names: &[&str]| names.iter().map(|name| json!({"name": name, "value": "1"})).collect::<Value>();
    let ports = |ports: Value| json!({"spec": {"ports": ports}});
    let service = case.object("v1", "Service", "service", ports(json!([{"name": "a", "port": 80}])));
    let account = case.object("v1", "ServiceAccount", "account", json!({}));
    let sidecar =
        json!({"spec": {"template": {"spec": {"containers": [{"name": "proxy", "image": "proxy:1"}]}}}});
    // The first manifest, what someone else adds, and the second manifest.
    let changes = [
        (with(&case.map("map", "1"), tagged), json!({"data": {"theirs": "1"}}), case.map("map", "2")),
        (
            case.object("v1", "Secret", "secret", json!({})),
            json!({"stringData": {"generated": "1"}}),
            case.object("v1", "Secret", "secret", json!({"data": {"declared": "MQ=="}})),
        ),
        (
            account.clone(),
            json!({"secrets": [{"name": "token"}]}),
            with(
                &account,
                json!({"automountServiceAccountToken": false, "imagePullSecrets": [{"name": "a"}]}),
            ),
        ),
        (
            with(
                &case.deployment("probes"),
                container(json!({"env": env(&["A", "B"]), "livenessProbe": {"httpGet": {"port": 80}}})),
            ),
            sidecar,
            with(
                &case.deployment("probes"),
                container(json!({"env": env(&["C", "A"]), "livenessProbe": {"tcpSocket": {"port": 80}}})),
            ),
        ),
        (
            case.deployment("recreate"),
            json!({"spec": {"minReadySeconds": 1}}),
            with(&case.deployment("recreate"), json!({"spec": {"strategy": {"type": "Recreate"}}})),
        ),
        (
            service.clone(),
            ports(json!([{"name": "theirs", "port": 90}])),
            with(&service, ports(json!([{"name": "a", "port": 81}]))),
        ),
    ];
    let cluster = &case.world.cluster;
    let twin = |object: &Value| {
        with(
            object,
            json!({"metadata": {"name": format!("{}-twin", object["metadata"]["name"].as_str().unwrap())}}),
        )
    };
    let kubectl_apply = async |objects: &[&Value]| {
        let text: String = objects.iter().map(|object| format!("{}\n", twin(object))).collect();
        cluster.kubectl_with_input(["apply", "-f", "-"], &text).await.unwrap();
    };
    let first = changes.each_ref().map(|change| &change.0);
    let second = changes.each_ref().map(|change| &change.2);
    let work = case.applied(&first, json!({})).await;
    kubectl_apply(&first).await;
    for (object, theirs, _) in &changes {
        for object in [object, &twin(object)] {
            let words = ["patch", "-f", "-", "-p", &theirs.to_string()];
            cluster.kubectl_with_input(words, &object.to_string()).await.unwrap();
        }
    }
    work.apply(&second).await;
    kubectl_apply(&second).await;
    for object in second {
        let [ours, kubectls] =
            [case.cluster.get(object).await, case.cluster.get(&twin(object)).await].map(content);
        assert_eq!(ours, kubectls);
    }
    let writes = requests(&agent, &["PUT"]).await;
    work.bump_generation().await;
    assert_eq!(requests(&agent, &["PUT"]).await, writes);
}

#[tokio::test]
async fn repeated_variables_are_kept_and_a_dropped_account_goes() {
    let (case, _agent) = Case::start(Driver::Kube, "repeated").await;
    let env = |last: &str| json!([{"name": "B", "value": "1"}, {"name": "B", "value": last}]);
    let app = |last: &str| with(&case.deployment("web"), container(json!({"env": env(last)})));
    let account = json!({"spec": {"template": {"spec": {"serviceAccountName": "old"}}}});
    let work = case.applied(&[&with(&app("2"), account)], json!({})).await;
    work.apply(&[&app("3")]).await;
    let pod = &case.cluster.get(&app("")).await["spec"]["template"]["spec"];
    assert_eq!((&pod["containers"][0]["env"], &pod["serviceAccountName"]), (&env("3"), &Value::Null));
}

#[tokio::test]
async fn a_pod_gets_its_new_image_in_place() {
    let (case, _agent) = Case::start(Driver::Kube, "pod-image").await;
    let pod = |tag| case.object("v1", "Pod", "pod", image(tag)["spec"]["template"].take());
    let work = case.applied(&[&pod("app:1")], json!({})).await;
    let before = case.cluster.get(&pod("")).await;
    work.apply(&[&pod("app:2")]).await;
    let after = case.cluster.get(&pod("")).await;
    assert_eq!((uid(&after), &after["spec"]["containers"][0]["image"]), (uid(&before), &json!("app:2")));
}

#[tokio::test]
async fn a_rivals_edit_that_excludes_the_manifests_field_is_undone() {
    let (case, _agent) = Case::start(Driver::Kube, "excluded").await;
    let probing = |probe: Value| container(json!({"livenessProbe": probe}));
    let app = with(&case.deployment("web"), probing(json!({"httpGet": {"port": 80}})));
    case.applied(&[&app], json!({})).await;
    case.cluster.merge(&app, probing(json!({"tcpSocket": {"port": 80}}))).await;
    let probe = |app: &Value| app["spec"]["template"]["spec"]["containers"][0]["livenessProbe"].clone();
    assert!(
        probe(&case.cluster.until(&app, |live| probe(live)["httpGet"].is_object()).await)["tcpSocket"]
            .is_null()
    );
}

#[tokio::test]
async fn an_immutable_field_is_named_and_replaced_only_when_allowed() {
    let (case, _agent) = Case::start(Driver::Kube, "immutable").await;
    let labels = json!({"more": "1"});
    let stateful_set =
        with(&case.deployment("db"), json!({"kind": "StatefulSet", "spec": {"serviceName": "a"}}));
    for (object, change, field) in [
        (
            case.deployment("web"),
            json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
            "spec.selector",
        ),
        (stateful_set, json!({"spec": {"serviceName": "b", "replicas": 1}}), "spec.serviceName"),
    ] {
        let work = case.applied(&[&object], json!({})).await;
        let before = case.cluster.get(&object).await;
        let changed = with(&object, change);
        work.set_manifests(&[&changed]).await;
        let refusal = manifest_condition(&work.until("Applied", "False").await, 0, "Applied");
        assert!(
            refusal.starts_with(&format!("False AppliedManifestFailed: {field} cannot be changed")),
            "{refusal}"
        );
        assert!(
            refusal.contains("windrose.dev/allow-replace") && !refusal.contains(['{', '\n']),
            "{refusal}"
        );
        assert_eq!(uid(&case.cluster.get(&object).await), uid(&before));

        work.apply(&[&annotated(&changed, json!({"windrose.dev/allow-replace": "true"}))]).await;
        assert_ne!(uid(&case.cluster.get(&object).await), uid(&before));
    }
}

#[tokio::test]
async fn a_field_that_the_cluster_would_drop_is_an_error() {
    let (case, _agent) = Case::start(Driver::Kube, "unknown-field").await;
    let misspelt = |name| with(&case.deployment(name), json!({"spec": {"replica": 3}}));
    let work = case.applied(&[&case.deployment("old")], json!({})).await;
    work.set_manifests(&[&misspelt("old"), &misspelt("new")]).await;
    let status = work.until("Applied", "False").await;
    for position in 0..2 {
        let refusal = manifest_condition(&status, position, "Applied");
        assert!(refusal.ends_with("the cluster does not know the field spec.replica"), "{refusal}");
    }

    // Its feature gate is alpha.
    let gated =
        with(&case.deployment("old"), json!({"spec": {"template": {"spec": {"hostnameOverride": "a"}}}}));
    work.set_manifests(&[&gated]).await;
    let refusal = manifest_condition(&work.until("Applied", "False").await, 0, "Applied");
    assert!(refusal.contains("does not store the field spec.template.spec.hostnameOverride"), "{refusal}");
    work.apply(&[&case.deployment("old")]).await;
}

#[tokio::test]
async fn the_status_of_a_very_large_work_is_stored_with_its_failures() {
    let (case, _agent) = Case::start(Driver::Kube, "large-status").await;
    // Read-only objects have as much status as any, and cost no write.
    let mut maps: Vec<_> =
        (0..2200).map(|number| case.map(&format!("a-rather-long-name-{number}"), "")).collect();
    let read_only = strategy(&case.map("a-*", ""), "ReadOnly");
    maps.push(case.map("Invalid", ""));
    let work = case.work(&maps.iter().collect::<Vec<_>>(), read_only).await;
    let status = work.until("Applied", "False").await;
    let entries = status["status"]["resourceStatus"]["manifests"].as_array().unwrap();
    assert_eq!(entries.last().unwrap()["resourceMeta"]["ordinal"], 2200);
    assert!(
        condition(&status, "Available").contains("of 2201 objects"),
        "{}",
        condition(&status, "Available")
    );
    work.remove().await;
}
