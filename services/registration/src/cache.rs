//! The registration service's cache of the hub, and the keys that each watch event enqueues.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Client, Resource, ResourceExt};
use parking_lot::Mutex;
use windrose_api::cluster::{
    ADDON_NAME_LABEL, AgentIdentity, CLUSTER_LEASE, CLUSTER_NAME_LABEL, ClusterProfile, ManagedCluster,
    ManagedClusterSet, ManagedClusterSetBinding,
};
use windrose_certs::{CsrState, SIGNING_DEADLINE};
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_hub_cache::ClusterSetRule;
use windrose_telemetry::Readiness;

use crate::cluster_sets::{ClusterSetEntry, DEFAULT_CLUSTER_SETS};
use crate::csr::AgentCsr;
use crate::heartbeat::{Heartbeat, HubOutage, LeaseRenewal, is_unreachable};
use crate::lenient::LenientCluster;
use crate::membership::{AccessObjectKind, CachedAccessObject, SHARED_ROLES_KEY};

/// Lets the events from one reconcile's writes arrive together.
const ACCESS_DEBOUNCE: Duration = Duration::from_millis(200);
/// Counting a cluster set's members looks at every cluster, so changes are batched.
const CLUSTER_SET_DEBOUNCE: Duration = Duration::from_millis(500);

/// The work queue of each controller.
pub(crate) struct Queues {
    pub clusters: Queue<Arc<str>>,
    pub heartbeats: Queue<Arc<str>>,
    pub csrs: Queue<Arc<str>>,
    pub cluster_sets: Queue<Arc<str>>,
    pub bindings: Queue<Key>,
    /// `None` if profiles are off.
    pub profiles: Option<Queue<Key>>,
}

pub(crate) struct Cache {
    pub clusters: BTreeMap<Arc<str>, Arc<ManagedCluster>>,
    /// Clusters whose deletion this process has seen, until it has cleaned up after them.
    pub deleted_clusters: HashSet<Arc<str>>,
    pub heartbeats: HashMap<Arc<str>, Heartbeat>,
    pub outage: HubOutage,
    /// The namespaces, roles and bindings that have a cluster label.
    pub access_objects: HashMap<(AccessObjectKind, Key), CachedAccessObject>,
    /// The CSRs that are neither approved nor denied, by name.
    pub open_csrs: BTreeMap<Arc<str>, Arc<AgentCsr>>,
    /// The agent of each approved CSR. The key's namespace is the cluster, and its name is the CSR's.
    pub approved_agents: BTreeMap<Key, AgentIdentity>,
    /// The names of those approved CSRs that have no certificate yet.
    pub unsigned_csrs: HashSet<Arc<str>>,
    pub cluster_sets: BTreeMap<Arc<str>, ClusterSetEntry>,
    pub bindings: BTreeMap<Key, Arc<ManagedClusterSetBinding>>,
    pub profiles: BTreeMap<Key, Arc<ClusterProfile>>,
    pub queues: Queues,
}

/// Drops `managedFields` before an object is cached: they are large, and nothing here reads them.
pub(crate) fn without_managed_fields<K: Resource>(mut object: K) -> Arc<K> {
    object.meta_mut().managed_fields = None;
    Arc::new(object)
}

impl Cache {
    pub(crate) fn new(queues: Queues) -> Self {
        Self {
            clusters: BTreeMap::new(),
            deleted_clusters: HashSet::new(),
            heartbeats: HashMap::new(),
            outage: HubOutage::until(Instant::now()),
            access_objects: HashMap::new(),
            open_csrs: BTreeMap::new(),
            approved_agents: BTreeMap::new(),
            unsigned_csrs: HashSet::new(),
            cluster_sets: BTreeMap::new(),
            bindings: BTreeMap::new(),
            profiles: BTreeMap::new(),
            queues,
        }
    }

    /// The agent of the cluster's most recently approved CSR, among those that Kubernetes has not deleted yet.
    pub(crate) fn last_approved_agent(&self, cluster: &str) -> Option<AgentIdentity> {
        self.last_approval(cluster).map(|(_, identity)| identity.clone())
    }

    /// The name of that CSR, if its signer is overdue.
    pub(crate) fn unsigned_csr(&self, cluster: &str, now: Timestamp) -> Option<&str> {
        let (Key { name, .. }, identity) = self.last_approval(cluster)?;
        (self.unsigned_csrs.contains(name) && identity.since < now - SIGNING_DEADLINE).then_some(name)
    }

    fn last_approval(&self, cluster: &str) -> Option<(&Key, &AgentIdentity)> {
        let from_first = self.approved_agents.range(Key::new(cluster, "")..);
        from_first
            .take_while(|(key, _)| *key.namespace == *cluster)
            .max_by_key(|(_, identity)| identity.since)
    }

    /// Every key of the cluster queue: existing clusters, deleted ones that have left objects behind, and
    /// [`SHARED_ROLES_KEY`].
    pub(crate) fn known_clusters(&self) -> Vec<Arc<str>> {
        let named = self.clusters.keys().chain(&self.deleted_clusters).cloned();
        named
            .chain(self.access_objects.values().filter_map(CachedAccessObject::cluster))
            .chain([SHARED_ROLES_KEY.into()])
            .collect()
    }

    /// Called in place of a reconcile, for a cluster that another replica is responsible for.
    pub(crate) fn skip_unowned_cluster(&mut self, name: &str) {
        // If this replica took the cluster over later, the entry would look like a recent deletion.
        self.deleted_clusters.remove(name);
        // The shared roles go with the last cluster's permissions, and this replica may be responsible for them.
        if self.clusters.is_empty() && name != SHARED_ROLES_KEY {
            self.queues.clusters.add(SHARED_ROLES_KEY.into());
        }
    }

    /// The cluster sets that exist, and the default ones.
    pub(crate) fn known_cluster_sets(&self) -> Vec<Arc<str>> {
        self.cluster_sets.keys().cloned().chain(DEFAULT_CLUSTER_SETS.map(Arc::from)).collect()
    }

    /// The ClusterProfiles that exist, and every one that a binding could call for.
    pub(crate) fn known_profiles(&self) -> Vec<Key> {
        let bindings = self.bindings.keys().filter(|_| self.queues.profiles.is_some());
        let possible = bindings.flat_map(|binding| {
            self.clusters.keys().map(|cluster| Key::new(binding.namespace.clone(), cluster.clone()))
        });
        possible.chain(self.profiles.keys().cloned()).collect()
    }

    pub(crate) fn open_csrs_of<'a>(
        &'a self,
        cluster: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Arc<AgentCsr>)> {
        self.open_csrs.iter().filter(move |(_, csr)| csr.cluster == cluster)
    }

    /// A cluster that cannot be read keeps its last content.
    fn update_cluster(&mut self, event: WatchEvent<LenientCluster>) {
        let (Key { name, .. }, new) = match event {
            WatchEvent::Seen(key, LenientCluster(cluster)) => (key, Some(Arc::new(cluster))),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        let old = match &new {
            Some(new) => self.clusters.insert(name.clone(), new.clone()),
            None => self.clusters.remove(&name),
        };
        if let Some(new) = &new {
            self.deleted_clusters.remove(&name);
            let heartbeat =
                self.heartbeats.entry(name.clone()).or_insert_with(|| Heartbeat::new(Instant::now()));
            // The agent gets a full grace period when it is accepted, and when it reports again.
            let heartbeat_inputs = |cluster: &ManagedCluster| {
                (
                    cluster.spec.hub_accepts_client,
                    cluster.spec.lease_duration_seconds,
                    is_unreachable(cluster),
                )
            };
            if !is_unreachable(new) && old.as_deref().map(heartbeat_inputs) != Some(heartbeat_inputs(new)) {
                heartbeat.last_seen = Instant::now();
            }
        } else {
            self.deleted_clusters.insert(name.clone());
            self.heartbeats.retain(|cluster, heartbeat| *cluster != name || heartbeat.lease.is_some());
        }
        if old.as_deref().map(ResourceExt::labels) != new.as_deref().map(ResourceExt::labels) {
            let affected = self.cluster_sets.iter().filter(|(_, cluster_set)| {
                old.iter().chain(&new).any(|cluster| cluster_set.contains(cluster))
            });
            affected.for_each(|(cluster_set, _)| {
                self.queues.cluster_sets.add_within(cluster_set.clone(), CLUSTER_SET_DEBOUNCE);
            });
        }
        if old.is_none() || new.is_none() {
            self.queues.clusters.add(SHARED_ROLES_KEY.into());
        }
        self.open_csrs_of(&name).for_each(|(csr, _)| self.queues.csrs.add(csr.clone()));
        self.enqueue_profiles_of(&name);
        self.queues.heartbeats.add(name.clone());
        self.queues.clusters.add(name);
    }

    fn update_lease(&mut self, event: WatchEvent<LeaseRenewal>) {
        let now = Instant::now();
        let (cluster, lease) = match event {
            WatchEvent::Seen(key, lease) => (key.namespace, lease),
            WatchEvent::Unreadable(key, _) => (key.namespace, LeaseRenewal::default()),
            WatchEvent::Gone(Key { namespace: cluster, .. }) => {
                match self.heartbeats.get_mut(&cluster).filter(|_| self.clusters.contains_key(&cluster)) {
                    Some(heartbeat) => heartbeat.lease = None,
                    None => drop(self.heartbeats.remove(&cluster)),
                }
                return self.queues.clusters.add(cluster);
            }
            WatchEvent::Interrupted(_) => return self.outage = HubOutage::now(),
            WatchEvent::Synced => return,
        };
        let heartbeat = self.heartbeats.entry(cluster.clone()).or_insert_with(|| Heartbeat::new(now));
        if heartbeat.observe(lease, self.outage, now, Timestamp::now()) {
            self.outage.end(now);
        }
        self.queues.heartbeats.add(cluster);
    }

    fn update_access_object(&mut self, kind: AccessObjectKind, event: WatchEvent<CachedAccessObject>) {
        let changed = match event {
            WatchEvent::Seen(key, object) => {
                self.access_objects.entry((kind, key)).insert_entry(object).get().cluster()
            }
            WatchEvent::Gone(key) => {
                self.access_objects.remove(&(kind, key)).and_then(|object| object.cluster())
            }
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => None,
        };
        changed.into_iter().for_each(|cluster| self.queues.clusters.add_within(cluster, ACCESS_DEBOUNCE));
    }

    fn update_csr(&mut self, event: WatchEvent<CertificateSigningRequest>, namespace: &str) {
        let (Key { name, .. }, csr) = match event {
            WatchEvent::Seen(key, object) => (key, AgentCsr::new(object, namespace)),
            WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => {
                self.approved_agents.retain(|csr, _| csr.name != key.name);
                (key, None)
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        self.open_csrs.remove(&name);
        self.unsigned_csrs.remove(&name);
        let Some(csr) = csr else { return };
        if let Some(identity) = csr.approved_agent() {
            if CsrState::of(&csr.object) == CsrState::Approved {
                self.unsigned_csrs.insert(name.clone());
            }
            self.approved_agents.insert(Key::new(csr.cluster.as_str(), name), identity);
            self.queues.clusters.add(csr.cluster.into());
        } else if csr.is_open() {
            self.open_csrs.insert(name.clone(), Arc::new(csr));
            self.queues.csrs.add(name);
        }
    }

    fn update_cluster_set(&mut self, event: WatchEvent<ManagedClusterSet>) {
        let (Key { name, .. }, new) = match event {
            WatchEvent::Seen(key, cluster_set) => (
                key.clone(),
                Some(ClusterSetEntry {
                    rule: ClusterSetRule::of(&key.name, &cluster_set),
                    object: without_managed_fields(cluster_set),
                }),
            ),
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        let old = match new.clone() {
            Some(new) => self.cluster_sets.insert(name.clone(), new),
            None => self.cluster_sets.remove(&name),
        };
        if old.as_ref().map(|cluster_set| &cluster_set.object.spec)
            != new.as_ref().map(|cluster_set| &cluster_set.object.spec)
        {
            if old
                .iter()
                .chain(&new)
                .any(|cluster_set| !cluster_set.object.spec.managed_namespaces.is_empty())
            {
                self.clusters.keys().for_each(|cluster| self.queues.clusters.add(cluster.clone()));
            }
            for (key, _) in self.bindings.iter().filter(|(_, binding)| *binding.spec.cluster_set == *name) {
                self.queues.bindings.add(key.clone());
                self.enqueue_profiles_in(&key.namespace);
            }
        }
        self.queues.cluster_sets.add(name);
    }

    fn update_binding(&mut self, event: WatchEvent<ManagedClusterSetBinding>) {
        let key = match event {
            WatchEvent::Seen(key, binding) => {
                self.bindings.entry(key).insert_entry(without_managed_fields(binding)).key().clone()
            }
            WatchEvent::Gone(key) => {
                self.bindings.remove(&key);
                key
            }
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
        };
        self.enqueue_profiles_in(&key.namespace);
        self.queues.bindings.add(key);
    }

    fn enqueue_profiles_of(&self, cluster: &Arc<str>) {
        let Some(queue) = &self.queues.profiles else { return };
        self.bindings
            .keys()
            .for_each(|binding| queue.add(Key::new(binding.namespace.clone(), cluster.clone())));
    }

    fn enqueue_profiles_in(&self, namespace: &Arc<str>) {
        let Some(queue) = &self.queues.profiles else { return };
        self.clusters.keys().for_each(|cluster| queue.add(Key::new(namespace.clone(), cluster.clone())));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn run_watches<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let not_of_addons = format!("{CLUSTER_NAME_LABEL},!{ADDON_NAME_LABEL}");
    let clusters =
        Watch::of::<ManagedCluster>(client).feed(readiness, |event| cache.lock().update_cluster(event));
    let leases = Watch::of::<Lease>(client).fields(&format!("metadata.name={CLUSTER_LEASE}"));
    let leases = leases.feed(readiness, |event| cache.lock().update_lease(event));
    let csrs = Watch::of::<CertificateSigningRequest>(client).labels(&not_of_addons);
    let namespace = client.default_namespace().to_owned();
    let csrs = csrs.feed(readiness, move |event| cache.lock().update_csr(event, &namespace));
    let cluster_sets = Watch::of::<ManagedClusterSet>(client)
        .feed(readiness, |event| cache.lock().update_cluster_set(event));
    let bindings = Watch::of::<ManagedClusterSetBinding>(client)
        .feed(readiness, |event| cache.lock().update_binding(event));
    let access_objects = AccessObjectKind::ALL.map(|kind| {
        let watch = Watch::of_resource(client, kind.resource()).labels(&not_of_addons);
        watch.feed(readiness, move |event| cache.lock().update_access_object(kind, event))
    });
    async {
        tokio::join!(
            clusters,
            leases,
            csrs,
            cluster_sets,
            bindings,
            futures::future::join_all(access_objects)
        );
    }
}
