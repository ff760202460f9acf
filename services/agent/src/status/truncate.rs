//! Keeps a status small enough to store. A work's object may take 1.5 MiB, and its spec needs a share of that.

use windrose_api::work::{APPLIED, AVAILABLE, COMPLETE, DEGRADED, ManifestStatus, PROGRESSING};

use super::CONTESTED;

const MAX_MANIFEST_STATUS_BYTES: usize = 512 << 10;

/// Drops the least important entries until the rest fit. Their order stays.
pub(super) fn truncate_to_limit(manifests: &mut Vec<ManifestStatus>) {
    let size = |status: &ManifestStatus| serde_json::to_vec(status).map_or(0, |json| json.len() + 1);
    let mut by_priority: Vec<_> =
        manifests.iter().enumerate().map(|(index, status)| (priority(status), index, size(status))).collect();
    by_priority.sort_unstable();
    let mut is_kept = vec![false; manifests.len()];
    let mut room = MAX_MANIFEST_STATUS_BYTES;
    for (_, index, size) in by_priority {
        if let Some(left) = room.checked_sub(size) {
            room = left;
            is_kept[index] = true;
        }
    }
    let mut is_kept = is_kept.into_iter();
    manifests.retain(|_| is_kept.next().unwrap_or_default());
}

/// Entries with a lower number are kept first.
fn priority(status: &ManifestStatus) -> u8 {
    let conditions = &status.conditions;
    let is_false = |name| conditions.get(name).is_some_and(|condition| condition.is_false());
    // Without its `Complete`, a manifest that has removed itself would run again.
    if is_false(APPLIED) || conditions.is_true(DEGRADED) || conditions.is_true(COMPLETE) {
        0
    } else if conditions.is_true(PROGRESSING) || conditions.is_true(CONTESTED) {
        1
    } else if !status.status_feedback.is_empty() {
        2
    } else if !conditions.is_true(APPLIED) || !conditions.is_true(AVAILABLE) {
        3
    } else {
        4
    }
}
