//! The service's cache of the hub, and what to enqueue when an object changes.

mod instance_index;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::addon::RoleRef;
use windrose_api::cluster::placement_label_value;
use windrose_controller::{Expectations, Key, Queue};
use windrose_hub_cache::{BlockedRemovals, Selections};

use self::instance_index::InstanceIndex;
use crate::configs::ConfigCache;
use crate::permissions::{CachedRbacObject, RbacPurpose};
use crate::rollout::Assignments;
use crate::signing::AddonCsr;
use crate::view::{AddonInstance, AddonWork, CachedAddon, LabelledCluster};

/// Reconciling an add-on reads all its instances, so their changes are debounced for longer in a larger fleet.
const DEBOUNCE_PER_INSTANCE: Duration = Duration::from_millis(1);
const MAX_DEBOUNCE: Duration = Duration::from_secs(1);
/// Add-ons tend to arrive together, and one write then labels the cluster for all of them.
const LABEL_DEBOUNCE_PER_CLUSTER: Duration = Duration::from_millis(20);
const MAX_LABEL_DEBOUNCE: Duration = Duration::from_secs(20);

/// The name of a cluster-scoped object: an add-on, a cluster or a CertificateSigningRequest.
pub(crate) type Name = Arc<str>;

/// The work queue of each reconciler.
pub(crate) struct Queues {
    pub addons: Queue<Name>,
    /// An instance's key has its cluster as the namespace and its add-on as the name.
    pub instances: Queue<Key>,
    pub requests: Queue<Name>,
    pub clusters: Queue<Name>,
}

/// The watched objects, and the in-memory state that the reconcilers share.
pub(crate) struct Cache {
    pub addons: BTreeMap<Name, Arc<CachedAddon>>,
    /// The ManagedClusterAddOns, by add-on and then by cluster.
    pub instances: BTreeMap<Name, BTreeMap<Name, Arc<AddonInstance>>>,
    pub clusters: HashMap<Name, LabelledCluster>,
    pub configs: ConfigCache,
    pub selections: Selections,
    /// Each Placement's `clustersPerDecisionGroup`.
    pub group_sizes: HashMap<Key, IntOrString>,
    pub works: InstanceIndex<Key, AddonWork>,
    pub rbac_objects: InstanceIndex<(RbacPurpose, Key), CachedRbacObject>,
    /// Every Role and ClusterRole.
    pub roles: HashSet<Key>,
    /// The CSRs that are still to be approved or signed.
    pub requests: HashMap<Name, Arc<AddonCsr>>,
    /// What `rollout` last decided for each cluster, by add-on.
    pub assignments: HashMap<Name, Assignments>,
    /// Why an instance's works could not be written.
    pub work_errors: HashMap<Key, String>,
    /// The instances that wait for a role to appear.
    pub awaiting_roles: HashSet<Key>,
    /// By instance: the writes to it, its works and its RBAC objects that no watch has shown yet.
    pub expectations: Expectations<Key>,
    blocked_removals: BlockedRemovals,
    pub queues: Queues,
    /// The namespace that Windrose runs in, which has the broker's ServiceAccount.
    pub namespace: String,
}

impl Cache {
    pub(crate) fn new(queues: Queues, namespace: &str) -> Self {
        Self {
            addons: BTreeMap::new(),
            instances: BTreeMap::new(),
            clusters: HashMap::new(),
            configs: ConfigCache::default(),
            selections: Selections::default(),
            group_sizes: HashMap::new(),
            works: InstanceIndex::new(),
            rbac_objects: InstanceIndex::new(),
            roles: HashSet::new(),
            requests: HashMap::new(),
            assignments: HashMap::new(),
            work_errors: HashMap::new(),
            awaiting_roles: HashSet::new(),
            expectations: Expectations::default(),
            blocked_removals: BlockedRemovals::default(),
            queues,
            namespace: namespace.to_owned(),
        }
    }

    pub(crate) fn instance(&self, key: &Key) -> Option<&Arc<AddonInstance>> {
        self.instances.get(&key.name)?.get(&key.namespace)
    }

    /// The instances that exist, and the deleted ones that have left works or RBAC objects behind.
    pub(crate) fn known_instances(&self) -> Vec<Key> {
        let existing = self
            .instances
            .iter()
            .flat_map(|(addon, all)| all.keys().map(|cluster| Key::new(cluster.clone(), addon.clone())));
        existing.chain(self.works.instances().chain(self.rbac_objects.instances()).cloned()).collect()
    }

    /// Drops the in-memory state of an instance that another replica now reconciles.
    pub(crate) fn forget_attempts(&mut self, instance: &Key) {
        self.work_errors.remove(instance);
        self.awaiting_roles.remove(instance);
        self.expectations.forget(instance);
    }

    pub(crate) fn instances_of(
        &self,
        addon: &str,
    ) -> impl Iterator<Item = (&Name, &Arc<AddonInstance>)> + use<'_> {
        self.instances.get(addon).into_iter().flatten()
    }

    pub(crate) fn instances_on<'a>(
        &'a self,
        cluster: &'a str,
    ) -> impl Iterator<Item = (&'a Name, &'a Arc<AddonInstance>)> {
        self.instances.iter().filter_map(move |(addon, all)| Some((addon, all.get(cluster)?)))
    }

    pub(crate) fn has_role(&self, namespace: &str, role: &RoleRef) -> bool {
        self.roles
            .contains(&Key::new(if role.kind == "ClusterRole" { "" } else { namespace }, role.name.as_str()))
    }

    pub(crate) fn set_addon(&mut self, name: Name, addon: Option<CachedAddon>) {
        let old = match addon {
            Some(addon) => self.addons.insert(name.clone(), Arc::new(addon)),
            None => self.addons.remove(&name),
        };
        let new = self.addons.get(&name);
        self.blocked_removals.update(&Key::new("", name.clone()), new.map(|addon| &addon.status.conditions));
        if old.is_some_and(|old| {
            new.is_some_and(|new| (&old.uid, old.generation) == (&new.uid, new.generation))
        }) {
            return self.enqueue_addon_debounced(&name);
        }
        // The change may have created or broken a dependency cycle.
        self.enqueue_addons(|addon| !addon.spec.install.depends_on.is_empty());
        self.queues.addons.add(name);
    }

    pub(crate) fn set_instance(&mut self, key: &Key, instance: Option<AddonInstance>) {
        let new = instance.map(Arc::new);
        let all = self.instances.entry(key.name.clone()).or_default();
        let old = match &new {
            Some(new) => all.insert(key.namespace.clone(), new.clone()),
            None => all.remove(&key.namespace),
        };
        if all.is_empty() {
            self.instances.remove(&key.name);
        }
        self.expectations.observe(key);
        self.queues.instances.add(key.clone());
        self.enqueue_addon_debounced(&key.name);
        self.enqueue_requests(|request| request.instance == *key);
        if old.as_ref().map(|instance| instance.summary.available)
            != new.as_ref().map(|instance| instance.summary.available)
        {
            let debounce = match old {
                None => self.label_debounce(),
                Some(_) => Duration::ZERO,
            };
            self.queues.clusters.add_within(key.namespace.clone(), debounce);
            let dependents = self.addons.iter().filter(|(_, addon)| {
                addon.spec.install.depends_on.iter().any(|dependency| **dependency == *key.name)
            });
            dependents.for_each(|(name, _)| {
                self.queues.instances.add(Key::new(key.namespace.clone(), name.clone()));
            });
        }
    }

    pub(crate) fn set_cluster(&mut self, name: &Name, new: Option<LabelledCluster>) {
        let old = match new {
            Some(new) => self.clusters.insert(name.clone(), new),
            None => self.clusters.remove(name),
        };
        let old = old.as_ref();
        let new = self.clusters.get(name);
        if old.map(|known| &known.features) != new.map(|known| &known.features) {
            self.queues.clusters.add_within(name.clone(), self.label_debounce());
        }
        if old.map(|known| &known.cluster) != new.map(|known| &known.cluster) {
            let assigned = self
                .assignments
                .iter()
                .filter(|(_, assignments)| assignments.by_cluster.contains_key(name))
                .map(|(addon, _)| addon);
            let addons = self.instances_on(name).map(|(addon, _)| addon).chain(assigned);
            for addon in addons {
                self.queues.instances.add(Key::new(name.clone(), addon.clone()));
                self.enqueue_addon_debounced(addon);
            }
            self.enqueue_requests(|request| request.instance.namespace == *name);
        }
    }

    /// Stores an add-on's assignments, and enqueues the instances whose assignment has changed.
    pub(crate) fn set_assignments(&mut self, addon: &Name, new: Option<Assignments>) {
        let old = self
            .assignments
            .remove(addon)
            .filter(|old| new.as_ref().is_some_and(|new| old.are_for(&new.addon)));
        for (cluster, assignment) in new.iter().flat_map(|assignments| &assignments.by_cluster) {
            if old.as_ref().and_then(|old| old.by_cluster.get(cluster)) != Some(assignment) {
                self.queues.instances.add(Key::new(cluster.clone(), addon.clone()));
            }
        }
        self.assignments.extend(new.map(|new| (addon.clone(), new)));
        self.enqueue_requests(|request| request.instance.name == *addon);
    }

    /// Call when an AddOnTemplate or an AddOnDeploymentConfig has changed.
    pub(crate) fn enqueue_users_of_config(&self, config: &Key) {
        self.enqueue_addons(CachedAddon::is_template);
        for (addon, all) in &self.instances {
            let users = all
                .iter()
                .filter(|(_, instance)| instance.configs.iter().any(|used| *used.name.name == *config.name));
            users
                .for_each(|(cluster, _)| self.queues.instances.add(Key::new(cluster.clone(), addon.clone())));
        }
    }

    pub(crate) fn enqueue_users_of_placement(&self, placement: &Key) {
        self.enqueue_addons(|addon| {
            let mut used = addon.placements().iter();
            used.any(|used| {
                *used.namespace == *placement.namespace
                    && *placement_label_value(&used.name) == *placement.name
            })
        });
    }

    fn enqueue_addons(&self, wanted: impl Fn(&CachedAddon) -> bool) {
        self.addons
            .iter()
            .filter(|(_, addon)| wanted(addon))
            .for_each(|(name, _)| self.queues.addons.add(name.clone()));
    }

    fn enqueue_addon_debounced(&self, addon: &Name) {
        let count = self.instances.get(addon).map_or(0, |all| u32::try_from(all.len()).unwrap_or(u32::MAX));
        self.queues
            .addons
            .add_within(addon.clone(), DEBOUNCE_PER_INSTANCE.saturating_mul(count).min(MAX_DEBOUNCE));
    }

    fn label_debounce(&self) -> Duration {
        let count = u32::try_from(self.clusters.len()).unwrap_or(u32::MAX);
        LABEL_DEBOUNCE_PER_CLUSTER.saturating_mul(count).min(MAX_LABEL_DEBOUNCE)
    }

    fn enqueue_requests(&self, wanted: impl Fn(&AddonCsr) -> bool) {
        self.requests
            .iter()
            .filter(|(_, request)| wanted(request))
            .for_each(|(name, _)| self.queues.requests.add(name.clone()));
    }
}
