//! JSONPath in `kubectl`'s dialect, which is not that of RFC 9535.

mod eval;
mod parser;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::Result;
use crate::limits::{self, Meter};
use crate::prune::RemovalSet;

/// A path that reads values.
#[derive(Clone, Debug)]
pub struct Path {
    steps: Vec<Step>,
}

impl Path {
    /// Parses one path, with or without braces around it.
    pub fn compile(source: &str) -> Result<Self> {
        limits::check_length(source, limits::MAX_PATH_BYTES)?;
        Ok(Self { steps: parser::parse(source)? })
    }

    /// Every match, nulls included. A missing field matches nothing, but an index past the end is an error.
    ///
    /// The size of the matches counts towards the cost limit, so they are safe to copy or print.
    pub fn find<'a>(&self, object: &'a Value) -> Result<Vec<&'a Value>> {
        let mut meter = Meter::new();
        let matches = eval::follow(&self.steps, vec![object], &mut meter)?;
        // A short path can match one large value thousands of times, and the caller will copy each.
        matches.iter().try_for_each(|found| eval::charge_size(found, &mut meter))?;
        Ok(matches)
    }
}

/// A path that names fields to remove: its last segment is a key, taken from every match of the rest.
#[derive(Clone, Debug)]
pub struct RemovalPath {
    path: Path,
}

impl RemovalPath {
    /// As in OCM, a last segment such as `ports[0]` or `*` is a key like any other, so no list item is removed.
    pub fn compile(source: &str) -> Result<Self> {
        let whole = Path::compile(source);
        if let Ok(Path { steps }) = &whole
            && let Some(Step::Field(_) | Step::Quoted { .. }) = steps.last()
        {
            return whole.map(|path| Self { path });
        }
        let split = parser::without_braces(source)
            .rsplit_once('.')
            .filter(|_| source.len() <= limits::MAX_PATH_BYTES);
        match split.and_then(|(rest, key)| Some((parser::parse(rest).ok()?, key))) {
            Some((mut steps, key)) => {
                steps.push(Step::Field(key.into()));
                Ok(Self { path: Path { steps } })
            }
            None => {
                whole.and(Err(crate::Error::Compile("a path to remove must end in a field's name".into())))
            }
        }
    }

    /// Removes the fields. After an error, `object` is unchanged.
    pub fn remove(&self, object: &mut Value) -> Result<()> {
        let mut removals = RemovalSet::default();
        eval::follow(&self.path.steps, vec![object], &mut Meter::new())?
            .into_iter()
            .for_each(|field| removals.mark(field));
        removals.remove_from(object);
        Ok(())
    }
}

#[derive(Clone, Debug)]
enum Step {
    /// `.name`
    Field(String),
    /// `['a.b']`: the key `a.b`, or else `.a.b`, which is all that `kubectl` tries.
    Quoted { key: String, segments: Vec<String> },
    /// `.*`
    Children,
    /// `..`
    Descendants,
    /// `[1]`
    Index(isize),
    /// `[1:5:2]` and `[*]`
    Slice { start: Option<isize>, end: Option<isize>, stride: usize },
    /// `[a,b]`
    Union(Vec<Step>),
    /// `[?(@.a)]`
    Exists(Vec<Step>),
    /// `[?(@.a == 1)]`
    Compare(Operand, Comparison, Operand),
}

#[derive(Clone, Debug)]
enum Operand {
    Literal(Value),
    Path(Vec<Step>),
}

#[derive(Clone, Copy, Debug)]
enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}
