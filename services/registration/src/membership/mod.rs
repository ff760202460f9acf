//! Gives an accepted cluster its namespace and its agent's permissions, and revokes them again.

mod access;
mod identity;
mod removal;
mod taints_and_finalizers;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tracing::{Instrument, Span};
use windrose_api::cluster::{
    AGENT_IDENTITY_ANNOTATION, CLUSTER_ACCEPTED, CLUSTER_LEASE, ManagedCluster, check_cluster_name,
};
use windrose_api::condition::Condition;
use windrose_api::object::new_namespace;
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, Requeue};
use windrose_telemetry::record_failure;

pub(crate) use self::access::{AccessObjectKind, CachedAccessObject};
use self::access::{AccessObjectRef, DesiredAccessObject};
use crate::cache::Cache;
use crate::options::Settings;
use crate::{cluster_sets, spans, status};

/// The queue key for the roles that all clusters share. It is also the value of their cluster label.
pub(crate) const SHARED_ROLES_KEY: &str = "";
const FIELD_MANAGER: &str = "windrose-registration";

/// Reconciles each ManagedCluster's namespace, its agent's permissions, and its removal.
pub(crate) struct Reconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
    settings: &'a Settings,
    clusters: Objects,
}

impl<'a> Reconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>, settings: &'a Settings) -> Self {
        Self { client, cache, settings, clusters: Objects::of::<ManagedCluster>(client) }
    }

    pub(crate) async fn reconcile(&self, name: Arc<str>) -> anyhow::Result<Requeue> {
        let cluster = self.cache.lock().clusters.get(&name).cloned();
        let span = cluster.as_deref().map_or_else(Span::none, spans::reconcile_span);
        let reconcile = async {
            match cluster {
                None if &*name == SHARED_ROLES_KEY => {
                    self.sync_shared_roles().await.map(|()| Requeue::OnChange)
                }
                None => self.clean_up_missing(&name).await,
                Some(cluster) if cluster.metadata.deletion_timestamp.is_some() => self.remove(&cluster).await,
                Some(cluster) => self.sync_cluster(&cluster).await.map(|()| Requeue::OnChange),
            }
        };
        reconcile.instrument(span.clone()).await.inspect_err(|error| record_failure(&span, error.one_line()))
    }

    /// A write to the ManagedCluster ends this reconcile, and its watch event starts the next.
    async fn sync_cluster(&self, cluster: &ManagedCluster) -> anyhow::Result<()> {
        let key = Key::of(&cluster.metadata);
        let preconditions = Preconditions::of(&cluster.metadata);
        if let Some(patch) = taints_and_finalizers::patch(cluster, self.settings, Timestamp::now()) {
            return self
                .clusters
                .merge(&key, preconditions, patch)
                .await
                .map(drop)
                .context("setting taints and finalizers");
        }
        if let Some(identity) = self.new_identity(cluster).await? {
            let patch =
                json!({"metadata": {"annotations": {AGENT_IDENTITY_ANNOTATION: identity.annotation()}}});
            return self
                .clusters
                .merge(&key, preconditions, patch)
                .await
                .map(drop)
                .context("writing the agent's identity to the cluster");
        }
        let (accepted, outcome) = self.set_access(cluster).await;
        let old = cluster.status.clone().unwrap_or_default();
        let mut conditions = old.conditions.clone();
        accepted.into_iter().for_each(|condition| conditions.set(condition, Timestamp::now()));
        let namespaces = cluster_sets::managed_namespaces(&self.cache.lock().cluster_sets, cluster);
        let has_stale_features = status::has_features_of_an_earlier_agent(cluster);
        if conditions != old.conditions || namespaces != old.managed_namespaces || has_stale_features {
            let mut fields = json!({"conditions": conditions, "managedNamespaces": namespaces});
            if has_stale_features {
                fields["agentFeatures"] = Value::Null;
            }
            let _ = self
                .clusters
                .merge_status(&key, preconditions, fields)
                .await
                .context("writing the status")?;
        }
        outcome
    }

    /// Grants or revokes the agent's permissions. Also returns the condition `HubAcceptedManagedCluster` to set, if
    /// any.
    async fn set_access(&self, cluster: &ManagedCluster) -> (Option<Condition>, anyhow::Result<()>) {
        let name = cluster.name_any();
        let condition = |is_true: bool, reason, message: &str| {
            Some(Condition::new(CLUSTER_ACCEPTED, is_true, reason, message))
        };
        let has_access = || access::revocable(&name).iter().any(|reference| self.cached(reference).is_some());
        let (outcome, on_success) = match (cluster.spec.hub_accepts_client, check_cluster_name(&name)) {
            (true, Err(why)) => return (condition(false, "Error", &format!("its name {why}")), Ok(())),
            (true, Ok(())) => {
                (self.grant(cluster).await, condition(true, "HubClusterAdminAccepted", "accepted on the hub"))
            }
            (false, Ok(())) if status::condition(cluster, CLUSTER_ACCEPTED).is_some() || has_access() => {
                (self.deny(&name).await, condition(false, "HubClusterAdminDenied", "denied on the hub"))
            }
            (false, _) => return (None, Ok(())),
        };
        match &outcome {
            Ok(()) => (on_success, outcome),
            // Keeps the condition True: an accepted agent would stop its heartbeat just because a repair failed.
            Err(_) if cluster.spec.hub_accepts_client && status::is_true(cluster, CLUSTER_ACCEPTED) => {
                (None, outcome)
            }
            Err(error) => (condition(false, "Error", &error.one_line()), outcome),
        }
    }

    async fn grant(&self, cluster: &ManagedCluster) -> anyhow::Result<()> {
        let name = cluster.name_any();
        if self.cached(&AccessObjectRef::namespace(&name)).is_some_and(|namespace| namespace.is_terminating())
        {
            self.unblock_namespace_deletion(&name).await?;
        }
        for desired in
            access::shared(self.settings).into_iter().chain(access::accepted(cluster, self.settings))
        {
            self.ensure(desired).await?;
        }
        if self.cache.lock().heartbeats.get(name.as_str()).is_none_or(|heartbeat| heartbeat.lease.is_none()) {
            let lease = json!({
                "metadata": {"name": CLUSTER_LEASE, "labels": access::labels(&name, self.settings)},
                "spec": {"holderIdentity": CLUSTER_LEASE, "renewTime": MicroTime(Timestamp::now())},
            });
            let _ = Objects::of::<Lease>(self.client)
                .create(&name, &lease)
                .await
                .context("creating the lease")?;
        }
        Ok(())
    }

    /// Takes effect at once, whether or not the cluster has works.
    async fn deny(&self, name: &str) -> anyhow::Result<()> {
        self.revoke(&AccessObjectRef::work_binding(name)).await?;
        self.revoke(&AccessObjectRef::registration_binding(name)).await?;
        self.ensure(access::denied(name, self.settings)).await
    }

    async fn sync_shared_roles(&self) -> anyhow::Result<()> {
        let roles = access::shared(self.settings);
        let are_needed = {
            let cache = self.cache.lock();
            !cache.clusters.is_empty()
                || cache.access_objects.keys().any(|(kind, _)| *kind == AccessObjectKind::RoleBinding)
        };
        for desired in roles {
            if are_needed { self.ensure(desired).await? } else { self.revoke(&desired.reference).await? }
        }
        Ok(())
    }

    fn cached(&self, reference: &AccessObjectRef) -> Option<CachedAccessObject> {
        self.cache.lock().access_objects.get(&(reference.kind, reference.key.clone())).cloned()
    }

    fn objects(&self, reference: &AccessObjectRef) -> Objects {
        Objects::of_resource(self.client, reference.kind.resource())
    }

    async fn ensure(&self, desired: DesiredAccessObject) -> anyhow::Result<()> {
        let reference = &desired.reference;
        let cached = self.cached(&desired.reference);
        if reference.kind == AccessObjectKind::Namespace && cached.is_none() {
            // Only a create proves that the namespace is Windrose's, and so may be deleted with the hub.
            let marked = new_namespace(&reference.key.name);
            let _ = self
                .objects(reference)
                .create("", &marked)
                .await
                .with_context(|| format!("creating {reference}"))?;
        }
        match cached {
            // Someone has deleted the binding. It is created again once it is gone.
            Some(cached) if cached.is_terminating() && reference.kind == AccessObjectKind::RoleBinding => {
                self.revoke(reference).await
            }
            Some(cached) if cached.is_terminating() => anyhow::bail!("{reference} is being deleted"),
            Some(cached) if cached.satisfies(&desired) => Ok(()),
            _ => self
                .objects(reference)
                .apply(&reference.key, FIELD_MANAGER, &desired.object)
                .await
                .with_context(|| format!("writing {reference}")),
        }
    }

    /// Deletes an object. The finalizer is removed first, so a terminating binding always means that its cluster is
    /// being removed.
    async fn revoke(&self, reference: &AccessObjectRef) -> anyhow::Result<()> {
        let (Some(cached), objects) = (self.cached(reference), self.objects(reference)) else {
            return Ok(());
        };
        let revoke = async {
            if let Some(others) = cached.finalizers_without_ours() {
                let patch = json!({"metadata": {"finalizers": others}});
                if objects.merge(&reference.key, cached.preconditions(), patch).await?
                    == windrose_controller::WriteOutcome::Stale
                {
                    return Ok(());
                }
            }
            objects.delete(&reference.key, cached.preconditions().uid, None).await.map(drop)
        };
        let revoked: kube::Result<()> = revoke.await;
        revoked.with_context(|| format!("deleting {reference}"))
    }
}
