//! `windrose join`.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use kube::config::Kubeconfig;
use serde_json::json;
use windrose_api::cluster::check_cluster_name;
use windrose_api::object::{Object, meta, namespace};
use windrose_api::operator::{APPLIED, HUB_CONNECTION_DEGRADED, Klusterlet, KlusterletSpec};
use windrose_certs::JoinToken;
use windrose_install::agent::{AgentInstallation, BOOTSTRAP_SECRET, HUB_SECRET, NAMESPACE};
use windrose_install::operator::{InstallKind, klusterlet};

use crate::install::target::{InstallTarget, TargetOptions, tracing};
use crate::output;

/// The key, in the agent's Secrets, of the configuration of the `grpc` driver.
const BROKER_ENTRY: &str = "config.yaml";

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
    /// Join through the hub's broker at this address, with no access to the hub's Kubernetes API
    #[arg(long, value_name = "HOST:PORT", requires = "broker_ca")]
    broker: Option<String>,
    /// The PEM certificates of the CAs that signed the broker's
    #[arg(long, value_name = "FILE", requires = "broker")]
    broker_ca: Option<PathBuf>,
    /// Store the join token for an agent that is installed some other way, and do no more
    #[arg(long, conflicts_with_all = ["cluster_name", "image", "otlp_endpoint"])]
    secret_only: bool,
    #[command(flatten)]
    target: TargetOptions,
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
        let broker_config = self.broker_config(&join_token)?;
        let target = self.target.connect().await?;
        if !self.secret_only {
            target.check_no_other_operator(InstallKind::Agent).await?;
        }
        let existing = existing_klusterlet(&target).await?;
        let agent = existing.as_ref().map(|stored| AgentInstallation::new("klusterlet", &stored.spec));
        ensure!(
            self.broker.is_some() || !agent.as_ref().is_some_and(AgentInstallation::uses_broker),
            "nothing was changed: this cluster's agent joins through a broker; give --broker and --broker-ca"
        );
        let home = agent.map_or(NAMESPACE, |agent| agent.namespace());
        self.check_same_membership(&target, existing.as_ref(), home, &join_token).await?;
        target.apply(&namespace(home, &[])).await?;
        target.apply(&bootstrap_secret(home, &join_token, broker_config)).await?;
        if self.secret_only {
            return Ok(());
        }
        let otlp_endpoint = self.otlp_endpoint.as_deref();
        let image = target.start_operator(InstallKind::Agent, self.image.as_deref(), otlp_endpoint).await?;
        let mut wanted = klusterlet(KlusterletSpec {
            image: Some(image),
            cluster_name: self.cluster_name.clone(),
            tracing: tracing(otlp_endpoint, existing.as_ref().and_then(|stored| stored.spec.tracing.clone())),
            ..KlusterletSpec::default()
        });
        if self.broker.is_some() {
            // Send the existing registration settings too, or their defaults would replace them.
            let mut settings =
                json!(existing.as_ref().and_then(|stored| stored.spec.registration_configuration.as_ref()));
            settings["registrationDriver"] = json!({"authType": "grpc"});
            wanted.spec.registration_configuration = serde_json::from_value(settings)?;
        }
        if let Some(Klusterlet { spec, .. }) = existing {
            wanted.spec.image = self.image.or(spec.image);
            wanted.spec.deploy_option = spec.deploy_option;
            wanted.spec.cluster_name = self.cluster_name.clone().or(spec.cluster_name);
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

    /// The file with which the agent first reaches the broker.
    fn broker_config(&self, join_token: &JoinToken) -> Result<Option<String>> {
        let (Some(url), Some(file)) = (&self.broker, &self.broker_ca) else { return Ok(None) };
        let has_port =
            url.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        ensure!(has_port && !url.contains(['/', '@']), "--broker {url} must be written as HOST:PORT");
        let ca = std::fs::read(file).with_context(|| format!("reading {}", file.display()))?;
        let ca = windrose_document::decode(&ca).with_context(|| format!("reading {}", file.display()))?;
        ensure!(
            ca.contains("BEGIN CERTIFICATE") && !ca.contains("PRIVATE KEY"),
            "--broker-ca {} must hold PEM certificates, and no key",
            file.display()
        );
        let config = json!({"url": url, "caData": BASE64_STANDARD.encode(&*ca), "token": join_token.token});
        Ok(Some(config.to_string()))
    }

    /// Refuses a change of hub, broker or cluster name, after which the agent would evict all that it has applied.
    async fn check_same_membership(
        &self,
        target: &InstallTarget,
        existing: Option<&Klusterlet>,
        home: &str,
        join_token: &JoinToken,
    ) -> Result<()> {
        const ADVICE: &str = "run `windrose uninstall agent` first";
        let bootstrap = secret_entry(target, home, BOOTSTRAP_SECRET, "kubeconfig").await?;
        let clusters =
            bootstrap.and_then(|yaml| Kubeconfig::from_yaml(&yaml).ok()).unwrap_or_default().clusters;
        let servers: Vec<_> = clusters.into_iter().filter_map(|named| named.cluster?.server).collect();
        let new_server = join_token.server.trim_end_matches('/');
        ensure!(
            servers.is_empty() || servers.iter().any(|server| server.trim_end_matches('/') == new_server),
            "nothing was changed: this cluster's hub is {}, not {new_server}; {ADVICE}",
            servers.join(", ")
        );
        if let Some(broker) = &self.broker {
            let joined = secret_entry(target, home, HUB_SECRET, BROKER_ENTRY).await?;
            let is_same = match joined {
                Some(config) => config.split(['"', '\'', ' ', '\n']).any(|word| word == broker),
                None => secret_entry(target, home, HUB_SECRET, "tls.crt").await?.is_none(),
            };
            ensure!(is_same, "nothing was changed: this cluster has not joined through {broker}; {ADVICE}");
        }
        let name = match existing.and_then(|klusterlet| klusterlet.spec.cluster_name.clone()) {
            Some(name) => Some(name),
            None => secret_entry(target, home, HUB_SECRET, "cluster-name").await?,
        };
        if let (Some(name), Some(given)) = (name.filter(|name| !name.is_empty()), &self.cluster_name) {
            ensure!(
                name == *given,
                "nothing was changed: this cluster is named {name}, not {given}; {ADVICE}"
            );
        }
        Ok(())
    }
}

async fn existing_klusterlet(target: &InstallTarget) -> Result<Option<Klusterlet>> {
    match target.get::<CustomResourceDefinition>("", &InstallKind::Agent.crd().name_any()).await? {
        Some(_) => target.get("", &klusterlet(KlusterletSpec::default()).name_any()).await,
        None => Ok(None),
    }
}

/// One entry of a Secret, as text.
async fn secret_entry(
    target: &InstallTarget,
    namespace: &str,
    name: &str,
    key: &str,
) -> Result<Option<String>> {
    let secret = target.get::<Secret>(namespace, name).await?;
    Ok(secret.and_then(|secret| String::from_utf8(secret.data?.remove(key)?.0).ok()))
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

/// Behind a broker, the kubeconfig only tells add-ons where the hub is.
fn bootstrap_secret(namespace: &str, join_token: &JoinToken, broker_config: Option<String>) -> Object {
    let JoinToken { server, ca, token } = join_token;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{
            "name": "hub",
            "cluster": {"server": server, "certificate-authority-data": BASE64_STANDARD.encode(ca)},
        }],
        "users": [{"name": "bootstrap", "user": {"token": token}}],
        "contexts": [{"name": "bootstrap", "context": {"cluster": "hub", "user": "bootstrap"}}],
        "current-context": "bootstrap",
    });
    let entries = [("kubeconfig", Some(kubeconfig.to_string())), (BROKER_ENTRY, broker_config)];
    let data = entries.into_iter().filter_map(|(key, text)| Some((key.to_owned(), ByteString(text?.into()))));
    let data = Some(data.collect());
    Object::of(&Secret { metadata: meta(namespace, BOOTSTRAP_SECRET), data, ..Secret::default() })
}
