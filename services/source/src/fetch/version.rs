//! The versions of a source, and how a range chooses among them. No I/O.

use std::collections::BTreeMap;

use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};

/// A commit or a digest, and the name that it was found by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SourceVersion {
    /// The full name of a Git ref, an OCI tag, or a chart's version. `None` if the source names the digest itself.
    pub r#ref: Option<String>,
    /// A commit's hash, or like `sha256:DIGITS`.
    pub digest: String,
}

/// Like `main@COMMIT` or `1.2.3@DIGEST`.
impl std::fmt::Display for SourceVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(name) = &self.r#ref {
            write!(
                f,
                "{}@",
                name.strip_prefix("refs/heads/").or(name.strip_prefix("refs/tags/")).unwrap_or(name)
            )?;
        }
        f.write_str(&self.digest)
    }
}

impl SourceVersion {
    /// Says what has become of the `delivered` release of a chart or an artifact, if this must not replace it unasked.
    pub(super) fn replaces_release(&self, delivered: &Self) -> Option<String> {
        let name = delivered.r#ref.as_ref()?;
        let [old, new] = [parse_version(name)?, parse_version(self.r#ref.as_ref()?)?];
        if new < old {
            Some(format!("version {name} has been deleted"))
        } else {
            (new == old && self.digest != delivered.digest)
                .then(|| format!("version {name} has been published again with other contents"))
        }
    }
}

/// Whether more than one version can be in it.
pub(crate) fn is_range(text: &str) -> bool {
    parse_version(text).is_none()
}

/// The version to fetch for a dependency's range, given those that a lock file has for it.
pub(crate) fn locked_version(locked: &[String], range: &str) -> Result<String, String> {
    match highest(locked.iter().map(|version| (version.as_str(), version)), range)? {
        Some(version) => Ok(version.clone()),
        None if locked.is_empty() => Ok(range.to_owned()),
        None => Err(format!("Chart.lock has no version in {range}; run `helm dependency update`")),
    }
}

/// The item with the highest version in the range. One whose name is no version is passed over.
pub(super) fn highest<'a, T>(
    named: impl IntoIterator<Item = (&'a str, T)>,
    range: &str,
) -> Result<Option<T>, String> {
    let alternatives =
        parse_range(range).map_err(|error| format!("{range:?} is no range of versions: {error}"))?;
    let versions = named.into_iter().filter_map(|(name, item)| Some((parse_version(name)?, item)));
    let in_range = versions.filter(|(version, _)| alternatives.iter().any(|range| range.matches(version)));
    // A range ignores build metadata, but `1.2.3+up1` asks for that very build.
    let exact = parse_version(range);
    let best = in_range.max_by_key(|(version, _)| (exact.as_ref() == Some(version), version.clone()));
    Ok(best.map(|(_, item)| item))
}

/// For an error about a range, like ` (its highest are 2.0.0-rc.1, 1.4.0)`. Empty if none of the names is a version.
pub(super) fn name_highest<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let versions: BTreeMap<_, _> =
        names.into_iter().filter_map(|name| Some((parse_version(name)?, name))).collect();
    let highest: Vec<_> = versions.into_values().rev().take(3).collect();
    if highest.is_empty() { String::new() } else { format!(" (its highest are {})", highest.join(", ")) }
}

/// Helm writes the `+` of a version as `_` in a tag.
fn parse_version(name: &str) -> Option<Version> {
    Version::parse(&name.trim_start_matches('v').replace('_', "+")).ok()
}

/// Reads a range as Helm and Flux do. The crate reads Cargo's, which has only commas, and takes `1.2.3` for `^1.2.3`.
fn parse_range(text: &str) -> Result<Vec<VersionReq>, semver::Error> {
    let parse = |alternative: &str| {
        let mut comparisons = Vec::new();
        let mut operator = String::new();
        let alternative = alternative
            .split_once(" - ")
            .map_or(alternative.to_owned(), |(from, to)| format!(">={from} <={to}"));
        for word in alternative.split([' ', ',']).filter(|word| !word.is_empty()) {
            let version = word.trim_start_matches(['<', '>', '=', '~', '^']);
            operator += &word[..word.len() - version.len()];
            if !version.is_empty() {
                let is_exact = operator.is_empty() && !version.ends_with(['*', 'x', 'X']);
                let given = std::mem::take(&mut operator);
                comparisons.push(format!(
                    "{}{}",
                    if is_exact { "=" } else { &given },
                    version.trim_start_matches('v')
                ));
            }
        }
        comparisons.extend(Some(operator).filter(|dangling| !dangling.is_empty()));
        VersionReq::parse(&comparisons.join(","))
    };
    text.split("||").map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_chooses_the_highest_version_in_it() {
        let names = ["latest", "v1.2.3", "1.2.10", "1.3.0_up1", "1.3.0+up2", "v2.0.0-rc.1"];
        for (range, expected) in [
            ("v1.2.3", "v1.2.3"),
            ("~1.2", "1.2.10"),
            ("1.x.x", "1.3.0+up2"),
            ("1.3.0+up1", "1.3.0_up1"),
            ("*", "1.3.0+up2"),
            (">= 1.0 <1.3", "1.2.10"),
            ("1.0 - 1.2.5", "v1.2.3"),
            ("0.9 || >=2.0.0-0", "v2.0.0-rc.1"),
            ("^3", "none"),
            ("1.2 <", "is no range"),
            ("latest", "is no range"),
        ] {
            let found = highest(names.map(|name| (name, name)), range);
            let found = found.map_or_else(|why| why, |name| name.unwrap_or("none").to_owned());
            assert!(found.contains(expected), "{range}: {found}");
        }
    }
}
