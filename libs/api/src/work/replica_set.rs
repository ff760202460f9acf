use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    Approval, ClusterValue, Dependency, Failover, GateStatus, ManifestWorkSpec, Override,
    RemovalConfirmation, RemovalStatus, ReplicaSetStrategy, ReplicaSplit, RevisionHistoryEntry, SecretRef,
    Source, SourceStatus, UnrenderedCluster,
};
use crate::condition::Conditions;

/// The finalizer on a replica set. It stays until its works have been deleted.
pub const REPLICA_SET_FINALIZER: &str = "work.open-cluster-management.io/manifest-work-cleanup";
/// On a work: the replica set that it belongs to.
pub const REPLICA_SET_LABEL: &str = "work.open-cluster-management.io/manifestworkreplicaset";
/// On a work: the placement that selected its cluster.
pub const WORK_PLACEMENT_LABEL: &str = "work.open-cluster-management.io/placementname";
/// On a work: the revision that it was made from.
pub const WORK_REVISION_LABEL: &str = "work.open-cluster-management.io/controller-hash";

/// Condition: the placements exist and select clusters.
pub const PLACEMENT_VERIFIED: &str = "PlacementVerified";
/// Condition: every selected cluster that is online runs the current template successfully. Its reason is a
/// [`RolloutPhase`](super::RolloutPhase).
pub const PLACEMENT_ROLLED_OUT: &str = "PlacementRolledOut";
/// Condition: every work with the current template is available and settled.
pub const MANIFESTWORK_APPLIED: &str = "ManifestworkApplied";

/// What to run, and where.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "work.open-cluster-management.io",
    version = "v1alpha1",
    kind = "ManifestWorkReplicaSet",
    doc = "Keeps one ManifestWork on each cluster that its placements select, and rolls changes out.",
    namespaced,
    status = "ReplicaSetStatus",
    shortname = "mwrs",
    printcolumn(
        name = "Placement",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="PlacementVerified")].reason"#
    ),
    printcolumn(
        name = "Found",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="PlacementVerified")].status"#
    ),
    printcolumn(
        name = "ManifestWorks",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="ManifestworkApplied")].reason"#
    ),
    printcolumn(
        name = "Applied",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="ManifestworkApplied")].status"#
    ),
    printcolumn(
        name = "Rollout",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="PlacementRolledOut")].reason"#
    ),
    printcolumn(
        name = "Degraded",
        type_ = "string",
        json_path = r#".status.conditions[?(@.type=="Degraded")].status"#
    )
)]
#[serde(rename_all = "camelCase")]
pub struct ManifestWorkReplicaSetSpec {
    /// The spec of each cluster's ManifestWork.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest_work_template: Option<ManifestWorkSpec>,
    /// Where the hub fetches the template's manifests. Each new commit that changes them is then a revision.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<Source>,
    /// Placements in this namespace. A cluster that several select follows the first of them.
    #[schemars(length(min = 1))]
    pub placement_refs: Vec<PlacementRef>,
    /// Background lets the replica set go once its works are marked for deletion. Foreground keeps
    /// it until they are gone.
    #[serde(default)]
    pub cascade_deletion_policy: CascadeDeletionPolicy,
    /// Patches to the manifests for some of the clusters, applied in this order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub overrides: Vec<Override>,
    /// Values from each cluster that replace {{values.NAME}} in the strings of the template, after the overrides.
    /// With none declared, all text stays as it is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub cluster_values: Vec<ClusterValue>,
    /// Secrets in this namespace that each cluster gets a copy of. A change to one rolls out by the strategy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub secret_refs: Vec<SecretRef>,
    /// Divides a number of replicas among the selected clusters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica_split: Option<ReplicaSplit>,
    /// A cluster gets a change only once it runs the latest revision of each of these successfully.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub depends_on: Vec<Dependency>,
    /// Limits the removal of works from clusters that are no longer selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failover: Option<Failover>,
    /// Lets a removal go ahead that would be blocked, unless failover.maxRemovals blocks it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirm_removal: Option<RemovalConfirmation>,
    /// How many revisions to keep beside currentRevision and updateRevision. Absent means 10.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 100))]
    pub revision_history_limit: Option<i32>,
    /// While true, no cluster is started and none loses its work. An abort still takes effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    /// Aborts the rollout of this revision, as named in status.updateRevision, and of no other.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub abort_revision: Option<String>,
    /// While the spec is at this revision, the clusters that ran it before run its rollback hooks, and not
    /// those of an upgrade. An undo sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollback_revision: Option<String>,
    /// Raise this to retry the revision. That resets its failures and rollout gates, and lifts an automatic abort.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub retry: Option<i64>,
    /// Each entry approves one rollout gate for one revision. Adding one needs the verb approve on the replica set.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["revision", "gate"]))]
    pub approvals: Vec<Approval>,
}

impl ManifestWorkReplicaSetSpec {
    /// The fields that decide what the clusters run. A revision holds them, an undo restores them, and admission
    /// checks the permissions of whoever changes them.
    pub const REVISION_FIELDS: [&str; 5] =
        ["manifestWorkTemplate", "overrides", "clusterValues", "secretRefs", "replicaSplit"];

    /// Whether two specs, as JSON, agree in the [`Self::REVISION_FIELDS`].
    pub fn is_same_revision(old: &serde_json::Value, new: &serde_json::Value) -> bool {
        Self::REVISION_FIELDS.iter().all(|field| old[field] == new[field])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlacementRef {
    /// The name of the Placement.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The strategy by which the placement's clusters get a new template.
    #[serde(default)]
    #[schemars(extend("default" = {"type": "All", "all": {"progressDeadline": "None"}}))]
    pub rollout_strategy: ReplicaSetStrategy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CascadeDeletionPolicy {
    #[default]
    Background,
    Foreground,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeliveryMode {
    #[default]
    ManifestWorks,
    Direct,
}

/// How far the rollout has come.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplicaSetStatus {
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Counts over all placements.
    pub summary: Option<ReplicaSetSummary>,
    /// Counts for each placement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub placement_summary: Vec<PlacementSummary>,
    /// Whether each cluster has a ManifestWork, or gets its work directly from the broker. It is chosen
    /// by the hub's work driver when the replica set is new, and never changes.
    pub delivery: Option<DeliveryMode>,
    /// The step that the rollout is in. It is recorded before any cluster is started.
    pub rollout: Option<RolloutStep>,
    /// The last good revision: the latest that was rolled out to the end.
    pub current_revision: Option<String>,
    /// When the rollout of updateRevision last became complete, if it no longer is.
    pub completed_time: Option<Time>,
    /// The revision of the spec.
    pub update_revision: Option<String>,
    /// The revisions that can be gone back to, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<RevisionHistoryEntry>,
    /// When the failures began that will lead to an automatic abort.
    pub failing_since: Option<Time>,
    /// When the rollout of updateRevision was aborted.
    pub aborted_time: Option<Time>,
    /// The failure that aborted the rollout. Absent if spec.abortRevision did.
    pub abort_cause: Option<String>,
    /// The value of spec.retry that has been acted on.
    pub observed_retry: Option<i64>,
    /// The rollout gates that updateRevision has passed, and those that it waits at.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gates: Vec<GateStatus>,
    /// The outcome of the last fetch of spec.source.
    pub source: Option<SourceStatus>,
    /// The recent and the blocked removals.
    pub removal: Option<RemovalStatus>,
    /// The clusters whose old copy was recently released for removal, under failover.keepUntilReplaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replaced: Vec<ReplacedCluster>,
    /// The first 100 clusters for which no work can be rendered. They keep the work that they have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unrendered: Vec<UnrenderedCluster>,
}

/// Counts of a replica set's works.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicaSetSummary {
    /// Clusters that should have a work.
    pub desired_total: i64,
    /// Works that carry the current template.
    pub total: i64,
    /// Of total, the works whose cluster has reported on that template.
    pub updated: i64,
    /// Of total, the works that are Applied.
    pub applied: i64,
    /// Of total, the works that are Available.
    pub available: i64,
    /// Of total, the works that are Progressing.
    pub progressing: i64,
    /// Of total, the works that are Degraded.
    pub degraded: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlacementSummary {
    /// The name of the Placement.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The number of decision groups and of clusters that have the template, as text.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub available_decision_groups: String,
    /// Counts over the placement's clusters.
    #[serde(default)]
    pub summary: ReplicaSetSummary,
}

/// The clusters that the rollout of one revision has started, and those on which it has failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutStep {
    /// A hash of the template that is being rolled out.
    pub revision: String,
    /// The clusters that a progressive strategy has started and that still occupy a concurrency slot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub in_flight: Vec<StartedCluster>,
    /// The clusters on which this revision failed under a progressive strategy. A cluster stays here when it stops
    /// reporting or leaves its placement, until it recovers or the template changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed: Vec<FailedCluster>,
}

/// A cluster that occupies a concurrency slot of the rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StartedCluster {
    /// The cluster's name.
    pub cluster: String,
    /// The cluster's start time.
    pub since: Time,
}

/// A cluster whose old copy was released for removal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplacedCluster {
    /// The cluster's name.
    pub cluster: String,
    /// When its copy was released.
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedCluster {
    /// The cluster's name.
    pub cluster: String,
    /// The placement whose maxFailures it counts against.
    pub placement: String,
    /// The position of its decision group when it failed.
    pub group_index: i32,
    /// Whether that group is mandatory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mandatory: bool,
    /// The resourceVersion of its work when it failed. Only a later report counts as recovery.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub work_version: String,
    /// The object that failed, and why.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cause: String,
}
