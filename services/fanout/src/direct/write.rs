//! Applies a decision's actions to the plan shards, with one write for each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use windrose_controller::{Key, WriteOutcome};
use windrose_hub_cache::CachedWork;
use windrose_shards::{PlanEditor, RolloutShards, ShardKey, WorkAssignment};
use windrose_telemetry::TraceParent;

use super::by_shard;
use crate::decide::{WorkChange, WorkWrite};
use crate::controllers::replica_set::Reconciler;
use crate::decide::snapshot::Snapshot;
use crate::writer::refusal_of;

impl Reconciler {
    /// Stops as soon as the replica set or its selection changes. A refusal is recorded in the expectations.
    pub(crate) async fn apply_to_plan_shards(&self, snapshot: &Snapshot, actions: Vec<WorkWrite>) {
        let revision = self.store_revisions(snapshot, &actions).await;
        let shards = by_shard(&snapshot.key, actions, |action| &action.work.namespace);
        let write = async |(key, actions): (ShardKey, Vec<WorkWrite>)| {
            let Some(attempts) = self.cache.lock().expect_writes(snapshot, &actions) else { return };
            let edit = |editor: &mut PlanEditor<'_>| {
                for (action, attempt) in actions.iter().zip(&attempts) {
                    apply(editor, snapshot, action, attempt.trace.traceparent);
                }
            };
            let outcome = match &revision {
                Ok(()) => self.edit_plan(&key, edit).await.map_err(refusal_of),
                Err(refusal) => Err(refusal.clone()),
            };
            if let Err(refusal) = outcome {
                tracing::warn!(page = %key, refusal, "cannot write a plan shard; trying again");
                let mut cache = self.cache.lock();
                let now = Timestamp::now();
                for (position, (action, attempt)) in actions.iter().zip(attempts).enumerate() {
                    // Only one span for each shard records the failure, or one refusal would produce thousands.
                    if position == 0 && attempt.earlier_attempts == 0 {
                        attempt.trace.fail(action, &refusal);
                    }
                    cache.reconcile_state(&snapshot.key).record_refusal(&action.work, refusal.clone(), now);
                }
            }
        };
        self.writer.for_each(shards, &write).await;
    }

    /// Turns the entries that `should_delete` selects into tombstones. Returns false if a shard has changed since
    /// `shards` was read.
    pub(crate) async fn delete_planned(
        &self,
        replica_set: &Key,
        shards: &RolloutShards,
        should_delete: impl Fn(&CachedWork) -> bool,
        trace: Option<TraceParent>,
    ) -> anyhow::Result<bool> {
        let mut is_done = true;
        for (&bucket, shard) in &shards.plans {
            let mut plan = shard.content.clone();
            let mut editor = plan.edit(0, Timestamp::now());
            let works = shard.content.assignments().filter_map(|(cluster, _)| shards.work(cluster));
            for work in works.filter(|work| should_delete(&work.to_work())) {
                editor.delete(&work.key.namespace, trace.map(|trace| trace.to_string()));
            }
            if plan != shard.content {
                let key = ShardKey { replica_set: replica_set.clone(), bucket };
                let outcome = self.store.write(&key, Some(shard), &plan).await;
                is_done &= outcome.context("deleting the planned works")? != WriteOutcome::Stale;
            }
        }
        Ok(is_done)
    }

    /// Stores the revisions that the actions deliver, before any plan shard names them.
    async fn store_revisions(&self, snapshot: &Snapshot, actions: &[WorkWrite]) -> Result<(), String> {
        let mut revisions = BTreeMap::new();
        for WorkWrite { change, .. } in actions {
            if matches!(change, WorkChange::Create { .. } | WorkChange::Update { .. }) {
                let rendered = snapshot.revision_for(change)?;
                revisions.insert(&rendered.id, &rendered.revision);
            }
        }
        for (id, revision) in revisions {
            if !self
                .cache
                .lock()
                .shards
                .of(&snapshot.key)
                .is_some_and(|shards| shards.revisions.contains_key(id))
            {
                self.store.add_revision(&snapshot.key, id, revision).await.map_err(refusal_of)?;
            }
        }
        Ok(())
    }
}

/// Does nothing where the entry is no longer the one that the action was decided on.
fn apply(editor: &mut PlanEditor<'_>, snapshot: &Snapshot, action: &WorkWrite, trace: Option<TraceParent>) {
    let cluster = &action.work.namespace;
    let trace = trace.map(|trace| trace.to_string());
    let current = editor.get(cluster).map(|entry| entry.assignment);
    let is_as_decided = match (action.change.old(), current) {
        (None, None) => true,
        (Some(old), Some(current)) => {
            (old.generation, &old.revision) == (current.generation, &current.revision)
        }
        _ => false,
    };
    match (&action.change, snapshot.revision_for(&action.change)) {
        _ if !is_as_decided => {}
        (
            WorkChange::Create { placement, started, .. } | WorkChange::Update { placement, started, .. },
            Ok(rendered),
        ) => {
            let (Ok(rendered_work), Ok(grant)) = (rendered.rendered_work(cluster), rendered.grant(cluster))
            else {
                return;
            };
            let assignment = WorkAssignment {
                revision: rendered.id.clone(),
                placement: Arc::clone(placement),
                started: *started,
                set_uid: snapshot.replica_set.uid.as_str().into(),
                set_generation: snapshot.replica_set.generation,
                labels: snapshot.replica_set.work_labels(),
                grant: grant.cloned(),
                trace,
                ..WorkAssignment::default()
            };
            editor.start(cluster, assignment, rendered_work.cloned());
        }
        (WorkChange::Create { .. } | WorkChange::Update { .. }, Err(_)) => {}
        (WorkChange::Relabel { placement, .. }, _) => {
            editor.relabel(cluster, placement, &snapshot.replica_set.uid);
        }
        (WorkChange::Delete { .. }, _) => editor.delete(cluster, trace),
    }
}
