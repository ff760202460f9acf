//! Keeps the template of each replica set that has a `spec.source` at that source's latest commit.
//!
//! `git` fetches a commit and `render` turns it into an app's objects. `decide` says, with no I/O, whether those may
//! replace the template's, and the `controller` then stores them as a bundle and names that in the template. From there
//! on it is a rollout like any other. `grpc` only writes requests into the replica set, with the caller's permissions.
//!
//! Repositories are untrusted. `address` limits where a fetch may connect, and `process` what a program may use.
//!
//! # Terms
//!
//! - **Delivered**: of a commit, written into the template. An undo may have replaced it since.
//! - **Listing**: a repository's branches and tags at one moment. All replica sets that use the repository share it.

mod address;
mod controller;
mod decide;
mod git;
mod grpc;
mod options;
mod process;
mod render;
mod replica_set;

use futures::future::LocalBoxFuture;
use windrose_grpc_server::ServiceRuntime;
use windrose_proto::v1::source_service_server::SourceServiceServer;

use crate::controller::SourceController;
use crate::grpc::SourceApi;
pub use crate::options::Options;

pub fn run(runtime: ServiceRuntime, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(runtime, options))
}

async fn serve(mut runtime: ServiceRuntime, options: Options) -> anyhow::Result<()> {
    let peers = runtime.join_peers("source")?;
    let controller = SourceController::new(&runtime.client, &runtime.config.default_namespace, options);
    let running = controller.run(&runtime.readiness, &peers);
    let api = SourceServiceServer::new(SourceApi { callers: runtime.callers.clone() });
    runtime.run(api, running).await
}
