//! What a work's status means for a rollout. Direct delivery stores the types that can be serialized.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_api::work::{
    APPLIED, AVAILABLE, COMPLETE, DEGRADED, DELETING, ManifestWorkSpec, ManifestWorkStatus, PROGRESSING,
    PRUNE_PENDING, ResourceMeta, WORK_RESTORED,
};
use windrose_rollout::Progress;

/// The agent's condition for an object that another controller keeps changing.
const CONTESTED: &str = "Contested";
/// Bounds the memory that one work's report can take.
const MAX_MESSAGE_BYTES: usize = 1024;

/// What the status of a work's current generation means for a rollout.
#[derive(Debug)]
pub struct WorkOutcome {
    pub flags: TrueConditions,
    pub progress: Progress,
    pub cause: Option<Cause>,
}

/// The conditions that are True for the work's current generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrueConditions {
    /// The agent has said whether it could apply this generation.
    pub reported: bool,
    pub applied: bool,
    pub available: bool,
    pub progressing: bool,
    pub degraded: bool,
    /// The work was restored from a backup, and its cluster has objects that the work lacks. The work's next change
    /// prunes them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_extra_objects: bool,
}

/// An object on a managed cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectName {
    pub group: Box<str>,
    pub kind: Box<str>,
    pub namespace: Box<str>,
    pub name: Box<str>,
}

/// Why a work has not succeeded. A work that has succeeded has a cause only as a warning: another controller keeps
/// changing one of its objects, or objects are left over from before a restore.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "StoredCause", into = "StoredCause")]
pub struct Cause {
    pub object: Option<ObjectName>,
    /// The object, if there is one, and then the message.
    text: Box<str>,
    /// Where the message starts in `text`.
    message_from: usize,
}

/// The serialized form of a [`Cause`].
#[derive(Serialize, Deserialize)]
struct StoredCause {
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<ObjectName>,
    message: String,
}

impl From<Cause> for StoredCause {
    fn from(cause: Cause) -> Self {
        Self { message: cause.message().to_owned(), object: cause.object }
    }
}

impl From<StoredCause> for Cause {
    fn from(StoredCause { object, message }: StoredCause) -> Self {
        let object = object.map(|stored| {
            let [group, kind, namespace, name] =
                [stored.group, stored.kind, stored.namespace, stored.name].map(String::from);
            ResourceMeta { group, kind, namespace, name, ..ResourceMeta::default() }
        });
        Self::new(object.as_ref(), &message)
    }
}

impl Cause {
    pub fn new(object: Option<&ResourceMeta>, message: &str) -> Self {
        let prefix = object.map(|object| format!("{object}: ")).unwrap_or_default();
        let message = message.strip_prefix(&prefix).unwrap_or(message);
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        Self {
            object: object.map(ObjectName::from),
            text: format!("{prefix}{message}").into(),
            message_from: prefix.len(),
        }
    }

    /// Like "Deployment default/web: 0 of 2 replicas are ready".
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text without the object.
    pub fn message(&self) -> &str {
        &self.text[self.message_from..]
    }
}

impl From<&ResourceMeta> for ObjectName {
    fn from(meta: &ResourceMeta) -> Self {
        let [group, kind, namespace, name] =
            [&meta.group, &meta.kind, &meta.namespace, &meta.name].map(|text| text.as_str().into());
        Self { group, kind, namespace, name }
    }
}

impl WorkOutcome {
    /// `started` is when the generation was sent: nothing counts as having happened before.
    pub fn of(
        status: &ManifestWorkStatus,
        generation: i64,
        started: Timestamp,
        has_health_rule: impl FnOnce() -> bool,
    ) -> Self {
        let report = GenerationStatus { status, generation, started };
        let (progress, cause) = report.outcome(has_health_rule);
        Self { flags: report.true_conditions(), progress, cause }
    }
}

/// Whether a work's spec asks for a `Progressing` or `Degraded` condition.
pub fn has_health_rule(spec: &RawValue) -> bool {
    // Most works have no rule at all, and a search for the word is far cheaper than parsing.
    spec.get().contains("conditionRules")
        && serde_json::from_str::<ManifestWorkSpec>(spec.get()).map_or(true, |spec| {
            let of_team = spec.executor.iter().flat_map(|executor| &executor.status_rules);
            let mut rules =
                spec.manifest_configs.iter().chain(of_team).flat_map(|config| &config.condition_rules);
            rules.any(|rule| [PROGRESSING, DEGRADED].contains(&rule.condition.as_str()))
        })
}

/// The status of one generation of a work.
struct GenerationStatus<'a> {
    status: &'a ManifestWorkStatus,
    generation: i64,
    started: Timestamp,
}

impl GenerationStatus<'_> {
    fn true_conditions(&self) -> TrueConditions {
        let is_true = |r#type| self.current(r#type).is_some_and(Condition::is_true);
        TrueConditions {
            reported: self.current(APPLIED).is_some(),
            applied: is_true(APPLIED),
            available: is_true(AVAILABLE),
            progressing: is_true(PROGRESSING),
            degraded: is_true(DEGRADED),
            has_extra_objects: self.extra_objects().is_some(),
        }
    }

    fn extra_objects(&self) -> Option<&Condition> {
        self.current(PRUNE_PENDING).filter(|unpruned| unpruned.reason == WORK_RESTORED)
    }

    fn outcome(&self, has_health_rule: impl FnOnce() -> bool) -> (Progress, Option<Cause>) {
        let running = Progress::Running { since: self.started };
        if let Some(deleting) = self.current(DELETING).filter(|deleting| deleting.is_true()) {
            let since = self.started.max(deleting.last_transition_time);
            return (Progress::Running { since }, Some(Cause::new(None, &deleting.message)));
        }
        let Some(applied) = self.current(APPLIED) else { return (running, None) };
        if applied.is_false() {
            return (Progress::Failed, Some(self.cause(applied)));
        }
        if !applied.is_true() {
            // Some manifests wait for a hook or an earlier sync wave. The health conditions then say what is
            // unfinished.
            let if_true = |r#type| self.current(r#type).filter(|condition| condition.is_true());
            return match if_true(DEGRADED) {
                Some(degraded) => (Progress::Failed, Some(self.cause(degraded))),
                None => (running, Some(self.cause(if_true(PROGRESSING).unwrap_or(applied)))),
            };
        }
        let is_outdated =
            |r#type| self.status.conditions.get(r#type).is_some() && self.current(r#type).is_none();
        if is_outdated(PROGRESSING) || is_outdated(DEGRADED) {
            return (running, None);
        }
        let progressing = self.current(PROGRESSING);
        let degraded = self.current(DEGRADED);
        let settled = progressing.is_some_and(Condition::is_false);
        // `Progressing=False` overrides `Degraded=True`, as in Open Cluster Management.
        if let Some(degraded) = degraded.filter(|degraded| degraded.is_true() && !settled) {
            return (Progress::Failed, Some(self.cause(degraded)));
        }
        let unsettled = progressing.filter(|_| !settled);
        // A Job that has succeeded may have been deleted since, so `Available` is ignored.
        let has_ended = settled && self.current(COMPLETE).is_some_and(Condition::is_true);
        let available = self.current(AVAILABLE).filter(|_| !has_ended);
        if let Some(reason) = unsettled.or(available.filter(|available| !available.is_true())) {
            let since = self.started.max(reason.last_transition_time);
            return (Progress::Running { since }, Some(self.cause(reason)));
        }
        if settled || (available.is_some() && (degraded.is_some() || !has_health_rule())) {
            let contested = self.current(CONTESTED).filter(|contested| contested.is_true());
            let extra = || self.extra_objects().map(|unpruned| Cause::new(None, &unpruned.message));
            let cause = contested.map(|contested| self.cause(contested)).or_else(extra);
            return (Progress::Succeeded { since: self.healthy_since() }, cause);
        }
        (running, None)
    }

    fn current(&self, r#type: &str) -> Option<&Condition> {
        self.status.conditions.current(r#type, self.generation)
    }

    /// When the work became healthy. A new generation need not flip any of the work's conditions, but it renews each
    /// manifest's `Applied`. Without those times, a cluster that reported late would skip its soak time.
    fn healthy_since(&self) -> Timestamp {
        let manifests = self
            .status
            .resource_status
            .manifests
            .iter()
            .filter_map(|manifest| manifest.conditions.get(APPLIED));
        let work =
            [APPLIED, AVAILABLE, PROGRESSING, DEGRADED].into_iter().filter_map(|r#type| self.current(r#type));
        work.chain(manifests)
            .map(|condition| condition.last_transition_time)
            .fold(self.started, Timestamp::max)
    }

    /// The message of the first manifest that has the same condition as the work, or else that of the work's condition.
    fn cause(&self, condition: &Condition) -> Cause {
        let mut manifests = self.status.resource_status.manifests.iter();
        let first = manifests.find_map(|manifest| {
            let own =
                manifest.conditions.get(&condition.r#type).filter(|own| own.status == condition.status)?;
            Some((&manifest.resource_meta, own))
        });
        let (object, condition) = first.map_or((None, condition), |(object, own)| (Some(object), own));
        let mut message = match (condition.message.as_str(), condition.status) {
            ("", ConditionStatus::True) => format!("{} ({})", condition.r#type, condition.reason),
            ("", _) => format!("not {} ({})", condition.r#type, condition.reason),
            (message, _) => message.to_owned(),
        };
        if let Some(unpruned) = self.current(PRUNE_PENDING) {
            message = format!("{message}; {}", unpruned.message);
        }
        Cause::new(object, &message)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn condition(r#type: &str, status: &str, generation: i64, second: i64, message: &str) -> Value {
        json!({"type": r#type, "status": status, "reason": "Why", "message": message,
               "observedGeneration": generation, "lastTransitionTime": at(second)})
    }

    fn outcome(status: Value, has_rule: bool) -> (Progress, Option<Cause>) {
        GenerationStatus { status: &serde_json::from_value(status).unwrap(), generation: 2, started: at(10) }
            .outcome(|| has_rule)
    }

    /// `Applied=True` is of the current generation and `Applied~True` of the one before.
    fn progress_name(conditions: &str, has_rule: bool) -> &'static str {
        let conditions: Vec<_> = (conditions.split_whitespace())
            .map(|text| {
                let (r#type, status) = text.split_once(['=', '~']).unwrap();
                condition(r#type, status, if text.contains('=') { 2 } else { 1 }, 0, "")
            })
            .collect();
        match outcome(json!({"conditions": conditions}), has_rule).0 {
            Progress::Running { .. } => "running",
            Progress::Succeeded { .. } => "succeeded",
            Progress::Failed => "failed",
        }
    }

    #[test]
    fn conditions_decide_the_progress() {
        for (conditions, expected) in [
            ("", "running"),
            ("Applied~False", "running"),
            ("Applied=False", "failed"),
            ("Applied=True", "running"),
            ("Applied=Unknown Available=True Progressing=False", "running"),
            ("Applied=Unknown Progressing=True Degraded=True", "failed"),
            ("Applied=True Available=True", "succeeded"),
            ("Applied=True Available~True", "running"),
            ("Applied=True Available=True Progressing~False", "running"),
            ("Applied=True Available=True Progressing=False Degraded~False", "running"),
            ("Applied=True Available=True Progressing=True", "running"),
            ("Applied=True Available=True Progressing=Unknown", "running"),
            ("Applied=True Available=True Progressing=True Degraded=True", "failed"),
            ("Applied=True Available=True Degraded=True", "failed"),
            ("Applied=True Available=True Progressing=False Degraded=True", "succeeded"),
            ("Applied=True Available=False Progressing=False", "running"),
            ("Applied=True Progressing=False", "succeeded"),
            ("Applied=True Available=False Progressing=False Complete=True", "succeeded"),
            ("Applied=True Available=False Progressing=True Degraded=True Complete=True", "failed"),
            ("Applied=True Available=False Complete=True", "running"),
        ] {
            assert_eq!(progress_name(conditions, false), expected, "{conditions}");
        }
    }

    #[test]
    fn a_work_with_a_health_rule_waits_for_its_result() {
        assert_eq!(progress_name("Applied=True Available=True", true), "running");
        assert_eq!(progress_name("Applied=True Available=True Degraded=False", true), "succeeded");
    }

    #[test]
    fn a_failure_names_the_object_once() {
        let manifest = |name: &str, status: &str, message: &str| {
            json!({"resourceMeta": {"ordinal": 0, "kind": "Job", "namespace": "ns", "name": name},
                   "conditions": [condition("Applied", status, 2, 0, message)]})
        };
        for message in ["quota exceeded", "Job ns/b: quota exceeded"] {
            let status = json!({"conditions": [condition("Applied", "False", 2, 0, "failed")],
                "resourceStatus": {"manifests": [manifest("a", "True", "done"),
                                                 manifest("b", "False", message)]}});
            let cause = outcome(status, false).1.unwrap();
            assert_eq!((cause.text(), cause.message()), ("Job ns/b: quota exceeded", "quota exceeded"));
        }
    }

    #[test]
    fn a_deletion_and_a_deferred_prune_say_what_they_wait_for() {
        let cause_of = |conditions: &[(&str, &str, &str)]| {
            let conditions =
                conditions.iter().map(|(r#type, status, message)| condition(r#type, status, 2, 0, message));
            outcome(json!({"conditions": conditions.collect::<Value>()}), false).1.unwrap().text().to_owned()
        };
        assert_eq!(
            cause_of(&[("Applied", "False", "refused"), ("Deleting", "True", "finalizers")]),
            "finalizers"
        );
        assert_eq!(
            cause_of(&[("Applied", "False", "refused"), ("PrunePending", "True", "one stays")]),
            "refused; one stays"
        );
    }

    #[test]
    fn a_healthy_work_says_what_its_cluster_has_from_before_a_restore() {
        for (reason, expected) in [(WORK_RESTORED, Some("a stays")), ("ObjectsNotPruned", None)] {
            let mut conditions =
                [APPLIED, AVAILABLE, PRUNE_PENDING].map(|r#type| condition(r#type, "True", 2, 0, "a stays"));
            conditions[2]["reason"] = reason.into();
            let status = serde_json::from_value(json!({"conditions": conditions})).unwrap();
            let outcome = WorkOutcome::of(&status, 2, at(0), || false);
            assert_eq!(outcome.cause.as_ref().map(Cause::text), expected);
            assert_eq!(outcome.flags.has_extra_objects, expected.is_some());
        }
    }

    #[test]
    fn a_late_answer_starts_its_soak_late() {
        let status = json!({
            "conditions": [condition("Applied", "True", 2, 0, ""), condition("Available", "True", 2, 0, "")],
            "resourceStatus": {"manifests": [
                {"resourceMeta": {"ordinal": 0}, "conditions": [condition("Applied", "True", 2, 500, "")]}]}});
        assert_eq!(outcome(status, false).0, Progress::Succeeded { since: at(500) });
    }
}
