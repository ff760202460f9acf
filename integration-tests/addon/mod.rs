//! Add-ons: on a hub where the test reports for the clusters, and in the sandbox with real agents.

mod credentials;
mod example;
mod gates;
mod installs;
mod permissions;
mod removals;
mod rollouts;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup};

use crate::support::{BINARY, Rest, condition, config_map, eventually};

const GROUP: &str = "addon.open-cluster-management.io";
const ADDONS: &str = "/apis/addon.open-cluster-management.io/v1alpha1";
const WORKS: &str = "/apis/work.open-cluster-management.io/v1";
const CLUSTERS: &str = "/apis/cluster.open-cluster-management.io/v1/managedclusters";

#[tokio::test]
async fn the_hub_manages_add_ons() {
    let process_group = ProcessGroup::new().unwrap();
    let hub = ControlPlane::start(&process_group, "hub", &crds::hub(), Controllers::None).await.unwrap();
    let (_placement, service) = tokio::join!(
        start(&process_group, &hub, HubService::Placement),
        start(&process_group, &hub, HubService::Addon)
    );
    // A service is ready once it has listed, which is just before it watches.
    let watches = eventually(async || open_watches(&hub).await).await;
    tokio::join!(
        Box::pin(installs::placements_decide_and_a_missing_one_removes_nothing(&hub)),
        Box::pin(installs::each_level_of_configs_replaces_or_extends_the_one_below(&hub)),
        Box::pin(installs::nothing_is_rendered_from_what_is_missing(&hub)),
        Box::pin(installs::an_undefined_variable_is_named_and_defining_it_moves_nothing(&hub)),
        Box::pin(installs::an_earlier_managers_work_is_adopted_and_a_stray_one_ignored(&hub)),
        Box::pin(installs::a_dependency_comes_first_and_a_cycle_never(&hub)),
        Box::pin(rollouts::another_managers_add_on_is_rolled_out_and_not_rendered(&hub)),
        Box::pin(rollouts::a_hook_runs_even_when_its_template_is_gone(&hub)),
        Box::pin(gates::a_pause_and_each_gate_stop_the_rollout_until_they_are_lifted(&hub)),
        Box::pin(removals::a_typo_removes_nothing_until_it_is_confirmed(&hub)),
        Box::pin(permissions::permissions_are_for_one_cluster_and_go_with_it(&hub)),
        Box::pin(permissions::only_the_clusters_agent_gets_the_add_ons_identity(&hub)),
        Box::pin(permissions::an_add_on_has_one_open_request_to_a_signer(&hub)),
    );
    rollouts::a_rollout_keeps_its_strategy_through_restarts_and_halts(&hub, &service).await;
    eventually(async || {
        let now = open_watches(&hub).await?;
        ensure!(now == watches, "{now} watches for a dozen add-ons, and {watches} for none");
        Ok(())
    })
    .await;
    removals::deleting_a_crd_leaves_the_works_and_a_restore_adopts_them(&hub).await;
}

async fn start(process_group: &ProcessGroup, hub: &ControlPlane, service: HubService) -> Process {
    let credentials =
        hub.install_identity(&ServiceIdentity::of_service(service, "windrose-system")).await.unwrap();
    let process_spec = process_group
        .windrose(service.name(), std::path::Path::new(BINARY), ["serve", service.name()])
        .unwrap();
    let process_spec =
        process_spec.flag("--kubeconfig", credentials.kubeconfig()).flag("--namespace", "windrose-system");
    process_spec.flag("--listen", process_group.reserve_address().unwrap().to_string()).start().await.unwrap()
}

/// The API server's count of open watches on the kinds that only the add-on service watches here.
async fn open_watches(hub: &ControlPlane) -> Result<u32> {
    let metrics = hub.kubectl(["get", "--raw", "/metrics"]).await.unwrap();
    let lines = metrics.lines().filter(|line| line.starts_with("apiserver_longrunning_requests{"));
    let lines = lines.filter(|line| {
        [GROUP, "manifestworks", "certificatesigningrequests"].iter().any(|word| line.contains(word))
    });
    let count = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum();
    ensure!(count >= 6, "the API server shows {count} watches");
    Ok(count)
}

/// One add-on. Its templates are `<name>-<version>`, and its deployment configs are in `default`.
#[derive(Clone)]
struct Addon {
    hub: Rest,
    name: &'static str,
}

impl Addon {
    fn new(hub: &ControlPlane, name: &'static str) -> Self {
        Self { hub: Rest::of(hub), name }
    }

    async fn create(&self, collection: &str, kind: &str, name: &str, spec: Value) -> Value {
        let mut object =
            json!({"apiVersion": format!("{GROUP}/v1alpha1"), "kind": kind, "metadata": {"name": name}});
        object["spec"] = spec;
        self.hub.create(&format!("{ADDONS}/{collection}"), object).await
    }

    /// Creates an AddOnTemplate, and returns a reference to it.
    async fn template(&self, version: &str, manifests: &[Value], registration: Value) -> Value {
        let name = format!("{}-{version}", self.name);
        let mut spec = json!({"addonName": self.name, "agentSpec": {"workload": {"manifests": manifests}}});
        spec["registration"] = registration;
        self.create("addontemplates", "AddOnTemplate", &name, spec).await;
        json!({"group": GROUP, "resource": "addontemplates", "name": name})
    }

    fn settings_named(&self, suffix: &str) -> Value {
        let name = format!("{}-{suffix}", self.name);
        json!({"group": GROUP, "resource": "addondeploymentconfigs", "namespace": "default", "name": name})
    }

    /// Creates an AddOnDeploymentConfig, and returns a reference to it.
    async fn settings(&self, suffix: &str, spec: Value) -> Value {
        let name = format!("{}-{suffix}", self.name);
        self.create("namespaces/default/addondeploymentconfigs", "AddOnDeploymentConfig", &name, spec).await;
        self.settings_named(suffix)
    }

    async fn define(&self, defaults: &[Value], mut spec: Value) {
        let supported = |config: &Value| {
            let default = json!({"name": config["name"], "namespace": config["namespace"]});
            json!({"group": config["group"], "resource": config["resource"], "defaultConfig": default})
        };
        spec["supportedConfigs"] = defaults.iter().map(supported).collect();
        self.create("clustermanagementaddons", "ClusterManagementAddOn", self.name, spec).await;
    }

    async fn enable(&self, cluster: &str) {
        let collection = format!("namespaces/{cluster}/managedclusteraddons");
        self.create(&collection, "ManagedClusterAddOn", self.name, json!({})).await;
    }

    fn path(&self) -> String {
        format!("{ADDONS}/clustermanagementaddons/{}", self.name)
    }

    fn on(&self, cluster: &str) -> String {
        format!("{ADDONS}/namespaces/{cluster}/managedclusteraddons/{}", self.name)
    }

    fn work(&self, cluster: &str, suffix: &str) -> String {
        format!("{WORKS}/namespaces/{cluster}/manifestworks/addon-{}-{suffix}", self.name)
    }

    /// Creates a work with the add-on's label, as someone else would, that claims to be for `served`.
    async fn create_foreign_work(&self, cluster: &str, suffix: &str, served: Option<&str>) -> Value {
        let mut labels = json!({"open-cluster-management.io/addon-name": self.name});
        if let Some(served) = served {
            labels["open-cluster-management.io/addon-namespace"] = served.into();
        }
        let work = json!({"apiVersion": "work.open-cluster-management.io/v1", "kind": "ManifestWork",
            "metadata": {"name": format!("addon-{}-{suffix}", self.name), "labels": labels},
            "spec": {"workload": {"manifests": [config_map("app", "theirs")]}}});
        self.hub.create(&format!("{WORKS}/namespaces/{cluster}/manifestworks"), work).await
    }

    /// Waits until the object at `path` has this at the JSON pointer, and returns the object.
    async fn until_field(&self, path: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        eventually(async || {
            let object = self.hub.get(path).await?;
            let found = object.pointer(pointer).unwrap_or(&Value::Null);
            ensure!(*found == expected, "{path} has {found} at {pointer}, not {expected}");
            Ok(object)
        })
        .await
    }

    /// Waits until a condition of the cluster's ManagedClusterAddOn contains this text.
    async fn until_condition(&self, cluster: &str, r#type: &str, expected: &str) {
        eventually(async || {
            let object = self.hub.get(&self.on(cluster)).await?;
            ensure!(
                describe(&object["status"], r#type).contains(expected),
                "no {expected:?} in {}",
                object["status"]
            );
            Ok(())
        })
        .await;
    }

    /// Waits until the condition of the placement at `position` contains this text, for the current spec.
    async fn until_rollout_condition(&self, position: usize, expected: &str) -> Value {
        eventually(async || {
            let mut addon = self.hub.get(&self.path()).await?;
            addon["status"] = addon["status"]["installProgressions"][position].clone();
            let said = condition(&addon, "Progressing");
            ensure!(said.contains(expected), "{} says {said:?}, not {expected:?}", self.name);
            Ok(addon["status"].take())
        })
        .await
    }

    /// Reports as an agent would, with this feedback on the first manifest.
    async fn report(&self, work: &str, applied: bool, feedback: Value) {
        let generation = eventually(async || self.hub.get(work).await).await["metadata"]["generation"].take();
        let conditions = [("Applied", applied), ("Available", true)].map(|(r#type, holds)| {
            let mut condition = new_condition(r#type, if holds { "True" } else { "False" }, "Test");
            condition["observedGeneration"] = generation.clone();
            condition
        });
        let values = feedback.as_object().into_iter().flatten().map(|(name, value)| match value {
            Value::String(_) => json!({"name": name, "fieldValue": {"type": "String", "string": value}}),
            _ => json!({"name": name, "fieldValue": {"type": "Integer", "integer": value}}),
        });
        let manifest =
            json!({"resourceMeta": {"ordinal": 0}, "statusFeedback": {"values": values.collect::<Vec<_>>()}});
        let status = json!({"conditions": conditions, "resourceStatus": {"manifests": [manifest]}});
        self.hub.merge(&format!("{work}/status"), json!({"status": status})).await;
    }

    async fn is_gone(&self, path: &str) {
        eventually(async || -> Result<()> { self.hub.ensure_absent(path).await }).await;
    }
}

/// Like `True Failed: the message`, of any generation.
fn describe(status: &Value, r#type: &str) -> String {
    let found =
        status["conditions"].as_array().into_iter().flatten().find(|condition| condition["type"] == r#type);
    let text = |field| found.and_then(|condition| condition[field].as_str()).unwrap_or_default();
    format!("{} {}: {}", text("status"), text("reason"), text("message"))
}

fn new_condition(r#type: &str, status: &str, reason: &str) -> Value {
    json!({"type": r#type, "status": status, "reason": reason, "message": "",
           "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now())})
}

fn by_placements(placements: &[Value]) -> Value {
    json!({"installStrategy": {"type": "Placements", "placements": placements}})
}

fn variables(pairs: &[(&str, &str)]) -> Value {
    let all: Vec<_> = pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect();
    json!({"customizedVariables": all})
}
