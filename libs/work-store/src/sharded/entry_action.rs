//! Which change a plan entry needs, whatever its replica set's spec says. No I/O.

use std::sync::Arc;

use windrose_render::ClusterFacts;
use windrose_shards::{PlanEditor, WorkAssignment};

/// A change to a plan entry that follows from its cluster's state or its agent's report, and not from the rollout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum EntryAction {
    /// The agent has cleaned up, or the cluster no longer exists.
    RemoveTombstone,
    /// The ManagedCluster has been deleted, and the cluster keeps the workload.
    RemoveEntry,
    SetReleased(bool),
    /// The cluster is being removed, and a user has chosen whether its workloads stay.
    Delete,
    /// The agent has a later generation, from before the hub was restored.
    BumpGeneration,
}

impl EntryAction {
    /// `cluster` is `None` if the cluster does not exist.
    ///
    /// A release comes before a deletion, which would otherwise delete the objects. An assignment that the replica set
    /// with `set_uid` has not written is kept, since a restore may bring it back before its cluster.
    pub(super) fn of(
        assignment: &WorkAssignment,
        cluster: Option<&ClusterFacts>,
        set_uid: Option<&str>,
    ) -> Option<Self> {
        match (assignment.deleted, cluster) {
            (Some(_), None) => Some(Self::RemoveTombstone),
            (None, None) if set_uid == Some(&assignment.set_uid) => Some(Self::RemoveEntry),
            (None, Some(facts)) if facts.is_released != assignment.released => {
                Some(Self::SetReleased(facts.is_released))
            }
            (None, Some(facts)) if facts.terminating && (facts.is_released || facts.removes_workloads) => {
                Some(Self::Delete)
            }
            _ => None,
        }
    }

    /// Does nothing unless the entry is still at `generation`, for which the action was chosen.
    pub(super) fn apply(self, editor: &mut PlanEditor<'_>, cluster: &Arc<str>, generation: i64) {
        match self {
            _ if editor.get(cluster).is_none_or(|entry| entry.assignment.generation != generation) => {}
            Self::RemoveTombstone => editor.remove_tombstone(cluster),
            Self::RemoveEntry => editor.remove_entry(cluster),
            Self::SetReleased(released) => editor.set_released(cluster, released),
            Self::Delete => editor.delete(cluster, None),
            Self::BumpGeneration => editor.bump_generation(cluster),
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use serde_json::json;
    use windrose_api::cluster::REMOVE_WORKLOADS_ANNOTATION;
    use windrose_hub_cache::ownership::RELEASED_ANNOTATION;

    use super::*;

    fn action(work: &str, cluster: Option<&str>) -> Option<EntryAction> {
        let deleted = work.contains("deleted").then_some(Timestamp::UNIX_EPOCH);
        let set_uid = if work.contains("restored") { "old" } else { "set" }.into();
        let assignment = WorkAssignment {
            deleted,
            set_uid,
            released: work.contains("released"),
            ..WorkAssignment::default()
        };
        let facts = cluster.map(|words| {
            let metadata = json!({
                "annotations": {RELEASED_ANNOTATION: words.contains("released").then_some("true"),
                                REMOVE_WORKLOADS_ANNOTATION: words.contains("removed").then_some("true")},
                "deletionTimestamp": words.contains("leaving").then_some(Timestamp::UNIX_EPOCH),
            });
            serde_json::from_value::<ClusterFacts>(json!({"metadata": metadata})).unwrap()
        });
        EntryAction::of(&assignment, facts.as_ref(), Some("set"))
    }

    #[test]
    fn a_work_follows_its_cluster_and_is_released_before_it_is_deleted() {
        for (work, cluster, expected) in [
            ("", Some(""), None),
            ("", None, Some(EntryAction::RemoveEntry)),
            ("restored", None, None),
            ("", Some("leaving"), None),
            ("", Some("leaving removed"), Some(EntryAction::Delete)),
            ("", Some("leaving released"), Some(EntryAction::SetReleased(true))),
            ("released", Some("leaving released"), Some(EntryAction::Delete)),
            ("released", Some(""), Some(EntryAction::SetReleased(false))),
            ("deleted", Some("leaving"), None),
            ("deleted", None, Some(EntryAction::RemoveTombstone)),
        ] {
            assert_eq!(action(work, cluster), expected, "{work} on {cluster:?}");
        }
    }
}
