//! The functions that belong to one dialect.

use super::{ANY, BOOL, Call, Function, LIST, function, method};
use crate::Result;
use crate::cel::Dialect;
use crate::cel::value::Value;
use crate::error::quote;

const MANIFEST: &[Function] = &[function("hasConditions", 1..=1, BOOL, has_conditions)];
const CLUSTER: &[Function] =
    &[method("scores", 1..=1, LIST, scores), method("parseJSON", 0..=0, ANY, parse_json)];

pub(super) fn functions(dialect: Dialect) -> &'static [Function] {
    match dialect {
        Dialect::Manifest => MANIFEST,
        Dialect::Cluster => CLUSTER,
        Dialect::Gate => &[],
    }
}

fn has_conditions(call: &mut Call<'_>) -> Result<Value> {
    let Value::Map(status) = &call.arguments[0] else { return Ok(false.into()) };
    Ok(matches!(status.find(&"conditions".into()), Some(Value::List(list)) if !list.is_empty()).into())
}

fn scores(call: &mut Call<'_>) -> Result<Value> {
    let Value::Map(_) = call.arguments[0] else { return Err(call.mismatch()) };
    let name = call.string(1)?;
    let Some(scores) = call.variables.scores.and_then(|lookup| lookup(name)) else {
        return Err(call.error(&format!("the cluster has no AddOnPlacementScore {}", quote(name))));
    };
    let items = scores.into_iter().map(|(name, value)| {
        call.meter.charge(10 + name.len())?;
        Value::map(vec![("name".into(), name.into()), ("value".into(), Value::Int(value))])
    });
    items.collect::<Result<_>>().map(Value::list)
}

fn parse_json(call: &mut Call<'_>) -> Result<Value> {
    let json = crate::json::parse(call.string(0)?, call.meter)?;
    Ok(Value::from_json(&json, |_| None))
}
