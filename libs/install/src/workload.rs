//! A Deployment of the Windrose image, which passes the `restricted` Pod Security level.

use std::collections::BTreeMap;

use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment};
use k8s_openapi::api::core::v1::{
    Capabilities, ConfigMapVolumeSource, Container, ContainerPort, EmptyDirVolumeSource, EnvVar,
    EnvVarSource, HTTPGetAction, HostAlias, Lifecycle, LifecycleHandler, LocalObjectReference,
    ObjectFieldSelector, PodSpec, PodTemplateSpec, Probe, ResourceRequirements, SeccompProfile,
    SecretVolumeSource, SecurityContext, SleepAction, TopologySpreadConstraint, Volume, VolumeMount,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::json;
use windrose_api::addon::{self, ComputeResources, NodePlacement};
use windrose_api::object::{Object, meta, string_map};
use windrose_api::operator::{ResourceClass, ResourceRequirement, Tracing};

/// The image pull Secret. It is copied from the operator's namespace to wherever pods run.
pub const PULL_SECRET: &str = "open-cluster-management-image-pull-credentials";
/// A ConfigMap in the operator's namespace, with the TLS settings of every listener.
pub const TLS_PROFILE: &str = "ocm-tls-profile";
/// The label on each pod whose value is the name of the pod's Deployment.
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const PART_OF: (&str, &str) = ("app.kubernetes.io/part-of", "windrose");
pub(crate) const OTLP_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
pub(crate) const ADMIN_PORT: i32 = 8000;
/// A terminating pod keeps serving for this long, until no node sends it new connections.
const PRE_STOP_SLEEP_SECONDS: i64 = 5;

/// The settings that come from the operator and its cluster, rather than from a spec.
#[derive(Clone, Debug, Default)]
pub struct OperatorEnvironment {
    /// The image for a spec that names none.
    pub image: String,
    /// The replicas that a new Deployment starts with.
    pub replicas: i32,
    pub has_pull_secret: bool,
    /// The flags that apply [`TLS_PROFILE`] to every listener.
    pub tls_flags: Vec<String>,
}

/// What a volume holds.
#[derive(Clone)]
pub(crate) enum MountSource {
    Secret(String),
    ConfigMap(String),
    OptionalConfigMap(String),
    Memory,
    Disk,
}

/// Everything that differs between Windrose's Deployments.
#[derive(Clone, Default)]
pub(crate) struct WorkloadParams {
    pub namespace: String,
    pub name: String,
    pub service_account: String,
    /// Whether the pod gets no token for the cluster that it runs on.
    pub tokenless: bool,
    pub image: String,
    pub has_pull_secret: bool,
    pub args: Vec<String>,
    /// Each volume, with its mount path.
    pub mounts: Vec<(String, MountSource)>,
    /// The port that a Service targets. If there is one, the readiness probe uses `/readyz`.
    pub port: Option<i32>,
    pub admin_port: Option<i32>,
    pub host_network: bool,
    pub host_aliases: Vec<HostAlias>,
    pub priority_class: Option<String>,
    pub node_placement: Option<NodePlacement>,
    pub resources: ResourceRequirements,
    pub tracing: Option<Tracing>,
    /// Whether the old pods end before the new ones start.
    pub recreate: bool,
    /// If `None`, the Deployment starts with `initial_replicas`, and users may scale it.
    pub replicas: Option<i32>,
    pub initial_replicas: i32,
}

impl WorkloadParams {
    pub(crate) fn deployment(&self) -> Object {
        let labels = string_map(&[(NAME_LABEL, &self.name), PART_OF]);
        let deployment = Deployment {
            metadata: ObjectMeta { labels: Some(labels.clone()), ..meta(&self.namespace, &self.name) },
            spec: Some(DeploymentSpec {
                replicas: self.replicas,
                selector: selector(&self.name),
                strategy: Some(self.strategy()),
                template: PodTemplateSpec {
                    metadata: Some(ObjectMeta { labels: Some(labels), ..ObjectMeta::default() }),
                    spec: Some(self.pod()),
                },
                ..DeploymentSpec::default()
            }),
            status: None,
        };
        let initial_replicas = self.replicas.is_none().then_some(self.initial_replicas);
        Object { initial_replicas, ..Object::of(&deployment) }
    }

    fn strategy(&self) -> DeploymentStrategy {
        if self.recreate {
            return DeploymentStrategy { type_: Some("Recreate".to_owned()), rolling_update: None };
        }
        // A node's port is free only once the old pod has gone.
        let (surge, unavailable) = if self.host_network { (0, 1) } else { (1, 0) };
        DeploymentStrategy {
            type_: Some("RollingUpdate".to_owned()),
            rolling_update: Some(RollingUpdateDeployment {
                max_surge: Some(IntOrString::Int(surge)),
                max_unavailable: Some(IntOrString::Int(unavailable)),
            }),
        }
    }

    fn pod(&self) -> PodSpec {
        let nodes = self.node_placement.clone().unwrap_or_default();
        let spread =
            ["topology.kubernetes.io/zone", "kubernetes.io/hostname"].map(|key| TopologySpreadConstraint {
                topology_key: key.to_owned(),
                max_skew: 1,
                when_unsatisfiable: "ScheduleAnyway".to_owned(),
                label_selector: Some(selector(&self.name)),
                ..TopologySpreadConstraint::default()
            });
        PodSpec {
            containers: vec![self.container()],
            service_account_name: Some(self.service_account.clone()),
            automount_service_account_token: self.tokenless.then_some(false),
            // The variables of a Service named windrose-… would look like our own settings.
            enable_service_links: Some(false),
            image_pull_secrets: self
                .has_pull_secret
                .then(|| vec![LocalObjectReference { name: PULL_SECRET.to_owned() }]),
            volumes: non_empty(self.mounts.iter().map(|(path, source)| volume(path, source))),
            host_network: self.host_network.then_some(true),
            dns_policy: self.host_network.then(|| "ClusterFirstWithHostNet".to_owned()),
            host_aliases: non_empty(self.host_aliases.iter().cloned()),
            priority_class_name: self.priority_class.clone(),
            node_selector: nodes.node_selector,
            tolerations: nodes.tolerations,
            topology_spread_constraints: Some(spread.to_vec()),
            ..PodSpec::default()
        }
    }

    fn container(&self) -> Container {
        let admin_port = self.admin_port.unwrap_or(ADMIN_PORT);
        let listeners = [("listen", self.port), ("admin-listen", Some(admin_port))];
        let listeners =
            listeners.into_iter().filter_map(|(flag, port)| Some(format!("--{flag}=[::]:{}", port?)));
        let ports =
            [("https", self.port), ("admin", Some(admin_port))].into_iter().filter_map(|(name, port)| {
                let name = Some(name.to_owned());
                let protocol = Some("TCP".to_owned());
                Some(ContainerPort { name, protocol, container_port: port?, ..ContainerPort::default() })
            });
        let mounts = self.mounts.iter().map(|(path, source)| VolumeMount {
            name: volume_name(path),
            mount_path: path.clone(),
            read_only: (!matches!(source, MountSource::Memory | MountSource::Disk)).then_some(true),
            ..VolumeMount::default()
        });
        let pre_stop_sleep = LifecycleHandler {
            sleep: Some(SleepAction { seconds: PRE_STOP_SLEEP_SECONDS }),
            ..Default::default()
        };
        Container {
            name: "windrose".to_owned(),
            image: Some(self.image.clone()),
            args: Some(self.args.iter().cloned().chain(listeners).collect()),
            env: Some(self.env()),
            ports: non_empty(ports),
            volume_mounts: non_empty(mounts),
            resources: Some(self.resources.clone()),
            // An agent's /readyz fails until its cluster is accepted, which must not block an upgrade.
            readiness_probe: Some(probe(if self.port.is_some() { "/readyz" } else { "/healthz" }, 2, 3)),
            liveness_probe: Some(probe("/healthz", 10, 6)),
            lifecycle: self
                .port
                .map(|_| Lifecycle { pre_stop: Some(pre_stop_sleep), ..Lifecycle::default() }),
            security_context: Some(restricted_security_context()),
            termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
            ..Container::default()
        }
    }

    fn env(&self) -> Vec<EnvVar> {
        let pod_fields =
            [("POD_NAME", "metadata.name"), ("POD_NAMESPACE", "metadata.namespace")].map(|(name, path)| {
                let field =
                    ObjectFieldSelector { field_path: path.to_owned(), api_version: Some("v1".to_owned()) };
                let source = EnvVarSource { field_ref: Some(field), ..EnvVarSource::default() };
                EnvVar { name: name.to_owned(), value: None, value_from: Some(source) }
            });
        let tracing = self.tracing.iter().map(|tracing| EnvVar {
            name: OTLP_VARIABLE.to_owned(),
            value: Some(tracing.endpoint.clone()),
            value_from: None,
        });
        pod_fields.into_iter().chain(tracing).collect()
    }
}

pub(crate) fn restricted_security_context() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        capabilities: Some(Capabilities { add: None, drop: Some(vec!["ALL".to_owned()]) }),
        read_only_root_filesystem: Some(true),
        run_as_non_root: Some(true),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
        ..SecurityContext::default()
    }
}

pub(crate) fn selector(name: &str) -> LabelSelector {
    LabelSelector { match_labels: Some(string_map(&[(NAME_LABEL, name)])), match_expressions: None }
}

pub(crate) fn probe(path: &str, period_seconds: i32, failures: i32) -> Probe {
    let port = IntOrString::String("admin".to_owned());
    Probe {
        http_get: Some(HTTPGetAction { path: Some(path.to_owned()), port, ..HTTPGetAction::default() }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        failure_threshold: Some(failures),
        ..Probe::default()
    }
}

fn volume(path: &str, source: &MountSource) -> Volume {
    let mut volume = Volume { name: volume_name(path), ..Volume::default() };
    match source.clone() {
        MountSource::Secret(name) => {
            volume.secret = Some(SecretVolumeSource { secret_name: Some(name), ..Default::default() });
        }
        MountSource::ConfigMap(name) => {
            volume.config_map = Some(ConfigMapVolumeSource { name, ..Default::default() });
        }
        MountSource::OptionalConfigMap(name) => {
            let optional = Some(true);
            volume.config_map = Some(ConfigMapVolumeSource { name, optional, ..Default::default() });
        }
        MountSource::Disk => volume.empty_dir = Some(EmptyDirVolumeSource::default()),
        MountSource::Memory => {
            volume.empty_dir =
                Some(EmptyDirVolumeSource { medium: Some("Memory".to_owned()), size_limit: None });
        }
    }
    volume
}

fn volume_name(path: &str) -> String {
    path.rsplit('/').next().unwrap_or(path).to_owned()
}

fn non_empty<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(items.collect::<Vec<_>>()).filter(|items| !items.is_empty())
}

/// `--name=a,b`, unless there are no values.
pub(crate) fn list_flag(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Option<String> {
    non_empty(values.into_iter().map(Into::<String>::into))
        .map(|values| format!("--{name}={}", values.join(",")))
}

pub(crate) fn resources(requirement: Option<&ResourceRequirement>) -> ResourceRequirements {
    match requirement.map(|requirement| (requirement.r#type, &requirement.resource_requirements)) {
        Some((ResourceClass::BestEffort, _)) => ResourceRequirements::default(),
        Some((ResourceClass::ResourceRequirement, Some(given))) => given_resources(given),
        _ => {
            let requests = [("cpu", "2m"), ("memory", "16Mi")];
            let requests = requests.map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned())));
            ResourceRequirements { requests: Some(requests.into()), ..ResourceRequirements::default() }
        }
    }
}

pub(crate) fn given_resources(given: &ComputeResources) -> ResourceRequirements {
    let amounts = |amounts: &BTreeMap<String, addon::Quantity>| {
        let text = |amount| Quantity(json!(amount).to_string().trim_matches('"').to_owned());
        amounts.iter().map(|(name, amount)| (name.clone(), text(amount.clone()))).collect()
    };
    ResourceRequirements {
        requests: given.requests.as_ref().map(amounts),
        limits: given.limits.as_ref().map(amounts),
        claims: given.claims.clone(),
    }
}
