//! The AppliedManifestWorks: what each work has put on the cluster.
//!
//! An object is listed, without a uid, before it is first written. So wherever the agent dies, the
//! record names everything that may need removing. A new record cannot have a status, and carries its
//! first list in an annotation to spare a request.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::work::{
    APPLIED_WORK_FINALIZER, AppliedManifestWork, AppliedManifestWorkSpec, AppliedManifestWorkStatus,
    AppliedResource, ManifestWorkStatus, ResourceIdentifier, WorkVersion,
};
use windrose_controller::{Change, Queue, Watch};
use windrose_telemetry::Readiness;

use crate::cluster::{Api, Error, Kind, Live, Mode, Result, Target};
use crate::content::Owner;
use crate::given::{GIVEN_ANNOTATION, Given};
use crate::lifecycle::{FINISHED_RUNS_ANNOTATION, FinishedRuns, OPERATION_ANNOTATION, Operation};
use crate::memo::{MEMO_ANNOTATION, Memo};
use crate::mirror::Mirror;
use crate::reconcile::Subject;
use crate::work::Work;

/// `appliedResources` as JSON. It counts only until the record has a status.
const PLANNED_ANNOTATION: &str = "windrose.dev/planned-resources";
/// On the record of an earlier part of a split app: the last `lifecycle.part.hash` that was applied and healthy, as JSON.
const APPLIED_PART_ANNOTATION: &str = "windrose.dev/applied-part";
/// On the record of a work that the hub no longer has: the cluster's name, by which the registration half finds it.
pub(crate) const ORPHANED_LABEL: &str = "windrose.dev/orphaned";
pub(crate) const ORPHANED_SINCE_ANNOTATION: &str = "windrose.dev/orphaned-since";
/// Annotations are limited in size. A longer list waits for the status.
const MAX_PLANNED: usize = 50;

/// The objects of a record.
pub(crate) type Entries = BTreeMap<ResourceIdentifier, AppliedResource>;

pub(crate) fn entries(listed: impl IntoIterator<Item = AppliedResource>) -> Entries {
    let keyed = |entry: AppliedResource| {
        let AppliedResource { group, resource, namespace, name, .. } = entry.clone();
        (ResourceIdentifier { group, resource, namespace, name }, entry)
    };
    listed.into_iter().map(keyed).collect()
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "View")]
pub(crate) struct Record {
    pub(crate) owner: Owner,
    pub(crate) spec: AppliedManifestWorkSpec,
    pub(crate) entries: Entries,
    pub(crate) eviction_start: Option<Timestamp>,
    work_version: Option<WorkVersion>,
    pub(crate) deleting: bool,
    pub(crate) is_orphaned: bool,
    pub(crate) given: Option<Given>,
    pub(crate) operation: Option<Operation>,
    pub(crate) finished_runs: FinishedRuns,
    pub(crate) applied_part: Option<String>,
    memo: Option<Arc<Memo>>,
    version: String,
    finalizers: Vec<String>,
}

#[derive(Deserialize)]
struct View {
    metadata: Metadata,
    #[serde(default)]
    spec: AppliedManifestWorkSpec,
    status: Option<AppliedManifestWorkStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    creation_timestamp: String,
    annotations: BTreeMap<String, String>,
    finalizers: Vec<String>,
    deletion_timestamp: Option<String>,
}

impl Metadata {
    fn annotation<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.annotations.get(key)?).ok()
    }
}

impl From<View> for Record {
    fn from(View { metadata, spec, status }: View) -> Self {
        let status = status.unwrap_or_else(|| {
            let applied_resources = metadata.annotation(PLANNED_ANNOTATION).unwrap_or_default();
            AppliedManifestWorkStatus { applied_resources, ..Default::default() }
        });
        Self {
            given: metadata.annotation(GIVEN_ANNOTATION),
            operation: metadata.annotation(OPERATION_ANNOTATION),
            finished_runs: metadata.annotation(FINISHED_RUNS_ANNOTATION).unwrap_or_default(),
            applied_part: metadata.annotation(APPLIED_PART_ANNOTATION),
            memo: metadata.annotation(MEMO_ANNOTATION),
            is_orphaned: metadata.annotations.contains_key(ORPHANED_SINCE_ANNOTATION),
            owner: Owner {
                name: metadata.name.into(),
                uid: metadata.uid,
                created: metadata.creation_timestamp,
            },
            spec,
            entries: entries(status.applied_resources),
            eviction_start: status.eviction_start_time.map(|time| time.0),
            work_version: status.work_version,
            deleting: metadata.deletion_timestamp.is_some(),
            version: metadata.resource_version,
            finalizers: metadata.finalizers,
        }
    }
}

pub(crate) struct Records {
    api: Api,
    kind: Arc<Kind>,
    hub_hash: String,
    agent_id: String,
    mirror: Mutex<Mirror<Record>>,
}

impl Records {
    pub(crate) fn new(api: Api, hub_hash: String, agent_id: Option<&str>) -> Self {
        let agent_id = agent_id.filter(|id| !id.is_empty()).unwrap_or(&hub_hash).to_owned();
        Self {
            api,
            kind: Kind::of::<AppliedManifestWork>(false),
            hub_hash,
            agent_id,
            mirror: Mutex::default(),
        }
    }

    /// Follows the records. `synced` waits from this call for the first listing.
    pub(crate) fn run(&self, agent: Queue<Subject>, synced: &Readiness) -> impl Future + use<'_> {
        Watch::of::<AppliedManifestWork>(self.api.client()).feed(synced, move |change: Change<Record>| {
            let mut mirror = self.mirror.lock();
            match change {
                Change::Seen(key, record) if mirror.is_news(&key.name, &record.version) => {
                    mirror.observe(key.name.clone(), record.version.clone(), Arc::new(record));
                    agent.add(self.subject(key.name));
                }
                Change::Gone(key) => {
                    mirror.remove(&key.name);
                    agent.add(self.subject(key.name));
                }
                Change::Synced => mirror.remove_unwatched().for_each(|name| agent.add(self.subject(name))),
                _ => {}
            }
        })
    }

    pub(crate) fn get(&self, subject: &Subject) -> Option<Arc<Record>> {
        self.mirror.lock().get(&self.name(subject)).cloned()
    }

    /// The works of this hub that have a record.
    pub(crate) fn names(&self) -> HashSet<Arc<str>> {
        self.mirror.lock().values().filter_map(|record| self.work_of(record)).collect()
    }

    pub(crate) fn all(&self) -> Vec<Arc<Record>> {
        self.mirror.lock().values().cloned().collect()
    }

    /// The other records that list the object.
    pub(crate) fn others_listing(&self, owner: &Owner, id: &ResourceIdentifier) -> Vec<Arc<Record>> {
        let lists_it =
            |record: &&Arc<Record>| record.entries.contains_key(id) && record.owner.name != owner.name;
        self.mirror.lock().values().filter(lists_it).cloned().collect()
    }

    pub(crate) async fn mark_orphaned(&self, record: &Record, cluster: &str, since: Timestamp) -> Result<()> {
        self.set_orphaned(record, Some((cluster, since))).await.map(drop)
    }

    async fn set_orphaned(&self, record: &Record, mark: Option<(&str, Timestamp)>) -> Result<Arc<Record>> {
        let labels = json!({ORPHANED_LABEL: mark.map(|(cluster, _)| cluster)});
        let annotations = json!({ORPHANED_SINCE_ANNOTATION: mark.map(|(_, since)| Time(since))});
        self.merge(record, json!({"metadata": {"labels": labels, "annotations": annotations}})).await
    }

    pub(crate) fn memo(&self, work: &str) -> Option<Arc<Memo>> {
        self.get(&Subject::Work(work.into()))?.memo.clone()
    }

    /// By the names of their works.
    pub(crate) fn memos(&self) -> Vec<(Arc<str>, Arc<Memo>)> {
        self.mirror
            .lock()
            .values()
            .filter_map(|record| self.work_of(record).zip(record.memo.clone()))
            .collect()
    }

    /// Brings the work's memo up to date, if it needs one.
    pub(crate) async fn note(&self, work: &Work, status: &ManifestWorkStatus) -> Result<()> {
        let Some(memo) = Memo::new(work, status) else { return Ok(()) };
        if let Some(record) = self.get(&Subject::Work(work.name.clone()))
            && record.memo.as_deref() != Some(&memo)
        {
            self.annotate(&record, MEMO_ANNOTATION, Some(&memo)).await?;
        }
        Ok(())
    }

    pub(crate) async fn note_given(&self, record: &mut Arc<Record>, given: Option<Given>) -> Result<()> {
        if record.given != given {
            *record = self.annotate(record, GIVEN_ANNOTATION, given.as_ref()).await?;
        }
        Ok(())
    }

    pub(crate) async fn note_operation(&self, record: &mut Arc<Record>, operation: &Operation) -> Result<()> {
        if record.operation.as_ref() != Some(operation) {
            *record = self.annotate(record, OPERATION_ANNOTATION, Some(operation)).await?;
        }
        Ok(())
    }

    pub(crate) async fn note_applied_part(&self, record: &mut Arc<Record>, hash: &String) -> Result<()> {
        *record = self.annotate(record, APPLIED_PART_ANNOTATION, Some(hash)).await?;
        Ok(())
    }

    pub(crate) async fn note_finished_runs(
        &self,
        record: &mut Arc<Record>,
        runs: &FinishedRuns,
    ) -> Result<()> {
        if record.finished_runs != *runs {
            let runs = Some(runs).filter(|runs| !runs.is_empty());
            *record = self.annotate(record, FINISHED_RUNS_ANNOTATION, runs).await?;
        }
        Ok(())
    }

    /// Asks the cluster itself.
    pub(crate) async fn fetch(&self, subject: &Subject) -> Result<Option<Arc<Record>>> {
        self.api.get(&self.target(&self.name(subject))).await?.map(|live| live.view()).transpose()
    }

    pub(crate) fn is_ours(&self, record: &Record) -> bool {
        record.spec.agent_id == self.agent_id
    }

    /// The work's record, in good order and listing at least `planned`.
    pub(crate) async fn open(&self, work: &Work, planned: &[&Target]) -> Result<Arc<Record>> {
        let subject = Subject::Work(work.name.clone());
        let spec = AppliedManifestWorkSpec {
            hub_hash: self.hub_hash.clone(),
            manifest_work_name: work.name.to_string(),
            agent_id: self.agent_id.clone(),
        };
        let record = match self.get(&subject) {
            Some(record) => record,
            None => self.create(&self.name(&subject), work, &spec, planned).await?,
        };
        if record.deleting {
            return Err(Error::Changed);
        }
        let mut record = self.hold(record, Some(&spec)).await?;
        if record.is_orphaned {
            record = self.set_orphaned(&record, None).await?;
        }
        let mut listed = entries(planned.iter().map(|target| target.entry("")));
        listed.extend(record.entries.clone());
        self.save(record, &listed, None).await
    }

    /// Makes sure that the record covers the object about to be written: the one with this uid, or with
    /// none, a new one.
    pub(crate) async fn announce(&self, record: &mut Arc<Record>, target: &Target, uid: &str) -> Result<()> {
        let id = target.id();
        if !record.entries.get(&id).is_some_and(|entry| entry.uid.is_empty() || entry.uid == uid) {
            let mut listed = record.entries.clone();
            listed.insert(id, target.entry(""));
            *record = self.save(record.clone(), &listed, None).await?;
        }
        Ok(())
    }

    /// Writes the status, if it differs.
    pub(crate) async fn save(
        &self,
        record: Arc<Record>,
        entries: &Entries,
        eviction_start: Option<Timestamp>,
    ) -> Result<Arc<Record>> {
        if (entries, eviction_start) == (&record.entries, record.eviction_start) {
            return Ok(record);
        }
        self.merge(&record, status_patch(entries, eviction_start)).await
    }

    /// The same after applying `work`. Its version is noted only in a write that adds an object, since only
    /// then could an older version prune something.
    pub(crate) async fn save_applied(
        &self,
        record: Arc<Record>,
        entries: &Entries,
        work: &Work,
    ) -> Result<Arc<Record>> {
        let is_new = |(id, entry): (&ResourceIdentifier, &AppliedResource)| {
            !entry.uid.is_empty() && record.uid_of(id).is_none()
        };
        let earliest = if record.is_restored(work) {
            Some(WorkVersion {
                generation: work.version.generation.saturating_add(1),
                ..work.version.clone()
            })
            .filter(|next| record.work_version.as_ref() != Some(next))
        } else {
            entries.iter().any(is_new).then(|| work.version.clone())
        };
        let Some(earliest) = earliest else { return self.save(record, entries, None).await };
        let mut patch = status_patch(entries, None);
        patch["status"]["workVersion"] = json!(earliest);
        self.merge(&record, patch).await
    }

    /// Marks the record as being deleted. Its finalizer keeps it until [`Records::release`].
    pub(crate) async fn delete(&self, record: Arc<Record>) -> Result<Arc<Record>> {
        if record.deleting {
            return Ok(record);
        }
        // Without the finalizer it would go at once, and the garbage collector would take the orphans.
        let record = self.hold(record, None).await?;
        let answer =
            self.api.delete(&self.target(&record.owner.name), (&record.owner.uid, &record.version)).await?;
        self.wrote(Some(&record.version), &answer)
    }

    /// Lets a record that is being deleted go, once its objects have.
    pub(crate) async fn release(&self, record: &Record) -> Result<()> {
        let finalizers = record.other_finalizers();
        if finalizers.len() < record.finalizers.len() {
            self.merge(record, json!({"metadata": {"finalizers": finalizers}})).await?;
        }
        Ok(())
    }

    /// Makes sure that the record has our finalizer and, if one is given, this spec.
    async fn hold(&self, record: Arc<Record>, spec: Option<&AppliedManifestWorkSpec>) -> Result<Arc<Record>> {
        let spec = spec.unwrap_or(&record.spec);
        if record.spec == *spec && record.finalizers.iter().any(|held| held == APPLIED_WORK_FINALIZER) {
            return Ok(record);
        }
        let finalizers = [record.other_finalizers(), vec![APPLIED_WORK_FINALIZER]].concat();
        self.merge(&record, json!({"metadata": {"finalizers": finalizers}, "spec": spec})).await
    }

    async fn create(
        &self,
        name: &str,
        work: &Work,
        spec: &AppliedManifestWorkSpec,
        planned: &[&Target],
    ) -> Result<Arc<Record>> {
        let planned: Vec<_> = planned.iter().take(MAX_PLANNED).map(|target| target.entry("")).collect();
        let mut annotations = json!({PLANNED_ANNOTATION: json!(planned).to_string()});
        if let Some(memo) = Memo::new(work, &ManifestWorkStatus::default()) {
            annotations[MEMO_ANNOTATION] = json!(memo).to_string().into();
        }
        if let Some(predecessor) = self.predecessor(work) {
            annotations[FINISHED_RUNS_ANNOTATION] = json!(predecessor.finished_runs).to_string().into();
            if let Some(operation) = &predecessor.operation {
                annotations[OPERATION_ANNOTATION] = json!(operation).to_string().into();
            }
        }
        let body = json!({
            "apiVersion": self.kind.api_version(),
            "kind": self.kind.name,
            "metadata": {
                "name": name,
                "labels": work.labels,
                "annotations": annotations,
                "finalizers": [APPLIED_WORK_FINALIZER],
            },
            "spec": spec,
        });
        self.wrote(None, &*self.api.create(&self.target(name), &body, Mode::Write).await?)
    }

    /// The work's record under another address of the hub, or another driver, if it knows of Jobs or hooks.
    /// They must not run again for that change.
    fn predecessor(&self, work: &Work) -> Option<Arc<Record>> {
        let knows_of_runs = |record: &Record| record.operation.is_some() || !record.finished_runs.is_empty();
        let mirror = self.mirror.lock();
        let mut records = mirror.values().filter(|record| knows_of_runs(record) && !record.deleting);
        records.find(|record| record.spec.manifest_work_name == *work.name).cloned()
    }

    /// Sets an annotation to a value's JSON, or removes it.
    async fn annotate(
        &self,
        record: &Record,
        key: &str,
        value: Option<&impl Serialize>,
    ) -> Result<Arc<Record>> {
        let text = value.and_then(|value| serde_json::to_string(value).ok());
        self.merge(record, json!({"metadata": {"annotations": {key: text}}})).await
    }

    async fn merge(&self, record: &Record, patch: Value) -> Result<Arc<Record>> {
        let guard = (&*record.owner.uid, &*record.version);
        self.wrote(
            Some(&record.version),
            &*self.api.merge(&self.target(&record.owner.name), guard, patch).await?,
        )
    }

    fn wrote(&self, base: Option<&str>, answer: &Live) -> Result<Arc<Record>> {
        let record: Arc<Record> = answer.view()?;
        self.mirror.lock().wrote(&record.owner.name, base, record.version.clone(), record.clone());
        Ok(record)
    }

    fn name(&self, subject: &Subject) -> String {
        match subject {
            Subject::Work(work) => format!("{}-{work}", self.hub_hash),
            Subject::OtherHub(record) => record.to_string(),
        }
    }

    pub(crate) fn subject(&self, name: Arc<str>) -> Subject {
        match name.strip_prefix(&self.hub_hash).and_then(|rest| rest.strip_prefix('-')) {
            Some(work) => Subject::Work(work.into()),
            None => Subject::OtherHub(name),
        }
    }

    fn work_of(&self, record: &Record) -> Option<Arc<str>> {
        match self.subject(record.owner.name.clone()) {
            Subject::Work(name) => Some(name),
            Subject::OtherHub(_) => None,
        }
    }

    fn target(&self, name: &str) -> Target {
        Target::new(self.kind.clone(), "", name)
    }
}

fn status_patch(entries: &Entries, eviction_start: Option<Timestamp>) -> Value {
    let mut listed: Vec<_> = entries.values().collect();
    listed.sort();
    json!({"status": {"appliedResources": listed, "evictionStartTime": eviction_start.map(Time)}})
}

impl Record {
    /// Whether the work seems to come from a backup, which may lack some of the objects, and has not been
    /// changed since.
    pub(crate) fn is_restored(&self, work: &Work) -> bool {
        let is_later = |earliest: &WorkVersion| {
            earliest.uid != work.version.uid || earliest.generation > work.version.generation
        };
        self.work_version.as_ref().is_some_and(is_later)
    }

    /// `None` for an object that is not listed, or is only about to be written.
    pub(crate) fn uid_of(&self, id: &ResourceIdentifier) -> Option<&str> {
        self.entries.get(id).map(|entry| entry.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    fn other_finalizers(&self) -> Vec<&str> {
        self.finalizers.iter().map(String::as_str).filter(|held| *held != APPLIED_WORK_FINALIZER).collect()
    }
}

#[cfg(test)]
mod tests;
