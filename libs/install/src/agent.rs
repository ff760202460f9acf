//! The objects that a Klusterlet stands for.

mod rbac;
mod runtime;
#[cfg(test)]
mod tests;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use windrose_api::crds;
use windrose_api::operator::{AuthType, BootstrapSource, KlusterletSpec, LocalSecrets};

use crate::Surroundings;
use crate::feature_gates::{Gates, NETWORK_POLICIES};

/// The agent's namespace, unless the spec names another.
pub const NAMESPACE: &str = "open-cluster-management-agent";
/// Where add-ons run by default. The Klusterlets of a cluster have it in common.
pub const ADDON_NAMESPACE: &str = "open-cluster-management-agent-addon";
pub const BOOTSTRAP_SECRET: &str = "bootstrap-hub-kubeconfig";
/// The agent keeps its credentials for the hub in this Secret.
pub const HUB_SECRET: &str = "hub-kubeconfig-secret";
/// A hosted agent's operator reaches the managed cluster with this Secret.
pub const MANAGED_SECRET: &str = "external-managed-kubeconfig";
/// Where a hosted agent finds [`Half::kubeconfig_secret`].
pub const KUBECONFIG_DIR: &str = "/spoke/config";
/// The Leases that an agent's replicas elect a leader by.
pub const LEASES: [&str; 3] = ["work-agent-lock", "registration-agent-lock", "klusterlet-agent-lock"];
/// On a work agent's Deployment while the operator holds it at no replicas.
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
pub enum Half {
    Registration,
    Work,
    Both,
}

impl Half {
    pub fn registers(self) -> bool {
        self != Self::Work
    }

    pub fn works(self) -> bool {
        self != Self::Registration
    }

    fn word(self) -> Option<&'static str> {
        match self {
            Self::Registration => Some("registration"),
            Self::Work => Some("work"),
            Self::Both => None,
        }
    }

    pub fn kubeconfig_secret(self) -> String {
        format!("{MANAGED_SECRET}-{}", self.word().unwrap_or("agent"))
    }
}

/// What the operator has found out about an agent.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub surroundings: Surroundings,
    /// The Klusterlet's uid.
    pub agent_id: String,
    /// The cluster's name in [`HUB_SECRET`], once that holds credentials.
    pub joined_as: Option<String>,
}

pub struct Agent<'a> {
    name: &'a str,
    spec: &'a KlusterletSpec,
    mode: &'a str,
    pub gates: Gates,
}

impl<'a> Agent<'a> {
    pub fn new(name: &'a str, spec: &'a KlusterletSpec) -> Self {
        let registration = spec.registration_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let work = spec.work_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let feature_gates = Gates::default()
            .with(&REGISTRATION_GATES, registration.unwrap_or_default())
            .with(&WORK_GATES, work.unwrap_or_default());
        let mode = spec.deploy_option.as_ref().and_then(|option| option.mode.as_deref()).unwrap_or_default();
        Self { name, spec, mode, gates: feature_gates }
    }

    pub fn is_hosted(&self) -> bool {
        matches!(self.mode, "Hosted" | "SingletonHosted")
    }

    /// Whether it reaches the hub by gRPC, and never through the API server.
    pub fn uses_broker(&self) -> bool {
        self.driver() == AuthType::Grpc
    }

    /// The entry of [`BOOTSTRAP_SECRET`] and of [`HUB_SECRET`] that says how to reach the hub.
    pub fn connection_entry(&self) -> &'static str {
        if self.uses_broker() { "config.yaml" } else { "kubeconfig" }
    }

    /// Why it cannot be installed, if it cannot.
    pub fn fault(&self) -> Option<&'static str> {
        if !["", "Default", "Singleton", "Hosted", "SingletonHosted"].contains(&self.mode) {
            Some("spec.deployOption.mode must be Default, Singleton, Hosted or SingletonHosted")
        } else if self.managed_namespace() == ADDON_NAMESPACE {
            Some("spec.namespace must not be the add-ons' namespace")
        } else if self.driver() == AuthType::AwsIrsa {
            Some("spec.registrationConfiguration.registrationDriver: only csr and grpc are supported")
        } else if self.uses_broker() && self.gates.is_on("MultipleHubs") {
            Some("the gate MultipleHubs needs the registration driver csr")
        } else if self.gates.is_on("MultipleHubs")
            && self.hubs().is_none_or(|hubs| hubs.kube_config_secrets.len() < 2)
        {
            Some(
                "the gate MultipleHubs needs bootstrapKubeConfigs of the type LocalSecrets, with two or more Secrets",
            )
        } else {
            None
        }
    }

    /// The settings that have no effect.
    pub fn ignored(&self) -> Vec<String> {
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

    /// On the managed cluster.
    pub fn managed_namespace(&self) -> &'a str {
        self.spec.namespace.as_deref().unwrap_or(NAMESPACE)
    }

    /// Where the pods and their Secrets are.
    pub fn namespace(&self) -> &'a str {
        if self.is_hosted() { self.name } else { self.managed_namespace() }
    }

    pub fn halves(&self) -> &'static [Half] {
        if self.mode.starts_with("Singleton") { &[Half::Both] } else { &[Half::Registration, Half::Work] }
    }

    pub fn deployment_name(&self, component: Half) -> String {
        component.word()
            .map_or_else(|| format!("{}-agent", self.name), |short_name| format!("{}-{short_name}-agent", self.name))
    }

    pub fn account(&self, component: Half) -> String {
        format!("{}-{}-sa", self.name, component.word().unwrap_or("work"))
    }

    /// One for each hub that the agent may ask.
    pub fn bootstrap_secrets(&self) -> Vec<&'a str> {
        match self.hubs() {
            Some(hubs) => hubs.kube_config_secrets.iter().map(|secret| secret.name.as_str()).collect(),
            None => vec![BOOTSTRAP_SECRET],
        }
    }

    pub fn crds(&self) -> Vec<CustomResourceDefinition> {
        let mut crds = crds::agent();
        crds.retain(|crd| crd.spec.names.kind != "ClusterProperty" || self.gates.is_on("ClusterProperty"));
        crds
    }

    fn driver(&self) -> AuthType {
        let registration = self.spec.registration_configuration.as_ref();
        registration.and_then(|config| config.registration_driver.as_ref()).map_or(AuthType::Csr, |driver| driver.auth_type)
    }

    fn hubs(&self) -> Option<&'a LocalSecrets> {
        let configs = self.spec.registration_configuration.as_ref()?.bootstrap_kube_configs.as_ref()?;
        let is_used = self.gates.is_on("MultipleHubs") && configs.r#type == BootstrapSource::LocalSecrets;
        configs.local_secrets_config.as_ref().filter(|_| is_used)
    }
}
