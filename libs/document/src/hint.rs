//! Detects characters left by pasting from a web page or a chat, for which parsers report an error only later.

use crate::{Error, Problem};

pub(crate) const NO_BREAK_SPACE: char = '\u{a0}';
/// How many lines before an error its cause is looked for.
const LOOKBACK_LINES: usize = 2;

/// Adds the likely cause to an error in the syntax of `text`.
pub(crate) fn explain(error: Error, text: &str) -> Error {
    let (Some(line), Problem::Syntax(_) | Problem::NotAnObject(_)) = (error.line, &error.problem) else {
        return error;
    };
    let mut near = text.lines().zip(1..=line).skip(line.saturating_sub(LOOKBACK_LINES + 1));
    match near.find_map(|(text, number)| Some((number, paste_artifact(text)?))) {
        Some((number, what)) => {
            Problem::Syntax(format!("{}; line {number} has {what}", error.problem)).at(line)
        }
        None => error,
    }
}

fn paste_artifact(line: &str) -> Option<&'static str> {
    if line.starts_with("```") {
        Some("a Markdown code fence")
    } else if line.split_whitespace().any(|word| word.starts_with("//")) {
        Some("a // comment, which neither JSON nor YAML allows")
    } else if line.contains(NO_BREAK_SPACE) {
        Some("a no-break space (U+00A0), which does not count as a space")
    } else {
        None
    }
}
