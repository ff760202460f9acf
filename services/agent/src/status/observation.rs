//! Evaluates feedback rules, condition rules and health on one version of an object.

use jiff::Timestamp;
use serde_json::Value;
use windrose_api::condition::Condition;
use windrose_api::work::{COMPLETE, FeedbackValue, ManifestStatus, STATUS_FEEDBACK_SYNCED};

use super::health::{self, HealthAssessment};
use super::rules::is_from_rule;
use super::{ConditionRules, FeedbackRules};
use crate::cluster::Kind;

/// The feedback, conditions and health read from one version of an object. It outlives the object, as a Job's result
/// must.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observation {
    pub(super) values: Vec<FeedbackValue>,
    /// Whether the feedback could be read, and what the rules found.
    pub(super) conditions: Vec<Condition>,
    pub(crate) assessment: Option<HealthAssessment>,
}

impl Observation {
    pub(crate) fn new(
        kind: &Kind,
        object: &Value,
        (feedback, raw_limit): (Option<&FeedbackRules>, Option<usize>),
        rules: Option<&ConditionRules>,
        now: Timestamp,
    ) -> Self {
        let (values, errors) =
            feedback.map(|feedback| feedback.read(kind, object, raw_limit)).unwrap_or_default();
        let reason = match feedback {
            None => "NoStatusFeedbackSynced",
            Some(_) if errors.is_empty() => "StatusFeedbackSynced",
            Some(_) => "StatusFeedbackSyncFailed",
        };
        let mut conditions =
            vec![Condition::new(STATUS_FEEDBACK_SYNCED, errors.is_empty(), reason, errors.join("; "))];
        conditions.extend(rules.into_iter().flat_map(|rules| rules.evaluate(kind, object)));
        let has_ended =
            conditions.iter().any(|condition| condition.r#type == COMPLETE && condition.is_true());
        Self { values, conditions, assessment: health::assess(kind, object, has_ended, now) }
    }

    /// Restores as much of an earlier observation as the reported status holds.
    pub(crate) fn from_status(reported: Option<&ManifestStatus>) -> Self {
        let Some(reported) = reported else { return Self::default() };
        let is_observed =
            |condition: &&Condition| is_from_rule(condition) || condition.r#type == STATUS_FEEDBACK_SYNCED;
        Self {
            values: reported.status_feedback.values.clone(),
            conditions: reported.conditions.iter().filter(is_observed).cloned().collect(),
            assessment: None,
        }
    }

    /// Drops the conditions whose rules have gone.
    pub(crate) fn limit_to(&mut self, rules: Option<&ConditionRules>) {
        self.conditions.retain(|condition| {
            !is_from_rule(condition) || rules.is_some_and(|rules| rules.mentions(&condition.r#type))
        });
    }

    /// `None` if no rule sets the condition `Complete`.
    pub(crate) fn is_complete(&self) -> Option<bool> {
        self.conditions.iter().find(|condition| condition.r#type == COMPLETE).map(Condition::is_true)
    }
}
