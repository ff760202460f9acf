//! Kubernetes' named string formats, as in `format.dns1123Label().validate(name)`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use jiff::civil::Date;

use super::{Call, Function, OPTIONAL, function, method, url};
use crate::Result;
use crate::cel::value::Value;

const FORMAT: Option<&str> = Some("kubernetes.NamedFormat");

pub(super) const FUNCTIONS: &[Function] = &[
    function("format.named", 1..=1, OPTIONAL, |call| Ok(Value::optional(find(call.string(0)?)))),
    function("format.dns1035Label", 0..=0, FORMAT, by_function_name),
    function("format.dns1035LabelPrefix", 0..=0, FORMAT, by_function_name),
    function("format.dns1123Label", 0..=0, FORMAT, by_function_name),
    function("format.dns1123LabelPrefix", 0..=0, FORMAT, by_function_name),
    function("format.dns1123Subdomain", 0..=0, FORMAT, by_function_name),
    function("format.dns1123SubdomainPrefix", 0..=0, FORMAT, by_function_name),
    function("format.qualifiedName", 0..=0, FORMAT, by_function_name),
    function("format.labelValue", 0..=0, FORMAT, by_function_name),
    function("format.uri", 0..=0, FORMAT, by_function_name),
    function("format.uuid", 0..=0, FORMAT, by_function_name),
    function("format.byte", 0..=0, FORMAT, by_function_name),
    function("format.date", 0..=0, FORMAT, by_function_name),
    function("format.datetime", 0..=0, FORMAT, by_function_name),
    method("validate", 1..=1, OPTIONAL, |call| {
        let Value::Format(format) = call.value(0)? else { return Err(call.mismatch()) };
        let problems = || Value::list(vec![format!("must be a valid {}", format.name).into()]);
        Ok(Value::optional((!(format.accepts)(call.string(1)?)).then(problems)))
    }),
];

#[derive(Debug)]
pub(in crate::cel) struct NamedFormat {
    pub name: &'static str,
    accepts: fn(&str) -> bool,
}

static FORMATS: [NamedFormat; 13] = [
    NamedFormat { name: "dns1035Label", accepts: is_dns_1035_label },
    NamedFormat { name: "dns1035LabelPrefix", accepts: |text| is_dns_1035_label(&completed(text)) },
    NamedFormat { name: "dns1123Label", accepts: is_dns_label },
    NamedFormat { name: "dns1123LabelPrefix", accepts: |text| is_dns_label(&completed(text)) },
    NamedFormat { name: "dns1123Subdomain", accepts: is_dns_subdomain },
    NamedFormat { name: "dns1123SubdomainPrefix", accepts: |text| is_dns_subdomain(&completed(text)) },
    NamedFormat { name: "qualifiedName", accepts: is_qualified_name },
    NamedFormat { name: "labelValue", accepts: |text| text.is_empty() || is_label_name(text) },
    NamedFormat { name: "uri", accepts: url::is_valid },
    NamedFormat { name: "uuid", accepts: is_uuid },
    NamedFormat { name: "byte", accepts: |text| BASE64_STANDARD.decode(text).is_ok() },
    NamedFormat { name: "date", accepts: is_date },
    NamedFormat { name: "datetime", accepts: is_datetime },
];

fn find(name: &str) -> Option<Value> {
    FORMATS.iter().find(|format| format.name == name).map(Value::Format)
}

fn by_function_name(call: &mut Call<'_>) -> Result<Value> {
    find(call.function.name.trim_start_matches("format.")).ok_or_else(|| call.mismatch())
}

/// A prefix, as for `generateName`, may end with a dash.
fn completed(prefix: &str) -> String {
    prefix
        .strip_suffix('-')
        .filter(|rest| !rest.is_empty())
        .map_or(prefix.to_owned(), |rest| format!("{rest}a"))
}

/// Whether the text begins and ends with an `edge` character, and has only those and `inner` ones.
fn is_word(text: &str, edge: fn(char) -> bool, inner: &str) -> bool {
    text.starts_with(edge) && text.ends_with(edge) && text.chars().all(|c| edge(c) || inner.contains(c))
}

fn is_dns_word(text: &str) -> bool {
    is_word(text, |c| c.is_ascii_lowercase() || c.is_ascii_digit(), "-")
}

fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_word(text)
}

fn is_dns_1035_label(text: &str) -> bool {
    is_dns_label(text) && text.starts_with(|c: char| c.is_ascii_lowercase())
}

fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_word)
}

fn is_label_name(text: &str) -> bool {
    text.len() <= 63 && is_word(text, |c| c.is_ascii_alphanumeric(), "-_.")
}

fn is_qualified_name(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && is_label_name(name),
        None => is_label_name(text),
    }
}

/// Each dash may be left out.
fn is_uuid(text: &str) -> bool {
    fn after_digits(text: &str, count: usize) -> Option<&str> {
        let (digits, rest) = text.split_at_checked(count)?;
        digits.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(rest)
    }
    let next_group = |rest, count| after_digits(str::strip_prefix(rest, '-').unwrap_or(rest), count);
    after_digits(text, 8).and_then(|rest| [4, 4, 4, 12].into_iter().try_fold(rest, next_group)) == Some("")
}

fn is_date(text: &str) -> bool {
    text.parse::<Date>().is_ok_and(|date| date.to_string() == text)
}

fn is_datetime(text: &str) -> bool {
    let has_seconds = |time: &str| time.as_bytes().get(5) == Some(&b':') && !time.contains('[');
    text.split_once(['T', 't']).is_some_and(|(date, time)| is_date(date) && has_seconds(time))
        && text.parse::<Timestamp>().is_ok()
}
