//! The hub's roles and bindings, and what they grant. No I/O.
//!
//! The API server scans every ClusterRoleBinding for each review, and each cluster adds one. Here bindings are
//! indexed by subject.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use serde::Deserialize;
use windrose_controller::Key;

use super::{AgentPermission, CallerIdentity};

/// Roles and bindings, indexed to look up what a subject is granted. The key of a cluster-scoped object has an empty
/// namespace.
#[derive(Default)]
pub(super) struct RbacIndex {
    roles: HashMap<Key, Vec<PolicyRule>>,
    bindings: HashMap<Key, Binding>,
    /// The roles bound to each subject, once for each binding.
    roles_by_subject: HashMap<BoundSubject, Vec<Key>>,
}

/// The fields that are read from a Role, a ClusterRole, a RoleBinding or a ClusterRoleBinding.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RbacView {
    rules: Option<Vec<PolicyRule>>,
    role_ref: Option<RoleRef>,
    subjects: Option<Vec<Subject>>,
}

/// A RoleBinding or a ClusterRoleBinding, as it is indexed.
#[derive(PartialEq)]
struct Binding {
    role: Key,
    subjects: Vec<BoundSubject>,
}

/// A user or a group, in the scope of the binding that names it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct BoundSubject {
    /// The binding's namespace. Empty for a ClusterRoleBinding.
    namespace: Arc<str>,
    is_group: bool,
    name: Arc<str>,
}

impl RbacIndex {
    /// Stores the role, or removes it for `None`. Returns whether anyone may have lost a permission.
    pub(super) fn set_role(&mut self, key: Key, object: Option<RbacView>) -> bool {
        let old = self.roles.remove(&key);
        let new = object.and_then(|role| role.rules);
        let has_changed = old.is_some() && old != new;
        self.roles.extend(new.map(|rules| (key, rules)));
        has_changed
    }

    /// Like [`RbacIndex::set_role`], for a binding.
    pub(super) fn set_binding(&mut self, key: Key, object: Option<RbacView>) -> bool {
        let old = self.bindings.remove(&key);
        let new = object.and_then(|binding| Binding::of(&key.namespace, binding));
        let has_changed = old.is_some() && old != new;
        if let Some(Binding { role, subjects: bound_subjects }) = old {
            for bound_subject in bound_subjects {
                let Some(roles) = self.roles_by_subject.get_mut(&bound_subject) else { continue };
                if let Some(position) = roles.iter().position(|bound_role| *bound_role == role) {
                    roles.swap_remove(position);
                }
                if roles.is_empty() {
                    self.roles_by_subject.remove(&bound_subject);
                }
            }
        }
        if let Some(binding) = new {
            for bound_subject in &binding.subjects {
                self.roles_by_subject.entry(bound_subject.clone()).or_default().push(binding.role.clone());
            }
            self.bindings.insert(key, binding);
        }
        has_changed
    }

    /// Whether `identity` has the permission, in the cluster's namespace or cluster-wide.
    pub(super) fn grants(
        &self,
        identity: &CallerIdentity,
        cluster: &str,
        permission: &AgentPermission,
    ) -> bool {
        let names = identity.groups.iter().map(|group| (true, group)).chain([(false, &identity.user)]);
        let bound_subjects = names.flat_map(|(is_group, name)| {
            [permission.namespace(cluster), ""].map(|namespace| BoundSubject {
                namespace: namespace.into(),
                is_group,
                name: name.as_str().into(),
            })
        });
        let roles =
            bound_subjects.filter_map(|bound_subject| self.roles_by_subject.get(&bound_subject)).flatten();
        roles.filter_map(|role| self.roles.get(role)).flatten().any(|rule| permission.is_granted_by(rule))
    }
}

impl Binding {
    fn of(namespace: &Arc<str>, RbacView { role_ref, subjects, .. }: RbacView) -> Option<Self> {
        let RoleRef { kind, name, .. } = role_ref?;
        let role = match &*kind {
            "ClusterRole" => Key::new("", name),
            "Role" if !namespace.is_empty() => Key::new(namespace.clone(), name),
            _ => return None,
        };
        let bound_subject = |subject: Subject| {
            let name = match &*subject.kind {
                "User" | "Group" => subject.name,
                "ServiceAccount" => {
                    let account_namespace =
                        subject.namespace.as_deref().filter(|name| !name.is_empty()).unwrap_or(namespace);
                    (!account_namespace.is_empty())
                        .then(|| format!("system:serviceaccount:{account_namespace}:{}", subject.name))?
                }
                _ => return None,
            };
            Some(BoundSubject {
                namespace: namespace.clone(),
                is_group: subject.kind == "Group",
                name: name.into(),
            })
        };
        Some(Self { role, subjects: subjects.into_iter().flatten().filter_map(bound_subject).collect() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use windrose_cloudevents::{Action, DataType};

    use super::*;

    fn view(value: Value) -> Option<RbacView> {
        serde_json::from_value(value).unwrap()
    }

    fn binding(role_kind: &str, subject_kind: &str, name: &str) -> Option<RbacView> {
        let role = json!({"apiGroup": "", "kind": role_kind, "name": "r"});
        view(json!({"roleRef": role, "subjects": [{"kind": subject_kind, "name": name}]}))
    }

    fn role(group: &str, resource: &str, verb: &str, names: &[&str]) -> Option<RbacView> {
        view(json!({"rules": [
            {"apiGroups": [group], "resources": [resource], "verbs": [verb], "resourceNames": names},
        ]}))
    }

    fn has_any(rbac: &RbacIndex, permissions: &[AgentPermission]) -> bool {
        let identity = CallerIdentity::new("system:serviceaccount:a:me".into(), vec!["us".into()]);
        permissions.iter().any(|permission| rbac.grants(&identity, "a", permission))
    }

    fn may_report(rbac: &RbacIndex, data: DataType) -> bool {
        has_any(rbac, &AgentPermission::to_publish(data.status(Action::Update), "a", "a"))
    }

    #[test]
    fn a_role_binding_grants_nothing_on_a_kind_without_a_namespace() {
        let mut rbac = RbacIndex::default();
        rbac.set_role(Key::new("", "r"), role("*", "*", "*", &[]));
        rbac.set_binding(Key::new("a", "b"), binding("ClusterRole", "Group", "us"));
        let create = |data: DataType| AgentPermission::to_publish(data.spec(Action::Create), "a", "a");
        let permissions = [
            create(DataType::Clusters),
            create(DataType::SigningRequests),
            vec![AgentPermission::to_join_cluster_set("s")],
        ]
        .concat();
        assert!(!has_any(&rbac, &permissions));
        assert!(
            permissions.iter().all(|permission| permission.attributes("a").namespace.unwrap().is_empty())
        );
    }

    #[test]
    fn a_rule_must_match_in_every_part() {
        let group = "cluster.open-cluster-management.io";
        for (rules, is_granted) in [
            (role("*", "*", "*", &[]), true),
            (role(group, "managedclusters/status", "patch", &["a"]), true),
            (role(group, "*/status", "update", &[]), true),
            (role(group, "managedclusters", "*", &[]), false),
            (role(group, "managedclusters/*", "*", &[]), false),
            (role(group, "*", "get", &[]), false),
            (role(group, "*", "*", &["b", "*"]), false),
            (role("", "*", "*", &[]), false),
            (view(json!({"rules": [{"nonResourceURLs": ["*"], "verbs": ["*"]}]})), false),
        ] {
            let mut rbac = RbacIndex::default();
            rbac.set_role(Key::new("", "r"), rules.clone());
            rbac.set_binding(Key::new("", "b"), binding("ClusterRole", "Group", "us"));
            assert_eq!(may_report(&rbac, DataType::Clusters), is_granted, "{rules:?}");
        }
    }

    #[test]
    fn a_binding_holds_in_its_namespace_and_for_its_kind_of_subject() {
        for (of_role, of_binding, bound, is_granted) in [
            ("", "a", binding("ClusterRole", "Group", "us"), true),
            ("a", "a", binding("Role", "ServiceAccount", "me"), true),
            ("a", "a", binding("Role", "User", "system:serviceaccount:a:me"), true),
            ("", "b", binding("ClusterRole", "Group", "us"), false),
            ("", "a", binding("ClusterRole", "User", "us"), false),
            ("", "a", binding("Role", "Group", "us"), false),
            ("", "", binding("Role", "Group", "us"), false),
            ("a", "a", binding("ClusterRole", "Group", "us"), false),
            ("", "", binding("ClusterRole", "ServiceAccount", "me"), false),
        ] {
            let mut rbac = RbacIndex::default();
            rbac.set_role(Key::new(of_role, "r"), role("*", "*", "*", &[]));
            rbac.set_binding(Key::new(of_binding, "b"), bound.clone());
            assert_eq!(
                may_report(&rbac, DataType::Works),
                is_granted,
                "{of_role:?} {of_binding:?} {bound:?}"
            );
        }
    }

    #[test]
    fn a_permission_lasts_until_its_last_binding_has_gone() {
        let mut rbac = RbacIndex::default();
        let bound = || binding("ClusterRole", "Group", "us");
        assert!(!rbac.set_role(Key::new("", "r"), role("*", "*", "*", &[])));
        for name in ["one", "two", "two"] {
            assert!(!rbac.set_binding(Key::new("a", name), bound()));
        }
        assert!(rbac.set_binding(Key::new("a", "one"), None) && may_report(&rbac, DataType::Works));
        assert!(rbac.set_binding(Key::new("a", "two"), binding("ClusterRole", "Group", "them")));
        assert!(!may_report(&rbac, DataType::Works));
        assert_eq!(rbac.roles_by_subject.len(), 1);
    }
}
