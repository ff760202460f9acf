//! References to the objects that configure an add-on, and the hash of their content.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use super::GROUP;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct ConfigKind {
    /// The API group of the config.
    #[serde(default)]
    pub group: String,
    /// The lower-case plural of its kind.
    #[schemars(length(min = 1))]
    pub resource: String,
}

impl ConfigKind {
    pub const TEMPLATES: &str = "addontemplates";
    pub const DEPLOYMENT_CONFIGS: &str = "addondeploymentconfigs";

    /// One of the add-on group's own kinds.
    pub fn in_addon_group(resource: &str) -> Self {
        Self { group: GROUP.to_owned(), resource: resource.to_owned() }
    }

    pub fn is_template(&self) -> bool {
        self.group == GROUP && self.resource == Self::TEMPLATES
    }

    pub fn is_deployment_config(&self) -> bool {
        self.group == GROUP && self.resource == Self::DEPLOYMENT_CONFIGS
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct ConfigName {
    /// The namespace of the config. Empty for a kind that has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The name of the config.
    #[schemars(length(min = 1))]
    pub name: String,
}

impl fmt::Display for ConfigName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.namespace.is_empty() { "" } else { "/" };
        write!(f, "{}{separator}{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct AddOnConfig {
    #[serde(flatten)]
    pub kind: ConfigKind,
    #[serde(flatten)]
    pub name: ConfigName,
}

/// A config, and the hash of its content.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ConfigVersion {
    #[serde(flatten)]
    pub name: ConfigName,
    /// A hash of its content. Empty while the config has not been found.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub spec_hash: String,
}

/// The hash of a config's content, given as the API server sent it. Add-on managers written in Go
/// compute it too, so the bytes that are hashed are those of Go's JSON encoder.
pub fn spec_hash(object: &RawValue) -> serde_json::Result<String> {
    // Refuses what is nested too deeply to recurse into.
    serde_json::from_str::<Value>(object.get())?;
    let mut content: Fields<'_> = serde_json::from_str(object.get())?;
    content.retain(|field, _| !["apiVersion", "kind", "metadata", "status"].contains(&field.as_str()));
    let mut json = encode_object_like_go(content)?;
    for special in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
        json = json.replace(special, &format!("\\u{:04x}", u32::from(special)));
    }
    Ok(hex::encode(Sha256::digest(json)))
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

fn encode_object_like_go(fields: Fields<'_>) -> serde_json::Result<String> {
    let fields = fields
        .into_iter()
        .map(|(name, value)| Ok(format!("{}:{}", Value::String(name), encode_like_go(value)?)));
    Ok(format!("{{{}}}", fields.collect::<serde_json::Result<Vec<_>>>()?.join(",")))
}

fn encode_like_go(value: &RawValue) -> serde_json::Result<String> {
    let json = value.get();
    Ok(match json.as_bytes() {
        [b'{', ..] => encode_object_like_go(serde_json::from_str(json)?)?,
        [b'[', ..] => {
            let items = serde_json::from_str::<Vec<&RawValue>>(json)?.into_iter().map(encode_like_go);
            format!("[{}]", items.collect::<serde_json::Result<Vec<_>>>()?.join(","))
        }
        [b'"', ..] => Value::String(serde_json::from_str(json)?).to_string(),
        // Go wrote this number, and reading it as a float could change its last digit.
        _ => json.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hashes are of what `encoding/json` of Go 1.26 writes for these objects.
    #[test]
    fn the_hash_is_of_the_bytes_that_go_writes() {
        for (json, hash) in [
            (
                r#"{"apiVersion": "v1", "kind": "K", "metadata": {"name": "a"}, "status": {"a": 1},
                    "spec": {"b": "<é&\u2028\"\n>", "a": [1, 2, 0.5, 0.000001, 1e-7, 1e+21, null, true]},
                    "data": {}}"#,
                "5f559897526e481117f7874a4925e8c3d1ea699fc8287a1a3897954a0dbfc229",
            ),
            (
                r#"{"spec": [9007199254740993, 9223372036854775807, -9223372036854775808, 9223372036854776000,
                    18446744073709552000, 123456789012345680000, 100000000000000000000, 1.5e+300, -2.5e-10,
                    5e-324, 0]}"#,
                "624aec12a5800817a7c91424b141a909dbe5d70085d322276021850bac035770",
            ),
            (
                r#"{"spec": [0.1, 3.141592653589793, 0.30000000000000004, 0.9859154929577465,
                    210.91912491226276, 1.0715660391465826e-75, 6.02214076e+23, 1.602176634e-19]}"#,
                "937844616b549037a4ba1968eabeba4e2cf95926f2b155f7cf0b9bce5aa57072",
            ),
            (
                r#"{"spec": {"é": "\u0000\u0001\b\f\t\r\u001f\u007f\u0080/\\", "Z": "\u2029😀\ufffd",
                    "a<": "日本", "\uffee": 1, "😀": 2}}"#,
                "d35e86e4902059e9172c9d3dd50d6d61e85a5cd3836a9e0cbbc0f2dbef195d1c",
            ),
        ] {
            assert_eq!(spec_hash(serde_json::from_str(json).unwrap()).unwrap(), hash, "{json}");
        }
    }
}
