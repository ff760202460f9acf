//! An in-memory index of shards, which also tells which clusters each change affects.

use std::collections::{BTreeMap, HashMap};
use std::mem::discriminant;
use std::sync::Arc;

use windrose_controller::{Key, WatchEvent};

use crate::{
    PlanShard, PlannedWork, RevisionTemplate, Shard, StatusShard, StoredShard, UnreadableShard, bucket_of,
    work_name,
};

/// The shards that a watch or a list has returned, by replica set.
#[derive(Debug, Default)]
pub struct ShardIndex {
    replica_sets: BTreeMap<Key, RolloutShards>,
    /// By object name, since the watch event for a deletion carries only the name.
    by_name: HashMap<Arc<str>, Shard>,
}

/// The shards and revision Secrets of one replica set, which itself may have been deleted.
#[derive(Clone, Debug)]
pub struct RolloutShards {
    replica_set: Key,
    work_name: Arc<str>,
    /// By bucket.
    pub plans: BTreeMap<u8, Arc<StoredShard<PlanShard>>>,
    pub statuses: BTreeMap<u8, Arc<StoredShard<StatusShard>>>,
    /// By id.
    pub revisions: BTreeMap<Arc<str>, Arc<StoredShard<RevisionTemplate>>>,
    /// By object name. An unreadable shard is in none of the other maps.
    unreadable: BTreeMap<Arc<str>, Arc<UnreadableShard>>,
}

/// The replica set and the clusters that one watch event has affected.
#[derive(Debug)]
pub struct IndexChange {
    pub replica_set: Key,
    pub clusters: Vec<Arc<str>>,
    /// The shard's bucket, if it is a status shard.
    status_bucket: Option<u8>,
}

impl IndexChange {
    /// Whether the clusters' reports have changed, as opposed to what they should run.
    pub fn is_status(&self) -> bool {
        self.status_bucket.is_some()
    }
}

impl ShardIndex {
    pub fn update(&mut self, change: WatchEvent<Shard>) -> Option<IndexChange> {
        let (old, new) = match change {
            WatchEvent::Seen(key, shard) => (self.by_name.insert(key.name, shard.clone()), Some(shard)),
            WatchEvent::Gone(key) => (self.by_name.remove(&key.name), None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        let replica_set = new.as_ref().or(old.as_ref())?.replica_set().clone();
        let status_bucket = old.iter().chain(&new).find_map(|shard| match shard {
            Shard::Status(shard_key, _) => Some(shard_key.bucket),
            _ => None,
        });
        let shards = self.replica_sets.entry(replica_set.clone()).or_insert_with_key(RolloutShards::new);
        let replaced =
            old.filter(|old| new.as_ref().is_none_or(|new| discriminant(new) != discriminant(old)));
        let changes = replaced.map(|shard| (shard, false)).into_iter().chain(new.map(|shard| (shard, true)));
        let clusters = changes.flat_map(|(shard, exists)| shards.update(shard, exists)).collect();
        if shards.is_empty() {
            self.replica_sets.remove(&replica_set);
        }
        Some(IndexChange { replica_set, clusters, status_bucket })
    }

    /// The works that the change affects, with `None` for a work that is no longer planned.
    pub fn works<'a>(
        &'a self,
        change: &'a IndexChange,
    ) -> impl Iterator<Item = (Key, Option<PlannedWork>)> + 'a {
        let shards = self.of(&change.replica_set);
        let name =
            shards.map_or_else(|| work_name(&change.replica_set).into(), |shards| shards.work_name.clone());
        let keys = change.clusters.iter().map(move |cluster| Key::new(cluster.clone(), name.clone()));
        keys.map(move |key| (key.clone(), shards.and_then(|shards| shards.work(&key.namespace))))
    }

    /// The clusters that a change to a status shard leaves without a report on their planned generation.
    pub fn unreported<'a>(&'a self, change: &'a IndexChange) -> impl Iterator<Item = &'a Arc<str>> {
        let shards = self.of(&change.replica_set).zip(change.status_bucket);
        let plan = shards.and_then(|(shards, bucket)| shards.plans.get(&bucket));
        let status = shards.and_then(|(shards, bucket)| shards.statuses.get(&bucket));
        change.clusters.iter().filter(move |&cluster| {
            let planned = plan.and_then(|plan| Some(plan.content.works.0.get(cluster)?.0.generation));
            let reported = status.and_then(|status| Some(status.content.works.0.get(cluster)?.0.generation));
            planned.is_some() && planned != reported
        })
    }

    pub fn of(&self, replica_set: &Key) -> Option<&RolloutShards> {
        self.replica_sets.get(replica_set)
    }

    pub fn replica_sets(&self) -> impl Iterator<Item = &Key> {
        self.replica_sets.keys()
    }

    pub fn on_cluster<'a>(&'a self, cluster: &'a str) -> impl Iterator<Item = PlannedWork> + 'a {
        let bucket = bucket_of(cluster);
        self.replica_sets.values().filter_map(move |shards| shards.work_in(bucket, cluster))
    }

    /// The unreadable plan shards of the cluster's bucket, each with the name of the work that the cluster may or may
    /// not have.
    pub fn unreadable_plans_on(
        &self,
        cluster: &str,
    ) -> impl Iterator<Item = (&Arc<str>, &UnreadableShard)> + use<'_> {
        let bucket = Some(bucket_of(cluster));
        let all = self.replica_sets.values().flat_map(|shards| {
            shards.unreadable.values().map(|unreadable| (&shards.work_name, &**unreadable))
        });
        all.filter(move |(_, unreadable)| unreadable.plan_bucket == bucket)
    }
}

impl FromIterator<Shard> for ShardIndex {
    fn from_iter<I: IntoIterator<Item = Shard>>(listed: I) -> Self {
        let mut shards = Self::default();
        for shard in listed {
            shards.update(WatchEvent::Seen(shard.key().clone(), shard));
        }
        shards
    }
}

impl RolloutShards {
    fn new(replica_set: &Key) -> Self {
        Self {
            replica_set: replica_set.clone(),
            work_name: work_name(replica_set).into(),
            plans: BTreeMap::new(),
            statuses: BTreeMap::new(),
            revisions: BTreeMap::new(),
            unreadable: BTreeMap::new(),
        }
    }

    /// Why one of the shards cannot be read. The readable shards are then an incomplete view of the replica set.
    pub fn read_error(&self) -> Option<&str> {
        self.unreadable.values().next().map(|unreadable| unreadable.message.as_str())
    }

    fn is_empty(&self) -> bool {
        self.plans.len() + self.statuses.len() + self.revisions.len() + self.unreadable.len() == 0
    }

    pub fn work(&self, cluster: &str) -> Option<PlannedWork> {
        self.work_in(bucket_of(cluster), cluster)
    }

    /// Whether any plan entry names the revision. A tombstone counts, since its spec says which objects to keep.
    pub fn uses_revision(&self, revision: &str) -> bool {
        self.clusters_at_revision(revision).next().is_some()
    }

    fn clusters_at_revision<'a>(&'a self, revision: &'a str) -> impl Iterator<Item = &'a Arc<str>> {
        let assignments = self.plans.values().flat_map(|plan| plan.content.assignments());
        assignments
            .filter(move |(_, assignment)| *assignment.revision == *revision)
            .map(|(cluster, _)| cluster)
    }

    fn work_in(&self, bucket: u8, cluster: &str) -> Option<PlannedWork> {
        let plan = self.plans.get(&bucket)?;
        let entry = plan.content.get(cluster)?;
        let (cluster, _) = plan.content.works.0.get_key_value(cluster)?;
        Some(PlannedWork {
            replica_set: self.replica_set.clone(),
            key: Key::new(cluster.clone(), self.work_name.clone()),
            template: self.revisions.get(&entry.assignment.revision).cloned(),
            entry,
            plan: plan.clone(),
            status: self.statuses.get(&bucket).cloned(),
        })
    }

    /// Inserts or removes the shard, and returns the clusters that this affects.
    fn update(&mut self, shard: Shard, exists: bool) -> Vec<Arc<str>> {
        match shard {
            Shard::Plan(key, new) => replace(&mut self.plans, key.bucket, exists.then_some(&new), |a, b| {
                a.works.differences(&b.works)
            }),
            Shard::Status(key, new) => {
                replace(&mut self.statuses, key.bucket, exists.then_some(&new), |a, b| {
                    a.works.differences(&b.works)
                })
            }
            Shard::Unreadable(_, unreadable) => {
                self.unreadable.remove(&unreadable.key.name);
                self.unreadable.extend(exists.then(|| (unreadable.key.name.clone(), unreadable)));
                Vec::new()
            }
            Shard::Revision(_, id, new) => {
                let old =
                    if exists { self.revisions.insert(id.clone(), new) } else { self.revisions.remove(&id) };
                self.clusters_at_revision(&id).take_while(|_| old.is_some() != exists).cloned().collect()
            }
        }
    }
}

fn replace<T: Default>(
    shards: &mut BTreeMap<u8, Arc<StoredShard<T>>>,
    bucket: u8,
    new: Option<&Arc<StoredShard<T>>>,
    differences: fn(&T, &T) -> Vec<Arc<str>>,
) -> Vec<Arc<str>> {
    let old = shards.remove(&bucket);
    let empty = T::default();
    shards.extend(new.map(|new| (bucket, new.clone())));
    let [old, new] = [old.as_ref(), new].map(|shard| shard.map_or(&empty, |stored| &stored.content));
    differences(old, new)
}
