//! Chooses a commit from a repository's branches and tags. No I/O.

use std::collections::BTreeMap;

use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};
use windrose_api::work::{GitSource, is_commit};

const HEAD: &str = "HEAD";
const BRANCHES: &str = "refs/heads/";
const TAGS: &str = "refs/tags/";

/// The commit of each branch and tag, by its full name.
#[derive(Debug, Default)]
pub(crate) struct Refs {
    commits: BTreeMap<String, String>,
    default_branch: Option<String>,
}

/// A commit, and the branch or the tag that it was found by.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GitVersion {
    /// The full name. `None` if the source names the commit itself.
    pub r#ref: Option<String>,
    pub commit: String,
}

impl Refs {
    /// Reads the output of `git ls-remote --symref`.
    pub(super) fn parse(listed: &str) -> Self {
        let mut refs = Self::default();
        for (target, name) in listed.lines().filter_map(|line| line.split_once('\t')) {
            match target.strip_prefix("ref: ") {
                Some(branch) if name == HEAD => refs.default_branch = Some(branch.to_owned()),
                // The commit of an annotated tag comes after the tag's own hash, and replaces it.
                None if is_commit(target) => {
                    refs.commits.insert(name.trim_end_matches("^{}").to_owned(), target.to_owned());
                }
                _ => {}
            }
        }
        refs
    }

    pub(crate) fn version_of(&self, full_name: &str) -> Option<GitVersion> {
        let commit = self.commits.get(full_name)?.clone();
        Some(GitVersion { r#ref: Some(full_name.to_owned()), commit })
    }

    pub(crate) fn resolve(&self, source: &GitSource) -> Result<GitVersion, String> {
        match (source.r#ref.as_deref(), &source.version) {
            (_, Some(range)) => self.highest_tag(range),
            (Some(commit), _) if is_commit(commit) => {
                Ok(GitVersion { r#ref: None, commit: commit.to_ascii_lowercase() })
            }
            (None | Some(HEAD), _) => {
                (self.default_branch.as_ref().and_then(|branch| self.version_of(branch)))
                    .or_else(|| self.version_of(HEAD))
                    .ok_or_else(|| "the repository is empty, or has no default branch".to_owned())
            }
            (Some(name), _) => {
                match ["", BRANCHES, TAGS].map(|prefix| self.version_of(&format!("{prefix}{name}"))) {
                    [None, Some(_), Some(_)] => {
                        Err(format!("{name} is a branch and a tag; write {BRANCHES}{name} or {TAGS}{name}"))
                    }
                    found => found.into_iter().flatten().next().ok_or_else(|| {
                        let is_hex = name.len() >= 7 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
                        let hint = if is_hex { "; a commit needs its whole hash" } else { "" };
                        format!("the repository has no branch or tag {name}{hint}")
                    }),
                }
            }
        }
    }

    fn highest_tag(&self, range: &str) -> Result<GitVersion, String> {
        let alternatives =
            parse_range(range).map_err(|error| format!("{range:?} is no range of versions: {error}"))?;
        let versions = self.commits.keys().filter_map(|name| {
            Some((Version::parse(name.strip_prefix(TAGS)?.trim_start_matches('v')).ok()?, name))
        });
        let highest =
            versions.filter(|(version, _)| alternatives.iter().any(|range| range.matches(version))).max();
        highest
            .and_then(|(_, name)| self.version_of(name))
            .ok_or_else(|| format!("no tag has a version in {range}"))
    }
}

/// Like `main@HASH`.
impl std::fmt::Display for GitVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(name) = &self.r#ref {
            write!(f, "{}@", name.strip_prefix(BRANCHES).or(name.strip_prefix(TAGS)).unwrap_or(name))?;
        }
        f.write_str(&self.commit)
    }
}

/// Reads a range as Helm and Flux do. The crate reads Cargo's, which has only commas, and takes `1.2.3` for `^1.2.3`.
fn parse_range(text: &str) -> Result<Vec<VersionReq>, semver::Error> {
    let parse = |alternative: &str| {
        let mut comparisons = Vec::new();
        let mut operator = String::new();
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
    fn a_source_resolves_to_one_commit_or_says_why_not() {
        let names = "HEAD refs/heads/main refs/heads/both refs/tags/both refs/tags/v1.2.3 refs/tags/v1.2.3^{} \
                     refs/tags/1.2.10 refs/tags/v1.3.0 refs/tags/v2.0.0-rc.1";
        let lines =
            names.split_whitespace().enumerate().map(|(number, name)| format!("{number:040}\t{name}\n"));
        let refs = Refs::parse(&format!("ref: refs/heads/main\tHEAD\n{}", lines.collect::<String>()));
        let commit = "A".repeat(40);
        for (r#ref, version, expected) in [
            ("", "", "main@1"),
            ("v1.2.3", "", "v1.2.3@5"),
            ("refs/tags/both", "", "both@3"),
            (&commit, "", "aaaaaaaa"),
            ("both", "", "is a branch and a tag"),
            ("mian", "", "no branch or tag mian"),
            ("abc1234", "", "whole hash"),
            ("", "v1.2.3", "v1.2.3@5"),
            ("", "~1.2", "1.2.10@6"),
            ("", "1.2.x", "1.2.10@6"),
            ("", "*", "v1.3.0@7"),
            ("", ">= 1.0 <1.3", "1.2.10@6"),
            ("", "0.9 || >=2.0.0-0", "v2.0.0-rc.1@8"),
            ("", "^3", "no tag has a version"),
            ("", "1.2 <", "is no range"),
            ("", "latest", "is no range"),
        ] {
            let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
            let source = GitSource { r#ref: given(r#ref), version: given(version), ..GitSource::default() };
            let found = refs
                .resolve(&source)
                .map_or_else(|why| why, |found| found.to_string().replace(&"0".repeat(39), ""));
            assert!(found.contains(expected), "{found}");
        }
    }
}
