//! What the operators do.

use std::cmp::Ordering;

use super::ast::Operator;
use super::library::time;
use super::value::Value;
use crate::error::quote;
use crate::limits::Meter;
use crate::{Error, Result};

/// Reads a field or an item. Once one step of a chain is optional, all later ones are.
pub(super) fn access(operand: &Value, key: &Value, optional: bool) -> Result<Value> {
    let found = match operand {
        Value::Optional(None) => return Ok(Value::Optional(None)),
        Value::Optional(Some(inner)) => return access(inner, key, true),
        Value::Map(map) => map.find(key),
        Value::List(list) => {
            let type_error =
                || Error::Runtime(format!("a list has no fields, and no index of type {}", key.type_name()));
            usize::try_from(key.whole_number().ok_or_else(type_error)?).ok().and_then(|index| list.get(index))
        }
        _ => None,
    };
    match found {
        _ if optional => Ok(Value::optional(found.cloned())),
        Some(value) => Ok(value.clone()),
        None => Err(Error::Runtime(match (operand, key) {
            (Value::List(list), _) => format!("index out of range in a list of {}", list.len()),
            (Value::Map(_), Value::String(key)) => format!("no such key: {}", quote(key)),
            (_, Value::String(key)) => format!("no such key: {} in a {}", quote(key), operand.type_name()),
            _ => format!("no such {} key in a {}", key.type_name(), operand.type_name()),
        })),
    }
}

pub(super) fn negate(value: &Value) -> Result<Value> {
    match value {
        Value::Int(number) => number.checked_neg().map(Value::Int).ok_or_else(overflow),
        Value::Double(number) => Ok(Value::Double(-number)),
        other => Err(Error::Runtime(format!("-{} is not defined", other.type_name()))),
    }
}

pub(super) fn binary(operator: Operator, left: &Value, right: &Value, meter: &mut Meter) -> Result<Value> {
    let holds: fn(Ordering) -> bool = match operator {
        Operator::Equal | Operator::NotEqual => {
            meter.charge(left.weight().min(right.weight()) - 1)?;
            return Ok((left.equals(right) == (operator == Operator::Equal)).into());
        }
        Operator::In => return contains(right, left, meter).map(Value::Bool),
        Operator::Less => Ordering::is_lt,
        Operator::LessOrEqual => Ordering::is_le,
        Operator::Greater => Ordering::is_gt,
        Operator::GreaterOrEqual => Ordering::is_ge,
        _ => return arithmetic(operator, left, right, meter),
    };
    let order = left.order(right).ok_or_else(|| undefined(operator, left, right))?;
    meter.charge(left.weight().min(right.weight()) - 1)?;
    Ok(holds(order).into())
}

fn contains(collection: &Value, item: &Value, meter: &mut Meter) -> Result<bool> {
    match collection {
        Value::List(list) => {
            meter.charge(collection.weight().min(item.weight().saturating_mul(list.len())))?;
            Ok(list.iter().any(|other| other.equals(item)))
        }
        Value::Map(map) => meter.charge(item.weight()).map(|()| map.find(item).is_some()),
        _ => Err(undefined(Operator::In, item, collection)),
    }
}

fn arithmetic(operator: Operator, left: &Value, right: &Value, meter: &mut Meter) -> Result<Value> {
    use Operator::{Add, Divide, Multiply, Subtract};
    match (left, operator, right) {
        (&Value::Int(a), _, &Value::Int(b)) => integer(operator, a.into(), b.into()).map(Value::Int),
        (&Value::Uint(a), _, &Value::Uint(b)) => integer(operator, a.into(), b.into()).map(Value::Uint),
        (Value::Double(a), Add, Value::Double(b)) => Ok(Value::Double(a + b)),
        (Value::Double(a), Subtract, Value::Double(b)) => Ok(Value::Double(a - b)),
        (Value::Double(a), Multiply, Value::Double(b)) => Ok(Value::Double(a * b)),
        (Value::Double(a), Divide, Value::Double(b)) => Ok(Value::Double(a / b)),
        (Value::String(a), Add, Value::String(b)) => {
            meter.charge_text(a.len() + b.len()).map(|()| [&**a, &**b].concat().into())
        }
        (Value::Bytes(a), Add, Value::Bytes(b)) => {
            meter.charge_text(a.len() + b.len()).map(|()| Value::Bytes([&**a, &**b].concat().into()))
        }
        (Value::List(a), Add, Value::List(b)) => {
            meter.charge(a.len() + b.len()).map(|()| Value::list([&***a, &***b].concat()))
        }
        (&Value::Duration(a), Add, &Value::Duration(b)) => time::duration(a.checked_add(b)),
        (&Value::Duration(a), Subtract, &Value::Duration(b)) => time::duration(a.checked_sub(b)),
        (&Value::Timestamp(a), Subtract, &Value::Timestamp(b)) => time::duration(Some(a.duration_since(b))),
        (&Value::Timestamp(at), Add, &Value::Duration(by))
        | (&Value::Duration(by), Add, &Value::Timestamp(at)) => time::timestamp(at.checked_add(by).ok()),
        (&Value::Timestamp(at), Subtract, &Value::Duration(by)) => time::timestamp(at.checked_sub(by).ok()),
        _ => Err(undefined(operator, left, right)),
    }
}

fn integer<T: TryFrom<i128>>(operator: Operator, a: i128, b: i128) -> Result<T> {
    let exact = match operator {
        Operator::Add => a.checked_add(b),
        Operator::Subtract => a.checked_sub(b),
        Operator::Multiply => a.checked_mul(b),
        _ if b == 0 => return Err(Error::runtime("division by zero")),
        Operator::Divide => a.checked_div(b),
        _ => a.checked_rem(b),
    };
    exact.and_then(|exact| T::try_from(exact).ok()).ok_or_else(overflow)
}

fn overflow() -> Error {
    Error::runtime("integer overflow")
}

fn undefined(operator: Operator, left: &Value, right: &Value) -> Error {
    Error::Runtime(operator.undefined_for(left.type_name(), right.type_name()))
}
