//! Computes a work's status. Nothing here does I/O.

mod diagnosis;
mod feedback;
mod health;
mod observation;
mod report;
mod rules;
mod summary;
mod truncate;

pub(crate) use diagnosis::{EventView, Evidence, PodView, Related, ReplicaSetView, StorageClassView};
pub(crate) use feedback::Feedback;
pub(crate) use health::{Assessment, Health, assess, holding};
pub(crate) use observation::Observation;
pub(crate) use report::{Applied, DEFERRED, Finding, Presence, Previous, deleting, failed, report};
pub(crate) use rules::Rules;
pub(crate) use windrose_cloudevents::work::is_agents as is_ours;

/// Condition: something else keeps changing the object, and repairs are being spaced out.
const CONTESTED: &str = "Contested";
