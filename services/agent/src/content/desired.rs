//! A manifest, made ready for writing and comparing under one update strategy.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};
use windrose_api::hash;
use windrose_api::work::{GENERATED_KEYS_ANNOTATION, ServerSideApply, UpdateStrategy, UpdateStrategyType};

use super::dropped::dropped_field;
use super::fields::FieldSet;
use super::lists::ListStrategy;
use super::prepare::{SERVER_METADATA, clean, drop_null_creation_times, take_removed_keys};
use super::{Fingerprint, OwnershipMarks, compare, ignore, kinds, merge};
use crate::cluster::{FIELD_MANAGER, Kind};
use crate::json;
use crate::lifecycle::{add_result_finalizer, has_result_finalizer};

/// A hash of the last manifest written, without its metadata. It distinguishes a new manifest from drift, even after a
/// restart.
const BODY_HASH: &[&str] = &["metadata", "annotations", "windrose.dev/manifest-digest"];
/// The [`FieldSet`] of the last manifest written, as JSON.
const APPLIED_FIELDS: &[&str] = &["metadata", "annotations", "windrose.dev/applied-fields"];
/// An object's annotations are limited to 256 KiB. Past this size, its `managedFields` are used in place of
/// [`APPLIED_FIELDS`].
const MAX_APPLIED_FIELDS_BYTES: usize = 100_000;
const SPEC_HASH: &[&str] = &["metadata", "annotations", "open-cluster-management.io/config-spec-hash"];

/// Why a manifest cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidManifest {
    #[error("{0}")]
    Manifest(String),
    #[error("{0}")]
    IgnoreFields(String),
}

/// The desired state of one object. It detects drift, and builds the body of each kind of write.
pub(crate) struct DesiredObject {
    kind: Arc<Kind>,
    /// The body of a create, without the [`OwnershipMarks`].
    body: Value,
    /// The fields whose change is drift.
    declared: Value,
    /// Labels and annotations that must not be there, as in `("labels", "tier")`.
    removed_keys: Vec<(&'static str, String)>,
    method: WriteMethod,
    needs_result_finalizer: bool,
}

/// The part of a manifest that has changed since it was last written to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ManifestChange {
    Body,
    /// Only its labels and annotations, or the list of its fields.
    Metadata,
}

/// How an object is written, by its update strategy and its kind.
enum WriteMethod {
    /// A three-way merge, which is the default.
    Merge,
    CreateOnly,
    Update,
    Apply(ServerSideApply),
    /// A server-side apply with `ignoreFields`. The value is the body without those fields.
    ApplyIgnoring(ServerSideApply, Value),
}

impl DesiredObject {
    pub(crate) fn new(
        mut body: Value,
        kind: Arc<Kind>,
        strategy: Option<&UpdateStrategy>,
    ) -> Result<Self, InvalidManifest> {
        json::remove(&mut body, &["metadata", "uid"]);
        let mut unwanted = Vec::new();
        let mut method = match strategy.map(|strategy| (strategy.r#type, &strategy.server_side_apply)) {
            Some((UpdateStrategyType::ServerSideApply, settings)) => {
                server_side(&mut body, settings.clone().unwrap_or_default())?
            }
            other => {
                json::remove(&mut body, &["metadata", "ownerReferences"]);
                json::remove(&mut body, BODY_HASH);
                json::remove(&mut body, APPLIED_FIELDS);
                unwanted = take_removed_keys(&mut body);
                if let Some(key) = kind.is_secret().then(|| kinds::fold_string_data(&mut body)).flatten() {
                    return Err(InvalidManifest::Manifest(format!(
                        "stringData and data differ in the key {key:?}"
                    )));
                }
                match other {
                    Some((UpdateStrategyType::CreateOnly, _)) => {
                        unwanted.clear();
                        WriteMethod::CreateOnly
                    }
                    Some(_) if !kinds::is_never_replaced(&kind) => WriteMethod::Update,
                    _ => WriteMethod::Merge,
                }
            }
        };
        clean(&mut body, &kind);
        if let WriteMethod::ApplyIgnoring(_, stripped) = &mut method {
            clean(stripped, &kind);
        }
        let mut desired = Self {
            declared: Value::Null,
            kind,
            body,
            removed_keys: unwanted,
            method,
            needs_result_finalizer: false,
        };
        desired.declared = desired.declared_fields();
        kinds::default_labels(&desired.kind, &mut desired.body);
        if matches!(desired.method, WriteMethod::Merge | WriteMethod::Update) {
            desired.annotate_body();
        }
        Ok(desired)
    }

    /// The settings, if the object is written by server-side apply.
    pub(crate) fn server_side(&self) -> Option<&ServerSideApply> {
        match &self.method {
            WriteMethod::Apply(settings) | WriteMethod::ApplyIgnoring(settings, _) => Some(settings),
            WriteMethod::Merge | WriteMethod::CreateOnly | WriteMethod::Update => None,
        }
    }

    /// `None` if this manifest has been written to `live`. `applied` says that this is already known.
    pub(crate) fn pending_change(&self, live: &Value, applied: bool) -> Option<ManifestChange> {
        let differs = |path| json::get(live, path) != json::get(&self.body, path);
        let lacks = |path| json::get(live, path).is_null();
        match self.method {
            WriteMethod::CreateOnly => None,
            WriteMethod::Merge | WriteMethod::Update if !applied && differs(BODY_HASH) => {
                Some(ManifestChange::Body)
            }
            WriteMethod::Merge | WriteMethod::Update if applied => None,
            // An earlier agent's object gets the annotation with its next change. Writing it now would give
            // every Deployment a new generation.
            WriteMethod::Merge | WriteMethod::Update if lacks(APPLIED_FIELDS) => {
                self.has_stale_metadata(live).then_some(ManifestChange::Metadata)
            }
            WriteMethod::Merge | WriteMethod::Update => {
                differs(APPLIED_FIELDS).then_some(ManifestChange::Metadata)
            }
            WriteMethod::Apply(_) => (!applied).then_some(ManifestChange::Body),
            WriteMethod::ApplyIgnoring(..) => {
                (differs(SPEC_HASH) && (!applied || lacks(SPEC_HASH))).then_some(ManifestChange::Body)
            }
        }
    }

    /// Whether some agent has written exactly this manifest to `live`, as far as the object shows.
    pub(crate) fn was_written_to(&self, live: &Value) -> bool {
        match json::get(live, BODY_HASH) {
            Value::Null => self.difference(live).is_none(),
            hash => hash == json::get(&self.body, BODY_HASH),
        }
    }

    pub(crate) fn fingerprint(&self, live: &Value) -> Fingerprint {
        let declared = self.declared_for(live);
        let unwanted: Vec<_> = self.removed_keys_on(live).collect();
        Fingerprint::new(&declared, &self.compared_part(live, &declared), unwanted)
    }

    /// The path of the first declared field in which `live` differs from the manifest.
    pub(crate) fn difference(&self, live: &Value) -> Option<Vec<String>> {
        let declared = self.declared_for(live);
        let unwanted = self.removed_keys_on(live).next().map(|(field, key)| vec!["metadata", field, key]);
        let path =
            unwanted.or_else(|| compare::difference(&declared, &self.compared_part(live, &declared)))?;
        Some(path.into_iter().map(str::to_owned).collect())
    }

    /// A declared field that the server has left out of the object which it has just stored.
    pub(crate) fn dropped_field(&self, stored: &Value) -> Option<String> {
        // A custom resource has no feature gates, and its conversion may move fields.
        let declared = self.kind.is_built_in().then(|| self.declared_for(stored))?;
        let path = dropped_field(&declared, &self.compared_part(stored, &declared))?;
        Some(path.trim_start_matches('.').to_owned())
    }

    /// Names what has changed, where the server says no more than that `field` is immutable.
    pub(crate) fn immutable_fields(&self, field: &str, live: &Value) -> String {
        let live = self.compared_part(live, &self.body);
        let changed = json::entries(&self.body["spec"]).filter(|(key, value)| {
            !kinds::is_mutable(&self.kind, key) && compare::difference(value, &live["spec"][key]).is_some()
        });
        let changed: Vec<_> = changed.map(|(key, _)| format!("spec.{key}")).collect();
        if field == "spec" && !changed.is_empty() { changed.join(", ") } else { field.to_owned() }
    }

    /// The field manager, other than ours, that last wrote a field.
    pub(crate) fn other_manager_of<'a>(&self, live: &'a Value, field: &[String]) -> Option<&'a str> {
        let our_manager = self.server_side().map_or(FIELD_MANAGER, |settings| &settings.field_manager);
        compare::manager_of(live, &field.iter().map(String::as_str).collect::<Vec<_>>(), our_manager)
    }

    /// The keys that a chart generates and that the `live` Secret has with another text, like `KEY (the value PATH)`.
    pub(crate) fn overwritten_keys(&self, live: &Value) -> Vec<String> {
        let listed =
            self.body["metadata"]["annotations"][GENERATED_KEYS_ANNOTATION].as_str().unwrap_or_default();
        let entries = listed.split(',').map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        let differing = entries
            .filter(|(key, _)| live["data"].get(key).is_some_and(|text| *text != self.body["data"][key]));
        differing
            .map(
                |(key, path)| {
                    if path.is_empty() { key.to_owned() } else { format!("{key} (the value {path})") }
                },
            )
            .collect()
    }

    /// Makes a Job that would remove itself wait until the agent has seen how it ended.
    pub(crate) fn with_result_finalizer(self) -> Self {
        Self { needs_result_finalizer: !self.body["spec"]["ttlSecondsAfterFinished"].is_null(), ..self }
    }

    pub(crate) fn create_body(&self, marks: OwnershipMarks<'_>) -> Value {
        let mut body = self.body.clone();
        marks.add_to(&mut body);
        if self.needs_result_finalizer {
            add_result_finalizer(&mut body);
        }
        body
    }

    /// `live` with the declared fields restored, and all others unchanged.
    pub(crate) fn repair_body(&self, live: &Value, marks: OwnershipMarks<'_>) -> Value {
        let mut next = live.clone();
        let declared = self.declared_for(live);
        match self.method {
            WriteMethod::Merge => {
                merge::merge(&mut next, &declared, &FieldSet::default(), ListStrategy::of(&self.kind));
            }
            _ => compare::overlay(&mut next, &declared),
        }
        self.finish_body(next, live, marks)
    }

    /// `live`, updated to a new manifest.
    pub(crate) fn update_body(
        &self,
        live: &Value,
        change: ManifestChange,
        marks: OwnershipMarks<'_>,
    ) -> Value {
        self.update_body_with(live, change, marks, ListStrategy::of(&self.kind))
    }

    /// Like [`Self::update_body`], but it drops what others have added to the declared lists. It is for a merge that
    /// the server rejects, such as a probe with two handlers, or two ports of one name.
    pub(crate) fn overwrite_body(&self, live: &Value, marks: OwnershipMarks<'_>) -> Value {
        self.update_body_with(live, ManifestChange::Body, marks, ListStrategy::Replaced)
    }

    /// A new object to replace `live`, which keeps what others have written to it.
    pub(crate) fn recreate_body(&self, live: &Value, marks: OwnershipMarks<'_>) -> Value {
        let mut next = self.update_body(live, ManifestChange::Body, marks);
        for field in SERVER_METADATA.into_iter().chain(["uid"]) {
            json::remove(&mut next, &["metadata", field]);
        }
        next
    }

    /// What a server-side apply sends to an object that exists.
    pub(crate) fn apply_body(&self, live: &Value, marks: OwnershipMarks<'_>) -> Value {
        let mut next = match &self.method {
            WriteMethod::ApplyIgnoring(settings, stripped) => {
                let mut next = stripped.clone();
                ignore::keep_owned_fields(&mut next, &self.body, live, &settings.field_manager);
                next
            }
            _ => self.body.clone(),
        };
        // Works that share a field manager would otherwise remove each other as owners.
        let owners = json::items(&next["metadata"]["ownerReferences"])
            .iter()
            .chain(marks.owner.other_work_references(live));
        let owners = owners.cloned().collect();
        json::set(&mut next, &["metadata", "ownerReferences"], owners);
        marks.add_to(&mut next);
        if has_result_finalizer(live) {
            add_result_finalizer(&mut next);
        }
        for precondition in ["uid", "resourceVersion"] {
            json::set(&mut next, &["metadata", precondition], live["metadata"][precondition].clone());
        }
        next
    }

    fn finish_body(&self, mut next: Value, live: &Value, marks: OwnershipMarks<'_>) -> Value {
        for (field, key) in &self.removed_keys {
            json::remove(&mut next, &["metadata", field, key]);
        }
        json::remove(&mut next, &["metadata", "managedFields"]);
        kinds::carry_over(&self.kind, &mut next, live);
        marks.add_to(&mut next);
        next
    }

    fn update_body_with(
        &self,
        live: &Value,
        change: ManifestChange,
        marks: OwnershipMarks<'_>,
        lists: ListStrategy,
    ) -> Value {
        let mut next = match (&self.method, change) {
            (WriteMethod::Update, ManifestChange::Body) => {
                let kept = ["apiVersion", "kind", "metadata", "status"].into_iter();
                kept.filter_map(|field| Some((field, live.get(field)?.clone()))).collect()
            }
            _ => live.clone(),
        };
        json::remove(&mut next, APPLIED_FIELDS);
        merge::merge(
            &mut next,
            &self.without_cluster_managed(&self.body, live),
            &self.previous_fields(live, change),
            lists,
        );
        self.finish_body(next, live, marks)
    }

    /// The fields that the last manifest of `live` declared.
    fn previous_fields(&self, live: &Value, change: ManifestChange) -> FieldSet {
        serde_json::from_str(json::text(json::get(live, APPLIED_FIELDS))).unwrap_or_else(|_| {
            let written = FieldSet::written_by_predecessor(live, ListStrategy::of(&self.kind));
            // With the same body as before, nothing in it is left over, and no pod may restart.
            if change == ManifestChange::Metadata { written.only_metadata() } else { written }
        })
    }

    /// Whether an earlier agent has written a label or an annotation that the manifest no longer has.
    fn has_stale_metadata(&self, live: &Value) -> bool {
        let previous = self.previous_fields(live, ManifestChange::Metadata);
        ["labels", "annotations"].into_iter().any(|field| {
            previous
                .child("metadata")
                .child(field)
                .keys()
                .any(|key| self.body["metadata"][field][key].is_null())
        })
    }

    fn annotate_body(&mut self) {
        let fields = serde_json::to_string(&FieldSet::of(&self.body, ListStrategy::of(&self.kind)));
        if let Some(fields) = fields.ok().filter(|fields| fields.len() <= MAX_APPLIED_FIELDS_BYTES) {
            json::set(&mut self.body, APPLIED_FIELDS, fields.into());
        }
        let mut content = self.declared.clone();
        json::remove(&mut content, &["metadata"]);
        json::set(&mut self.body, BODY_HASH, hash::of_json(content).into());
    }

    fn declared_fields(&self) -> Value {
        let mut declared = match self.method {
            WriteMethod::CreateOnly | WriteMethod::ApplyIgnoring(..) => return Value::Null,
            WriteMethod::Merge | WriteMethod::Update | WriteMethod::Apply(_) => self.body.clone(),
        };
        for field in ["apiVersion", "kind", "status"] {
            json::remove(&mut declared, &[field]);
        }
        let metadata = &self.body["metadata"];
        let metadata = json!({"labels": metadata["labels"], "annotations": metadata["annotations"]});
        json::set(&mut declared, &["metadata"], metadata);
        if self.kind.is_secret() {
            kinds::fold_string_data(&mut declared);
        }
        declared
    }

    /// The fields whose change is drift, on this object.
    fn declared_for(&self, live: &Value) -> Cow<'_, Value> {
        let mut declared = self.without_cluster_managed(&self.declared, live);
        if matches!(self.method, WriteMethod::Merge) && self.kind.name.ends_with("WebhookConfiguration") {
            kinds::keep_enforced_webhooks(declared.to_mut(), live);
        }
        declared
    }

    /// `fields` without those that the cluster's controllers manage.
    fn without_cluster_managed<'a>(&self, fields: &'a Value, live: &Value) -> Cow<'a, Value> {
        let mut fields = Cow::Borrowed(fields);
        if matches!(self.method, WriteMethod::Merge | WriteMethod::Update)
            && self.kind.group.ends_with(".k8s.io")
        {
            kinds::remove_cluster_managed(&self.kind, fields.to_mut(), live);
            if matches!(self.method, WriteMethod::Update) {
                kinds::keep_default_class(fields.to_mut(), live);
            }
        }
        fields
    }

    /// The part of `live` that is checked for drift. Under a merge, an item that someone else adds to a list is not
    /// drift.
    fn compared_part<'a>(&self, live: &'a Value, declared: &Value) -> Cow<'a, Value> {
        match (&self.method, ListStrategy::of(&self.kind)) {
            (WriteMethod::Merge, lists) if lists != ListStrategy::Replaced => {
                Cow::Owned(merge::declared_part(live, declared, lists))
            }
            _ => Cow::Borrowed(live),
        }
    }

    fn removed_keys_on<'a>(&'a self, live: &Value) -> impl Iterator<Item = (&'a str, &'a str)> {
        let unwanted = self.removed_keys.iter().map(|(field, key)| (*field, key.as_str()));
        unwanted.filter(|(field, key)| live["metadata"][field].get(key).is_some())
    }
}

fn server_side(body: &mut Value, mut settings: ServerSideApply) -> Result<WriteMethod, InvalidManifest> {
    if settings.field_manager.is_empty() {
        settings.field_manager = ServerSideApply::default().field_manager;
    }
    drop_null_creation_times(body);
    if settings.ignore_fields.is_empty() {
        return Ok(WriteMethod::Apply(settings));
    }
    let mut stripped = ignore::strip(body, &settings.ignore_fields).map_err(InvalidManifest::IgnoreFields)?;
    let hash = ignore::hash(&stripped);
    json::set(&mut stripped, SPEC_HASH, hash.as_str().into());
    json::set(body, SPEC_HASH, hash.into());
    Ok(WriteMethod::ApplyIgnoring(settings, stripped))
}
