//! Kubernetes' semantic versions. They are compared by the methods in `quantity`.

use std::sync::Arc;

use semver::{BuildMetadata, Version};

use super::{BOOL, Call, Function, INT, function, method};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("semver", 1..=2, Some("kubernetes.Semver"), |call| {
        let version = parse(call)?.ok_or_else(|| call.error("the string is not a version such as 1.2.3"))?;
        Ok(Value::Version(Arc::new(version)))
    }),
    function("isSemver", 1..=2, BOOL, |call| Ok(parse(call)?.is_some().into())),
    method("major", 0..=0, INT, |call| number(call, |version| version.major)),
    method("minor", 0..=0, INT, |call| number(call, |version| version.minor)),
    method("patch", 0..=0, INT, |call| number(call, |version| version.patch)),
];

/// Drops the build metadata, which has no part in a version's order.
fn parse(call: &mut Call<'_>) -> Result<Option<Version>> {
    let text = call.string(0)?;
    let parsed = match call.arguments.get(1) {
        None | Some(Value::Bool(false)) => Version::parse(text),
        Some(Value::Bool(true)) => Version::parse(&normalize(text)),
        Some(_) => return Err(call.mismatch()),
    };
    Ok(parsed.ok().map(|version| Version { build: BuildMetadata::EMPTY, ..version }))
}

/// Turns `v01.2` into `1.2.0`. Only a version that has all three numbers may have a suffix.
fn normalize(text: &str) -> String {
    let text = text.strip_prefix('v').unwrap_or(text);
    let (numbers, suffix) = text.split_at(text.find(['-', '+']).unwrap_or(text.len()));
    let mut numbers: Vec<_> = numbers.split('.').map(without_leading_zeros).collect();
    if suffix.is_empty() && numbers.len() < 3 {
        numbers.resize(3, "0");
    }
    numbers.join(".") + suffix
}

fn without_leading_zeros(number: &str) -> &str {
    match number.trim_start_matches('0') {
        "" if !number.is_empty() => "0",
        digits => digits,
    }
}

fn number(call: &mut Call<'_>, pick: fn(&Version) -> u64) -> Result<Value> {
    let Value::Version(version) = call.value(0)? else { return Err(call.mismatch()) };
    i64::try_from(pick(version)).map(Value::Int).map_err(|_| call.error("the number does not fit an int"))
}
