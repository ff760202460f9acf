//! Runs an instance's pre-delete hook, and removes what outlives the instance.

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::ResourceExt;
use serde::de::IgnoredAny;
use serde_json::json;
use windrose_api::addon::{KEEP_WORKS_FINALIZER, ManagedClusterAddOnStatus};
use windrose_api::condition::Condition;
use windrose_api::work::ManifestWorkSpec;
use windrose_controller::{Key, Requeue};

use super::{InstanceReconciler, condition_message, live_works};
use crate::configs;
use crate::render::{HOOK_ANNOTATION, PRE_DELETE, STAMP_ANNOTATION, hook_work, hook_work_name, render};
use crate::view::AddonInstance;

pub(crate) const HOOK_COMPLETED: &str = "HookManifestCompleted";
/// Set by the API server while the garbage collector deletes an object's dependents first.
const FOREGROUND_FINALIZER: &str = "foregroundDeletion";
/// A hook that cannot be started is retried on a timer, as no watch event says when the cause has gone.
const RETRY: Requeue = Requeue::After(std::time::Duration::from_secs(15));

impl InstanceReconciler<'_> {
    pub(super) async fn tear_down(&self, key: &Key, instance: &AddonInstance) -> Result<Requeue> {
        let old = instance.status();
        let mut next = Requeue::OnChange;
        // An add-on's own manager uses the same finalizer, and runs its hooks itself.
        let has_hook = instance.has_finalizer(PRE_DELETE) && self.is_rendered_here(key, &old);
        if instance.has_finalizer(KEEP_WORKS_FINALIZER) {
            let keeps_works = self.is_deleted_indirectly(key, instance).await?;
            if keeps_works {
                self.orphan_works(key, instance).await?;
            }
            let done: &[_] = if keeps_works && has_hook {
                &[KEEP_WORKS_FINALIZER, PRE_DELETE]
            } else {
                &[KEEP_WORKS_FINALIZER]
            };
            return self.remove_finalizers(key, instance, done).await.map(|()| next);
        }
        if !has_hook {
            return Ok(next);
        }
        let name = Key::new(key.namespace.clone(), hook_work_name(&key.name));
        let hook = self.cache.lock().works.of(key).iter().find(|(work_key, _)| *work_key == name).cloned();
        let waiting = match hook.map(|(_, work)| work) {
            Some(hook) if hook.has_run && !hook.terminating => None,
            Some(hook) if hook.cause.is_empty() => Some("waiting for the hook to finish".to_owned()),
            Some(hook) => Some(format!("waiting for the hook to finish: {}", hook.cause)),
            None => match self.start_hook(key, instance, &old).await {
                Ok(started) => started.then(|| "waiting for the hook to finish".to_owned()),
                Err(error) => {
                    next = RETRY;
                    Some(format!("the hook cannot be started: {}", condition_message(&error)))
                }
            },
        };
        let condition = match &waiting {
            Some(why) => Condition::new(HOOK_COMPLETED, false, "HookManifestIsNotCompleted", why),
            None => Condition::new(HOOK_COMPLETED, true, "HookManifestIsCompleted", "no hook is left to run"),
        };
        let mut new = old.clone();
        new.state.conditions.set(condition.observed(instance.generation), Timestamp::now());
        if new != old {
            return self.write_status(key, instance, &old, &new).await.map(|_| next);
        }
        if waiting.is_none() {
            self.remove_finalizers(key, instance, &[PRE_DELETE]).await?;
        }
        Ok(next)
    }

    async fn remove_finalizers(&self, key: &Key, instance: &AddonInstance, done: &[&str]) -> Result<()> {
        let others: Vec<_> =
            instance.finalizers.iter().filter(|name| !done.contains(&name.as_str())).collect();
        let patch = json!({"metadata": {"finalizers": others}});
        self.write(key, self.instances.merge(key, instance.preconditions(), patch))
            .await
            .map(drop)
            .context("removing the ManagedClusterAddOn's finalizers")
    }

    fn is_rendered_here(&self, key: &Key, status: &ManagedClusterAddOnStatus) -> bool {
        let cache = self.cache.lock();
        configs::from_status(status).iter().any(|config| config.kind.is_template())
            || cache.addons.get(&key.name).is_some_and(|addon| addon.is_template())
            || cache
                .works
                .of(key)
                .iter()
                .any(|(name, work)| name.namespace == key.namespace && work.stamp.is_some())
    }

    /// Creates the work of the pre-delete hook. Returns false if the add-on has no hook.
    async fn start_hook(
        &self,
        key: &Key,
        instance: &AddonInstance,
        status: &ManagedClusterAddOnStatus,
    ) -> Result<bool> {
        let works = live_works(&self.works, key).await?;
        let kept = works.iter().find_map(|work| work.annotations().get(HOOK_ANNOTATION));
        let is_foreground = instance.has_finalizer(FOREGROUND_FINALIZER);
        let spec: Option<ManifestWorkSpec> = match kept {
            Some(spec) => serde_json::from_str(spec)
                .context("the hook's spec in the work's annotation cannot be read")?,
            None if works.iter().any(|work| work.annotations().contains_key(STAMP_ANNOTATION)) => None,
            // Nothing was ever deployed, or everything has been removed.
            None if works.is_empty() && !is_foreground => None,
            // Another manager wrote the works, or the garbage collector has deleted them already.
            None => self.render_hook(key, status)?,
        };
        let Some(spec) = spec else { return Ok(false) };
        let mut work = hook_work(key, spec);
        // With an owner that is deleted in the foreground, the work would be collected at once.
        if !is_foreground {
            work.metadata.owner_references =
                serde_json::from_value(json!([instance.as_owner(&key.name)])).ok();
        }
        let _ = self.write(key, self.works.create(&key.namespace, &work)).await?;
        Ok(true)
    }

    fn render_hook(&self, key: &Key, status: &ManagedClusterAddOnStatus) -> Result<Option<ManifestWorkSpec>> {
        let cache = self.cache.lock();
        let given = configs::from_status(status);
        // The cluster's agent can write the status, and must not get another add-on's manifests by it.
        if cache.configs.template(&given).is_some_and(|template| *template.addon_name != *key.name) {
            anyhow::bail!("the AddOnTemplate in the status belongs to another add-on");
        }
        Ok(render(&cache.configs, &given, &cache.render_target(key)).map_err(anyhow::Error::msg)?.hook)
    }

    /// Deletes the RBAC objects and the finished hook's work of an instance that is gone. RoleBindings in other
    /// namespaces have no owner, so the garbage collector would leave them. The works that deploy the add-on are left
    /// to the garbage collector, which knows whether they were orphaned.
    pub(super) async fn delete_leftovers(&self, key: &Key) -> Result<()> {
        let (has_rbac_objects, hook) = {
            let cache = self.cache.lock();
            let hook = cache
                .works
                .of(key)
                .iter()
                .find(|(_, work)| work.is_hook && work.has_run && !work.terminating);
            (cache.rbac_objects.of(key).iter().any(|(_, object)| object.is_exclusive), hook.cloned())
        };
        if (!has_rbac_objects && hook.is_none()) || self.instances.get::<IgnoredAny>(key).await?.is_some() {
            return Ok(());
        }
        if let Some((name, work)) = hook {
            self.delete(key, &self.works, &name, &work.uid).await.context("deleting the hook's work")?;
        }
        self.write_rbac_objects(key, &[], |_| true).await
    }
}
