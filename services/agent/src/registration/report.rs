//! Writes the fields of the ManagedCluster's status that the agent owns.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::Client;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use windrose_api::cluster::{
    AVAILABLE_MESSAGE, BUNDLES_FEATURE, CLOCK_SYNCED, CLUSTER_AVAILABLE, CLUSTER_JOINED, ClusterClaim,
    ClusterProperty, KEEPS_DATA_FEATURE, ManagedCluster, ManagedClusterStatus, TEAMS_FEATURE,
};
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::AppliedManifestWork;
use windrose_controller::{ErrorExt, Objects, Preconditions, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use super::cluster_info::{self, ClaimValue, NodeView};
use super::member::is_accepted;
use super::orphans::{self, Orphan};
use super::{Membership, RETRY, Registration, namespaces};
use crate::applied_work::ORPHANED_LABEL;
use crate::options::Feature;

/// How long probes must fail before the cluster is unavailable. An API server that restarts is not reported as down.
const PROBE_FAILURE_TIMEOUT: Duration = Duration::from_secs(20);
const FAILED_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// The least time between two writes, which bounds what a node pool that scales can cost the hub.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(250);

/// The cached objects of one kind. Until they have been listed, their status fields on the hub are left alone.
struct WatchedObjects<T> {
    objects: BTreeMap<Arc<str>, T>,
    is_synced: bool,
}

/// A Namespace, of which only the name matters.
#[derive(Clone, Debug, PartialEq, Deserialize)]
struct NamespaceView {}

/// What the watches and the probe have found on the managed cluster.
#[derive(Default)]
struct ObservedState {
    conditions: BTreeMap<String, Condition>,
    version: Option<String>,
    nodes: WatchedObjects<NodeView>,
    claims: WatchedObjects<ClaimValue>,
    properties: WatchedObjects<ClaimValue>,
    namespaces: WatchedObjects<NamespaceView>,
    orphans: WatchedObjects<Orphan>,
}

/// Watches and probes the managed cluster, and reports the results in its ManagedCluster.
pub(super) struct ClusterReporter<'a> {
    registration: &'a Registration<'a>,
    member: &'a Membership,
    /// The public half of the agent's key for bundles.
    public_key: Option<String>,
    observed: Mutex<ObservedState>,
    changed: Notify,
}

impl<'a> ClusterReporter<'a> {
    pub(super) fn new(
        registration: &'a Registration<'a>,
        member: &'a Membership,
        public_key: Option<String>,
    ) -> Self {
        Self { registration, member, public_key, observed: Mutex::default(), changed: Notify::new() }
    }

    pub(super) fn set_condition(&self, condition: Condition) {
        self.observed.lock().conditions.insert(condition.r#type.clone(), condition);
        self.changed.notify_one();
    }

    pub(super) async fn run(&self) {
        let cluster = &self.registration.cluster;
        let label = namespaces::label(self.member.hub.server());
        let gated = |feature, watch, list| {
            OptionFuture::from(
                self.registration.shared.is_enabled(feature).then(|| self.watch_into(watch, list)),
            )
        };
        let namespaces = Watch::of::<v1::Namespace>(cluster).labels(&format!("{label}=true"));
        let orphaned = format!("{ORPHANED_LABEL}={}", self.member.identity.cluster);
        let orphans = Watch::of::<AppliedManifestWork>(cluster).labels(&orphaned);
        let claims: ObjectsAccessor<ClaimValue> = |observed| &mut observed.claims;
        let properties: ObjectsAccessor<ClaimValue> = |observed| &mut observed.properties;
        tokio::join!(
            self.watch_into(Watch::of::<v1::Node>(cluster), |observed| &mut observed.nodes),
            self.watch_into(namespaces, |observed| &mut observed.namespaces),
            self.watch_into(orphans, |observed| &mut observed.orphans),
            gated(Feature::ClusterClaim, Watch::of::<ClusterClaim>(cluster), claims),
            gated(Feature::ClusterProperty, Watch::of::<ClusterProperty>(cluster), properties),
            self.probe(cluster),
            self.publish(&label),
        );
    }

    async fn watch_into<T>(&self, watch: Watch, list: ObjectsAccessor<T>)
    where
        T: DeserializeOwned + Clone + Debug + PartialEq + Send + 'static,
    {
        let observed = &self.observed;
        let changed = &self.changed;
        let index = |change: WatchEvent<T>| {
            let mut observed = observed.lock();
            let WatchedObjects { objects, is_synced } = list(&mut observed);
            let has_changed = match change {
                WatchEvent::Seen(key, object) => objects.insert(key.name, object.clone()) != Some(object),
                WatchEvent::Gone(key) | WatchEvent::Unreadable(key, _) => objects.remove(&key.name).is_some(),
                WatchEvent::Synced => !std::mem::replace(is_synced, true),
                WatchEvent::Interrupted(_) => false,
            };
            if has_changed {
                changed.notify_one();
            }
        };
        watch.feed(&Readiness::default(), index).await;
    }

    async fn probe(&self, cluster: &Client) {
        let period = self.registration.options.cluster_healthcheck_period;
        let mut failing_since = None;
        loop {
            let answer = timeout(FAILED_PROBE_INTERVAL, version_if_alive(cluster))
                .await
                .context("no answer")
                .flatten();
            match answer {
                Ok(version) => {
                    (self.observed.lock().version, failing_since) = (Some(version), None);
                    self.set_condition(Condition::new(
                        CLUSTER_AVAILABLE,
                        true,
                        "ManagedClusterAvailable",
                        AVAILABLE_MESSAGE,
                    ));
                }
                Err(error)
                    if failing_since.get_or_insert_with(Instant::now).elapsed() >= PROBE_FAILURE_TIMEOUT =>
                {
                    let message = format!("the API server is not alive: {}", error.root_cause());
                    self.set_condition(Condition::new(
                        CLUSTER_AVAILABLE,
                        false,
                        "ManagedClusterKubeAPIServerUnavailable",
                        message,
                    ));
                }
                Err(_) => {}
            }
            sleep(if failing_since.is_some() { period.min(FAILED_PROBE_INTERVAL) } else { period }).await;
        }
    }

    async fn publish(&self, namespace_label: &str) {
        let mut seen = self.member.cluster.clone();
        let mut failures = 0;
        loop {
            let cluster = seen.borrow_and_update().clone();
            if let Some(cluster) = cluster.filter(|cluster| may_report(cluster))
                && let Err(error) = self.write(&cluster, namespace_label).await
            {
                failures += 1;
                tracing::warn!("{}", error.one_line());
                sleep(RETRY.after(failures)).await;
                continue;
            }
            failures = 0;
            sleep(MIN_WRITE_INTERVAL).await;
            tokio::select! {
                Ok(()) = seen.changed() => {}
                () = self.changed.notified() => {}
            }
        }
    }

    async fn write(&self, cluster: &ManagedCluster, namespace_label: &str) -> anyhow::Result<()> {
        let old = cluster.status.clone().unwrap_or_default();
        let mut wanted = old.managed_namespaces.clone();
        let marked =
            self.observed.lock().namespaces.synced().map(|namespaces| namespaces.keys().cloned().collect());
        let kept = match marked {
            Some(marked) => {
                namespaces::reconcile(&self.registration.cluster, namespace_label, &marked, &mut wanted).await
            }
            None => Ok(()),
        };
        let mut fields = self.status_patch(&old);
        fields["managedNamespaces"] = json!(wanted);
        let mut new = json!(old);
        json_patch::merge(&mut new, &fields);
        if serde_json::from_value::<ManagedClusterStatus>(new)? != old {
            let clusters = Objects::of::<ManagedCluster>(&self.member.client);
            let key = self.member.identity.key();
            let _ = clusters
                .merge_status(&key, Preconditions::of(&cluster.metadata), fields)
                .await
                .context("reporting to the hub")?;
        }
        let orphans: Vec<_> = self.observed.lock().orphans.objects.values().cloned().collect();
        let removed = orphans::remove_requested(&self.registration.cluster, cluster, &orphans).await;
        removed.context("removing an orphaned work")?;
        kept.context("creating a namespace that a cluster set asks for")
    }

    /// The merge patch for the status. Capacity that others have added stays.
    fn status_patch(&self, old: &ManagedClusterStatus) -> Value {
        let observed = self.observed.lock();
        let options = self.registration.options;
        let mut conditions: Conditions = old.conditions.clone();
        let joined = Condition::new(CLUSTER_JOINED, true, CLUSTER_JOINED, "the agent has reached the hub");
        observed
            .conditions
            .values()
            .cloned()
            .chain([joined])
            .for_each(|condition| conditions.set(condition, Timestamp::now()));
        let features = [KEEPS_DATA_FEATURE, TEAMS_FEATURE, BUNDLES_FEATURE];
        let mut fields =
            json!({"conditions": conditions, "agentFeatures": features, "agentPublicKey": self.public_key});
        if let Some(all) = observed.orphans.synced() {
            let reported = all.values().take(orphans::MAX_REPORTED).map(|orphan| &orphan.report);
            fields["orphanedWorks"] = json!(reported.collect::<Vec<_>>());
        }
        if let Some(version) = &observed.version {
            fields["version"] = json!({"kubernetes": version});
        }
        if let Some(nodes) = observed.nodes.synced() {
            let (capacity, allocatable) = cluster_info::resources(nodes.values());
            let keys = old.allocatable.keys().chain(allocatable.keys());
            fields["allocatable"] = keys.map(|key| (key.clone(), json!(allocatable.get(key)))).collect();
            fields["capacity"] = json!(capacity);
        }
        let sources =
            [(Feature::ClusterClaim, &observed.claims), (Feature::ClusterProperty, &observed.properties)];
        let sources =
            sources.into_iter().filter(|(feature, _)| self.registration.shared.is_enabled(*feature));
        if let Some(sources) = sources
            .map(|(_, values)| values.synced())
            .collect::<Option<Vec<_>>>()
            .filter(|lists| !lists.is_empty())
        {
            let values = sources.into_iter().flatten().map(|(name, value)| (&**name, value));
            let claims = cluster_info::claims(
                values,
                &options.reserved_cluster_claim_suffixes,
                options.max_custom_cluster_claims,
            );
            fields["clusterClaims"] = json!(claims);
        }
        fields
    }
}

/// Selects the objects of one kind in the [`ObservedState`].
type ObjectsAccessor<T> = fn(&mut ObservedState) -> &mut WatchedObjects<T>;

impl<T> Default for WatchedObjects<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), is_synced: false }
    }
}

impl<T> WatchedObjects<T> {
    fn synced(&self) -> Option<&BTreeMap<Arc<str>, T>> {
        self.is_synced.then_some(&self.objects)
    }
}

/// An agent whose clock is wrong would stamp its conditions with wrong times.
fn may_report(cluster: &ManagedCluster) -> bool {
    let clock = cluster.status.as_ref().and_then(|status| status.conditions.get(CLOCK_SYNCED));
    is_accepted(cluster) && !clock.is_some_and(Condition::is_false)
}

async fn version_if_alive(cluster: &Client) -> anyhow::Result<String> {
    let ask = async |path| {
        anyhow::Ok(cluster.send(http::Request::get(path).body(Vec::new().into())?).await?.status())
    };
    let status = match ask("/livez").await? {
        http::StatusCode::FORBIDDEN | http::StatusCode::NOT_FOUND => ask("/healthz").await?,
        status => status,
    };
    anyhow::ensure!(status.is_success(), "the health check returned {status}");
    Ok(cluster.apiserver_version().await?.git_version)
}

#[cfg(test)]
mod tests;
