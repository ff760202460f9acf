//! The roles that a template's hub permissions may bind.

use std::collections::HashSet;

use windrose_api::addon::RoleRef;
use windrose_controller::Key;

/// The name of every Role and ClusterRole.
#[derive(Default)]
pub(crate) struct RoleStore(HashSet<Key>);

impl RoleStore {
    /// Whether a RoleBinding in this namespace would find the role.
    pub(crate) fn contains(&self, namespace: &str, role: &RoleRef) -> bool {
        let namespace = if role.kind == "ClusterRole" { "" } else { namespace };
        self.0.contains(&Key::new(namespace, role.name.as_str()))
    }

    /// Returns whether the role has appeared or gone.
    pub(crate) fn set(&mut self, role: &Key, exists: bool) -> bool {
        if exists { self.0.insert(role.clone()) } else { self.0.remove(role) }
    }
}
