//! Turns a folder of a commit into an app's objects.

use std::path::Path;
use std::time::Duration;

use tokio::sync::Semaphore;
use windrose_api::work::Source;
use windrose_app_files::{AppFile, AppFiles, MAX_APP_BYTES};

use crate::git::{EntryKind, Repository, TreeEntry, without_folder};
use crate::process::Program;

const KUSTOMIZE_TIMEOUT: Duration = Duration::from_secs(60);
const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const CHART: &str = "Chart.yaml";
const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// A Kustomization may use any file of its repository, so all of them are checked out.
const MAX_CHECKOUT_FILES: usize = 50_000;
const MAX_CHECKOUT_BYTES: usize = 256 << 20;

/// Limits how many apps are in memory at once.
pub(crate) static RENDER_PERMITS: Semaphore = Semaphore::const_new(3);

/// `namespace` is the replica set's, and `kustomize` the program.
pub(crate) async fn render(
    repository: &Repository,
    commit: &str,
    source: &Source,
    namespace: &str,
    kustomize: &Path,
) -> Result<AppFiles, String> {
    let path = normalized(source.git.path.as_deref().unwrap_or_default())?;
    let entries = repository.entries(commit, &path).await?;
    if entries.is_empty() {
        return Err(format!("the commit has no {}", if path.is_empty() { "files" } else { &path }));
    }
    let files = match entries.iter().any(|entry| KUSTOMIZATIONS.contains(&below(&path, entry))) {
        true => build_kustomization(repository, commit, &path, kustomize).await?,
        false => read_manifests(repository, &manifests_among(&entries, &path)?).await?,
    };
    let namespace = source.target_namespace.as_deref().unwrap_or(namespace).to_owned();
    let is_strict = !source.allow_unknown_fields;
    let read = tokio::task::spawn_blocking(move || AppFiles::read(&files, &namespace, is_strict)).await;
    read.map_err(|error| error.to_string())?.map_err(|problem| format!("files: {problem}"))
}

/// Without `.` and without slashes at its ends.
fn normalized(path: &str) -> Result<String, String> {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if parts.contains(&"..") {
        Err(format!("the path {path} must not have `..`"))
    } else {
        Ok(parts.join("/"))
    }
}

/// The entry's path from the source's folder. Empty if the source is that very file.
fn below<'a>(path: &str, entry: &'a TreeEntry) -> &'a str {
    entry.path.strip_prefix(path).unwrap_or_default().trim_start_matches('/')
}

/// Refuses a folder in which some objects would be missed or misread, since they would then be pruned.
fn manifests_among<'a>(entries: &'a [TreeEntry], path: &str) -> Result<Vec<&'a TreeEntry>, String> {
    let mut manifests = Vec::new();
    for entry in
        entries.iter().filter(|entry| !below(path, entry).split('/').any(|part| part.starts_with('.')))
    {
        let (folder, name) = entry.path.rsplit_once('/').unwrap_or((".", &entry.path));
        let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
        let is_manifest =
            extension.as_deref().is_some_and(|extension| MANIFEST_EXTENSIONS.contains(&extension));
        match entry.kind {
            _ if name == CHART => {
                return Err(format!("{folder} is a Helm chart, which a source cannot render"));
            }
            _ if KUSTOMIZATIONS.contains(&name) => {
                return Err(format!(
                    "{folder} is a Kustomization; give that folder as the path, or one with no such folder in it"
                ));
            }
            EntryKind::Submodule => {
                return Err(format!("{} is a submodule, which is not fetched", entry.path));
            }
            // One with no extension may lead to a folder.
            EntryKind::Link if is_manifest || extension.is_none() => {
                return Err(format!("{} is a link, which only a Kustomization can follow", entry.path));
            }
            EntryKind::File if is_manifest => manifests.push(entry),
            EntryKind::File | EntryKind::Link => {}
        }
    }
    match manifests.iter().map(|entry| entry.bytes).sum::<usize>() {
        ..=MAX_APP_BYTES => Ok(manifests),
        _ => Err(format!("the files come to more than {} MiB", MAX_APP_BYTES >> 20)),
    }
}

async fn read_manifests(repository: &Repository, entries: &[&TreeEntry]) -> Result<Vec<AppFile>, String> {
    let contents = repository.read(entries).await?;
    entries.iter().zip(contents).map(|(entry, bytes)| decode(entry.path.clone(), &bytes)).collect()
}

async fn build_kustomization(
    repository: &Repository,
    commit: &str,
    path: &str,
    kustomize: &Path,
) -> Result<Vec<AppFile>, String> {
    let all = repository.entries(commit, "").await?;
    if all.len() > MAX_CHECKOUT_FILES
        || all.iter().map(|entry| entry.bytes).sum::<usize>() > MAX_CHECKOUT_BYTES
    {
        return Err(format!(
            "a repository with a Kustomization may have {MAX_CHECKOUT_FILES} files and {} MiB",
            MAX_CHECKOUT_BYTES >> 20
        ));
    }
    let checkout = repository.check_out(commit).await?;
    let mut program = Program::new("kustomize", kustomize, KUSTOMIZE_TIMEOUT);
    // Its own restriction would refuse `../common.yaml`. The confinement keeps it inside the checkout.
    program.command.args(["build", "--load-restrictor=LoadRestrictionsNone"]).arg(checkout.path().join(path));
    let built = program.run_confined(checkout.path()).await.map_err(|failure| {
        let message = without_folder(&failure.message, checkout.path());
        let is_confined = message.contains("permission denied") || message.contains("'git'");
        let hint = if is_confined { "; it can read only this repository, and has no network" } else { "" };
        message + hint
    })?;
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

fn decode(name: String, bytes: &[u8]) -> Result<AppFile, String> {
    let content = windrose_document::decode(bytes).map_err(|error| error.in_file(&name))?.into_owned();
    Ok(AppFile { name, content })
}
