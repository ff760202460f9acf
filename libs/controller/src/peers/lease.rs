//! Renews this replica's Lease, and updates [`Peers`] from the Leases of the others.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ArgAction;
use futures::future::OptionFuture;
use futures::stream::{self, FuturesUnordered, Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::DeleteParams;
use kube::{Api, Client};
use prometheus_client::metrics::gauge::Gauge;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use windrose_telemetry::{Readiness, ReadinessCheck, metrics};

use super::tracker::{PeerReplica, PeerTracker};
use super::{PeerSet, Peers, REPLICA_LABEL};
use crate::{ErrorExt, Key, Objects, Watch, parse_period};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

static REPLICAS: LazyLock<Gauge> = LazyLock::new(|| {
    metrics::register(
        "replicas",
        "Replicas that share the reconciles, this one included; 0 while its Lease has lapsed",
    )
});

/// The timing of a replica's Lease. The flags are named like the leader election flags of Kubernetes' controllers.
#[derive(Clone, Debug, clap::Args)]
pub struct LeaseOptions {
    /// Reconcile everything, and keep no Lease. Meant for a single replica
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true)]
    #[arg(default_value_t = false, default_missing_value = "true")]
    disable_leader_election: bool,
    /// How long the other replicas wait for this one when it is silent
    #[arg(long = "leader-election-lease-duration", value_name = "DURATION")]
    #[arg(default_value = "12s", value_parser = parse_period)]
    lease_duration: Duration,
    /// How long this replica goes on without renewing its Lease
    #[arg(long = "leader-election-renew-deadline", value_name = "DURATION")]
    #[arg(default_value = "10s", value_parser = parse_period)]
    renew_deadline: Duration,
    /// How often the Lease is renewed
    #[arg(long = "leader-election-retry-period", value_name = "DURATION")]
    #[arg(default_value = "2s", value_parser = parse_period)]
    retry_period: Duration,
}

/// This replica's Lease, by which it gets a share of the keys. Its [`Peers`] own nothing unless [`PeerLease::run`] is
/// polled.
pub struct PeerLease {
    client: Client,
    service: &'static str,
    host: String,
    lease: Key,
    options: LeaseOptions,
    readiness_check: ReadinessCheck,
    peer_set: watch::Sender<PeerSet>,
}

impl LeaseOptions {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.retry_period < self.renew_deadline && self.renew_deadline < self.lease_duration,
            "--leader-election-retry-period must be below --leader-election-renew-deadline, \
             and that below --leader-election-lease-duration"
        );
        Ok(())
    }
}

impl PeerLease {
    /// The Lease is in the client's namespace. It is named after the host and the `address` served, so a container
    /// that restarts gets the same keys back.
    pub fn new(
        client: Client,
        service: &'static str,
        address: SocketAddr,
        options: LeaseOptions,
        readiness: &Readiness,
    ) -> Self {
        let host = hostname::get().unwrap_or_default().to_string_lossy().into_owned();
        let id = hex::encode(&Sha256::digest(format!("{host} {address}"))[..6]);
        let lease = Key::new(client.default_namespace(), format!("windrose-{service}-{id}"));
        let readiness_check = readiness.add_check(format!("the Lease {lease}"));
        let peer_set = watch::Sender::default();
        Self { client, service, host, lease, options, readiness_check, peer_set }
    }

    pub fn peers(&self) -> Peers {
        Peers(self.peer_set.subscribe())
    }

    /// Acquires the Lease once every other readiness check passes, and renews it for as long as the future is polled.
    /// The process is unready while its Lease is not valid.
    pub async fn run(&self) {
        self.readiness_check.others_ready().await;
        if self.options.disable_leader_election {
            return self.publish(PeerSet::Alone);
        }
        let mut tracker = PeerTracker::new(self.lease.name.clone(), self.options.lease_duration);
        let watch = Watch::of::<Lease>(&self.client).namespace(&self.lease.namespace);
        let mut events = pin!(watch.labels(&format!("{REPLICA_LABEL}={}", self.service)).into_stream());
        let mut renewals = pin!(self.renewals());
        let mut deletions = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(tracker.next_deadline().map(sleep_until)) => {}
                Some(sent) = renewals.next() => tracker.renew(sent + self.options.renew_deadline, Instant::now()),
                Some(event) = events.next() => {
                    event.log("leases");
                    tracker.update(event, Instant::now(), Timestamp::now());
                }
                Some(()) = deletions.next() => {}
            }
            let expired = tracker.advance(Instant::now());
            deletions.extend(expired.into_iter().map(|(name, replica)| self.delete_expired(name, replica)));
            self.publish(tracker.peer_set());
        }
    }

    /// Deletes the Lease, so that the other replicas need not wait for it to expire. Call this once all reconciling
    /// has stopped.
    pub async fn release(&self) {
        if self.options.disable_leader_election {
            return;
        }
        let leases = Api::<Lease>::default_namespaced(self.client.clone());
        match timeout(RELEASE_TIMEOUT, leases.delete(&self.lease.name, &DeleteParams::default())).await {
            Ok(Ok(_)) => {}
            Ok(Err(kube::Error::Api(status))) if status.is_not_found() => {}
            _ => tracing::warn!(lease = %self.lease, "cannot release the Lease; it will expire"),
        }
    }

    /// Renews the Lease periodically, and yields the time at which each successful renewal was sent.
    ///
    /// Whatever made the Lease lapse has probably stopped the watches too. So the first renewal after a lapse is not
    /// yielded: it refreshes the caches, and the next renewal counts.
    fn renewals(&self) -> impl Stream<Item = Instant> {
        let LeaseOptions { retry_period, renew_deadline, .. } = self.options;
        stream::unfold((Instant::now(), None), move |(mut due, mut lapses)| async move {
            loop {
                sleep_until(due).await;
                let sent = Instant::now();
                due = sent + retry_period;
                match self.renew().await {
                    Ok(()) if lapses.is_some_and(|lapses: Instant| lapses <= Instant::now()) => {
                        self.readiness_check.refresh_caches().await;
                        due = Instant::now();
                        lapses = Some(Instant::now() + renew_deadline);
                    }
                    Ok(()) => return Some((sent, (due, Some(sent + renew_deadline)))),
                    Err(error) => {
                        tracing::warn!(lease = %self.lease, error = error.one_line(), "cannot renew the Lease");
                    }
                }
            }
        })
    }

    async fn renew(&self) -> anyhow::Result<()> {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.lease.name, "labels": {REPLICA_LABEL: self.service}},
            "spec": {
                "holderIdentity": self.host,
                "leaseDurationSeconds": self.options.lease_duration.as_millis().div_ceil(1000),
                "renewTime": MicroTime(Timestamp::now()),
            },
        });
        let leases = Objects::of::<Lease>(&self.client);
        let write = leases.apply(&self.lease, "windrose", &lease);
        Ok(timeout(self.options.renew_deadline, write)
            .await
            .context("the API server did not respond in time")??)
    }

    /// Deletes another replica's expired Lease. If that replica is alive after all, its next renewal creates the
    /// Lease again.
    async fn delete_expired(&self, name: Arc<str>, replica: PeerReplica) {
        let leases = Objects::of::<Lease>(&self.client);
        let lease = Key { name, ..self.lease.clone() };
        if let Err(error) = leases.delete(&lease, &replica.uid, Some(&replica.resource_version)).await {
            tracing::warn!(%lease, error = error.one_line(), "cannot delete an expired Lease");
        }
    }

    fn publish(&self, new: PeerSet) {
        let replicas = match &new {
            PeerSet::Inactive => 0,
            PeerSet::Alone => 1,
            PeerSet::Among { others, .. } => others.len() + 1,
        };
        let has_changed = self.peer_set.send_if_modified(|peer_set| {
            let old = std::mem::replace(peer_set, new);
            peer_set.reassigns_keys_from(&old)
        });
        REPLICAS.set(replicas.try_into().unwrap_or(i64::MAX));
        if has_changed && replicas == 0 {
            tracing::warn!(lease = %self.lease, "the Lease was not renewed in time; reconciling has stopped");
            self.readiness_check.set_unready();
        } else if has_changed {
            tracing::info!(replicas, "keys were reassigned among the replicas");
            self.readiness_check.set_ready();
        }
    }
}
