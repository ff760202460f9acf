//! What the service keeps in memory: the watched objects, and what its reconcilers leave for one another.
//!
//! Nothing here enqueues. The handlers in `watches` store each change, and say whom it concerns.

mod assignments;
mod attempts;
mod instance_index;
mod instances;
mod placements;
mod roles;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use windrose_api::addon::DEFAULT_INSTALL_NAMESPACE;
use windrose_controller::Key;

pub(crate) use self::assignments::{Assignment, AssignmentStore, Assignments, ConfigAction, StartTime};
use self::attempts::InstanceAttempts;
use self::instance_index::InstanceIndex;
use self::instances::InstanceStore;
use self::placements::PlacementStore;
use self::roles::RoleStore;
use crate::configs::ConfigCache;
use crate::permissions::{CachedRbacObject, RbacPurpose};
use crate::render::{RenderTarget, deploy_work_index};
use crate::signing::AddonCsr;
use crate::view::{AddonWork, CachedAddon, LabelledCluster};

/// The name of a cluster-scoped object: an add-on, a cluster or a CertificateSigningRequest.
pub(crate) type Name = Arc<str>;

/// The stores. They share one lock, so that a decision sees them all at one moment.
#[derive(Default)]
pub(crate) struct Cache {
    pub addons: BTreeMap<Name, Arc<CachedAddon>>,
    pub instances: InstanceStore,
    pub clusters: HashMap<Name, LabelledCluster>,
    pub configs: ConfigCache,
    pub placements: PlacementStore,
    pub works: InstanceIndex<Key, AddonWork>,
    pub rbac_objects: InstanceIndex<(RbacPurpose, Key), CachedRbacObject>,
    pub roles: RoleStore,
    /// The CSRs that are still to be approved or signed.
    pub requests: HashMap<Name, Arc<AddonCsr>>,
    /// Written by the `rollout` reconciler.
    pub assignments: AssignmentStore,
    /// Written by the `instance` reconciler.
    pub attempts: InstanceAttempts,
    /// The namespace that Windrose runs in, which has the broker's ServiceAccount.
    pub namespace: String,
}

impl Cache {
    pub(crate) fn new(namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..Self::default() }
    }

    /// The instances that exist, and the deleted ones that have left works or RBAC objects behind.
    pub(crate) fn known_instances(&self) -> Vec<Key> {
        let owners = self.works.instances().chain(self.rbac_objects.instances());
        self.instances.iter().map(|(key, _)| key).chain(owners.cloned()).collect()
    }

    /// An instance's add-on and its assignment, unless the assignment is for an earlier spec.
    pub(crate) fn assignment_for(&self, instance: &Key) -> Option<(&CachedAddon, &Assignment)> {
        let addon = self.addons.get(&instance.name).filter(|addon| addon.is_managed)?;
        Some((addon, self.assignments.get(addon, &instance.namespace)?))
    }

    pub(crate) fn render_target<'a>(&'a self, instance: &'a Key) -> RenderTarget<'a> {
        // A restore from a backup may have lost the status.
        let is_in_default_namespace = || {
            let namespace = self.instances.get(instance).map(|instance| instance.status().state.namespace);
            namespace.is_none_or(|namespace| namespace.is_empty() || namespace == DEFAULT_INSTALL_NAMESPACE)
        };
        let mut deployed = self.works.of(instance).iter().filter(|(key, _)| {
            key.namespace == instance.namespace && deploy_work_index(&instance.name, &key.name).is_some()
        });
        RenderTarget {
            addon: &instance.name,
            cluster: &instance.namespace,
            registries: self
                .clusters
                .get(&instance.namespace)
                .and_then(|known| known.cluster.registries.as_deref()),
            was_moved_by_default: deployed.any(|(_, work)| work.follows_default_namespace)
                && is_in_default_namespace(),
        }
    }
}
