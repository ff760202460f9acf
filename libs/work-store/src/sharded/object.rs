//! Presents a work of direct delivery, which has no object on the hub, as a ManifestWork.

use kube::api::{ApiResource, DynamicObject};
use serde_json::{Value, json};
use windrose_api::condition::Condition;
use windrose_api::work::{APPLIED, AVAILABLE, DEGRADED, ManifestWork, PROGRESSING};
use windrose_hub_cache::{Cause, TrueConditions, WorkReport};
use windrose_rollout::Progress;
use windrose_shards::PlannedWork;

/// The status has only what the status shard stores: the work's conditions, their cause, and the feedback.
pub(super) fn as_manifest_work(planned: &PlannedWork) -> Result<DynamicObject, String> {
    let WorkReport { work, feedback, .. } = planned.to_report();
    let TrueConditions { reported, applied, available, progressing, degraded, .. } = work.flags;
    let since = match work.progress {
        Progress::Running { since } | Progress::Succeeded { since } => since,
        Progress::Failed => work.started,
    };
    let condition = |(r#type, holds): (&str, bool)| {
        let is_problem = holds == [PROGRESSING, DEGRADED].contains(&r#type);
        let message = work.cause.as_deref().filter(|_| is_problem).map_or("", Cause::text);
        let condition = Condition::new(r#type, holds, "Reported", message).observed(work.generation);
        Condition { last_transition_time: since, ..condition }
    };
    let states =
        [(APPLIED, applied), (AVAILABLE, available), (PROGRESSING, progressing), (DEGRADED, degraded)];
    let conditions: Vec<_> = states.into_iter().filter(|_| reported).map(condition).collect();
    let manifests = feedback.chunk_by(|a, b| a.object == b.object).enumerate().map(|(ordinal, readings)| {
        let mut meta = json!(readings[0].object);
        meta["ordinal"] = ordinal.into();
        let values: Vec<_> = readings.iter().map(|reading| &reading.value).collect();
        json!({"resourceMeta": meta, "statusFeedback": {"values": values}})
    });
    let status =
        json!({"conditions": conditions, "resourceStatus": {"manifests": manifests.collect::<Value>()}});
    let object = DynamicObject::new("", &ApiResource::erase::<ManifestWork>(&()));
    Ok(DynamicObject {
        metadata: planned.metadata(),
        ..object.data(json!({"spec": planned.spec()?, "status": status}))
    })
}
