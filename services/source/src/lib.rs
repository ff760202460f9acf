//! Keeps the template of each replica set that has a `spec.source` at that source's latest version.
//!
//! `fetch` gets a version's files, and `render` or `helm` turns them into an app's objects. `rendering` and `decide` say,
//! with no I/O, whether those differ from the template's and may replace them. The `controller` then stores them as
//! bundles, and names those in the template. From there on it is a rollout like any other. `grpc` only writes requests
//! into the replica set.
//!
//! Repositories are untrusted. `fetch` limits where a connection may go, `folder` what an archive may unpack to, and
//! `process` what a program may use.
//!
//! # Terms
//!
//! - **Version**: a commit, or the digest of a chart or an artifact.
//! - **Delivered**: of a version, written into the template. An undo may have replaced it since.
//! - **Listing**: a repository's versions at one moment. All replica sets that use the repository share it.
//! - **Input**: all that a chart sees of a cluster. A **variant** is the bundle for the clusters that have one input.

mod controller;
mod decide;
mod fetch;
mod folder;
mod grpc;
mod helm;
mod metrics;
mod options;
mod process;
mod push;
mod render;
mod rendering;
mod replica_set;

use futures::future::LocalBoxFuture;
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::source_service_server::SourceServiceServer;

use crate::controller::SourceController;
use crate::grpc::SourceApi;
pub use crate::helm::package as package_chart;
pub use crate::options::Options;

pub fn run(runtime: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime, options))
}

async fn serve(mut runtime: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let peers = runtime.join_peers("source")?;
    let controller = SourceController::new(&runtime.client, &runtime.config.default_namespace, options);
    let running = controller.run(&runtime.readiness, &peers);
    let api = SourceServiceServer::new(SourceApi {
        callers: runtime.callers.clone(),
        client: runtime.client.clone(),
        cache: controller.cache.clone(),
    });
    runtime.run(api, running).await
}
