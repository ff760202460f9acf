//! Gives an accepted cluster its namespace and its agent's rights, and takes them away again.

mod access;
mod identity;
mod marking;
mod removal;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::{Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use tracing::{Instrument, Span};
use windrose_api::cluster::{
    AGENT_IDENTITY_ANNOTATION, CLUSTER_ACCEPTED, CLUSTER_LEASE, ManagedCluster, check_cluster_name,
};
use windrose_api::condition::Condition;
use windrose_api::object::new_namespace;
use windrose_controller::{Guard, Key, Next, Objects};
use windrose_telemetry::record_failure;

pub(crate) use self::access::{Held, Kind};
use self::access::{Part, Wanted};
use crate::cache::Cache;
use crate::options::Settings;
use crate::{sets, spans, status};

/// The key of the roles that all clusters share. It is also the value of their cluster label.
pub(crate) const SHARED: &str = "";
const FIELD_MANAGER: &str = "windrose-registration";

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

    pub(crate) async fn reconcile(&self, name: Arc<str>) -> anyhow::Result<Next> {
        let cluster = self.cache.lock().clusters.get(&name).cloned();
        let span = cluster.as_deref().map_or_else(Span::none, spans::of_pass);
        let pass = async {
            match cluster {
                None if &*name == SHARED => self.keep_shared_roles().await.map(|()| Next::Idle),
                None => self.sweep(&name).await,
                Some(cluster) if cluster.metadata.deletion_timestamp.is_some() => self.remove(&cluster).await,
                Some(cluster) => self.keep(&cluster).await.map(|()| Next::Idle),
            }
        };
        pass.instrument(span.clone()).await.inspect_err(|error| record_failure(&span, format!("{error:#}")))
    }

    /// A write to the cluster ends the pass, and its event begins the next.
    async fn keep(&self, cluster: &ManagedCluster) -> anyhow::Result<()> {
        let key = Key::of(&cluster.metadata);
        let guard = Guard::of(&cluster.metadata);
        if let Some(patch) = marking::patch(cluster, self.settings, Timestamp::now()) {
            return self
                .clusters
                .merge(&key, guard, patch)
                .await
                .map(drop)
                .context("setting taints and finalizers");
        }
        if let Some(identity) = self.new_identity(cluster).await? {
            let patch =
                json!({"metadata": {"annotations": {AGENT_IDENTITY_ANNOTATION: identity.annotation()}}});
            return self.clusters.merge(&key, guard, patch).await.map(drop).context("recording its agent");
        }
        let (accepted, outcome) = self.set_access(cluster).await;
        let old = cluster.status.clone().unwrap_or_default();
        let mut conditions = old.conditions.clone();
        accepted.into_iter().for_each(|condition| conditions.set(condition, Timestamp::now()));
        let namespaces = sets::managed_namespaces(&self.cache.lock().sets, cluster);
        if conditions != old.conditions || namespaces != old.managed_namespaces {
            let fields = json!({"conditions": conditions, "managedNamespaces": namespaces});
            let _ = self.clusters.merge_status(&key, guard, fields).await.context("writing the status")?;
        }
        outcome
    }

    /// Returns the `HubAcceptedManagedCluster` that is true afterwards, if the cluster should have one.
    async fn set_access(&self, cluster: &ManagedCluster) -> (Option<Condition>, anyhow::Result<()>) {
        let name = cluster.name_any();
        let condition = |holds: bool, reason, message: &str| {
            Some(Condition::new(CLUSTER_ACCEPTED, holds, reason, message))
        };
        let has_access = || access::revocable(&name).iter().any(|part| self.held(part).is_some());
        let (outcome, verdict) = match (cluster.spec.hub_accepts_client, check_cluster_name(&name)) {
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
            Ok(()) => (verdict, outcome),
            // An agent that has its rights would stop its heartbeat over a repair that failed.
            Err(_) if cluster.spec.hub_accepts_client && status::holds(cluster, CLUSTER_ACCEPTED) => {
                (None, outcome)
            }
            Err(error) => (condition(false, "Error", &format!("{error:#}")), outcome),
        }
    }

    async fn grant(&self, cluster: &ManagedCluster) -> anyhow::Result<()> {
        let name = cluster.name_any();
        if self.held(&Part::namespace(&name)).is_some_and(|namespace| namespace.is_terminating()) {
            self.let_namespace_go(&name).await?;
        }
        for wanted in
            access::shared(self.settings).into_iter().chain(access::accepted(cluster, self.settings))
        {
            self.ensure(wanted).await?;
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
        self.revoke(&Part::work_binding(name)).await?;
        self.revoke(&Part::registration_binding(name)).await?;
        self.ensure(access::denied(name, self.settings)).await
    }

    async fn keep_shared_roles(&self) -> anyhow::Result<()> {
        let roles = access::shared(self.settings);
        let are_needed = {
            let cache = self.cache.lock();
            !cache.clusters.is_empty() || cache.held.keys().any(|(kind, _)| *kind == Kind::RoleBinding)
        };
        for wanted in roles {
            if are_needed { self.ensure(wanted).await? } else { self.revoke(&wanted.part).await? }
        }
        Ok(())
    }

    fn held(&self, part: &Part) -> Option<Held> {
        self.cache.lock().held.get(&(part.kind, part.key.clone())).cloned()
    }

    fn objects(&self, part: &Part) -> Objects {
        Objects::of_resource(self.client, part.kind.resource())
    }

    async fn ensure(&self, wanted: Wanted) -> anyhow::Result<()> {
        let part = &wanted.part;
        let held = self.held(&wanted.part);
        if part.kind == Kind::Namespace && held.is_none() {
            // Only a create can tell that the namespace is ours, and so may go with the hub.
            let marked = new_namespace(&part.key.name);
            let _ =
                self.objects(part).create("", &marked).await.with_context(|| format!("creating {part}"))?;
        }
        match held {
            // Someone has deleted it. It is made again once it has gone.
            Some(held) if held.is_terminating() && part.kind == Kind::RoleBinding => self.revoke(part).await,
            Some(held) if held.is_terminating() => anyhow::bail!("{part} is being deleted"),
            Some(held) if held.satisfies(&wanted) => Ok(()),
            _ => self
                .objects(part)
                .apply(&part.key, FIELD_MANAGER, &wanted.object)
                .await
                .with_context(|| format!("writing {part}")),
        }
    }

    /// The finalizer goes first, so a binding that is being deleted always means a removal.
    async fn revoke(&self, part: &Part) -> anyhow::Result<()> {
        let (Some(held), objects) = (self.held(part), self.objects(part)) else { return Ok(()) };
        let revoke = async {
            if let Some(others) = held.finalizers_without_ours() {
                let patch = json!({"metadata": {"finalizers": others}});
                if objects.merge(&part.key, held.guard(), patch).await? == windrose_controller::Outcome::Stale
                {
                    return Ok(());
                }
            }
            objects.delete(&part.key, held.guard().uid, None).await.map(drop)
        };
        let revoked: kube::Result<()> = revoke.await;
        revoked.with_context(|| format!("deleting {part}"))
    }
}
