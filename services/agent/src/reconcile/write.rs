//! The requests that change an object. The object is listed in the inventory before each.

use std::sync::Arc;

use serde_json::Value;

use super::Agent;
use super::failure::{Irreplaceable, Trouble};
use super::runs::release_result;
use super::span::traced;
use super::task::Order;
use crate::cluster::{Error, Live, Mode, Result, Target, Tracked};
use crate::content::{Desired, Marks, Novelty, holds_data, is_recreatable};
use crate::executor::{Usage, Verdict};
use crate::lifecycle::RunState;
use crate::record::Record;

type Written = std::result::Result<Arc<Live>, Trouble>;

/// Sends the writes for one object.
pub(super) struct Writer<'a> {
    pub(super) agent: &'a Agent,
    pub(super) order: &'a Order<'a>,
    pub(super) record: &'a mut Arc<Record>,
    pub(super) tracked: &'a Tracked,
    pub(super) marks: Marks<'a>,
}

impl Writer<'_> {
    pub(super) async fn create(&mut self, desired: &Desired) -> Result<Arc<Live>> {
        let api = &self.agent.api;
        let target = &self.tracked.target;
        let body = desired.creation(self.marks);
        match desired.server_side() {
            Some(settings) => self.send("create", "", api.apply(target, &body, settings, Mode::Write)).await,
            None => self.send("create", "", api.create(target, &body, Mode::Write)).await,
        }
    }

    pub(super) async fn mark(&mut self, live: &Live, object: &Value) -> Result<Arc<Live>> {
        let api = &self.agent.api;
        let target = &self.tracked.target;
        self.send("mark", &live.uid, api.merge(target, live.guard(), self.marks.patch(object))).await
    }

    /// Restores the declared fields and leaves the others.
    pub(super) async fn repair(&mut self, desired: &Desired, live: &Live, object: &Value) -> Written {
        let request = repair(self.agent, &self.tracked.target, desired, object, self.marks, Mode::Write);
        match self.send("repair", &live.uid, request).await {
            Err(refusal) => self.recover(refusal, desired, live, object).await,
            Ok(repaired) => Ok(repaired),
        }
    }

    /// Whether a repair would change a declared field, by a dry run. The server may only have normalized a value.
    pub(super) async fn would_repair(&self, desired: &Desired, object: &Value) -> bool {
        let target = &self.tracked.target;
        let dry_run = repair(self.agent, target, desired, object, self.marks, Mode::DryRun).await;
        let dry_run = dry_run.and_then(|live| live.parse(&target.kind));
        !dry_run.is_ok_and(|stored| desired.fingerprint(&stored) == desired.fingerprint(object))
    }

    pub(super) async fn update(
        &mut self,
        desired: &Desired,
        change: Novelty,
        live: &Live,
        object: &Value,
    ) -> Written {
        let api = &self.agent.api;
        let target = &self.tracked.target;
        let updated = match desired.server_side() {
            Some(settings) => {
                let body = desired.application(object, self.marks);
                self.send("update", &live.uid, api.apply(target, &body, settings, Mode::Write)).await
            }
            None => {
                let body = desired.update(object, change, self.marks);
                self.send("update", &live.uid, api.replace(target, &body, Mode::Write)).await
            }
        };
        match updated {
            Err(refusal) => self.recover(refusal, desired, live, object).await,
            Ok(updated) => Ok(updated),
        }
    }

    /// Deletes the object and creates it again, if the server would accept the new one.
    pub(super) async fn recreate(&mut self, desired: &Desired, object: &Value) -> Written {
        let api = &self.agent.api;
        let target = &self.tracked.target;
        let is_deleting =
            || Trouble::Waiting("waits for the deletion of the object that it replaces".to_owned());
        if !object["metadata"]["deletionTimestamp"].is_null() {
            return Err(is_deleting());
        }
        let is_run = self.order.run.is_some();
        if is_run
            && RunState::of(&target.kind, object) == RunState::Running
            && !self.order.manifest.directives.allow_replace
        {
            return Err(Trouble::Waiting("waits for its earlier run to end".to_owned()));
        }
        if let Some(executor) = self.order.executor.filter(|_| !self.order.may_delete)
            && let Verdict::Denied(cause) = self
                .agent
                .executors
                .check(executor, target, Usage { only_reads: false, deletes: true }, None)
                .await?
        {
            return Err(Trouble::Denied(cause));
        }
        let keeps_content = !is_run && desired.server_side().is_none() && is_recreatable(&target.kind);
        let body =
            if keeps_content { desired.recreation(object, self.marks) } else { desired.creation(self.marks) };
        // The server validates the object before it checks whether the name is taken.
        match api.create(target, &body, Mode::DryRun).await {
            Ok(_) | Err(Error::Exists) => {}
            Err(error) => return Err(error.into()),
        }
        let live = release_result(self.agent, self.tracked).await?;
        let live = live.filter(|live| object["metadata"]["uid"] == live.uid).ok_or(Error::Changed)?;
        self.agent.detach_claims(self.tracked, &live, object).await?;
        tracing::info!(object = %target, "deleting and creating again");
        let request = async {
            api.delete(target, live.guard()).await?;
            match desired.server_side() {
                // A server-side apply would patch the old object, if a finalizer still keeps it.
                Some(_) => Err(Error::Absent),
                None => api.create(target, &body, Mode::Write).await,
            }
        };
        match self.send("recreate", "", request).await {
            Err(Error::Exists) => Err(is_deleting()),
            created => Ok(created?),
        }
    }

    /// Recreates or overwrites the object, where that can help, after the server has refused a change in place.
    async fn recover(&mut self, refusal: Error, desired: &Desired, live: &Live, object: &Value) -> Written {
        let api = &self.agent.api;
        let target = &self.tracked.target;
        match &refusal {
            Error::Refused { immutable: Some(field), .. } => match self.obstacle_to_recreating(desired) {
                None => self.recreate(desired, object).await,
                Some(reason) => Err(Trouble::Immutable(desired.immutable_fields(field, object), reason)),
            },
            Error::Refused { code: 422, .. } if desired.server_side().is_none() => {
                let body = desired.overwrite(object, self.marks);
                match self.send("update", &live.uid, api.replace(target, &body, Mode::Write)).await {
                    Err(Error::Refused { .. }) => Err(refusal.into()),
                    overwritten => Ok(overwritten?),
                }
            }
            _ => Err(refusal.into()),
        }
    }

    fn obstacle_to_recreating(&self, desired: &Desired) -> Option<Irreplaceable> {
        let kind = &self.tracked.target.kind;
        // A server-side apply could not carry over the keys that others have added.
        let would_lose_keys = desired.server_side().is_some() && kind.group.is_empty();
        let loses_nothing =
            (self.order.run.is_some() && kind.name == "Job") || (is_recreatable(kind) && !would_lose_keys);
        if holds_data(kind) && !self.order.goes_with_work {
            Some(Irreplaceable::HoldsData)
        } else if !self.marks.state.owned {
            Some(Irreplaceable::NotOwned)
        } else {
            (!loses_nothing && !self.order.manifest.directives.allow_replace)
                .then_some(Irreplaceable::NotAllowed)
        }
    }

    async fn send(
        &mut self,
        verb: &str,
        uid: &str,
        request: impl Future<Output = Result<Arc<Live>>>,
    ) -> Result<Arc<Live>> {
        self.agent.records.announce(self.record, &self.tracked.target, uid).await?;
        traced(verb, &self.tracked.target, self.tracked.write(request)).await
    }
}

async fn repair(
    reconciler: &Agent,
    target: &Target,
    desired: &Desired,
    object: &Value,
    marks: Marks<'_>,
    mode: Mode,
) -> Result<Arc<Live>> {
    match desired.server_side() {
        Some(settings) => {
            reconciler.api.apply(target, &desired.application(object, marks), settings, mode).await
        }
        None => reconciler.api.replace(target, &desired.repair(object, marks), mode).await,
    }
}
