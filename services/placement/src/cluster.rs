//! What scheduling needs to know of the clusters.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use smol_str::SmolStr;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::{
    AddOnPlacementScore, CLUSTER_ACCEPTED, CLUSTER_AVAILABLE, CLUSTER_JOINED, Claim, OrphanedWork, Taint,
};
use windrose_telemetry::TraceParent;

use crate::pairs::PackedMap;

/// A ManagedCluster's name, held in place if it has up to 23 bytes. A reconcile copies, hashes and compares every
/// cluster's name several times, and would otherwise spend most of its time following pointers to them.
pub(crate) type ClusterName = SmolStr;

/// The fields of a ManagedCluster that scheduling reads.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct Cluster {
    pub name: ClusterName,
    pub labels: PackedMap,
    pub claims: PackedMap,
    pub taints: Vec<Taint>,
    /// Allocatable cores, if the cluster reports its capacity too.
    pub cpu: Option<f64>,
    /// Allocatable bytes, if the cluster reports its capacity too.
    pub memory: Option<f64>,
    pub terminating: bool,
    /// The cluster has asked to join, and the hub has never accepted it.
    pub never_accepted: bool,
    /// The works that the cluster still runs, and that the hub no longer has.
    pub orphans: Vec<String>,
    /// The trace of the last RPC that changed the cluster.
    pub trace_parent: Option<TraceParent>,
    /// CEL may read any field. Text is the smallest form of them all, and is parsed only for CEL.
    /// `None` for a cluster that cannot be read.
    pub document: Option<Arc<str>>,
    pub scores: ScoresByName,
    /// Changes whenever another field does, to a number that the cache has not used before.
    pub revision: u64,
}

impl Cluster {
    /// Whether a placement that uses the cluster's cluster set may consider the cluster.
    pub(crate) fn is_candidate(&self) -> bool {
        !self.terminating && !self.never_accepted
    }
}

/// A cluster's AddOnPlacementScores, by name.
pub(crate) type ScoresByName = BTreeMap<Arc<str>, Arc<AddOnScores>>;

/// One AddOnPlacementScore.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "AddOnPlacementScore")]
pub(crate) struct AddOnScores {
    pub items: Vec<(String, i64)>,
    pub valid_until: Option<Timestamp>,
}

/// Every cluster, contiguous in memory and sorted by name. Reading them takes most of a reconcile's time.
///
/// A clone is a snapshot that costs nothing until the next change.
#[derive(Clone, Debug, Default)]
pub(crate) struct Clusters(Arc<Vec<Cluster>>);

impl Clusters {
    pub(crate) fn named(&self, name: &str) -> Option<&Cluster> {
        self.get(self.position(name).ok()?)
    }

    /// Stores the cluster, or with `None` forgets it.
    pub(crate) fn set(&mut self, name: &str, cluster: Option<Cluster>) {
        let position = self.position(name);
        let all = Arc::make_mut(&mut self.0);
        match (position, cluster) {
            (Ok(at), Some(cluster)) => all[at] = cluster,
            (Ok(at), None) => drop(all.remove(at)),
            (Err(at), Some(cluster)) => all.insert(at, cluster),
            (Err(_), None) => {}
        }
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.binary_search_by(|cluster| cluster.name.as_str().cmp(name))
    }
}

impl Deref for Clusters {
    type Target = [Cluster];

    fn deref(&self) -> &[Cluster] {
        &self.0
    }
}

impl From<Vec<Cluster>> for Clusters {
    fn from(mut clusters: Vec<Cluster>) -> Self {
        clusters.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Self(Arc::new(clusters))
    }
}

impl From<AddOnPlacementScore> for AddOnScores {
    fn from(AddOnPlacementScore { status, .. }: AddOnPlacementScore) -> Self {
        let status = status.unwrap_or_default();
        Self {
            items: status.scores.into_iter().map(|score| (score.name, score.value.into())).collect(),
            valid_until: status.valid_until.map(|time| time.0),
        }
    }
}

impl TryFrom<Value> for Cluster {
    type Error = serde_json::Error;

    fn try_from(mut object: Value) -> Result<Self, Self::Error> {
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
            metadata.remove("resourceVersion");
        }
        let allocatable = |resource| {
            let status = &object["status"];
            status["capacity"].get(resource).and(quantity(&status["allocatable"][resource]))
        };
        let claims = deserialize_or_default::<Vec<Claim>>(&object["status"]["clusterClaims"])?;
        let claims: BTreeMap<_, _> = claims.into_iter().map(|claim| (claim.name, claim.value)).collect();
        let orphans = deserialize_or_default::<Vec<OrphanedWork>>(&object["status"]["orphanedWorks"])?;
        let stamp = object["metadata"]["annotations"][TRACE_ANNOTATION].as_str();
        let stamp = stamp.zip(object["metadata"]["generation"].as_i64());
        Ok(Self {
            name: deserialize_or_default::<String>(&object["metadata"]["name"])?.into(),
            labels: deserialize_or_default::<BTreeMap<_, _>>(&object["metadata"]["labels"])?.into(),
            claims: claims.into(),
            taints: deserialize_or_default(&object["spec"]["taints"])?,
            orphans: orphans.into_iter().map(|orphan| orphan.name).collect(),
            cpu: allocatable("cpu"),
            memory: allocatable("memory"),
            terminating: !object["metadata"]["deletionTimestamp"].is_null(),
            never_accepted: !was_accepted(&object),
            trace_parent: stamp.and_then(|(stamp, generation)| TraceParent::from_stamp(stamp, generation)),
            document: Some(object.to_string().into()),
            ..Self::default()
        })
    }
}

/// A cluster that is no longer accepted still shows that it was: only an accepted agent can report.
fn was_accepted(cluster: &Value) -> bool {
    let shows_acceptance = |condition: &Value| match condition["type"].as_str() {
        Some(CLUSTER_ACCEPTED | CLUSTER_JOINED | CLUSTER_AVAILABLE) => condition["status"] == "True",
        _ => false,
    };
    cluster["spec"]["hubAcceptsClient"] == true
        || cluster["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(shows_acceptance))
}

fn deserialize_or_default<T: DeserializeOwned + Default>(value: &Value) -> serde_json::Result<T> {
    Option::deserialize(value).map(Option::unwrap_or_default)
}

/// The approximate value of a Kubernetes quantity such as 500m or 16Gi.
fn quantity(value: &Value) -> Option<f64> {
    let Some(text) = value.as_str() else { return value.as_f64() };
    windrose_expr::cel::ParsedQuantity::parse(text).map(|quantity| quantity.nanos() as f64 / 1e9)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_are_read_in_every_notation() {
        for (text, expected) in [
            (json!(4), Some(4.0)),
            (json!("4"), Some(4.0)),
            (json!("1500m"), Some(1.5)),
            (json!("1.5Ki"), Some(1536.0)),
            (json!("2G"), Some(2e9)),
            (json!("2E"), Some(2e18)),
            (json!("2e3"), Some(2000.0)),
            (json!("1e999"), None),
            (json!("4 cores"), None),
            (json!("NaN"), None),
            (json!(null), None),
        ] {
            assert_eq!(quantity(&text), expected, "{text}");
        }
    }

    #[test]
    fn bookkeeping_is_no_change() {
        let read = |metadata| serde_json::from_value::<Cluster>(json!({"metadata": metadata})).unwrap();
        assert_eq!(
            read(json!({"name": "a"})),
            read(json!({"name": "a", "resourceVersion": "7", "managedFields": []}))
        );
    }
}
