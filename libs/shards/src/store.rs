//! Reads and writes pages. Every write is a compare-and-swap.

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

use crate::page::{self, PART_LABEL, SecretPage, WORK_LABEL};
use crate::{Content, Page, Pages, Plan, PlannedWork, Reports, Slot, Stored, Template, bucket_of, work_name};

/// Each attempt that is lost was won by another writer, and there are only as many as replicas.
const ATTEMPTS: usize = 8;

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

    /// Hands each change to a page of any kind to `index`. A plan may be seen before the revision that it names.
    pub fn feed<F>(&self, readiness: &Readiness, index: F) -> impl Future<Output = ((), ())> + Send + use<F>
    where
        F: Fn(Change<Page>) + Clone + Send,
    {
        let plans = self.watch_without_revisions().feed(readiness, index.clone());
        let revisions =
            Watch::of::<Secret>(&self.client).namespace(self.revisions.namespace()).labels(PAGE_LABEL);
        let revisions = revisions.feed(readiness, move |change| index(change.map(|SecretPage(page)| page)));
        futures::future::join(plans, revisions)
    }

    pub fn watch_without_revisions(&self) -> Watch {
        let kinds = format!("{PAGE_LABEL} in ({},{})", Plan::KIND, Reports::KIND);
        Watch::of::<ConfigMap>(&self.client).namespace(&self.namespace).labels(&kinds)
    }

    /// The set's plans, past every cache.
    pub async fn plans_of(&self, set: &Key) -> Result<Pages> {
        self.list(&format!("{PAGE_LABEL}={},{WORK_LABEL}={}", Plan::KIND, work_name(set))).await
    }

    /// Every set's plan for the bucket, past every cache.
    pub async fn plans_in(&self, bucket: u8) -> Result<Pages> {
        self.list(&format!("{PAGE_LABEL}={},{PART_LABEL}={bucket}", Plan::KIND)).await
    }

    /// The cluster's works with their reports, past every cache. They lack their templates.
    pub async fn works_on(&self, cluster: &str) -> Result<Vec<PlannedWork>> {
        let pages = self.list(&format!("{PAGE_LABEL},{PART_LABEL}={}", bucket_of(cluster))).await?;
        let doubt = pages.in_doubt_on(cluster).next().map(|(_, damage)| refusal(&damage.why));
        doubt.map_or_else(|| Ok(pages.on_cluster(cluster).collect()), Err)
    }

    pub async fn with_template(&self, work: PlannedWork) -> Result<PlannedWork> {
        let name = page::name_of(Template::KIND, &work.set, &work.entry.order.revision);
        let page =
            self.revisions.get(&name).await?.map(|secret| SecretPage::try_from(secret).map(|page| page.0));
        Ok(PlannedWork { template: content(page)?, ..work })
    }

    /// Safe to repeat.
    pub async fn add_revision(&self, set: &Key, id: &str, revision: &Arc<Revision>) -> Result<()> {
        let object = page::object(set, id, &Template::new(revision.clone())).map_err(Error::SerdeError)?;
        self.revisions.create(&page::into_secret(object)).await
    }

    pub async fn delete_revision(&self, page: &Stored<Template>) -> Result<()> {
        self.revisions.delete(&page.key.name, &page.uid).await
    }

    /// The revisions that version 0.1.0 has stored in ConfigMaps.
    pub fn watch_unmigrated(&self) -> Watch {
        let kind = format!("{PAGE_LABEL}={}", Template::KIND);
        Watch::of::<ConfigMap>(&self.client).namespace(&self.namespace).labels(&kind)
    }

    /// Moves one of those into its Secret. Safe to repeat.
    pub async fn migrate(&self, key: &Key) -> Result<()> {
        let Some(old) = self.objects.get::<ConfigMap>(key).await? else { return Ok(()) };
        let uid = old.metadata.uid.clone().unwrap_or_default();
        self.revisions.create(&page::into_secret(old)).await?;
        self.objects.delete(key, &uid, None).await.map(drop)
    }

    /// Applies `change` to the page as it really is. `cached` is a first guess at that.
    pub async fn edit<T: Content + Clone + Default + PartialEq>(
        &self,
        slot: &Slot,
        mut cached: Option<Arc<Stored<T>>>,
        change: impl Fn(&mut T),
    ) -> Result<()> {
        for attempt in 0..ATTEMPTS {
            let empty = T::default();
            let old = cached.as_ref().map_or(&empty, |it| &it.content);
            let mut new = old.clone();
            change(&mut new);
            new.check_room(old).map_err(|why| refusal(&why))?;
            // Only a page that has just been read can show that there is nothing to write.
            let is_done = match new == *old {
                true => attempt > 0,
                false => self.write(slot, cached.as_deref(), &new).await? != Outcome::Stale,
            };
            if is_done {
                return Ok(());
            }
            cached = self.get(&slot.set, &slot.bucket.to_string()).await?;
        }
        Err(refusal("the page keeps changing"))
    }

    /// Stale unless the page is as in `old`, where `None` says that there is none.
    pub async fn write<T: Content>(&self, slot: &Slot, old: Option<&Stored<T>>, new: &T) -> Result<Outcome> {
        let object = page::object(&slot.set, &slot.bucket.to_string(), new).map_err(Error::SerdeError)?;
        match old {
            None => self.objects.create(&self.namespace, &object).await,
            Some(old) => self.objects.merge(&old.key, old.guard(), json!({"data": object.data})).await,
        }
    }

    /// Leaves a page that has changed since.
    pub async fn delete<T>(&self, page: &Stored<T>) -> Result<()> {
        self.objects.delete(&page.key, &page.uid, Some(&page.resource_version)).await.map(drop)
    }

    async fn get<T: Content>(&self, set: &Key, part: &str) -> Result<Option<Arc<Stored<T>>>> {
        let key = Key::new(self.namespace.clone(), page::name_of(T::KIND, set, part));
        content(self.objects.get::<ConfigMap>(&key).await?.map(Page::try_from))
    }

    async fn list(&self, selector: &str) -> Result<Pages> {
        let listed = self.objects.list::<ConfigMap>(&self.namespace, selector).await?;
        Ok(listed.into_iter().filter_map(|it| Page::try_from(it).ok()).collect())
    }
}

fn content<T: Content>(page: Option<Result<Page, String>>) -> Result<Option<Arc<Stored<T>>>> {
    match page.transpose().map_err(|why| refusal(&why))? {
        Some(Page::Unreadable(_, damage)) => Err(refusal(&damage.why)),
        page => Ok(page.and_then(T::of)),
    }
}

fn refusal(why: &str) -> Error {
    Error::Api(Status::failure(why, "Conflict").with_code(409).into())
}
