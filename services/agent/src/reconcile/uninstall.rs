//! What comes before the removal of a deleted app's last objects: its other parts, and its delete hooks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use tokio::time::Instant;
use windrose_api::work::{ManifestWorkStatus, ResourceIdentifier};

use super::apply::Pass;
use super::backoff::Alarm;
use super::removal_policy::Fate;
use super::remove::Removal;
use super::sharing::OtherWorks;
use super::{Agent, Memory, Subject};
use crate::cluster::{Kind, Result, Target};
use crate::content::holds_data;
use crate::lifecycle::{Operation, OperationKind, Plan, Stage, Step};
use crate::record::Record;
use crate::status::{Applied, Health, Previous};
use crate::work::{Spec, Work};

/// The deletions of an app's parts reach a cluster within this time of each other.
const PARTS_ARRIVE_WITHIN: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A deleted work gets no new spec, so a delete hook that has failed runs again this often.
const RETRY_SECONDS: i64 = 5 * 60;

impl Agent {
    /// An earlier part of a split app has the CRDs and permissions that the last part's workloads and delete hooks
    /// need, so it is deleted after the last part. Returns what the deletion waits for.
    pub(super) fn await_last_part(&self, work: &Work, since: Instant, requeue: &mut Alarm) -> Option<String> {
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
        spec: &Spec,
        applied_work: &mut Arc<Record>,
        work_state: &mut Memory,
        requeue: &mut Alarm,
    ) -> Result<Option<String>> {
        let stored = applied_work.operation.clone().filter(|stored| stored.kind == OperationKind::Delete);
        let operation = stored.unwrap_or_else(|| Operation::deletion(uuid::Uuid::new_v4().to_string()));
        let plan = Plan::new(spec, &operation);
        let has_hooks = work.runs_hooks(spec) && plan.steps.iter().any(|step| !step.hooks.is_empty());
        if !has_hooks || spec.orphans_all() || applied_work.deleting || operation.stage == Stage::Done {
            return Ok(None);
        }
        let resolved = self.place(spec, work.generation, work_state, requeue).await;
        let no_status = ManifestWorkStatus::default();
        let mut context = Pass::new(
            self,
            (work, spec),
            Previous::new(&no_status),
            &resolved,
            applied_work.clone(),
            work_state,
            requeue,
        );
        context.retry = Timestamp::now().as_second() / RETRY_SECONDS;
        let wait_reason = context.uninstall(&plan, operation).await;
        *applied_work = context.record;
        wait_reason
    }
}

impl Pass<'_> {
    async fn uninstall(&mut self, plan: &Plan, mut operation: Operation) -> Result<Option<String>> {
        if self.record.operation.as_ref() != Some(&operation) && !self.is_installed().await? {
            return Ok(None);
        }
        self.agent.records.note_operation(&mut self.record, &operation).await?;
        self.assign_slots(|manifest| manifest.hook().is_some()).await;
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
            self.agent.records.note_operation(&mut self.record, &operation).await?;
        }
        self.clean_up_hooks(&due, operation.stage, false).await;
        let inventory = self.entries();
        self.record = self.agent.records.save(self.record.clone(), &inventory, None).await?;
        Ok(wait_reason)
    }

    /// Whether deleting the work takes the app off the cluster. It does not if nothing was ever applied, or if
    /// a workload stays because Helm or another work still has it. A delete hook may destroy the app's data.
    async fn is_installed(&mut self) -> Result<bool> {
        self.assign_slots(|_| true).await;
        let is_of_earlier_version = |id| !self.memory.slots.contains_key(id);
        let mut owns_any = self
            .record
            .inventory
            .iter()
            .any(|(id, entry)| !entry.uid.is_empty() && is_of_earlier_version(id));
        let mut declares_any = false;
        for (manifest, resolved) in self.spec.manifests.iter().zip(self.placed) {
            let Some(object_state) =
                resolved.target.as_ref().ok().and_then(|target| self.memory.slots.get(&target.id()))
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
            let owner = &self.record.owner;
            let marks = owner.marks_on(&object);
            let is_ours_alone = marks.referenced
                && marks.owned
                && !owner.shares(&object)
                && self.agent.other_works(owner, &object_state.tracked.target, &live.uid) != OtherWorks::Need;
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
        let mut inventory = self.entries();
        self.found.clear();
        let should_remove = |id: &&ResourceIdentifier| {
            !self.memory.slots.contains_key(id)
                && (id.group.as_str(), id.resource.as_str()) != ("", "namespaces")
        };
        let ids: Vec<_> = inventory.keys().filter(should_remove).cloned().collect();
        let key = Subject::Work(self.work.name.clone());
        let policy = |target: &Target, _: &str| Fate::under(self.spec, target);
        let removal =
            Removal { subject: &key, owner: &self.record.owner, fate: policy, is_last: true, by_waves: true };
        let progress =
            self.agent.remove(&removal, ids.clone(), &mut inventory, self.memory, self.alarm).await;
        self.record = self.agent.records.save(self.record.clone(), &inventory, None).await?;
        let is_done = ids.iter().all(|id| !inventory.contains_key(id));
        Ok((!is_done)
            .then(|| progress.obstacle.unwrap_or_else(|| "the app's objects are being removed".to_owned())))
    }

    /// Says why the deletion waits for a hook. `None` if the hook's namespace is gone or terminating, so that it can
    /// never run.
    async fn describe_hook(
        &mut self,
        position: usize,
        step: &Step,
        operation: &Operation,
    ) -> Result<Option<String>> {
        let meta = &self.placed[position].meta;
        let has_failed = self.has_failed(position, step, operation);
        let result = self.findings.get(&position).and_then(Option::as_ref);
        let health =
            result.and_then(|result| result.observation.assessment.as_ref()).map(|found| &found.health);
        let (cause, is_stuck) = match (result.map(|result| &result.applied), health) {
            (Some(Applied::Failed(cause)), _) => {
                if !has_failed
                    && !meta.namespace.is_empty()
                    && !self.namespace_is_active(&meta.namespace).await?
                {
                    return Ok(None);
                }
                self.alarm.within(Duration::from_secs(RETRY_SECONDS.unsigned_abs()));
                (format!("{cause}; it will be tried again"), true)
            }
            (_, Some(Health::Degraded(cause))) => (cause.clone(), true),
            (Some(Applied::Waiting(cause)), _) | (_, Some(Health::Progressing(cause))) => {
                (cause.clone(), false)
            }
            _ => ("the hook has not finished".to_owned(), false),
        };
        let applied_work = &self.record.owner.name;
        let remedy =
            format!("; to skip it, run `kubectl delete appliedmanifestwork {applied_work}` on the cluster");
        Ok(Some(format!("{meta}: {cause}{}", if is_stuck { &remedy } else { "" })))
    }

    async fn namespace_is_active(&self, name: &str) -> Result<bool> {
        let target = Target::new(Kind::of::<Namespace>(false), "", name);
        let Some(live) = self.agent.api.get(&target).await? else { return Ok(false) };
        Ok(live.parse(&target.kind)?["metadata"]["deletionTimestamp"].is_null())
    }
}
