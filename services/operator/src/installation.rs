//! A ClusterManager or a Klusterlet during one pass: its finalizers, its stage and its status.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Client, Resource};
use serde_json::{Value, json};
use windrose_api::condition::Condition;
use windrose_api::operator::{APPLIED, InstallationStatus};
use windrose_controller::{Guard, Key, Next, Objects, Outcome};
use windrose_install::Gates;
use windrose_takeover::{AWAITING_TAKEOVER, INSTALLED};

use crate::target::Sites;

/// Certificates and tokens age, and not every object is watched.
const RESYNC: Duration = Duration::from_secs(180);
const WAIT: Duration = Duration::from_secs(3);
const SOON: Duration = Duration::from_millis(100);

/// Why a pass ended early.
pub(crate) enum Halt {
    /// For this, which will come without our help.
    Waits(String),
    /// For this, of Open Cluster Management's, to be stopped. All that can be done before that is done.
    Yields(String),
    /// Somebody else wrote first. That is no news for the status.
    Raced,
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(crate) type Step<T = ()> = Result<T, Halt>;

/// A named part of a pass, and the reason that `Applied` gets if it fails.
#[derive(Clone, Copy)]
pub(crate) struct Stage(pub &'static str, pub &'static str);

pub(crate) struct Record {
    objects: Objects,
    pub meta: ObjectMeta,
    pub stage: Stage,
    pub status: InstallationStatus,
    stored: InstallationStatus,
}

impl Record {
    pub(crate) fn new<K: Resource<DynamicType = ()>>(
        client: &Client,
        resource: &K,
        status: Option<InstallationStatus>,
        stage: Stage,
    ) -> Self {
        let meta = resource.meta().clone();
        let stored = status.unwrap_or_default();
        Self { objects: Objects::of::<K>(client), meta, stage, status: stored.clone(), stored }
    }

    pub(crate) fn generation(&self) -> i64 {
        self.meta.generation.unwrap_or_default()
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.meta.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.meta.finalizers.iter().flatten().any(|finalizer| finalizer == name)
    }

    pub(crate) async fn hold(&mut self, finalizer: &str) -> Step {
        if !self.has_finalizer(finalizer) {
            self.meta.finalizers.get_or_insert_default().push(finalizer.to_owned());
            self.patch(json!({"finalizers": self.meta.finalizers})).await?;
        }
        Ok(())
    }

    pub(crate) async fn release(&mut self, finalizers: &[&str]) -> Step {
        let rest: Vec<_> =
            self.meta.finalizers.iter().flatten().filter(|name| !finalizers.contains(&name.as_str())).collect();
        self.patch(json!({"finalizers": rest})).await
    }

    /// Merges into the metadata.
    pub(crate) async fn patch(&mut self, metadata: Value) -> Step {
        let key = Key::of(&self.meta);
        let patch = json!({"metadata": metadata});
        match self.objects.merge(&key, Guard::of(&self.meta), patch).await.context("writing its metadata")? {
            Outcome::Written { resource_version } => self.meta.resource_version = Some(resource_version),
            Outcome::Stale => return Err(Halt::Raced),
        }
        Ok(())
    }

    pub(crate) fn say(&mut self, r#type: &str, is_true: bool, reason: &str, message: impl Into<String>) {
        let condition = Condition::new(r#type, is_true, reason, message).observed(self.generation());
        self.status.conditions.set(condition, Timestamp::now());
    }

    pub(crate) fn unsay(&mut self, r#type: &str) {
        self.status.conditions.retain(|condition| condition.r#type != r#type);
    }

    /// Reports the parts of the spec that have no effect.
    pub(crate) fn review(&mut self, feature_gates: &Gates, ignored: &[String]) {
        match feature_gates.unknown.join(", ").as_str() {
            "" => self.say("ValidFeatureGates", true, "FeatureGatesAllValid", "Every feature gate is known"),
            unknown => {
                let message = format!("These feature gates are unknown, and ignored: {unknown}");
                self.say("ValidFeatureGates", false, "InvalidFeatureGatesExisting", message);
            }
        }
        match ignored.join(", ").as_str() {
            "" => self.unsay("SettingsIgnored"),
            ignored => {
                self.say("SettingsIgnored", true, "NotSupported", format!("Windrose ignores {ignored}"));
            }
        }
    }

    /// For a pass that has done every stage.
    pub(crate) fn complete(&mut self, targets: &Sites, reason: &str) {
        self.status.related_resources = targets.wanted().into_iter().collect();
        self.status.generations = targets.home.generations();
        self.say(APPLIED, true, reason, INSTALLED);
    }

    /// Writes the status if it has changed, and says when to look again. A pass may ask for that to be soon.
    pub(crate) async fn finish(mut self, outcome: Step<Option<Duration>>) -> anyhow::Result<Next> {
        let Stage(stage, failure) = self.stage;
        let next = match outcome {
            Ok(_) if self.is_deleted() => return Ok(Next::Idle),
            Ok(requeue_after) => Ok(Next::After(requeue_after.unwrap_or(RESYNC))),
            Err(Halt::Raced) => return Ok(Next::After(SOON)),
            Err(Halt::Waits(what)) => {
                self.say(APPLIED, false, "StageWaiting", format!("The stage {stage} waits for {what}"));
                Ok(Next::After(WAIT))
            }
            Err(Halt::Yields(what)) => {
                let message =
                    format!("Waiting for {what} of Open Cluster Management to end; see `windrose migrate`");
                self.say(APPLIED, false, AWAITING_TAKEOVER, message);
                Ok(Next::After(WAIT))
            }
            Err(Halt::Failed(error)) => {
                self.say(APPLIED, false, failure, format!("The stage {stage} failed: {error:#}"));
                Err(error.context(format!("the stage {stage}")))
            }
        };
        self.status.observed_generation = self.generation();
        if self.status != self.stored {
            let key = Key::of(&self.meta);
            let preconditions = Guard::of(&self.meta);
            if self.objects.merge_status(&key, preconditions, json!(self.status)).await? == Outcome::Stale {
                return Ok(Next::After(SOON));
            }
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use kube::client::Body;
    use windrose_api::operator::Klusterlet;

    use super::*;

    #[tokio::test]
    async fn a_pass_that_changes_nothing_writes_nothing_and_is_repeated_within_three_minutes() {
        let refuses = |_: http::Request<Body>| async { Err::<http::Response<Body>, _>("no request is due") };
        let client = Client::new(tower::service_fn(refuses), "default");
        let klusterlet: Klusterlet = serde_json::from_value(json!({"metadata": {}, "spec": {}})).unwrap();
        for (requeue_after, seconds) in [(None, 180), (Some(WAIT), 3)] {
            let next = Record::new(&client, &klusterlet, None, Stage("", "")).finish(Ok(requeue_after)).await;
            assert_eq!(next.unwrap(), Next::After(Duration::from_secs(seconds)));
        }
    }
}
