//! `windrose cluster`: bringing clusters into the fleet, and taking them out.

mod preview;
mod prune;
mod remove;
mod token;

use anyhow::Result;
use windrose_proto::v1::{self, JoinRequest};

pub(crate) use self::prune::{ORPHAN_COLUMNS, orphan_row};
use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct ClusterCommand {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Print the command with which a cluster asks to join, or list or revoke such tokens
    Token(token::TokenCommand),
    /// Accept a cluster, and approve its agent's request for a certificate
    Accept {
        #[command(flatten)]
        target: ClusterArgs,
        /// The request to approve, if there are several or another agent has had this name
        #[arg(long, value_name = "NAME", default_value = "", hide_default_value = true)]
        request: String,
    },
    /// Cut a cluster's agent and add-ons off. Its workloads keep running, and it soon counts as unreachable
    Deny(ClusterArgs),
    /// Set or remove labels, and say which workloads that removes
    Label {
        #[command(flatten)]
        target: ClusterArgs,
        /// KEY=VALUE sets one, and KEY- removes it
        #[arg(required = true, value_name = "KEY=VALUE|KEY-", value_parser = parse_label)]
        labels: Vec<SetOrRemove<(String, String)>>,
    },
    /// Set or remove taints, and say which workloads that removes
    Taint {
        #[command(flatten)]
        target: ClusterArgs,
        /// The effect is NoSelect, which also removes workloads, or NoSelectIfNew. KEY- removes one
        #[arg(required = true, value_name = "KEY[=VALUE]:EFFECT|KEY-", value_parser = parse_taint)]
        taints: Vec<SetOrRemove<v1::Taint>>,
    },
    /// Remove orphans: works that still run on a cluster although the hub no longer has them
    Prune(prune::Prune),
    /// Take a cluster out of the fleet, with its workloads unless they are to be kept
    Remove(remove::Remove),
}

/// The arguments that the commands about one cluster share.
#[derive(Debug, clap::Args)]
struct ClusterArgs {
    /// The cluster
    name: String,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// One argument of `cluster label` or `cluster taint`: a value to set, or a key to remove.
#[derive(Clone, Debug, PartialEq)]
enum SetOrRemove<T> {
    Set(T),
    Remove(String),
}

impl ClusterCommand {
    pub(crate) async fn run(self) -> Result<()> {
        match self.command {
            Command::Token(command) => command.run().await,
            Command::Prune(command) => command.run().await,
            Command::Remove(command) => command.run().await,
            Command::Accept { target, request } => {
                let (client, name, validate_only) = target.connect().await?;
                let response = client
                    .clusters()
                    .accept_cluster(v1::AcceptClusterRequest { name, request, validate_only })
                    .await;
                match response.map_err(rpc_error)?.into_inner().approved {
                    Some(request) => output::line(format!("approved {}", describe_request(&request)))?,
                    None => output::note("No request for a certificate is open."),
                }
                target.report("accepted")
            }
            Command::Deny(target) => {
                let (client, name, validate_only) = target.connect().await?;
                let response =
                    client.clusters().deny_cluster(v1::DenyClusterRequest { name, validate_only }).await;
                let denied = response.map_err(rpc_error)?.into_inner().denied;
                denied
                    .iter()
                    .try_for_each(|request| output::line(format!("denied {}", describe_request(request))))?;
                target.report("denied")
            }
            Command::Label { target, labels } => target.label(labels).await,
            Command::Taint { target, taints } => target.taint(taints).await,
        }
    }
}

impl ClusterArgs {
    async fn connect(&self) -> Result<(GatewayClient, String, bool)> {
        Ok((self.connection.connect().await?, self.name.clone(), self.dry_run))
    }

    async fn label(&self, edits: Vec<SetOrRemove<(String, String)>>) -> Result<()> {
        let client = self.connection.connect().await?;
        let (set, remove) = split_edits(edits);
        let request = v1::LabelClusterRequest { name: self.name.clone(), set, remove, validate_only: true };
        let label = async |validate_only| {
            let request = v1::LabelClusterRequest { validate_only, ..request.clone() };
            Ok(client.clusters().label_cluster(request).await.map_err(rpc_error)?.into_inner().cluster)
        };
        self.edit(&client, label).await?;
        self.report("labelled")
    }

    async fn taint(&self, edits: Vec<SetOrRemove<v1::Taint>>) -> Result<()> {
        let client = self.connection.connect().await?;
        let (set, remove) = split_edits(edits);
        let request = v1::TaintClusterRequest { name: self.name.clone(), set, remove, validate_only: true };
        let taint = async |validate_only| {
            let request = v1::TaintClusterRequest { validate_only, ..request.clone() };
            Ok(client.clusters().taint_cluster(request).await.map_err(rpc_error)?.into_inner().cluster)
        };
        let cluster = self.edit(&client, taint).await?;
        self.report(&format!("has {}", format_taints(&cluster.taints)))
    }

    /// Calls `send` as a dry run and prints what the edit removes. Then, without `--dry-run`, calls `send` to write.
    async fn edit(
        &self,
        client: &GatewayClient,
        send: impl AsyncFn(bool) -> Result<Option<v1::Cluster>>,
    ) -> Result<v1::Cluster> {
        let changed = send(true).await?.unwrap_or_default();
        preview::print_removals(client, &changed).await;
        Ok(if self.dry_run { changed } else { send(false).await?.unwrap_or_default() })
    }

    fn report(&self, outcome: &str) -> Result<()> {
        output::line(format!(
            "cluster {} {outcome}{}",
            self.name,
            if self.dry_run { " (dry run)" } else { "" }
        ))
    }
}

fn describe_request(
    JoinRequest { name, requester, agent, fingerprint, create_time }: &JoinRequest,
) -> String {
    format!(
        "{name}, asked at {} by {requester} for the agent {agent}, key {fingerprint}",
        create_time.unwrap_or_default()
    )
}

fn format_taints(taints: &[v1::Taint]) -> String {
    let format_taint = |taint: &v1::Taint| {
        format!(
            "{}{}{}:{}",
            taint.key,
            if taint.value.is_empty() { "" } else { "=" },
            taint.value,
            taint.effect
        )
    };
    match taints {
        [] => "no taints".to_owned(),
        _ => format!("the taints {}", taints.iter().map(format_taint).collect::<Vec<_>>().join(", ")),
    }
}

fn split_edits<T, Set: Default + Extend<T>>(edits: Vec<SetOrRemove<T>>) -> (Set, Vec<String>) {
    let mut set = Set::default();
    let mut remove = Vec::new();
    for edit in edits {
        match edit {
            SetOrRemove::Set(item) => set.extend([item]),
            SetOrRemove::Remove(key) => remove.push(key),
        }
    }
    (set, remove)
}

fn parse_label(text: &str) -> Result<SetOrRemove<(String, String)>, &'static str> {
    match (text.split_once('='), text.strip_suffix('-')) {
        (Some((key, value)), _) => Ok(SetOrRemove::Set((key.to_owned(), value.to_owned()))),
        (None, Some(key)) => Ok(SetOrRemove::Remove(key.to_owned())),
        (None, None) => Err("write KEY=VALUE to set a label, or KEY- to remove it"),
    }
}

/// Accepts kubectl's syntax, so `KEY:EFFECT-` removes a taint too.
fn parse_taint(text: &str) -> Result<SetOrRemove<v1::Taint>, &'static str> {
    if let Some(removed) = text.strip_suffix('-') {
        return Ok(SetOrRemove::Remove(removed.split([':', '=']).next().unwrap_or_default().to_owned()));
    }
    let (pair, effect) =
        text.rsplit_once(':').ok_or("write KEY[=VALUE]:EFFECT to set a taint, or KEY- to remove it")?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Ok(SetOrRemove::Set(v1::Taint {
        key: key.to_owned(),
        value: value.to_owned(),
        effect: effect.to_owned(),
    }))
}
