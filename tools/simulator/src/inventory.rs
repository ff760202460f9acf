//! The works that one simulated cluster holds, and the status to report for each. No I/O.
//!
//! The inventory accepts and refuses the events that the real agent does, with one exception: a work that its source
//! denies having is removed at once, as by Open Cluster Management's agent. So no wrong denial goes unseen.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_cloudevents::resync::KnownVersion;
use windrose_cloudevents::work::{Delivery, StatusReport, WireSpec, WorkPresence};

use crate::AgentEvent;
use crate::status::{self, WorkPhase};

/// The works that are applied on one simulated cluster, by name.
#[derive(Default)]
pub(crate) struct WorkInventory(BTreeMap<String, SimulatedWork>);

struct SimulatedWork {
    uid: String,
    generation: i64,
    metadata: ObjectMeta,
    source: String,
    spec: Arc<WireSpec>,
    phase: WorkPhase,
    /// When the work entered its phase.
    since: Timestamp,
    healthy_at: Timestamp,
    send_state: StatusSendState,
}

/// Whether the source has a work's current status.
#[derive(Clone, Copy, PartialEq)]
enum StatusSendState {
    /// An earlier run of the agent applied the work, and this one knows only its uid.
    Unknown,
    Unsent,
    Sent,
}

impl WorkInventory {
    /// The version of each work, for a resync request.
    pub(crate) fn known_versions(&self) -> Vec<KnownVersion> {
        let version = |work: &SimulatedWork| {
            if work.send_state == StatusSendState::Unknown { 0 } else { work.generation }
        };
        self.0.values().map(|work| KnownVersion::new(&work.uid, version(work))).collect()
    }

    /// Keeps what a cluster would keep when its agent ends.
    pub(crate) fn reset_for_restart(&mut self) {
        self.0.retain(|_, work| work.phase != WorkPhase::Deleted);
        self.0.values_mut().for_each(|work| work.send_state = StatusSendState::Unknown);
    }

    /// Applies a delivered work or deletion. A new generation is progressing until `healthy_at`.
    pub(crate) fn apply(
        &mut self,
        delivery: Delivery,
        source: &str,
        now: Timestamp,
        healthy_at: Timestamp,
    ) -> Option<AgentEvent> {
        if delivery.presence == WorkPresence::Vanished {
            let is_denied =
                |work: &SimulatedWork| work.uid == delivery.uid && work.phase != WorkPhase::Deleted;
            return self
                .0
                .extract_if(.., |_, work| is_denied(work))
                .next()
                .map(|(name, _)| AgentEvent::Removed(name));
        }
        let name = delivery.metadata.name.clone().unwrap_or_else(|| delivery.uid.clone());
        let is_live = delivery.presence == WorkPresence::Live;
        match self.0.get_mut(&name) {
            Some(existing)
                if existing.send_state != StatusSendState::Unknown && existing.is_later_than(&delivery) =>
            {
                return None;
            }
            Some(existing)
                if is_live
                    && (&existing.uid, existing.generation) == (&delivery.uid, delivery.generation) =>
            {
                if existing.send_state == StatusSendState::Unknown {
                    existing.send_state = StatusSendState::Unsent;
                }
                return None;
            }
            _ => {}
        }
        let Delivery { uid, generation, metadata, spec, .. } = delivery;
        let spec = spec.unwrap_or_default();
        let source = source.to_owned();
        let phase = if is_live { WorkPhase::Progressing } else { WorkPhase::Deleted };
        let since = now;
        let send_state = StatusSendState::Unsent;
        let work = SimulatedWork {
            uid,
            generation,
            metadata,
            source,
            spec: spec.clone(),
            phase,
            since,
            healthy_at,
            send_state,
        };
        let had_objects =
            self.0.insert(name.clone(), work).is_some_and(|old| old.phase != WorkPhase::Deleted);
        if is_live {
            Some(AgentEvent::Applied(name, spec))
        } else {
            had_objects.then_some(AgentEvent::Removed(name))
        }
    }

    /// When the next work becomes healthy.
    pub(crate) fn next_change(&self) -> Option<Timestamp> {
        self.0.values().filter(|work| work.is_progressing()).map(|work| work.healthy_at).min()
    }

    pub(crate) fn mark_healthy(&mut self, now: Timestamp) -> Vec<AgentEvent> {
        let due = self.0.iter_mut().filter(|(_, work)| work.is_progressing() && work.healthy_at <= now);
        let settle = |(name, work): (&String, &mut SimulatedWork)| {
            work.phase = WorkPhase::Healthy;
            work.since = now;
            work.send_state = StatusSendState::Unsent;
            AgentEvent::BecameHealthy(name.clone(), work.spec.clone())
        };
        due.map(settle).collect()
    }

    /// Has each report that is `wanted` sent again.
    pub(crate) fn resend(&mut self, wanted: impl Fn(&StatusReport) -> bool) {
        for work in self.0.values_mut().filter(|work| work.send_state == StatusSendState::Sent) {
            if wanted(&work.report()) {
                work.send_state = StatusSendState::Unsent;
            }
        }
    }

    /// The reports to send. Each stays unsent until it is passed to [`Self::acknowledge`].
    pub(crate) fn unsent(&self) -> Vec<(StatusReport, WorkPhase)> {
        let unsent = self.0.values().filter(|work| work.send_state == StatusSendState::Unsent);
        unsent.map(|work| (work.report(), work.phase)).collect()
    }

    pub(crate) fn acknowledge(&mut self, report: &StatusReport, phase: WorkPhase) {
        self.0.retain(|_, work| {
            let is_current =
                (&work.uid, work.generation, work.phase) == (&report.uid, report.generation, phase);
            if is_current {
                work.send_state = StatusSendState::Sent;
            }
            !(is_current && phase == WorkPhase::Deleted)
        });
    }
}

impl SimulatedWork {
    fn is_later_than(&self, delivery: &Delivery) -> bool {
        if self.uid != delivery.uid {
            let ours = &self.metadata.creation_timestamp;
            let theirs = &delivery.metadata.creation_timestamp;
            return theirs.is_some() && ours > theirs;
        }
        let is_older = delivery.generation != 0 && delivery.generation < self.generation;
        delivery.presence == WorkPresence::Live && (is_older || self.phase == WorkPhase::Deleted)
    }

    fn is_progressing(&self) -> bool {
        self.phase == WorkPhase::Progressing && self.send_state != StatusSendState::Unknown
    }

    fn report(&self) -> StatusReport {
        StatusReport {
            uid: self.uid.clone(),
            generation: self.generation,
            metadata: self.metadata.clone(),
            source: self.source.clone(),
            sequence: StatusReport::next_sequence(),
            status: status::of(&self.spec, self.generation, self.phase, self.since),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A digit is a generation of the one work. With `-` it is deleted, and with `?` denied.
    fn take(inventory: &mut WorkInventory, word: &str) -> &'static str {
        let presence = match &word[1..] {
            "" => WorkPresence::Live,
            "-" => WorkPresence::Terminating,
            _ => WorkPresence::Vanished,
        };
        let delivery =
            Delivery { presence, ..Delivery::vanished("uid", Some("w"), word[..1].parse().unwrap()) };
        match inventory.apply(delivery, "hub", Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH) {
            Some(AgentEvent::Applied(..)) => "applied",
            Some(AgentEvent::Removed(_)) => "removed",
            _ => "",
        }
    }

    #[test]
    fn only_a_change_to_the_cluster_is_an_event() {
        let mut inventory = WorkInventory::default();
        let events =
            ["2", "2", "1", "3", "3?", "3?", "4", "4-", "4-", "5"].map(|word| take(&mut inventory, word));
        assert_eq!(events, ["applied", "", "", "applied", "removed", "", "applied", "removed", "", ""]);
    }

    #[test]
    fn a_restarted_agent_asks_for_everything_and_would_apply_an_older_generation() {
        let mut inventory = WorkInventory::default();
        take(&mut inventory, "2");
        inventory.reset_for_restart();
        assert_eq!((inventory.known_versions()[0].version, inventory.unsent().len()), (0, 0));
        assert_eq!((take(&mut inventory, "2"), inventory.unsent().len()), ("", 1));
        inventory.reset_for_restart();
        assert_eq!(take(&mut inventory, "1"), "applied");
    }

    #[test]
    fn an_acknowledgement_counts_for_its_own_status_only() {
        let mut inventory = WorkInventory::default();
        take(&mut inventory, "1");
        let (early, phase) = inventory.unsent().remove(0);
        assert_eq!(inventory.mark_healthy(Timestamp::UNIX_EPOCH).len(), 1);
        inventory.acknowledge(&early, phase);
        take(&mut inventory, "1-");
        inventory.acknowledge(&early, WorkPhase::Healthy);
        let (last, phase) = inventory.unsent().remove(0);
        assert!(last.is_deleted());
        inventory.acknowledge(&last, phase);
        assert_eq!(inventory.known_versions(), []);
    }
}
