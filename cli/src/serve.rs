//! `windrose serve` and `windrose agent`: the long-running processes.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use windrose_api::HubService;
use windrose_grpc_server::{ServiceOptions, ServiceRuntime, bind};
use windrose_telemetry::{Readiness, Telemetry, admin};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum ServeCommand {
    /// Terminates TLS and routes each call to its service
    Gateway(ProcessOptions<windrose_gateway::Options>),
    /// Chooses the clusters for each Placement
    Placement(ProcessOptions<ServiceOptions>),
    /// Rolls each ManifestWorkReplicaSet out as ManifestWorks
    Fanout {
        #[command(flatten)]
        process: ProcessOptions<ServiceOptions>,
        #[command(flatten)]
        options: windrose_fanout::Options,
    },
    /// Aggregates what the agents report, and answers questions about the fleet
    Status(ProcessOptions<ServiceOptions>),
    /// Installs, configures, renders and upgrades add-ons
    Addon(ProcessOptions<ServiceOptions>),
    /// Joins clusters, watches their heartbeats and keeps cluster sets
    Registration {
        #[command(flatten)]
        process: ProcessOptions<ServiceOptions>,
        #[command(flatten)]
        options: Box<windrose_registration::Options>,
    },
    /// Installs a hub or an agent, or serves the API for that
    Operator {
        #[command(flatten)]
        process: ProcessOptions<ServiceOptions>,
        #[command(flatten)]
        options: windrose_operator::Options,
    },
    /// Serves works and registration to agents that speak CloudEvents
    Broker(ProcessOptions<windrose_broker::Options>),
    /// Fetches and renders the sources of rollouts
    Source {
        #[command(flatten)]
        process: ProcessOptions<ServiceOptions>,
        #[command(flatten)]
        options: windrose_source::Options,
    },
    /// Answers the API server's admission and conversion requests, over HTTPS
    Webhook {
        #[command(flatten)]
        process: ProcessOptions<ServiceOptions>,
        #[command(flatten)]
        options: windrose_webhook::Options,
    },
}

#[derive(Debug, clap::Args)]
#[group(skip)]
pub(crate) struct AgentCommand {
    #[command(flatten)]
    process: ProcessOptions<windrose_agent::Options>,
    #[command(flatten)]
    pub tls: windrose_grpc_server::tls::TlsProfile,
}

/// A process's own options, and those that every process has.
#[derive(Debug, clap::Args)]
pub(crate) struct ProcessOptions<O: clap::Args> {
    #[command(flatten)]
    pub options: O,
    /// Where to serve /healthz, /readyz and /metrics, in plain HTTP
    #[arg(long, value_name = "ADDR")]
    admin_listen: Option<SocketAddr>,
}

impl ServeCommand {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Gateway(process) => {
                process
                    .run(HubService::Gateway.name(), async |options, _, stop| {
                        windrose_gateway::start(&options, stop)?.await
                    })
                    .await
            }
            Self::Placement(process) => {
                process.run_service(HubService::Placement, windrose_placement::run).await
            }
            Self::Fanout { process, options } => {
                process
                    .run_service(HubService::Fanout, async |runtime| {
                        windrose_fanout::run(runtime, options).await
                    })
                    .await
            }
            Self::Status(process) => process.run_service(HubService::Status, windrose_status::run).await,
            Self::Addon(process) => process.run_service(HubService::Addon, windrose_addon::run).await,
            Self::Registration { process, options } => {
                process
                    .run_service(HubService::Registration, async |runtime| {
                        windrose_registration::run(runtime, *options).await
                    })
                    .await
            }
            Self::Operator { process, options } => {
                process
                    .run_service(HubService::Operator, async |runtime| {
                        windrose_operator::run(runtime, options).await
                    })
                    .await
            }
            Self::Broker(process) => process.run(HubService::Broker.name(), windrose_broker::run).await,
            Self::Source { process, options } => {
                process
                    .run_service(HubService::Source, async |runtime| {
                        windrose_source::run(runtime, options).await
                    })
                    .await
            }
            Self::Webhook { process, options } => {
                process
                    .run_service(HubService::Webhook, async |runtime| {
                        windrose_webhook::run(runtime, options).await
                    })
                    .await
            }
        }
    }
}

pub(crate) async fn agent(mut agent: AgentCommand) -> Result<()> {
    if agent.tls.is_set() {
        agent.process.options.require_tls();
    }
    agent.process.run("agent", windrose_agent::run).await
}

impl ProcessOptions<ServiceOptions> {
    async fn run_service(
        self,
        service: HubService,
        serve: impl AsyncFnOnce(ServiceRuntime) -> Result<()>,
    ) -> Result<()> {
        self.run(service.name(), async |options, readiness, shutdown| {
            let starting = readiness.add_check("connection");
            let runtime = ServiceRuntime::new(options, readiness, shutdown).await?;
            // The service adds its own readiness checks before it first awaits, so no probe sees it ready too early.
            starting.set_ready();
            serve(runtime).await
        })
        .await
    }
}

impl<O: clap::Args> ProcessOptions<O> {
    /// Runs `serve` with telemetry and the admin endpoint. SIGINT and SIGTERM ask it to return.
    async fn run(
        self,
        name: &str,
        serve: impl AsyncFnOnce(O, Readiness, CancellationToken) -> Result<()>,
    ) -> Result<()> {
        let telemetry = Telemetry::install(name)?;
        let readiness = Readiness::default();
        let shutdown = CancellationToken::new();
        let outcome = tokio::select! {
            biased;
            Err(error) = cancel_on_signal(&shutdown) => Err(error),
            outcome = serve(self.options, readiness.clone(), shutdown.clone()) => outcome,
            Err(error) = serve_admin(self.admin_listen, readiness) => Err(error),
        };
        telemetry.shutdown().await;
        outcome
    }
}

async fn cancel_on_signal(shutdown: &CancellationToken) -> Result<()> {
    let catch = |kind| signal(kind).context("cannot catch signals");
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut terminate = catch(SignalKind::terminate())?;
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    shutdown.cancel();
    Ok(())
}

async fn serve_admin(address: Option<SocketAddr>, readiness: Readiness) -> Result<()> {
    let Some(address) = address else { return Ok(()) };
    match admin::serve(bind(address)?, readiness).await {}
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::{Command, Subcommand};

    use super::*;

    #[test]
    fn the_subcommands_are_the_services() {
        let serve = ServeCommand::augment_subcommands(Command::new("serve"));
        let subcommands: BTreeSet<_> = serve.get_subcommands().map(Command::get_name).collect();
        assert_eq!(subcommands, HubService::ALL.map(HubService::name).into());
    }
}
