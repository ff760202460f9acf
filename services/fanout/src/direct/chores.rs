//! What a planned work needs, whatever its replica set says. No I/O.

use std::sync::Arc;

use windrose_plan::{Editor, Order};
use windrose_tailor::Facts;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Chore {
    /// Its agent has cleaned up, or nobody is left to.
    Forget,
    SetReleased(bool),
    /// Its cluster is being removed.
    Delete,
    /// Its agent has a later generation, from before the hub was restored.
    Restamp,
}

impl Chore {
    /// `cluster` is `None` for one that does not exist. A release comes before a deletion, which would
    /// otherwise take the objects.
    pub(super) fn of(order: &Order, cluster: Option<&Facts>) -> Option<Self> {
        match (order.deleted, cluster) {
            (Some(_), None) => Some(Self::Forget),
            (None, Some(it)) if it.is_released != order.released => Some(Self::SetReleased(it.is_released)),
            (None, Some(it)) if it.is_leaving => Some(Self::Delete),
            _ => None,
        }
    }

    /// `generation` is that of the order that it was chosen for.
    pub(super) fn apply(self, editor: &mut Editor<'_>, cluster: &Arc<str>, generation: i64) {
        match self {
            _ if editor.get(cluster).is_none_or(|it| it.order.generation != generation) => {}
            Self::Forget => editor.forget(cluster),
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
    use windrose_fleet::ownership::RELEASED_ANNOTATION;

    use super::*;

    fn chore(work: &str, cluster: Option<&str>) -> Option<Chore> {
        let deleted = work.contains("deleted").then_some(Timestamp::UNIX_EPOCH);
        let order = Order { deleted, released: work.contains("released"), ..Order::default() };
        let facts = cluster.map(|words| {
            let metadata = json!({
                "annotations": {RELEASED_ANNOTATION: words.contains("released").then_some("true")},
                "deletionTimestamp": words.contains("leaving").then_some(Timestamp::UNIX_EPOCH),
            });
            serde_json::from_value::<Facts>(json!({"metadata": metadata})).unwrap()
        });
        Chore::of(&order, facts.as_ref())
    }

    #[test]
    fn a_work_follows_its_cluster_and_is_released_before_it_is_deleted() {
        for (work, cluster, expected) in [
            ("", Some(""), None),
            ("", None, None),
            ("released", None, None),
            ("", Some("leaving"), Some(Chore::Delete)),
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
