//! The RBAC rules of each component.

use k8s_openapi::api::rbac::v1::PolicyRule;
use windrose_api::HubService;
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, CLIENT_SIGNER, REGISTER_GROUP};
use windrose_api::groups::{ADDON, CERTIFICATES, CLUSTER, RBAC, WORK};
use windrose_api::operator::WorkPermissions;
use windrose_api::work::APPROVE_VERB;

use crate::cluster_agent;

pub const READ: &[&str] = &["get", "list", "watch"];
pub const MANAGE: &[&str] = &["get", "list", "watch", "create", "update", "patch", "delete"];
const CLUSTER_RESOURCES: &[&str] = &["managedclusters", "managedclustersets", "managedclustersetbindings"];

/// A service's cluster-wide rules. No service may impersonate anyone: it acts for a caller with the caller's own token.
pub(crate) fn of_service(service: HubService) -> Vec<PolicyRule> {
    let events = rule("events.k8s.io", &["events"], &["create", "patch"]);
    match service {
        HubService::Placement => vec![
            rule(CLUSTER, &["managedclusters", "managedclustersets", "placements"], READ),
            rule(CLUSTER, &["managedclustersetbindings", "addonplacementscores"], &["list", "watch"]),
            rule(CLUSTER, &["placementdecisions"], &["get", "list", "watch", "create", "patch", "delete"]),
            rule(CLUSTER, &["placements", "placements/status", "placementdecisions/status"], &["patch"]),
            // Admission requires this of whoever sets an owner reference that blocks deletion.
            rule(CLUSTER, &["placements/finalizers"], &["update"]),
            rule("events.k8s.io", &["events"], &["create"]),
        ],
        HubService::Fanout => vec![
            rule(CLUSTER, CLUSTER_RESOURCES, READ),
            rule(CLUSTER, &["placements", "placementdecisions"], READ),
            rule(WORK, &["manifestworkreplicasets"], &["get", "list", "watch", "patch"]),
            // For the parts into which version 0.1.0 has split an app, once they are replaced. Deleting one that has
            // an approval gate needs `approve`.
            rule(WORK, &["manifestworkreplicasets"], &["delete", APPROVE_VERB]),
            rule(WORK, &["manifestworkreplicasets/status"], &["patch"]),
            rule(WORK, &["manifestworks"], &["get", "list", "watch", "create", "patch", "delete"]),
            // Admission has already checked that the template's author has this permission.
            rule(WORK, &["manifestworks"], &["execute-as"]),
            // For the Secrets that replica sets refer to. Admission has checked that their authors may read them.
            rule("", &["secrets"], &["list", "watch"]),
            // Replica sets that are deleted with their namespace or their CRD keep their works.
            rule("", &["namespaces"], &["get"]),
            rule("apiextensions.k8s.io", &["customresourcedefinitions"], &["get"]),
            events,
        ],
        HubService::Status => vec![
            rule(CLUSTER, &["managedclusters"], &["list", "watch"]),
            rule(CLUSTER, &["placements", "placementdecisions"], READ),
            rule(WORK, &["manifestworkreplicasets", "manifestworks"], READ),
            rule(WORK, &["manifestworkreplicasets/status"], &["patch"]),
        ],
        HubService::Addon => of_addon(),
        HubService::Registration => of_registration(),
        HubService::Webhook => vec![
            rule("", &["namespaces"], &["get"]),
            // Only an approver may change the placement of a rollout or an add-on that asks for approval.
            rule(WORK, &["manifestworkreplicasets"], &["list"]),
            rule(ADDON, &["clustermanagementaddons"], &["list"]),
            rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        ],
        HubService::Broker => of_broker(),
        HubService::Source => vec![
            rule(WORK, &["manifestworkreplicasets"], &["get", "list", "watch", "patch"]),
            rule(WORK, &["manifestworkreplicasets/status"], &["patch"]),
            // Admission has checked that the source's author may act as the template's executor, and read what it names.
            rule(WORK, &["manifestworks"], &["execute-as"]),
            rule("", &["secrets", "configmaps"], &["get"]),
            // A chart is rendered for the clusters that are selected.
            rule(CLUSTER, CLUSTER_RESOURCES, &["list", "watch"]),
            rule(CLUSTER, &["placements", "placementdecisions"], &["list", "watch"]),
        ],
        HubService::Operator | HubService::Gateway => Vec::new(),
    }
}

/// A service's rules in the namespace that it runs in.
pub(crate) fn in_own_namespace(service: HubService) -> Vec<PolicyRule> {
    let own = match service {
        // The webhook reads which cluster a join token is for.
        HubService::Webhook => return vec![rule("", &["configmaps"], &["list"])],
        // The gateway dials each replica of a service directly.
        HubService::Gateway => {
            return vec![rule("discovery.k8s.io", &["endpointslices"], &["list", "watch"])];
        }
        HubService::Operator => return Vec::new(),
        HubService::Fanout => vec![
            // Version 0.1.0 stored revisions as ControllerRevisions.
            rule("apps", &["controllerrevisions"], &["get", "list", "watch", "delete"]),
            on_shards(&["get", "list", "watch", "create", "patch", "delete"]),
        ],
        // Besides reading shards, the service stores join tokens and the agent identities of deleted clusters.
        HubService::Registration => vec![
            rule("", &["configmaps"], &["get", "list", "create", "patch", "delete"]),
            rule("", &["secrets"], &["create", "delete"]),
            named(BOOTSTRAP_ACCOUNT, rule("", &["serviceaccounts/token"], &["create"])),
        ],
        HubService::Status => vec![on_shards(READ)],
        // The broker builds works from plan shards and revisions, and writes their status to status shards.
        HubService::Broker => vec![on_shards(&["get", "list", "watch", "create", "patch"])],
        HubService::Placement | HubService::Addon | HubService::Source => Vec::new(),
    };
    [on_peer_leases(), own].concat()
}

/// A service's rules in the namespace that holds the revision Secrets and the bundles.
pub(crate) fn on_revisions(service: HubService) -> Vec<PolicyRule> {
    match service {
        HubService::Fanout => vec![
            rule("", &["secrets"], &["get", "list", "watch", "create", "patch", "delete"]),
            rule("", &["configmaps"], &["get", "list", "create", "patch", "delete"]),
        ],
        // Only a revision Secret or a bundle may say which objects a work has.
        HubService::Registration => vec![rule("", &["secrets", "configmaps"], &["get"])],
        HubService::Status => vec![rule("", &["secrets"], &["get"])],
        HubService::Source => vec![rule("", &["secrets", "configmaps"], &["get", "create", "patch"])],
        HubService::Broker => [vec![rule("", &["secrets"], READ)], cluster_agent::bundles()].concat(),
        HubService::Placement
        | HubService::Addon
        | HubService::Webhook
        | HubService::Operator
        | HubService::Gateway => Vec::new(),
    }
}

/// The rule for direct delivery's shards, which are read under every work driver. An admission policy limits the writes
/// to ConfigMaps that are named like shards.
fn on_shards(verbs: &[&str]) -> PolicyRule {
    rule("", &["configmaps"], verbs)
}

/// For a controller, in its own namespace: its replicas find each other by their Leases.
pub fn on_peer_leases() -> Vec<PolicyRule> {
    vec![rule("coordination.k8s.io", &["leases"], &["get", "list", "watch", "create", "patch", "delete"])]
}

/// An AddOnTemplate may name any role and any signer, so whoever may write templates is an administrator.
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
        // For the CA of a custom signer.
        rule("", &["secrets"], &["get"]),
        rule("", &["serviceaccounts"], manage),
        rule(RBAC, &["roles", "rolebindings"], manage),
        rule(RBAC, &["clusterroles"], &["list", "watch", "bind"]),
        rule(RBAC, &["roles"], &["bind", "escalate"]),
        rule("events.k8s.io", &["events"], &["create"]),
    ]
}

/// The registration service has every permission that it gives to agents, and so needs neither `bind` nor `escalate`.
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
        // The service itself signs the certificates of agents that connect through the broker.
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
    own.into_iter()
        .chain(cluster_agent::registration())
        .chain(cluster_agent::work())
        .chain(cluster_agent::work_crd())
        .collect()
}

/// The broker acts for agents that cannot reach the API server, after checking each agent's own permissions.
fn of_broker() -> Vec<PolicyRule> {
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
    own.into_iter().chain(cluster_agent::work_crd()).collect()
}

/// A join token can only ask to join: it cannot change a cluster, or list anything.
pub(crate) fn of_bootstrap() -> Vec<PolicyRule> {
    vec![
        rule(CERTIFICATES, &["certificatesigningrequests"], &["create", "get"]),
        rule(CLUSTER, &["managedclusters"], &["create", "get"]),
        named("default", rule(CLUSTER, &["managedclustersets/join"], &["create"])),
    ]
}

/// `clusteradm join` reads the hub's CAs, and installs Open Cluster Management's agent, which lists what it creates.
pub(crate) fn of_clusteradm() -> Vec<PolicyRule> {
    let mut rules = of_bootstrap();
    rules.extend([
        rule(CERTIFICATES, &["certificatesigningrequests"], &["list", "watch"]),
        rule(CLUSTER, &["managedclusters"], &["list", "watch"]),
    ]);
    let cas = ["cluster-info", "kube-root-ca.crt", "ca-bundle-configmap"];
    rules.extend(cas.map(|name| named(name, rule("", &["configmaps"], &["get"]))));
    rules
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
            let urls = PolicyRule {
                non_resource_urls: Some(wildcard.clone()),
                verbs: wildcard,
                ..PolicyRule::default()
            };
            vec![rule("*", &["*"], &["*"]), urls]
        }
        WorkPermissions::Restricted => of_restricted_agent(),
    }
}

/// What the agent itself needs, and the kinds that applications usually consist of. The agent gets neither `bind` nor
/// `escalate`, with which a work could grant it everything else.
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
        // A work's executor is checked by an access review and, for RBAC objects, by an impersonated dry run.
        rule("authorization.k8s.io", &["subjectaccessreviews"], &["create"]),
        rule("", &["serviceaccounts"], &["impersonate"]),
        rule("coordination.k8s.io", &["leases"], MANAGE),
        // The sources of the ManagedCluster's status.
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

/// Limits `rule` to the object called `name`.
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
