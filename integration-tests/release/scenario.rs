//! The workloads that the release rolls out, and what today's code must then be able to do with them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::ensure;
use serde_json::json;
use tokio::process::Command;
use windrose_sandbox::{ControlPlane, Sandbox};

use super::snapshot::Snapshot;
use super::{list, run, text};
use crate::support::{BINARY, Rest, condition, config_map, eventually};

const ROLLOUTS: &str =
    "/apis/work.open-cluster-management.io/v1alpha1/namespaces/default/manifestworkreplicasets";
const CONFIG_MAPS: &str = "/api/v1/namespaces/default/configmaps";
/// Each work has one such ConfigMap. Its repair shows that the agent has reconciled that work.
const PROBES: &str = "?labelSelector=probe%3Ddrift";
const APPS: [(&str, &str); 3] = [
    ("store", include_str!("apps/store.yaml")),
    ("hooked", include_str!("apps/hooked.yaml")),
    ("split", include_str!("apps/split.yaml")),
];

/// Text so long that two copies do not fit in one work.
pub(super) fn filler() -> String {
    "0123456789".repeat(26_000)
}

/// The steps of the upgrade tests, on one hub and its clusters.
pub(super) struct Scenario<'a> {
    pub sandbox: &'a Sandbox,
    pub clusters: &'a [ControlPlane],
}

impl Scenario<'_> {
    /// Completes every rollout but `gated`, whose second version has reached `cluster1` only.
    pub(super) async fn roll_out_with(&self, release: &Path) {
        for (name, files) in APPS {
            let files = files.replace("${FILLER}", &filler());
            self.cli_with_file(release, &format!("deploy {name} --timeout 3m"), &files).await;
        }
        for version in ["1", "2"] {
            let files = include_str!("apps/rollouts.yaml").replace("${VERSION}", version);
            self.cli_with_file(release, "apply", &files).await;
            self.cli(release, "rollout status tailored --timeout 3m").await;
            self.wait_at_gate().await;
            if version == "1" {
                self.approve_and_finish(release).await;
            }
        }
        eventually(async || {
            let pods = Rest::of(&self.clusters[0]).list("/api/v1/pods?labelSelector=app%3Dgated").await?;
            let replica_sets = "/apis/apps/v1/replicasets?labelSelector=app%3Dgated";
            let replica_sets = Rest::of(&self.clusters[0]).list(replica_sets).await?;
            ensure!(pods.len() == 1 && replica_sets.len() == 1, "the first version of gated is still there");
            Ok(())
        })
        .await;
        assert_eq!(self.gated_images().await, ["gated:2", "gated:1"]);
    }

    pub(super) async fn snapshot(&self) -> Snapshot {
        Snapshot::take(self.sandbox.hub(), self.clusters).await
    }

    /// Returns once the hub has reconciled every rollout, by changing a field that is no part of a revision.
    pub(super) async fn wait_for_hub(&self) {
        let hub = Rest::of(self.sandbox.hub());
        for rollout in hub.list(ROLLOUTS).await.unwrap() {
            let path = format!("{ROLLOUTS}/{}", text(&rollout, "/metadata/name"));
            hub.merge(&path, json!({"spec": {"revisionHistoryLimit": 20}})).await;
            let expected = if path.ends_with("/gated") { "sign-off" } else { "True Complete" };
            self.wait_until_rollout_says(&path, expected).await;
        }
    }

    /// Makes each probe ConfigMap drift. Call this while the agents are stopped.
    pub(super) async fn edit_probes(&self) {
        for cluster in self.clusters.iter().map(Rest::of) {
            for probe in cluster.list(&format!("{CONFIG_MAPS}{PROBES}")).await.unwrap() {
                let path = format!("{CONFIG_MAPS}/{}", text(&probe, "/metadata/name"));
                cluster.merge(&path, json!({"data": {"state": "edited"}})).await;
            }
        }
    }

    /// Returns once the agents have undone [`Self::edit_probes`].
    pub(super) async fn wait_for_agents(&self) {
        for cluster in self.clusters.iter().map(Rest::of) {
            eventually(async || {
                for probe in cluster.list(&format!("{CONFIG_MAPS}{PROBES}")).await? {
                    ensure!(probe["data"]["state"] == "declared", "{} is edited", probe["metadata"]["name"]);
                }
                Ok(())
            })
            .await;
        }
    }

    /// Rolls an app named `later` out, which takes a hub and agents that understand each other.
    pub(super) async fn deploy_another_app(&self, binary: &Path) {
        let files = config_map("later", "1").to_string();
        self.cli_with_file(binary, "deploy later --timeout 3m", &files).await;
    }

    /// Finishes the rollout that the release began, and goes back to a revision that it stored.
    pub(super) async fn continue_rollouts(&self, before: &Snapshot) {
        let today = Path::new(BINARY);
        self.approve_and_finish(today).await;
        assert_eq!(self.gated_images().await, ["gated:2", "gated:2"]);

        self.cli(today, "rollout undo tailored").await;
        self.cli(today, "rollout status tailored --timeout 3m").await;
        let expected = [
            json!({"place": "cluster1/none", "version": "1"}),
            json!({"place": "cluster2/none", "version": "1", "tier": "second", "patched": "yes"}),
        ];
        for (cluster, data) in self.clusters.iter().zip(expected) {
            let live = Rest::of(cluster).get(&format!("{CONFIG_MAPS}/tailored")).await.unwrap();
            assert_eq!(live["data"], data);
        }

        let may_change = |key: &str| match key.split_once(' ') {
            Some(("hub", object)) => ["gated", "tailored", "later"].iter().any(|name| object.contains(name)),
            Some(("cluster2", object)) if object.contains("gated") => true,
            _ => key.contains("later") || key.ends_with("ConfigMap default/tailored"),
        };
        let after = self.snapshot().await;
        before.assert_same(&after, may_change);
        before.assert_same_uids(&after);
        self.merge_split_app().await;
    }

    /// Deploys the app that the release has split, less one object. It becomes one rollout, and the rest stay.
    async fn merge_split_app(&self) {
        let today = Path::new(BINARY);
        let uids = async || {
            let mut uids = BTreeMap::new();
            for cluster in self.clusters {
                for object in list(cluster, "configmaps").await {
                    let name = format!("{} {}", cluster.name(), text(&object, "/metadata/name"));
                    uids.insert(name, object["metadata"]["uid"].clone());
                }
            }
            uids
        };
        let mut expected = uids().await;
        expected.retain(|name, _| !name.ends_with("split-first-probe"));
        let files = APPS[2].1.split_once("---").unwrap().1.replace("${FILLER}", &filler());
        self.cli_with_file(today, "deploy split --timeout 3m", &files).await;
        eventually(async || {
            let rollouts = self.cli(today, "get rollouts -l windrose.dev/app=split -o name").await;
            ensure!(rollouts == "rollout/split\n", "{rollouts}");
            Ok(())
        })
        .await;
        assert_eq!(uids().await, expected);
    }

    async fn approve_and_finish(&self, binary: &Path) {
        self.cli(binary, "rollout approve gated").await;
        self.cli(binary, "rollout status gated --timeout 3m").await;
    }

    async fn wait_at_gate(&self) {
        self.wait_until_rollout_says(&format!("{ROLLOUTS}/gated"), "sign-off").await;
    }

    async fn wait_until_rollout_says(&self, path: &str, expected: &str) {
        let hub = Rest::of(self.sandbox.hub());
        eventually(async || {
            let said = condition(&hub.get(path).await?, "PlacementRolledOut");
            ensure!(said.contains(expected), "{path} says {said:?}, not {expected:?}");
            Ok(())
        })
        .await;
    }

    async fn gated_images(&self) -> Vec<String> {
        let mut images = Vec::new();
        for cluster in self.clusters {
            let found = list(cluster, "deployments --field-selector=metadata.name=gated").await;
            images.push(text(&found[0], "/spec/template/spec/containers/0/image").to_owned());
        }
        images
    }

    /// Runs a client command, and returns what it printed. Spaces separate `args`.
    pub(super) async fn cli(&self, binary: &Path, args: &str) -> String {
        run(Command::new(binary).args(args.split(' ')).envs(self.sandbox.env())).await
    }

    async fn cli_with_file(&self, binary: &Path, args: &str, content: &str) {
        let file = self.sandbox.process_group().scratch().join("manifests.yaml");
        std::fs::write(&file, content).unwrap();
        let mut command = Command::new(binary);
        run(command.args(args.split(' ')).arg("-f").arg(file).envs(self.sandbox.env())).await;
    }
}
