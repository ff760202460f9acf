//! A plan entry and its report, read as if they were a ManifestWork.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_api::work::DeliveryMode;
use windrose_controller::Key;
use windrose_hub_cache::{CachedWork, Feedback, SealedBundle, TrueConditions, WorkReport, ownership};
use windrose_render::{BundleForm, WorkSecrets};
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::status::{ReportState, ReportSummary};
use crate::{PlanEntry, PlanShard, ReportOrder, RevisionTemplate, StatusShard, StoredShard, WorkAssignment};

/// Direct delivery's equivalent of a ManifestWork. It is cheap to build, and keeps alive the shards that it refers to.
#[derive(Clone, Debug)]
pub struct PlannedWork {
    pub replica_set: Key,
    /// The cluster, and the work's name.
    pub key: Key,
    pub entry: PlanEntry,
    /// `None` if the revision Secret is missing.
    pub template: Option<Arc<StoredShard<RevisionTemplate>>>,
    pub(crate) plan: Arc<StoredShard<PlanShard>>,
    pub(crate) status: Option<Arc<StoredShard<StatusShard>>>,
}

impl PlannedWork {
    pub fn spec(&self) -> Result<Arc<RawValue>, String> {
        let missing = || format!("the Secret of revision {} is missing", self.entry.assignment.revision);
        self.template.as_ref().ok_or_else(missing)?.content.spec(&self.entry)
    }

    /// The metadata that the equivalent ManifestWork would have, without a uid.
    pub fn metadata(&self) -> ObjectMeta {
        let assignment = &self.entry.assignment;
        let annotations = [
            (ownership::REPLICA_SET_ANNOTATION, self.replica_set.to_string()),
            (ownership::REPLICA_SET_UID_ANNOTATION, assignment.set_uid.to_string()),
            (ownership::REPLICA_SET_GENERATION_ANNOTATION, assignment.set_generation.to_string()),
            (TRACE_ANNOTATION, self.write_trace().stamp(assignment.generation)),
        ];
        ObjectMeta {
            name: Some(self.key.name.to_string()),
            namespace: Some(self.key.namespace.to_string()),
            generation: Some(assignment.generation),
            labels: Some(ownership::labels(
                &self.replica_set,
                &assignment.labels,
                &assignment.placement,
                &assignment.revision,
            )),
            annotations: Some(annotations.map(|(key, value)| (key.to_owned(), value)).into()),
            deletion_timestamp: assignment.deleted.map(Time),
            ..ObjectMeta::default()
        }
    }

    /// Whether the agent has reported on the current generation.
    pub fn is_reported(&self) -> bool {
        self.current_report().is_some()
    }

    /// The generation of the agent's last report.
    pub fn reported_generation(&self) -> Option<i64> {
        self.last_report().map(|(summary, _)| summary.generation)
    }

    /// The work as fan-out caches it.
    pub fn to_work(&self) -> CachedWork {
        let feedback = self.current_report().filter(|(summary, _)| summary.flags.reported);
        CachedWork {
            feedback: feedback.and_then(|(summary, _)| Feedback::json_list(&summary.feedback)),
            ..self.without_feedback()
        }
    }

    /// The work as the status service caches it. Feedback stays until a newer report replaces it.
    pub fn to_report(&self) -> WorkReport {
        let applied_in =
            self.current_report().and_then(|(summary, _)| TraceParent::parse(summary.trace.as_deref()?));
        let work = self.without_feedback();
        let trace = applied_in.unwrap_or_else(|| self.write_trace());
        let feedback =
            self.last_report().map(|(summary, _)| Feedback::readings(&summary.feedback)).unwrap_or_default();
        WorkReport { work, feedback, trace }
    }

    /// The trace context of the write. A write that had none gets an unsampled context, or every cluster would begin a
    /// trace of its own.
    fn write_trace(&self) -> TraceParent {
        let WorkAssignment { trace, set_uid, set_generation, .. } = &*self.entry.assignment;
        trace.as_deref().and_then(TraceParent::parse).unwrap_or_else(|| {
            let of_replica_set = TraceParent::of_generation(None, set_uid, *set_generation);
            TraceParent::parse(&format!("00-{}-{:016x}-00", of_replica_set.trace_id(), 1))
                .unwrap_or(of_replica_set)
        })
    }

    pub fn bundle_name(&self) -> Option<&str> {
        self.template.as_ref()?.content.bundle_name(&self.entry)
    }

    fn sealed_bundle(&self) -> Option<SealedBundle> {
        let recipient = self.entry.rendered.as_ref()?.sealed_key()?.recipient.as_str().into();
        Some(SealedBundle { name: self.bundle_name()?.into(), recipient })
    }

    fn sealed_secrets(&self) -> Option<SealedBundle> {
        let WorkSecrets { name, sealed_key } = self.entry.rendered.as_ref()?.secrets.as_ref()?;
        Some(SealedBundle { name: (**name).into(), recipient: sealed_key.recipient.as_str().into() })
    }

    /// The revision, if the work needs its bundle's manifests inline and nobody has
    /// [given it those](RevisionTemplate::set_contents).
    pub fn lacks_contents(&self) -> Option<&RevisionTemplate> {
        let is_inline = self.entry.rendered.as_ref()?.bundle == Some(BundleForm::Inline);
        let name = self.bundle_name().filter(|_| is_inline)?;
        Some(&self.template.as_ref()?.content).filter(|revision| !revision.has_contents(name))
    }

    fn last_report(&self) -> Option<(&ReportSummary, ReportOrder)> {
        let (summary, order) = self.status.as_ref()?.content.works.0.get(&self.key.namespace)?;
        Some((summary, *order))
    }

    fn current_report(&self) -> Option<(&ReportSummary, ReportOrder)> {
        self.last_report().filter(|(summary, _)| summary.generation == self.entry.assignment.generation)
    }

    fn without_feedback(&self) -> CachedWork {
        let assignment = &*self.entry.assignment;
        let report = self.current_report();
        let since = assignment.started.max(report.map_or(Timestamp::UNIX_EPOCH, |(_, order)| order.since()));
        let versions =
            self.status.iter().map(|status| &status.resource_version).chain([&self.plan.resource_version]);
        CachedWork {
            uid: self.plan.uid.as_str().into(),
            resource_version: versions
                .max_by_key(|version| (version.len(), *version))
                .map_or("", String::as_str)
                .into(),
            generation: assignment.generation,
            terminating: assignment.deleted.is_some(),
            deletion_time: assignment.deleted,
            owner: Some(self.replica_set.clone()),
            placement: assignment.placement.clone(),
            revision: assignment.revision.clone(),
            content_hash: self.entry.content_hash().clone(),
            grant_hash: assignment.grant.as_ref().map(|grant| grant.content_hash().into()),
            bundle: self.sealed_bundle().map(Box::new),
            secrets: self.sealed_secrets().map(Box::new),
            written_by: Some((assignment.set_uid.clone(), assignment.set_generation)),
            is_from_backup: CachedWork::is_from_backup(self.plan.created, assignment.started),
            is_released: assignment.released,
            delivery: DeliveryMode::Direct,
            has_annotations: false,
            started: assignment.started,
            progress: match report.map(|(summary, _)| summary.state) {
                Some(ReportState::Succeeded) => Progress::Succeeded { since },
                Some(ReportState::Failed) => Progress::Failed,
                Some(ReportState::Running | ReportState::Deleted | ReportState::Ahead) | None => {
                    Progress::Running { since }
                }
            },
            cause: report.and_then(|(summary, _)| summary.cause.clone()).map(Box::new),
            flags: report.map_or_else(TrueConditions::default, |(summary, _)| summary.flags),
            feedback: None,
        }
    }
}
