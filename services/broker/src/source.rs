//! Where a feed learns what its cluster should have.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::future::BoxFuture;
use kube::api::{Api, DynamicObject, ListParams, ObjectMeta};
use parking_lot::RwLock;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use windrose_cloudevents::work::{Delivery, Report};

/// Live reads at once, in the whole process. After a restart every agent may need one.
static READING: Semaphore = Semaphore::const_new(32);

/// It calls [`Lines::wake`](crate::lines::Lines::wake) after each change to a cluster's offers.
pub(crate) trait Source: Send + Sync {
    /// From memory, which may lag.
    fn offers(&self, cluster: &str) -> Vec<Arc<Offer>>;

    /// The same from the store, past every cache. It is asked before an agent is told anything that
    /// could make it delete.
    fn stored<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<Stamp>>>;

    /// The part of it that offers the planned works, if that can be read alone.
    fn planned(&self) -> Option<&dyn Source> {
        None
    }

    /// An agent waits for this offer, which is not claimed yet.
    fn claim(&self, _cluster: &str, _offer: &Offer) {}
}

pub(crate) trait WorkSource: Source {
    /// Returns once the report is stored, or known to be of no use. `cluster` has been verified.
    /// `epoch` is when the agent's connection was accepted, in Unix milliseconds, if it came by one.
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a Report,
        epoch: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>>;
}

/// How far one object has come.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stamp {
    pub uid: Arc<str>,
    /// It only rises.
    pub version: i64,
    pub deleting: bool,
}

pub(crate) struct Offer {
    pub name: Arc<str>,
    pub stamp: Stamp,
    /// Differs whenever the agent should get the object again.
    pub revision: u64,
    /// The store will keep it until the agent has cleaned up. Nothing is sent before.
    pub is_claimed: bool,
    /// The source has no status of this version, and may have lost it.
    pub lacks_status: bool,
    pub content: Content,
}

pub(crate) enum Content {
    Work(Box<Delivery>),
    /// A work that is rendered each time it is sent.
    Planned(Box<dyn Fn() -> Result<Delivery, String> + Send + Sync>),
    Object(Box<RawValue>),
}

impl Offer {
    /// `None` unless it is of a ManifestWork.
    pub(crate) fn work_metadata(&self) -> Option<&ObjectMeta> {
        let Content::Work(work) = &self.content else { return None };
        Some(&work.metadata)
    }

    pub(crate) fn is_planned(&self) -> bool {
        matches!(self.content, Content::Planned(_))
    }
}

impl Stamp {
    pub(crate) fn new(metadata: &ObjectMeta, version: i64) -> Self {
        let uid = metadata.uid.as_deref().unwrap_or_default().into();
        Self { uid, version, deleting: metadata.deletion_timestamp.is_some() }
    }
}

/// Reads the metadata of objects from the API server.
pub(crate) async fn stamps(
    api: Api<DynamicObject>,
    selection: ListParams,
    stamp: fn(&ObjectMeta) -> Stamp,
) -> anyhow::Result<Vec<Stamp>> {
    let _turn = READING.acquire().await;
    Ok(api.list_metadata(&selection).await?.iter().map(|it| stamp(&it.metadata)).collect())
}

/// The offers of a source that is fed by a watch, by cluster and name.
#[derive(Default)]
pub(crate) struct Shelf(RwLock<HashMap<Arc<str>, Offers>>);

type Offers = BTreeMap<Arc<str>, Arc<Offer>>;

impl Shelf {
    pub(crate) fn offers(&self, cluster: &str) -> Vec<Arc<Offer>> {
        self.0.read().get(cluster).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) fn get(&self, cluster: &str, name: &str) -> Option<Arc<Offer>> {
        self.0.read().get(cluster)?.get(name).cloned()
    }

    /// Returns whether that is news to the cluster's feeds.
    pub(crate) fn put(&self, cluster: &Arc<str>, offer: Offer) -> bool {
        let state = |it: &Offer| (it.stamp.clone(), it.revision, it.is_claimed);
        let new = state(&offer);
        let old = self.0.write().entry(cluster.clone()).or_default().insert(offer.name.clone(), offer.into());
        old.is_none_or(|old| state(&old) != new)
    }

    pub(crate) fn remove(&self, cluster: &str, name: &str) {
        let mut clusters = self.0.write();
        if clusters.get_mut(cluster).is_some_and(|it| it.remove(name).is_some() && it.is_empty()) {
            clusters.remove(cluster);
        }
    }
}
