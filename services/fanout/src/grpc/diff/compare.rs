//! The difference between two works, object by object and field by field, with no secret in it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use serde_json::value::RawValue;
use windrose_api::work::{ObjectReference, mask_secrets};
use windrose_bundle::outline;
use windrose_proto::v1::{DiffAction, FieldDiff, ObjectDiff, ObjectName};

const MAX_VALUE_BYTES: usize = 1000;

/// A work's spec. Its objects stay text, since most are the same on both sides and need no parsing.
#[derive(Default)]
struct SplitSpec<'a> {
    /// The manifests and the hooks, by kind, group, namespace and name.
    objects: BTreeMap<[String; 4], &'a RawValue>,
    /// All other fields. `None` if there is no work.
    settings: Option<Value>,
}

/// `old` and `new` are the JSON of works' specs, or of null for none.
pub(crate) fn objects(old: &str, new: &str) -> Vec<ObjectDiff> {
    let [before, after] = [old, new].map(|json| SplitSpec::parse(json).unwrap_or_default());
    let names: BTreeSet<_> = before.objects.keys().chain(after.objects.keys()).collect();
    let diff = |name: &[String; 4]| {
        let (action, fields) = match (before.objects.get(name), after.objects.get(name)) {
            (Some(old), Some(new)) if old.get() == new.get() => return None,
            (Some(old), Some(new)) => {
                let [old, new] = [old, new].map(|manifest| manifest.get().parse().unwrap_or_default());
                (DiffAction::Change, Some(fields(&old, &new)).filter(|diffs| !diffs.is_empty())?)
            }
            (Some(_), None) => (DiffAction::Remove, Vec::new()),
            (None, _) => (DiffAction::Add, Vec::new()),
        };
        let [kind, group, namespace, name] = name.clone();
        Some(ObjectDiff {
            object: Some(ObjectName { group, kind, namespace, name }),
            action: action.into(),
            fields,
        })
    };
    let both = before.settings.as_ref().zip(after.settings.as_ref());
    names.into_iter().filter_map(diff).chain(both.and_then(|(old, new)| settings(old, new))).collect()
}

/// The change to fields that belong to no object, if there is one.
pub(crate) fn settings(old: &Value, new: &Value) -> Option<ObjectDiff> {
    let fields = fields(old, new);
    (!fields.is_empty()).then(|| ObjectDiff { object: None, action: DiffAction::Change.into(), fields })
}

impl<'a> SplitSpec<'a> {
    fn parse(json: &'a str) -> serde_json::Result<Self> {
        type Fields<'a> = BTreeMap<&'a str, &'a RawValue>;
        let mut spec: Fields<'a> = serde_json::from_str(json)?;
        let mut section =
            |name| serde_json::from_str::<Fields<'a>>(spec.remove(name).map_or("{}", RawValue::get));
        let mut workload = section("workload")?;
        let mut lifecycle = section("lifecycle")?;
        let mut objects = BTreeMap::new();
        for list in [workload.remove("manifests"), lifecycle.remove("hooks")].into_iter().flatten() {
            for manifest in serde_json::from_str::<Vec<&RawValue>>(list.get())? {
                let ObjectReference { group, kind, namespace, name } =
                    ObjectReference::of(&outline(manifest));
                objects.insert([kind, group, namespace, name], manifest);
            }
        }
        let mut settings = serde_json::to_value(spec)?;
        if !lifecycle.is_empty() {
            settings["lifecycle"] = serde_json::to_value(lifecycle)?;
        }
        Ok(Self { objects, settings: Some(settings) })
    }
}

/// Compares the real values, so that a changed secret shows as a change, and quotes the masked ones.
fn fields(old: &Value, new: &Value) -> Vec<FieldDiff> {
    let mut paths = Vec::new();
    differing(Some(old), Some(new), String::new(), &mut paths);
    let mut shown = [old.clone(), new.clone()];
    shown.iter_mut().for_each(|side| _ = mask_secrets(side));
    let field = |path: String| {
        let [before, after] = shown.each_ref().map(|side| {
            let text = side.pointer(&path)?.to_string();
            let cut = text.floor_char_boundary(MAX_VALUE_BYTES);
            Some(if cut < text.len() { format!("{}...", &text[..cut]) } else { text })
        });
        FieldDiff { path, before, after }
    };
    paths.into_iter().map(field).collect()
}

fn differing(old: Option<&Value>, new: Option<&Value>, path: String, paths: &mut Vec<String>) {
    match (old, new) {
        _ if old == new => {}
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                let path = format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
                differing(old.get(key), new.get(key), path, paths);
            }
        }
        (Some(Value::Array(old)), Some(Value::Array(new))) => {
            for index in 0..old.len().max(new.len()) {
                differing(old.get(index), new.get(index), format!("{path}/{index}"), paths);
            }
        }
        // Some API servers add this to what they store.
        (Some(Value::Null), None) | (None, Some(Value::Null)) if path.ends_with("/creationTimestamp") => {}
        _ => paths.push(path),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(old: Value, new: Value) -> Vec<String> {
        let [old, new] =
            [old, new].map(|manifests| json!({"workload": {"manifests": manifests}}).to_string());
        let describe = |diff: ObjectDiff| {
            let fields = diff.fields.iter().map(|field| {
                format!(
                    " {} {}>{}",
                    field.path,
                    field.before.as_deref().unwrap_or(""),
                    field.after.as_deref().unwrap_or("")
                )
            });
            format!(
                "{:?} {}{}",
                diff.action(),
                diff.object.as_ref().unwrap().name,
                fields.collect::<String>()
            )
        };
        objects(&old, &new).into_iter().map(describe).collect()
    }

    #[test]
    fn objects_are_matched_by_name_and_not_by_position() {
        let named = |name, data| json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": data});
        let old = json!([named("a", json!({})), named("b", json!({"x/y": [1]})), named("c", json!({}))]);
        let new = json!([named("d", json!({})), named("c", json!({})), named("b", json!({"x/y": [2, 3]}))]);
        assert_eq!(lines(old, new), ["Remove a", "Change b /data/x~1y/0 1>2 /data/x~1y/1 >3", "Add d"]);
    }

    #[test]
    fn a_changed_secret_shows_as_a_change_and_no_more() {
        let secret = |word: &str| {
            let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": word});
            json!({"kind": "Secret", "metadata": {"name": "s", "annotations": annotations},
                   "data": {"key": word}, "stringData": word})
        };
        let list = |items: Value| json!({"kind": "List", "metadata": {"name": "l"}, "items": items});
        let old = json!([secret("hunter1"), list(json!([]))]);
        let text = lines(old, json!([secret("hunter2"), list(json!([secret("hunter3")]))])).join("\n");
        assert!(text.contains(r#"/data/key "(secret)">"(secret)""#) && !text.contains("hunter"), "{text}");
    }
}
