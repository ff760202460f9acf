//! What a record remembers about a work that came as an event, since its source may remember nothing.

use serde::{Deserialize, Serialize};
use windrose_api::condition::Conditions;
use windrose_api::work::{
    APPLIED, COMPLETE, DEGRADED, ManifestStatus, ManifestWorkStatus, PROGRESSING, StatusFeedback,
};

use crate::work::Work;

/// On an AppliedManifestWork: a [`Memo`], as JSON.
pub(crate) const MEMO_ANNOTATION: &str = "windrose.dev/delivered-work";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memo {
    pub uid: String,
    pub source: String,
    /// The part of the status that keeps what has run to its end from running again, and says how it ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    completed: Option<ManifestWorkStatus>,
}

impl Memo {
    /// `None` for a ManifestWork that the agent reads itself, which has its own status.
    pub(crate) fn new(work: &Work, status: &ManifestWorkStatus) -> Option<Self> {
        let source = work.source.as_deref()?.to_owned();
        let essential = |conditions: &Conditions| {
            let mut conditions = conditions.clone();
            conditions.retain(|it| [APPLIED, COMPLETE, PROGRESSING, DEGRADED].contains(&&*it.r#type));
            conditions
        };
        let mut completed =
            ManifestWorkStatus { conditions: essential(&status.conditions), ..Default::default() };
        completed.resource_status.manifests.extend(complete(status).map(|it| ManifestStatus {
            resource_meta: it.resource_meta.clone(),
            conditions: essential(&it.conditions),
            status_feedback: StatusFeedback::default(),
        }));
        let completed = Some(completed).filter(|it| !it.resource_status.is_empty());
        Some(Self { uid: work.uid.clone(), source, completed })
    }

    /// The noted status, if the source has not heard of all that has completed.
    pub(crate) fn more_complete_than(&self, stored: &ManifestWorkStatus) -> Option<&ManifestWorkStatus> {
        self.completed.as_ref().filter(|noted| complete(noted).count() > complete(stored).count())
    }
}

fn complete(status: &ManifestWorkStatus) -> impl Iterator<Item = &ManifestStatus> {
    status.resource_status.manifests.iter().filter(|it| it.conditions.is_true(COMPLETE))
}
