//! Compares an agent's report with the work's entry in the plan shard. No I/O.

use windrose_cloudevents::work::Report;

use crate::source::Stamp;

/// How a report relates to the planned generation of its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bearing {
    /// The report is about the planned generation. For a tombstone, it says what the deletion waits for.
    Current,
    /// The report confirms the tombstone: the agent has cleaned up.
    Deleted,
    /// The report is about an earlier generation.
    Outdated,
    /// The report is about a later generation, so either this replica or the plan shard is stale.
    Ahead,
}

impl Bearing {
    pub(super) fn of(report: &Report, planned: &Stamp) -> Self {
        Self::between((report.generation, report.is_deleted()), planned)
    }

    /// An agent that has cleaned up may still name the generation from before the deletion.
    fn between((generation, is_deleted): (i64, bool), planned: &Stamp) -> Self {
        match (planned.deleting, is_deleted, generation.saturating_sub(planned.version)) {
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
            (false, (7, false), Bearing::Current),
            (false, (6, false), Bearing::Outdated),
            (false, (6, true), Bearing::Outdated),
            (false, (7, true), Bearing::Ahead),
            (false, (8, false), Bearing::Ahead),
            (true, (7, true), Bearing::Deleted),
            (true, (6, true), Bearing::Deleted),
            (true, (5, true), Bearing::Outdated),
            (true, (7, false), Bearing::Current),
            (true, (6, false), Bearing::Outdated),
            (true, (9, false), Bearing::Ahead),
            (true, (i64::MIN, true), Bearing::Outdated),
        ] {
            let planned = Stamp { uid: "a".into(), version: 7, deleting };
            assert_eq!(Bearing::between(report, &planned), expected, "{deleting} {report:?}");
        }
    }
}
