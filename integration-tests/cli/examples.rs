//! The example clients and the tutorial.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use windrose_sandbox::{Sandbox, Tool};

use super::{ROOT, assert_has, isolated, outcome};
use crate::support::{BINARY, Cli, sandbox};

/// `PATH`, with the folders of these programs first.
fn path_with(programs: &[PathBuf]) -> OsString {
    let first = programs.iter().map(|program| program.parent().unwrap().to_owned());
    let rest = std::env::var_os("PATH").unwrap();
    std::env::join_paths(first.chain(std::env::split_paths(&rest))).unwrap()
}

#[tokio::test]
async fn the_python_client_deploys_and_watches() {
    let sandbox = sandbox().await;
    let root = Path::new(ROOT);
    let venv = Path::new(env!("CARGO_TARGET_TMPDIR")).join("python-client");
    outcome(isolated(root.join("examples/clients/python/setup.sh"), root).arg(&venv)).await.unwrap();
    let python = async |selector| {
        let mut command = isolated(venv.join("bin/python"), &root.join("examples"));
        let files = ["storefront/deployment.yaml", "storefront/service.yaml"];
        command.args(["clients/python/deploy.py", "cli-python"]).args(files).args(["--selector", selector]);
        outcome(command.envs(sandbox.env()).env("no_proxy", "127.0.0.1")).await
    };
    assert_has(&python("env:prod").await.unwrap_err(), &["INVALID_ARGUMENT", "selector"]);
    assert_has(&python("env=prod").await.unwrap(), &["cli-python: 2/2 healthy", "cli-python is complete"]);
    Cli(sandbox).ok("delete app cli-python").await;
}

#[tokio::test]
async fn grpcurl_deploys_watches_and_deletes() {
    let sandbox = sandbox().await;
    let root = Path::new(ROOT);
    let mut script = isolated(root.join("examples/clients/grpcurl.sh"), root);
    script.envs(sandbox.env()).env("PATH", path_with(&[Tool::Grpcurl.find().await.unwrap()]));
    let said = outcome(&mut script).await.unwrap();
    assert_has(&said, &["windrose.v1.RolloutService", "APPLY_ACTION_CREATED", r#""succeededCount": 2"#]);
    Cli(sandbox).run("get placement greeting", "").await.unwrap_err();
}

/// Runs every `sh` block in one shell, outside the checkout. A `text` block holds lines that the commands
/// print, in which `…` stands for whatever varies.
#[tokio::test]
async fn the_tutorial_does_what_it_says() {
    let tutorial = include_str!("../../docs/tutorial.md");
    let blocks = |language| {
        tutorial.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
    };
    let home = tempfile::tempdir().unwrap();
    let script = blocks("sh\n").collect::<String>();
    Sandbox::find_tools().await.unwrap();
    let mut shell = isolated("bash", home.path());
    shell.env("PATH", path_with(&[BINARY.into(), Tool::Kubectl.find().await.unwrap()]));
    let prelude = "exec 2>&1; set -e -o pipefail; trap 'windrose dev down' EXIT";
    let said = outcome(shell.args(["-c", &format!("{prelude}\n{script}")])).await;
    let said = said.unwrap_or_else(|said| panic!("{said}"));
    for line in blocks("text\n").flat_map(str::lines) {
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ");
        assert_has(&said, &line.split('…').map(str::trim).collect::<Vec<_>>());
    }
}
