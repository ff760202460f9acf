//! The objects to install for a Klusterlet.

mod rbac;
mod runtime;
#[cfg(test)]
mod tests;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use windrose_api::crds;
use windrose_api::operator::{AuthType, BootstrapSource, KlusterletSpec, LocalSecrets};

use crate::OperatorEnvironment;
use crate::feature_gates::{FeatureGateSet, NETWORK_POLICIES};

/// The agent's namespace, unless the spec names another.
pub const NAMESPACE: &str = "open-cluster-management-agent";
/// The default namespace of add-ons. All the Klusterlets of a cluster share it.
pub const ADDON_NAMESPACE: &str = "open-cluster-management-agent-addon";
pub const BOOTSTRAP_SECRET: &str = "bootstrap-hub-kubeconfig";
/// What `windrose join` is about to put in [`BOOTSTRAP_SECRET`]. The operator tries it from inside the cluster.
pub const CANDIDATE_SECRET: &str = "bootstrap-hub-kubeconfig-candidate";
/// On [`CANDIDATE_SECRET`], the operator's finding: [`CHECK_MEMBER`], [`CHECK_MAY_JOIN`], or why it does not work.
pub const CHECK_ANNOTATION: &str = "windrose.dev/check";
/// The hub accepts the agent's certificate with the candidate's settings.
pub const CHECK_MEMBER: &str = "Member";
/// The agent can ask to join with the candidate.
pub const CHECK_MAY_JOIN: &str = "MayJoin";
/// The agent keeps its credentials for the hub in this Secret.
pub const HUB_SECRET: &str = "hub-kubeconfig-secret";
/// A hosted agent's operator reaches the managed cluster with this Secret.
pub const MANAGED_SECRET: &str = "external-managed-kubeconfig";
/// Where a hosted agent's pod mounts [`AgentComponent::kubeconfig_secret`].
pub const KUBECONFIG_DIR: &str = "/spoke/config";
/// The Leases that an agent's replicas elect a leader by.
pub const LEADER_ELECTION_LEASES: [&str; 3] =
    ["work-agent-lock", "registration-agent-lock", "klusterlet-agent-lock"];
/// On a work agent's Deployment while the operator keeps it scaled to zero, until the cluster has joined.
pub const PARKED_ANNOTATION: &str = "windrose.dev/parked";

const REGISTRATION_GATES: [(&str, bool); 6] = [
    ("ClusterClaim", true),
    ("AddonManagement", true),
    ("ClusterProperty", false),
    ("MultipleHubs", false),
    ("V1beta1CSRAPICompatibility", false),
    (NETWORK_POLICIES, false),
];
const WORK_GATES: [(&str, bool); 2] = [("ExecutorValidatingCaches", false), ("RawFeedbackJsonString", false)];

/// What one Deployment of an agent runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AgentComponent {
    Registration,
    Work,
    Both,
}

impl AgentComponent {
    pub fn runs_registration(self) -> bool {
        self != Self::Work
    }

    pub fn runs_work(self) -> bool {
        self != Self::Registration
    }

    fn short_name(self) -> Option<&'static str> {
        match self {
            Self::Registration => Some("registration"),
            Self::Work => Some("work"),
            Self::Both => None,
        }
    }

    pub fn kubeconfig_secret(self) -> String {
        format!("{MANAGED_SECRET}-{}", self.short_name().unwrap_or("agent"))
    }
}

/// What the operator has read from the cluster about an agent, beyond the Klusterlet's spec.
#[derive(Clone, Debug, Default)]
pub struct AgentFacts {
    pub environment: OperatorEnvironment,
    /// The Klusterlet's uid.
    pub agent_id: String,
    /// The cluster's name, once [`HUB_SECRET`] holds credentials.
    pub joined_cluster_name: Option<String>,
}

/// Builds the objects that install the agent of one Klusterlet.
pub struct AgentInstallation<'a> {
    name: &'a str,
    spec: &'a KlusterletSpec,
    mode: &'a str,
    pub feature_gates: FeatureGateSet,
}

impl<'a> AgentInstallation<'a> {
    pub fn new(name: &'a str, spec: &'a KlusterletSpec) -> Self {
        let registration = spec.registration_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let work = spec.work_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let feature_gates = FeatureGateSet::default()
            .with_section(&REGISTRATION_GATES, registration.unwrap_or_default())
            .with_section(&WORK_GATES, work.unwrap_or_default());
        let mode = spec.deploy_option.as_ref().and_then(|option| option.mode.as_deref()).unwrap_or_default();
        Self { name, spec, mode, feature_gates }
    }

    pub fn is_hosted(&self) -> bool {
        matches!(self.mode, "Hosted" | "SingletonHosted")
    }

    /// Whether the agent reaches the hub through the gRPC broker, and never through the API server.
    pub fn uses_broker(&self) -> bool {
        self.driver() == AuthType::Grpc
    }

    /// The key in [`BOOTSTRAP_SECRET`] and in [`HUB_SECRET`] whose value says how to reach the hub.
    pub fn connection_key(&self) -> &'static str {
        if self.uses_broker() { "config.yaml" } else { "kubeconfig" }
    }

    /// Why the spec cannot be installed, if it cannot.
    pub fn validation_error(&self) -> Option<&'static str> {
        if !["", "Default", "Singleton", "Hosted", "SingletonHosted"].contains(&self.mode) {
            Some("spec.deployOption.mode must be Default, Singleton, Hosted or SingletonHosted")
        } else if self.managed_namespace() == ADDON_NAMESPACE {
            Some("spec.namespace must not be the add-ons' namespace")
        } else if self.driver() == AuthType::AwsIrsa {
            Some("spec.registrationConfiguration.registrationDriver: only csr and grpc are supported")
        } else if self.uses_broker() && self.feature_gates.is_enabled("MultipleHubs") {
            Some("the feature gate MultipleHubs needs the registration driver csr")
        } else if self.feature_gates.is_enabled("MultipleHubs")
            && self.multiple_hubs().is_none_or(|hubs| hubs.kube_config_secrets.len() < 2)
        {
            Some(
                "the feature gate MultipleHubs needs bootstrapKubeConfigs of the type LocalSecrets, \
                 with two or more Secrets",
            )
        } else {
            None
        }
    }

    /// The settings that have no effect.
    pub fn ignored_settings(&self) -> Vec<String> {
        let spec = self.spec;
        let registration = self.spec.registration_configuration.as_ref();
        let fields = [
            ("imagePullSpec", spec.image_pull_spec.is_some()),
            ("registrationImagePullSpec", spec.registration_image_pull_spec.is_some()),
            ("workImagePullSpec", spec.work_image_pull_spec.is_some()),
            ("clusterLabels", registration.is_some_and(|config| config.cluster_labels.is_some())),
        ];
        fields.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned()).collect()
    }

    /// The agent's namespace on the managed cluster.
    pub fn managed_namespace(&self) -> &'a str {
        self.spec.namespace.as_deref().unwrap_or(NAMESPACE)
    }

    /// The namespace of the agent's pods and their Secrets.
    pub fn namespace(&self) -> &'a str {
        if self.is_hosted() { self.name } else { self.managed_namespace() }
    }

    pub fn components(&self) -> &'static [AgentComponent] {
        if self.mode.starts_with("Singleton") {
            &[AgentComponent::Both]
        } else {
            &[AgentComponent::Registration, AgentComponent::Work]
        }
    }

    pub fn deployment_name(&self, component: AgentComponent) -> String {
        component.short_name().map_or_else(
            || format!("{}-agent", self.name),
            |short_name| format!("{}-{short_name}-agent", self.name),
        )
    }

    pub fn service_account(&self, component: AgentComponent) -> String {
        format!("{}-{}-sa", self.name, component.short_name().unwrap_or("work"))
    }

    /// The names of the bootstrap Secrets: one for each hub that the agent may ask to join.
    pub fn bootstrap_secrets(&self) -> Vec<&'a str> {
        match self.multiple_hubs() {
            Some(hubs) => hubs.kube_config_secrets.iter().map(|secret| secret.name.as_str()).collect(),
            None => vec![BOOTSTRAP_SECRET],
        }
    }

    pub fn crds(&self) -> Vec<CustomResourceDefinition> {
        let mut crds = crds::agent();
        crds.retain(|crd| {
            crd.spec.names.kind != "ClusterProperty" || self.feature_gates.is_enabled("ClusterProperty")
        });
        crds
    }

    fn driver(&self) -> AuthType {
        let registration = self.spec.registration_configuration.as_ref();
        registration
            .and_then(|config| config.registration_driver.as_ref())
            .map_or(AuthType::Csr, |driver| driver.auth_type)
    }

    /// The hubs to choose from, if the feature gate `MultipleHubs` is on.
    fn multiple_hubs(&self) -> Option<&'a LocalSecrets> {
        let configs = self.spec.registration_configuration.as_ref()?.bootstrap_kube_configs.as_ref()?;
        let is_used =
            self.feature_gates.is_enabled("MultipleHubs") && configs.r#type == BootstrapSource::LocalSecrets;
        configs.local_secrets_config.as_ref().filter(|_| is_used)
    }
}
