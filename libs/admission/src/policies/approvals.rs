//! Users give approvals in their own name only, and a user who may not approve may not remove an approval gate either.
//! The webhook protects the placements of a rollout that has such a gate.

use windrose_api::groups::WORK;

use super::{PolicyBuilder, PolicyWithBinding, WRITES, forbidden_unless, match_condition};
use crate::expressions::{changes, deletes_crds, may_approve};

const APPROVAL_GATES: &str =
    "ref.?rolloutStrategy.?gates.orValue([]).filter(gate, gate.?approval.orValue(false))";

pub(super) fn edits() -> PolicyWithBinding {
    let approvals = |object| format!("{object}.?spec.?approvals.orValue([])");
    // Putting another placement first, or reordering the decision groups, would bypass a rollout gate.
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
    // A restore from a backup creates replica sets that hold other users' approvals.
    let restores =
        "oldObject == null && authorizer.group('').resource('users').check('impersonate').allowed()";
    let added = format!(
        "{}.filter(new, oldObject == null || !(new in {}))",
        approvals("object"),
        approvals("oldObject")
    );
    PolicyBuilder::on("approvals", WORK, "manifestworkreplicasets", WRITES)
        .variable("added", added)
        .variable("mayApprove", may_approve("object.metadata.name"))
        .variable("isGated", format!("oldObject != null && {}", was_gated()))
        .build([
            forbidden_unless(
                "variables.added.size() == 0 || variables.mayApprove",
                "'spec.approvals: needs approve on manifestworkreplicasets'",
            ),
            forbidden_unless(
                format!("variables.added.all(new, new.approvedBy == request.userInfo.username) || {restores}"),
                "'spec.approvals: approvedBy must be your own name, ' + request.userInfo.username",
            ),
            forbidden_unless(
                format!("!variables.isGated || {same_path_to_gates} || variables.mayApprove"),
                "'spec.placementRefs: changing a gate that asks for approval, or the way to it, needs approve on manifestworkreplicasets'",
            ),
            // The garbage collector would delete the replica set along with a new owner.
            forbidden_unless(
                format!("!variables.isGated || !({}) || variables.mayApprove || {}", changes(&["metadata.?ownerReferences"]), deletes_crds()),
                "'metadata.ownerReferences: the rollout has a gate that asks for approval, so changing its owners needs approve on manifestworkreplicasets'",
            ),
            forbidden_unless(
                format!(
                    "oldObject == null || !{old}.hasValue() || {old} == {new} || variables.mayApprove",
                    old = limit("oldObject"),
                    new = limit("object")
                ),
                "'spec.failover.maxRemovals: changing it needs approve on manifestworkreplicasets'",
            ),
        ])
}

/// Deleting a gated rollout needs `approve`: a new one with the same name and no gate would take over its workloads.
pub(super) fn deletions() -> PolicyWithBinding {
    PolicyBuilder::on("gated-deletions", WORK, "manifestworkreplicasets", &["DELETE"])
        .only_if(match_condition("is-gated", was_gated()))
        .build([forbidden_unless(
            format!("{} || {}", may_approve("oldObject.metadata.name"), deletes_crds()),
            "'the rollout has a gate that asks for approval, so deleting it needs approve on manifestworkreplicasets'",
        )])
}

fn was_gated() -> String {
    format!("oldObject.?spec.?placementRefs.orValue([]).exists(ref, {APPROVAL_GATES}.size() > 0)")
}
