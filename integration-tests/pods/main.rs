//! Installs, uses, upgrades and removes Windrose on a real kubelet and containerd. It needs root.
//!
//! This program gathers the tools and builds the images. `proof.sh` holds the steps, as a user types them.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use windrose_image::{Extras, ImageSpec};
use windrose_sandbox::Tool;

const WINDROSE: &str = env!("CARGO_BIN_EXE_windrose");
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../integration-tests/pods");

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let search_path = search_path().await?;
    let script = |name: &str| {
        let mut command = Command::new(Path::new(SCRIPTS).join(name));
        // No proxy or telemetry setting of the caller's applies inside the scripts.
        command.env_clear().env("PATH", &search_path);
        command
    };
    run(&mut script("preflight.sh"))?;

    let scratch = tempfile::Builder::new().prefix("windrose-pods-").tempdir()?;
    let dir = scratch.path();
    build_images(dir, &search_path)?;
    let outcome = run(script("isolate.sh").arg(dir).arg(Path::new(SCRIPTS).join("proof.sh")).arg(dir));
    if outcome.is_err() {
        let logs = tempfile::Builder::new().prefix("windrose-pods-logs-").tempdir()?.keep();
        fs::rename(dir.join("logs"), &logs).context("the proof failed, and left no logs")?;
        eprintln!("The logs are in {}", logs.display());
    }
    outcome
}

/// The Kubernetes package that has the API server also has the node's programs.
async fn search_path() -> Result<OsString> {
    let mut programs = Vec::new();
    for tool in [Tool::ApiServer, Tool::Etcd, Tool::Kubectl, Tool::Grpcurl, Tool::Helm, Tool::Kustomize] {
        programs.push(tool.find().await?);
    }
    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = programs.iter().filter_map(|program| program.parent().map(Path::to_owned));
    let system = ["/usr/sbin", "/sbin"].map(PathBuf::from);
    Ok(env::join_paths(folders.chain(env::split_paths(&inherited)).chain(system))?)
}

/// Fills `dir/images`, and puts the binary that is in them in `dir/bin`.
fn build_images(dir: &Path, search_path: &OsStr) -> Result<()> {
    let bin = dir.join("bin");
    let images = dir.join("images");
    [&bin, &images].into_iter().try_for_each(fs::create_dir)?;
    let stripped = bin.join("windrose");
    run(Command::new("strip").arg("-o").arg(&stripped).arg(WINDROSE))?;
    let source_tools = Extras::for_source_service(&env::split_paths(search_path).collect::<Vec<_>>())?;
    for (command, tag, program, args, extras) in [
        ("windrose", env!("CARGO_PKG_VERSION"), stripped.as_path(), &[][..], None),
        ("windrose", "next", stripped.as_path(), &[], None),
        ("windrose", "source", stripped.as_path(), &[], Some(source_tools)),
        ("pause", "1", Path::new("/bin/sleep"), &["infinity"], None),
        ("shell", "1", Path::new("/bin/sh"), &[], None),
    ] {
        let image = ImageSpec {
            reference: format!("localhost/{command}:{tag}").parse().map_err(anyhow::Error::msg)?,
            program: program.to_owned(),
            command: command.to_owned(),
            args: args.iter().map(ToString::to_string).collect(),
            ca_bundle: None,
            extras: extras.unwrap_or_default(),
        };
        image.write(&images.join(format!("{command}-{tag}.tar")))?;
    }
    Ok(())
}

fn run(command: &mut Command) -> Result<()> {
    let name = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let status = command.status().with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} ended with {status}");
    Ok(())
}
