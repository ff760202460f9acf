//! What a takeover must leave as it is.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::fleet::{Fleet, Site};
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

/// By a name like `cluster1 deployments shop/cache`.
pub(super) struct Census(BTreeMap<String, Value>);

impl Census {
    pub(super) async fn of(fleet: &Fleet) -> Self {
        let mut census = Self(BTreeMap::new());
        census.add(&fleet.hub, &ON_THE_HUB).await;
        for cluster in &fleet.clusters {
            census.add(cluster, &ON_A_CLUSTER).await;
        }
        census
    }

    async fn add(&mut self, site: &Site, collections: &[&str]) {
        for collection in collections {
            let plural = collection.split('?').next().unwrap().rsplit('/').next().unwrap();
            for mut object in site.rest.list(collection).await.unwrap() {
                // Our agent takes its record off a namespace, so that the garbage collector cannot delete that.
                if plural == "namespaces" {
                    let owners = items(&object["metadata"]["ownerReferences"]).iter();
                    let others = owners.filter(|owner| owner["kind"] != "AppliedManifestWork").cloned();
                    object["metadata"]["ownerReferences"] = others.collect();
                }
                let [namespace, name] = ["namespace", "name"].map(|it| text(&object["metadata"][it]));
                if !(plural == "deployments" && namespace.contains("open-cluster-management")
                    || namespace.starts_with("windrose"))
                {
                    self.0
                        .insert(format!("{} {plural} {namespace}/{name}", site.plane.name()), object.clone());
                }
            }
        }
    }

    /// Else [`Self::still_holds`] could pass for want of anything to compare.
    pub(super) fn has_all_that_is_to_be_kept(&self) {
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
        assert_eq!(essence(find("cluster2 deployments shop/cache"))["appliers"], json!(["work-agent"]));
    }

    /// No object has come, gone or changed since, but that each which `advances` is one generation further.
    pub(super) async fn still_holds(&self, fleet: &Fleet, advances: impl Fn(&str) -> bool) {
        let changes = self.changes(&Self::of(fleet).await, advances);
        assert!(changes.is_empty(), "{}", changes.join("\n"));
    }

    fn changes(&self, now: &Self, advances: impl Fn(&str) -> bool) -> Vec<String> {
        let mut changes: Vec<_> =
            now.0.keys().filter(|it| !self.0.contains_key(*it)).map(|it| format!("{it} is new")).collect();
        for (name, before) in &self.0 {
            let Some(after) = now.0.get(name) else {
                changes.push(format!("{name} is gone"));
                continue;
            };
            let mut expected = essence(before);
            if advances(name) {
                expected["generation"] = (expected["generation"].as_i64().unwrap() + 1).into();
            }
            if expected != essence(after) {
                let content = |it: &Value| json!([essence(it), it["metadata"]["annotations"], it["spec"]]);
                changes
                    .push(format!("{name}: {}", json!(json_patch::diff(&content(before), &content(after)))));
            }
        }
        changes
    }
}

/// A kind without a generation has its data instead. The agent's id is in its records' spec, and the hub's
/// URL in their names.
fn essence(object: &Value) -> Value {
    let metadata = &object["metadata"];
    let appliers = items(&metadata["managedFields"]).iter().filter(|it| it["operation"] == "Apply");
    let is_from_work =
        items(&metadata["ownerReferences"]).iter().any(|it| it["kind"] == "AppliedManifestWork");
    let appliers: Vec<_> = appliers.filter(|_| is_from_work).map(|it| &it["manager"]).collect();
    json!({
        "uid": metadata["uid"],
        "generation": metadata["generation"],
        "deleted": metadata["deletionTimestamp"],
        "owners": items(&metadata["ownerReferences"]).iter().map(|it| &it["uid"]).collect::<Vec<_>>(),
        "appliers": appliers,
        "data": windrose_api::digest::of_json(object["data"].clone()),
    })
}
