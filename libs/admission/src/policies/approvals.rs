//! Users give approvals in their own name only, and a user who may not approve may not remove an approval gate either.
//! That holds for replica sets and for add-ons. The webhook protects the placements of a replica set with such a gate.

use k8s_openapi::api::admissionregistration::v1::Validation;
use windrose_api::addon::{LIFECYCLE_ANNOTATION, MANAGED_LIFECYCLE};
use windrose_api::groups::{ADDON, WORK};

use super::{PolicyBuilder, PolicyWithBinding, WRITES, forbidden_unless, invalid_unless, match_condition};
use crate::expressions::{changes, deletes_crds, may_approve, may_approve_addon};

const GATES: &str = "ref.?rolloutStrategy.?gates.orValue([])";

/// A kind whose rollouts can have a gate that asks for approval.
struct GatedKind {
    group: &'static str,
    resource: &'static str,
    /// What messages call an object of the kind.
    noun: &'static str,
    /// The path of its list of placements.
    placements: &'static str,
    /// Expressions over an entry `ref` of that list, which together name the Placement.
    placement_name: &'static [&'static str],
    /// Other fields that decide whether the placements are followed.
    strategy_switch_fields: &'static [&'static str],
    /// True if the user may approve the object with this name.
    may_approve: fn(&str) -> String,
}

const REPLICA_SETS: GatedKind = GatedKind {
    group: WORK,
    resource: "manifestworkreplicasets",
    noun: "rollout",
    placements: "spec.placementRefs",
    placement_name: &["ref.name"],
    strategy_switch_fields: &[],
    may_approve,
};

const ADDONS: GatedKind = GatedKind {
    group: ADDON,
    resource: "clustermanagementaddons",
    noun: "add-on",
    placements: "spec.installStrategy.placements",
    placement_name: &["ref.namespace", "ref.name"],
    strategy_switch_fields: &["spec.installStrategy.type"],
    may_approve: may_approve_addon,
};

pub(super) fn replica_set_edits() -> PolicyWithBinding {
    let [old, new] = ["oldObject", "object"].map(|object| field(object, "spec.failover.maxRemovals"));
    let keeps_max_removals = forbidden_unless(
        format!("oldObject == null || !{old}.hasValue() || {old} == {new} || variables.mayApprove"),
        "'spec.failover.maxRemovals: changing it needs approve on manifestworkreplicasets'",
    );
    REPLICA_SETS.edits("approvals", keeps_max_removals)
}

pub(super) fn replica_set_deletions() -> PolicyWithBinding {
    REPLICA_SETS.deletions("gated-deletions")
}

pub(super) fn addon_edits() -> PolicyWithBinding {
    // An add-on's own manager knows neither pauses nor gates.
    let is_ours_to_stop = invalid_unless(
        format!(
            "object.metadata.?annotations[?'{LIFECYCLE_ANNOTATION}'].orValue('{MANAGED_LIFECYCLE}') == \
             '{MANAGED_LIFECYCLE}' || !{}.orValue(false) && {}.all(ref, {GATES}.size() == 0)",
            field("object", "spec.paused"),
            ADDONS.placements_of("object"),
        ),
        "'spec: an add-on that is left to its own manager by its lifecycle annotation cannot be paused or have gates'",
    );
    ADDONS.edits("approvals-of-addons", is_ours_to_stop)
}

pub(super) fn addon_deletions() -> PolicyWithBinding {
    ADDONS.deletions("gated-addon-deletions")
}

impl GatedKind {
    /// The policy on writes, with one more validation that is particular to the kind.
    fn edits(&self, name: &str, extra_validation: Validation) -> PolicyWithBinding {
        let Self { group, resource, noun, placements, .. } = *self;
        let [old, new] =
            ["oldObject", "object"].map(|object| field(object, "spec.approvals") + ".orValue([])");
        // A restore from a backup creates objects that hold other users' approvals.
        let restores =
            "oldObject == null && authorizer.group('').resource('users').check('impersonate').allowed()";
        PolicyBuilder::on(name, group, resource, WRITES)
            .variable("added", format!("{new}.filter(new, oldObject == null || !(new in {old}))"))
            .variable("mayApprove", (self.may_approve)("object.metadata.name"))
            .variable("isGated", format!("oldObject != null && {}", self.was_gated()))
            .build([
                forbidden_unless(
                    "variables.added.size() == 0 || variables.mayApprove",
                    format!("'spec.approvals: needs approve on {resource}'"),
                ),
                forbidden_unless(
                    format!("variables.added.all(new, new.approvedBy == request.userInfo.username) || {restores}"),
                    "'spec.approvals: approvedBy must be your own name, ' + request.userInfo.username",
                ),
                forbidden_unless(
                    format!("!variables.isGated || {} || variables.mayApprove", self.keeps_path_to_gates()),
                    format!(
                        "'{placements}: changing a gate that asks for approval, or the way to it, needs approve on \
                         {resource}'"
                    ),
                ),
                // The garbage collector would delete the object along with a new owner.
                forbidden_unless(
                    format!(
                        "!variables.isGated || !({}) || variables.mayApprove || {}",
                        changes(&["metadata.?ownerReferences"]),
                        deletes_crds()
                    ),
                    format!(
                        "'metadata.ownerReferences: the {noun} has a gate that asks for approval, so changing its \
                         owners needs approve on {resource}'"
                    ),
                ),
                extra_validation,
            ])
    }

    /// Deleting a gated object needs `approve`: a new one with the same name and no gate would take over its workloads.
    fn deletions(&self, name: &str) -> PolicyWithBinding {
        let Self { group, resource, noun, .. } = *self;
        PolicyBuilder::on(name, group, resource, &["DELETE"])
            .only_if(match_condition("is-gated", self.was_gated()))
            .build([forbidden_unless(
                format!("{} || {}", (self.may_approve)("oldObject.metadata.name"), deletes_crds()),
                format!("'the {noun} has a gate that asks for approval, so deleting it needs approve on {resource}'"),
            )])
    }

    /// Reordering the placements or the decision groups would bypass a rollout gate, as would changing the gate.
    fn keeps_path_to_gates(&self) -> String {
        let approval_gates = approval_gates();
        let strategy = [
            "ref.?rolloutStrategy.?type.orValue('All')",
            "ref.?rolloutStrategy.?progressive.?mandatoryDecisionGroups.orValue([])",
            "ref.?rolloutStrategy.?progressivePerGroup.?mandatoryDecisionGroups.orValue([])",
            &approval_gates,
        ];
        let [old, new] = ["oldObject", "object"].map(|object| self.placements_of(object));
        let entries = self.placement_name.iter().copied().chain(strategy);
        let entries = entries.map(|entry| format!("{new}.map(ref, {entry}) == {old}.map(ref, {entry})"));
        let strategy_switch_fields = self
            .strategy_switch_fields
            .iter()
            .map(|path| format!("{} == {}", field("object", path), field("oldObject", path)));
        entries.chain(strategy_switch_fields).collect::<Vec<_>>().join(" && ")
    }

    fn was_gated(&self) -> String {
        format!("{}.exists(ref, {}.size() > 0)", self.placements_of("oldObject"), approval_gates())
    }

    fn placements_of(&self, object: &str) -> String {
        field(object, self.placements) + ".orValue([])"
    }
}

fn approval_gates() -> String {
    format!("{GATES}.filter(gate, gate.?approval.orValue(false))")
}

/// The optional value at a dotted path.
fn field(object: &str, path: &str) -> String {
    format!("{object}.?{}", path.replace('.', ".?"))
}
