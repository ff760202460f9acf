//! What the registration service knows of the hub, and which controller each change concerns.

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
use windrose_controller::{Change, Key, Queue, Watch};
use windrose_hub_cache::SetRule;
use windrose_telemetry::Readiness;

use crate::heartbeat::{Heartbeat, Outage, Renewal, is_unreachable};
use crate::membership::{Held, Kind, SHARED};
use crate::csr::Request;
use crate::lenient::Salvaged;
use crate::cluster_sets::{DEFAULT_SETS, Set};

/// Lets the events of one reconcile's writes arrive together.
const GATHER_WRITES: Duration = Duration::from_millis(200);
/// A set's count looks at every cluster, so changes gather for it.
const GATHER_MEMBERS: Duration = Duration::from_millis(500);

pub(crate) struct Queues {
    pub clusters: Queue<Arc<str>>,
    pub heartbeats: Queue<Arc<str>>,
    pub requests: Queue<Arc<str>>,
    pub sets: Queue<Arc<str>>,
    pub bindings: Queue<Key>,
    /// `None` if profiles are off.
    pub profiles: Option<Queue<Key>>,
}

pub(crate) struct Cache {
    pub clusters: BTreeMap<Arc<str>, Arc<ManagedCluster>>,
    /// Clusters that this process has seen go, until it has cleaned up after them.
    pub departed: HashSet<Arc<str>>,
    pub heartbeats: HashMap<Arc<str>, Heartbeat>,
    pub outage: Outage,
    pub held: HashMap<(Kind, Key), Held>,
    /// The open ones, by name.
    pub requests: BTreeMap<Arc<str>, Arc<Request>>,
    /// By the cluster, and the name of the approved request.
    pub admitted: BTreeMap<Key, AgentIdentity>,
    pub sets: BTreeMap<Arc<str>, Set>,
    pub bindings: BTreeMap<Key, Arc<ManagedClusterSetBinding>>,
    pub profiles: BTreeMap<Key, Arc<ClusterProfile>>,
    pub queues: Queues,
}

/// The object without its largest and least useful part.
pub(crate) fn slim<K: Resource>(mut object: K) -> Arc<K> {
    object.meta_mut().managed_fields = None;
    Arc::new(object)
}

impl Cache {
    pub(crate) fn new(queues: Queues) -> Self {
        let (clusters, deleted_clusters, heartbeats, access_objects, open_csrs, approved_agents, cluster_sets, bindings, profiles) =
            Default::default();
        let outage = Outage::until(Instant::now());
        Self {
            clusters,
            departed: deleted_clusters,
            heartbeats,
            outage,
            held: access_objects,
            requests: open_csrs,
            admitted: approved_agents,
            sets: cluster_sets,
            bindings,
            profiles,
            queues,
        }
    }

    /// The agent of the cluster whose request was approved last, of those that Kubernetes still keeps.
    pub(crate) fn last_admitted(&self, cluster: &str) -> Option<AgentIdentity> {
        let own =
            self.admitted.range(Key::new(cluster, "")..).take_while(|(key, _)| *key.namespace == *cluster);
        own.map(|(_, identity)| identity).max_by_key(|identity| identity.since).cloned()
    }

    /// Those that exist, those that have left something behind, and the name for what they all share.
    pub(crate) fn known_clusters(&self) -> Vec<Arc<str>> {
        let named = self.clusters.keys().chain(&self.departed).cloned();
        named.chain(self.held.values().filter_map(Held::cluster)).chain([SHARED.into()]).collect()
    }

    pub(crate) fn leave_cluster_to_another(&mut self, name: &str) {
        // Kept, it would pass for fresh evidence of a removal if this replica took the name over later.
        self.departed.remove(name);
        // The shared roles go with the last cluster's rights, and may be this replica's to remove.
        if self.clusters.is_empty() && name != SHARED {
            self.queues.clusters.add(SHARED.into());
        }
    }

    /// Those that exist or should.
    pub(crate) fn known_sets(&self) -> Vec<Arc<str>> {
        self.sets.keys().cloned().chain(DEFAULT_SETS.map(Arc::from)).collect()
    }

    /// Those that exist or perhaps should.
    pub(crate) fn known_profiles(&self) -> Vec<Key> {
        let bindings = self.bindings.keys().filter(|_| self.queues.profiles.is_some());
        let possible = bindings.flat_map(|binding| {
            self.clusters.keys().map(|cluster| Key::new(binding.namespace.clone(), cluster.clone()))
        });
        possible.chain(self.profiles.keys().cloned()).collect()
    }

    pub(crate) fn requests_of<'a>(
        &'a self,
        cluster: &'a str,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Arc<Request>)> {
        self.requests.iter().filter(move |(_, csr)| csr.cluster == cluster)
    }

    /// A cluster that cannot be read keeps its last content.
    fn update_cluster(&mut self, event: Change<Salvaged>) {
        let (Key { name, .. }, new) = match event {
            Change::Seen(key, Salvaged(cluster)) => (key, Some(Arc::new(cluster))),
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        let old = match &new {
            Some(new) => self.clusters.insert(name.clone(), new.clone()),
            None => self.clusters.remove(&name),
        };
        if let Some(new) = &new {
            self.departed.remove(&name);
            let heartbeat =
                self.heartbeats.entry(name.clone()).or_insert_with(|| Heartbeat::new(Instant::now()));
            // The agent gets a full grace period when it is accepted, and when it reports again.
            let heartbeat_inputs = |cluster: &ManagedCluster| {
                (cluster.spec.hub_accepts_client, cluster.spec.lease_duration_seconds, is_unreachable(cluster))
            };
            if !is_unreachable(new) && old.as_deref().map(heartbeat_inputs) != Some(heartbeat_inputs(new)) {
                heartbeat.heard = Instant::now();
            }
        } else {
            self.departed.insert(name.clone());
            self.heartbeats.retain(|cluster, heartbeat| *cluster != name || heartbeat.lease.is_some());
        }
        if old.as_deref().map(ResourceExt::labels) != new.as_deref().map(ResourceExt::labels) {
            let affected =
                self.sets.iter().filter(|(_, set)| old.iter().chain(&new).any(|cluster| set.contains(cluster)));
            affected.for_each(|(set, _)| self.queues.sets.add_within(set.clone(), GATHER_MEMBERS));
        }
        if old.is_none() || new.is_none() {
            self.queues.clusters.add(SHARED.into());
        }
        self.requests_of(&name).for_each(|(csr, _)| self.queues.requests.add(csr.clone()));
        self.wake_profiles_of(&name);
        self.queues.heartbeats.add(name.clone());
        self.queues.clusters.add(name);
    }

    fn update_lease(&mut self, event: Change<Renewal>) {
        let now = Instant::now();
        let (cluster, lease) = match event {
            Change::Seen(key, lease) => (key.namespace, lease),
            Change::Unreadable(key, _) => (key.namespace, Renewal::default()),
            Change::Gone(Key { namespace: cluster, .. }) => {
                match self.heartbeats.get_mut(&cluster).filter(|_| self.clusters.contains_key(&cluster)) {
                    Some(heartbeat) => heartbeat.lease = None,
                    None => drop(self.heartbeats.remove(&cluster)),
                }
                return self.queues.clusters.add(cluster);
            }
            Change::Interrupted(_) => return self.outage = Outage::now(),
            Change::Synced => return,
        };
        let heartbeat = self.heartbeats.entry(cluster.clone()).or_insert_with(|| Heartbeat::new(now));
        if heartbeat.observe(lease, self.outage, now, Timestamp::now()) {
            self.outage.end(now);
        }
        self.queues.heartbeats.add(cluster);
    }

    fn update_held(&mut self, kind: Kind, event: Change<Held>) {
        let changed = match event {
            Change::Seen(key, object) => self.held.entry((kind, key)).insert_entry(object).get().cluster(),
            Change::Gone(key) => self.held.remove(&(kind, key)).and_then(|object| object.cluster()),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => None,
        };
        changed.into_iter().for_each(|cluster| self.queues.clusters.add_within(cluster, GATHER_WRITES));
    }

    fn update_request(&mut self, event: Change<CertificateSigningRequest>, namespace: &str) {
        let (Key { name, .. }, csr) = match event {
            Change::Seen(key, object) => (key, Request::new(object, namespace)),
            Change::Gone(key) | Change::Unreadable(key, _) => {
                self.admitted.retain(|csr, _| csr.name != key.name);
                (key, None)
            }
            Change::Synced | Change::Interrupted(_) => return,
        };
        self.requests.remove(&name);
        let Some(csr) = csr else { return };
        if let Some(identity) = csr.admitted() {
            self.admitted.insert(Key::new(csr.cluster.as_str(), name), identity);
            self.queues.clusters.add(csr.cluster.into());
        } else if csr.is_open() {
            self.requests.insert(name.clone(), Arc::new(csr));
            self.queues.requests.add(name);
        }
    }

    fn update_set(&mut self, event: Change<ManagedClusterSet>) {
        let (Key { name, .. }, new) = match event {
            Change::Seen(key, set) => {
                (key.clone(), Some(Set { rule: SetRule::of(&key.name, &set), object: slim(set) }))
            }
            Change::Gone(key) => (key, None),
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        let old = match new.clone() {
            Some(new) => self.sets.insert(name.clone(), new),
            None => self.sets.remove(&name),
        };
        if old.as_ref().map(|set| &set.object.spec) != new.as_ref().map(|set| &set.object.spec) {
            if old.iter().chain(&new).any(|set| !set.object.spec.managed_namespaces.is_empty()) {
                self.clusters.keys().for_each(|cluster| self.queues.clusters.add(cluster.clone()));
            }
            for (key, _) in self.bindings.iter().filter(|(_, binding)| *binding.spec.cluster_set == *name) {
                self.queues.bindings.add(key.clone());
                self.wake_profiles_in(&key.namespace);
            }
        }
        self.queues.sets.add(name);
    }

    fn update_binding(&mut self, event: Change<ManagedClusterSetBinding>) {
        let key = match event {
            Change::Seen(key, binding) => self.bindings.entry(key).insert_entry(slim(binding)).key().clone(),
            Change::Gone(key) => {
                self.bindings.remove(&key);
                key
            }
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => return,
        };
        self.wake_profiles_in(&key.namespace);
        self.queues.bindings.add(key);
    }

    fn wake_profiles_of(&self, cluster: &Arc<str>) {
        let Some(queue) = &self.queues.profiles else { return };
        self.bindings
            .keys()
            .for_each(|binding| queue.add(Key::new(binding.namespace.clone(), cluster.clone())));
    }

    fn wake_profiles_in(&self, namespace: &Arc<str>) {
        let Some(queue) = &self.queues.profiles else { return };
        self.clusters.keys().for_each(|cluster| queue.add(Key::new(namespace.clone(), cluster.clone())));
    }
}

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn follow<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let not_of_addons = format!("{CLUSTER_NAME_LABEL},!{ADDON_NAME_LABEL}");
    let clusters = Watch::of::<ManagedCluster>(client).feed(readiness, |event| cache.lock().update_cluster(event));
    let leases = Watch::of::<Lease>(client).fields(&format!("metadata.name={CLUSTER_LEASE}"));
    let leases = leases.feed(readiness, |event| cache.lock().update_lease(event));
    let csrs = Watch::of::<CertificateSigningRequest>(client).labels(&not_of_addons);
    let namespace = client.default_namespace().to_owned();
    let csrs = csrs.feed(readiness, move |event| cache.lock().update_request(event, &namespace));
    let cluster_sets = Watch::of::<ManagedClusterSet>(client).feed(readiness, |event| cache.lock().update_set(event));
    let bindings =
        Watch::of::<ManagedClusterSetBinding>(client).feed(readiness, |event| cache.lock().update_binding(event));
    let access_objects = Kind::ALL.map(|kind| {
        let watch = Watch::of_resource(client, kind.resource()).labels(&not_of_addons);
        watch.feed(readiness, move |change| cache.lock().update_held(kind, change))
    });
    async {
        tokio::join!(clusters, leases, csrs, cluster_sets, bindings, futures::future::join_all(access_objects));
    }
}
