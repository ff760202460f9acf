//! What comes before the removal of a deleted app's last objects: its other parts, and its delete hooks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use tokio::time::Instant;
use windrose_api::work::{ManifestWorkStatus, ResourceIdentifier};

use super::apply::ApplyContext;
use super::backoff::RequeueTimer;
use super::removal_policy::RemovalPolicy;
use super::remove::RemovalParams;
use super::sharing::OtherWorksUse;
use super::{Reconciler, WorkKey, WorkState};
use crate::applied_work::AppliedWork;
use crate::cluster::{Kind, Result, TargetObject};
use crate::content::holds_data;
use crate::lifecycle::{Operation, OperationKind, OperationPlan, OperationStep, Stage};
use crate::status::{ApplyState, ObjectHealth, PreviousStatus};
use crate::work::{Work, WorkSpec};

/// The deletions of an app's parts reach a cluster within this time of each other.
const PARTS_ARRIVE_WITHIN: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A deleted work gets no new spec, so a delete hook that has failed runs again this often.
const RETRY_SECONDS: i64 = 5 * 60;

impl Reconciler {
    /// An earlier part of a split app has the CRDs and permissions that the last part's workloads and delete hooks
    /// need, so it is deleted after the last part. Returns what the deletion waits for.
    pub(super) fn await_last_part(
        &self,
        work: &Work,
        since: Instant,
        requeue: &mut RequeueTimer,
    ) -> Option<String> {
        work.is_earlier_part().then_some(())?;
        let mut works = self.hub.works().into_iter();
        let last = works.find(|other| {
            other.is_of_same_app(work)
                && !other.is_earlier_part()
                && (other.deleting || since.elapsed() < PARTS_ARRIVE_WITHIN)
        })?;
        requeue.within(POLL_INTERVAL);
        Some(format!("waits for the deletion of the work {}", last.name))
    }

    /// Runs the pre-delete hooks, removes the app's objects, and runs the post-delete hooks. Returns what the deletion
    /// waits for. Deleting the AppliedManifestWork skips the hooks.
    pub(super) async fn run_delete_hooks(
        &self,
        work: &Work,
        spec: &WorkSpec,
        applied_work: &mut Arc<AppliedWork>,
        work_state: &mut WorkState,
        requeue: &mut RequeueTimer,
    ) -> Result<Option<String>> {
        let stored = applied_work.operation.clone().filter(|stored| stored.kind == OperationKind::Delete);
        let operation = stored.unwrap_or_else(|| Operation::deletion(uuid::Uuid::new_v4().to_string()));
        let plan = OperationPlan::new(spec, &operation);
        let has_hooks = work.runs_hooks(spec) && plan.steps.iter().any(|step| !step.hooks.is_empty());
        if !has_hooks || spec.orphans_all() || applied_work.deleting || operation.stage == Stage::Done {
            return Ok(None);
        }
        let resolved = self.resolve_manifests(spec, work.generation, work_state, requeue).await;
        let no_status = ManifestWorkStatus::default();
        let mut context = ApplyContext::new(
            self,
            (work, spec),
            PreviousStatus::new(&no_status),
            &resolved,
            applied_work.clone(),
            work_state,
            requeue,
        );
        context.retry = Timestamp::now().as_second() / RETRY_SECONDS;
        let wait_reason = context.uninstall(&plan, operation).await;
        *applied_work = context.applied_work;
        wait_reason
    }
}

impl ApplyContext<'_> {
    async fn uninstall(&mut self, plan: &OperationPlan, mut operation: Operation) -> Result<Option<String>> {
        if self.applied_work.operation.as_ref() != Some(&operation) && !self.is_installed().await? {
            return Ok(None);
        }
        self.reconciler.applied_works.save_operation(&mut self.applied_work, &operation).await?;
        self.track_objects(|manifest| manifest.hook().is_some()).await;
        let mut wait_reason = None;
        let mut due = HashSet::new();
        for step in &plan.steps {
            wait_reason = match step.stage {
                stage if stage < operation.stage => continue,
                Stage::Wave(_) => self.remove_objects().await?,
                _ => match self.run_hooks(step, &operation).await {
                    Some(blocker) => {
                        due.extend(step.hooks.iter().filter(|_| !self.has_failed(blocker, step, &operation)));
                        self.describe_hook(blocker, step, &operation).await?
                    }
                    None => None,
                },
            };
            if wait_reason.is_some() {
                break;
            }
            operation.stage = plan.after(step.stage).map_or(Stage::Done, |next| next.stage);
            self.reconciler.applied_works.save_operation(&mut self.applied_work, &operation).await?;
        }
        self.clean_up_hooks(&due, operation.stage, false).await;
        let inventory = self.inventory();
        self.applied_work =
            self.reconciler.applied_works.save_inventory(self.applied_work.clone(), &inventory, None).await?;
        Ok(wait_reason)
    }

    /// Whether deleting the work takes the app off the cluster. It does not if nothing was ever applied, or if
    /// a workload stays because Helm or another work still has it. A delete hook may destroy the app's data.
    async fn is_installed(&mut self) -> Result<bool> {
        self.track_objects(|_| true).await;
        let is_of_earlier_version = |id| !self.work_state.objects.contains_key(id);
        let mut owns_any = self
            .applied_work
            .inventory
            .iter()
            .any(|(id, entry)| !entry.uid.is_empty() && is_of_earlier_version(id));
        let mut declares_any = false;
        for (manifest, resolved) in self.spec.manifests.iter().zip(self.resolved) {
            let Some(object_state) =
                resolved.target.as_ref().ok().and_then(|target| self.work_state.objects.get(&target.id()))
            else {
                continue;
            };
            let kind = &object_state.tracked.target.kind;
            // Such objects may exist before the app, or after it.
            if manifest.hook().is_some()
                || manifest.directives.keep
                || holds_data(kind)
                || object_state.tracked.is_by_name()
            {
                continue;
            }
            declares_any = true;
            let Some(live) = object_state.tracked.read().await? else { continue };
            let object = live.parse(kind)?;
            let owner = &self.applied_work.owner;
            let marks = owner.marks_on(&object);
            let is_ours_alone = marks.referenced
                && marks.owned
                && !owner.shares(&object)
                && self.reconciler.other_works(owner, &object_state.tracked.target, &live.uid)
                    != OtherWorksUse::Need;
            if kind.group == "apps" && !is_ours_alone {
                return Ok(false);
            }
            owns_any |= is_ours_alone;
        }
        Ok(owns_any || !declares_any)
    }

    /// Removes the app's objects, except for the hooks and the namespaces in which they run. Returns what the removal
    /// waits for.
    async fn remove_objects(&mut self) -> Result<Option<String>> {
        let mut inventory = self.inventory();
        self.observed_uids.clear();
        let should_remove = |id: &&ResourceIdentifier| {
            !self.work_state.objects.contains_key(id)
                && (id.group.as_str(), id.resource.as_str()) != ("", "namespaces")
        };
        let ids: Vec<_> = inventory.keys().filter(should_remove).cloned().collect();
        let key = WorkKey::Work(self.work.name.clone());
        let policy = |target: &TargetObject, _: &str| RemovalPolicy::from_spec(self.spec, target);
        let removal = RemovalParams {
            key: &key,
            owner: &self.applied_work.owner,
            policy,
            is_last: true,
            by_waves: true,
        };
        let progress = self
            .reconciler
            .remove(&removal, ids.clone(), &mut inventory, self.work_state, self.requeue)
            .await;
        self.applied_work =
            self.reconciler.applied_works.save_inventory(self.applied_work.clone(), &inventory, None).await?;
        let is_done = ids.iter().all(|id| !inventory.contains_key(id));
        Ok((!is_done).then(|| {
            progress.wait_reason.unwrap_or_else(|| "the app's objects are being removed".to_owned())
        }))
    }

    /// Says why the deletion waits for a hook. `None` if the hook's namespace is gone or terminating, so that it can
    /// never run.
    async fn describe_hook(
        &mut self,
        position: usize,
        step: &OperationStep,
        operation: &Operation,
    ) -> Result<Option<String>> {
        let meta = &self.resolved[position].meta;
        let has_failed = self.has_failed(position, step, operation);
        let result = self.results.get(&position).and_then(Option::as_ref);
        let health =
            result.and_then(|result| result.observation.assessment.as_ref()).map(|found| &found.health);
        let (cause, is_stuck) = match (result.map(|result| &result.applied), health) {
            (Some(ApplyState::Failed(cause)), _) => {
                if !has_failed
                    && !meta.namespace.is_empty()
                    && !self.namespace_is_active(&meta.namespace).await?
                {
                    return Ok(None);
                }
                self.requeue.within(Duration::from_secs(RETRY_SECONDS.unsigned_abs()));
                (format!("{cause}; it will be tried again"), true)
            }
            (_, Some(ObjectHealth::Degraded(cause))) => (cause.clone(), true),
            (Some(ApplyState::Waiting(cause)), _) | (_, Some(ObjectHealth::Progressing(cause))) => {
                (cause.clone(), false)
            }
            _ => ("the hook has not finished".to_owned(), false),
        };
        let applied_work = &self.applied_work.owner.name;
        let remedy =
            format!("; to skip it, run `kubectl delete appliedmanifestwork {applied_work}` on the cluster");
        Ok(Some(format!("{meta}: {cause}{}", if is_stuck { &remedy } else { "" })))
    }

    async fn namespace_is_active(&self, name: &str) -> Result<bool> {
        let target = TargetObject::new(Kind::of::<Namespace>(false), "", name);
        let Some(live) = self.reconciler.api.get(&target).await? else { return Ok(false) };
        Ok(live.parse(&target.kind)?["metadata"]["deletionTimestamp"].is_null())
    }
}
