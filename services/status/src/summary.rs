//! The part of a replica set's status that this service owns. No I/O.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use windrose_api::condition::Condition;
use windrose_api::work::{MANIFESTWORK_APPLIED, PlacementSummary, ReplicaSetStatus, ReplicaSetSummary};
use windrose_controller::Key;
use windrose_hub_cache::{CachedReplicaSet, CachedWork, Targets};

use crate::cache::WorkEntry;
use crate::counts::WorkCounts;

/// The replica set's status with the counts and `ManifestworkApplied` brought up to date.
///
/// `work_counts` includes duplicates and the works of clusters that are no longer selected. So success also needs
/// `works` to have an available work on each selected cluster.
pub(crate) fn summarize<'a>(
    replica_set: &CachedReplicaSet,
    targets: &Targets,
    work_counts: &WorkCounts,
    works: impl Iterator<Item = (&'a Key, &'a Arc<WorkEntry>)>,
    now: Timestamp,
) -> ReplicaSetStatus {
    let mut status = ReplicaSetStatus { placement_summary: Vec::new(), ..replica_set.status.clone() };
    let mut overall = ReplicaSetSummary::default();
    for (position, (placement, selection)) in replica_set.placements.iter().zip(&targets.0).enumerate() {
        let desired_total = targets.count_clusters_of(position).try_into().unwrap_or(i64::MAX);
        let summary =
            ReplicaSetSummary { desired_total, ..work_counts.of(&replica_set.revision_id, &placement.label) };
        let groups = selection.group_count;
        status.placement_summary.push(PlacementSummary {
            name: placement.name.clone(),
            available_decision_groups: format!(
                "{groups} ({} / {desired_total} clusters applied)",
                summary.total
            ),
            summary,
        });
        overall = sum(overall, summary);
    }
    status.summary = Some(overall);
    let covers_selection = || {
        let is_available = |work: &CachedWork| {
            work.revision == replica_set.revision_id && work.flags.available && !work.terminating
        };
        let served: HashSet<_> = works
            .filter(|(_, entry)| is_available(&entry.report.work))
            .map(|(key, _)| &key.namespace)
            .collect();
        targets
            .0
            .iter()
            .flat_map(|selection| selection.members.keys())
            .all(|cluster| served.contains(cluster))
    };
    let unexpected = |why| Condition::new(MANIFESTWORK_APPLIED, false, "NotAsExpected", why);
    let condition = match replica_set.unrendered_clusters() {
        _ if replica_set.abort_target_revision().is_some() => unexpected("the rollout is aborted"),
        [_, ..] => unexpected("some clusters can get no work"),
        [] => applied_condition(overall, covers_selection),
    };
    status.conditions.set(condition.observed(replica_set.generation), now);
    status
}

fn sum(a: ReplicaSetSummary, b: ReplicaSetSummary) -> ReplicaSetSummary {
    ReplicaSetSummary {
        desired_total: a.desired_total + b.desired_total,
        total: a.total + b.total,
        updated: a.updated + b.updated,
        applied: a.applied + b.applied,
        available: a.available + b.available,
        progressing: a.progressing + b.progressing,
        degraded: a.degraded + b.degraded,
    }
}

fn applied_condition(counts: ReplicaSetSummary, covers_selection: impl FnOnce() -> bool) -> Condition {
    let ReplicaSetSummary { desired_total, total, updated, applied, available, progressing, degraded } =
        counts;
    let (reason, message) = if desired_total == 0 {
        ("PlacementDecisionEmpty", "no cluster is selected")
    } else if degraded > 0 || applied < updated {
        ("NotAsExpected", "some works are degraded or could not be applied")
    } else if progressing > 0 || updated < total || total < desired_total {
        ("Processing", "some works are still progressing")
    } else if available < total {
        ("NotAsExpected", "some works are not available")
    } else if !covers_selection() {
        ("Processing", "some works are still progressing")
    } else {
        ("AsExpected", "every work is available")
    };
    Condition::new(MANIFESTWORK_APPLIED, reason == "AsExpected", reason, message)
}

#[cfg(test)]
mod tests {
    use crate::testing::{AVAILABLE, DEGRADED, PROGRESSING, REFUSED, SILENT, TestHub};

    #[test]
    fn the_condition_follows_the_worst_work() {
        for (reports, reason) in [
            (&[AVAILABLE, AVAILABLE][..], "AsExpected"),
            (&[AVAILABLE], "Processing"),
            (&[AVAILABLE, SILENT], "Processing"),
            (&[AVAILABLE, PROGRESSING], "Processing"),
            (&[PROGRESSING, DEGRADED], "NotAsExpected"),
            (&[AVAILABLE, REFUSED], "NotAsExpected"),
            (&[AVAILABLE, "Applied=True Available=False"], "NotAsExpected"),
        ] {
            let mut hub = TestHub::selecting(&["a", "b"]);
            ["a", "b"].iter().zip(reports).for_each(|(cluster, report)| hub.report(cluster, report));
            assert_eq!(hub.summary().conditions[0].reason, reason, "{reports:?}");
        }
        assert_eq!(TestHub::selecting(&[]).summary().conditions[0].reason, "PlacementDecisionEmpty");
    }

    #[test]
    fn the_work_of_a_cluster_that_has_left_stands_in_for_no_other() {
        for (selected, reason) in [(&["new"][..], "Processing"), (&[], "PlacementDecisionEmpty")] {
            let mut hub = TestHub::selecting(selected);
            hub.report("left", AVAILABLE);
            assert_eq!(hub.summary().conditions[0].reason, reason);
        }
    }

    #[test]
    fn only_works_with_the_current_template_count() {
        let mut hub = TestHub::selecting(&["a", "b", "c"]);
        hub.report("a", AVAILABLE);
        hub.report("b", AVAILABLE);
        hub.change_template();
        hub.report("a", PROGRESSING);
        let status = hub.summary();
        let counts = status.summary.unwrap();
        assert_eq!((counts.desired_total, counts.total, counts.updated, counts.progressing), (3, 1, 1, 1));
        assert_eq!(status.placement_summary[0].available_decision_groups, "1 (1 / 3 clusters applied)");
    }

    #[test]
    fn each_condition_is_counted_but_not_on_a_work_that_is_being_deleted() {
        let clusters = ["a", "b", "c", "d", "e", "f"];
        let mut hub = TestHub::selecting(&clusters);
        for (cluster, report) in clusters.iter().zip([AVAILABLE, PROGRESSING, DEGRADED, REFUSED, SILENT]) {
            hub.report(cluster, report);
        }
        let status = hub.summary();
        let expected = serde_json::json!({"desiredTotal": 6, "total": 5, "updated": 4, "applied": 3,
                                          "available": 3, "progressing": 2, "degraded": 1});
        assert_eq!(serde_json::json!(status.summary), expected);
        assert_eq!(status.placement_summary[0].name, "all");

        let mut work_counts = super::WorkCounts::default();
        for (_, entry) in hub.cache.works.of_replica_set(&hub.key) {
            work_counts.add(&super::CachedWork { terminating: true, ..entry.report.work.clone() });
        }
        assert_eq!(work_counts, super::WorkCounts::default());
    }

    #[test]
    fn running_counts_equal_a_recount_after_any_history() {
        let clusters = ["a", "b", "c", "d"];
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut lived = TestHub::selecting(&clusters);
            let mut last = std::collections::HashMap::new();
            for _ in 0..40 {
                let cluster = random.choice(clusters).unwrap();
                match random.choice([AVAILABLE, PROGRESSING, DEGRADED, REFUSED, SILENT, "gone"]).unwrap() {
                    "gone" => (lived.remove(cluster), last.remove(cluster)),
                    report => (lived.report(cluster, report), last.insert(cluster, report)),
                };
            }
            let mut fresh = TestHub::selecting(&clusters);
            last.iter().for_each(|(cluster, report)| fresh.report(cluster, report));
            assert_eq!(lived.summary(), fresh.summary(), "seed {seed}");
        }
    }
}
