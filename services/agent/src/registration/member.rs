//! What the agent does once it has a certificate: it watches the ManagedCluster, and renews the certificate in time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use kube::Client;
use kube::api::{Api, DynamicObject, PartialObjectMeta, PostParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use windrose_api::cluster::{AgentIdentity, CLUSTER_ACCEPTED, ManagedCluster, agent_user};
use windrose_api::condition::Condition;
use windrose_cloudevents::config::GrpcConfig;
use windrose_controller::{ErrorExt, Objects, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use super::certificate::{AFTER_DENIAL, CsrRefused, sleep_until};
use super::join::is_access_denied;
use super::report::ClusterReporter;
use super::store::{self, CERTIFICATE, KUBECONFIG, SecretData};
use super::{HubConfig, JoinIdentity, RETRY, Registration, bridge, lease};

const ROTATED: &str = "ClusterCertificateRotated";
/// The shortest and longest interval between attempts to read the ManagedCluster, until the agent has permission.
const POLL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));

/// The ManagedCluster, once it has been read and for as long as it exists.
pub(super) type ObservedCluster = Option<Arc<ManagedCluster>>;

/// The agent's connection to the hub that it has joined.
pub(crate) struct Membership {
    pub identity: JoinIdentity,
    pub hub: HubConfig,
    /// Authenticates with the agent's certificate, and picks up each renewal.
    pub client: Client,
    pub(super) cluster: watch::Receiver<ObservedCluster>,
}

impl Membership {
    pub(super) async fn connect(
        registration: &Registration<'_>,
        identity: JoinIdentity,
        hub: &HubConfig,
        cluster: watch::Receiver<ObservedCluster>,
    ) -> anyhow::Result<Self> {
        let client = registration.member_client(&identity.cluster).await?;
        Ok(Self { identity, hub: hub.clone(), client, cluster })
    }

    /// Returns the ManagedCluster as soon as the hub has accepted it.
    pub(crate) async fn accepted(&self) -> Arc<ManagedCluster> {
        self.wait_for(is_accepted).await
    }

    pub(super) async fn wait_for(&self, holds: impl Fn(&ManagedCluster) -> bool) -> Arc<ManagedCluster> {
        let found = self
            .cluster
            .clone()
            .wait_for(|seen| seen.as_deref().is_some_and(&holds))
            .await
            .ok()
            .and_then(|seen| seen.clone());
        match found {
            Some(cluster) => cluster,
            None => std::future::pending().await,
        }
    }
}

pub(super) fn is_accepted(cluster: &ManagedCluster) -> bool {
    cluster.spec.hub_accepts_client
        && cluster.status.as_ref().is_some_and(|status| status.conditions.is_true(CLUSTER_ACCEPTED))
}

pub(super) fn is_denied(cluster: &ManagedCluster) -> bool {
    !cluster.spec.hub_accepts_client
        && cluster.status.as_ref().is_some_and(|status| status.conditions.get(CLUSTER_ACCEPTED).is_some())
}

impl Registration<'_> {
    pub(super) async fn member_client(&self, cluster: &str) -> anyhow::Result<Client> {
        let dir = &self.options.hub_kubeconfig_dir;
        if self.options.uses_broker() {
            return bridge::client(GrpcConfig::load(&self.options.member_grpc_config())?.into(), cluster);
        }
        let config = windrose_controller::load_config(Some(&dir.join(KUBECONFIG))).await?;
        windrose_controller::connect_with(config, self.shared.hub_rate_limit())
    }

    /// Runs the heartbeat, the status reports and certificate renewal. Returns why the agent must join again.
    pub(super) async fn serve(
        &self,
        member: &Membership,
        seen: &watch::Sender<ObservedCluster>,
        public_key: Option<String>,
        is_new: bool,
    ) -> &'static str {
        let reporter = ClusterReporter::new(self, member, public_key);
        let connection_timeout = Duration::from_secs(self.options.hub_connection_timeout_seconds.into());
        let has_choice = self.hubs.len() > 1;
        let follow = async {
            if let Some(why) = self.await_access(member, is_new).await {
                return why;
            }
            let watch = Watch::of::<ManagedCluster>(&member.client)
                .fields(&format!("metadata.name={}", member.identity.cluster));
            let feed = watch.feed(&Readiness::default(), |change| match change {
                WatchEvent::Seen(_, cluster) => drop(seen.send_replace(Some(Arc::new(cluster)))),
                WatchEvent::Gone(_) => {
                    tracing::warn!(
                        "the hub has removed this cluster; to join again, restart with a new join token"
                    );
                    seen.send_replace(None);
                }
                _ => {}
            });
            tokio::join!(feed, reporter.run(), self.add_server_urls(member, is_new));
            "the watch of the ManagedCluster has ended"
        };
        tokio::select! {
            why = follow => why,
            never = self.sync_ca_bundle(member), if self.options.uses_broker() => match never {},
            () = self.rotate_certificate(member, &reporter) => "the agent's certificate has expired",
            () = lease::keep_renewing(member, has_choice.then_some(connection_timeout)) => "the hub is out of reach",
            _ = member.wait_for(is_denied), if has_choice => "the hub has denied the cluster",
        }
    }

    /// Waits until the certificate can read the ManagedCluster. Returns a reason to join again if it never will.
    async fn await_access(&self, member: &Membership, is_new: bool) -> Option<&'static str> {
        let key = member.identity.key();
        let began = Instant::now();
        let exists = async |client: &Client| {
            Objects::of::<ManagedCluster>(client).get::<PartialObjectMeta>(&key).await
        };
        let mut last_logged = String::new();
        loop {
            let error = exists(&member.client).await.err()?;
            if is_access_denied(&error)
                && let Ok(bootstrap) = member.hub.bootstrap_client(&key.name).await
                && let Ok(found) = exists(&bootstrap).await
            {
                // The certificate is dropped only if the bootstrap credentials still work, so that joining again can
                // succeed.
                let is_unknown = matches!(&error, kube::Error::Api(status) if status.code == 401);
                let why = match found {
                    _ if is_unknown => Some("the hub does not know the agent's certificate"),
                    None => Some("the hub has removed the cluster"),
                    // The hub may have yet to record an agent that it has just approved.
                    Some(cluster) if !is_new && self.is_revoked(member, &cluster).await => {
                        Some("the hub has revoked its certificate")
                    }
                    Some(_) => None,
                };
                if why.is_some()
                    && self.store.update(|entries| drop(entries.remove(CERTIFICATE))).await.is_ok()
                {
                    return why;
                }
            }
            let message = if is_access_denied(&error) {
                "waiting for the hub to accept the cluster".to_owned()
            } else {
                format!("cannot reach the hub: {}", error.one_line())
            };
            if message != last_logged {
                tracing::info!("{message}");
                last_logged = message;
            }
            sleep((began.elapsed() / 10).clamp(POLL.0, POLL.1)).await;
        }
    }

    /// Whether the hub gives the cluster's permissions to another agent, or to none.
    async fn is_revoked(&self, member: &Membership, cluster: &PartialObjectMeta) -> bool {
        let Some(AgentIdentity { agent, .. }) = AgentIdentity::of(&cluster.metadata) else { return false };
        let Ok(stored) = self.store.read().await else { return false };
        let own = member.identity.valid_certificate(&stored, &member.hub, Timestamp::now());
        agent.map(|agent| agent_user(&member.identity.cluster, &agent)) != own.map(|own| own.subject.user)
    }

    /// Renews the certificate whenever it is due. Returns only if it expires.
    async fn rotate_certificate(&self, member: &Membership, reporter: &ClusterReporter<'_>) {
        let mut failures = 0;
        let mut stored = loop {
            match self.store.read().await {
                Ok(stored) => break stored,
                Err(_) => sleep(RETRY.limit).await,
            }
        };
        while let Some(certificate) =
            member.identity.valid_certificate(&stored, &member.hub, Timestamp::now())
        {
            if failures == 0 {
                let validity = format!("the certificate is valid until {}", certificate.not_after);
                reporter.set_condition(Condition::new(ROTATED, true, "ClientCertificateUpdated", validity));
            }
            let renewal = async {
                sleep_until(certificate.renew_at()).await;
                member.accepted().await;
                // An earlier try may have failed after it had stored its certificate.
                let mut renewed = self.store.read().await?;
                if renewed.get(CERTIFICATE) == stored.get(CERTIFICATE) {
                    let csr_params = self.csr_params(
                        &member.identity.cluster,
                        certificate.subject.user.clone(),
                        &member.hub,
                    );
                    renewed = csr_params.obtain(&member.client, &self.store, SecretData::new()).await?;
                }
                store::write_files(&renewed, &self.options.hub_kubeconfig_dir).map(|()| renewed)
            };
            let outcome = tokio::select! {
                outcome = renewal => outcome,
                () = sleep_until(certificate.not_after) => return,
            };
            match outcome {
                Ok(renewed) => {
                    stored = renewed;
                    failures = 0;
                    tracing::info!("renewed the certificate");
                    // A signer that is itself about to expire issues certificates that are due at once.
                    sleep(POLL.1).await;
                }
                Err(error) => {
                    failures += 1;
                    tracing::warn!("cannot renew the certificate: {}", error.one_line());
                    reporter.set_condition(Condition::new(
                        ROTATED,
                        false,
                        "ClientCertificateUpdateFailed",
                        error.one_line(),
                    ));
                    sleep(if error.is::<CsrRefused>() { AFTER_DENIAL } else { RETRY }.after(failures)).await;
                }
            }
        }
    }

    /// Adds `--spoke-external-server-urls` to a ManagedCluster that existed before the agent. This happens once, on
    /// joining, so a URL that someone removes is not added back.
    async fn add_server_urls(&self, member: &Membership, is_new: bool) {
        let clusters = Api::<DynamicObject>::all_with(
            member.client.clone(),
            &kube::api::ApiResource::erase::<ManagedCluster>(&()),
        );
        let add = async || {
            let listed = member.accepted().await.spec.managed_cluster_client_configs.clone();
            let missing: Vec<_> = self
                .client_configs()
                .into_iter()
                .filter(|own| listed.iter().all(|config| config.url != own.url))
                .collect();
            if is_new && !missing.is_empty() {
                // The agent may update its cluster, and may not patch it.
                let mut cluster = clusters.get(&member.identity.cluster).await?;
                json_patch::merge(
                    &mut cluster.data,
                    &json!({"spec": {"managedClusterClientConfigs": ([listed, missing].concat())}}),
                );
                clusters.replace(&member.identity.cluster, &PostParams::default(), &cluster).await?;
            }
            kube::Result::<()>::Ok(())
        };
        for failures in 1.. {
            let Err(error) = add().await.context("adding this cluster's URLs to its ManagedCluster") else {
                return;
            };
            tracing::warn!("{}", error.one_line());
            sleep(RETRY.after(failures)).await;
        }
    }
}
