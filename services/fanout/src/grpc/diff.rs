//! What a change would do to each cluster, and in which order. No I/O.

pub(super) mod compare;

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use prost::Message;
use serde_json::Value;
use windrose_controller::Key;
use windrose_grpc_server::convert::count;
use windrose_proto::v1::{ClusterDiff, DiffAction, DiffRolloutResponse, Wave};
use windrose_render::RenderedRevision;

use crate::decide::snapshot::{Snapshot, TargetCluster, position_of};
use crate::decide::{CannotPlan, Planner, removals};

const MAX_GROUPS: usize = 100;
const MAX_BYTES: usize = 2_000_000;

/// A preview without its field-by-field diffs, which need the old works to be read.
pub(crate) struct DiffOutline {
    /// Sorted by the number of clusters, the largest first.
    pub changes: Vec<ClusterChange>,
    /// The response, without its diffs.
    pub response: DiffRolloutResponse,
}

/// Clusters that have the same work now, and would have the same work.
pub(crate) struct ClusterChange {
    diff: ClusterDiff,
    /// One of the clusters' current works, if the diff needs one.
    pub sample: Option<Key>,
}

/// Fails with the reason if the rollout could change no work.
pub(crate) fn outline(snapshot: &Snapshot, now: Timestamp) -> Result<DiffOutline, String> {
    let planner = Planner::new(snapshot, now).map_err(|error| match error {
        CannotPlan::Until(_) => "a placement is being scheduled; try again".to_owned(),
        CannotPlan::Because(outcome) => outcome.into_message(),
    })?;
    let mut response = DiffRolloutResponse { revision: planner.desired.id.to_string(), ..Default::default() };
    let mut changes = BTreeMap::new();
    for target in planner
        .target_clusters
        .iter()
        .filter(|target| target.selected_by.is_some() || target.current_work.is_some())
    {
        let Some(action) = action_of(target) else {
            response.unchanged_cluster_count += 1;
            continue;
        };
        let old = target.current_work.filter(|_| action != DiffAction::Fail);
        let desired_hash = target.selected_by.map(|_| target.desired_hash);
        let change =
            changes.entry((old.map(|(_, work)| &work.content_hash), desired_hash)).or_insert_with(|| {
                let failure = desired_hash.and_then(Result::err).unwrap_or_default().to_owned();
                let diff = ClusterDiff { action: action.into(), failure, ..ClusterDiff::default() };
                ClusterChange { diff, sample: old.map(|(key, _)| key.clone()) }
            });
        change.diff.clusters.push(target.name.to_owned());
    }
    let mut changes: Vec<_> = changes.into_values().collect();
    changes.sort_by_key(|change| std::cmp::Reverse(change.diff.clusters.len()));
    add_waves(&planner, &mut response);
    response.notes.extend(notes(&planner));
    Ok(DiffOutline { changes, response })
}

fn action_of(target: &TargetCluster<'_>) -> Option<DiffAction> {
    match (target.selected_by, target.desired_hash, target.current_work) {
        (None, ..) => Some(DiffAction::Remove),
        (_, Err(_), _) => Some(DiffAction::Fail),
        (_, _, None) => Some(DiffAction::Add),
        (_, Ok(desired_hash), Some((_, work))) => {
            (*desired_hash != *work.content_hash).then_some(DiffAction::Change)
        }
    }
}

fn add_waves(planner: &Planner<'_>, response: &mut DiffRolloutResponse) {
    let Snapshot { replica_set, targets, .. } = planner.snapshot;
    let find_target = |cluster: &str| {
        position_of(&planner.target_clusters, cluster).map(|index| &planner.target_clusters[index])
    };
    for (position, (placement, strategy)) in
        replica_set.placements.iter().zip(&planner.strategies).enumerate()
    {
        let members = targets.0[position].members.iter().map(|(name, group)| (&**name, group));
        let selected: Vec<_> = members.collect();
        // A new revision takes a concurrency slot even on a cluster whose manifests stay the same.
        let needs_slot = |cluster: &str| {
            find_target(cluster).is_some_and(|target| {
                target.selected_by.is_some_and(|(selected_by, _)| selected_by == position)
                    && target.up_to_date.is_none()
                    && target.desired_hash.is_ok()
            })
        };
        match windrose_rollout::waves(strategy, &selected, needs_slot) {
            Err(why) => response.notes.push(format!("placement {} is blocked: {why}", placement.name)),
            Ok(waves) => response.waves.extend(waves.into_iter().zip(1..).map(|(wave, number)| Wave {
                placement: placement.name.clone(),
                number,
                gates: wave.gates,
                clusters: wave.clusters.into_iter().map(str::to_owned).collect(),
            })),
        }
    }
}

fn notes(planner: &Planner<'_>) -> impl Iterator<Item = String> {
    let replica_set = &planner.snapshot.replica_set;
    let dependencies = format!("each cluster must first run {}", replica_set.depends_on.join(" and "));
    [
        replica_set.paused.then(|| "the rollout is paused".to_owned()),
        replica_set
            .desired_revision()
            .is_aborted(&replica_set.status)
            .then(|| "this revision is aborted until it is resumed".to_owned()),
        (!replica_set.depends_on.is_empty()).then_some(dependencies),
        removals(planner).block.map(|block| block.message),
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn spec_of(rendered: &RenderedRevision, cluster: &str) -> Result<Value, String> {
    serde_json::from_str(rendered.spec(cluster)?.get()).map_err(|error| error.to_string())
}

impl ClusterChange {
    /// The spec that the clusters would have. Null for none.
    pub(crate) fn new_spec(&self, rendered: &RenderedRevision) -> Value {
        match (self.diff.action(), self.diff.clusters.first()) {
            (DiffAction::Add | DiffAction::Change, Some(cluster)) => {
                spec_of(rendered, cluster).unwrap_or_default()
            }
            _ => Value::Null,
        }
    }

    /// Takes the JSON of the sample's spec and of the new one, each with inline manifests.
    pub(crate) fn describe(self, old: &str, new: &str) -> ClusterDiff {
        ClusterDiff { objects: compare::objects(old, new), ..self.diff }
    }
}

/// Groups the clusters whose diffs are the same, within the size limits of a response.
#[derive(Default)]
pub(crate) struct DiffGroups {
    by_diff: HashMap<Vec<u8>, ClusterDiff>,
    bytes: usize,
    omitted: usize,
    /// Clusters whose work gets another hash and the same objects, as when an override is for other clusters.
    unchanged: usize,
}

impl DiffGroups {
    pub(crate) fn with(mut self, mut diff: ClusterDiff) -> Self {
        let clusters = std::mem::take(&mut diff.clusters);
        let key = diff.encode_to_vec();
        if diff.action() == DiffAction::Change && diff.objects.is_empty() {
            self.unchanged += clusters.len();
        } else if let Some(group) = self.by_diff.get_mut(&key) {
            group.clusters.extend(clusters);
        } else if self.by_diff.len() < MAX_GROUPS && self.bytes + key.len() <= MAX_BYTES {
            self.bytes += key.len();
            self.by_diff.insert(key, ClusterDiff { clusters, ..diff });
        } else {
            self.omitted += clusters.len();
        }
        self
    }

    pub(crate) fn complete(self, response: DiffRolloutResponse) -> DiffRolloutResponse {
        let mut diffs: Vec<_> = self.by_diff.into_values().collect();
        diffs.iter_mut().for_each(|diff| diff.clusters.sort());
        diffs.sort_by(|a, b| {
            b.clusters.len().cmp(&a.clusters.len()).then_with(|| a.clusters.cmp(&b.clusters))
        });
        let unchanged_cluster_count = response.unchanged_cluster_count + count(self.unchanged);
        DiffRolloutResponse {
            diffs,
            omitted_cluster_count: count(self.omitted),
            unchanged_cluster_count,
            ..response
        }
    }
}
