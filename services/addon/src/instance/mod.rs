//! Reconciles an instance, which is one add-on on one cluster: its ManagedClusterAddOn, its RBAC objects and its works.
//! Its [`Assignment`](crate::cache::Assignment) says whether to install it, with which configs, and when.
//!
//! A reconcile writes the metadata if that is wrong, and otherwise the RBAC objects, the status and the works, in that
//! order. The status write carries the resource version, so a stale reconcile stops before the works.

mod configure;
mod decide;
mod observe;
mod ownership;
mod rbac;
mod teardown;
#[cfg(test)]
mod tests;
mod works;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::api::ListParams;
use kube::core::PartialObjectMeta;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::time::Instant;
use windrose_api::addon::{
    ALPHA, ClusterManagementAddOn, KEEP_WORKS_FINALIZER, ManagedClusterAddOn, ManagedClusterAddOnStatus,
};
use windrose_api::work::ManifestWork;
use windrose_controller::{Key, Objects, Requeue, WriteOutcome};

use self::decide::{InstanceDecision, decide};
pub(crate) use self::observe::{COMPLETED, FAILED};
pub(crate) use self::teardown::HOOK_COMPLETED;
pub(crate) use self::works::live_works;
use crate::cache::Cache;
use crate::configs;
use crate::view::AddonInstance;

/// Reconciles ManagedClusterAddOns.
pub(crate) struct InstanceReconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
    instances: Objects,
    works: Objects,
}

impl<'a> InstanceReconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>) -> Self {
        let instances = Objects::of::<ManagedClusterAddOn>(client);
        let works = Objects::of::<ManifestWork>(client);
        Self { client, cache, instances, works }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> Result<Requeue> {
        let instance = {
            let mut cache = self.cache.lock();
            if let Some(wait) = cache.attempts.expectations.wait(&key, Instant::now()) {
                return Ok(Requeue::After(wait));
            }
            cache.attempts.expectations.forget(&key);
            cache.attempts.awaiting_roles.remove(&key);
            cache.instances.get(&key).cloned()
        };
        match instance {
            None => self.install(&key).await,
            Some(instance) if instance.terminating => self.tear_down(&key, &instance).await,
            Some(instance) => self.sync(&key, &instance).await,
        }
    }

    async fn install(&self, key: &Key) -> Result<Requeue> {
        self.delete_leftovers(key).await?;
        let object = {
            let mut cache = self.cache.lock();
            cache.attempts.work_errors.remove(key);
            let cluster = cache
                .clusters
                .get(&key.namespace)
                .map(|known| &known.cluster)
                .filter(|cluster| !cluster.terminating);
            let Some(((addon, _), cluster)) =
                cache.assignment_for(key).filter(|(_, assignment)| assignment.install).zip(cluster)
            else {
                return Ok(Requeue::OnChange);
            };
            let metadata = json!({"name": key.name, "annotations": cluster.addon_annotations(),
                "ownerReferences": [addon.as_owner()], "finalizers": [KEEP_WORKS_FINALIZER]});
            json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "metadata": metadata, "spec": {}})
        };
        let _ = self
            .write(key, self.instances.create(&key.namespace, &object))
            .await
            .context("creating the ManagedClusterAddOn")?;
        Ok(Requeue::OnChange)
    }

    async fn sync(&self, key: &Key, instance: &AddonInstance) -> Result<Requeue> {
        let InstanceDecision {
            owner,
            lacks_finalizer,
            needs_adoption,
            mut metadata,
            mut status,
            new_configs,
            rbac: wanted,
            lacks_role,
            observation,
            delivery,
        } = decide(&self.cache.lock(), key, instance, Timestamp::now());
        self.cache.lock().attempts.awaiting_roles.extend(lacks_role.then(|| key.clone()));
        if let Some(owner) = &owner
            && !self.can_own(key, owner["uid"].as_str()).await?
        {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        if lacks_finalizer
            && let Value::Array(finalizers) =
                metadata.entry("finalizers").or_insert_with(|| json!(instance.finalizers))
        {
            finalizers.push(KEEP_WORKS_FINALIZER.into());
        }
        if owner.is_some() || !metadata.is_empty() {
            return self.write_metadata(key, instance, metadata, owner).await.map(|()| Requeue::OnChange);
        }
        let old = instance.status();
        if !configs::match_live_objects(self.client, &new_configs, &configs::from_status(&old)).await? {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        let mut rbac_result = Ok(());
        for wanted in wanted {
            rbac_result = rbac_result.and(
                self.reconcile_rbac(key, instance.generation, wanted, &mut status.state.conditions).await,
            );
        }
        if let Some(observation) = observation {
            observation.update_status(&mut status, instance.generation, Timestamp::now());
        }
        let is_latest = match &delivery {
            _ if status != old => self.write_status(key, instance, &old, &status).await?,
            None if !needs_adoption => true,
            _ => self.is_latest(key, instance).await?,
        };
        if !is_latest {
            return Ok(Requeue::WHEN_CAUGHT_UP);
        }
        if let Some((rendering, trace)) = delivery {
            self.deliver(key, instance, &rendering, trace).await?;
        } else if needs_adoption {
            self.adopt_works(key, instance).await?;
        }
        rbac_result.map(|()| Requeue::OnChange)
    }

    /// Whether the add-on with this uid exists and is not being deleted. The garbage collector deletes an instance
    /// whose owner has gone, so a stale cache must not set as the owner an add-on that is being deleted with
    /// `--cascade=orphan`, or has been replaced.
    async fn can_own(&self, key: &Key, owner_uid: Option<&str>) -> Result<bool> {
        let named = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let addons = Api::<ClusterManagementAddOn>::all(self.client.clone());
        let live = addons.list_metadata(&named).await.context("reading the ClusterManagementAddOn")?;
        let mut live = live.items.iter().map(|addon| &addon.metadata);
        Ok(live.any(|addon| addon.uid.as_deref() == owner_uid && addon.deletion_timestamp.is_none()))
    }

    /// Whether the cached instance has the resource version that the API server has.
    async fn is_latest(&self, key: &Key, instance: &AddonInstance) -> Result<bool> {
        let live: Option<PartialObjectMeta> =
            self.instances.get(key).await.context("reading the ManagedClusterAddOn")?;
        Ok(live.and_then(|live| live.metadata.resource_version).as_deref()
            == Some(&instance.resource_version))
    }

    async fn write_metadata(
        &self,
        key: &Key,
        instance: &AddonInstance,
        mut patch: Map<String, Value>,
        owner: Option<Value>,
    ) -> Result<()> {
        if let Some(mut owner) = owner {
            let live: Option<PartialObjectMeta> =
                self.instances.get(key).await.context("reading the ManagedClusterAddOn's owners")?;
            let mut others = live.and_then(|live| live.metadata.owner_references).unwrap_or_default();
            others.retain(|other| other.kind != "ClusterManagementAddOn");
            // An object can have only one controller.
            owner["controller"] = others.iter().all(|other| other.controller != Some(true)).into();
            patch.insert(
                "ownerReferences".to_owned(),
                others.iter().map(|other| json!(other)).chain([owner]).collect(),
            );
        }
        let patch = json!({"metadata": patch});
        self.write(key, self.instances.merge(key, instance.preconditions(), patch))
            .await
            .map(drop)
            .context("writing the ManagedClusterAddOn's metadata")
    }

    /// Sends the fields that differ. Returns false if the instance has changed meanwhile.
    async fn write_status(
        &self,
        key: &Key,
        instance: &AddonInstance,
        old: &ManagedClusterAddOnStatus,
        new: &ManagedClusterAddOnStatus,
    ) -> Result<bool> {
        let old = json!(old);
        let new = json!(new);
        let fields = [&old, &new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
        let patch =
            fields.filter(|&field| old[field] != new[field]).map(|field| (field.clone(), new[field].clone()));
        let written = self
            .write(key, self.instances.merge_status(key, instance.preconditions(), patch.collect()))
            .await;
        Ok(written.context("writing the ManagedClusterAddOn's status")? != WriteOutcome::Stale)
    }

    /// Sends a write and adds it to the expectations, so that the next reconcile waits until a watch has shown it.
    /// Every write of this reconciler must go through here.
    async fn write(
        &self,
        key: &Key,
        request: impl Future<Output = kube::Result<WriteOutcome>>,
    ) -> kube::Result<WriteOutcome> {
        self.cache.lock().attempts.expectations.expect(key, Instant::now());
        let outcome = request.await;
        if !matches!(outcome, Ok(WriteOutcome::Written { .. })) {
            self.cache.lock().attempts.expectations.observe(key);
        }
        outcome
    }

    async fn delete(&self, key: &Key, objects: &Objects, name: &Key, uid: &str) -> kube::Result<()> {
        let deleting = async {
            let deleted = objects.delete(name, uid, None).await?;
            Ok(if deleted {
                WriteOutcome::Written { resource_version: String::new() }
            } else {
                WriteOutcome::Stale
            })
        };
        self.write(key, deleting).await.map(drop)
    }
}

/// Formats an error for a condition: the step that failed, and the API server's message.
fn condition_message(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(refusal)) if error.chain().count() > 2 => {
            format!("{error}: {}", refusal.message)
        }
        Some(kube::Error::Api(refusal)) => refusal.message.clone(),
        _ => format!("{error:#}"),
    }
}
