//! The Deployments that run an agent, on the cluster that the operator runs on.

use k8s_openapi::api::core::v1::HostAlias;
use serde_json::json;
use windrose_api::object::Object;
use windrose_api::operator::{AddonAuthType, AgentRegistrationConfiguration, AgentWorkConfiguration};

use super::{
    AgentComponent, AgentFacts, AgentInstallation, BOOTSTRAP_SECRET, HUB_SECRET, KUBECONFIG_DIR,
    PARKED_ANNOTATION,
};
use crate::feature_gates::NETWORK_POLICIES;
use crate::supporting::{self, AllowedIngress};
use crate::workload::{MountSource, WorkloadParams, list_flag, resources};

const BOOTSTRAP_DIR: &str = "/spoke/bootstrap";
const HUB_DIR: &str = "/spoke/hub-kubeconfig";
/// Even a single replica takes the Lease, since it may be scaled up. These timings keep its restarts short.
const LEADER_ELECTION_FLAGS: [&str; 3] = [
    "--leader-election-lease-duration=40s",
    "--leader-election-renew-deadline=30s",
    "--leader-election-retry-period=5s",
];

impl AgentInstallation<'_> {
    /// Each component's Deployment, with its PodDisruptionBudget and NetworkPolicy.
    pub fn runtime(&self, facts: &AgentFacts) -> Vec<Object> {
        let mut objects = Vec::new();
        for &component in self.components() {
            let namespace = self.namespace();
            let name = self.deployment_name(component);
            if self.feature_gates.is_enabled(NETWORK_POLICIES) {
                objects.push(supporting::network_policy(namespace, &name, AllowedIngress::Nobody));
            }
            // A separate work agent cannot start before the registration agent has got the hub's credentials.
            let is_parked = component == AgentComponent::Work && facts.joined_cluster_name.is_none();
            let workload =
                WorkloadParams { replicas: is_parked.then_some(0), ..self.workload(component, facts) };
            let mut deployment = workload.deployment();
            if is_parked {
                deployment.body["metadata"]["annotations"] = json!({PARKED_ANNOTATION: "true"});
            }
            objects.extend([deployment, supporting::disruption_budget(namespace, &name)]);
        }
        objects
    }

    fn workload(&self, component: AgentComponent, facts: &AgentFacts) -> WorkloadParams {
        let spec = self.spec;
        let environment = &facts.environment;
        let alias = spec.hub_api_server_host_alias.clone();
        let alias = alias.map(|alias| HostAlias { ip: alias.ip, hostnames: Some(vec![alias.hostname]) });
        let mut workload = WorkloadParams {
            namespace: self.namespace().to_owned(),
            name: self.deployment_name(component),
            service_account: self.service_account(component),
            image: spec
                .image
                .clone()
                .filter(|image| !image.is_empty())
                .unwrap_or_else(|| environment.image.clone()),
            has_pull_secret: environment.has_pull_secret,
            args: ["agent"]
                .into_iter()
                .chain(component.short_name())
                .chain(LEADER_ELECTION_FLAGS)
                .map(String::from)
                .collect(),
            host_aliases: alias.into_iter().collect(),
            priority_class: spec.priority_class_name.clone().filter(|class| !class.is_empty()),
            node_placement: spec.node_placement.clone(),
            resources: resources(spec.resource_requirement.as_ref()),
            tracing: spec.tracing.clone(),
            initial_replicas: environment.replicas,
            ..WorkloadParams::default()
        };
        // The registration agent stores the cluster's name itself. Only a separate work agent must be told.
        let name = spec
            .cluster_name
            .as_ref()
            .or(facts.joined_cluster_name.as_ref().filter(|_| component == AgentComponent::Work));
        workload.args.extend(list_flag("spoke-cluster-name", name));
        // A separate registration agent keeps the agent name in its certificate, which `--agent-id` would replace.
        workload.args.extend(component.runs_work().then(|| format!("--agent-id={}", facts.agent_id)));
        workload.args.extend(self.rate_flags(component));
        if self.is_hosted() {
            workload.args.push(format!("--spoke-kubeconfig={KUBECONFIG_DIR}/kubeconfig"));
            workload.args.push(format!("--terminate-on-files={KUBECONFIG_DIR}/kubeconfig"));
            workload
                .mounts
                .push((KUBECONFIG_DIR.to_owned(), MountSource::Secret(component.kubeconfig_secret())));
        }
        if component.runs_registration() {
            self.configure_registration(&mut workload);
        } else {
            workload.args.push(format!("--terminate-on-files={HUB_DIR}/{}", self.connection_key()));
            workload.mounts.push((HUB_DIR.to_owned(), MountSource::Secret(HUB_SECRET.to_owned())));
        }
        if self.uses_broker() {
            workload.args.extend(broker_flags(component, name.unwrap_or(&facts.agent_id)));
        }
        if component.runs_work() {
            workload.args.extend(work_flags(spec.work_configuration.as_ref(), environment.replicas));
            workload
                .args
                .extend(self.feature_gates.flag(&["ExecutorValidatingCaches", "RawFeedbackJsonString"]));
        }
        workload
    }

    fn configure_registration(&self, workload: &mut WorkloadParams) {
        workload.mounts.push((HUB_DIR.to_owned(), MountSource::Memory));
        if let Some(hubs) = self.multiple_hubs() {
            for (index, secret) in hubs.kube_config_secrets.iter().enumerate() {
                workload.args.push(format!("--bootstrap-kubeconfigs={BOOTSTRAP_DIR}-{index}/kubeconfig"));
                workload
                    .mounts
                    .push((format!("{BOOTSTRAP_DIR}-{index}"), MountSource::Secret(secret.name.clone())));
            }
            workload
                .args
                .push(format!("--hub-connection-timeout-seconds={}", hubs.hub_connection_timeout_seconds));
        } else {
            workload.args.push(format!("--bootstrap-kubeconfig={BOOTSTRAP_DIR}/kubeconfig"));
            workload
                .mounts
                .push((BOOTSTRAP_DIR.to_owned(), MountSource::Secret(BOOTSTRAP_SECRET.to_owned())));
        }
        let urls = self.spec.external_server_urls.iter().map(|server| &server.url);
        workload.args.extend(list_flag("spoke-external-server-urls", urls));
        workload.args.extend(self.spec.registration_configuration.iter().flat_map(registration_flags));
        workload.args.extend(self.feature_gates.flag(&[
            "ClusterClaim",
            "AddonManagement",
            "ClusterProperty",
            "MultipleHubs",
        ]));
    }

    /// When both components run in one process, the larger of their limits applies.
    fn rate_flags(&self, component: AgentComponent) -> impl Iterator<Item = String> {
        let registration =
            self.spec.registration_configuration.as_ref().filter(|_| component.runs_registration());
        let work = self.spec.work_configuration.as_ref().filter(|_| component.runs_work());
        let qps = registration.map(|config| config.kube_api_qps).max(work.map(|config| config.kube_api_qps));
        let burst =
            registration.map(|config| config.kube_api_burst).max(work.map(|config| config.kube_api_burst));
        [positive_flag("kube-api-qps", qps), positive_flag("kube-api-burst", burst)].into_iter().flatten()
    }
}

fn broker_flags(component: AgentComponent, client_id: &str) -> Vec<String> {
    let mut flags = Vec::new();
    if component.runs_registration() {
        flags.extend([
            "--registration-auth=grpc".to_owned(),
            format!("--grpc-bootstrap-config={BOOTSTRAP_DIR}/config.yaml"),
            format!("--grpc-config={HUB_DIR}/config.yaml"),
        ]);
    }
    if component.runs_work() {
        flags.extend([
            "--workload-source-driver=grpc".to_owned(),
            format!("--workload-source-config={HUB_DIR}/config.yaml"),
            format!(
                "--cloudevents-client-id={client_id}-{}-agent",
                component.short_name().unwrap_or("klusterlet")
            ),
        ]);
    }
    flags
}

fn registration_flags(settings: &AgentRegistrationConfiguration) -> impl Iterator<Item = String> {
    let annotations = settings.cluster_annotations.iter().map(|(key, value)| format!("{key}={value}"));
    let claims = settings.cluster_claim_configuration.as_ref();
    let addons = settings.add_on_kube_client_registration_driver.as_ref();
    let by_token = addons.is_some_and(|driver| driver.auth_type == Some(AddonAuthType::Token));
    let flags = [
        positive_flag("client-cert-expiration-seconds", settings.client_cert_expiration_seconds),
        list_flag("cluster-annotations", annotations),
        claims
            .map(|config| format!("--max-custom-cluster-claims={}", config.max_custom_cluster_claims.max(0))),
        claims.and_then(|config| {
            list_flag("reserved-cluster-claim-suffixes", &config.reserved_cluster_claim_suffixes)
        }),
        by_token.then(|| "--addon-kubeclient-registration-auth=token".to_owned()),
        positive_flag(
            "addon-token-expiration-seconds",
            addons.and_then(|driver| driver.token.as_ref()?.expiration_seconds),
        ),
    ];
    flags.into_iter().flatten()
}

fn work_flags(settings: Option<&AgentWorkConfiguration>, replicas: i32) -> impl Iterator<Item = String> {
    let interval = settings.and_then(|work| work.status_sync_interval.as_deref());
    let grace = settings.and_then(|work| work.applied_manifest_work_eviction_grace_period.as_deref());
    let flags = [
        positive_flag("hub-kube-api-qps", settings.map(|work| work.hub_kube_api_qps)),
        positive_flag("hub-kube-api-burst", settings.map(|work| work.hub_kube_api_burst)),
        list_flag("appliedmanifestwork-eviction-grace-period", grace),
        // One replica means a small cluster, whose API server is polled less often.
        list_flag("status-sync-interval", interval.or((replicas == 1).then_some("60s"))),
    ];
    flags.into_iter().flatten()
}

/// Zero leaves a flag at its default.
fn positive_flag(name: &str, value: Option<impl Into<i64>>) -> Option<String> {
    value.map(Into::<i64>::into).filter(|&value| value > 0).map(|value| format!("--{name}={value}"))
}
