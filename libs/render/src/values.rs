//! Puts a cluster's name, labels and claims, and keys of Secrets, in place of `{{values.NAME}}`.
//!
//! Substitution works on the parsed template, inside single strings and never in keys, and does not scan the
//! substituted text again. So no value can change the structure around it.

use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::work::{ClusterValue, FieldError, ValueSource, ValueType};

use crate::ClusterFacts;
use crate::renderer::{SizeBudget, field_error};
use crate::secret_refs::secret_texts;

/// A validated `spec.clusterValues`.
#[derive(Debug)]
pub(crate) struct DeclaredValues(Vec<ClusterValue>);

/// One cluster's text for each declared value. It is stored in works and shards, so a value from a Secret has none.
pub(crate) type ResolvedValues = Vec<Option<Box<str>>>;

impl DeclaredValues {
    /// `uses` is all the JSON in which placeholders count.
    pub(crate) fn compile(values: &[ClusterValue], uses: &[&Value]) -> Result<Self, FieldError> {
        let declared = Self(values.to_vec());
        for (index, value) in values.iter().enumerate() {
            let at = |field| field_error(format!("clusterValues[{index}].{field}"));
            if values[..index].iter().any(|earlier| earlier.name == value.name) {
                return Err(at("name")(format!("{} is declared twice", value.name)));
            }
            if value.key.is_empty() != (value.from == ValueSource::Name) {
                return Err(at("key")(
                    "must be given for a Label, a Claim or a Secret, and not for Name".to_owned(),
                ));
            }
            if value.secret_name.is_some() != (value.from == ValueSource::Secret) {
                return Err(at("secretName")("must be given for a Secret, and for nothing else".to_owned()));
            }
            if let Some(secret_name) = &value.secret_name {
                declared.check_secret_name(secret_name).map_err(at("secretName"))?;
                if value.default.is_some() || value.r#type != ValueType::String {
                    return Err(at("from")("a value from a Secret has no default and no type".to_owned()));
                }
            }
            if let Some(default) = &value.default {
                parse_typed(value, default).map_err(at("default"))?;
            }
        }
        if !values.is_empty() {
            uses.iter()
                .try_for_each(|json| declared.check_names(json))
                .map_err(field_error("clusterValues"))?;
        }
        Ok(declared)
    }

    /// A cluster sets its own claims, and must not choose which Secret it gets.
    pub(crate) fn check_secret_name(&self, text: &str) -> Result<(), String> {
        placeholders(text).try_for_each(|name| match self.named(name)?.1.from {
            ValueSource::Name | ValueSource::Label => Ok(()),
            ValueSource::Claim | ValueSource::Secret => Err(format!(
                "the value {name} cannot name a Secret; use one from the cluster's name or labels"
            )),
        })
    }

    /// Whether the value with this name is from a Secret.
    pub(crate) fn is_secret(&self, name: &str) -> bool {
        self.0.iter().any(|value| value.name == name && value.from == ValueSource::Secret)
    }

    pub(crate) fn resolve(&self, cluster: &str, facts: &ClusterFacts) -> ResolvedValues {
        let find = |value: &ClusterValue| {
            let found = match value.from {
                ValueSource::Name => Some(cluster),
                ValueSource::Label => facts.label(&value.key),
                ValueSource::Claim => facts.claim(&value.key),
                ValueSource::Secret => None,
            };
            found.or(value.default.as_deref()).map(Box::from)
        };
        self.0.iter().map(find).collect()
    }

    /// Each value's default, or else the shortest text of its type.
    pub(crate) fn defaults(&self) -> ResolvedValues {
        let shortest = |value: &ClusterValue| if value.r#type == ValueType::Boolean { "true" } else { "0" };
        let text = |value: &ClusterValue| value.default.as_deref().unwrap_or(shortest(value)).into();
        self.0.iter().map(|value| (value.from != ValueSource::Secret).then(|| text(value))).collect()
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

    /// Like [`Self::substitute`], where the result must stay text.
    pub(crate) fn substitute_text(
        &self,
        text: &str,
        values: &ResolvedValues,
        budget: &mut SizeBudget,
    ) -> Result<String, String> {
        let mut json = Value::from(text);
        self.substitute(&mut json, values, budget)?;
        Ok(json.as_str().map_or_else(|| json.to_string(), str::to_owned))
    }

    fn expand(&self, text: &str, values: &ResolvedValues, budget: &mut SizeBudget) -> Result<Value, String> {
        let mut done = String::new();
        let mut rest = text;
        while let Some((before, name, after)) = next_placeholder(rest) {
            let (position, value) = self.named(name)?;
            let Some(Some(resolved)) = values.get(position) else {
                return Err(why_missing(value));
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

    pub(crate) fn check_names(&self, json: &Value) -> Result<(), String> {
        match json {
            Value::Array(items) => items.iter().try_for_each(|item| self.check_names(item)),
            Value::Object(fields) => fields.values().try_for_each(|field| self.check_names(field)),
            Value::String(text) => placeholders(text).try_for_each(|name| self.named(name).map(drop)),
            _ => Ok(()),
        }
    }

    pub(crate) fn named(&self, name: &str) -> Result<(usize, &ClusterValue), String> {
        let found = self.0.iter().enumerate().find(|(_, value)| value.name == name);
        found.ok_or_else(|| format!("{{{{values.{name}}}}} is used, and {name} is not declared"))
    }
}

/// Why a cluster has no text for the value.
pub(crate) fn why_missing(ClusterValue { name, from, key, .. }: &ClusterValue) -> String {
    match from {
        ValueSource::Secret => {
            format!("the value {name} is from a Secret, and can be used only in the data of a Secret")
        }
        ValueSource::Claim => format!("the value {name} needs the claim {key}"),
        ValueSource::Label | ValueSource::Name => format!("the value {name} needs the label {key}"),
    }
}

/// The name in a manifest's first `{{values.NAME}}`, also where a Secret has it in base64.
pub fn first_placeholder(manifest: &RawValue) -> Option<String> {
    let first = |text: &str| text.contains("{{").then(|| placeholders(text).next())?.map(str::to_owned);
    first(manifest.get()).or_else(|| {
        let secret = manifest.get().contains(r#""Secret""#).then(|| manifest.get().parse().ok())??;
        secret_texts(&secret).find_map(|(_, text)| first(&text))
    })
}

/// The name in each `{{values.NAME}}` of the text.
pub fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(next_placeholder(text), |&(_, _, after)| next_placeholder(after))
        .map(|(_, name, _)| name)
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
