//! `"%d of %s".format([...])`.

use super::{Call, Function, STRING, method};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[method("format", 1..=1, STRING, format)];

const DEFAULT_PRECISION: usize = 6;
const MAX_PRECISION: usize = 100;

fn format(call: &mut Call<'_>) -> Result<Value> {
    let mut rest = call.string(0)?;
    let mut values = call.list(1)?.iter();
    let mut output = String::new();
    while let Some((text, clause)) = rest.split_once('%') {
        output.push_str(text);
        let (precision, clause) =
            precision(clause).ok_or_else(|| call.error("a precision is not 0 to 100"))?;
        let mut chars = clause.chars();
        match chars.next().ok_or_else(|| call.error("the string ends inside a % clause"))? {
            '%' => output.push('%'),
            verb => {
                let value = values.next().ok_or_else(|| call.error("there are more clauses than values"))?;
                write(call, verb, precision, value, &mut output)?;
            }
        }
        rest = chars.as_str();
    }
    Ok((output + rest).into())
}

fn precision(clause: &str) -> Option<(usize, &str)> {
    let Some(clause) = clause.strip_prefix('.') else { return Some((DEFAULT_PRECISION, clause)) };
    let (digits, rest) = clause.split_at(clause.find(|c: char| !c.is_ascii_digit())?);
    Some((digits.parse().ok().filter(|&precision| precision <= MAX_PRECISION)?, rest))
}

fn write(
    call: &mut Call<'_>,
    verb: char,
    precision: usize,
    value: &Value,
    output: &mut String,
) -> Result<()> {
    match (verb, value) {
        ('s', Value::List(list)) => {
            output.push('[');
            for (index, item) in list.iter().enumerate() {
                output.push_str(if index > 0 { ", " } else { "" });
                write(call, verb, precision, item, output)?;
            }
            output.push(']');
        }
        ('s', Value::Map(map)) => {
            output.push('{');
            for (index, (key, item)) in map.iter().enumerate() {
                output.push_str(if index > 0 { ", " } else { "" });
                write(call, verb, precision, key, output)?;
                output.push_str(": ");
                write(call, verb, precision, item, output)?;
            }
            output.push('}');
        }
        _ => {
            let type_error =
                || call.error(&format!("%{} cannot show a {}", verb.escape_default(), value.type_name()));
            let text = clause(verb, precision, value).ok_or_else(type_error)?;
            // Printing is slow, and a number can take hundreds of digits.
            call.meter.charge(1 + text.len() / 4)?;
            output.push_str(&text);
        }
    }
    Ok(())
}

fn clause(verb: char, precision: usize, value: &Value) -> Option<String> {
    match (verb, value) {
        ('s', _) | ('d', Value::Int(_) | Value::Uint(_) | Value::Double(_)) => scalar(value),
        ('f' | 'e', Value::Double(number)) if !number.is_finite() => scalar(value),
        ('f', _) => Some(format!("{:.precision$}", value.as_double()?)),
        ('e', _) => Some(with_signed_exponent(&format!("{:.precision$e}", value.as_double()?))),
        ('X', _) => clause('x', precision, value).map(|text| text.to_ascii_uppercase()),
        ('x', Value::String(text)) => Some(hex::encode(text.as_bytes())),
        ('x', Value::Bytes(bytes)) => Some(hex::encode(bytes)),
        ('b', &Value::Bool(value)) => Some(u8::from(value).to_string()),
        (_, Value::Int(_) | Value::Uint(_)) => {
            let number = value.whole_number()?;
            let sign = if number < 0 { "-" } else { "" };
            let magnitude = number.unsigned_abs();
            match verb {
                'b' => Some(format!("{sign}{magnitude:b}")),
                'o' => Some(format!("{sign}{magnitude:o}")),
                'x' => Some(format!("{sign}{magnitude:x}")),
                _ => None,
            }
        }
        _ => None,
    }
}

/// What `%s` shows for anything but a collection.
pub(super) fn scalar(value: &Value) -> Option<String> {
    Some(match value {
        Value::Null => "null".into(),
        Value::Bool(value) => value.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Uint(number) => number.to_string(),
        Value::Double(number) => number.to_string().replace("inf", "Infinity"),
        Value::String(text) => text.to_string(),
        Value::Bytes(bytes) => String::from_utf8_lossy(bytes).into(),
        Value::Timestamp(time) => time.to_string(),
        Value::Duration(duration) => format!("{}s", duration.as_secs_f64()),
        Value::Type(name) => (*name).into(),
        _ => return None,
    })
}

/// Turns Rust's `1.5e3` into Go's `1.5e+03`.
pub(super) fn with_signed_exponent(number: &str) -> String {
    match number.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => number.into(),
    }
}
