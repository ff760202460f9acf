//! Pause, resume and approval. Each change is to a field that kubectl can set too.

use serde_json::json;
use tonic::Status;
use windrose_api::addon::{ClusterManagementAddOn, InstallProgression};
use windrose_api::work::{APPROVE_VERB, Approval};
use windrose_grpc_server::{Caller, Permission, errors};
use windrose_proto::v1;
use windrose_rollout::gate_to_approve;

use super::edit::{patch_spec, read_addon};
use crate::rollout::parse_strategies;
use crate::view::CachedAddon;

pub(super) async fn set_paused(
    caller: &Caller,
    name: &str,
    paused: bool,
    dry_run: bool,
) -> Result<(), Status> {
    let addon = read_addon(caller, name).await?;
    if paused && !CachedAddon::from(addon.clone()).is_managed {
        return Err(Status::failed_precondition(format!(
            "{name} cannot be paused: it is being deleted, or its lifecycle annotation leaves it to its own manager"
        )));
    }
    if addon.spec.install.paused.unwrap_or(false) == paused {
        return Ok(());
    }
    patch_spec(caller, &addon, json!({"paused": paused.then_some(true)}), dry_run).await
}

pub(super) async fn approve(
    caller: &Caller,
    request: &v1::ApproveAddonRequest,
) -> Result<v1::ApproveAddonResponse, Status> {
    let v1::ApproveAddonRequest { name, revision, gate, validate_only } = request;
    let stored = read_addon(caller, name).await?;
    // Admission checks this too, and for kubectl as well.
    caller.require(&Permission::to::<ClusterManagementAddOn>(APPROVE_VERB, "").named(name)).await?;
    errors::require("revision", revision)?;
    let addon = CachedAddon::from(stored.clone());
    let gate = resolve_gate(&addon, revision, gate).map_err(Status::failed_precondition)?;
    if let Some(earlier) = Approval::approver(&addon.spec.install.approvals, revision, &gate) {
        return Ok(v1::ApproveAddonResponse { gate, approved_by: earlier.to_owned() });
    }
    let approved_by = caller.username().await?;
    let mut approvals = addon.spec.install.approvals.clone();
    approvals.retain(|approval| progressions_at(&addon, &approval.revision).next().is_some());
    approvals.push(Approval {
        revision: revision.clone(),
        gate: gate.clone(),
        approved_by: approved_by.clone(),
    });
    patch_spec(caller, &stored, json!({"approvals": approvals}), *validate_only).await?;
    Ok(v1::ApproveAddonResponse { gate, approved_by })
}

/// The gate that a request means, among those of the placements that are rolling out `revision`.
fn resolve_gate(addon: &CachedAddon, revision: &str, named: &str) -> Result<String, String> {
    let progressions: Vec<_> = progressions_at(addon, revision).collect();
    if progressions.is_empty() {
        return Err(format!("no placement of {} is at revision {revision}", addon.name));
    }
    let reached = progressions.iter().flat_map(|progression| &progression.gates);
    let awaited: Vec<_> = reached.filter(|gate| gate.awaits_approval).map(|gate| gate.name.clone()).collect();
    let strategies = parse_strategies(addon, |_| None);
    let placements = addon.placements().iter().zip(&strategies);
    let concerned = placements
        .filter(|(placement, _)| progressions.iter().any(|progression| progression.is_of(placement)));
    gate_to_approve(named, &awaited, concerned.flat_map(|(_, strategy)| strategy))
}

fn progressions_at<'a>(
    addon: &'a CachedAddon,
    revision: &'a str,
) -> impl Iterator<Item = &'a InstallProgression> {
    let all = addon.status.install_progressions.iter();
    all.filter(move |progression| progression.revision() == Some(revision))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{NOW, read, settings};

    #[test]
    fn an_approval_is_for_a_gate_of_a_placement_at_that_revision() {
        let placement = |name: &str| {
            let gates = json!([{"name": name, "after": {"groupIndex": 0}, "approval": true}]);
            json!({"namespace": "n", "name": name, "configs": [settings(name)],
                "rolloutStrategy": {"type": "ProgressivePerGroup", "gates": gates}})
        };
        let awaited = json!({"name": "east", "reachedTime": NOW, "awaitsApproval": true});
        let addon: CachedAddon = read(&json!({
            "metadata": {"name": "a"},
            "spec": {"installStrategy": {"type": "Placements", "placements": [placement("east"), placement("west")]}},
            "status": {"installProgressions": [
                {"namespace": "n", "name": "east", "rollout": {"revision": "1"}, "gates": [awaited]},
                {"namespace": "n", "name": "west", "rollout": {"revision": "2"}}]}}));
        for (revision, named, expected) in [
            ("1", "", Ok("east")),
            ("2", "west", Ok("west")),
            ("2", "", Err("no gate awaits approval")),
            ("2", "east", Err("the rollout has no gate east that needs approval")),
            ("0", "east", Err("no placement of a is at revision 0")),
        ] {
            assert_eq!(resolve_gate(&addon, revision, named).as_deref().map_err(String::as_str), expected);
        }
    }
}
