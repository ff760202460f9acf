//! Follows steps through a value.

use std::cmp::Ordering;

use serde_json::Value;

use super::{Comparison, Operand, Step};
use crate::json::{children, compare_numbers, type_name};
use crate::limits::Meter;
use crate::{Error, Result};

/// Where `steps` lead from each of `current`.
pub(super) fn follow<'a>(
    steps: &[Step],
    mut current: Vec<&'a Value>,
    meter: &mut Meter,
) -> Result<Vec<&'a Value>> {
    for step in steps {
        if current.is_empty() {
            break;
        }
        let mut next = Vec::new();
        apply_step(step, &current, &mut next, meter)?;
        current = next;
    }
    Ok(current)
}

/// Pays for a pass over all of `value`.
pub(super) fn charge_size(value: &Value, meter: &mut Meter) -> Result<()> {
    let mut pending = vec![value];
    while let Some(value) = pending.pop() {
        let keys = value.as_object().into_iter().flat_map(|fields| fields.keys());
        meter.charge_text(value.as_str().map_or_else(|| keys.map(String::len).sum(), str::len))?;
        pending.extend(children(value));
    }
    Ok(())
}

fn apply_step<'a>(
    step: &Step,
    from: &[&'a Value],
    next: &mut Vec<&'a Value>,
    meter: &mut Meter,
) -> Result<()> {
    if let Step::Union(options) = step {
        return options.iter().try_for_each(|option| apply_step(option, from, next, meter));
    }
    for &value in from {
        let before = next.len();
        match step {
            Step::Field(key) => {
                meter.charge_text(key.len())?;
                next.extend(value.get(key));
            }
            Step::Quoted { key, segments } => {
                meter.charge_text(key.len())?;
                next.extend(
                    value.get(key).or_else(|| segments.iter().try_fold(value, |inner, key| inner.get(key))),
                );
            }
            Step::Children => next.extend(children(value)),
            Step::Descendants => descend(value, next, meter)?,
            _ => select(step, value, next, meter)?,
        }
        meter.charge(1 + next.len() - before)?;
    }
    Ok(())
}

/// `value` and all below it that have children of their own, parents first.
fn descend<'a>(value: &'a Value, next: &mut Vec<&'a Value>, meter: &mut Meter) -> Result<()> {
    let mut pending = vec![value];
    while let Some(value) = pending.pop() {
        let before = pending.len();
        pending.extend(children(value).rev());
        meter.charge(pending.len() - before)?;
        next.extend((pending.len() > before).then_some(value));
    }
    Ok(())
}

/// The steps that pick from a list.
fn select<'a>(step: &Step, value: &'a Value, next: &mut Vec<&'a Value>, meter: &mut Meter) -> Result<()> {
    let items = match value {
        Value::Array(items) => items,
        Value::Null => return Ok(()),
        other => return Err(Error::Runtime(format!("expected an array, found {}", type_name(other)))),
    };
    let position = |index: isize| {
        if index < 0 { items.len().checked_add_signed(index) } else { Some(index.unsigned_abs()) }
    };
    let out_of_range = || Error::Runtime(format!("index out of range in an array of {}", items.len()));
    match step {
        Step::Index(index) => {
            next.push(position(*index).and_then(|offset| items.get(offset)).ok_or_else(out_of_range)?);
        }
        Step::Slice { start, end, stride } => {
            let start = start.map_or(Some(0), position);
            let end = end.map_or(Some(items.len()), position);
            if start != end {
                let slice = start.zip(end).and_then(|(start, end)| items.get(start..end));
                next.extend(slice.ok_or_else(out_of_range)?.iter().step_by(*stride));
            }
        }
        _ => {
            for item in items {
                meter.charge(1)?;
                next.extend(passes(step, item, meter)?.then_some(item));
            }
        }
    }
    Ok(())
}

fn passes(filter: &Step, item: &Value, meter: &mut Meter) -> Result<bool> {
    match filter {
        Step::Exists(steps) => match follow(steps, vec![item], meter) {
            Err(Error::Runtime(_)) => Ok(false),
            found => Ok(!found?.is_empty()),
        },
        Step::Compare(left, comparison, right) => {
            let Some(left) = single(left, item, meter)? else { return Ok(false) };
            let Some(right) = single(right, item, meter)? else { return Ok(false) };
            compare(left, *comparison, right, meter)
        }
        _ => Ok(false),
    }
}

fn single<'a>(operand: &'a Operand, item: &'a Value, meter: &mut Meter) -> Result<Option<&'a Value>> {
    match operand {
        Operand::Literal(value) => Ok(Some(value)),
        Operand::Path(steps) => match follow(steps, vec![item], meter)?.as_slice() {
            [] | [Value::Null] => Ok(None),
            [only] => Ok(Some(only)),
            _ => Err(Error::runtime("a filter can compare only one value at a time")),
        },
    }
}

fn compare(left: &Value, comparison: Comparison, right: &Value, meter: &mut Meter) -> Result<bool> {
    let order = match (left, comparison, right) {
        (Value::String(a), _, Value::String(b)) => {
            meter.charge_text(a.len().min(b.len())).map(|()| a.cmp(b))?
        }
        (Value::Number(a), _, Value::Number(b)) => compare_numbers(a, b),
        (Value::Bool(a), Comparison::Equal | Comparison::NotEqual, Value::Bool(b)) => a.cmp(b),
        _ => {
            return Err(Error::Runtime(format!(
                "cannot compare {} with {}",
                type_name(left),
                type_name(right)
            )));
        }
    };
    let holds = match comparison {
        Comparison::Equal => Ordering::is_eq,
        Comparison::NotEqual => Ordering::is_ne,
        Comparison::Less => Ordering::is_lt,
        Comparison::LessOrEqual => Ordering::is_le,
        Comparison::Greater => Ordering::is_gt,
        Comparison::GreaterOrEqual => Ordering::is_ge,
    };
    Ok(holds(order))
}
