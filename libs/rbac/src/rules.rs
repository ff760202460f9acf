//! The RBAC rules of each part.

use k8s_openapi::api::rbac::v1::PolicyRule;
use windrose_api::Service;
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, CLIENT_SIGNER, REGISTER_GROUP};
use windrose_api::groups::{ADDON, CERTIFICATES, CLUSTER, RBAC, WORK};
use windrose_api::operator::WorkPermissions;

use crate::member;

pub const READ: &[&str] = &["get", "list", "watch"];
pub const MANAGE: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];
const INVENTORY: &[&str] = &["managedclusters", "managedclustersets", "managedclustersetbindings"];

/// No service may impersonate anyone: it acts for a caller with the caller's own token.
pub(crate) fn of_service(service: Service) -> Vec<PolicyRule> {
    let events = rule("events.k8s.io", &["events"], &["create", "patch"]);
    match service {
        Service::Placement => vec![
            rule(CLUSTER, &["managedclusters", "managedclustersets", "placements"], READ),
            rule(CLUSTER, &["managedclustersetbindings", "addonplacementscores"], &["list", "watch"]),
            rule(CLUSTER, &["placementdecisions"], &["get", "list", "watch", "create", "patch", "delete"]),
            rule(CLUSTER, &["placements", "placements/status", "placementdecisions/status"], &["patch"]),
            // Admission asks for this of whoever sets an owner reference that blocks deletion.
            rule(CLUSTER, &["placements/finalizers"], &["update"]),
            rule("events.k8s.io", &["events"], &["create"]),
        ],
        Service::Fanout => vec![
            rule(CLUSTER, INVENTORY, READ),
            rule(CLUSTER, &["placements", "placementdecisions"], READ),
            rule(WORK, &["manifestworkreplicasets"], &["get", "list", "watch", "patch"]),
            rule(WORK, &["manifestworkreplicasets/status"], &["patch"]),
            rule(WORK, &["manifestworks"], &["get", "list", "watch", "create", "patch", "delete"]),
            // Admission has checked this of the template's author.
            rule(WORK, &["manifestworks"], &["execute-as"]),
            // Replica sets that are deleted with their CRD keep their works.
            rule("apiextensions.k8s.io", &["customresourcedefinitions"], &["get"]),
            events,
        ],
        Service::Status => vec![
            rule(CLUSTER, &["managedclusters"], &["list", "watch"]),
            rule(CLUSTER, &["placements", "placementdecisions"], READ),
            rule(WORK, &["manifestworkreplicasets", "manifestworks"], READ),
            rule(WORK, &["manifestworkreplicasets/status"], &["patch"]),
        ],
        Service::Addon => of_addon(),
        Service::Registration => of_registration(),
        Service::Webhook => vec![
            rule("", &["namespaces"], &["get"]),
            // Only an approver may change the placement of a rollout that asks for approval.
            rule(WORK, &["manifestworkreplicasets"], &["list"]),
            rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        ],
    }
}

/// In the namespace that it runs in.
pub(crate) fn at_home(service: Service) -> Vec<PolicyRule> {
    let own = match service {
        // It reads which cluster a join token is for.
        Service::Webhook => return vec![rule("", &["configmaps"], &["list"])],
        Service::Fanout => vec![
            // Version 0.1.0 kept revisions in these.
            rule("apps", &["controllerrevisions"], &["get", "list", "watch", "delete"]),
            pages(&["get", "list", "watch", "create", "patch", "delete"]),
        ],
        // Beside reading pages, it records join tokens and the agents of deleted clusters.
        Service::Registration => vec![
            rule("", &["configmaps"], &["get", "list", "create", "patch", "delete"]),
            rule("", &["secrets"], &["create", "delete"]),
            named(BOOTSTRAP_ACCOUNT, rule("", &["serviceaccounts/token"], &["create"])),
        ],
        Service::Status => vec![pages(READ)],
        Service::Placement | Service::Addon => Vec::new(),
    };
    [of_replicas(), own].concat()
}

/// In the namespace of rollouts' revisions.
pub(crate) fn on_revisions(service: Service) -> Vec<PolicyRule> {
    match service {
        Service::Fanout => vec![rule("", &["secrets"], &["get", "list", "watch", "create", "delete"])],
        // They name the objects of a work that is delivered directly.
        Service::Registration | Service::Status => vec![rule("", &["secrets"], &["get"])],
        Service::Placement | Service::Addon | Service::Webhook => Vec::new(),
    }
}

pub(crate) fn of_broker_on_revisions() -> Vec<PolicyRule> {
    vec![rule("", &["secrets"], &["list", "watch"])]
}

/// In the hub's namespace: it makes works of the plan and the revisions, and writes their status back.
pub(crate) fn of_broker_at_home() -> Vec<PolicyRule> {
    [of_replicas(), vec![pages(&["get", "list", "watch", "create", "patch"])]].concat()
}

/// Those of direct delivery, which are read under every driver. A policy keeps writes to their names.
fn pages(verbs: &[&str]) -> PolicyRule {
    rule("", &["configmaps"], verbs)
}

/// In its own namespace, for a process with a queue: its replicas know of each other by their Leases.
pub fn of_replicas() -> Vec<PolicyRule> {
    vec![rule("coordination.k8s.io", &["leases"], &["get", "list", "watch", "create", "patch", "delete"])]
}

/// A template may name any role and any signer, so whoever may write templates is an administrator.
fn of_addon() -> Vec<PolicyRule> {
    let manage = &["get", "list", "watch", "create", "patch", "delete"];
    vec![
        rule(ADDON, &["clustermanagementaddons"], &["list", "watch"]),
        rule(ADDON, &["addontemplates", "addondeploymentconfigs"], READ),
        rule(ADDON, &["managedclusteraddons"], manage),
        rule(ADDON, &["clustermanagementaddons/status", "managedclusteraddons/status"], &["patch"]),
        rule(ADDON, &["clustermanagementaddons/finalizers", "managedclusteraddons/finalizers"], &["update"]),
        rule(CLUSTER, &["managedclusters"], &["get", "list", "watch", "patch"]),
        rule(CLUSTER, &["placements", "placementdecisions"], READ),
        rule(WORK, &["manifestworks"], manage),
        rule(WORK, &["manifestworks"], &["execute-as"]),
        rule(CERTIFICATES, &["certificatesigningrequests"], &["list", "watch", "delete"]),
        rule(
            CERTIFICATES,
            &["certificatesigningrequests/approval", "certificatesigningrequests/status"],
            &["patch"],
        ),
        rule(CERTIFICATES, &["signers"], &["approve", "sign"]),
        // Add-ons that are deleted with their CRD or their namespace keep their works.
        rule("apiextensions.k8s.io", &["customresourcedefinitions"], &["get"]),
        rule("", &["namespaces"], &["get"]),
        // The authority of a custom signer.
        rule("", &["secrets"], &["get"]),
        rule("", &["serviceaccounts"], manage),
        rule(RBAC, &["roles", "rolebindings"], manage),
        rule(RBAC, &["clusterroles"], &["list", "watch", "bind"]),
        rule(RBAC, &["roles"], &["bind", "escalate"]),
        rule("events.k8s.io", &["events"], &["create"]),
    ]
}

/// It has every right that it gives to agents, and so needs neither `bind` nor `escalate`.
fn of_registration() -> Vec<PolicyRule> {
    let manage = &["list", "watch", "create", "patch", "delete"];
    let own = [
        rule(CLUSTER, &["managedclusters"], &["get", "list", "watch", "update", "patch"]),
        rule(CLUSTER, &["managedclustersets"], &["list", "watch", "create", "patch"]),
        rule(CLUSTER, &["managedclustersetbindings"], &["list", "watch"]),
        rule(CLUSTER, &["managedclusters/status"], &["patch", "update"]),
        rule(CLUSTER, &["managedclustersets/status", "managedclustersetbindings/status"], &["patch"]),
        rule(REGISTER_GROUP, &["managedclusters/accept"], &["update"]),
        rule(REGISTER_GROUP, &["managedclusters/clientcertificates"], &["renew"]),
        rule(CERTIFICATES, &["certificatesigningrequests"], &["create", "get", "list", "watch"]),
        rule(CERTIFICATES, &["certificatesigningrequests/approval"], &["update"]),
        named(CLIENT_SIGNER, rule(CERTIFICATES, &["signers"], &["approve"])),
        // It signs for the broker's agents itself.
        named("open-cluster-management.io/grpc", rule(CERTIFICATES, &["signers"], &["approve", "sign"])),
        rule(CERTIFICATES, &["certificatesigningrequests/status"], &["patch"]),
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        rule("", &["namespaces"], &["list", "watch", "create", "patch"]),
        rule("rbac.authorization.k8s.io", &["clusterroles", "clusterrolebindings", "rolebindings"], manage),
        rule("coordination.k8s.io", &["leases"], &["create"]),
        rule("multicluster.x-k8s.io", &["clusterprofiles"], manage),
        rule("multicluster.x-k8s.io", &["clusterprofiles/status"], &["patch"]),
        rule(ADDON, &["managedclusteraddons"], &["patch", "delete"]),
        rule(WORK, &["manifestworks"], &["delete"]),
    ];
    own.into_iter().chain(member::registration()).chain(member::work()).chain(member::work_crd()).collect()
}

/// It acts for agents that cannot reach the API server, after asking whether each may.
pub(crate) fn of_broker() -> Vec<PolicyRule> {
    let read_and_patch = &["get", "list", "watch", "patch"];
    let rbac = &["clusterroles", "clusterrolebindings", "roles", "rolebindings"];
    let own = [
        rule("", &["namespaces"], &["get"]),
        rule("authentication.k8s.io", &["tokenreviews"], &["create"]),
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        rule("rbac.authorization.k8s.io", rbac, &["list", "watch"]),
        rule(WORK, &["manifestworks"], read_and_patch),
        rule(WORK, &["manifestworks/status"], &["patch"]),
        rule(CLUSTER, &["managedclusters"], &["get", "list", "watch", "create", "patch"]),
        rule(CLUSTER, &["managedclusters/status"], &["update"]),
        rule(CLUSTER, &["managedclustersets/join"], &["create"]),
        rule(CERTIFICATES, &["certificatesigningrequests"], &["get", "list", "watch", "create"]),
        rule("coordination.k8s.io", &["leases"], read_and_patch),
        rule(ADDON, &["managedclusteraddons"], READ),
        rule(ADDON, &["managedclusteraddons/status"], &["update"]),
        rule("events.k8s.io", &["events"], &["create", "patch"]),
    ];
    own.into_iter().chain(member::work_crd()).collect()
}

/// Where the pods run: it dials each replica of a service by itself.
pub fn of_gateway() -> Vec<PolicyRule> {
    vec![rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"])]
}

/// Asking, and no more: it can change no cluster, and list nothing.
pub(crate) fn of_bootstrap() -> Vec<PolicyRule> {
    vec![
        rule(CERTIFICATES, &["certificatesigningrequests"], &["create", "get"]),
        rule(CLUSTER, &["managedclusters"], &["create", "get"]),
        named("default", rule(CLUSTER, &["managedclustersets/join"], &["create"])),
    ]
}

pub(crate) fn of_agent_on_hub() -> Vec<PolicyRule> {
    vec![
        rule(WORK, &["manifestworks"], &["get", "list", "watch", "patch"]),
        rule(WORK, &["manifestworks/status"], &["patch"]),
        rule("", &["namespaces"], &["get"]),
    ]
}

pub fn of_agent_on_cluster(permissions: WorkPermissions) -> Vec<PolicyRule> {
    match permissions {
        WorkPermissions::All => {
            // A role can be created only by someone who has all that it grants, such as `/metrics`.
            let wildcard = vec!["*".to_owned()];
            let urls =
                PolicyRule { non_resource_urls: Some(wildcard.clone()), verbs: wildcard, ..PolicyRule::default() };
            vec![rule("*", &["*"], &["*"]), urls]
        }
        WorkPermissions::Restricted => of_restricted_agent(),
    }
}

/// What the agent itself needs, and the kinds that applications usually consist of. It has neither `bind`
/// nor `escalate`, with which a work could grant it everything else.
fn of_restricted_agent() -> Vec<PolicyRule> {
    let core = [
        "configmaps",
        "limitranges",
        "namespaces",
        "persistentvolumeclaims",
        "pods",
        "resourcequotas",
        "secrets",
        "serviceaccounts",
        "services",
    ];
    let rbac = ["roles", "rolebindings", "clusterroles", "clusterrolebindings"];
    vec![
        rule(WORK, &["appliedmanifestworks"], MANAGE),
        rule(WORK, &["appliedmanifestworks/status", "appliedmanifestworks/finalizers"], &["update", "patch"]),
        // A work's executor is checked by an access review and, for RBAC objects, a dry run in its name.
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        rule("", &["serviceaccounts"], &["impersonate"]),
        rule("coordination.k8s.io", &["leases"], MANAGE),
        // What the cluster reports of itself.
        rule("", &["nodes"], &["list", "watch"]),
        rule(CLUSTER, &["clusterclaims"], &["list", "watch"]),
        rule("about.k8s.io", &["clusterproperties"], &["list", "watch"]),
        // Health checks read these, beside pods and replica sets.
        rule("", &["events"], READ),
        rule("storage.k8s.io", &["storageclasses"], READ),
        rule("", &core, MANAGE),
        rule("apps", &["daemonsets", "deployments", "replicasets", "statefulsets"], MANAGE),
        rule("batch", &["cronjobs", "jobs"], MANAGE),
        rule("autoscaling", &["horizontalpodautoscalers"], MANAGE),
        rule("networking.k8s.io", &["ingresses", "networkpolicies"], MANAGE),
        rule("policy", &["poddisruptionbudgets"], MANAGE),
        rule("apiextensions.k8s.io", &["customresourcedefinitions"], MANAGE),
        rule("rbac.authorization.k8s.io", &rbac, MANAGE),
    ]
}

/// The same rule, for one object only.
pub fn named(name: &str, rule: PolicyRule) -> PolicyRule {
    PolicyRule { resource_names: Some(vec![name.to_owned()]), ..rule }
}

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let owned = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect();
    PolicyRule {
        api_groups: Some(vec![group.to_owned()]),
        resources: Some(owned(resources)),
        verbs: owned(verbs),
        ..PolicyRule::default()
    }
}
