//! Turns selections and a workload into the planner's input. No I/O.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};
use windrose_api::work::Approval;
use windrose_hub_cache::Targets;
use windrose_rollout::{
    ClusterInput, ClusterRolloutRole, Constraints, GateInputs, Progress, RolloutPlan, Strategy, plan,
};

use crate::{ObservedCluster, RolloutRecord, RolloutWorkload, quiet_period};

/// Plans one reconcile of a replica set or an add-on. It holds what all of its placements share.
#[derive(Clone, Copy)]
pub struct RolloutDriver<'a> {
    /// The clusters that each placement selects.
    pub targets: &'a Targets,
    /// `spec.paused`.
    pub paused: bool,
    /// `spec.approvals`. Only those of the revision that is being rolled out count.
    pub approvals: &'a [Approval],
    pub now: Timestamp,
}

/// The placement to plan.
#[derive(Clone, Copy)]
pub struct PlacementInput<'a> {
    /// Its position in [`RolloutDriver::targets`].
    pub position: usize,
    /// The name under which its failures are recorded.
    pub name: &'a str,
    pub strategy: &'a Strategy,
    /// The step and the rollout gates that the last reconcile wrote to the status.
    pub recorded: &'a RolloutRecord,
    /// The clusters are going back to the last good revision, which no rollout gate delays.
    pub is_rollback: bool,
}

/// One placement's plan, with the clusters that it was made for.
pub struct PlacementPlan<'a> {
    pub plan: RolloutPlan<'a>,
    pub clusters: Vec<ClusterInput<'a>>,
}

impl RolloutDriver<'_> {
    /// Decides which of the placement's clusters start now.
    pub fn plan<'a>(
        &'a self,
        placement: PlacementInput<'a>,
        workload: &'a impl RolloutWorkload,
    ) -> PlacementPlan<'a> {
        let PlacementInput { name, strategy, recorded, .. } = placement;
        let clusters = self.assign_roles(placement, workload);
        let gate_inputs = GateInputs {
            recorded: &recorded.gates,
            approver: &|gate| {
                Approval::approver(self.approvals, &recorded.step.revision, gate).map(str::to_owned)
            },
            clusters: &|| {
                clusters
                    .iter()
                    .filter_map(|cluster| gate_check_element(cluster, strategy, workload))
                    .collect()
            },
        };
        let constraints = Constraints {
            paused: self.paused,
            is_ready: &|cluster| workload.is_ready(cluster),
            gate_inputs: (!placement.is_rollback).then_some(gate_inputs),
        };
        let plan = plan(constraints, name, strategy, clusters.iter().copied(), &recorded.step, self.now);
        PlacementPlan { plan, clusters }
    }

    /// Whether all removals of the workload from deselected clusters must wait.
    pub fn suspends_removals(&self) -> bool {
        self.paused || self.quiet_period_end().is_some()
    }

    /// When the quiet period ends, or `None` if it has. PlacementDecisions without a `decisionDigest` may be partly
    /// written, so they must stay unchanged for a while before a removal is based on them.
    pub fn quiet_period_end(&self) -> Option<Timestamp> {
        self.targets
            .0
            .iter()
            .filter_map(|selection| quiet_period::unverified_until(selection, self.now))
            .max()
    }

    /// The clusters that the placement selects, and those that have left it and may still count as its failures.
    fn assign_roles<'a>(
        &'a self,
        PlacementInput { position, name, recorded, .. }: PlacementInput<'a>,
        workload: &'a impl RolloutWorkload,
    ) -> Vec<ClusterInput<'a>> {
        let failures = recorded.step.failed.iter().filter(|failure| failure.placement == name);
        let mut failed: BTreeSet<_> = failures.map(|failure| failure.cluster.as_str()).collect();
        // The members and the workload's clusters are both sorted by name, so one walk matches them up.
        let mut members = self.targets.0[position].members.iter().peekable();
        let mut clusters = Vec::with_capacity(members.len());
        for cluster in workload.clusters() {
            let group = members.next_if(|(member, _)| ***member == *cluster.name).map(|(_, group)| group);
            let has_failed = failed.remove(cluster.name);
            let role = match cluster.follows {
                Some(followed) if followed == position => group.map(ClusterRolloutRole::Own),
                Some(_) => group.map(ClusterRolloutRole::Shared),
                None => (has_failed || cluster.has_left).then_some(ClusterRolloutRole::Deselected),
            };
            clusters.extend(role.map(|role| with_role(cluster, role)));
        }
        debug_assert!(members.next().is_none(), "the workload must list every selected cluster, by name");
        let departed = failed.into_iter().map(|cluster| workload.departed(cluster));
        clusters.extend(departed.map(|cluster| with_role(cluster, ClusterRolloutRole::Deselected)));
        clusters
    }
}

fn with_role<'a>(cluster: ObservedCluster<'a>, role: ClusterRolloutRole<'a>) -> ClusterInput<'a> {
    ClusterInput { name: cluster.name, role, connectivity: cluster.connectivity, report: cluster.report }
}

/// The cluster's element of `clusters` in a rollout gate's check. `None` if it lacks the revision, or the rollout does
/// not wait for it.
fn gate_check_element(
    cluster: &ClusterInput<'_>,
    strategy: &Strategy,
    workload: &impl RolloutWorkload,
) -> Option<Value> {
    let (ClusterRolloutRole::Own(group) | ClusterRolloutRole::Shared(group)) = cluster.role else {
        return None;
    };
    let progress = cluster.report?.progress;
    let is_offline = cluster.connectivity.is_offline();
    if is_offline && !strategy.is_mandatory(group) {
        return None;
    }
    let lists =
        workload.feedback(cluster.name).filter_map(|list| serde_json::from_str::<Vec<Value>>(list).ok());
    let objects: Vec<_> = lists.flatten().collect();
    // In reverse, so that the first object to have a name wins.
    let values = objects.iter().rev().filter_map(|object| object["feedback"].as_object()).flatten();
    let feedback: Value = values.map(|(name, value)| (name.clone(), value.clone())).collect();
    let is_healthy = !is_offline && matches!(progress, Progress::Succeeded { .. });
    Some(json!({"name": cluster.name, "groupName": &*group.name, "groupIndex": group.index,
                "healthy": is_healthy, "feedback": feedback, "objects": objects}))
}
