//! Sizes, optionals, and Kubernetes' functions on lists.

use std::cmp::Ordering;

use super::{ANY, BOOL, Call, Function, INT, LIST, OPTIONAL, function, method, strings};
use crate::Result;
use crate::cel::ast::Operator;
use crate::cel::operators;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("size", 1..=1, INT, size),
    method("size", 0..=0, INT, size),
    method("indexOf", 1..=2, INT, |call| index_of(call, false)),
    method("lastIndexOf", 1..=2, INT, |call| index_of(call, true)),
    method("isSorted", 0..=0, BOOL, is_sorted),
    method("min", 0..=0, ANY, |call| extreme(call, Ordering::Less)),
    method("max", 0..=0, ANY, |call| extreme(call, Ordering::Greater)),
    method("sum", 0..=0, ANY, sum),
    method("first", 0..=0, OPTIONAL, |call| end(call, <[Value]>::first)),
    method("last", 0..=0, OPTIONAL, |call| end(call, <[Value]>::last)),
    function("optional.none", 0..=0, OPTIONAL, |_| Ok(Value::Optional(None))),
    function("optional.of", 1..=1, OPTIONAL, |call| Ok(Value::optional(call.arguments.first().cloned()))),
    function("optional.ofNonZeroValue", 1..=1, OPTIONAL, |call| {
        Ok(Value::optional(call.arguments.first().filter(|value| !is_zero(value)).cloned()))
    }),
    function("optional.unwrap", 1..=1, LIST, unwrap_all),
    method("unwrapOpt", 0..=0, LIST, unwrap_all),
    method("hasValue", 0..=0, BOOL, |call| Ok(content(call, &call.arguments[0])?.is_some().into())),
    method("value", 0..=0, ANY, |call| {
        content(call, &call.arguments[0])?.cloned().ok_or_else(|| call.error("the optional is empty"))
    }),
];

fn size(call: &mut Call<'_>) -> Result<Value> {
    match &call.arguments[0] {
        Value::Bytes(bytes) => Ok(bytes.len().into()),
        Value::List(list) => Ok(list.len().into()),
        Value::Map(map) => Ok(map.len().into()),
        _ => Ok(call.string(0)?.chars().count().into()),
    }
}

fn index_of(call: &mut Call<'_>, last: bool) -> Result<Value> {
    let position = match call.arguments {
        [Value::List(_), wanted] => {
            let mut items = call.list(0)?.iter();
            let is_wanted = |item: &Value| item.equals(wanted);
            if last { items.rposition(is_wanted) } else { items.position(is_wanted) }
        }
        _ => strings::index_of(call, last)?,
    };
    Ok(position.map_or(Value::Int(-1), Value::from))
}

fn order(call: &Call<'_>, a: &Value, b: &Value) -> Result<Ordering> {
    a.order(b).ok_or_else(|| call.error(&format!("{} and {} have no order", a.type_name(), b.type_name())))
}

fn is_sorted(call: &mut Call<'_>) -> Result<Value> {
    for pair in call.list(0)?.windows(2) {
        if order(call, &pair[0], &pair[1])?.is_gt() {
            return Ok(false.into());
        }
    }
    Ok(true.into())
}

fn extreme(call: &mut Call<'_>, better: Ordering) -> Result<Value> {
    let (first, rest) = call.list(0)?.split_first().ok_or_else(|| call.error("the list is empty"))?;
    rest.iter()
        .try_fold(first, |best, item| Ok(if order(call, item, best)? == better { item } else { best }))
        .cloned()
}

fn sum(call: &mut Call<'_>) -> Result<Value> {
    match call.list(0)? {
        [] => Ok(Value::Int(0)),
        [first @ (Value::Int(_) | Value::Uint(_) | Value::Double(_) | Value::Duration(_)), rest @ ..] => rest
            .iter()
            .try_fold(first.clone(), |sum, item| operators::binary(Operator::Add, &sum, item, call.meter)),
        _ => Err(call.error("the list holds neither numbers nor durations")),
    }
}

fn end(call: &Call<'_>, pick: fn(&[Value]) -> Option<&Value>) -> Result<Value> {
    match &call.arguments[0] {
        Value::List(list) => Ok(Value::optional(pick(list).cloned())),
        _ => Err(call.mismatch()),
    }
}

fn content<'v>(call: &Call<'_>, optional: &'v Value) -> Result<Option<&'v Value>> {
    match optional {
        Value::Optional(inner) => Ok(inner.as_deref()),
        _ => Err(call.mismatch()),
    }
}

fn unwrap_all(call: &mut Call<'_>) -> Result<Value> {
    let mut present = Vec::new();
    for item in call.list(0)? {
        present.extend(content(call, item)?.cloned());
    }
    Ok(Value::list(present))
}

fn is_zero(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Bytes(bytes) => bytes.is_empty(),
        Value::List(list) => list.is_empty(),
        Value::Map(map) => map.is_empty(),
        Value::Duration(duration) => duration.is_zero(),
        other => other.as_double() == Some(0.0),
    }
}
