//! Runs the hooks of one stage in their order, and cleans up after those that are not due.

use std::collections::HashSet;

use windrose_api::work::HookStyle;

use super::apply::ApplyContext;
use super::backoff::RETRY;
use crate::lifecycle::{Operation, OperationStep, Run, Stage, is_runnable};
use crate::status::{ApplyState, ManifestResult, ObjectHealth, ObjectPresence};

impl ApplyContext<'_> {
    /// Returns the position of the hook that has yet to succeed, if any.
    pub(super) async fn run_hooks(&mut self, step: &OperationStep, operation: &Operation) -> Option<usize> {
        // After a failure the earlier hooks are cleaned up, and must not be created again.
        let failed = step.hooks.iter().copied().find(|&position| self.has_failed(position, step, operation));
        for position in step
            .hooks
            .iter()
            .copied()
            .filter(|&position| failed.is_none_or(|failed_position| failed_position == position))
        {
            if !self.run_hook(position, step, operation).await {
                return Some(position);
            }
        }
        None
    }

    /// Whether the hook has run and failed. It stays failed until a retry.
    pub(super) fn has_failed(&self, position: usize, step: &OperationStep, operation: &Operation) -> bool {
        let run = self.hook_run(position, step, operation);
        run.result(&self.applied_work.finished_runs).is_some_and(|result| result.failure().is_some())
    }

    pub(super) fn hook_run(&self, position: usize, step: &OperationStep, operation: &Operation) -> Run {
        Run::of_hook(&self.spec.manifests[position], operation, step.event, self.retry)
    }

    /// Applies the delete policies of every hook outside `due`. `has_failed` says that the operation has failed.
    pub(super) async fn clean_up_hooks(&mut self, due: &HashSet<usize>, stage: Stage, has_failed: bool) {
        let spec = self.spec;
        let idle = (0..spec.manifests.len()).filter(|position| !due.contains(position));
        let hooks = idle.filter_map(|position| {
            Some((spec.manifests[position].hook()?, self.resolved[position].target.as_ref().ok()?))
        });
        let hooks: Vec<_> =
            hooks.filter(|(_, target)| self.applied_work.inventory.contains_key(&target.id())).collect();
        // A Job of an earlier operation may still need its account and its configuration.
        let is_any_running = hooks.iter().any(|(_, target)| {
            self.work_state.objects.get(&target.id()).is_some_and(|object_state| object_state.is_running())
        });
        for (hook, target) in hooks {
            let Some(object_state) = self.work_state.objects.get_mut(&target.id()) else { continue };
            // Argo CD keeps its hooks to the end of the operation, and Helm to the end of their stage.
            let is_kept = hook.style == HookStyle::Argo && stage != Stage::Done && !has_failed;
            match object_state
                .clean_up_hook(self.reconciler, &self.applied_work.owner, hook, is_kept || is_any_running)
                .await
            {
                Ok(uid) => self.observed_uids.push((target, uid)),
                Err(error) if error.is_stale() => self.requeue.within(RETRY.first),
                Err(error) => {
                    tracing::warn!(object = %target, %error, "cannot clean up after a hook");
                    self.requeue.within(self.reconciler.sync_interval);
                }
            }
        }
    }

    /// Returns whether the hook has succeeded.
    async fn run_hook(&mut self, position: usize, step: &OperationStep, operation: &Operation) -> bool {
        let manifest = &self.spec.manifests[position];
        let Some(hook) = manifest.hook() else { return true };
        let run = self.hook_run(position, step, operation);
        let mut result = self.apply_manifest(position, Some(run.clone())).await;
        let run_failure = run.result(&self.applied_work.finished_runs).map(|finished| finished.failure());
        let name = step.event.name(hook.style);
        let has_succeeded = result.as_mut().is_some_and(|result| match run_failure {
            _ if result.applied != ApplyState::Yes => false,
            Some(None) => true,
            Some(Some(cause)) => {
                result.applied = ApplyState::Failed(format!("the {name} hook failed: {cause}"));
                false
            }
            None if is_runnable(&manifest.identity.group, &manifest.identity.kind) => {
                describe_running(result, name);
                false
            }
            // Helm waits for nothing but Jobs and Pods.
            None if hook.style == HookStyle::Helm => {
                result.observation.assessment = None;
                true
            }
            None => result.is_ready(),
        });
        self.results.insert(position, result);
        has_succeeded
    }
}

/// A hook that has not ended is never healthy, even if its pod is ready.
fn describe_running(result: &mut ManifestResult, event: &str) {
    let health = match result.observation.assessment.take().map(|assessment| assessment.health) {
        Some(ObjectHealth::Degraded(cause)) => {
            ObjectHealth::Degraded(format!("the {event} hook cannot finish: {cause}"))
        }
        Some(ObjectHealth::Progressing(cause)) => {
            ObjectHealth::Progressing(format!("the {event} hook is running: {cause}"))
        }
        Some(ObjectHealth::Healthy) | None => {
            ObjectHealth::Progressing(format!("the {event} hook is running"))
        }
    };
    result.observation.assessment = Some(health.into());
    if result.presence == ObjectPresence::Absent {
        result.presence = ObjectPresence::NotNeeded;
    }
}
