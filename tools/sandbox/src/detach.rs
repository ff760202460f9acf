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

use crate::background::unblock;
use crate::{Options, Sandbox};

/// One line from the owner to the starter.
#[derive(Serialize, Deserialize)]
enum Report {
    Step(String),
    Ready(String),
    Failed(String),
}

impl Report {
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
    let mut lines = BufReader::new(owner.stdout.take().context("the sandbox's background process has no standard output")?).lines();
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line) {
            Ok(Report::Step(step)) => report(&step),
            Ok(Report::Ready(summary)) => return Ok(summary),
            Ok(Report::Failed(cause)) => {
                owner.wait().await?;
                bail!(cause);
            }
            Err(_) => report(&line),
        }
    }
    bail!("the sandbox ended while it was starting ({})", owner.wait().await?)
}

/// Leaves the terminal's session, starts a sandbox and reports to the starter.
pub async fn own(options: &Options, summary: impl Fn(&Sandbox) -> String) -> Result<Sandbox> {
    rustix::process::setsid().context("cannot leave the terminal's session")?;
    let starter_gone = unblock(|| Ok(io::copy(&mut io::stdin(), &mut io::sink())?));
    let started = tokio::select! {
        started = Sandbox::start(options, |step| Report::Step(step.to_string()).send()) => started,
        _ = starter_gone => bail!("the command that started the sandbox ended first"),
    };
    match &started {
        Ok(sandbox) => Report::Ready(summary(sandbox)).send(),
        Err(error) => Report::Failed(format!("{error:#}")).send(),
    }
    started
}
