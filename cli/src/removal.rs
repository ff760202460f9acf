//! Prints what a change takes off which clusters, and what stays.

use serde_json::{Value, json};
use windrose_api::message::truncated_list;
use windrose_proto::v1::{ClusterList, ObjectFate, ObjectGroup, Removal};

use crate::output::{self, counted};

const NAMED_CLUSTERS: usize = 10;
const NAMED_OBJECTS: usize = 20;
/// Only each cluster's agent knows which objects this note applies to.
const ADOPTED_NOTE: &str =
    "  an object also stays if another app uses it, or if it was there first and not taken over";

/// Prints to standard error which clusters lose all of `subject`, such as `app default/shop`.
pub(crate) fn print_cluster_removal(subject: &str, removal: &Removal) {
    cluster_removal_lines(subject, removal).iter().for_each(output::note);
}

/// Prints to standard error which objects are pruned from `subject`, on the clusters that keep it.
pub(crate) fn print_pruning(subject: &str, removal: &Removal) {
    if let Some(clusters) = format_clusters(removal.clusters.as_ref()) {
        output::note(format!("objects leave {subject} on {clusters}"));
        details(removal).iter().for_each(output::note);
    }
}

fn cluster_removal_lines(subject: &str, removal: &Removal) -> Vec<String> {
    let Some(clusters) = format_clusters(removal.clusters.as_ref()) else { return Vec::new() };
    let mut lines = vec![format!("{subject} leaves {clusters}")];
    lines.extend(details(removal));
    lines.extend(
        format_clusters(removal.remaining.as_ref()).map(|clusters| format!("  remains on {clusters}")),
    );
    if let Some(clusters) = format_clusters(removal.blocked.as_ref()) {
        lines.push(format!("  the hub blocks this on {clusters}; {}", removal.block_message));
    }
    lines
}

fn details(removal: &Removal) -> Vec<String> {
    let mut lines: Vec<_> = removal.objects.iter().map(format_group).collect();
    if removal.objects.iter().any(|group| group.fate() != ObjectFate::Kept) {
        if !removal.unlisted_message.is_empty() {
            lines.push(format!("  and likewise the {}", removal.unlisted_message));
        }
        lines.push(ADOPTED_NOTE.to_owned());
    }
    let is_left_to_agent = |group: &ObjectGroup| {
        group.fate() != ObjectFate::Deleted && !matches!(group.reason.as_str(), "orphaned" | "read-only")
    };
    if let Some(clusters) = format_clusters(removal.unprotected.as_ref())
        && removal.objects.iter().any(is_left_to_agent)
    {
        lines.push(format!("  warning: an agent that does not keep data deletes all of these on {clusters}"));
    }
    lines
}

fn format_group(group: &ObjectGroup) -> String {
    let fate = match group.fate() {
        ObjectFate::Deleted | ObjectFate::Unspecified => "deleted",
        ObjectFate::DeletedIfEmpty => "deleted if nothing else lives in it",
        ObjectFate::Kept => "kept",
    };
    let reason = if group.reason.is_empty() { String::new() } else { format!(" ({})", group.reason) };
    let objects = truncated_list(
        group.objects.iter().map(output::object),
        NAMED_OBJECTS,
        usize::try_from(group.count).unwrap_or(0),
    );
    format!("  {fate}{reason}: {objects}")
}

/// Like `2 clusters: a, b`. `None` for none.
fn format_clusters(clusters: Option<&ClusterList>) -> Option<String> {
    let ClusterList { count, names } = clusters.filter(|clusters| clusters.count > 0)?;
    Some(format!(
        "{}: {}",
        counted(count, "cluster"),
        truncated_list(names, NAMED_CLUSTERS, usize::try_from(*count).unwrap_or(0))
    ))
}

/// Merges the removals of an app's parts, which all run on the same clusters.
pub(crate) fn merge(parts: impl IntoIterator<Item = Removal>) -> Option<Removal> {
    parts.into_iter().reduce(|mut merged, part| {
        for group in part.objects {
            match merged
                .objects
                .iter_mut()
                .find(|ours| ours.fate == group.fate && ours.reason == group.reason)
            {
                Some(ours) => {
                    ours.count += group.count;
                    ours.objects.extend(group.objects);
                }
                None => merged.objects.push(group),
            }
        }
        let longer = |ours: Option<ClusterList>, theirs| {
            [ours, theirs].into_iter().flatten().max_by_key(|clusters: &ClusterList| clusters.count)
        };
        Removal {
            clusters: longer(merged.clusters.take(), part.clusters),
            unlisted_message: std::mem::take(&mut merged.unlisted_message).max(part.unlisted_message),
            unprotected: longer(merged.unprotected.take(), part.unprotected),
            ..merged
        }
    })
}

pub(crate) fn to_json(removal: &Removal) -> Value {
    let clusters = |list: &Option<ClusterList>| {
        let ClusterList { count, names } = list.clone().unwrap_or_default();
        json!({"count": count, "names": names})
    };
    let group = |group: &ObjectGroup| {
        let names: Vec<_> = group.objects.iter().map(output::object).collect();
        json!({"fate": format!("{:?}", group.fate()), "reason": group.reason, "count": group.count, "names": names})
    };
    json!({
        "clusters": clusters(&removal.clusters),
        "remaining": clusters(&removal.remaining),
        "blocked": clusters(&removal.blocked),
        "unprotected": clusters(&removal.unprotected),
        "objects": removal.objects.iter().map(group).collect::<Vec<_>>(),
    })
}

#[cfg(test)]
mod tests {
    use windrose_proto::v1::ObjectName;

    use super::*;

    fn clusters(count: i32) -> Option<ClusterList> {
        Some(ClusterList { count, names: (1..=count.min(100)).map(|number| format!("c{number}")).collect() })
    }

    fn group(fate: ObjectFate, reason: &str, kind: &str) -> ObjectGroup {
        let object = ObjectName { kind: kind.into(), name: "a".into(), ..ObjectName::default() };
        ObjectGroup { fate: fate.into(), reason: reason.into(), count: 1, objects: vec![object] }
    }

    #[test]
    fn the_parts_of_an_app_on_a_large_fleet_take_a_few_lines() {
        let part = |objects| Removal {
            clusters: clusters(5000),
            remaining: clusters(1),
            unprotected: clusters(2),
            objects,
            ..Removal::default()
        };
        let merged = merge([
            part(vec![group(ObjectFate::Deleted, "", "Deployment")]),
            part(vec![
                group(ObjectFate::Deleted, "", "Secret"),
                group(ObjectFate::Kept, "holds data", "Claim"),
            ]),
        ]);
        assert_eq!(
            cluster_removal_lines("app shop", &merged.unwrap()),
            [
                "app shop leaves 5000 clusters: c1, c2, c3, c4, c5, c6, c7, c8, c9, c10 and 4990 more",
                "  deleted: Deployment a, Secret a",
                "  kept (holds data): Claim a",
                ADOPTED_NOTE,
                "  warning: an agent that does not keep data deletes all of these on 2 clusters: c1, c2",
                "  remains on 1 cluster: c1",
            ]
        );
    }
}
