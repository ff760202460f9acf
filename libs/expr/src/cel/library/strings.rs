//! Functions on strings. Positions count characters, not bytes.

use super::{BOOL, Call, Function, LIST, STRING, function, method};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    method("contains", 1..=1, BOOL, |call| Ok(call.string(0)?.contains(call.string(1)?).into())),
    method("startsWith", 1..=1, BOOL, |call| Ok(call.string(0)?.starts_with(call.string(1)?).into())),
    method("endsWith", 1..=1, BOOL, |call| Ok(call.string(0)?.ends_with(call.string(1)?).into())),
    method("lowerAscii", 0..=0, STRING, |call| Ok(call.string(0)?.to_ascii_lowercase().into())),
    method("upperAscii", 0..=0, STRING, |call| Ok(call.string(0)?.to_ascii_uppercase().into())),
    method("trim", 0..=0, STRING, |call| Ok(call.string(0)?.trim().into())),
    method("reverse", 0..=0, STRING, |call| Ok(call.string(0)?.chars().rev().collect::<String>().into())),
    method("charAt", 1..=1, STRING, char_at),
    method("substring", 1..=2, STRING, substring),
    method("replace", 2..=3, STRING, replace),
    method("split", 1..=2, LIST, split),
    method("join", 0..=1, STRING, join),
    function("strings.quote", 1..=1, STRING, quote),
    function("matches", 2..=2, BOOL, matches),
    method("matches", 1..=1, BOOL, matches),
    method("find", 1..=1, STRING, |call| Ok(find(call, 1)?.pop().unwrap_or_else(|| "".into()))),
    method("findAll", 1..=2, LIST, |call| find(call, call.limit(2)?).map(Value::list)),
];

/// The byte offset in `text` of the position in argument `index`, if that was given.
fn offset(call: &Call<'_>, text: &str, index: usize) -> Result<Option<usize>> {
    let Some(position) = call.int(index)? else { return Ok(None) };
    let mut offsets = text.char_indices().map(|(offset, _)| offset).chain([text.len()]);
    let offset = usize::try_from(position).ok().and_then(|position| offsets.nth(position));
    offset.map(Some).ok_or_else(|| call.error("index out of range"))
}

fn char_at(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    let start = offset(call, text, 1)?.unwrap_or(0);
    Ok(text[start..text.ceil_char_boundary(start + 1)].into())
}

fn substring(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    let range = offset(call, text, 1)?.unwrap_or(0)..offset(call, text, 2)?.unwrap_or(text.len());
    text.get(range).map(Value::from).ok_or_else(|| call.error("the start is after the end"))
}

pub(super) fn index_of(call: &mut Call<'_>, last: bool) -> Result<Option<usize>> {
    let text = call.string(0)?;
    let wanted = call.string(1)?;
    let from = match offset(call, text, 2) {
        // Past the end there is nothing to find, which is no error.
        Err(_) if call.int(2)?.is_some_and(|position| position > 0) => {
            return Ok(wanted.is_empty().then(|| text.chars().count()));
        }
        from => from?,
    };
    let found = if last {
        text[..from.map_or(text.len(), |from| text.floor_char_boundary(from + wanted.len()))].rfind(wanted)
    } else {
        let from = from.unwrap_or(0);
        text[from..].find(wanted).map(|found| from + found)
    };
    Ok(found.map(|found| text[..found].chars().count()))
}

fn replace(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    let old = call.string(1)?;
    let new = call.string(2)?;
    let count = text.matches(old).take(call.limit(3)?).count();
    call.meter.charge(count)?;
    call.meter.charge_text(count.saturating_mul(new.len()))?;
    Ok(text.replacen(old, new, count).into())
}

fn split(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    let separator = call.string(1)?;
    let limit = call.limit(2)?;
    call.meter.charge(2 * text.matches(separator).take(limit).count())?;
    if !separator.is_empty() {
        return Ok(Value::list(text.splitn(limit, separator).map(Value::from).collect()));
    }
    let starts: Vec<_> =
        text.char_indices().map(|(start, _)| start).take(limit).chain([text.len()]).collect();
    Ok(Value::list(starts.windows(2).map(|pair| text[pair[0]..pair[1]].into()).collect()))
}

fn join(call: &mut Call<'_>) -> Result<Value> {
    let items = call.list(0)?;
    let separator = if call.arguments.len() > 1 { call.string(1)? } else { "" };
    call.meter.charge_text(items.len().saturating_mul(separator.len()))?;
    let parts = items.iter().map(|item| match item {
        Value::String(part) => Ok(&**part),
        other => Err(call.error(&format!("the list holds a {}, not only strings", other.type_name()))),
    });
    Ok(parts.collect::<Result<Vec<_>>>()?.join(separator).into())
}

fn quote(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    call.meter.charge_text(text.len())?;
    let mut quoted = String::from('"');
    for character in text.chars() {
        match "\x07\x08\x0c\n\r\t\x0b\\\"".find(character) {
            Some(index) => quoted.extend(["\\", &"abfnrtv\\\""[index..=index]]),
            None => quoted.push(character),
        }
    }
    Ok((quoted + "\"").into())
}

fn matches(call: &mut Call<'_>) -> Result<Value> {
    let text = call.string(0)?;
    call.pattern(1)?.is_match(text, call.meter).map(Value::Bool)
}

fn find(call: &mut Call<'_>, limit: usize) -> Result<Vec<Value>> {
    let text = call.string(0)?;
    let found = call.pattern(1)?.find(text, limit, call.meter)?;
    Ok(found.into_iter().filter_map(|range| text.get(range)).map(Value::from).collect())
}
