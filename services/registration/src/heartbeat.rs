//! Detects a cluster that has stopped renewing its Lease, and one whose clock is wrong.
//!
//! The time since a renewal is measured on this process's own clock, and does not count while the hub is down. So
//! neither an agent's clock nor an outage of the hub can make a cluster look unreachable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use parking_lot::Mutex;
use serde::Deserialize;
use windrose_api::cluster::{
    CLOCK_SYNCED, CLUSTER_ACCEPTED, CLUSTER_AVAILABLE, CLUSTER_LEASE, ManagedCluster, lease_duration,
};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_controller::{Key, Objects, Requeue};

use crate::cache::Cache;
use crate::{metadata, status};

/// How many lease durations a cluster may go without a renewal, or its clock may be off by.
const GRACE_LEASE_DURATIONS: u32 = 5;
/// How long the hub still counts as down after a failed request or watch. It covers a watch's longest backoff.
const OUTAGE_MARGIN: Duration = Duration::from_secs(10);
/// A read that takes longer than this counts as an outage.
const SLOW_READ: Duration = Duration::from_secs(3);

/// The only field of a Lease that is cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct LeaseRenewal {
    #[serde(default)]
    spec: LeaseRenewalSpec,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseRenewalSpec {
    renew_time: Option<Timestamp>,
}

/// What this process has observed of one cluster's Lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heartbeat {
    /// `None` while the cluster has no Lease.
    pub lease: Option<LeaseRenewal>,
    /// When the agent was last seen to be alive, or else when this process first saw the cluster.
    pub last_seen: Instant,
    /// How far the agent's clock was off at the last renewal that was seen as it happened.
    skew: Option<Duration>,
}

/// The end of the last period in which the hub may have been unable to store renewals, or this process to see them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HubOutage {
    until: Instant,
    /// No renewal has shown yet that the outage is over.
    is_ongoing: bool,
}

impl HubOutage {
    pub(crate) fn until(time: Instant) -> Self {
        Self { until: time, is_ongoing: false }
    }

    pub(crate) fn now() -> Self {
        Self { until: Instant::now() + OUTAGE_MARGIN, is_ongoing: true }
    }

    /// Ends an ongoing outage, no earlier than the first renewal: not every outage causes errors for as long as it
    /// lasts.
    pub(crate) fn end(&mut self, renewed: Instant) {
        if self.is_ongoing {
            *self = Self::until(self.until.max(renewed));
        }
    }
}

impl Heartbeat {
    pub(crate) fn new(now: Instant) -> Self {
        Self { lease: None, last_seen: now, skew: None }
    }

    /// Returns whether the lease was renewed.
    pub(crate) fn observe(
        &mut self,
        lease: LeaseRenewal,
        outage: HubOutage,
        now: Instant,
        clock: Timestamp,
    ) -> bool {
        let is_renewed = self.lease.replace(lease).is_some_and(|before| before != lease);
        if is_renewed {
            self.last_seen = now;
            // A renewal that reaches us after an outage is old, whatever the agent's clock says.
            let renewed = lease.spec.renew_time.filter(|_| now >= outage.until);
            self.skew = renewed.map(|time| clock.duration_since(time).unsigned_abs()).or(self.skew);
        }
        is_renewed
    }

    /// The time in the Lease, which is by the agent's clock.
    pub(crate) fn renew_time(&self) -> Option<Timestamp> {
        self.lease?.spec.renew_time
    }

    fn deadline(&self, cluster: &ManagedCluster, outage: HubOutage) -> Instant {
        self.last_seen.max(outage.until) + grace_period(cluster)
    }

    fn clock_condition(&self, cluster: &ManagedCluster) -> Option<Condition> {
        let is_synced = metadata::is_true(cluster, metadata::SKIP_CLOCK_CHECK_ANNOTATION)
            || self.skew? < grace_period(cluster);
        let (reason, message) = match is_synced {
            true => ("ManagedClusterClockSynced", "the agent's clock agrees with the hub's"),
            false => {
                ("ManagedClusterClockOutOfSync", "the agent's clock is off by five lease durations or more")
            }
        };
        Some(Condition::new(CLOCK_SYNCED, is_synced, reason, message))
    }
}

fn grace_period(cluster: &ManagedCluster) -> Duration {
    lease_duration(cluster.spec.lease_duration_seconds) * GRACE_LEASE_DURATIONS
}

pub(crate) fn is_unreachable(cluster: &ManagedCluster) -> bool {
    status::condition(cluster, CLUSTER_AVAILABLE)
        .is_some_and(|available| available.status == ConditionStatus::Unknown)
}

pub(crate) async fn reconcile(
    client: &Client,
    cache: &Mutex<Cache>,
    name: Arc<str>,
) -> anyhow::Result<Requeue> {
    let (known, outage) = {
        let cache = cache.lock();
        (cache.clusters.get(&name).cloned().zip(cache.heartbeats.get(&name).copied()), cache.outage)
    };
    let is_expected = |cluster: &ManagedCluster| {
        status::condition(cluster, CLUSTER_ACCEPTED).is_some()
            && cluster.metadata.deletion_timestamp.is_none()
    };
    let Some((cluster, heartbeat)) = known.filter(|(cluster, _)| is_expected(cluster)) else {
        return Ok(Requeue::OnChange);
    };
    let left = heartbeat.deadline(&cluster, outage).saturating_duration_since(Instant::now());
    if !left.is_zero() || is_unreachable(&cluster) {
        status::set_on_cluster(client, &cluster, heartbeat.clock_condition(&cluster)).await?;
        return Ok(if left.is_zero() { Requeue::OnChange } else { Requeue::After(left) });
    }

    // The watch may be lagging without an error, so a live read confirms the expiry.
    let read_started = Instant::now();
    let live = Objects::of::<Lease>(client).get::<LeaseRenewal>(&Key::new(name, CLUSTER_LEASE)).await;
    if live.is_err() || read_started.elapsed() > SLOW_READ {
        cache.lock().outage = HubOutage::now();
    } else if live.as_ref().is_ok_and(|live| *live == heartbeat.lease) {
        let message = "the agent has stopped renewing its lease";
        let unknown = Condition::new(
            CLUSTER_AVAILABLE,
            ConditionStatus::Unknown,
            "ManagedClusterLeaseUpdateStopped",
            message,
        );
        let written = status::set_on_cluster(client, &cluster, [unknown]).await;
        // A hub that still answers reads may be failing all writes, including renewals.
        if written.as_ref().is_err_and(|error| !is_about_the_object(error)) {
            cache.lock().outage = HubOutage::now();
        }
        written?;
    }
    live.context("reading the lease")?;
    Ok(Requeue::After(lease_duration(cluster.spec.lease_duration_seconds)))
}

fn is_about_the_object(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if [400, 403, 413, 422].contains(&status.code))
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use kube::ResourceExt;

    use super::*;
    use crate::testing::{FakeHub, cache_of, cluster};

    const MINUTE: Duration = Duration::from_secs(60);
    const CLOCK: Timestamp = Timestamp::UNIX_EPOCH;

    fn renewed(minutes: i64) -> LeaseRenewal {
        LeaseRenewal {
            spec: LeaseRenewalSpec { renew_time: Some(CLOCK + SignedDuration::from_mins(minutes)) },
        }
    }

    #[test]
    fn the_grace_period_runs_from_the_last_renewal_or_the_end_of_an_outage() {
        let start = Instant::now();
        let cluster = cluster(true, "");
        let mut heartbeat = Heartbeat::new(start);
        let no_outage = HubOutage::until(start);
        // A lease that is a day old when the service starts says nothing about the agent.
        heartbeat.observe(renewed(-1440), no_outage, start, CLOCK);
        assert_eq!(heartbeat.deadline(&cluster, no_outage), start + 5 * MINUTE);
        heartbeat.observe(renewed(-1440), no_outage, start + MINUTE, CLOCK);
        assert_eq!(heartbeat.deadline(&cluster, no_outage), start + 5 * MINUTE);
        heartbeat.observe(LeaseRenewal::default(), no_outage, start + MINUTE, CLOCK);
        assert_eq!(heartbeat.deadline(&cluster, no_outage), start + 6 * MINUTE);
        assert_eq!(heartbeat.deadline(&cluster, HubOutage::until(start + 30 * MINUTE)), start + 35 * MINUTE);
    }

    #[tokio::test]
    async fn a_hub_that_takes_no_writes_is_down_until_a_renewal_gets_through() {
        let mut cluster = cluster(true, "HubAcceptedManagedCluster=True");
        cluster.spec.lease_duration_seconds = 1;
        let cache = cache_of(cluster.clone());
        let long_ago = Instant::now() - Duration::from_secs(6);
        let heartbeat = Heartbeat { lease: Some(LeaseRenewal::default()), ..Heartbeat::new(long_ago) };
        cache.lock().heartbeats.insert("a".into(), heartbeat);
        cache.lock().outage = HubOutage::until(long_ago);
        let hub = FakeHub::read_only(|_| serde_json::json!({}));
        reconcile(&hub.client, &cache, "a".into()).await.unwrap_err();
        reconcile(&hub.client, &cache, "a".into()).await.unwrap();
        assert_eq!(hub.writes().len(), 1);

        let mut outage = cache.lock().outage;
        let recovered = Instant::now() + 30 * MINUTE;
        outage.end(recovered);
        outage.end(recovered + MINUTE);
        assert_eq!(heartbeat.deadline(&cluster, outage), recovered + grace_period(&cluster));
    }

    #[test]
    fn a_clock_is_judged_by_fresh_renewals_only() {
        let now = Instant::now();
        let mut cluster = cluster(true, "");
        let mut heartbeat = Heartbeat::new(now);
        for (minutes, outage, expected) in [
            (-60, now, None),
            (-4, now, Some(true)),
            (-30, now + MINUTE, Some(true)),
            (-5, now, Some(false)),
            (5, now, Some(false)),
        ] {
            heartbeat.observe(renewed(minutes), HubOutage::until(outage), now, CLOCK);
            assert_eq!(
                heartbeat.clock_condition(&cluster).map(|condition| condition.is_true()),
                expected,
                "{minutes}"
            );
        }
        let skip = "registration.open-cluster-management.io/skip-clock-sync-check";
        cluster.annotations_mut().insert(skip.into(), "true".into());
        let skipped = heartbeat.clock_condition(&cluster).unwrap();
        assert_eq!((skipped.is_true(), &*skipped.reason), (true, "ManagedClusterClockSynced"));
    }

    #[tokio::test]
    async fn silence_marks_only_a_cluster_that_was_accepted_and_is_not_being_removed() {
        let silent = "ManagedClusterConditionAvailable Unknown ManagedClusterLeaseUpdateStopped";
        for (accepted, conditions, is_removed, expected) in [
            (true, "HubAcceptedManagedCluster=True", false, &[silent][..]),
            (false, "HubAcceptedManagedCluster=False", false, &[silent]),
            (false, "", false, &[]),
            (true, "HubAcceptedManagedCluster=True", true, &[]),
        ] {
            let mut cluster = cluster(accepted, conditions);
            cluster.spec.lease_duration_seconds = 1;
            cluster.metadata.deletion_timestamp = is_removed.then(|| CLOCK.into());
            let cache = cache_of(cluster);
            let long_ago = Instant::now() - Duration::from_secs(6);
            // A Lease need not have a time in it.
            let heartbeat = Heartbeat { lease: Some(LeaseRenewal::default()), ..Heartbeat::new(long_ago) };
            cache.lock().heartbeats.insert("a".into(), heartbeat);
            cache.lock().outage = HubOutage::until(long_ago);
            let hub = FakeHub::writable();
            reconcile(&hub.client, &cache, "a".into()).await.unwrap();
            assert_eq!(
                hub.writes().iter().map(|write| write.last_condition()).collect::<Vec<_>>(),
                expected,
                "{conditions}"
            );
        }
    }
}
