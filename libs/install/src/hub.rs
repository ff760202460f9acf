//! The objects that a ClusterManager stands for.

mod broker;
mod runtime;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{ServiceReference, WebhookClientConfig};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1 as extensions;
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{
    AuthType, Bind, ClusterManagerSpec, HostedWebhook, HubMode, Protocol, REGISTRATION_GATES, WORK_GATES,
    WorkDriver,
};
use windrose_api::{Service, crds};
use windrose_rbac::{Identity, roles};

use crate::Surroundings;
use crate::feature_gates::{Gates, NETWORK_POLICIES};

/// Where the services run, unless they are hosted.
pub const NAMESPACE: &str = "open-cluster-management-hub";
pub const CA_BUNDLE: &str = "ca-bundle-configmap";
pub const CA_BUNDLE_KEY: &str = "ca-bundle.crt";
pub const SIGNER_SECRET: &str = "signer-secret";
pub const WORK_DRIVER_SECRET: &str = "work-driver-config";
/// Where a hosted service finds [`Part::kubeconfig_secret`].
pub const KUBECONFIG_DIR: &str = "/var/run/secrets/hub";
/// Of every Service.
const PORT: i32 = 443;

const PLACEMENT_GATES: [(&str, bool); 2] = [("SIGPlacementDecision", false), ("PlacementDebugServer", false)];
const GATES_WITHOUT_EFFECT: [&str; 3] = ["ClusterImporter", "SIGPlacementDecision", "PlacementDebugServer"];

/// One Deployment of a hub.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Gateway,
    Service(Service),
    /// Serves `OperatorService` with its callers' rights. It has none of its own, and installs nothing.
    Operator,
    /// Carries works as CloudEvents. Agents dial it themselves, and not through the gateway.
    Broker,
}

impl Part {
    pub const WEBHOOK: Self = Self::Service(Service::Webhook);

    fn all() -> impl Iterator<Item = Self> {
        Service::ALL.map(Self::Service).into_iter().chain([Self::Broker, Self::Operator, Self::Gateway])
    }

    /// The word after `windrose serve`, and the key in `spec.services`.
    fn word(self) -> &'static str {
        match self {
            Self::Gateway => "gateway",
            Self::Service(service) => service.name(),
            Self::Operator => "operator",
            Self::Broker => "broker",
        }
    }

    /// Of its Deployment, Service and account.
    pub fn name(self) -> String {
        format!("windrose-{}", self.word())
    }

    pub fn certificate_secret(self) -> String {
        format!("{}-serving-cert", self.name())
    }

    pub fn kubeconfig_secret(self) -> String {
        format!("{}-kubeconfig", self.name())
    }
}

/// What the operator has found out about a hub.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub surroundings: Surroundings,
    /// For a spec that gives none.
    pub hub_url: Option<String>,
    /// The cluster IP of each Service, by name.
    pub addresses: BTreeMap<String, String>,
    /// The names and addresses of each Service's load balancer.
    pub load_balancers: BTreeMap<String, Vec<String>>,
}

pub struct Hub<'a> {
    spec: &'a ClusterManagerSpec,
    /// Holds the pods, and on the hub the accounts.
    pub namespace: &'a str,
    pub gates: Gates,
    /// What the broker still delivers by, though the spec is back at `kube`.
    pub kept_driver: Option<WorkDriver>,
}

impl<'a> Hub<'a> {
    pub fn new(name: &'a str, spec: &'a ClusterManagerSpec) -> Self {
        let registration = spec.registration_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let [addon, placement] = [&spec.add_on_manager_configuration, &spec.placement_configuration]
            .map(|section| section.as_ref().map(|config| &config.feature_gates[..]).unwrap_or_default());
        let feature_gates = Gates::default()
            .with(
                &[REGISTRATION_GATES.as_slice(), &[(NETWORK_POLICIES, false)]].concat(),
                registration.unwrap_or_default(),
            )
            .with(&WORK_GATES, &spec.work_configuration.feature_gates)
            .with(&[("AddonManagement", true)], addon)
            .with(&PLACEMENT_GATES, placement);
        Self {
            spec,
            namespace: if spec.deploy_option.mode == HubMode::Hosted { name } else { NAMESPACE },
            gates: feature_gates,
            kept_driver: None,
        }
    }

    pub fn is_hosted(&self) -> bool {
        self.spec.deploy_option.mode == HubMode::Hosted
    }

    /// Why it cannot be installed, if it cannot.
    pub fn fault(&self) -> Option<&'static str> {
        (self.is_hosted() && self.hosted_webhook().is_none()).then_some(
            "the mode Hosted needs spec.deployOption.hosted.registrationWebhookConfiguration.address",
        )
    }

    pub fn parts(&self) -> Vec<Part> {
        let runs = |component: &Part| match component {
            Part::Service(Service::Addon) => self.gates.is_on("AddonManagement"),
            Part::Service(Service::Fanout) => {
                self.gates.is_on("ManifestWorkReplicaSet") || self.gates.is_on("CleanUpCompletedManifestWork")
            }
            // A hosted hub's ClusterManager is on a cluster that does not know the callers.
            Part::Operator => !self.is_hosted(),
            Part::Broker => self.has_driver(AuthType::Grpc) || self.broker_driver() != WorkDriver::Kube,
            _ => true,
        };
        Part::all().filter(runs).collect()
    }

    pub fn needs_work_driver_secret(&self) -> bool {
        matches!(self.broker_driver(), WorkDriver::Mqtt | WorkDriver::Grpc)
    }

    fn broker_driver(&self) -> WorkDriver {
        self.kept_driver.unwrap_or_else(|| self.work_driver())
    }

    /// Open Cluster Management's two drivers count only with its gate, so a spec means the same to both.
    pub fn work_driver(&self) -> WorkDriver {
        match self.spec.work_configuration.work_driver {
            WorkDriver::Mqtt | WorkDriver::Grpc if !self.gates.is_on("CloudEventsDrivers") => {
                WorkDriver::Kube
            }
            driver => driver,
        }
    }

    /// The settings that have no effect.
    pub fn ignored(&self) -> Vec<String> {
        let spec = self.spec;
        let registration = self.spec.registration_configuration.as_ref();
        let server = spec.server_configuration.as_ref();
        let fields = [
            ("registrationImagePullSpec", spec.registration_image_pull_spec.is_some()),
            ("workImagePullSpec", spec.work_image_pull_spec.is_some()),
            ("placementImagePullSpec", spec.placement_image_pull_spec.is_some()),
            ("addOnManagerImagePullSpec", spec.add_on_manager_image_pull_spec.is_some()),
            ("serverConfiguration.imagePullSpec", server.is_some_and(|config| config.image_pull_spec.is_some())),
            ("serverConfiguration.featureGates", server.is_some_and(|config| config.feature_gates.is_some())),
            ("endpointsExposure by https", self.exposures().any(|exposure| exposure.protocol == Protocol::Https)),
            ("importerConfiguration", registration.is_some_and(|config| config.importer_configuration.is_some())),
            ("the registration driver awsirsa", self.has_driver(AuthType::AwsIrsa)),
            (
                "workDriver without the gate CloudEventsDrivers",
                spec.work_configuration.work_driver != self.work_driver(),
            ),
        ];
        let fields = fields.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned());
        let gates = GATES_WITHOUT_EFFECT.into_iter().filter(|gate| self.gates.is_on(gate));
        let services = spec.services.keys().filter(|&name| Part::all().all(|component| component.word() != name));
        fields
            .chain(gates.map(|gate| format!("the gate {gate}")))
            .chain(services.map(|name| format!("services.{name}")))
            .collect()
    }

    /// With `ca`, they include the versions that the webhook converts.
    pub fn crds(&self, ca: Option<&str>) -> Vec<extensions::CustomResourceDefinition> {
        let converted = ca.map(|ca| {
            let WebhookClientConfig { ca_bundle, service, url } = self.reach(crds::CONVERSION_PATH, ca);
            let service = service.map(|ServiceReference { name, namespace, path, port }| {
                extensions::ServiceReference { name, namespace, path, port }
            });
            crds::converted(&extensions::WebhookClientConfig { ca_bundle, service, url })
        });
        let wanted = crds::hub()
            .into_iter()
            .filter(|crd| crd.spec.names.kind != "ClusterProfile" || self.gates.is_on("ClusterProfile"));
        wanted
            .map(|crd| {
                converted.iter().flatten().find(|with_webhook| with_webhook.metadata == crd.metadata).cloned().unwrap_or(crd)
            })
            .collect()
    }

    /// For the hub: who may ask to join.
    pub fn bootstrap(&self) -> Vec<Object> {
        Identity::of_bootstrap(self.namespace).objects()
    }

    /// For the hub: each service's account and permissions, and the roles for users.
    pub fn identities(&self) -> Vec<Object> {
        let identity = |component| match component {
            Part::Service(service) => Identity::of_service(service, self.namespace).objects(),
            Part::Broker => Identity::of_broker(self.namespace).objects(),
            Part::Gateway | Part::Operator => Vec::new(),
        };
        let revisions = namespace(&windrose_api::revisions_namespace(self.namespace), &[]);
        [revisions]
            .into_iter()
            .chain(self.parts().into_iter().flat_map(identity))
            .chain(roles::all())
            .collect()
    }

    /// For the hub. The policy on clusters comes last, so that seeing it enforced speaks for them all.
    pub fn policies(&self) -> Vec<Object> {
        let policies = windrose_admission::policies(self.gates.is_on("NilExecutorValidating"));
        policies
            .iter()
            .rev()
            .flat_map(|(policy, binding)| [Object::of(policy), Object::of(binding)])
            .collect()
    }

    /// For the hub.
    pub fn webhooks(&self, ca: &str) -> Vec<Object> {
        let (mutating, validating) =
            windrose_admission::webhooks(self.namespace, |path| self.reach(path, ca));
        vec![Object::of(&validating), Object::of(&mutating)]
    }

    /// The names and addresses in a part's certificate.
    pub fn hosts(&self, component: Part, facts: &Facts) -> Vec<String> {
        let mut hosts = vec![self.host(component)];
        if component == Part::Gateway {
            hosts.push(format!("{}.cluster.local", self.host(component)));
            // Loopback is for `kubectl port-forward`.
            hosts.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
            hosts.extend(facts.addresses.get(&component.name()).cloned());
            hosts.extend(self.spec.gateway.iter().flat_map(|gateway| gateway.hosts.clone()));
        } else if component == Part::WEBHOOK {
            hosts.extend(self.hosted_webhook().map(|webhook| webhook.address.clone()));
        } else if component == Part::Broker {
            hosts.push(format!("{}.cluster.local", self.host(component)));
            hosts.extend(self.broker_hosts());
        }
        hosts.extend(facts.load_balancers.get(&component.name()).into_iter().flatten().cloned());
        hosts
    }

    fn host(&self, component: Part) -> String {
        format!("{}.{}.svc", component.name(), self.namespace)
    }

    fn reach(&self, path: &str, ca: &str) -> WebhookClientConfig {
        let url =
            self.hosted_webhook().map(|HostedWebhook { address, port, .. }| match address.contains(':') {
                true => format!("https://[{address}]:{port}{path}"),
                false => format!("https://{address}:{port}{path}"),
            });
        let service = url.is_none().then(|| ServiceReference {
            namespace: self.namespace.to_owned(),
            name: Part::WEBHOOK.name(),
            path: Some(path.to_owned()),
            port: Some(PORT),
        });
        WebhookClientConfig { url, service, ca_bundle: Some(ByteString(ca.into())) }
    }

    fn hosted_webhook(&self) -> Option<&HostedWebhook> {
        let hosted = self.spec.deploy_option.hosted.as_ref().filter(|_| self.is_hosted())?;
        hosted.registration_webhook_configuration.as_ref().or(hosted.work_webhook_configuration.as_ref())
    }

    fn webhook_bind(&self) -> Option<&Bind> {
        if self.is_hosted() {
            return self.hosted_webhook()?.bind_configuration.as_ref();
        }
        let default_mode = self.spec.deploy_option.default.as_ref()?;
        [
            &default_mode.registration_webhook_configuration,
            &default_mode.work_webhook_configuration,
            &default_mode.addon_webhook_configuration,
        ]
        .into_iter()
        .find_map(|webhook| webhook.as_ref()?.bind_configuration.as_ref())
    }
}
