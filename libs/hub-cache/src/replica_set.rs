//! A ManifestWorkReplicaSet with its template left as text.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::cluster::placement_label_value;
use windrose_api::work::{
    self, Approval, CascadeDeletionPolicy, ClusterValue, Dependency, Override, PLACEMENT_ROLLED_OUT,
    PlacementRef, RemovalConfirmation, ReplicaSetStatus, ReplicaSplit, RevisionOrigin, SecretRef,
};
use windrose_controller::{Key, Preconditions, WatchEvent};
use windrose_render::Revision;
use windrose_rollout::history::DesiredRevision;
use windrose_rollout::{FailoverPolicy, GateCompiler, InvalidStrategy, Strategy};
use windrose_telemetry::TraceParent;

use crate::Checkpoint;

const DEFAULT_HISTORY_LIMIT: usize = 10;

/// What the hub's services keep of a ManifestWorkReplicaSet, with its strategies parsed.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "RawReplicaSet")]
pub struct CachedReplicaSet {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    pub terminating: bool,
    pub finalizers: Vec<String>,
    labels: BTreeMap<String, String>,
    /// See [`CachedReplicaSet::PART_OF_ANNOTATION`].
    pub is_earlier_part: bool,
    /// The trace of this generation.
    pub trace: TraceParent,
    /// The revision that the spec describes. `None` if the template has no manifest.
    pub content: Option<Arc<Revision>>,
    /// It has `spec.source`, which gives it its manifests.
    pub has_source: bool,
    /// The source service has yet to report on the spec's source.
    pub awaits_fetch: bool,
    /// The id of `content`.
    pub revision_id: Arc<str>,
    /// Who has made that revision, if admission has recorded it.
    pub origin: Option<RevisionOrigin>,
    /// Each placement once, in the order of the spec.
    pub placements: Vec<ParsedPlacementRef>,
    pub cascade: CascadeDeletionPolicy,
    pub depends_on: Vec<Arc<str>>,
    pub failover: Result<FailoverPolicy, String>,
    pub confirm_removal: Option<RemovalConfirmation>,
    pub history_limit: usize,
    pub paused: bool,
    pub approvals: Vec<Approval>,
    abort_revision: Option<String>,
    rollback_revision: Option<String>,
    retry: Option<i64>,
    pub checkpoint: Option<Checkpoint>,
    pub status: ReplicaSetStatus,
}

/// One entry of `spec.placementRefs`, with its rollout strategy parsed.
#[derive(Clone, Debug)]
pub struct ParsedPlacementRef {
    pub name: String,
    /// The placement's name as a label value.
    pub label: Arc<str>,
    pub strategy: Result<Strategy, InvalidStrategy>,
}

impl CachedReplicaSet {
    /// On each [earlier part](work::is_part) of an app: the app's name. Such a replica set is never aborted, since its
    /// last good revision lacks the objects that have moved into it, and rolling back would delete them.
    pub const PART_OF_ANNOTATION: &str = "windrose.dev/part-of";

    pub fn preconditions(&self) -> Preconditions<'_> {
        Preconditions { uid: &self.uid, resource_version: &self.resource_version }
    }

    pub fn desired_revision(&self) -> DesiredRevision<'_> {
        let aborts = self.abort_revision.as_deref() == Some(&self.revision_id);
        DesiredRevision { revision: &self.revision_id, aborts, retry: self.retry }
    }

    /// The last good revision, if the rollout is aborted and the clusters are kept at that revision.
    pub fn abort_target_revision(&self) -> Option<&str> {
        self.status.current_revision.as_deref().filter(|_| self.desired_revision().is_aborted(&self.status))
    }

    /// When the rollout of the spec's revision last became complete, if it ever did.
    pub fn completed_time(&self) -> Option<Timestamp> {
        let complete =
            self.status.conditions.get(PLACEMENT_ROLLED_OUT).filter(|condition| condition.is_true());
        let earlier = self.status.completed_time.as_ref().map(|time| time.0);
        let is_current = self.status.update_revision.as_deref() == Some(&self.revision_id);
        complete.map(|condition| condition.last_transition_time).or(earlier).filter(|_| is_current)
    }

    /// The labels that the replica set's works inherit, and those that tell agents which of an app's hooks to run.
    pub fn work_labels(&self) -> BTreeMap<String, String> {
        let is_rollback = self.abort_target_revision().is_some()
            || self.rollback_revision.as_deref() == Some(&self.revision_id);
        let flags = [(work::EARLIER_PART_LABEL, self.is_earlier_part), (work::ROLLBACK_LABEL, is_rollback)];
        let flags =
            flags.into_iter().filter(|(_, is_set)| *is_set && self.labels.contains_key(work::APP_LABEL));
        self.labels
            .clone()
            .into_iter()
            .chain(flags.map(|(key, _)| (key.to_owned(), "true".to_owned())))
            .collect()
    }

    /// The clusters whose work cannot be rendered. Empty if the status is about an earlier revision.
    pub fn unrendered_clusters(&self) -> &[work::UnrenderedCluster] {
        let is_current = self.status.update_revision.as_deref() == Some(&self.revision_id);
        if is_current { &self.status.unrendered } else { &[] }
    }

    /// Who has approved the rollout gate for the spec's revision.
    pub fn approver(&self, gate: &str) -> Option<&str> {
        Approval::approver(&self.approvals, &self.revision_id, gate)
    }
}

/// A ManifestWorkReplicaSet as it is deserialized, before it becomes a [`CachedReplicaSet`].
#[derive(Deserialize)]
struct RawReplicaSet {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: ReplicaSetStatus,
}

/// The spec of a [`RawReplicaSet`], with the template left as JSON text.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    manifest_work_template: Option<Box<RawValue>>,
    source: Option<work::Source>,
    placement_refs: Vec<PlacementRef>,
    cascade_deletion_policy: CascadeDeletionPolicy,
    overrides: Vec<Override>,
    cluster_values: Vec<ClusterValue>,
    secret_refs: Vec<SecretRef>,
    replica_split: Option<ReplicaSplit>,
    depends_on: Vec<Dependency>,
    failover: work::Failover,
    confirm_removal: Option<RemovalConfirmation>,
    revision_history_limit: Option<usize>,
    paused: bool,
    approvals: Vec<Approval>,
    abort_revision: Option<String>,
    rollback_revision: Option<String>,
    retry: Option<i64>,
}

impl From<RawReplicaSet> for CachedReplicaSet {
    fn from(RawReplicaSet { metadata, mut spec, status }: RawReplicaSet) -> Self {
        let app =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(Self::PART_OF_ANNOTATION));
        let is_earlier_part = app
            .zip(metadata.name.as_ref())
            .is_some_and(|(app, name)| app != name && work::is_part(app, name));
        if is_earlier_part {
            spec.abort_revision = None;
            spec.placement_refs
                .iter_mut()
                .for_each(|reference| reference.rollout_strategy.failure_strategy = None);
        }
        let uid = metadata.uid.unwrap_or_default();
        let generation = metadata.generation.unwrap_or_default();
        let stamp = metadata.annotations.as_ref().and_then(|annotations| annotations.get(TRACE_ANNOTATION));
        let checkpoint =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(Checkpoint::ANNOTATION));
        let origin =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(work::CHANGE_ANNOTATION));
        let content =
            spec.manifest_work_template.filter(|template| has_manifests(template)).map(|template| Revision {
                template: template.into(),
                overrides: spec.overrides,
                values: spec.cluster_values,
                secret_refs: spec.secret_refs,
                split: spec.replica_split,
            });
        Self {
            trace: TraceParent::of_generation(stamp.map(String::as_str), &uid, generation),
            uid,
            resource_version: metadata.resource_version.unwrap_or_default(),
            generation,
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            terminating: metadata.deletion_timestamp.is_some(),
            finalizers: metadata.finalizers.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            is_earlier_part,
            revision_id: content.as_ref().map(Revision::id).unwrap_or_default().into(),
            content: content.map(Arc::new),
            has_source: spec.source.is_some(),
            awaits_fetch: spec.source.is_some_and(|source| {
                status.source.as_ref().is_none_or(|observed| observed.observed_source != Some(source.hash()))
            }),
            origin: origin.and_then(|json| serde_json::from_str(json).ok()),
            placements: parse_placement_refs(spec.placement_refs),
            cascade: spec.cascade_deletion_policy,
            depends_on: spec.depends_on.into_iter().map(|dependency| dependency.name.into()).collect(),
            failover: FailoverPolicy::parse(&spec.failover),
            confirm_removal: spec.confirm_removal,
            history_limit: spec.revision_history_limit.unwrap_or(DEFAULT_HISTORY_LIMIT),
            paused: spec.paused,
            approvals: spec.approvals,
            abort_revision: spec.abort_revision,
            rollback_revision: spec.rollback_revision,
            retry: spec.retry,
            checkpoint: checkpoint.and_then(|text| serde_json::from_str(text).ok()),
            status,
        }
    }
}

fn parse_placement_refs(references: Vec<PlacementRef>) -> Vec<ParsedPlacementRef> {
    let mut placements = Vec::<ParsedPlacementRef>::new();
    let mut compiler = GateCompiler::default();
    for PlacementRef { name, rollout_strategy } in references {
        if placements.iter().any(|earlier| earlier.name == name) {
            continue;
        }
        let strategy = Strategy::of_replica_set(&rollout_strategy, &mut compiler);
        placements.push(ParsedPlacementRef { label: placement_label_value(&name).into(), name, strategy });
    }
    placements
}

fn has_manifests(template: &RawValue) -> bool {
    #[derive(Deserialize)]
    struct Template {
        workload: Workload,
    }
    #[derive(Deserialize)]
    struct Workload {
        manifests: Vec<serde::de::IgnoredAny>,
    }
    serde_json::from_str::<Template>(template.get())
        .is_ok_and(|template| !template.workload.manifests.is_empty())
}

/// The cache of all replica sets that can be parsed.
#[derive(Debug, Default)]
pub struct ReplicaSetCache(BTreeMap<Key, Arc<CachedReplicaSet>>);

impl ReplicaSetCache {
    /// Applies a watch event, and returns the key of the replica set that it is about. A replica set that is missing
    /// from the cache may still exist: only a live read proves that it is gone.
    pub fn update(&mut self, change: WatchEvent<CachedReplicaSet>) -> Option<Key> {
        match change {
            WatchEvent::Seen(key, replica_set) => {
                self.0.insert(key.clone(), Arc::new(replica_set));
                Some(key)
            }
            WatchEvent::Unreadable(key, _) | WatchEvent::Gone(key) => {
                self.0.remove(&key);
                Some(key)
            }
            WatchEvent::Synced | WatchEvent::Interrupted(_) => None,
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Arc<CachedReplicaSet>> {
        self.0.get(key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &Key> {
        self.0.keys()
    }

    pub fn in_namespace<'a>(
        &'a self,
        namespace: &'a str,
    ) -> impl Iterator<Item = (&'a Key, &'a Arc<CachedReplicaSet>)> {
        self.0.range(Key::new(namespace, "")..).take_while(move |(key, _)| *key.namespace == *namespace)
    }

    /// The replica sets in the namespace of `prefix` whose names begin with its name.
    pub fn with_name_prefix<'a>(
        &'a self,
        prefix: &'a Key,
    ) -> impl Iterator<Item = (&'a Key, &'a Arc<CachedReplicaSet>)> {
        self.0
            .range(prefix..)
            .take_while(|(key, _)| key.namespace == prefix.namespace && key.name.starts_with(&*prefix.name))
    }

    /// The replica sets that use a placement. `placement` is its namespace and its name as a label value.
    pub fn using<'a>(&'a self, placement: &'a Key) -> impl Iterator<Item = &'a Key> {
        let uses = |replica_set: &CachedReplicaSet| {
            replica_set.placements.iter().any(|reference| reference.label == placement.name)
        };
        self.in_namespace(&placement.namespace)
            .filter(move |(_, replica_set)| uses(replica_set))
            .map(|(key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_earlier_part_of_an_app_is_aborted_neither_by_hand_nor_by_failures() {
        for (annotation, aborts) in [("other", true), (CachedReplicaSet::PART_OF_ANNOTATION, false)] {
            let placement = json!({"name": "a", "rolloutStrategy": {"failureStrategy": "AbortAll"}});
            // A replica set with no template has the revision "".
            let spec = json!({"abortRevision": "", "placementRefs": [placement]});
            let replica_set = json!({"metadata": {"name": "shop-0123abcd", "annotations": {annotation: "shop"}}, "spec": spec});
            let replica_set: CachedReplicaSet = serde_json::from_str(&replica_set.to_string()).unwrap();
            assert_eq!(replica_set.desired_revision().aborts, aborts);
            assert_eq!(replica_set.placements[0].strategy.as_ref().unwrap().aborts_on_failure, aborts);
        }
    }

    #[test]
    fn an_app_awaits_a_fetch_until_its_status_is_about_the_source_in_its_spec() {
        let source = |path: &str| json!({"git": {"url": "https://git.example/shop", "path": path}});
        let hash = |path| serde_json::from_value::<work::Source>(source(path)).unwrap().hash();
        for (observed, awaits) in [(None, true), (Some(hash("old")), true), (Some(hash("new")), false)] {
            let status = work::SourceStatus { observed_source: observed, ..Default::default() };
            let replica_set = json!({"metadata": {"name": "shop"}, "spec": {"source": source("new")}, "status": {"source": status}});
            let replica_set: CachedReplicaSet = serde_json::from_str(&replica_set.to_string()).unwrap();
            assert_eq!(replica_set.awaits_fetch, awaits);
        }
    }
}
