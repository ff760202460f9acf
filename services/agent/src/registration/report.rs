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
    CLOCK_SYNCED, CLUSTER_AVAILABLE, CLUSTER_JOINED, ClusterClaim, ClusterProperty, KEEPS_DATA_FEATURE,
    ManagedCluster, ManagedClusterStatus, TEAMS_FEATURE,
};
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::AppliedManifestWork;
use windrose_controller::{Change, Guard, Objects, Watch};
use windrose_telemetry::Readiness;

use super::cluster_info::{self, Fact, Node};
use super::member::is_accepted;
use super::orphans::{self, Orphan};
use super::{Membership, RETRY, Registration, namespaces};
use crate::options::Feature;
use crate::record::ORPHANED_LABEL;

/// How long probes must fail before the cluster is unavailable. An API server that restarts is not reported as down.
const FAILURE_PATIENCE: Duration = Duration::from_secs(20);
const FAILED_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// The least time between two writes, which bounds what a node pool that scales can cost the hub.
const PACE: Duration = Duration::from_millis(250);

/// The cached objects of one kind. Until they have been listed, their status fields on the hub are left alone.
struct Listed<T> {
    objects: BTreeMap<Arc<str>, T>,
    is_whole: bool,
}

/// A Namespace, of which only the name matters.
#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Present {}

/// What the watches and the probe have found on the managed cluster.
#[derive(Default)]
struct Findings {
    conditions: BTreeMap<String, Condition>,
    version: Option<String>,
    nodes: Listed<Node>,
    claims: Listed<Fact>,
    properties: Listed<Fact>,
    namespaces: Listed<Present>,
    orphans: Listed<Orphan>,
}

/// Watches and probes the managed cluster, and reports the results in its ManagedCluster.
pub(super) struct Reporter<'a> {
    registration: &'a Registration<'a>,
    member: &'a Membership,
    findings: Mutex<Findings>,
    news: Notify,
}

impl<'a> Reporter<'a> {
    pub(super) fn new(registration: &'a Registration<'a>, member: &'a Membership) -> Self {
        Self { registration, member, findings: Mutex::default(), news: Notify::new() }
    }

    pub(super) fn say(&self, condition: Condition) {
        self.findings.lock().conditions.insert(condition.r#type.clone(), condition);
        self.news.notify_one();
    }

    pub(super) async fn run(&self) {
        let cluster = &self.registration.cluster;
        let label = namespaces::label(self.member.hub.server());
        let gated = |feature, watch, list| {
            OptionFuture::from(self.registration.shared.has(feature).then(|| self.follow(watch, list)))
        };
        let namespaces = Watch::of::<v1::Namespace>(cluster).labels(&format!("{label}=true"));
        let orphaned = format!("{ORPHANED_LABEL}={}", self.member.identity.cluster);
        let orphans = Watch::of::<AppliedManifestWork>(cluster).labels(&orphaned);
        let claims: List<Fact> = |observed| &mut observed.claims;
        let properties: List<Fact> = |observed| &mut observed.properties;
        tokio::join!(
            self.follow(Watch::of::<v1::Node>(cluster), |observed| &mut observed.nodes),
            self.follow(namespaces, |observed| &mut observed.namespaces),
            self.follow(orphans, |observed| &mut observed.orphans),
            gated(Feature::ClusterClaim, Watch::of::<ClusterClaim>(cluster), claims),
            gated(Feature::ClusterProperty, Watch::of::<ClusterProperty>(cluster), properties),
            self.probe(cluster),
            self.publish(&label),
        );
    }

    async fn follow<T>(&self, watch: Watch, list: List<T>)
    where
        T: DeserializeOwned + Clone + Debug + PartialEq + Send + 'static,
    {
        let observed = &self.findings;
        let changed = &self.news;
        let index = |change: Change<T>| {
            let mut observed = observed.lock();
            let Listed { objects, is_whole: is_synced } = list(&mut observed);
            let has_changed = match change {
                Change::Seen(key, object) => objects.insert(key.name, object.clone()) != Some(object),
                Change::Gone(key) | Change::Unreadable(key, _) => objects.remove(&key.name).is_some(),
                Change::Synced => !std::mem::replace(is_synced, true),
                Change::Interrupted(_) => false,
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
                    (self.findings.lock().version, failing_since) = (Some(version), None);
                    self.say(Condition::new(
                        CLUSTER_AVAILABLE,
                        true,
                        "ManagedClusterAvailable",
                        "the API server is alive",
                    ));
                }
                Err(error)
                    if failing_since.get_or_insert_with(Instant::now).elapsed() >= FAILURE_PATIENCE =>
                {
                    let message = format!("the API server is not alive: {}", error.root_cause());
                    self.say(Condition::new(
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
                tracing::warn!("{error:#}");
                sleep(RETRY.after(failures)).await;
                continue;
            }
            failures = 0;
            sleep(PACE).await;
            tokio::select! {
                Ok(()) = seen.changed() => {}
                () = self.news.notified() => {}
            }
        }
    }

    async fn write(&self, cluster: &ManagedCluster, namespace_label: &str) -> anyhow::Result<()> {
        let old = cluster.status.clone().unwrap_or_default();
        let mut wanted = old.managed_namespaces.clone();
        let marked = self.findings.lock().namespaces.whole().map(|all| all.keys().cloned().collect());
        let kept = match marked {
            Some(marked) => {
                namespaces::keep(&self.registration.cluster, namespace_label, &marked, &mut wanted).await
            }
            None => Ok(()),
        };
        let mut fields = self.fields(&old);
        fields["managedNamespaces"] = json!(wanted);
        let mut new = json!(old);
        json_patch::merge(&mut new, &fields);
        if serde_json::from_value::<ManagedClusterStatus>(new)? != old {
            let clusters = Objects::of::<ManagedCluster>(&self.member.client);
            let key = self.member.identity.key();
            let _ = clusters
                .merge_status(&key, Guard::of(&cluster.metadata), fields)
                .await
                .context("reporting to the hub")?;
        }
        let orphans: Vec<_> = self.findings.lock().orphans.objects.values().cloned().collect();
        let removed = orphans::remove_requested(&self.registration.cluster, cluster, &orphans).await;
        removed.context("removing an orphaned work")?;
        kept.context("creating a namespace that a cluster set asks for")
    }

    /// The merge patch for the status. Capacity that others have added stays.
    fn fields(&self, old: &ManagedClusterStatus) -> Value {
        let observed = self.findings.lock();
        let options = self.registration.options;
        let mut conditions: Conditions = old.conditions.clone();
        let joined = Condition::new(CLUSTER_JOINED, true, CLUSTER_JOINED, "the agent has reached the hub");
        observed
            .conditions
            .values()
            .cloned()
            .chain([joined])
            .for_each(|condition| conditions.set(condition, Timestamp::now()));
        let mut fields =
            json!({"conditions": conditions, "agentFeatures": [KEEPS_DATA_FEATURE, TEAMS_FEATURE]});
        if let Some(all) = observed.orphans.whole() {
            let reported = all.values().take(orphans::MAX_REPORTED).map(|orphan| &orphan.report);
            fields["orphanedWorks"] = json!(reported.collect::<Vec<_>>());
        }
        if let Some(version) = &observed.version {
            fields["version"] = json!({"kubernetes": version});
        }
        if let Some(nodes) = observed.nodes.whole() {
            let (capacity, allocatable) = cluster_info::resources(nodes.values());
            let keys = old.allocatable.keys().chain(allocatable.keys());
            fields["allocatable"] = keys.map(|key| (key.clone(), json!(allocatable.get(key)))).collect();
            fields["capacity"] = json!(capacity);
        }
        let sources =
            [(Feature::ClusterClaim, &observed.claims), (Feature::ClusterProperty, &observed.properties)];
        let sources = sources.into_iter().filter(|(feature, _)| self.registration.shared.has(*feature));
        if let Some(sources) =
            sources.map(|(_, values)| values.whole()).collect::<Option<Vec<_>>>().filter(|lists| !lists.is_empty())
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
type List<T> = fn(&mut Findings) -> &mut Listed<T>;

impl<T> Default for Listed<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), is_whole: false }
    }
}

impl<T> Listed<T> {
    fn whole(&self) -> Option<&BTreeMap<Arc<str>, T>> {
        self.is_whole.then_some(&self.objects)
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
