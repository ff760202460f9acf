//! Leader election with a Lease, so that only one replica of the agent runs at a time.

use std::time::Duration;

use anyhow::anyhow;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Client;
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use windrose_controller::{ErrorExt, Key, Objects, Preconditions, WriteOutcome};

use crate::options::ElectionOptions;

const RELEASE_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) struct LeaderElector {
    leases: Objects,
    key: Key,
    identity: String,
    options: ElectionOptions,
    /// Another holder's last version of the Lease, and when it was first seen here. Expiry is counted
    /// on our own clock, as the holder's may be wrong.
    other_holder: Option<(String, Instant)>,
    /// When the last write that named us as the holder was sent.
    renewed: Instant,
}

impl LeaderElector {
    pub(crate) fn new(client: &Client, key: Key, options: &ElectionOptions) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "windrose".to_owned());
        Self {
            leases: Objects::of::<Lease>(client),
            key,
            identity: format!("{host}_{:016x}", fastrand::u64(..)),
            options: options.clone(),
            other_holder: None,
            renewed: Instant::now(),
        }
    }

    /// Returns once this replica is the leader. Calls `standing_by` each time that it finds another leader.
    pub(crate) async fn acquire(&mut self, standing_by: impl Fn()) {
        loop {
            match self.try_acquire_or_renew().await {
                Ok(true) => return tracing::info!(lease = %self.key, "leading"),
                Ok(false) => standing_by(),
                Err(error) => {
                    tracing::warn!(lease = %self.key, error = error.one_line(), "cannot take the Lease");
                }
            }
            sleep(self.options.retry_period).await;
        }
    }

    /// Renews the Lease, and returns when this replica must stop: before any other may start.
    pub(crate) async fn keep_renewing(&mut self) -> anyhow::Error {
        loop {
            let deadline = self.renewed + self.options.renew_deadline;
            let renewal = timeout_at(deadline, async {
                sleep(self.options.retry_period).await;
                self.try_acquire_or_renew().await
            });
            match renewal.await {
                Ok(Ok(_)) if self.other_holder.is_some() => {
                    return anyhow!("another replica took the Lease {}", self.key);
                }
                Ok(Ok(_)) => {}
                Ok(Err(error)) => {
                    tracing::warn!(lease = %self.key, error = error.one_line(), "cannot renew the Lease");
                }
                Err(_) => return anyhow!("the Lease {} was not renewed in time", self.key),
            }
        }
    }

    /// Releases the Lease, so that the next leader need not wait for it to expire. Call this only after all work has
    /// stopped.
    pub(crate) async fn release(&self) {
        let release = async {
            if let Some(lease) = self.leases.get::<Lease>(&self.key).await?
                && holder(&lease) == self.identity
            {
                let vacant = json!({"spec": {"holderIdentity": ""}});
                let _ = self.leases.merge(&self.key, Preconditions::of(&lease.metadata), vacant).await?;
            }
            kube::Result::<()>::Ok(())
        };
        if !matches!(timeout(RELEASE_DEADLINE, release).await, Ok(Ok(()))) {
            tracing::warn!(lease = %self.key, "cannot release the Lease");
        }
    }

    /// Takes or renews the Lease unless another replica holds it. Returns whether it did.
    async fn try_acquire_or_renew(&mut self) -> kube::Result<bool> {
        let sent = Instant::now();
        let now = MicroTime(Timestamp::now());
        let seconds = self.options.lease_duration.as_millis().div_ceil(1000);
        let mut spec =
            json!({"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now});
        let outcome = match self.leases.get::<Lease>(&self.key).await? {
            None => {
                spec["acquireTime"] = json!(now);
                let lease = json!({"metadata": {"name": self.key.name}, "spec": spec});
                self.leases.create(&self.key.namespace, &lease).await?
            }
            Some(lease) if self.is_held_by_other(&lease) => return Ok(false),
            Some(lease) => {
                if holder(&lease) != self.identity {
                    let transitions = lease.spec.as_ref().and_then(|spec| spec.lease_transitions);
                    spec["leaseTransitions"] = json!(transitions.unwrap_or(0).saturating_add(1));
                    spec["acquireTime"] = json!(now);
                }
                self.leases
                    .merge(&self.key, Preconditions::of(&lease.metadata), json!({"spec": spec}))
                    .await?
            }
        };
        if outcome != WriteOutcome::Stale {
            self.renewed = sent;
            self.other_holder = None;
        }
        Ok(outcome != WriteOutcome::Stale)
    }

    fn is_held_by_other(&mut self, lease: &Lease) -> bool {
        if holder(lease).is_empty() || holder(lease) == self.identity {
            return false;
        }
        let version = Preconditions::of(&lease.metadata).resource_version;
        self.other_holder.take_if(|(seen, _)| seen != version);
        let (_, since) = self.other_holder.get_or_insert_with(|| (version.to_owned(), Instant::now()));
        let seconds = lease.spec.as_ref().and_then(|spec| u64::try_from(spec.lease_duration_seconds?).ok());
        since.elapsed() < seconds.map_or(self.options.lease_duration, Duration::from_secs)
    }
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
