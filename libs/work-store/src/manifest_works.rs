//! The backend that stores each work as a ManifestWork in its cluster's namespace.

pub mod payload;

use anyhow::{Context, Result};
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tracing::Instrument;
use windrose_api::cluster::ADDON_NAME_LABEL;
use windrose_api::work::{APPLIED, DeliveryMode, ManifestWork, REPLICA_SET_LABEL};
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, Watch, WatchEvent, WriteOutcome};
use windrose_hub_cache::{CachedWork, OnDelete, ownership};
use windrose_telemetry::{Readiness, TraceParent};

use self::payload::DesiredWork;
use crate::backend::{Backend, Listing};
use crate::limit::WriteLimit;
use crate::read::has_orphan_policy;
use crate::{
    AccessUpdate, ClusterWork, DesiredState, KeyedWorks, PendingRelease, ReleaseConfirmation, ReleaseStage,
    StoreError, WorkChange, WorkEvent, WorkWrite, WriteAttempt, WriteObserver,
};

/// Reads and writes ManifestWorks, with one request for each.
#[derive(Clone)]
pub(crate) struct ManifestWorks {
    client: Client,
    works: Objects,
    limit: WriteLimit,
}

/// Just enough of a work's metadata to delete it. Ten thousand of these may be in memory at once.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartialMetadata {
    namespace: String,
    name: String,
    uid: Box<str>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl ManifestWorks {
    pub(crate) fn new(client: &Client, limit: WriteLimit) -> Self {
        Self { client: client.clone(), works: Objects::of::<ManifestWork>(client), limit }
    }

    pub(crate) fn with_client(&self, client: &Client) -> Self {
        Self::new(client, self.limit.clone())
    }

    pub(crate) fn watch<T: DeserializeOwned, F: Fn(WorkEvent<T>) + Send>(
        &self,
        selector: Option<&str>,
        readiness: &Readiness,
        handle: F,
    ) -> impl Future<Output = ()> + Send + use<T, F> {
        let all = Watch::of::<ManifestWork>(&self.client);
        let watch = match selector {
            Some(selector) => all.labels(selector),
            None => all,
        };
        watch.feed(readiness, move |event| match event {
            WatchEvent::Seen(key, work) => handle(WorkEvent::Seen(key, work)),
            WatchEvent::Unreadable(key, _) => handle(WorkEvent::Unreadable(key)),
            WatchEvent::Gone(key) => handle(WorkEvent::Gone(key)),
            WatchEvent::Synced => handle(WorkEvent::Synced(DeliveryMode::ManifestWorks)),
            WatchEvent::Interrupted(_) => {}
        })
    }

    /// Fails with the refusal. A lost race is none, since the watch is about to show the winner's write.
    async fn send(
        &self,
        desired: DesiredState<'_>,
        WorkWrite { work: key, change }: &WorkWrite,
        attempt: &WriteAttempt,
    ) -> Result<(), String> {
        let revision = desired.revision_for(change)?;
        let render = |placement, &started| {
            DesiredWork::new(desired, revision, &key.namespace, (placement, started), attempt.traceparent)
        };
        let sent = match change {
            WorkChange::Create { placement, started, .. } => {
                let work = render(placement, started)?;
                let created = self.works.create(&key.namespace, &work.new_work(&key.name)).await;
                if attempt.earlier_attempts > 0 && matches!(created, Ok(WriteOutcome::Stale)) {
                    let name = &key.name;
                    return Err(format!(
                        "the name {name} is taken by a work that lacks this replica set's label"
                    ));
                }
                created.map(drop)
            }
            WorkChange::Update { placement, started, old } => {
                self.works.patch(key, &render(placement, started)?.update(old)).await.map(drop)
            }
            WorkChange::Relabel { placement, old } => {
                let patch = payload::relabel(old, placement, &desired.replica_set.uid);
                self.works.patch(key, &patch).await.map(drop)
            }
            WorkChange::Delete { old } => self.works.delete(key, &old.uid, None).await.map(drop),
        };
        sent.map_err(|error| error.one_line())
    }

    /// Sets the option or, if that changes nothing, deletes the work.
    async fn advance_deletion(&self, key: &Key, work: &CachedWork, on_delete: OnDelete) -> kube::Result<()> {
        let mut option = on_delete.delete_option();
        option["ttlSecondsAfterFinished"] = Value::Null;
        let preconditions = Preconditions { uid: &work.uid, resource_version: &work.resource_version };
        let outcome = self.works.merge(key, preconditions, json!({"spec": {"deleteOption": option}})).await?;
        if matches!(outcome, WriteOutcome::Written { resource_version } if *resource_version == *work.resource_version)
        {
            self.works.delete(key, &work.uid, Some(&work.resource_version)).await?;
        }
        Ok(())
    }
}

impl Backend for ManifestWorks {
    /// Each work's key and uid.
    type DeleteTargets = Vec<(Key, Box<str>)>;

    fn work_name(replica_set: &Key) -> String {
        ownership::work_name(replica_set)
    }

    async fn get(&self, work: &Key) -> Result<Option<DynamicObject>, StoreError> {
        Ok(self.works.get(work).await?)
    }

    async fn list_on_cluster(&self, cluster: &str) -> Result<Vec<ClusterWork>, StoreError> {
        let describe = |work: &ManifestWork| ClusterWork {
            name: work.name_any(),
            owner: work.labels().get(REPLICA_SET_LABEL).and_then(|label| {
                let annotation = work.annotations().get(ownership::REPLICA_SET_ANNOTATION);
                ownership::owner(label, annotation.map(String::as_str))
            }),
            spec: json!(work.spec),
            is_releasable: is_releasable(work),
            needs_agent: !work.finalizers().is_empty(),
        };
        Ok(self.works.list(cluster, "").await?.iter().map(describe).collect())
    }

    /// Lists under any delivery mode, since a replica set adopts every ManifestWork that has its label.
    async fn list(&self, replica_set: &Key, _: Option<DeliveryMode>) -> Result<Listing<Self>> {
        let selector = format!("{REPLICA_SET_LABEL}={}", ownership::owner_label(replica_set));
        let works: Vec<PartialMetadata> =
            self.works.list_metadata_as("", &selector).await.context("listing the works")?;
        let total = works.len();
        let undeleted = works.into_iter().filter(|work| work.deletion_timestamp.is_none());
        let targets: Vec<_> = undeleted.map(|work| (Key::new(work.namespace, work.name), work.uid)).collect();
        Ok(Listing { total, undeleted: targets.len(), targets })
    }

    fn list_cached(&self, _: &Key, works: KeyedWorks) -> Listing<Self> {
        let total = works.len();
        let targets = works.into_iter().map(|(key, work)| (key, work.uid.clone())).collect();
        Listing { total, undeleted: total, targets }
    }

    async fn apply(&self, desired: DesiredState<'_>, writes: Vec<WorkWrite>, observer: &impl WriteObserver) {
        let apply = async |write: WorkWrite| {
            let request = std::slice::from_ref(&write);
            let Some(attempts) = observer.begin(request) else { return };
            let Some(attempt) = attempts.first() else { return };
            let sent = self.send(desired, &write, attempt).instrument(attempt.span.clone()).await;
            if let Err(refusal) = sent
                && let Some(span) = observer.refused(request, attempts, &refusal)
            {
                span.in_scope(
                    || tracing::warn!(work = %write.work, refusal, "cannot write a work; trying again"),
                );
            }
        };
        self.limit.for_each(writes, apply).await;
    }

    async fn set_access(&self, _: &Key, updates: Vec<AccessUpdate>) -> Result<()> {
        let patch = async |AccessUpdate { key, work, access }| {
            let patched = self.works.patch(&key, &payload::set_access(&work, &access)).await;
            patched
                .map(drop)
                .with_context(|| format!("changing the grant or the sealed key in the work {key}"))
        };
        self.limit.try_each(updates, patch).await
    }

    async fn advance_deletions(&self, _: &Key, works: KeyedWorks, on_delete: OnDelete) -> Result<()> {
        self.limit
            .try_each(works, async |(key, work)| {
                let advanced = self.advance_deletion(&key, &work, on_delete).await;
                advanced.with_context(|| format!("deleting the work {key}"))
            })
            .await
    }

    async fn delete(
        &self,
        replica_set: &Key,
        works: Self::DeleteTargets,
        _: Option<TraceParent>,
        has_successor: impl Fn() -> bool,
    ) -> Result<bool> {
        if !works.is_empty() {
            tracing::info!(set = %replica_set, works = works.len(), "deleting the works of a deleted replica set");
        }
        let delete = async |(key, uid): (Key, Box<str>)| {
            if !has_successor() {
                self.works
                    .delete(&key, &uid, None)
                    .await
                    .with_context(|| format!("deleting the work {key}"))?;
            }
            Ok(())
        };
        self.limit.try_each(works, delete).await.map(|()| true)
    }

    async fn release(
        &self,
        cluster: &str,
        confirmation: ReleaseConfirmation,
    ) -> Result<Option<PendingRelease>, StoreError> {
        let mut pending: Vec<ManifestWork> = self.works.list(cluster, "").await?;
        pending.retain(|work| {
            is_releasable(work) && !(is_released(work) && confirmation.is_met_by(applied(work)))
        });
        let api = Api::<DynamicObject>::namespaced_with(
            self.client.clone(),
            cluster,
            &ApiResource::erase::<ManifestWork>(&()),
        );
        let patch = Patch::Merge(ownership::release_patch());
        for work in pending.iter().filter(|work| !is_released(work)) {
            api.patch(&work.name_any(), &PatchParams::default(), &patch).await?;
        }
        let awaited = pending.first().filter(|_| confirmation != ReleaseConfirmation::None);
        Ok(awaited.map(|work| PendingRelease { work: work.name_any(), stage: ReleaseStage::AwaitsAgent }))
    }
}

/// An add-on's agent is of no use without the hub.
fn is_releasable(work: &ManifestWork) -> bool {
    !work.labels().contains_key(ADDON_NAME_LABEL) && work.metadata.deletion_timestamp.is_none()
}

fn is_released(work: &ManifestWork) -> bool {
    work.annotations().contains_key(ownership::RELEASED_ANNOTATION) && has_orphan_policy(&json!(work.spec))
}

/// Whether the work's present generation is applied, if the agent has said.
fn applied(work: &ManifestWork) -> Option<bool> {
    let generation = work.metadata.generation.unwrap_or_default();
    work.status
        .as_ref()
        .and_then(|status| status.conditions.current(APPLIED, generation))
        .map(|applied| applied.is_true())
}
