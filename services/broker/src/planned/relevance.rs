//! Compares an agent's report with the work's entry in the plan shard. No I/O.

use windrose_cloudevents::work::StatusReport;

use crate::source::ObjectVersion;

/// How a report relates to the planned generation of its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ReportRelevance {
    /// The report is about the planned generation. For a tombstone, it says what the deletion waits for.
    Current,
    /// The report confirms the tombstone: the agent has cleaned up.
    Deleted,
    /// The report is about an earlier generation.
    Outdated,
    /// The report is about a later generation, so either this replica or the plan shard is stale.
    Ahead,
}

impl ReportRelevance {
    pub(super) fn of(report: &StatusReport, planned: &ObjectVersion) -> Self {
        Self::between((report.generation, report.is_deleted()), planned)
    }

    /// An agent that has cleaned up may still name the generation from before the deletion.
    fn between((generation, is_deleted): (i64, bool), planned: &ObjectVersion) -> Self {
        match (planned.deleting, is_deleted, generation.saturating_sub(planned.number)) {
            (true, true, -1..) => Self::Deleted,
            (_, false, 0) => Self::Current,
            (_, _, 1..) | (false, true, 0) => Self::Ahead,
            _ => Self::Outdated,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_report_on_this_life_of_the_work_counts() {
        for (deleting, report, expected) in [
            (false, (7, false), ReportRelevance::Current),
            (false, (6, false), ReportRelevance::Outdated),
            (false, (6, true), ReportRelevance::Outdated),
            (false, (7, true), ReportRelevance::Ahead),
            (false, (8, false), ReportRelevance::Ahead),
            (true, (7, true), ReportRelevance::Deleted),
            (true, (6, true), ReportRelevance::Deleted),
            (true, (5, true), ReportRelevance::Outdated),
            (true, (7, false), ReportRelevance::Current),
            (true, (6, false), ReportRelevance::Outdated),
            (true, (9, false), ReportRelevance::Ahead),
            (true, (i64::MIN, true), ReportRelevance::Outdated),
        ] {
            let planned = ObjectVersion { uid: "a".into(), number: 7, deleting };
            assert_eq!(ReportRelevance::between(report, &planned), expected, "{deleting} {report:?}");
        }
    }
}
