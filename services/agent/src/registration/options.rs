//! The command line of the registration agent. Flags have the names that Open Cluster Management gave them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use windrose_api::cluster::check_cluster_name;
use windrose_certs::JoinToken;
use windrose_controller::parse_period;

use super::HubConfig;
use crate::options::WorkOptions;

/// Renewal needs time to outlast an outage of the hub.
const SHORTEST_CERTIFICATE_SECONDS: u32 = 3600;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Registration")]
pub(crate) struct RegistrationOptions {
    /// A join token from `windrose cluster token`
    #[arg(long, value_name = "JOIN_TOKEN", env = "WINDROSE_JOIN", hide_env_values = true)]
    #[arg(conflicts_with_all = ["bootstrap_kubeconfig", "bootstrap_kubeconfigs"])]
    join: Option<String>,
    /// A kubeconfig of the hub that may ask to join, in place of a join token
    #[arg(long, value_name = "FILE")]
    bootstrap_kubeconfig: Option<PathBuf>,
    /// With the feature gate MultipleHubs, one for each hub, in the order of preference
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    bootstrap_kubeconfigs: Vec<PathBuf>,
    /// With the feature gate MultipleHubs, how long a hub may be out of reach before another is chosen
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = clap::value_parser!(u32).range(1..))]
    pub(super) hub_connection_timeout_seconds: u32,
    /// The Secret, in the agent's namespace, that holds its credentials for the hub
    #[arg(long, value_name = "NAME", default_value = "hub-kubeconfig-secret")]
    pub(super) hub_kubeconfig_secret: String,
    /// Where that Secret is copied to, as files
    #[arg(long, value_name = "DIR", default_value = "/spoke/hub-kubeconfig")]
    pub(crate) hub_kubeconfig_dir: PathBuf,
    /// URLs of this cluster's API server, to be listed in its ManagedCluster
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    pub(super) spoke_external_server_urls: Vec<String>,
    /// For a new ManagedCluster. Only keys under agent.open-cluster-management.io are set
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = annotation)]
    pub(super) cluster_annotations: Vec<(String, String)>,
    /// How many claims are reported beside the reserved ones
    #[arg(long, value_name = "N", default_value_t = 20)]
    pub(super) max_custom_cluster_claims: usize,
    /// Claims whose names end like this count as reserved
    #[arg(long, value_name = "SUFFIX", value_delimiter = ',')]
    pub(super) reserved_cluster_claim_suffixes: Vec<String>,
    /// How often this cluster's API server is probed
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_period)]
    pub(super) cluster_healthcheck_period: Duration,
    /// The lifetime to ask for: at least 3600, or 0 for the signer's default
    #[arg(long, value_name = "N", default_value_t = 0)]
    client_cert_expiration_seconds: u32,
    /// How the agent gets its certificate: csr from the hub's Kubernetes API, or grpc from its broker
    #[arg(long, value_name = "DRIVER", default_value = "csr")]
    registration_auth: String,
    /// With grpc: the broker's address, its CA and a token that may ask to join
    #[arg(long, value_name = "FILE")]
    grpc_bootstrap_config: Option<PathBuf>,
    /// With grpc: the file to use once joined [default: the config.yaml that is stored]
    #[arg(long, value_name = "FILE")]
    grpc_config: Option<PathBuf>,
    /// The mounted file is watched instead.
    #[arg(long = "bootstrap-kubeconfig-secret", hide = true)]
    _bootstrap_secret: Option<String>,
}

impl std::fmt::Debug for RegistrationOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RegistrationOptions").finish_non_exhaustive()
    }
}

impl RegistrationOptions {
    pub(super) fn validate(&self, shared: &WorkOptions) -> anyhow::Result<()> {
        match self.registration_auth.as_str() {
            "csr" | "grpc" | "" => {}
            "awsirsa" => bail!("--registration-auth=awsirsa (AWS IAM) is not supported; use csr or grpc"),
            other => bail!("--registration-auth={other} is not supported; use csr or grpc"),
        }
        if let Some(name) = &shared.spoke_cluster_name {
            check_cluster_name(name).map_err(|why| anyhow!("--spoke-cluster-name {name} {why}"))?;
        }
        ensure!(
            shared.agent_id.iter().all(|id| !id.is_empty() && !id.contains(':')),
            "--agent-id must be text with no colon"
        );
        let seconds = self.client_cert_expiration_seconds;
        ensure!(
            seconds == 0 || seconds >= SHORTEST_CERTIFICATE_SECONDS,
            "--client-cert-expiration-seconds must be 0 or at least {SHORTEST_CERTIFICATE_SECONDS}"
        );
        match self.spoke_external_server_urls.iter().find(|url| !url.starts_with("https://")) {
            Some(url) => bail!("--spoke-external-server-urls has {url}, which does not begin with https://"),
            None => Ok(()),
        }
    }

    pub(crate) fn certificate_seconds(&self) -> Option<i32> {
        Some(i32::try_from(self.client_cert_expiration_seconds).unwrap_or(i32::MAX))
            .filter(|&seconds| seconds > 0)
    }

    /// A change to one of these files ends the agent, so that it is restarted with the new content.
    pub(crate) fn bootstrap_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.bootstrap_kubeconfig.iter().chain(&self.bootstrap_kubeconfigs).chain(&self.grpc_bootstrap_config)
    }

    pub(crate) fn uses_broker(&self) -> bool {
        self.registration_auth == "grpc" || self.join_token_names_broker()
    }

    pub(crate) fn join_token_names_broker(&self) -> bool {
        let join_token = self.join.as_ref().and_then(|text| text.parse::<JoinToken>().ok());
        join_token.is_some_and(|join_token| join_token.broker.is_some())
    }

    pub(super) fn member_grpc_config(&self) -> PathBuf {
        self.grpc_config.clone().unwrap_or_else(|| self.hub_kubeconfig_dir.join(super::store::BROKER_CONFIG))
    }

    pub(super) fn hubs(&self, multiple: bool) -> anyhow::Result<Vec<HubConfig>> {
        let config = self.grpc_bootstrap_config.as_ref().or(self.grpc_config.as_ref());
        let is_by_token = self.join_token_names_broker() && self.grpc_bootstrap_config.is_none();
        if self.uses_broker() && !is_by_token {
            ensure!(!multiple, "the feature gate MultipleHubs cannot be used with --registration-auth=grpc");
            let config = config.context("--registration-auth=grpc needs --grpc-bootstrap-config")?;
            let kubeconfig = self.bootstrap_kubeconfig.as_deref().filter(|file| file.exists());
            return Ok(vec![HubConfig::of_broker(config, kubeconfig, &self.hub_kubeconfig_dir)?]);
        }
        match (&self.join, &self.bootstrap_kubeconfig, &self.bootstrap_kubeconfigs[..]) {
            (_, _, [] | [_]) if multiple => {
                bail!("the feature gate MultipleHubs needs two or more --bootstrap-kubeconfigs")
            }
            (_, _, files) if multiple => files.iter().map(|file| HubConfig::of_file(file)).collect(),
            (_, _, [_, ..]) => bail!("--bootstrap-kubeconfigs needs --feature-gates=MultipleHubs=true"),
            (Some(join_token), ..) => Ok(vec![HubConfig::of_join_token(
                &join_token.parse().context("--join")?,
                &self.hub_kubeconfig_dir,
            )?]),
            (_, Some(file), _) => Ok(vec![HubConfig::of_file(file)?]),
            _ => bail!(
                "give --join with a join token from `windrose cluster token`, or --bootstrap-kubeconfig"
            ),
        }
    }
}

fn annotation(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write it as KEY=VALUE")
}

#[cfg(test)]
mod tests;
