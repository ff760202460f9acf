//! Ends a group of processes and removes their folder when their owner ends, however it ends.
//!
//! A killed owner runs no code, but the kernel closes its pipes. Two shells wait for that:
//!
//! - The *leader* heads the children's process group. When its pipe from the owner closes, it kills its own
//!   group. It names no pid, so it cannot hit a recycled one.
//! - The *sweeper* stands outside the group. Every child holds its pipe, which therefore closes when the
//!   last of them is gone and nothing writes to the folder any more. Then it removes the folder.

use std::fs::File;
use std::io::{self, PipeWriter};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

const LEADER: &str = "trap '' HUP INT TERM; read -r line; kill -s KILL 0";
const SWEEPER: &str = r#"trap '' HUP INT TERM; read -r line; rm -rf -- "$1""#;

/// Kills the adopted processes and removes their folder when it is dropped, or when this process dies.
pub(crate) struct CleanupGuard {
    // Fields drop in order: the group is killed, the sweeper's pipe closes, the sweeper is awaited.
    leader: Shell,
    alive: PipeWriter,
    _sweeper: Shell,
}

impl CleanupGuard {
    /// Guards `scratch`, an absolute path. A `lock` stays held until the clean-up is complete.
    pub(crate) fn start(scratch: &Path, lock: Option<&File>) -> Result<Self> {
        let (all_gone, alive) = io::pipe()?;
        let lock = lock.map(File::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from);
        let sweeper = Shell::start(SWEEPER, scratch, all_gone.into(), lock)?;
        // Rebound so that, should the leader not start, the pipe closes before the sweeper is awaited.
        let alive = { alive };
        let leader = Shell::start(LEADER, scratch, Stdio::piped(), alive.try_clone()?.into())?;
        Ok(Self { leader, alive, _sweeper: sweeper })
    }

    /// Makes `command` start inside the group. Its standard input is taken for the sweeper's pipe, so drop
    /// `command` before the guard.
    pub(crate) fn adopt(&self, command: &mut Command) -> Result<()> {
        command.process_group(self.leader.0.id().try_into()?).stdin(self.alive.try_clone()?);
        Ok(())
    }
}

/// A shell in a process group of its own, out of reach of the terminal's Ctrl-C.
struct Shell(Child);

impl Shell {
    fn start(script: &str, scratch: &Path, stdin: Stdio, stdout: Stdio) -> Result<Self> {
        Command::new("/bin/sh")
            .args(["-c", script, "windrose-guard"])
            .arg(scratch)
            .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
            .process_group(0)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(Stdio::null())
            .spawn()
            .map(Self)
            .context("cannot start /bin/sh")
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        // Waiting first closes the pipe to the shell's standard input, if we hold it.
        let _ = self.0.wait();
    }
}
