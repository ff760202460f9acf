//! `windrose join`.

mod bootstrap;

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use serde_json::json;
use windrose_api::cluster::check_cluster_name;
use windrose_api::object::{Object, namespace};
use windrose_api::operator::{
    APPLIED, AgentRegistrationConfiguration, HUB_CONNECTION_DEGRADED, Klusterlet, KlusterletSpec, ServerUrl,
};
use windrose_certs::{BrokerEndpoint, JoinToken};
use windrose_install::agent::{AgentInstallation, BOOTSTRAP_SECRET, HUB_SECRET, NAMESPACE};
use windrose_install::operator::{InstallKind, klusterlet};

use self::bootstrap::{BROKER_ENTRY, Entries, RouteOptions};
use crate::install::target::{InstallTarget, TargetOptions, tracing};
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
    #[arg(long, value_name = "URL")]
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

/// What a cluster has stored of an earlier `join`.
struct StoredAgent {
    klusterlet: Option<Klusterlet>,
    namespace: String,
    uses_broker: bool,
    bootstrap: Entries,
    credentials: Entries,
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
        ensure!(
            self.external_url.iter().all(|url| url.is_empty() || url.starts_with("https://")),
            "--external-url must begin with https://"
        );
        let broker = self.route.broker(&join_token)?;
        let target = self.target.connect().await?;
        if !self.secret_only {
            target.check_version(InstallKind::Agent)?;
            target.check_no_other_operator(InstallKind::Agent).await?;
        }
        let stored = StoredAgent::read(&target).await?;
        // A newer join token does not move a member to the broker.
        let broker = broker.filter(|_| self.route.broker.is_some() || !stored.has_joined_by_api());
        self.check_same_membership(&stored, &join_token, broker.as_ref())?;
        let entries = self.route.entries(&join_token, broker.as_ref(), &stored.bootstrap)?;
        output::line(match &broker {
            Some(broker) => format!("Joining through the broker at {}.", broker.address),
            None => format!("Joining the hub at {}.", join_token.server),
        })?;
        target.apply(&namespace(&stored.namespace, &[])).await?;
        target.apply(&bootstrap::secret(&stored.namespace, entries)).await?;
        if self.secret_only {
            return Ok(());
        }
        let otlp_endpoint = self.otlp_endpoint.as_deref();
        let image = target.start_operator(InstallKind::Agent, self.image.as_deref(), otlp_endpoint).await?;
        let mut wanted = self.klusterlet(stored.klusterlet.as_ref(), image);
        if broker.is_some() {
            wanted.spec.registration_configuration = Some(stored.settings_for_broker(&join_token)?);
        }
        target.apply(&Object::of(&wanted)).await?;
        let live = async || {
            target.get::<Klusterlet>("", &wanted.name_any()).await?.context("the Klusterlet was deleted")
        };
        target.wait(async || Ok(wait_reason(&live().await?))).await?;
        if live().await?.status.unwrap_or_default().conditions.is_true(HUB_CONNECTION_DEGRADED) {
            let name = self.cluster_name.as_deref().unwrap_or("NAME");
            output::line(format!(
                "The agent is asking to join. On the hub, run: windrose cluster accept {name}"
            ))
        } else {
            output::line("The agent runs, and the hub accepts it.")
        }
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
        let named = stored.klusterlet.as_ref().and_then(|klusterlet| klusterlet.spec.cluster_name.as_ref());
        let name = named.or(stored.credentials.get("cluster-name")).filter(|name| !name.is_empty());
        if let (Some(name), Some(given)) = (name, &self.cluster_name) {
            ensure!(
                name == given,
                "nothing was changed: this cluster is named {name}, not {given}; {ADVICE}"
            );
        }
        Ok(())
    }
}

impl StoredAgent {
    async fn read(target: &InstallTarget) -> Result<Self> {
        let crd = target.get::<CustomResourceDefinition>("", &InstallKind::Agent.crd().name_any()).await?;
        let klusterlet: Option<Klusterlet> = match crd {
            Some(_) => target.get("", &klusterlet(KlusterletSpec::default()).name_any()).await?,
            None => None,
        };
        let agent = klusterlet.as_ref().map(|stored| AgentInstallation::new("klusterlet", &stored.spec));
        let uses_broker = agent.as_ref().is_some_and(AgentInstallation::uses_broker);
        let namespace = agent.map_or(NAMESPACE, |agent| agent.namespace()).to_owned();
        let bootstrap = secret_entries(target, &namespace, BOOTSTRAP_SECRET).await?;
        let credentials = secret_entries(target, &namespace, HUB_SECRET).await?;
        Ok(Self { klusterlet, namespace, uses_broker, bootstrap, credentials })
    }

    fn has_joined_by_api(&self) -> bool {
        self.credentials.contains_key("tls.crt") && !self.credentials.contains_key(BROKER_ENTRY)
    }

    /// The existing registration settings are sent too, or their defaults would replace them.
    fn settings_for_broker(&self, join_token: &JoinToken) -> Result<AgentRegistrationConfiguration> {
        let mut settings = json!(
            self.klusterlet.as_ref().and_then(|stored| stored.spec.registration_configuration.as_ref())
        );
        settings["registrationDriver"] = json!({"authType": "grpc"});
        // The hub may sign no client certificates, and its add-ons then need tokens.
        if join_token.broker.is_some() && !self.uses_broker {
            let addon_driver = &mut settings["addOnKubeClientRegistrationDriver"]["authType"];
            if addon_driver.is_null() {
                *addon_driver = json!("token");
            }
        }
        Ok(serde_json::from_value(settings)?)
    }
}

/// Empty if there is no such Secret.
async fn secret_entries(target: &InstallTarget, namespace: &str, name: &str) -> Result<Entries> {
    let data =
        target.get::<Secret>(namespace, name).await?.and_then(|secret| secret.data).unwrap_or_default();
    Ok(data.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value.0).into_owned())).collect())
}

/// Why the agent cannot ask the hub to join yet. `None` once it can.
fn wait_reason(klusterlet: &Klusterlet) -> Option<String> {
    let conditions = klusterlet.status.clone().unwrap_or_default().conditions;
    [APPLIED, "RegistrationDesiredDegraded", HUB_CONNECTION_DEGRADED].into_iter().find_map(|name| {
        let Some(condition) = conditions.current(name, klusterlet.metadata.generation.unwrap_or_default())
        else {
            return Some("The operator has not reported on this generation yet".to_owned());
        };
        let is_good = condition.is_true() == (name == APPLIED)
            || condition.reason.starts_with("BootstrapSecretFunctional");
        (!is_good).then(|| condition.message.clone())
    })
}
