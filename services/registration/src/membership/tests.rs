use http::Method;
use kube::api::ApiResource;
use serde_json::Value;
use windrose_api::addon::ManagedClusterAddOn;
use windrose_api::cluster::REMOVE_WORKLOADS_ANNOTATION;
use windrose_api::work::ManifestWork;

use super::*;
use crate::metadata::{ACCESS_FINALIZER, CONTENT_FINALIZER};
use crate::testing::{FakeHub, RecordedWrite, cache_of, cluster};

const PREFIX: &str = "open-cluster-management:managedcluster";
const ACCEPTED: &str = "HubAcceptedManagedCluster=True ManagedClusterConditionAvailable=True";

fn settings() -> Settings {
    let gc_resources =
        vec![ApiResource::erase::<ManagedClusterAddOn>(&()), ApiResource::erase::<ManifestWork>(&())];
    Settings { gc_resources, labels: [("team".into(), "fleet".into())].into(), ..Settings::default() }
}

/// A cluster that already has its finalizers.
fn member(accepted: bool, conditions: &str) -> ManagedCluster {
    let mut cluster = cluster(accepted, conditions);
    cluster.finalizers_mut().extend([CONTENT_FINALIZER, ACCESS_FINALIZER].map(String::from));
    cluster
}

/// A cluster as `windrose cluster remove` leaves it.
fn removed(conditions: &str) -> ManagedCluster {
    let mut cluster = member(true, conditions);
    cluster.annotations_mut().insert(REMOVE_WORKLOADS_ANNOTATION.into(), "true".into());
    cluster.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH.into());
    cluster
}

/// A cache in which the cluster has all of its access objects.
fn cache_with_access(cluster: ManagedCluster) -> Mutex<Cache> {
    let all = access::shared(&settings()).into_iter().chain(access::accepted(&cluster, &settings()));
    let cache = cache_of(cluster);
    let cached = all.map(|desired| {
        ((desired.reference.kind, desired.reference.key), serde_json::from_value(desired.object).unwrap())
    });
    cache.lock().access_objects.extend(cached);
    cache
}

async fn reconcile_once(hub: &FakeHub, cache: &Mutex<Cache>, name: &str) -> Vec<RecordedWrite> {
    let _ = Reconciler::new(&hub.client, cache, &settings()).reconcile(name.into()).await;
    hub.writes()
}

/// The summaries of the writes, with `~` for the prefix of all roles.
fn brief(writes: &[RecordedWrite]) -> Vec<String> {
    writes.iter().map(|write| write.summary.replace(PREFIX, "~")).collect()
}

/// Each rule as its resources, its names and its verbs.
fn rules(role: &RecordedWrite) -> Vec<String> {
    let words = |list: &Value| {
        Vec::from_iter(list.as_array().into_iter().flatten().filter_map(Value::as_str)).join(",")
    };
    let rule =
        |rule: &Value| ["resources", "resourceNames", "verbs"].map(|field| words(&rule[field])).join(" ");
    role.body["rules"].as_array().unwrap().iter().map(rule).collect()
}

/// A hub on which the cluster is gone or terminating, with `addons` and `works` left in its namespace.
fn hub_with(addons: Value, works: Value) -> FakeHub {
    FakeHub::new(move |method, path| match path.rsplit('/').next().unwrap() {
        _ if method != Method::GET => json!({}),
        "a" => Value::Null,
        "managedclusteraddons" if addons.is_string() => addons.clone(),
        "managedclusteraddons" => json!({"metadata": {}, "items": addons}),
        "manifestworks" => json!({"metadata": {}, "items": works}),
        _ => json!({"metadata": {}, "items": []}),
    })
}

/// Objects that are named after their priorities.
fn prioritized(priorities: &[&str]) -> Value {
    let object = |priority: &&str| {
        let annotations = json!({"open-cluster-management.io/cleanup-priority": priority});
        json!({"metadata": {"namespace": "a", "name": priority, "annotations": annotations}})
    };
    priorities.iter().map(object).collect()
}

#[tokio::test]
async fn every_cluster_gets_one_finalizer_and_an_accepted_one_another() {
    let both = ["resource-cleanup", "api-resource-cleanup"];
    for (accepted, expected) in [(false, &both[..1]), (true, &both)] {
        let writes = reconcile_once(&FakeHub::writable(), &cache_of(cluster(accepted, "")), "a").await;
        let expected = expected.iter().map(|name| format!("cluster.open-cluster-management.io/{name}"));
        assert_eq!(writes[0].body["metadata"]["finalizers"], expected.collect::<Value>());
    }
}

#[tokio::test]
async fn acceptance_gives_a_namespace_permissions_and_a_lease() {
    let mut writes = reconcile_once(&FakeHub::writable(), &cache_of(member(true, "")), "a").await;
    let expected = [
        "PATCH clusterroles/~:registration",
        "PATCH clusterroles/~:work",
        "PATCH clusterroles/~:work:crd",
        "PATCH clusterrolebindings/~:work:crd",
        "POST v1/namespaces",
        "PATCH namespaces/a",
        "PATCH clusterroles/~:a",
        "PATCH clusterrolebindings/~:a",
        "PATCH rolebindings/~:a:registration",
        "PATCH rolebindings/~:a:work",
        "POST a/leases",
        "PATCH a/status",
    ];
    assert_eq!(brief(&writes), expected);
    let status = writes.pop().unwrap();
    assert_eq!(status.last_condition(), "HubAcceptedManagedCluster True HubClusterAdminAccepted");
    assert_eq!(status.body["metadata"]["resourceVersion"], "7");
    let labels = json!({"open-cluster-management.io/cluster-name": "a", "team": "fleet"});
    assert!(writes[5..].iter().all(|write| write.body["metadata"]["labels"] == labels), "{writes:?}");
    for (binding, role) in writes[7..].iter().zip(["a", "registration", "work"]) {
        let groups = binding.body["subjects"].as_array().unwrap().iter().map(|subject| &subject["name"]);
        assert!(groups.eq(["system:open-cluster-management:a", "open-cluster-management:a"]));
        assert_eq!(binding.body["roleRef"]["name"], format!("{PREFIX}:{role}"));
    }
    let work_finalizers = json!(["cluster.open-cluster-management.io/manifest-work-cleanup"]);
    assert_eq!(writes[9].body["metadata"]["finalizers"], work_finalizers);
    assert_eq!(writes[10].body["metadata"]["name"], "managed-cluster-lease");
    let expected = [
        "leases managed-cluster-lease get,list,watch,update",
        "managedclusteraddons  get,list,watch",
        "managedclusteraddons/status  patch,update",
        "events  create",
        "manifestworks  get,list,watch,update,patch",
        "manifestworks/status  patch,update",
        "namespaces  get",
        "events  create,patch,update",
        "events  create,patch,update",
        "customresourcedefinitions manifestworks.work.open-cluster-management.io get",
        "certificatesigningrequests  create,get,list,watch",
        "managedclusters/clientcertificates  renew",
        "managedclusters a get,list,watch,update",
        "managedclusters/status a patch,update",
    ];
    assert_eq!([0, 1, 2, 6].map(|index| rules(&writes[index])).concat(), expected);
}

#[tokio::test]
async fn a_failure_shows_in_an_acceptance_and_does_not_undo_one() {
    let hub = FakeHub::read_only(|_| json!({}));
    let first = reconcile_once(&hub, &cache_of(member(true, "")), "a").await;
    assert_eq!(first.last().unwrap().last_condition(), "HubAcceptedManagedCluster False Error");
    let repair = reconcile_once(&hub, &cache_of(member(true, ACCEPTED)), "a").await;
    assert_eq!(brief(&repair), ["PATCH clusterroles/~:registration"]);
}

#[tokio::test]
async fn a_denial_leaves_only_the_permission_to_see_it() {
    let denied = member(false, "ManagedClusterConditionAvailable=True HubAcceptedManagedCluster=True");
    let writes = reconcile_once(&FakeHub::writable(), &cache_with_access(denied), "a").await;
    let expected = [
        "PATCH rolebindings/~:a:work",
        "DELETE rolebindings/~:a:work",
        "DELETE rolebindings/~:a:registration",
        "PATCH clusterroles/~:a",
        "PATCH a/status",
    ];
    assert_eq!(brief(&writes), expected);
    assert_eq!(rules(&writes[3]), ["managedclusters a get,list,watch"]);
    assert_eq!(writes[4].last_condition(), "HubAcceptedManagedCluster False HubClusterAdminDenied");
}

#[tokio::test]
async fn the_shared_roles_go_with_the_last_clusters_bindings() {
    let hub = FakeHub::writable();
    let cache = cache_with_access(member(true, ACCEPTED));
    cache.lock().clusters.clear();
    assert_eq!(brief(&reconcile_once(&hub, &cache, SHARED_ROLES_KEY).await), [""; 0]);
    cache.lock().access_objects.retain(|(kind, _), _| *kind != AccessObjectKind::RoleBinding);
    let expected = [
        "DELETE clusterroles/~:registration",
        "DELETE clusterroles/~:work",
        "DELETE clusterroles/~:work:crd",
        "DELETE clusterrolebindings/~:work:crd",
    ];
    assert_eq!(brief(&reconcile_once(&hub, &cache, SHARED_ROLES_KEY).await), expected);
}

#[tokio::test]
async fn a_removal_takes_one_kind_and_one_priority_at_a_time() {
    let remaining = "Deleting False ResourceRemaining";
    for (addons, works, deleted, condition) in [
        (prioritized(&["100"]), prioritized(&["0"]), &["managedclusteraddons/100"][..], remaining),
        (json!([]), prioritized(&["100", "9", "10"]), &["manifestworks/9"], remaining),
        (json!([]), prioritized(&["1", "101", "x"]), &["manifestworks/101", "manifestworks/x"], remaining),
        (json!("no answer"), prioritized(&["0"]), &[], "Deleting False DeletingError"),
        (json!([]), json!([]), &[], "Deleting True NoResource"),
    ] {
        let mut writes = reconcile_once(&hub_with(addons, works), &cache_of(removed("")), "a").await;
        assert_eq!(writes.pop().unwrap().last_condition(), condition);
        assert!(
            writes
                .iter()
                .map(|write| write.summary.trim_start_matches("DELETE "))
                .eq(deleted.iter().copied())
        );
    }
}

#[tokio::test]
async fn access_to_works_outlasts_them_and_the_finalizers_go_last() {
    let revoked = [
        "DELETE rolebindings/~:a:registration",
        "DELETE clusterrolebindings/~:a",
        "DELETE clusterroles/~:a",
        "DELETE rolebindings/~:a:work",
    ];
    let hub = hub_with(json!([]), prioritized(&["0"]));
    let cache = cache_with_access(removed(""));
    let next = Reconciler::new(&hub.client, &cache, &settings()).reconcile("a".into()).await.unwrap();
    assert_eq!(next, Requeue::After(std::time::Duration::from_secs(5)));
    assert_eq!(brief(&hub.writes()), [&revoked[..], &["DELETE manifestworks/0", "PATCH a/status"]].concat());

    let writes =
        reconcile_once(&hub_with(json!([]), json!([])), &cache_with_access(removed("Deleting=True")), "a")
            .await;
    let released: Vec<_> =
        writes.into_iter().filter(|write| write.body["metadata"]["finalizers"] == json!([])).collect();
    assert_eq!(brief(&released), ["PATCH rolebindings/~:a:work", "PATCH managedclusters/a"]);
}

#[tokio::test]
async fn a_cluster_that_is_gone_loses_its_permissions_and_its_works_only_if_it_was_seen_to_go() {
    for was_seen in [true, false] {
        let cache = cache_with_access(member(true, ACCEPTED));
        cache.lock().clusters.clear();
        cache.lock().deleted_clusters.extend(was_seen.then(|| Arc::from("a")));
        let writes = brief(&reconcile_once(&hub_with(json!([]), prioritized(&["0"])), &cache, "a").await);
        let has = |write: &str| writes.iter().any(|actual| actual == write);
        assert!(has("DELETE clusterroles/~:a") && !has("DELETE namespaces/a"), "{writes:?}");
        assert_eq!(has("PATCH manifestworks/0"), was_seen);
        assert!(!has("DELETE manifestworks/0"), "it does not orphan its objects yet");
    }
}

#[tokio::test]
async fn a_cache_that_lags_does_not_take_the_works_of_a_cluster_that_has_rejoined() {
    let hub = FakeHub::read_only(|path| match path.ends_with("/managedclusters/a") {
        true => json!({"metadata": {"name": "a"}}),
        false => json!({"metadata": {}, "items": prioritized(&["0"])}),
    });
    let cache = cache_of(removed(""));
    let settings = settings();
    let reconciler = Reconciler::new(&hub.client, &cache, &settings);
    reconciler.reconcile("a".into()).await.unwrap();
    // The same, when the cluster is recreated in the middle of a reconcile.
    reconciler.clean_up("a", removal::RemovalOptions::default()).await.unwrap_err();
    assert_eq!(brief(&hub.writes()), [""; 0]);
}
