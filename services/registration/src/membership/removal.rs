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
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, Requeue};
use windrose_hub_cache::ownership;
use windrose_work_store::WorkStore;

use super::access::{self, AccessObjectRef};
use super::{Reconciler, SHARED_ROLES_KEY};
use crate::{metadata, status};

/// Within a kind, the objects with the lowest value are deleted first.
const PRIORITY_ANNOTATION: &str = "open-cluster-management.io/cleanup-priority";
/// The objects that are being removed are polled, not watched. The interval starts short, since most go at once.
const POLL_INTERVAL_RANGE: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

/// The options that a cluster was deleted with. A plain `kubectl delete` sets neither.
#[derive(Clone, Copy, Default)]
pub(super) struct RemovalOptions {
    /// The removal does not wait for the agent.
    force: bool,
    removes_workloads: bool,
}

impl Reconciler<'_> {
    pub(super) async fn remove(&self, cluster: &ManagedCluster) -> anyhow::Result<Requeue> {
        let ours = [metadata::CONTENT_FINALIZER, metadata::ACCESS_FINALIZER];
        let (our_finalizers, others): (Vec<_>, Vec<_>) =
            cluster.finalizers().iter().partition(|name| ours.contains(&name.as_str()));
        // A cache that lags may not know that the removal is over, and the name in use again.
        if our_finalizers.is_empty() || self.is_recreated(&cluster.name_any()).await? {
            return Ok(Requeue::OnChange);
        }
        let name = cluster.name_any();
        let options = RemovalOptions {
            force: metadata::is_true(cluster, metadata::FORCE_REMOVAL_ANNOTATION),
            removes_workloads: metadata::is_true(cluster, REMOVE_WORKLOADS_ANNOTATION),
        };
        if options.force || !cluster.spec.hub_accepts_client {
            self.revoke(&AccessObjectRef::work_binding(&name)).await?;
        }
        let remaining = self.clean_up(&name, options).await;
        let condition = match &remaining {
            Ok(None) => Condition::new(DELETING, true, "NoResource", "nothing of the cluster is left"),
            Ok(Some(what)) => {
                Condition::new(DELETING, false, "ResourceRemaining", format!("waiting for {what} to go"))
            }
            Err(error) => Condition::new(DELETING, false, "DeletingError", error.one_line()),
        };
        let is_reported = condition.is_true() && status::is_true(cluster, DELETING);
        status::set_on_cluster(self.client, cluster, [condition]).await?;
        if remaining?.is_none() && is_reported {
            self.store_identity(cluster, options.force || options.removes_workloads).await?;
            let key = Key::of(&cluster.metadata);
            let patch = json!({"metadata": {"finalizers": others}});
            let _ = self
                .clusters
                .merge(&key, Preconditions::of(&cluster.metadata), patch)
                .await
                .context("removing the finalizers")?;
        }
        let since = cluster
            .metadata
            .deletion_timestamp
            .as_ref()
            .map(|deleted| Timestamp::now().duration_since(deleted.0));
        Ok(Requeue::After(
            (since.unwrap_or_default().unsigned_abs() / 4)
                .clamp(POLL_INTERVAL_RANGE.0, POLL_INTERVAL_RANGE.1),
        ))
    }

    /// For a cluster that is not in the cache. Leftover permissions are always revoked. Works are deleted only on
    /// evidence of a removal, since a restore from a backup may bring them back before their cluster.
    pub(super) async fn clean_up_missing(&self, name: &str) -> anyhow::Result<Requeue> {
        let work_binding = AccessObjectRef::work_binding(name);
        let references = || access::revocable(name).into_iter().chain([work_binding.clone()]);
        let was_removed = self.cache.lock().deleted_clusters.contains(name)
            || self.cached(&work_binding).is_some_and(|binding| binding.is_terminating());
        let has_leftovers = was_removed || references().any(|reference| self.cached(&reference).is_some());
        if !has_leftovers || self.clusters.get::<IgnoredAny>(&Key::new("", name)).await?.is_some() {
            return Ok(Requeue::OnChange);
        }
        if !was_removed {
            for reference in references() {
                self.revoke_unless_shared(name, &reference).await?;
            }
        } else if self.clean_up(name, RemovalOptions::default()).await?.is_some() {
            return Ok(Requeue::After(POLL_INTERVAL_RANGE.1));
        }
        let mut cache = self.cache.lock();
        cache.deleted_clusters.remove(name);
        cache.queues.clusters.add_within(SHARED_ROLES_KEY.into(), POLL_INTERVAL_RANGE.0);
        Ok(Requeue::OnChange)
    }

    /// Returns what the removal still waits for. The agent keeps its access to works until none is left.
    pub(super) async fn clean_up(
        &self,
        name: &str,
        options: RemovalOptions,
    ) -> anyhow::Result<Option<String>> {
        let RemovalOptions { force, removes_workloads } = options;
        for reference in access::revocable(name) {
            self.revoke_unless_shared(name, &reference).await?;
        }
        let binding = AccessObjectRef::work_binding(name);
        if let Some(cached) = self.cached(&binding).filter(|cached| !cached.is_terminating()) {
            self.objects(&binding)
                .delete(&binding.key, cached.preconditions().uid, None)
                .await
                .with_context(|| format!("deleting {binding}"))?;
        }
        if !removes_workloads {
            let unreleased = self.release_works(name).await?;
            if unreleased > 0 {
                return Ok(Some(format!("{unreleased} manifestworks")));
            }
        }
        // An agent that has lost its permissions, as when the namespace is deleted, cannot answer. It has nothing to
        // remove either.
        let force = force || (!removes_workloads && self.cached(&binding).is_none());
        for resource in &self.settings.gc_resources {
            let objects = Objects::of_resource(self.client, resource.clone());
            let found = self.list(resource, name).await?;
            if !found.is_empty() {
                ensure!(!self.is_recreated(name).await?, "a cluster of this name exists again");
                delete_lowest_priority(&objects, &found, force)
                    .await
                    .with_context(|| format!("deleting {}", resource.plural))?;
                return Ok(Some(format!("{} {}", found.len(), resource.plural)));
            }
        }
        // `fanout` deletes the planned works while the cluster is terminating, and forgets them once it is gone.
        if removes_workloads && !force && self.cache.lock().clusters.contains_key(name) {
            let store = WorkStore::new(self.client, self.client.default_namespace());
            let planned = store.count_outside_namespace(name).await?;
            if planned > 0 {
                return Ok(Some(format!("{planned} planned works")));
            }
        }
        match self.list(&ApiResource::erase::<ManifestWork>(&()), name).await?.len() {
            0 => self.revoke(&binding).await.map(|()| None),
            works => Ok(Some(format!("{works} manifestworks"))),
        }
    }

    /// Sets each work to orphan its objects. Returns how many were not yet set to.
    async fn release_works(&self, cluster: &str) -> anyhow::Result<usize> {
        let works = Objects::of::<ManifestWork>(self.client);
        let listed = works.empty_if_unserved(works.list::<Value>(cluster, "").await).await;
        let mut unreleased = listed.context("listing manifestworks")?;
        unreleased.retain(|work| {
            work["metadata"]["deletionTimestamp"].is_null()
                && work["spec"]["deleteOption"]["propagationPolicy"] != "Orphan"
        });
        ensure!(
            unreleased.is_empty() || !self.is_recreated(cluster).await?,
            "a cluster of this name exists again"
        );
        for work in &unreleased {
            let meta = ObjectMeta::deserialize(&work["metadata"])?;
            let released =
                works.merge(&Key::of(&meta), Preconditions::of(&meta), ownership::release_patch()).await;
            let _ = released.with_context(|| format!("releasing the work {}", Key::of(&meta)))?;
        }
        Ok(unreleased.len())
    }

    /// Drops the finalizers that keep a cluster's deleted namespace from going, so that it can be created again.
    /// The agent keeps the objects of such works, so there is nothing to wait for.
    pub(super) async fn unblock_namespace_deletion(&self, name: &str) -> anyhow::Result<()> {
        self.revoke(&AccessObjectRef::work_binding(name)).await?;
        for resource in
            [ApiResource::erase::<ManifestWork>(&()), ApiResource::erase::<ManagedClusterAddOn>(&())]
        {
            let objects = Objects::of_resource(self.client, resource.clone());
            for meta in
                self.list(&resource, name).await?.iter().filter(|meta| meta.deletion_timestamp.is_some())
            {
                drop_finalizers(&objects, meta)
                    .await
                    .with_context(|| format!("removing the finalizers of {}", resource.plural))?;
            }
        }
        Ok(())
    }

    /// Whether a live read finds a cluster of this name that is not being deleted.
    async fn is_recreated(&self, name: &str) -> anyhow::Result<bool> {
        let live = self.clusters.get::<Value>(&Key::new("", name)).await.context("reading the cluster")?;
        Ok(live.is_some_and(|cluster| cluster["metadata"]["deletionTimestamp"].is_null()))
    }

    /// For a cluster with a reserved name, the ClusterRole's name is that of a role which all clusters share.
    async fn revoke_unless_shared(&self, name: &str, reference: &AccessObjectRef) -> anyhow::Result<()> {
        if RESERVED_CLUSTER_NAMES.contains(&name) && reference.kind == super::AccessObjectKind::ClusterRole {
            Ok(())
        } else {
            self.revoke(reference).await
        }
    }

    /// A kind that the hub does not serve has no objects.
    async fn list(&self, resource: &ApiResource, namespace: &str) -> anyhow::Result<Vec<ObjectMeta>> {
        let objects = Objects::of_resource(self.client, resource.clone());
        let listed = objects.list_metadata(namespace, "").await;
        objects.empty_if_unserved(listed).await.with_context(|| format!("listing {}", resource.plural))
    }
}

/// Deletes the objects with the lowest priority. `force` also drops the finalizers that wait for the agent.
async fn delete_lowest_priority(objects: &Objects, found: &[ObjectMeta], force: bool) -> kube::Result<()> {
    let lowest = found.iter().map(priority).min();
    for meta in found.iter().filter(|meta| Some(priority(meta)) == lowest) {
        if meta.deletion_timestamp.is_none() {
            objects.delete(&Key::of(meta), Preconditions::of(meta).uid, None).await?;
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
        let _ = objects.merge(&Key::of(meta), Preconditions::of(meta), patch).await?;
    }
    Ok(())
}

fn priority(meta: &ObjectMeta) -> u8 {
    let stated =
        meta.annotations.as_ref().and_then(|annotations| annotations.get(PRIORITY_ANNOTATION)?.parse().ok());
    stated.filter(|&priority| priority <= 100).unwrap_or(0)
}
