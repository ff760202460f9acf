//! Decides what an agent is to be told, from what it has been told before. No I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use windrose_cloudevents::Action;
use windrose_cloudevents::resync::SpecResync;

use crate::source::{Content, Offer, Stamp};

/// What the agent has, by uid.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    entries: HashMap<Arc<str>, Entry>,
    /// The agent is Windrose's.
    is_ours: bool,
}

#[derive(Clone)]
struct Entry {
    version: i64,
    /// Unless all that we know is the version that the agent has listed.
    sent: Option<Sent>,
}

#[derive(Clone)]
struct Sent {
    name: Arc<str>,
    revision: u64,
    /// It was the deletion of a work, after which its removal is no news.
    is_last: bool,
}

pub(super) enum Step {
    /// `is_new` if the agent cannot have had this version before.
    Send {
        offer: Arc<Offer>,
        action: Action,
        form: Form,
        is_new: bool,
    },
    Remove {
        uid: Arc<str>,
        name: Option<Arc<str>>,
        version: i64,
        action: Action,
    },
    End {
        ticket: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Form {
    Plain,
    /// With the status, which an agent that has restarted no longer knows.
    WithStatus,
    /// As it was just before its deletion. Other agents read no spec from a deletion, and the last
    /// one may say to keep the objects.
    BeforeDeletion,
}

#[derive(Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub unclaimed: Vec<Arc<Offer>>,
    /// On stale offers, the steps could make the agent delete or roll back what it should keep.
    pub is_risky: bool,
    /// As it is after the steps.
    pub ledger: Ledger,
}

impl Ledger {
    /// For an agent that has not said what it holds. It gets the changes from here on.
    pub(super) fn assuming(offers: &[Arc<Offer>]) -> Self {
        let entries =
            offers.iter().filter(|it| it.is_claimed).map(|it| (it.stamp.uid.clone(), Entry::of(it)));
        Self { entries: entries.collect(), is_ours: false }
    }

    pub(super) fn plan(&self, offers: &[Arc<Offer>], resync: Option<&SpecResync>) -> Plan {
        let mut plan = Plan::default();
        let mut before = self.entries.clone();
        plan.ledger.is_ours = resync.map_or(self.is_ours, |it| it.ticket.is_some());
        if let Some(SpecResync { held, confirm, .. }) = resync {
            // What is left was on its way while the agent made its list, and has gone since.
            offers.iter().for_each(|it| drop(before.remove(&it.stamp.uid)));
            before.extend(
                held.iter().map(|it| (it.id.as_str().into(), Entry { version: it.version, sent: None })),
            );
            // An agent that lists nothing may have restarted, with its objects still there.
            plan.is_risky = *confirm || (held.is_empty() && !offers.is_empty());
        }
        let action = |action| if resync.is_some() { Action::ResyncResponse } else { action };
        for offer in offers {
            plan.offer(offer, before.remove(&offer.stamp.uid), action);
        }
        for (uid, Entry { version, sent }) in before {
            if !sent.as_ref().is_some_and(|it| it.is_last) {
                let (name, action) = (sent.map(|it| it.name), action(Action::Delete));
                // Before a successor of the same name, which an agent could take it for.
                plan.steps.insert(0, Step::Remove { uid, name, version, action });
                plan.is_risky = true;
            }
        }
        plan.steps.extend(resync.and_then(|it| it.ticket.clone()).map(|ticket| Step::End { ticket }));
        if resync.is_some_and(|it| it.confirm) && !plan.unclaimed.is_empty() {
            // The agent would act on a list that lacks those. It asks again.
            plan.steps.retain(|step| matches!(step, Step::Send { .. }));
        }
        plan
    }
}

impl Plan {
    fn offer(&mut self, offer: &Arc<Offer>, before: Option<Entry>, action: impl Fn(Action) -> Action) {
        let Stamp { ref uid, version, deleting } = offer.stamp;
        let held = before.as_ref().map_or(0, |it| it.version);
        self.is_risky |= before.is_some() && held == 0 || held > version;
        if !offer.is_claimed && !deleting {
            self.unclaimed.push(offer.clone());
            self.ledger.entries.extend(before.map(|it| (uid.clone(), it)));
            return;
        }
        self.ledger.entries.insert(uid.clone(), Entry::of(offer));
        let is_news = match before.as_ref().and_then(|it| it.sent.as_ref()) {
            Some(sent) => sent.revision != offer.revision,
            None => deleting || version == 0 || version > held,
        };
        if !is_news {
            return;
        }
        self.is_risky |= deleting;
        let action = action(if before.is_some() { Action::Update } else { Action::Create });
        // An agent that has restarted holds nothing, but has reported on what it had.
        let is_new = version > held && !deleting && (held > 0 || before.is_none() && !is_reported(offer));
        let mut send = |form| self.steps.push(Step::Send { offer: offer.clone(), action, form, is_new });
        // Deleting raises the generation by one.
        if Entry::is_last(offer) && !self.ledger.is_ours && held > 0 && held < version - 1 {
            send(Form::BeforeDeletion);
        }
        send(if self.ledger.is_ours && held == 0 { Form::WithStatus } else { Form::Plain });
    }
}

fn is_reported(offer: &Offer) -> bool {
    matches!(&offer.content, Content::Work(work) if work.status.is_some())
}

impl Entry {
    fn of(offer: &Offer) -> Self {
        let sent = Sent { name: offer.name.clone(), revision: offer.revision, is_last: Self::is_last(offer) };
        Self { version: offer.stamp.version, sent: Some(sent) }
    }

    fn is_last(offer: &Offer) -> bool {
        offer.stamp.deleting && matches!(offer.content, Content::Work(_) | Content::Planned(_))
    }
}

/// Whether the offers `now` are at least as recent as a read of the store. `before` are those from
/// when that read began: one that has appeared since is newer than the read.
pub(super) fn has_caught_up(before: &[Arc<Offer>], stored: &[Stamp], now: &[Arc<Offer>]) -> bool {
    let mut offered: HashMap<_, _> = now.iter().map(|it| (&it.stamp.uid, &it.stamp)).collect();
    let has_all = stored.iter().all(|stored| {
        offered
            .remove(&stored.uid)
            .is_some_and(|it| it.version >= stored.version && it.deleting >= stored.deleting)
    });
    let old: HashSet<_> = before.iter().map(|it| &it.stamp.uid).collect();
    has_all && offered.iter().all(|(uid, it)| !old.contains(uid) && !it.deleting)
}
