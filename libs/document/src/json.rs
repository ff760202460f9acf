//! Builds trees from JSON values that follow one another.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::{fmt, io};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::limits::LimitUsage;
use crate::tree::Node;
use crate::{Error, Problem, Result, scalar};

/// The root of each value in `text`.
pub(crate) fn read<T>(text: &str, convert: impl Fn(&Node) -> T) -> Result<Vec<T>> {
    let state = State::default();
    let mut json =
        serde_json::Deserializer::from_reader(LineCountingReader { rest: text.as_bytes(), state: &state });
    let mut roots = Vec::new();
    while json.end().is_err() {
        let root = Builder { state: &state, depth: 0 }.deserialize(&mut json);
        roots.push(convert(&root.map_err(|error| state.refusal.take().unwrap_or_else(|| syntax(&error)))?));
    }
    Ok(roots)
}

/// What the [`LineCountingReader`] and the [`Builder`]s of one text share.
#[derive(Default)]
struct State {
    line_breaks: Cell<usize>,
    usage: RefCell<LimitUsage>,
    /// Our own reason to stop, which serde's errors cannot carry.
    refusal: Cell<Option<Error>>,
}

/// serde_json tells a visitor no positions, so the text is fed to it a byte at a time and lines are counted.
struct LineCountingReader<'a> {
    rest: &'a [u8],
    state: &'a State,
}

impl io::Read for LineCountingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (Some(slot), [byte, rest @ ..]) = (buffer.first_mut(), self.rest) else { return Ok(0) };
        *slot = *byte;
        self.rest = rest;
        self.state.line_breaks.update(|count| count + usize::from(*byte == b'\n'));
        Ok(1)
    }
}

/// The serde visitor that builds the node for one JSON value, `depth` levels down.
#[derive(Clone, Copy)]
struct Builder<'a> {
    state: &'a State,
    depth: usize,
}

impl Builder<'_> {
    fn line(self) -> usize {
        self.state.line_breaks.get() + 1
    }

    fn refuse<E: de::Error>(self, problem: Problem) -> E {
        self.state.refusal.set(Some(problem.at(self.line())));
        E::custom("refused")
    }

    fn count<E: de::Error>(self) -> Result<(), E> {
        self.state.usage.borrow_mut().node(self.depth).map_err(|problem| self.refuse(problem))
    }

    fn scalar<E>(self, value: impl Into<Value>) -> Result<Node, E> {
        Ok(Node::scalar(self.line(), value.into()))
    }

    fn child(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Builder<'_> {
    type Value = Node;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.count()?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Builder<'_> {
    type Value = Node;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.scalar(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.scalar(i64::try_from(value).map_or(Value::from(value as f64), Value::from))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.scalar(scalar::float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let line = self.line();
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(self.child())? {
            items.push(item);
        }
        Ok(Node::list(line, items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Node, A::Error> {
        let line = self.line();
        let mut entries = BTreeMap::new();
        while let Some(key) = access.next_key::<String>()? {
            self.count()?;
            if entries.contains_key(&key) {
                return Err(self.refuse(Problem::duplicate(&key)));
            }
            entries.insert(key, access.next_value_seed(self.child())?);
        }
        Ok(Node::map(line, entries))
    }
}

fn syntax(error: &serde_json::Error) -> Error {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(message.as_str(), |(cause, _)| cause);
    Problem::Syntax(cause.into()).at(error.line())
}
