//! The difference between two works, object by object and field by field, with no secret in it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use serde_json::Value;
use serde_json::value::RawValue;
use similar::{DiffTag, TextDiff};
use windrose_api::work::{ObjectReference, mask_secrets};
use windrose_bundle::outline;
use windrose_proto::v1::{DiffAction, FieldDiff, ObjectDiff, ObjectName};

const MAX_VALUE_BYTES: usize = 1000;
/// A longer string is compared line by line. Escapes may double its length when it is quoted.
const MAX_WHOLE_TEXT_BYTES: usize = MAX_VALUE_BYTES / 2;
const CONTEXT_BYTES: usize = 80;
/// After this, the runs of changed lines are longer than they need be.
const LINE_DIFF_TIMEOUT: Duration = Duration::from_millis(100);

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
pub(crate) fn fields(old: &Value, new: &Value) -> Vec<FieldDiff> {
    let mut paths = Vec::new();
    differing(Some(old), Some(new), String::new(), &mut paths);
    let mut shown = [old.clone(), new.clone()];
    shown.iter_mut().for_each(|side| _ = mask_secrets(side));
    let field = |path: String| {
        let sides = shown.each_ref().map(|side| side.pointer(&path));
        let quoted = match sides {
            [Some(Value::String(old)), Some(Value::String(new))]
                if old.len().max(new.len()) > MAX_WHOLE_TEXT_BYTES =>
            {
                changed_lines(old, new)
            }
            _ => vec![sides.map(|side| side.map(quote))],
        };
        quoted.into_iter().map(move |[before, after]| FieldDiff { path: path.clone(), before, after })
    };
    paths.into_iter().flat_map(field).collect()
}

/// Both sides of each run of lines that differ, like `line 7: "timeout: 5s\n"`. A long run comes line by line.
fn changed_lines(old: &str, new: &str) -> Vec<[Option<String>; 2]> {
    let diff = TextDiff::configure().timeout(LINE_DIFF_TIMEOUT).diff_lines(old, new);
    let text_of = |[old, new]: &[Range<usize>; 2]| {
        [diff.old_slices()[old.clone()].concat(), diff.new_slices()[new.clone()].concat()]
    };
    let changes = diff.ops().iter().filter(|change| change.tag() != DiffTag::Equal);
    let runs = changes.flat_map(|change| {
        let run = [change.old_range(), change.new_range()];
        match text_of(&run).iter().any(|text| text.len() > MAX_WHOLE_TEXT_BYTES) {
            true => line_by_line(&run),
            false => vec![run],
        }
    });
    let excerpts = runs.map(|ranges| {
        let [old, new] = text_of(&ranges);
        // One long line, such as a dashboard's JSON, is quoted from shortly before its first difference.
        let common = old.bytes().zip(new.bytes()).take_while(|(old, new)| old == new).count();
        let start = old.floor_char_boundary(common.saturating_sub(CONTEXT_BYTES));
        let ellipsis = if start > 0 { "..." } else { "" };
        [(old, &ranges[0]), (new, &ranges[1])].map(|(text, lines)| {
            Some(format!("line {}: {ellipsis}{}", lines.start + 1, quote(&text[start..].into())))
        })
    });
    excerpts.collect()
}

/// Pairs up the lines of both sides. The shorter side goes on with empty ranges.
fn line_by_line(run: &[Range<usize>; 2]) -> Vec<[Range<usize>; 2]> {
    let nth = |lines: &Range<usize>, index: usize| {
        (lines.start + index).min(lines.end)..(lines.start + index + 1).min(lines.end)
    };
    (0..run[0].len().max(run[1].len())).map(|index| run.each_ref().map(|lines| nth(lines, index))).collect()
}

fn quote(value: &Value) -> String {
    let text = value.to_string();
    let cut = text.floor_char_boundary(MAX_VALUE_BYTES);
    if cut < text.len() { format!("{}...", &text[..cut]) } else { text }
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
    fn each_change_in_a_long_text_is_shown() {
        let filler = "filler\n".repeat(200);
        let version = |number: u8| {
            let text = format!("a: {number}\n{filler}{}é{number}", "é".repeat(1000));
            json!([{"kind": "ConfigMap", "metadata": {"name": "c"}, "data": text}])
        };
        let shown = lines(version(1), version(2)).concat();
        for piece in [r#"line 1: "a: 1\n">line 1: "a: 2\n""#, r#"é1">line 202: ..."é"#, r#"é2""#] {
            assert!(shown.contains(piece) && !shown.contains("filler"), "{shown}");
        }
    }

    #[test]
    fn no_line_of_a_long_run_is_cut_off() {
        let version = |word: &str, count: usize| {
            let text: String = (0..count).map(|number| format!("{word} {number}\n")).collect();
            json!([{"kind": "ConfigMap", "metadata": {"name": "c"}, "data": text}])
        };
        let shown = lines(version("old", 300), version("new", 301)).concat();
        for piece in
            [r#"line 300: "old 299\n">line 300: "new 299\n""#, r#"line 301: "">line 301: "new 300\n""#]
        {
            assert!(shown.contains(piece), "{shown}");
        }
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
