//! Computes a work's status. Nothing here does I/O.

mod diagnosis;
mod feedback;
mod health;
mod observation;
mod report;
mod rules;
mod summary;
mod truncate;

pub(crate) use diagnosis::{
    EventView, PodView, RelatedObjects, RelatedQuery, ReplicaSetView, StorageClassView,
};
pub(crate) use feedback::FeedbackRules;
pub(crate) use health::{HealthAssessment, ObjectHealth, assess, true_condition};
pub(crate) use observation::Observation;
pub(crate) use report::{
    ApplyState, ManifestResult, ObjectPresence, PreviousStatus, deleting, failed, report,
};
pub(crate) use rules::ConditionRules;
pub(crate) use windrose_cloudevents::work::is_agent_condition as is_ours;

/// Condition: something else keeps changing the object, and repairs are being spaced out.
const CONTESTED: &str = "Contested";
