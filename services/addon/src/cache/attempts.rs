//! What the instance reconciler remembers from one reconcile to the next.

use std::collections::{HashMap, HashSet};

use windrose_controller::{Expectations, Key};

/// How the last reconcile of each instance went. Losing it only costs a few requests.
#[derive(Default)]
pub(crate) struct InstanceAttempts {
    /// The writes to an instance, its works and its RBAC objects that no watch has shown yet.
    pub expectations: Expectations<Key>,
    /// Why an instance's works could not be written.
    pub work_errors: HashMap<Key, String>,
    /// The instances that wait for a role to appear.
    pub awaiting_roles: HashSet<Key>,
}

impl InstanceAttempts {
    /// Call for an instance that another replica now reconciles.
    pub(crate) fn forget(&mut self, instance: &Key) {
        self.expectations.forget(instance);
        self.work_errors.remove(instance);
        self.awaiting_roles.remove(instance);
    }
}
