//! Joins this cluster to a hub, renews its certificate, and reports the cluster's status.
//!
//! `join` ends with a certificate in the `store`. `member` uses that certificate until it expires or the hub rejects
//! it, and then the agent joins again. Each step's result is stored before the next begins, so an agent that is killed
//! resumes with the same name, key and signing request.

mod bridge;
mod ca_bundle;
pub(crate) mod certificate;
mod cluster_info;
mod hub;
mod join;
mod lease;
mod member;
mod namespaces;
mod options;
mod orphans;
mod report;
pub(crate) mod store;
#[cfg(test)]
mod testing;

use std::borrow::Cow;
use std::time::Duration;

use kube::{Client, Config};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use windrose_controller::{Backoff, Key};
use windrose_telemetry::ReadinessCheck;

pub(crate) use self::hub::HubConfig;
pub(crate) use self::join::JoinIdentity;
use self::join::JoinResult;
pub(crate) use self::member::Membership;
pub(crate) use self::options::RegistrationOptions;
use self::store::SecretStore;
use crate::options::{Feature, WorkOptions};

/// The backoff after a failed step.
const RETRY: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(10) };
/// The backoff before joining again after a short membership. A hub may approve every request, yet accept no
/// certificate.
const REJOIN: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(30 * 60) };
const SHORT_MEMBERSHIP: Duration = Duration::from_secs(60);

/// The registration agent.
pub(crate) struct Registration<'a> {
    options: &'a RegistrationOptions,
    shared: &'a WorkOptions,
    /// The hubs that may be joined, in the order of preference.
    hubs: Vec<HubConfig>,
    /// The managed cluster.
    cluster: Client,
    cluster_config: Config,
    store: SecretStore,
}

impl<'a> Registration<'a> {
    /// `host` is the cluster that the agent runs on, and `namespace` is the agent's namespace there.
    pub(crate) fn new(
        options: &'a RegistrationOptions,
        shared: &'a WorkOptions,
        (cluster, cluster_config): (Client, Config),
        host: &Client,
        namespace: &str,
    ) -> anyhow::Result<Self> {
        options.validate(shared)?;
        Ok(Self {
            hubs: options.hubs(shared.is_enabled(Feature::MultipleHubs))?,
            store: SecretStore::new(host, Key::new(namespace, options.hub_kubeconfig_secret.as_str())),
            options,
            shared,
            cluster,
            cluster_config,
        })
    }

    /// Joins, and runs `while_joined` for as long as each membership lasts. Returns if the credentials' Secret is
    /// deleted.
    ///
    /// The readiness check `credentials` passes while the agent has a certificate.
    pub(crate) async fn run(
        &self,
        credentials: &ReadinessCheck,
        while_joined: impl AsyncFn(&Membership) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let rounds = async {
            let mut short_rounds = 0;
            loop {
                let (JoinResult { identity, hub, is_new }, stored) = self.join().await?;
                let public_key = join::agent_key(&stored).map(|key| key.public_key());
                let (seen, cluster) = watch::channel(None);
                let membership = Membership::connect(self, identity, &hub, cluster).await?;
                credentials.set_ready();
                let began = Instant::now();
                let others = async {
                    // A cluster that has just joined has no works yet. One that joined earlier may have works to
                    // remove, even when it can no longer read its ManagedCluster.
                    if is_new {
                        membership.accepted().await;
                    }
                    while_joined(&membership).await
                };
                tokio::select! {
                    why = self.serve(&membership, &seen, public_key, is_new) => tracing::warn!("joining again, as {why}"),
                    ended = others => return ended,
                    () = self.await_new_route(&membership.identity), if matches!(hub, Cow::Owned(_)) => {}
                }
                credentials.set_unready();
                sleep(rejoin_delay(began.elapsed(), &mut short_rounds)).await;
            }
        };
        tokio::select! {
            ended = rounds => ended,
            () = self.store.deleted() => {
                tracing::info!("stopping, as the Secret with the hub's credentials was deleted");
                Ok(())
            }
        }
    }
}

fn rejoin_delay(membership: Duration, short_rounds: &mut u32) -> Duration {
    *short_rounds = if membership < SHORT_MEMBERSHIP { *short_rounds + 1 } else { 0 };
    REJOIN.after(*short_rounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memberships_that_end_at_once_do_not_flood_the_hub_with_requests() {
        let mut short_rounds = 0;
        let pauses: Duration = (0..20).map(|_| rejoin_delay(Duration::ZERO, &mut short_rounds)).sum();
        assert!(pauses > Duration::from_secs(60 * 60), "{pauses:?}");
        assert!(rejoin_delay(SHORT_MEMBERSHIP, &mut short_rounds) <= REJOIN.first);
    }
}
