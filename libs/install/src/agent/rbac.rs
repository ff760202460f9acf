//! An agent's ServiceAccounts and their permissions.

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    AggregationRule, ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use windrose_api::groups::{CLUSTER, WORK};
use windrose_api::object::{Object, meta, string_map};
use windrose_rbac::ServiceIdentity;
use windrose_rbac::rules::{MANAGE, READ, of_agent_on_cluster, rule};

use super::AgentInstallation;

/// A ClusterRole with this label, set to `true`, adds to what the works of a restricted agent may do.
const AGGREGATE_LABEL: &str = "open-cluster-management.io/aggregate-to-work";
const COORDINATION: &str = "coordination.k8s.io";

impl AgentInstallation<'_> {
    /// The accounts, roles and bindings for the managed cluster.
    pub fn managed_cluster_rbac(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        let namespace = self.managed_namespace();
        for &component in self.components() {
            let account = self.service_account(component);
            objects.push(Object::of(&ServiceAccount {
                metadata: meta(namespace, &account),
                ..Default::default()
            }));
            if component.runs_registration() {
                objects.extend(role_with_binding(
                    &self.role_name("registration"),
                    self.registration_rules(),
                    namespace,
                    &account,
                ));
            }
            if component.runs_work() {
                // The setting `permissions` changes only this role's rules, so it takes effect in one write.
                objects.extend(role_with_binding(
                    &self.role_name("work"),
                    self.work_rules(),
                    namespace,
                    &account,
                ));
                objects.push(cluster_role_binding(
                    &self.role_name("work:admin"),
                    "admin",
                    namespace,
                    &account,
                ));
                let aggregate = format!("open-cluster-management:{}-work:aggregate", self.name);
                objects.extend([
                    aggregated_role(&aggregate),
                    cluster_role_binding(&aggregate, &aggregate, namespace, &account),
                ]);
            }
        }
        objects
    }

    /// The RBAC for the cluster that the pods run on, where they need their Lease and their Secret.
    pub fn management_cluster_rbac(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        for &component in self.components() {
            let namespace = self.namespace();
            let account = self.service_account(component);
            let mut rules = vec![rule(COORDINATION, &["leases"], &["get", "create", "update", "patch"])];
            rules.extend(component.runs_registration().then(|| rule("", &["secrets"], MANAGE)));
            objects.extend(ServiceIdentity::new(&account, namespace, Vec::new(), rules).objects());
            // A hosted add-on runs here too, in a namespace of its choice.
            if self.is_hosted()
                && component.runs_registration()
                && self.feature_gates.is_enabled("AddonManagement")
            {
                objects.extend(role_with_binding(
                    &self.role_name("hosted-addons"),
                    addon_rules(),
                    namespace,
                    &account,
                ));
            }
        }
        objects
    }

    fn role_name(&self, purpose: &str) -> String {
        format!("windrose:{}:{purpose}", self.name)
    }

    fn work_rules(&self) -> Vec<PolicyRule> {
        let permissions = self.spec.work_configuration.as_ref().and_then(|work| work.permissions);
        of_agent_on_cluster(permissions.unwrap_or_default())
    }

    fn registration_rules(&self) -> Vec<PolicyRule> {
        let mut rules = vec![
            rule("", &["nodes"], &["list", "watch"]),
            rule("", &["namespaces"], &["get", "list", "watch", "create", "patch"]),
            rule(CLUSTER, &["clusterclaims"], &["list", "watch"]),
            // It reports orphaned works, and removes one when the hub asks.
            rule(WORK, &["appliedmanifestworks"], &["list", "watch", "delete"]),
            rule("about.k8s.io", &["clusterproperties"], &["list", "watch"]),
        ];
        if self.feature_gates.is_enabled("AddonManagement") {
            rules.extend(addon_rules());
        }
        rules
    }
}

/// Lets the agent store add-ons' credentials, and read their Leases.
fn addon_rules() -> Vec<PolicyRule> {
    vec![rule("", &["secrets"], MANAGE), rule(COORDINATION, &["leases"], READ)]
}

fn aggregated_role(name: &str) -> Object {
    let labelled = LabelSelector {
        match_labels: Some(string_map(&[(AGGREGATE_LABEL, "true")])),
        match_expressions: None,
    };
    let aggregation_rule = Some(AggregationRule { cluster_role_selectors: Some(vec![labelled]) });
    Object::of(&ClusterRole { metadata: meta("", name), aggregation_rule, rules: None })
}

fn role_with_binding(name: &str, rules: Vec<PolicyRule>, namespace: &str, account: &str) -> [Object; 2] {
    let role = ClusterRole { metadata: meta("", name), rules: Some(rules), aggregation_rule: None };
    [Object::of(&role), cluster_role_binding(name, name, namespace, account)]
}

fn cluster_role_binding(name: &str, role: &str, namespace: &str, account: &str) -> Object {
    Object::of(&ClusterRoleBinding {
        metadata: meta("", name),
        role_ref: RoleRef {
            api_group: "rbac.authorization.k8s.io".to_owned(),
            kind: "ClusterRole".to_owned(),
            name: role.to_owned(),
        },
        subjects: Some(vec![Subject {
            kind: "ServiceAccount".to_owned(),
            name: account.to_owned(),
            namespace: Some(namespace.to_owned()),
            api_group: None,
        }]),
    })
}
