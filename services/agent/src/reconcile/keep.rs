//! Keeps one object as its manifest wants it, with no request while nothing changes.

use std::sync::Arc;

use serde_json::Value;
use tokio::time::Instant;
use windrose_api::work::UpdateStrategyType;

use super::Agent;
use super::order::{Order, digest};
use super::pace::{Alarm, Contest};
use super::setback::Trouble;
use super::slot::{Effect, Slot};
use super::step::{self, History, Upkeep};
use super::write::Writer;
use crate::cluster::{Error, Live};
use crate::content::{Desired, Fingerprint, MarkState, Marks};
use crate::record::Record;

/// The object as it last matched an order.
pub(super) struct Settled {
    pub(super) content: u64,
    marks: u64,
    is_owned: bool,
    uid: String,
    version: String,
    fingerprint: Fingerprint,
}

/// An object that exists, and what it needs.
struct Found {
    live: Arc<Live>,
    object: Value,
    upkeep: Upkeep,
    marks: MarkState,
}

impl Slot {
    /// For an object whose content is not ours to write. It must still not be deleted against the order.
    pub(super) async fn keep_marks(
        &self,
        agent: &Agent,
        order: &Order<'_>,
        record: &mut Arc<Record>,
    ) -> Result<(), Error> {
        let target = &self.tracked.target;
        let Some(entry) = record.entries.get(&target.id()) else { return Ok(()) };
        let Some(live) = self.tracked.read().await? else { return Ok(()) };
        let object = live.parse(&target.kind)?;
        let owner = record.owner.clone();
        let found = owner.marks_on(&object);
        let state = match order.is_read_only() {
            true if found.referenced => {
                MarkState { referenced: false, watched: found.watched && owner.shares(&object), ..found }
            }
            // An object that this work has never written is not adopted now.
            false if found.referenced || (live.uid == entry.uid && found.watched) => order.marks(found.owned),
            _ => found,
        };
        if state != found {
            let marks = Marks { owner: &owner, state };
            Writer { agent, order, record, tracked: &self.tracked, marks }.mark(&live, &object).await?;
        }
        Ok(())
    }

    /// `recreate` says that an object which exists must make way. A write needs the executor's permission to
    /// be no older than `started`.
    pub(super) async fn keep_content(
        &mut self,
        agent: &Agent,
        order: &Order<'_>,
        recreate: bool,
        record: &mut Arc<Record>,
        alarm: &mut Alarm,
        started: Instant,
    ) -> Result<Effect, Trouble> {
        let target = self.tracked.target.clone();
        let owner = record.owner.clone();
        let content = order.content();
        let marked = digest((&owner.uid, order.goes_with_work, order.takes_ownership));
        let recorded_uid = record.uid_of(&target.id()).unwrap_or_default().to_owned();

        // Most objects of a new work are new, and trying to create one tells as much as looking for it.
        // A server-side apply cannot be told to fail on an object that exists.
        let is_guess = self.tracked.is_unknown()
            && recorded_uid.is_empty()
            && order.settings.strategy() != UpdateStrategyType::ServerSideApply;
        let live = if is_guess { None } else { self.tracked.read().await? };
        let settled = self.settled.as_ref().filter(|it| it.content == content && !recreate);
        let is_same_order = settled.is_some_and(|it| it.marks == marked);
        if is_same_order && settled.map(|it| &it.version) == live.as_ref().map(|it| &it.version) {
            return Ok(Effect::None);
        }

        let desired = order.desired(&target).await?;
        let assess = |live: Arc<Live>| {
            let history = match settled {
                Some(settled) if settled.uid == live.uid => History::Seen(settled.fingerprint),
                None if order.reported && recorded_uid == live.uid => History::Reported,
                _ => History::None,
            };
            let object = live.parse(&target.kind)?;
            // Someone may have replaced the labels of an object that is known to be ours.
            let was_owned = self.settled.as_ref().is_some_and(|last| last.is_owned && last.uid == live.uid);
            let state = order.marks(recreate || was_owned || owner.marks_on(&object).owned);
            let upkeep = match recreate {
                true => Upkeep::Recreate,
                false => step::upkeep(&desired, &object, Marks { owner: &owner, state }, history),
            };
            Ok::<_, Error>(Found { upkeep, live, object, marks: state })
        };
        let found = live.map(assess).transpose()?;
        let needs_a_write = found.as_ref().is_none_or(|found| found.upkeep != Upkeep::None);
        let object = found.as_ref().map(|found| &found.object);
        if needs_a_write
            && !is_guess
            && let Some(first) = agent.conflicting_work(order, record, &target, object)
        {
            return Err(Trouble::Conflict(first.title()));
        }
        let drift = (is_same_order && needs_a_write).then(|| describe(&desired, found.as_ref()));
        if let Some(due) = drift.as_ref().and_then(|drift| self.contest.drifted(drift, Instant::now())) {
            alarm.at(due);
            return Ok(Effect::None);
        }
        if needs_a_write {
            self.permit(agent, order, started.elapsed()).await?;
        }

        let state = found.as_ref().map_or_else(|| order.marks(true), |found| found.marks);
        let marks = Marks { owner: &owner, state };
        let writer = Writer { agent, order, record, tracked: &self.tracked, marks };
        let (live, object) = self.write(writer, &desired, found.as_ref(), is_guess).await?;
        if let Some(field) = desired.dropped_field(&object) {
            // Each retry is then a dry run, until the server would keep the field.
            self.settled = None;
            return Err(Trouble::Dropped(field));
        }
        let effect = match found {
            None => Effect::Created,
            Some(found) if found.live.version == live.version => Effect::None,
            Some(_) => Effect::Updated,
        };
        if !is_same_order {
            self.contest = Contest::default();
        } else if let Some(drift) = drift.filter(|_| effect != Effect::None) {
            tracing::info!(object = %target, drift, "repaired");
            self.contest.repaired(Instant::now());
        }
        self.settled = Some(Settled {
            content,
            marks: marked,
            is_owned: state.owned,
            uid: live.uid.clone(),
            version: live.version.clone(),
            fingerprint: desired.fingerprint(&object),
        });
        Ok(effect)
    }

    /// Returns the object as it is afterwards.
    async fn write(
        &self,
        mut writer: Writer<'_>,
        desired: &Desired,
        found: Option<&Found>,
        is_guess: bool,
    ) -> Result<(Arc<Live>, Value), Trouble> {
        let mut live = match found {
            None => match writer.create(desired).await {
                // A quota or a clash of ports may refuse the twin of an object before its name does.
                Err(Error::Refused { .. })
                    if is_guess && matches!(self.tracked.read().await, Ok(Some(_))) =>
                {
                    return Err(Error::Exists.into());
                }
                created => created?,
            },
            Some(Found { live, object, upkeep: Upkeep::Update(novelty), .. }) => {
                writer.update(desired, *novelty, live, object).await?
            }
            Some(Found { object, upkeep: Upkeep::Recreate, .. }) => writer.recreate(desired, object).await?,
            Some(Found { live, object, upkeep: Upkeep::Repair(_), .. })
                if self.settled.is_some() || writer.would_repair(desired, object).await =>
            {
                writer.repair(desired, live, object).await?
            }
            Some(found) => found.live.clone(),
        };
        let mut object = live.parse(&self.tracked.target.kind)?;
        // Also after a server-side apply, which cannot remove an owner that a patch has added.
        if writer.marks.owner.marks_on(&object) != writer.marks.state {
            live = writer.mark(&live, &object).await?;
            object = live.parse(&self.tracked.target.kind)?;
        }
        Ok((live, object))
    }
}

/// What has drifted, and by whose hand.
fn describe(desired: &Desired, found: Option<&Found>) -> String {
    let Some(Found { object, upkeep, .. }) = found else { return "it was deleted".to_owned() };
    match upkeep {
        Upkeep::Repair(field) => match desired.rival(object, field) {
            Some(rival) => format!("{} was changed by the field manager {rival}", field.join(".")),
            None => format!("{} was removed, or changed by another work", field.join(".")),
        },
        Upkeep::Mark | Upkeep::None => "its owner or its label was removed".to_owned(),
        Upkeep::Update(_) | Upkeep::Recreate => "it was replaced".to_owned(),
    }
}
