//! Cleans up after a cluster that is being deleted, or is gone. Its namespace stays.

use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{ApiResource, ObjectMeta};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use windrose_api::addon::ManagedClusterAddOn;
use windrose_api::cluster::{ManagedCluster, REMOVE_WORKLOADS_ANNOTATION, RESERVED_CLUSTER_NAMES};
use windrose_api::condition::Condition;
use windrose_api::work::{DELETING, ManifestWork};
use windrose_controller::{Guard, Key, Next, Objects};
use windrose_shards::Store;

use super::access::{self, Part};
use super::{Reconciler, SHARED};
use crate::{metadata, status};

/// Within a kind, the lowest goes first.
const PRIORITY: &str = "open-cluster-management.io/cleanup-priority";
/// What is being removed is not watched. It is looked at often at first, since most of it goes at once.
const RECHECK: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

/// What was asked for with a cluster's deletion. A plain `kubectl delete` asks for neither.
#[derive(Clone, Copy, Default)]
pub(super) struct Removal {
    /// It goes on without the agent.
    force: bool,
    removes_workloads: bool,
}

impl Reconciler<'_> {
    pub(super) async fn remove(&self, cluster: &ManagedCluster) -> anyhow::Result<Next> {
        let ours = [metadata::CONTENT_FINALIZER, metadata::ACCESS_FINALIZER];
        let (our_finalizers, others): (Vec<_>, Vec<_>) =
            cluster.finalizers().iter().partition(|name| ours.contains(&name.as_str()));
        // A cache that lags may not know that the removal is over, and the name in use again.
        if our_finalizers.is_empty() || self.is_back(&cluster.name_any()).await? {
            return Ok(Next::Idle);
        }
        let name = cluster.name_any();
        let options = Removal {
            force: metadata::is_on(cluster, metadata::FORCE_REMOVAL),
            removes_workloads: metadata::is_on(cluster, REMOVE_WORKLOADS_ANNOTATION),
        };
        if options.force || !cluster.spec.hub_accepts_client {
            self.revoke(&Part::work_binding(&name)).await?;
        }
        let remaining = self.clean_up(&name, options).await;
        let condition = match &remaining {
            Ok(None) => Condition::new(DELETING, true, "NoResource", "nothing of the cluster is left"),
            Ok(Some(what)) => {
                Condition::new(DELETING, false, "ResourceRemaining", format!("waiting for {what} to go"))
            }
            Err(error) => Condition::new(DELETING, false, "DeletingError", format!("{error:#}")),
        };
        let is_reported = condition.is_true() && status::holds(cluster, DELETING);
        status::set_on_cluster(self.client, cluster, [condition]).await?;
        if remaining?.is_none() && is_reported {
            self.remember_identity(cluster, options.force || options.removes_workloads).await?;
            let key = Key::of(&cluster.metadata);
            let patch = json!({"metadata": {"finalizers": others}});
            let _ = self
                .clusters
                .merge(&key, Guard::of(&cluster.metadata), patch)
                .await
                .context("removing the finalizers")?;
        }
        let since =
            cluster.metadata.deletion_timestamp.as_ref().map(|deleted| Timestamp::now().duration_since(deleted.0));
        Ok(Next::After((since.unwrap_or_default().unsigned_abs() / 4).clamp(RECHECK.0, RECHECK.1)))
    }

    /// For a cluster that is not in the cache. Rights that are left over always go. Works go only on
    /// evidence of a removal, since a restore from a backup may bring them back before their cluster.
    pub(super) async fn sweep(&self, name: &str) -> anyhow::Result<Next> {
        let work_binding = Part::work_binding(name);
        let references = || access::revocable(name).into_iter().chain([work_binding.clone()]);
        let was_removed = self.cache.lock().departed.contains(name)
            || self.held(&work_binding).is_some_and(|binding| binding.is_terminating());
        let has_leftovers = was_removed || references().any(|reference| self.held(&reference).is_some());
        if !has_leftovers || self.clusters.get::<IgnoredAny>(&Key::new("", name)).await?.is_some() {
            return Ok(Next::Idle);
        }
        if !was_removed {
            for reference in references() {
                self.revoke_own(name, &reference).await?;
            }
        } else if self.clean_up(name, Removal::default()).await?.is_some() {
            return Ok(Next::After(RECHECK.1));
        }
        let mut cache = self.cache.lock();
        cache.departed.remove(name);
        cache.queues.clusters.add_within(SHARED.into(), RECHECK.0);
        Ok(Next::Idle)
    }

    /// Returns what it is waiting for. The agent keeps its works until none is left.
    pub(super) async fn clean_up(&self, name: &str, options: Removal) -> anyhow::Result<Option<String>> {
        let Removal { force, removes_workloads } = options;
        for reference in access::revocable(name) {
            self.revoke_own(name, &reference).await?;
        }
        let binding = Part::work_binding(name);
        if let Some(cached) = self.held(&binding).filter(|cached| !cached.is_terminating()) {
            self.objects(&binding)
                .delete(&binding.key, cached.guard().uid, None)
                .await
                .with_context(|| format!("deleting {binding}"))?;
        }
        if !removes_workloads {
            let unreleased = self.release_works(name).await?;
            if unreleased > 0 {
                return Ok(Some(format!("{unreleased} manifestworks")));
            }
        }
        // An agent that has lost its permissions, as with the namespace, cannot answer. It has nothing to remove either.
        let force = force || (!removes_workloads && self.held(&binding).is_none());
        for resource in &self.settings.cleaned {
            let objects = Objects::of_resource(self.client, resource.clone());
            let found = self.list(resource, name).await?;
            if !found.is_empty() {
                ensure!(!self.is_back(name).await?, "the cluster has come back");
                delete_first(&objects, &found, force)
                    .await
                    .with_context(|| format!("deleting {}", resource.plural))?;
                return Ok(Some(format!("{} {}", found.len(), resource.plural)));
            }
        }
        // Fan-out deletes those while it sees the cluster leave, and forgets them once it is gone.
        if removes_workloads && !force && self.cache.lock().clusters.contains_key(name) {
            let store = Store::new(self.client, self.client.default_namespace());
            let planned = store.works_on(name).await.context("reading the plans")?.len();
            if planned > 0 {
                return Ok(Some(format!("{planned} planned works")));
            }
        }
        match self.list(&ApiResource::erase::<ManifestWork>(&()), name).await?.len() {
            0 => self.revoke(&binding).await.map(|()| None),
            works => Ok(Some(format!("{works} manifestworks"))),
        }
    }

    /// Has each work orphan its objects. Returns how many did not yet.
    async fn release_works(&self, cluster: &str) -> anyhow::Result<usize> {
        let works = Objects::of::<ManifestWork>(self.client);
        let listed = works.or_unserved(works.list::<Value>(cluster, "").await).await;
        let mut unreleased = listed.context("listing manifestworks")?;
        unreleased.retain(|work| {
            work["metadata"]["deletionTimestamp"].is_null()
                && work["spec"]["deleteOption"]["propagationPolicy"] != "Orphan"
        });
        ensure!(unreleased.is_empty() || !self.is_back(cluster).await?, "the cluster has come back");
        for work in &unreleased {
            let meta = ObjectMeta::deserialize(&work["metadata"])?;
            let released = works.merge(&Key::of(&meta), Guard::of(&meta), metadata::release_patch()).await;
            let _ = released.with_context(|| format!("releasing the work {}", Key::of(&meta)))?;
        }
        Ok(unreleased.len())
    }

    /// Drops the finalizers that keep a cluster's deleted namespace from going, so that it can be created again.
    /// The agent keeps the objects of such works, so there is nothing to wait for.
    pub(super) async fn let_namespace_go(&self, name: &str) -> anyhow::Result<()> {
        self.revoke(&Part::work_binding(name)).await?;
        for resource in
            [ApiResource::erase::<ManifestWork>(&()), ApiResource::erase::<ManagedClusterAddOn>(&())]
        {
            let objects = Objects::of_resource(self.client, resource.clone());
            for meta in
                self.list(&resource, name).await?.iter().filter(|meta| meta.deletion_timestamp.is_some())
            {
                drop_finalizers(&objects, meta)
                    .await
                    .with_context(|| format!("releasing {}", resource.plural))?;
            }
        }
        Ok(())
    }

    /// Whether a live read finds a cluster of this name that is not being deleted.
    async fn is_back(&self, name: &str) -> anyhow::Result<bool> {
        let live = self.clusters.get::<Value>(&Key::new("", name)).await.context("reading the cluster")?;
        Ok(live.is_some_and(|cluster| cluster["metadata"]["deletionTimestamp"].is_null()))
    }

    /// The role of a cluster with a reserved name is the one that every cluster shares.
    async fn revoke_own(&self, name: &str, reference: &Part) -> anyhow::Result<()> {
        if RESERVED_CLUSTER_NAMES.contains(&name) && reference.kind == super::Kind::ClusterRole {
            Ok(())
        } else {
            self.revoke(reference).await
        }
    }

    /// A kind that the hub does not serve has no objects.
    async fn list(&self, resource: &ApiResource, namespace: &str) -> anyhow::Result<Vec<ObjectMeta>> {
        let objects = Objects::of_resource(self.client, resource.clone());
        let listed = objects.list_metadata(namespace, "").await;
        objects.or_unserved(listed).await.with_context(|| format!("listing {}", resource.plural))
    }
}

/// Deletes those of the lowest priority. `force` also drops the finalizers that wait for the agent.
async fn delete_first(objects: &Objects, found: &[ObjectMeta], force: bool) -> kube::Result<()> {
    let lowest = found.iter().map(priority).min();
    for meta in found.iter().filter(|meta| Some(priority(meta)) == lowest) {
        if meta.deletion_timestamp.is_none() {
            objects.delete(&Key::of(meta), Guard::of(meta).uid, None).await?;
        } else if force {
            drop_finalizers(objects, meta).await?;
        }
    }
    Ok(())
}

async fn drop_finalizers(objects: &Objects, meta: &ObjectMeta) -> kube::Result<()> {
    let finalizers = meta.finalizers.iter().flatten();
    let (ours, others): (Vec<_>, Vec<_>) =
        finalizers.partition(|name| name.contains("open-cluster-management.io/"));
    if !ours.is_empty() {
        let patch = json!({"metadata": {"finalizers": others}});
        let _ = objects.merge(&Key::of(meta), Guard::of(meta), patch).await?;
    }
    Ok(())
}

fn priority(meta: &ObjectMeta) -> u8 {
    let stated = meta.annotations.as_ref().and_then(|annotations| annotations.get(PRIORITY)?.parse().ok());
    stated.filter(|&priority| priority <= 100).unwrap_or(0)
}
