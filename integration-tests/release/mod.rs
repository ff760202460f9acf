//! Today's code takes over what a release has left, and disturbs nothing that runs.
//!
//! `upgrade` begins with the release's binary, and `stored` with a recording of what that binary stores.

mod fixture;
mod recording;
mod scenario;
mod snapshot;
mod stored;
mod upgrade;

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::Deserialize;
use serde_json::Value;
use tokio::process::Command;
use windrose_api::work::WorkDriver;
use windrose_sandbox::{ControlPlane, Options, Sandbox};

const VARIABLE: &str = "WINDROSE_RELEASE_BINARY";

/// The release's binary. A test that needs it is `#[ignore]`d, and fails if it is run without.
fn release_binary() -> PathBuf {
    let binary = env::var_os(VARIABLE).unwrap_or_else(|| panic!("set {VARIABLE} to a binary of the release"));
    fs::canonicalize(binary).unwrap_or_else(|error| panic!("{VARIABLE}: {error}"))
}

/// A hub and two clusters that run the release, with its CRDs.
async fn start_release(binary: &Path, work_driver: WorkDriver) -> Sandbox {
    let unserved_webhooks = &[windrose_admission::RECORD_CHANGE, windrose_admission::VALIDATE_JOIN];
    let options = Options { clusters: 2, work_driver, unserved_webhooks, ..Options::new(binary) };
    let sandbox = Sandbox::start(&options, |_| {}).await.unwrap();
    // The sandbox gives today's permissions, and the release stores its history elsewhere.
    for line in [
        "create role release --verb=create --resource=controllerrevisions",
        "create rolebinding release --role=release --serviceaccount=windrose-system:windrose-fanout",
    ] {
        sandbox.hub().kubectl(line.split(' ').chain(["--namespace=windrose-system"])).await.unwrap();
    }
    let clusters = sandbox.clusters().iter().map(|cluster| (cluster, "agent"));
    for (plane, side) in clusters.chain([(sandbox.hub(), "hub")]) {
        let printed = run(Command::new(binary).args(["crds", side])).await;
        // The sandbox's own field manager, so that whatever today's CRDs have added is removed.
        let apply = ["apply", "--server-side", "--field-manager=windrose-sandbox", "--filename=-"];
        plane.kubectl_with_input(apply, &printed).await.unwrap();
    }
    sandbox
}

/// The standard output of a command that must succeed.
async fn run(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{:?}: {printed}{stderr}", command.as_std().get_args());
    printed
}

/// The objects that `kubectl get` finds with these arguments, which spaces separate.
async fn list(plane: &ControlPlane, args: &str) -> Vec<Value> {
    #[derive(Deserialize)]
    struct List {
        items: Vec<Value>,
    }
    let args = ["get", "--output=json", "--show-managed-fields"].into_iter().chain(args.split(' '));
    serde_json::from_str::<List>(&plane.kubectl(args).await.unwrap()).unwrap().items
}

/// The string at a JSON pointer, or an empty one.
fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
