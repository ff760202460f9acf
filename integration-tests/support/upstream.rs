//! Open Cluster Management's own programs, for the tests that run beside them.

use std::path::PathBuf;
use std::process::Stdio;
use std::{env, fs, thread};

use tokio::process::Command;
use windrose_sandbox::Tool;

const VARIABLE: &str = "WINDROSE_OCM_BINARIES";
/// The network that the test was started in.
const OUTSIDE: &str = "WINDROSE_TEST_OUTER_NETWORK";
/// A Service's address is on loopback, so a pod's process can listen on it.
const SET_UP: &str = r#"PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && exec "$@""#;

/// The folder of OCM's programs. A test that needs it is `#[ignore]`d, and fails if it is run without.
pub(crate) fn binaries() -> PathBuf {
    let folder =
        env::var_os(VARIABLE).unwrap_or_else(|| panic!("set {VARIABLE} to a folder of OCM's programs"));
    fs::canonicalize(folder).unwrap_or_else(|error| panic!("{VARIABLE}: {error}"))
}

/// Returns true inside an isolated network namespace. Outside, runs the calling test again in one, and returns false
/// once that run has passed. Some of the programs listen on every address, and API servers dial Services.
pub(crate) async fn is_in_closed_network() -> bool {
    let network = fs::read_link("/proc/self/ns/net").unwrap();
    if env::var_os(OUTSIDE).is_some_and(|outer_network| outer_network != network) {
        return true;
    }
    for tool in
        [Tool::Etcd, Tool::ApiServer, Tool::ControllerManager, Tool::Kubectl, Tool::Jaeger, Tool::Mosquitto]
    {
        tool.find().await.unwrap();
    }
    let mut command = Command::new("unshare");
    command.args(["--net", "--map-root-user", "sh", "-c", SET_UP, "sh"]).arg(env::current_exe().unwrap());
    command
        .args(["--exact", thread::current().name().unwrap(), "--include-ignored", "--nocapture"])
        .env(OUTSIDE, network);
    let child = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("the test needs unshare");
    let output = child.wait_with_output().await.unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains(" 1 passed"), "{printed}");
    false
}
