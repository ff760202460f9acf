//! jq expressions that name the parts of an object to delete.
//!
//! jaq parses them. The evaluator is ours, because jaq's can be neither metered nor stopped. It knows the part
//! of jq that selects and tests: there are no definitions and no assignments, and the only loops are built in.

mod builtins;
mod eval;
mod item;
mod lower;
mod operators;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jaq_core::ops::{Cmp, Math};
use serde_json::Value;

use self::item::Item;
use crate::limits::{self, Meter};
use crate::pattern::Pattern;
use crate::prune::RemovalSet;
use crate::{Error, Result};

/// A compiled `del(...)`.
#[derive(Debug)]
pub struct Deletion {
    paths: Filter,
}

impl Deletion {
    /// Parses what would go between the parentheses of `del()`.
    pub fn compile(source: &str) -> Result<Self> {
        limits::check_length(source, limits::MAX_PATH_BYTES)?;
        Ok(Self { paths: lower::compile(source)? })
    }

    /// Deletes every part that the expression names; a missing one is fine. An error changes nothing.
    pub fn remove(&self, object: &mut Value) -> Result<()> {
        let mut removals = RemovalSet::default();
        for item in eval::evaluate(&self.paths, object, &mut Meter::new())? {
            match item {
                Item::Part(part) if std::ptr::eq(part, object) => {
                    return Err(Error::WrongType { expected: "object", found: "null" });
                }
                Item::Part(part) => removals.mark(part),
                Item::Slice(parts, _) => parts.iter().for_each(|part| removals.mark(part)),
                Item::Absent => {}
                Item::Computed(value) => {
                    return Err(Error::WrongType { expected: "path", found: crate::json::type_name(&value) });
                }
            }
        }
        removals.remove_from(object);
        Ok(())
    }
}

/// Turns one input into any number of outputs.
#[derive(Debug)]
enum Filter {
    Identity,
    Literal(Arc<Value>),
    /// Counted from the outermost binding.
    Variable(usize),
    Comma(Vec<Filter>),
    Pipe(Box<[Filter; 2]>),
    /// `source as $x | body`
    Bind(Box<[Filter; 2]>),
    /// `target[...]`. The subscripts see the input of the whole path, not `target`.
    Access {
        target: Box<Filter>,
        access: Access,
        subscripts: Vec<Filter>,
        optional: bool,
    },
    /// `[f]`
    Collect(Box<Filter>),
    /// Keys and values, in turn.
    Object(Vec<Filter>),
    /// The condition, then the two branches.
    If(Box<[Filter; 3]>),
    /// `a // b`
    Alternative(Box<[Filter; 2]>),
    /// The body and its handler.
    Try(Box<[Filter; 2]>),
    /// The input, then all that repeating the filter leads to.
    Recurse(Box<Filter>),
    /// The count and the source.
    Limit(Box<[Filter; 2]>),
    Last(Box<Filter>),
    /// From and up to.
    Range(Vec<Filter>),
    Math(Math, Vec<Filter>),
    Compare(Cmp, Vec<Filter>),
    /// `test` with a literal pattern.
    Test(Box<Pattern>),
    Call(builtins::Builtin, Vec<Filter>),
}

#[derive(Clone, Copy, Debug)]
enum Access {
    /// `[]`
    Each,
    /// `[key]`
    Index,
    /// `[from:to]`
    Slice,
    /// `getpath(keys)`
    Path,
}
