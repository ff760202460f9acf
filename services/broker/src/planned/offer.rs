//! A planned work, as the ManifestWork that an agent takes it for. No I/O.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use kube::api::ObjectMeta;
use windrose_cloudevents::OUTBOUND_SOURCE;
use windrose_cloudevents::work::{Bundle, Delivery, Presence, derived_uid};
use windrose_shards::PlannedWork;

use crate::source::{Content, Offer, Stamp};

/// The same under every driver.
pub(super) fn uid_of(cluster: &str, name: &str) -> String {
    derived_uid(OUTBOUND_SOURCE, cluster, name)
}

pub(super) fn stamp(uid: &str, PlannedWork { entry, .. }: &PlannedWork) -> Stamp {
    Stamp { uid: uid.into(), version: entry.order.generation, deleting: entry.order.deleted.is_some() }
}

/// That of a [`placeholder`].
pub(super) fn stamp_in_doubt(cluster: &str, name: &str) -> Stamp {
    Stamp { uid: uid_of(cluster, name).into(), version: i64::MAX, deleting: false }
}

/// One whose revision is missing is held back, and the agent keeps what it has.
pub(super) fn offer(work: PlannedWork) -> Offer {
    let order = &work.entry.order;
    let is_claimed = work.template.is_some();
    let mut revision = DefaultHasher::new();
    (order.generation, &order.revision, &order.placement, &order.labels, is_claimed).hash(&mut revision);
    let uid = uid_of(&work.key.namespace, &work.key.name);
    Offer {
        name: work.key.name.clone(),
        stamp: stamp(&uid, &work),
        revision: revision.finish(),
        is_claimed,
        lacks_status: !work.is_reported(),
        content: Content::Planned(Box::new(move || delivery(uid.clone(), &work))),
    }
}

/// Stands for a work whose plan cannot be read. It is never sent, and keeps the agent's from looking deleted.
pub(super) fn placeholder(cluster: &str, name: &Arc<str>) -> Offer {
    Offer {
        name: name.clone(),
        stamp: stamp_in_doubt(cluster, name),
        revision: 0,
        is_claimed: false,
        lacks_status: false,
        content: Content::Planned(Box::new(|| Err("its plan cannot be read".to_owned()))),
    }
}

fn delivery(uid: String, work: &PlannedWork) -> Result<Delivery, String> {
    let order = &work.entry.order;
    // An agent that has applied the last spec needs none to clean up.
    let has_last_spec = order.deleted.is_some() && work.reported_generation() == Some(order.generation - 1);
    let bundle = match work.spec() {
        Err(_) if has_last_spec => None,
        spec => Some(Bundle::of_spec(spec?.get()).map_err(|_| "its spec is not that of a work")?.into()),
    };
    Ok(Delivery {
        metadata: ObjectMeta { uid: Some(uid.clone()), ..work.metadata() },
        uid,
        generation: order.generation,
        presence: if order.deleted.is_some() { Presence::Terminating } else { Presence::Live },
        bundle,
        status: None,
    })
}
