//! Hands a sandbox to a process that outlives the command which started it.
//!
//! The *starter* runs the *owner* with two pipes. The owner reports on its standard output, and gives up if
//! its standard input closes before it is ready, so an interrupted starter leaves nothing running.

use std::io;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::background::run_blocking;
use crate::{Options, Sandbox};

/// One line from the owner to the starter.
#[derive(Serialize, Deserialize)]
enum StartupMessage {
    Step(String),
    Ready(String),
    Failed(String),
}

impl StartupMessage {
    fn send(&self) {
        // If the starter is gone, nobody is left to tell.
        let _ = io::Write::write_all(&mut io::stdout(), format!("{}\n", serde_json::json!(self)).as_bytes());
    }
}

/// Runs `owner`, a command that calls [`run_owner`], and returns its summary once the sandbox is ready.
pub async fn start(mut owner: Command, report: impl Fn(&str)) -> Result<String> {
    // Here, where a download can show its progress.
    Sandbox::find_tools().await?;
    owner.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut owner = owner.spawn().context("cannot start the sandbox in the background")?;
    let mut lines = BufReader::new(
        owner.stdout.take().context("the sandbox's background process has no standard output")?,
    )
    .lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line) {
            Ok(StartupMessage::Step(step)) => report(&step),
            Ok(StartupMessage::Ready(summary)) => return Ok(summary),
            Ok(StartupMessage::Failed(cause)) => {
                owner.wait().await?;
                bail!(cause);
            }
            Err(_) => report(&line),
        }
    }
    bail!("the sandbox ended while it was starting ({})", owner.wait().await?)
}

/// Leaves the terminal's session, starts a sandbox and reports to the starter.
pub async fn run_owner(options: &Options, summary: impl Fn(&Sandbox) -> String) -> Result<Sandbox> {
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    let starter_gone = run_blocking(|| Ok(io::copy(&mut io::stdin(), &mut io::sink())?));
    let started = tokio::select! {
        started = Sandbox::start(options, |step| StartupMessage::Step(step.to_string()).send()) => started,
        _ = starter_gone => bail!("the command that started the sandbox ended first"),
    };
    match &started {
        Ok(sandbox) => StartupMessage::Ready(summary(sandbox)).send(),
        Err(error) => StartupMessage::Failed(format!("{error:#}")).send(),
    }
    started
}
