//! One add-on on one cluster: its ManagedClusterAddOn, its rights and its works.
//!
//! A pass writes the metadata if that is wrong, and otherwise the rights, the status and the works,
//! in that order. The status is guarded by the resource version, so a stale pass stops before the works.

mod configure;
mod decide;
mod grants;
mod observe;
mod ownership;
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
use windrose_api::addon::{
    ALPHA, ClusterManagementAddOn, KEEP_WORKS_FINALIZER, ManagedClusterAddOn, ManagedClusterAddOnStatus,
};
use windrose_api::work::ManifestWork;
use windrose_controller::{Key, Next, Objects, Outcome};

pub(crate) use self::decide::order_for;
use self::decide::{Decision, decide};
pub(crate) use self::observe::{COMPLETED, FAILED};
pub(crate) use self::teardown::HOOK_COMPLETED;
pub(crate) use self::works::live_works;
use crate::cache::Cache;
use crate::configs;
use crate::view::Instance;

pub(crate) struct Reconciler<'a> {
    client: &'a Client,
    cache: &'a Mutex<Cache>,
    instances: Objects,
    works: Objects,
}

impl<'a> Reconciler<'a> {
    pub(crate) fn new(client: &'a Client, cache: &'a Mutex<Cache>) -> Self {
        let instances = Objects::of::<ManagedClusterAddOn>(client);
        let works = Objects::of::<ManifestWork>(client);
        Self { client, cache, instances, works }
    }

    pub(crate) async fn reconcile(&self, key: Key) -> Result<Next> {
        let instance = {
            let mut cache = self.cache.lock();
            if let Some(wait) = cache.echo_wait(&key) {
                return Ok(Next::After(wait));
            }
            cache.lacking_roles.remove(&key);
            cache.instance(&key).cloned()
        };
        match instance {
            None => self.install(&key).await,
            Some(instance) if instance.terminating => self.tear_down(&key, &instance).await,
            Some(instance) => self.maintain(&key, &instance).await,
        }
    }

    async fn install(&self, key: &Key) -> Result<Next> {
        self.sweep(key).await?;
        let object = {
            let mut cache = self.cache.lock();
            cache.refusals.remove(key);
            let cluster =
                cache.clusters.get(&key.namespace).map(|it| &it.cluster).filter(|it| !it.terminating);
            let Some(((addon, _), cluster)) =
                order_for(&cache, key).filter(|(_, it)| it.install).zip(cluster)
            else {
                return Ok(Next::Idle);
            };
            let metadata = json!({"name": key.name, "annotations": cluster.copies(),
                "ownerReferences": [addon.as_owner()], "finalizers": [KEEP_WORKS_FINALIZER]});
            json!({"apiVersion": ALPHA, "kind": "ManagedClusterAddOn", "metadata": metadata, "spec": {}})
        };
        let _ =
            self.write(key, self.instances.create(&key.namespace, &object)).await.context("creating it")?;
        Ok(Next::Idle)
    }

    async fn maintain(&self, key: &Key, instance: &Instance) -> Result<Next> {
        let Decision {
            owner,
            lacks_finalizer,
            lacks_works,
            mut metadata,
            mut status,
            change,
            wanted,
            lacks_role,
            observation,
            delivery,
        } = decide(&self.cache.lock(), key, instance, Timestamp::now());
        self.cache.lock().lacking_roles.extend(lacks_role.then(|| key.clone()));
        if let Some(owner) = &owner
            && !self.can_own(key, owner["uid"].as_str()).await?
        {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        if lacks_finalizer
            && let Value::Array(finalizers) =
                metadata.entry("finalizers").or_insert_with(|| json!(instance.finalizers))
        {
            finalizers.push(KEEP_WORKS_FINALIZER.into());
        }
        if owner.is_some() || !metadata.is_empty() {
            return self.write_metadata(key, instance, metadata, owner).await.map(|()| Next::Idle);
        }
        let old = instance.status();
        if !configs::are_live(self.client, &change, &configs::given(&old)).await? {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        let mut granted = Ok(());
        for wanted in wanted {
            granted =
                granted.and(self.grant(key, instance.generation, wanted, &mut status.state.conditions).await);
        }
        if let Some(observation) = observation {
            observation.report(&mut status, instance.generation, Timestamp::now());
        }
        let is_latest = match &delivery {
            _ if status != old => self.write_status(key, instance, &old, &status).await?,
            None if !lacks_works => true,
            _ => self.is_latest(key, instance).await?,
        };
        if !is_latest {
            return Ok(Next::WHEN_CAUGHT_UP);
        }
        if let Some((rendering, trace)) = delivery {
            self.deliver(key, instance, &rendering, trace).await?;
        } else if lacks_works {
            self.adopt_works(key, instance).await?;
        }
        granted.map(|()| Next::Idle)
    }

    /// The garbage collector deletes an instance whose owner has gone. A cache that is behind must not
    /// hand it back to an add-on that is being deleted with `--cascade=orphan`, or has been replaced.
    async fn can_own(&self, key: &Key, owner_uid: Option<&str>) -> Result<bool> {
        let named = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let addons = Api::<ClusterManagementAddOn>::all(self.client.clone());
        let live = addons.list_metadata(&named).await.context("reading its add-on")?;
        let mut live = live.items.iter().map(|it| &it.metadata);
        Ok(live.any(|addon| addon.uid.as_deref() == owner_uid && addon.deletion_timestamp.is_none()))
    }

    async fn is_latest(&self, key: &Key, instance: &Instance) -> Result<bool> {
        let live: Option<PartialObjectMeta> = self.instances.get(key).await.context("reading it")?;
        Ok(live.and_then(|it| it.metadata.resource_version).as_deref() == Some(&instance.resource_version))
    }

    async fn write_metadata(
        &self,
        key: &Key,
        instance: &Instance,
        mut patch: Map<String, Value>,
        owner: Option<Value>,
    ) -> Result<()> {
        if let Some(mut owner) = owner {
            let live: Option<PartialObjectMeta> =
                self.instances.get(key).await.context("reading its owners")?;
            let mut others = live.and_then(|it| it.metadata.owner_references).unwrap_or_default();
            others.retain(|it| it.kind != "ClusterManagementAddOn");
            // An object can have only one controller.
            owner["controller"] = others.iter().all(|it| it.controller != Some(true)).into();
            patch.insert(
                "ownerReferences".to_owned(),
                others.iter().map(|it| json!(it)).chain([owner]).collect(),
            );
        }
        let patch = json!({"metadata": patch});
        self.write(key, self.instances.merge(key, instance.guard(), patch))
            .await
            .map(drop)
            .context("writing its metadata")
    }

    /// Sends the fields that differ. Returns false if the instance has changed meanwhile.
    async fn write_status(
        &self,
        key: &Key,
        instance: &Instance,
        old: &ManagedClusterAddOnStatus,
        new: &ManagedClusterAddOnStatus,
    ) -> Result<bool> {
        let old = json!(old);
        let new = json!(new);
        let fields = [&old, &new].into_iter().filter_map(Value::as_object).flat_map(Map::keys);
        let patch =
            fields.filter(|&field| old[field] != new[field]).map(|field| (field.clone(), new[field].clone()));
        let written =
            self.write(key, self.instances.merge_status(key, instance.guard(), patch.collect())).await;
        Ok(written.context("writing its status")? != Outcome::Stale)
    }

    /// Every write goes through here, so that the next pass waits to see it.
    async fn write(
        &self,
        key: &Key,
        request: impl Future<Output = kube::Result<Outcome>>,
    ) -> kube::Result<Outcome> {
        self.cache.lock().expect_echo(key);
        let outcome = request.await;
        if !matches!(outcome, Ok(Outcome::Written { .. })) {
            self.cache.lock().note_echo(key);
        }
        outcome
    }

    async fn delete(&self, key: &Key, objects: &Objects, name: &Key, uid: &str) -> kube::Result<()> {
        let deleting = async {
            let deleted = objects.delete(name, uid, None).await?;
            Ok(if deleted { Outcome::Written { resource_version: String::new() } } else { Outcome::Stale })
        };
        self.write(key, deleting).await.map(drop)
    }
}

/// An error in words for a condition: the step, and what the API server said.
fn explain(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(kube::Error::Api(refusal)) if error.chain().count() > 2 => {
            format!("{error}: {}", refusal.message)
        }
        Some(kube::Error::Api(refusal)) => refusal.message.clone(),
        _ => format!("{error:#}"),
    }
}
