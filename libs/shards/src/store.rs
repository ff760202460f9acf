//! Reads and writes shards. Every write is a compare-and-swap.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::Status;
use kube::{Client, Error, Result};
use serde_json::json;
use windrose_api::PAGE_LABEL;
use windrose_controller::{Change, Key, Objects, Outcome, Watch};
use windrose_hub_cache::RevisionSecrets;
use windrose_render::Revision;
use windrose_telemetry::Readiness;

use crate::shard::{self, PART_LABEL, SecretPage, WORK_LABEL};
use crate::{Content, Page, Pages, Plan, PlannedWork, Reports, Slot, Stored, Template, bucket_of, work_name};

/// Each conflict means that another writer has succeeded, and there are only as many writers as replicas.
const ATTEMPTS: usize = 8;

/// The API client for plan shards, status shards and revision Secrets.
#[derive(Clone)]
pub struct Store {
    client: Client,
    objects: Objects,
    namespace: Arc<str>,
    revisions: RevisionSecrets,
}

impl Store {
    /// `namespace` is the one that Windrose runs in.
    pub fn new(client: &Client, namespace: &str) -> Self {
        Self {
            client: client.clone(),
            objects: Objects::of::<ConfigMap>(client),
            namespace: namespace.into(),
            revisions: RevisionSecrets::new(client, namespace),
        }
    }

    /// Watches shards of every kind, and calls `index` with each event. A plan shard may arrive before the revision
    /// that it names.
    pub fn feed<F>(&self, readiness: &Readiness, index: F) -> impl Future<Output = ((), ())> + Send + use<F>
    where
        F: Fn(Change<Page>) + Clone + Send,
    {
        let plans = self.watch_without_revisions().feed(readiness, index.clone());
        let revisions =
            Watch::of::<Secret>(&self.client).namespace(self.revisions.namespace()).labels(PAGE_LABEL);
        let revisions = revisions.feed(readiness, move |change| index(change.map(|SecretPage(shard)| shard)));
        futures::future::join(plans, revisions)
    }

    pub fn watch_without_revisions(&self) -> Watch {
        let kinds = format!("{PAGE_LABEL} in ({},{})", Plan::KIND, Reports::KIND);
        Watch::of::<ConfigMap>(&self.client).namespace(&self.namespace).labels(&kinds)
    }

    /// Lists the replica set's plan shards from the API server, with no cache.
    pub async fn plans_of(&self, replica_set: &Key) -> Result<Pages> {
        self.list(&format!("{PAGE_LABEL}={},{WORK_LABEL}={}", Plan::KIND, work_name(replica_set))).await
    }

    /// Lists every replica set's plan shard for the bucket from the API server, with no cache.
    pub async fn plans_in(&self, bucket: u8) -> Result<Pages> {
        self.list(&format!("{PAGE_LABEL}={},{PART_LABEL}={bucket}", Plan::KIND)).await
    }

    /// Lists the cluster's works and their reports from the API server, with no cache. Their `template` is `None`.
    pub async fn works_on(&self, cluster: &str) -> Result<Vec<PlannedWork>> {
        let shards = self.list(&format!("{PAGE_LABEL},{PART_LABEL}={}", bucket_of(cluster))).await?;
        let error = shards.in_doubt_on(cluster).next().map(|(_, unreadable)| refusal(&unreadable.why));
        error.map_or_else(|| Ok(shards.on_cluster(cluster).collect()), Err)
    }

    pub async fn with_template(&self, work: PlannedWork) -> Result<PlannedWork> {
        let name = shard::name_of(Template::KIND, &work.set, &work.entry.order.revision);
        let shard =
            self.revisions.get(&name).await?.map(|secret| SecretPage::try_from(secret).map(|shard| shard.0));
        Ok(PlannedWork { template: content(shard)?, ..work })
    }

    /// Creates the revision Secret. Safe to repeat.
    pub async fn add_revision(&self, replica_set: &Key, id: &str, revision: &Arc<Revision>) -> Result<()> {
        let object = shard::object(replica_set, id, &Template::new(revision.clone())).map_err(Error::SerdeError)?;
        self.revisions.create(&shard::into_secret(object)).await
    }

    pub async fn delete_revision(&self, shard: &Stored<Template>) -> Result<()> {
        self.revisions.delete(&shard.key.name, &shard.uid).await
    }

    /// Watches the revisions that version 0.1.0 has stored in ConfigMaps.
    pub fn watch_unmigrated(&self) -> Watch {
        let kind = format!("{PAGE_LABEL}={}", Template::KIND);
        Watch::of::<ConfigMap>(&self.client).namespace(&self.namespace).labels(&kind)
    }

    /// Moves a revision from its ConfigMap into a Secret. Safe to repeat.
    pub async fn migrate(&self, key: &Key) -> Result<()> {
        let Some(old) = self.objects.get::<ConfigMap>(key).await? else { return Ok(()) };
        let uid = old.metadata.uid.clone().unwrap_or_default();
        self.revisions.create(&shard::into_secret(old)).await?;
        self.objects.delete(key, &uid, None).await.map(drop)
    }

    /// Applies `change` to the live shard, and retries on conflict. The first attempt starts from `cached`.
    pub async fn edit<T: Content + Clone + Default + PartialEq>(
        &self,
        key: &Slot,
        mut cached: Option<Arc<Stored<T>>>,
        change: impl Fn(&mut T),
    ) -> Result<()> {
        for attempt in 0..ATTEMPTS {
            let empty = T::default();
            let old = cached.as_ref().map_or(&empty, |stored| &stored.content);
            let mut new = old.clone();
            change(&mut new);
            new.check_size(old).map_err(|why| refusal(&why))?;
            // The cached shard may be stale, so only a fresh read can show that there is nothing to write.
            let is_done = match new == *old {
                true => attempt > 0,
                false => self.write(key, cached.as_deref(), &new).await? != Outcome::Stale,
            };
            if is_done {
                return Ok(());
            }
            cached = self.get(&key.set, &key.bucket.to_string()).await?;
        }
        let name = shard::name_of(T::KIND, &key.set, &key.bucket.to_string());
        Err(refusal(&format!("ConfigMap {name}: conflict after {ATTEMPTS} attempts")))
    }

    /// Returns `Stale` unless the live shard is still `old`. `None` means that the shard must not exist.
    pub async fn write<T: Content>(&self, key: &Slot, old: Option<&Stored<T>>, new: &T) -> Result<Outcome> {
        let object = shard::object(&key.set, &key.bucket.to_string(), new).map_err(Error::SerdeError)?;
        match old {
            None => self.objects.create(&self.namespace, &object).await,
            Some(old) => self.objects.merge(&old.key, old.guard(), json!({"data": object.data})).await,
        }
    }

    /// Does nothing if the shard has changed since it was read.
    pub async fn delete<T>(&self, shard: &Stored<T>) -> Result<()> {
        self.objects.delete(&shard.key, &shard.uid, Some(&shard.resource_version)).await.map(drop)
    }

    async fn get<T: Content>(&self, replica_set: &Key, part: &str) -> Result<Option<Arc<Stored<T>>>> {
        let key = Key::new(self.namespace.clone(), shard::name_of(T::KIND, replica_set, part));
        content(self.objects.get::<ConfigMap>(&key).await?.map(Page::try_from))
    }

    async fn list(&self, selector: &str) -> Result<Pages> {
        let listed = self.objects.list::<ConfigMap>(&self.namespace, selector).await?;
        Ok(listed.into_iter().filter_map(|config_map| Page::try_from(config_map).ok()).collect())
    }
}

fn content<T: Content>(shard: Option<Result<Page, String>>) -> Result<Option<Arc<Stored<T>>>> {
    match shard.transpose().map_err(|why| refusal(&why))? {
        Some(Page::Unreadable(_, unreadable)) => Err(refusal(&unreadable.why)),
        shard => Ok(shard.and_then(T::from_shard)),
    }
}

fn refusal(why: &str) -> Error {
    Error::Api(Status::failure(why, "Conflict").with_code(409).into())
}
