//! Sends a decision's writes to ManifestWorks, many at once.

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tracing::Instrument;
use windrose_api::work::ManifestWork;
use windrose_controller::{Objects, WriteOutcome};
use windrose_telemetry::TraceParent;

use crate::cache::{Cache, PendingWrite};
use crate::decide::{WorkChange, WorkWrite};
use crate::payload::{self, DesiredWork};
use crate::decide::snapshot::Snapshot;

/// Writes in flight for the whole process: enough to keep an API server busy, and few enough to
/// stay within one priority level's share of it.
const MAX_WRITES: usize = 32;

/// Writes ManifestWorks, under one concurrency limit for the whole process.
pub(crate) struct WorkWriter {
    pub works: Objects,
    permits: Semaphore,
}

impl WorkWriter {
    pub(crate) fn new(client: &Client) -> Self {
        Self { works: Objects::of::<ManifestWork>(client), permits: Semaphore::new(MAX_WRITES) }
    }

    /// Calls `write` for each item under the process's limit. The semaphore is fair, so a large rollout does not starve
    /// a small one.
    pub(crate) async fn for_each<T, F>(&self, items: Vec<T>, write: impl Fn(T) -> F)
    where
        F: Future<Output = ()>,
    {
        let limited = |item| async {
            let _permit = self.permits.acquire().await;
            write(item).await;
        };
        stream::iter(items).for_each_concurrent(MAX_WRITES, limited).await;
    }

    /// Stops as soon as the replica set or its selection changes. One refused write blocks no other: it is recorded in
    /// the expectations, and the next decision reports it.
    pub(crate) async fn apply(&self, cache: &Mutex<Cache>, snapshot: &Snapshot, actions: Vec<WorkWrite>) {
        self.for_each(actions, async |action| {
            let begun = cache.lock().expect_writes(snapshot, std::slice::from_ref(&action));
            let Some(PendingWrite { earlier_attempts, trace }) = begun.and_then(|mut all| all.pop()) else {
                return;
            };
            let refusal =
                match self.send(snapshot, &action, trace.traceparent).instrument(trace.span.clone()).await {
                    Ok(WriteOutcome::Stale)
                        if earlier_attempts > 0 && matches!(action.change, WorkChange::Create { .. }) =>
                    {
                        format!(
                            "the name {} is taken by a work that lacks this replica set's label",
                            action.work.name
                        )
                    }
                    Ok(_) => return,
                    Err(refusal) => refusal,
                };
            if earlier_attempts == 0 {
                let warn =
                    || tracing::warn!(work = %action.work, refusal, "cannot write a work; trying again");
                trace.fail(&action, &refusal).in_scope(warn);
            }
            cache.lock().reconcile_state(&snapshot.key).record_refusal(
                &action.work,
                refusal,
                Timestamp::now(),
            );
        })
        .await;
    }

    async fn send(
        &self,
        snapshot: &Snapshot,
        WorkWrite { work: key, change }: &WorkWrite,
        trace: Option<TraceParent>,
    ) -> Result<WriteOutcome, String> {
        let rendered = snapshot.revision_for(change)?;
        let outcome = match change {
            WorkChange::Create { placement, started, .. } => {
                let desired =
                    DesiredWork::new(snapshot, rendered, &key.namespace, (placement, *started), trace)?;
                self.works.create(&key.namespace, &desired.new_work(&key.name)).await
            }
            WorkChange::Update { placement, started, old } => {
                let desired =
                    DesiredWork::new(snapshot, rendered, &key.namespace, (placement, *started), trace)?;
                self.works.patch(key, &desired.update(old)).await
            }
            WorkChange::Relabel { placement, old } => {
                self.works.patch(key, &payload::relabel(old, placement, &snapshot.replica_set.uid)).await
            }
            // Whether or not the work still existed, only the watch event confirms the deletion.
            WorkChange::Delete { old } => {
                self.works.delete(key, &old.uid, None).await.map(|_| WriteOutcome::Stale)
            }
        };
        outcome.map_err(refusal_of)
    }
}

pub(crate) fn refusal_of(error: kube::Error) -> String {
    match error {
        kube::Error::Api(refusal) => refusal.message,
        error => error.to_string(),
    }
}
