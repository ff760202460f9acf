//! Conversions between types.

use std::str::FromStr;

use super::{ANY, BOOL, Call, DOUBLE, Function, INT, STRING, format, function};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("bool", 1..=1, BOOL, to_bool),
    function("bytes", 1..=1, Some("bytes"), to_bytes),
    function("double", 1..=1, DOUBLE, |call| match call.arguments[0].as_double() {
        Some(number) => Ok(Value::Double(number)),
        None => parse(call).map(Value::Double),
    }),
    function("dyn", 1..=1, ANY, |call| Ok(call.arguments[0].clone())),
    function("int", 1..=1, INT, |call| match call.arguments[0] {
        Value::Timestamp(time) => Ok(Value::Int(time.as_second())),
        _ => to_integer(call).map(Value::Int),
    }),
    function("string", 1..=1, STRING, to_string),
    function("type", 1..=1, Some("type"), |call| Ok(Value::Type(call.arguments[0].type_name()))),
    function("uint", 1..=1, Some("uint"), |call| to_integer(call).map(Value::Uint)),
];

fn parse<T: FromStr>(call: &mut Call<'_>) -> Result<T> {
    call.string(0)?.parse().map_err(|_| call.error("the string is not a number of that type"))
}

fn to_bool(call: &mut Call<'_>) -> Result<Value> {
    if let Value::Bool(value) = call.arguments[0] {
        return Ok(value.into());
    }
    match call.string(0)? {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true.into()),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false.into()),
        _ => Err(call.error("the string is neither true nor false")),
    }
}

fn to_bytes(call: &mut Call<'_>) -> Result<Value> {
    match &call.arguments[0] {
        bytes @ Value::Bytes(_) => Ok(bytes.clone()),
        _ => Ok(Value::Bytes(call.string(0)?.as_bytes().into())),
    }
}

fn to_integer<T: FromStr + TryFrom<i128>>(call: &mut Call<'_>) -> Result<T> {
    let whole = match &call.arguments[0] {
        Value::Double(number) => Value::Double(number.trunc()).whole_number(),
        number @ (Value::Int(_) | Value::Uint(_)) => number.whole_number(),
        _ => return parse(call),
    };
    whole.and_then(|whole| T::try_from(whole).ok()).ok_or_else(|| call.error("the number is out of range"))
}

fn to_string(call: &mut Call<'_>) -> Result<Value> {
    match call.value(0)? {
        text @ Value::String(_) => Ok(text.clone()),
        Value::Bytes(bytes) => {
            str::from_utf8(bytes).map(Value::from).map_err(|_| call.error("the bytes are not UTF-8"))
        }
        Value::Double(number) => Ok(shortest(*number).into()),
        Value::Ip(address) => Ok(address.to_string().into()),
        Value::Cidr(network) => Ok(network.to_string().into()),
        Value::Null | Value::Type(_) => Err(call.mismatch()),
        other => format::scalar(other).map(Value::from).ok_or_else(|| call.mismatch()),
    }
}

/// Go's `%g`.
fn shortest(number: f64) -> String {
    if number.is_infinite() {
        if number > 0.0 { "+Inf" } else { "-Inf" }.into()
    } else if number == 0.0 || number.is_nan() || (1e-4..1e6).contains(&number.abs()) {
        number.to_string()
    } else {
        format::with_signed_exponent(&format!("{number:e}"))
    }
}
