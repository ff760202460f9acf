//! The values that flow through a filter, and how one leads to its parts.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::Value;

use crate::error::quote;
use crate::json::{children, type_name, whole_part};
use crate::limits::{MAX_VALUE_DEPTH, Meter};
use crate::{Error, Limit, Result};

/// serde_json allocates room for eleven entries in even the smallest object.
const OBJECT_COST: usize = 16;

/// A value, and where in the object it is, if anywhere.
#[derive(Clone)]
pub(super) enum Item<'a> {
    Part(&'a Value),
    /// Some items of one of the object's arrays, and a copy of them as an array.
    Slice(&'a [Value], Arc<Value>),
    /// The null at a path that the object does not have.
    Absent,
    Computed(Arc<Value>),
}

impl Deref for Item<'_> {
    type Target = Value;

    fn deref(&self) -> &Value {
        match self {
            Self::Part(value) => value,
            Self::Slice(_, value) | Self::Computed(value) => value,
            Self::Absent => &Value::Null,
        }
    }
}

impl<'a> Item<'a> {
    /// A new value that has been paid for.
    pub(super) fn computed(value: impl Into<Value>) -> Self {
        Self::Computed(Arc::new(value.into()))
    }

    pub(super) fn is_true(&self) -> bool {
        !matches!(**self, Value::Null | Value::Bool(false))
    }

    pub(super) fn each(&self, output: &mut Vec<Self>, meter: &mut Meter) -> Result<()> {
        let count = match &**self {
            Value::Array(items) => items.len(),
            Value::Object(fields) => fields.len(),
            other => return Err(Error::Runtime(format!("cannot iterate over {}", type_name(other)))),
        };
        meter.charge(count)?;
        match *self {
            Self::Part(value) => output.extend(children(value).map(Self::Part)),
            Self::Slice(items, _) => output.extend(items.iter().map(Self::Part)),
            _ => {
                charge_size(self, meter)?;
                output.extend(children(self).cloned().map(Self::computed));
            }
        }
        Ok(())
    }

    pub(super) fn index(&self, key: &Value, meter: &mut Meter) -> Result<Self> {
        charge_size(key, meter)?;
        let found = match *self {
            Self::Part(value) => lookup(value, key)?,
            Self::Slice(items, _) if key.is_number() => {
                position(key, items.len()).and_then(|index| items.get(index))
            }
            Self::Absent => None,
            _ => return copy(lookup(self, key)?.unwrap_or(&Value::Null), meter).map(Self::computed),
        };
        Ok(found.map_or(Self::Absent, Self::Part))
    }

    pub(super) fn slice(&self, from: &Value, to: &Value, meter: &mut Meter) -> Result<Self> {
        charge_size(self, meter)?;
        let bounds = |length: usize| {
            let bound = |value: &Value, open| match value {
                Value::Null => Ok(open),
                Value::Number(_) => Ok(position(value, length).unwrap_or(0).min(length)),
                other => Err(Error::Runtime(format!("cannot slice with {}", type_name(other)))),
            };
            let start = bound(from, 0)?;
            Ok::<_, Error>(start..bound(to, length)?.max(start))
        };
        let within = |items: &'a [Value]| {
            let items = &items[bounds(items.len())?];
            Ok(Self::Slice(items, Arc::new(items.into())))
        };
        match (self, &**self) {
            (Self::Part(Value::Array(items)), _) => within(items),
            (Self::Slice(items, _), _) => within(items),
            (Self::Computed(_), Value::Null) => Ok(self.clone()),
            (_, Value::Null) => Ok(Self::Absent),
            (_, Value::Array(items)) => Ok(Self::computed(&items[bounds(items.len())?])),
            (_, Value::String(text)) => {
                let range = bounds(text.chars().count())?;
                Ok(Self::computed(text.chars().skip(range.start).take(range.len()).collect::<String>()))
            }
            (_, other) => Err(Error::Runtime(format!("cannot slice {}", type_name(other)))),
        }
    }
}

fn lookup<'v>(value: &'v Value, key: &Value) -> Result<Option<&'v Value>> {
    match (value, key) {
        (Value::Null, Value::String(_) | Value::Number(_)) => Ok(None),
        (Value::Object(fields), Value::String(key)) => Ok(fields.get(key)),
        (Value::Array(items), Value::Number(_)) => {
            Ok(position(key, items.len()).and_then(|index| items.get(index)))
        }
        (_, Value::String(key)) => {
            Err(Error::Runtime(format!("cannot index {} with {}", type_name(value), quote(key))))
        }
        _ => Err(Error::Runtime(format!("cannot index {} with {}", type_name(value), type_name(key)))),
    }
}

/// A negative index counts from the end. One before the start has no position.
fn position(index: &Value, length: usize) -> Option<usize> {
    let index = whole_part(index.as_f64()?);
    let position = if index < 0 { index + length as i128 } else { index };
    (position >= 0).then(|| usize::try_from(position).unwrap_or(usize::MAX))
}

/// Pays for visiting or copying all of `value`, and makes sure that recursing over it is safe.
pub(super) fn charge_size(value: &Value, meter: &mut Meter) -> Result<()> {
    fn visit(value: &Value, room: usize, meter: &mut Meter) -> Result<()> {
        let room = room.checked_sub(1).ok_or(Limit::Depth)?;
        match value {
            Value::String(text) => meter.charge_text(text.len())?,
            Value::Object(fields) => {
                meter.charge(OBJECT_COST)?;
                fields.keys().try_for_each(|key| meter.charge_text(key.len()))?;
            }
            _ => meter.charge(1)?,
        }
        children(value).try_for_each(|child| visit(child, room, meter))
    }
    visit(value, MAX_VALUE_DEPTH, meter)
}

pub(super) fn copy(value: &Value, meter: &mut Meter) -> Result<Value> {
    charge_size(value, meter).map(|()| value.clone())
}
