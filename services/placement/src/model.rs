//! The scheduler over a hub that exists only in memory, for the unit tests and the benchmark.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windrose_controller::{Key, WatchEvent};

use crate::cache::Cache;
use crate::cached_placement::cache_key;
use crate::checkpoint::SelectionCheckpoint;
use crate::decide::{SchedulePlan, decide};
use crate::decisions::{DecisionWrite, StoredDecision};

pub(crate) const NAMESPACE: &str = "default";

/// A scheduler together with a simulated hub. Methods that change the hub return the placements that the change would
/// enqueue.
#[derive(Default)]
pub struct InMemoryScheduler {
    pub(crate) cache: Mutex<Cache>,
    pub(crate) placements: HashMap<String, Value>,
    pub(crate) now: Timestamp,
    version: u64,
}

impl InMemoryScheduler {
    pub fn put_cluster(&mut self, cluster: Value) -> Result<Vec<Key>> {
        Ok(self.cache.get_mut().update_cluster(seen(cluster)?))
    }

    /// Creates a cluster set and binds it.
    pub fn bind(&mut self, cluster_set: &str, spec: &Value) -> Result<Vec<Key>> {
        let cache = self.cache.get_mut();
        let mut enqueued =
            cache.update_cluster_set(seen(json!({"metadata": {"name": cluster_set}, "spec": spec}))?);
        let metadata = json!({"name": cluster_set, "namespace": NAMESPACE});
        enqueued.extend(
            cache.update_binding(seen(json!({"metadata": metadata, "spec": {"clusterSet": cluster_set}}))?),
        );
        Ok(enqueued)
    }

    pub fn put_placement(&mut self, name: &str, spec: Value) -> Result<()> {
        let generation =
            self.placements.get(name).and_then(|placement| placement["metadata"]["generation"].as_i64());
        self.edit_placement(name, |placement| {
            placement["metadata"]["generation"] = (generation.unwrap_or(0) + 1).into();
            placement["spec"] = spec;
        })
    }

    /// Works out one reconcile, and returns how many PlacementDecisions it would write.
    pub fn plan(&self, name: &str) -> Result<usize> {
        Ok(self.decide(name)?.write_batches.iter().map(Vec::len).sum())
    }

    /// Carries out one reconcile, and returns how many PlacementDecisions it wrote.
    pub fn schedule(&mut self, name: &str) -> Result<usize> {
        let SchedulePlan { write_batches: batches, status, checkpoint, .. } = self.decide(name)?;
        let writes: Vec<_> = batches.into_iter().flatten().collect();
        writes.iter().for_each(|write| self.apply_write(name, write));
        self.edit_placement(name, |placement| {
            placement["status"] = json!(status);
            if let Some(checkpoint) = checkpoint {
                placement["metadata"]["annotations"][SelectionCheckpoint::ANNOTATION] =
                    json!(checkpoint).to_string().into();
            }
        })?;
        Ok(writes.len())
    }

    pub(crate) fn decide(&self, name: &str) -> Result<SchedulePlan> {
        let key = cache_key(&Key::new(NAMESPACE, name));
        let decisions = self.cache.lock().decisions(&key);
        let snapshot = self
            .cache
            .lock()
            .begin_reconcile(&key, &decisions, self.now)
            .context("the placement is missing or is not scheduled")?;
        let filtered = snapshot.filter(&mut snapshot.placement.spec.cel_cache.lock());
        Ok(decide(&self.cache, &snapshot, &filtered, &decisions))
    }

    pub(crate) fn apply_write(&mut self, placement: &str, write: &DecisionWrite) {
        let (DecisionWrite::Put(name, _) | DecisionWrite::Confirm(name) | DecisionWrite::Delete(name)) =
            write;
        let key = Key::new(NAMESPACE, name.clone());
        let placement_key = cache_key(&Key::new(NAMESPACE, placement));
        let content = match write {
            DecisionWrite::Put(_, content) => Some(content.clone()),
            DecisionWrite::Confirm(_) => {
                self.cache.get_mut().decisions(&placement_key).get(name).map(|stored| stored.content.clone())
            }
            DecisionWrite::Delete(_) => None,
        };
        let name = Arc::clone(name);
        let version = self.next_version();
        let stored = |content| StoredDecision {
            name,
            uid: String::new(),
            version,
            terminating: false,
            placement: placement_key.name,
            content,
        };
        let change = match content {
            Some(content) => WatchEvent::Seen(key, stored(content)),
            None => WatchEvent::Gone(key),
        };
        self.cache.get_mut().update_decision(change, self.now);
    }

    pub(crate) fn edit_placement(&mut self, name: &str, edit: impl FnOnce(&mut Value)) -> Result<()> {
        let version = self.next_version();
        let new = || json!({"metadata": {"name": name, "namespace": NAMESPACE, "uid": name}});
        let placement = self.placements.entry(name.to_owned()).or_insert_with(new);
        placement["metadata"]["resourceVersion"] = version.into();
        edit(placement);
        self.cache.get_mut().update_placement(seen(placement.clone())?, self.now);
        Ok(())
    }

    fn next_version(&mut self) -> String {
        self.version += 1;
        self.version.to_string()
    }
}

pub(crate) fn seen<T: DeserializeOwned>(object: Value) -> Result<WatchEvent<T>> {
    let key = Key::of(&serde_json::from_value(object["metadata"].clone())?);
    Ok(WatchEvent::Seen(key, serde_json::from_value(object)?))
}
