//! What the client commands print.
//!
//! Messages come from clusters and from other users, so nothing in them may act on the terminal. All text passes
//! through [`escape_controls`] on its way out, and colour is added only after that.

mod bars;

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;
use windrose_controller::ErrorExt;
use windrose_proto::v1::{Cause, ObjectName};

pub(crate) use self::bars::{BarState, ProgressBars};

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Prints one line of text.
pub(crate) fn line(text: impl AsRef<str>) -> Result<()> {
    text_block(&format!("{}\n", one_line(text.as_ref())))
}

/// Prints text with its own line breaks.
pub(crate) fn text_block(text: &str) -> Result<()> {
    write(&escape_controls(text))
}

/// Prints rows under a header, in aligned columns.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    Columns::default()
        .print(std::iter::once(header.iter().map(|&column| column.to_owned()).collect()).chain(rows))
}

/// Prints one YAML document for each value.
pub(crate) fn yaml(values: &[impl Serialize]) -> Result<()> {
    let documents = values.iter().map(windrose_document::to_yaml).collect::<Result<Vec<_>, _>>()?;
    text_block(&documents.join("---\n"))
}

pub(crate) fn json(value: &impl Serialize) -> Result<()> {
    text_block(&format!("{}\n", serde_json::to_string_pretty(value)?))
}

/// Prints the outcome of a check.
pub(crate) fn print_check(is_good: bool, text: &str) -> Result<()> {
    let (word, colour) = if is_good { ("ok  ", AnsiColor::Green) } else { ("FAIL", AnsiColor::Red) };
    let style = style_for(&std::io::stdout(), colour);
    write(&format!("{style}{word}{style:#}  {}\n", one_line(text)))
}

/// Prints an error, with its causes and what to do next, to standard error.
pub(crate) fn print_error(error: &anyhow::Error, hint: Option<&str>) {
    let style = style_for(&std::io::stderr(), AnsiColor::Red);
    // There is nowhere to report a failure to report.
    let _ = writeln!(std::io::stderr(), "{style}error:{style:#} {}", escape_controls(&error.one_line()));
    if let Some(hint) = hint {
        note(format!("hint: {hint}"));
    }
}

/// Prints a remark that is no part of the result, to standard error.
pub(crate) fn note(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "{}", one_line(text.as_ref()));
}

/// Asks at the terminal, and fails unless the answer is yes. A script must have said `--yes` beforehand.
pub(crate) fn confirm(question: &str) -> Result<()> {
    ensure!(
        std::io::stdin().is_terminal(),
        "nothing was changed: there is no terminal to ask at, so give --yes"
    );
    note(format!("{question} [y/N]"));
    let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "nothing was changed");
    Ok(())
}

/// Whether the reader of standard output has closed the pipe.
pub(crate) fn is_closed() -> bool {
    IS_CLOSED.load(Ordering::Relaxed)
}

/// Like `Deployment default/web`.
pub(crate) fn object(ObjectName { kind, namespace, name, .. }: &ObjectName) -> String {
    format!("{kind} {namespace}{}{name}", if namespace.is_empty() { "" } else { "/" })
}

/// Like `Deployment default/web: it has no ready pod`, or nothing.
pub(crate) fn cause(cause: Option<&Cause>) -> String {
    match cause {
        None => String::new(),
        Some(Cause { object: None, message }) => message.clone(),
        Some(Cause { object: Some(name), message }) => format!("{}: {message}", object(name)),
    }
}

/// Like `1 cluster` or `2 clusters`.
pub(crate) fn counted(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The column widths of a table. They only grow, so rows that come later line up with the earlier ones.
#[derive(Default)]
pub(crate) struct Columns(Vec<usize>);

impl Columns {
    pub(crate) fn print(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
        text_block(&self.layout(rows))
    }

    fn layout(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let rows: Vec<Vec<_>> =
            rows.into_iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
        for row in &rows {
            self.0.resize(self.0.len().max(row.len()), 0);
            for (width, cell) in self.0.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        let lines = rows.iter().map(|row| {
            let pad =
                |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width - cell.chars().count());
            format!("{}\n", row.iter().zip(&self.0).map(pad).collect::<Vec<_>>().join("   ").trim_end())
        });
        lines.collect()
    }
}

/// Replaces the characters that a terminal would act on with `\uXXXX`. JSON and quoted YAML have the same escape, so
/// such documents keep their meaning.
fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match windrose_document::acts_on_terminal(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

fn one_line(text: &str) -> String {
    escape_controls(text).replace('\n', "\\n").replace('\t', "\\t")
}

/// Whether the stream is a terminal that understands escape sequences.
fn supports_ansi(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

fn style_for(stream: &impl IsTerminal, colour: AnsiColor) -> Style {
    let is_wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    if is_wanted && supports_ansi(stream) { colour.on_default().bold() } else { Style::new() }
}

/// Ignores a broken pipe: a reader that exits early, such as `head`, must not stop an apply halfway.
fn write(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            IS_CLOSED.store(true, Ordering::Relaxed);
            Ok(())
        }
        outcome => outcome.context("cannot write to standard output"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_cell_stays_text_and_stays_in_its_column() {
        let rows = [["A", "B"], ["é", "two\nlines"], ["long", "\u{1b}[2J"]];
        let text = Columns::default().layout(rows.map(|row| row.map(String::from).to_vec()));
        assert_eq!(text, "A      B\né      two\\nlines\nlong   \\u001b[2J\n");
    }

    #[test]
    fn documents_are_escaped_and_keep_their_meaning() {
        for text in ["\u{1b}]0;x\u{7}", "a\u{9b}2J\u{7f}", "one\n\ttwo\r\n", "a\n\u{202e}b\n", "\\\u{2066}"] {
            let value = json!({"apiVersion": "v1", "kind": "A", "metadata": {"name": "a"}, text: [text]});
            let json = escape_controls(&serde_json::to_string_pretty(&value).unwrap());
            let yaml = escape_controls(&windrose_document::to_yaml(&value).unwrap());
            assert!(
                !(json.clone() + &yaml).contains(['\u{1b}', '\u{7}', '\u{9b}', '\u{7f}', '\r', '\u{202e}'])
            );
            assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), value);
            assert_eq!(windrose_document::parse(&yaml).unwrap()[0].value, value);
        }
    }
}
