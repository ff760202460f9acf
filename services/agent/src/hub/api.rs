//! The kube driver: works are watched, and their status is written, in the hub's Kubernetes API.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use kube::config::Kubeconfig;
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::{BundleRef, ManifestWork, ManifestWorkStatus, WORK_FINALIZER};
use windrose_bundle::{BundleSlice, CHUNK_BYTES};
use windrose_controller::{
    Key, Objects, Preconditions, Queue, QueueRunner, Requeue, Watch, WatchEvent, WriteOutcome,
};
use windrose_hub_cache::read_chunk;
use windrose_telemetry::Readiness;

use super::{READ_DEADLINE, WorkLookup};
use crate::kubeconfig::CurrentContextCluster;
use crate::reconcile::WorkKey;
use crate::status;
use crate::work::{Work, WorkSpec, hub_namespace_of, version_of};
use crate::write_through_cache::WriteThroughCache;

/// The address of the hub in a kubeconfig, exactly as written.
pub(super) fn server(kubeconfig: &Path) -> anyhow::Result<String> {
    let reading = || format!("reading the hub's kubeconfig {}", kubeconfig.display());
    let config = Kubeconfig::read_from(kubeconfig).with_context(reading)?;
    Ok(CurrentContextCluster::of(&config).with_context(reading)?.server.to_owned())
}

/// The hub client of the `kube` driver.
pub(crate) struct ApiHub {
    client: Client,
    objects: Objects,
    namespace: Arc<str>,
    state: Mutex<ApiHubState>,
    report_queue: Queue<Arc<str>>,
    work_queue: Queue<WorkKey>,
}

#[derive(Default)]
struct ApiHubState {
    stored: WriteThroughCache<StoredWork>,
    unreadable: HashSet<Arc<str>>,
    reports: HashMap<Arc<str>, DesiredStatus>,
}

/// A work as the hub has it.
#[derive(Clone)]
struct StoredWork {
    work: Arc<Work>,
    version: String,
    finalizers: Vec<String>,
    status: Arc<ManifestWorkStatus>,
}

/// The latest status that the agent wants a work to have.
#[derive(Clone)]
struct DesiredStatus {
    uid: String,
    status: Arc<ManifestWorkStatus>,
    /// The work's objects are gone, so its finalizer may be removed.
    released: bool,
}

/// A ManifestWork whose spec and status are not parsed yet.
#[derive(Clone, Debug, Deserialize)]
struct UnparsedWork {
    metadata: WorkMetadata,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WorkMetadata {
    uid: String,
    resource_version: String,
    generation: i64,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
    deletion_timestamp: Option<String>,
}

impl ApiHub {
    pub(super) fn new(
        client: Client,
        cluster: &str,
        report_queue: Queue<Arc<str>>,
        work_queue: Queue<WorkKey>,
    ) -> Self {
        let objects = Objects::of::<ManifestWork>(&client);
        Self { client, objects, namespace: cluster.into(), state: Mutex::default(), report_queue, work_queue }
    }

    pub(super) fn run(
        &self,
        runner: QueueRunner<Arc<str>>,
        workers: usize,
        synced: &Readiness,
    ) -> impl Future<Output = ((), ())> + use<'_> {
        let watch = Watch::of::<ManifestWork>(&self.client).namespace(&self.namespace);
        let watching = watch.feed(synced, |change| self.on_watch_event(change));
        futures::future::join(watching, runner.run(workers, |name| self.send(name)))
    }

    pub(super) fn work(&self, name: &str) -> WorkLookup {
        let state = self.state.lock();
        match state.stored.get(name) {
            _ if state.unreadable.contains(name) => WorkLookup::Unknown,
            Some(stored) => WorkLookup::Found(stored.work.clone()),
            None => WorkLookup::Missing,
        }
    }

    pub(super) fn works(&self) -> Vec<Arc<Work>> {
        self.state.lock().stored.values().map(|stored| stored.work.clone()).collect()
    }

    pub(super) async fn has(&self, name: &str) -> anyhow::Result<bool> {
        let key = Key::new(self.namespace.clone(), name);
        let found = tokio::time::timeout(READ_DEADLINE, self.objects.get::<IgnoredAny>(&key)).await;
        Ok(found.context("the hub does not answer")?.context("reading the work from the hub")?.is_some())
    }

    pub(super) async fn bundle_slice(
        &self,
        bundle: &BundleRef,
        offset: usize,
    ) -> anyhow::Result<Option<BundleSlice>> {
        let namespace =
            bundle.storage_namespace.as_deref().context("the work has no bundle.storageNamespace")?;
        let chunk =
            read_chunk(&Objects::of::<ConfigMap>(&self.client), namespace, &bundle.name, offset).await?;
        Ok(chunk.map(|chunk| BundleSlice::of_chunk(&chunk, offset, CHUNK_BYTES)))
    }

    pub(super) async fn is_deleted_in_bulk(&self, work: &Work) -> anyhow::Result<bool> {
        let answer = async {
            let is_in_bulk = match self.objects.are_deleted_in_bulk(&self.namespace).await {
                // Earlier hubs, and Open Cluster Management's, do not give an agent the permission to check.
                Err(kube::Error::Api(status)) if status.is_forbidden() => false,
                answer => answer?,
            };
            // The result applies to this work only if the work still exists: its namespace may have been deleted and
            // recreated meanwhile. If the 403 above came from losing all access, this read fails too.
            let key = Key::new(self.namespace.clone(), work.name.clone());
            kube::Result::<_>::Ok(
                is_in_bulk
                    || self
                        .objects
                        .get::<UnparsedWork>(&key)
                        .await?
                        .is_none_or(|live| live.metadata.uid != work.uid),
            )
        };
        let answer = tokio::time::timeout(READ_DEADLINE, answer).await;
        answer.context("the hub does not answer")?.context("asking the hub why the work is being deleted")
    }

    pub(super) fn last_report(&self, work: &Work) -> Arc<ManifestWorkStatus> {
        let state = self.state.lock();
        if let Some(report) = state.reports.get(&work.name).filter(|report| report.uid == work.uid) {
            return report.status.clone();
        }
        let stored = state.stored.get(&work.name).filter(|stored| stored.work.uid == work.uid);
        let mut status = stored.map(|stored| (*stored.status).clone()).unwrap_or_default();
        status.conditions.retain(status::is_ours);
        Arc::new(status)
    }

    pub(super) fn report(&self, work: &Work, status: Arc<ManifestWorkStatus>) {
        let report = DesiredStatus { uid: work.uid.clone(), status, released: false };
        self.state.lock().reports.insert(work.name.clone(), report);
        self.report_queue.add(work.name.clone());
    }

    pub(super) fn release(&self, work: &Work) {
        if let Some(report) = self.state.lock().reports.get_mut(&work.name) {
            report.released = report.uid == work.uid;
        }
        self.report_queue.add(work.name.clone());
    }

    fn on_watch_event(&self, change: WatchEvent<UnparsedWork>) {
        let mut state = self.state.lock();
        match change {
            WatchEvent::Seen(Key { name, .. }, view) => {
                let was_unreadable = state.unreadable.remove(&name);
                if !state.stored.is_new_version(&name, &view.metadata.resource_version) {
                    return;
                }
                let before = state.stored.get(&name).map(|stored| stored.work.clone());
                let stored = StoredWork::new(name.clone(), view, before.as_deref());
                if was_unreadable || before.is_none_or(|before| needs_reconcile(&before, &stored.work)) {
                    self.work_queue.add(WorkKey::Work(name.clone()));
                }
                state.stored.observe(name.clone(), stored.version.clone(), Arc::new(stored));
                self.report_queue.add(name);
            }
            WatchEvent::Unreadable(key, _) => drop(state.unreadable.insert(key.name)),
            WatchEvent::Gone(Key { name, .. }) => {
                state.stored.remove(&name);
                state.unreadable.remove(&name);
                self.report_queue.add(name.clone());
                self.work_queue.add(WorkKey::Work(name));
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => {}
        }
    }

    /// Makes the next write that the work needs, if any.
    async fn send(&self, name: Arc<str>) -> anyhow::Result<Requeue> {
        let (stored, report) = {
            let mut state = self.state.lock();
            let Some(stored) = state.stored.get(&name).cloned() else {
                state.reports.remove(&name);
                return Ok(Requeue::OnChange);
            };
            let report = state.reports.get(&name).filter(|report| report.uid == stored.work.uid).cloned();
            (stored, report)
        };
        let Work { has_finalizer, deleting, .. } = *stored.work;
        match report {
            _ if !has_finalizer && !deleting => {
                self.set_finalizer(&stored, true).await.context("adding the finalizer")?;
            }
            Some(report) if !stored.has_status(&report.status) => {
                let written = self.write_status(&stored, report.status).await;
                // A status that the hub refuses must not keep a deleted work there for ever.
                if written.is_err() && report.released && has_finalizer {
                    self.set_finalizer(&stored, false).await.context("removing the finalizer")?;
                }
                written.context("writing the status")?;
            }
            Some(report) if report.released && has_finalizer => {
                self.set_finalizer(&stored, false).await.context("removing the finalizer")?;
            }
            _ => {}
        }
        Ok(Requeue::OnChange)
    }

    async fn set_finalizer(&self, stored: &StoredWork, has_finalizer: bool) -> kube::Result<()> {
        let mut finalizers = stored.finalizers.clone();
        finalizers.retain(|finalizer| finalizer != WORK_FINALIZER);
        finalizers.extend(has_finalizer.then(|| WORK_FINALIZER.to_owned()));
        let patch = json!({"metadata": {"finalizers": finalizers}});
        let outcome = self.objects.merge(&self.key(stored), stored.preconditions(), patch).await?;
        let work = Arc::new(Work { has_finalizer, ..(*stored.work).clone() });
        if self.cache_write(outcome, StoredWork { work, finalizers, ..stored.clone() }) && has_finalizer {
            self.work_queue.add(WorkKey::Work(stored.work.name.clone()));
        }
        Ok(())
    }

    async fn write_status(
        &self,
        stored: &StoredWork,
        mut status: Arc<ManifestWorkStatus>,
    ) -> kube::Result<()> {
        for foreign in stored.status.conditions.iter().filter(|condition| !status::is_ours(condition)) {
            Arc::make_mut(&mut status).conditions.set(foreign.clone(), foreign.last_transition_time);
        }
        let patch = json!({
            "conditions": status.conditions,
            "resourceStatus": {"manifests": status.resource_status.manifests},
            "traceparent": status.traceparent,
        });
        let outcome = self.objects.merge_status(&self.key(stored), stored.preconditions(), patch).await?;
        if self.cache_write(outcome, StoredWork { status, ..stored.clone() }) {
            self.report_queue.add(stored.work.name.clone());
        }
        Ok(())
    }

    /// Caches the result of a write, and returns whether the write happened. `after` still has the version that the
    /// write was based on. After a conflict, the watch event for the newer version causes a retry.
    fn cache_write(&self, outcome: WriteOutcome, mut after: StoredWork) -> bool {
        let WriteOutcome::Written { resource_version } = outcome else { return false };
        let name = after.work.name.clone();
        let base = std::mem::replace(&mut after.version, resource_version);
        self.state.lock().stored.record_write(&name, Some(&base), after.version.clone(), Arc::new(after));
        true
    }

    fn key(&self, stored: &StoredWork) -> Key {
        Key::new(self.namespace.clone(), stored.work.name.clone())
    }
}

impl StoredWork {
    fn new(
        name: Arc<str>,
        UnparsedWork { mut metadata, spec, status }: UnparsedWork,
        before: Option<&Work>,
    ) -> Self {
        let same_spec =
            before.filter(|work| (&work.uid, work.generation) == (&metadata.uid, metadata.generation));
        let spec = match same_spec {
            Some(work) => work.spec.clone(),
            None => WorkSpec::parse(spec.as_ref().map_or("{}", |spec| spec.get())).map(Arc::new),
        };
        let work = Work {
            name,
            version: version_of(&metadata.uid, metadata.generation, &metadata.annotations),
            hub_namespace: hub_namespace_of(&metadata.annotations),
            uid: metadata.uid,
            generation: metadata.generation,
            labels: metadata.labels,
            trace: metadata.annotations.remove(TRACE_ANNOTATION),
            deleting: metadata.deletion_timestamp.is_some(),
            has_finalizer: metadata.finalizers.iter().any(|finalizer| finalizer == WORK_FINALIZER),
            source: None,
            spec,
        };
        // The status is ours to write, so one that cannot be read is simply replaced.
        let status = status.and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default();
        Self {
            work: Arc::new(work),
            version: metadata.resource_version,
            finalizers: metadata.finalizers,
            status,
        }
    }

    /// Whether the hub already has this status. The trace is not compared: Open Cluster Management's CRD drops it, and
    /// writing again would not help.
    fn has_status(&self, report: &ManifestWorkStatus) -> bool {
        self.status.resource_status == report.resource_status
            && self
                .status
                .conditions
                .iter()
                .filter(|condition| status::is_ours(condition))
                .eq(&*report.conditions)
    }

    fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.work.uid, resource_version: &self.version }
    }
}

fn needs_reconcile(before: &Work, after: &Work) -> bool {
    (&before.uid, before.generation, before.has_finalizer, before.deleting)
        != (&after.uid, after.generation, after.has_finalizer, after.deleting)
}

#[cfg(test)]
mod tests;
