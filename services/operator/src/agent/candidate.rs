//! Tries the settings that `windrose join` proposes, before they replace the agent's.
//!
//! The command cannot do that itself, since its machine may reach other servers than the cluster does.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde_json::json;
use windrose_controller::{ErrorExt, Key, Objects, Preconditions};
use windrose_install::agent::{CANDIDATE_SECRET, CHECK_ANNOTATION, CHECK_MAY_JOIN, CHECK_MEMBER};

use super::AgentReconciler;
use super::broker::{self, BROKER_ENTRY};
use super::connection::{bootstrap_permissions, member_permissions};
use crate::kubeconfig::{config_from_secret, secret_value};
use crate::operator::read;

/// In a candidate, the name that the cluster is to have.
const NAME_ENTRY: &str = "cluster-name";

impl AgentReconciler<'_> {
    /// Annotates a new candidate with what it found.
    pub(super) async fn check_candidate(&self, credentials: Option<&Secret>) -> Result<()> {
        let client = &self.operator.client;
        let candidate = read::<Secret>(client, self.agent.namespace(), CANDIDATE_SECRET).await?;
        let Some(candidate) = candidate.filter(|secret| !secret.annotations().contains_key(CHECK_ANNOTATION))
        else {
            return Ok(());
        };
        let finding = Box::pin(self.try_candidate(&candidate, credentials)).await;
        let finding = finding.map_or_else(|error| error.one_line(), String::from);
        let patch = json!({"metadata": {"annotations": {CHECK_ANNOTATION: finding}}});
        let key = Key::of(&candidate.metadata);
        let written =
            Objects::of::<Secret>(client).merge(&key, Preconditions::of(&candidate.metadata), patch).await;
        written.map(drop).with_context(|| format!("annotating the Secret {key}"))
    }

    async fn try_candidate(&self, candidate: &Secret, credentials: Option<&Secret>) -> Result<&'static str> {
        let given =
            secret_value(candidate, NAME_ENTRY).map(|name| String::from_utf8_lossy(name).into_owned());
        let cluster = given.unwrap_or_else(|| self.name_to_check(credentials));
        if let Some(credentials) = credentials.filter(|secret| secret_value(secret, "tls.crt").is_some()) {
            let Err(error) = self.try_certificate(candidate, credentials, &cluster).await else {
                return Ok(CHECK_MEMBER);
            };
            // The agent would ask to join again, although it is a member as it is.
            if self.try_certificate(credentials, credentials, &cluster).await.is_ok() {
                return Err(error);
            }
        }
        if secret_value(candidate, BROKER_ENTRY).is_some() {
            broker::check(broker::config_from_secret(candidate)?, &cluster, self.host_alias()).await?;
        } else if let Some(denial) =
            self.find_denial(config_from_secret(candidate).await?, &bootstrap_permissions()).await?
        {
            bail!("the join token {denial}");
        }
        Ok(CHECK_MAY_JOIN)
    }

    /// Tries the certificate in `credentials`, with the address, the CA and the proxy in `route`.
    async fn try_certificate(&self, route: &Secret, credentials: &Secret, cluster: &str) -> Result<()> {
        if secret_value(route, BROKER_ENTRY).is_some() {
            let [certificate, key] =
                ["tls.crt", "tls.key"].map(|name| secret_value(credentials, name).unwrap_or_default());
            let config = broker::config_from_secret(route)?.with_identity(certificate, key);
            return broker::check(config, cluster, self.host_alias()).await;
        }
        let auth_info = config_from_secret(credentials).await?.auth_info;
        let mut config = config_from_secret(route).await?;
        config.auth_info = auth_info;
        match self.find_denial(config, &member_permissions(cluster)).await? {
            Some(denial) => bail!("the agent {denial}"),
            None => Ok(()),
        }
    }
}
