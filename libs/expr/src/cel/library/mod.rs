//! The functions that expressions may call, and how a call reaches one.

mod collections;
mod convert;
mod format;
mod named_formats;
mod network;
mod ocm;
mod quantity;
mod strings;
pub(super) mod time;
mod url;
mod version;

use std::ops::RangeInclusive;
use std::sync::Arc;

pub(super) use self::named_formats::NamedFormat;
pub use self::quantity::ParsedQuantity;
use super::value::Value;
use super::{Dialect, Variables};
use crate::error::quote;
use crate::limits::Meter;
use crate::pattern::Pattern;
use crate::{Error, Result};

const COMMON: [&[Function]; 10] = [
    collections::FUNCTIONS,
    convert::FUNCTIONS,
    format::FUNCTIONS,
    named_formats::FUNCTIONS,
    network::FUNCTIONS,
    quantity::FUNCTIONS,
    strings::FUNCTIONS,
    time::FUNCTIONS,
    url::FUNCTIONS,
    version::FUNCTIONS,
];

const ANY: Option<&str> = None;
const BOOL: Option<&str> = Some("bool");
const DOUBLE: Option<&str> = Some("double");
const INT: Option<&str> = Some("int");
const LIST: Option<&str> = Some("list");
const OPTIONAL: Option<&str> = Some("optional_type");
const STRING: Option<&str> = Some("string");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Style {
    /// `name(a, b)`
    Function,
    /// `a.name(b)`
    Method,
}

type Body = fn(&mut Call<'_>) -> Result<Value>;
type Arity = RangeInclusive<usize>;

#[derive(Debug)]
pub(super) struct Function {
    name: &'static str,
    style: Style,
    /// How many arguments go between the parentheses.
    arity: Arity,
    /// The type of the result, where it is always the same.
    pub returns: Option<&'static str>,
    body: Body,
}

const fn function(name: &'static str, arity: Arity, returns: Option<&'static str>, body: Body) -> Function {
    Function { name, style: Style::Function, arity, returns, body }
}

const fn method(name: &'static str, arity: Arity, returns: Option<&'static str>, body: Body) -> Function {
    Function { name, style: Style::Method, arity, returns, body }
}

/// Whether some function's name is `name`, a dot and more.
pub(super) fn is_namespace(name: &str) -> bool {
    COMMON
        .into_iter()
        .flatten()
        .any(|known| known.name.split_once('.').is_some_and(|(prefix, _)| prefix == name))
}

/// Finds a function, or says why not. `arguments` counts a method's receiver.
pub(super) fn resolve(
    dialect: Dialect,
    name: &str,
    style: Style,
    arguments: usize,
) -> Result<&'static Function, String> {
    let named =
        || COMMON.into_iter().flatten().chain(ocm::functions(dialect)).filter(|known| known.name == name);
    let Some(function) = named().find(|known| known.style == style) else {
        return Err(match named().next().map(|known| known.style) {
            Some(Style::Method) => format!("{name} is called on a value, as in x.{name}()"),
            Some(Style::Function) => format!("{name} is called with a value, as in {name}(x)"),
            None => format!("unknown function {}", quote(name)),
        });
    };
    let given = arguments - usize::from(style == Style::Method);
    match (function.arity.start(), function.arity.end()) {
        _ if function.arity.contains(&given) => Ok(function),
        (1, 1) => Err(format!("{name}() takes 1 argument, not {given}")),
        (least, most) if least == most => Err(format!("{name}() takes {least} arguments, not {given}")),
        (least, most) => Err(format!("{name}() takes {least} to {most} arguments, not {given}")),
    }
}

impl Function {
    pub(super) fn call(
        &'static self,
        arguments: &[Value],
        variables: &Variables<'_>,
        meter: &mut Meter,
    ) -> Result<Value> {
        (self.body)(&mut Call { function: self, arguments, variables, meter })
    }
}

/// One call. Taking a string or a list from it pays for one pass over that argument, and so for a result of
/// its size. A function that can do or make more charges `meter` for that first.
struct Call<'a> {
    function: &'static Function,
    /// As many as the function's arity allows.
    arguments: &'a [Value],
    variables: &'a Variables<'a>,
    meter: &'a mut Meter,
}

impl<'a> Call<'a> {
    /// An argument of any type, paid for in full.
    fn value(&mut self, index: usize) -> Result<&'a Value> {
        let value = self.arguments.get(index).ok_or_else(|| self.mismatch())?;
        self.meter.charge(value.weight()).map(|()| value)
    }

    fn string(&mut self, index: usize) -> Result<&'a str> {
        match self.value(index)? {
            Value::String(text) => Ok(text),
            _ => Err(self.mismatch()),
        }
    }

    fn list(&mut self, index: usize) -> Result<&'a [Value]> {
        match self.value(index)? {
            Value::List(list) => Ok(list),
            _ => Err(self.mismatch()),
        }
    }

    /// An int, if the argument was given.
    fn int(&self, index: usize) -> Result<Option<i64>> {
        match self.arguments.get(index) {
            None => Ok(None),
            Some(&Value::Int(number)) => Ok(Some(number)),
            Some(_) => Err(self.mismatch()),
        }
    }

    /// A limit on a count. One that is absent or negative is none.
    fn limit(&self, index: usize) -> Result<usize> {
        Ok(self.int(index)?.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX))
    }

    fn pattern(&mut self, index: usize) -> Result<Arc<Pattern>> {
        match self.arguments.get(index) {
            Some(Value::Pattern(pattern)) => Ok(pattern.clone()),
            _ => Pattern::compile(self.string(index)?, self.meter).map(Arc::new),
        }
    }

    fn mismatch(&self) -> Error {
        let types: Vec<_> = self.arguments.iter().map(Value::type_name).collect();
        let name = self.function.name;
        Error::Runtime(match (self.function.style, types.as_slice()) {
            (Style::Method, [receiver, rest @ ..]) => {
                format!("{receiver}.{name}({}) is not defined", rest.join(", "))
            }
            _ => format!("{name}({}) is not defined", types.join(", ")),
        })
    }

    fn error(&self, cause: &str) -> Error {
        Error::Runtime(format!("{}(): {cause}", self.function.name))
    }
}
