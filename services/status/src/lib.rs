//! Aggregates what the agents report, and answers questions about the fleet from memory.
//!
//! Watches fill the `cache`, which keeps running `counts` for each replica set. `publish` writes their `summary` to
//! the replica set's status. The RPCs in `grpc` are answered by the pure functions in `query`.

mod cache;
mod counts;
mod grpc;
mod notifier;
mod publish;
mod query;
mod spans;
mod summary;
#[cfg(test)]
mod testing;
mod works;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use windrose_controller::Queue;
use windrose_grpc_server::{ServiceRuntime, SharedReads};
use windrose_proto::v1::status_service_server::StatusServiceServer;
use windrose_work_store::WorkStore;

use crate::cache::Cache;
use crate::publish::StatusPublisher;

/// How many summaries are written at once.
const WORKERS: usize = 8;

pub fn run(host: ServiceRuntime) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host))
}

async fn serve(mut host: ServiceRuntime) -> anyhow::Result<()> {
    let (queue, runner) = Queue::new("summaries");
    let peers = host.join_peers("status")?;
    let cache = Arc::new(Mutex::new(Cache::new(queue, Some(peers.clone()))));
    let store = WorkStore::new(&host.client, &host.config.default_namespace);
    let watches = cache::run_watches(&host.client, &host.readiness, &store, &cache);
    let publisher = StatusPublisher::new(&host.client, &cache);
    let runner =
        runner.shared(&peers, || cache.lock().keys()).on_unowned(|key| publisher.track_deadline(key));
    let publishing = runner.run(WORKERS, |key| publisher.publish(key));
    let api = StatusServiceServer::new(grpc::StatusHandler {
        callers: host.callers.clone(),
        cache: cache.clone(),
        client: host.client.clone(),
        store,
        live_reads: SharedReads::default(),
    });
    host.run(api, async {
        tokio::join!(watches, publishing);
    })
    .await
}
