//! What an upgrade must leave as it is.
//!
//! Resource versions and annotations are not part of it, since a later agent may keep new state there.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use flate2::read::GzDecoder;
use serde_json::{Value, json};
use windrose_sandbox::ControlPlane;

use super::{list, text};

const ON_HUB: [&str; 2] = [
    "managedclusters,placementdecisions,manifestworkreplicasets,manifestworks,csr --all-namespaces",
    "configmaps --namespace=windrose-system --selector=windrose.dev/page=plan",
];
/// Where version 0.1.0 stores revisions.
pub(super) const UNMIGRATED: [&str; 2] = [
    "controllerrevisions --namespace=windrose-system",
    "configmaps --namespace=windrose-system --selector=windrose.dev/page=revision",
];
const MIGRATED: &str = "secrets --namespace=windrose-system-revisions";
const ON_CLUSTERS: [&str; 2] = [
    "appliedmanifestworks,deployments,replicasets,statefulsets,jobs,pods,configmaps,secrets,serviceaccounts",
    "secrets --namespace=windrose-system",
];

/// The fields of each object that an upgrade must not change, by keys like `cluster1 Deployment default/store`.
pub(super) struct Snapshot(BTreeMap<String, Value>);

impl Snapshot {
    pub(super) async fn take(hub: &ControlPlane, clusters: &[ControlPlane]) -> Self {
        let on_clusters = clusters.iter().flat_map(|cluster| ON_CLUSTERS.map(|query| (cluster, query)));
        let mut objects = BTreeMap::new();
        for (plane, query) in on_clusters.chain(ON_HUB.map(|query| (hub, query))) {
            for object in list(plane, query).await {
                objects.insert(key(plane, &object), stable_fields(&object));
            }
        }
        for query in UNMIGRATED.into_iter().chain([MIGRATED]) {
            for mut revision in list(hub, query).await {
                let content = content_of(&revision);
                revision["kind"] = "Revision".into();
                revision["metadata"]["namespace"].take();
                objects.insert(key(hub, &revision), content);
            }
        }
        Self(objects)
    }

    /// No object has come, gone or changed, but those whose keys `may_change` names.
    #[track_caller]
    pub(super) fn assert_same(&self, later: &Self, may_change: impl Fn(&str) -> bool) {
        let keys: BTreeSet<_> = self.0.keys().chain(later.0.keys()).collect();
        let changes: Vec<_> = (keys.into_iter())
            .filter(|&key| !may_change(key) && self.0.get(key) != later.0.get(key))
            .map(|key| format!("{key}\n  was {}\n  is  {}", self.show(key), later.show(key)))
            .collect();
        assert!(changes.is_empty(), "{}", changes.join("\n"));
    }

    /// No object has been deleted and created again.
    #[track_caller]
    pub(super) fn assert_same_uids(&self, later: &Self) {
        for (key, object) in &later.0 {
            assert!(self.0.get(key).is_none_or(|old| old["uid"] == object["uid"]), "{key} has a new uid");
        }
    }

    fn show(&self, key: &str) -> String {
        format!("{:.1500}", self.0.get(key).map_or("absent".to_owned(), Value::to_string))
    }
}

fn key(plane: &ControlPlane, object: &Value) -> String {
    let [kind, namespace, name] =
        ["/kind", "/metadata/namespace", "/metadata/name"].map(|pointer| text(object, pointer));
    // A revision is named by its rollout's uid.
    let rollout = object["metadata"]["annotations"]["windrose.dev/replica-set"].as_str();
    let rollout = rollout.map(|rollout| format!(" of {rollout}")).unwrap_or_default();
    format!("{} {kind} {namespace}/{name}{rollout}", plane.name())
}

/// A revision's content, which is the same wherever the revision is stored.
fn content_of(revision: &Value) -> Value {
    let data = &revision["data"];
    let decode = |key: &str| data[key].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap());
    match (text(revision, "/kind"), decode("content.json.gz")) {
        ("ControllerRevision", _) => data.clone(),
        ("ConfigMap", _) => text(data, "/content").parse().unwrap(),
        (_, Some(compressed)) => serde_json::from_reader(GzDecoder::new(&*compressed)).unwrap(),
        (_, None) => serde_json::from_slice(&decode("content").unwrap()).unwrap(),
    }
}

fn stable_fields(object: &Value) -> Value {
    let pointers: &[&str] = match text(object, "/kind") {
        "ManifestWork" => &["/metadata/generation", "/spec"],
        "ManifestWorkReplicaSet" => &["/status/updateRevision", "/status/currentRevision", "/status/history"],
        // Not the scores, which follow other placements' decisions and are computed again after a restart.
        "PlacementDecision" => &["/status/decisions/0/clusterName", "/status/decisions/1/clusterName"],
        "AppliedManifestWork" => &["/status/evictionStartTime"],
        "Deployment" | "ReplicaSet" | "StatefulSet" => &["/spec/replicas", "/spec/template"],
        "Job" => &["/spec/template", "/status/startTime", "/status/succeeded"],
        "Pod" => &["/spec/containers", "/status/containerStatuses"],
        // The rest of the agent's Secret follows its flags, and the broker's CA bundle.
        "Secret" if text(object, "/metadata/namespace") == "windrose-system" => {
            &["/data/tls.crt", "/data/tls.key", "/data/cluster-name", "/data/agent-name", "/data/kubeconfig"]
        }
        _ => &["/data"],
    };
    let mut essentials = json!({"uid": object["metadata"]["uid"]});
    for &pointer in pointers.iter().chain(&["/metadata/deletionTimestamp"]) {
        if let Some(value) = object.pointer(pointer) {
            essentials[pointer] = value.clone();
        }
    }
    essentials
}
