//! The change that each write makes to a plan entry. It is made only if the entry is still the one that the write was
//! decided on. No I/O.

use std::sync::Arc;

use windrose_hub_cache::{CachedWork, OnDelete};
use windrose_shards::{PlanEditor, WorkAssignment};
use windrose_telemetry::TraceParent;

use crate::{AccessUpdate, DesiredState, WorkAccess, WorkChange, WorkWrite};

pub(super) fn apply(
    editor: &mut PlanEditor<'_>,
    desired: DesiredState<'_>,
    write: &WorkWrite,
    trace: Option<TraceParent>,
) {
    let cluster = &write.work.namespace;
    let trace = trace.map(|trace| trace.to_string());
    let current = editor.get(cluster).map(|entry| entry.assignment);
    let is_as_decided = match (write.change.old(), current) {
        (None, None) => true,
        (Some(old), Some(current)) => {
            (old.generation, &old.revision) == (current.generation, &current.revision)
        }
        _ => false,
    };
    match (&write.change, desired.revision_for(&write.change)) {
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
                set_uid: desired.replica_set.uid.as_str().into(),
                set_generation: desired.replica_set.generation,
                labels: desired.replica_set.work_labels(),
                grant: grant.cloned(),
                trace,
                ..WorkAssignment::default()
            };
            editor.start(cluster, assignment, rendered_work.cloned());
            if let Some((secrets, data)) = rendered.secrets(cluster) {
                editor.add_secrets(&secrets.name, data);
            }
        }
        (WorkChange::Create { .. } | WorkChange::Update { .. }, Err(_)) => {}
        (WorkChange::Relabel { placement, .. }, _) => {
            editor.relabel(cluster, placement, &desired.replica_set.uid);
        }
        (WorkChange::Delete { .. }, _) => editor.delete(cluster, trace),
    }
}

pub(super) fn set_access(editor: &mut PlanEditor<'_>, AccessUpdate { key, work, access }: &AccessUpdate) {
    if editor.get(&key.namespace).is_some_and(|entry| entry.assignment.generation == work.generation) {
        match access {
            WorkAccess::Grant(grant) => editor.set_grant(&key.namespace, grant),
            WorkAccess::SealedKey(content, sealed) => editor.set_sealed_key(&key.namespace, *content, sealed),
        }
    }
}

/// Sets the option or, if the entry has it already, deletes the work.
pub(super) fn advance_deletion(
    editor: &mut PlanEditor<'_>,
    cluster: &Arc<str>,
    work: &CachedWork,
    on_delete: OnDelete,
) {
    match editor.get(cluster).filter(|entry| entry.assignment.generation == work.generation) {
        Some(entry) if entry.assignment.on_delete == Some(on_delete) => editor.delete(cluster, None),
        Some(_) => editor.set_on_delete(cluster, on_delete),
        None => {}
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::json;
    use windrose_shards::PlanShard;

    use super::*;

    fn cached_at(generation: i64) -> CachedWork {
        let metadata = json!({"uid": "work", "resourceVersion": "1", "generation": generation,
                              "creationTimestamp": Timestamp::UNIX_EPOCH});
        serde_json::from_str(&json!({"metadata": metadata}).to_string()).unwrap()
    }

    #[test]
    fn a_work_is_deleted_only_once_the_cache_has_it_with_the_option() {
        let cluster = Arc::from("east");
        let mut plan = PlanShard::default();
        plan.edit(0, Timestamp::UNIX_EPOCH).start(&cluster, WorkAssignment::default(), None);
        // The generation that the cache has, and then the entry's generation and whether it is a tombstone.
        for (cached, expected) in [(1, (2, false)), (1, (2, false)), (2, (3, true)), (3, (3, true))] {
            let mut editor = plan.edit(0, Timestamp::UNIX_EPOCH);
            advance_deletion(&mut editor, &cluster, &cached_at(cached), OnDelete::KeepWorkloads);
            let assignment = plan.get(&cluster).unwrap().assignment;
            assert_eq!((assignment.generation, assignment.deleted.is_some()), expected, "{cached}");
            assert_eq!(assignment.on_delete, Some(OnDelete::KeepWorkloads));
        }
    }
}
