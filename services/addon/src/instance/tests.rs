mod reports;

use windrose_api::addon::{CONFIGURED, REGISTRATION_APPLIED, TOKEN_INFRASTRUCTURE_READY};
use windrose_api::condition::Conditions;

use super::rbac::DesiredRbac;
use super::*;
use crate::cache::StartTime;
use crate::permissions::{self, RbacPurpose};
use crate::render::PRE_DELETE;
use crate::testing::{NOW, conditions, hub_that_answers, hub_that_records, key, read, with_defaults};

const NOTE: &str = "addon.open-cluster-management.io/note";

fn deployment(name: &str) -> Value {
    let pod = json!({"containers": [{"name": "main", "image": "quay.io/main"}]});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "own"},
        "spec": {"template": {"spec": pod}}})
}

/// A template add-on whose cluster may start.
fn assigned(manifests: &[Value], instance: Value) -> Cache {
    let mut cache = Cache::for_tests();
    let template = cache.put_template("t", manifests, &json!([{"type": "KubeClient"}]));
    cache.put_addon(&with_defaults(&[template]));
    cache.put_instance("c", instance);
    cache.assign(true, StartTime::Now);
    cache
}

fn decided(cache: &Cache) -> InstanceDecision {
    decide(cache, &key(), cache.instances.get(&key()).unwrap(), NOW)
}

fn first_manifest(cache: &Cache) -> Option<Value> {
    decided(cache).delivery.map(|(mut rendering, _)| rendering.deploy.workload.manifests.remove(0))
}

/// Like `True Reason`, or empty.
fn status_and_reason(conditions: &Conditions, r#type: &str) -> String {
    conditions
        .get(r#type)
        .map(|condition| format!("{:?} {}", condition.status, condition.reason))
        .unwrap_or_default()
}

#[test]
fn a_template_add_on_gets_an_owner_and_publishes_what_it_takes() {
    let decision = decided(&assigned(&[deployment("web")], json!({"status": {"kubeClientDriver": "token"}})));
    let owner = decision.owner.unwrap();
    assert_eq!((&owner["uid"], &owner["controller"]), (&json!("addon"), &json!(true)));
    assert_eq!(
        status_and_reason(&decision.status.state.conditions, CONFIGURED),
        "True ConfigurationsConfigured"
    );
    let status = json!(decision.status);
    let kinds = [0, 1].map(|index| &status["supportedConfigs"][index]["resource"]);
    assert_eq!(kinds, ["addondeploymentconfigs", "addontemplates"]);
    assert_eq!([&status["healthCheck"]["mode"], &status["namespace"]], ["Customized", "own"]);
    assert_eq!(status["configReferences"][0]["lastObservedGeneration"], 3);
    assert_eq!(status["kubeClientDriver"], "token");
    assert_eq!(status["registrations"][0]["subject"], json!({"user": "system:serviceaccount:c:a-agent"}));
}

#[test]
fn a_clusters_own_configs_are_hashed_and_the_first_of_each_kind_counts() {
    let mut cache = assigned(&[deployment("default")], json!({}));
    let mut configs = Vec::new();
    for name in ["z", "y"] {
        configs.push(cache.put_template(name, &[deployment(name)], &json!([])));
        configs.push(cache.put_settings(name, &json!({"agentInstallNamespace": name})));
    }
    cache.put_instance("c", json!({"spec": {"configs": configs}}));
    assert_eq!(first_manifest(&cache).unwrap()["metadata"], json!({"name": "z", "namespace": "z"}));
    assert!(
        configs::from_status(&decided(&cache).status)
            .iter()
            .map(|config| config.version.spec_hash.len())
            .eq([64; 4])
    );
}

#[test]
fn nothing_is_deployed_before_its_start_from_other_content_or_to_a_cluster_that_is_going() {
    let changes: [fn(&mut Cache); 4] = [
        |cache| cache.assign(true, StartTime::Later),
        |cache| drop(cache.put_template("t", &[deployment("edited")], &json!([]))),
        |cache| cache.put_cluster(&json!({"deletionTimestamp": NOW}), ""),
        |cache| {
            cache.put_addon(&json!({}));
            cache.assign(true, StartTime::Now);
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut cache = assigned(&[deployment("web")], json!({"metadata": {"finalizers": [PRE_DELETE]}}));
        assert!(first_manifest(&cache).is_some());
        change(&mut cache);
        let decision = decided(&cache);
        assert!(decision.delivery.is_none() && decision.metadata.is_empty(), "change {index}");
    }
}

#[tokio::test]
async fn nothing_is_asked_of_the_hub_for_an_add_on_that_is_going_without_a_hook() {
    for deleted in [None, Some(NOW)] {
        let cache = assigned(&[deployment("web")], json!({"metadata": {"deletionTimestamp": deleted}}));
        let broken = hub_that_answers(500, "");
        let cache = Mutex::new(cache);
        assert_eq!(
            InstanceReconciler::new(&broken, &cache).reconcile(key()).await.is_ok(),
            deleted.is_some()
        );
    }
}

#[tokio::test]
async fn no_work_is_written_before_the_status_says_configured_and_registered() {
    for (code, expected) in [(500, &["status"][..]), (200, &["status", "manifestworks"])] {
        let owner =
            json!({"apiVersion": ALPHA, "kind": "ClusterManagementAddOn", "name": "a", "uid": "addon"});
        let cache = Mutex::new(assigned(
            &[deployment("web")],
            json!({"metadata": {"finalizers": [windrose_api::addon::KEEP_WORKS_FINALIZER], "ownerReferences": [owner]}}),
        ));
        let (hub, requests) = hub_that_records(code);
        assert_eq!(InstanceReconciler::new(&hub, &cache).reconcile(key()).await.is_ok(), code == 200);
        let requests = requests.lock();
        assert_eq!(
            Vec::from_iter(requests.iter().map(|(path, _)| path.rsplit('/').next().unwrap())),
            expected
        );
        let conditions = read(&requests[0].1["status"]["conditions"]);
        assert!(
            [CONFIGURED, REGISTRATION_APPLIED].iter().all(|condition| status_and_reason(
                &conditions,
                condition
            )
            .starts_with("True"))
        );
    }
}

#[test]
fn a_clusters_annotations_reach_its_works_and_the_add_ons_that_placements_installed() {
    let mut cache = assigned(&[deployment("web")], json!({"metadata": {"annotations": {NOTE: "old"}}}));
    let registries = json!({"registries": [{"source": "quay.io", "mirror": "mirror"}]}).to_string();
    let annotations = json!({NOTE: "new", "open-cluster-management.io/image-registries": registries});
    cache.put_cluster(&json!({"annotations": annotations}), "");
    let image = first_manifest(&cache).unwrap()["spec"]["template"]["spec"]["containers"][0]["image"].take();
    assert_eq!(image, "mirror/main");
    assert_eq!(decided(&cache).metadata["annotations"][NOTE], "new");
    cache.assign(false, StartTime::Now);
    assert!(decided(&cache).metadata.is_empty());
}

#[test]
fn a_pod_that_is_annotated_as_a_hook_is_awaited_by_a_finalizer() {
    let metadata = json!({"name": "bye", "annotations": {PRE_DELETE: ""}});
    let [pod, other] =
        ["Pod", "Secret"].map(|kind| json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}));
    let decision = decided(&assigned(&[pod.clone(), other.clone()], json!({})));
    let finalizers = json!(["addon.open-cluster-management.io/addon-pre-delete"]);
    assert_eq!(decision.metadata["finalizers"], finalizers);
    let (rendering, _) = decision.delivery.unwrap();
    assert_eq!(
        [rendering.deploy, rendering.hook.unwrap()].map(|spec| spec.workload.manifests),
        [[other], [pod]]
    );
}

#[test]
fn a_template_add_on_has_no_hosting_works() {
    let annotations = json!({"addon.open-cluster-management.io/hosting-cluster-name": "host"});
    let cache = assigned(&[deployment("web")], json!({"metadata": {"annotations": annotations}}));
    assert!(!decided(&cache).observation.unwrap().is_hosted);
}

#[tokio::test]
async fn the_conditions_of_the_token_driver_follow_its_account() {
    let cache = Mutex::new(Cache::for_tests());
    let objects = permissions::token_infrastructure(&key(), None, &json!({}), "hub");
    let report = async |code| {
        let hub = hub_that_answers(code, "");
        let mut conditions = Conditions::default();
        let permissions = DesiredRbac::Permissions { bindings: Vec::new(), missing_role: None };
        for wanted in [DesiredRbac::Tokens(objects.clone()), permissions] {
            let _ = InstanceReconciler::new(&hub, &cache)
                .reconcile_rbac(&key(), 1, wanted, &mut conditions)
                .await;
        }
        conditions
    };
    let appears = |purpose| {
        let desired = objects.iter().find(|object| object.purpose == purpose).unwrap();
        let mut object = desired.object.clone();
        object["metadata"]["uid"] = "1234".into();
        cache.lock().rbac_objects.set((purpose, desired.key.clone()), Some((key(), read(&object))));
    };
    assert_eq!(
        status_and_reason(&report(403).await, TOKEN_INFRASTRUCTURE_READY),
        "False TokenInfrastructureApplyFailed"
    );
    appears(RbacPurpose::TokenRole);
    assert_eq!(status_and_reason(&report(200).await, REGISTRATION_APPLIED), "False PermissionConfigPending");
    appears(RbacPurpose::TokenAccount);
    let ready = report(200).await;
    assert_eq!(status_and_reason(&ready, REGISTRATION_APPLIED), "True SetPermissionApplied");
    assert_eq!(status_and_reason(&ready, TOKEN_INFRASTRUCTURE_READY), "True TokenInfrastructureReady");
    assert!(ready.get(TOKEN_INFRASTRUCTURE_READY).unwrap().message.contains("(UID: 1234)"));
}

#[test]
fn only_the_token_driver_wants_an_account() {
    for (driver, expected) in [("token", 3), ("csr", 0)] {
        let registrations = json!([{"signerName": "kubernetes.io/kube-apiserver-client"}]);
        let status = json!({"kubeClientDriver": driver, "registrations": registrations});
        let wanted = decided(&assigned(&[deployment("web")], json!({"status": status}))).rbac;
        assert!(matches!(&wanted[0], DesiredRbac::Tokens(grants) if grants.len() == expected), "{driver}");
    }
}

#[test]
fn a_cluster_of_unknown_availability_makes_its_add_ons_unknown() {
    let mut cache =
        assigned(&[deployment("web")], json!({"status": {"conditions": conditions("Available=True")}}));
    cache.put_cluster(&json!({}), "ManagedClusterConditionAvailable=Unknown/Silent");
    let InstanceDecision { mut status, observation, .. } = decided(&cache);
    observation.unwrap().update_status(&mut status, 1, NOW);
    assert_eq!(status_and_reason(&status.state.conditions, "Available"), "Unknown Silent");
}
