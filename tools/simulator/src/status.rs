//! The status that a real agent would report if all went well.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use windrose_api::condition::{Condition, Conditions};
use windrose_api::work::{
    APPLIED, AVAILABLE, ManifestStatus, ManifestWorkStatus, PROGRESSING, ResourceMeta, ResourceStatus,
};
use windrose_cloudevents::work::{DELETED, WireSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WorkPhase {
    Progressing,
    Healthy,
    Deleted,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Manifest {
    api_version: String,
    kind: String,
    metadata: ManifestMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ManifestMetadata {
    name: String,
    namespace: String,
}

/// `since` is when the work entered this phase.
pub(crate) fn of(spec: &WireSpec, generation: i64, phase: WorkPhase, since: Timestamp) -> ManifestWorkStatus {
    let progress = match phase {
        WorkPhase::Progressing => Condition::new(PROGRESSING, true, "ResourceProgressing", "it is starting"),
        _ => Condition::new(PROGRESSING, false, "AsExpected", "every object is healthy"),
    };
    let mut conditions = Conditions::default();
    for condition in [
        Condition::new(APPLIED, true, "AppliedManifestWorkComplete", "every manifest is applied"),
        Condition::new(AVAILABLE, true, "ResourcesAvailable", "every object is available"),
        progress,
    ] {
        conditions.set(condition.observed(generation), since);
    }
    let manifests = (0..).zip(spec.manifests()).map(|(ordinal, manifest)| ManifestStatus {
        resource_meta: resource_meta(ordinal, manifest),
        conditions: conditions.clone(),
        status_feedback: Default::default(),
    });
    let resource_status = ResourceStatus { manifests: manifests.collect() };
    if phase == WorkPhase::Deleted {
        let deleted = Condition::new(DELETED, true, "ManifestsDeleted", "the work's objects are gone");
        conditions.set(deleted.observed(generation), since);
    }
    ManifestWorkStatus { conditions, resource_status, traceparent: None }
}

fn resource_meta(ordinal: i32, manifest: &RawValue) -> ResourceMeta {
    let Manifest { api_version, kind, metadata: ManifestMetadata { name, namespace } } =
        serde_json::from_str(manifest.get()).unwrap_or_default();
    let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
    let resource = format!("{}s", kind.to_lowercase());
    ResourceMeta { ordinal, group: group.into(), version: version.into(), kind, resource, name, namespace }
}
