//! Presents a planned work to its agent as a ManifestWork. No I/O.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kube::api::ObjectMeta;
use windrose_cloudevents::OUTBOUND_SOURCE;
use windrose_cloudevents::work::{Delivery, WireSpec, WorkPresence, derived_uid};
use windrose_shards::PlannedWork;

use crate::source::{ObjectVersion, Payload, SourceObject};

/// A planned work's uid, which is the same under every work driver.
pub(super) fn uid_of(cluster: &str, name: &str) -> String {
    derived_uid(OUTBOUND_SOURCE, cluster, name)
}

pub(super) fn version_of(uid: &str, PlannedWork { entry, .. }: &PlannedWork) -> ObjectVersion {
    ObjectVersion {
        uid: uid.into(),
        number: entry.assignment.generation,
        deleting: entry.assignment.deleted.is_some(),
    }
}

/// The version of a [`placeholder`].
pub(super) fn placeholder_version(cluster: &str, name: &str) -> ObjectVersion {
    ObjectVersion { uid: uid_of(cluster, name).into(), number: i64::MAX, deleting: false }
}

/// A work whose revision is missing is not deliverable, so the agent keeps what it has.
pub(super) fn desired_work(work: PlannedWork) -> SourceObject {
    let assignment = &work.entry.assignment;
    let is_deliverable = work.template.is_some() && work.lacks_contents().is_none();
    let mut hasher = DefaultHasher::new();
    (assignment.generation, &assignment.revision, &assignment.placement, &assignment.labels, is_deliverable)
        .hash(&mut hasher);
    let uid = uid_of(&work.key.namespace, &work.key.name);
    SourceObject {
        name: work.key.name.clone(),
        version: version_of(&uid, &work),
        change_hash: hasher.finish(),
        is_deliverable,
        lacks_status: !work.is_reported(),
        bundle: work.bundle_name().map(Box::from),
        payload: Payload::Planned(Box::new(move || delivery(uid.clone(), &work))),
    }
}

/// Stands in for a work whose plan shard cannot be read. It is never sent, but keeps the agent's copy from looking
/// deleted.
pub(super) fn placeholder(cluster: &str, name: &Arc<str>) -> SourceObject {
    SourceObject {
        name: name.clone(),
        version: placeholder_version(cluster, name),
        change_hash: 0,
        is_deliverable: false,
        lacks_status: false,
        bundle: None,
        payload: Payload::Planned(Box::new(|| Err("its plan shard cannot be read".to_owned()))),
    }
}

fn delivery(uid: String, work: &PlannedWork) -> Result<Delivery, String> {
    let assignment = &work.entry.assignment;
    // An agent that has applied the last spec needs none to clean up.
    let has_last_spec =
        assignment.deleted.is_some() && work.reported_generation() == Some(assignment.generation - 1);
    let spec = match work.spec() {
        Err(_) if has_last_spec => None,
        spec => Some(
            WireSpec::of_spec(spec?.get()).map_err(|_| "its spec is not a valid ManifestWork spec")?.into(),
        ),
    };
    Ok(Delivery {
        metadata: ObjectMeta { uid: Some(uid.clone()), ..work.metadata() },
        uid,
        generation: assignment.generation,
        presence: if assignment.deleted.is_some() { WorkPresence::Terminating } else { WorkPresence::Live },
        spec,
        status: None,
    })
}
