//! Runs a program on untrusted input, within limits on its time, its memory, its files and its output.

#[cfg(target_os = "linux")]
mod confine;

use std::ffi::OsStr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

/// Leaves room for what a program prints around the files of an app.
const MAX_OUTPUT_BYTES: usize = windrose_app_files::MAX_APP_BYTES + (4 << 20);
const MAX_MESSAGE_BYTES: usize = 1000;
const MAX_STDERR_BYTES: usize = 64 << 10;

/// A program that has an empty environment, until [`Program::command`] is given some.
pub(crate) struct Program {
    pub command: Command,
    /// What errors call it.
    name: &'static str,
    timeout: Duration,
}

/// Why a program has not succeeded.
#[derive(Debug)]
pub(crate) struct ProgramFailure {
    /// `None` unless it has exited by itself.
    pub code: Option<i32>,
    pub message: String,
}

/// Kills a program that was given up on, along with the programs that it has started.
struct ProcessGroup(Option<Pid>);

impl Program {
    pub(crate) fn new(name: &'static str, program: impl AsRef<OsStr>, timeout: Duration) -> Self {
        let mut command = Command::new(program);
        command.env_clear().process_group(0).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Self { command, name, timeout }
    }

    /// Returns its standard output.
    pub(crate) async fn run(mut self, input: &[u8]) -> Result<Vec<u8>, ProgramFailure> {
        let child = self.command.spawn().map_err(|error| self.failure(&format!("cannot be run: {error}")))?;
        self.wait(child, input).await
    }

    /// Like [`Self::run`], for a program that can open no socket, run no other program and read only this folder.
    #[cfg(target_os = "linux")]
    pub(crate) async fn run_confined(
        mut self,
        folder: &Path,
        input: &[u8],
    ) -> Result<Vec<u8>, ProgramFailure> {
        // Go would start a thread for each of the node's cores, and print every stack once it runs out of memory.
        self.command.envs([("GOMAXPROCS", "2"), ("GOTRACEBACK", "none")]);
        let child = confine::spawn(&mut self.command, folder);
        let child = child.map_err(|error| self.failure(&format!("cannot be run: {error:#}")))?;
        self.wait(child, input).await
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) async fn run_confined(self, _: &Path, _: &[u8]) -> Result<Vec<u8>, ProgramFailure> {
        Err(self.failure("can be confined only on Linux"))
    }

    async fn wait(&self, mut child: Child, input: &[u8]) -> Result<Vec<u8>, ProgramFailure> {
        let mut group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
        #[cfg(target_os = "linux")]
        confine::limit_resources(&child);
        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let write = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why when it exits.
                let _ = stdin.write_all(input).await;
            }
            Ok(())
        };
        let finish = async {
            let ((), output, errors) =
                tokio::try_join!(write, read(stdout, MAX_OUTPUT_BYTES), read(stderr, MAX_STDERR_BYTES))?;
            Ok((child.wait().await.map_err(|error| error.to_string())?, output, errors))
        };
        let finished = tokio::time::timeout(self.timeout, finish).await;
        let finished =
            finished.unwrap_or_else(|_| Err(format!("takes longer than {} s", self.timeout.as_secs())));
        let (status, output, errors) = finished.map_err(|problem| self.failure(&problem))?;
        // Its id may be another process's by now.
        group.0 = None;
        match (status.success(), summary(&errors)) {
            (true, _) => Ok(output),
            (false, Some(message))
                if message.contains("fatal error") && message.contains("out of memory") =>
            {
                Err(self.failure("needs more than 1 GiB of memory"))
            }
            (false, None) => Err(ProgramFailure {
                code: status.code(),
                ..self.failure(&format!("has ended with {status}"))
            }),
            (false, Some(message)) => {
                Err(ProgramFailure { code: status.code(), message: format!("{}: {message}", self.name) })
            }
        }
    }

    fn failure(&self, problem: &str) -> ProgramFailure {
        ProgramFailure { code: None, message: format!("{} {problem}", self.name) }
    }
}

impl From<ProgramFailure> for String {
    fn from(failure: ProgramFailure) -> Self {
        failure.message
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            // This fails only if all of them have ended.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

async fn read(pipe: Option<impl AsyncRead + Unpin>, limit: usize) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(limit as u64 + 1).read_to_end(&mut bytes).await.map_err(|error| error.to_string())?;
    }
    if bytes.len() > limit { Err(format!("prints more than {} KiB", limit >> 10)) } else { Ok(bytes) }
}

/// A program's standard error as one line of limited length, without kustomize's notes on deprecated fields.
fn summary(errors: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(errors);
    let words = text.lines().filter(|line| !line.starts_with("# Warning")).flat_map(str::split_whitespace);
    let mut line = words.collect::<Vec<_>>().join(" ").replace(char::is_control, "");
    line.truncate(line.floor_char_boundary(MAX_MESSAGE_BYTES));
    (!line.is_empty()).then_some(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn outcome(script: &str, timeout: Duration) -> String {
        let mut program = Program::new("sh", "/bin/sh", timeout);
        program.command.args(["-c", script]);
        program.run(b"input").await.map_or_else(String::from, |output| String::from_utf8(output).unwrap())
    }

    #[tokio::test]
    async fn a_program_gets_only_its_input_and_is_stopped_at_a_limit() {
        for (script, expected) in [
            ("/bin/cat; echo $HOME", "input\n"),
            ("echo 'no such\n  file' >&2; exit 1", "sh: no such file"),
            ("/usr/bin/yes >&2", "sh prints more than 64 KiB"),
        ] {
            assert_eq!(outcome(script, Duration::from_secs(180)).await, expected);
        }
        assert_eq!(
            outcome("/bin/sleep 600 & wait", Duration::from_secs(1)).await,
            "sh takes longer than 1 s"
        );
    }
}
