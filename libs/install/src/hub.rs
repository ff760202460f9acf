//! The objects to install for a ClusterManager.

mod broker;
mod runtime;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{ServiceReference, WebhookClientConfig};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1 as extensions;
use windrose_api::cluster::CLUSTERADM_NAMESPACE;
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{
    AuthType, BindConfiguration, ClusterManagerSpec, HostedWebhook, HubMode, Protocol,
    REGISTRATION_FEATURE_GATES, WORK_FEATURE_GATES,
};
use windrose_api::work::WorkDriver;
use windrose_api::{HubService, crds};
use windrose_rbac::{ServiceIdentity, roles};

use crate::OperatorEnvironment;
use crate::feature_gates::{FeatureGateSet, NETWORK_POLICIES};

/// Where the services run, unless they are hosted.
pub const NAMESPACE: &str = "open-cluster-management-hub";
pub const CA_BUNDLE: &str = "ca-bundle-configmap";
pub const CA_BUNDLE_KEY: &str = "ca-bundle.crt";
pub const SIGNER_SECRET: &str = "signer-secret";
pub const WORK_DRIVER_SECRET: &str = "work-driver-config";
/// Where a hosted service's pod mounts [`HubService::kubeconfig_secret`].
pub const KUBECONFIG_DIR: &str = "/var/run/secrets/hub";
/// The port of every Service.
const SERVICE_PORT: i32 = 443;

const PLACEMENT_GATES: [(&str, bool); 2] = [("SIGPlacementDecision", false), ("PlacementDebugServer", false)];
const GATES_WITHOUT_EFFECT: [&str; 3] = ["ClusterImporter", "SIGPlacementDecision", "PlacementDebugServer"];

/// What the operator has read from the cluster about a hub, beyond the ClusterManager's spec.
#[derive(Clone, Debug, Default)]
pub struct HubFacts {
    pub environment: OperatorEnvironment,
    /// The URL of the hub's API server, for a spec that gives none.
    pub hub_url: Option<String>,
    /// The cluster IP of each Service, by name.
    pub cluster_ips: BTreeMap<String, String>,
    /// The names and addresses of each Service's load balancer.
    pub load_balancers: BTreeMap<String, Vec<String>>,
}

/// Builds the objects that install the hub of one ClusterManager.
pub struct HubInstallation<'a> {
    spec: &'a ClusterManagerSpec,
    /// The namespace of the pods, and of their ServiceAccounts on the hub.
    pub namespace: &'a str,
    pub feature_gates: FeatureGateSet,
    /// The work driver that the broker keeps for older replica sets, although the spec is back at `kube`.
    pub kept_driver: Option<WorkDriver>,
}

impl<'a> HubInstallation<'a> {
    pub fn new(name: &'a str, spec: &'a ClusterManagerSpec) -> Self {
        let registration = spec.registration_configuration.as_ref().map(|config| &config.feature_gates[..]);
        let [addon, placement] = [&spec.add_on_manager_configuration, &spec.placement_configuration]
            .map(|section| section.as_ref().map(|config| &config.feature_gates[..]).unwrap_or_default());
        let feature_gates = FeatureGateSet::default()
            .with_section(
                &[REGISTRATION_FEATURE_GATES.as_slice(), &[(NETWORK_POLICIES, false)]].concat(),
                registration.unwrap_or_default(),
            )
            .with_section(&WORK_FEATURE_GATES, &spec.work_configuration.feature_gates)
            .with_section(&[("AddonManagement", true)], addon)
            .with_section(&PLACEMENT_GATES, placement);
        Self {
            spec,
            namespace: if spec.deploy_option.mode == HubMode::Hosted { name } else { NAMESPACE },
            feature_gates,
            kept_driver: None,
        }
    }

    pub fn is_hosted(&self) -> bool {
        self.spec.deploy_option.mode == HubMode::Hosted
    }

    /// Why the spec cannot be installed, if it cannot.
    pub fn validation_error(&self) -> Option<&'static str> {
        (self.is_hosted() && self.hosted_webhook().is_none()).then_some(
            "the mode Hosted needs spec.deployOption.hosted.registrationWebhookConfiguration.address",
        )
    }

    pub fn components(&self) -> Vec<HubService> {
        let runs = |component: &HubService| match component {
            HubService::Addon => self.feature_gates.is_enabled("AddonManagement"),
            HubService::Fanout => {
                self.feature_gates.is_enabled("ManifestWorkReplicaSet")
                    || self.feature_gates.is_enabled("CleanUpCompletedManifestWork")
            }
            // A hosted hub's ClusterManager is on a cluster that cannot authenticate the hub's users.
            HubService::Operator => !self.is_hosted(),
            HubService::Broker => self.has_driver(AuthType::Grpc) || self.broker_driver() != WorkDriver::Kube,
            HubService::Source => self.spec.source.is_some(),
            HubService::Placement
            | HubService::Status
            | HubService::Registration
            | HubService::Webhook
            | HubService::Gateway => true,
        };
        HubService::ALL.into_iter().filter(runs).collect()
    }

    pub fn needs_work_driver_secret(&self) -> bool {
        self.broker_driver().uses_external_server()
    }

    fn broker_driver(&self) -> WorkDriver {
        self.kept_driver.unwrap_or_else(|| self.work_driver())
    }

    /// Open Cluster Management's drivers `mqtt` and `grpc` apply only with its feature gate, so that a spec means the
    /// same to both operators.
    pub fn work_driver(&self) -> WorkDriver {
        match self.spec.work_configuration.work_driver {
            WorkDriver::Mqtt | WorkDriver::Grpc if !self.feature_gates.is_enabled("CloudEventsDrivers") => {
                WorkDriver::Kube
            }
            driver => driver,
        }
    }

    /// The settings that have no effect.
    pub fn ignored_settings(&self) -> Vec<String> {
        let spec = self.spec;
        let registration = self.spec.registration_configuration.as_ref();
        let server = spec.server_configuration.as_ref();
        let fields = [
            ("registrationImagePullSpec", spec.registration_image_pull_spec.is_some()),
            ("workImagePullSpec", spec.work_image_pull_spec.is_some()),
            ("placementImagePullSpec", spec.placement_image_pull_spec.is_some()),
            ("addOnManagerImagePullSpec", spec.add_on_manager_image_pull_spec.is_some()),
            (
                "serverConfiguration.imagePullSpec",
                server.is_some_and(|config| config.image_pull_spec.is_some()),
            ),
            ("serverConfiguration.featureGates", server.is_some_and(|config| config.feature_gates.is_some())),
            (
                "endpointsExposure by https",
                self.exposures().any(|exposure| exposure.protocol == Protocol::Https),
            ),
            (
                "importerConfiguration",
                registration.is_some_and(|config| config.importer_configuration.is_some()),
            ),
            ("the registration driver awsirsa", self.has_driver(AuthType::AwsIrsa)),
            (
                "workDriver without the feature gate CloudEventsDrivers",
                spec.work_configuration.work_driver != self.work_driver(),
            ),
        ];
        let fields = fields.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned());
        let gates = GATES_WITHOUT_EFFECT.into_iter().filter(|gate| self.feature_gates.is_enabled(gate));
        let services = spec.services.keys().filter(|name| HubService::from_name(name).is_none());
        fields
            .chain(gates.map(|gate| format!("the feature gate {gate}")))
            .chain(services.map(|name| format!("services.{name}")))
            .collect()
    }

    /// The hub's CRDs. With `ca`, they include the versions that the webhook converts.
    pub fn crds(&self, ca: Option<&str>) -> Vec<extensions::CustomResourceDefinition> {
        let converted = ca.map(|ca| {
            let WebhookClientConfig { ca_bundle, service, url } =
                self.webhook_client_config(crds::CONVERSION_PATH, ca);
            let service = service.map(|ServiceReference { name, namespace, path, port }| {
                extensions::ServiceReference { name, namespace, path, port }
            });
            crds::with_conversion_webhook(&extensions::WebhookClientConfig { ca_bundle, service, url })
        });
        let wanted = crds::hub().into_iter().filter(|crd| {
            crd.spec.names.kind != "ClusterProfile" || self.feature_gates.is_enabled("ClusterProfile")
        });
        wanted
            .map(|crd| {
                converted
                    .iter()
                    .flatten()
                    .find(|with_webhook| with_webhook.metadata == crd.metadata)
                    .cloned()
                    .unwrap_or(crd)
            })
            .collect()
    }

    /// The ServiceAccount that join tokens belong to, with its permissions. Applied to the hub.
    pub fn bootstrap_rbac(&self) -> Vec<Object> {
        ServiceIdentity::of_bootstrap(self.namespace).objects()
    }

    /// Each service's account and permissions, the roles for users, and `clusteradm`'s account. Applied to the hub.
    pub fn rbac(&self) -> Vec<Object> {
        let services = self.components().into_iter().filter(|service| service.has_hub_permissions());
        let identities =
            services.flat_map(|service| ServiceIdentity::of_service(service, self.namespace).objects());
        let revisions = namespace(&windrose_api::revisions_namespace(self.namespace), &[]);
        let namespaces = [revisions, namespace(CLUSTERADM_NAMESPACE, &[])];
        let clusteradm = ServiceIdentity::of_clusteradm().objects();
        namespaces.into_iter().chain(identities).chain(roles::all()).chain(clusteradm).collect()
    }

    /// The admission policies, applied to the hub. The policy on clusters comes last, so that once it is enforced, the
    /// others are too.
    pub fn policies(&self) -> Vec<Object> {
        let policies = windrose_admission::policies(self.feature_gates.is_enabled("NilExecutorValidating"));
        policies
            .iter()
            .rev()
            .flat_map(|(policy, binding)| [Object::of(policy), Object::of(binding)])
            .collect()
    }

    /// The webhook configurations, applied to the hub.
    pub fn webhooks(&self, ca: &str) -> Vec<Object> {
        let (mutating, validating) =
            windrose_admission::webhooks(self.namespace, |path| self.webhook_client_config(path, ca));
        vec![Object::of(&validating), Object::of(&mutating)]
    }

    /// The names and addresses in a component's serving certificate.
    pub fn certificate_hosts(&self, component: HubService, facts: &HubFacts) -> Vec<String> {
        let mut hosts = vec![self.service_host(component)];
        if component == HubService::Gateway {
            hosts.push(format!("{}.cluster.local", self.service_host(component)));
            // Loopback is for `kubectl port-forward`.
            hosts.extend(["localhost", "127.0.0.1", "::1"].map(String::from));
            hosts.extend(facts.cluster_ips.get(&component.object_name()).cloned());
            hosts.extend(self.spec.gateway.iter().flat_map(|gateway| gateway.hosts.clone()));
        } else if component == HubService::Webhook {
            hosts.extend(self.hosted_webhook().map(|webhook| webhook.address.clone()));
        } else if component == HubService::Broker {
            hosts.push(format!("{}.cluster.local", self.service_host(component)));
            hosts.extend(self.broker_hosts());
        }
        hosts.extend(facts.load_balancers.get(&component.object_name()).into_iter().flatten().cloned());
        hosts
    }

    fn service_host(&self, component: HubService) -> String {
        format!("{}.{}.svc", component.object_name(), self.namespace)
    }

    fn webhook_client_config(&self, path: &str, ca: &str) -> WebhookClientConfig {
        let url =
            self.hosted_webhook().map(|HostedWebhook { address, port, .. }| match address.contains(':') {
                true => format!("https://[{address}]:{port}{path}"),
                false => format!("https://{address}:{port}{path}"),
            });
        let service = url.is_none().then(|| ServiceReference {
            namespace: self.namespace.to_owned(),
            name: HubService::Webhook.object_name(),
            path: Some(path.to_owned()),
            port: Some(SERVICE_PORT),
        });
        WebhookClientConfig { url, service, ca_bundle: Some(ByteString(ca.into())) }
    }

    fn hosted_webhook(&self) -> Option<&HostedWebhook> {
        let hosted = self.spec.deploy_option.hosted.as_ref().filter(|_| self.is_hosted())?;
        hosted.registration_webhook_configuration.as_ref().or(hosted.work_webhook_configuration.as_ref())
    }

    fn webhook_bind(&self) -> Option<&BindConfiguration> {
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
