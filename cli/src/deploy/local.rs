//! What `windrose deploy -f` makes of a folder that is a chart or a Kustomization.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use windrose_proto::v1::ManifestFile;

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// kubectl has kustomize built in, but often an older one.
const BUILDERS: [[&str; 2]; 2] = [["kustomize", "build"], ["kubectl", "kustomize"]];

/// The chart, if `-f` names one and nothing else. The hub renders it, so that it keeps the passwords that it generates.
pub(super) fn chart(paths: &[PathBuf]) -> Option<&Path> {
    let [path] = paths else { return None };
    let is_chart =
        path.join("Chart.yaml").is_file() || path.extension().is_some_and(|extension| extension == "tgz");
    (is_chart && !is_kustomization(path)).then_some(path)
}

pub(super) fn is_kustomization(path: &Path) -> bool {
    KUSTOMIZATIONS.iter().any(|name| path.join(name).is_file())
}

/// Builds it here, where its remote bases can be fetched as the user.
pub(super) fn build(folder: &Path) -> Result<ManifestFile> {
    let shown = folder.display();
    for [program, command] in BUILDERS {
        let built = Command::new(program).args([command, "--"]).arg(folder).stderr(Stdio::inherit()).output();
        let built = match built {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            built => built.with_context(|| format!("cannot run {program}"))?,
        };
        ensure!(built.status.success(), "`{program} {command} {shown}` has failed");
        let content =
            String::from_utf8(built.stdout).with_context(|| format!("{program} has printed no text"))?;
        ensure!(!content.trim().is_empty(), "{shown} holds no resource");
        return Ok(ManifestFile { name: format!("the output of {shown}"), content });
    }
    bail!("{shown} is a Kustomization, which needs kustomize or kubectl on the PATH")
}
