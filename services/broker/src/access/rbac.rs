//! The hub's roles and bindings, and what they grant. No I/O.
//!
//! The API server looks through every ClusterRoleBinding for each review, and each cluster adds one.
//! Here they are indexed by whom they name.

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::rbac::v1::{PolicyRule, RoleRef, Subject};
use serde::Deserialize;
use windrose_controller::Key;

use super::{Identity, Right};

/// Objects outside any namespace have an empty one in their key.
#[derive(Default)]
pub(super) struct Rbac {
    roles: HashMap<Key, Vec<PolicyRule>>,
    bindings: HashMap<Key, Binding>,
    /// The roles of each holder, once for each binding.
    held: HashMap<Holder, Vec<Key>>,
}

/// What matters of a role or a binding of either scope.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct View {
    rules: Option<Vec<PolicyRule>>,
    role_ref: Option<RoleRef>,
    subjects: Option<Vec<Subject>>,
}

#[derive(PartialEq)]
struct Binding {
    role: Key,
    holders: Vec<Holder>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Holder {
    /// Of the binding.
    namespace: Arc<str>,
    is_group: bool,
    name: Arc<str>,
}

impl Rbac {
    /// `None` removes it. Returns whether anyone may have lost a right.
    pub(super) fn set_role(&mut self, key: Key, view: Option<View>) -> bool {
        let old = self.roles.remove(&key);
        let new = view.and_then(|it| it.rules);
        let has_changed = old.is_some() && old != new;
        self.roles.extend(new.map(|rules| (key, rules)));
        has_changed
    }

    /// As [`Rbac::set_role`].
    pub(super) fn set_binding(&mut self, key: Key, view: Option<View>) -> bool {
        let old = self.bindings.remove(&key);
        let new = view.and_then(|it| Binding::of(&key.namespace, it));
        let has_changed = old.is_some() && old != new;
        if let Some(Binding { role, holders }) = old {
            for holder in holders {
                let Some(roles) = self.held.get_mut(&holder) else { continue };
                if let Some(place) = roles.iter().position(|it| *it == role) {
                    roles.swap_remove(place);
                }
                if roles.is_empty() {
                    self.held.remove(&holder);
                }
            }
        }
        if let Some(binding) = new {
            for holder in &binding.holders {
                self.held.entry(holder.clone()).or_default().push(binding.role.clone());
            }
            self.bindings.insert(key, binding);
        }
        has_changed
    }

    /// Whether `who` has the right, in the cluster's namespace or everywhere.
    pub(super) fn grants(&self, who: &Identity, cluster: &str, right: &Right) -> bool {
        let names = who.groups.iter().map(|it| (true, it)).chain([(false, &who.user)]);
        let holders = names.flat_map(|(is_group, name)| {
            [right.namespace(cluster), ""].map(|it| Holder {
                namespace: it.into(),
                is_group,
                name: name.as_str().into(),
            })
        });
        let roles = holders.filter_map(|it| self.held.get(&it)).flatten();
        roles.filter_map(|it| self.roles.get(it)).flatten().any(|rule| right.is_granted_by(rule))
    }
}

impl Binding {
    fn of(namespace: &Arc<str>, View { role_ref, subjects, .. }: View) -> Option<Self> {
        let RoleRef { kind, name, .. } = role_ref?;
        let role = match &*kind {
            "ClusterRole" => Key::new("", name),
            "Role" if !namespace.is_empty() => Key::new(namespace.clone(), name),
            _ => return None,
        };
        let holder = |subject: Subject| {
            let name = match &*subject.kind {
                "User" | "Group" => subject.name,
                "ServiceAccount" => {
                    let home = subject.namespace.as_deref().filter(|it| !it.is_empty()).unwrap_or(namespace);
                    (!home.is_empty()).then(|| format!("system:serviceaccount:{home}:{}", subject.name))?
                }
                _ => return None,
            };
            Some(Holder {
                namespace: namespace.clone(),
                is_group: subject.kind == "Group",
                name: name.into(),
            })
        };
        Some(Self { role, holders: subjects.into_iter().flatten().filter_map(holder).collect() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use windrose_cloudevents::{Action, DataType};

    use super::*;

    fn view(value: Value) -> Option<View> {
        serde_json::from_value(value).unwrap()
    }

    fn binding(role_kind: &str, subject_kind: &str, name: &str) -> Option<View> {
        let role = json!({"apiGroup": "", "kind": role_kind, "name": "r"});
        view(json!({"roleRef": role, "subjects": [{"kind": subject_kind, "name": name}]}))
    }

    fn role(group: &str, resource: &str, verb: &str, names: &[&str]) -> Option<View> {
        view(json!({"rules": [
            {"apiGroups": [group], "resources": [resource], "verbs": [verb], "resourceNames": names},
        ]}))
    }

    fn has_any(rbac: &Rbac, rights: &[Right]) -> bool {
        let who = Identity::new("system:serviceaccount:a:me".into(), vec!["us".into()]);
        rights.iter().any(|it| rbac.grants(&who, "a", it))
    }

    fn may_report(rbac: &Rbac, data: DataType) -> bool {
        has_any(rbac, &Right::to_publish(data.status(Action::Update), "a", "a"))
    }

    #[test]
    fn a_role_binding_grants_nothing_on_a_kind_without_a_namespace() {
        let mut rbac = Rbac::default();
        rbac.set_role(Key::new("", "r"), role("*", "*", "*", &[]));
        rbac.set_binding(Key::new("a", "b"), binding("ClusterRole", "Group", "us"));
        let create = |data: DataType| Right::to_publish(data.spec(Action::Create), "a", "a");
        let rights =
            [create(DataType::Clusters), create(DataType::SigningRequests), vec![Right::to_join_set("s")]]
                .concat();
        assert!(!has_any(&rbac, &rights));
        assert!(rights.iter().all(|it| it.attributes("a").namespace.unwrap().is_empty()));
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
            let mut rbac = Rbac::default();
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
            let mut rbac = Rbac::default();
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
    fn a_right_lasts_until_its_last_binding_has_gone() {
        let mut rbac = Rbac::default();
        let bound = || binding("ClusterRole", "Group", "us");
        assert!(!rbac.set_role(Key::new("", "r"), role("*", "*", "*", &[])));
        for name in ["one", "two", "two"] {
            assert!(!rbac.set_binding(Key::new("a", name), bound()));
        }
        assert!(rbac.set_binding(Key::new("a", "one"), None) && may_report(&rbac, DataType::Works));
        assert!(rbac.set_binding(Key::new("a", "two"), binding("ClusterRole", "Group", "them")));
        assert!(!may_report(&rbac, DataType::Works));
        assert_eq!(rbac.held.len(), 1);
    }
}
