//! `windrose join`.

mod bootstrap;
mod candidate;
mod stored;

use std::cell::Cell;

use anyhow::{Result, anyhow, ensure};
use windrose_api::cluster::check_cluster_name;
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{Klusterlet, KlusterletSpec, ServerUrl};
use windrose_certs::{BrokerEndpoint, JoinToken, check_server_url};
use windrose_install::agent::BOOTSTRAP_SECRET;
use windrose_install::operator::{InstallKind, klusterlet};

use self::bootstrap::{BROKER_ENTRY, RouteOptions};
use self::stored::{CERTIFICATE_ENTRY, NAME_ENTRY, Progress, StoredAgent};
use crate::install::target::{InstallTarget, TargetOptions, parse_otlp_endpoint, tracing};
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Join {
    /// The join token, from `windrose cluster token`
    #[arg(env = "WINDROSE_JOIN", hide_env_values = true)]
    join_token: String,
    /// This cluster's name on the hub [default: the one it has, or else a UUID]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// The image of the operator and of the agent [default: the one they have, or else this version's]
    #[arg(long)]
    image: Option<String>,
    /// Where the operator and the agent send their spans, by OTLP over gRPC. '' unsets it [default: as before]
    #[arg(long, value_name = "URL", value_parser = parse_otlp_endpoint)]
    otlp_endpoint: Option<String>,
    /// The URL at which the hub and its add-ons reach this cluster's API server. '' unsets it [default: as before]
    #[arg(long, value_name = "URL")]
    external_url: Option<String>,
    /// Store the join token for an agent that is installed some other way, and do no more
    #[arg(long, conflicts_with_all = ["cluster_name", "image", "otlp_endpoint", "external_url"])]
    secret_only: bool,
    #[command(flatten)]
    target: TargetOptions,
    #[command(flatten)]
    route: RouteOptions,
}

impl std::fmt::Debug for Join {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Join").finish_non_exhaustive()
    }
}

impl Join {
    pub(crate) async fn run(self) -> Result<()> {
        let join_token: JoinToken = self.join_token.parse()?;
        if let Some(name) = &self.cluster_name {
            check_cluster_name(name).map_err(|why| anyhow!("--cluster-name {name} {why}"))?;
        }
        if let Some(url) = self.external_url.as_ref().filter(|url| !url.is_empty()) {
            check_server_url(url).map_err(|why| anyhow!("--external-url {why}"))?;
        }
        let broker = self.route.broker(&join_token)?;
        let target = self.target.connect().await?;
        if !self.secret_only {
            target.check_version(InstallKind::Agent)?;
            target.check_no_other_operator(InstallKind::Agent).await?;
        }
        let stored = StoredAgent::read(&target).await?;
        let broker = if self.route.broker.is_some() { broker } else { stored.broker_to_keep(broker) };
        self.check_same_membership(&stored, &join_token, broker.as_ref())?;
        let entries = self.route.entries(&join_token, broker.as_ref(), &stored.bootstrap)?;
        output::line(match &broker {
            Some(broker) => format!("Joining through the broker at {}.", broker.address),
            None => format!("Joining the hub at {}.", join_token.server),
        })?;
        target.apply(&namespace(&stored.namespace, &[])).await?;
        let secret = bootstrap::secret(&stored.namespace, BOOTSTRAP_SECRET, entries.clone());
        if self.secret_only {
            return target.apply(&secret).await;
        }
        let otlp_endpoint = self.otlp_endpoint.as_deref();
        let image = target.start_operator(InstallKind::Agent, self.image.as_deref(), otlp_endpoint).await?;
        let mut outdated = None;
        if stored.has_other_route(&entries) {
            let name = self.cluster_name.clone().map(|name| (NAME_ENTRY.to_owned(), name));
            let proposed = entries.into_iter().chain(name).collect();
            if !candidate::keeps_membership(&target, &stored.namespace, proposed).await? {
                outdated = stored.credentials.get(CERTIFICATE_ENTRY);
            }
        }
        target.apply(&secret).await?;
        let mut wanted = self.klusterlet(stored.klusterlet.as_ref(), image);
        if broker.is_some() {
            wanted.spec.registration_configuration = Some(stored.settings_for_broker(&join_token)?);
        }
        target.apply(&Object::of(&wanted)).await?;
        await_agent(&target, broker.as_ref().map_or(&join_token.server, |broker| &broker.address), outdated)
            .await
    }

    /// The Klusterlet to apply. A flag that is left out keeps its value.
    fn klusterlet(&self, existing: Option<&Klusterlet>, operator_image: String) -> Klusterlet {
        let first =
            || klusterlet(KlusterletSpec { image: Some(operator_image), ..KlusterletSpec::default() });
        let stored = existing.cloned().unwrap_or_else(first).spec;
        let mut wanted = klusterlet(KlusterletSpec {
            image: self.image.clone().or(stored.image),
            cluster_name: self.cluster_name.clone().or(stored.cluster_name),
            tracing: tracing(self.otlp_endpoint.as_deref(), stored.tracing),
            external_server_urls: match self.external_url.as_deref() {
                None => stored.external_server_urls,
                Some("") => Vec::new(),
                Some(url) => vec![ServerUrl { url: url.to_owned(), ca_bundle: None }],
            },
            ..KlusterletSpec::default()
        });
        wanted.spec.deploy_option = stored.deploy_option;
        wanted
    }

    /// Refuses a change of hub, broker or cluster name, after which the agent would evict all that it has applied.
    fn check_same_membership(
        &self,
        stored: &StoredAgent,
        join_token: &JoinToken,
        broker: Option<&BrokerEndpoint>,
    ) -> Result<()> {
        const ADVICE: &str = "run `windrose uninstall agent` first";
        ensure!(
            broker.is_some() || !stored.uses_broker,
            "nothing was changed: this cluster's agent joins through a broker; make the join token with --broker, or \
             give --broker and --broker-ca"
        );
        if !stored.has_joined() {
            return Ok(());
        }
        let servers: Vec<_> =
            bootstrap::clusters_in(&stored.bootstrap).filter_map(|cluster| cluster.server).collect();
        let new_server = join_token.server.trim_end_matches('/');
        ensure!(
            servers.is_empty() || servers.iter().any(|server| server.trim_end_matches('/') == new_server),
            "nothing was changed: this cluster's hub is {}, not {new_server}; {ADVICE}",
            servers.join(", ")
        );
        if let Some(BrokerEndpoint { address, .. }) = broker {
            let is_same = match stored.credentials.get(BROKER_ENTRY) {
                Some(config) => config.split(['"', '\'', ' ', '\n']).any(|word| word == address),
                None => !stored.has_joined_by_api(),
            };
            ensure!(is_same, "nothing was changed: this cluster has not joined through {address}; {ADVICE}");
        }
        if let (Some(name), Some(given)) = (stored.cluster_name(), &self.cluster_name) {
            ensure!(
                name == given,
                "nothing was changed: this cluster is named {name}, not {given}; {ADVICE}"
            );
        }
        Ok(())
    }
}

/// Waits until the agent is a member, or its request to join at `address` can be accepted.
async fn await_agent(target: &InstallTarget, address: &str, outdated: Option<&String>) -> Result<()> {
    let asking_as = Cell::new(None);
    let pending = async || {
        match StoredAgent::read(target).await?.progress(address, outdated) {
            Progress::Waiting(reason) => return Ok(Some(reason)),
            Progress::Asking(name) => asking_as.set(Some(name)),
            Progress::Member => {}
        }
        Ok(None)
    };
    target.wait(pending).await?;
    output::line(match asking_as.take() {
        Some(name) => format!("The agent is asking to join. On the hub, run: windrose cluster accept {name}"),
        None => "The agent runs, and the hub accepts it.".to_owned(),
    })
}
