//! The plan shard, and the edits that can be made to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use windrose_api::work::{Grant, SealedContent, SealedKey};
use windrose_hub_cache::OnDelete;
use windrose_render::{BundleForm, RenderedWork, WorkSecrets};

use crate::grouped::Grouped;
use crate::shard::json_size;
use crate::{Shard, ShardContent, StoredShard};

/// 2025-01-01. A generation on the wire has 31 bits, so seconds from then last until 2093.
const GENERATION_EPOCH: i64 = 1_735_689_600;
/// A plan shard of this size takes no new work or revision. A ConfigMap holds 1 MiB, and the rest is reserved for
/// turning every entry into a tombstone.
const MAX_PLAN_BYTES: usize = 640 << 10;

/// What a replica set should run on each cluster of one bucket. Clusters are put in buckets by a hash of their name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PlanShard {
    /// The highest generation that this shard has assigned.
    pub(crate) highest: i64,
    pub(crate) works: Grouped<WorkAssignment, Option<Arc<RenderedWork>>>,
    /// The encrypted data of the works' `sealedSecrets`, by name. Clusters that get the same Secrets share it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) secrets: BTreeMap<Arc<str>, Arc<str>>,
}

/// The revision that a cluster should run, with the metadata that a ManifestWork would have. Clusters that were started
/// together share one assignment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkAssignment {
    /// The work's generation, which [`PlanEditor`] sets.
    pub generation: i64,
    /// The revision's id.
    pub revision: Arc<str>,
    /// The label of the placement whose strategy applies to the cluster.
    pub placement: Arc<str>,
    pub started: Timestamp,
    /// The uid of the replica set that wrote or adopted the entry.
    pub set_uid: Box<str>,
    pub set_generation: i64,
    /// The labels of the replica set.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The team's grant on the cluster, if the revision runs as the replica set's team.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Arc<Grant>>,
    /// The `traceparent` of the write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<String>,
    /// The cluster is being removed from the hub, and keeps the work's objects.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub released: bool,
    /// The replica set is being deleted with this option.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_delete: Option<OnDelete>,
    /// If set, the entry is a tombstone, which stays until the agent has cleaned up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deleted: Option<Timestamp>,
}

/// One cluster's entry in a plan shard. `rendered` is set if the revision is rendered for each cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct PlanEntry {
    pub assignment: Arc<WorkAssignment>,
    pub rendered: Option<Arc<RenderedWork>>,
    /// The encrypted data of the work's `sealedSecrets`.
    pub secrets: Option<Arc<str>>,
}

/// Edits a [`PlanShard`] for one write. Generations follow the clock where they can, so they still rise after a shard
/// has been deleted, or restored from a backup.
pub struct PlanEditor<'a> {
    plan: &'a mut PlanShard,
    generation: i64,
    now: Timestamp,
}

impl ShardContent for PlanShard {
    const KIND: &'static str = "plan";

    fn from_shard(shard: Shard) -> Option<Arc<StoredShard<Self>>> {
        if let Shard::Plan(_, stored) = shard { Some(stored) } else { None }
    }

    /// Refuses only a write that gives a cluster a new work or revision, so deletions always succeed.
    fn check_size(&self, old: &Self) -> Result<(), String> {
        let is_new = |(cluster, assignment): (&Arc<str>, &WorkAssignment)| {
            old.works.0.get(cluster).is_none_or(|(previous, _)| {
                (previous.started, &previous.revision) != (assignment.started, &assignment.revision)
            })
        };
        match self.assignments().any(is_new)
            && json_size(self) > MAX_PLAN_BYTES
            && json_size(self) > json_size(old)
        {
            true => Err(format!(
                "its plan shard would exceed {} KiB; start more clusters at a time, or divide the replica set",
                MAX_PLAN_BYTES >> 10
            )),
            false => Ok(()),
        }
    }
}

impl PlanShard {
    pub fn get(&self, cluster: &str) -> Option<PlanEntry> {
        let (assignment, rendered) = self.works.0.get(cluster).cloned()?;
        let secrets = secrets_name(rendered.as_deref()).and_then(|name| self.secrets.get(name)).cloned();
        Some(PlanEntry { assignment, rendered, secrets })
    }

    pub fn assignments(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &WorkAssignment)> {
        self.works.0.iter().map(|(cluster, (assignment, _))| (cluster, &**assignment))
    }

    /// Begins an edit. New generations are higher than `above`, which some agent is known to have seen.
    pub fn edit(&mut self, above: i64, now: Timestamp) -> PlanEditor<'_> {
        let generation = self.highest.max(above).saturating_add(1).max(generation_at(now));
        PlanEditor { plan: self, generation, now }
    }

    /// Whether the shard is empty, and a shard that is created now would assign higher generations.
    pub fn can_be_deleted(&self, now: Timestamp) -> bool {
        self.works.0.is_empty() && self.highest < generation_at(now)
    }
}

impl PlanEntry {
    /// The hash of the work's spec, before a grant or a delete option is added.
    pub fn content_hash(&self) -> &Arc<str> {
        self.rendered.as_ref().map_or(&self.assignment.revision, |rendered| &rendered.content)
    }
}

impl PlanEditor<'_> {
    pub fn get(&self, cluster: &str) -> Option<PlanEntry> {
        self.plan.get(cluster)
    }

    /// Creates or updates the cluster's work. As with a ManifestWork, the generation stays if the spec does.
    pub fn start(
        &mut self,
        cluster: &Arc<str>,
        assignment: WorkAssignment,
        rendered: Option<Arc<RenderedWork>>,
    ) {
        let content = rendered.as_ref().map_or(&assignment.revision, |rendered| &rendered.content);
        let is_active = |old: &PlanEntry| {
            !old.assignment.released && old.assignment.on_delete.is_none() && old.assignment.deleted.is_none()
        };
        let same = self.get(cluster).filter(|old| {
            old.content_hash() == content
                && old.assignment.grant == assignment.grant
                && recipients(old.rendered.as_deref()) == recipients(rendered.as_deref())
                && is_active(old)
        });
        let generation = same.map_or(self.generation, |old| old.assignment.generation);
        self.put(cluster, WorkAssignment { generation, ..assignment }, rendered);
    }

    /// Stores the data that a started work's `sealedSecrets` name.
    pub fn add_secrets(&mut self, name: &Arc<str>, data: &Arc<str>) {
        self.plan.secrets.insert(name.clone(), data.clone());
    }

    pub fn relabel(&mut self, cluster: &Arc<str>, placement: &Arc<str>, set_uid: &str) {
        self.update(cluster, |assignment| {
            assignment.placement = placement.clone();
            assignment.set_uid = set_uid.into();
        });
    }

    pub fn set_released(&mut self, cluster: &Arc<str>, released: bool) {
        let generation = self.generation;
        self.update(cluster, |assignment| {
            assignment.generation = generation;
            assignment.released = released;
        });
    }

    pub fn set_grant(&mut self, cluster: &Arc<str>, grant: &Arc<Grant>) {
        let generation = self.generation;
        self.update(cluster, |assignment| {
            assignment.generation = generation;
            assignment.grant = Some(grant.clone());
        });
    }

    /// Does nothing unless the cluster's work has a sealed key for that `content`.
    pub fn set_sealed_key(&mut self, cluster: &Arc<str>, content: SealedContent, key: &SealedKey) {
        let live = self.get(cluster).filter(|entry| entry.assignment.deleted.is_none());
        let Some(PlanEntry { assignment, rendered: Some(rendered), .. }) = live else { return };
        let mut rendered = Arc::unwrap_or_clone(rendered);
        match (content, &mut rendered.bundle, &mut rendered.secrets) {
            (SealedContent::Bundle, Some(BundleForm::Sealed(old)), _)
            | (SealedContent::Secrets, _, Some(WorkSecrets { sealed_key: old, .. })) => old.clone_from(key),
            _ => return,
        }
        let assignment = WorkAssignment { generation: self.generation, ..Arc::unwrap_or_clone(assignment) };
        self.put(cluster, assignment, Some(rendered.into()));
    }

    pub fn set_on_delete(&mut self, cluster: &Arc<str>, on_delete: OnDelete) {
        let generation = self.generation;
        self.update(cluster, |assignment| {
            assignment.generation = generation;
            assignment.on_delete = Some(on_delete);
        });
    }

    /// Turns the entry into a tombstone. As with a ManifestWork, this raises the generation by exactly one.
    pub fn delete(&mut self, cluster: &Arc<str>, trace: Option<String>) {
        let now = self.now;
        self.update(cluster, |assignment| {
            assignment.generation = assignment.generation.saturating_add(1);
            assignment.deleted = Some(now);
            assignment.trace = trace;
        });
    }

    /// Gives a work or a tombstone a generation that its agent has not seen.
    pub fn bump_generation(&mut self, cluster: &Arc<str>) {
        if let Some(PlanEntry { assignment, rendered, .. }) = self.get(cluster) {
            self.put(
                cluster,
                WorkAssignment { generation: self.generation, ..Arc::unwrap_or_clone(assignment) },
                rendered,
            );
        }
    }

    /// Does nothing if the entry is not a tombstone.
    pub fn remove_tombstone(&mut self, cluster: &str) {
        if self.get(cluster).is_some_and(|entry| entry.assignment.deleted.is_some()) {
            self.remove_entry(cluster);
        }
    }

    /// Drops the entry of a cluster that no longer exists. With no tombstone, nothing tells its agent to delete.
    pub fn remove_entry(&mut self, cluster: &str) {
        let old = self.plan.works.0.remove(cluster);
        self.drop_unused_secrets(old.and_then(|(_, work)| work).as_deref());
    }

    /// Changes the cluster's assignment, unless the entry is a tombstone.
    fn update(&mut self, cluster: &Arc<str>, change: impl FnOnce(&mut WorkAssignment)) {
        if let Some(PlanEntry { assignment, rendered, .. }) =
            self.get(cluster).filter(|entry| entry.assignment.deleted.is_none())
        {
            let mut assignment = Arc::unwrap_or_clone(assignment);
            change(&mut assignment);
            self.put(cluster, assignment, rendered);
        }
    }

    fn put(&mut self, cluster: &Arc<str>, assignment: WorkAssignment, rendered: Option<Arc<RenderedWork>>) {
        self.plan.highest = self.plan.highest.max(assignment.generation);
        let old = self.plan.works.0.insert(cluster.clone(), (Arc::new(assignment), rendered));
        self.drop_unused_secrets(old.and_then(|(_, work)| work).as_deref());
    }

    /// Drops the encrypted Secrets of a work that has left the plan, unless another has them.
    fn drop_unused_secrets(&mut self, old: Option<&RenderedWork>) {
        if let Some(name) = secrets_name(old)
            && self.plan.works.0.values().all(|(_, work)| secrets_name(work.as_deref()) != Some(name))
        {
            self.plan.secrets.remove(name);
        }
    }
}

fn secrets_name(work: Option<&RenderedWork>) -> Option<&str> {
    Some(&work?.secrets.as_ref()?.name)
}

/// The public keys that the work's bundle and its Secrets are sealed to.
fn recipients(work: Option<&RenderedWork>) -> Option<[Option<&str>; 2]> {
    let keys = [work?.sealed_key(), work?.secrets.as_ref().map(|secrets| &secrets.sealed_key)];
    Some(keys.map(|key| Some(key?.recipient.as_str())))
}

fn generation_at(now: Timestamp) -> i64 {
    now.as_second() - GENERATION_EPOCH
}
