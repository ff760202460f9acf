//! How long to distrust PlacementDecisions that have just changed. A scheduler writes them one at a time, so a reader
//! may see half of a change.

use jiff::{SignedDuration, Timestamp};
use windrose_hub_cache::{DecisionConsistency, Selection};

/// How long PlacementDecisions must stay unchanged before they are trusted without the placement's hash of them, or
/// reported for not matching that hash.
pub const QUIET_PERIOD: SignedDuration = SignedDuration::from_secs(5);

/// Until when to wait, and write nothing, for decisions that do not match their placement. `None` if they match, or if
/// the mismatch has lasted and should be reported.
pub fn rewrite_deadline(selection: &Selection, now: Timestamp) -> Option<Timestamp> {
    quiet_period_end(selection, now).filter(|_| selection.consistency == DecisionConsistency::Pending)
}

/// Until when no removal may rest on decisions that no hash verifies.
pub(crate) fn unverified_until(selection: &Selection, now: Timestamp) -> Option<Timestamp> {
    quiet_period_end(selection, now).filter(|_| selection.consistency == DecisionConsistency::Unverified)
}

fn quiet_period_end(selection: &Selection, now: Timestamp) -> Option<Timestamp> {
    Some(selection.changed + QUIET_PERIOD).filter(|&end| end > now)
}
