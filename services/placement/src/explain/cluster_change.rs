//! Says which placements would select other clusters if one cluster changed.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use windrose_grpc_server::convert;
use windrose_proto::v1::SelectionChange;

use crate::cache::Cache;
use crate::cluster::Cluster;
use crate::policy::CelMemo;
use crate::rank::Ranking;
use crate::screen::Snapshot;
use crate::subject::{RawPlacement, Subject, file_key};

/// `None` if the placement's selection stays as it is. With CEL this can take seconds.
pub(crate) fn selection_change(
    cache: &Mutex<Cache>,
    placement: RawPlacement,
    changed: &Cluster,
    now: Timestamp,
) -> Option<SelectionChange> {
    let subject = Arc::new(Subject::new(placement, None));
    let pages = cache.lock().pages(&file_key(&subject.key));
    let mut snapshot = cache.lock().snapshot(subject.clone(), &pages, now);
    let old = snapshot.clusters.named(&changed.name)?;
    let new = Cluster { scores: old.scores.clone(), ..changed.clone() };
    let [was_candidate, is_candidate] =
        [old, &new].map(|cluster| snapshot.scope.holds(cluster).then_some(cluster));
    if subject.exemption.is_some() || !snapshot.policy().ok()?.notices(was_candidate, is_candidate) {
        return None;
    }
    let before = selection(cache, &snapshot)?;
    snapshot.clusters.set(&changed.name, Some(new));
    let after = selection(cache, &snapshot)?;
    (before != after).then(|| SelectionChange {
        placement: Some(convert::name(&subject.key)),
        removed: before.difference(&after).cloned().collect(),
        added: after.difference(&before).cloned().collect(),
    })
}

/// `None` for a misconfigured placement, which keeps its decisions.
fn selection(cache: &Mutex<Cache>, snapshot: &Snapshot) -> Option<BTreeSet<String>> {
    let screening = snapshot.screen(&mut CelMemo::default()).ok()?;
    let loads = cache.lock().loads().besides(&file_key(&snapshot.subject.key));
    let ranking = Ranking::new(snapshot.policy().ok()?, snapshot, &screening, &loads);
    Some(ranking.selected().map(|contender| contender.cluster.name.to_string()).collect())
}
