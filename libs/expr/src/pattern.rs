//! Regular expressions in Go's syntax, with compiling and searching both charged for.

use std::ops::Range;

use regex_automata::Input;
use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, HirKind};

use crate::limits::Meter;
use crate::{Error, Limit, Result};

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 1 << 20;
/// Each thread that searches with a pattern keeps a cache of up to this size.
pub(crate) const CACHE_BYTES: usize = 64 << 10;
/// The regex compiler recurses, with large frames.
const MAX_GROUP_NESTING: u32 = 32;
/// A search takes at worst one step for each byte and state, and this many steps cost a unit.
const STEPS_PER_UNIT: usize = 32;
/// Ignoring case in one class can take a pass over all of Unicode.
const CASE_FOLDING_COST: usize = 20_000;

#[derive(Debug)]
pub(crate) struct Pattern {
    regex: Regex,
    states: usize,
}

impl Pattern {
    pub(crate) fn compile(source: &str, meter: &mut Meter) -> Result<Self> {
        if source.len() > MAX_PATTERN_BYTES {
            return Err(Limit::Regex.into());
        }
        let translated = from_go(source);
        meter.charge(parsing_cost(source, may_ignore_case(&translated)))?;
        let mut parser = regex_syntax::ParserBuilder::new().nest_limit(MAX_GROUP_NESTING).octal(true).build();
        let hir = parser.parse(&translated).map_err(|error| invalid(&error))?;
        let config = Regex::config()
            .nfa_size_limit(Some(MAX_COMPILED_BYTES))
            .hybrid_cache_capacity(CACHE_BYTES)
            .which_captures(regex_automata::nfa::thompson::WhichCaptures::Implicit)
            .onepass(false)
            .dfa(false);
        let regex = Regex::builder().configure(config).build_from_hir(&hir).map_err(|_| Limit::Regex)?;
        meter.charge_text(regex.memory_usage())?;
        Ok(Self { regex, states: states(&hir) })
    }

    pub(crate) fn is_match(&self, text: &str, meter: &mut Meter) -> Result<bool> {
        self.charge_search(text.len(), meter)?;
        Ok(self.regex.is_match(text))
    }

    /// The first `limit` matches. Each search may read to the end of the text, and is charged so.
    pub(crate) fn find(&self, text: &str, limit: usize, meter: &mut Meter) -> Result<Vec<Range<usize>>> {
        let mut matches = self.regex.find_iter(Input::new(text));
        let mut found: Vec<Range<usize>> = Vec::new();
        while found.len() < limit {
            self.charge_search(text.len() - found.last().map_or(0, |last| last.end), meter)?;
            let Some(next) = matches.next() else { break };
            found.push(next.range());
        }
        Ok(found)
    }

    fn charge_search(&self, bytes: usize, meter: &mut Meter) -> Result<()> {
        meter.charge(1 + self.states.saturating_mul(bytes + 1) / STEPS_PER_UNIT)
    }
}

/// The flag `x` counts too: it allows spaces, behind which an `i` would not be seen here.
fn may_ignore_case(pattern: &str) -> bool {
    pattern.split("(?").skip(1).any(|rest| {
        rest.chars()
            .take_while(|&c| c.is_ascii_alphabetic() || c == '-')
            .any(|flag| matches!(flag, 'i' | 'x'))
    })
}

fn parsing_cost(source: &str, ignores_case: bool) -> usize {
    let named_classes = source.matches(r"\p").count() + source.matches(r"\P").count();
    let folded_classes = if ignores_case { named_classes + source.matches('[').count() } else { 0 };
    500 + 8 * source.len() + 500 * named_classes + CASE_FOLDING_COST * folded_classes
}

/// In Go, `\d`, `\s`, `\w` and `\b` know only ASCII, and `\Q...\E` quotes text.
fn from_go(source: &str) -> String {
    let mut pattern = String::with_capacity(source.len());
    let mut rest = source;
    while let Some((before, after)) = rest.split_once('\\') {
        pattern.push_str(before);
        let (escape, after) = after.split_at(after.chars().next().map_or(0, char::len_utf8));
        rest = after;
        match escape {
            "d" => pattern.push_str("[0-9]"),
            "D" => pattern.push_str("[^0-9]"),
            "s" => pattern.push_str(r"[\t\n\f\r ]"),
            "S" => pattern.push_str(r"[^\t\n\f\r ]"),
            "w" => pattern.push_str("[0-9A-Za-z_]"),
            "W" => pattern.push_str("[^0-9A-Za-z_]"),
            "b" | "B" => pattern.extend([r"(?-u:\", escape, ")"]),
            "<" | ">" => pattern.push_str(escape),
            "Q" => {
                let (quoted, after) = rest.split_once(r"\E").unwrap_or((rest, ""));
                regex_syntax::escape_into(quoted, &mut pattern);
                rest = after;
            }
            _ => pattern.extend(["\\", escape]),
        }
    }
    pattern + rest
}

/// How many places in the pattern a search can be at, with counted repetitions written out.
fn states(hir: &Hir) -> usize {
    match hir.kind() {
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => 1,
        HirKind::Literal(literal) => literal.0.len(),
        HirKind::Capture(group) => states(&group.sub),
        HirKind::Repetition(repeat) => {
            let copies = repeat.max.unwrap_or(repeat.min).max(1) as usize;
            states(&repeat.sub).saturating_add(1).saturating_mul(copies)
        }
        HirKind::Concat(parts) | HirKind::Alternation(parts) => {
            parts.iter().map(states).fold(0, usize::saturating_add)
        }
    }
}

fn invalid(error: &regex_syntax::Error) -> Error {
    Error::Runtime(match error {
        regex_syntax::Error::Parse(error) => format!("invalid regular expression: {}", error.kind()),
        regex_syntax::Error::Translate(error) => format!("invalid regular expression: {}", error.kind()),
        _ => "invalid regular expression".into(),
    })
}
