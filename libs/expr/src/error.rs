//! The ways an expression fails.

/// The outcome of compiling or evaluating an expression.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an expression gave no result. It prints as one short line, fit for a condition's message.
///
/// Messages name keys and types. The input's values may be a Secret's, so one is quoted only if the
/// expression used it as a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The expression is wrong whatever the input. Compiling fails in no other way.
    #[error("invalid expression: {0}")]
    Compile(String),
    /// The expression does not fit this input.
    #[error("evaluation failed: {0}")]
    Runtime(String),
    /// The expression ran, but its result is of no use.
    #[error("the result is of type {found}, not {expected}")]
    WrongType { expected: &'static str, found: &'static str },
    /// The evaluation was stopped. The expression cannot catch this.
    #[error("evaluation stopped: {0}")]
    Limit(#[from] Limit),
}

/// The bound that compiling or evaluating has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Limit {
    #[error("the expression exceeds the cost limit of {}", crate::limits::MAX_COST)]
    Cost,
    #[error("the expressions together exceed their cost budget")]
    Budget,
    #[error("a value is nested more than {} deep", crate::limits::MAX_VALUE_DEPTH)]
    Depth,
    #[error("a regular expression is too large")]
    Regex,
    #[error("the object's expressions together are too large; use fewer, or fewer regular expressions")]
    Size,
}

impl Error {
    pub(crate) fn runtime(message: impl Into<String>) -> Self {
        Self::Runtime(message.into())
    }

    /// A compile error about the part of `source` that starts at byte `offset`.
    pub(crate) fn at(source: &str, offset: usize, message: impl std::fmt::Display) -> Self {
        let before = source.get(..offset).unwrap_or(source);
        let column = 1 + before.chars().rev().take_while(|&c| c != '\n').count();
        match before.matches('\n').count() {
            0 => Self::Compile(format!("{message} at column {column}")),
            breaks => Self::Compile(format!("{message} at line {}, column {column}", breaks + 1)),
        }
    }

    /// The message without the words that give its kind.
    pub(crate) fn cause(self) -> String {
        match self {
            Self::Compile(cause) | Self::Runtime(cause) => cause,
            Self::Limit(limit) => limit.to_string(),
            other @ Self::WrongType { .. } => other.to_string(),
        }
    }
}

/// A user's word for a message: in quotes, escaped and cut short.
pub(crate) fn quote(text: &str) -> String {
    match text.char_indices().nth(64) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
