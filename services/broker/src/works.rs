//! The hub's ManifestWorks, as a source. It does for an agent what the agent would do with the kube driver.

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
use windrose_cloudevents::work::{Bundle, Delivery, Presence, Report, is_agents};
use windrose_controller::{Change, Guard, Key, Next, Objects, Outcome, Queue, Runner, Watch};
use windrose_telemetry::{Readiness, TraceParent};

use crate::lines::Lines;
use crate::source::{self, Content, Offer, Shelf, Source, Stamp, WorkSource};

/// It repeats the whole spec.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const CLAIMS_AT_ONCE: usize = 32;
const REPORTS_AT_ONCE: usize = 32;
/// Writes of one report, before the agent is asked to send it again.
const ATTEMPTS: usize = 4;

pub(crate) struct ManifestWorks {
    client: Client,
    objects: Objects,
    shelf: Shelf,
    lines: Arc<Lines>,
    /// The works whose finalizer needs a decision.
    claims: Queue<Key>,
    /// Deleted works, until it is known that they were not deleted with their namespace or their CRD.
    unverified_deletions: Mutex<HashMap<Key, Offer>>,
    reporting: Semaphore,
}

#[derive(Clone, Debug, Deserialize)]
struct View {
    metadata: ObjectMeta,
    spec: Option<Box<RawValue>>,
    status: Option<Box<RawValue>>,
}

impl ManifestWorks {
    /// Pass the runner to [`ManifestWorks::run`].
    pub(crate) fn new(client: &Client, lines: &Arc<Lines>) -> (Arc<Self>, Runner<Key>) {
        let (claims, runner) = Queue::new("claims");
        let objects = Objects::of::<ManifestWork>(client);
        let shelf = Shelf::default();
        let client = client.clone();
        let lines = lines.clone();
        let reporting = Semaphore::new(REPORTS_AT_ONCE);
        let unverified_deletions = Mutex::default();
        (Arc::new(Self { client, objects, shelf, lines, claims, unverified_deletions, reporting }), runner)
    }

    /// `listed` waits from this call for the first listing.
    pub(crate) fn run(&self, claims: Runner<Key>, listed: &Readiness) -> impl Future + use<'_> {
        let following = Watch::of::<ManifestWork>(&self.client).feed(listed, |change| self.index(change));
        futures::future::join(following, claims.run(CLAIMS_AT_ONCE, |key| self.reconcile(key)))
    }

    fn index(&self, change: Change<View>) {
        match change {
            Change::Seen(key, view) => match offer(key.name.clone(), view) {
                Ok(offer) => {
                    let mut unverified = self.unverified_deletions.lock();
                    let offered = self.shelf.get(&key.namespace, &key.name);
                    let is_verified =
                        offered.is_some_and(|old| old.stamp.deleting && old.stamp.uid == offer.stamp.uid);
                    if offer.stamp.deleting && !is_verified {
                        unverified.insert(key.clone(), offer);
                        self.claims.add(key);
                    } else {
                        unverified.remove(&key);
                        self.publish(&key, offer);
                    }
                }
                Err(error) => tracing::warn!(%key, column = error.column(), "cannot read a work"),
            },
            Change::Gone(key) => {
                let mut unverified = self.unverified_deletions.lock();
                unverified.remove(&key);
                self.shelf.remove(&key.namespace, &key.name);
                self.lines.wake(&key.namespace, DataType::Works);
            }
            Change::Unreadable(..) | Change::Synced | Change::Interrupted(_) => {}
        }
    }

    fn publish(&self, key: &Key, offer: Offer) {
        let is_waiting = !offer.is_claimed;
        // A claim that lost a race is made again.
        if self.shelf.put(&key.namespace, offer) || is_waiting {
            self.lines.wake(&key.namespace, DataType::Works);
        }
    }

    async fn reconcile(&self, key: Key) -> anyhow::Result<Next> {
        let deleted = self.unverified_deletions.lock().get(&key).and_then(Offer::work_metadata).cloned();
        if let Some(metadata) = deleted {
            return self.verify_deletion(&key, &metadata).await.map(|()| Next::Idle);
        }
        let offer = self.shelf.get(&key.namespace, &key.name);
        let unclaimed = offer.as_deref().filter(|offer| !offer.is_claimed && !offer.stamp.deleting);
        if let Some(metadata) = unclaimed.and_then(Offer::work_metadata) {
            let _ = self.set_held(&key, metadata, true).await.context("adding the finalizer")?;
        }
        Ok(Next::Idle)
    }

    /// Kubernetes deletes every work when their namespace or their CRD is deleted. That is no request to delete a
    /// workload, so such a work is let go, and its agent only finds it missing.
    async fn verify_deletion(&self, key: &Key, metadata: &ObjectMeta) -> anyhow::Result<()> {
        let is_in_bulk = self.objects.are_deleted_in_bulk(&key.namespace).await;
        if is_in_bulk.context("finding out why a work is being deleted")? {
            return self.set_held(key, metadata, false).await.map(drop).context("removing the finalizer");
        }
        // Its namespace may have gone and come back meanwhile.
        let live = self.objects.get::<View>(key).await.context("reading a deleted work")?;
        let Some(uid) = live.and_then(|live| live.metadata.uid) else { return Ok(()) };
        let mut unverified = self.unverified_deletions.lock();
        if let Entry::Occupied(entry) = unverified.entry(key.clone())
            && *entry.get().stamp.uid == uid
            && metadata.uid == Some(uid)
        {
            self.publish(key, entry.remove());
        }
        Ok(())
    }

    async fn set_held(&self, key: &Key, metadata: &ObjectMeta, held: bool) -> kube::Result<Outcome> {
        let others =
            metadata.finalizers.iter().flatten().map(String::as_str).filter(|it| *it != WORK_FINALIZER);
        let finalizers: Vec<_> = others.chain(held.then_some(WORK_FINALIZER)).collect();
        self.objects.merge(key, Guard::of(metadata), json!({"metadata": {"finalizers": finalizers}})).await
    }

    async fn store(&self, cluster: &str, report: &Report) -> kube::Result<()> {
        let _turn = self.reporting.acquire().await;
        let is_it = |offer: &Arc<Offer>| *offer.stamp.uid == *report.uid;
        let named = report.metadata.name.as_deref().filter(|name| crate::writes::is_name(name));
        let cached = named.and_then(|name| self.shelf.get(cluster, name)).filter(is_it);
        let cached = cached.or_else(|| self.shelf.offers(cluster).into_iter().find(is_it));
        // Another replica may have sent a work that this one has yet to see.
        let Some(name) = cached.as_ref().map(|it| &*it.name).or(named) else { return Ok(()) };
        let key = Key::new(cluster, name);
        if let Some(Content::Work(work)) = cached.as_ref().map(|it| &it.content)
            && work.generation >= report.generation
            && self.write(&key, &work.metadata, work.status.as_deref(), report).await?
        {
            return Ok(());
        }
        for _ in 1..ATTEMPTS {
            let live = self.objects.get::<View>(&key).await?;
            let Some(live) = live.filter(|it| it.metadata.uid.as_ref() == Some(&report.uid)) else {
                return Ok(());
            };
            if self.write(&key, &live.metadata, live.status.as_deref(), report).await? {
                return Ok(());
            }
        }
        Err(kube::Error::Api(Status::failure("the work keeps changing", "Conflict").with_code(409).into()))
    }

    /// Returns false if the work is no longer as given. An equal status is written all the same, as
    /// only the API server knows that it is equal still.
    async fn write(
        &self,
        key: &Key,
        metadata: &ObjectMeta,
        old: Option<&RawValue>,
        report: &Report,
    ) -> kube::Result<bool> {
        let outcome = if report.is_deleted() && metadata.deletion_timestamp.is_some() {
            self.set_held(key, metadata, false).await?
        } else if report.is_deleted() || Some(report.generation) != metadata.generation {
            return Ok(true);
        } else {
            let old: ManifestWorkStatus =
                old.and_then(|it| serde_json::from_str(it.get()).ok()).unwrap_or_default();
            let ManifestWorkStatus { conditions, resource_status, traceparent } = &report.status;
            let others =
                old.conditions.iter().filter(|it| !is_agents(it) && conditions.get(&it.r#type).is_none());
            let status = json!({
                "conditions": conditions.iter().chain(others).collect::<Vec<_>>(),
                "resourceStatus": {"manifests": resource_status.manifests},
                "traceparent": traceparent,
            });
            // Later reports on a generation are no part of the change that made it.
            let span = if old.traceparent == *traceparent { Span::none() } else { span(key, report) };
            self.objects.merge_status(key, Guard::of(metadata), status).instrument(span).await?
        };
        Ok(outcome != Outcome::Stale)
    }
}

impl Source for ManifestWorks {
    fn offers(&self, cluster: &str) -> Vec<Arc<Offer>> {
        self.shelf.offers(cluster)
    }

    fn stored<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>> {
        let api =
            Api::namespaced_with(self.client.clone(), cluster, &ApiResource::erase::<ManifestWork>(&()));
        Box::pin(source::stamps(api, ListParams::default(), stamp))
    }

    fn claim(&self, cluster: &str, offer: &Offer) {
        self.claims.add(Key::new(cluster, offer.name.clone()));
    }
}

impl WorkSource for ManifestWorks {
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a Report,
        _: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>> {
        Box::pin(self.store(cluster, report))
    }
}

/// Hangs from the agent's span.
fn span(key: &Key, report: &Report) -> Span {
    let stamp = report.status.traceparent.as_deref();
    stamp.and_then(|it| TraceParent::from_stamp(it, report.generation)).map_or_else(Span::none, |parent| {
        parent.adopt(tracing::info_span!(
            parent: None,
            "report",
            otel.name = format!("{}: store status", key.namespace),
            k8s.cluster.name = &*key.namespace,
            windrose.work = &*key.name,
            windrose.generation = report.generation,
        ))
    })
}

fn stamp(metadata: &ObjectMeta) -> Stamp {
    Stamp::new(metadata, metadata.generation.unwrap_or_default())
}

fn offer(name: Arc<str>, View { mut metadata, spec, status }: View) -> serde_json::Result<Offer> {
    metadata.managed_fields = None;
    metadata.annotations.iter_mut().for_each(|all| drop(all.remove(LAST_APPLIED)));
    let stamp = stamp(&metadata);
    let mut revision = DefaultHasher::new();
    (stamp.version, stamp.deleting, &metadata.labels, &metadata.annotations).hash(&mut revision);
    let is_claimed = metadata.finalizers.iter().flatten().any(|it| it == WORK_FINALIZER);
    let work = Delivery {
        uid: stamp.uid.to_string(),
        generation: stamp.version,
        presence: if stamp.deleting { Presence::Terminating } else { Presence::Live },
        bundle: Some(Bundle::of_spec(spec.as_ref().map_or("{}", |it| it.get()))?.into()),
        status: status.map(Arc::from),
        metadata,
    };
    Ok(Offer {
        name,
        stamp,
        revision: revision.finish(),
        is_claimed,
        lacks_status: false,
        content: Content::Work(work.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_work_is_sent_again_for_its_generation_labels_annotations_or_deletion() {
        let revision = |more: &str, status: &str| {
            let text = format!(r#"{{"metadata": {{"uid": "u" {more}}}, "status": {status}}}"#);
            offer("w".into(), serde_json::from_str(&text).unwrap()).unwrap().revision
        };
        for (more, status, is_sent) in [
            (r#", "generation": 2"#, "null", true),
            (r#", "labels": {"a": "b"}"#, "null", true),
            (r#", "annotations": {"a": "b"}"#, "null", true),
            (r#", "deletionTimestamp": "2026-01-01T00:00:00Z""#, "null", true),
            (r#", "resourceVersion": "9", "finalizers": ["a"]"#, r#"{"conditions": []}"#, false),
        ] {
            assert_eq!(revision(more, status) != revision("", "null"), is_sent, "{more}");
        }
    }
}
