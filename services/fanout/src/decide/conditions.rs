//! Decides a replica set's phase, and so whether its rollout is complete, and stores that in its conditions.

use jiff::Timestamp;
use windrose_api::condition::{Condition, ConditionStatus, Conditions};
use windrose_api::work::{PLACEMENT_VERIFIED, ReplicaSetStatus, RolloutPhase};
use windrose_rollout::{PlacementRolloutState, history};

/// How far a reconcile got, which decides the conditions `PlacementVerified` and `PlacementRolledOut`.
#[derive(Debug)]
pub(crate) enum ReconcileOutcome {
    /// The replica set itself is invalid.
    Invalid(String),
    PlacementMissing(String),
    PlacementMisconfigured(String, String),
    /// The decisions of this placement are not up to date.
    PlacementUnsettled(String),
    NothingSelected(RolloutFindings),
    /// The planner has run, and some cluster is selected.
    Planned(RolloutFindings),
}

/// What planning has found out about a rollout. The most severe finding gives the rollout's phase and message.
#[derive(Debug, Default)]
pub(crate) struct RolloutFindings {
    /// Phases, each with its explanation if it needs one.
    all: Vec<(RolloutPhase, Option<String>)>,
    /// What keeps a cluster from getting its work.
    pub blocker: Option<String>,
    /// Names a cluster whose work cannot be rendered.
    pub unrendered: Option<String>,
    /// Names a selected cluster that is offline.
    pub offline: Option<String>,
    /// A cluster has the desired revision, with earlier data of the Secrets that it refers to.
    pub has_new_secrets: bool,
    /// With `has_new_secrets`: every selected cluster has that revision.
    pub is_at_revision: bool,
}

impl ReconcileOutcome {
    /// Sets fan-out's two conditions, and returns the message if it reports a problem.
    ///
    /// The messages hold no counts, so a rollout that goes well writes them twice in all.
    pub(crate) fn set_conditions(
        self,
        conditions: &mut Conditions,
        generation: i64,
        now: Timestamp,
    ) -> Option<String> {
        let verified = self.placement_verified();
        let offline = if let Self::Planned(findings) = &self { findings.offline.clone() } else { None };
        let secrets = matches!(&self, Self::Planned(findings) if findings.has_new_secrets)
            .then(|| "a change to its Secrets has not reached every cluster".to_owned());
        let (phase, warning) = self.phase_and_warning();
        let message = warning.as_deref().unwrap_or(match phase {
            RolloutPhase::Complete if offline.is_some() => {
                "every selected cluster that is online runs the current template"
            }
            RolloutPhase::Complete => "every selected cluster runs the current template",
            _ => "the template is on its way to the selected clusters",
        });
        let message =
            join([message.to_owned()].into_iter().chain(secrets).chain(offline)).unwrap_or_default();
        let rolled_out = phase.to_condition(message);
        for condition in verified.into_iter().chain([rolled_out]) {
            conditions.set(condition.observed(generation), now);
        }
        warning
    }

    pub(crate) fn into_message(self) -> String {
        self.phase_and_warning().1.unwrap_or_default()
    }

    fn phase_and_warning(self) -> (RolloutPhase, Option<String>) {
        let message = self.placement_verified().map(|condition| condition.message);
        match self {
            Self::Invalid(why) => (RolloutPhase::Blocked, Some(format!("{why}; no work is changed"))),
            Self::Planned(findings) => findings.most_severe(),
            Self::PlacementUnsettled(_) => (RolloutPhase::Progressing, message),
            Self::NothingSelected(findings) => {
                let waiting = findings.all.into_iter().filter(|(phase, _)| *phase == RolloutPhase::Waiting);
                (RolloutPhase::Blocked, join(message.into_iter().chain(waiting.filter_map(|(_, why)| why))))
            }
            Self::PlacementMissing(_) | Self::PlacementMisconfigured(..) => (RolloutPhase::Blocked, message),
        }
    }

    fn placement_verified(&self) -> Option<Condition> {
        use ConditionStatus::{False, True, Unknown};
        let (status, reason, message) = match self {
            Self::Invalid(_) => return None,
            Self::PlacementMissing(name) => (
                False,
                "PlacementDecisionNotFound",
                format!("placement {name} does not exist; no work is changed"),
            ),
            Self::PlacementMisconfigured(name, why) => (
                False,
                "PlacementMisconfigured",
                format!("placement {name} is misconfigured ({why}); no work is changed"),
            ),
            Self::PlacementUnsettled(name) => (
                Unknown,
                "PlacementDecisionPending",
                format!(
                    "the decisions of placement {name} are not up to date; is the placement service running?"
                ),
            ),
            Self::NothingSelected(_) => {
                (False, "PlacementDecisionEmpty", "no placement selects a cluster".to_owned())
            }
            Self::Planned(_) => (True, "AsExpected", "the placements have selected clusters".to_owned()),
        };
        Some(Condition::new(PLACEMENT_VERIFIED, status, reason, message))
    }
}

impl RolloutFindings {
    pub(crate) fn add_state(&mut self, state: PlacementRolloutState) {
        self.all.push(state.into_phase());
    }

    pub(crate) fn add_phase(&mut self, phase_and_message: Option<(RolloutPhase, String)>) {
        self.all.extend(phase_and_message.map(|(phase, why)| (phase, Some(why))));
    }

    /// `is_rolling_back` says that the findings so far are about the rollback to the last good revision.
    pub(crate) fn mark_aborted(&mut self, status: &ReplicaSetStatus, is_rolling_back: bool) {
        let good = history::last_good(status).map_or(0, |entry| entry.number);
        let cause = status.abort_cause.as_deref().unwrap_or("spec.abortRevision asks for it");
        let earlier = std::mem::take(self);
        self.offline.clone_from(&earlier.offline);
        self.has_new_secrets = earlier.has_new_secrets;
        let is_at_revision = is_rolling_back && earlier.is_at_revision;
        let (phase, warning) = Some(earlier.most_severe())
            .filter(|_| is_rolling_back)
            .unwrap_or((RolloutPhase::Progressing, None));
        let state = if phase == RolloutPhase::Complete || is_at_revision {
            "every cluster is back at"
        } else {
            "the clusters are going back to"
        };
        let message = format!("aborted because {cause}; {state} revision {good}");
        self.all.push((RolloutPhase::Aborted, join([message].into_iter().chain(warning))));
    }

    /// The phase and the message of the most severe finding.
    fn most_severe(self) -> (RolloutPhase, Option<String>) {
        let most_severe = self.all.into_iter().min_by_key(|(phase, why)| (*phase, why.is_none()));
        let (phase, why) = most_severe.unwrap_or((RolloutPhase::Progressing, None));
        let phase = if phase == RolloutPhase::Complete && self.unrendered.is_some() {
            RolloutPhase::Failed
        } else {
            phase
        };
        (phase, join(why.into_iter().chain(self.unrendered).chain(self.blocker)))
    }
}

fn join(parts: impl Iterator<Item = String>) -> Option<String> {
    parts.reduce(|all, next| format!("{all}; {next}"))
}
