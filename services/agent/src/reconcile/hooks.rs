//! Runs the hooks of one stage in their order, and cleans up after those that are not due.

use std::collections::HashSet;

use windrose_api::work::HookStyle;

use super::apply::Pass;
use super::pace::RETRY;
use crate::lifecycle::{Operation, Run, Stage, Step, is_runnable};
use crate::status::{Applied, Finding, Health, Presence};

impl Pass<'_> {
    /// Returns the position of the hook that has yet to succeed, if any.
    pub(super) async fn run_hooks(&mut self, step: &Step, operation: &Operation) -> Option<usize> {
        // After a failure the earlier hooks are cleaned up, and must not be created again.
        let failed = step.hooks.iter().copied().find(|&position| self.has_failed(position, step, operation));
        for position in step.hooks.iter().copied().filter(|&position| failed.is_none_or(|at| at == position))
        {
            if !self.run_hook(position, step, operation).await {
                return Some(position);
            }
        }
        None
    }

    /// Whether the hook has run and failed. That stands until a retry.
    pub(super) fn has_failed(&self, position: usize, step: &Step, operation: &Operation) -> bool {
        let run = self.hook_run(position, step, operation);
        run.result(&self.record.finished_runs).is_some_and(|result| result.failure().is_some())
    }

    pub(super) fn hook_run(&self, position: usize, step: &Step, operation: &Operation) -> Run {
        Run::of_hook(&self.spec.manifests[position], operation, step.event, self.retry)
    }

    /// Applies the delete policies of every hook outside `due`. `has_failed` says that the operation has.
    pub(super) async fn clean_up_hooks(&mut self, due: &HashSet<usize>, stage: Stage, has_failed: bool) {
        let spec = self.spec;
        let idle = (0..spec.manifests.len()).filter(|position| !due.contains(position));
        let hooks = idle.filter_map(|position| {
            Some((spec.manifests[position].hook()?, self.placed[position].target.as_ref().ok()?))
        });
        let hooks: Vec<_> =
            hooks.filter(|(_, target)| self.record.entries.contains_key(&target.id())).collect();
        // A Job of an earlier operation may still need its account and its configuration.
        let is_any_running = hooks
            .iter()
            .any(|(_, target)| self.memory.slots.get(&target.id()).is_some_and(|slot| slot.is_running()));
        for (hook, target) in hooks {
            let Some(slot) = self.memory.slots.get_mut(&target.id()) else { continue };
            // Argo CD keeps its hooks to the end of the operation, and Helm to the end of their stage.
            let is_kept = hook.style == HookStyle::Argo && stage != Stage::Done && !has_failed;
            match slot.clean_up_hook(self.agent, &self.record.owner, hook, is_kept || is_any_running).await {
                Ok(uid) => self.found.push((target, uid)),
                Err(error) if error.is_stale() => self.alarm.within(RETRY.first),
                Err(error) => {
                    tracing::warn!(object = %target, %error, "cannot clean up after a hook");
                    self.alarm.within(self.agent.sync_interval);
                }
            }
        }
    }

    /// Returns whether it has succeeded.
    async fn run_hook(&mut self, position: usize, step: &Step, operation: &Operation) -> bool {
        let manifest = &self.spec.manifests[position];
        let Some(hook) = manifest.hook() else { return true };
        let run = self.hook_run(position, step, operation);
        let mut finding = self.converge(position, Some(run.clone())).await;
        let result = run.result(&self.record.finished_runs).map(|result| result.failure());
        let name = step.event.name(hook.style);
        let has_succeeded = finding.as_mut().is_some_and(|finding| match result {
            _ if finding.applied != Applied::Yes => false,
            Some(None) => true,
            Some(Some(cause)) => {
                finding.applied = Applied::Failed(format!("the {name} hook failed: {cause}"));
                false
            }
            None if is_runnable(&manifest.identity.group, &manifest.identity.kind) => {
                describe_running(finding, name);
                false
            }
            // Helm waits for nothing but Jobs and Pods.
            None if hook.style == HookStyle::Helm => {
                finding.observation.assessment = None;
                true
            }
            None => finding.is_ready(),
        });
        self.findings.insert(position, finding);
        has_succeeded
    }
}

/// A hook that has not ended is never healthy, even if its pod is ready.
fn describe_running(finding: &mut Finding, event: &str) {
    let health = match finding.observation.assessment.take().map(|assessment| assessment.health) {
        Some(Health::Degraded(cause)) => Health::Degraded(format!("the {event} hook cannot finish: {cause}")),
        Some(Health::Progressing(cause)) => {
            Health::Progressing(format!("the {event} hook is running: {cause}"))
        }
        Some(Health::Healthy) | None => Health::Progressing(format!("the {event} hook is running")),
    };
    finding.observation.assessment = Some(health.into());
    if finding.presence == Presence::Absent {
        finding.presence = Presence::NotNeeded;
    }
}
