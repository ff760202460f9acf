//! Reads a path into steps.

use serde_json::Value;

use super::{Comparison, Operand, Step};
use crate::error::quote;
use crate::{Error, Result};

/// Longest first, so that `<=` is not read as `<`.
const COMPARISONS: [(&str, Comparison); 6] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::NotEqual),
    ("<=", Comparison::LessOrEqual),
    (">=", Comparison::GreaterOrEqual),
    ("<", Comparison::Less),
    (">", Comparison::Greater),
];

pub(super) fn without_braces(source: &str) -> &str {
    let source = source.trim();
    source.strip_prefix('{').and_then(|inner| inner.strip_suffix('}')).unwrap_or(source)
}

pub(super) fn parse(source: &str) -> Result<Vec<Step>> {
    let source = without_braces(source);
    let mut parser = Parser { source, rest: source, in_filter: false };
    let steps = parser.steps()?;
    match parser.rest.chars().next() {
        None => Ok(steps),
        Some(_) if steps.is_empty() => Err(parser.error("a path starts with a dot, as in .status.phase,")),
        Some(other) => Err(parser.error(&format!("unexpected {}", quote(&other.to_string())))),
    }
}

struct Parser<'a> {
    source: &'a str,
    rest: &'a str,
    /// Filters do not nest, as in `kubectl`. That bounds all recursion over steps.
    in_filter: bool,
}

impl<'a> Parser<'a> {
    fn steps(&mut self) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        loop {
            // To kubectl, both `$` and `@` mean "here".
            self.rest = self.rest.trim_start_matches([' ', '$', '@']);
            if self.eat("..") {
                if let Some(Step::Descendants) = steps.last() {
                    return Err(self.error("\"..\" is repeated"));
                }
                steps.push(Step::Descendants);
                if self.rest.starts_with(|c: char| c.is_alphanumeric() || c == '_') {
                    steps.push(self.field());
                }
            } else if self.eat(".") {
                steps.push(self.field());
            } else if self.eat("[?(") {
                steps.push(self.filter()?);
            } else if self.eat("[") {
                steps.push(self.subscripts()?);
            } else {
                return Ok(steps);
            }
        }
    }

    fn field(&mut self) -> Step {
        let in_filter = self.in_filter;
        let mut escaped = false;
        let name = self.take_while(|c| {
            let ends = " \t\r\n.,[]$@{}".contains(c) || (in_filter && ")=!<>".contains(c));
            let accepted = escaped || !ends;
            escaped = !escaped && c == '\\';
            accepted
        });
        if name == "*" { Step::Children } else { Step::Field(name.replace('\\', "")) }
    }

    fn subscripts(&mut self) -> Result<Step> {
        let mut options = vec![self.subscript()?];
        while self.eat_spaced(",") {
            options.push(self.subscript()?);
        }
        self.expect("]")?;
        Ok(<[Step; 1]>::try_from(options).map_or_else(Step::Union, |[only]| only))
    }

    fn subscript(&mut self) -> Result<Step> {
        if self.eat_spaced("*") {
            return Ok(Step::Slice { start: None, end: None, stride: 1 });
        }
        if let Some(text) = self.quoted()? {
            let segments = split_at_dots(text);
            return Ok(Step::Quoted { key: segments.join("."), segments });
        }
        let start = self.integer()?;
        if !self.eat(":") {
            return start.map(Step::Index).ok_or_else(|| self.error("expected an index or a key in quotes"));
        }
        let end = self.integer()?;
        let stride = if self.eat(":") { self.integer()? } else { None };
        match usize::try_from(stride.unwrap_or(1)) {
            Ok(stride @ 1..) => Ok(Step::Slice { start, end, stride }),
            _ => Err(self.error("a slice's step must be positive")),
        }
    }

    fn integer(&mut self) -> Result<Option<isize>> {
        match self.take_while(|c| c.is_ascii_digit() || c == '-') {
            "" => Ok(None),
            digits => digits.parse().map(Some).map_err(|_| self.error("an index is not a number")),
        }
    }

    fn filter(&mut self) -> Result<Step> {
        if std::mem::replace(&mut self.in_filter, true) {
            return Err(self.error("a filter cannot hold another"));
        }
        let left = self.operand()?;
        let step = match (COMPARISONS.into_iter().find(|(symbol, _)| self.eat_spaced(symbol)), left) {
            (Some((_, comparison)), left) => Step::Compare(left, comparison, self.operand()?),
            (None, Operand::Path(steps)) => Step::Exists(steps),
            (None, Operand::Literal(_)) => return Err(self.error("expected a comparison")),
        };
        self.expect(")]")?;
        self.in_filter = false;
        Ok(step)
    }

    fn operand(&mut self) -> Result<Operand> {
        self.rest = self.rest.trim_start_matches(' ');
        if self.rest.starts_with(['@', '$', '.', '[']) {
            return self.steps().map(Operand::Path);
        }
        let literal = match self.quoted()? {
            Some(text) => unescape(text).map(Value::from),
            None => match self.take_while(|c| c.is_ascii_alphanumeric() || "+-.".contains(c)) {
                "true" => Some(true.into()),
                "false" => Some(false.into()),
                number => number.parse::<i64>().map(Value::from).ok().or_else(|| {
                    number.parse().ok().and_then(serde_json::Number::from_f64).map(Value::Number)
                }),
            },
        };
        literal
            .map(Operand::Literal)
            .ok_or_else(|| self.error("expected a path, a string, a number or a boolean"))
    }

    /// The text between quotes, with its backslashes, if a quote comes next.
    fn quoted(&mut self) -> Result<Option<&'a str>> {
        let Some(mark) = ["'", "\""].into_iter().find(|mark| self.eat(mark)) else { return Ok(None) };
        let mut escaped = false;
        let text = self.take_while(|c| {
            let accepted = escaped || !mark.contains(c);
            escaped = !escaped && c == '\\';
            accepted
        });
        self.expect(mark).map(|()| Some(text))
    }

    fn take_while(&mut self, mut accept: impl FnMut(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !accept(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn eat_spaced(&mut self, prefix: &str) -> bool {
        self.rest = self.rest.trim_start_matches(' ');
        self.eat(prefix)
    }

    fn expect(&mut self, prefix: &str) -> Result<()> {
        if self.eat_spaced(prefix) { Ok(()) } else { Err(self.error(&format!("expected {}", quote(prefix)))) }
    }

    fn error(&self, message: &str) -> Error {
        Error::at(self.source, self.source.len() - self.rest.len(), message)
    }
}

/// Splits at the dots that are not escaped, and drops the backslashes.
fn split_at_dots(text: &str) -> Vec<String> {
    let mut previous = ' ';
    let is_separator = |c: char| std::mem::replace(&mut previous, c) != '\\' && c == '.';
    text.split(is_separator).map(|segment| segment.replace('\\', "")).collect()
}

/// A string's escapes are JSON's, and `\'`.
fn unescape(text: &str) -> Option<String> {
    let mut json = String::from('"');
    let mut chars = text.chars();
    while let Some(character) = chars.next() {
        match character {
            '"' => json.push_str("\\\""),
            '\\' => match chars.next()? {
                '\'' => json.push('\''),
                escaped => json.extend(['\\', escaped]),
            },
            other => json.push(other),
        }
    }
    serde_json::from_str(&(json + "\"")).ok()
}
