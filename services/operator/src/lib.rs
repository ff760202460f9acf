//! Installs a hub for each ClusterManager, or an agent for each Klusterlet.
//!
//! `libs/install` builds the objects for a spec. The reconcilers in `hub` and `agent` apply them to a `target` cluster
//! in named stages, and `installation` writes to the status which stage stopped and why. Every reconcile starts from
//! live reads, so `watches` only enqueues.
//!
//! Different installations are reconciled concurrently, in one replica or in several. An installation must `claim` what
//! only one may have, and what Klusterlets share is removed with the last of them.

mod agent;
mod certificates;
mod claim;
mod compare;
mod crds;
mod grpc;
mod health;
mod hosted_kubeconfig;
mod hub;
mod installation;
pub mod inventory;
mod kubeconfig;
mod leftovers;
pub mod namespaces;
mod ocm;
mod operator;
mod options;
mod owner;
mod spans;
mod storage_migration;
mod target;
mod untyped;
mod watches;

use futures::future::LocalBoxFuture;
use windrose_controller::{Queue, connect_with};
use windrose_grpc_server::ServiceRuntime;
use windrose_install::operator::InstallKind;
use windrose_proto::v1::operator_service_server::OperatorServiceServer;

pub use crate::crds::is_abandoned;
pub use crate::ocm::observe_workloads;
use crate::operator::{DefaultImage, Operator};
pub use crate::options::Options;

/// Concurrent reconciles. A hosted installation may spend a whole reconcile waiting for a cluster that is down.
const WORKERS: usize = 8;

pub fn run(host: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(mut host: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let api = OperatorServiceServer::new(grpc::OperatorApi { callers: host.callers.clone() });
    let Some(install_kind) = options.installs else { return host.run(api, async {}).await };
    let starting = host.readiness.add_check("operator");
    let readiness = host.readiness.clone();
    let client = connect_with(host.config.clone(), Some(host.rate.limit_or_default()))?;
    let image = DefaultImage::of(&options)?;
    let peers =
        host.join_peers(if install_kind == InstallKind::Hub { "hub-operator" } else { "agent-operator" })?;
    host.run(api, async {
        let operator = Operator::start(client, &image, options).await;
        let (queue, runner) = Queue::new("installations");
        let known = watches::KnownInstallations::default();
        let watches = watches::run(&operator, install_kind, &readiness, &known, &queue);
        let runner = runner.shared(&peers, || known.lock().keys().cloned().collect());
        starting.set_ready();
        let reconciles = runner.run(WORKERS, async |name: String| match install_kind {
            InstallKind::Hub => Box::pin(hub::reconcile(&operator, &name)).await,
            InstallKind::Agent => Box::pin(agent::reconcile(&operator, &name)).await,
        });
        tokio::join!(watches, reconciles);
    })
    .await
}
