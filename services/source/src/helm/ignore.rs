//! The rules of a .helmignore. No I/O.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

pub(super) const IGNORE_FILE: &str = ".helmignore";

/// The default ignores nothing of a chart's own.
#[derive(Default)]
pub(super) struct IgnoreRules {
    /// The folder that has the file.
    base: PathBuf,
    rules: Vec<Rule>,
}

struct Rule {
    pattern: Pattern,
    /// It has a slash, and so is for the whole path and not only the last name.
    is_anchored: bool,
    is_for_folders: bool,
    /// Unlike Git, Helm takes `!a` to ignore everything but `a`.
    is_negated: bool,
}

impl IgnoreRules {
    pub(super) fn new(text: &str, base: &Path) -> Self {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let rule = |line: &str| {
            let pattern = line.trim_start_matches('!').trim_end_matches('/');
            Some(Rule {
                pattern: Pattern::new(&pattern.trim_start_matches('/').replace("[^", "[!")).ok()?,
                is_anchored: pattern.contains('/'),
                is_for_folders: line.ends_with('/'),
                is_negated: line.starts_with('!'),
            })
        };
        let rules = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).filter_map(rule);
        Self { base: base.to_owned(), rules: rules.collect() }
    }

    /// A clone's own folder is never a part of a chart.
    pub(super) fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let path = path.strip_prefix(&self.base).unwrap_or(path);
        let name = Path::new(path.file_name().unwrap_or_default());
        let ignores = |rule: &Rule| {
            let is_match =
                rule.pattern.matches_path_with(if rule.is_anchored { path } else { name }, options);
            (is_match && (is_folder || !rule.is_for_folders)) != rule.is_negated
        };
        name == ".git" || self.rules.iter().any(ignores)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_for_a_name_unless_it_has_a_slash() {
        let rules =
            IgnoreRules::new("# a\r\n*.bak\r\nci/\n/notes.txt\ntemplates/test-*", Path::new("charts/a"));
        let is_ignored = |path: &str| rules.matches(&Path::new("charts/a").join(path), path.ends_with('/'));
        for path in ["templates/a.bak", "ci/", "files/ci/", "notes.txt", "templates/test-a.yaml", ".git/"] {
            assert!(is_ignored(path), "{path}");
        }
        for path in ["ci", "files/notes.txt", "templates/in/test-a.yaml", "values.yaml"] {
            assert!(!is_ignored(path), "{path}");
        }
    }
}
