//! The placement service against a real hub. Its pure rules are tested in its own crate.

mod api;
mod faults;
mod limits;
mod scheduling;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;

use anyhow::{Result, ensure};
use futures::StreamExt;
use serde_json::{Value, json};
use windrose_api::cluster::{
    GROUP_INDEX_LABEL, GROUP_NAME_LABEL, PLACEMENT_LABEL, PlacementDecision, membership_hash,
};
use windrose_controller::{Watch, WatchEvent};
use windrose_sandbox::ControlPlane;

use crate::support::{Fleet, WAIT_TIMEOUT, condition, eventually};

const GROUP: &str = "/apis/cluster.open-cluster-management.io";
const V1BETA1: &str = "cluster.open-cluster-management.io/v1beta1";

/// One placement of a fleet.
#[derive(Clone, Copy)]
struct TestPlacement<'a>(&'a Fleet, &'a str);

impl<'a> TestPlacement<'a> {
    async fn new(fleet: &'a Fleet, name: &'a str, spec: Value) -> Self {
        fleet.place(name, spec).await;
        Self(fleet, name)
    }

    async fn get(self) -> Value {
        self.0.hub.get(&self.0.placement(self.1)).await.unwrap()
    }

    async fn edit(self, spec: Value) {
        self.0.hub.merge(&self.0.placement(self.1), json!({"spec": spec})).await;
    }

    async fn decisions(self) -> Result<Vec<Value>> {
        self.0.hub.list(&format!("{}?labelSelector={PLACEMENT_LABEL}%3D{}", decisions(self.0), self.1)).await
    }

    /// Waits until the status is current and its hash matches the PlacementDecisions, and returns the decisions.
    async fn settled(self, check: impl Fn(&[Value]) -> Result<()>) -> Vec<Value> {
        eventually(async || {
            let placement = self.get().await;
            let placement_decisions = self.decisions().await?;
            let misconfigured = condition(&placement, "PlacementMisconfigured");
            ensure!(
                misconfigured.starts_with("False Succeedconfigured"),
                "{} says {misconfigured:?}",
                self.1
            );
            let members = placement_decisions.iter().flat_map(|decision| {
                let label = |key| decision["metadata"]["labels"][key].as_str().unwrap_or_default();
                let index = label(GROUP_INDEX_LABEL).parse().unwrap_or(-1);
                let name = label(GROUP_NAME_LABEL);
                clusters_of(decision).map(move |cluster| (cluster, index, name))
            });
            ensure!(
                placement["status"]["decisionDigest"] == membership_hash(members),
                "the decision hash differs"
            );
            check(&placement_decisions)?;
            Ok(placement_decisions)
        })
        .await
    }

    /// Waits for a selection like `1 2 | 3`: the numbers of the clusters in each PlacementDecision.
    async fn reaches(self, expected: &str) -> Vec<Value> {
        self.settled(|placement_decisions| {
            ensure!(
                outline(placement_decisions) == expected,
                "{} has {:?}, not {expected:?}",
                self.1,
                outline(placement_decisions)
            );
            Ok(())
        })
        .await
    }

    async fn until_condition(self, r#type: &str, expected: &str) {
        eventually(async || {
            let said = condition(&self.get().await, r#type);
            ensure!(said.contains(expected), "{} says {said:?}, not {expected:?}", self.1);
            Ok(())
        })
        .await;
    }

    async fn until_event(self, reason: &str, note: &str) {
        eventually(async || {
            let events =
                self.0.hub.list(&format!("/apis/events.k8s.io/v1/namespaces/{}/events", self.0.name)).await?;
            let is_expected = |event: &Value| {
                event["regarding"]["name"] == self.1
                    && event["reason"] == reason
                    && event["note"].as_str().unwrap().contains(note)
            };
            ensure!(events.iter().any(is_expected), "no {reason} with {note:?}");
            Ok(())
        })
        .await;
    }

    /// Runs `changes`, and fails if the PlacementDecisions ever lack one of `staying`.
    async fn keeps(self, hub: &ControlPlane, staying: &BTreeSet<String>, changes: impl Future<Output = ()>) {
        let watch = Watch::of::<PlacementDecision>(&hub.client().unwrap()).namespace(self.0.name);
        let mut history = pin!(watch.labels(&format!("{PLACEMENT_LABEL}={}", self.1)).into_stream::<Value>());
        let mut placement_decisions = BTreeMap::new();
        while let Some(WatchEvent::Seen(key, decision)) = history.next().await {
            placement_decisions.insert(key, decision);
        }
        changes.await;
        let last = self.decisions().await.unwrap();
        while !placement_decisions.values().eq(&last) {
            match tokio::time::timeout(WAIT_TIMEOUT, history.next()).await.unwrap().unwrap() {
                WatchEvent::Seen(key, decision) => placement_decisions.insert(key, decision),
                WatchEvent::Gone(key) => placement_decisions.remove(&key),
                other => panic!("the history has a gap: {other:?}"),
            };
            let present: BTreeSet<_> =
                placement_decisions.values().flat_map(clusters_of).map(str::to_owned).collect();
            assert_eq!(staying.difference(&present).next(), None, "a cluster is in no PlacementDecision");
        }
    }
}

fn decisions(fleet: &Fleet) -> String {
    format!("{GROUP}/v1beta1/namespaces/{}/placementdecisions", fleet.name)
}

fn cluster_path(fleet: &Fleet, number: usize) -> String {
    format!("{GROUP}/v1/managedclusters/{}", fleet.cluster(number))
}

fn clusters_of(placement_decision: &Value) -> impl Iterator<Item = &str> {
    placement_decision["status"]["decisions"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|decision| decision["clusterName"].as_str().unwrap())
}

fn outline(placement_decisions: &[Value]) -> String {
    let numbers = |decision| {
        clusters_of(decision).filter_map(|cluster| cluster.rsplit('-').next()).collect::<Vec<_>>().join(" ")
    };
    placement_decisions.iter().map(numbers).collect::<Vec<_>>().join(" | ")
}

fn labelled(key: &str, values: &[&str]) -> Value {
    json!({"labelSelector": {"matchExpressions": [{"key": key, "operator": "In", "values": values}]}})
}

fn requiring(selector: &Value) -> Value {
    json!({"predicates": [{"requiredClusterSelector": selector}]})
}

/// Puts the clusters with these numbers into a first group.
fn canaries(numbers: &[&str]) -> Value {
    let group = json!({"groupName": "canary", "groupClusterSelector": labelled("number", numbers)});
    json!({"decisionStrategy": {"groupStrategy": {"decisionGroups": [group]}}})
}
