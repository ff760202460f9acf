//! The finalizers, the current stage and the status of the ClusterManager or Klusterlet that is being reconciled.

use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::api::ObjectMeta;
use kube::{Client, Resource};
use serde_json::{Value, json};
use windrose_api::condition::Condition;
use windrose_api::operator::{APPLIED, InstallationStatus};
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, Requeue, WriteOutcome};
use windrose_install::FeatureGateSet;
use windrose_takeover::{AWAITING_TAKEOVER, INSTALLED_MESSAGE};

use crate::target::InstallTargets;

/// A periodic resync is needed because certificates and tokens age, and not every object is watched.
const RESYNC_INTERVAL: Duration = Duration::from_secs(180);
const WAITING_REQUEUE: Duration = Duration::from_secs(3);
const CONFLICT_REQUEUE: Duration = Duration::from_millis(100);

/// Why a stage did not finish, which ends the reconcile.
pub(crate) enum StageError {
    /// The stage waits for something that needs no action from the operator. The text follows "waits for".
    Waiting(String),
    /// The named Deployment or pod of Open Cluster Management must stop first. Everything before that is done.
    AwaitingTakeover(String),
    /// Somebody else wrote first. The reconcile is retried, and the status is left as it is.
    Conflict,
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for StageError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub(crate) type StageResult<T = ()> = Result<T, StageError>;

/// A stage of a reconcile: its name, and the reason that the condition `Applied` gets if it fails.
#[derive(Clone, Copy)]
pub(crate) struct ReconcileStage(pub &'static str, pub &'static str);

/// A ClusterManager or a Klusterlet during one reconcile. Metadata is written at once, and the status by
/// [`Self::finish`].
pub(crate) struct InstallationState {
    objects: Objects,
    pub meta: ObjectMeta,
    pub stage: ReconcileStage,
    pub status: InstallationStatus,
    stored_status: InstallationStatus,
}

impl InstallationState {
    pub(crate) fn new<K: Resource<DynamicType = ()>>(
        client: &Client,
        resource: &K,
        status: Option<InstallationStatus>,
        stage: ReconcileStage,
    ) -> Self {
        let meta = resource.meta().clone();
        let stored = status.unwrap_or_default();
        Self { objects: Objects::of::<K>(client), meta, stage, status: stored.clone(), stored_status: stored }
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

    pub(crate) async fn add_finalizer(&mut self, finalizer: &str) -> StageResult {
        if !self.has_finalizer(finalizer) {
            self.meta.finalizers.get_or_insert_default().push(finalizer.to_owned());
            self.patch_metadata(json!({"finalizers": self.meta.finalizers})).await?;
        }
        Ok(())
    }

    pub(crate) async fn remove_finalizers(&mut self, finalizers: &[&str]) -> StageResult {
        let rest: Vec<_> = self
            .meta
            .finalizers
            .iter()
            .flatten()
            .filter(|name| !finalizers.contains(&name.as_str()))
            .collect();
        self.patch_metadata(json!({"finalizers": rest})).await
    }

    /// Sends a merge patch for the metadata, with the resource version as a precondition.
    pub(crate) async fn patch_metadata(&mut self, metadata: Value) -> StageResult {
        let key = Key::of(&self.meta);
        let patch = json!({"metadata": metadata});
        match self
            .objects
            .merge(&key, Preconditions::of(&self.meta), patch)
            .await
            .with_context(|| format!("patching the metadata of {key}"))?
        {
            WriteOutcome::Written { resource_version } => self.meta.resource_version = Some(resource_version),
            WriteOutcome::Stale => return Err(StageError::Conflict),
        }
        Ok(())
    }

    pub(crate) fn set_condition(
        &mut self,
        r#type: &str,
        is_true: bool,
        reason: &str,
        message: impl Into<String>,
    ) {
        let condition = Condition::new(r#type, is_true, reason, message).observed(self.generation());
        self.status.conditions.set(condition, Timestamp::now());
    }

    pub(crate) fn remove_condition(&mut self, r#type: &str) {
        self.status.conditions.retain(|condition| condition.r#type != r#type);
    }

    /// Reports the parts of the spec that have no effect.
    pub(crate) fn report_ignored_settings(&mut self, feature_gates: &FeatureGateSet, ignored: &[String]) {
        match feature_gates.unknown.join(", ").as_str() {
            "" => self.set_condition(
                "ValidFeatureGates",
                true,
                "FeatureGatesAllValid",
                "Every feature gate is known",
            ),
            unknown => {
                let message = format!("These feature gates are unknown, and ignored: {unknown}");
                self.set_condition("ValidFeatureGates", false, "InvalidFeatureGatesExisting", message);
            }
        }
        match ignored.join(", ").as_str() {
            "" => self.remove_condition("SettingsIgnored"),
            ignored => {
                self.set_condition(
                    "SettingsIgnored",
                    true,
                    "NotSupported",
                    format!("Windrose ignores {ignored}"),
                );
            }
        }
    }

    /// Sets `Applied` to True and lists the installed objects, once every stage is done.
    pub(crate) fn mark_applied(&mut self, targets: &InstallTargets, reason: &str) {
        self.status.related_resources = targets.desired().into_iter().collect();
        self.status.generations = targets.local.generations();
        self.set_condition(APPLIED, true, reason, INSTALLED_MESSAGE);
    }

    /// Writes the status if it has changed, and returns when to reconcile again. A successful `outcome` may hold a
    /// delay to use in place of the periodic resync.
    pub(crate) async fn finish(mut self, outcome: StageResult<Option<Duration>>) -> anyhow::Result<Requeue> {
        let ReconcileStage(stage, failure) = self.stage;
        let next = match outcome {
            Ok(_) if self.is_deleted() => return Ok(Requeue::OnChange),
            Ok(requeue_after) => Ok(Requeue::After(requeue_after.unwrap_or(RESYNC_INTERVAL))),
            Err(StageError::Conflict) => return Ok(Requeue::After(CONFLICT_REQUEUE)),
            Err(StageError::Waiting(what)) => {
                self.set_condition(
                    APPLIED,
                    false,
                    "StageWaiting",
                    format!("The stage {stage} waits for {what}"),
                );
                Ok(Requeue::After(WAITING_REQUEUE))
            }
            Err(StageError::AwaitingTakeover(what)) => {
                let message =
                    format!("Waiting for {what} of Open Cluster Management to end; see `windrose migrate`");
                self.set_condition(APPLIED, false, AWAITING_TAKEOVER, message);
                Ok(Requeue::After(WAITING_REQUEUE))
            }
            Err(StageError::Failed(error)) => {
                self.set_condition(
                    APPLIED,
                    false,
                    failure,
                    format!("The stage {stage} failed: {}", error.one_line()),
                );
                Err(error.context(format!("the stage {stage}")))
            }
        };
        self.status.observed_generation = self.generation();
        if self.status != self.stored_status {
            let key = Key::of(&self.meta);
            let preconditions = Preconditions::of(&self.meta);
            if self.objects.merge_status(&key, preconditions, json!(self.status)).await?
                == WriteOutcome::Stale
            {
                return Ok(Requeue::After(CONFLICT_REQUEUE));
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
    async fn a_reconcile_that_changes_nothing_writes_nothing_and_is_repeated_within_three_minutes() {
        let refuses = |_: http::Request<Body>| async { Err::<http::Response<Body>, _>("no request is due") };
        let client = Client::new(tower::service_fn(refuses), "default");
        let klusterlet: Klusterlet = serde_json::from_value(json!({"metadata": {}, "spec": {}})).unwrap();
        for (requeue_after, seconds) in [(None, 180), (Some(WAITING_REQUEUE), 3)] {
            let next = InstallationState::new(&client, &klusterlet, None, ReconcileStage("", ""))
                .finish(Ok(requeue_after))
                .await;
            assert_eq!(next.unwrap(), Requeue::After(Duration::from_secs(seconds)));
        }
    }
}
