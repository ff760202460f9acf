//! The credentials in a chart's objects, and which of them it makes up at random. No I/O.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use windrose_api::work::GENERATED_KEYS_ANNOTATION;
use windrose_app_files::AppObject;
use windrose_app_files::helm_values::{self, is_credential_key};
use windrose_bundle::BundleContents;

/// Names one credential: a key of a Secret or, in another object, a field or a variable that is named like one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CredentialId {
    /// Like `Secret shop/db`.
    object: String,
    pub(super) key: String,
}

pub(crate) type CredentialValues = BTreeMap<CredentialId, Vec<u8>>;

/// A credential that a chart generates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generated {
    #[serde(flatten)]
    pub id: CredentialId,
    /// The chart's value that sets it, such as `auth.password`.
    pub value: Option<String>,
}

impl std::fmt::Display for CredentialId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} in {}", self.key, self.object)
    }
}

impl Generated {
    pub(super) fn list(random: Vec<CredentialId>, mut paths: BTreeMap<CredentialId, String>) -> Vec<Self> {
        let mut all: Vec<_> = random.into_iter().map(|id| Self { value: paths.remove(&id), id }).collect();
        all.extend(paths.into_iter().map(|(id, path)| Self { id, value: Some(path) }));
        all
    }
}

pub(crate) fn credentials_in(contents: &BundleContents) -> CredentialValues {
    let mut all = CredentialValues::new();
    for manifest in contents.all().filter(|json| !json.get().contains(r#""kind":"CustomResourceDefinition""#))
    {
        let AppObject { identity, manifest, .. } = AppObject::new(manifest.get().parse().unwrap_or_default());
        let mut add = |key: &str, text: Vec<u8>| {
            all.insert(CredentialId { object: identity.to_string(), key: key.to_owned() }, text);
        };
        if manifest["kind"] != "Secret" {
            find_named(&manifest, &mut add);
            continue;
        }
        let entries = |field: &str| {
            manifest[field]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(key, text)| Some((key, text.as_str()?)))
        };
        entries("data").for_each(|(key, text)| {
            add(key, BASE64.decode(text.replace(['\r', '\n'], "")).unwrap_or_default());
        });
        entries("stringData").for_each(|(key, text)| add(key, text.into()));
    }
    all
}

/// Tells the agents which keys of each Secret are generated, or were before they were pinned. Where the app has volumes, such a Secret outlives the app
/// as they do, since their data is of no use without it.
pub(crate) fn mark_secrets(
    contents: &mut BundleContents,
    generated: &[Generated],
    remembered: &CredentialValues,
) {
    let pinned = remembered.keys().filter(|id| generated.iter().all(|generated| generated.id != **id));
    let generated: Vec<_> =
        generated.iter().cloned().chain(pinned.map(|id| Generated { id: id.clone(), value: None })).collect();
    let has_volumes = contents.all().map(RawValue::get).any(|json| {
        json.contains(r#""kind":"PersistentVolumeClaim""#) || json.contains(r#""volumeClaimTemplates":[{"#)
    });
    for json in contents.manifests.iter_mut().filter(|json| json.get().contains(r#""kind":"Secret""#)) {
        let AppObject { identity, mut manifest, directives } =
            AppObject::new(json.get().parse().unwrap_or_default());
        let entry = |Generated { id, value }: &Generated| {
            [&id.key].into_iter().chain(value).cloned().collect::<Vec<_>>().join("=")
        };
        let keys: Vec<_> = generated
            .iter()
            .filter(|generated| generated.id.object == identity.to_string())
            .map(entry)
            .collect();
        if keys.is_empty() || manifest["kind"] != "Secret" || directives.hook.is_some() {
            continue;
        }
        let mut annotations = json!({GENERATED_KEYS_ANNOTATION: keys.join(",")});
        if has_volumes {
            annotations["helm.sh/resource-policy"] = "keep".into();
        }
        helm_values::merge(&mut manifest, json!({"metadata": {"annotations": annotations}}));
        to_raw_value(&manifest).into_iter().for_each(|marked| *json = marked);
    }
}

/// Annotations such as `checksum/secret` change by design.
fn find_named(json: &Value, add: &mut impl FnMut(&str, Vec<u8>)) {
    json.as_array().into_iter().flatten().for_each(|item| find_named(item, add));
    for (key, value) in json.as_object().into_iter().flatten().filter(|(key, _)| *key != "metadata") {
        let name = json["name"].as_str().filter(|_| key == "value").unwrap_or(key);
        match value.as_str() {
            Some(text) if is_credential_key(name) => add(name, text.into()),
            _ => find_named(value, add),
        }
    }
}

/// The credentials that differ between two renderings of one input, and that something stored may depend on.
///
/// A certificate and its key are meant to be renewed, and a salted hash stands for a password that is checked by itself.
pub(super) fn differences(first: &CredentialValues, second: &CredentialValues) -> Vec<CredentialId> {
    let has = |text: &[u8], marker| String::from_utf8_lossy(text).contains(marker);
    let differing: Vec<_> =
        first.iter().filter(|(id, text)| second.get(id).is_some_and(|other| other != *text)).collect();
    let is_renewable = |id: &CredentialId, text: &[u8]| {
        let has_certificate = || {
            differing.iter().any(|(other, text)| other.object == id.object && has(text, "BEGIN CERTIFICATE"))
        };
        is_salted_hash(text) || (has(text, "-----BEGIN") && has_certificate())
    };
    differing.iter().filter(|(id, text)| !is_renewable(id, text)).map(|&(id, _)| id.clone()).collect()
}

/// As `htpasswd` and `bcrypt` write it.
pub(super) fn is_salted_hash(text: &[u8]) -> bool {
    String::from_utf8_lossy(text).contains("$2a$")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_passwords_and_lone_keys_count_and_certificates_and_checksums_do_not() {
        let [first, second] = ["1", "2"].map(|random| {
            let [certificate, key] = ["CERTIFICATE", "PRIVATE KEY"].map(|label| format!("-----BEGIN {label}{random}"));
            let secret = |name, data| json!({"kind": "Secret", "metadata": {"name": name}, "stringData": data});
            let env = json!([{"name": "API_TOKEN", "value": random}, {"name": "BUILT", "value": random}]);
            let pod = json!({"metadata": {"annotations": {"checksum/secret": random}}, "env": env});
            let manifests = [
                secret("tls", json!({"tls.crt": certificate, "tls.key": key})),
                secret("db", json!({"user": "app", "password": random, "signing": key, "htpasswd": format!("a:$2a${random}")})),
                json!({"kind": "Deployment", "metadata": {"name": "web"}, "spec": pod}),
            ];
            credentials_in(&BundleContents::new(manifests.map(|json| to_raw_value(&json).unwrap()).into(), Vec::new()))
        });
        let found: Vec<_> = differences(&first, &second).iter().map(ToString::to_string).collect();
        assert_eq!(found, ["API_TOKEN in Deployment web", "password in Secret db", "signing in Secret db"]);
    }
}
