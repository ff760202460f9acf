//! Installs a hub for each ClusterManager, or an agent for each Klusterlet.
//!
//! `libs/install` says which objects a spec stands for. A pass of `hub` or `agent` takes them to a
//! `site` in named stages, and the `record` says which stage it stopped in and why. Every pass starts
//! from live reads, so the `watches` only say when one is due.

mod agent;
mod certificates;
mod compare;
mod crds;
mod delegation;
mod grpc;
mod health;
mod hub;
pub mod inventory;
mod kubeconfig;
mod leftovers;
mod migration;
pub mod namespaces;
mod operator;
mod options;
mod owner;
mod predecessors;
mod record;
mod site;
mod spans;
mod watches;

use windrose_controller::Queue;
use windrose_install::operator::Side;
use windrose_proto::v1::operator_service_server::OperatorServiceServer;
use windrose_serve::Host;

pub use crate::crds::is_abandoned;
use crate::operator::Operator;
pub use crate::options::Options;
pub use crate::predecessors::workloads;

/// Installations worked on at once. A hosted one may spend its pass waiting for a cluster that is down.
const WORKERS: usize = 8;

pub async fn run(mut host: Host, options: Options) -> anyhow::Result<()> {
    let api = OperatorServiceServer::new(grpc::Installations { callers: host.callers.clone() });
    let Some(side) = options.installs else { return host.run(api, async {}).await };
    let starting = host.readiness.gate("operator");
    let operator = Operator::new(&host.config, host.rate.limit_or_default(), options).await?;
    let (queue, runner) = Queue::new("installations");
    let known = watches::Known::default();
    let watches = watches::follow(&operator, side, &host.readiness, &known, &queue);
    let peers = host.join(if side == Side::Hub { "hub-operator" } else { "agent-operator" })?;
    // Installations claim namespaces and share CRDs, so one replica has them all.
    let runner = runner
        .shared(&peers, || known.lock().keys().cloned().collect())
        .grouped_by(|_| "installations".into());
    starting.open();
    let reconciles = runner.run(WORKERS, async |name: String| match side {
        Side::Hub => Box::pin(hub::reconcile(&operator, &name)).await,
        Side::Agent => Box::pin(agent::reconcile(&operator, &name)).await,
    });
    host.run(api, async {
        tokio::join!(watches, reconciles);
    })
    .await
}
