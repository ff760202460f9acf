//! Removes an agent. The workloads that it has applied stay, and so do their AppliedManifestWorks and the CRDs.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use kube::{Client, ResourceExt};
use serde_json::json;
use windrose_api::work::{APPLIED_WORK_FINALIZER, AppliedManifestWork};
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, WriteOutcome};

use super::{AgentReconciler, FINALIZER, HOSTED_FINALIZER};
use crate::crds::{self, LiveCrds};
use crate::installation::{ReconcileStage, StageError, StageResult};
use crate::leftovers;

const RUNTIME: ReconcileStage = ReconcileStage("remove-runtime", "CleanupFailed");
const MANAGED: ReconcileStage = ReconcileStage("remove-managed", "CleanupFailed");
const MANAGEMENT: ReconcileStage = ReconcileStage("remove-management", "CleanupFailed");

/// The time since which a hosted agent's managed cluster has been unreachable.
const EVICTION_ANNOTATION: &str = "operator.open-cluster-management.io/managed-resources-eviction-timestamp";
/// After this long, the Klusterlet is removed without cleaning its unreachable managed cluster.
const UNREACHABLE_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

impl AgentReconciler<'_> {
    pub(super) async fn clean_up(&mut self) -> StageResult {
        self.installation.stage = RUNTIME;
        // The shared copies outlast the claim on the namespace, so they must not count in `is_empty` below.
        self.exclude_shared_from_removal();
        if !self.targets.local.is_empty() {
            self.targets.local.stop_pods(self.agent.namespace()).await?;
            leftovers::remove(&self.targets.local.client, &leftovers::of_agent(&self.agent)).await?;
        }

        self.installation.stage = MANAGED;
        if !self.agent.is_hosted()
            || self.installation.has_finalizer(HOSTED_FINALIZER) && self.connect_or_time_out().await?
        {
            self.clean_managed_cluster().await?;
        }

        self.installation.stage = MANAGEMENT;
        self.targets.local.remove(|_| true).await?;
        self.installation.remove_finalizers(&[FINALIZER, HOSTED_FINALIZER]).await
    }

    /// Returns whether the managed cluster answers.
    async fn connect_or_time_out(&mut self) -> StageResult<bool> {
        let since =
            self.installation.annotation(EVICTION_ANNOTATION).and_then(|time| time.parse::<Timestamp>().ok());
        let now = Timestamp::now();
        let connected = self.connect().await;
        let next = connected.is_err().then(|| since.unwrap_or(now));
        if next != since {
            self.installation
                .patch_metadata(
                    json!({"annotations": {EVICTION_ANNOTATION: next.map(|time| format!("{time:.0}"))}}),
                )
                .await?;
        }
        match connected {
            Ok(()) => Ok(true),
            Err(_) if since.is_some_and(|since| now.duration_since(since) >= UNREACHABLE_TIMEOUT) => {
                Ok(false)
            }
            Err(error) => Err(StageError::Waiting(format!(
                "the managed cluster, for up to {UNREACHABLE_TIMEOUT:#}: {}",
                error.one_line()
            ))),
        }
    }

    async fn clean_managed_cluster(&mut self) -> StageResult {
        let client = self.targets.served().client.clone();
        let crds = LiveCrds::read(&client, &windrose_api::crds::agent()).await?;
        if crds.live.values().any(|crd| crds::storage_resource(crd).kind == "AppliedManifestWork") {
            remove_applied_work_finalizers(
                &client,
                self.installation.meta.uid.as_deref().unwrap_or_default(),
            )
            .await?;
        }
        self.release_shared(&crds).await?;
        self.targets.served().remove(|_| true).await
    }
}

/// Without an agent to finalize them, its AppliedManifestWorks could never be deleted.
async fn remove_applied_work_finalizers(cluster: &Client, agent_id: &str) -> StageResult {
    let applied_works = Objects::of::<AppliedManifestWork>(cluster);
    let all =
        applied_works.list::<AppliedManifestWork>("", "").await.context("listing AppliedManifestWorks")?;
    for applied_work in all.iter().filter(|work| work.spec.agent_id == agent_id) {
        let rest: Vec<_> = applied_work
            .finalizers()
            .iter()
            .filter(|finalizer| *finalizer != APPLIED_WORK_FINALIZER)
            .collect();
        if rest.len() < applied_work.finalizers().len() {
            let key = Key::of(&applied_work.metadata);
            let patch = json!({"metadata": {"finalizers": rest}});
            let outcome = applied_works.merge(&key, Preconditions::of(&applied_work.metadata), patch).await;
            if outcome.with_context(|| format!("removing the finalizer of the AppliedManifestWork {key}"))?
                == WriteOutcome::Stale
            {
                return Err(StageError::Conflict);
            }
        }
    }
    Ok(())
}
