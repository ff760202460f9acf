//! Picks the resources out of a document.

use serde_json::{Map, Value};

use crate::tree::{Content, Node};
use crate::{Document, Export, Problem, Result};

/// What a server adds to `metadata`, and an export therefore carries.
const SERVER_METADATA: [&str; 8] = [
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "selfLink",
    "uid",
];
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Longer than any real `apiVersion` or `kind`. A list's type is copied to each item, so it must be short.
const MAX_TYPE_BYTES: usize = 320;

#[derive(Clone, Copy)]
struct ResourceType<'a> {
    api_version: &'a str,
    kind: &'a str,
}

/// Appends the resources of the document `root` to `documents`, each with its node.
pub(crate) fn collect(root: &Node, documents: &mut Vec<(Document, Node)>) -> Result<()> {
    if root.is_null() { Ok(()) } else { collect_object(root, None, documents) }
}

/// `implied` is the type of a typed list's items, which the API server leaves out of each.
fn collect_object(
    node: &Node,
    implied: Option<ResourceType<'_>>,
    documents: &mut Vec<(Document, Node)>,
) -> Result<()> {
    if !matches!(node.content(), Content::Map(_)) {
        return Err(Problem::NotAnObject(node.type_name()).at(node.line));
    }
    let own = match implied {
        Some(implied) if node.get("apiVersion").or(node.get("kind")).is_none() => implied,
        _ => ResourceType { api_version: required(node, "apiVersion")?, kind: required(node, "kind")? },
    };
    if let Some(items) = list_items(node, own.kind)? {
        let implied = own
            .kind
            .strip_suffix("List")
            .filter(|kind| !kind.is_empty() && kind.len() + own.api_version.len() <= MAX_TYPE_BYTES)
            .map(|kind| ResourceType { kind, ..own });
        return items.iter().try_for_each(|item| collect_object(item, implied, documents));
    }
    let mut value = node.to_value();
    if !name_hook(&mut value) {
        required(node, "metadata.name")?;
    }
    let export = export(&value["metadata"]);
    if let Value::Object(object) = &mut value {
        object.insert("apiVersion".into(), own.api_version.into());
        object.insert("kind".into(), own.kind.into());
        drop_server_fields(object);
    }
    documents.push((Document { value, line: node.line, export }, node.clone()));
    Ok(())
}

/// Argo CD's hooks often have only a `generateName`. A hook is replaced for each run, so one name will do.
/// Returns whether a name was set.
fn name_hook(object: &mut Value) -> bool {
    let is_unnamed_hook = object["metadata"]["name"].is_null()
        && object["metadata"]["annotations"]["argocd.argoproj.io/hook"].is_string();
    let Some(Value::Object(metadata)) = object.get_mut("metadata").filter(|_| is_unnamed_hook) else {
        return false;
    };
    let Some(Value::String(prefix)) = metadata.remove("generateName") else { return false };
    metadata.insert("name".into(), format!("{prefix}hook").into());
    true
}

/// The items, if `node` is a list. A named resource is not one, even if its kind is `AllowList`.
fn list_items<'a>(node: &'a Node, kind: &str) -> Result<Option<&'a [Node]>> {
    let named = node.get("metadata").and_then(|metadata| metadata.get("name")).is_some();
    if kind != "List" && (named || !kind.ends_with("List")) {
        return Ok(None);
    }
    match node.get("items").map(|items| (items, items.content())) {
        Some((_, Content::List(items))) => Ok(Some(items)),
        Some((other, _)) => Err(wrong_type(other, "items", "a list")),
        None if node.has("items") => Ok(Some(&[])),
        // Taking a misspelt `items` for an empty list would lose every resource in it.
        None if kind == "List" => Err(Problem::Missing("items").at(node.line)),
        None => Ok(None),
    }
}

/// The non-empty string at the dotted path `field`.
fn required<'a>(object: &'a Node, field: &'static str) -> Result<&'a str> {
    let missing = || Problem::Missing(field).at(object.line);
    let node = field.split('.').try_fold(object, Node::get).ok_or_else(missing)?;
    match node.as_str() {
        Some("") => Err(missing()),
        Some(text) => Ok(text),
        None => Err(wrong_type(node, field, "a string")),
    }
}

fn wrong_type(node: &Node, field: &'static str, expected: &'static str) -> crate::Error {
    Problem::WrongType { field, expected, found: node.type_name() }.at(node.line)
}

fn export(metadata: &Value) -> Option<Export> {
    let is_set = |field: &str| metadata[field].as_str().is_some_and(|text| !text.is_empty());
    let applied = metadata["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
    (is_set("uid") || is_set("resourceVersion")).then(|| Export {
        last_applied: serde_json::from_str(applied).unwrap_or_default(),
        managed_fields: metadata["managedFields"].as_array().cloned().unwrap_or_default(),
    })
}

fn drop_server_fields(object: &mut Map<String, Value>) {
    object.remove("status");
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else { return };
    metadata.retain(|key, _| !SERVER_METADATA.contains(&key.as_str()));
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations")
        && annotations.remove(LAST_APPLIED).is_some()
        && annotations.is_empty()
    {
        metadata.remove("annotations");
    }
}
