//! One run of a Job or a hook: how its object is recognised, and what is remembered once it has finished.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use windrose_api::work::HookEvent;

use super::{Operation, OperationKind, short_hash};
use crate::cluster::Kind;
use crate::json;
use crate::status::true_condition;
use crate::work::{Manifest, ManifestIdentity};

/// On an AppliedManifestWork: its [`FinishedRuns`], as JSON.
pub(crate) const FINISHED_RUNS_ANNOTATION: &str = "windrose.dev/finished-runs";
/// Keeps a Job that removes itself until its result is recorded, even while the agent is down.
pub(crate) const RESULT_FINALIZER: &str = "windrose.dev/job-result";

/// On the object: the id of the run that it belongs to.
const RUN_ANNOTATION: &[&str] = &["metadata", "annotations", "windrose.dev/run"];
/// On the object: the value of `lifecycle.retry` under which it was last written, unless that is 0.
const RETRY_ANNOTATION: &[&str] = &["metadata", "annotations", "windrose.dev/retry"];
/// Annotations are limited in size, so only so many failures keep their cause, and only so much of it.
const MAX_CAUSES: usize = 100;
const MAX_CAUSE_BYTES: usize = 500;

/// One execution of a Job or a hook. Its id is annotated on the object, so that it is not executed twice.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub(crate) id: String,
    /// A run that failed is repeated when this changes.
    pub(crate) retry: i64,
    pub(crate) is_hook: bool,
    /// An object of an earlier run is deleted even where it could be updated.
    recreates: bool,
    /// A retry also replaces an object that has not failed, but whose pod does not start.
    retries_pending: bool,
}

/// Results by run id, for only the runs that the work's spec still asks for.
pub(crate) type FinishedRuns = BTreeMap<String, FinishedRun>;

/// The result of a run, which outlives its object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FinishedRun {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    failure: Option<Failure>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Failure {
    cause: String,
    /// A prefix of the object's uid, which distinguishes it from the object of a retry.
    uid: String,
    retry: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunState {
    /// No pod is ready or has succeeded, so deleting the object interrupts nothing. Kinds that do not run are always
    /// pending.
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// What to do about the object of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RunAction {
    /// The run has finished, whether or not its object is still there.
    Keep,
    /// Create the object, or update it in place.
    Apply,
    /// Delete the object of an earlier run, and create a new one.
    Recreate,
}

/// Whether objects of the kind run to completion.
pub(crate) fn is_runnable(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("batch", "Job") | ("", "Pod") | ("argoproj.io", "Workflow"))
}

pub(crate) fn add_result_finalizer(body: &mut Value) {
    let declared = json::items(&body["metadata"]["finalizers"]).iter().cloned();
    let finalizers = declared.chain([RESULT_FINALIZER.into()]).collect();
    json::set(body, &["metadata", "finalizers"], finalizers);
}

pub(crate) fn has_result_finalizer(object: &Value) -> bool {
    json::items(&object["metadata"]["finalizers"]).iter().any(|name| name == RESULT_FINALIZER)
}

impl Run {
    /// A Job that is not a hook runs once for each version of its manifest.
    pub(crate) fn of_job(manifest: &Manifest, retry: i64) -> Self {
        Self {
            id: short_hash(manifest.content_hash()),
            retry,
            is_hook: false,
            recreates: false,
            retries_pending: true,
        }
    }

    /// A hook runs once for each event of an operation.
    pub(crate) fn of_hook(manifest: &Manifest, operation: &Operation, event: HookEvent, retry: i64) -> Self {
        let ManifestIdentity { group, kind, namespace, name } = &manifest.identity;
        let id = short_hash(&format!("{}/{event:?}/{group}/{kind}/{namespace}/{name}", operation.id));
        let recreates =
            is_runnable(group, kind) || manifest.hook().is_some_and(|hook| hook.delete_before_creation);
        // A deletion retries on a timer, which is no reason to replace a pod that is slow to start.
        let retries_pending = is_runnable(group, kind) && operation.kind != OperationKind::Delete;
        Self { id, retry, is_hook: true, recreates, retries_pending }
    }

    /// Annotates a manifest as belonging to this run.
    pub(crate) fn annotate(&self, manifest: &mut Value) {
        json::set(manifest, RUN_ANNOTATION, self.id.as_str().into());
        if self.retries_pending && self.retry != 0 {
            json::set(manifest, RETRY_ANNOTATION, self.retry.to_string().into());
        }
    }

    /// The id of the run that an object belongs to.
    pub(crate) fn id_of(object: &Value) -> Option<&str> {
        json::get(object, RUN_ANNOTATION).as_str()
    }

    /// The run's result. `None` if the run has not finished, or is due for a retry.
    pub(crate) fn result<'a>(&self, finished: &'a FinishedRuns) -> Option<&'a FinishedRun> {
        let is_current =
            |run: &&FinishedRun| run.failure.as_ref().is_none_or(|failure| failure.retry == self.retry);
        finished.get(&self.id).filter(is_current)
    }

    /// Whether the result of this object, and not of an earlier attempt, is recorded.
    pub(crate) fn has_recorded(&self, object: &Value, finished: &FinishedRuns) -> bool {
        let uid = json::text(&object["metadata"]["uid"]);
        let is_of_object =
            |run: &FinishedRun| run.failure.as_ref().is_none_or(|failure| uid.starts_with(&failure.uid));
        finished.get(&self.id).is_some_and(is_of_object)
    }

    /// Records the result of `object`, with the cause if it has failed.
    pub(crate) fn record(&self, finished: &mut FinishedRuns, object: &Value, cause: Option<String>) {
        let has_room = finished.values().filter(|run| run.failure.is_some()).count() < MAX_CAUSES;
        let failure = cause.map(|mut cause| {
            cause.truncate(if has_room { cause.floor_char_boundary(MAX_CAUSE_BYTES) } else { 0 });
            let uid = json::text(&object["metadata"]["uid"]).chars().take(8).collect();
            Failure { cause, uid, retry: self.retry }
        });
        finished.insert(self.id.clone(), FinishedRun { failure });
    }

    /// If `live` belongs to this run and has ended, its result must have been recorded. `may_delete` is false for an
    /// object that holds data or that is not the app's.
    pub(crate) fn action(
        &self,
        live: Option<(&Value, RunState)>,
        finished: &FinishedRuns,
        may_delete: bool,
    ) -> RunAction {
        let Some((object, state)) = live.filter(|_| self.result(finished).is_none()) else {
            return if self.result(finished).is_some() { RunAction::Keep } else { RunAction::Apply };
        };
        let is_outdated = match Self::id_of(object) {
            Some(id) if id == self.id && state == RunState::Pending => {
                let written_under = json::text(json::get(object, RETRY_ANNOTATION)).parse().unwrap_or(0);
                self.retries_pending && written_under < self.retry
            }
            Some(id) if id == self.id => state == RunState::Failed,
            Some(_) => self.recreates || state.has_ended(),
            // A Job from an agent that did not annotate runs may belong to this run.
            None => self.recreates,
        };
        if is_outdated && may_delete { RunAction::Recreate } else { RunAction::Apply }
    }
}

impl FinishedRun {
    /// The cause of the failure. `None` if the run has succeeded.
    pub(crate) fn failure(&self) -> Option<&str> {
        self.failure
            .as_ref()
            .map(|failure| if failure.cause.is_empty() { "no cause is known" } else { &*failure.cause })
    }
}

impl RunState {
    pub(crate) fn of(kind: &Kind, object: &Value) -> Self {
        let status = &object["status"];
        let is_any = |pods: &str| status[pods].as_i64().is_some_and(|count| count > 0);
        let has_uncounted = !json::items(&status["uncountedTerminatedPods"]["succeeded"]).is_empty();
        match (kind.group_kind(), json::text(&status["phase"])) {
            (("batch", "Job"), _) if true_condition(object, "Complete").is_some() => Self::Succeeded,
            (("batch", "Job"), _) if true_condition(object, "Failed").is_some() => Self::Failed,
            (("batch", "Job"), _) if is_any("ready") || is_any("succeeded") || has_uncounted => Self::Running,
            ((group, name), _) if !is_runnable(group, name) => Self::Pending,
            (_, "Succeeded") => Self::Succeeded,
            (_, "Failed" | "Error") => Self::Failed,
            (("", "Pod"), _) if true_condition(object, "Ready").is_none() => Self::Pending,
            (_, "Running") => Self::Running,
            _ => Self::Pending,
        }
    }

    pub(crate) fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::RunAction::{Apply, Keep, Recreate};
    use super::RunState::{Failed, Pending, Running, Succeeded};
    use super::*;

    fn job(retry: i64) -> Run {
        Run { id: "ours".to_owned(), retry, is_hook: false, recreates: false, retries_pending: true }
    }

    fn object(run: Option<&str>, uid: &str) -> Value {
        json!({"metadata": {"uid": uid, "annotations": {"windrose.dev/run": run}}})
    }

    #[test]
    fn a_run_with_no_result_replaces_only_what_is_outdated() {
        let hook = Run { is_hook: true, recreates: true, ..job(0) };
        for (run, run_id, state, may_delete, expected) in [
            (job(0), Some("ours"), Running, true, Apply),
            (job(1), Some("ours"), Running, true, Apply),
            (job(1), Some("ours"), Pending, true, Recreate),
            (job(0), Some("earlier"), Running, true, Apply),
            (job(0), Some("earlier"), Succeeded, true, Recreate),
            (job(0), None, Succeeded, true, Apply),
            (hook.clone(), Some("ours"), Pending, true, Apply),
            (hook.clone(), None, Succeeded, true, Recreate),
            (hook, Some("earlier"), Pending, false, Apply),
        ] {
            let action = run.action(Some((&object(run_id, "u"), state)), &FinishedRuns::new(), may_delete);
            assert_eq!(action, expected, "{run:?} {run_id:?} {state:?}");
        }
    }

    #[test]
    fn a_result_outlives_its_object_and_only_a_failure_is_retried() {
        let live = object(Some("ours"), "first");
        for (cause, on_retry) in [(None, Keep), (Some("no".to_owned()), Recreate)] {
            let mut finished = FinishedRuns::new();
            let state = if cause.is_some() { Failed } else { Succeeded };
            job(0).record(&mut finished, &live, cause.clone());
            assert_eq!(job(0).action(None, &finished, true), Keep);
            assert_eq!(job(0).result(&finished).unwrap().failure(), cause.as_deref());
            assert_eq!(job(1).action(Some((&live, state)), &finished, true), on_retry);
            assert_eq!(job(1).has_recorded(&object(Some("ours"), "second"), &finished), cause.is_none());
        }
    }
}
