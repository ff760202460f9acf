//! A parsed document, with the source line of each value. A YAML alias shares its anchor's content, and is expanded
//! only when the tree is converted to JSON.

use std::collections::BTreeMap;
use std::rc::Rc;

use serde_json::Value;

use crate::limits::ExpandedSize;

/// One value of a document, and the line that it is on. Clones share the content.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub line: usize,
    shared: Rc<(Content, ExpandedSize)>,
}

/// What a [`Node`] holds.
#[derive(Debug)]
pub(crate) enum Content {
    Scalar(Value),
    List(Vec<Node>),
    /// Sorted by key. A slice takes a tenth of the memory of a small `BTreeMap`.
    Map(Box<[(String, Node)]>),
}

impl Node {
    pub(crate) fn scalar(line: usize, value: Value) -> Self {
        let size = ExpandedSize { nodes: 1, bytes: value.as_str().map_or(0, str::len), depth: 0 };
        Self { line, shared: Rc::new((Content::Scalar(value), size)) }
    }

    pub(crate) fn list(line: usize, items: Vec<Node>) -> Self {
        let size = collection_size(items.iter());
        Self { line, shared: Rc::new((Content::List(items), size)) }
    }

    pub(crate) fn map(line: usize, entries: BTreeMap<String, Node>) -> Self {
        let mut size = collection_size(entries.values());
        size.nodes += entries.len();
        size.bytes += entries.keys().map(String::len).sum::<usize>();
        Self { line, shared: Rc::new((Content::Map(entries.into_iter().collect()), size)) }
    }

    pub(crate) fn content(&self) -> &Content {
        &self.shared.0
    }

    pub(crate) fn expanded_size(&self) -> ExpandedSize {
        self.shared.1
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.content(), Content::Scalar(Value::Null))
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        match self.content() {
            Content::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    /// The value of a map's key, unless it is null.
    pub(crate) fn get(&self, key: &str) -> Option<&Node> {
        let Content::Map(entries) = self.content() else { return None };
        entries.iter().find(|(name, node)| name == key && !node.is_null()).map(|(_, node)| node)
    }

    /// Whether a map has the key, even with a null value.
    pub(crate) fn has(&self, key: &str) -> bool {
        matches!(self.content(), Content::Map(entries) if entries.iter().any(|(name, _)| name == key))
    }

    /// The line of the field at a path like `spec.ports[0].name`, or of as much of the path as exists.
    pub(crate) fn line_of(&self, path: &str) -> usize {
        self.step(path.trim_start_matches('.')).map_or(self.line, |(child, rest)| child.line_of(rest))
    }

    /// The child that `path` begins with, and the rest of the path.
    fn step<'a>(&self, path: &'a str) -> Option<(&Node, &'a str)> {
        let bracketed = path.strip_prefix('[').and_then(|path| path.split_once(']'));
        match (self.content(), bracketed) {
            (Content::Scalar(_), _) | (Content::List(_), None) => None,
            (Content::Map(_), Some((key, rest))) => Some((self.get(key)?, rest)),
            // Keys may hold dots, so the longest one that fits is meant.
            (Content::Map(entries), None) => (entries.iter().rev())
                .filter_map(|(key, node)| Some((node, path.strip_prefix(key.as_str())?)))
                .find(|(_, rest)| rest.is_empty() || rest.starts_with(['.', '['])),
            (Content::List(items), Some((index, rest))) => {
                let item = match index.split(',').next()?.split_once('=') {
                    // Server-side apply names an item by its key, as in `[name="web"]`.
                    Some((key, value)) => {
                        let wanted = Some(value.trim_matches('"'));
                        items.iter().find(|item| item.get(key).and_then(Node::as_str) == wanted)
                    }
                    None => items.get(index.parse::<usize>().ok()?),
                };
                Some((item?, rest))
            }
        }
    }

    /// The node's type, for messages.
    pub(crate) fn type_name(&self) -> &'static str {
        match self.content() {
            Content::Scalar(Value::Null) => "nothing",
            Content::Scalar(Value::Bool(_)) => "a boolean",
            Content::Scalar(Value::Number(_)) => "a number",
            Content::Scalar(_) => "a string",
            Content::List(_) => "a list",
            Content::Map(_) => "a map",
        }
    }

    pub(crate) fn to_value(&self) -> Value {
        match self.content() {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Node::to_value).collect(),
            Content::Map(entries) => {
                entries.iter().map(|(key, node)| (key.clone(), node.to_value())).collect()
            }
        }
    }
}

fn collection_size<'a>(children: impl Iterator<Item = &'a Node>) -> ExpandedSize {
    children.map(Node::expanded_size).fold(ExpandedSize { nodes: 1, bytes: 0, depth: 0 }, |sum, child| {
        ExpandedSize {
            nodes: sum.nodes + child.nodes,
            bytes: sum.bytes + child.bytes,
            depth: sum.depth.max(child.depth + 1),
        }
    })
}
