//! Gathers a chart and its dependencies in a folder that has no links and no archives, and nothing else.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;
use ring::digest::{Context, SHA256};
use serde_json::Value;
use tempfile::TempDir;
use windrose_app_files::helm_values;

use super::ignore::{IGNORE_FILE, IgnoreRules};
use super::usage::ChartUsage;
use crate::fetch::{is_range, locked_version};
use crate::folder::{
    FileBudget, inner_path, private_folder, read_archive, resolve_within, without_folder, write_file,
};

pub(super) const METADATA_FILE: &str = "Chart.yaml";
pub(super) const SUBCHARTS: &str = "charts";
/// Ends a cycle of links or of dependencies.
const MAX_DEPTH: usize = 40;

/// A chart that `helm` can render with no network.
pub(crate) struct Chart {
    folder: TempDir,
    budget: FileBudget,
    /// Of the chart's own files. A dependency's new release alone must start no rollout.
    hash: Context,
    pub(super) usage: ChartUsage,
    /// Those that are in a repository, and have not been added yet.
    pub missing: Vec<Dependency>,
}

/// An entry of a Chart.yaml's `dependencies`.
#[derive(Clone, PartialEq)]
pub(crate) struct Dependency {
    pub name: String,
    pub repository: String,
    /// That of Chart.lock, or else the range in Chart.yaml.
    pub version: String,
    /// Its folder within the chart.
    target: PathBuf,
}

/// The folder that a chart is copied from.
#[derive(Clone, Copy)]
struct Origin<'a> {
    /// No link and no dependency may lead out of this.
    root: &'a Path,
    /// `helm package` has applied its .helmignore already, and doing so again could drop its dependencies.
    is_packaged: bool,
}

impl Chart {
    /// Copies the chart at `path`, which is within `root`.
    pub(crate) fn copy(root: &Path, path: &Path, is_packaged: bool) -> Result<Self, String> {
        let mut chart = Self {
            folder: private_folder()?,
            budget: FileBudget::default(),
            hash: Context::new(&SHA256),
            usage: ChartUsage::default(),
            missing: Vec::new(),
        };
        chart.add_chart(Origin { root, is_packaged }, &resolve_within(root, path)?, Path::new(""))?;
        Ok(chart)
    }

    /// Adds one of the [`Self::missing`], from the folder that its archive was unpacked to.
    pub(crate) fn add_dependency(&mut self, dependency: &Dependency, unpacked: &Path) -> Result<(), String> {
        let own = self.hash.clone();
        self.add_folder(unpacked, unpacked, &dependency.target, &IgnoreRules::default())?;
        self.hash = own;
        if is_range(&dependency.version) {
            self.usage.unlocked.insert(dependency.name.clone());
        }
        Ok(())
    }

    pub(crate) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(crate) fn hash(&self) -> String {
        hex::encode(self.hash.clone().finish())
    }

    pub(crate) fn reads_kubernetes_version(&self) -> bool {
        self.usage.reads_kubernetes_version
    }

    /// `api_versions` are those that the clusters are said to have.
    pub(crate) fn warnings(&self, api_versions: &[String]) -> Vec<String> {
        self.usage.warnings(api_versions)
    }

    fn add_chart(&mut self, origin: Origin<'_>, from: &Path, to: &Path) -> Result<(), String> {
        let ignore_file =
            resolve_within(origin.root, &from.join(IGNORE_FILE)).ok().filter(|_| !origin.is_packaged);
        let ignored = ignore_file.and_then(|file| fs::read(file).ok()).unwrap_or_default();
        self.add_folder(origin.root, from, to, &IgnoreRules::new(&String::from_utf8_lossy(&ignored), to))?;
        let folder = self.folder().join(to);
        if !folder.join(METADATA_FILE).is_file() {
            return Err(format!(
                "{} has no {METADATA_FILE}",
                without_folder(&from.to_string_lossy(), origin.root)
            ));
        }
        let present: HashSet<_> = subcharts(&folder).into_iter().map(|(name, _)| name).collect();
        for dependency in
            dependencies(&folder, to)?.into_iter().filter(|wanted| !present.contains(&wanted.name))
        {
            let Dependency { name, repository, target, .. } = &dependency;
            match repository.split_once("://") {
                _ if self.missing.contains(&dependency) => {}
                Some(("file", path)) => {
                    self.add_chart(origin, &resolve_within(origin.root, &from.join(path))?, target)?;
                }
                Some(_) => self.missing.push(dependency),
                None => {
                    return Err(format!(
                        "the dependency {name} is not in charts/, and its repository is no URL"
                    ));
                }
            }
        }
        Ok(())
    }

    fn add_folder(
        &mut self,
        root: &Path,
        from: &Path,
        to: &Path,
        ignored: &IgnoreRules,
    ) -> Result<(), String> {
        let shown = |path: &Path| without_folder(&path.to_string_lossy(), root);
        let unreadable = |path: &Path, error| format!("cannot read {}: {error}", shown(path));
        self.budget.spend(0).map_err(too_large)?;
        if to.iter().count() > MAX_DEPTH {
            return Err(format!("the chart has a cycle of links or of dependencies at {}", shown(from)));
        }
        let entries = fs::read_dir(from).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.map_err(|error| unreadable(from, error))?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let target = to.join(entry.file_name());
            if ignored.matches(&target, entry.path().is_dir()) {
                continue;
            }
            let path = resolve_within(root, &entry.path())?;
            let metadata = path.metadata().map_err(|error| unreadable(&path, error))?;
            if metadata.is_dir() {
                self.add_folder(root, &path, &target, ignored)?;
            } else if metadata.is_file() {
                self.budget.spend(metadata.len()).map_err(too_large)?;
                self.add_file(&target, &fs::read(&path).map_err(|error| unreadable(&path, error))?)?;
            }
        }
        Ok(())
    }

    fn add_file(&mut self, path: &Path, bytes: &[u8]) -> Result<(), String> {
        let is_subchart = path.parent().is_some_and(|parent| parent.ends_with(SUBCHARTS));
        if is_subchart && path.extension().is_some_and(|extension| extension == "tgz") {
            let files = read_archive(bytes, false, &mut self.budget)
                .map_err(|why| format!("{}: {why}", path.display()))?;
            for (inner, bytes) in files {
                self.add_file(&inner_path(&path.with_extension("").join(inner))?, &bytes)?;
            }
            return Ok(());
        }
        if path.ends_with(IGNORE_FILE) {
            return Ok(());
        }
        self.hash.update(format!("{} {}\0", bytes.len(), path.display()).as_bytes());
        self.hash.update(bytes);
        self.usage.scan(path, bytes);
        write_file(self.folder(), path, bytes)
    }
}

/// The local chart at `path` as one archive, with the dependencies that are local too. An archive is taken as it is.
pub fn package(path: &Path) -> Result<Vec<u8>, String> {
    let unreadable = |error| format!("cannot read {}: {error}", path.display());
    if !path.metadata().map_err(unreadable)?.is_dir() {
        read_archive(File::open(path).map_err(unreadable)?, false, &mut FileBudget::default())?;
        return fs::read(path).map_err(unreadable);
    }
    let chart = Chart::copy(Path::new("/"), path, false)?;
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    // The same files must give the same bytes.
    archive.mode(tar::HeaderMode::Deterministic);
    let files = walkdir::WalkDir::new(chart.folder()).sort_by_file_name().into_iter().flatten();
    for file in files.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path) {
        let name = Path::new("chart").join(file.strip_prefix(chart.folder()).unwrap_or(&file));
        archive.append_path_with_name(&file, name).map_err(unreadable)?;
    }
    archive.into_inner().and_then(GzEncoder::finish).map_err(unreadable)
}

/// A YAML file of a gathered chart. One that is missing is empty.
pub(super) fn read_yaml(folder: &Path, name: &str) -> Result<Value, String> {
    let bytes = fs::read(folder.join(name)).unwrap_or_default();
    helm_values::read(name, &windrose_document::decode(&bytes).map_err(|error| error.in_file(name))?)
}

/// The name and the folder of each chart directly inside a gathered one.
pub(super) fn subcharts(folder: &Path) -> Vec<(String, PathBuf)> {
    let folders =
        fs::read_dir(folder.join(SUBCHARTS)).into_iter().flatten().flatten().map(|entry| entry.path());
    folders
        .filter_map(|path| Some((read_yaml(&path, METADATA_FILE).ok()?["name"].as_str()?.to_owned(), path)))
        .collect()
}

/// The `dependencies` in a gathered chart's file with this extension. An old chart has files of their own for them.
pub(super) fn dependency_entries(folder: &Path, extension: &str) -> Result<Vec<Value>, String> {
    let mut entries = Vec::new();
    for stem in ["Chart", "requirements"] {
        if let Value::Array(listed) =
            read_yaml(folder, &format!("{stem}.{extension}"))?["dependencies"].take()
        {
            entries.extend(listed);
        }
    }
    Ok(entries)
}

/// `within` is the place of `folder` in the whole chart.
fn dependencies(folder: &Path, within: &Path) -> Result<Vec<Dependency>, String> {
    let text = |entry: &Value, field| match &entry[field] {
        Value::Null => String::new(),
        value => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
    };
    let locked = dependency_entries(folder, "lock")?;
    let entries = dependency_entries(folder, "yaml")?;
    let to_dependency = |entry: &Value| {
        let [name, repository, range] = ["name", "repository", "version"].map(|field| text(entry, field));
        let range = if range.is_empty() { "*".to_owned() } else { range };
        let versions =
            locked.iter().filter(|lock| lock["name"] == name.as_str()).map(|lock| text(lock, "version"));
        let version = locked_version(&versions.collect::<Vec<_>>(), &range)
            .map_err(|why| format!("the dependency {name}: {why}"))?;
        // Aliases may bring in one chart at several versions.
        let is_repeated = entries.iter().filter(|other| other["name"] == name.as_str()).count() > 1;
        let folder = if is_repeated { format!("{name}-{version}") } else { name.clone() };
        let target = within.join(SUBCHARTS).join(folder.replace(|c: char| !c.is_alphanumeric(), "-"));
        Ok(Dependency { name, repository, version, target })
    };
    entries.iter().map(to_dependency).collect()
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn too_large(why: String) -> String {
    format!("the chart is too large, since {why}")
}
