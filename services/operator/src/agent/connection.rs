//! Checks the agent's credentials against the hub, for the condition `HubConnectionDegraded`.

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
use windrose_controller::{ErrorExt, connect_with, simplify_api_error};
use windrose_install::agent::HUB_SECRET;

use super::{AgentReconciler, broker};
use crate::certificates::is_unexpired;
use crate::kubeconfig::{config_from_secret, secret_value};
use crate::operator::read;

/// Longer than one step of connecting may take, whose error says more.
pub(super) const CHECK_TIMEOUT: Duration = Duration::from_secs(12);
const CLUSTER: &str = "cluster.open-cluster-management.io";

/// The reason and the message for a condition.
type ReasonAndMessage = (&'static str, String);

impl AgentReconciler<'_> {
    pub(super) async fn check_connection(&mut self, credentials: Option<&Secret>) -> Result<()> {
        let Err((hub_reason, hub_message)) = self.check_credentials(credentials).await else {
            let message = match self.agent.uses_broker() {
                true => "The agent holds a certificate for the hub's broker",
                false => "The hub accepts the agent",
            };
            self.installation.set_condition(
                HUB_CONNECTION_DEGRADED,
                false,
                "HubConnectionFunctional",
                message,
            );
            return Ok(());
        };
        let mut bootstrap_state = ("BootstrapSecretMissing", String::new());
        for name in self.agent.bootstrap_secrets() {
            let secret = read::<Secret>(&self.operator.client, self.agent.namespace(), name).await?;
            match self.check_bootstrap(name, secret.as_ref(), credentials).await {
                Err(problem) => bootstrap_state = problem,
                Ok(()) => {
                    bootstrap_state =
                        ("BootstrapSecretFunctional", format!("The Secret {name} may ask to join"));
                    break;
                }
            }
        }
        let reason = format!("{},{hub_reason}", bootstrap_state.0);
        let message = format!("{}. {hub_message}", bootstrap_state.1);
        self.installation.set_condition(HUB_CONNECTION_DEGRADED, true, &reason, message);
        Ok(())
    }

    async fn check_bootstrap(
        &self,
        name: &str,
        secret: Option<&Secret>,
        credentials: Option<&Secret>,
    ) -> Result<(), ReasonAndMessage> {
        let subject = format!("The Secret {}/{name}", self.agent.namespace());
        let secret = secret.ok_or_else(|| ("BootstrapSecretMissing", format!("{subject} is missing")))?;
        if self.agent.uses_broker() {
            let cluster = self.name_to_check(credentials);
            let checked = async {
                broker::check(broker::config_from_secret(secret)?, &cluster, self.host_alias()).await
            };
            let unusable = |error: anyhow::Error| format!("{subject} cannot be used: {}", error.one_line());
            return checked.await.map_err(|error| ("BootstrapSecretError", unusable(error)));
        }
        self.check_access(
            &subject,
            secret,
            &bootstrap_permissions(),
            ["BootstrapSecretError", "BootstrapSecretUnauthorized"],
        )
        .await
    }

    async fn check_credentials(&self, secret: Option<&Secret>) -> Result<(), ReasonAndMessage> {
        let subject = format!("The Secret {}/{HUB_SECRET}", self.agent.namespace());
        let secret = secret.ok_or_else(|| ("HubKubeConfigSecretMissing", format!("{subject} is missing")))?;
        let key = self.agent.connection_key();
        secret_value(secret, key).ok_or_else(|| {
            ("HubKubeConfigMissing", format!("{subject} has no {key} until the hub accepts the cluster"))
        })?;
        let cluster = self
            .cluster_name(secret)
            .ok_or_else(|| ("ClusterNameMissing", format!("{subject} names no cluster")))?;
        // The hub's API server does not trust the broker's client certificates, and may be unreachable from here.
        if self.agent.uses_broker() {
            return match secret_value(secret, "tls.crt")
                .is_some_and(|certificate| is_unexpired(certificate, Timestamp::now()))
            {
                true => Ok(()),
                false => Err(("HubKubeConfigUnauthorized", format!("{subject} holds no valid certificate"))),
            };
        }
        let required = member_permissions(&cluster);
        self.check_access(&subject, secret, &required, ["HubKubeConfigError", "HubKubeConfigUnauthorized"])
            .await
    }

    async fn check_access(
        &self,
        subject: &str,
        secret: &Secret,
        required: &[ResourceAttributes],
        [error_reason, denied_reason]: [&'static str; 2],
    ) -> Result<(), ReasonAndMessage> {
        match async { self.find_denial(config_from_secret(secret).await?, required).await }.await {
            Ok(None) => Ok(()),
            Ok(Some(refusal)) => Err((denied_reason, format!("{subject} {refusal}"))),
            Err(error) => Err((error_reason, format!("{subject} cannot be used: {}", error.one_line()))),
        }
    }

    /// Why the hub denies a client with this configuration one of the `required` permissions, if it does.
    pub(super) async fn find_denial(
        &self,
        config: Config,
        required: &[ResourceAttributes],
    ) -> Result<Option<String>> {
        let reviewed = review_access(with_host_alias(config, self.host_alias())?, required);
        tokio::time::timeout(CHECK_TIMEOUT, reviewed).await.context("the hub does not answer")?
    }

    pub(super) fn host_alias(&self) -> Option<&HostAlias> {
        self.spec.hub_api_server_host_alias.as_ref()
    }

    /// The cluster's name. Until its agent has made one up, any will do.
    pub(super) fn name_to_check(&self, credentials: Option<&Secret>) -> String {
        self.cluster_name(credentials.unwrap_or(&Secret::default())).unwrap_or_else(|| "unnamed".to_owned())
    }
}

pub(super) fn bootstrap_permissions() -> [ResourceAttributes; 2] {
    [
        permission("create", "certificates.k8s.io", "certificatesigningrequests"),
        permission("create", CLUSTER, "managedclusters"),
    ]
}

pub(super) fn member_permissions(cluster: &str) -> [ResourceAttributes; 2] {
    let works = permission("watch", "work.open-cluster-management.io", "manifestworks");
    [
        ResourceAttributes {
            name: Some(cluster.to_owned()),
            ..permission("get", CLUSTER, "managedclusters")
        },
        ResourceAttributes { namespace: Some(cluster.to_owned()), ..works },
    ]
}

fn permission(verb: &str, group: &str, resource: &str) -> ResourceAttributes {
    let [verb, group, resource] = [verb, group, resource].map(|text| Some(text.to_owned()));
    ResourceAttributes { verb, group, resource, ..ResourceAttributes::default() }
}

async fn review_access(config: Config, required: &[ResourceAttributes]) -> Result<Option<String>> {
    let reviews = Api::<SelfSubjectAccessReview>::all(connect_with(config, None)?);
    for attributes in required {
        let spec = SelfSubjectAccessReviewSpec {
            resource_attributes: Some(attributes.clone()),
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
            review => review.map_err(simplify_api_error)?,
        };
        if !review.status.is_some_and(|status| status.allowed) {
            let [verb, resource] =
                [&attributes.verb, &attributes.resource].map(|field| field.as_deref().unwrap_or_default());
            return Ok(Some(format!("may not {verb} {resource} on the hub")));
        }
    }
    Ok(None)
}

/// Applies the host alias by hand: it is in the hosts file of the agent's pods, but not in the operator's.
fn with_host_alias(mut config: Config, alias: Option<&HostAlias>) -> Result<Config> {
    if let Some(HostAlias { hostname, ip }) =
        alias.filter(|alias| config.cluster_url.host() == Some(&alias.hostname))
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
