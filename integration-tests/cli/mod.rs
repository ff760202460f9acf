//! The command line, the example clients and the tutorial, as a newcomer uses them.

mod deploy;
mod examples;
mod files;
mod habits;
mod login;
mod preview;
mod removals;
mod unchanged;

use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use windrose_sandbox::ControlPlane;

use crate::support::{BINARY, WAIT_TIMEOUT, sandbox};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A command that knows nothing of the developer's own hubs, and whose home is `home`.
fn isolated(program: impl AsRef<Path>, home: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    for name in ["WINDROSE_SERVER", "WINDROSE_CA", "WINDROSE_TOKEN", "KUBECONFIG", "NO_COLOR"] {
        command.env_remove(name);
    }
    command.env("WINDROSE_CONFIG", home.join("config/contexts.json")).current_dir(home);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// Standard output if it succeeds, and else both streams.
async fn outcome(command: &mut Command) -> Result<String, String> {
    let output = tokio::time::timeout(3 * WAIT_TIMEOUT, command.output()).await.unwrap().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(out + &err) }
}

struct Streams {
    succeeded: bool,
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

/// Runs `windrose` against the shared sandbox. Spaces separate `args`.
async fn streams(args: &str, input: &str) -> Streams {
    let mut command = Command::new(BINARY);
    command.args(args.split(' ')).envs(sandbox().await.env()).kill_on_drop(true);
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
    let output = child.wait_with_output().await.unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Streams { succeeded: output.status.success(), code: output.status.code(), stdout, stderr }
}

/// Spaces count as one, so that the width of a column does not matter.
#[track_caller]
fn assert_has(text: &str, pieces: &[&str]) {
    let squeezed = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    for piece in pieces {
        assert!(squeezed.contains(piece), "{piece:?} is not in:\n{text}");
    }
}

/// Lets `subject` do what `rule` says, everywhere.
async fn grant(plane: &ControlPlane, name: &str, subject: &Value, rule: &Value) {
    let api_version = "rbac.authorization.k8s.io/v1";
    let metadata = json!({"name": name});
    let role =
        json!({"apiVersion": api_version, "kind": "ClusterRole", "metadata": metadata, "rules": [rule]});
    let binding = json!({
        "apiVersion": api_version, "kind": "ClusterRoleBinding", "metadata": metadata, "subjects": [subject],
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
    });
    plane.apply([role, binding]).await.unwrap();
}
