//! The built-in functions that compute one value from their input and arguments.

use jaq_core::ops::Math;
use serde_json::{Value, json};

use super::item::{Item, charge_size, copy};
use super::operators::{self, order};
use crate::json::{children, type_name};
use crate::limits::Meter;
use crate::pattern::Pattern;
use crate::{Error, Result};

/// Takes the input and as many arguments as it was looked up with.
pub(super) type Builtin = fn(&Value, &[Item<'_>], &mut Meter) -> Result<Value>;

pub(super) fn named(name: &str, arity: usize) -> Option<Builtin> {
    Some(match (name, arity) {
        ("not", 0) => |input, _, _| Ok(matches!(input, Value::Null | Value::Bool(false)).into()),
        ("type", 0) => |input, _, _| Ok(type_name(input).into()),
        ("error", 0 | 1) => |_, _, _| Err(Error::runtime("the expression called error")),
        ("length", 0) => length,
        ("keys" | "keys_unsorted", 0) => keys,
        ("has", 1) => has,
        ("contains", 1) => |input, wanted, meter| match type_name(input) {
            same if same == type_name(&wanted[0]) => {
                charge_size(&wanted[0], meter)?;
                contains(input, &wanted[0], meter).map(Value::Bool)
            }
            other => Err(type_error(other, &wanted[0])),
        },
        ("index", 1) => index,
        ("startswith", 1) => |input, part, meter| Ok(text(input)?.starts_with(read(&part[0], meter)?).into()),
        ("endswith", 1) => |input, part, meter| Ok(text(input)?.ends_with(read(&part[0], meter)?).into()),
        ("ltrimstr", 1) => {
            |input, part, meter| trim(input, &part[0], meter, |text, part| text.strip_prefix(part))
        }
        ("rtrimstr", 1) => {
            |input, part, meter| trim(input, &part[0], meter, |text, part| text.strip_suffix(part))
        }
        ("ascii_downcase", 0) => |input, _, meter| Ok(read(input, meter)?.to_ascii_lowercase().into()),
        ("ascii_upcase", 0) => |input, _, meter| Ok(read(input, meter)?.to_ascii_uppercase().into()),
        ("split", 1) => |input, separator, meter| operators::split(text(input)?, text(&separator[0])?, meter),
        ("join", 1) => join,
        ("test", 1 | 2) => |input, arguments, meter| {
            let flags = arguments.get(1).map_or(&Value::Null, |flags| flags);
            pattern(&arguments[0], flags, meter)?.is_match(text(input)?, meter).map(Value::Bool)
        },
        ("tostring", 0) => |input, _, meter| to_text(input, meter).map(Value::String),
        ("tojson", 0) => |input, _, meter| to_json(input, meter).map(Value::String),
        ("fromjson", 0) => |input, _, meter| crate::json::parse(text(input)?, meter),
        ("tonumber", 0) => |input, _, meter| match input {
            Value::Number(_) => Ok(input.clone()),
            _ => {
                parse_number(read(input, meter)?).ok_or_else(|| Error::runtime("the string is not a number"))
            }
        },
        ("to_entries", 0) => to_entries,
        ("add", 0) => |input, _, meter| {
            iterable(input)?.try_fold(Value::Null, |sum, item| operators::math(Math::Add, &sum, item, meter))
        },
        ("sort", 0) => |input, _, meter| sorted(input, meter).map(Value::Array),
        ("unique", 0) => |input, _, meter| {
            let mut items = sorted(input, meter)?;
            items.dedup_by(|a, b| order(a, b).is_eq());
            Ok(items.into())
        },
        ("min", 0) => |input, _, meter| Ok(sorted(input, meter)?.into_iter().next().unwrap_or_default()),
        ("max", 0) => |input, _, meter| Ok(sorted(input, meter)?.pop().unwrap_or_default()),
        _ => return None,
    })
}

/// Puts an interpolated string together.
pub(super) fn concatenate(_: &Value, pieces: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    pieces.iter().map(|piece| read(piece, meter)).collect::<Result<String>>().map(Value::String)
}

pub(super) fn parse_number(text: &str) -> Option<Value> {
    text.parse::<i64>().map(Value::from).ok().or_else(|| operators::number(text.parse().ok()?))
}

pub(super) fn pattern(source: &Value, flags: &Value, meter: &mut Meter) -> Result<Pattern> {
    let mut prefix = String::new();
    for flag in if flags.is_null() { "" } else { read(flags, meter)? }.chars() {
        match flag {
            'i' => prefix.push_str("(?i)"),
            'm' => prefix.push_str("(?s)"),
            'g' => {}
            _ => return Err(Error::runtime("a regular expression's flags are g, i and m")),
        }
    }
    Pattern::compile(&(prefix + read(source, meter)?), meter)
}

pub(super) fn text(value: &Value) -> Result<&str> {
    value.as_str().ok_or_else(|| type_error("string", value))
}

/// A string, with one pass over it paid for.
fn read<'v>(value: &'v Value, meter: &mut Meter) -> Result<&'v str> {
    let text = text(value)?;
    meter.charge_text(text.len()).map(|()| text)
}

fn iterable(value: &Value) -> Result<impl Iterator<Item = &Value>> {
    if value.is_array() || value.is_object() {
        Ok(children(value))
    } else {
        Err(type_error("array or object", value))
    }
}

fn type_error(expected: &str, found: &Value) -> Error {
    Error::Runtime(format!("expected {expected}, found {}", type_name(found)))
}

fn length(input: &Value, _: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    match input {
        Value::Null => Ok(0.into()),
        Value::Number(number) => {
            Ok(number.as_f64().and_then(|n| operators::number(n.abs())).unwrap_or_default())
        }
        Value::Array(items) => Ok(items.len().into()),
        Value::Object(fields) => Ok(fields.len().into()),
        _ => Ok(read(input, meter)?.chars().count().into()),
    }
}

fn keys(input: &Value, _: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    match input {
        Value::Array(items) => meter.charge(items.len()).map(|()| (0..items.len()).collect()),
        Value::Object(fields) => {
            fields.keys().map(|key| meter.charge_text(key.len()).map(|()| key.as_str())).collect()
        }
        other => Err(type_error("array or object", other)),
    }
}

fn has(input: &Value, key: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    match (input, key[0].as_f64()) {
        (Value::Null, _) => Ok(false.into()),
        (Value::Object(fields), _) => Ok(fields.contains_key(read(&key[0], meter)?).into()),
        (Value::Array(items), Some(index)) => Ok((0.0..items.len() as f64).contains(&index).into()),
        _ => Err(Error::Runtime(format!("cannot look for {} in {}", type_name(&key[0]), type_name(input)))),
    }
}

/// `wanted` must have passed `charge_size`, which bounds its depth and so this recursion.
fn contains(value: &Value, wanted: &Value, meter: &mut Meter) -> Result<bool> {
    meter.charge(1)?;
    match (value, wanted) {
        (Value::String(_), Value::String(_)) => Ok(read(value, meter)?.contains(read(wanted, meter)?)),
        (Value::Array(items), Value::Array(wanted)) => {
            'wanted: for wanted in wanted {
                for item in items {
                    if contains(item, wanted, meter)? {
                        continue 'wanted;
                    }
                }
                return Ok(false);
            }
            Ok(true)
        }
        (Value::Object(fields), Value::Object(wanted)) => {
            for (key, wanted) in wanted {
                meter.charge_text(key.len())?;
                if !fields.get(key).map_or(Ok(false), |field| contains(field, wanted, meter))? {
                    return Ok(false);
                }
            }
            Ok(true)
        }
        _ => Ok(order(value, wanted).is_eq()),
    }
}

fn index(input: &Value, wanted: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    let items = match input {
        Value::Null => return Ok(Value::Null),
        Value::Array(items) => items,
        _ => {
            let text = read(input, meter)?;
            return Ok(text
                .find(read(&wanted[0], meter)?)
                .map(|offset| text[..offset].chars().count())
                .into());
        }
    };
    // An array is looked for as a run of items.
    let run = wanted[0].as_array().map_or(std::slice::from_ref(&*wanted[0]), Vec::as_slice);
    for (at, window) in items.windows(run.len().max(1)).enumerate() {
        charge_size(&wanted[0], meter)?;
        if !run.is_empty() && window.iter().zip(run).all(|(a, b)| order(a, b).is_eq()) {
            return Ok(at.into());
        }
    }
    Ok(Value::Null)
}

fn trim(
    input: &Value,
    part: &Value,
    meter: &mut Meter,
    strip: for<'t> fn(&'t str, &str) -> Option<&'t str>,
) -> Result<Value> {
    let copied = copy(input, meter)?;
    Ok(input
        .as_str()
        .zip(part.as_str())
        .and_then(|(text, part)| strip(text, part))
        .map_or(copied, Value::from))
}

fn join(input: &Value, separator: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    let mut joined = String::new();
    for (index, item) in iterable(input)?.enumerate() {
        joined += if index > 0 { read(&separator[0], meter)? } else { "" };
        match item {
            Value::Null => {}
            Value::Array(_) | Value::Object(_) => return Err(type_error("scalars to join", item)),
            _ => joined += &to_text(item, meter)?,
        }
    }
    Ok(joined.into())
}

fn to_text(value: &Value, meter: &mut Meter) -> Result<String> {
    if value.is_string() { read(value, meter).map(String::from) } else { to_json(value, meter) }
}

fn to_json(value: &Value, meter: &mut Meter) -> Result<String> {
    // Escapes can make a string six times as long.
    (0..6).try_for_each(|_| charge_size(value, meter))?;
    Ok(value.to_string())
}

fn to_entries(input: &Value, _: &[Item<'_>], meter: &mut Meter) -> Result<Value> {
    let keys = keys(input, &[], meter)?;
    let entry = |(key, value)| {
        let entry = json!({ "key": key, "value": copy(value, meter)? });
        charge_size(&entry, meter).map(|()| entry)
    };
    children(&keys).zip(children(input)).map(entry).collect()
}

fn sorted(input: &Value, meter: &mut Meter) -> Result<Vec<Value>> {
    let items = input.as_array().ok_or_else(|| type_error("array", input))?;
    (0..=items.len().max(1).ilog2()).try_for_each(|_| charge_size(input, meter))?;
    let mut items = items.clone();
    items.sort_by(order);
    Ok(items)
}
