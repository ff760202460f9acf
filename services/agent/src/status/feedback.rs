//! Copies values out of an object, as its feedback rules ask.

use std::collections::HashSet;
use std::sync::LazyLock;

use serde_json::Value;
use windrose_api::work::{FeedbackRule, FeedbackType, FeedbackValue, FieldValue, FieldValueType};
use windrose_expr::jsonpath::Path;

use crate::cluster::Kind;

static WELL_KNOWN: LazyLock<Vec<((&str, &str), CompiledFeedbackPath)>> = LazyLock::new(|| {
    let deployment = ("apps", "Deployment");
    let daemon_set = ("apps", "DaemonSet");
    let job = ("batch", "Job");
    let pod = ("", "Pod");
    let sources = [
        (deployment, "ReadyReplicas", ".status.readyReplicas"),
        (deployment, "Replicas", ".status.replicas"),
        (deployment, "AvailableReplicas", ".status.availableReplicas"),
        (daemon_set, "NumberReady", ".status.numberReady"),
        (daemon_set, "DesiredNumberScheduled", ".status.desiredNumberScheduled"),
        (daemon_set, "NumberAvailable", ".status.numberAvailable"),
        (job, "JobComplete", r#".status.conditions[?(@.type=="Complete")].status"#),
        (job, "JobSucceeded", ".status.succeeded"),
        (pod, "PodReady", r#".status.conditions[?(@.type=="Ready")].status"#),
        (pod, "PodPhase", ".status.phase"),
    ];
    sources
        .map(|(kind, name, path)| (kind, CompiledFeedbackPath::new(name.to_owned(), path, String::new())))
        .into()
});

/// The feedback rules of one entry of `manifestConfigs`, compiled.
pub(crate) struct FeedbackRules(Vec<CompiledFeedbackRule>);

enum CompiledFeedbackRule {
    WellKnown,
    Paths(Vec<CompiledFeedbackPath>),
}

/// One named value to read from an object.
struct CompiledFeedbackPath {
    name: String,
    path: windrose_expr::Result<Path>,
    /// The API version that the path is for. Empty for any version.
    version: String,
}

impl FeedbackRules {
    pub(crate) fn new(rules: Vec<FeedbackRule>) -> Self {
        let compile = |rule: FeedbackRule| match rule.r#type {
            FeedbackType::WellKnownStatus => CompiledFeedbackRule::WellKnown,
            FeedbackType::JsonPaths => CompiledFeedbackRule::Paths(
                rule.json_paths
                    .into_iter()
                    .map(|path| CompiledFeedbackPath::new(path.name, &path.path, path.version))
                    .collect(),
            ),
        };
        Self(rules.into_iter().map(compile).collect())
    }

    pub(crate) fn has_expressions(&self) -> bool {
        self.0.iter().any(|rule| matches!(rule, CompiledFeedbackRule::Paths(_)))
    }

    /// The values that could be read, and what is wrong with the others. `raw_limit` is the longest JSON
    /// that may stand in for a value of another type.
    pub(super) fn read(
        &self,
        kind: &Kind,
        object: &Value,
        raw_limit: Option<usize>,
    ) -> (Vec<FeedbackValue>, Vec<String>) {
        let mut values = Vec::new();
        let mut errors = Vec::new();
        let mut names = HashSet::new();
        for rule in &self.0 {
            let sources: Vec<_> = match rule {
                CompiledFeedbackRule::Paths(sources) => sources.iter().collect(),
                CompiledFeedbackRule::WellKnown => WELL_KNOWN
                    .iter()
                    .filter(|(of, _)| *of == kind.group_kind())
                    .map(|(_, source)| source)
                    .collect(),
            };
            if sources.is_empty() && matches!(rule, CompiledFeedbackRule::WellKnown) {
                errors.push(format!("a {} has no well-known status", kind.name));
            }
            for source @ CompiledFeedbackPath { name, .. } in sources {
                match source.read(kind, object, raw_limit) {
                    Ok(None) => {}
                    // The hub would refuse the whole status.
                    Ok(Some(_)) if !names.insert(name) => {
                        errors.push(format!("{name}: the name is used twice"));
                    }
                    Ok(Some(field_value)) => values.push(FeedbackValue { name: name.clone(), field_value }),
                    Err(error) => errors.push(format!("{name}: {error}")),
                }
            }
        }
        (values, errors)
    }
}

impl CompiledFeedbackPath {
    fn new(name: String, path: &str, version: String) -> Self {
        Self { name, path: Path::compile(path), version }
    }

    fn read(
        &self,
        kind: &Kind,
        object: &Value,
        raw_limit: Option<usize>,
    ) -> Result<Option<FieldValue>, String> {
        if !self.version.is_empty() && self.version != kind.version {
            return Err(format!(
                "the path is for version {}, and the object is {}",
                self.version, kind.version
            ));
        }
        let path = self.path.as_ref().map_err(ToString::to_string)?;
        let matches = path.find(object).map_err(|error| error.to_string())?;
        let of = |r#type| FieldValue { r#type, integer: None, string: None, boolean: None, json_raw: None };
        Ok(Some(match (&matches[..], raw_limit) {
            ([_, _, ..], Some(limit)) => {
                FieldValue { json_raw: raw(&matches, limit)?, ..of(FieldValueType::JsonRaw) }
            }
            ([] | [Value::Null, ..], _) => return Ok(None),
            ([Value::Bool(value), ..], _) => {
                FieldValue { boolean: Some(*value), ..of(FieldValueType::Boolean) }
            }
            ([Value::String(text), ..], _) => {
                FieldValue { string: Some(text.clone()), ..of(FieldValueType::String) }
            }
            ([value, ..], _) if value.is_i64() => {
                FieldValue { integer: value.as_i64(), ..of(FieldValueType::Integer) }
            }
            ([value], Some(limit)) => {
                FieldValue { json_raw: raw(value, limit)?, ..of(FieldValueType::JsonRaw) }
            }
            (_, None) => {
                return Err("only a whole number, a string or a boolean can be reported without the \
                            feature gate RawFeedbackJsonString"
                    .to_owned());
            }
        }))
    }
}

/// Writing stops at the limit, as a path can match the whole object many times over.
fn raw(value: &impl serde::Serialize, limit: usize) -> Result<Option<String>, String> {
    let mut buffer = std::io::Cursor::new(vec![0; limit].into_boxed_slice());
    serde_json::to_writer(&mut buffer, value)
        .map_err(|_| format!("the JSON is longer than {limit} bytes"))?;
    // JSON text never holds a zero byte.
    Ok(Some(String::from_utf8_lossy(buffer.get_ref()).trim_end_matches('\0').to_owned()))
}

#[cfg(test)]
mod tests;
