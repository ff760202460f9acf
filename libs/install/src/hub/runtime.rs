//! What runs a hub's services, on the cluster that the operator runs on.

use k8s_openapi::api::core::v1::{HostAlias, ServiceAccount};
use windrose_api::Service;
use windrose_api::object::{Object, meta};
use windrose_api::operator::{ServiceType, WorkDriver};
use windrose_rbac::{Identity, rules};

use super::{CA_BUNDLE, CA_BUNDLE_KEY, Facts, Hub, KUBECONFIG_DIR, PORT, Part};
use crate::supporting::{self, Callers};
use crate::feature_gates::NETWORK_POLICIES;
use crate::workload::{Source, Workload, given_resources, list_flag, resources};

const GRPC_PORT: i32 = 8443;
const WEBHOOK_PORT: i32 = 9443;
const TLS_DIR: &str = "/var/run/secrets/tls";
pub(super) const CA_DIR: &str = "/var/run/secrets/ca";
const POD_CA_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";

impl Hub<'_> {
    pub fn services(&self) -> Vec<Object> {
        let service = |component: Part| {
            let r#type = match (component, &self.spec.gateway) {
                (Part::Gateway, Some(gateway)) => gateway.service_type,
                (Part::Broker, _) => self.broker_service_type(),
                _ => ServiceType::ClusterIP,
            };
            supporting::service(self.namespace, &component.name(), r#type, &[("https", PORT)])
        };
        self.parts().into_iter().map(service).collect()
    }

    /// Each part's Deployment, with all that goes with it but its Service.
    pub fn runtime(&self, facts: &Facts) -> Vec<Object> {
        let mut objects = Vec::new();
        let gateway = Part::Gateway.name();
        for component in self.parts() {
            let namespace = self.namespace;
            let name = component.name();
            if component == Part::Gateway {
                objects.extend(Identity::new(&name, namespace, Vec::new(), rules::of_gateway()).objects());
            } else if self.is_hosted() || component == Part::Operator {
                objects.push(Object::of(&ServiceAccount {
                    metadata: meta(namespace, &name),
                    ..Default::default()
                }));
            }
            if self.gates.is_on(NETWORK_POLICIES) {
                let allowed = if is_backend(component) { Callers::PodsOf(&gateway) } else { Callers::Anyone };
                objects.push(supporting::network_policy(namespace, &name, allowed));
            }
            objects.push(self.workload(component, facts).deployment());
            objects.push(supporting::disruption_budget(namespace, &name));
            let autoscaling = self.spec.services.get(component.word()).and_then(|service| service.autoscaling.as_ref());
            objects.extend(autoscaling.map(|settings| supporting::autoscaler(namespace, &name, settings)));
        }
        objects
    }

    fn workload(&self, component: Part, facts: &Facts) -> Workload {
        let spec = self.spec;
        let environment = &facts.surroundings;
        let overrides = spec.services.get(component.word()).cloned().unwrap_or_default();
        let mut workload = Workload {
            namespace: self.namespace.to_owned(),
            name: component.name(),
            account: component.name(),
            tokenless: self.is_hosted() && component != Part::Gateway,
            image: spec.image.clone().filter(|image| !image.is_empty()).unwrap_or_else(|| environment.image.clone()),
            has_pull_secret: environment.has_pull_secret,
            args: vec![
                "serve".to_owned(),
                component.word().to_owned(),
                format!("--tls-cert-file={TLS_DIR}/tls.crt"),
                format!("--tls-private-key-file={TLS_DIR}/tls.key"),
            ],
            mounts: vec![(TLS_DIR.to_owned(), Source::Secret(component.certificate_secret()))],
            port: Some(GRPC_PORT),
            nodes: spec.node_placement.clone(),
            resources: overrides
                .resources
                .as_ref()
                .map_or_else(|| resources(spec.resource_requirement.as_ref()), given_resources),
            tracing: spec.tracing.clone(),
            replicas: overrides.replicas,
            first_replicas: overrides.autoscaling.map_or(environment.replicas, |autoscaling| autoscaling.min_replicas),
            ..Workload::default()
        };
        workload.args.extend(environment.tls_flags.iter().cloned());
        if self.is_hosted() && component != Part::Gateway {
            workload.args.push(format!("--kubeconfig={KUBECONFIG_DIR}/kubeconfig"));
            workload.mounts.push((KUBECONFIG_DIR.to_owned(), Source::Secret(component.kubeconfig_secret())));
        }
        match component {
            Part::Gateway => self.as_gateway(&mut workload, facts),
            Part::Service(Service::Registration) => self.as_registration(&mut workload, facts),
            Part::Service(Service::Webhook) => self.as_webhook(&mut workload),
            Part::Service(Service::Fanout) => self.as_fanout(&mut workload),
            Part::Broker => self.as_broker(&mut workload),
            Part::Service(_) | Part::Operator => {}
        }
        workload
    }

    /// The backends are in its hosts file, so the API stays up when the cluster's DNS does not.
    fn as_gateway(&self, workload: &mut Workload, facts: &Facts) {
        workload.args.push("--discover-replicas".to_owned());
        workload.args.push(format!("--backend-ca-file={CA_DIR}/{CA_BUNDLE_KEY}"));
        workload.mounts.push((CA_DIR.to_owned(), Source::ConfigMap(CA_BUNDLE.to_owned())));
        for component in self.parts().into_iter().filter(|&component| is_backend(component)) {
            workload.args.push(format!("--backend={}=https://{}", component.word(), self.host(component)));
            let alias = |ip: &String| HostAlias { ip: ip.clone(), hostnames: Some(vec![self.host(component)]) };
            workload.host_aliases.extend(facts.addresses.get(&component.name()).map(alias));
        }
    }

    fn as_registration(&self, workload: &mut Workload, facts: &Facts) {
        let settings = self.spec.registration_configuration.clone().unwrap_or_default();
        let trusted = settings.registration_drivers.into_iter().filter_map(|driver| driver.csr);
        let gates = ["DefaultClusterSet", "ResourceCleanup", "ManagedClusterAutoApproval", "ClusterProfile"];
        let flags = [
            list_flag("hub-url", self.spec.hub_url.as_ref().or(facts.hub_url.as_ref())),
            (!self.is_hosted()).then(|| format!("--hub-ca-file={POD_CA_FILE}")),
            list_flag("cluster-auto-approval-users", settings.auto_approve_users),
            list_flag("auto-approved-csr-users", trusted.flat_map(|csr| csr.auto_approved_identities)),
            self.gates.flag(&gates),
        ];
        workload.args.extend(flags.into_iter().flatten());
        self.as_signer(workload);
    }

    fn as_webhook(&self, workload: &mut Workload) {
        let bind = self.webhook_bind();
        workload.port = bind.map(|bind| bind.port).filter(|&port| port > 0).or(Some(WEBHOOK_PORT));
        workload.admin_port = bind.map(|bind| bind.health_probe_port).filter(|&port| port > 0);
        workload.host_network = bind.is_some_and(|bind| bind.host_network);
        workload.args.extend(self.gates.flag(&["DefaultClusterSet"]));
    }

    fn as_fanout(&self, workload: &mut Workload) {
        workload.args.extend(self.gates.flag(&["CleanUpCompletedManifestWork"]));
        if self.work_driver() != WorkDriver::Kube {
            workload.args.push(format!("--work-driver={}", self.work_driver().word()));
        }
    }
}

fn is_backend(component: Part) -> bool {
    ![Part::Gateway, Part::WEBHOOK, Part::Broker].contains(&component)
}
