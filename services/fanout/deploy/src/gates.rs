//! An app's approval gates and its automatic rollback: what is stored, with what a request changes.

use serde_json::json;
use tonic::Status;
use windrose_api::work::{FailureStrategy, RolloutType};
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::request::is_unset;
use crate::specs::{DecisionGroup, Gate, GroupRef, OtherFields, RolloutStrategy};

/// Begins the name of each gate that a request has added.
const APPROVAL_PREFIX: &str = "approve-";

/// `groups` are the decision groups that the app has from now on.
pub(crate) fn merge(
    request: &DeployRequest,
    groups: &[DecisionGroup],
    strategy: &mut RolloutStrategy,
) -> Result<(), Status> {
    let given = request.strategy.clone().unwrap_or_default();
    if given.auto_rollback {
        strategy.failure_strategy = Some(json!(FailureStrategy::AbortAll));
    } else if is_unset(request, DeploySetting::AutoRollback) {
        strategy.failure_strategy = None;
    }

    let mut gates = strategy.gates.take().unwrap_or_default();
    if !given.approve_after.is_empty() || is_unset(request, DeploySetting::ApproveAfter) {
        gates.retain(|gate| !gate.name.starts_with(APPROVAL_PREFIX));
    }
    gates.extend(given.approve_after.iter().map(|group| Gate {
        name: format!("{APPROVAL_PREFIX}{}", group.to_lowercase().replace(['_', '.'], "-")),
        after: Some(GroupRef { group_name: Some(group.clone()), ..GroupRef::default() }),
        wait: None,
        other: OtherFields::from_iter([("approval".to_owned(), true.into())]),
    }));

    // A gate after a group that the rollout does not stop at would let every change through.
    let r#type = strategy.rollout_type();
    let settings = strategy.section(r#type).clone().unwrap_or_default();
    let is_stage = |name: &str| {
        let is_waited_for = |group| r#type == RolloutType::ProgressivePerGroup || settings.is_canary(group);
        groups.iter().any(|group| group.group_name == name && is_waited_for(group))
    };
    let ours = gates.iter().filter(|gate| gate.name.starts_with(APPROVAL_PREFIX));
    if let Some(group) =
        ours.filter_map(|gate| gate.after.as_ref()?.group_name.as_ref()).find(|name| !is_stage(name))
    {
        let problem = format!(
            "{group} is neither the app's canary nor a group of a per-group strategy; add it, or unset approve-after"
        );
        return Err(errors::invalid("strategy.approve_after", problem));
    }
    strategy.gates = (!gates.is_empty()).then_some(gates);
    Ok(())
}
