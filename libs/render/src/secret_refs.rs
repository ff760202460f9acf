//! Builds the Secrets that get data from the Secrets in a replica set's hub namespace.
//!
//! They are rendered apart from the rest of a work, in which a placeholder stands for each of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde_json::Value;
use windrose_api::work::{BundleRef, FieldError, SecretRef};

use crate::renderer::{SizeBudget, field_error};
use crate::selector::describe;
use crate::values::{DeclaredValues, ResolvedValues, placeholders};

/// What can be copied from a Secret on the hub.
#[derive(PartialEq, Deserialize)]
pub struct HubSecret {
    r#type: Option<String>,
    /// The values are in base64.
    #[serde(default)]
    data: BTreeMap<String, String>,
}

/// The Secrets of one hub namespace, by name.
pub type HubSecrets = BTreeMap<Arc<str>, Arc<HubSecret>>;

/// A validated `spec.secretRefs`.
#[derive(Debug)]
pub(crate) struct SecretRefs(pub Vec<SecretRef>);

/// What one cluster's Secrets are made from.
pub(crate) struct SecretInputs<'a> {
    pub declared: &'a DeclaredValues,
    /// The cluster's text for each value that is not from a Secret.
    pub resolved: &'a ResolvedValues,
    pub hub: &'a HubSecrets,
}

impl SecretRefs {
    pub(crate) fn compile(references: &[SecretRef], declared: &DeclaredValues) -> Result<Self, FieldError> {
        for (index, reference) in references.iter().enumerate() {
            let at = |field| field_error(format!("secretRefs[{index}].{field}"));
            declared.check_secret_name(&reference.name).map_err(at("name"))?;
            let target = reference.target();
            target.iter().try_for_each(|name| declared.check_secret_name(name)).map_err(at("target"))?;
            if references[..index].iter().any(|earlier| earlier.target() == target) {
                return Err(at("target")(format!("the Secret {} is given twice", target.join("/"))));
            }
        }
        Ok(Self(references.to_vec()))
    }

    /// Whether a manifest of the template gets data from the hub's Secrets.
    pub(crate) fn fill(&self, manifest: &Value, declared: &DeclaredValues) -> bool {
        let uses_secret_value = || {
            secret_texts(manifest).any(|(_, text)| placeholders(&text).any(|name| declared.is_secret(name)))
        };
        self.0.iter().any(|reference| reference.is_target(manifest)) || uses_secret_value()
    }

    /// Replaces a manifest with a placeholder if the hub's Secrets [fill](Self::fill) it. Its metadata stays, so that
    /// the work can still be checked for duplicates and hooks.
    pub(crate) fn withhold(&self, manifest: &mut Value, declared: &DeclaredValues) {
        if self.fill(manifest, declared) {
            let metadata = manifest["metadata"].take();
            *manifest = BundleRef::placeholder("");
            manifest["metadata"] = metadata;
        }
    }

    /// A Secret that the hub's Secrets [fill](Self::fill), as the cluster gets it.
    pub(crate) fn render(
        &self,
        mut secret: Value,
        inputs: &SecretInputs<'_>,
        budget: &mut SizeBudget,
    ) -> Result<Value, String> {
        if let Some((key, _)) =
            secret["stringData"].as_object().into_iter().flatten().find(|(_, text)| !text.is_string())
        {
            return Err(format!(
                "{}: stringData.{key} must be a string; put it in quotes",
                describe(&secret)
            ));
        }
        let source = self.0.iter().find(|reference| reference.is_target(&secret));
        let source = source.map(|reference| inputs.secret(&reference.name)).transpose()?;
        let texts: BTreeMap<_, _> = secret_texts(&secret)
            .filter(|(key, _)| source.as_ref().is_none_or(|(_, source)| !source.data.contains_key(*key)))
            .map(|(key, text)| (key.to_owned(), text))
            .collect();
        let mut data = secret["data"].as_object().cloned().unwrap_or_default();
        for (key, text) in texts {
            data.insert(key, BASE64.encode(inputs.substitute(&text, budget)?).into());
        }
        if let Value::Object(fields) = &mut secret {
            fields.retain(|field, _| field != "data" && field != "stringData");
        }
        // A value from a Secret is refused here, since statuses and diffs show all but the data.
        inputs.declared.substitute(&mut secret, inputs.resolved, budget)?;
        if let Some((_, source)) = source {
            data.extend(source.data.iter().map(|(key, value)| (key.clone(), value.as_str().into())));
            if let (Value::Null, Some(r#type)) = (&secret["type"], &source.r#type) {
                secret["type"] = r#type.as_str().into();
            }
        }
        secret["data"] = data.into();
        Ok(secret)
    }
}

impl SecretInputs<'_> {
    /// The Secret that `name` stands for on this cluster, with its real name.
    fn secret(&self, name: &str) -> Result<(String, &HubSecret), String> {
        let name = self.declared.substitute_text(name, self.resolved, &mut SizeBudget::default())?;
        match self.hub.get(name.as_str()) {
            None => Err(format!("the Secret {name} is missing from the rollout's hub namespace")),
            // A controller such as External Secrets may have yet to fill it in.
            Some(secret) if secret.data.is_empty() => {
                Err(format!("the Secret {name} on the hub has no data"))
            }
            Some(secret) => Ok((name, secret)),
        }
    }

    /// Puts in the values of every source at once, so that none of them is expanded again.
    fn substitute(&self, text: &str, budget: &mut SizeBudget) -> Result<String, String> {
        let mut resolved = self.resolved.clone();
        for name in placeholders(text).filter(|name| self.declared.is_secret(name)) {
            let (position, value) = self.declared.named(name)?;
            let (secret_name, secret) = self.secret(value.secret_name.as_deref().unwrap_or_default())?;
            let key = &value.key;
            let encoded = secret
                .data
                .get(key)
                .ok_or_else(|| format!("the Secret {secret_name} on the hub has no key {key}"))?;
            let decoded = decode(encoded).ok_or_else(|| {
                format!("the key {key} of the Secret {secret_name} is not text; use secretRefs")
            })?;
            if decoded.is_empty() {
                return Err(format!("the key {key} of the Secret {secret_name} is empty"));
            }
            resolved[position] = Some(decoded.into());
        }
        self.declared.substitute_text(text, &resolved, budget)
    }
}

pub(crate) fn is_secret(manifest: &Value) -> bool {
    manifest["apiVersion"] == "v1" && manifest["kind"] == "Secret"
}

/// Each key of a Secret whose value is text, with that text. A chart encodes a placeholder like any other value, so
/// `data` is decoded. `stringData` comes last, since it wins.
pub(crate) fn secret_texts(manifest: &Value) -> impl Iterator<Item = (&str, String)> {
    let entries = |field: &str| {
        let entries = manifest[field].as_object().filter(|_| is_secret(manifest)).into_iter().flatten();
        entries.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
    };
    let decoded = entries("data").filter_map(|(key, value)| {
        Some((key, decode(value).or_else(|| placeholders(value).next().map(|_| value.to_owned()))?))
    });
    decoded.chain(entries("stringData").map(|(key, text)| (key, text.to_owned())))
}

fn decode(encoded: &str) -> Option<String> {
    String::from_utf8(BASE64.decode(encoded).ok()?).ok()
}

#[cfg(test)]
mod tests;
