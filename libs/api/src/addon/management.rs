use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{AddOnConfig, ConfigKind, ConfigName, ConfigVersion};
use crate::condition::Conditions;
use crate::work::{
    AMOUNT_PATTERN, Approval, GateStatus, RemovalConfirmation, RemovalStatus, RolloutGateSpec, RolloutStep,
    RolloutStrategy,
};

/// The name that `v1beta1` gives to the default of a kind that has none. It never names a config.
pub const NO_DEFAULT_CONFIG: &str = "__reserved_no_default__";

/// On a ClusterManagementAddOn: any value but [`MANAGED_LIFECYCLE`] leaves the add-on wholly to its own manager.
pub const LIFECYCLE_ANNOTATION: &str = "addon.open-cluster-management.io/lifecycle";
pub const MANAGED_LIFECYCLE: &str = "addon-manager";

/// Condition of a ClusterManagementAddOn, present only while true: no cluster may start, whatever its placement.
pub const ROLLOUT_SUSPENDED: &str = "RolloutSuspended";

/// How the add-on is configured, and where it is installed.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "addon.open-cluster-management.io",
    version = "v1alpha1",
    kind = "ClusterManagementAddOn",
    doc = "An add-on of the fleet. Each cluster that runs it has a ManagedClusterAddOn of the same name.",
    status = "ClusterManagementAddOnStatus",
    shortname = "cma",
    shortname = "cmas",
    printcolumn(name = "Display Name", type_ = "string", json_path = ".spec.addOnMeta.displayName"),
    printcolumn(name = "CRD Name", type_ = "string", json_path = ".spec.addOnConfiguration.crdName")
)]
#[serde(rename_all = "camelCase")]
pub struct ClusterManagementAddOnSpec {
    #[serde(flatten)]
    pub install: CommonAddOnSpec,
    /// The kinds of config that the add-on takes, each with its default. Listing addontemplates
    /// makes it a template add-on, which the hub renders itself.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["group", "resource"]))]
    pub supported_configs: Vec<SupportedConfig>,
    /// Kept for compatibility. It has no effect.
    pub add_on_configuration: Option<ConfigCoordinates>,
}

/// The part of the spec that both versions share.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommonAddOnSpec {
    /// The add-on's display name and description.
    pub add_on_meta: Option<AddOnMeta>,
    /// Which clusters get the add-on.
    #[serde(default)]
    pub install_strategy: InstallStrategy,
    /// Add-ons that must be Available on a cluster before this one is first configured there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "set"))]
    pub depends_on: Vec<String>,
    /// While true, no cluster gets new configs and no deselected cluster loses the add-on.
    pub paused: Option<bool>,
    /// Approvals of rollout gates, each for one revision of a placement's configs. Adding one needs the verb approve.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["revision", "gate"]))]
    pub approvals: Vec<Approval>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AddOnMeta {
    /// A name to show.
    pub display_name: Option<String>,
    /// What the add-on does.
    pub description: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigCoordinates {
    /// The name of a CustomResourceDefinition.
    pub crd_name: Option<String>,
    /// The name of one of its objects.
    pub cr_name: Option<String>,
    /// The generation of that object.
    pub last_observed_generation: Option<i64>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SupportedConfig {
    #[serde(flatten)]
    pub kind: ConfigKind,
    /// The config of this kind for clusters that are given no other.
    pub default_config: Option<ConfigName>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstallStrategy {
    /// Manual leaves ManagedClusterAddOns to you. Placements creates one for each selected cluster,
    /// and deletes all others.
    #[serde(default)]
    pub r#type: InstallType,
    /// A cluster that several select follows the last of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["namespace", "name"]))]
    pub placements: Vec<InstallPlacement>,
    /// How many clusters may lose the add-on in one go, as a count or a percentage. Absent, a removal is
    /// blocked if it leaves no cluster, or takes more than a quarter of them and more than one.
    #[schemars(extend("pattern" = AMOUNT_PATTERN))]
    pub max_removals: Option<IntOrString>,
    /// Lets a removal go ahead that would be blocked.
    pub confirm_removal: Option<RemovalConfirmation>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum InstallType {
    #[default]
    Manual,
    Placements,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstallPlacement {
    /// The namespace of the Placement.
    #[schemars(length(min = 1))]
    pub namespace: String,
    /// The name of the Placement.
    #[schemars(length(min = 1))]
    pub name: String,
    /// Configs for its clusters. They replace the defaults of their kinds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub configs: Vec<AddOnConfig>,
    /// The strategy by which the placement's clusters get new configs.
    #[serde(default)]
    pub rollout_strategy: AddOnRolloutStrategy,
}

/// An add-on's rollout strategy for one placement.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AddOnRolloutStrategy {
    #[serde(flatten)]
    pub base: RolloutStrategy,
    /// Rollout gates, which must pass between decision groups before the rollout goes on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    pub gates: Vec<RolloutGateSpec>,
}

/// The configs in force, and how far each placement has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterManagementAddOnStatus {
    /// The default configs.
    #[serde(default, rename = "defaultconfigReferences", skip_serializing_if = "Vec::is_empty")]
    pub default_config_references: Vec<DefaultConfigReference>,
    /// One entry for each placement.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub install_progressions: Vec<InstallProgression>,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The recent and the blocked removals.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub removal: Option<RemovalStatus>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefaultConfigReference {
    #[serde(flatten)]
    pub kind: ConfigKind,
    /// The config as it is now.
    pub desired_config: Option<ConfigVersion>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstallProgression {
    /// The namespace of the Placement.
    #[schemars(length(min = 1))]
    pub namespace: String,
    /// The name of the Placement.
    #[schemars(length(min = 1))]
    pub name: String,
    /// The configs of its clusters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub config_references: Vec<InstallConfigReference>,
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The step that the rollout is in. It is recorded before any cluster is started.
    pub rollout: Option<RolloutStep>,
    /// The rollout gates that rollout.revision has passed, and the one that it waits at.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gates: Vec<GateStatus>,
}

impl InstallProgression {
    pub fn is_of(&self, placement: &InstallPlacement) -> bool {
        self.namespace == placement.namespace && self.name == placement.name
    }

    /// The hash of the configs that are being rolled out.
    pub fn revision(&self) -> Option<&str> {
        self.rollout.as_ref().map(|step| step.revision.as_str())
    }
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct InstallConfigReference {
    #[serde(flatten)]
    pub kind: ConfigKind,
    /// The config that is being rolled out.
    pub desired_config: Option<ConfigVersion>,
    /// The config that last reached every cluster.
    pub last_applied_config: Option<ConfigVersion>,
    /// The config that last worked on every cluster.
    pub last_known_good_config: Option<ConfigVersion>,
}
