//! Puts a cluster's name, labels and claims in place of `{{values.NAME}}`.
//!
//! Substitution works on the parsed template, inside single strings and never in keys, and does not scan the
//! substituted text again. So no value can change the structure around it.

use serde_json::Value;
use windrose_api::work::{ClusterValue, FieldError, ValueSource, ValueType};

use crate::ClusterFacts;
use crate::renderer::{SizeBudget, field_error};

/// A validated `spec.clusterValues`.
#[derive(Debug)]
pub(crate) struct DeclaredValues(Vec<ClusterValue>);

/// One cluster's text for each declared value.
pub(crate) type ResolvedValues = Vec<Option<Box<str>>>;

impl DeclaredValues {
    /// `uses` is all the JSON in which placeholders count.
    pub(crate) fn compile(values: &[ClusterValue], uses: &[&Value]) -> Result<Self, FieldError> {
        for (index, value) in values.iter().enumerate() {
            let at = |field| field_error(format!("clusterValues[{index}].{field}"));
            if values[..index].iter().any(|earlier| earlier.name == value.name) {
                return Err(at("name")(format!("{} is declared twice", value.name)));
            }
            if value.key.is_empty() != (value.from == ValueSource::Name) {
                return Err(at("key")("must be given for a Label or a Claim, and not for Name".to_owned()));
            }
            if let Some(default) = &value.default {
                parse_typed(value, default).map_err(at("default"))?;
            }
        }
        let declared = Self(values.to_vec());
        if !values.is_empty() {
            uses.iter()
                .try_for_each(|json| declared.check_names(json))
                .map_err(field_error("clusterValues"))?;
        }
        Ok(declared)
    }

    pub(crate) fn resolve(&self, cluster: &str, facts: &ClusterFacts) -> ResolvedValues {
        let find = |value: &ClusterValue| {
            let found = match value.from {
                ValueSource::Name => Some(cluster),
                ValueSource::Label => facts.label(&value.key),
                ValueSource::Claim => facts.claim(&value.key),
            };
            found.or(value.default.as_deref()).map(Box::from)
        };
        self.0.iter().map(find).collect()
    }

    /// Each value's default, or else the shortest text of its type.
    pub(crate) fn defaults(&self) -> ResolvedValues {
        let shortest = |value: &ClusterValue| if value.r#type == ValueType::Boolean { "true" } else { "0" };
        self.0.iter().map(|value| Some(value.default.as_deref().unwrap_or(shortest(value)).into())).collect()
    }

    /// A value that is missing is an error only where it is used.
    pub(crate) fn substitute(
        &self,
        json: &mut Value,
        values: &ResolvedValues,
        budget: &mut SizeBudget,
    ) -> Result<(), String> {
        match json {
            _ if self.0.is_empty() => Ok(()),
            Value::Array(items) => {
                items.iter_mut().try_for_each(|item| self.substitute(item, values, budget))
            }
            Value::Object(fields) => {
                fields.values_mut().try_for_each(|field| self.substitute(field, values, budget))
            }
            Value::String(text) if text.contains("{{") => {
                *json = self.expand(text, values, budget)?;
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn expand(&self, text: &str, values: &ResolvedValues, budget: &mut SizeBudget) -> Result<Value, String> {
        let mut done = String::new();
        let mut rest = text;
        while let Some((before, name, after)) = next_placeholder(rest) {
            let (position, value) = self.named(name)?;
            let Some(Some(resolved)) = values.get(position) else {
                let source = if value.from == ValueSource::Claim { "claim" } else { "label" };
                return Err(format!("the value {name} needs the {source} {}", value.key));
            };
            budget.spend(resolved.len())?;
            let whole =
                parse_typed(value, resolved).map_err(|problem| format!("the value {name}: {problem}"))?;
            if rest.len() == text.len() && before.is_empty() && after.is_empty() {
                return Ok(whole);
            }
            done.extend([before, resolved]);
            rest = after;
        }
        Ok(Value::String(done + rest))
    }

    fn check_names(&self, json: &Value) -> Result<(), String> {
        match json {
            Value::Array(items) => items.iter().try_for_each(|item| self.check_names(item)),
            Value::Object(fields) => fields.values().try_for_each(|field| self.check_names(field)),
            Value::String(text) => {
                let mut all =
                    std::iter::successors(next_placeholder(text), |&(_, _, after)| next_placeholder(after));
                all.try_for_each(|(_, name, _)| self.named(name).map(drop))
            }
            _ => Ok(()),
        }
    }

    fn named(&self, name: &str) -> Result<(usize, &ClusterValue), String> {
        let found = self.0.iter().enumerate().find(|(_, value)| value.name == name);
        found.ok_or_else(|| format!("{{{{values.{name}}}}} is used, and {name} is not declared"))
    }
}

/// The name in the first `{{values.NAME}}` of the text.
pub fn first_placeholder(text: &str) -> Option<&str> {
    text.contains("{{").then(|| next_placeholder(text))?.map(|(_, name, _)| name)
}

/// The text before the first placeholder, its name, and the text after it.
fn next_placeholder(text: &str) -> Option<(&str, &str, &str)> {
    text.match_indices('{').find_map(|(at, _)| {
        let inner = text[at..].strip_prefix("{{")?.trim_start_matches(' ').strip_prefix("values.")?;
        let end = inner
            .find(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c))
            .filter(|&length| length > 0)?;
        Some((&text[..at], &inner[..end], inner[end..].trim_start_matches(' ').strip_prefix("}}")?))
    })
}

fn parse_typed(value: &ClusterValue, text: &str) -> Result<Value, String> {
    let (parsed, expected) = match value.r#type {
        ValueType::String => return Ok(text.into()),
        ValueType::Integer => (text.parse::<i64>().ok().map(Value::from), "an integer"),
        ValueType::Boolean => (text.parse::<bool>().ok().map(Value::from), "true or false"),
    };
    parsed.ok_or_else(|| format!("{:?} is not {expected}", &text[..text.floor_char_boundary(63)]))
}
