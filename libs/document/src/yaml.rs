//! Builds trees from the YAML parser's events.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser, ScalarStyle, ScanError, StrInput, Tag};

use crate::hint::NO_BREAK_SPACE;
use crate::limits::LimitUsage;
use crate::tree::{Content, Node};
use crate::{Error, Problem, Result, scalar};

/// What `convert` makes of the root of each document in `text`.
pub(crate) fn read<T>(text: &str, convert: impl Fn(&Node) -> T) -> Result<Vec<T>> {
    let mut options = Options::default();
    options.emit_comments = false;
    let parser = Parser::new_from_str_with_options(text, options);
    let mut reader = Reader { parser, anchors: BTreeMap::new(), usage: LimitUsage::default(), end_line: 0 };
    let mut roots = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(roots),
            (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => reader.anchors.clear(),
            (event, line) => roots.push(convert(&reader.node(event, line, 0)?)),
        }
    }
}

/// Builds nodes from the parser's events, expanding aliases and enforcing the limits on size and depth.
struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Node>,
    usage: LimitUsage,
    /// The line on which the latest event ended.
    end_line: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<(Event<'a>, usize)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.end_line = span.end.line();
                Ok((event, span.start.line()))
            }
            Some(Err(error)) => Err(syntax(&error)),
            None => Err(Problem::Syntax("the file ends too soon".into()).into()),
        }
    }

    /// Reads the node that starts with `event`.
    fn node(&mut self, event: Event<'a>, line: usize, depth: usize) -> Result<Node> {
        if let Event::Alias(anchor) = event {
            return self.alias(anchor, line, depth).map_err(|problem| problem.at(line));
        }
        self.usage.node(depth).map_err(|problem| problem.at(line))?;
        let anchor = event.anchor_id();
        let node = match event {
            Event::Scalar(text, style, _, tag) => {
                Node::scalar(line, resolve(&text, style, tag.as_deref()).map_err(|problem| problem.at(line))?)
            }
            Event::SequenceStart(..) => Node::list(line, self.items(depth + 1)?),
            Event::MappingStart(..) => Node::map(line, self.entries(depth + 1)?),
            _ => return Err(Problem::Syntax("expected a value".into()).at(line)),
        };
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn alias(&mut self, anchor: usize, line: usize, depth: usize) -> Result<Node, Problem> {
        // The parser refuses unknown anchors, so one that is not here yet is still being read.
        let mut node =
            self.anchors.get(&anchor).ok_or(Problem::NotJson("an anchor contains itself"))?.clone();
        self.usage.alias(node.expanded_size(), depth)?;
        node.line = line;
        Ok(node)
    }

    fn items(&mut self, depth: usize) -> Result<Vec<Node>> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                (Event::SequenceEnd, _) => return Ok(items),
                (event, line) => items.push(self.node(event, line, depth)?),
            }
        }
    }

    /// Refuses two mistakes that are valid YAML but change a field's name: indenting with no-break spaces, and a `//`
    /// comment, which becomes part of the key below it.
    fn check_key(&self, key: &Event<'_>, line: usize, depth: usize) -> Result<()> {
        let Some((text, ScalarStyle::Plain)) = key.scalar() else { return Ok(()) };
        let cause = if depth == 1 && text.starts_with(NO_BREAK_SPACE) {
            "a key is not indented with spaces"
        } else if text.starts_with("//") && self.end_line > line {
            "a key runs over several lines"
        } else {
            return Ok(());
        };
        Err(Problem::Syntax(cause.into()).at(line))
    }

    fn entries(&mut self, depth: usize) -> Result<BTreeMap<String, Node>> {
        let mut entries = BTreeMap::new();
        // A key may replace a merged one, but not one that was written out.
        let mut written = BTreeSet::new();
        loop {
            let (event, line) = self.next()?;
            self.check_key(&event, line, depth)?;
            let key = match event {
                Event::MappingEnd => return Ok(entries),
                _ if is_merge_key(&event) => None,
                _ => Some(key_text(&self.node(event, line, depth)?)?),
            };
            let (event, value_line) = self.next()?;
            let mut value = self.node(event, value_line, depth)?;
            // People look for a field where its key is, and a block begins below that.
            value.line = line;
            match key {
                None => merge(&value, &mut entries, &mut self.usage)?,
                Some(key) if written.insert(key.clone()) => drop(entries.insert(key, value)),
                Some(key) => return Err(Problem::duplicate(&key).at(line)),
            }
        }
    }
}

fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, Problem> {
    match tag {
        Some(tag) => scalar::tagged(&tag.suffix_in_namespace("tag:yaml.org,2002:").unwrap_or_default(), text),
        None if style == ScalarStyle::Plain => scalar::plain(text),
        None => Ok(text.into()),
    }
}

fn is_merge_key(event: &Event<'_>) -> bool {
    event.scalar() == Some(("<<", ScalarStyle::Plain))
        && event.tag().is_none_or(|tag| tag.suffix() == "merge")
}

fn key_text(key: &Node) -> Result<String> {
    match key.content() {
        Content::Scalar(Value::String(text)) => Ok(text.clone()),
        Content::Scalar(value @ (Value::Bool(_) | Value::Number(_))) => Ok(value.to_string()),
        Content::Scalar(_) => Err(Problem::NotJson("a key is empty or null; put it in quotes").at(key.line)),
        _ => Err(Problem::NotJson("a key is a list or a map; is this a template that was not rendered?")
            .at(key.line)),
    }
}

/// As in `kubectl`, merged keys replace those above the `<<`, and the first of several maps wins.
fn merge(value: &Node, entries: &mut BTreeMap<String, Node>, usage: &mut LimitUsage) -> Result<()> {
    let sources = match value.content() {
        Content::List(items) => items.as_slice(),
        _ => std::slice::from_ref(value),
    };
    for source in sources.iter().rev() {
        let Content::Map(merged) = source.content() else {
            let expected = "a map or a list of maps";
            let found = source.type_name();
            return Err(Problem::WrongType { field: "the value of <<", expected, found }.at(source.line));
        };
        let key_bytes = merged.iter().map(|(key, _)| key.len()).sum();
        usage.copy(merged.len(), key_bytes).map_err(|problem| problem.at(source.line))?;
        entries.extend(merged.iter().cloned());
    }
    Ok(())
}

fn syntax(error: &ScanError) -> Error {
    let problem = match error.kind() {
        ErrorKind::RecursionLimitExceeded => Problem::TooDeep,
        _ => Problem::Syntax(error.info()),
    };
    problem.at(error.marker().line())
}
