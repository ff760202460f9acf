//! jq's arithmetic and its order of values.

use std::cmp::Ordering;

use jaq_core::ops::{Cmp, Math};
use serde_json::{Number, Value};

use super::item::charge_size;
use crate::json::{compare_numbers, type_name, whole_part};
use crate::limits::Meter;
use crate::{Error, Result};

pub(super) fn compare(operator: Cmp, left: &Value, right: &Value, meter: &mut Meter) -> Result<bool> {
    // Types that differ decide at once, so `.spec != null` does not pay for all of `.spec`.
    if rank(left) == rank(right) {
        charge_size(left, meter)?;
        charge_size(right, meter)?;
    }
    Ok(operator.run(&order(left, right), &Ordering::Equal))
}

/// Both values must have passed `charge_size`.
pub(super) fn order(left: &Value, right: &Value) -> Ordering {
    fn pairwise<'v>(a: impl Iterator<Item = &'v Value>, b: impl Iterator<Item = &'v Value>) -> Ordering {
        a.zip(b).map(|(a, b)| order(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }
    match (left, right) {
        (Value::Bool(a), Value::Bool(b)) => a.cmp(b),
        (Value::Number(a), Value::Number(b)) => compare_numbers(a, b),
        (Value::String(a), Value::String(b)) => a.cmp(b),
        (Value::Array(a), Value::Array(b)) => pairwise(a.iter(), b.iter()).then(a.len().cmp(&b.len())),
        (Value::Object(a), Value::Object(b)) => {
            a.keys().cmp(b.keys()).then_with(|| pairwise(a.values(), b.values()))
        }
        _ => rank(left).cmp(&rank(right)),
    }
}

fn rank(value: &Value) -> u8 {
    match value {
        Value::Null => 0,
        Value::Bool(_) => 1,
        Value::Number(_) => 2,
        Value::String(_) => 3,
        Value::Array(_) => 4,
        Value::Object(_) => 5,
    }
}

pub(super) fn math(operator: Math, left: &Value, right: &Value, meter: &mut Meter) -> Result<Value> {
    charge_size(left, meter)?;
    charge_size(right, meter)?;
    match (left, operator, right) {
        (Value::Number(a), _, Value::Number(b)) => arithmetic(operator, a, b)
            .ok_or_else(|| Error::runtime("division by zero, or a number out of range")),
        (Value::Null, Math::Add, other) | (other, Math::Add, Value::Null) => Ok(other.clone()),
        (Value::String(a), Math::Add, Value::String(b)) => Ok([a.as_str(), b].concat().into()),
        (Value::Array(a), Math::Add, Value::Array(b)) => Ok([a.as_slice(), b].concat().into()),
        (Value::Object(a), Math::Add, Value::Object(b)) => {
            Ok(a.clone().into_iter().chain(b.clone()).collect())
        }
        (Value::Array(a), Math::Sub, Value::Array(b)) => {
            let mut kept = Vec::new();
            for item in a {
                charge_size(right, meter)?;
                kept.extend(b.iter().all(|other| order(item, other).is_ne()).then(|| item.clone()));
            }
            Ok(kept.into())
        }
        (Value::String(text), Math::Mul, Value::Number(times))
        | (Value::Number(times), Math::Mul, Value::String(text)) => {
            let Ok(times) = usize::try_from(whole_part(times.as_f64().unwrap_or(0.0)).min(u32::MAX.into()))
            else {
                return Ok(Value::Null);
            };
            meter.charge_text(text.len().saturating_mul(times)).map(|()| text.repeat(times).into())
        }
        (Value::String(text), Math::Div, Value::String(separator)) => split(text, separator, meter),
        _ => Err(Error::Runtime(format!(
            "{} {} {} is not defined",
            type_name(left),
            operator.as_str(),
            type_name(right)
        ))),
    }
}

fn arithmetic(operator: Math, a: &Number, b: &Number) -> Option<Value> {
    let exact = a.as_i64().zip(b.as_i64()).and_then(|(a, b)| match operator {
        Math::Add => a.checked_add(b),
        Math::Sub => a.checked_sub(b),
        Math::Mul => a.checked_mul(b),
        Math::Div => a.checked_div(b).filter(|_| a % b == 0),
        Math::Rem => a.checked_rem(b),
    });
    let a = a.as_f64()?;
    let b = b.as_f64()?;
    let approximate = if operator == Math::Rem { a.trunc() % b.trunc() } else { operator.run(a, b) };
    exact.map(Value::from).or_else(|| number(approximate))
}

/// A whole number becomes an integer, so that it prints without a fraction.
pub(super) fn number(value: f64) -> Option<Value> {
    let whole = i64::try_from(whole_part(value)).ok().filter(|_| value.fract() == 0.0);
    whole.map(Value::from).or_else(|| Number::from_f64(value).map(Value::Number))
}

pub(super) fn split(text: &str, separator: &str, meter: &mut Meter) -> Result<Value> {
    meter.charge_text(text.len() + separator.len())?;
    meter.charge(2 * text.matches(separator).count())?;
    Ok(match (text, separator) {
        ("", _) | (_, "") => text.chars().map(String::from).collect(),
        _ => text.split(separator).collect(),
    })
}
