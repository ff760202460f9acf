//! Reads and writes shards. Every write is a compare-and-swap.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::core::Status;
use kube::{Client, Error, Result};
use serde_json::json;
use windrose_api::SHARD_LABEL;
use windrose_controller::{Key, Objects, Watch, WatchEvent, WriteOutcome};
use windrose_hub_cache::RevisionSecrets;
use windrose_render::Revision;
use windrose_telemetry::Readiness;

use crate::shard::{self, PART_LABEL, SecretShard, WORK_LABEL};
use crate::{
    PlanShard, PlannedWork, RevisionTemplate, Shard, ShardContent, ShardIndex, ShardKey, StatusShard,
    StoredShard, bucket_of, work_name,
};

/// How often an edit is tried. Each conflict means that another writer has succeeded, and there are only as many
/// writers as replicas.
const ATTEMPTS: usize = 8;

/// The API client for plan shards, status shards and revision Secrets.
#[derive(Clone)]
pub struct ShardStore {
    client: Client,
    objects: Objects,
    namespace: Arc<str>,
    revisions: RevisionSecrets,
}

impl ShardStore {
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
        F: Fn(WatchEvent<Shard>) + Clone + Send,
    {
        let plans = self.watch_without_revisions().feed(readiness, index.clone());
        let revisions =
            Watch::of::<Secret>(&self.client).namespace(self.revisions.namespace()).labels(SHARD_LABEL);
        let revisions =
            revisions.feed(readiness, move |change| index(change.map(|SecretShard(shard)| shard)));
        futures::future::join(plans, revisions)
    }

    pub fn watch_without_revisions(&self) -> Watch {
        let kinds = format!("{SHARD_LABEL} in ({},{})", PlanShard::KIND, StatusShard::KIND);
        Watch::of::<ConfigMap>(&self.client).namespace(&self.namespace).labels(&kinds)
    }

    /// Lists the replica set's plan shards from the API server, with no cache.
    pub async fn plans_of(&self, replica_set: &Key) -> Result<ShardIndex> {
        self.list(&format!("{SHARD_LABEL}={},{WORK_LABEL}={}", PlanShard::KIND, work_name(replica_set))).await
    }

    /// Lists every replica set's plan shard for the bucket from the API server, with no cache.
    pub async fn plans_in(&self, bucket: u8) -> Result<ShardIndex> {
        self.list(&format!("{SHARD_LABEL}={},{PART_LABEL}={bucket}", PlanShard::KIND)).await
    }

    /// Lists the cluster's works and their reports from the API server, with no cache. Their `template` is `None`.
    pub async fn works_on(&self, cluster: &str) -> Result<Vec<PlannedWork>> {
        let shards = self.list(&format!("{SHARD_LABEL},{PART_LABEL}={}", bucket_of(cluster))).await?;
        let error =
            shards.unreadable_plans_on(cluster).next().map(|(_, unreadable)| conflict(&unreadable.message));
        error.map_or_else(|| Ok(shards.on_cluster(cluster).collect()), Err)
    }

    pub async fn with_template(&self, work: PlannedWork) -> Result<PlannedWork> {
        let name = shard::name_of(RevisionTemplate::KIND, &work.replica_set, &work.entry.assignment.revision);
        let shard =
            self.revisions.get(&name).await?.map(|secret| SecretShard::try_from(secret).map(|shard| shard.0));
        Ok(PlannedWork { template: expect_content(shard)?, ..work })
    }

    /// Creates the revision Secret. Safe to repeat.
    pub async fn add_revision(&self, replica_set: &Key, id: &str, revision: &Arc<Revision>) -> Result<()> {
        let mut object = shard::to_config_map(replica_set, id, &RevisionTemplate::new(revision.clone()))
            .map_err(Error::SerdeError)?;
        if let Some(bundle) = revision.bundle() {
            bundle.mark_as_needed_by(&mut object.metadata);
        }
        self.revisions.create(&shard::into_secret(object)).await
    }

    pub async fn delete_revision(&self, shard: &StoredShard<RevisionTemplate>) -> Result<()> {
        self.revisions.delete(&shard.key.name, &shard.uid).await
    }

    /// Watches the revisions that version 0.1.0 has stored in ConfigMaps.
    pub fn watch_unmigrated(&self) -> Watch {
        let kind = format!("{SHARD_LABEL}={}", RevisionTemplate::KIND);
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
    pub async fn edit<T: ShardContent + Clone + Default + PartialEq>(
        &self,
        key: &ShardKey,
        mut cached: Option<Arc<StoredShard<T>>>,
        change: impl Fn(&mut T),
    ) -> Result<()> {
        for attempt in 0..ATTEMPTS {
            let empty = T::default();
            let old = cached.as_ref().map_or(&empty, |stored| &stored.content);
            let mut new = old.clone();
            change(&mut new);
            new.check_size(old).map_err(|why| conflict(&why))?;
            // The cached shard may be stale, so only a fresh read can show that there is nothing to write.
            let is_done = match new == *old {
                true => attempt > 0,
                false => self.write(key, cached.as_deref(), &new).await? != WriteOutcome::Stale,
            };
            if is_done {
                return Ok(());
            }
            cached = self.get(&key.replica_set, &key.bucket.to_string()).await?;
        }
        let name = shard::name_of(T::KIND, &key.replica_set, &key.bucket.to_string());
        Err(conflict(&format!("ConfigMap {name}: conflict after {ATTEMPTS} attempts")))
    }

    /// Returns `Stale` unless the live shard is still `old`. `None` means that the shard must not exist.
    pub async fn write<T: ShardContent>(
        &self,
        key: &ShardKey,
        old: Option<&StoredShard<T>>,
        new: &T,
    ) -> Result<WriteOutcome> {
        let object = shard::to_config_map(&key.replica_set, &key.bucket.to_string(), new)
            .map_err(Error::SerdeError)?;
        match old {
            None => self.objects.create(&self.namespace, &object).await,
            Some(old) => {
                self.objects.merge(&old.key, old.preconditions(), json!({"data": object.data})).await
            }
        }
    }

    /// Does nothing if the shard has changed since it was read.
    pub async fn delete<T>(&self, shard: &StoredShard<T>) -> Result<()> {
        self.objects.delete(&shard.key, &shard.uid, Some(&shard.resource_version)).await.map(drop)
    }

    async fn get<T: ShardContent>(
        &self,
        replica_set: &Key,
        part: &str,
    ) -> Result<Option<Arc<StoredShard<T>>>> {
        let key = Key::new(self.namespace.clone(), shard::name_of(T::KIND, replica_set, part));
        expect_content(self.objects.get::<ConfigMap>(&key).await?.map(Shard::try_from))
    }

    async fn list(&self, selector: &str) -> Result<ShardIndex> {
        let listed = self.objects.list::<ConfigMap>(&self.namespace, selector).await?;
        Ok(listed.into_iter().filter_map(|config_map| Shard::try_from(config_map).ok()).collect())
    }
}

fn expect_content<T: ShardContent>(
    shard: Option<Result<Shard, String>>,
) -> Result<Option<Arc<StoredShard<T>>>> {
    match shard.transpose().map_err(|why| conflict(&why))? {
        Some(Shard::Unreadable(_, unreadable)) => Err(conflict(&unreadable.message)),
        shard => Ok(shard.and_then(T::from_shard)),
    }
}

fn conflict(why: &str) -> Error {
    Error::Api(Status::failure(why, "Conflict").with_code(409).into())
}
