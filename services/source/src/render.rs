//! Turns a folder of a commit into an app's objects.

mod kustomization;

use std::path::Path;

use tokio::sync::Semaphore;
use windrose_api::work::Source;
use windrose_app_files::{AppFile, AppFiles, MAX_APP_BYTES};

use crate::git::{EntryKind, Repository, TreeEntry};

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const CHART: &str = "Chart.yaml";
const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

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
        true => kustomization::build(repository, commit, &path, kustomize).await?,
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

fn decode(name: String, bytes: &[u8]) -> Result<AppFile, String> {
    let content = windrose_document::decode(bytes).map_err(|error| error.in_file(&name))?.into_owned();
    Ok(AppFile { name, content })
}
