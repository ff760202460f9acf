//! URLs as Go reads them: split into parts, and never normalised.

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::{ANY, BOOL, Call, Function, STRING, function, method};
use crate::Result;
use crate::cel::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("url", 1..=1, Some("kubernetes.URL"), |call| {
        let text = call.string(0)?;
        Url::parse(text)
            .ok_or_else(|| call.error("the string is neither an absolute URL nor an absolute path"))?;
        Ok(Value::Url(Arc::from(text)))
    }),
    function("isURL", 1..=1, BOOL, |call| Ok(is_valid(call.string(0)?).into())),
    method("getScheme", 0..=0, STRING, |call| Ok(receiver(call)?.scheme.to_ascii_lowercase().into())),
    method("getHost", 0..=0, STRING, |call| Ok(receiver(call)?.host.into())),
    method("getHostname", 0..=0, STRING, |call| {
        Ok(split_port(receiver(call)?.host).0.trim_matches(['[', ']']).into())
    }),
    method("getPort", 0..=0, STRING, |call| Ok(split_port(receiver(call)?.host).1.into())),
    method("getEscapedPath", 0..=0, STRING, |call| {
        let path = receiver(call)?.path;
        call.meter.charge_text(3 * path.len())?;
        Ok(utf8_percent_encode(path, UNSAFE_IN_PATH).to_string().into())
    }),
    method("getQuery", 0..=0, ANY, query),
];

const UNSAFE_IN_PATH: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

struct Url<'a> {
    scheme: &'a str,
    /// With its port.
    host: &'a str,
    path: &'a str,
    query: &'a str,
}

impl<'a> Url<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let rest = text.split_once('#').map_or(text, |(rest, _fragment)| rest);
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (scheme, rest) = if rest.starts_with('/') {
            ("", rest)
        } else {
            rest.split_once(':').filter(|parts| is_scheme(parts.0))?
        };
        let (authority, path) = match rest.strip_prefix("//") {
            Some(rest) => rest.split_at(rest.find('/').unwrap_or(rest.len())),
            // What follows a scheme such as `mailto:` is not a path.
            None => ("", if rest.starts_with('/') { rest } else { "" }),
        };
        let host = authority.rsplit_once('@').map_or(authority, |(_user, host)| host);
        let (name, port) = split_port(host);
        let valid = !text.contains(|c: char| c.is_ascii_control())
            && !authority.contains([' ', '\\', '^', '`', '{', '|', '}'])
            && name.starts_with('[') == name.ends_with(']')
            && port.bytes().all(|byte| byte.is_ascii_digit())
            && is_well_escaped(path);
        valid.then_some(Self { scheme, host, path, query })
    }
}

pub(super) fn is_valid(text: &str) -> bool {
    Url::parse(text).is_some()
}

fn is_scheme(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
}

fn is_well_escaped(text: &str) -> bool {
    text.split('%')
        .skip(1)
        .all(|rest| rest.as_bytes().get(..2).is_some_and(|pair| pair.iter().all(u8::is_ascii_hexdigit)))
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':').filter(|(_, port)| !port.contains(']')).unwrap_or((host, ""))
}

fn receiver<'a>(call: &mut Call<'a>) -> Result<Url<'a>> {
    match call.value(0)? {
        Value::Url(text) => Url::parse(text),
        _ => None,
    }
    .ok_or_else(|| call.mismatch())
}

/// As in Go, a malformed pair is left out.
fn query(call: &mut Call<'_>) -> Result<Value> {
    let query = receiver(call)?.query;
    call.meter.charge(2 * query.len())?;
    let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let mut parameters = BTreeMap::<String, Vec<Value>>::new();
    for pair in
        query.split('&').filter(|pair| !pair.is_empty() && !pair.contains(';') && is_well_escaped(pair))
    {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        parameters.entry(decode(key)).or_default().push(decode(value).into());
    }
    Value::map(parameters.into_iter().map(|(key, values)| (key.into(), Value::list(values))).collect())
}
