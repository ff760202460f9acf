//! The source of the hub's ManifestWorks. It manages their finalizers and writes their status, as an agent with the
//! kube driver does itself.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::Context;
use futures::future::BoxFuture;
use kube::Client;
use kube::api::{Api, ApiResource, ListParams, ObjectMeta};
use kube::core::Status;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use tracing::{Instrument, Span};
use windrose_api::work::{ManifestWork, ManifestWorkStatus, WORK_FINALIZER};
use windrose_cloudevents::DataType;
use windrose_cloudevents::work::{Delivery, StatusReport, WireSpec, WorkPresence, is_agent_condition};
use windrose_controller::{
    Key, Objects, Preconditions, Queue, QueueRunner, Requeue, Watch, WatchEvent, WriteOutcome,
};
use windrose_telemetry::{Readiness, TraceParent};

use crate::source::{self, ObjectCache, ObjectVersion, Payload, Source, SourceObject, WorkSource};
use crate::subscriptions::Subscriptions;

/// This annotation repeats the whole spec, so it is not sent.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const FINALIZER_WORKERS: usize = 32;
const MAX_CONCURRENT_REPORTS: usize = 32;
/// How many times a report is written despite conflicts, before the agent is asked to send it again.
const MAX_REPORT_ATTEMPTS: usize = 4;

/// Caches the hub's ManifestWorks for the feeds, and stores agents' reports in their status.
pub(crate) struct ManifestWorkSource {
    client: Client,
    objects: Objects,
    cache: ObjectCache,
    subscriptions: Arc<Subscriptions>,
    /// The works whose finalizer may have to be added or removed.
    finalizer_queue: Queue<Key>,
    /// Terminating works. Their deletion stays out of `cache` until it is known that they are not being deleted with
    /// their namespace or their CRD.
    unverified_deletions: Mutex<HashMap<Key, SourceObject>>,
    report_slots: Semaphore,
}

/// A ManifestWork whose spec and status stay unparsed.
#[derive(Clone, Debug, Deserialize)]
struct WorkView {
    metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl ManifestWorkSource {
    /// Pass the runner to [`ManifestWorkSource::run`].
    pub(crate) fn new(client: &Client, subscriptions: &Arc<Subscriptions>) -> (Arc<Self>, QueueRunner<Key>) {
        let (finalizer_queue, runner) = Queue::new("claims");
        let objects = Objects::of::<ManifestWork>(client);
        let cache = ObjectCache::default();
        let client = client.clone();
        let subscriptions = subscriptions.clone();
        let report_slots = Semaphore::new(MAX_CONCURRENT_REPORTS);
        let unverified_deletions = Mutex::default();
        (
            Arc::new(Self {
                client,
                objects,
                cache,
                subscriptions,
                finalizer_queue,
                unverified_deletions,
                report_slots,
            }),
            runner,
        )
    }

    /// Runs the watch and the finalizer queue. `synced` is unready from this call until the initial list is cached.
    pub(crate) fn run(&self, runner: QueueRunner<Key>, synced: &Readiness) -> impl Future + use<'_> {
        let watching = Watch::of::<ManifestWork>(&self.client).feed(synced, |event| self.index(event));
        futures::future::join(watching, runner.run(FINALIZER_WORKERS, |key| self.reconcile(key)))
    }

    fn index(&self, event: WatchEvent<WorkView>) {
        match event {
            WatchEvent::Seen(key, view) => match desired_work(key.name.clone(), view) {
                Ok(desired) => {
                    let mut unverified = self.unverified_deletions.lock();
                    let cached = self.cache.get(&key.namespace, &key.name);
                    let is_verified = cached
                        .is_some_and(|old| old.version.deleting && old.version.uid == desired.version.uid);
                    if desired.version.deleting && !is_verified {
                        unverified.insert(key.clone(), desired);
                        self.finalizer_queue.add(key);
                    } else {
                        unverified.remove(&key);
                        self.publish(&key, desired);
                    }
                }
                Err(error) => {
                    tracing::warn!(%key, column = error.column(), "cannot parse the spec of a ManifestWork");
                }
            },
            WatchEvent::Gone(key) => {
                let mut unverified = self.unverified_deletions.lock();
                unverified.remove(&key);
                self.cache.remove(&key.namespace, &key.name);
                self.subscriptions.mark_dirty(&key.namespace, DataType::Works);
            }
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {}
        }
    }

    /// Puts the work in the cache that the feeds read, and marks its cluster's feeds dirty.
    fn publish(&self, key: &Key, desired: SourceObject) {
        let is_waiting = !desired.is_deliverable;
        // If adding the finalizer lost a race, the feed must run again to ask for it anew.
        if self.cache.put(&key.namespace, desired) || is_waiting {
            self.subscriptions.mark_dirty(&key.namespace, DataType::Works);
        }
    }

    async fn reconcile(&self, key: Key) -> anyhow::Result<Requeue> {
        let deleted =
            self.unverified_deletions.lock().get(&key).and_then(SourceObject::work_metadata).cloned();
        if let Some(metadata) = deleted {
            return self.verify_deletion(&key, &metadata).await.map(|()| Requeue::OnChange);
        }
        let desired = self.cache.get(&key.namespace, &key.name);
        let without_finalizer =
            desired.as_deref().filter(|desired| !desired.is_deliverable && !desired.version.deleting);
        if let Some(metadata) = without_finalizer.and_then(SourceObject::work_metadata) {
            let _ = self.set_finalizer(&key, metadata, true).await.context("adding the finalizer")?;
        }
        Ok(Requeue::OnChange)
    }

    /// Publishes a work's deletion only if it was asked for. Kubernetes deletes every work when their namespace or
    /// their CRD is deleted. That is no request to delete a workload, so such a work loses its finalizer, and its
    /// agent only finds it missing.
    async fn verify_deletion(&self, key: &Key, metadata: &ObjectMeta) -> anyhow::Result<()> {
        let is_in_bulk = self.objects.are_deleted_in_bulk(&key.namespace).await;
        if is_in_bulk.context("finding out why a work is being deleted")? {
            return self
                .set_finalizer(key, metadata, false)
                .await
                .map(drop)
                .context("removing the finalizer");
        }
        // The work's namespace may have been deleted and created again meanwhile.
        let live = self.objects.get::<WorkView>(key).await.context("reading a deleted work")?;
        let Some(uid) = live.and_then(|live| live.metadata.uid) else { return Ok(()) };
        let mut unverified = self.unverified_deletions.lock();
        if let Entry::Occupied(entry) = unverified.entry(key.clone())
            && *entry.get().version.uid == uid
            && metadata.uid == Some(uid)
        {
            self.publish(key, entry.remove());
        }
        Ok(())
    }

    async fn set_finalizer(
        &self,
        key: &Key,
        metadata: &ObjectMeta,
        is_present: bool,
    ) -> kube::Result<WriteOutcome> {
        let others = metadata
            .finalizers
            .iter()
            .flatten()
            .map(String::as_str)
            .filter(|finalizer| *finalizer != WORK_FINALIZER);
        let finalizers: Vec<_> = others.chain(is_present.then_some(WORK_FINALIZER)).collect();
        self.objects
            .merge(key, Preconditions::of(metadata), json!({"metadata": {"finalizers": finalizers}}))
            .await
    }

    async fn store_report(&self, cluster: &str, report: &StatusReport) -> kube::Result<()> {
        let _permit = self.report_slots.acquire().await;
        let has_uid = |desired: &Arc<SourceObject>| *desired.version.uid == *report.uid;
        let named = report.metadata.name.as_deref().filter(|name| crate::writes::is_valid_name(name));
        let cached = named.and_then(|name| self.cache.get(cluster, name)).filter(has_uid);
        let cached = cached.or_else(|| self.cache.list(cluster).into_iter().find(has_uid));
        // Another replica may have sent a work that this one has yet to see.
        let Some(name) = cached.as_ref().map(|desired| &*desired.name).or(named) else { return Ok(()) };
        let key = Key::new(cluster, name);
        if let Some(Payload::Work(work)) = cached.as_ref().map(|desired| &desired.payload)
            && work.generation >= report.generation
            && self.write_report(&key, &work.metadata, work.status.as_deref(), report).await?
        {
            return Ok(());
        }
        for _ in 1..MAX_REPORT_ATTEMPTS {
            let live = self.objects.get::<WorkView>(&key).await?;
            let Some(live) = live.filter(|work| work.metadata.uid.as_ref() == Some(&report.uid)) else {
                return Ok(());
            };
            if self.write_report(&key, &live.metadata, live.status.as_deref(), report).await? {
                return Ok(());
            }
        }
        let message = format!("ManifestWork {key}: conflict after {MAX_REPORT_ATTEMPTS} attempts");
        Err(kube::Error::Api(Status::failure(&message, "Conflict").with_code(409).into()))
    }

    /// Stores the report. Returns false if the work has changed since `metadata` was read. An unchanged status is
    /// written all the same, because only the API server knows whether it is still unchanged.
    async fn write_report(
        &self,
        key: &Key,
        metadata: &ObjectMeta,
        old: Option<&RawValue>,
        report: &StatusReport,
    ) -> kube::Result<bool> {
        let outcome = if report.is_deleted() && metadata.deletion_timestamp.is_some() {
            self.set_finalizer(key, metadata, false).await?
        } else if report.is_deleted() || Some(report.generation) != metadata.generation {
            return Ok(true);
        } else {
            let old: ManifestWorkStatus =
                old.and_then(|status| serde_json::from_str(status.get()).ok()).unwrap_or_default();
            let ManifestWorkStatus { conditions, resource_status, traceparent } = &report.status;
            let others = old.conditions.iter().filter(|condition| {
                !is_agent_condition(condition) && conditions.get(&condition.r#type).is_none()
            });
            let status = json!({
                "conditions": conditions.iter().chain(others).collect::<Vec<_>>(),
                "resourceStatus": {"manifests": resource_status.manifests},
                "traceparent": traceparent,
            });
            // Only the first report on a generation belongs to the trace of the change that made it.
            let span = if old.traceparent == *traceparent { Span::none() } else { report_span(key, report) };
            self.objects.merge_status(key, Preconditions::of(metadata), status).instrument(span).await?
        };
        Ok(outcome != WriteOutcome::Stale)
    }
}

impl Source for ManifestWorkSource {
    fn list_cached(&self, cluster: &str) -> Vec<Arc<SourceObject>> {
        self.cache.list(cluster)
    }

    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>> {
        let api =
            Api::namespaced_with(self.client.clone(), cluster, &ApiResource::erase::<ManifestWork>(&()));
        Box::pin(source::list_versions(api, ListParams::default(), version_of))
    }

    fn prepare(&self, cluster: &str, desired: &SourceObject) {
        self.finalizer_queue.add(Key::new(cluster, desired.name.clone()));
    }
}

impl WorkSource for ManifestWorkSource {
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a StatusReport,
        _: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>> {
        Box::pin(self.store_report(cluster, report))
    }
}

/// The span for storing a report, as a child of the agent's span.
fn report_span(key: &Key, report: &StatusReport) -> Span {
    let traceparent = report.status.traceparent.as_deref();
    traceparent.and_then(|traceparent| TraceParent::from_stamp(traceparent, report.generation)).map_or_else(
        Span::none,
        |parent| {
            parent.adopt(tracing::info_span!(
                parent: None,
                "report",
                otel.name = format!("{}: store status", key.namespace),
                k8s.cluster.name = &*key.namespace,
                windrose.work = &*key.name,
                windrose.generation = report.generation,
            ))
        },
    )
}

fn version_of(metadata: &ObjectMeta) -> ObjectVersion {
    ObjectVersion::new(metadata, metadata.generation.unwrap_or_default())
}

fn desired_work(
    name: Arc<str>,
    WorkView { mut metadata, spec, status }: WorkView,
) -> serde_json::Result<SourceObject> {
    metadata.managed_fields = None;
    metadata.annotations.iter_mut().for_each(|annotations| drop(annotations.remove(LAST_APPLIED)));
    let version = version_of(&metadata);
    let mut hasher = DefaultHasher::new();
    (version.number, version.deleting, &metadata.labels, &metadata.annotations).hash(&mut hasher);
    let is_deliverable = metadata.finalizers.iter().flatten().any(|finalizer| finalizer == WORK_FINALIZER);
    let work = Delivery {
        uid: version.uid.to_string(),
        generation: version.number,
        presence: if version.deleting { WorkPresence::Terminating } else { WorkPresence::Live },
        spec: Some(WireSpec::of_spec(spec.as_ref().map_or("{}", |spec| spec.get()))?.into()),
        status: status.map(Arc::from),
        metadata,
    };
    Ok(SourceObject {
        name,
        version,
        change_hash: hasher.finish(),
        is_deliverable,
        lacks_status: false,
        bundle: work.spec.as_ref().and_then(|spec| spec.bundle_name()).map(Box::from),
        payload: Payload::Work(work.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_work_is_sent_again_for_its_generation_labels_annotations_or_deletion() {
        let change_hash = |more: &str, status: &str| {
            let text = format!(r#"{{"metadata": {{"uid": "u" {more}}}, "status": {status}}}"#);
            desired_work("w".into(), serde_json::from_str(&text).unwrap()).unwrap().change_hash
        };
        for (more, status, is_sent) in [
            (r#", "generation": 2"#, "null", true),
            (r#", "labels": {"a": "b"}"#, "null", true),
            (r#", "annotations": {"a": "b"}"#, "null", true),
            (r#", "deletionTimestamp": "2026-01-01T00:00:00Z""#, "null", true),
            (r#", "resourceVersion": "9", "finalizers": ["a"]"#, r#"{"conditions": []}"#, false),
        ] {
            assert_eq!(change_hash(more, status) != change_hash("", "null"), is_sent, "{more}");
        }
    }
}
