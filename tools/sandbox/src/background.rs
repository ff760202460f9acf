//! Runs in-process tasks, such as proxies and simulated controllers, each on a thread of its own.
//!
//! Tests share one sandbox, and each has its own runtime. A task spawned on the caller's runtime would end
//! with the test that happened to start it.

use anyhow::{Context, Result};
use tokio::runtime;
use tokio::sync::oneshot;

/// A future that runs on its own thread and runtime. Dropping this cancels the future.
pub(crate) struct BackgroundTask {
    _stop: oneshot::Sender<()>,
}

impl BackgroundTask {
    /// `work` must open its connections itself, so that they belong to its runtime.
    pub(crate) fn spawn(
        name: String,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) -> Result<Self> {
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = std::thread::Builder::new().name(name.clone());
        let run = move || -> Result<()> {
            runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    result = work => result,
                    _ = stopped => Ok(()),
                }
            })
        };
        thread
            .spawn(move || run().inspect_err(|error| tracing::error!("{name} stopped: {error:#}")))
            .context("cannot start a thread")?;
        Ok(Self { _stop: stop })
    }
}

/// Runs blocking work. Unlike `spawn_blocking`, it does not hold up the program's exit after Ctrl-C.
pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().spawn(move || drop(done.send(work()))).context("cannot start a thread")?;
    result.await.context("a worker thread panicked")?
}
