//! The works that one simulated cluster holds, and the status to report for each. No I/O.
//!
//! The inventory accepts and refuses the events that the real agent does, with one exception: a work that its source
//! denies having is removed at once, as by Open Cluster Management's agent. So no wrong denial goes unseen.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_cloudevents::resync::Held;
use windrose_cloudevents::work::{Bundle, Delivery, Presence, Report};

use crate::Deed;
use crate::status::{self, Stage};

/// The works that are applied on one simulated cluster, by name.
#[derive(Default)]
pub(crate) struct Ledger(BTreeMap<String, Work>);

struct Work {
    uid: String,
    generation: i64,
    metadata: ObjectMeta,
    source: String,
    bundle: Arc<Bundle>,
    stage: Stage,
    /// When the work entered its phase.
    since: Timestamp,
    healthy_at: Timestamp,
    standing: Standing,
}

/// Whether the source has a work's current status.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// An earlier run of the agent applied the work, and this one knows only its uid.
    Recalled,
    Unsent,
    Sent,
}

impl Ledger {
    /// The version of each work, for a resync request.
    pub(crate) fn held(&self) -> Vec<Held> {
        let version = |work: &Work| if work.standing == Standing::Recalled { 0 } else { work.generation };
        self.0.values().map(|work| Held { id: work.uid.clone(), version: version(work) }).collect()
    }

    /// Keeps what a cluster would keep when its agent ends.
    pub(crate) fn forget(&mut self) {
        self.0.retain(|_, work| work.stage != Stage::Deleted);
        self.0.values_mut().for_each(|work| work.standing = Standing::Recalled);
    }

    /// Applies a delivered work or deletion. A new generation is progressing until `healthy_at`.
    pub(crate) fn take(
        &mut self,
        delivery: Delivery,
        source: &str,
        now: Timestamp,
        healthy_at: Timestamp,
    ) -> Option<Deed> {
        if delivery.presence == Presence::Vanished {
            let is_denied = |work: &Work| work.uid == delivery.uid && work.stage != Stage::Deleted;
            return self
                .0
                .extract_if(.., |_, work| is_denied(work))
                .next()
                .map(|(name, _)| Deed::Removed(name));
        }
        let name = delivery.metadata.name.clone().unwrap_or_else(|| delivery.uid.clone());
        let is_live = delivery.presence == Presence::Live;
        match self.0.get_mut(&name) {
            Some(existing) if existing.standing != Standing::Recalled && existing.is_later_than(&delivery) => {
                return None;
            }
            Some(existing) if is_live && (&existing.uid, existing.generation) == (&delivery.uid, delivery.generation) => {
                if existing.standing == Standing::Recalled {
                    existing.standing = Standing::Unsent;
                }
                return None;
            }
            _ => {}
        }
        let Delivery { uid, generation, metadata, bundle, .. } = delivery;
        let bundle = bundle.unwrap_or_default();
        let source = source.to_owned();
        let stage = if is_live { Stage::Progressing } else { Stage::Deleted };
        let since = now;
        let send_state = Standing::Unsent;
        let work = Work {
            uid,
            generation,
            metadata,
            source,
            bundle: bundle.clone(),
            stage,
            since,
            healthy_at,
            standing: send_state,
        };
        let had_objects = self.0.insert(name.clone(), work).is_some_and(|old| old.stage != Stage::Deleted);
        if is_live { Some(Deed::Applied(name, bundle)) } else { had_objects.then_some(Deed::Removed(name)) }
    }

    /// When the next work becomes healthy.
    pub(crate) fn next_change(&self) -> Option<Timestamp> {
        self.0.values().filter(|work| work.is_settling()).map(|work| work.healthy_at).min()
    }

    pub(crate) fn settle(&mut self, now: Timestamp) -> Vec<Deed> {
        let due = self.0.iter_mut().filter(|(_, work)| work.is_settling() && work.healthy_at <= now);
        let settle = |(name, work): (&String, &mut Work)| {
            (work.stage, work.since, work.standing) = (Stage::Healthy, now, Standing::Unsent);
            Deed::Settled(name.clone(), work.bundle.clone())
        };
        due.map(settle).collect()
    }

    /// Has each report that is `wanted` sent again.
    pub(crate) fn repeat(&mut self, wanted: impl Fn(&Report) -> bool) {
        for work in self.0.values_mut().filter(|work| work.standing == Standing::Sent) {
            if wanted(&work.report()) {
                work.standing = Standing::Unsent;
            }
        }
    }

    /// The reports to send. Each stays unsent until it is passed to [`Self::acknowledge`].
    pub(crate) fn unsent(&self) -> Vec<(Report, Stage)> {
        let unsent = self.0.values().filter(|work| work.standing == Standing::Unsent);
        unsent.map(|work| (work.report(), work.stage)).collect()
    }

    pub(crate) fn acknowledged(&mut self, report: &Report, stage: Stage) {
        self.0.retain(|_, work| {
            let is_current =
                (&work.uid, work.generation, work.stage) == (&report.uid, report.generation, stage);
            if is_current {
                work.standing = Standing::Sent;
            }
            !(is_current && stage == Stage::Deleted)
        });
    }
}

impl Work {
    fn is_later_than(&self, delivery: &Delivery) -> bool {
        if self.uid != delivery.uid {
            let ours = &self.metadata.creation_timestamp;
            let theirs = &delivery.metadata.creation_timestamp;
            return theirs.is_some() && ours > theirs;
        }
        let is_older = delivery.generation != 0 && delivery.generation < self.generation;
        delivery.presence == Presence::Live && (is_older || self.stage == Stage::Deleted)
    }

    fn is_settling(&self) -> bool {
        self.stage == Stage::Progressing && self.standing != Standing::Recalled
    }

    fn report(&self) -> Report {
        Report {
            uid: self.uid.clone(),
            generation: self.generation,
            metadata: self.metadata.clone(),
            source: self.source.clone(),
            sequence: Report::next_sequence(),
            status: status::of(&self.bundle, self.generation, self.stage, self.since),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A digit is a generation of the one work. With `-` it is deleted, and with `?` denied.
    fn take(inventory: &mut Ledger, word: &str) -> &'static str {
        let presence = match &word[1..] {
            "" => Presence::Live,
            "-" => Presence::Terminating,
            _ => Presence::Vanished,
        };
        let delivery =
            Delivery { presence, ..Delivery::vanished("uid", Some("w"), word[..1].parse().unwrap()) };
        match inventory.take(delivery, "hub", Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH) {
            Some(Deed::Applied(..)) => "applied",
            Some(Deed::Removed(_)) => "removed",
            _ => "",
        }
    }

    #[test]
    fn only_a_change_to_the_cluster_is_an_event() {
        let mut inventory = Ledger::default();
        let events =
            ["2", "2", "1", "3", "3?", "3?", "4", "4-", "4-", "5"].map(|word| take(&mut inventory, word));
        assert_eq!(events, ["applied", "", "", "applied", "removed", "", "applied", "removed", "", ""]);
    }

    #[test]
    fn a_restarted_agent_asks_for_everything_and_would_apply_an_older_generation() {
        let mut inventory = Ledger::default();
        take(&mut inventory, "2");
        inventory.forget();
        assert_eq!((inventory.held()[0].version, inventory.unsent().len()), (0, 0));
        assert_eq!((take(&mut inventory, "2"), inventory.unsent().len()), ("", 1));
        inventory.forget();
        assert_eq!(take(&mut inventory, "1"), "applied");
    }

    #[test]
    fn an_acknowledgement_counts_for_its_own_status_only() {
        let mut inventory = Ledger::default();
        take(&mut inventory, "1");
        let (early, stage) = inventory.unsent().remove(0);
        assert_eq!(inventory.settle(Timestamp::UNIX_EPOCH).len(), 1);
        inventory.acknowledged(&early, stage);
        take(&mut inventory, "1-");
        inventory.acknowledged(&early, Stage::Healthy);
        let (last, stage) = inventory.unsent().remove(0);
        assert!(last.is_deleted());
        inventory.acknowledged(&last, stage);
        assert_eq!(inventory.held(), []);
    }
}
