//! What a cluster's work may depend on.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use windrose_api::cluster::{
    BUNDLES_FEATURE, CLUSTER_JOINED, Claim, ClusterVersion, Connectivity, KEEPS_DATA_FEATURE, TEAMS_FEATURE,
    Taint,
};
use windrose_api::condition::Conditions;

/// The parts of a ManagedCluster that decide what its works contain, and whether it gets any.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "RawCluster")]
pub struct ClusterFacts {
    labels: Pairs,
    claims: Pairs,
    allocatable: Pairs,
    /// As its agent has reported it, like `v1.34.2-eks-1a2b3c`.
    pub(crate) kubernetes_version: Option<Box<str>>,
    /// The cluster is being deleted.
    pub terminating: bool,
    /// The cluster keeps its workloads when it is removed from the hub.
    pub is_released: bool,
    /// Deleting the cluster deletes its workloads.
    pub removes_workloads: bool,
    pub connectivity: Connectivity,
    /// Its agent says that it leaves data in place when a work goes.
    pub keeps_data: bool,
    /// Its agent says that it keeps a team's works within their grant.
    pub supports_teams: bool,
    pub bundle_support: BundleSupport,
}

/// Whether a cluster's agent can open bundles.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum BundleSupport {
    /// No agent has reported yet.
    #[default]
    Unknown,
    Unsupported,
    /// The agent's public key.
    Key(Box<str>),
}

impl BundleSupport {
    pub(crate) const NOT_REPORTED: &str = "its agent has not reported to the hub yet";
    pub(crate) const INVALID_KEY: &str = "its status.agentPublicKey is no key";
}

/// Keys and values. There are too few to be worth a map.
type Pairs = Box<[(Box<str>, Box<str>)]>;

impl ClusterFacts {
    pub fn label(&self, key: &str) -> Option<&str> {
        find(&self.labels, key)
    }

    pub(crate) fn claim(&self, name: &str) -> Option<&str> {
        find(&self.claims, name)
    }

    pub(crate) fn allocatable(&self, resource: &str) -> Option<&str> {
        find(&self.allocatable, resource)
    }
}

fn find<'a>(pairs: &'a Pairs, key: &str) -> Option<&'a str> {
    pairs.iter().find(|(name, _)| **name == *key).map(|(_, value)| &**value)
}

#[derive(Deserialize)]
struct RawCluster {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    taints: Vec<Taint>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: BTreeMap<Box<str>, Box<str>>,
    annotations: Annotations,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "windrose.dev/released")]
    released: Option<IgnoredAny>,
    #[serde(rename = "windrose.dev/remove-workloads")]
    remove_workloads: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    agent_features: Vec<String>,
    agent_public_key: Option<Box<str>>,
    conditions: Conditions,
    cluster_claims: Vec<Claim>,
    allocatable: BTreeMap<Box<str>, Value>,
    version: Option<ClusterVersion>,
}

impl From<RawCluster> for ClusterFacts {
    fn from(RawCluster { metadata, spec, status }: RawCluster) -> Self {
        let text = |amount: Value| amount.as_str().map_or_else(|| amount.to_string().into(), Box::from);
        let has_feature = |name| status.agent_features.iter().any(|feature| feature == name);
        let bundle_support = match status.agent_public_key {
            Some(key) if has_feature(BUNDLES_FEATURE) => BundleSupport::Key(key),
            _ if status.conditions.is_true(CLUSTER_JOINED) => BundleSupport::Unsupported,
            _ => BundleSupport::Unknown,
        };
        Self {
            bundle_support,
            terminating: metadata.deletion_timestamp.is_some(),
            is_released: metadata.annotations.released.is_some(),
            removes_workloads: metadata.annotations.remove_workloads.is_some_and(|value| value == "true"),
            connectivity: Connectivity::of(&spec.taints, &status.conditions),
            keeps_data: has_feature(KEEPS_DATA_FEATURE),
            supports_teams: has_feature(TEAMS_FEATURE),
            kubernetes_version: status.version.map(|version| version.kubernetes.into()),
            labels: metadata.labels.into_iter().collect(),
            claims: status
                .cluster_claims
                .into_iter()
                .map(|claim| (claim.name.into(), claim.value.into()))
                .collect(),
            allocatable: status.allocatable.into_iter().map(|(name, amount)| (name, text(amount))).collect(),
        }
    }
}
