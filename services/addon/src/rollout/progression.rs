//! A placement's entry in the add-on's `status.installProgressions`.

use jiff::Timestamp;
use windrose_api::addon::{InstallConfigReference, InstallProgression, PROGRESSING};
use windrose_api::condition::Condition;
use windrose_api::work::RolloutPhase;
use windrose_rollout::{ClusterRolloutRole, Progress, WaitReason};
use windrose_rollout_driver::{PlacementPlan, RolloutRecord};

use super::placements::ResolvedPlacement;
use crate::configs::PinnedConfig;
use crate::instance::COMPLETED;
use crate::view::PAUSED_MESSAGE;

/// The phase of one placement's rollout, with the message that goes with it.
pub(super) struct PlacementPhase {
    phase: RolloutPhase,
    message: String,
}

impl PlacementPhase {
    pub(super) fn blocked(why: String) -> Self {
        Self { phase: RolloutPhase::Blocked, message: why }
    }

    pub(super) fn of(PlacementPlan { plan, clusters }: PlacementPlan<'_>) -> Self {
        let own = clusters.iter().filter(|cluster| matches!(cluster.role, ClusterRolloutRole::Own(_)));
        let total = own.clone().count();
        let online = own.filter(|cluster| !cluster.connectivity.is_offline());
        let offline = total - online.clone().count();
        let reports = online.filter_map(|cluster| cluster.report);
        let done = reports.filter(|report| matches!(report.progress, Progress::Succeeded { .. })).count();

        let (planned, cause) = plan.state.into_phase();
        // The planned phase stands unless the reason to wait is more severe.
        let (phase, cause) = match plan.wait_reason {
            Some(WaitReason::Paused) if planned > RolloutPhase::Paused => {
                (RolloutPhase::Paused, Some(PAUSED_MESSAGE.to_owned()))
            }
            Some(WaitReason::Gate(why)) if planned > RolloutPhase::Waiting => {
                (RolloutPhase::Waiting, Some(why))
            }
            // Configs that no cluster runs must not become the last known good ones.
            _ if planned == RolloutPhase::Complete && done == 0 => (RolloutPhase::Progressing, None),
            _ => (planned, cause),
        };
        let counts = match offline {
            0 => format!("{done} of {total} clusters have completed"),
            _ => format!("{done} of {total} clusters have completed, with {offline} offline"),
        };
        let message = match cause {
            Some(cause) => format!("{counts}; {cause}"),
            None => counts,
        };
        Self { phase, message }
    }

    fn into_condition(self) -> Condition {
        let Self { phase, message } = self;
        // Open Cluster Management spells this reason differently for add-ons.
        let reason = if phase == RolloutPhase::Complete { COMPLETED } else { phase.reason() };
        // Scripts take False for finished, so a rollout that has failed, is blocked or is paused stays True.
        Condition::new(PROGRESSING, phase != RolloutPhase::Complete, reason, message)
    }
}

pub(super) fn progression(
    placement: &ResolvedPlacement<'_>,
    record: RolloutRecord,
    phase: PlacementPhase,
    generation: i64,
    now: Timestamp,
) -> InstallProgression {
    let earlier = placement.recorded.map_or(&[][..], |progression| &progression.config_references);
    let is_complete = phase.phase == RolloutPhase::Complete;
    let references = placement.configs.iter().map(|config| config_reference(config, earlier, is_complete));
    let mut conditions =
        placement.recorded.map(|progression| progression.conditions.clone()).unwrap_or_default();
    conditions.set(phase.into_condition().observed(generation), now);
    InstallProgression {
        namespace: placement.spec.namespace.clone(),
        name: placement.spec.name.clone(),
        config_references: references.collect(),
        conditions,
        rollout: Some(record.step),
        gates: record.gates,
    }
}

/// Until the rollout is complete, the last applied and last good versions are those of the config that this replaces.
fn config_reference(
    config: &PinnedConfig,
    earlier: &[InstallConfigReference],
    is_complete: bool,
) -> InstallConfigReference {
    let desired = Some(config.version.clone());
    let same = earlier.iter().find(|reference| {
        PinnedConfig::of(&reference.kind, reference.desired_config.as_ref())
            .is_some_and(|other| other.is_same_object(config))
    });
    let (last_applied_config, last_known_good_config) =
        match same.or(earlier.iter().find(|reference| reference.kind == config.kind)) {
            _ if is_complete => (desired.clone(), desired.clone()),
            Some(replaced) => (replaced.last_applied_config.clone(), replaced.last_known_good_config.clone()),
            None => (None, None),
        };
    InstallConfigReference {
        kind: config.kind.clone(),
        desired_config: desired,
        last_applied_config,
        last_known_good_config,
    }
}
