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
use windrose_controller::{Guard, Key, Objects, Outcome, plain};

use crate::cached_placement::{Subject, file_key};
use crate::decisions::{Entry, Page, Pages, Step, StoredPage};

/// PlacementDecisions being written at once, for the whole process.
const MAX_WRITES: usize = 16;
/// Changing this annotation gives a PlacementDecision a new resourceVersion. Nothing reads it.
const CONFIRMED_ANNOTATION: &str = "windrose.dev/confirmed-version";

/// Writes PlacementDecisions, each on condition that it is unchanged since it was read.
pub(crate) struct Writer {
    client: Client,
    pages: Objects,
    permits: Semaphore,
}

/// How a step ended, short of an error.
enum Done {
    Stored(Arc<StoredPage>),
    Deleted(Arc<str>),
    Stale,
}

impl Writer {
    pub(crate) fn new(client: &Client) -> Self {
        let decisions = Objects::of::<PlacementDecision>(client);
        Self { client: client.clone(), pages: decisions, permits: Semaphore::new(MAX_WRITES) }
    }

    /// Returns the PlacementDecisions as they are afterwards, or `None` after a conflict on one of them.
    pub(crate) async fn carry_out(
        &self,
        placement: &Subject,
        mut decisions: Pages,
        waves: &[Vec<Step>],
    ) -> anyhow::Result<Option<Pages>> {
        for wave in waves {
            let results = join_all(wave.iter().map(|step| self.take(placement, &decisions, step))).await;
            for done in results.into_iter().collect::<anyhow::Result<Vec<_>>>()? {
                match done {
                    Done::Stored(stored) => decisions.insert(stored.name.clone(), stored),
                    Done::Deleted(name) => decisions.remove(&name),
                    Done::Stale => return Ok(None),
                };
            }
        }
        Ok(Some(decisions))
    }

    async fn take(&self, placement: &Subject, decisions: &Pages, step: &Step) -> anyhow::Result<Done> {
        let _permit = self.permits.acquire().await;
        let (Step::Put(name, _) | Step::Confirm(name) | Step::Delete(name)) = step;
        let key = Key::new(placement.key.namespace.clone(), name.clone());
        let done = match (step, decisions.get(name)) {
            (Step::Put(_, content), None) => self.create(placement, &key, content).await,
            (Step::Put(_, content), Some(old)) => self.update(placement, &key, old, content).await,
            (Step::Confirm(_), Some(old)) => self.confirm(&key, old).await,
            (Step::Delete(_), Some(old)) => self.delete(&key, old).await,
            (Step::Confirm(_) | Step::Delete(_), None) => Ok(Done::Stale),
        };
        done.with_context(|| format!("cannot write the PlacementDecision {name}"))
    }

    async fn create(&self, placement: &Subject, key: &Key, content: &Page) -> anyhow::Result<Done> {
        let metadata =
            json!({"name": key.name, "labels": content.labels, "ownerReferences": [owner(placement)]});
        let object: PlacementDecision = serde_json::from_value(json!({"metadata": metadata}))?;
        let placement_label = file_key(&placement.key).name;
        let api = Api::namespaced(self.client.clone(), &key.namespace);
        let created = match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                match self.pages.get::<StoredPage>(key).await.map_err(plain)? {
                    Some(other) if other.placement != placement_label => {
                        bail!("its name is taken by a decision of the placement {}", other.placement)
                    }
                    _ => return Ok(Done::Stale),
                }
            }
            created => created.map_err(plain)?.metadata,
        };
        let empty = StoredPage {
            name: key.name.clone(),
            uid: created.uid.unwrap_or_default(),
            version: created.resource_version.unwrap_or_default(),
            terminating: false,
            placement: placement_label,
            page: content.clone(),
        };
        self.fill(key, empty).await
    }

    async fn update(
        &self,
        placement: &Subject,
        key: &Key,
        old: &StoredPage,
        content: &Page,
    ) -> anyhow::Result<Done> {
        let mut new = StoredPage { page: content.clone(), ..old.clone() };
        if (&old.page.labels, &old.page.owner) != (&content.labels, &content.owner) {
            let mut labels: BTreeMap<_, _> = old.page.labels.keys().map(|name| (name, None)).collect();
            labels.extend(content.labels.iter().map(|(name, value)| (name, Some(value))));
            let mut metadata = json!({"labels": labels});
            if old.page.owner != content.owner {
                metadata["ownerReferences"] = json!([owner(placement)]);
            }
            match self.pages.merge(key, guard(old), json!({"metadata": metadata})).await.map_err(plain)? {
                Outcome::Written { resource_version } => new.version = resource_version,
                Outcome::Stale => return Ok(Done::Stale),
            }
        }
        if old.page.entries == content.entries {
            Ok(Done::Stored(Arc::new(new)))
        } else {
            self.fill(key, new).await
        }
    }

    /// Writes `status.decisions`.
    async fn fill(&self, key: &Key, stored: StoredPage) -> anyhow::Result<Done> {
        let decision = |entry: &Entry| {
            let mut decision = json!(entry);
            decision["reason"] = "".into();
            decision
        };
        let status = json!({"decisions": stored.page.entries.iter().map(decision).collect::<Value>()});
        let outcome = self.pages.merge_status(key, guard(&stored), status).await.map_err(plain)?;
        Ok(done(outcome, stored))
    }

    async fn confirm(&self, key: &Key, old: &StoredPage) -> anyhow::Result<Done> {
        let patch = json!({"metadata": {"annotations": {CONFIRMED_ANNOTATION: old.version}}});
        Ok(done(self.pages.merge(key, guard(old), patch).await.map_err(plain)?, old.clone()))
    }

    async fn delete(&self, key: &Key, old: &StoredPage) -> anyhow::Result<Done> {
        let deleted = self.pages.delete(key, &old.uid, Some(&old.version)).await.map_err(plain)?;
        Ok(if deleted { Done::Deleted(old.name.clone()) } else { Done::Stale })
    }
}

fn guard(stored: &StoredPage) -> Guard<'_> {
    Guard { uid: &stored.uid, resource_version: &stored.version }
}

fn done(outcome: Outcome, stored: StoredPage) -> Done {
    match outcome {
        Outcome::Written { resource_version: version } => {
            Done::Stored(Arc::new(StoredPage { version, ..stored }))
        }
        Outcome::Stale => Done::Stale,
    }
}

fn owner(placement: &Subject) -> Value {
    json!({
        "apiVersion": Placement::api_version(&()),
        "kind": Placement::kind(&()),
        "name": placement.key.name,
        "uid": placement.uid,
        "controller": true,
        "blockOwnerDeletion": true,
    })
}
