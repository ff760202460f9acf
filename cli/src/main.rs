//! The `windrose` binary: every service, the agent, the client and the sandbox.

mod addon;
mod app;
mod apply;
mod ca_file;
mod client;
mod cluster;
mod consent;
mod contexts;
mod crds;
mod delete;
#[cfg(feature = "sandbox")]
mod demo;
mod deploy;
mod describe;
#[cfg(feature = "sandbox")]
mod dev;
mod diff_output;
mod doctor;
mod explain;
mod files;
mod get;
mod help;
mod install;
mod join;
mod kind;
mod login;
mod migrate;
mod output;
mod overview;
mod removal;
mod rollout;
mod scope;
mod serve;
mod source;
mod team;
mod uninstall;
mod version;

use std::process::ExitCode;

use anyhow::Result;
use clap::{FromArgMatches, Parser};
use tokio::runtime::Builder;

/// Runs workloads across fleets of Kubernetes clusters.
#[derive(Debug, Parser)]
#[command(name = "windrose", version)]
enum Command {
    /// Start a small fleet on this machine, and deploy an example to it
    #[cfg(feature = "sandbox")]
    Demo(demo::Demo),
    /// Run ordinary manifests on the clusters that a selector chooses, and follow the rollout
    Deploy(Box<deploy::Deploy>),
    /// Show the fleet at a glance
    Status(overview::Overview),
    /// Name what is broken, and what to do about it
    Doctor(doctor::Doctor),
    /// Create or update the placements, rollouts, works, cluster sets and add-ons in files
    Apply(apply::Apply),
    /// List or watch apps, clusters, placements, rollouts or works
    Get(get::Get),
    /// Show an app, a cluster, a placement, a rollout or a work in detail
    Describe(describe::Describe),
    /// Delete apps, placements, rollouts or works
    Delete(delete::Delete),
    /// Say why clusters are selected or not
    #[command(subcommand)]
    Explain(explain::Command),
    /// Follow, pause, approve or undo a rollout
    #[command(subcommand)]
    Rollout(rollout::Command),
    /// Fetch an app's Git source now, or confirm a commit that waits
    #[command(subcommand)]
    Source(source::Command),
    /// Print the manifests that a rollout gives one cluster
    Render(rollout::Render),
    /// Say what applying files would change on which clusters, and write nothing
    Diff(rollout::Diff),
    /// Create join tokens, and accept, label, taint, prune or remove clusters
    Cluster(cluster::ClusterCommand),
    /// Set teams up, and say what each may touch on the clusters
    #[command(subcommand)]
    Team(team::Command),
    /// Turn add-ons on and off, and inspect them
    #[command(subcommand)]
    Addon(addon::Command),
    /// Check the connection to a hub, and save it as the current context
    Login(login::Login),
    /// List, choose or forget saved contexts
    #[command(subcommand)]
    Context(login::Command),
    /// Start or stop a fleet on this machine
    #[cfg(feature = "sandbox")]
    #[command(subcommand)]
    Dev(dev::Command),
    /// Install or upgrade a hub on the cluster of a kubeconfig
    Install(install::Install),
    /// Install or upgrade an agent on the cluster of a kubeconfig, and have it ask to join a hub
    Join(join::Join),
    /// Take over a hub or an agent that Open Cluster Management's operator has installed
    Migrate(migrate::Migrate),
    /// Remove a hub or an agent from the cluster of a kubeconfig
    Uninstall(uninstall::Uninstall),
    /// Run one of the hub's services
    #[command(subcommand)]
    Serve(Box<serve::ServeCommand>),
    /// Run the agent of a managed cluster
    Agent(Box<serve::AgentCommand>),
    /// Print CustomResourceDefinitions as YAML
    Crds(crds::Crds),
    /// Print the versions of this client and of the hub's services
    Version(version::Version),
    /// Print a script that completes commands in a shell
    Completion(help::Completion),
}

impl Command {
    /// Installs the crypto provider that every TLS connection of the process uses.
    fn install_crypto(&self) -> Result<()> {
        #[allow(
            deprecated,
            reason = "ring lacks only post-quantum key exchange, and builds far faster than aws-lc"
        )]
        let mut provider = rustls::crypto::ring::default_provider();
        // These two dial servers. The other processes' TLS flags are for their listeners alone.
        match self {
            Self::Agent(agent) => agent.tls.restrict(&mut provider)?,
            Self::Serve(command) if let serve::ServeCommand::Broker(broker) = &**command => {
                broker.options.profile.restrict(&mut provider)?;
            }
            _ => {}
        }
        // This fails only if a provider is installed already.
        let _ = provider.install_default();
        Ok(())
    }

    async fn run(self) -> Result<()> {
        self.install_crypto()?;
        match self {
            #[cfg(feature = "sandbox")]
            Self::Demo(command) => command.run().await,
            Self::Deploy(command) => command.run().await,
            Self::Status(command) => command.run().await,
            Self::Doctor(command) => command.run().await,
            Self::Apply(command) => command.run().await,
            Self::Get(command) => command.run().await,
            Self::Describe(command) => command.run().await,
            Self::Delete(command) => command.run().await,
            Self::Explain(command) => command.run().await,
            Self::Rollout(command) => command.run().await,
            Self::Source(command) => command.run().await,
            Self::Render(command) => command.run().await,
            Self::Diff(command) => command.run().await,
            Self::Cluster(command) => command.run().await,
            Self::Team(command) => command.run().await,
            Self::Addon(command) => command.run().await,
            Self::Login(command) => command.run().await,
            Self::Context(command) => command.run().await,
            #[cfg(feature = "sandbox")]
            Self::Dev(command) => dev::run(command).await,
            Self::Install(command) => command.run().await,
            Self::Join(command) => command.run().await,
            Self::Migrate(command) => command.run().await,
            Self::Uninstall(command) => command.run().await,
            Self::Serve(command) => command.run().await,
            Self::Agent(command) => serve::agent(*command).await,
            Self::Crds(command) => command.run(),
            Self::Version(command) => command.run().await,
            Self::Completion(command) => command.run(),
        }
    }
}

fn main() -> ExitCode {
    let command =
        Command::from_arg_matches(&help::command().get_matches()).unwrap_or_else(|error| error.exit());
    // A controller mostly waits, and the gateway sends many calls in one write only if one thread has them
    // all. Further threads would hand work back and forth: a service gets more cores by more replicas.
    let outcome =
        Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let outcome = runtime.block_on(Box::pin(command.run()));
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<diff_output::DifferenceFound>() => {
            diff_output::DifferenceFound::EXIT_CODE.into()
        }
        Err(error) => {
            output::print_error(&error, client::hint_of(&error));
            ExitCode::FAILURE
        }
    }
}
