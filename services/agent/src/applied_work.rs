//! AppliedManifestWorks, each of which has the inventory of what one work has put on the cluster.
//!
//! An object is listed, without a uid, before it is first written. So wherever the agent dies, the inventory names
//! everything that may need removing. An AppliedManifestWork cannot be created with a status, so it carries its first
//! inventory in an annotation to save a request.

pub(crate) mod overflow;
mod store;

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use windrose_api::work::{
    APPLIED_WORK_FINALIZER, AppliedManifestWorkSpec, AppliedManifestWorkStatus, AppliedResource,
    ResourceIdentifier, WorkVersion,
};

pub(crate) use self::store::AppliedWorkStore;
use crate::applied_manifests::{APPLIED_MANIFESTS_ANNOTATION, AppliedManifests};
use crate::content::Owner;
use crate::delivered_work::{DELIVERED_WORK_ANNOTATION, DeliveredWork};
use crate::lifecycle::{FINISHED_RUNS_ANNOTATION, FinishedRuns, OPERATION_ANNOTATION, Operation};
use crate::work::Work;

/// `appliedResources` as JSON. It counts only until the AppliedManifestWork has a status.
const PLANNED_ANNOTATION: &str = "windrose.dev/planned-resources";
/// On the AppliedManifestWork of a work that the hub no longer has. The value is the cluster's name, by which the
/// registration agent selects it.
pub(crate) const ORPHANED_LABEL: &str = "windrose.dev/orphaned";
pub(crate) const ORPHANED_SINCE_ANNOTATION: &str = "windrose.dev/orphaned-since";

/// The objects that an AppliedManifestWork lists.
pub(crate) type Inventory = BTreeMap<ResourceIdentifier, AppliedResource>;

pub(crate) fn inventory_of(resources: impl IntoIterator<Item = AppliedResource>) -> Inventory {
    let keyed = |entry: AppliedResource| {
        let AppliedResource { group, resource, namespace, name, .. } = entry.clone();
        (ResourceIdentifier { group, resource, namespace, name }, entry)
    };
    resources.into_iter().map(keyed).collect()
}

/// A cached AppliedManifestWork, with its annotations parsed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "View")]
pub(crate) struct AppliedWork {
    pub(crate) owner: Owner,
    pub(crate) spec: AppliedManifestWorkSpec,
    pub(crate) inventory: Inventory,
    pub(crate) eviction_start: Option<Timestamp>,
    /// The earliest version of the work that may prune. See [`AppliedWork::is_restored`].
    work_version: Option<WorkVersion>,
    pub(crate) deleting: bool,
    pub(crate) is_orphaned: bool,
    pub(crate) applied_manifests: Option<AppliedManifests>,
    pub(crate) operation: Option<Operation>,
    pub(crate) finished_runs: FinishedRuns,
    delivered_work: Option<Arc<DeliveredWork>>,
    resource_version: String,
    finalizers: Vec<String>,
}

/// The fields of an AppliedManifestWork that are deserialized.
#[derive(Deserialize)]
struct View {
    metadata: Metadata,
    #[serde(default)]
    spec: AppliedManifestWorkSpec,
    status: Option<AppliedManifestWorkStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    creation_timestamp: String,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
    deletion_timestamp: Option<String>,
}

impl Metadata {
    fn annotation<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.annotations.get(key)?).ok()
    }
}

impl From<View> for AppliedWork {
    fn from(View { metadata, spec, status }: View) -> Self {
        let status = status.unwrap_or_else(|| {
            let applied_resources = metadata.annotation(PLANNED_ANNOTATION).unwrap_or_default();
            AppliedManifestWorkStatus { applied_resources, ..Default::default() }
        });
        Self {
            applied_manifests: metadata.annotation(APPLIED_MANIFESTS_ANNOTATION),
            operation: metadata.annotation(OPERATION_ANNOTATION),
            finished_runs: metadata.annotation(FINISHED_RUNS_ANNOTATION).unwrap_or_default(),
            delivered_work: metadata.annotation(DELIVERED_WORK_ANNOTATION),
            is_orphaned: metadata.annotations.contains_key(ORPHANED_SINCE_ANNOTATION),
            owner: Owner {
                name: metadata.name.into(),
                uid: metadata.uid,
                created: metadata.creation_timestamp,
            },
            spec,
            inventory: inventory_of(overflow::all_entries(&status)),
            eviction_start: status.eviction_start_time.map(|time| time.0),
            work_version: status.work_version,
            deleting: metadata.deletion_timestamp.is_some(),
            resource_version: metadata.resource_version,
            finalizers: metadata.finalizers,
        }
    }
}

impl AppliedWork {
    /// Whether the work seems to come from a backup, which may lack some of the objects, and has not been
    /// changed since.
    pub(crate) fn is_restored(&self, work: &Work) -> bool {
        let is_later = |earliest: &WorkVersion| {
            earliest.uid != work.version.uid || earliest.generation > work.version.generation
        };
        self.work_version.as_ref().is_some_and(is_later)
    }

    /// `None` for an object that is not listed, or is only about to be written.
    pub(crate) fn uid_of(&self, id: &ResourceIdentifier) -> Option<&str> {
        self.inventory.get(id).map(|entry| entry.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    fn other_finalizers(&self) -> Vec<&str> {
        self.finalizers
            .iter()
            .map(String::as_str)
            .filter(|finalizer| *finalizer != APPLIED_WORK_FINALIZER)
            .collect()
    }
}
