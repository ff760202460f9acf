//! What a takeover must leave as it is.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::fleet::{Fleet, FleetCluster};
use super::{items, text};

const ON_THE_HUB: [&str; 11] = [
    "/apis/operator.open-cluster-management.io/v1/clustermanagers",
    "/apis/cluster.open-cluster-management.io/v1/managedclusters",
    "/apis/cluster.open-cluster-management.io/v1beta2/managedclustersets",
    "/apis/cluster.open-cluster-management.io/v1beta1/placements",
    "/apis/cluster.open-cluster-management.io/v1beta1/placementdecisions",
    "/apis/work.open-cluster-management.io/v1/manifestworks",
    "/apis/work.open-cluster-management.io/v1alpha1/manifestworkreplicasets",
    "/apis/addon.open-cluster-management.io/v1alpha1/clustermanagementaddons",
    "/apis/addon.open-cluster-management.io/v1alpha1/managedclusteraddons",
    "/api/v1/namespaces/open-cluster-management-hub/secrets?fieldSelector=metadata.name=signer-secret",
    "/api/v1/namespaces/open-cluster-management-hub/configmaps?fieldSelector=metadata.name=ca-bundle-configmap",
];
const ON_A_CLUSTER: [&str; 10] = [
    "/apis/operator.open-cluster-management.io/v1/klusterlets",
    "/apis/work.open-cluster-management.io/v1/appliedmanifestworks",
    "/api/v1/namespaces/open-cluster-management-agent/secrets\
     ?fieldSelector=metadata.name=hub-kubeconfig-secret",
    "/api/v1/namespaces?fieldSelector=metadata.name!=windrose-agent-operator",
    "/apis/apps/v1/deployments",
    "/apis/batch/v1/jobs",
    "/api/v1/namespaces/shop/serviceaccounts",
    "/api/v1/namespaces/shop/configmaps",
    "/api/v1/namespaces/shop/services",
    "/api/v1/secrets?fieldSelector=metadata.name!=open-cluster-management-image-pull-credentials",
];

/// The objects that a takeover must keep, by a name like `cluster1 deployments shop/cache`.
pub(super) struct FleetSnapshot(BTreeMap<String, Value>);

impl FleetSnapshot {
    pub(super) async fn of(fleet: &Fleet) -> Self {
        let mut snapshot = Self(BTreeMap::new());
        snapshot.add(&fleet.hub, &ON_THE_HUB).await;
        for cluster in &fleet.clusters {
            snapshot.add(cluster, &ON_A_CLUSTER).await;
        }
        snapshot
    }

    async fn add(&mut self, cluster: &FleetCluster, collections: &[&str]) {
        for collection in collections {
            let plural = collection.split('?').next().unwrap().rsplit('/').next().unwrap();
            for mut object in cluster.rest.list(collection).await.unwrap() {
                // Our agent drops the AppliedManifestWork as a namespace's owner, to keep garbage collection away.
                if plural == "namespaces" {
                    let owners = items(&object["metadata"]["ownerReferences"]).iter();
                    let others = owners.filter(|owner| owner["kind"] != "AppliedManifestWork").cloned();
                    object["metadata"]["ownerReferences"] = others.collect();
                }
                // Our agent adds its key for bundles to its Secret. The credentials in it must stay.
                if object["metadata"]["name"] == "hub-kubeconfig-secret"
                    && let Some(Value::Object(data)) = object.get_mut("data")
                {
                    data.remove("bundle.key");
                }
                let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]));
                if !(plural == "deployments" && namespace.contains("open-cluster-management")
                    || namespace.starts_with("windrose"))
                {
                    self.0.insert(
                        format!("{} {plural} {namespace}/{name}", cluster.plane.name()),
                        object.clone(),
                    );
                }
            }
        }
    }

    /// Without this check, [`Self::assert_unchanged`] could pass for want of anything to compare.
    pub(super) fn assert_complete(&self) {
        let find = |prefix: &str| {
            let found = self.0.iter().find(|(name, _)| name.starts_with(prefix));
            found.unwrap_or_else(|| panic!("{prefix} is not among {:?}", self.0.keys())).1
        };
        for (prefix, field) in [
            ("hub clustermanagers", "/spec"),
            ("hub secrets", "/data/tls.key"),
            ("hub configmaps", "/data/ca-bundle.crt"),
            ("cluster1 secrets open-cluster-management-agent/hub-kubeconfig-secret", "/data/kubeconfig"),
            ("cluster2 secrets open-cluster-management-agent/hub-kubeconfig-secret", "/data/agent-name"),
            ("cluster1 appliedmanifestworks", "/spec/agentID"),
            ("cluster2 appliedmanifestworks", "/spec/hubHash"),
            ("cluster1 jobs", "/metadata/ownerReferences/0"),
        ] {
            assert!(find(prefix).pointer(field).is_some(), "{prefix} has no {field}");
        }
        assert_eq!(stable_fields(find("cluster2 deployments shop/cache"))["appliers"], json!(["work-agent"]));
    }

    /// Asserts that no object has come, gone or changed, except that those which `advances` names gain a generation.
    pub(super) async fn assert_unchanged(&self, fleet: &Fleet, advances: impl Fn(&str) -> bool) {
        let changes = self.changes(&Self::of(fleet).await, advances);
        assert!(changes.is_empty(), "{}", changes.join("\n"));
    }

    fn changes(&self, now: &Self, advances: impl Fn(&str) -> bool) -> Vec<String> {
        let mut changes: Vec<_> = now
            .0
            .keys()
            .filter(|name| !self.0.contains_key(*name))
            .map(|name| format!("{name} is new"))
            .collect();
        for (name, before) in &self.0 {
            let Some(after) = now.0.get(name) else {
                changes.push(format!("{name} is gone"));
                continue;
            };
            let mut expected = stable_fields(before);
            if advances(name) {
                expected["generation"] = (expected["generation"].as_i64().unwrap() + 1).into();
            }
            if expected != stable_fields(after) {
                let content = |object: &Value| {
                    json!([stable_fields(object), object["metadata"]["annotations"], object["spec"]])
                };
                changes
                    .push(format!("{name}: {}", json!(json_patch::diff(&content(before), &content(after)))));
            }
        }
        changes
    }
}

/// The fields to compare, with data for kinds without a generation. AppliedManifestWorks have the agent's id in
/// their spec, and the hub's URL in their names.
fn stable_fields(object: &Value) -> Value {
    let metadata = &object["metadata"];
    let appliers = items(&metadata["managedFields"]).iter().filter(|entry| entry["operation"] == "Apply");
    let is_from_work =
        items(&metadata["ownerReferences"]).iter().any(|owner| owner["kind"] == "AppliedManifestWork");
    let appliers: Vec<_> = appliers.filter(|_| is_from_work).map(|entry| &entry["manager"]).collect();
    json!({
        "uid": metadata["uid"],
        "generation": metadata["generation"],
        "deleted": metadata["deletionTimestamp"],
        "owners": items(&metadata["ownerReferences"]).iter().map(|owner| &owner["uid"]).collect::<Vec<_>>(),
        "appliers": appliers,
        "data": windrose_api::hash::of_json(object["data"].clone()),
    })
}
