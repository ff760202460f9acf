//! Builds a Kustomization with the real `kustomize`.

use std::path::Path;
use std::time::Duration;

use windrose_app_files::AppFile;

use crate::folder::without_folder;
use crate::process::Program;

const TIMEOUT: Duration = Duration::from_secs(60);
/// What kustomize prints before it quotes a file's values in an error.
const QUOTE_MARKERS: [&str; 9] = [
    "`",
    "with config:",
    "literal source",
    "line [",
    "from [",
    "in object {",
    "node contents:",
    "for value",
    "unknown anchor",
];

/// One file for each object. `kustomize` is the program.
pub(super) async fn build(checkout: &Path, path: &str, kustomize: &Path) -> Result<Vec<AppFile>, String> {
    let mut program = Program::new("kustomize", kustomize, TIMEOUT);
    // Its own restriction would refuse `../common.yaml`. The confinement keeps it inside the checkout.
    program.command.args(["build", "--load-restrictor=LoadRestrictionsNone"]).arg(checkout.join(path));
    let built = program.run_confined(checkout, &[]).await;
    let built = built.map_err(|failure| explain(&without_folder(&failure.message, checkout)))?;
    let built = String::from_utf8_lossy(&built);
    Ok(built.strip_suffix('\n').unwrap_or(&built).split("\n---\n").map(built_object).collect())
}

/// kustomize does not say which file an object is from, so errors name the object. It prints each in the same form.
fn built_object(yaml: &str) -> AppFile {
    let first = |text: &str, prefix| {
        text.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or_default().to_owned()
    };
    let metadata = yaml.split_once("\nmetadata:\n").unwrap_or_default().1;
    AppFile {
        name: format!("kustomize's {} {}", first(yaml, "kind: "), first(metadata, "  name: ")),
        content: format!("{yaml}\n"),
    }
}

/// The error without the values that it quotes. They may be a Secret's, and more people may read a status or a log than
/// the repository.
fn explain(message: &str) -> String {
    let quote = QUOTE_MARKERS.iter().filter_map(|marker| message.find(marker)).min();
    let mut explained = message[..quote.unwrap_or(message.len())].trim_end_matches([' ', ':']).to_owned();
    if message.contains("permission denied") || message.contains("'git'") {
        explained += "; it can read only this repository, and has no network";
    }
    if quote.is_some() {
        explained += "; the rest may quote a Secret, so run `kustomize build` to see it";
    }
    explained
}
