//! What can be wrong with a file.

use crate::limits::{
    MAX_ALIAS_BYTES, MAX_ALIAS_NODES, MAX_BYTES, MAX_DEPTH, MAX_DOCUMENT_NODES, MAX_DOCUMENTS, MAX_NODES,
};

/// The outcome of reading or writing a file.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A problem and its place. It prints as `line 7: ...`; the caller adds the file's name.
///
/// Messages quote keys but never values, which may be a Secret's.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{problem}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct Error {
    /// Counted from 1. Absent when the problem is with the file as a whole.
    pub line: Option<usize>,
    /// What is wrong there.
    pub problem: Problem,
}

impl Error {
    /// Like `app.yaml:7: ...`, which editors and terminals turn into a link.
    pub fn in_file(&self, name: &str) -> String {
        format!("{name}{}: {}", self.line.map(|line| format!(":{line}")).unwrap_or_default(), self.problem)
    }
}

/// The cause of an [`Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    #[error("the text is not valid {0}; save the file as UTF-8")]
    Encoding(&'static str),
    #[error("{0}")]
    Syntax(String),
    #[error("duplicate key {0:?}")]
    DuplicateKey(String),
    /// Valid YAML that has no JSON form.
    #[error("{0}")]
    NotJson(&'static str),
    #[error("expected a Kubernetes object, found {0}")]
    NotAnObject(&'static str),
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("{field} must be {expected}, not {found}")]
    WrongType { field: &'static str, expected: &'static str, found: &'static str },
    #[error("the file is larger than {} MiB; split it", MAX_BYTES >> 20)]
    TooLarge,
    #[error("the file has more than {MAX_DOCUMENTS} documents; split it")]
    TooManyDocuments,
    #[error(
        "the file has more than {MAX_NODES} keys and values, or {MAX_DOCUMENT_NODES} in one document; split it"
    )]
    TooManyValues,
    #[error("values are nested more than {MAX_DEPTH} deep")]
    TooDeep,
    #[error("aliases and merge keys expand to more than {MAX_ALIAS_NODES} keys and values or {} MiB", MAX_ALIAS_BYTES >> 20)]
    TooManyAliases,
    #[error("cannot write YAML: {0}")]
    Unwritable(String),
}

impl Problem {
    /// A key may be as long as the file, so it is cut to more than any in Kubernetes.
    pub(crate) fn duplicate(key: &str) -> Self {
        Self::DuplicateKey(key.chars().take(320).collect())
    }

    pub(crate) fn at(self, line: usize) -> Error {
        Error { line: Some(line), problem: self }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { line: None, problem }
    }
}
