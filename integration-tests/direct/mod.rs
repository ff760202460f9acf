//! Direct delivery: replica sets that have no ManifestWorks, from the gateway to two real clusters.
//!
//! A sandbox is slow to start, so each driver runs all its cases in order in one sandbox.

mod endings;
mod rendered;
mod rollout;
mod store;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windrose_api::work::WorkDriver;
use windrose_sandbox::{Options, Sandbox};

use crate::support::{BINARY, Cli, Rest, condition, config_map, deployment, eventually};
use crate::{bundles, teams};

const REPLICA_SETS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";
const WORKS: &str = "/apis/work.open-cluster-management.io/v1/manifestworks";
const REVISIONS: &str = "/api/v1/namespaces/windrose-system-revisions/secrets";
const CONFIG_MAPS: &str = "/api/v1/namespaces/windrose-system/configmaps";

#[tokio::test]
async fn a_rollout_lives_its_whole_life_through_the_broker() {
    let stage = DirectFixture::start(WorkDriver::Broker).await;
    rollout::passes_its_gates_fails_and_goes_back(&stage).await;
    tokio::join!(
        Box::pin(teams::grants::a_grant_is_widened_and_withdrawn(&stage.sandbox)),
        Box::pin(teams::secrets::a_value_is_stored_and_shown_only_as_a_secret(&stage.sandbox)),
        crate::broker::a_join_token_works_for_its_own_name(&stage.sandbox),
    );
    tokio::join!(
        Box::pin(bundles::run_under_direct_delivery(&stage.sandbox)),
        Box::pin(crate::source::variants::each_cluster_gets_its_own_variant(&stage.sandbox)),
    );
    bundles::losses::a_damaged_bundle_prunes_nothing_and_a_deploy_repairs_it(&stage.sandbox).await;
    bundles::losses::an_agent_with_a_new_key_opens_a_paused_app(&stage.sandbox).await;
    store::a_replica_set_keeps_its_delivery_when_the_driver_changes(&stage).await;
    store::a_shard_that_is_lost_or_unreadable_deletes_nothing(&stage).await;
    endings::a_cluster_leaves_the_selection_and_returns(&stage).await;
    endings::a_deletion_waits_for_an_agent_that_is_away(&stage).await;
    endings::a_replica_set_that_is_deleted_with_its_crd_and_restored_deletes_nothing(&stage).await;
    endings::a_removed_cluster_keeps_or_loses_its_workloads(&stage).await;
}

#[tokio::test]
async fn a_rollout_lives_through_the_servers_that_the_hub_dials() {
    let stage = DirectFixture::start(WorkDriver::Mqtt).await;
    rollout::passes_its_gates_fails_and_goes_back(&stage).await;
    bundles::run_under_direct_delivery(&stage.sandbox).await;
    endings::a_cluster_leaves_the_selection_and_returns(&stage).await;
    endings::a_deletion_waits_for_an_agent_that_is_away(&stage).await;
    rendered::it_delivers_through_mosquitto(&stage).await;
    rendered::it_delivers_through_a_grpc_server(&stage).await;
}

/// A sandbox with direct delivery. The placement `fleet` selects both clusters, with `cluster1` as its canary.
struct DirectFixture {
    sandbox: Sandbox,
    hub: Rest,
}

impl DirectFixture {
    async fn start(work_driver: WorkDriver) -> Self {
        let options = Options { clusters: 2, work_driver, source: true, ..Options::new(BINARY) };
        let sandbox = Sandbox::start(&options, |_| {}).await.unwrap();
        let stage = Self { hub: Rest::of(sandbox.hub()), sandbox };
        stage.label("cluster1", "canary=yes").await;
        let selector = |expression: Value| json!({"labelSelector": {"matchExpressions": [expression]}});
        let [canary, inside] = [("canary", "Exists"), ("out", "DoesNotExist")]
            .map(|(key, operator)| selector(json!({"key": key, "operator": operator})));
        let canary = json!({"groupName": "canary", "groupClusterSelector": canary});
        let unreachable =
            json!({"key": "cluster.open-cluster-management.io/unreachable", "operator": "Exists"});
        let placement = json!({
            "apiVersion": "cluster.open-cluster-management.io/v1beta1", "kind": "Placement",
            "metadata": {"name": "fleet"},
            "spec": {
                "predicates": [{"requiredClusterSelector": inside}],
                "decisionStrategy": {"groupStrategy": {"decisionGroups": [canary]}},
                "tolerations": [unreachable],
            },
        });
        stage.cli().run("apply -f -", &placement.to_string()).await.unwrap();
        stage
    }

    fn cli(&self) -> Cli<'_> {
        Cli(&self.sandbox)
    }

    async fn label(&self, cluster: &str, label: &str) {
        self.sandbox.hub().kubectl(["label", "managedcluster", cluster, label]).await.unwrap();
    }

    /// Returns what the command prints.
    async fn apply(&self, replica_set: &Value) -> String {
        self.cli().run("apply -f -", &replica_set.to_string()).await.unwrap()
    }

    /// Applies a replica set of one ConfigMap, and waits until both clusters have the ConfigMap.
    async fn roll_out(&self, name: &str, value: &str) {
        self.apply(&replica_set(name, &[config_map(name, value)])).await;
        self.cli().ok(&format!("rollout status {name} --timeout 3m")).await;
        self.until_values(name, [value, value]).await;
    }

    /// Waits until the replica set's `PlacementRolledOut` contains this text.
    async fn until_rolled_out_contains(&self, name: &str, expected: &str) {
        eventually(async || {
            let said =
                condition(&self.hub.get(&format!("{REPLICA_SETS}/{name}")).await?, "PlacementRolledOut");
            ensure!(said.contains(expected), "{name} says {said:?}, not {expected:?}");
            Ok(())
        })
        .await;
    }

    /// The ConfigMap of this name on each cluster, or null.
    async fn objects(&self, name: &str) -> Result<Vec<Value>> {
        let path = format!("/api/v1/namespaces/default/configmaps?fieldSelector=metadata.name%3D{name}");
        let mut found = Vec::new();
        for cluster in self.sandbox.clusters() {
            found.push(Rest::of(cluster).list(&path).await?.pop().unwrap_or_default());
        }
        Ok(found)
    }

    async fn uids(&self, name: &str) -> Vec<Value> {
        self.objects(name).await.unwrap().iter().map(|object| object["metadata"]["uid"].clone()).collect()
    }

    /// Waits until each cluster's ConfigMap has this value, where an empty one means that there is none.
    async fn until_values(&self, name: &str, expected: [&str; 2]) {
        eventually(async || {
            let objects = self.objects(name).await?;
            let values: Vec<_> =
                objects.iter().map(|object| object["data"]["value"].as_str().unwrap_or_default()).collect();
            ensure!(values == expected, "{name} is {values:?}, not {expected:?}");
            Ok(())
        })
        .await;
    }

    /// The replica set's shards of one kind, or of every kind if `kind` is empty.
    async fn shards(&self, replica_set: &str, kind: &str) -> Result<Vec<Value>> {
        let mut shards = self.hub.list(&format!("{CONFIG_MAPS}?labelSelector=windrose.dev%2Fpage")).await?;
        shards.extend(self.hub.list(&format!("{REVISIONS}?labelSelector=windrose.dev%2Fpage")).await?);
        shards.retain(|shard| {
            shard["metadata"]["annotations"]["windrose.dev/replica-set"] == format!("default/{replica_set}")
                && (kind.is_empty() || shard["metadata"]["labels"]["windrose.dev/page"] == kind)
        });
        Ok(shards)
    }

    async fn has_shards(&self, replica_set: &str, kind: &str, count: usize) {
        eventually(async || {
            let shards = self.shards(replica_set, kind).await?;
            ensure!(
                shards.len() == count,
                "{replica_set} does not have {count} shards of the kind {kind:?}: {shards:#?}"
            );
            Ok(())
        })
        .await;
    }
}

fn replica_set(name: &str, manifests: &[Value]) -> Value {
    json!({
        "apiVersion": "work.open-cluster-management.io/v1alpha1", "kind": "ManifestWorkReplicaSet",
        "metadata": {"name": name},
        "spec": {
            "placementRefs": [{"name": "fleet"}],
            "manifestWorkTemplate": {"workload": {"manifests": manifests}},
        },
    })
}

/// A replica set that rolls out group by group, with a value for each cluster. Its rollout gate reads feedback and
/// needs approval.
fn shop(version: &str, image: &str) -> Value {
    let manifests =
        [config_map("shop", &format!("{version} on {{{{values.cluster}}}}")), deployment("shop", image)];
    let mut replica_set = replica_set("shop", &manifests);
    let gate = json!({"name": "sign-off", "after": {"groupName": "canary"}, "approval": true,
                      "check": "size(clusters) == 1 && clusters[0].feedback.ReadyReplicas == 1"});
    replica_set["spec"]["placementRefs"][0]["rolloutStrategy"] =
        json!({"type": "ProgressivePerGroup", "gates": [gate]});
    replica_set["spec"]["clusterValues"] = json!([{"name": "cluster", "from": "Name"}]);
    replica_set["spec"]["manifestWorkTemplate"]["manifestConfigs"] = json!([{
        "resourceIdentifier":
            {"group": "apps", "resource": "deployments", "namespace": "default", "name": "shop"},
        "feedbackRules": [{"type": "WellKnownStatus"}],
    }]);
    replica_set
}
