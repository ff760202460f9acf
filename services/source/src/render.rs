//! Turns a folder of manifests, or a Kustomization, into an app's objects.

mod kustomization;

use std::path::Path;

use windrose_app_files::{AppFile, AppFiles, MAX_APP_BYTES};

use crate::fetch::{EntryKind, Files, TreeEntry};
use crate::folder::blocking;
use crate::metrics::count_render;

const KUSTOMIZATIONS: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
const CHART: &str = "Chart.yaml";
const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// How files become an app's objects.
#[derive(Clone, serde::Serialize)]
pub(crate) struct ObjectSettings {
    /// For the objects that name none.
    pub namespace: String,
    pub allows_unknown_fields: bool,
}

/// What a source's path leads to.
pub(crate) struct SourceFolder {
    /// From the top of the source.
    pub path: String,
    entries: Vec<TreeEntry>,
}

impl ObjectSettings {
    pub(crate) fn read(&self, files: &[AppFile]) -> Result<AppFiles, String> {
        // An error either begins with a file and a line, or goes on from "the files".
        let read = AppFiles::read(files, &self.namespace, !self.allows_unknown_fields);
        read.map_err(|problem| if problem.contains(": ") { problem } else { format!("the files {problem}") })
    }
}

impl SourceFolder {
    pub(crate) async fn open(files: &Files, path: &str) -> Result<Self, String> {
        let path = normalized(path)?;
        let entries = files.entries(&path).await?;
        if entries.is_empty() {
            return Err(format!("it has no {}", if path.is_empty() { "files" } else { &path }));
        }
        if let Some(submodule) =
            entries.iter().find(|entry| entry.kind == EntryKind::Submodule && !is_hidden(&path, entry))
        {
            return Err(format!("{} is a submodule, which is not fetched", submodule.path));
        }
        Ok(Self { path, entries })
    }

    pub(crate) fn is_chart(&self) -> bool {
        self.has_any(&[CHART]) && !self.has_any(&KUSTOMIZATIONS)
    }

    /// A Kustomization and a chart may read any file of the source.
    pub(crate) fn reads_only_itself(&self) -> bool {
        !self.has_any(&KUSTOMIZATIONS) && !self.is_chart()
    }

    /// For a folder that is no chart. `kustomize` is the program.
    pub(crate) async fn render(
        &self,
        files: &Files,
        settings: ObjectSettings,
        kustomize: &Path,
    ) -> Result<AppFiles, String> {
        let is_kustomization = self.has_any(&KUSTOMIZATIONS);
        let read = async {
            let texts = match is_kustomization {
                true => kustomization::build(files.folder().await?.path(), &self.path, kustomize).await?,
                false => read_manifests(files, &manifests_among(&self.entries, &self.path)?).await?,
            };
            blocking(move || settings.read(&texts)).await
        };
        let outcome = read.await;
        count_render(if is_kustomization { "kustomize" } else { "manifests" }, &outcome);
        outcome
    }

    fn has_any(&self, names: &[&str]) -> bool {
        self.entries.iter().any(|entry| names.contains(&below(&self.path, entry)))
    }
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

fn is_hidden(path: &str, entry: &TreeEntry) -> bool {
    below(path, entry).split('/').any(|part| part.starts_with('.'))
}

/// Refuses a folder in which some objects would be missed or misread, since they would then be pruned.
fn manifests_among<'a>(entries: &'a [TreeEntry], path: &str) -> Result<Vec<&'a TreeEntry>, String> {
    let mut manifests = Vec::new();
    for entry in entries.iter().filter(|entry| !is_hidden(path, entry)) {
        let (folder, name) = entry.path.rsplit_once('/').unwrap_or((".", &entry.path));
        let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
        let is_manifest =
            extension.as_deref().is_some_and(|extension| MANIFEST_EXTENSIONS.contains(&extension));
        match entry.kind {
            _ if name == CHART || KUSTOMIZATIONS.contains(&name) => {
                let kind = if name == CHART { "Helm chart" } else { "Kustomization" };
                return Err(format!(
                    "{folder} is a {kind}; give that folder as the path, or one with no such folder in it"
                ));
            }
            // One with no extension may lead to a folder.
            EntryKind::Link if is_manifest || extension.is_none() => {
                return Err(format!("{} is a link, which only a Kustomization can follow", entry.path));
            }
            EntryKind::File if is_manifest => manifests.push(entry),
            EntryKind::File | EntryKind::Link | EntryKind::Submodule => {}
        }
    }
    match manifests.iter().map(|entry| entry.bytes).sum::<usize>() {
        ..=MAX_APP_BYTES => Ok(manifests),
        _ => Err(format!("the files come to more than {} MiB", MAX_APP_BYTES >> 20)),
    }
}

async fn read_manifests(files: &Files, entries: &[&TreeEntry]) -> Result<Vec<AppFile>, String> {
    let contents = files.read(entries).await?;
    entries.iter().zip(contents).map(|(entry, bytes)| decode(entry.path.clone(), &bytes)).collect()
}

fn decode(name: String, bytes: &[u8]) -> Result<AppFile, String> {
    let content = windrose_document::decode(bytes).map_err(|error| error.in_file(&name))?.into_owned();
    Ok(AppFile { name, content })
}
