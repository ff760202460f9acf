//! The Deployments and Services that run a hub, on the cluster that the operator runs on.

use k8s_openapi::api::core::v1::{ConfigMap, HostAlias, ServiceAccount};
use windrose_api::HubService;
use windrose_api::object::{Object, meta};
use windrose_api::operator::ServiceType;
use windrose_api::work::WorkDriver;
use windrose_rbac::ServiceIdentity;

use super::{CA_BUNDLE, CA_BUNDLE_KEY, HubFacts, HubInstallation, KUBECONFIG_DIR, SERVICE_PORT};
use crate::feature_gates::NETWORK_POLICIES;
use crate::supporting::{self, AllowedIngress};
use crate::workload::{MountSource, WorkloadParams, given_resources, list_flag, resources};

const GRPC_PORT: i32 = 8443;
const WEBHOOK_PORT: i32 = 9443;
const TLS_DIR: &str = "/var/run/secrets/tls";
pub(super) const CA_DIR: &str = "/var/run/secrets/ca";
/// The ConfigMap that holds the spec's `hubCA` for the registration service, and where that mounts it.
const HUB_CA: &str = "windrose-hub-ca";
const HUB_CA_DIR: &str = "/var/run/secrets/hub-ca";
const POD_CA_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";

impl HubInstallation<'_> {
    pub fn services(&self) -> Vec<Object> {
        let service = |component: HubService| {
            let r#type = match (component, &self.spec.gateway) {
                (HubService::Gateway, Some(gateway)) => gateway.service_type,
                (HubService::Broker, _) => self.broker_service_type(),
                _ => ServiceType::ClusterIP,
            };
            supporting::service(self.namespace, &component.object_name(), r#type, &[("https", SERVICE_PORT)])
        };
        self.components().into_iter().map(service).collect()
    }

    /// Each component's Deployment and supporting objects, except its Service.
    pub fn runtime(&self, facts: &HubFacts) -> Vec<Object> {
        let mut objects = Vec::from_iter(self.spec.hub_ca.clone().map(|pem| {
            let data = Some([(CA_BUNDLE_KEY.to_owned(), pem)].into());
            Object::of(&ConfigMap { metadata: meta(self.namespace, HUB_CA), data, ..ConfigMap::default() })
        }));
        let gateway = HubService::Gateway.object_name();
        for component in self.components() {
            let namespace = self.namespace;
            let name = component.object_name();
            // These accounts are on the pods' cluster. Those with permissions on the hub come with its RBAC.
            if !component.has_hub_permissions() {
                objects.extend(ServiceIdentity::of_service(component, namespace).objects());
            } else if self.is_hosted() {
                objects.push(Object::of(&ServiceAccount {
                    metadata: meta(namespace, &name),
                    ..Default::default()
                }));
            }
            if self.feature_gates.is_enabled(NETWORK_POLICIES) {
                let allowed = if component.grpc_service().is_some() {
                    AllowedIngress::PodsOf(&gateway)
                } else {
                    AllowedIngress::Anyone
                };
                objects.push(supporting::network_policy(namespace, &name, allowed));
            }
            objects.push(self.workload(component, facts).deployment());
            objects.push(supporting::disruption_budget(namespace, &name));
            let autoscaling =
                self.spec.services.get(component.name()).and_then(|service| service.autoscaling.as_ref());
            objects.extend(autoscaling.map(|settings| supporting::autoscaler(namespace, &name, settings)));
        }
        objects
    }

    fn workload(&self, component: HubService, facts: &HubFacts) -> WorkloadParams {
        let spec = self.spec;
        let environment = &facts.environment;
        let overrides = spec.services.get(component.name()).cloned().unwrap_or_default();
        let mut workload = WorkloadParams {
            namespace: self.namespace.to_owned(),
            name: component.object_name(),
            service_account: component.object_name(),
            tokenless: self.is_hosted() && component != HubService::Gateway,
            image: spec
                .image
                .clone()
                .filter(|image| !image.is_empty())
                .unwrap_or_else(|| environment.image.clone()),
            has_pull_secret: environment.has_pull_secret,
            args: vec![
                "serve".to_owned(),
                component.name().to_owned(),
                format!("--tls-cert-file={TLS_DIR}/tls.crt"),
                format!("--tls-private-key-file={TLS_DIR}/tls.key"),
            ],
            mounts: vec![(TLS_DIR.to_owned(), MountSource::Secret(component.certificate_secret()))],
            port: Some(GRPC_PORT),
            node_placement: spec.node_placement.clone(),
            resources: overrides
                .resources
                .as_ref()
                .map_or_else(|| resources(spec.resource_requirement.as_ref()), given_resources),
            tracing: spec.tracing.clone(),
            replicas: overrides.replicas,
            initial_replicas: overrides
                .autoscaling
                .map_or(environment.replicas, |autoscaling| autoscaling.min_replicas),
            ..WorkloadParams::default()
        };
        workload.args.extend(environment.tls_flags.iter().cloned());
        if self.is_hosted() && component != HubService::Gateway {
            workload.args.push(format!("--kubeconfig={KUBECONFIG_DIR}/kubeconfig"));
            workload
                .mounts
                .push((KUBECONFIG_DIR.to_owned(), MountSource::Secret(component.kubeconfig_secret())));
        }
        match component {
            HubService::Gateway => self.configure_gateway(&mut workload, facts),
            HubService::Registration => {
                self.configure_registration(&mut workload, facts);
            }
            HubService::Webhook => self.configure_webhook(&mut workload),
            HubService::Fanout => self.configure_fanout(&mut workload),
            HubService::Broker => self.configure_broker(&mut workload),
            HubService::Source => self.configure_source(&mut workload),
            HubService::Placement | HubService::Status | HubService::Addon | HubService::Operator => {}
        }
        workload
    }

    /// The backends go into the gateway's hosts file, so the API stays up when the cluster's DNS is down.
    fn configure_gateway(&self, workload: &mut WorkloadParams, facts: &HubFacts) {
        workload.args.push("--discover-replicas".to_owned());
        workload.args.push(format!("--backend-ca-file={CA_DIR}/{CA_BUNDLE_KEY}"));
        workload.mounts.push((CA_DIR.to_owned(), MountSource::ConfigMap(CA_BUNDLE.to_owned())));
        for component in self.components().into_iter().filter(|component| component.grpc_service().is_some())
        {
            workload.args.push(format!(
                "--backend={}=https://{}",
                component.name(),
                self.service_host(component)
            ));
            let alias = |ip: &String| HostAlias {
                ip: ip.clone(),
                hostnames: Some(vec![self.service_host(component)]),
            };
            workload.host_aliases.extend(facts.cluster_ips.get(&component.object_name()).map(alias));
        }
    }

    fn configure_registration(&self, workload: &mut WorkloadParams, facts: &HubFacts) {
        let settings = self.spec.registration_configuration.clone().unwrap_or_default();
        let trusted = settings.registration_drivers.into_iter().filter_map(|driver| driver.csr);
        let gates = ["DefaultClusterSet", "ResourceCleanup", "ManagedClusterAutoApproval", "ClusterProfile"];
        let ca_file = if self.spec.hub_ca.is_some() {
            workload.mounts.push((HUB_CA_DIR.to_owned(), MountSource::ConfigMap(HUB_CA.to_owned())));
            Some(format!("{HUB_CA_DIR}/{CA_BUNDLE_KEY}"))
        } else {
            (!self.is_hosted()).then(|| POD_CA_FILE.to_owned())
        };
        let flags = [
            list_flag("hub-url", self.spec.hub_url.as_ref().or(facts.hub_url.as_ref())),
            list_flag("hub-ca-file", ca_file),
            list_flag("cluster-auto-approval-users", settings.auto_approve_users),
            list_flag("auto-approved-csr-users", trusted.flat_map(|csr| csr.auto_approved_identities)),
            self.feature_gates.flag(&gates),
        ];
        workload.args.extend(flags.into_iter().flatten());
        self.configure_signer(workload, facts);
    }

    /// The clones and the checkouts are temporary files.
    fn configure_source(&self, workload: &mut WorkloadParams) {
        let Some(settings) = &self.spec.source else { return };
        workload.image.clone_from(&settings.image);
        workload.args.extend(list_flag("allowed-networks", &settings.allowed_networks));
        workload.mounts.push(("/tmp".to_owned(), MountSource::Disk));
    }

    fn configure_webhook(&self, workload: &mut WorkloadParams) {
        let bind = self.webhook_bind();
        workload.port = bind.map(|bind| bind.port).filter(|&port| port > 0).or(Some(WEBHOOK_PORT));
        workload.admin_port = bind.map(|bind| bind.health_probe_port).filter(|&port| port > 0);
        workload.host_network = bind.is_some_and(|bind| bind.host_network);
        workload.args.extend(self.feature_gates.flag(&["DefaultClusterSet"]));
    }

    fn configure_fanout(&self, workload: &mut WorkloadParams) {
        workload.args.extend(self.feature_gates.flag(&["CleanUpCompletedManifestWork"]));
        if self.work_driver() != WorkDriver::Kube {
            workload.args.push(format!("--work-driver={}", self.work_driver().name()));
        }
    }
}
