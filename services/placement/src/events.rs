//! The Events of one reconcile: at most one of each reason, however many PlacementDecisions it wrote.

use windrose_api::cluster::{PLACEMENT_MISCONFIGURED, Placement};
use windrose_api::message::truncated_list;
use windrose_controller::Events;

use crate::cached_placement::CachedPlacement;
use crate::decide::SchedulePlan;
use crate::decisions::{DecisionWrite, StoredDecisions};

const MAX_NAMED: usize = 3;

pub(crate) async fn publish_events(
    events: &Events,
    placement: &CachedPlacement,
    plan: &SchedulePlan,
    before: &StoredDecisions,
    after: &StoredDecisions,
) {
    let CachedPlacement { key, uid, status, .. } = placement;
    let misconfigured = plan.status.conditions.get(PLACEMENT_MISCONFIGURED);
    if let Some(new) = misconfigured.filter(|condition| {
        condition.is_true() && misconfigured != status.conditions.get(PLACEMENT_MISCONFIGURED)
    }) {
        events.warning::<Placement>(key, uid, &new.reason, &new.message).await;
    }
    let only_in = |left: &StoredDecisions, right: &StoredDecisions| {
        left.keys().filter(|name| !right.contains_key(*name)).cloned().collect()
    };
    let updated = plan.write_batches.iter().flatten().filter_map(|write| match write {
        DecisionWrite::Put(name, _) if before.contains_key(name) => Some(name.clone()),
        _ => None,
    });
    let changes: [(_, _, Vec<_>); 3] = [
        ("DecisionCreate", "Created", only_in(after, before)),
        ("DecisionUpdate", "Updated", updated.collect()),
        ("DecisionDelete", "Deleted", only_in(before, after)),
    ];
    for (reason, verb, names) in changes.into_iter().filter(|(.., names)| !names.is_empty()) {
        let named = truncated_list(&names, MAX_NAMED, names.len());
        events.normal::<Placement>(key, uid, reason, &format!("{verb} {named}")).await;
    }
    if let Some(scores) = &plan.score_update_note {
        events.normal::<Placement>(key, uid, "ScoreUpdate", scores).await;
    }
}
