//! An approval is its writer's own act, and whoever may not give one may not do away with the need for it. The webhook
//! guards the placements of such a rollout.

use windrose_api::groups::WORK;

use super::{Bound, Policy, WRITES, forbid, only_if};
use crate::expressions::{changes, may_approve};

const APPROVAL_GATES: &str =
    "ref.?rolloutStrategy.?gates.orValue([]).filter(gate, gate.?approval.orValue(false))";

pub(super) fn edits() -> Bound {
    let approvals = |object| format!("{object}.?spec.?approvals.orValue([])");
    // Another placement in front, or another order of the groups, would lead round a gate.
    let same_path_to_gates = [
        "ref.name",
        "ref.?rolloutStrategy.?type.orValue('All')",
        "ref.?rolloutStrategy.?progressive.?mandatoryDecisionGroups.orValue([])",
        "ref.?rolloutStrategy.?progressivePerGroup.?mandatoryDecisionGroups.orValue([])",
        APPROVAL_GATES,
    ]
    .map(|field| {
        let of = |object| format!("{object}.?spec.?placementRefs.orValue([]).map(ref, {field})");
        format!("{} == {}", of("object"), of("oldObject"))
    })
    .join(" && ");
    let limit = |object| format!("{object}.?spec.?failover.?maxRemovals");
    // A restore from a backup brings other people's approvals along.
    let restores =
        "oldObject == null && authorizer.group('').resource('users').check('impersonate').allowed()";
    let added =
        format!("{}.filter(new, oldObject == null || !(new in {}))", approvals("object"), approvals("oldObject"));
    Policy::on("approvals", WORK, "manifestworkreplicasets", WRITES)
        .variable("added", added)
        .variable("mayApprove", may_approve("object.metadata.name"))
        .variable("isGated", format!("oldObject != null && {}", was_gated()))
        .require([
            forbid(
                "variables.added.size() == 0 || variables.mayApprove",
                "'spec.approvals: needs approve on manifestworkreplicasets'",
            ),
            forbid(
                format!("variables.added.all(new, new.approvedBy == request.userInfo.username) || {restores}"),
                "'spec.approvals: approvedBy must be your own name, ' + request.userInfo.username",
            ),
            forbid(
                format!("!variables.isGated || {same_path_to_gates} || variables.mayApprove"),
                "'spec.placementRefs: changing a gate that asks for approval, or the way to it, needs approve on manifestworkreplicasets'",
            ),
            // The garbage collector would delete it with an owner.
            forbid(
                format!("!variables.isGated || !({}) || variables.mayApprove || {}", changes(&["metadata.?ownerReferences"]), deletes_crds()),
                "'metadata.ownerReferences: the rollout has a gate that asks for approval, so changing its owners needs approve on manifestworkreplicasets'",
            ),
            forbid(
                format!(
                    "oldObject == null || !{old}.hasValue() || {old} == {new} || variables.mayApprove",
                    old = limit("oldObject"),
                    new = limit("object")
                ),
                "'spec.failover.maxRemovals: changing it needs approve on manifestworkreplicasets'",
            ),
        ])
}

/// A rollout of the same name and with no gate would take over its workloads.
pub(super) fn deletions() -> Bound {
    Policy::on("gated-deletions", WORK, "manifestworkreplicasets", &["DELETE"])
        .only_if(only_if("is-gated", was_gated()))
        .require([forbid(
            format!("{} || {}", may_approve("oldObject.metadata.name"), deletes_crds()),
            "'the rollout has a gate that asks for approval, so deleting it needs approve on manifestworkreplicasets'",
        )])
}

fn was_gated() -> String {
    format!("oldObject.?spec.?placementRefs.orValue([]).exists(ref, {APPROVAL_GATES}.size() > 0)")
}

/// True of the operator and of Kubernetes' own controllers, which can delete every rollout anyway.
fn deletes_crds() -> &'static str {
    "authorizer.group('apiextensions.k8s.io').resource('customresourcedefinitions').check('delete').allowed()"
}
