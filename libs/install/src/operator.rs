//! The operators themselves, as `k8s/` and `windrose install` put them on a cluster.

use k8s_openapi::api::rbac::v1::PolicyRule;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use windrose_api::cluster::CLUSTER_LEASE;
use windrose_api::crds;
use windrose_api::groups::{ADDON, CERTIFICATES, CLUSTER, RBAC, WORK};
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{
    AgentDeployOption, ClusterManager, ClusterManagerSpec, Klusterlet, KlusterletSpec, Tracing,
};
use windrose_rbac::ServiceIdentity;
use windrose_rbac::rules::{MANAGE, named, on_peer_leases, rule};

use crate::agent;
use crate::workload::{WorkloadParams, resources};

/// The name that the image is built under. No registry has it.
pub const IMAGE: &str = concat!("localhost/windrose:", env!("CARGO_PKG_VERSION"));

const OPERATOR_GROUP: &str = "operator.open-cluster-management.io";

/// What an operator installs.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum InstallKind {
    /// A hub, for each ClusterManager
    Hub,
    /// An agent, for each Klusterlet
    Agent,
}

impl InstallKind {
    pub fn short_name(self) -> &'static str {
        match self {
            Self::Hub => "hub",
            Self::Agent => "agent",
        }
    }

    /// The name of the operator's namespace, account, role and Deployment. One cluster can have both operators.
    pub fn operator_name(self) -> String {
        format!("windrose-{}-operator", self.short_name())
    }

    /// The namespace and the name of the matching operator of Open Cluster Management.
    pub fn ocm_operator(self) -> (&'static str, &'static str) {
        ("open-cluster-management", if self == Self::Hub { "cluster-manager" } else { "klusterlet" })
    }

    pub fn crd(self) -> CustomResourceDefinition {
        let [hub, agent] = crds::operator();
        if self == Self::Hub { hub } else { agent }
    }

    pub fn identity(self) -> ServiceIdentity {
        ServiceIdentity::new(&self.operator_name(), &self.operator_name(), self.rules(), on_peer_leases())
    }

    /// The objects that install the operator, in the order to apply them.
    pub fn objects(self, image: &str, tracing: Option<Tracing>) -> Vec<Object> {
        let name = self.operator_name();
        let workload = WorkloadParams {
            namespace: name.clone(),
            name: name.clone(),
            service_account: name.clone(),
            image: image.to_owned(),
            // The kubelet ignores a pull secret that does not exist.
            has_pull_secret: true,
            args: vec![
                "serve".to_owned(),
                "operator".to_owned(),
                format!("--installs={}", self.short_name()),
            ],
            resources: resources(None),
            tracing,
            // Two versions side by side would undo each other's work.
            recreate: true,
            replicas: Some(1),
            ..WorkloadParams::default()
        };
        let own_namespace = namespace(&name, &[("pod-security.kubernetes.io/enforce", "restricted")]);
        [vec![Object::of(&self.crd()), own_namespace], self.identity().objects(), vec![workload.deployment()]]
            .concat()
    }

    /// The operator grants permissions, so it is an administrator whatever else these rules say.
    fn rules(self) -> Vec<PolicyRule> {
        let plural = if self == Self::Hub { "clustermanagers" } else { "klusterlets" };
        let mut rules = vec![
            rule(OPERATOR_GROUP, &[plural], &["get", "list", "watch", "patch"]),
            rule(OPERATOR_GROUP, &[&format!("{plural}/status")], &["patch"]),
            rule("", &["configmaps", "namespaces", "secrets", "serviceaccounts"], MANAGE),
            rule("", &["nodes", "pods"], &["get", "list"]),
            rule("apps", &["deployments"], MANAGE),
            rule("policy", &["poddisruptionbudgets"], MANAGE),
            rule("networking.k8s.io", &["networkpolicies"], MANAGE),
            rule(RBAC, &["clusterroles", "clusterrolebindings", "roles", "rolebindings"], MANAGE),
            rule(RBAC, &["clusterroles", "roles"], &["bind", "escalate"]),
            rule("apiextensions.k8s.io", &["customresourcedefinitions"], MANAGE),
            // The operator deletes a namespace only after checking that it holds nobody else's objects.
            rule("*", &["*"], &["list"]),
        ];
        match self {
            Self::Hub => rules.extend(hub_rules()),
            Self::Agent => {
                rules.push(rule(WORK, &["appliedmanifestworks"], &["list", "patch"]));
                rules.extend(agent::LEADER_ELECTION_LEASES.map(lease_deletion_rule));
            }
        }
        rules
    }
}

fn lease_deletion_rule(name: &str) -> PolicyRule {
    named(name, rule("coordination.k8s.io", &["leases"], &["get", "delete"]))
}

fn hub_rules() -> Vec<PolicyRule> {
    let admission = [
        "mutatingwebhookconfigurations",
        "validatingadmissionpolicies",
        "validatingadmissionpolicybindings",
        "validatingwebhookconfigurations",
    ];
    vec![
        rule("", &["services"], MANAGE),
        rule("autoscaling", &["horizontalpodautoscalers"], MANAGE),
        rule("admissionregistration.k8s.io", &admission, MANAGE),
        // Storage migration rewrites every object, and clean-up deletes them.
        rule("apiextensions.k8s.io", &["customresourcedefinitions/status"], &["patch"]),
        rule(CLUSTER, &["*"], &["list", "patch"]),
        rule("multicluster.x-k8s.io", &["clusterprofiles"], &["list", "patch"]),
        rule(ADDON, &["*"], &["list", "patch", "delete"]),
        rule(WORK, &["manifestworks", "manifestworkreplicasets"], &["list", "patch", "delete"]),
        rule(CERTIFICATES, &["certificatesigningrequests"], &["get", "delete"]),
        lease_deletion_rule(CLUSTER_LEASE),
        // Dry runs show whether admission is enforced.
        rule(CLUSTER, &["managedclusters"], &["create"]),
        named("default", rule(CLUSTER, &["managedclustersets/join"], &["create"])),
        rule(WORK, &["manifestworks"], &["create", "execute-as"]),
    ]
}

pub fn cluster_manager(spec: ClusterManagerSpec) -> ClusterManager {
    ClusterManager::new("cluster-manager", spec)
}

/// A Klusterlet that runs the registration agent and the work agent in one pod.
pub fn klusterlet(spec: KlusterletSpec) -> Klusterlet {
    let deploy_option = Some(AgentDeployOption { mode: Some("Singleton".to_owned()) });
    Klusterlet::new("klusterlet", KlusterletSpec { deploy_option, ..spec })
}
