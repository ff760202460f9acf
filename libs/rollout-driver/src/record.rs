//! What a rollout keeps in a status from one reconcile to the next.

use windrose_api::work::{GateStatus, RolloutStep};
use windrose_rollout::RolloutPlan;

/// The step and the rollout gates of one revision. A replica set has one record, and an add-on one for each placement,
/// since each of its placements has configs of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct RolloutRecord {
    pub step: RolloutStep,
    pub gates: Vec<GateStatus>,
}

impl RolloutRecord {
    /// The record as a status has it. A `step` of another revision is dropped. `gates` must be those of this one.
    pub fn load(revision: &str, step: Option<RolloutStep>, gates: Vec<GateStatus>) -> Self {
        let step = step.filter(|step| step.revision == revision);
        Self { step: step.unwrap_or_else(|| empty_step(revision)), gates }
    }

    /// Begins the next record, to which each plan is then added. Only the gates that have opened carry over, so a wait
    /// starts again if a plan no longer reaches its gate.
    #[must_use]
    pub fn next(&self) -> Self {
        let opened = self.gates.iter().filter(|gate| gate.passed_time.is_some());
        Self { step: empty_step(&self.step.revision), gates: opened.cloned().collect() }
    }

    /// Moves the clusters in flight, the failures and the rollout gates from one placement's plan into this record.
    pub fn add_plan(&mut self, plan: &mut RolloutPlan<'_>) {
        self.step.in_flight.append(&mut plan.in_flight);
        self.step.failed.append(&mut plan.failed);
        self.gates.append(&mut plan.gates);
    }
}

fn empty_step(revision: &str) -> RolloutStep {
    RolloutStep { revision: revision.to_owned(), ..RolloutStep::default() }
}
