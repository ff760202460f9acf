//! What can be known of the `Dockerfile` without building it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{BIN_DIR, USER};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(name: &str) -> String {
    fs::read_to_string(Path::new(ROOT).join(name)).unwrap()
}

fn workspace() -> Value {
    let args = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    serde_json::from_slice(&Command::new(env!("CARGO")).args(args).current_dir(ROOT).output().unwrap().stdout)
        .unwrap()
}

#[test]
fn it_builds_this_workspaces_binary_and_runs_it_as_the_packed_image_does() {
    let workspace = workspace();
    let dockerfile = read("Dockerfile");
    let package = workspace["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "windrose")
        .unwrap();
    let binary =
        package["targets"].as_array().unwrap().iter().find(|target| target["kind"][0] == "bin").unwrap();
    let binary = binary["name"].as_str().unwrap();
    for expected in [
        format!("/rust:{}-", env!("CARGO_PKG_RUST_VERSION")),
        "--profile dist --package windrose ".to_owned(),
        format!("cp target/dist/{binary} /{binary}\n"),
        format!("COPY --from=build /{binary} {BIN_DIR}/{binary}\n"),
        format!("USER {USER}\n"),
        format!("ENTRYPOINT [\"{BIN_DIR}/{binary}\"]\n"),
    ] {
        assert!(dockerfile.contains(&expected), "the Dockerfile lacks {expected}");
    }
}

/// Cargo refuses a workspace in which any target's file is missing, even a test's.
#[test]
fn its_context_has_every_file_that_cargo_looks_for() {
    let workspace = workspace();
    let ignored = read(".dockerignore");
    let root = Path::new(ROOT).canonicalize().unwrap();
    let targets = workspace["packages"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|package| package["targets"].as_array().unwrap());
    let sources =
        targets.map(|target| Path::new(target["src_path"].as_str().unwrap()).canonicalize().unwrap());
    for path in sources.chain(["Cargo.toml", "Cargo.lock"].map(|name| root.join(name))) {
        let top = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        assert!(
            ignored.lines().any(|line| line.strip_prefix('!') == Some(top)),
            ".dockerignore leaves out {top}"
        );
    }
}
