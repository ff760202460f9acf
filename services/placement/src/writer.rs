//! Carries out a plan for a placement's PlacementDecisions.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, bail};
use futures::future::join_all;
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use windrose_api::cluster::{Placement, PlacementDecision};
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome, simplify_api_error};

use crate::cached_placement::{CachedPlacement, cache_key};
use crate::decisions::{DecisionContent, DecisionEntry, DecisionWrite, StoredDecision, StoredDecisions};

/// PlacementDecisions being written at once, for the whole process.
const MAX_WRITES: usize = 16;
/// Changing this annotation gives a PlacementDecision a new resourceVersion. Nothing reads it.
const CONFIRMED_ANNOTATION: &str = "windrose.dev/confirmed-version";

/// Writes PlacementDecisions, each on condition that it is unchanged since it was read.
pub(crate) struct DecisionWriter {
    client: Client,
    decisions: Objects,
    permits: Semaphore,
}

/// How one [`DecisionWrite`] ended, short of an error.
enum DecisionWriteOutcome {
    Stored(Arc<StoredDecision>),
    Deleted(Arc<str>),
    Stale,
}

impl DecisionWriter {
    pub(crate) fn new(client: &Client) -> Self {
        let decisions = Objects::of::<PlacementDecision>(client);
        Self { client: client.clone(), decisions, permits: Semaphore::new(MAX_WRITES) }
    }

    /// Makes the writes of each batch concurrently, one batch after another. Returns the PlacementDecisions as they are
    /// afterwards, or `None` after a conflict on one of them.
    pub(crate) async fn apply(
        &self,
        placement: &CachedPlacement,
        mut decisions: StoredDecisions,
        batches: &[Vec<DecisionWrite>],
    ) -> anyhow::Result<Option<StoredDecisions>> {
        for batch in batches {
            let results =
                join_all(batch.iter().map(|write| self.apply_write(placement, &decisions, write))).await;
            for done in results.into_iter().collect::<anyhow::Result<Vec<_>>>()? {
                match done {
                    DecisionWriteOutcome::Stored(stored) => decisions.insert(stored.name.clone(), stored),
                    DecisionWriteOutcome::Deleted(name) => decisions.remove(&name),
                    DecisionWriteOutcome::Stale => return Ok(None),
                };
            }
        }
        Ok(Some(decisions))
    }

    async fn apply_write(
        &self,
        placement: &CachedPlacement,
        decisions: &StoredDecisions,
        write: &DecisionWrite,
    ) -> anyhow::Result<DecisionWriteOutcome> {
        let _permit = self.permits.acquire().await;
        let (DecisionWrite::Put(name, _) | DecisionWrite::Confirm(name) | DecisionWrite::Delete(name)) =
            write;
        let key = Key::new(placement.key.namespace.clone(), name.clone());
        let done = match (write, decisions.get(name)) {
            (DecisionWrite::Put(_, content), None) => self.create(placement, &key, content).await,
            (DecisionWrite::Put(_, content), Some(old)) => self.update(placement, &key, old, content).await,
            (DecisionWrite::Confirm(_), Some(old)) => self.confirm(&key, old).await,
            (DecisionWrite::Delete(_), Some(old)) => self.delete(&key, old).await,
            (DecisionWrite::Confirm(_) | DecisionWrite::Delete(_), None) => Ok(DecisionWriteOutcome::Stale),
        };
        done.with_context(|| format!("cannot write the PlacementDecision {name}"))
    }

    async fn create(
        &self,
        placement: &CachedPlacement,
        key: &Key,
        content: &DecisionContent,
    ) -> anyhow::Result<DecisionWriteOutcome> {
        let metadata =
            json!({"name": key.name, "labels": content.labels, "ownerReferences": [owner(placement)]});
        let object: PlacementDecision = serde_json::from_value(json!({"metadata": metadata}))?;
        let placement_label = cache_key(&placement.key).name;
        let api = Api::namespaced(self.client.clone(), &key.namespace);
        let created = match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                match self.decisions.get::<StoredDecision>(key).await.map_err(simplify_api_error)? {
                    Some(other) if other.placement != placement_label => {
                        bail!("its name is taken by a decision of the placement {}", other.placement)
                    }
                    _ => return Ok(DecisionWriteOutcome::Stale),
                }
            }
            created => created.map_err(simplify_api_error)?.metadata,
        };
        let empty = StoredDecision {
            name: key.name.clone(),
            uid: created.uid.unwrap_or_default(),
            version: created.resource_version.unwrap_or_default(),
            terminating: false,
            placement: placement_label,
            content: content.clone(),
        };
        self.write_entries(key, empty).await
    }

    async fn update(
        &self,
        placement: &CachedPlacement,
        key: &Key,
        old: &StoredDecision,
        content: &DecisionContent,
    ) -> anyhow::Result<DecisionWriteOutcome> {
        let mut new = StoredDecision { content: content.clone(), ..old.clone() };
        if (&old.content.labels, &old.content.owner) != (&content.labels, &content.owner) {
            let mut labels: BTreeMap<_, _> = old.content.labels.keys().map(|name| (name, None)).collect();
            labels.extend(content.labels.iter().map(|(name, value)| (name, Some(value))));
            let mut metadata = json!({"labels": labels});
            if old.content.owner != content.owner {
                metadata["ownerReferences"] = json!([owner(placement)]);
            }
            match self
                .decisions
                .merge(key, preconditions(old), json!({"metadata": metadata}))
                .await
                .map_err(simplify_api_error)?
            {
                WriteOutcome::Written { resource_version } => new.version = resource_version,
                WriteOutcome::Stale => return Ok(DecisionWriteOutcome::Stale),
            }
        }
        if old.content.entries == content.entries {
            Ok(DecisionWriteOutcome::Stored(Arc::new(new)))
        } else {
            self.write_entries(key, new).await
        }
    }

    /// Writes `status.decisions`.
    async fn write_entries(&self, key: &Key, stored: StoredDecision) -> anyhow::Result<DecisionWriteOutcome> {
        let decision = |entry: &DecisionEntry| {
            let mut decision = json!(entry);
            decision["reason"] = "".into();
            decision
        };
        let status = json!({"decisions": stored.content.entries.iter().map(decision).collect::<Value>()});
        let outcome = self
            .decisions
            .merge_status(key, preconditions(&stored), status)
            .await
            .map_err(simplify_api_error)?;
        Ok(step_outcome(outcome, stored))
    }

    async fn confirm(&self, key: &Key, old: &StoredDecision) -> anyhow::Result<DecisionWriteOutcome> {
        let patch = json!({"metadata": {"annotations": {CONFIRMED_ANNOTATION: old.version}}});
        Ok(step_outcome(
            self.decisions.merge(key, preconditions(old), patch).await.map_err(simplify_api_error)?,
            old.clone(),
        ))
    }

    async fn delete(&self, key: &Key, old: &StoredDecision) -> anyhow::Result<DecisionWriteOutcome> {
        let deleted =
            self.decisions.delete(key, &old.uid, Some(&old.version)).await.map_err(simplify_api_error)?;
        Ok(if deleted {
            DecisionWriteOutcome::Deleted(old.name.clone())
        } else {
            DecisionWriteOutcome::Stale
        })
    }
}

fn preconditions(stored: &StoredDecision) -> Preconditions<'_> {
    Preconditions { uid: &stored.uid, resource_version: &stored.version }
}

fn step_outcome(outcome: WriteOutcome, stored: StoredDecision) -> DecisionWriteOutcome {
    match outcome {
        WriteOutcome::Written { resource_version: version } => {
            DecisionWriteOutcome::Stored(Arc::new(StoredDecision { version, ..stored }))
        }
        WriteOutcome::Stale => DecisionWriteOutcome::Stale,
    }
}

fn owner(placement: &CachedPlacement) -> Value {
    json!({
        "apiVersion": Placement::api_version(&()),
        "kind": Placement::kind(&()),
        "name": placement.key.name,
        "uid": placement.uid,
        "controller": true,
        "blockOwnerDeletion": true,
    })
}
