//! One cluster's entry with its report, read as a ManifestWork would be.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde_json::value::RawValue;
use windrose_api::TRACE_ANNOTATION;
use windrose_controller::Key;
use windrose_hub_cache::{Feedback, Flags, Work, WorkReport, ownership};
use windrose_rollout::Progress;
use windrose_telemetry::TraceParent;

use crate::reports::{Digest, State};
use crate::{Entry, Heard, Order, Plan, Reports, Stored, Template};

/// Cheap to make, and it keeps the pages that it was made from.
#[derive(Clone, Debug)]
pub struct PlannedWork {
    pub set: Key,
    /// The cluster, and the work's name.
    pub key: Key,
    pub entry: Entry,
    /// `None` if its page is missing.
    pub template: Option<Arc<Stored<Template>>>,
    pub(crate) plan: Arc<Stored<Plan>>,
    pub(crate) reports: Option<Arc<Stored<Reports>>>,
}

impl PlannedWork {
    pub fn spec(&self) -> Result<Arc<RawValue>, String> {
        let missing = || format!("the Secret of revision {} is missing", self.entry.order.revision);
        self.template.as_ref().ok_or_else(missing)?.content.spec(&self.entry)
    }

    /// What a ManifestWork in its place would have, but for a uid.
    pub fn metadata(&self) -> ObjectMeta {
        let order = &self.entry.order;
        let annotations = [
            (ownership::SET_ANNOTATION, self.set.to_string()),
            (ownership::SET_UID_ANNOTATION, order.set_uid.to_string()),
            (ownership::SET_GENERATION_ANNOTATION, order.set_generation.to_string()),
            (TRACE_ANNOTATION, self.written_in().stamp(order.generation)),
        ];
        ObjectMeta {
            name: Some(self.key.name.to_string()),
            namespace: Some(self.key.namespace.to_string()),
            generation: Some(order.generation),
            labels: Some(ownership::labels(&self.set, &order.labels, &order.placement, &order.revision)),
            annotations: Some(annotations.map(|(key, value)| (key.to_owned(), value)).into()),
            deletion_timestamp: order.deleted.map(Time),
            ..ObjectMeta::default()
        }
    }

    /// Whether its agent has answered this generation.
    pub fn is_reported(&self) -> bool {
        self.current().is_some()
    }

    /// That of the agent's last report.
    pub fn reported_generation(&self) -> Option<i64> {
        self.last().map(|(digest, _)| digest.generation)
    }

    /// For fan-out.
    pub fn to_work(&self) -> Work {
        let feedback = self.current().filter(|(it, _)| it.flags.reported);
        Work { feedback: feedback.and_then(|(it, _)| Feedback::text(&it.feedback)), ..self.work() }
    }

    /// For the status service. Feedback stands until a newer report replaces it.
    pub fn to_report(&self) -> WorkReport {
        let applied_in = self.current().and_then(|(it, _)| TraceParent::parse(it.trace.as_deref()?));
        let work = self.work();
        let trace = applied_in.unwrap_or_else(|| self.written_in());
        let feedback = self.last().map(|(it, _)| Feedback::readings(&it.feedback)).unwrap_or_default();
        WorkReport { work, feedback, trace }
    }

    /// A write that no span made records none either, or every cluster would begin a trace of its own.
    fn written_in(&self) -> TraceParent {
        let Order { trace, set_uid, set_generation, .. } = &*self.entry.order;
        trace.as_deref().and_then(TraceParent::parse).unwrap_or_else(|| {
            let of_set = TraceParent::of_generation(None, set_uid, *set_generation);
            TraceParent::parse(&format!("00-{}-{:016x}-00", of_set.trace_id(), 1)).unwrap_or(of_set)
        })
    }

    fn last(&self) -> Option<(&Digest, Heard)> {
        let (digest, heard) = self.reports.as_ref()?.content.works.0.get(&self.key.namespace)?;
        Some((digest, *heard))
    }

    fn current(&self) -> Option<(&Digest, Heard)> {
        self.last().filter(|(digest, _)| digest.generation == self.entry.order.generation)
    }

    fn work(&self) -> Work {
        let order = &*self.entry.order;
        let report = self.current();
        let since = order.started.max(report.map_or(Timestamp::UNIX_EPOCH, |(_, heard)| heard.since()));
        let versions =
            self.reports.iter().map(|it| &it.resource_version).chain([&self.plan.resource_version]);
        Work {
            uid: self.plan.uid.as_str().into(),
            resource_version: versions.max_by_key(|it| (it.len(), *it)).map_or("", String::as_str).into(),
            generation: order.generation,
            terminating: order.deleted.is_some(),
            deleted: order.deleted,
            owner: Some(self.set.clone()),
            placement: order.placement.clone(),
            revision: order.revision.clone(),
            content: self.entry.content().clone(),
            grant: order.grant.as_ref().map(|grant| grant.digest().into()),
            written_by: Some((order.set_uid.clone(), order.set_generation)),
            is_copy: Work::is_copy(self.plan.created, order.started),
            is_released: order.released,
            is_planned: true,
            has_annotations: false,
            started: order.started,
            progress: match report.map(|(it, _)| it.state) {
                Some(State::Succeeded) => Progress::Succeeded { since },
                Some(State::Failed) => Progress::Failed,
                Some(State::Running | State::Deleted | State::Ahead) | None => Progress::Running { since },
            },
            cause: report.and_then(|(it, _)| it.cause.clone()).map(Box::new),
            flags: report.map_or_else(Flags::default, |(it, _)| it.flags),
            feedback: None,
        }
    }
}
