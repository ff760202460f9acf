//! The ClusterRoles for a hub's users, and the objects that make a namespace a team.

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule, RoleBinding, Subject};
use windrose_api::cluster::{
    BOOTSTRAP_ACCOUNT, CLIENT_SIGNER, CLUSTERADM_ACCOUNT, GRPC_SIGNER, ManagedClusterSetBinding,
    ManagedClusterSetBindingSpec, REGISTER_GROUP,
};
use windrose_api::groups::{ADDON, CERTIFICATES, CLUSTER, RBAC, WORK};
use windrose_api::object::{Object, meta, namespace};
use windrose_api::work::{APPROVE_VERB, Grant};

use crate::identity::{role_ref, subject};
use crate::rules::{MANAGE, READ, named, rule};

const VIEWER: &str = "windrose-viewer";
const DEPLOYER: &str = "windrose-deployer";
const APPROVER: &str = "windrose-approver";
pub const ADMINISTRATOR: &str = "windrose-administrator";

/// The service account in a team's namespace.
pub const TEAM_ACCOUNT: &str = "deployer";

pub fn all() -> [Object; 4] {
    let viewer = [ADDON, CLUSTER, WORK].map(|group| rule(group, &["*"], READ)).to_vec();
    // No works and no add-ons: if a cluster had the team's name, those would be every team's.
    let deployer = vec![
        rule(CLUSTER, &["*"], READ),
        rule(CLUSTER, &["placements"], MANAGE),
        rule(WORK, &["manifestworkreplicasets"], MANAGE),
    ];
    let approver =
        [deployer.clone(), vec![rule(WORK, &["manifestworkreplicasets"], &[APPROVE_VERB])]].concat();
    [(VIEWER, viewer), (DEPLOYER, deployer), (APPROVER, approver), (ADMINISTRATOR, administrator())].map(
        |(name, rules)| {
            Object::of(&ClusterRole { metadata: meta("", name), rules: Some(rules), aggregation_rule: None })
        },
    )
}

/// This role can approve any client certificate, so its holders administer the hub's own cluster too.
fn administrator() -> Vec<PolicyRule> {
    let mut rules = [ADDON, CLUSTER, REGISTER_GROUP, WORK].map(|group| rule(group, &["*"], &["*"])).to_vec();
    rules.extend([
        rule(CERTIFICATES, &["certificatesigningrequests"], &["list"]),
        rule(CERTIFICATES, &["certificatesigningrequests/approval"], &["update"]),
        named(CLIENT_SIGNER, rule(CERTIFICATES, &["signers"], &["approve"])),
        named(GRPC_SIGNER, rule(CERTIFICATES, &["signers"], &["approve"])),
        named(BOOTSTRAP_ACCOUNT, rule("", &["serviceaccounts/token"], &["create"])),
        named(CLUSTERADM_ACCOUNT, rule("", &["serviceaccounts/token"], &["create"])),
        rule("", &["namespaces", "serviceaccounts"], &["create"]),
        rule(RBAC, &["rolebindings"], &["create"]),
    ]);
    rules
}

/// A team's namespace: the cluster sets that it may deploy to, and who may deploy and approve there.
pub struct Team<'a> {
    pub name: &'a str,
    pub cluster_sets: &'a [String],
    /// What the team may do on the clusters of each cluster set.
    pub grant: &'a Grant,
    /// The groups of users who may deploy, beside the team's service account.
    pub deployers: &'a [String],
    pub approvers: &'a [String],
}

impl Team<'_> {
    /// The team's objects, in the order to create them.
    pub fn objects(&self) -> Vec<Object> {
        let account = ServiceAccount { metadata: meta(self.name, TEAM_ACCOUNT), ..ServiceAccount::default() };
        let mut objects = vec![namespace(self.name, &[])];
        objects.extend(self.cluster_sets.iter().map(|cluster_set| self.cluster_set_binding(cluster_set)));
        objects.push(Object::of(&account));
        objects.push(self.role_binding(DEPLOYER, DEPLOYER, subject(&account)));
        for (role, groups) in [(DEPLOYER, self.deployers), (APPROVER, self.approvers)] {
            objects.extend(groups.iter().map(|group| {
                let subject = Subject {
                    api_group: Some(RBAC.to_owned()),
                    kind: "Group".to_owned(),
                    name: group.clone(),
                    namespace: None,
                };
                self.role_binding(&format!("{role}:{}", group.replace(['/', '%'], "-")), role, subject)
            }));
        }
        objects
    }

    fn cluster_set_binding(&self, cluster_set: &str) -> Object {
        let grant = (*self.grant != Grant::default()).then(|| self.grant.clone());
        let spec = ManagedClusterSetBindingSpec { cluster_set: cluster_set.to_owned(), grant };
        Object::of(&ManagedClusterSetBinding { metadata: meta(self.name, cluster_set), spec, status: None })
    }

    fn role_binding(&self, name: &str, role: &str, subject: Subject) -> Object {
        let role_ref = role_ref("ClusterRole", role);
        Object::of(&RoleBinding { metadata: meta(self.name, name), role_ref, subjects: Some(vec![subject]) })
    }
}
