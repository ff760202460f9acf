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
use windrose_controller::{connect_with, simplify_api_error};
use windrose_install::agent::HUB_SECRET;

use super::AgentReconciler;
use crate::certificates::is_unexpired;
use crate::kubeconfig::{config_from_secret, secret_value};
use crate::operator::read;

const ACCESS_REVIEW_TIMEOUT: Duration = Duration::from_secs(10);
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
            match self.check_bootstrap(name, secret.as_ref()).await {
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

    async fn check_bootstrap(&self, name: &str, secret: Option<&Secret>) -> Result<(), ReasonAndMessage> {
        let subject = format!("The Secret {}/{name}", self.agent.namespace());
        let secret = secret.ok_or_else(|| ("BootstrapSecretMissing", format!("{subject} is missing")))?;
        if self.agent.uses_broker() {
            let key = self.agent.connection_key();
            let missing_key = || ("BootstrapSecretError", format!("{subject} has no entry {key}"));
            return secret_value(secret, key).map(drop).ok_or_else(missing_key);
        }
        let required = [
            permission("create", "certificates.k8s.io", "certificatesigningrequests"),
            permission("create", CLUSTER, "managedclusters"),
        ];
        self.check_access(
            &subject,
            secret,
            &required,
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
        let works = permission("watch", "work.open-cluster-management.io", "manifestworks");
        let required = [
            ResourceAttributes {
                name: Some(cluster.clone()),
                ..permission("get", CLUSTER, "managedclusters")
            },
            ResourceAttributes { namespace: Some(cluster), ..works },
        ];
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
        let review_result = tokio::time::timeout(
            ACCESS_REVIEW_TIMEOUT,
            find_denial(secret, self.spec.hub_api_server_host_alias.as_ref(), required),
        );
        match review_result.await.context("the hub does not answer").flatten() {
            Ok(None) => Ok(()),
            Ok(Some(refusal)) => Err((denied_reason, format!("{subject} {refusal}"))),
            Err(error) => Err((error_reason, format!("{subject} cannot be used: {error:#}"))),
        }
    }
}

fn permission(verb: &str, group: &str, resource: &str) -> ResourceAttributes {
    let [verb, group, resource] = [verb, group, resource].map(|text| Some(text.to_owned()));
    ResourceAttributes { verb, group, resource, ..ResourceAttributes::default() }
}

/// Why the hub denies the holder of `secret` one of the `required` permissions, if it does.
async fn find_denial(
    secret: &Secret,
    alias: Option<&HostAlias>,
    required: &[ResourceAttributes],
) -> Result<Option<String>> {
    let config = with_host_alias(config_from_secret(secret).await?, alias)?;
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
