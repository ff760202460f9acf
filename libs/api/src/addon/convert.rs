//! Conversion between `v1alpha1` and `v1beta1`, on JSON so that unknown fields survive.
//!
//! Each version has a few fields that the other cannot represent. Their values are saved in an annotation, which
//! clients keep even where their types drop fields, and are restored on the way back unless they were changed
//! meanwhile.

#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

use super::{ALPHA, BETA, NO_DEFAULT_CONFIG};
use crate::cluster::CLIENT_SIGNER;

/// The annotation with the saved values: a JSON object from each path in [`LOSSY_FIELDS`] to its value in the other
/// version.
const REMAINDER_ANNOTATION: &str = "windrose.dev/conversion-remainder";
const INSTALL_NAMESPACE_ANNOTATION: &str = "addon.open-cluster-management.io/v1alpha1-install-namespace";

/// The fields that may not survive a plain round trip, each as the pointer to its parent and its name.
const LOSSY_FIELDS: [(&str, &str); 8] = [
    ("/metadata/annotations", INSTALL_NAMESPACE_ANNOTATION),
    ("/spec", "addOnConfiguration"),
    ("/spec", "supportedConfigs"),
    ("/spec", "defaultConfigs"),
    ("/status", "addOnConfiguration"),
    ("/status", "configReferences"),
    ("/status", "kubeClientDriver"),
    ("/status", "registrations"),
];

type Fields = Map<String, Value>;
type ConversionFn = fn(&mut Value);

/// The object in another version of the add-on group. Converting back gives the original.
pub fn convert(mut object: Value, api_version: &str) -> Result<Value, String> {
    let from = object["apiVersion"].as_str().unwrap_or_default();
    if let Some(unknown) = [from, api_version].into_iter().find(|version| ![ALPHA, BETA].contains(version)) {
        return Err(format!("{unknown:?} is neither {ALPHA} nor {BETA}"));
    }
    let steps: Option<(ConversionFn, ConversionFn)> = match object["kind"].as_str().unwrap_or_default() {
        _ if from == api_version => None,
        "ClusterManagementAddOn" => Some((management_to_beta, management_to_alpha)),
        "ManagedClusterAddOn" => Some((managed_to_beta, managed_to_alpha)),
        "AddOnTemplate" | "AddOnDeploymentConfig" => None,
        other => return Err(format!("{other:?} is not a kind of the add-on group")),
    };
    if let Some((to_beta, to_alpha)) = steps {
        let (there, back) = if api_version == BETA { (to_beta, to_alpha) } else { (to_alpha, to_beta) };
        object = convert_losslessly(object, there, back);
    }
    object["apiVersion"] = api_version.into();
    Ok(object)
}

fn convert_losslessly(mut source: Value, there: ConversionFn, back: ConversionFn) -> Value {
    let after = |object: &Value, step: ConversionFn| {
        let mut object = object.clone();
        step(&mut object);
        object
    };
    let remainder = take(&mut source, "/metadata/annotations", REMAINDER_ANNOTATION);
    let remainder: Fields =
        remainder.and_then(|annotation| serde_json::from_str(annotation.as_str()?).ok()).unwrap_or_default();
    let mut target = after(&source, there);
    for (parent, field) in LOSSY_FIELDS {
        let Some(earlier) = remainder.get(&format!("{parent}/{field}")) else { continue };
        let mut restored = target.clone();
        put(&mut restored, parent, field, Some(earlier.clone()));
        // The remainder may only add what the source's version cannot show.
        if at(&after(&after(&restored, back), there), parent, field) == at(&target, parent, field) {
            target = restored;
        }
    }
    let returned = after(&target, back);
    let lost = LOSSY_FIELDS
        .into_iter()
        .filter(|(parent, field)| at(&source, parent, field) != at(&returned, parent, field));
    let lost: Fields = lost
        .map(|(parent, field)| (format!("{parent}/{field}"), json!(at(&source, parent, field))))
        .collect();
    let lost = (!lost.is_empty()).then(|| Value::Object(lost).to_string().into());
    put(&mut target, "/metadata/annotations", REMAINDER_ANNOTATION, lost);
    if at(&target, "/metadata", "annotations") == Some(&json!({})) {
        take(&mut target, "/metadata", "annotations");
    }
    target
}

fn management_to_beta(object: &mut Value) {
    take(object, "/spec", "addOnConfiguration");
    for config in entries(object, "/spec/supportedConfigs") {
        match config.remove("defaultConfig") {
            Some(Value::Object(name)) => config.extend(name),
            _ => drop(config.insert("name".into(), NO_DEFAULT_CONFIG.into())),
        }
    }
    rename(object, "/spec", "supportedConfigs", "defaultConfigs");
    rename(object, "/status", "defaultconfigReferences", "defaultConfigReferences");
}

fn management_to_alpha(object: &mut Value) {
    for config in entries(object, "/spec/defaultConfigs") {
        let name = extract(config, &["name", "namespace"]);
        if name.get("name").is_some_and(|name| name != NO_DEFAULT_CONFIG) {
            config.insert("defaultConfig".into(), name.into());
        }
    }
    rename(object, "/spec", "defaultConfigs", "supportedConfigs");
    rename(object, "/status", "defaultConfigReferences", "defaultconfigReferences");
}

fn managed_to_beta(object: &mut Value) {
    let namespace = take(object, "/spec", "installNamespace");
    put(object, "/metadata/annotations", INSTALL_NAMESPACE_ANNOTATION, namespace);
    take(object, "/status", "addOnConfiguration");
    for reference in entries(object, "/status/configReferences") {
        extract(reference, &["name", "namespace"]);
    }
    let driver = take(object, "/status", "kubeClientDriver");
    for entry in entries(object, "/status/registrations") {
        let mut settings = Value::Object(extract(entry, &["signerName", "subject"]));
        let r#type = if settings["signerName"] == CLIENT_SIGNER {
            take(&mut settings, "", "signerName");
            take(&mut settings, "/subject", "organizationUnit");
            put(&mut settings, "", "driver", driver.clone());
            "kubeClient"
        } else {
            rename(&mut settings, "/subject", "organizationUnit", "organizationUnits");
            "customSigner"
        };
        entry.extend([("type".into(), r#type.into()), (r#type.into(), settings)]);
    }
}

fn managed_to_alpha(object: &mut Value) {
    let namespace = take(object, "/metadata/annotations", INSTALL_NAMESPACE_ANNOTATION);
    put(object, "/spec", "installNamespace", namespace);
    for reference in entries(object, "/status/configReferences") {
        let mut desired =
            reference.get("desiredConfig").and_then(Value::as_object).cloned().unwrap_or_default();
        reference.insert("name".into(), "".into());
        reference.extend(extract(&mut desired, &["name", "namespace"]));
    }
    let mut driver = None;
    for entry in entries(object, "/status/registrations") {
        let mut typed = Value::Object(extract(entry, &["type", "kubeClient", "customSigner"]));
        let (signer, subject) = if typed["type"] == "kubeClient" {
            driver = driver.or(take(&mut typed, "/kubeClient", "driver"));
            (Some(CLIENT_SIGNER.into()), take(&mut typed, "/kubeClient", "subject"))
        } else {
            rename(&mut typed, "/customSigner/subject", "organizationUnits", "organizationUnit");
            (take(&mut typed, "/customSigner", "signerName"), take(&mut typed, "/customSigner", "subject"))
        };
        entry.insert("signerName".into(), signer.unwrap_or_else(|| "".into()));
        entry.extend(subject.map(|subject| ("subject".into(), subject)));
    }
    put(object, "/status", "kubeClientDriver", driver);
}

fn at<'a>(object: &'a Value, parent: &str, field: &str) -> Option<&'a Value> {
    object.pointer(parent)?.get(field)
}

fn take(object: &mut Value, parent: &str, field: &str) -> Option<Value> {
    object.pointer_mut(parent)?.as_object_mut()?.remove(field)
}

/// Creates the parents that it needs. `None` and null remove the field.
fn put(object: &mut Value, parent: &str, field: &str, value: Option<Value>) {
    let Some(value) = value.filter(|value| !value.is_null()) else {
        return drop(take(object, parent, field));
    };
    let parent = parent.split('/').skip(1).try_fold(object, |object, step| {
        Some(object.as_object_mut()?.entry(step).or_insert_with(|| json!({})))
    });
    if let Some(Value::Object(fields)) = parent {
        fields.insert(field.to_owned(), value);
    }
}

fn rename(object: &mut Value, parent: &str, from: &str, to: &str) {
    if let Some(value) = take(object, parent, from) {
        put(object, parent, to, Some(value));
    }
}

fn extract(fields: &mut Fields, names: &[&str]) -> Fields {
    names.iter().filter_map(|name| fields.remove_entry(*name)).collect()
}

fn entries<'a>(object: &'a mut Value, list: &str) -> impl Iterator<Item = &'a mut Fields> + use<'a> {
    object
        .pointer_mut(list)
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
}
