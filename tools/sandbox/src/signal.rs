//! The signals that ask a sandbox's owner to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Catches SIGINT, SIGTERM and SIGHUP from now on. The future ends at the first of them.
pub fn interrupted() -> Result<impl Future<Output = ()>> {
    let catch = |kind| signal(kind).context("cannot catch signals");
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut terminate = catch(SignalKind::terminate())?;
    let mut hangup = catch(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
