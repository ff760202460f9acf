//! What the languages all need to know about a JSON value.

use std::cmp::Ordering;

use serde_json::{Number, Value};

use crate::limits::Meter;
use crate::{Error, Result};

/// Parses JSON that an expression found in a string.
pub(crate) fn parse(text: &str, meter: &mut Meter) -> Result<Value> {
    // A collection takes up to hundreds of bytes, however little it holds.
    meter.charge(text.len())?;
    meter.charge(16 * text.matches('{').count() + 2 * text.matches('[').count())?;
    serde_json::from_str(text).map_err(|error| Error::Runtime(format!("a string is not JSON: {error}")))
}

pub(crate) fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// An array's items or an object's values. Other types have none.
pub(crate) fn children(value: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    value.as_array().into_iter().flatten().chain(fields)
}

/// Exact between integers, which a double cannot always tell apart.
pub(crate) fn compare_numbers(a: &Number, b: &Number) -> Ordering {
    // JSON has no NaN. Two integers that round to one double are told apart by the second comparison.
    let exact = |number: &Number| number.as_i128().or_else(|| Some(whole_part(number.as_f64()?)));
    a.as_f64().partial_cmp(&b.as_f64()).unwrap_or(Ordering::Equal).then_with(|| exact(a).cmp(&exact(b)))
}

#[expect(
    clippy::cast_possible_truncation,
    reason = "dropping the fraction is the purpose, and a huge one saturates"
)]
pub(crate) fn whole_part(number: f64) -> i128 {
    number as i128
}
