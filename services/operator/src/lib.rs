//! Installs a hub for each ClusterManager, or an agent for each Klusterlet.
//!
//! `libs/install` says which objects a spec stands for. A pass of `hub` or `agent` takes them to a
//! `site` in named stages, and the `record` says which stage it stopped in and why. Every pass starts
//! from live reads, so the `watches` only say when one is due.
//!
//! Passes of different installations run at once, in one replica or in several. What only one may have
//! is taken by a `claim`, and what Klusterlets have in common goes with the last of them.

mod agent;
mod certificates;
mod claim;
mod compare;
mod crds;
mod hosted_kubeconfig;
mod grpc;
mod health;
mod hub;
pub mod inventory;
mod kubeconfig;
mod leftovers;
mod storage_migration;
pub mod namespaces;
mod operator;
mod options;
mod owner;
mod ocm;
mod installation;
mod target;
mod spans;
mod untyped;
mod watches;

use futures::future::LocalBoxFuture;
use windrose_controller::{Queue, connect_with};
use windrose_grpc_server::Host;
use windrose_install::operator::Side;
use windrose_proto::v1::operator_service_server::OperatorServiceServer;

pub use crate::crds::is_abandoned;
use crate::operator::{Image, Operator};
pub use crate::options::Options;
pub use crate::ocm::workloads;

/// Installations worked on at once. A hosted one may spend its pass waiting for a cluster that is down.
const WORKERS: usize = 8;

pub fn run(host: Host, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(mut host: Host, options: Options) -> anyhow::Result<()> {
    let api = OperatorServiceServer::new(grpc::Installations { callers: host.callers.clone() });
    let Some(install_kind) = options.installs else { return host.run(api, async {}).await };
    let starting = host.readiness.gate("operator");
    let readiness = host.readiness.clone();
    let client = connect_with(host.config.clone(), Some(host.rate.limit_or_default()))?;
    let image = Image::of(&options)?;
    let peers = host.join(if install_kind == Side::Hub { "hub-operator" } else { "agent-operator" })?;
    host.run(api, async {
        let operator = Operator::start(client, &image, options).await;
        let (queue, runner) = Queue::new("installations");
        let known = watches::Known::default();
        let watches = watches::follow(&operator, install_kind, &readiness, &known, &queue);
        let runner = runner.shared(&peers, || known.lock().keys().cloned().collect());
        starting.open();
        let reconciles = runner.run(WORKERS, async |name: String| match install_kind {
            Side::Hub => Box::pin(hub::reconcile(&operator, &name)).await,
            Side::Agent => Box::pin(agent::reconcile(&operator, &name)).await,
        });
        tokio::join!(watches, reconciles);
    })
    .await
}
