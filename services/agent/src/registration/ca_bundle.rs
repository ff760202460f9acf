//! Keeps the agent trusting its broker when the hub's CA is rotated.
//!
//! A new CA is in the broker's bundle before it signs the broker's certificate. So the bundle is fetched over a
//! connection that the old CA verifies, and is trusted in addition to the configured CA.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use windrose_cloudevents::config::GrpcConfig;
use windrose_cloudevents::{GrpcClient, to_kube_status};
use windrose_controller::{Backoff, ErrorExt};

use super::store::{self, BROKER_CA_BUNDLE};
use super::{Membership, Registration};

const INTERVAL: Duration = Duration::from_secs(60 * 60);
const RETRY: Backoff = Backoff { first: Duration::from_secs(1), limit: Duration::from_secs(5 * 60) };

impl Registration<'_> {
    pub(super) async fn sync_ca_bundle(&self, member: &Membership) -> Infallible {
        let mut failures = 0;
        loop {
            member.accepted().await;
            let outcome = self.fetch_ca_bundle(&member.identity.cluster).await;
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            if let Err(error) = outcome {
                tracing::warn!("cannot fetch the broker's CA bundle: {}", error.one_line());
            }
            sleep(if failures == 0 {
                INTERVAL.mul_f64(0.5 + fastrand::f64())
            } else {
                RETRY.after(failures)
            })
            .await;
        }
    }

    async fn fetch_ca_bundle(&self, cluster: &str) -> Result<()> {
        let broker = GrpcClient::new(GrpcConfig::load(&self.options.member_grpc_config())?.into())?;
        let bundle = broker
            .fetch_ca_bundle(cluster)
            .await
            .map_err(|status| anyhow::Error::msg(to_kube_status(&status).message))?;
        let Some(bundle) = bundle else { return Ok(()) };
        self.store
            .update(|entries| drop(entries.insert(BROKER_CA_BUNDLE.to_owned(), bundle.clone())))
            .await?;
        // Only this entry, as a renewal may be replacing the others.
        store::write_files(&[(BROKER_CA_BUNDLE.to_owned(), bundle)].into(), &self.options.hub_kubeconfig_dir)
    }
}
