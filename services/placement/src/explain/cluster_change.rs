//! Says which placements would select other clusters if one cluster changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use windrose_grpc_server::convert;
use windrose_proto::v1::SelectionChange;

use crate::cache::Cache;
use crate::cached_placement::{CachedPlacement, RawPlacement, cache_key};
use crate::cluster::Cluster;
use crate::filter::SchedulingSnapshot;
use crate::policy::CelCache;
use crate::rank::Ranking;

/// `None` if the placement's selection stays as it is. With CEL this can take seconds.
pub(crate) fn selection_change(
    cache: &Mutex<Cache>,
    raw: RawPlacement,
    changed: &Cluster,
    now: Timestamp,
) -> Option<SelectionChange> {
    let placement = Arc::new(CachedPlacement::new(raw, None));
    let decisions = cache.lock().decisions(&cache_key(&placement.key));
    let mut snapshot = cache.lock().snapshot(placement.clone(), &decisions, now);
    let old = snapshot.clusters.named(&changed.name)?;
    let new = Cluster { scores: old.scores.clone(), ..changed.clone() };
    let [was_candidate, is_candidate] =
        [old, &new].map(|cluster| snapshot.scope.contains(cluster).then_some(cluster));
    if placement.skip_reason.is_some() || !snapshot.policy().ok()?.is_affected_by(was_candidate, is_candidate)
    {
        return None;
    }
    let before = selection(cache, &snapshot)?;
    snapshot.clusters.set(&changed.name, Some(new));
    let after = selection(cache, &snapshot)?;
    (before != after).then(|| SelectionChange {
        placement: Some(convert::name(&placement.key)),
        removed: before.difference(&after).cloned().collect(),
        added: after.difference(&before).cloned().collect(),
    })
}

/// `None` for a misconfigured placement, which keeps its decisions.
fn selection(cache: &Mutex<Cache>, snapshot: &SchedulingSnapshot) -> Option<BTreeSet<String>> {
    let filtered = snapshot.filter(&mut CelCache::default()).ok()?;
    let loads = cache.lock().loads().excluding(&cache_key(&snapshot.placement.key));
    let ranking = Ranking::new(snapshot.policy().ok()?, snapshot, &filtered, &loads);
    Some(ranking.selected().map(|ranked_cluster| ranked_cluster.cluster.name.to_string()).collect())
}
