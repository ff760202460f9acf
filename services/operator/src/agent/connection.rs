//! Tries the agent's credentials on the hub.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::api::core::v1::Secret;
use kube::api::PostParams;
use kube::{Api, Config};
use windrose_api::operator::{HUB_CONNECTION_DEGRADED, HostAlias};
use windrose_controller::{connect_with, plain};
use windrose_install::agent::HUB_SECRET;

use super::Pass;
use crate::certificates::is_unexpired;
use crate::kubeconfig::{config_in, entry};
use crate::operator::read;

const DEADLINE: Duration = Duration::from_secs(10);
const CLUSTER: &str = "cluster.open-cluster-management.io";

/// A reason, and a message.
type Finding = (&'static str, String);

impl Pass<'_> {
    pub(super) async fn check_connection(&mut self, credentials: Option<&Secret>) -> Result<()> {
        let Err((hub, hub_message)) = self.check_credentials(credentials).await else {
            let message = match self.agent.uses_broker() {
                true => "The agent holds a certificate for the hub's broker",
                false => "The hub accepts the agent",
            };
            self.record.say(HUB_CONNECTION_DEGRADED, false, "HubConnectionFunctional", message);
            return Ok(());
        };
        let mut finding = ("BootstrapSecretMissing", String::new());
        for name in self.agent.bootstrap_secrets() {
            let secret = read::<Secret>(&self.operator.client, self.agent.namespace(), name).await?;
            match self.check_bootstrap(name, secret.as_ref()).await {
                Err(fault) => finding = fault,
                Ok(()) => {
                    finding = ("BootstrapSecretFunctional", format!("The Secret {name} may ask to join"));
                    break;
                }
            }
        }
        let reason = format!("{},{hub}", finding.0);
        let message = format!("{}. {hub_message}", finding.1);
        self.record.say(HUB_CONNECTION_DEGRADED, true, &reason, message);
        Ok(())
    }

    async fn check_bootstrap(&self, name: &str, secret: Option<&Secret>) -> Result<(), Finding> {
        let about = format!("The Secret {}/{name}", self.agent.namespace());
        let secret = secret.ok_or_else(|| ("BootstrapSecretMissing", format!("{about} is missing")))?;
        if self.agent.uses_broker() {
            let key = self.agent.connection_entry();
            let lacks = || ("BootstrapSecretError", format!("{about} has no entry {key}"));
            return entry(secret, key).map(drop).ok_or_else(lacks);
        }
        let needs = [
            need("create", "certificates.k8s.io", "certificatesigningrequests"),
            need("create", CLUSTER, "managedclusters"),
        ];
        self.review(&about, secret, &needs, ["BootstrapSecretError", "BootstrapSecretUnauthorized"]).await
    }

    async fn check_credentials(&self, secret: Option<&Secret>) -> Result<(), Finding> {
        let about = format!("The Secret {}/{HUB_SECRET}", self.agent.namespace());
        let secret = secret.ok_or_else(|| ("HubKubeConfigSecretMissing", format!("{about} is missing")))?;
        let key = self.agent.connection_entry();
        entry(secret, key).ok_or_else(|| {
            ("HubKubeConfigMissing", format!("{about} has no {key} until the hub accepts the cluster"))
        })?;
        let cluster = self
            .cluster_name(secret)
            .ok_or_else(|| ("ClusterNameMissing", format!("{about} names no cluster")))?;
        // The API server does not know the broker's certificates, and may be out of this cluster's reach.
        if self.agent.uses_broker() {
            return match entry(secret, "tls.crt").is_some_and(|it| is_unexpired(it, Timestamp::now())) {
                true => Ok(()),
                false => Err(("HubKubeConfigUnauthorized", format!("{about} holds no valid certificate"))),
            };
        }
        let works = need("watch", "work.open-cluster-management.io", "manifestworks");
        let needs = [
            ResourceAttributes { name: Some(cluster.clone()), ..need("get", CLUSTER, "managedclusters") },
            ResourceAttributes { namespace: Some(cluster), ..works },
        ];
        self.review(&about, secret, &needs, ["HubKubeConfigError", "HubKubeConfigUnauthorized"]).await
    }

    async fn review(
        &self,
        about: &str,
        secret: &Secret,
        needs: &[ResourceAttributes],
        [failed, refused]: [&'static str; 2],
    ) -> Result<(), Finding> {
        let asking = tokio::time::timeout(
            DEADLINE,
            refusal(secret, self.spec.hub_api_server_host_alias.as_ref(), needs),
        );
        match asking.await.context("the hub does not answer").flatten() {
            Ok(None) => Ok(()),
            Ok(Some(refusal)) => Err((refused, format!("{about} {refusal}"))),
            Err(error) => Err((failed, format!("{about} cannot be used: {error:#}"))),
        }
    }
}

fn need(verb: &str, group: &str, resource: &str) -> ResourceAttributes {
    let [verb, group, resource] = [verb, group, resource].map(|it| Some(it.to_owned()));
    ResourceAttributes { verb, group, resource, ..ResourceAttributes::default() }
}

/// What the hub refuses the holder of `secret`, if anything.
async fn refusal(
    secret: &Secret,
    alias: Option<&HostAlias>,
    needs: &[ResourceAttributes],
) -> Result<Option<String>> {
    let config = resolved(config_in(secret).await?, alias)?;
    let reviews = Api::<SelfSubjectAccessReview>::all(connect_with(config, None)?);
    for need in needs {
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(need.clone()),
            non_resource_attributes: None,
        };
        let review = match reviews
            .create(&PostParams::default(), &SelfSubjectAccessReview { spec, ..Default::default() })
            .await
        {
            Err(kube::Error::Api(status)) if status.code == 401 => {
                return Ok(Some(
                    "holds credentials that have expired, or that the hub does not know".to_owned(),
                ));
            }
            review => review.map_err(plain)?,
        };
        if !review.status.is_some_and(|it| it.allowed) {
            let [verb, resource] = [&need.verb, &need.resource].map(|it| it.as_deref().unwrap_or_default());
            return Ok(Some(format!("may not {verb} {resource} on the hub")));
        }
    }
    Ok(None)
}

/// The alias is in the hosts file of the agent's pods, and not in the operator's.
fn resolved(mut config: Config, alias: Option<&HostAlias>) -> Result<Config> {
    if let Some(HostAlias { hostname, ip }) =
        alias.filter(|it| config.cluster_url.host() == Some(&it.hostname))
    {
        let host = if ip.contains(':') { format!("[{ip}]") } else { ip.clone() };
        config.cluster_url = config
            .cluster_url
            .to_string()
            .replacen(&format!("//{hostname}"), &format!("//{host}"), 1)
            .parse()?;
        config.tls_server_name.get_or_insert_with(|| hostname.clone());
    }
    Ok(config)
}
