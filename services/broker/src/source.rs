//! The objects that each cluster should have, and the trait by which a feed reads them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::future::BoxFuture;
use kube::api::{Api, DynamicObject, ListParams, ObjectMeta};
use parking_lot::RwLock;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use windrose_cloudevents::work::{Delivery, StatusReport};

/// Limits concurrent live reads in the whole process. After a restart every agent may need one.
static LIVE_READ_SLOTS: Semaphore = Semaphore::const_new(32);

/// Provides the objects of one data type that each cluster should have.
///
/// A source calls [`Subscriptions::mark_dirty`](crate::subscriptions::Subscriptions::mark_dirty) after each change to
/// a cluster's objects.
pub(crate) trait Source: Send + Sync {
    /// The cluster's objects from the cache, which may be stale.
    fn list_cached(&self, cluster: &str) -> Vec<Arc<SourceObject>>;

    /// The versions of the cluster's objects, read from the API server. A feed calls this before it sends anything
    /// that could make an agent delete.
    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>>;

    /// The source of the planned works alone, if they can be read apart from the rest.
    fn planned(&self) -> Option<&dyn Source> {
        None
    }

    /// Asks the source to make the object deliverable, because an agent is waiting for it.
    fn prepare(&self, _cluster: &str, _desired: &SourceObject) {}
}

/// A source of works, which also stores agents' reports on them.
pub(crate) trait WorkSource: Source {
    /// Returns once the report is stored, or known to be obsolete. The caller must have authorized the agent for
    /// `cluster`. `epoch` is when the agent's connection was accepted, in Unix milliseconds, if the report came over
    /// one.
    fn report<'a>(
        &'a self,
        cluster: &'a str,
        report: &'a StatusReport,
        epoch: Option<i64>,
    ) -> BoxFuture<'a, kube::Result<()>>;
}

/// The uid, version and deletion state of an object: enough to tell whether a cache is up to date.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ObjectVersion {
    pub uid: Arc<str>,
    /// A work's generation, or another object's resource version. It never decreases.
    pub number: i64,
    pub deleting: bool,
}

/// A work or a registration object that a cluster's agent should have.
pub(crate) struct SourceObject {
    pub name: Arc<str>,
    pub version: ObjectVersion,
    /// Differs whenever the agent should get the object again.
    pub change_hash: u64,
    /// Whether the object may be sent yet. A ManifestWork needs its finalizer, which keeps it until the agent has
    /// cleaned up. A planned work needs its revision and, for an agent that knows no bundles, its bundle's contents.
    pub is_deliverable: bool,
    /// The source has no status of this version, and may have lost it.
    pub lacks_status: bool,
    /// The bundle that the work names, which its agent may fetch.
    pub bundle: Option<Box<str>>,
    pub payload: Payload,
}

/// What is sent to the agent for a [`SourceObject`].
pub(crate) enum Payload {
    Work(Box<Delivery>),
    /// A work that is rendered each time it is sent.
    Planned(Box<dyn Fn() -> Result<Delivery, String> + Send + Sync>),
    Object(Box<RawValue>),
}

impl SourceObject {
    /// `None` unless the object is a ManifestWork.
    pub(crate) fn work_metadata(&self) -> Option<&ObjectMeta> {
        let Payload::Work(work) = &self.payload else { return None };
        Some(&work.metadata)
    }

    pub(crate) fn is_planned(&self) -> bool {
        matches!(self.payload, Payload::Planned(_))
    }
}

impl ObjectVersion {
    pub(crate) fn new(metadata: &ObjectMeta, version: i64) -> Self {
        let uid = metadata.uid.as_deref().unwrap_or_default().into();
        Self { uid, number: version, deleting: metadata.deletion_timestamp.is_some() }
    }
}

/// Lists the versions of objects from the API server, fetching their metadata only.
pub(crate) async fn list_versions(
    api: Api<DynamicObject>,
    selection: ListParams,
    version_of: fn(&ObjectMeta) -> ObjectVersion,
) -> anyhow::Result<Vec<ObjectVersion>> {
    let _permit = LIVE_READ_SLOTS.acquire().await;
    Ok(api.list_metadata(&selection).await?.iter().map(|object| version_of(&object.metadata)).collect())
}

/// The cache of a source that is fed by a watch, by cluster and name.
#[derive(Default)]
pub(crate) struct ObjectCache(RwLock<HashMap<Arc<str>, ObjectsByName>>);

type ObjectsByName = BTreeMap<Arc<str>, Arc<SourceObject>>;

impl ObjectCache {
    pub(crate) fn list(&self, cluster: &str) -> Vec<Arc<SourceObject>> {
        self.0.read().get(cluster).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }

    pub(crate) fn get(&self, cluster: &str, name: &str) -> Option<Arc<SourceObject>> {
        self.0.read().get(cluster)?.get(name).cloned()
    }

    /// Returns whether anything changed that the cluster's feeds act on.
    pub(crate) fn put(&self, cluster: &Arc<str>, desired: SourceObject) -> bool {
        let state =
            |object: &SourceObject| (object.version.clone(), object.change_hash, object.is_deliverable);
        let new = state(&desired);
        let old =
            self.0.write().entry(cluster.clone()).or_default().insert(desired.name.clone(), desired.into());
        old.is_none_or(|old| state(&old) != new)
    }

    pub(crate) fn remove(&self, cluster: &str, name: &str) {
        let mut clusters = self.0.write();
        if clusters
            .get_mut(cluster)
            .is_some_and(|objects| objects.remove(name).is_some() && objects.is_empty())
        {
            clusters.remove(cluster);
        }
    }
}
