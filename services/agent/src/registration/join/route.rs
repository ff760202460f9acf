//! Moves a member to a new route to its hub, that is, another CA or proxy for the same address.
//!
//! The agent keeps its certificate, and leaves the stored route only for one that works.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::Client;
use kube::api::PartialObjectMeta;
use tokio::time::{sleep, timeout};
use windrose_api::cluster::ManagedCluster;
use windrose_controller::{Backoff, ErrorExt, Objects};

use super::JoinIdentity;
use crate::registration::store::SecretData;
use crate::registration::{HubConfig, Registration};

const PROBE_TIMEOUT: Duration = Duration::from_secs(15);
/// The backoff between tries of a configured route that has not worked.
const RECHECK: Backoff = Backoff { first: Duration::from_secs(1), limit: Duration::from_secs(60) };

/// Where the configured route leads.
enum Destination {
    SameHub,
    OtherHub,
    /// The route does not work, for this reason.
    Unknown(anyhow::Error),
}

impl Registration<'_> {
    /// The hub with the route to use, and the Secret's content, which has the configured route if that works.
    pub(super) async fn choose_route<'a>(
        &self,
        hub: &'a HubConfig,
        identity: &JoinIdentity,
        stored: SecretData,
    ) -> Result<(Cow<'a, HubConfig>, SecretData)> {
        let Some(previous) = self.previous_route(hub, identity, &stored) else {
            return Ok((Cow::Borrowed(hub), stored));
        };
        self.restore_ca_bundle(&previous, &stored).await?;
        match destination(hub, &previous, identity, &stored).await {
            Destination::SameHub => {
                tracing::info!("the hub knows the agent's certificate by the new CA and proxy");
                let files = hub.config_files(&self.options.hub_kubeconfig_dir)?;
                Ok((Cow::Borrowed(hub), self.store.update(|entries| entries.extend(files)).await?))
            }
            Destination::OtherHub => Ok((Cow::Borrowed(hub), stored)),
            Destination::Unknown(error) => {
                tracing::warn!("keeping the stored CA and proxy, as the new ones fail: {}", error.one_line());
                Ok((Cow::Owned(previous), stored))
            }
        }
    }

    /// Returns once the configured route leads to a hub.
    pub(in crate::registration) async fn await_new_route(&self, identity: &JoinIdentity) {
        for failures in 1.. {
            sleep(RECHECK.after(failures)).await;
            let (Some(hub), Ok(stored)) = (self.hubs.first(), self.store.read().await) else { continue };
            let Some(previous) = self.previous_route(hub, identity, &stored) else { return };
            if !matches!(destination(hub, &previous, identity, &stored).await, Destination::Unknown(_)) {
                return;
            }
        }
    }

    /// The stored route, if it differs and has a valid certificate. Among several hubs, two may share an address.
    fn previous_route(
        &self,
        hub: &HubConfig,
        identity: &JoinIdentity,
        stored: &SecretData,
    ) -> Option<HubConfig> {
        let previous = hub.with_stored_route(stored).filter(|_| self.hubs.len() == 1)?;
        identity.valid_certificate(stored, &previous, Timestamp::now()).map(|_| previous)
    }
}

async fn destination(
    hub: &HubConfig,
    previous: &HubConfig,
    identity: &JoinIdentity,
    stored: &SecretData,
) -> Destination {
    let with_certificate = async |route: &HubConfig| {
        probe(route.certificate_client(&identity.cluster, stored).await?, identity).await
    };
    let Err(error) = with_certificate(hub).await else { return Destination::SameHub };
    // A proxy that inspects TLS lets a token through and no certificate, and so looks like another hub.
    if with_certificate(previous).await.is_ok() {
        return Destination::Unknown(error);
    }
    let with_token = async { probe(hub.bootstrap_client(&identity.cluster).await?, identity).await };
    if let Err(error) = with_token.await {
        return Destination::Unknown(error);
    }
    // The hub may have been down until just now.
    if with_certificate(hub).await.is_ok() { Destination::SameHub } else { Destination::OtherHub }
}

/// Passes if the hub knows the client's credentials, whatever it lets them do.
async fn probe(client: Client, identity: &JoinIdentity) -> Result<()> {
    let clusters = Objects::of::<ManagedCluster>(&client);
    let key = identity.key();
    match timeout(PROBE_TIMEOUT, clusters.get::<PartialObjectMeta>(&key))
        .await
        .context("the hub does not answer")?
    {
        Err(kube::Error::Api(status))
            if status.code == 403 && !status.message.contains("system:anonymous") =>
        {
            Ok(())
        }
        found => Ok(found.map(drop)?),
    }
}
