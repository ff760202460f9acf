//! Chooses a commit from a repository's branches and tags. No I/O.

use std::collections::BTreeMap;

use crate::fetch::version::highest;
use crate::fetch::{Location, SourceVersion};

const HEAD: &str = "HEAD";
const BRANCHES: &str = "refs/heads/";
const TAGS: &str = "refs/tags/";

/// The commit of each branch and tag, by its full name.
#[derive(Debug, Default)]
pub(crate) struct Refs {
    commits: BTreeMap<String, String>,
    default_branch: Option<String>,
}

/// Whether the text is the whole SHA-1 hash of a commit.
pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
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

    pub(crate) fn version_of(&self, full_name: &str) -> Option<SourceVersion> {
        let digest = self.commits.get(full_name)?.clone();
        Some(SourceVersion { r#ref: Some(full_name.to_owned()), digest })
    }

    pub(crate) fn resolve(&self, source: &Location) -> Result<SourceVersion, String> {
        match (source.r#ref.as_deref(), &source.range) {
            (_, Some(range)) => self.highest_tag(range),
            (Some(commit), _) if is_commit(commit) => {
                Ok(SourceVersion { r#ref: None, digest: commit.to_ascii_lowercase() })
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

    fn highest_tag(&self, range: &str) -> Result<SourceVersion, String> {
        let tags = self.commits.keys().filter_map(|name| Some((name.strip_prefix(TAGS)?, name)));
        let found = highest(tags, range)?.and_then(|name| self.version_of(name));
        found.ok_or_else(|| format!("no tag has a version in {range}"))
    }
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
            ("", "^3", "no tag has a version"),
        ] {
            let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
            let source = Location { r#ref: given(r#ref), range: given(version), ..Location::default() };
            let found = refs
                .resolve(&source)
                .map_or_else(|why| why, |found| found.to_string().replace(&"0".repeat(39), ""));
            assert!(found.contains(expected), "{found}");
        }
    }
}
