//! History, undo, pause, resume, abort and approval. Each change is to a field that kubectl can set too.

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use kube::Api;
use kube::api::{DynamicObject, PostParams};
use serde_json::{Value, json};
use tonic::{Code, Status};
use windrose_api::work::{
    APPROVE_VERB, Approval, ManifestWorkReplicaSet, PLACEMENT_ROLLED_OUT, RevisionRecord, rollout_reason,
};
use windrose_controller::Key;
use windrose_deploy::Footprint;
use windrose_grpc_server::{Access, Caller, convert, errors};
use windrose_hub_cache::ReplicaSet;
use windrose_proto::v1::{self, RevisionState};
use windrose_render::Revision;

use super::edit::{Editor, UNDO_MANAGER, put, view};
use super::removal::footprint_now;
use crate::reconcile::Reconciler;

pub(super) async fn history(
    caller: &Caller,
    it: v1::ListRolloutRevisionsRequest,
) -> Result<v1::ListRolloutRevisionsResponse, Status> {
    let set = Editor::new(caller, &it.namespace, &it.name, false)?.read().await?;
    let revisions = set.status.history.iter().map(|record| to_message(&set, record)).collect();
    Ok(v1::ListRolloutRevisionsResponse { revisions })
}

pub(super) async fn undo(
    caller: &Caller,
    reconciler: &Reconciler,
    it: v1::UndoRolloutRequest,
) -> Result<v1::UndoRolloutResponse, Status> {
    let mut editor = Editor::new(caller, &it.namespace, &it.name, it.validate_only)?;
    let live = editor.stored().await?;
    windrose_deploy::check_abort(&live)?;
    let seen = view(&live)?;
    let record = undo_target(&seen, it.to_number)?;
    let stored = reconciler
        .archive
        .load((&Key::new(it.namespace.as_str(), it.name.as_str()), &seen.uid), record)
        .await;
    let stored = stored.map_err(|error| Status::unavailable(format!("cannot read the revision: {error}")))?;
    let stored = stored.ok_or_else(|| Status::not_found(format!("revision {} is lost", record.number)))?;
    let stored = serde_json::to_value(stored).map_err(|error| Status::internal(error.to_string()))?;
    let footprint = footprint_now(&reconciler.cache.lock(), &Key::of(&live.metadata));
    let pruned =
        windrose_deploy::check_undo(&live, record.number, &stored["manifestWorkTemplate"], &footprint)?;

    editor.manager = UNDO_MANAGER;
    let restore = |set: &ReplicaSet, spec: &mut Value| {
        if (&set.uid, &set.revision) != (&seen.uid, &seen.revision) {
            return Err(Status::aborted(format!("someone else has changed {} meanwhile", it.name)));
        }
        Revision::FIELDS.into_iter().for_each(|field| put(spec, field, stored[field].clone()));
        // It may name the very revision that comes back.
        put(spec, "abortRevision", Value::Null);
        if windrose_deploy::app_of(&live).is_some() {
            put(spec, "rollbackRevision", record.revision.as_str().into());
        }
        Ok(())
    };
    let ((), trace_id) = editor.edit(restore).await?;
    if !it.validate_only
        && let Err(error) = editor.hand_back().await
    {
        tracing::warn!(error = error.message(), "cannot hand the fields of an undo back");
    }
    Ok(v1::UndoRolloutResponse { revision: Some(to_message(&seen, record)), trace_id, pruned })
}

/// By default this skips revisions that never finished: going "back" to an aborted one helps nobody.
fn undo_target(set: &ReplicaSet, number: i64) -> Result<&RevisionRecord, Status> {
    let mut history = set.status.history.iter().rev();
    if number != 0 {
        let found = history.find(|it| it.number == number);
        return found.ok_or_else(|| Status::not_found(format!("revision {number} is not in the history")));
    }
    let others = history.filter(|it| it.completed && *it.revision != *set.revision);
    let is_current = |it: &&RevisionRecord| Some(&it.revision) == set.status.current_revision.as_ref();
    others.clone().find(is_current).or(others.clone().next()).ok_or_else(|| {
        Status::failed_precondition(
            "no other revision has been rolled out to the end; name one by its number",
        )
    })
}

pub(super) async fn pause(
    caller: &Caller,
    it: v1::PauseRolloutRequest,
) -> Result<v1::PauseRolloutResponse, Status> {
    let pause = |_: &ReplicaSet, spec: &mut Value| {
        put(spec, "paused", true.into());
        Ok(())
    };
    edit_all_parts(caller, &it.namespace, &it.name, it.validate_only, pause).await?;
    Ok(v1::PauseRolloutResponse {})
}

pub(super) async fn resume(
    caller: &Caller,
    it: v1::ResumeRolloutRequest,
) -> Result<v1::ResumeRolloutResponse, Status> {
    let resume = |set: &ReplicaSet, spec: &mut Value| {
        let verdict = set.status.conditions.get(PLACEMENT_ROLLED_OUT);
        let has_failed = verdict.is_some_and(|it| it.reason == rollout_reason::FAILED);
        let retries = !set.paused && (has_failed || set.intent().is_aborted(&set.status));
        put(spec, "paused", Value::Null);
        if retries {
            let last = set.intent().retry.max(set.status.observed_retry).unwrap_or(0);
            put(spec, "retry", last.saturating_add(1).into());
            put(spec, "abortRevision", Value::Null);
        }
        Ok(retries)
    };
    let answers = edit_all_parts(caller, &it.namespace, &it.name, it.validate_only, resume).await?;
    let edited = answers.into_iter().max_by_key(|edited| edited.answer).unwrap_or_default();
    Ok(v1::ResumeRolloutResponse { retried: edited.answer, trace_id: edited.trace_id })
}

#[derive(Default)]
pub(super) struct Edited<T> {
    pub name: String,
    pub answer: T,
    trace_id: String,
}

/// Edits a set and, if it is a part of an app, the other parts. One that went on alone could remove the
/// namespace of workloads that are held.
pub(super) async fn edit_all_parts<T>(
    caller: &Caller,
    namespace: &str,
    name: &str,
    dry_run: bool,
    change: impl Fn(&ReplicaSet, &mut Value) -> Result<T, Status>,
) -> Result<Vec<Edited<T>>, Status> {
    let named = Editor::new(caller, namespace, name, dry_run)?.stored().await?;
    let mut parts = Vec::new();
    if let Some(app) = windrose_deploy::app_of(&named) {
        match Editor::new(caller, namespace, app, dry_run)?.stored().await {
            Ok(last) if windrose_deploy::app_of(&last) == Some(app) => {
                parts.extend(windrose_deploy::earlier_parts(&last).chain([app]).map(String::from));
            }
            Err(refusal) if refusal.code() != Code::NotFound => return Err(refusal),
            _ => {}
        }
    }
    if !parts.iter().any(|part| part == name) {
        parts.push(name.to_owned());
    }
    let mut answers = Vec::new();
    for part in &parts {
        match Editor::new(caller, namespace, part, dry_run)?.edit(&change).await {
            Err(gone) if gone.code() == Code::NotFound && part != name => {}
            outcome => {
                let (answer, trace_id) = outcome?;
                answers.push(Edited { name: part.clone(), answer, trace_id });
            }
        }
    }
    Ok(answers)
}

pub(super) async fn abort(
    caller: &Caller,
    reconciler: &Reconciler,
    it: v1::AbortRolloutRequest,
) -> Result<v1::AbortRolloutResponse, Status> {
    let abort = |set: &ReplicaSet, spec: &mut Value| match &set.status.current_revision {
        None => Err(Status::failed_precondition(
            "no revision has been rolled out to the end, so there is none to go back to; pause the rollout",
        )),
        Some(good) if **good == *set.revision => {
            Err(Status::failed_precondition("the rollout has finished; undo it instead"))
        }
        Some(good) => {
            put(spec, "abortRevision", json!(set.revision));
            Ok(good.clone())
        }
    };
    let editor = Editor::new(caller, &it.namespace, &it.name, it.validate_only)?;
    let live = editor.stored().await?;
    windrose_deploy::check_abort(&live)?;
    let pruned = pruned_by_abort(reconciler, &live).await;
    let (current_revision, trace_id) = editor.edit(abort).await?;
    Ok(v1::AbortRolloutResponse { current_revision, trace_id, pruned })
}

/// A revision that cannot be read gives no list, and must not hold up the abort.
async fn pruned_by_abort(reconciler: &Reconciler, live: &DynamicObject) -> Option<v1::Removal> {
    let set = view(live).ok()?;
    let key = Key::of(&live.metadata);
    let is_good = |record: &&RevisionRecord| Some(&record.revision) == set.status.current_revision.as_ref();
    let good =
        reconciler.archive.load((&key, &set.uid), set.status.history.iter().find(is_good)?).await.ok()??;
    let cache = reconciler.cache.lock();
    let given = cache.works.of_set(&key).filter(|(_, work)| work.revision == set.revision);
    let staying = given.map(|(work, _)| work.namespace.to_string()).collect();
    let footprint = Footprint { staying, ..footprint_now(&cache, &key) };
    windrose_deploy::pruned_by_abort(live, &good.template.get().parse().ok()?, &footprint)
}

pub(super) async fn approve(
    caller: &Caller,
    it: v1::ApproveRolloutRequest,
) -> Result<v1::ApproveRolloutResponse, Status> {
    let editor = Editor::new(caller, &it.namespace, &it.name, it.validate_only)?;
    // Admission checks this too, and for kubectl as well.
    caller.admit(&Access::to::<ManifestWorkReplicaSet>(APPROVE_VERB, &it.namespace).named(&it.name)).await?;
    errors::require("revision", &it.revision)?;
    let approved_by = username(caller).await?;
    let approve = |set: &ReplicaSet, spec: &mut Value| {
        if *it.revision != *set.revision {
            let why = format!("the rollout is at revision {}, not {}", set.revision, it.revision);
            return Err(Status::failed_precondition(why));
        }
        let gate = gate_to_approve(set, &it.gate)?;
        let mut approvals: Vec<_> =
            set.approvals.iter().filter(|old| old.revision == it.revision).cloned().collect();
        let approver = set.approver(&gate).unwrap_or(&approved_by).to_owned();
        if set.approver(&gate).is_none() {
            approvals.push(Approval {
                revision: it.revision.clone(),
                gate: gate.clone(),
                approved_by: approver.clone(),
            });
        }
        put(spec, "approvals", json!(approvals));
        Ok((gate, approver))
    };
    let ((gate, approved_by), trace_id) = editor.edit(approve).await?;
    Ok(v1::ApproveRolloutResponse { gate, approved_by, trace_id })
}

/// A gate that is named may be approved before the rollout comes to it.
fn gate_to_approve(set: &ReplicaSet, named: &str) -> Result<String, Status> {
    let is_seen = set.status.update_revision.as_deref() == Some(&*set.revision);
    let awaited = if is_seen { super::awaited_approvals(&set.status) } else { Vec::new() };
    let mut gates = set.placements.iter().flat_map(|it| &it.strategy).flat_map(|it| &it.gates);
    let problem = match (named, &awaited[..]) {
        ("", [only]) => return Ok(only.clone()),
        ("", []) => "no gate awaits approval".to_owned(),
        ("", _) => format!("several gates await approval; name one of {}", awaited.join(", ")),
        _ if awaited.iter().any(|it| it == named)
            || gates.any(|it| it.needs_approval && it.is_named(named)) =>
        {
            return Ok(named.to_owned());
        }
        _ => format!("the rollout has no gate {named} that needs approval"),
    };
    Err(Status::failed_precondition(problem))
}

async fn username(caller: &Caller) -> Result<String, Status> {
    let reviews = Api::<SelfSubjectReview>::all(caller.client().clone());
    let review = reviews.create(&PostParams::default(), &SelfSubjectReview::default()).await;
    let name = review.map_err(errors::from_kubernetes)?.status.and_then(|it| it.user_info?.username);
    name.ok_or_else(|| Status::internal("the hub's API server does not say who the caller is"))
}

fn to_message(set: &ReplicaSet, record: &RevisionRecord) -> v1::RolloutRevision {
    let state = match *record.revision == *set.revision {
        _ if Some(&record.revision) == set.status.current_revision.as_ref() => RevisionState::Current,
        true if set.intent().is_aborted(&set.status) => RevisionState::Aborted,
        true => RevisionState::RollingOut,
        false if record.completed => RevisionState::Superseded,
        false => RevisionState::Unfinished,
    };
    v1::RolloutRevision {
        number: record.number,
        revision: record.revision.clone(),
        create_time: Some(convert::time(record.time.0)),
        trace_id: record.trace_id.clone(),
        state: state.into(),
    }
}
