//! What a YAML scalar means to `kubectl`: YAML 1.1 without base 60, and with dates left as strings.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::Problem;

/// The value of a scalar that has neither quotes nor a tag.
pub(crate) fn plain(text: &str) -> Result<Value, Problem> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ if is_not_finite(text) => {
            return Err(Problem::NotJson("JSON has no infinity or NaN; put the value in quotes"));
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

/// The value of a scalar tagged `!!name`.
pub(crate) fn tagged(name: &str, text: &str) -> Result<Value, Problem> {
    let fits: fn(&Value) -> bool = match name {
        "null" => Value::is_null,
        "bool" => Value::is_boolean,
        "int" => Value::is_i64,
        "float" => Value::is_number,
        "binary" => return binary(text),
        _ => return Ok(text.into()),
    };
    Some(plain(text)?)
        .filter(fits)
        .ok_or_else(|| Problem::Syntax(format!("the value is not a valid !!{name}")))
}

/// A number as `kubectl` sends it: an integer if it is whole and fits 64 signed bits.
pub(crate) fn float(number: f64) -> Value {
    // Going through the shortest decimal form rounds large numbers as Go's JSON encoder does.
    match number.to_string().parse::<i64>() {
        Ok(whole) => whole.into(),
        Err(_) => number.into(),
    }
}

fn is_not_finite(text: &str) -> bool {
    matches!(text, ".nan" | ".NaN" | ".NAN") || matches!(unsigned(text), ".inf" | ".Inf" | ".INF")
}

fn unsigned(text: &str) -> &str {
    text.strip_prefix(['+', '-']).unwrap_or(text)
}

fn number(text: &str) -> Option<Value> {
    match text.bytes().next()? {
        b'0'..=b'9' | b'+' | b'-' => {}
        // After a leading point, an underscore counts only between two digits.
        b'.' if text.split('_').zip(text.split('_').skip(1)).all(|(before, after)| {
            before.ends_with(|c: char| c.is_ascii_digit()) && after.starts_with(|c: char| c.is_ascii_digit())
        }) => {}
        _ => return None,
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| text.parse().ok().filter(|number: &f64| number.is_finite()).map(float))
}

fn integer(text: &str) -> Option<Value> {
    let (radix, digits) = match unsigned(text).as_bytes() {
        [b'0', b'x' | b'X', digits @ ..] => (16, digits),
        [b'0', b'o' | b'O', digits @ ..] => (8, digits),
        [b'0', b'b' | b'B', digits @ ..] => (2, digits),
        digits @ [b'0', ..] => (8, digits),
        digits => (10, digits),
    };
    let digits = str::from_utf8(digits).ok().filter(|digits| !digits.starts_with('+'))?;
    let magnitude = u64::from_str_radix(digits, radix).ok()?;
    let signed = if text.starts_with('-') { -i128::from(magnitude) } else { i128::from(magnitude) };
    match i64::try_from(signed) {
        Ok(integer) => Some(integer.into()),
        Err(_) => (unsigned(text) == text).then(|| (magnitude as f64).into()),
    }
}

fn binary(text: &str) -> Result<Value, Problem> {
    let bytes = BASE64_STANDARD
        .decode(text.replace(['\r', '\n'], ""))
        .map_err(|_| Problem::Syntax("the !!binary value is not valid base64".into()))?;
    String::from_utf8(bytes)
        .map(Value::from)
        .map_err(|_| Problem::NotJson("the !!binary value is not text; remove the tag to keep it as base64"))
}
