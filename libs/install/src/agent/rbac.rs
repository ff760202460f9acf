//! An agent's accounts, and what they may do.

use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{
    AggregationRule, ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use windrose_api::groups::{CLUSTER, WORK};
use windrose_api::object::{Object, map, meta};
use windrose_rbac::Identity;
use windrose_rbac::rules::{MANAGE, READ, of_agent_on_cluster, rule};

use super::Agent;

/// A ClusterRole with this label, set to `true`, adds to what the works of a restricted agent may do.
const AGGREGATE_LABEL: &str = "open-cluster-management.io/aggregate-to-work";
const COORDINATION: &str = "coordination.k8s.io";

impl Agent<'_> {
    /// For the managed cluster.
    pub fn managed_rights(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        let namespace = self.managed_namespace();
        for &component in self.halves() {
            let account = self.account(component);
            objects.push(Object::of(&ServiceAccount {
                metadata: meta(namespace, &account),
                ..Default::default()
            }));
            if component.registers() {
                objects.extend(grant(
                    &self.role("registration"),
                    self.registration_rules(),
                    namespace,
                    &account,
                ));
            }
            if component.works() {
                // The setting changes only this role's rules, so it takes effect in one write.
                objects.extend(grant(&self.role("work"), self.work_rules(), namespace, &account));
                objects.push(bind(&self.role("work:admin"), "admin", namespace, &account));
                let aggregate = format!("open-cluster-management:{}-work:aggregate", self.name);
                objects.extend([aggregating(&aggregate), bind(&aggregate, &aggregate, namespace, &account)]);
            }
        }
        objects
    }

    /// For the cluster that the pods run on: their Lease and their Secret.
    pub fn management_rights(&self) -> Vec<Object> {
        let mut objects = Vec::new();
        for &component in self.halves() {
            let namespace = self.namespace();
            let account = self.account(component);
            let mut rules = vec![rule(COORDINATION, &["leases"], &["get", "create", "update", "patch"])];
            rules.extend(component.registers().then(|| rule("", &["secrets"], MANAGE)));
            objects.extend(Identity::new(&account, namespace, Vec::new(), rules).objects());
            // A hosted add-on runs here too, in a namespace of its choice.
            if self.is_hosted() && component.registers() && self.gates.is_on("AddonManagement") {
                objects.extend(grant(&self.role("hosted-addons"), addon_rules(), namespace, &account));
            }
        }
        objects
    }

    fn role(&self, purpose: &str) -> String {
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
        if self.gates.is_on("AddonManagement") {
            rules.extend(addon_rules());
        }
        rules
    }
}

/// An add-on's credentials and its heartbeat.
fn addon_rules() -> Vec<PolicyRule> {
    vec![rule("", &["secrets"], MANAGE), rule(COORDINATION, &["leases"], READ)]
}

fn aggregating(name: &str) -> Object {
    let labelled =
        LabelSelector { match_labels: Some(map(&[(AGGREGATE_LABEL, "true")])), match_expressions: None };
    let aggregation_rule = Some(AggregationRule { cluster_role_selectors: Some(vec![labelled]) });
    Object::of(&ClusterRole { metadata: meta("", name), aggregation_rule, rules: None })
}

fn grant(name: &str, rules: Vec<PolicyRule>, namespace: &str, account: &str) -> [Object; 2] {
    let role = ClusterRole { metadata: meta("", name), rules: Some(rules), aggregation_rule: None };
    [Object::of(&role), bind(name, name, namespace, account)]
}

fn bind(name: &str, role: &str, namespace: &str, account: &str) -> Object {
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
