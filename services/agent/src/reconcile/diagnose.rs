//! Watches an object's pods and events for as long as it is not healthy, and no longer.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::Client;
use tokio::time::Instant;
use windrose_controller::Queue;

use super::backoff::RequeueTimer;
use super::object_state::ObjectState;
use super::{Reconciler, WorkKey};
use crate::cluster::{Informer, Informers};
use crate::status::{
    EventView, HealthAssessment, ObjectHealth, PodView, RelatedObjects, RelatedQuery, ReplicaSetView,
    StorageClassView,
};

/// A workload that is ready this soon after a write costs no watch.
const DIAGNOSIS_DELAY: Duration = Duration::from_secs(2);

/// The informers, shared by all works, for the kinds that can explain why an object is not healthy.
pub(super) struct RelatedInformers {
    pods: Informers<PodView>,
    replica_sets: Informers<ReplicaSetView>,
    events: Informers<EventView>,
    storage_classes: Informers<StorageClassView>,
}

/// The informers that one object keeps running.
#[derive(Default)]
pub(super) struct RelatedWatches {
    pods: Option<Arc<Informer<PodView>>>,
    replica_sets: Option<Arc<Informer<ReplicaSetView>>>,
    warnings: Option<Arc<Informer<EventView>>>,
    storage_class: Option<Arc<Informer<StorageClassView>>>,
}

impl RelatedInformers {
    pub(super) fn new(client: &Client, queue: &Queue<WorkKey>) -> Self {
        Self {
            pods: Informers::of::<Pod>(client, queue),
            replica_sets: Informers::of::<ReplicaSet>(client, queue),
            events: Informers::of::<Event>(client, queue),
            storage_classes: Informers::of::<StorageClass>(client, queue),
        }
    }
}

impl ObjectState {
    /// The object's health, with its root cause where one is found.
    pub(super) async fn diagnose(
        &mut self,
        reconciler: &Reconciler,
        assessment: HealthAssessment,
        requeue: &mut RequeueTimer,
    ) -> ObjectHealth {
        let HealthAssessment { health, expires, related_query } = assessment;
        requeue.at_timestamp(expires);
        let Some(related_query) = related_query else {
            self.end_diagnosis();
            return health;
        };
        let informers = &reconciler.informers;
        let work = self.tracked.work();
        let mut watches = RelatedWatches::default();
        if let Some(query) = related_query.storage_class() {
            watches.storage_class = Some(informers.storage_classes.subscribe(&query, work).await);
        }
        let is_healthy = watches.explain(&related_query, &health).health == ObjectHealth::Healthy;
        let due =
            self.written_at.map(|written| written + DIAGNOSIS_DELAY).filter(|due| *due > Instant::now());
        match due.filter(|_| matches!(health, ObjectHealth::Progressing(_))) {
            _ if is_healthy => {}
            Some(due) => requeue.at(due),
            None => {
                if let Some(query) = related_query.pods() {
                    watches.pods = Some(informers.pods.subscribe(query, work).await);
                }
                if let Some(query) = related_query.replica_sets() {
                    watches.replica_sets = Some(informers.replica_sets.subscribe(query, work).await);
                }
                watches.warnings = Some(informers.events.subscribe(&related_query.warnings(), work).await);
            }
        }
        let explained = watches.explain(&related_query, &health);
        self.related = Some(Box::new(watches));
        requeue.at_timestamp(explained.expires);
        explained.health
    }

    pub(super) fn end_diagnosis(&mut self) {
        self.related = None;
    }
}

impl RelatedWatches {
    fn explain(&self, related_query: &RelatedQuery, health: &ObjectHealth) -> HealthAssessment {
        let pods = self.pods.as_ref().map(|informer| informer.objects());
        let replica_sets = self.replica_sets.as_ref().map(|informer| informer.objects());
        let warnings = self.warnings.as_ref().map(|informer| informer.objects());
        let classes = self.storage_class.as_ref().map(|informer| informer.objects());
        let related = RelatedObjects {
            pods: pods.iter().flat_map(|pods| pods.values()).collect(),
            replica_sets: replica_sets.iter().flat_map(|by_name| by_name.values()).collect(),
            warnings: warnings.iter().flat_map(|events| events.values()).collect(),
            storage_class: classes.as_ref().and_then(|classes| classes.values().next()),
        };
        related_query.explain(health, &related, Timestamp::now())
    }
}
