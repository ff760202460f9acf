//! What the user of a trial rolls out.

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};
use windrose_api::work::BundleRef;
use windrose_hub_cache::BundleStore;
use windrose_sandbox::SYSTEM_NAMESPACE;

use super::{ADDONS, CLUSTERS, FLEET, Trial, WORKS};
use crate::support::{condition, config_map, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    ReplicaSet,
    Addon,
}

/// One ConfigMap, rolled out progressively. All its objects have its name, its own placement too.
pub(crate) struct Workload {
    pub kind: Kind,
    pub name: String,
    pub version: u32,
}

impl Workload {
    fn template(&self) -> Value {
        json!({"workload": {"manifests": [config_map(&self.name, &self.version.to_string())]}})
    }

    /// The workload's objects, each with its collection. The second has the template, and the last is the rollout.
    fn objects(&self, max_concurrency: usize) -> Vec<(String, Value)> {
        let name = &self.name;
        let object = |version: &str, scope: &str, kind: &str, spec: Value| {
            let object = json!({"apiVersion": version.strip_prefix("/apis/"), "kind": kind,
                                "metadata": {"name": name}, "spec": spec});
            (format!("{version}{scope}/{}s", kind.to_lowercase()), object)
        };
        let own = format!("/namespaces/{FLEET}");
        let addons = format!("{ADDONS}/v1alpha1");
        let strategy = json!({"type": "Progressive", "progressive": {"maxConcurrency": max_concurrency}});
        let placement = object(&format!("{CLUSTERS}/v1beta1"), &own, "Placement", json!({}));
        if self.kind == Kind::ReplicaSet {
            let spec = json!({"placementRefs": [{"name": name, "rolloutStrategy": strategy}],
                              "failover": {"maxRemovals": "100%", "keepUntilReplaced": false},
                              "manifestWorkTemplate": self.template()});
            return vec![
                placement,
                object(&format!("{WORKS}/v1alpha1"), &own, "ManifestWorkReplicaSet", spec),
            ];
        }
        let config = json!({"group": ADDONS.strip_prefix("/apis/"), "resource": "addontemplates",
                            "defaultConfig": {"name": name}});
        let placements = json!([{"namespace": FLEET, "name": name, "rolloutStrategy": strategy}]);
        let addon = json!({"supportedConfigs": [config],
                           "installStrategy": {"type": "Placements", "placements": placements, "maxRemovals": "100%"}});
        vec![
            placement,
            object(&addons, "", "AddOnTemplate", json!({"addonName": name, "agentSpec": self.template()})),
            object(&addons, "", "ClusterManagementAddOn", addon),
        ]
    }
}

impl Trial<'_> {
    pub(crate) async fn start(&self, kind: Kind) -> Workload {
        self.started.set(self.started.get() + 1);
        let prefix = if kind == Kind::Addon { "addon" } else { "set" };
        let workload = Workload { kind, name: format!("{prefix}{}", self.started.get()), version: 1 };
        for (collection, object) in workload.objects(self.max_concurrency) {
            self.write_with_retries(Method::POST, &collection, Some(object)).await;
        }
        workload
    }

    pub(crate) async fn upgrade(&self, workload: &mut Workload) {
        workload.version += 1;
        let (collection, mut object) = workload.objects(self.max_concurrency).swap_remove(1);
        if workload.kind == Kind::ReplicaSet {
            object["spec"]["manifestWorkTemplate"] = self.template_patch(workload).await;
        }
        let path = format!("{collection}/{}", workload.name);
        self.write_with_retries(Method::PATCH, &path, Some(json!({"spec": object["spec"]}))).await;
    }

    /// Two versions in three are a bundle. Real agents fetch it, and the simulated ones get it inline.
    async fn template_patch(&self, workload: &Workload) -> Value {
        let inline = workload.template()["workload"].take();
        if workload.version % 3 == 1 {
            return json!({"workload": inline, "bundle": null, "manifestConfigs": null});
        }
        let store = BundleStore::new(&self.sandbox.hub().client().unwrap(), SYSTEM_NAMESPACE);
        let contents = json!({"manifests": inline["manifests"], "hooks": []}).to_string();
        let name = eventually(async || {
            let bundle = store.pack(FLEET, serde_json::from_str(&contents)?).await?;
            store.store(FLEET, &bundle).await?;
            Ok(bundle.name)
        })
        .await;
        // It names no object. The checker cannot open bundles, and reads the version here.
        let label =
            json!({"resource": "versions", "namespace": workload.name, "name": workload.version.to_string()});
        json!({"workload": {"manifests": BundleRef::placeholders([])}, "bundle": {"name": name},
               "manifestConfigs": [{"resourceIdentifier": label}]})
    }

    pub(crate) async fn withdraw(&self, workload: Workload) {
        for (collection, _) in workload.objects(self.max_concurrency).iter().rev() {
            self.write_with_retries(Method::DELETE, &format!("{collection}/{}", workload.name), None).await;
        }
    }

    /// Checks that the workload's status says that it is complete, and the real clusters have what they should.
    pub(super) async fn confirm(&self, workload: &Workload) -> Result<()> {
        let Workload { kind, name, version } = workload;
        let selected = self.history.checked().selected().clone();
        let (collection, _) = workload.objects(self.max_concurrency).pop().unwrap();
        let mut object = self.fleet.hub.get(&format!("{collection}/{name}")).await?;
        let all = selected.len();
        if *kind == Kind::Addon {
            object["status"] = object["status"]["installProgressions"][0].take();
            let said = condition(&object, "Progressing");
            ensure!(said.starts_with(&format!("False Completed: {all} of {all} ")), "{name} says {said:?}");
        } else {
            for r#type in ["PlacementRolledOut", "ManifestworkApplied"] {
                let said = condition(&object, r#type);
                ensure!(said.starts_with("True"), "{type} of {name} is {said:?}");
            }
            let summary = &object["status"]["summary"];
            ensure!(summary["total"] == all && summary["available"] == all, "{name} counts {summary}");
        }
        for (cluster, api) in &self.real {
            let path = format!("/api/v1/namespaces/default/configmaps/{name}");
            if selected.contains(*cluster) {
                let value = api.get(&path).await?["data"]["value"].take();
                ensure!(value == version.to_string().as_str(), "{cluster} has version {value} of {name}");
            } else {
                api.ensure_absent(&path).await?;
            }
        }
        Ok(())
    }
}
