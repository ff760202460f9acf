//! What comes before the removal of a deleted app's last objects: its other parts, and its delete hooks.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use tokio::time::Instant;
use windrose_api::work::{ManifestWorkStatus, ResourceIdentifier};

use super::apply::Pass;
use super::pace::Alarm;
use super::remove::{Fate, Removal};
use super::{Agent, Memory, Subject};
use crate::cluster::{Kind, Result, Target};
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
    /// An earlier part of a split app has the CRDs and permissions that the last part's workloads and delete
    /// hooks need. Returns what it waits for.
    pub(super) fn await_last_part(&self, work: &Work, since: Instant, alarm: &mut Alarm) -> Option<String> {
        let app = work.app().filter(|_| work.is_earlier_part())?;
        let mut works = self.hub.works().into_iter();
        let last = works.find(|other| {
            other.app() == Some(app)
                && !other.is_earlier_part()
                && (other.deleting || since.elapsed() < PARTS_ARRIVE_WITHIN)
        })?;
        alarm.within(POLL_INTERVAL);
        Some(format!("waits for the deletion of the work {}", last.name))
    }

    /// Runs the pre-delete hooks, removes the app's objects, and runs the post-delete hooks. Returns what
    /// that waits for. Deleting the AppliedManifestWork skips the hooks.
    pub(super) async fn run_delete_hooks(
        &self,
        work: &Work,
        spec: &Spec,
        record: &mut Arc<Record>,
        memory: &mut Memory,
        alarm: &mut Alarm,
    ) -> Result<Option<String>> {
        let plan = Plan::new(spec, OperationKind::Delete);
        let has_hooks = work.runs_hooks(spec) && plan.steps.iter().any(|step| !step.hooks.is_empty());
        let operation = match &record.operation {
            _ if !has_hooks || spec.orphans_all() || record.deleting => return Ok(None),
            Some(stored) if stored.kind == OperationKind::Delete => stored.clone(),
            _ if self.is_taken_over(work, spec) => return Ok(None),
            // Nothing of the app has been applied.
            Some(Operation { kind: OperationKind::Install, stage: Stage::PreHooks, .. }) => return Ok(None),
            _ => Operation::deletion(uuid::Uuid::new_v4().to_string()),
        };
        self.records.note_operation(record, &operation).await?;
        let placed = self.place(spec, work.generation, memory, alarm).await;
        let no_status = ManifestWorkStatus::default();
        let mut pass =
            Pass::new(self, (work, spec), Previous::new(&no_status), &placed, record.clone(), memory, alarm);
        pass.retry = Timestamp::now().as_second() / RETRY_SECONDS;
        let obstacle = pass.uninstall(&plan, operation).await;
        *record = pass.record;
        obstacle
    }

    /// Whether another work goes on running one of its workloads, as when an app has got a new name. Then
    /// nothing is being uninstalled, and a hook that deletes the app's data must not run.
    fn is_taken_over(&self, work: &Work, spec: &Spec) -> bool {
        let identities = spec.manifests.iter().map(|manifest| &manifest.identity);
        let workloads: HashSet<_> = identities.filter(|identity| identity.group == "apps").collect();
        let works = self.hub.works();
        let others = works.iter().filter(|other| other.name != work.name && !other.deleting);
        let mut manifests =
            others.filter_map(|other| other.spec.as_ref().ok()).flat_map(|spec| &spec.manifests);
        manifests.any(|manifest| workloads.contains(&manifest.identity))
    }
}

impl Pass<'_> {
    async fn uninstall(&mut self, plan: &Plan, mut operation: Operation) -> Result<Option<String>> {
        if operation.stage == Stage::Done {
            return Ok(None);
        }
        self.assign_slots(|manifest| manifest.hook().is_some()).await;
        let mut obstacle = None;
        let mut due = HashSet::new();
        for step in &plan.steps {
            obstacle = match step.stage {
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
            if obstacle.is_some() {
                break;
            }
            operation.stage = plan.after(step.stage).map_or(Stage::Done, |next| next.stage);
            self.agent.records.note_operation(&mut self.record, &operation).await?;
        }
        self.clean_up_hooks(&due, operation.stage, false).await;
        let entries = self.entries();
        self.record = self.agent.records.save(self.record.clone(), &entries, None).await?;
        Ok(obstacle)
    }

    /// All but the hooks, and the namespaces in which they run.
    async fn remove_objects(&mut self) -> Result<Option<String>> {
        let mut entries = self.entries();
        self.found.clear();
        let goes = |id: &&ResourceIdentifier| {
            !self.memory.slots.contains_key(id)
                && (id.group.as_str(), id.resource.as_str()) != ("", "namespaces")
        };
        let left: Vec<_> = entries.keys().filter(goes).cloned().collect();
        let subject = Subject::Work(self.work.name.clone());
        let fate = |target: &Target, _: &str| Fate::under(self.spec, &target.id());
        let removal =
            Removal { subject: &subject, owner: &self.record.owner, fate, is_last: true, by_waves: true };
        let progress = self.agent.remove(&removal, left.clone(), &mut entries, self.memory, self.alarm).await;
        self.record = self.agent.records.save(self.record.clone(), &entries, None).await?;
        let is_done = left.iter().all(|id| !entries.contains_key(id));
        Ok((!is_done)
            .then(|| progress.obstacle.unwrap_or_else(|| "the app's objects are being removed".to_owned())))
    }

    /// `None` if the hook's namespace is gone or going, so that it can never run.
    async fn describe_hook(
        &mut self,
        position: usize,
        step: &Step,
        operation: &Operation,
    ) -> Result<Option<String>> {
        let meta = &self.placed[position].meta;
        let has_failed = self.has_failed(position, step, operation);
        let finding = self.findings.get(&position).and_then(Option::as_ref);
        let health =
            finding.and_then(|finding| finding.observation.assessment.as_ref()).map(|found| &found.health);
        let (cause, is_stuck) = match (finding.map(|finding| &finding.applied), health) {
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
        let record = &self.record.owner.name;
        let remedy =
            format!("; to skip it, run `kubectl delete appliedmanifestwork {record}` on the cluster");
        Ok(Some(format!("{meta}: {cause}{}", if is_stuck { &remedy } else { "" })))
    }

    async fn namespace_is_active(&self, name: &str) -> Result<bool> {
        let target = Target::new(Kind::of::<Namespace>(false), "", name);
        let Some(live) = self.agent.api.get(&target).await? else { return Ok(false) };
        Ok(live.parse(&target.kind)?["metadata"]["deletionTimestamp"].is_null())
    }
}
