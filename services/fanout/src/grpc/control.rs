//! History, undo, pause, resume, abort and approval. Each change is to a field that kubectl can set too.

use kube::api::DynamicObject;
use serde_json::{Value, json};
use tonic::{Code, Status};
use windrose_api::work::{
    APPROVE_VERB, Approval, ManifestWorkReplicaSet, ManifestWorkReplicaSetSpec, PLACEMENT_ROLLED_OUT,
    RevisionHistoryEntry, RevisionOrigin, RolloutPhase, SOURCE_ANNOTATION,
};
use windrose_controller::Key;
use windrose_deploy::ClusterImpact;
use windrose_grpc_server::{Caller, Permission, convert, errors};
use windrose_hub_cache::CachedReplicaSet;
use windrose_proto::v1::{self, RevisionState};
use windrose_rollout::InvalidStrategy;
use windrose_rollout::history::last_good;

use super::RolloutApi;
use super::edit::{SpecEditor, UNDO_MANAGER, parse_replica_set, set_field};
use super::removal::{current_impact, revision_of};

pub(super) async fn history(
    caller: &Caller,
    request: v1::ListRolloutRevisionsRequest,
) -> Result<v1::ListRolloutRevisionsResponse, Status> {
    let replica_set = SpecEditor::new(caller, &request.namespace, &request.name, false)?.read().await?;
    let revisions = replica_set.status.history.iter().map(|entry| to_message(&replica_set, entry)).collect();
    Ok(v1::ListRolloutRevisionsResponse { revisions })
}

pub(super) async fn undo(
    caller: &Caller,
    api: &RolloutApi,
    request: v1::UndoRolloutRequest,
) -> Result<v1::UndoRolloutResponse, Status> {
    let mut editor = SpecEditor::new(caller, &request.namespace, &request.name, request.validate_only)?;
    let live = editor.stored().await?;
    windrose_deploy::check_abort(&live)?;
    let seen = parse_replica_set(&live)?;
    check_can_go_back(&seen)?;
    let entry = undo_target(&seen, request.to_number)?;
    let stored = api.revision_fields(&Key::of(&live.metadata), &seen, entry).await?;
    let current = api.with_known_objects(&request.namespace, &revision_of(&seen)).await?;
    let earlier = api.with_all_objects(&request.namespace, &stored).await;
    let earlier = earlier.map_err(windrose_deploy::bundle_status)?;
    let impact = current_impact(&api.cache.lock(), &Key::of(&live.metadata));
    let pruned = windrose_deploy::check_undo(&live, entry.number, (&current, &earlier), &impact)?;
    // Clusters that the current revision has not reached still have what the last good one gave them.
    if seen.status.current_revision.as_ref() != Some(&entry.revision) {
        windrose_deploy::check_undo_of_secrets(entry.number, &live.data["spec"], &stored, &earlier)?;
    }

    editor.manager = UNDO_MANAGER;
    // The revision stays pinned to the commit that it was rendered from.
    if let Some(origin) = entry.origin.as_ref().filter(|_| seen.has_source) {
        editor.annotations.insert(SOURCE_ANNOTATION.to_owned(), origin.source.clone());
    }
    let restore = |replica_set: &CachedReplicaSet, spec: &mut Value| {
        if (&replica_set.uid, &replica_set.revision_id) != (&seen.uid, &seen.revision_id) {
            return Err(Status::aborted(format!("someone else has changed {} meanwhile", request.name)));
        }
        ManifestWorkReplicaSetSpec::REVISION_FIELDS
            .into_iter()
            .for_each(|field| set_field(spec, field, stored[field].clone()));
        // `abortRevision` may name the very revision that the undo restores.
        set_field(spec, "abortRevision", Value::Null);
        if windrose_deploy::app_of(&live).is_some() {
            set_field(spec, "rollbackRevision", entry.revision.as_str().into());
        }
        Ok(())
    };
    let ((), trace_id) = editor.edit(restore).await?;
    if !request.validate_only
        && let Err(error) = editor.return_field_ownership().await
    {
        tracing::warn!(error = error.message(), "cannot return field ownership after an undo");
    }
    Ok(v1::UndoRolloutResponse { revision: Some(to_message(&seen, entry)), trace_id, pruned })
}

/// An invalid strategy blocks every write to the clusters, so an undo or an abort would be stored and do nothing.
fn check_can_go_back(replica_set: &CachedReplicaSet) -> Result<(), Status> {
    for placement in &replica_set.placements {
        if let Err(InvalidStrategy { field, problem }) = &placement.strategy {
            return Err(Status::failed_precondition(format!(
                "the rollout cannot go back until the rolloutStrategy of its placement {} is corrected: {field}: {problem}",
                placement.name
            )));
        }
    }
    Ok(())
}

/// The history entry that an undo goes back to, where `number` 0 asks for the default. By default this skips revisions
/// that never finished: going "back" to an aborted one helps nobody.
fn undo_target(replica_set: &CachedReplicaSet, number: i64) -> Result<&RevisionHistoryEntry, Status> {
    let mut history = replica_set.status.history.iter().rev();
    if number != 0 {
        let found = history.find(|entry| entry.number == number);
        return found.ok_or_else(|| Status::not_found(format!("revision {number} is not in the history")));
    }
    let is_other =
        |entry: &&RevisionHistoryEntry| entry.completed && *entry.revision != *replica_set.revision_id;
    last_good(&replica_set.status).filter(is_other).or_else(|| history.find(is_other)).ok_or_else(|| {
        Status::failed_precondition(
            "no other revision has been rolled out to the end; name one by its number",
        )
    })
}

pub(super) async fn pause(
    caller: &Caller,
    request: v1::PauseRolloutRequest,
) -> Result<v1::PauseRolloutResponse, Status> {
    let pause = |_: &CachedReplicaSet, spec: &mut Value| {
        set_field(spec, "paused", true.into());
        Ok(())
    };
    edit_all_parts(caller, &request.namespace, &request.name, request.validate_only, pause).await?;
    Ok(v1::PauseRolloutResponse {})
}

pub(super) async fn resume(
    caller: &Caller,
    request: v1::ResumeRolloutRequest,
) -> Result<v1::ResumeRolloutResponse, Status> {
    let resume = |replica_set: &CachedReplicaSet, spec: &mut Value| {
        let rolled_out = replica_set.status.conditions.get(PLACEMENT_ROLLED_OUT);
        let has_failed =
            rolled_out.is_some_and(|condition| RolloutPhase::of(condition) == RolloutPhase::Failed);
        let retries = !replica_set.paused
            && (has_failed || replica_set.desired_revision().is_aborted(&replica_set.status));
        set_field(spec, "paused", Value::Null);
        if retries {
            let last =
                replica_set.desired_revision().retry.max(replica_set.status.observed_retry).unwrap_or(0);
            set_field(spec, "retry", last.saturating_add(1).into());
            set_field(spec, "abortRevision", Value::Null);
        }
        Ok(retries)
    };
    let edits =
        edit_all_parts(caller, &request.namespace, &request.name, request.validate_only, resume).await?;
    let edited = edits.into_iter().max_by_key(|edited| edited.output).unwrap_or_default();
    Ok(v1::ResumeRolloutResponse { retried: edited.output, trace_id: edited.trace_id })
}

/// The result of editing one replica set in [`edit_all_parts`].
#[derive(Default)]
pub(super) struct EditedPart<T> {
    pub name: String,
    pub output: T,
    trace_id: String,
}

/// Edits a replica set and, if version 0.1.0 has split its app, the other parts. A part that went on alone could remove the
/// namespace of workloads that are paused or blocked.
pub(super) async fn edit_all_parts<T>(
    caller: &Caller,
    namespace: &str,
    name: &str,
    dry_run: bool,
    change: impl Fn(&CachedReplicaSet, &mut Value) -> Result<T, Status>,
) -> Result<Vec<EditedPart<T>>, Status> {
    let named = SpecEditor::new(caller, namespace, name, dry_run)?.stored().await?;
    let mut parts = Vec::new();
    if let Some(app) = windrose_deploy::app_of(&named) {
        match SpecEditor::new(caller, namespace, app, dry_run)?.stored().await {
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
    let mut edits = Vec::new();
    for part in &parts {
        match SpecEditor::new(caller, namespace, part, dry_run)?.edit(&change).await {
            Err(gone) if gone.code() == Code::NotFound && part != name => {}
            outcome => {
                let (output, trace_id) = outcome?;
                edits.push(EditedPart { name: part.clone(), output, trace_id });
            }
        }
    }
    Ok(edits)
}

pub(super) async fn abort(
    caller: &Caller,
    api: &RolloutApi,
    request: v1::AbortRolloutRequest,
) -> Result<v1::AbortRolloutResponse, Status> {
    let abort = |replica_set: &CachedReplicaSet, spec: &mut Value| match &replica_set.status.current_revision
    {
        None => Err(Status::failed_precondition(
            "no revision has been rolled out to the end, so there is none to go back to; pause the rollout",
        )),
        Some(good) if **good == *replica_set.revision_id => {
            let reads_secrets = replica_set.content.as_ref().is_some_and(|revision| revision.reads_secrets());
            let hint = if reads_secrets {
                ". To take back a change to a Secret, restore that on the hub"
            } else {
                ""
            };
            Err(Status::failed_precondition(format!("the rollout has finished; undo it instead{hint}")))
        }
        Some(good) => {
            set_field(spec, "abortRevision", json!(replica_set.revision_id));
            Ok(good.clone())
        }
    };
    let editor = SpecEditor::new(caller, &request.namespace, &request.name, request.validate_only)?;
    let live = editor.stored().await?;
    windrose_deploy::check_abort(&live)?;
    check_can_go_back(&parse_replica_set(&live)?)?;
    let pruned = pruned_by_abort(api, &live).await;
    let (current_revision, trace_id) = editor.edit(abort).await?;
    Ok(v1::AbortRolloutResponse { current_revision, trace_id, pruned })
}

/// What an abort would prune. `None` if the last good revision cannot be read, which must not block the abort.
async fn pruned_by_abort(api: &RolloutApi, live: &DynamicObject) -> Option<v1::Removal> {
    let replica_set = parse_replica_set(live).ok()?;
    let key = Key::of(&live.metadata);
    let good = api.archive.load((&key, &replica_set.uid), last_good(&replica_set.status)?).await.ok()??;
    let current = api.with_known_objects(&key.namespace, &revision_of(&replica_set)).await.ok()?;
    let good = api.with_all_objects(&key.namespace, &json!(good)).await.ok()?;
    let cache = api.cache.lock();
    let given = cache.works.of_replica_set(&key).filter(|(_, work)| work.revision == replica_set.revision_id);
    let staying = given.map(|(work, _)| work.namespace.to_string()).collect();
    let impact = ClusterImpact { staying, ..current_impact(&cache, &key) };
    windrose_deploy::pruned_by_abort(live, (&current, &good), &impact)
}

pub(super) async fn approve(
    caller: &Caller,
    request: v1::ApproveRolloutRequest,
) -> Result<v1::ApproveRolloutResponse, Status> {
    let editor = SpecEditor::new(caller, &request.namespace, &request.name, request.validate_only)?;
    // Admission checks this too, and for kubectl as well.
    caller
        .require_and_wait_ready(
            &Permission::to::<ManifestWorkReplicaSet>(APPROVE_VERB, &request.namespace).named(&request.name),
        )
        .await?;
    errors::require("revision", &request.revision)?;
    let approved_by = caller.username().await?;
    let approve = |replica_set: &CachedReplicaSet, spec: &mut Value| {
        if *request.revision != *replica_set.revision_id {
            let why =
                format!("the rollout is at revision {}, not {}", replica_set.revision_id, request.revision);
            return Err(Status::failed_precondition(why));
        }
        let gate = gate_to_approve(replica_set, &request.gate)?;
        let mut approvals: Vec<_> =
            replica_set.approvals.iter().filter(|old| old.revision == request.revision).cloned().collect();
        let approver = replica_set.approver(&gate).unwrap_or(&approved_by).to_owned();
        if replica_set.approver(&gate).is_none() {
            approvals.push(Approval {
                revision: request.revision.clone(),
                gate: gate.clone(),
                approved_by: approver.clone(),
            });
        }
        set_field(spec, "approvals", json!(approvals));
        Ok((gate, approver))
    };
    let ((gate, approved_by), trace_id) = editor.edit(approve).await?;
    Ok(v1::ApproveRolloutResponse { gate, approved_by, trace_id })
}

fn gate_to_approve(replica_set: &CachedReplicaSet, named: &str) -> Result<String, Status> {
    let is_seen = replica_set.status.update_revision.as_deref() == Some(&*replica_set.revision_id);
    let awaited = if is_seen { super::awaited_approvals(&replica_set.status) } else { Vec::new() };
    let strategies = replica_set.placements.iter().flat_map(|placement| &placement.strategy);
    windrose_rollout::gate_to_approve(named, &awaited, strategies).map_err(Status::failed_precondition)
}

fn to_message(replica_set: &CachedReplicaSet, entry: &RevisionHistoryEntry) -> v1::RolloutRevision {
    let state = match *entry.revision == *replica_set.revision_id {
        _ if Some(&entry.revision) == replica_set.status.current_revision.as_ref() => RevisionState::Current,
        true if replica_set.desired_revision().is_aborted(&replica_set.status) => RevisionState::Aborted,
        true => RevisionState::RollingOut,
        false if entry.completed => RevisionState::Superseded,
        false => RevisionState::Unfinished,
    };
    let RevisionOrigin { author, source, message } = entry.origin.clone().unwrap_or_default();
    v1::RolloutRevision {
        author,
        source,
        message,
        number: entry.number,
        revision: entry.revision.clone(),
        create_time: Some(convert::time(entry.time.0)),
        trace_id: entry.trace_id.clone(),
        state: state.into(),
    }
}
