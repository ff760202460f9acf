use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::condition::Conditions;

/// Condition: true once every stage of the installation is done. Until then it names the stage, and what that waits
/// for.
pub const APPLIED: &str = "Applied";
/// Condition of a hub: some Deployment is rolling out.
pub const PROGRESSING: &str = "Progressing";
/// Condition of an agent: each of its components has a pod up.
pub const AVAILABLE: &str = "Available";
pub const HUB_CONNECTION_DEGRADED: &str = "HubConnectionDegraded";
/// On a ClusterManager, any value but `false` acts like the operator's `--skip-remove-crds`, for that hub alone.
pub const SKIP_REMOVE_CRDS_ANNOTATION: &str = "windrose.dev/skip-remove-crds";
/// `true` on a ClusterManager lets its removal delete the hub's works, and so what they have deployed.
pub const REMOVE_WORKLOADS_ANNOTATION: &str = "windrose.dev/remove-workloads";

/// How far the installation has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstallationStatus {
    /// The metadata.generation that the operator last worked on.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub observed_generation: i64,
    /// What is known about the installation.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The generation of each Deployment after the last complete reconcile.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub generations: Vec<DeploymentGeneration>,
    /// What the last complete reconcile installed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub related_resources: Vec<RelatedResource>,
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

impl InstallationStatus {
    /// What a hub of this generation still waits for, if anything.
    pub fn hub_waits_for(&self, generation: i64) -> Option<&str> {
        match [APPLIED, PROGRESSING].map(|condition_type| self.conditions.current(condition_type, generation))
        {
            [Some(applied), _] if !applied.is_true() => Some(&applied.message),
            [Some(_), Some(progressing)] => progressing.is_true().then_some(progressing.message.as_str()),
            _ => Some("The operator has not reported on this generation yet"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct RelatedResource {
    /// The API group.
    pub group: String,
    /// The API version.
    pub version: String,
    /// The kind's plural, in lower case.
    pub resource: String,
    /// The namespace, if the kind has one.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeploymentGeneration {
    #[serde(flatten)]
    pub object: RelatedResource,
    /// Its metadata.generation.
    pub last_generation: i64,
}
