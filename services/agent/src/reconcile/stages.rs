//! Takes an app through an install, an upgrade or a rollback: hooks, each sync wave, and hooks again.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::HookStyle;

use super::apply::ApplyContext;
use crate::cluster::{Kind, Result};
use crate::content::holds_data;
use crate::lifecycle::{ExistingInstall, Operation, OperationPlan, OperationStep, Run, Stage, is_runnable};
use crate::status::{ApplyState, ManifestResult, ObjectPresence};

/// Helm's post hooks wait this long for the app to be healthy, and then run anyway, as they would under Helm
/// without `--wait`. Some charts' pods need what those hooks do.
const HELM_HEALTH_TIMEOUT: Duration = Duration::from_secs(2 * 60);

/// Where a reconcile has left an operation.
enum OperationProgress<'p> {
    Done,
    /// This step waits for the manifest at this position.
    Waiting(&'p OperationStep, usize),
    /// The manifest at this position comes next, and an earlier step may just have installed its kind.
    NeedsDiscovery(usize),
}

impl ApplyContext<'_> {
    /// The operation for the present manifests. `None` for a work that needs none.
    pub(super) async fn operation(&mut self) -> Result<Option<Operation>> {
        let version = || self.spec.version();
        let id = || uuid::Uuid::new_v4().to_string();
        let operation = match &self.applied_work.operation {
            _ if !self.work.runs_hooks(self.spec) => return Ok(None),
            Some(stored) if stored.version == version() => return Ok(Some(stored.clone())),
            Some(stored) => stored.next(id(), version(), self.work.is_rollback()),
            None if self.spec.has_stages() => {
                Operation::first(id(), version(), self.existing_install().await?)
            }
            None => return Ok(None),
        };
        tracing::info!(work = &*self.work.name, kind = ?operation.kind, stage = ?operation.stage, "new operation");
        self.work_state.last_wave_applied = None;
        self.reconciler.applied_works.save_operation(&mut self.applied_work, &operation).await?;
        Ok(Some(operation))
    }

    /// Gives each manifest its result. Returns the ids of the hooks' runs.
    pub(super) async fn run_stages(&mut self, mut operation: Operation) -> Result<Vec<String>> {
        let plan = OperationPlan::new(self.spec, &operation);
        self.create_prerequisites(&plan, operation.stage).await;
        let mut due = HashSet::new();
        let mut has_failed = false;
        match self.advance_operation(&plan, &mut operation).await? {
            OperationProgress::Done => {}
            OperationProgress::NeedsDiscovery(position) => {
                self.work_state.unresolved = None;
                self.requeue.within(Duration::ZERO);
                self.results.insert(position, None);
                return Ok(self.run_ids(&plan, &operation));
            }
            OperationProgress::Waiting(step, blocker) => {
                if !self.has_failed(blocker, step, &operation) {
                    due.extend(&step.hooks);
                }
                has_failed = self.results.values().flatten().any(ManifestResult::has_failed);
                if has_failed {
                    due.extend(self.run_failure_hooks(&plan.on_failure, &operation).await);
                }
                self.report_waiting(&plan, step, &format!("waits for {}", self.resolved[blocker].meta)).await;
            }
        }
        self.clean_up_hooks(&due, operation.stage, has_failed).await;
        for (position, resolved) in self.resolved.iter().enumerate() {
            let idle =
                || Some(ManifestResult::new(&resolved.meta, ApplyState::Yes, ObjectPresence::NotNeeded));
            self.results.entry(position).or_insert_with(idle);
        }
        Ok(self.run_ids(&plan, &operation))
    }

    /// Applies the objects of the stages that have begun, and starts further stages until one must wait.
    async fn advance_operation<'p>(
        &mut self,
        plan: &'p OperationPlan,
        operation: &mut Operation,
    ) -> Result<OperationProgress<'p>> {
        for step in &plan.steps {
            self.apply_in_order(&step.objects).await;
            if step.stage < operation.stage {
                continue;
            }
            let next = plan.after(step.stage);
            let unfinished_hook = self.run_hooks(step, operation).await;
            if let Some(blocker) = unfinished_hook.or_else(|| self.unready_object(step, next)) {
                return Ok(OperationProgress::Waiting(step, blocker));
            }
            // A hook of two stages is reported as the later one finds it.
            step.hooks.iter().for_each(|position| drop(self.results.remove(position)));
            operation.stage = next.map_or(Stage::Done, |next| next.stage);
            self.reconciler.applied_works.save_operation(&mut self.applied_work, operation).await?;
            let mut manifests = next.iter().flat_map(|next| next.objects.iter().chain(&next.hooks));
            if let Some(&position) = manifests.find(|&&position| self.resolved[position].target.is_err()) {
                return Ok(OperationProgress::NeedsDiscovery(position));
            }
        }
        Ok(OperationProgress::Done)
    }

    /// The first object of a wave that keeps the next step from starting.
    fn unready_object(&mut self, step: &OperationStep, next: Option<&OperationStep>) -> Option<usize> {
        let first_without = |test: fn(&ManifestResult) -> bool| {
            let passes =
                |position: &usize| self.results.get(position).and_then(Option::as_ref).is_some_and(test);
            step.objects.iter().copied().find(|position| !passes(position))
        };
        if let Some(unapplied) = first_without(|result| result.applied == ApplyState::Yes) {
            return Some(unapplied);
        }
        let unready = first_without(ManifestResult::is_ready)?;
        let is_helm_hook = |position: &usize| {
            self.spec.manifests[*position].hook().is_some_and(|hook| hook.style == HookStyle::Helm)
        };
        if next.is_some_and(|next| {
            next.stage == Stage::PostHooks && !next.hooks.is_empty() && next.hooks.iter().all(is_helm_hook)
        }) {
            let deadline =
                *self.work_state.last_wave_applied.get_or_insert_with(Instant::now) + HELM_HEALTH_TIMEOUT;
            if deadline <= Instant::now() {
                return None;
            }
            self.requeue.at(deadline);
        }
        Some(unready)
    }

    /// Hooks and early waves may need the app's namespaces and CRDs. One that exists is updated in its own wave.
    async fn create_prerequisites(&mut self, plan: &OperationPlan, stage: Stage) {
        let later = plan.steps.iter().filter(|step| step.stage > stage).flat_map(|step| &step.objects);
        for &position in later {
            let Ok(target) = &self.resolved[position].target else { continue };
            let Some(object_state) = self.work_state.objects.get(&target.id()) else { continue };
            if is_prerequisite(&target.kind) && matches!(object_state.tracked.read().await, Ok(None)) {
                self.apply_manifest(position, None).await;
            }
        }
    }

    /// Returns the hooks that are still needed.
    async fn run_failure_hooks<'p>(&mut self, step: &'p OperationStep, operation: &Operation) -> &'p [usize] {
        let runnable = step.hooks.iter().copied().filter(|&position| {
            let identity = &self.spec.manifests[position].identity;
            is_runnable(&identity.group, &identity.kind)
        });
        let last_has_ended = runnable.last().is_some_and(|last| {
            self.hook_run(last, step, operation).result(&self.applied_work.finished_runs).is_some()
        });
        if last_has_ended || step.hooks.iter().any(|&position| self.has_failed(position, step, operation)) {
            return &[];
        }
        // The status reports the failure, and not these hooks.
        let results = std::mem::take(&mut self.results);
        self.run_hooks(step, operation).await;
        self.results = results;
        &step.hooks
    }

    /// Reports what each manifest that has not started waits for. Its object is not written.
    async fn report_waiting(&mut self, plan: &OperationPlan, current: &OperationStep, cause: &str) {
        let steps = plan.steps.iter().filter(|step| step.stage >= current.stage);
        for &position in steps.flat_map(|step| step.objects.iter().chain(&step.hooks)) {
            if self.results.contains_key(&position) {
                continue;
            }
            let resolved = &self.resolved[position];
            let object_state = resolved
                .target
                .as_ref()
                .ok()
                .and_then(|target| self.work_state.objects.get_mut(&target.id()));
            let presence = match object_state {
                _ if self.spec.manifests[position].hook().is_some() => ObjectPresence::NotNeeded,
                Some(object_state) => object_state.presence().await,
                None => ObjectPresence::Unresolved,
            };
            self.results.insert(
                position,
                Some(ManifestResult::new(&resolved.meta, ApplyState::Waiting(cause.to_owned()), presence)),
            );
        }
    }

    /// The runs whose results may still be asked for.
    pub(super) fn run_ids(&self, plan: &OperationPlan, operation: &Operation) -> Vec<String> {
        let steps = plan.steps.iter().chain([&plan.on_failure]).filter(|_| operation.stage != Stage::Done);
        let runs = steps
            .flat_map(|step| step.hooks.iter().map(|&position| self.hook_run(position, step, operation)));
        runs.map(|Run { id, .. }| id).collect()
    }

    /// Finds what the cluster already has of the app, before the first operation writes anything.
    async fn existing_install(&self) -> Result<ExistingInstall> {
        if self.previous.is_applied(self.work.generation) {
            return Ok(ExistingInstall::SameVersion);
        }
        let mut is_installed = false;
        let mut is_same = true;
        for (position, resolved) in self.resolved.iter().enumerate().take(self.spec.workload_len) {
            let Ok(target) = &resolved.target else { continue };
            let Some(object_state) = self.work_state.objects.get(&target.id()) else { continue };
            let manifest = &self.spec.manifests[position];
            let Some(live) = object_state.tracked.read().await? else {
                // An earlier agent took a hook for an ordinary object, and one may have removed itself.
                is_same &=
                    manifest.hook().is_some() && self.applied_work.inventory.contains_key(&target.id());
                continue;
            };
            let object = live.parse(&target.kind)?;
            let is_labelled = self.applied_work.owner.marks_on(&object).watched;
            let is_recorded =
                self.applied_work.inventory.get(&target.id()).is_some_and(|entry| entry.uid == live.uid);
            // Such objects outlive an uninstall.
            let is_leftover = holds_data(&target.kind)
                || manifest.directives.keep
                || !object["metadata"]["deletionTimestamp"].is_null();
            is_installed |=
                !is_leftover && (is_recorded || (manifest.hook().is_none() && shows_an_install(&object)));
            let desired = self.task(position, target).desired(target).await;
            is_same &= is_labelled && desired.is_ok_and(|desired| desired.was_written_to(&object));
        }
        let has_left = |id| !self.work_state.objects.contains_key(id);
        let has_old_objects =
            self.applied_work.inventory.iter().any(|(id, entry)| !entry.uid.is_empty() && has_left(id));
        Ok(match is_installed {
            true if is_same && !has_old_objects => ExistingInstall::SameVersion,
            false if !has_old_objects => ExistingInstall::Nothing,
            _ => ExistingInstall::OtherVersion,
        })
    }
}

/// Whether objects of the kind are created before the hooks, which may need them. They affect nothing that runs.
fn is_prerequisite(kind: &Kind) -> bool {
    matches!(&*kind.name, "Namespace" | "CustomResourceDefinition")
}

/// Whether the object shows that the app is installed. A ConfigMap or a Secret alone may have been created in
/// preparation.
fn shows_an_install(object: &Value) -> bool {
    !object["metadata"]["annotations"]["meta.helm.sh/release-name"].is_null()
        || object["apiVersion"] == "apps/v1"
}
