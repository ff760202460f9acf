//! The clusters that a placement with `numberOfClusters` has chosen, kept in an annotation. A restore from a backup
//! drops every status, and the placement would then choose other clusters than those that run its workloads.

use jiff::{SignedDuration, Timestamp};
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};

use crate::cluster::ClusterName;

/// The clusters, cluster sets and bindings of a backup are all back within this time.
const RESTORE_TIME: SignedDuration = SignedDuration::from_mins(10);
/// An object's annotations hold 256 KiB together.
const MAX_CLUSTERS: usize = 1000;

/// The clusters that a placement has chosen, as its annotation stores them in JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SelectionCheckpoint {
    /// The uid of the placement that chose the clusters.
    uid: String,
    /// Sorted by name.
    pub clusters: Vec<ClusterName>,
}

impl SelectionCheckpoint {
    pub(crate) const ANNOTATION: &str = "windrose.dev/checkpoint";

    pub(crate) fn new(uid: &str, clusters: Vec<ClusterName>) -> Option<Self> {
        (clusters.len() <= MAX_CLUSTERS).then(|| Self { uid: uid.to_owned(), clusters })
    }

    pub(crate) fn read(metadata: &ObjectMeta) -> Option<Self> {
        serde_json::from_str(metadata.annotations.as_ref()?.get(Self::ANNOTATION)?).ok()
    }

    /// Whether the placement with this uid and creation time has just been restored with this checkpoint.
    pub(crate) fn is_restoring(&self, uid: &str, created: Timestamp, now: Timestamp) -> bool {
        self.uid != uid && now.duration_since(created) < RESTORE_TIME
    }
}
