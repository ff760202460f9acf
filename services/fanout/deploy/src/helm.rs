//! The values that a request gives a chart, and the passwords in one that its user has rendered. No I/O.

use serde_json::{Map, Value};
use tonic::Status;
use windrose_api::work::{HelmValues, TargetClusterSelector, ValuesReference};
use windrose_app_files::{AppObject, helm_values};
use windrose_bundle::BundleContents;
use windrose_grpc_server::errors;
use windrose_proto::v1::DeployHelmValues;
use windrose_proto::v1::deploy_helm_values::From;

use crate::selector;
use crate::source::non_empty;

/// Begins the name of the values that set one path.
const SET_PREFIX: &str = "--set ";

/// What a later deploy replaces together, in the order of precedence.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ValuesKind<'a> {
    SourceFile,
    ConfigMap,
    Secret,
    File,
    Path(&'a str),
    ForSomeClusters,
}

impl<'a> ValuesKind<'a> {
    fn of(values: &'a HelmValues) -> Self {
        let path = values.name.as_ref().and_then(|name| name.strip_prefix(SET_PREFIX));
        match (values, path) {
            (HelmValues { cluster_selector: Some(_), .. }, _) => Self::ForSomeClusters,
            (_, Some(path)) => Self::Path(path),
            (HelmValues { file: Some(_), .. }, _) => Self::SourceFile,
            (HelmValues { config_map: Some(_), .. }, _) => Self::ConfigMap,
            (HelmValues { secret: Some(_), .. }, _) => Self::Secret,
            _ => Self::File,
        }
    }
}

/// An entry of `helm.values`, and the credentials that were taken out of its `inline`.
pub(crate) fn read(given: &DeployHelmValues) -> Result<(HelmValues, Map<String, Value>), Status> {
    let invalid = |problem: String| errors::invalid("app_source.helm_values", problem);
    let path = non_empty(&given.path);
    if path.as_ref().is_some_and(|path| path.contains(['[', ',']) || path.split('.').any(str::is_empty)) {
        return Err(invalid(format!(
            "{} is no path like image.tag; give a list in a values file",
            given.path
        )));
    }
    let labels =
        non_empty(&given.selector).map(|text| selector::parse(&text)).transpose().map_err(invalid)?;
    let mut values = HelmValues {
        name: path.as_ref().map(|path| format!("{SET_PREFIX}{path}")),
        cluster_selector: labels
            .map(|labels| TargetClusterSelector { label_selector: Some(labels), ..Default::default() }),
        ..HelmValues::default()
    };
    let reference = |text: &str| {
        let (name, key) = text.split_once(':').unwrap_or((text, ""));
        Some(ValuesReference { name: name.to_owned(), key: non_empty(key), target_path: path.clone() })
    };
    match (&given.from, &path) {
        (Some(From::ConfigMap(text)), _) => values.config_map = reference(text),
        (Some(From::Secret(text)), _) => values.secret = reference(text),
        (Some(From::SourceFile(file)), None) => values.file = Some(file.clone()),
        (Some(From::File(file)), None) => {
            values.inline = Some(helm_values::read(&file.name, &file.content).map_err(invalid)?);
            values.name = file.name.rsplit(['/', '\\']).next().and_then(non_empty);
        }
        (Some(From::Text(text)), Some(path)) => {
            values.inline = Some(helm_values::at_path(path, typed(text).map_err(invalid)?));
        }
        _ => {
            return Err(invalid(
                "each needs a file, a ConfigMap, a Secret, or a text with its path".to_owned(),
            ));
        }
    }
    let credentials =
        values.inline.as_mut().and_then(Value::as_object_mut).map(helm_values::split_off_credentials);
    Ok((values, credentials.unwrap_or_default()))
}

/// As `helm --set` reads one value. It would read several from a text with a comma, or a list from one in braces.
fn typed(text: &str) -> Result<Value, String> {
    if text.replace("\\,", "").contains(',') || (text.starts_with('{') && !text.starts_with("{{")) {
        return Err(
            "set one value at a time, write a comma as \\, and give a list in a values file".to_owned()
        );
    }
    let number = text.parse::<i64>().ok().filter(|number| number.to_string() == text);
    Ok(match text.to_ascii_lowercase().as_str() {
        "null" => Value::Null,
        "true" => true.into(),
        "false" => false.into(),
        _ => number.map_or_else(|| text.replace("\\,", ",").into(), Value::from),
    })
}

/// The `given` values replace the `old` ones of their kinds. Unlike with Helm, setting one value drops no file's.
pub(crate) fn merge(old: &[HelmValues], mut given: Vec<HelmValues>) -> Vec<HelmValues> {
    let is_replaced =
        |values: &HelmValues| given.iter().any(|new| ValuesKind::of(new) == ValuesKind::of(values));
    let mut merged: Vec<_> = old.iter().filter(|values| !is_replaced(values)).cloned().collect();
    for new in given.drain(..) {
        let later = merged.iter().position(|values| ValuesKind::of(values) > ValuesKind::of(&new));
        merged.insert(later.unwrap_or(merged.len()), new);
    }
    merged
}

/// Says so if the `new` files, which `helm template` has printed, change a password. The chart may have made it up.
pub(crate) fn changed_password(old: &BundleContents, new: &BundleContents) -> Option<String> {
    let secrets = |contents: &BundleContents| -> Vec<AppObject> {
        let texts = contents.all().filter(|json| json.get().contains(r#""kind":"Secret""#));
        texts.filter_map(|json| json.get().parse().ok()).map(AppObject::new).collect()
    };
    let old = secrets(old);
    secrets(new).iter().find_map(|new| {
        let old = old.iter().find(|old| old.identity == new.identity)?;
        let mut entries = new.manifest["data"].as_object().into_iter().flatten();
        let (key, _) = entries.find(|(key, text)| {
            key.to_lowercase().contains("password") && old.manifest["data"].get(key).is_some_and(|old| old != *text)
        })?;
        Some(format!(
            "this changes {key} in {}; if the chart has generated that, undo, and give -f the chart itself, which keeps it",
            new.identity
        ))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windrose_proto::v1::ManifestFile;

    use super::*;

    fn values(from: From, path: &str) -> HelmValues {
        read(&DeployHelmValues { from: Some(from), path: path.into(), selector: String::new() }).unwrap().0
    }

    #[test]
    fn a_deploy_replaces_only_the_kinds_of_values_that_it_gives() {
        let file =
            |name: &str| values(From::File(ManifestFile { name: name.into(), content: "a: 1".into() }), "");
        let set = |path, text: &str| values(From::Text(text.into()), path);
        let first = merge(&[], vec![set("tag", "1"), file("in/b.yaml"), file("a.yaml"), set("size", "1")]);
        assert_eq!(first, [file("b.yaml"), file("a.yaml"), set("size", "1"), set("tag", "1")]);
        let pinned = values(From::Secret("db:password".into()), "tag");
        assert_eq!(
            merge(&first, vec![pinned.clone(), file("c.yaml")]),
            [file("c.yaml"), set("size", "1"), pinned]
        );
    }

    #[test]
    fn a_changed_password_is_named() {
        let [old, new] = ["YQ==", "Yg=="].map(|text| {
            let secret = json!({"kind": "Secret", "metadata": {"name": "db"}, "data": {"a": text, "db-password": text}});
            BundleContents::of_inline(&json!({"workload": {"manifests": [secret]}})).unwrap()
        });
        assert_eq!(changed_password(&old, &old), None);
        assert!(changed_password(&old, &new).unwrap().contains("changes db-password in Secret db;"));
    }

    #[test]
    fn a_value_is_typed_as_helm_types_it() {
        let all =
            ["12", "012", "1.10", "True", "null", r"a\,b", "{{values.a}}"].map(|text| typed(text).unwrap());
        assert_eq!(json!(all), json!([12, "012", "1.10", true, null, "a,b", "{{values.a}}"]));
        assert!(typed("1,b=2").is_err() && typed("{a}").is_err());
    }
}
