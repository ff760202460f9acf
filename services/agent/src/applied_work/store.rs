//! Watches and writes the cluster's AppliedManifestWorks.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use windrose_api::work::{
    APPLIED_WORK_FINALIZER, AppliedManifestWork, AppliedManifestWorkSpec, AppliedResource,
    ManifestWorkStatus, ResourceIdentifier, WorkVersion,
};
use windrose_controller::{Queue, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use super::{
    AppliedWork, Inventory, ORPHANED_LABEL, ORPHANED_SINCE_ANNOTATION, PLANNED_ANNOTATION, inventory_of,
    overflow,
};
use crate::applied_manifests::{APPLIED_MANIFESTS_ANNOTATION, AppliedManifests};
use crate::cluster::{ClusterApi, Error, Kind, LiveObject, Result, TargetObject, WriteMode};
use crate::content::Owner;
use crate::delivered_work::{DELIVERED_WORK_ANNOTATION, DeliveredWork};
use crate::lifecycle::{FINISHED_RUNS_ANNOTATION, FinishedRuns, OPERATION_ANNOTATION, Operation};
use crate::reconcile::WorkKey;
use crate::work::Work;
use crate::write_through_cache::WriteThroughCache;

/// The most objects in [`PLANNED_ANNOTATION`], as annotations are limited in size. The rest go into the status.
const MAX_PLANNED: usize = 50;

/// A watch cache of the cluster's AppliedManifestWorks, and every write to them. Reads see the agent's own writes at
/// once.
pub(crate) struct AppliedWorkStore {
    api: ClusterApi,
    kind: Arc<Kind>,
    hub_hash: String,
    agent_id: String,
    cache: Mutex<WriteThroughCache<AppliedWork>>,
}

impl AppliedWorkStore {
    pub(crate) fn new(api: ClusterApi, hub_hash: String, agent_id: Option<&str>) -> Self {
        let agent_id = agent_id.filter(|id| !id.is_empty()).unwrap_or(&hub_hash).to_owned();
        Self {
            api,
            kind: Kind::of::<AppliedManifestWork>(false),
            hub_hash,
            agent_id,
            cache: Mutex::default(),
        }
    }

    /// Watches the AppliedManifestWorks, and enqueues the work of each that changes. `synced` is not ready from this
    /// call until the first list is complete.
    pub(crate) fn run(&self, queue: Queue<WorkKey>, synced: &Readiness) -> impl Future + use<'_> {
        Watch::of::<AppliedManifestWork>(self.api.client()).feed(
            synced,
            move |event: WatchEvent<AppliedWork>| {
                let mut cache = self.cache.lock();
                match event {
                    WatchEvent::Seen(key, applied_work)
                        if cache.is_new_version(&key.name, &applied_work.resource_version) =>
                    {
                        cache.observe(
                            key.name.clone(),
                            applied_work.resource_version.clone(),
                            Arc::new(applied_work),
                        );
                        queue.add(self.key_of(key.name));
                    }
                    WatchEvent::Gone(key) => {
                        cache.remove(&key.name);
                        queue.add(self.key_of(key.name));
                    }
                    WatchEvent::Synced => {
                        cache.remove_unwatched().for_each(|name| queue.add(self.key_of(name)));
                    }
                    _ => {}
                }
            },
        )
    }

    pub(crate) fn get(&self, key: &WorkKey) -> Option<Arc<AppliedWork>> {
        self.cache.lock().get(&self.name(key)).cloned()
    }

    /// The works of this hub that have an AppliedManifestWork.
    pub(crate) fn work_names(&self) -> HashSet<Arc<str>> {
        self.cache.lock().values().filter_map(|applied_work| self.work_of(applied_work)).collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<AppliedWork>> {
        self.cache.lock().values().cloned().collect()
    }

    /// The AppliedManifestWorks, other than `owner`, that list the object.
    pub(crate) fn others_listing(&self, owner: &Owner, id: &ResourceIdentifier) -> Vec<Arc<AppliedWork>> {
        let lists_object = |applied_work: &&Arc<AppliedWork>| {
            applied_work.inventory.contains_key(id) && applied_work.owner.name != owner.name
        };
        self.cache.lock().values().filter(lists_object).cloned().collect()
    }

    pub(crate) async fn mark_orphaned(
        &self,
        applied_work: &AppliedWork,
        cluster: &str,
        since: Timestamp,
    ) -> Result<()> {
        self.set_orphaned(applied_work, Some((cluster, since))).await.map(drop)
    }

    async fn set_orphaned(
        &self,
        applied_work: &AppliedWork,
        orphaned: Option<(&str, Timestamp)>,
    ) -> Result<Arc<AppliedWork>> {
        let labels = json!({ORPHANED_LABEL: orphaned.map(|(cluster, _)| cluster)});
        let annotations = json!({ORPHANED_SINCE_ANNOTATION: orphaned.map(|(_, since)| Time(since))});
        self.merge(applied_work, json!({"metadata": {"labels": labels, "annotations": annotations}})).await
    }

    pub(crate) fn delivered_work(&self, work: &str) -> Option<Arc<DeliveredWork>> {
        self.get(&WorkKey::Work(work.into()))?.delivered_work.clone()
    }

    /// Each with the name of its work.
    pub(crate) fn delivered_works(&self) -> Vec<(Arc<str>, Arc<DeliveredWork>)> {
        self.cache
            .lock()
            .values()
            .filter_map(|applied_work| self.work_of(applied_work).zip(applied_work.delivered_work.clone()))
            .collect()
    }

    /// Updates what the AppliedManifestWork stores about a work that came as a CloudEvent. Other works need nothing.
    pub(crate) async fn save_delivered_work(&self, work: &Work, status: &ManifestWorkStatus) -> Result<()> {
        let Some(delivered_work) = DeliveredWork::new(work, status) else { return Ok(()) };
        if let Some(applied_work) = self.get(&WorkKey::Work(work.name.clone()))
            && applied_work.delivered_work.as_deref() != Some(&delivered_work)
        {
            self.annotate(&applied_work, DELIVERED_WORK_ANNOTATION, Some(&delivered_work)).await?;
        }
        Ok(())
    }

    pub(crate) async fn save_applied_manifests(
        &self,
        applied_work: &mut Arc<AppliedWork>,
        applied_manifests: Option<AppliedManifests>,
    ) -> Result<()> {
        if applied_work.applied_manifests != applied_manifests {
            *applied_work =
                self.annotate(applied_work, APPLIED_MANIFESTS_ANNOTATION, applied_manifests.as_ref()).await?;
        }
        Ok(())
    }

    pub(crate) async fn save_operation(
        &self,
        applied_work: &mut Arc<AppliedWork>,
        operation: &Operation,
    ) -> Result<()> {
        if applied_work.operation.as_ref() != Some(operation) {
            *applied_work = self.annotate(applied_work, OPERATION_ANNOTATION, Some(operation)).await?;
        }
        Ok(())
    }

    pub(crate) async fn save_finished_runs(
        &self,
        applied_work: &mut Arc<AppliedWork>,
        runs: &FinishedRuns,
    ) -> Result<()> {
        if applied_work.finished_runs != *runs {
            let runs = Some(runs).filter(|runs| !runs.is_empty());
            *applied_work = self.annotate(applied_work, FINISHED_RUNS_ANNOTATION, runs).await?;
        }
        Ok(())
    }

    /// Reads from the API server, bypassing the cache.
    pub(crate) async fn fetch(&self, key: &WorkKey) -> Result<Option<Arc<AppliedWork>>> {
        self.api.get(&self.target(&self.name(key))).await?.map(|live| live.view()).transpose()
    }

    pub(crate) fn is_ours(&self, applied_work: &AppliedWork) -> bool {
        applied_work.spec.agent_id == self.agent_id
    }

    /// Creates or updates the work's AppliedManifestWork, so that it has our finalizer, is not marked as orphaned, and
    /// lists at least `planned`.
    pub(crate) async fn ensure(&self, work: &Work, planned: &[&TargetObject]) -> Result<Arc<AppliedWork>> {
        let key = WorkKey::Work(work.name.clone());
        let spec = AppliedManifestWorkSpec {
            hub_hash: self.hub_hash.clone(),
            manifest_work_name: work.name.to_string(),
            agent_id: self.agent_id.clone(),
        };
        let applied_work = match self.get(&key) {
            Some(applied_work) => applied_work,
            None => self.create(&self.name(&key), work, &spec, planned).await?,
        };
        if applied_work.deleting {
            return Err(Error::Conflict);
        }
        let mut applied_work = self.ensure_finalizer(applied_work, Some(&spec)).await?;
        if applied_work.is_orphaned {
            applied_work = self.set_orphaned(&applied_work, None).await?;
        }
        let mut inventory = inventory_of(planned.iter().map(|target| target.inventory_entry("")));
        inventory.extend(applied_work.inventory.clone());
        self.save_inventory(applied_work, &inventory, None).await
    }

    /// Makes sure that the inventory lists the object that is about to be written. `uid` is empty for a new object.
    pub(crate) async fn ensure_listed(
        &self,
        applied_work: &mut Arc<AppliedWork>,
        target: &TargetObject,
        uid: &str,
    ) -> Result<()> {
        let id = target.id();
        if !applied_work.inventory.get(&id).is_some_and(|entry| entry.uid.is_empty() || entry.uid == uid) {
            let mut inventory = applied_work.inventory.clone();
            inventory.insert(id, target.inventory_entry(""));
            *applied_work = self.save_inventory(applied_work.clone(), &inventory, None).await?;
        }
        Ok(())
    }

    /// Writes the status, if it differs.
    pub(crate) async fn save_inventory(
        &self,
        applied_work: Arc<AppliedWork>,
        inventory: &Inventory,
        eviction_start: Option<Timestamp>,
    ) -> Result<Arc<AppliedWork>> {
        if (inventory, eviction_start) == (&applied_work.inventory, applied_work.eviction_start) {
            return Ok(applied_work);
        }
        self.merge(&applied_work, status_patch(inventory, eviction_start)).await
    }

    /// Like [`Self::save_inventory`], after applying `work`. The work's version is stored only in a write that adds an
    /// object, since only then could an older version prune something.
    pub(crate) async fn save_inventory_after_apply(
        &self,
        applied_work: Arc<AppliedWork>,
        inventory: &Inventory,
        work: &Work,
    ) -> Result<Arc<AppliedWork>> {
        let is_new = |(id, entry): (&ResourceIdentifier, &AppliedResource)| {
            !entry.uid.is_empty() && applied_work.uid_of(id).is_none()
        };
        let earliest = if applied_work.is_restored(work) {
            Some(WorkVersion {
                generation: work.version.generation.saturating_add(1),
                ..work.version.clone()
            })
            .filter(|next| applied_work.work_version.as_ref() != Some(next))
        } else {
            inventory.iter().any(is_new).then(|| work.version.clone())
        };
        let Some(earliest) = earliest else {
            return self.save_inventory(applied_work, inventory, None).await;
        };
        let mut patch = status_patch(inventory, None);
        patch["status"]["workVersion"] = json!(earliest);
        self.merge(&applied_work, patch).await
    }

    /// Deletes the AppliedManifestWork. Its finalizer keeps it until [`Self::remove_finalizer`].
    pub(crate) async fn delete(&self, applied_work: Arc<AppliedWork>) -> Result<Arc<AppliedWork>> {
        if applied_work.deleting {
            return Ok(applied_work);
        }
        // Without the finalizer it would disappear at once, and the garbage collector would delete the objects that are
        // to be orphaned.
        let applied_work = self.ensure_finalizer(applied_work, None).await?;
        let response = self
            .api
            .delete(
                &self.target(&applied_work.owner.name),
                (&applied_work.owner.uid, &applied_work.resource_version),
            )
            .await?;
        self.cache_write(Some(&applied_work.resource_version), &response)
    }

    /// Call this once the objects of a deleted AppliedManifestWork are deleted or orphaned.
    pub(crate) async fn remove_finalizer(&self, applied_work: &AppliedWork) -> Result<()> {
        let finalizers = applied_work.other_finalizers();
        if finalizers.len() < applied_work.finalizers.len() {
            self.merge(applied_work, json!({"metadata": {"finalizers": finalizers}})).await?;
        }
        Ok(())
    }

    /// Makes sure that the AppliedManifestWork has our finalizer and, if one is given, this spec.
    async fn ensure_finalizer(
        &self,
        applied_work: Arc<AppliedWork>,
        spec: Option<&AppliedManifestWorkSpec>,
    ) -> Result<Arc<AppliedWork>> {
        let spec = spec.unwrap_or(&applied_work.spec);
        if applied_work.spec == *spec
            && applied_work.finalizers.iter().any(|finalizer| finalizer == APPLIED_WORK_FINALIZER)
        {
            return Ok(applied_work);
        }
        let finalizers = [applied_work.other_finalizers(), vec![APPLIED_WORK_FINALIZER]].concat();
        self.merge(&applied_work, json!({"metadata": {"finalizers": finalizers}, "spec": spec})).await
    }

    async fn create(
        &self,
        name: &str,
        work: &Work,
        spec: &AppliedManifestWorkSpec,
        planned: &[&TargetObject],
    ) -> Result<Arc<AppliedWork>> {
        let planned: Vec<_> =
            planned.iter().take(MAX_PLANNED).map(|target| target.inventory_entry("")).collect();
        let mut annotations = json!({PLANNED_ANNOTATION: json!(planned).to_string()});
        if let Some(delivered_work) = DeliveredWork::new(work, &ManifestWorkStatus::default()) {
            annotations[DELIVERED_WORK_ANNOTATION] = json!(delivered_work).to_string().into();
        }
        if let Some(predecessor) = self.predecessor(work) {
            annotations[FINISHED_RUNS_ANNOTATION] = json!(predecessor.finished_runs).to_string().into();
            if let Some(operation) = &predecessor.operation {
                annotations[OPERATION_ANNOTATION] = json!(operation).to_string().into();
            }
        }
        let body = json!({
            "apiVersion": self.kind.api_version(),
            "kind": self.kind.name,
            "metadata": {
                "name": name,
                "labels": work.labels,
                "annotations": annotations,
                "finalizers": [APPLIED_WORK_FINALIZER],
            },
            "spec": spec,
        });
        self.cache_write(None, &*self.api.create(&self.target(name), &body, WriteMode::Write).await?)
    }

    /// The work's AppliedManifestWork from another hub address or another driver, if it has a history of Jobs or hooks.
    /// A change of address or driver must not run them again.
    fn predecessor(&self, work: &Work) -> Option<Arc<AppliedWork>> {
        let knows_of_runs = |applied_work: &AppliedWork| {
            applied_work.operation.is_some() || !applied_work.finished_runs.is_empty()
        };
        let cache = self.cache.lock();
        let mut candidates =
            cache.values().filter(|applied_work| knows_of_runs(applied_work) && !applied_work.deleting);
        candidates.find(|applied_work| applied_work.spec.manifest_work_name == *work.name).cloned()
    }

    /// Sets an annotation to a value's JSON, or removes it.
    async fn annotate(
        &self,
        applied_work: &AppliedWork,
        key: &str,
        value: Option<&impl Serialize>,
    ) -> Result<Arc<AppliedWork>> {
        let text = value.and_then(|value| serde_json::to_string(value).ok());
        self.merge(applied_work, json!({"metadata": {"annotations": {key: text}}})).await
    }

    async fn merge(&self, applied_work: &AppliedWork, patch: Value) -> Result<Arc<AppliedWork>> {
        let preconditions = (&*applied_work.owner.uid, &*applied_work.resource_version);
        self.cache_write(
            Some(&applied_work.resource_version),
            &*self.api.merge(&self.target(&applied_work.owner.name), preconditions, patch).await?,
        )
    }

    /// Caches the response to a write. `base` is the resource version that was overwritten, or `None` for a create.
    fn cache_write(&self, base: Option<&str>, response: &LiveObject) -> Result<Arc<AppliedWork>> {
        let applied_work: Arc<AppliedWork> = response.view()?;
        self.cache.lock().record_write(
            &applied_work.owner.name,
            base,
            applied_work.resource_version.clone(),
            applied_work.clone(),
        );
        Ok(applied_work)
    }

    fn name(&self, key: &WorkKey) -> String {
        match key {
            WorkKey::Work(work) => format!("{}-{work}", self.hub_hash),
            WorkKey::OtherHub(name) => name.to_string(),
        }
    }

    pub(crate) fn key_of(&self, name: Arc<str>) -> WorkKey {
        match name.strip_prefix(&self.hub_hash).and_then(|rest| rest.strip_prefix('-')) {
            Some(work) => WorkKey::Work(work.into()),
            None => WorkKey::OtherHub(name),
        }
    }

    fn work_of(&self, applied_work: &AppliedWork) -> Option<Arc<str>> {
        match self.key_of(applied_work.owner.name.clone()) {
            WorkKey::Work(name) => Some(name),
            WorkKey::OtherHub(_) => None,
        }
    }

    fn target(&self, name: &str) -> TargetObject {
        TargetObject::new(self.kind.clone(), "", name)
    }
}

fn status_patch(inventory: &Inventory, eviction_start: Option<Timestamp>) -> Value {
    let mut listed: Vec<_> = inventory.values().collect();
    listed.sort();
    let further = overflow::compress(&listed.split_off(listed.len().min(overflow::MAX_LISTED)));
    json!({"status": {"appliedResources": listed, "furtherResources": further, "evictionStartTime": eviction_start.map(Time)}})
}

#[cfg(test)]
mod tests;
