//! The cluster's heartbeat: renews its Lease on the hub.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::PostParams;
use tokio::time::{sleep, timeout};
use windrose_api::cluster::{CLUSTER_LEASE, lease_duration};
use windrose_controller::ErrorExt;

use super::member::is_accepted;
use super::{Membership, RETRY};

/// Renews the Lease while the cluster is accepted. Returns if no renewal has succeeded for `give_up_after`.
pub(super) async fn keep_renewing(member: &Membership, give_up_after: Option<Duration>) {
    let leases = Api::<Lease>::namespaced(member.client.clone(), &member.identity.cluster);
    let mut last = None;
    loop {
        let renewal = async {
            for failures in 1.. {
                let seconds = member.accepted().await.spec.lease_duration_seconds;
                match renew(&leases, &mut last).await {
                    Ok(()) => return seconds,
                    Err(error) => tracing::warn!(error = error.one_line(), "cannot renew the lease"),
                }
                sleep(RETRY.after(failures).min(lease_duration(seconds))).await;
            }
            0
        };
        let Ok(seconds) = timeout(give_up_after.unwrap_or(Duration::MAX), renewal).await else { return };
        // The jitter keeps a fleet that started together from renewing together.
        let pause = lease_duration(seconds).mul_f64(1.0 + fastrand::f64() / 4.0);
        let _ = timeout(
            pause,
            member
                .wait_for(|cluster| cluster.spec.lease_duration_seconds != seconds || !is_accepted(cluster)),
        )
        .await;
    }
}

/// Takes one request if `last` is still the latest version. A gRPC server never returns the version that it wrote.
async fn renew(leases: &Api<Lease>, last: &mut Option<Lease>) -> kube::Result<()> {
    let write = async |mut lease: Lease| {
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        leases.replace(CLUSTER_LEASE, &PostParams::default(), &lease).await
    };
    if let Some(lease) = last.take() {
        match write(lease).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            written => return written.map(|lease| *last = Some(lease)),
        }
    }
    *last = Some(write(leases.get(CLUSTER_LEASE).await?).await?);
    Ok(())
}

#[cfg(test)]
mod tests;
