//! Timestamps and durations.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::{ANY, Call, Function, INT, function, method};
use crate::cel::value::Value;
use crate::{Error, Result};

pub(super) const FUNCTIONS: &[Function] = &[
    function("duration", 1..=1, ANY, to_duration),
    function("timestamp", 1..=1, ANY, to_timestamp),
    method("getFullYear", 0..=1, INT, |call| field(call, |time| time.year())),
    method("getMonth", 0..=1, INT, |call| field(call, |time| time.month() - 1)),
    method("getDayOfYear", 0..=1, INT, |call| field(call, |time| time.day_of_year() - 1)),
    method("getDayOfMonth", 0..=1, INT, |call| field(call, |time| time.day() - 1)),
    method("getDate", 0..=1, INT, |call| field(call, |time| time.day())),
    method("getDayOfWeek", 0..=1, INT, |call| field(call, |time| time.weekday().to_sunday_zero_offset())),
    method("getHours", 0..=1, INT, |call| count_or_field(call, 3_600_000, |time| time.hour())),
    method("getMinutes", 0..=1, INT, |call| count_or_field(call, 60_000, |time| time.minute())),
    method("getSeconds", 0..=1, INT, |call| count_or_field(call, 1000, |time| time.second())),
    method("getMilliseconds", 0..=1, INT, |call| count_or_field(call, 1, |time| time.millisecond())),
];

/// The first second of the year 1, where CEL's timestamps start.
const FIRST_SECOND: i64 = -62_135_596_800;

/// The result of arithmetic, if it is in CEL's range.
pub(in crate::cel) fn duration(exact: Option<SignedDuration>) -> Result<Value> {
    let in_range = exact.filter(|duration| i64::try_from(duration.as_nanos()).is_ok());
    in_range.map(Value::Duration).ok_or_else(|| Error::runtime("a duration is out of range"))
}

/// The result of arithmetic, if it is in CEL's range.
pub(in crate::cel) fn timestamp(exact: Option<Timestamp>) -> Result<Value> {
    let in_range = exact.filter(|time| time.as_second() >= FIRST_SECOND);
    in_range.map(Value::Timestamp).ok_or_else(|| Error::runtime("a timestamp is out of range"))
}

fn to_duration(call: &mut Call<'_>) -> Result<Value> {
    if let Value::Duration(given) = call.arguments[0] {
        return Ok(Value::Duration(given));
    }
    let text = call.string(0)?;
    call.meter.charge(text.len())?;
    duration(Some(
        parse_duration(text).ok_or_else(|| call.error("the string is not a duration such as 1h30m"))?,
    ))
}

/// Go's form: a sign, then numbers that each have a unit.
fn parse_duration(text: &str) -> Option<SignedDuration> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = if unsigned == "0" { "0s" } else { unsigned };
    let mut total = SignedDuration::ZERO;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !is_numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(is_numeric).unwrap_or(tail.len()));
        let (multiple, exponent) = match unit {
            "ns" => (1, 0),
            "us" | "µs" | "μs" => (1, 3),
            "ms" => (1, 6),
            "s" => (1, 9),
            "m" => (60, 9),
            "h" => (3600, 9),
            _ => return None,
        };
        let nanoseconds = super::quantity::scaled(number, multiple, exponent)?;
        total = total.checked_add(SignedDuration::from_nanos(nanoseconds.try_into().ok()?))?;
        rest = tail;
        if rest.is_empty() {
            return if text.starts_with('-') { total.checked_neg() } else { Some(total) };
        }
    }
}

fn to_timestamp(call: &mut Call<'_>) -> Result<Value> {
    match call.arguments[0] {
        Value::Timestamp(given) => Ok(Value::Timestamp(given)),
        Value::Int(second) => timestamp(Timestamp::from_second(second).ok()),
        _ => timestamp(Some(
            call.string(0)?.parse().map_err(|_| call.error("the string is not an RFC 3339 time"))?,
        )),
    }
}

fn field<T: Into<i64>>(call: &mut Call<'_>, pick: fn(DateTime) -> T) -> Result<Value> {
    let Value::Timestamp(time) = call.arguments[0] else { return Err(call.mismatch()) };
    let zone = if call.arguments.len() > 1 { call.string(1)? } else { "UTC" };
    let offset =
        parse_offset(zone).ok_or_else(|| call.error("a time zone is UTC or an offset such as -08:00"))?;
    Ok(Value::Int(pick(offset.to_datetime(time)).into()))
}

/// How many whole units a duration has, or a field of a timestamp.
fn count_or_field<T: Into<i64>>(
    call: &mut Call<'_>,
    unit_millis: i128,
    pick: fn(DateTime) -> T,
) -> Result<Value> {
    match call.arguments {
        [Value::Duration(duration)] => {
            Ok(Value::Int((duration.as_millis() / unit_millis).try_into().unwrap_or(i64::MAX)))
        }
        _ => field(call, pick),
    }
}

fn parse_offset(zone: &str) -> Option<Offset> {
    if zone == "UTC" {
        return Some(Offset::UTC);
    }
    let (hours, minutes) = zone.strip_prefix(['+', '-']).unwrap_or(zone).split_once(':')?;
    let seconds = i32::from(hours.parse::<u8>().ok()?) * 3600 + i32::from(minutes.parse::<u8>().ok()?) * 60;
    Offset::from_seconds(if zone.starts_with('-') { -seconds } else { seconds }).ok()
}
