//! Decides what an agent is to be told, from what it has been told before. No I/O.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use windrose_cloudevents::Action;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::work::is_derived;

use crate::source::{Content, Offer, Stamp};

/// What the agent has, by uid.
#[derive(Clone, Default)]
pub(super) struct Ledger {
    entries: HashMap<Arc<str>, Entry>,
    /// The version for which each work's status has been asked. Our agent answers that with a resync
    /// too, so asking twice would never end.
    asked: HashMap<Arc<str>, i64>,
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
    AskStatus {
        uids: Vec<Arc<str>>,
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

/// The offers that, if stale, could make the agent delete or roll back what it should keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Doubt {
    #[default]
    None,
    Planned,
    All,
}

#[derive(Default)]
pub(super) struct Plan {
    pub steps: Vec<Step>,
    pub unclaimed: Vec<Arc<Offer>>,
    pub doubt: Doubt,
    /// As it is after the steps.
    pub ledger: Ledger,
}

impl Ledger {
    /// For an agent that has not said what it holds. It gets the changes from here on.
    pub(super) fn assuming(offers: &[Arc<Offer>]) -> Self {
        let entries =
            offers.iter().filter(|it| it.is_claimed).map(|it| (it.stamp.uid.clone(), Entry::of(it)));
        Self { entries: entries.collect(), ..Self::default() }
    }

    /// `misses_status` if the source has just lost some.
    pub(super) fn plan(
        &self,
        offers: &[Arc<Offer>],
        resync: Option<&SpecResync>,
        misses_status: bool,
    ) -> Plan {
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
            plan.doubt_if(*confirm || (held.is_empty() && !offers.is_empty()), Doubt::All);
        }
        let action = |action| if resync.is_some() { Action::ResyncResponse } else { action };
        let mut unheard = Vec::new();
        for offer in offers {
            let Stamp { uid, version, .. } = &offer.stamp;
            let before = before.remove(&offer.stamp.uid);
            let held = before.as_ref().map_or(0, |it| it.version);
            // An agent is ahead of a plan that was restored from a backup, and only its report shows that.
            let is_unheard =
                (offer.lacks_status && held >= *version) || (offer.is_planned() && held > *version);
            let was_asked = self.asked.get(uid) == Some(version);
            let is_asked = !was_asked && is_unheard && (resync.is_some() || misses_status);
            unheard.extend(is_asked.then(|| uid.clone()));
            plan.ledger.asked.extend((was_asked || is_asked).then(|| (uid.clone(), *version)));
            // Memory may be behind the agent. A withheld work stays so, and is checked again when it is sent.
            let may_be_stale =
                before.as_ref().is_some_and(|it| it.sent.is_none() && held == 0) || held > *version;
            plan.doubt_if(may_be_stale && (resync.is_some() || !is_withheld(offer)), Doubt::All);
            plan.offer(offer, before, action);
        }
        plan.steps.extend((!unheard.is_empty()).then_some(Step::AskStatus { uids: unheard }));
        for (uid, Entry { version, sent }) in before {
            // A planned work ends with a tombstone, so its page is lost. Other agents would delete at once.
            let is_spared = !plan.ledger.is_ours && is_derived(&uid);
            if !is_spared && !sent.as_ref().is_some_and(|it| it.is_last) {
                let name = sent.map(|it| it.name);
                let action = action(Action::Delete);
                // Before a successor of the same name, which an agent could take it for.
                plan.steps.insert(0, Step::Remove { uid, name, version, action });
                plan.doubt = Doubt::All;
            }
        }
        plan.steps.extend(resync.and_then(|it| it.ticket.clone()).map(|ticket| Step::End { ticket }));
        if resync.is_some_and(|it| it.confirm) && !plan.unclaimed.is_empty() {
            // The agent would act on a list that lacks those. It asks again.
            plan.steps.retain(|step| matches!(step, Step::Send { .. } | Step::AskStatus { .. }));
        }
        plan
    }
}

impl Plan {
    fn doubt_if(&mut self, is_risky: bool, doubt: Doubt) {
        self.doubt = self.doubt.max(if is_risky { doubt } else { Doubt::None });
    }

    fn offer(&mut self, offer: &Arc<Offer>, before: Option<Entry>, action: impl Fn(Action) -> Action) {
        let Stamp { ref uid, version, deleting } = offer.stamp;
        let mut held = before.as_ref().map_or(0, |it| it.version);
        if is_withheld(offer) {
            self.unclaimed.push(offer.clone());
            self.ledger.entries.extend(before.map(|it| (uid.clone(), it)));
            return;
        }
        self.ledger.entries.insert(uid.clone(), Entry::of(offer));
        // The store has gone back to a snapshot. An agent takes no earlier version until it has dropped its own.
        let is_restored = self.ledger.is_ours && held > version && offer.work_metadata().is_some();
        if is_restored {
            let name = Some(offer.name.clone());
            self.steps.push(Step::Remove {
                uid: uid.clone(),
                name,
                version: held,
                action: action(Action::Delete),
            });
            held = 0;
        }
        let is_news = match before.as_ref().and_then(|it| it.sent.as_ref()) {
            Some(sent) => sent.revision != offer.revision,
            None => deleting || version == 0 || version > held,
        };
        if !is_news {
            return;
        }
        self.doubt_if(deleting, if offer.is_planned() { Doubt::Planned } else { Doubt::All });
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

fn is_withheld(offer: &Offer) -> bool {
    !offer.is_claimed && !offer.stamp.deleting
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
