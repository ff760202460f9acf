//! Applies a decision's actions to the plan shards, with one write for each shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use windrose_controller::{Key, Outcome};
use windrose_hub_cache::Work;
use windrose_shards::{Editor, Order, SetPages, Slot};
use windrose_telemetry::TraceParent;

use super::by_slot;
use crate::decide::{Action, Write};
use crate::reconcile::Reconciler;
use crate::snapshot::Snapshot;
use crate::writer::refusal_of;

impl Reconciler {
    /// Stops as soon as the replica set or its selection changes. A refusal is recorded in the expectations.
    pub(crate) async fn carry_out_in_plan(&self, snapshot: &Snapshot, actions: Vec<Action>) {
        let revision = self.store_revisions(snapshot, &actions).await;
        let shards = by_slot(&snapshot.key, actions, |action| &action.work.namespace);
        let write = async |(key, actions): (Slot, Vec<Action>)| {
            let Some(attempts) = self.cache.lock().begin(snapshot, &actions) else { return };
            let edit = |editor: &mut Editor<'_>| {
                for (action, attempt) in actions.iter().zip(&attempts) {
                    apply(editor, snapshot, action, attempt.traced.stamp);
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
                    if position == 0 && attempt.earlier == 0 {
                        attempt.traced.fail(action, &refusal);
                    }
                    cache.ledger(&snapshot.key).refused(&action.work, refusal.clone(), now);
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
        shards: &SetPages,
        should_delete: impl Fn(&Work) -> bool,
        trace: Option<TraceParent>,
    ) -> anyhow::Result<bool> {
        let mut is_done = true;
        for (&bucket, shard) in &shards.plans {
            let mut plan = shard.content.clone();
            let mut editor = plan.edit(0, Timestamp::now());
            let works = shard.content.orders().filter_map(|(cluster, _)| shards.work(cluster));
            for work in works.filter(|work| should_delete(&work.to_work())) {
                editor.delete(&work.key.namespace, trace.map(|trace| trace.to_string()));
            }
            if plan != shard.content {
                let key = Slot { set: replica_set.clone(), bucket };
                let outcome = self.store.write(&key, Some(shard), &plan).await;
                is_done &= outcome.context("deleting the planned works")? != Outcome::Stale;
            }
        }
        Ok(is_done)
    }

    /// Stores the revisions that the actions deliver, before any plan shard names them.
    async fn store_revisions(&self, snapshot: &Snapshot, actions: &[Action]) -> Result<(), String> {
        let mut revisions = BTreeMap::new();
        for Action { change, .. } in actions {
            if matches!(change, Write::Create { .. } | Write::Update { .. }) {
                let rendered = snapshot.serving_of(change)?;
                revisions.insert(&rendered.id, &rendered.revision);
            }
        }
        for (id, revision) in revisions {
            if !self
                .cache
                .lock()
                .pages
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
fn apply(editor: &mut Editor<'_>, snapshot: &Snapshot, action: &Action, trace: Option<TraceParent>) {
    let cluster = &action.work.namespace;
    let trace = trace.map(|trace| trace.to_string());
    let current = editor.get(cluster).map(|entry| entry.order);
    let is_as_decided = match (action.change.old(), current) {
        (None, None) => true,
        (Some(old), Some(current)) => (old.generation, &old.revision) == (current.generation, &current.revision),
        _ => false,
    };
    match (&action.change, snapshot.serving_of(&action.change)) {
        _ if !is_as_decided => {}
        (
            Write::Create { placement, started, .. } | Write::Update { placement, started, .. },
            Ok(rendered),
        ) => {
            let (Ok(rendered_work), Ok(grant)) = (rendered.fit(cluster), rendered.grant(cluster)) else { return };
            let assignment = Order {
                revision: rendered.id.clone(),
                placement: Arc::clone(placement),
                started: *started,
                set_uid: snapshot.set.uid.as_str().into(),
                set_generation: snapshot.set.generation,
                labels: snapshot.set.work_labels(),
                grant: grant.cloned(),
                trace,
                ..Order::default()
            };
            editor.start(cluster, assignment, rendered_work.cloned());
        }
        (Write::Create { .. } | Write::Update { .. }, Err(_)) => {}
        (Write::Relabel { placement, .. }, _) => editor.relabel(cluster, placement, &snapshot.set.uid),
        (Write::Delete { .. }, _) => editor.delete(cluster, trace),
    }
}
