//! What an AppliedManifestWork stores about a work that came as a CloudEvent, since its source may store nothing.

use serde::{Deserialize, Serialize};
use windrose_api::condition::Conditions;
use windrose_api::work::{
    APPLIED, COMPLETE, DEGRADED, ManifestStatus, ManifestWorkStatus, PROGRESSING, StatusFeedback,
};

use crate::work::Work;

/// On an AppliedManifestWork: a [`DeliveredWork`], as JSON.
pub(crate) const DELIVERED_WORK_ANNOTATION: &str = "windrose.dev/delivered-work";

/// What an agent must still know about a work after a restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeliveredWork {
    pub uid: String,
    pub source: String,
    /// The status of the completed manifests. It keeps them from running again, and says how they ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    completed: Option<ManifestWorkStatus>,
}

impl DeliveredWork {
    /// `None` for a ManifestWork that the agent reads itself, which has its own status.
    pub(crate) fn new(work: &Work, status: &ManifestWorkStatus) -> Option<Self> {
        let source = work.source.as_deref()?.to_owned();
        let essential = |conditions: &Conditions| {
            let mut conditions = conditions.clone();
            conditions
                .retain(|condition| [APPLIED, COMPLETE, PROGRESSING, DEGRADED].contains(&&*condition.r#type));
            conditions
        };
        let mut completed =
            ManifestWorkStatus { conditions: essential(&status.conditions), ..Default::default() };
        completed.resource_status.manifests.extend(completed_manifests(status).map(|manifest| {
            ManifestStatus {
                resource_meta: manifest.resource_meta.clone(),
                conditions: essential(&manifest.conditions),
                status_feedback: StatusFeedback::default(),
            }
        }));
        let completed = Some(completed).filter(|status| !status.resource_status.is_empty());
        Some(Self { uid: work.uid.clone(), source, completed })
    }

    /// The saved status, if it has more completed manifests than the status that the source has `stored`.
    pub(crate) fn more_complete_than(&self, stored: &ManifestWorkStatus) -> Option<&ManifestWorkStatus> {
        self.completed
            .as_ref()
            .filter(|saved| completed_manifests(saved).count() > completed_manifests(stored).count())
    }
}

fn completed_manifests(status: &ManifestWorkStatus) -> impl Iterator<Item = &ManifestStatus> {
    status.resource_status.manifests.iter().filter(|manifest| manifest.conditions.is_true(COMPLETE))
}
