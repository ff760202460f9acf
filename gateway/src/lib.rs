//! The single entry point of the gRPC API.
//!
//! The gateway terminates TLS and forwards each call, without decoding it, to a replica of the service that its path
//! names. It authorizes nothing: each service checks the caller's token itself.
//!
//! A call goes through `web`, is admitted by `limits`, buffered by `call`, sent to a `replica` that its `backend`
//! picks, and answered through `relay`. `webhook` makes such a call of the POST that tells of a push.

mod backend;
mod ca_bundle;
mod call;
mod dial;
mod discovery;
mod health;
mod limits;
mod options;
mod relay;
mod replica;
mod router;
#[cfg(test)]
mod tests;
mod web;
mod webhook;

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use windrose_grpc_server::Listener;

use crate::backend::Backends;
use crate::discovery::Discovery;
pub use crate::options::Options;
use crate::router::Router;

type Serving = BoxFuture<'static, anyhow::Result<()>>;

/// Binds the port and returns the future that serves it until `shutdown`.
pub fn start(options: &Options, shutdown: CancellationToken) -> anyhow::Result<Serving> {
    serve(Listener::bind(&options.listen)?, options, shutdown)
}

fn serve(listener: Listener, options: &Options, shutdown: CancellationToken) -> anyhow::Result<Serving> {
    let backends = Arc::new(Backends::new(options)?);
    let discovery = Discovery::new(options, &backends)?;
    let router = Router::new(backends, options.limits, shutdown.clone())?;
    let service = router.into_handler(&options.origins);
    Ok(Box::pin(async move {
        tokio::select! {
            Err(error) = discovery.run() => Err(error),
            served = listener.serve_without_middleware(service, &shutdown) => served,
        }
    }))
}
