//! Finds the value that sets a generated credential: it gives likely values a marker, and looks where that lands.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;
use walkdir::WalkDir;
use windrose_app_files::helm_values::is_credential_key;

use super::chart::{dependency_entries, read_yaml, subcharts};
use super::usage::{GENERATOR, regex};
use super::{CredentialId, HelmInput, HelmRelease, credentials_in};
use crate::folder::blocking;

/// Markers in all likely values at once may break a chart, or take the Secret out of it. This many are then tried alone.
const MAX_SINGLE_PROBES: usize = 12;
/// Aliases can multiply the subcharts at each level.
const MAX_SUBCHARTS: usize = 200;

static VALUE_USE: LazyLock<Regex> = LazyLock::new(|| regex(r"\.Values\.([A-Za-z0-9_.]*[A-Za-z0-9_])"));

/// The path of a value for each of the `random` credentials that one can set.
pub(super) async fn find_values(
    release: &HelmRelease<'_>,
    input: &HelmInput,
    random: &[CredentialId],
) -> Result<BTreeMap<CredentialId, String>, String> {
    let mut found = BTreeMap::new();
    if random.is_empty() {
        return Ok(found);
    }
    let folder = release.chart.folder().to_owned();
    let keys: Vec<_> = random.iter().map(|id| id.key.clone()).collect();
    let candidates = blocking(move || Ok(candidates(&folder, &keys))).await?;
    // A global value overrides the chart's own, which is the one to name.
    let mut trial: Vec<_> =
        candidates.iter().map(String::as_str).filter(|path| !path.starts_with("global.")).collect();
    let mut untried: Vec<_> = candidates.iter().map(String::as_str).collect();
    for _ in 0..=MAX_SINGLE_PROBES {
        // Some charts want a key of just 32 characters.
        let markers =
            trial.iter().enumerate().map(|(number, path)| (*path, format!("Marker{number:026}"))).collect();
        let marked =
            release.template_with(input, &markers).await.map(|files| credentials_in(&files.contents));
        let marked = marked.unwrap_or_default();
        for (id, text) in marked.iter().filter(|(id, _)| random.contains(id)) {
            if let Some((path, _)) = markers.iter().find(|(_, marker)| marker.as_bytes() == *text) {
                found.entry(id.clone()).or_insert_with(|| (*path).to_owned());
            }
        }
        let open: Vec<_> = random.iter().filter(|id| !found.contains_key(id)).collect();
        // If the open credentials were all rendered, none of these values sets one.
        if open.iter().all(|id| marked.contains_key(id)) {
            untried.retain(|path| !open.is_empty() && !trial.contains(path));
        }
        let likeness = |path: &str| open.iter().map(|id| likeness(path, &id.key)).max();
        untried.sort_by_key(|path| (likeness(path), Reverse(path.len())));
        let Some(next) = untried.pop() else { break };
        trial = vec![next];
    }
    Ok(found)
}

/// How much of the end of a value's path is the same as the end of a key.
fn likeness(path: &str, key: &str) -> usize {
    let letters = |text: &str| {
        text.to_ascii_lowercase().bytes().rev().filter(u8::is_ascii_alphanumeric).collect::<Vec<_>>()
    };
    letters(path).into_iter().zip(letters(key)).take_while(|(ours, theirs)| ours == theirs).count()
}

/// The paths of the values that have no default, and that are named like a credential or one of the `keys`, or are used beside a generator.
fn candidates(chart: &Path, keys: &[String]) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    let mut charts = vec![(String::new(), chart.to_owned())];
    for _ in 0..MAX_SUBCHARTS {
        let Some((prefix, folder)) = charts.pop() else { break };
        let prefixed =
            |path: String| if path.starts_with("global.") { path } else { format!("{prefix}{path}") };
        all.extend(own_candidates(&folder, keys).into_iter().map(prefixed));
        let entries = dependency_entries(&folder, "yaml").unwrap_or_default();
        for (name, subchart) in subcharts(&folder) {
            let aliases = entries
                .iter()
                .filter(|entry| entry["name"] == name.as_str())
                .map(|entry| entry["alias"].as_str());
            let mut keys: BTreeSet<_> = aliases.map(|alias| alias.unwrap_or(&name)).collect();
            keys.extend(keys.is_empty().then_some(name.as_str()));
            charts.extend(keys.into_iter().map(|key| (format!("{prefix}{key}."), subchart.clone())));
        }
    }
    all
}

fn own_candidates(folder: &Path, keys: &[String]) -> Vec<String> {
    let is_named = |path: &str| {
        let name = path.rsplit('.').next().unwrap_or(path);
        is_credential_key(name)
            || (name.len() > 4 && keys.iter().any(|key| likeness(name, key) == name.len()))
    };
    let defaults = read_yaml(folder, "values.yaml").unwrap_or_default();
    let mut paths = leaves(&defaults);
    paths.retain(|path| is_named(path));
    let templates = WalkDir::new(folder.join("templates")).into_iter().flatten();
    for text in templates.filter_map(|entry| std::fs::read_to_string(entry.path()).ok()) {
        for line in text.lines().filter(|line| line.contains(".Values.")) {
            let used = VALUE_USE.captures_iter(line).map(|found| found[1].to_owned());
            paths.extend(used.filter(|path| is_named(path) || GENERATOR.is_match(line)));
        }
    }
    paths.retain(|path| {
        let default = path.split('.').fold(&defaults, |value, key| &value[key]);
        default.is_null() || default == ""
    });
    paths
}

fn leaves(values: &Value) -> Vec<String> {
    let fields = values.as_object().into_iter().flatten().filter(|(key, _)| !key.contains('.'));
    let below = |(key, value): (&String, &Value)| match value.is_object() {
        true => leaves(value).into_iter().map(|path| format!("{key}.{path}")).collect(),
        false => vec![key.clone()],
    };
    fields.flat_map(below).collect()
}
