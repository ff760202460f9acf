//! Which change a plan entry needs, whatever its replica set's spec says. No I/O.

use std::sync::Arc;

use windrose_render::Facts;
use windrose_shards::{Editor, Order};

/// A change to a plan entry that follows from its cluster's state or its agent's report, and not from the rollout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Chore {
    /// The agent has cleaned up, or the cluster no longer exists.
    Forget,
    /// The ManagedCluster has been deleted, and the cluster keeps the workload.
    Abandon,
    SetReleased(bool),
    /// The cluster is being removed, and a user has chosen whether its workloads stay.
    Delete,
    /// The agent has a later generation, from before the hub was restored.
    Restamp,
}

impl Chore {
    /// `cluster` is `None` if the cluster does not exist.
    ///
    /// A release comes before a deletion, which would otherwise delete the objects. An assignment that the replica set
    /// with `set_uid` has not written is kept, since a restore may bring it back before its cluster.
    pub(super) fn of(assignment: &Order, cluster: Option<&Facts>, set_uid: Option<&str>) -> Option<Self> {
        match (assignment.deleted, cluster) {
            (Some(_), None) => Some(Self::Forget),
            (None, None) if set_uid == Some(&assignment.set_uid) => Some(Self::Abandon),
            (None, Some(facts)) if facts.is_released != assignment.released => Some(Self::SetReleased(facts.is_released)),
            (None, Some(facts)) if facts.is_leaving && (facts.is_released || facts.removes_workloads) => {
                Some(Self::Delete)
            }
            _ => None,
        }
    }

    /// Does nothing unless the entry is still at `generation`, for which the action was chosen.
    pub(super) fn apply(self, editor: &mut Editor<'_>, cluster: &Arc<str>, generation: i64) {
        match self {
            _ if editor.get(cluster).is_none_or(|entry| entry.order.generation != generation) => {}
            Self::Forget => editor.forget(cluster),
            Self::Abandon => editor.abandon(cluster),
            Self::SetReleased(released) => editor.set_released(cluster, released),
            Self::Delete => editor.delete(cluster, None),
            Self::Restamp => editor.restamp(cluster),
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

    fn chore(work: &str, cluster: Option<&str>) -> Option<Chore> {
        let deleted = work.contains("deleted").then_some(Timestamp::UNIX_EPOCH);
        let set_uid = if work.contains("restored") { "old" } else { "set" }.into();
        let assignment = Order { deleted, set_uid, released: work.contains("released"), ..Order::default() };
        let facts = cluster.map(|words| {
            let metadata = json!({
                "annotations": {RELEASED_ANNOTATION: words.contains("released").then_some("true"),
                                REMOVE_WORKLOADS_ANNOTATION: words.contains("removed").then_some("true")},
                "deletionTimestamp": words.contains("leaving").then_some(Timestamp::UNIX_EPOCH),
            });
            serde_json::from_value::<Facts>(json!({"metadata": metadata})).unwrap()
        });
        Chore::of(&assignment, facts.as_ref(), Some("set"))
    }

    #[test]
    fn a_work_follows_its_cluster_and_is_released_before_it_is_deleted() {
        for (work, cluster, expected) in [
            ("", Some(""), None),
            ("", None, Some(Chore::Abandon)),
            ("restored", None, None),
            ("", Some("leaving"), None),
            ("", Some("leaving removed"), Some(Chore::Delete)),
            ("", Some("leaving released"), Some(Chore::SetReleased(true))),
            ("released", Some("leaving released"), Some(Chore::Delete)),
            ("released", Some(""), Some(Chore::SetReleased(false))),
            ("deleted", Some("leaving"), None),
            ("deleted", None, Some(Chore::Forget)),
        ] {
            assert_eq!(chore(work, cluster), expected, "{work} on {cluster:?}");
        }
    }
}
