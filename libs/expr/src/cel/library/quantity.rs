//! Kubernetes' resource quantities.

use super::{ANY, BOOL, Call, DOUBLE, Function, INT, function, method};
use crate::Result;
use crate::cel::value::Value;

const QUANTITY: Option<&str> = Some("kubernetes.Quantity");

pub(super) const FUNCTIONS: &[Function] = &[
    function("quantity", 1..=1, QUANTITY, |call| {
        let quantity = ParsedQuantity::parse(call.string(0)?);
        quantity.map(Value::Quantity).ok_or_else(|| call.error("the string is not a quantity such as 500Mi"))
    }),
    function("isQuantity", 1..=1, BOOL, |call| Ok(ParsedQuantity::parse(call.string(0)?).is_some().into())),
    function("sign", 1..=1, INT, sign),
    method("sign", 0..=0, INT, sign),
    method("isInteger", 0..=0, BOOL, |call| Ok(receiver(call)?.as_integer().is_some().into())),
    method("asInteger", 0..=0, INT, |call| {
        receiver(call)?
            .as_integer()
            .map(Value::Int)
            .ok_or_else(|| call.error("the quantity does not fit an int"))
    }),
    method("asApproximateFloat", 0..=0, DOUBLE, |call| Ok(Value::Double(receiver(call)?.nanos as f64 / 1e9))),
    method("add", 1..=1, ANY, |call| combine(call, i128::checked_add)),
    method("sub", 1..=1, ANY, |call| combine(call, i128::checked_sub)),
    method("compareTo", 1..=1, INT, |call| compare(call, Value::Int)),
    method("isGreaterThan", 1..=1, BOOL, |call| compare(call, |order| Value::Bool(order > 0))),
    method("isLessThan", 1..=1, BOOL, |call| compare(call, |order| Value::Bool(order < 0))),
];

const NANOS_PER_UNIT: i128 = 1_000_000_000;

/// Exact to a billionth, which is as fine as Kubernetes goes, and up to 10^29.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ParsedQuantity {
    nanos: i128,
}

impl ParsedQuantity {
    pub fn nanos(self) -> i128 {
        self.nanos
    }

    /// Reads text such as `500m`, `16Gi` or `1e3`.
    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(end);
        let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().zip(1..).find(|(name, _)| **name == suffix);
        let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
            .iter()
            .zip(0..)
            .find(|(name, _)| **name == suffix);
        let nanos = match (binary, decimal) {
            (Some((_, power)), _) => scaled(number, 1024_u128.pow(power), 9),
            (_, Some((_, power))) => scaled(number, 1, 3 * power),
            _ => scaled(number, 1, i32::from(suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?) + 9),
        };
        let nanos = i128::try_from(nanos?).ok()?;
        Some(Self { nanos: if text.starts_with('-') { -nanos } else { nanos } })
    }

    fn as_integer(self) -> Option<i64> {
        i64::try_from(self.nanos / NANOS_PER_UNIT).ok().filter(|_| self.nanos % NANOS_PER_UNIT == 0)
    }
}

/// The unsigned decimal `number` times `multiple` times ten to the `exponent`, rounded up.
pub(super) fn scaled(number: &str, multiple: u128, exponent: i32) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat().parse::<u128>().ok()?.checked_mul(multiple)?;
    let exponent = exponent.checked_sub(i32::try_from(fraction.len()).ok()?)?;
    let power = 10_u128.checked_pow(exponent.unsigned_abs());
    if exponent < 0 { Some(digits.div_ceil(power.unwrap_or(u128::MAX))) } else { digits.checked_mul(power?) }
}

fn receiver(call: &Call<'_>) -> Result<ParsedQuantity> {
    match call.arguments[0] {
        Value::Quantity(quantity) => Ok(quantity),
        _ => Err(call.mismatch()),
    }
}

fn sign(call: &mut Call<'_>) -> Result<Value> {
    Ok(Value::Int(receiver(call)?.nanos.cmp(&0) as i64))
}

fn combine(call: &Call<'_>, operation: fn(i128, i128) -> Option<i128>) -> Result<Value> {
    let other = match call.arguments[1] {
        Value::Quantity(other) => other.nanos,
        Value::Int(units) => i128::from(units) * NANOS_PER_UNIT,
        _ => return Err(call.mismatch()),
    };
    let nanos =
        operation(receiver(call)?.nanos, other).ok_or_else(|| call.error("the quantity is out of range"))?;
    Ok(Value::Quantity(ParsedQuantity { nanos }))
}

/// Versions have the same three methods.
fn compare(call: &mut Call<'_>, answer: fn(i64) -> Value) -> Result<Value> {
    match call.arguments {
        [Value::Quantity(a), Value::Quantity(b)] => Ok(answer(a.cmp(b) as i64)),
        [Value::Version(a), Value::Version(b)] => call.value(0).map(|_| answer(a.cmp(b) as i64)),
        _ => Err(call.mismatch()),
    }
}
