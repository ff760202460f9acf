//! Derives an instance's conditions from its works.

use jiff::Timestamp;
use windrose_api::addon::{
    AVAILABLE, AddOnConfig, MANIFEST_APPLIED, ManagedClusterAddOnStatus, PROGRESSING, REGISTRATION_APPLIED,
};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_rollout::Progress;

use crate::configs;
use crate::view::{AddonWork, ProbeResult};

/// Two reasons of `Progressing`.
pub(crate) const COMPLETED: &str = "Completed";
pub(crate) const FAILED: &str = "Failed";
/// The reason of `ManifestApplied` when the fault is on the hub.
const NOT_WRITTEN: &str = "ManifestWorkApplyFailed";

/// An instance's works, and what else its conditions depend on.
pub(super) struct WorkObservation {
    /// The works that deploy the add-on, without that of the pre-delete hook.
    pub works: Vec<AddonWork>,
    pub is_template: bool,
    pub is_hosted: bool,
    /// The cluster's own availability is Unknown.
    pub is_cluster_unknown: bool,
    pub own_configs: Vec<AddOnConfig>,
    pub delivery: DeliveryState,
}

/// How the works compare with what we have rendered.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum DeliveryState {
    /// Nothing was rendered, because the rollout has not reached the cluster or the add-on has a manager of its own.
    Unknown,
    Current,
    /// The works are about to be written.
    Pending,
    Failed(String),
}

impl WorkObservation {
    pub(super) fn update_status(
        &self,
        status: &mut ManagedClusterAddOnStatus,
        generation: i64,
        now: Timestamp,
    ) {
        let conditions = &mut status.state.conditions;
        if self.is_template {
            match self.manifest_applied() {
                Some(condition) => conditions.set(condition.observed(generation), now),
                None if self.delivery == DeliveryState::Unknown => {}
                None => conditions.retain(|condition| condition.reason != NOT_WRITTEN),
            }
            if !self.is_cluster_unknown {
                conditions.set(self.available().observed(generation), now);
            }
        }
        let progressing = self.progressing(status).observed(generation);
        if progressing.reason == COMPLETED {
            for reference in status.config_references.iter_mut().map(|named| &mut named.reference) {
                reference.last_applied_config = reference.desired_config.clone();
            }
        }
        // Soak time counts from `lastTransitionTime`, which must move although other reasons are False too.
        let conditions = &mut status.state.conditions;
        conditions.retain(|condition| {
            condition.r#type != PROGRESSING
                || condition.reason == progressing.reason
                || progressing.reason != COMPLETED
        });
        conditions.set(progressing, now);
    }

    /// `None` while the agent has not reported.
    fn manifest_applied(&self) -> Option<Condition> {
        let (is_true, reason, message) = match (&self.delivery, self.works.iter().find(|work| work.refused)) {
            (DeliveryState::Failed(why), _) => (false, NOT_WRITTEN, why.as_str()),
            (DeliveryState::Current, Some(work)) => (false, "AddonManifestAppliedFailed", &*work.cause),
            (DeliveryState::Current, None) if self.works.iter().all(|work| work.flags.applied) => {
                (true, "AddonManifestApplied", "the manifests are applied")
            }
            _ => return None,
        };
        Some(Condition::new(MANIFEST_APPLIED, is_true, reason, message))
    }

    fn probe(&self) -> &ProbeResult {
        self.works.iter().map(|work| &work.probe).max().unwrap_or(&ProbeResult::NoWorkload)
    }

    fn available(&self) -> Condition {
        use ConditionStatus::{False, True, Unknown};
        let is_unanswered = self.works.is_empty() || self.works.iter().any(|work| work.present.is_none());
        let (status, reason, message) = match self.probe() {
            _ if self.works.is_empty() && self.delivery != DeliveryState::Pending => {
                (Unknown, "WorkNotFound", "the add-on has no work")
            }
            _ if self.works.iter().any(|work| work.present == Some(false)) => {
                (False, "WorkNotApplied", "some objects are missing on the cluster")
            }
            _ if is_unanswered => (Unknown, "WorkNotApplied", "the cluster has not reported on the works"),
            ProbeResult::Unreported(why) => (Unknown, "NoProbeResult", &**why),
            ProbeResult::Unready(why) => (False, "ProbeUnavailable", &**why),
            _ => (True, "ProbeAvailable", "the add-on is available"),
        };
        Condition::new(AVAILABLE, status, reason, message)
    }

    fn progressing(&self, status: &ManagedClusterAddOnStatus) -> Condition {
        let not_progressing = |reason, message: &str| Condition::new(PROGRESSING, false, reason, message);
        // Scripts take False for finished. It is left only where Open Cluster Management's manager says it.
        let unfinished = |reason, message: &str| Condition::new(PROGRESSING, true, reason, message);
        let conditions = &status.state.conditions;
        let given = configs::from_status(status);
        let kinds = self
            .own_configs
            .iter()
            .map(|config| &config.kind)
            .chain(given.iter().filter(|_| self.is_template).map(|config| &config.kind));
        if let Some(kind) = { kinds }.find(|kind| !status.state.supported_configs.contains(kind)) {
            return not_progressing(
                "ConfigurationUnsupported",
                &format!("the add-on takes no configs of the kind {}", kind.resource),
            );
        }
        if let Some(fault) = conditions
            .get(MANIFEST_APPLIED)
            .filter(|condition| self.is_template && condition.reason == NOT_WRITTEN)
        {
            return unfinished(FAILED, &fault.message);
        }
        if conditions.get(MANIFEST_APPLIED).is_none() {
            let is_upgrade =
                status.config_references.iter().any(|named| named.reference.last_applied_config.is_some());
            let message = "waiting for the works to be applied";
            return Condition::new(
                PROGRESSING,
                is_upgrade && self.is_template,
                "WaitingForManifestApplied",
                message,
            );
        }
        if self.is_hosted && conditions.get("HostingManifestApplied").is_none() {
            return not_progressing(
                "WaitingForHostingManifestApplied",
                "waiting for the hosting cluster's works to be applied",
            );
        }
        let hashes = configs::hash_of_hashes(&given);
        let is_current = !self.works.is_empty()
            && self.delivery != DeliveryState::Pending
            && given.iter().all(|config| !config.version.spec_hash.is_empty())
            && self.works.iter().all(|work| *work.hashes == hashes && !work.terminating);
        if !is_current {
            return unfinished(PROGRESSING, "waiting for works with the current configs");
        }
        if let Some(work) = self.works.iter().find(|work| work.progress == Progress::Failed) {
            return unfinished(FAILED, &work.cause);
        }
        match self.unfinished(status) {
            Some(why) => unfinished(PROGRESSING, why),
            None => not_progressing(COMPLETED, "the add-on runs with the current configs"),
        }
    }

    /// What keeps current works from being complete.
    fn unfinished<'a>(&'a self, status: &'a ManagedClusterAddOnStatus) -> Option<&'a str> {
        let is_done = |work: &&AddonWork| {
            work.flags.applied && work.flags.available && matches!(work.progress, Progress::Succeeded { .. })
        };
        if let Some(work) = self.works.iter().find(|work| !is_done(work)) {
            return Some(if work.cause.is_empty() {
                "the cluster has not reported on the works"
            } else {
                &work.cause
            });
        }
        let fault = |r#type| {
            status
                .state
                .conditions
                .get(r#type)
                .filter(|condition| condition.is_false())
                .map(|condition| condition.message.as_str())
        };
        match self.probe() {
            _ if !self.is_template => fault(AVAILABLE),
            ProbeResult::Partial(why) | ProbeResult::Unreported(why) | ProbeResult::Unready(why) => Some(why),
            ProbeResult::NoPod => Some("no pod of the add-on is ready"),
            ProbeResult::Ready | ProbeResult::NoWorkload => fault(REGISTRATION_APPLIED),
        }
    }
}
