use serde_json::{Value, json};

use super::marks::OWNED_LABEL;
use super::*;
use crate::cluster::Kind;

fn try_desired(kind: &str, manifest: Value, strategy: Value) -> Result<DesiredObject, InvalidManifest> {
    let strategy: Option<_> = serde_json::from_value(strategy).unwrap();
    DesiredObject::new(manifest, Kind::named(kind), strategy.as_ref())
}

fn update(kind: &str, manifest: Value) -> DesiredObject {
    try_desired(kind, manifest, json!({"type": "Update"})).unwrap()
}

fn merge(kind: &str, manifest: Value) -> DesiredObject {
    try_desired(kind, manifest, Value::Null).unwrap()
}

/// The object's annotations, without the agent's own.
fn annotations(object: &Value) -> Value {
    let all = crate::json::entries(&object["metadata"]["annotations"]);
    all.filter(|(key, _)| !key.starts_with("windrose.dev/"))
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

fn ignoring(manifest: Value, fields: &Value) -> Result<DesiredObject, InvalidManifest> {
    let strategy = json!({"type": "ServerSideApply", "serverSideApply": {"ignoreFields": [fields]}});
    try_desired("apps/v1 Deployment", manifest, strategy)
}

fn marked<T>(write: impl FnOnce(OwnershipMarks<'_>) -> T) -> T {
    let owner = Owner { name: "applied-work".into(), uid: "ours".to_owned(), ..Owner::default() };
    write(OwnershipMarks { owner: &owner, state: MarkState { referenced: true, watched: true, owned: true } })
}

#[test]
fn creation_drops_what_belongs_to_another_cluster_and_adds_a_plain_owner() {
    let metadata = json!({
        "uid": "u", "resourceVersion": "7", "ownerReferences": [{"uid": "theirs"}],
        "labels": {"a": "1", "b-": ""},
    });
    let body = marked(|marks| update("v1 Namespace", json!({"metadata": metadata})).create_body(marks));
    let owner = json!({
        "apiVersion": "work.open-cluster-management.io/v1", "kind": "AppliedManifestWork",
        "name": "applied-work", "uid": "ours",
    });
    let mut metadata = body["metadata"].clone();
    crate::json::remove(&mut metadata, &["annotations"]);
    assert_eq!(
        metadata,
        json!({"labels": {"a": "1", WATCH_LABEL: "true", OWNED_LABEL: "true"}, "ownerReferences": [owner]})
    );
}

#[test]
fn only_a_server_side_apply_keeps_the_manifests_owners_and_it_carries_ours_too() {
    let manifest = json!({"metadata": {"ownerReferences": [{"uid": "theirs"}]}});
    for (name, expected) in
        [("Update", &["ours"][..]), ("CreateOnly", &["ours"]), ("ServerSideApply", &["theirs", "ours"])]
    {
        let desired = try_desired("v1 ConfigMap", manifest.clone(), json!({"type": name})).unwrap();
        for body in marked(|marks| [desired.create_body(marks), desired.apply_body(&json!({}), marks)]) {
            let owners = crate::json::items(&body["metadata"]["ownerReferences"]);
            assert!(owners.iter().map(|owner| &owner["uid"]).eq(expected), "{name}: {body}");
        }
    }
}

#[test]
fn annotations_merge_and_are_removed_by_a_dash() {
    let annotated = |annotations: Value| json!({"metadata": {"annotations": annotations}});
    let live = annotated(json!({"a": "1", "b": "1", "c": "1"}));
    for kind in ["v1 Namespace", "v1 ServiceAccount", "v1 Pod"] {
        let desired = update(kind, annotated(json!({"a": "2", "b-": ""})));
        let [created, updated] = marked(|marks| {
            [desired.create_body(marks), desired.update_body(&live, ManifestChange::Body, marks)]
        });
        assert_eq!(annotations(&created), json!({"a": "2"}), "{kind}");
        assert_eq!(annotations(&updated), json!({"a": "2", "c": "1"}), "{kind}");
    }
}

#[test]
fn services_and_other_kinds_with_no_rule_of_their_own_are_replaced() {
    for kind in [
        "v1 Service",
        "apps/v1 Deployment",
        "networking.k8s.io/v1 NetworkPolicy",
        "policy/v1 PodDisruptionBudget",
        "admissionregistration.k8s.io/v1 ValidatingAdmissionPolicy",
        "snapshot.storage.k8s.io/v1 VolumeSnapshotClass",
        "monitoring.coreos.com/v1 ServiceMonitor",
    ] {
        let desired = update(kind, json!({"spec": {"new": 1}}));
        let next =
            marked(|marks| desired.update_body(&json!({"spec": {"old": 1}}), ManifestChange::Body, marks));
        assert_eq!(annotations(&next), json!({}), "{kind}");
        assert_eq!(next["spec"], json!({"new": 1}), "{kind}");
    }
}

#[test]
fn an_update_replaces_the_body_and_merges_the_metadata() {
    let manifest = json!({"metadata": {"labels": {"a": "2", "b-": ""}}, "data": {"new": "1"}});
    let live = json!({"data": {"old": "1"}, "binaryData": {"old": "MQ=="}, "metadata": {
        "labels": {"a": "1", "b": "1", "c": "1"}, "finalizers": ["f"], "ownerReferences": [{"uid": "theirs"}],
    }});
    let next =
        marked(|marks| update("v1 ConfigMap", manifest).update_body(&live, ManifestChange::Body, marks));
    assert_eq!((&next["data"], &next["binaryData"]), (&json!({"new": "1"}), &Value::Null));
    assert_eq!(
        next["metadata"]["labels"],
        json!({"a": "2", "c": "1", WATCH_LABEL: "true", OWNED_LABEL: "true"})
    );
    assert_eq!(next["metadata"]["finalizers"], json!(["f"]));
    assert_eq!(next["metadata"]["ownerReferences"][0]["uid"], "theirs");
    assert_eq!(next["metadata"]["ownerReferences"][1]["uid"], "ours");
}

#[test]
fn what_the_cluster_has_added_survives_an_update() {
    let hooks = |config: Value| json!({"webhooks": [{"name": "a", "clientConfig": config}]});
    let conversion = |config: Value| json!({"spec": {"conversion": {"webhook": {"clientConfig": config}}}});
    let class = |is_default| json!({"metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": is_default}}});
    let injected = json!({"metadata": {"labels": {"config.openshift.io/inject-trusted-cabundle": "true"}}});
    let bundle = json!({"caBundle": "live"});
    let no_bundle = json!({"caBundle": ""});
    let cases = [
        ("v1 Namespace", json!({"spec": {"b": "new"}}), json!({"spec": {"a": "live"}}), "/spec/a"),
        ("v1 Pod", json!({"spec": {"b": "new"}}), json!({"spec": {"a": "live"}}), "/spec/a"),
        (
            "v1 ServiceAccount",
            json!({"secrets": []}),
            json!({"secrets": [{"name": "live"}]}),
            "/secrets/0/name",
        ),
        ("v1 ConfigMap", injected, json!({"data": {"ca-bundle.crt": "live"}}), "/data/ca-bundle.crt"),
        (
            "v1 Secret",
            json!({"type": "kubernetes.io/service-account-token"}),
            json!({"data": {"token": "live"}}),
            "/data/token",
        ),
        (
            "v1 PersistentVolumeClaim",
            json!({"spec": {}}),
            json!({"spec": {"volumeName": "live"}}),
            "/spec/volumeName",
        ),
        ("apps/v1 Deployment", json!({"spec": {}}), json!({"spec": {"replicas": "live"}}), "/spec/replicas"),
        ("batch/v1 Job", json!({"spec": {}}), json!({"spec": {"selector": "live"}}), "/spec/selector"),
        (
            "rbac.authorization.k8s.io/v1 ClusterRole",
            json!({"aggregationRule": {}, "rules": []}),
            json!({"rules": ["live"]}),
            "/rules/0",
        ),
        (
            "admissionregistration.k8s.io/v1 MutatingWebhookConfiguration",
            hooks(no_bundle),
            hooks(bundle.clone()),
            "/webhooks/0/clientConfig/caBundle",
        ),
        (
            "apiextensions.k8s.io/v1 CustomResourceDefinition",
            conversion(json!({})),
            conversion(bundle),
            "/spec/conversion/webhook/clientConfig/caBundle",
        ),
        (
            "storage.k8s.io/v1 StorageClass",
            class("true"),
            class("live"),
            "/metadata/annotations/storageclass.kubernetes.io~1is-default-class",
        ),
    ];
    for (kind, manifest, live, pointer) in cases {
        // With no strategy, a manifest decides whether its StorageClass is the default.
        let merged = (!kind.ends_with("StorageClass")).then(|| merge(kind, manifest.clone()));
        for desired in merged.into_iter().chain([update(kind, manifest)]) {
            for next in marked(|marks| {
                [desired.update_body(&live, ManifestChange::Body, marks), desired.repair_body(&live, marks)]
            }) {
                assert_eq!(next.pointer(pointer), Some(&json!("live")), "{kind}: {next}");
                assert_eq!(desired.difference(&next), None, "{kind}");
            }
        }
    }
}

#[test]
fn string_data_folds_into_data_unless_they_clash() {
    let secret = |data: &str| json!({"stringData": {"a": "1"}, "data": {"a": data}});
    let body = marked(|marks| update("v1 Secret", secret("MQ==")).create_body(marks));
    assert_eq!((&body["data"], &body["stringData"]), (&json!({"a": "MQ=="}), &Value::Null));
    let clash = try_desired("v1 Secret", secret("Mg=="), Value::Null).err();
    assert_eq!(
        clash,
        Some(InvalidManifest::Manifest(r#"stringData and data differ in the key "a""#.to_owned()))
    );
}

#[test]
fn only_declared_fields_are_drift() {
    let desired = update("apps/v1 Deployment", json!({"spec": {"list": [{"a": 1}]}, "status": {"ready": 0}}));
    let live = |list: Value| json!({"spec": {"list": list, "default": 1}, "status": {"ready": 2}});
    let plain = live(json!([{"a": 1}]));
    let defaulted = live(json!([{"a": 1, "default": 1}]));
    assert_eq!(desired.difference(&defaulted), None);
    assert_eq!(desired.fingerprint(&defaulted), desired.fingerprint(&plain));
    for drifted in [live(json!([{"a": 2}])), live(json!([])), live(json!([{"a": 1}, {}]))] {
        assert_eq!(desired.difference(&drifted).unwrap(), ["spec", "list"]);
        assert_ne!(desired.fingerprint(&drifted), desired.fingerprint(&plain));
    }
}

#[test]
fn a_repair_leaves_the_undeclared_fields_of_named_items() {
    let spec = |replicas: u8, item: Value| json!({"replicas": replicas, "containers": [item]});
    let declared = spec(2, json!({"name": "a", "image": "1"}));
    let desired = update("apps/v1 Deployment", json!({"spec": declared}));
    let repaired =
        |live: Value| marked(|marks| desired.repair_body(&json!({"spec": live}), marks))["spec"].take();
    let tuned = json!({"name": "a", "image": "1", "resources": {"limits": {"cpu": "1"}}});
    assert_eq!(repaired(spec(5, tuned.clone())), spec(2, tuned));
    assert_eq!(repaired(spec(2, json!({"name": "b", "image": "1", "tty": true}))), declared);
}

#[test]
fn losing_a_declared_empty_map_is_drift() {
    let volume = |source: &str| json!({"spec": {"volumes": [{"name": "a", source: {}}]}});
    let desired = update("apps/v1 Deployment", volume("emptyDir"));
    assert_eq!(desired.difference(&volume("emptyDir")), None);
    assert_eq!(desired.difference(&volume("hostPath")).unwrap(), ["spec", "volumes"]);
}

#[test]
fn create_only_removes_no_label() {
    let labelled = |key: &str| json!({"metadata": {"labels": {key: ""}}});
    let desired = try_desired("v1 ConfigMap", labelled("a-"), json!({"type": "CreateOnly"})).unwrap();
    assert_eq!(desired.difference(&labelled("a")), None);
}

#[test]
fn a_manifest_that_only_lost_a_field_is_new_to_its_object() {
    let before = update("v1 ConfigMap", json!({"data": {"a": "1", "b": "1"}}));
    let live = marked(|marks| before.create_body(marks));
    assert_eq!(before.pending_change(&live, false), None);
    assert_eq!(
        update("v1 ConfigMap", json!({"data": {"a": "1"}})).pending_change(&live, false),
        Some(ManifestChange::Body)
    );
}

#[test]
fn a_dropped_label_leaves_under_either_strategy_and_the_body_stays() {
    for desired in [merge, update] {
        let labelled = desired("v1 ConfigMap", json!({"metadata": {"labels": {"a": "1"}}}));
        let mut live = marked(|marks| labelled.create_body(marks));
        json_patch::merge(
            &mut live,
            &json!({"metadata": {"labels": {"theirs": "1"}}, "data": {"theirs": "1"}}),
        );
        let plain = desired("v1 ConfigMap", json!({}));
        assert_eq!(plain.pending_change(&live, false), Some(ManifestChange::Metadata));
        let next = marked(|marks| plain.update_body(&live, ManifestChange::Metadata, marks));
        assert_eq!(
            next["metadata"]["labels"],
            json!({"theirs": "1", WATCH_LABEL: "true", OWNED_LABEL: "true"})
        );
        assert_eq!((&next["data"], plain.pending_change(&next, false)), (&live["data"], None));
    }
}

#[test]
fn an_earlier_agents_object_is_written_only_once_it_has_something_to_lose() {
    let labelled = merge("apps/v1 Deployment", json!({"metadata": {"labels": {"a": "1"}}}));
    let mut live = marked(|marks| labelled.create_body(marks));
    let owned = json!({"f:metadata": {"f:labels": {"f:a": {}, format!("f:{WATCH_LABEL}"): {}}}});
    let metadata = json!({"annotations": {"windrose.dev/applied-fields": null},
                          "managedFields": [{"manager": "windrose-agent", "fieldsV1": owned}]});
    json_patch::merge(&mut live, &json!({"metadata": metadata}));
    assert_eq!([true, false].map(|applied| labelled.pending_change(&live, applied)), [None, None]);
    let plain = merge("apps/v1 Deployment", json!({}));
    assert_eq!(plain.pending_change(&live, false), Some(ManifestChange::Metadata));
    let next = marked(|marks| plain.update_body(&live, ManifestChange::Metadata, marks));
    assert_eq!(next["metadata"]["labels"], json!({WATCH_LABEL: "true", OWNED_LABEL: "true"}));
}

#[test]
fn under_a_merge_another_container_is_no_drift() {
    let pod = |containers: Value| json!({"spec": {"containers": containers}});
    let [ours, edited, theirs] =
        [("a", "1"), ("a", "2"), ("b", "1")].map(|(name, image)| json!({"name": name, "image": image}));
    let desired = merge("v1 Pod", pod(json!([ours])));
    assert_eq!(desired.fingerprint(&pod(json!([theirs, ours]))), desired.fingerprint(&pod(json!([ours]))));
    assert_eq!(desired.difference(&pod(json!([theirs, ours]))), None);
    let drifted = pod(json!([theirs, edited]));
    assert_eq!(desired.difference(&drifted).unwrap(), ["spec", "containers"]);
    assert_eq!(
        marked(|marks| desired.repair_body(&drifted, marks))["spec"]["containers"],
        json!([theirs, ours])
    );
}

#[test]
fn a_webhook_that_has_come_to_be_enforced_stays_so_until_its_manifest_changes() {
    let policy = |name: &str| json!({"webhooks": [{"name": "a", "failurePolicy": name}]});
    let desired =
        |name| merge("admissionregistration.k8s.io/v1 ValidatingWebhookConfiguration", policy(name));
    assert_eq!(desired("Ignore").difference(&policy("Fail")), None);
    assert_eq!(desired("Fail").difference(&policy("Ignore")).unwrap(), ["webhooks"]);
    let updated = marked(|marks| desired("Ignore").update_body(&policy("Fail"), ManifestChange::Body, marks));
    assert_eq!(updated["webhooks"], policy("Ignore")["webhooks"]);
}

#[test]
fn the_list_of_fields_holds_no_value_and_is_bounded() {
    let fields = |data: Value| {
        let body = marked(|marks| {
            merge("v1 Secret", json!({"kind": "Secret", "stringData": data})).create_body(marks)
        });
        body["metadata"]["annotations"]["windrose.dev/applied-fields"].clone()
    };
    assert_eq!(fields(json!({"password": "hunter2"})), r#"{"data":{"password":{}}}"#);
    assert!(fields((0..20_000).map(|key| (format!("key-{key}"), "")).collect()).is_null());
}

#[test]
fn null_creation_times_are_not_applied() {
    let manifest = json!({"spec": {"claims": [{"metadata": {"creationTimestamp": null, "name": "a"}}]}});
    let desired = try_desired("apps/v1 StatefulSet", manifest, json!({"type": "ServerSideApply"})).unwrap();
    assert_eq!(
        marked(|marks| desired.create_body(marks))["spec"],
        json!({"claims": [{"metadata": {"name": "a"}}]})
    );
    assert_eq!(
        desired.server_side().map(|settings| (&*settings.field_manager, settings.force)),
        Some(("work-agent", false))
    );
}

#[test]
fn ignored_fields_are_sent_only_at_creation() {
    let manifest = json!({"spec": {"replicas": 2, "pods": [{"name": "a", "image": "i"}]}});
    let no_count = json!({"pods": manifest["spec"]["pods"]});
    let no_image = json!({"replicas": 2, "pods": [{"name": "a"}]});
    for (fields, sent) in [
        (json!({"jsonPaths": [".spec.replicas", "[broken"]}), &no_count),
        (json!({"jsonPaths": [r#".spec.pods[?(@.name=="a")].image"#]}), &no_image),
        (json!({"jsonPointers": ["/spec/replicas", "/spec/missing"]}), &no_count),
        (json!({"jqPathExpressions": [r#".spec.pods[] | select(.name == "a") | .image"#]}), &no_image),
        (json!({"condition": "", "jsonPointers": ["/spec/replicas"]}), &no_count),
        (json!({"condition": "OnSpokeChange", "jsonPointers": ["/spec/replicas"]}), &manifest["spec"]),
    ] {
        let desired = ignoring(manifest.clone(), &fields).unwrap();
        let created = marked(|marks| desired.create_body(marks));
        assert_eq!(created["spec"], manifest["spec"], "{fields}");
        assert_eq!(marked(|marks| desired.apply_body(&created, marks))["spec"], *sent, "{fields}");
        let hash = &created["metadata"]["annotations"]["open-cluster-management.io/config-spec-hash"];
        assert_eq!(*hash, ignore::hash(&json!({"spec": sent})), "{fields}");
        assert!(
            desired.pending_change(&created, false).is_none() && desired.difference(&json!({})).is_none()
        );
    }
}

#[test]
fn paths_are_removed_before_pointers_and_those_before_jq() {
    let pod = |name| json!({"name": name, "image": "i"});
    let fields = json!({"jqPathExpressions": [".spec.pods[1]"], "jsonPointers": ["/spec/pods/0"],
                        "jsonPaths": [".spec.pods[0].image"]});
    let desired = ignoring(json!({"spec": {"pods": (["a", "b", "c", "d"].map(pod))}}), &fields).unwrap();
    let sent = marked(|marks| desired.apply_body(&json!({}), marks));
    assert_eq!(sent["spec"]["pods"], json!([pod("b"), pod("d")]));
}

#[test]
fn a_bad_pointer_or_jq_expression_is_an_error() {
    for fields in [
        json!({"jsonPointers": ["spec"]}),
        json!({"jqPathExpressions": [".spec["]}),
        json!({"jqPathExpressions": ["def f: f; f"]}),
        json!({"jqPathExpressions": [".spec[env.HOME]"]}),
    ] {
        assert!(
            matches!(ignoring(json!({"spec": {}}), &fields), Err(InvalidManifest::IgnoreFields(_))),
            "{fields}"
        );
    }
}

#[test]
fn the_spec_hash_is_of_the_manifest_as_go_prints_it() {
    use md5::{Digest, Md5};

    let hash = ignore::hash(&json!({"b": [1, "x y", null], "a": {"c": true}}));
    assert_eq!(hash, hex::encode(Md5::digest("&{map[a:map[c:true] b:[1 x y <nil>]]}")));
}

#[test]
fn a_manifest_has_a_limit_on_its_ignored_paths() {
    let strip = |count| {
        let fields = json!([{"condition": "OnSpokePresent", "jsonPaths": vec![".data.a"; count]}]);
        ignore::strip(&json!({"data": {"a": "1"}}), &serde_json::from_value::<Vec<_>>(fields).unwrap())
    };
    assert_eq!(strip(64), Ok(json!({"data": {}})));
    assert!(strip(65).unwrap_err().contains("more than 64"));
}
