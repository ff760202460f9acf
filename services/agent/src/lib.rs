//! Joins a cluster to a hub, applies its works and reports on them.
//!
//! The agent has two components. The registration agent is `registration` and `addons`. The rest is the work agent, in
//! which watches fill three caches: the works (`hub`), their AppliedManifestWorks (`applied_work`), and the applied
//! objects (`cluster`). A change in any cache enqueues one work in `reconcile`, which asks `lifecycle` what is due,
//! `content` what to write and `status` what to report. Those three modules do no I/O.

mod addons;
mod applied_manifests;
mod applied_work;
mod bundles;
mod cluster;
mod content;
mod delivered_work;
mod executor;
mod files;
mod hub;
mod json;
mod kubeconfig;
mod leader;
mod lifecycle;
mod options;
mod reconcile;
mod registration;
mod status;
#[cfg(test)]
mod testing;
mod work;
mod write_through_cache;

use std::path::PathBuf;

use anyhow::{Context, ensure};
use futures::future::LocalBoxFuture;
use kube::Client;
use tokio_util::sync::CancellationToken;
use windrose_api::work::WorkDriver;
use windrose_controller::{Key, connect, connect_with, load_config};
use windrose_telemetry::{Readiness, ReadinessCheck};

use crate::addons::{AddonController, AddonOptions};
use crate::bundles::BundleCache;
use crate::hub::HubConnection;
use crate::leader::LeaderElector;
use crate::options::{Feature, WorkOptions};
use crate::registration::{Membership, Registration, RegistrationOptions, store};

#[derive(Clone, Debug, clap::Args)]
#[group(id = "agent")]
pub struct Options {
    /// Run only this component of the agent
    #[arg(value_enum)]
    half: Option<Component>,
    #[command(flatten)]
    work: WorkOptions,
    #[command(flatten)]
    registration: RegistrationOptions,
    #[command(flatten)]
    addons: AddonOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Component {
    /// Applies works and reports on them
    Work,
    /// Joins the hub, renews the certificate and reports on the cluster
    Registration,
}

impl Options {
    /// Makes the agent refuse to receive its works in plain text.
    pub fn require_tls(&mut self) {
        self.work.requires_tls = true;
    }

    /// The driver by which works arrive, and the path of its configuration file.
    fn work_source(&self) -> anyhow::Result<(WorkDriver, PathBuf)> {
        let by_broker = self.registration.uses_broker();
        let has_both = self.half.is_none();
        let driver = self.work.workload_source_driver.unwrap_or(if by_broker {
            WorkDriver::Grpc
        } else {
            WorkDriver::Kube
        });
        ensure!(
            !(has_both && by_broker && driver == WorkDriver::Kube),
            "--registration-auth=grpc gives no access to the hub's API; use --workload-source-driver=grpc"
        );
        let stored = if driver == WorkDriver::Kube { store::KUBECONFIG } else { store::BROKER_CONFIG };
        let given =
            self.work.workload_source_config.clone().filter(|_| !(has_both && driver == WorkDriver::Kube));
        Ok((driver, given.unwrap_or_else(|| self.registration.hub_kubeconfig_dir.join(stored))))
    }
}

/// Runs the agent until `shutdown`, or until its bootstrap kubeconfig or a file in
/// `--terminate-on-files` changes.
///
/// Stopping waits for nothing: every step is safe to interrupt.
pub fn run(
    options: Options,
    readiness: Readiness,
    shutdown: CancellationToken,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(options, readiness, shutdown))
}

async fn serve(options: Options, readiness: Readiness, shutdown: CancellationToken) -> anyhow::Result<()> {
    let Options { half: component, work: shared, registration, addons } = &options;
    let synced = readiness.add_check("agent");
    shared.validate()?;
    let source = options.work_source()?;
    let watched: Vec<_> =
        shared.terminate_on_files.iter().chain(registration.bootstrap_files()).cloned().collect();
    let changed = files::first_changed(&watched);
    let config = load_config(shared.spoke_kubeconfig.as_deref().or(shared.kubeconfig.as_deref())).await?;
    let cluster = connect_with(config.clone(), shared.cluster_rate_limit())?;
    let host = host_client(shared, &cluster).await?;
    let namespace = shared.election.namespace.as_deref().unwrap_or(host.default_namespace());
    let mode = match component {
        Some(Component::Work) => {
            RunMode::Work(shared.spoke_cluster_name.as_deref().context("give --spoke-cluster-name")?)
        }
        _ => RunMode::Join(Box::new(Registration::new(
            registration,
            shared,
            (cluster.clone(), config),
            &host,
            namespace,
        )?)),
    };
    let lease = Key::new(namespace, lease_name(*component));
    let mut elector = (!shared.election.disable_leader_election)
        .then(|| LeaderElector::new(&host, lease, &shared.election));

    let agent = async {
        let registration = match mode {
            RunMode::Work(name) => return run_work_agent(&options, name, &source, &cluster, &synced).await,
            RunMode::Join(registration) => registration,
        };
        let work_agent = async |member: &Membership| match component {
            None => run_work_agent(&options, &member.identity.cluster, &source, &cluster, &synced).await,
            Some(_) => {
                synced.set_ready();
                std::future::pending().await
            }
        };
        let certificate_seconds = options.registration.certificate_seconds();
        let while_joined = async |member: &Membership| {
            let addons = AddonController {
                options: addons,
                driver: addons.driver(&options.registration),
                member,
                cluster: &cluster,
                host: &host,
                certificate_seconds,
            };
            tokio::select! {
                ended = work_agent(member) => ended,
                () = addons.run(), if shared.is_enabled(Feature::AddonManagement) => Ok(()),
            }
        };
        registration.run(&readiness.add_check("hub-kube-config"), while_joined).await
    };
    let leading = async {
        let Some(elector) = &mut elector else { return agent.await };
        // A standby counts as ready, or a rolling update would wait for it for ever.
        elector.acquire(|| synced.set_ready()).await;
        tokio::select! {
            ended = agent => ended,
            lost = elector.keep_renewing() => Err(lost),
        }
    };
    tokio::select! {
        ended = leading => ended?,
        file = changed => tracing::info!(file = %file.display(), "stopping, as a file has changed"),
        () = shutdown.cancelled() => {}
    }
    if let Some(elector) = elector {
        elector.release().await;
    }
    Ok(())
}

/// Whether this process joins the hub itself.
enum RunMode<'a> {
    /// Only the work agent runs, for the cluster of this name. Another process maintains the credentials.
    Work(&'a str),
    Join(Box<Registration<'a>>),
}

/// Runs the work agent. Returns only if it cannot start.
async fn run_work_agent(
    options: &Options,
    name: &str,
    (driver, config): &(WorkDriver, PathBuf),
    cluster: &Client,
    synced: &ReadinessCheck,
) -> anyhow::Result<()> {
    let connection = HubConnection::new(&options.work, name, *driver, config).await?;
    let bundles = BundleCache::new(options.registration.hub_kubeconfig_dir.join(store::AGENT_KEY));
    reconcile::run(&options.work, name, connection, bundles, cluster.clone(), || synced.set_ready()).await;
    Ok(())
}

/// A client for the cluster that the agent runs on, which need not be the managed cluster.
async fn host_client(options: &WorkOptions, cluster: &Client) -> anyhow::Result<Client> {
    match options.kubeconfig.as_deref() {
        None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() => Ok(cluster.clone()),
        kubeconfig => connect(kubeconfig).await,
    }
}

/// Open Cluster Management's agents use the same Leases, so theirs and ours never work side by side.
fn lease_name(component: Option<Component>) -> &'static str {
    match component {
        Some(Component::Work) => "work-agent-lock",
        Some(Component::Registration) => "registration-agent-lock",
        None => "klusterlet-agent-lock",
    }
}
