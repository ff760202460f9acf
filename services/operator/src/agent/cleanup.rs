//! Removes an agent. What it has applied stays, and so do the records and CRDs that own it.

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use kube::{Client, ResourceExt};
use serde_json::json;
use windrose_api::work::{APPLIED_WORK_FINALIZER, AppliedManifestWork};
use windrose_controller::{Guard, Key, Objects, Outcome};

use super::{FINALIZER, HOSTED_FINALIZER, Pass};
use crate::crds::{self, Crds};
use crate::leftovers;
use crate::installation::{Halt, Stage, Step};

const RUNTIME: Stage = Stage("remove-runtime", "CleanupFailed");
const MANAGED: Stage = Stage("remove-managed", "CleanupFailed");
const MANAGEMENT: Stage = Stage("remove-management", "CleanupFailed");

/// Since when a hosted agent's cluster has been out of reach.
const EVICTION_ANNOTATION: &str = "operator.open-cluster-management.io/managed-resources-eviction-timestamp";
const PATIENCE: SignedDuration = SignedDuration::from_mins(5);

impl Pass<'_> {
    pub(super) async fn clean_up(&mut self) -> Step {
        self.record.stage = RUNTIME;
        // Those copies outlast the claim, and are no sign that the namespace is still ours.
        self.spare_what_is_common();
        if !self.sites.home.is_empty() {
            self.sites.home.stop(self.agent.namespace()).await?;
            leftovers::remove(&self.sites.home.client, &leftovers::of_agent(&self.agent)).await?;
        }

        self.record.stage = MANAGED;
        if !self.agent.is_hosted()
            || self.record.has_finalizer(HOSTED_FINALIZER) && self.reach_or_give_up().await?
        {
            self.clean_managed_cluster().await?;
        }

        self.record.stage = MANAGEMENT;
        self.sites.home.remove(|_| true).await?;
        self.record.release(&[FINALIZER, HOSTED_FINALIZER]).await
    }

    /// Returns whether the managed cluster answers.
    async fn reach_or_give_up(&mut self) -> Step<bool> {
        let since = self.record.annotation(EVICTION_ANNOTATION).and_then(|time| time.parse::<Timestamp>().ok());
        let now = Timestamp::now();
        let connected = self.connect().await;
        let next = connected.is_err().then(|| since.unwrap_or(now));
        if next != since {
            self.record
                .patch(json!({"annotations": {EVICTION_ANNOTATION: next.map(|time| format!("{time:.0}"))}}))
                .await?;
        }
        match connected {
            Ok(()) => Ok(true),
            Err(_) if since.is_some_and(|since| now.duration_since(since) >= PATIENCE) => Ok(false),
            Err(error) => Err(Halt::Waits(format!("the managed cluster, for up to {PATIENCE:#}: {error:#}"))),
        }
    }

    async fn clean_managed_cluster(&mut self) -> Step {
        let client = self.sites.served().client.clone();
        let crds = Crds::read(&client, &windrose_api::crds::agent()).await?;
        if crds.live.values().any(|crd| crds::resource(crd).kind == "AppliedManifestWork") {
            release_records(&client, self.record.meta.uid.as_deref().unwrap_or_default()).await?;
        }
        self.leave_what_is_common(&crds).await?;
        self.sites.served().remove(|_| true).await
    }
}

/// With no agent left to finalize them, this agent's records could never be deleted.
async fn release_records(cluster: &Client, agent_id: &str) -> Step {
    let applied_works = Objects::of::<AppliedManifestWork>(cluster);
    let all = applied_works.list::<AppliedManifestWork>("", "").await.context("listing the agent's records")?;
    for record in all.iter().filter(|applied_work| applied_work.spec.agent_id == agent_id) {
        let rest: Vec<_> = record.finalizers().iter().filter(|finalizer| *finalizer != APPLIED_WORK_FINALIZER).collect();
        if rest.len() < record.finalizers().len() {
            let key = Key::of(&record.metadata);
            let patch = json!({"metadata": {"finalizers": rest}});
            let outcome = applied_works.merge(&key, Guard::of(&record.metadata), patch).await;
            if outcome.with_context(|| format!("releasing the record {key}"))? == Outcome::Stale {
                return Err(Halt::Raced);
            }
        }
    }
    Ok(())
}
