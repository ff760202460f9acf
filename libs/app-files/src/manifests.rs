//! Turns an app's files into its objects.

use std::collections::{BTreeMap, HashMap, HashSet};

use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use windrose_api::work::{BundleRef, FieldError, HookStyle, MASK, ObjectReference, ignored_directives};
use windrose_bundle::{BundleContents, MAX_BUNDLE_BYTES, outline};
use windrose_document::Document;

use crate::object::{AppObject, AppObjectId};
use crate::{exports, fields, names};

/// The largest total size of an app's files.
pub const MAX_APP_BYTES: usize = MAX_BUNDLE_BYTES;
const MAX_OBJECTS: usize = 10_000;
/// What etcd stores by default.
const MAX_OBJECT_BYTES: usize = 1536 << 10;

/// The kinds of Kubernetes itself that have no namespace. Agents ignore a namespace on any other such kind.
const CLUSTER_KINDS: &str = "APIService CSIDriver CSINode CertificateSigningRequest ClusterRole \
    ClusterRoleBinding ClusterTrustBundle CustomResourceDefinition DeviceClass FlowSchema IPAddress \
    IngressClass MutatingAdmissionPolicy MutatingAdmissionPolicyBinding MutatingWebhookConfiguration \
    Namespace Node PersistentVolume PriorityClass PriorityLevelConfiguration ResourceSlice RuntimeClass \
    ServiceCIDR StorageClass ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding \
    ValidatingWebhookConfiguration VolumeAttachment VolumeAttributesClass";

/// Kubernetes objects, as the YAML or JSON that kubectl takes.
pub struct AppFile {
    /// What errors call the file.
    pub name: String,
    pub content: String,
}

/// What an app's files hold.
pub struct AppFiles {
    /// In the order of the files. Each has only as much of its manifest as the checks need.
    pub objects: Vec<AppObject>,
    pub contents: BundleContents,
    /// One for whatever is left out.
    pub warnings: Vec<String>,
}

/// One resource of a file. It is kept as text, since an app's values would take ten times its size.
struct FileResource {
    line: usize,
    json: Box<RawValue>,
    cluster_kind: Option<(String, String)>,
    /// The fields of an export that are left for each cluster to assign.
    dropped: Vec<String>,
}

impl AppFiles {
    /// Objects that name no namespace get `namespace`. Unless `is_strict`, unknown fields are allowed. An error either
    /// begins with a file and a line, or goes on from "the files".
    pub fn read(files: &[AppFile], namespace: &str, is_strict: bool) -> Result<Self, String> {
        objects(files, namespace, is_strict)
    }

    /// What a template has in place of these objects, once they are in the bundle with this name: its `bundle`, and its
    /// `workload.manifests`.
    pub fn in_bundle<'a>(
        objects: impl IntoIterator<Item = &'a AppObject> + Clone,
        name: String,
    ) -> (BundleRef, Vec<Value>) {
        let mut hooks = objects.clone().into_iter().filter_map(|object| object.directives.hook.as_ref());
        let has_delete_hooks = hooks.any(|hook| hook.runs_on_delete());
        let placeholders =
            BundleRef::placeholders(objects.into_iter().map(|object| object.identity.0[0].as_str()));
        (BundleRef { name, has_delete_hooks, ..BundleRef::default() }, placeholders)
    }
}

/// The manifest as it reads back from a replica set. An agent must see no difference when it moves into a bundle.
pub fn without_empty_metadata(mut manifest: Value) -> Value {
    if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
        metadata.retain(|_, value| !value.is_null() && value.as_object().is_none_or(|map| !map.is_empty()));
    }
    manifest
}

fn objects(files: &[AppFile], namespace: &str, is_strict: bool) -> Result<AppFiles, String> {
    let mut warnings = Vec::new();
    let resources = parse(files, is_strict, &mut warnings)?;
    let cluster_kinds: HashSet<_> =
        resources.iter().filter_map(|(_, resource)| resource.cluster_kind.clone()).collect();
    let mut objects = Vec::new();
    let mut contents = BundleContents::default();
    let mut origins = HashMap::new();
    let mut hooks = HashSet::new();
    let mut ignored = BTreeMap::<String, (String, usize)>::new();
    for (origin, resource) in resources {
        let mut manifest: Value =
            resource.json.get().parse().map_err(|_| format!("{origin}: cannot be read"))?;
        set_namespace(&mut manifest, namespace, &cluster_kinds);
        // An export names its owner by a uid that no other cluster has, and would be collected as garbage.
        if let Some(Value::Object(metadata)) = manifest.get_mut("metadata") {
            metadata.remove("ownerReferences");
        }
        let object = AppObject::new(without_empty_metadata(manifest));
        // The very same hook twice is a file that was given twice.
        let is_repeated = object.directives.hook.is_some() && !hooks.insert(object.manifest.to_string());
        let object = if is_repeated { object } else { with_free_name(object, &origins) };
        let AppObjectId([_, kind, _, name]) = &object.identity;
        if let Some(reason) = why_it_never_runs(&object) {
            warnings.push(format!("{origin}: {kind} {name} is left out, since {reason}"));
            continue;
        }
        for annotation in ignored_directives(&object.manifest) {
            ignored.entry(annotation).or_insert_with(|| (format!("{origin}: {kind} {name}"), 0)).1 += 1;
        }
        if let Some(first) = origins.insert(object.identity.clone(), origin.clone()) {
            return Err(format!("{origin}: {kind} {name} is given at {first} too"));
        }
        let json = to_raw_value(&object.manifest).map_err(|_| format!("{origin}: cannot be read"))?;
        // A team's grant is checked against the whole of these two kinds.
        let is_kept_whole = matches!(kind.as_str(), "ClusterRole" | "Namespace");
        let object = if is_kept_whole { object } else { AppObject { manifest: outline(&json), ..object } };
        if object.is_deferred_hook() { &mut contents.hooks } else { &mut contents.manifests }.push(json);
        objects.push(object);
    }
    warnings.extend(ignored.into_iter().map(|(annotation, (first, count))| {
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        format!("{first}{others}: Windrose does not act on the annotation {annotation}")
    }));
    match objects.iter().all(AppObject::is_deferred_hook) {
        // This happens when `helm template` fails at the other end of a pipe, which must not empty the app.
        true => Err("hold no object to deploy".to_owned()),
        false => Ok(AppFiles { objects, contents, warnings }),
    }
}

/// Each manifest, after its origin, like `app.yaml:12`.
fn parse(
    files: &[AppFile],
    is_strict: bool,
    warnings: &mut Vec<String>,
) -> Result<Vec<(String, FileResource)>, String> {
    if files.iter().map(|file| file.content.len()).sum::<usize>() > MAX_APP_BYTES {
        return Err(format!("come to more than {} MiB; deploy them as several apps", MAX_APP_BYTES >> 20));
    }
    let mut manifests = Vec::new();
    let mut bytes = 0;
    for AppFile { name, content } in files {
        let resources =
            windrose_document::parse_as(content, |document| FileResource::new(document, is_strict));
        for (index, resource) in resources.map_err(|error| error.in_file(name))?.into_iter().enumerate() {
            let resource = resource.map_err(|(line, fault)| {
                let line = windrose_document::locate(content, index, &fault.field).unwrap_or(line);
                format!("{name}:{line}: {}: {}", fault.field, fault.problem)
            })?;
            let FileResource { line, json, dropped, .. } = &resource;
            if !dropped.is_empty() {
                warnings.push(format!(
                    "{name}:{line}: this is an export, so each cluster assigns its own {}; to keep yours, \
                     remove metadata.uid and metadata.resourceVersion",
                    dropped.join(", ")
                ));
            }
            // The limits on aliases hold for each file, and there may be many.
            let size = json.get().len();
            if size > MAX_OBJECT_BYTES {
                let ObjectReference { kind, name: object, .. } = ObjectReference::of(&outline(json));
                return Err(format!(
                    "{name}:{line}: {kind} {object} is {size} bytes of JSON, and the limit for one object is {MAX_OBJECT_BYTES}"
                ));
            }
            bytes += size;
            if manifests.len() == MAX_OBJECTS || bytes > MAX_APP_BYTES {
                return Err(format!(
                    "hold more than {MAX_OBJECTS} objects or {} MiB of JSON; deploy them as several apps",
                    MAX_APP_BYTES >> 20
                ));
            }
            manifests.push((format!("{name}:{line}"), resource));
        }
    }
    Ok(manifests)
}

/// An agent cannot pass a cluster's refusal on, since that may quote the Secret.
fn check_secret_data(manifest: &Value) -> Result<(), FieldError> {
    // Like Go's decoder, it takes any bits after the last byte.
    const DECODER: GeneralPurpose = GeneralPurpose::new(
        &alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
    );
    let is_secret = manifest["kind"] == "Secret" && manifest["apiVersion"] == "v1";
    let is_invalid = |text: &str| {
        text != MASK && !text.contains("{{") && DECODER.decode(text.replace(['\r', '\n'], "")).is_err()
    };
    let mut entries = manifest["data"].as_object().filter(|_| is_secret).into_iter().flatten();
    entries.find(|(_, value)| value.as_str().is_some_and(is_invalid)).map_or(Ok(()), |(key, _)| {
        Err(FieldError {
            field: format!("data.{key}"),
            problem: "is not base64; use stringData for text".to_owned(),
        })
    })
}

impl FileResource {
    /// Fails with the resource's line, and the field that is wrong.
    fn new(
        Document { mut value, line, export }: Document,
        is_strict: bool,
    ) -> Result<Self, (usize, FieldError)> {
        fields::check(&value, is_strict)
            .and_then(|()| names::check(&value))
            .and_then(|()| check_secret_data(&value))
            .map_err(|fault| (line, fault))?;
        let dropped = export.map(|export| exports::clean(&mut value, &export)).unwrap_or_default();
        let unreadable =
            |_| (line, FieldError { field: "kind".to_owned(), problem: "cannot be read".to_owned() });
        Ok(Self {
            line,
            json: to_raw_value(&value).map_err(unreadable)?,
            cluster_kind: cluster_kind(&value),
            dropped: dropped.iter().map(ToString::to_string).collect(),
        })
    }
}

/// The group and kind that a CRD defines, if it has no namespace.
fn cluster_kind(manifest: &Value) -> Option<(String, String)> {
    let spec = &manifest["spec"];
    (manifest["kind"] == "CustomResourceDefinition" && spec["scope"] == "Cluster").then_some(())?;
    Some((spec["group"].as_str()?.to_owned(), spec["names"]["kind"].as_str()?.to_owned()))
}

fn set_namespace(manifest: &mut Value, namespace: &str, cluster_kinds: &HashSet<(String, String)>) {
    let text = |pointer| manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
    let group = text("/apiVersion").split_once('/').map_or("", |split| split.0);
    let kind = text("/kind");
    let is_built_in = group.is_empty() || group.ends_with(".k8s.io");
    let has_none = (is_built_in && CLUSTER_KINDS.split(' ').any(|known| known == kind))
        || cluster_kinds.contains(&(group.to_owned(), kind.to_owned()));
    let is_unset = text("/metadata/namespace").is_empty();
    let Some(metadata) = manifest.get_mut("metadata").and_then(Value::as_object_mut) else { return };
    if has_none {
        metadata.remove("namespace");
    } else if is_unset {
        metadata.insert("namespace".to_owned(), namespace.into());
    }
}

/// Why the object is a hook that Windrose never runs, if it is one. `helm template` prints a chart's tests too.
fn why_it_never_runs(object: &AppObject) -> Option<String> {
    let hook = object.directives.hook.as_ref().filter(|hook| hook.events.is_empty())?;
    let (tool, key) = match hook.style {
        HookStyle::Helm => ("a Helm", "helm.sh/hook"),
        HookStyle::Argo => ("an Argo CD", "argocd.argoproj.io/hook"),
    };
    let events = object.manifest["metadata"]["annotations"][key].as_str()?;
    let is_meant = events.starts_with("test") || events.eq_ignore_ascii_case("skip");
    let known: Vec<_> = hook.style.event_names().collect();
    Some(match is_meant {
        true => format!("it is {tool} hook for {events}"),
        false => format!("{key} has no event {events:?}; it has {}", known.join(", ")),
    })
}

/// Jobs that are hooks for different events may share a name, or a `generateName`. A work names each object
/// once, so the later ones are numbered.
fn with_free_name(mut object: AppObject, taken: &HashMap<AppObjectId, String>) -> AppObject {
    let AppObjectId([_, kind, _, name]) = object.identity.clone();
    let may_rename = object.directives.hook.is_some() && matches!(kind.as_str(), "Job" | "Pod");
    for number in 2.. {
        if !may_rename || !taken.contains_key(&object.identity) {
            break;
        }
        object.manifest["metadata"]["name"] = format!("{name}-{number}").into();
        object = AppObject::new(object.manifest);
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\n";

    fn outcome(contents: &[&str]) -> String {
        let file =
            |(index, content): (_, &&str)| AppFile { name: format!("f{index}"), content: (*content).into() };
        match objects(&contents.iter().enumerate().map(file).collect::<Vec<_>>(), "shop", true) {
            Ok(AppFiles { objects, warnings, .. }) => {
                let names = objects.iter().map(|object| object.identity.0[1..].join("/"));
                names.chain(warnings).collect::<Vec<_>>().join(", ")
            }
            Err(problem) => problem,
        }
    }

    #[test]
    fn only_kinds_with_a_namespace_get_one() {
        let app = "
{apiVersion: v1, kind: Namespace, metadata: {name: a, namespace: x}}
---
{apiVersion: v1, kind: Secret, metadata: {name: a, namespace: own}}
---
{apiVersion: example.com/v1, kind: Node, metadata: {name: a}}
---
{apiVersion: example.com/v1, kind: Wide, metadata: {name: a}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: w}
spec: {group: example.com, scope: Cluster, names: {kind: Wide}}";
        assert_eq!(
            outcome(&[CONFIG, app]),
            "ConfigMap/shop/a, Namespace//a, Secret/own/a, Node/shop/a, Wide//a, CustomResourceDefinition//w"
        );
    }

    #[test]
    fn a_hook_that_never_runs_is_left_out_and_an_ignored_annotation_is_named() {
        let hook =
            |hook| CONFIG.replace("name: a", &format!("name: b, annotations: {{helm.sh/hook: '{hook}'}}"));
        assert_eq!(
            outcome(&[CONFIG, &hook("test"), &hook("test, post-install")]),
            "ConfigMap/shop/a, ConfigMap/shop/b, f1:1: ConfigMap b is left out, since it is a Helm hook for \
             test, f2:1: ConfigMap b: Windrose does not act on the annotation helm.sh/hook: test"
        );
        assert!(
            outcome(&[CONFIG, &hook("pre-instal")])
                .contains(r#"no event "pre-instal"; it has pre-install, "#)
        );
        assert_eq!(outcome(&[&hook("pre-delete")]), "hold no object to deploy");
    }

    #[test]
    fn an_argo_hook_needs_only_a_generated_name() {
        let hook =
            CONFIG.replace("name: a", "generateName: seed-, annotations: {argocd.argoproj.io/hook: PreSync}");
        assert_eq!(outcome(&[&hook]), "ConfigMap/shop/seed-hook");
        let before = hook.replace("ConfigMap", "Pod");
        let after = before.replace("PreSync", "PostSync");
        assert_eq!(outcome(&[&before, &after]), "Pod/shop/seed-hook, Pod/shop/seed-hook-2");
        assert!(outcome(&[&before, &before]).ends_with("is given at f0:1 too"));
    }

    #[test]
    fn each_problem_names_its_file_and_line() {
        let large = format!("{CONFIG}data: {{a: {}}}", "x".repeat(MAX_OBJECT_BYTES));
        for (contents, expected) in [
            (&["# nothing", ""][..], "hold no object to deploy"),
            (
                &[CONFIG, &CONFIG.replace("a}", "a, namespace: shop}")],
                "f1:1: ConfigMap a is given at f0:1 too",
            ),
            (&[&format!("{CONFIG}kind: Secret")], "f0:4: duplicate key \"kind\""),
            (&[&format!("{CONFIG}---\n{CONFIG}dta:\n  a: b")], "f0:8: dta: unknown field"),
            (&[&CONFIG.replace("ConfigMap", "configmap")], "f0:2: kind: must be spelt v1 ConfigMap"),
            (&[&large], "f0:1: ConfigMap a is 1572"),
        ] {
            let outcome = outcome(contents);
            assert!(outcome.starts_with(expected), "{outcome}");
        }
    }
}
