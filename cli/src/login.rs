//! `windrose login` and `windrose context`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tonic::Code;
use windrose_api::selector::is_label_value;
use windrose_proto::v1::ListRolloutsRequest;

use crate::client::{ConnectionOptions, GatewayClient, NO_HUB, dial, rpc_error};
use crate::contexts::{Contexts, Credential, HubContext, KubeconfigSource};
use crate::output;

#[derive(Debug, clap::Args)]
#[command(mut_arg("context", |arg| arg.help("The name to save it under. Without it: the current one, or default")))]
#[command(mut_arg("server", |arg| arg.help("The gateway. Without it: the one that the context has already")))]
pub(crate) struct Login {
    /// Act as this service account of the hub. The kubeconfig needs only the permission to request its token
    #[arg(long, value_name = "[NS/]NAME")]
    service_account: Option<String>,
    /// The hub's kubeconfig. Without it: kubectl's default
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context. Without it: the one that is current now
    #[arg(long, value_name = "NAME")]
    kube_context: Option<String>,
    /// The namespace for commands and files that name none. Without it: as before, or default
    #[arg(short, long, value_name = "NS", value_parser = parse_namespace)]
    namespace: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// List the saved contexts
    List,
    /// Make a context the current one
    Use {
        name: String,
        /// Also change its namespace, for commands and files that name none
        #[arg(short, long, value_name = "NS", value_parser = parse_namespace)]
        namespace: Option<String>,
    },
    /// Forget a context
    Delete { name: String },
    /// Print the token that commands would send, for grpcurl and other clients
    Token(ConnectionOptions),
}

impl Login {
    /// Saves nothing unless the hub accepts the token.
    pub(crate) async fn run(self) -> Result<()> {
        let mut saved = Contexts::load()?;
        let name =
            self.connection.context.clone().or(saved.current.take()).unwrap_or_else(|| "default".to_owned());
        let hub = self.hub(&name, saved.contexts.remove(&name)).await?;
        let token = hub.token().await?;
        let client = GatewayClient::new(dial(&hub).await?, &token)?;
        let namespace = hub.namespace.as_deref().unwrap_or("default");
        let request = ListRolloutsRequest { namespace: namespace.into(), page_size: 1, ..Default::default() };
        match client.rollouts().list_rollouts(request).await {
            Err(status) if status.code() == Code::PermissionDenied => {
                output::note(format!(
                    "The hub knows this account, but does not let it list rollouts in {namespace}."
                ));
            }
            response => drop(response.map_err(rpc_error)?),
        }
        let summary = format!("logged in to {} with {}", hub.server, describe_credential(&hub));
        let path = Contexts::edit(|saved| {
            saved.contexts.insert(name.clone(), hub);
            saved.current = Some(name.clone());
            Ok(())
        })?;
        warn_of_override();
        output::line(format!("{summary}; the context {name} is saved in {}", path.display()))
    }

    /// The context to save. What no flag sets is taken from `saved`, if that is for the same server.
    async fn hub(&self, name: &str, saved: Option<HubContext>) -> Result<HubContext> {
        let mut given = ConnectionOptions { context: None, ..self.connection.clone() };
        given.server = given
            .server
            .filter(|server| !server.is_empty())
            .or(saved.as_ref().map(|context| context.server.clone()));
        ensure!(given.server.is_some(), "name the gateway with --server HOST:PORT");
        let mut hub = given.hub()?.context(NO_HUB)?;
        match saved {
            Some(saved) if saved.server == hub.server => {
                hub.ca = hub.ca.or(saved.ca);
                hub.credential = hub.credential.or(saved.credential);
                hub.namespace = saved.namespace;
            }
            Some(saved) if self.connection.context.is_none() => {
                bail!("the context {name} is for {}; name the one to save with --context", saved.server)
            }
            _ => {}
        }
        hub.namespace = self.namespace.clone().or(hub.namespace);
        let file = self.kubeconfig.clone();
        let context = self.kube_context.clone();
        let account = self.service_account.as_deref();
        if hub.credential.is_none() || file.is_some() || context.is_some() || account.is_some() {
            hub.credential =
                Some(Credential::Kubeconfig(KubeconfigSource::new(file, context, account).await?));
        }
        Ok(hub)
    }
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::List => list(&Contexts::load()?),
            Self::Use { name, namespace } => {
                Contexts::edit(|saved| {
                    let hub = saved.get(&name)?.clone();
                    saved
                        .contexts
                        .insert(name.clone(), HubContext { namespace: namespace.or(hub.namespace), ..hub });
                    saved.current = Some(name.clone());
                    Ok(())
                })?;
                warn_of_override();
                output::line(format!("context {name} is current"))
            }
            Self::Delete { name } => {
                Contexts::edit(|saved| {
                    saved.get(&name)?;
                    saved.contexts.remove(&name);
                    saved.current.take_if(|current| *current == name);
                    Ok(())
                })?;
                output::line(format!("context {name} deleted"))
            }
            Self::Token(connection) => output::line(connection.hub()?.context(NO_HUB)?.token().await?),
        }
    }
}

fn list(saved: &Contexts) -> Result<()> {
    if saved.contexts.is_empty() {
        output::note("No contexts found. `windrose login` saves one.");
        return Ok(());
    }
    warn_of_override();
    let rows = saved.contexts.iter().map(|(name, hub)| {
        let mark = if saved.current.as_ref() == Some(name) { "*" } else { "" };
        let namespace = hub.namespace.as_deref().unwrap_or("default").to_owned();
        vec![mark.to_owned(), name.clone(), hub.server.clone(), namespace, describe_credential(hub)]
    });
    output::table(&["CURRENT", "NAME", "SERVER", "NAMESPACE", "CREDENTIAL"], rows)
}

pub(crate) fn parse_namespace(text: &str) -> Result<String, &'static str> {
    let is_allowed =
        |character: char| character.is_ascii_lowercase() || character.is_ascii_digit() || character == '-';
    match !text.is_empty() && is_label_value(text) && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => Err("a namespace is up to 63 lower-case letters, digits and inner dashes"),
    }
}

fn describe_credential(hub: &HubContext) -> String {
    let Some(Credential::Kubeconfig(source)) = &hub.credential else { return "a saved token".to_owned() };
    match &source.service_account {
        Some(account) => format!("the service account {}/{}", account.namespace, account.name),
        None => format!("the token of the kubeconfig's context {}", source.context),
    }
}

fn warn_of_override() {
    if std::env::var_os("WINDROSE_SERVER").is_some_and(|server| !server.is_empty()) {
        output::note("WINDROSE_SERVER is set, so a command uses a context only if it is given --context.");
    }
}
