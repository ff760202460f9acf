//! The values that a request gives a chart, and the passwords in one that its user has rendered. No I/O.

use serde_json::Value;
use windrose_api::work::{HelmValues, TargetClusterSelector, ValuesReference};
use windrose_app_files::helm_set::{self, ValuePath};
use windrose_app_files::{AppObject, helm_values};
use windrose_bundle::BundleContents;
use windrose_proto::v1::DeployHelmValues;
use windrose_proto::v1::deploy_helm_values::From;

use crate::selector;
use crate::source::non_empty;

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
    /// Paths stay in the order in which they were given, since one may be inside another.
    fn follows(&self, other: &Self) -> bool {
        self > other && !matches!((self, other), (Self::Path(_), Self::Path(_)))
    }

    fn of(values: &'a HelmValues) -> Self {
        match (values, &values.target_path) {
            (HelmValues { cluster_selector: Some(_), .. }, _) => Self::ForSomeClusters,
            (_, Some(path)) => Self::Path(path),
            (HelmValues { file: Some(_), .. }, _) => Self::SourceFile,
            (HelmValues { config_map: Some(_), .. }, _) => Self::ConfigMap,
            (HelmValues { secret: Some(_), .. }, _) => Self::Secret,
            _ => Self::File,
        }
    }
}

/// The entries of `helm.values` that stand for these values. Each that has credentials comes with its text, which is
/// yet to be encrypted.
pub(crate) fn read(given: &DeployHelmValues) -> Result<Vec<(HelmValues, Option<String>)>, String> {
    let target_path = non_empty(&given.path);
    let path = target_path.as_deref().map(ValuePath::parse).transpose()?;
    let labels = non_empty(&given.selector).map(|text| selector::parse(&text)).transpose()?;
    let selector =
        labels.map(|labels| TargetClusterSelector { label_selector: Some(labels), ..Default::default() });
    let entry = HelmValues { cluster_selector: selector, target_path, ..HelmValues::default() };
    let reference = |text: &str| {
        let (name, key) = text.split_once(':').unwrap_or((text, ""));
        Some(ValuesReference { name: name.to_owned(), key: non_empty(key) })
    };
    Ok(match (&given.from, path) {
        (Some(From::ConfigMap(text)), _) => vec![(HelmValues { config_map: reference(text), ..entry }, None)],
        (Some(From::Secret(text)), _) => vec![(HelmValues { secret: reference(text), ..entry }, None)],
        (Some(From::SourceFile(file)), None) => {
            vec![(HelmValues { file: Some(file.clone()), ..entry }, None)]
        }
        (Some(From::File(file)), None) => {
            let entry =
                HelmValues { name: file.name.rsplit(['/', '\\']).next().and_then(non_empty), ..entry };
            let mut open = helm_values::read(&file.name, &file.content)?;
            let credentials =
                open.as_object_mut().map(helm_values::split_off_credentials).filter(|all| !all.is_empty());
            let inline = Some(windrose_document::to_yaml(&open).map_err(|error| error.in_file(&file.name))?);
            let encrypted = credentials.map(|all| (entry.clone(), Some(Value::from(all).to_string())));
            [(HelmValues { inline, ..entry }, None)].into_iter().chain(encrypted).collect()
        }
        (Some(From::Text(text)), Some(path)) => {
            let entry = HelmValues { as_string: given.as_string, ..entry };
            // `env[0].value` does not say what it is, and the name beside it comes in another entry.
            let is_secret = path.keys().last() == Some("value") || helm_values::is_credential_path(&path);
            match helm_values::credentials(&helm_set::typed(text, given.as_string), is_secret).is_empty() {
                true => vec![(HelmValues { inline: Some(text.clone()), ..entry }, None)],
                false => vec![(entry, Some(text.clone()))],
            }
        }
        _ => return Err("each needs a file, a ConfigMap, a Secret, or a text with its path".to_owned()),
    })
}

/// The `given` values replace the `old` ones of their kinds. Unlike with Helm, setting one value drops no file's.
pub(crate) fn merge(old: &[HelmValues], mut given: Vec<HelmValues>) -> Vec<HelmValues> {
    let is_replaced =
        |values: &HelmValues| given.iter().any(|new| ValuesKind::of(new) == ValuesKind::of(values));
    let mut merged: Vec<_> = old.iter().filter(|values| !is_replaced(values)).cloned().collect();
    for new in given.drain(..) {
        let later = merged.iter().position(|values| ValuesKind::of(values).follows(&ValuesKind::of(&new)));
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
        read(&DeployHelmValues { from: Some(from), path: path.into(), ..Default::default() })
            .unwrap()
            .remove(0)
            .0
    }

    #[test]
    fn a_deploy_replaces_only_the_kinds_of_values_that_it_gives() {
        let file =
            |name: &str| values(From::File(ManifestFile { name: name.into(), content: "a: 1".into() }), "");
        let set = |path, text: &str| values(From::Text(text.into()), path);
        let first = merge(&[], vec![set("tag", "1"), file("in/b.yaml"), file("a.yaml"), set("size", "1")]);
        assert_eq!(first, [file("b.yaml"), file("a.yaml"), set("tag", "1"), set("size", "1")]);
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
}
