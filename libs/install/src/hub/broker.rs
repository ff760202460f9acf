//! Configures the broker, which the registration driver `grpc` and direct delivery need, and the signer of its agents'
//! certificates.

use windrose_api::HubService;
use windrose_api::operator::{
    AuthType, Endpoint, EndpointExposure, EndpointType, HubDriver, Protocol, ServiceType,
};
use windrose_api::work::WorkDriver;

use super::runtime::CA_DIR;
use super::{
    CA_BUNDLE, CA_BUNDLE_KEY, HubFacts, HubInstallation, SERVICE_PORT, SIGNER_SECRET, WORK_DRIVER_SECRET,
};
use crate::workload::{MountSource, WorkloadParams, list_flag};

const BROKER_PORT: i32 = 8090;
/// An optional ConfigMap that the user creates. Its key `config.yaml` tunes the broker.
const SERVER_CONFIG: &str = "grpc-server-config";
const SERVER_CONFIG_DIR: &str = "/var/run/config";
const SIGNER_DIR: &str = "/var/run/secrets/signer";
const WORK_DRIVER_DIR: &str = "/var/run/secrets/work";

impl HubInstallation<'_> {
    pub fn has_driver(&self, kind: AuthType) -> bool {
        self.drivers().any(|driver| driver.auth_type == kind)
    }

    pub(super) fn exposures(&self) -> impl Iterator<Item = &EndpointExposure> {
        self.spec.server_configuration.iter().flat_map(|config| config.endpoints_exposure.iter().flatten())
    }

    /// The hosts that the spec gives for agents to dial.
    pub(super) fn broker_hosts(&self) -> impl Iterator<Item = String> {
        let hosts = self.endpoints().filter_map(|endpoint| {
            let address = match endpoint.r#type {
                EndpointType::Hostname => &endpoint.hostname,
                EndpointType::LoadBalancer => &endpoint.load_balancer,
                EndpointType::Route => &endpoint.route,
            };
            Some(address.as_ref()?.host.as_ref()?.trim().to_owned())
        });
        hosts.filter(|host| !host.is_empty())
    }

    pub(super) fn broker_service_type(&self) -> ServiceType {
        match self.endpoints().any(|endpoint| endpoint.r#type == EndpointType::LoadBalancer) {
            true => ServiceType::LoadBalancer,
            false => ServiceType::ClusterIP,
        }
    }

    /// Gives the registration service the signer's key. The broker is exposed to the network, and never gets it.
    pub(super) fn configure_signer(&self, workload: &mut WorkloadParams, facts: &HubFacts) {
        // The work driver `broker` is of no use unless agents can join by gRPC.
        if !self.has_driver(AuthType::Grpc) && self.broker_driver() != WorkDriver::Broker {
            return;
        }
        let only_grpc = self.has_driver(AuthType::Grpc) && !self.has_driver(AuthType::Csr);
        let enabled = if only_grpc { "grpc" } else { "csr,grpc" };
        let auto_approved = self.drivers().filter_map(|driver| driver.grpc.as_ref());
        let auto_approved = auto_approved.flat_map(|grpc| &grpc.auto_approved_identities);
        workload.args.extend([
            format!("--enabled-registration-drivers={enabled}"),
            format!("--grpc-ca-file={SIGNER_DIR}/tls.crt"),
            format!("--grpc-key-file={SIGNER_DIR}/tls.key"),
        ]);
        workload.args.extend(list_flag("auto-approved-grpc-users", auto_approved));
        workload.mounts.push((SIGNER_DIR.to_owned(), MountSource::Secret(SIGNER_SECRET.to_owned())));
        if let Some(address) = self.broker_address(facts) {
            workload.args.push(format!("--broker-address={address}"));
            workload.args.push(format!("--broker-ca-file={CA_DIR}/{CA_BUNDLE_KEY}"));
            workload.mounts.push((CA_DIR.to_owned(), MountSource::ConfigMap(CA_BUNDLE.to_owned())));
        }
    }

    /// The address for join tokens: the spec's first host, or else that of the load balancer.
    fn broker_address(&self, facts: &HubFacts) -> Option<String> {
        let load_balancer_hosts =
            facts.load_balancers.get(&HubService::Broker.object_name()).into_iter().flatten();
        let host = self.broker_hosts().chain(load_balancer_hosts.cloned()).next()?;
        Some(if host.contains(':') {
            format!("[{host}]:{SERVICE_PORT}")
        } else {
            format!("{host}:{SERVICE_PORT}")
        })
    }

    pub(super) fn configure_broker(&self, workload: &mut WorkloadParams) {
        workload.port = Some(BROKER_PORT);
        workload.args.extend([
            format!("--client-ca-file={CA_DIR}/{CA_BUNDLE_KEY}"),
            format!("--server-config={SERVER_CONFIG_DIR}/config.yaml"),
        ]);
        workload.mounts.extend([
            (CA_DIR.to_owned(), MountSource::ConfigMap(CA_BUNDLE.to_owned())),
            (SERVER_CONFIG_DIR.to_owned(), MountSource::OptionalConfigMap(SERVER_CONFIG.to_owned())),
        ]);
        if self.needs_work_driver_secret() {
            workload.args.extend([
                format!("--work-driver={}", self.broker_driver().name()),
                format!("--work-driver-config={WORK_DRIVER_DIR}/config.yaml"),
                // This is Open Cluster Management's prefix, which the external broker's access rules may name.
                "--cloudevents-client-id=work-controller-$(POD_NAME)".to_owned(),
            ]);
            workload
                .mounts
                .push((WORK_DRIVER_DIR.to_owned(), MountSource::Secret(WORK_DRIVER_SECRET.to_owned())));
        }
    }

    fn drivers(&self) -> impl Iterator<Item = &HubDriver> {
        self.spec.registration_configuration.iter().flat_map(|config| &config.registration_drivers)
    }

    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.exposures()
            .filter(|exposure| exposure.protocol == Protocol::Grpc)
            .filter_map(|exposure| exposure.grpc.as_ref())
    }
}
