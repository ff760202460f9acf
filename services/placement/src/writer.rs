//! Carries out a plan for a placement's pages.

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

use crate::pages::{Entry, Page, Pages, Step, StoredPage};
use crate::subject::{Subject, file_key};

/// Pages being written at once, for the whole process.
const MAX_WRITES: usize = 16;
/// Changing it gives a page a new version. Nothing reads it.
const CONFIRMED_ANNOTATION: &str = "windrose.dev/confirmed-version";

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
        let pages = Objects::of::<PlacementDecision>(client);
        Self { client: client.clone(), pages, permits: Semaphore::new(MAX_WRITES) }
    }

    /// Returns the pages as they are afterwards, or `None` if one of them was not as believed.
    pub(crate) async fn carry_out(
        &self,
        subject: &Subject,
        mut pages: Pages,
        waves: &[Vec<Step>],
    ) -> anyhow::Result<Option<Pages>> {
        for wave in waves {
            let results = join_all(wave.iter().map(|step| self.take(subject, &pages, step))).await;
            for done in results.into_iter().collect::<anyhow::Result<Vec<_>>>()? {
                match done {
                    Done::Stored(page) => pages.insert(page.name.clone(), page),
                    Done::Deleted(name) => pages.remove(&name),
                    Done::Stale => return Ok(None),
                };
            }
        }
        Ok(Some(pages))
    }

    async fn take(&self, subject: &Subject, pages: &Pages, step: &Step) -> anyhow::Result<Done> {
        let _permit = self.permits.acquire().await;
        let (Step::Put(name, _) | Step::Confirm(name) | Step::Delete(name)) = step;
        let key = Key::new(subject.key.namespace.clone(), name.clone());
        let done = match (step, pages.get(name)) {
            (Step::Put(_, page), None) => self.create(subject, &key, page).await,
            (Step::Put(_, page), Some(old)) => self.update(subject, &key, old, page).await,
            (Step::Confirm(_), Some(old)) => self.confirm(&key, old).await,
            (Step::Delete(_), Some(old)) => self.delete(&key, old).await,
            (Step::Confirm(_) | Step::Delete(_), None) => Ok(Done::Stale),
        };
        done.with_context(|| format!("cannot write the PlacementDecision {name}"))
    }

    async fn create(&self, subject: &Subject, key: &Key, page: &Page) -> anyhow::Result<Done> {
        let metadata = json!({"name": key.name, "labels": page.labels, "ownerReferences": [owner(subject)]});
        let object: PlacementDecision = serde_json::from_value(json!({"metadata": metadata}))?;
        let placement = file_key(&subject.key).name;
        let api = Api::namespaced(self.client.clone(), &key.namespace);
        let created = match api.create(&PostParams::default(), &object).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                match self.pages.get::<StoredPage>(key).await.map_err(plain)? {
                    Some(other) if other.placement != placement => {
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
            placement,
            page: page.clone(),
        };
        self.fill(key, empty).await
    }

    async fn update(
        &self,
        subject: &Subject,
        key: &Key,
        old: &StoredPage,
        page: &Page,
    ) -> anyhow::Result<Done> {
        let mut new = StoredPage { page: page.clone(), ..old.clone() };
        if (&old.page.labels, &old.page.owner) != (&page.labels, &page.owner) {
            let mut labels: BTreeMap<_, _> = old.page.labels.keys().map(|name| (name, None)).collect();
            labels.extend(page.labels.iter().map(|(name, value)| (name, Some(value))));
            let mut metadata = json!({"labels": labels});
            if old.page.owner != page.owner {
                metadata["ownerReferences"] = json!([owner(subject)]);
            }
            match self.pages.merge(key, guard(old), json!({"metadata": metadata})).await.map_err(plain)? {
                Outcome::Written { resource_version } => new.version = resource_version,
                Outcome::Stale => return Ok(Done::Stale),
            }
        }
        if old.page.entries == page.entries {
            Ok(Done::Stored(Arc::new(new)))
        } else {
            self.fill(key, new).await
        }
    }

    /// Writes the entries of `page`.
    async fn fill(&self, key: &Key, page: StoredPage) -> anyhow::Result<Done> {
        let decision = |entry: &Entry| {
            let mut decision = json!(entry);
            decision["reason"] = "".into();
            decision
        };
        let status = json!({"decisions": page.page.entries.iter().map(decision).collect::<Value>()});
        let outcome = self.pages.merge_status(key, guard(&page), status).await.map_err(plain)?;
        Ok(done(outcome, page))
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

fn guard(page: &StoredPage) -> Guard<'_> {
    Guard { uid: &page.uid, resource_version: &page.version }
}

fn done(outcome: Outcome, page: StoredPage) -> Done {
    match outcome {
        Outcome::Written { resource_version: version } => {
            Done::Stored(Arc::new(StoredPage { version, ..page }))
        }
        Outcome::Stale => Done::Stale,
    }
}

fn owner(subject: &Subject) -> Value {
    json!({
        "apiVersion": Placement::api_version(&()),
        "kind": Placement::kind(&()),
        "name": subject.key.name,
        "uid": subject.uid,
        "controller": true,
        "blockOwnerDeletion": true,
    })
}
