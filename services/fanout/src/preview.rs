//! What a change would do to each cluster, and in which order. No I/O.

mod compare;

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use prost::Message;
use serde_json::Value;
use windrose_controller::Key;
use windrose_grpc_server::convert::count;
use windrose_proto::v1::{ClusterDiff, DiffAction, DiffRolloutResponse, Wave};

use crate::decide::{Doubt, Pass, removals};
use crate::serving::Serving;
use crate::snapshot::{Site, Snapshot, locate};

const MAX_GROUPS: usize = 100;
const MAX_BYTES: usize = 2_000_000;

pub(crate) struct Outline {
    /// The largest first.
    pub changes: Vec<Change>,
    /// All but the diffs.
    pub answer: DiffRolloutResponse,
}

/// Clusters that have the same work now, and would have the same work.
pub(crate) struct Change {
    diff: ClusterDiff,
    /// One of the works that they have, if it is needed.
    pub sample: Option<Key>,
}

/// Fails with what would keep the rollout from doing anything.
pub(crate) fn outline(snapshot: &Snapshot, now: Timestamp) -> Result<Outline, String> {
    let pass = Pass::new(snapshot, now).map_err(|doubt| match doubt {
        Doubt::Until(_) => "a placement is being scheduled; try again".to_owned(),
        Doubt::Because(finding) => finding.into_message(),
    })?;
    let mut answer = DiffRolloutResponse { revision: pass.serving.id.to_string(), ..Default::default() };
    let mut changes = BTreeMap::new();
    for site in pass.sites.iter().filter(|site| site.pacer.is_some() || site.kept.is_some()) {
        let Some(action) = action_of(site) else {
            answer.unchanged_cluster_count += 1;
            continue;
        };
        let old = site.kept.filter(|_| action != DiffAction::Fail);
        let wanted = site.pacer.map(|_| site.wanted);
        let change = changes.entry((old.map(|(_, work)| &work.content), wanted)).or_insert_with(|| {
            let failure = wanted.and_then(Result::err).unwrap_or_default().to_owned();
            let diff = ClusterDiff { action: action.into(), failure, ..ClusterDiff::default() };
            Change { diff, sample: old.map(|(key, _)| key.clone()) }
        });
        change.diff.clusters.push(site.name.to_owned());
    }
    let mut changes: Vec<_> = changes.into_values().collect();
    changes.sort_by_key(|change| std::cmp::Reverse(change.diff.clusters.len()));
    add_waves(&pass, &mut answer);
    answer.notes.extend(notes(&pass));
    Ok(Outline { changes, answer })
}

fn action_of(site: &Site<'_>) -> Option<DiffAction> {
    match (site.pacer, site.wanted, site.kept) {
        (None, ..) => Some(DiffAction::Remove),
        (_, Err(_), _) => Some(DiffAction::Fail),
        (_, _, None) => Some(DiffAction::Add),
        (_, Ok(wanted), Some((_, work))) => (*wanted != *work.content).then_some(DiffAction::Change),
    }
}

fn add_waves(pass: &Pass<'_>, answer: &mut DiffRolloutResponse) {
    let Snapshot { set, targets, .. } = pass.snapshot;
    let site = |cluster: &str| locate(&pass.sites, cluster).map(|at| &pass.sites[at]);
    for (position, (placement, strategy)) in set.placements.iter().zip(&pass.strategies).enumerate() {
        let members = targets.0[position].members.iter().map(|(name, group)| (&**name, group));
        let selected: Vec<_> = members.collect();
        // A new revision takes its turn also on a cluster whose manifests stay the same.
        let takes_turn = |cluster: &str| {
            site(cluster).is_some_and(|it| {
                it.pacer.is_some_and(|it| it.0 == position) && it.current.is_none() && it.wanted.is_ok()
            })
        };
        match windrose_rollout::waves(strategy, &selected, takes_turn) {
            Err(why) => answer.notes.push(format!("placement {} is blocked: {why}", placement.name)),
            Ok(waves) => answer.waves.extend(waves.into_iter().zip(1..).map(|(wave, number)| Wave {
                placement: placement.name.clone(),
                number,
                gates: wave.gates,
                clusters: wave.clusters.into_iter().map(str::to_owned).collect(),
            })),
        }
    }
}

fn notes(pass: &Pass<'_>) -> impl Iterator<Item = String> {
    let set = &pass.snapshot.set;
    let dependencies = format!("each cluster must first run {}", set.depends_on.join(" and "));
    [
        set.paused.then(|| "the rollout is paused".to_owned()),
        set.intent()
            .is_aborted(&set.status)
            .then(|| "this revision is aborted until it is resumed".to_owned()),
        (!set.depends_on.is_empty()).then_some(dependencies),
        removals(pass).block.map(|block| block.message),
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn spec_of(serving: &Serving, cluster: &str) -> Result<Value, String> {
    serde_json::from_str(serving.spec(cluster)?.get()).map_err(|error| error.to_string())
}

impl Change {
    /// `old` is the spec of the sample.
    pub(crate) fn describe(self, serving: &Serving, old: &Value) -> ClusterDiff {
        let new = match (self.diff.action(), self.diff.clusters.first()) {
            (DiffAction::Add | DiffAction::Change, Some(cluster)) => {
                spec_of(serving, cluster).unwrap_or_default()
            }
            _ => Value::Null,
        };
        ClusterDiff { objects: compare::objects(old, &new), ..self.diff }
    }
}

/// Joins the changes whose diffs are the same, within the limits of an answer.
#[derive(Default)]
pub(crate) struct Groups {
    by_diff: HashMap<Vec<u8>, ClusterDiff>,
    bytes: usize,
    omitted: usize,
}

impl Groups {
    pub(crate) fn with(mut self, mut diff: ClusterDiff) -> Self {
        let clusters = std::mem::take(&mut diff.clusters);
        let key = diff.encode_to_vec();
        if let Some(group) = self.by_diff.get_mut(&key) {
            group.clusters.extend(clusters);
        } else if self.by_diff.len() < MAX_GROUPS && self.bytes + key.len() <= MAX_BYTES {
            self.bytes += key.len();
            self.by_diff.insert(key, ClusterDiff { clusters, ..diff });
        } else {
            self.omitted += clusters.len();
        }
        self
    }

    pub(crate) fn complete(self, answer: DiffRolloutResponse) -> DiffRolloutResponse {
        let mut diffs: Vec<_> = self.by_diff.into_values().collect();
        diffs.iter_mut().for_each(|diff| diff.clusters.sort());
        diffs.sort_by(|a, b| {
            b.clusters.len().cmp(&a.clusters.len()).then_with(|| a.clusters.cmp(&b.clusters))
        });
        DiffRolloutResponse { diffs, omitted_cluster_count: count(self.omitted), ..answer }
    }
}
