//! Hooks, sync waves and Jobs: what must happen once, and in which order. Nothing here does I/O.
//!
//! All progress is stored on the AppliedManifestWork and on the objects, so a restart of the agent neither
//! repeats nor skips anything.

mod operation;
mod plan;
mod run;

pub(crate) use operation::{ExistingInstall, OPERATION_ANNOTATION, Operation, OperationKind, Stage};
pub(crate) use plan::{OperationPlan, OperationStep};
pub(crate) use run::{
    FINISHED_RUNS_ANNOTATION, FinishedRuns, RESULT_FINALIZER, Run, RunAction, RunState, add_result_finalizer,
    has_result_finalizer, is_runnable,
};
use windrose_api::hash;

/// Short, since thousands may share one annotation.
fn short_hash(text: &str) -> String {
    hash::of_bytes(text).chars().take(12).collect()
}
