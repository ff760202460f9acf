//! A manifest, made ready for writing and comparing under one update strategy.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};
use windrose_api::digest;
use windrose_api::work::{ServerSideApply, UpdateStrategy, UpdateStrategyType};

use super::dropped::dropped_field;
use super::fields::FieldSet;
use super::lists::Lists;
use super::prepare::{SERVER_METADATA, clean, drop_null_creation_times, take_unwanted};
use super::{Fingerprint, Marks, compare, ignore, kinds, merge};
use crate::cluster::{FIELD_MANAGER, Kind};
use crate::json;
use crate::lifecycle::{add_result_finalizer, has_result_finalizer};

/// A hash of the last manifest written, without its metadata. It distinguishes a new manifest from drift, even after a
/// restart.
const BODY_DIGEST: &[&str] = &["metadata", "annotations", "windrose.dev/manifest-digest"];
/// The [`FieldSet`] of the last manifest written, as JSON.
const APPLIED_FIELDS: &[&str] = &["metadata", "annotations", "windrose.dev/applied-fields"];
/// An object's annotations are limited to 256 KiB. Past this size, its `managedFields` are used in place of
/// [`APPLIED_FIELDS`].
const MAX_APPLIED_FIELDS_BYTES: usize = 100_000;
const SPEC_HASH: &[&str] = &["metadata", "annotations", "open-cluster-management.io/config-spec-hash"];

/// Why a manifest cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unusable {
    #[error("{0}")]
    Manifest(String),
    #[error("{0}")]
    IgnoreFields(String),
}

/// The desired state of one object. It detects drift, and builds the body of each kind of write.
pub(crate) struct Desired {
    kind: Arc<Kind>,
    /// The body of a create, without the [`OwnershipMarks`].
    body: Value,
    /// The fields whose change is drift.
    declared: Value,
    /// Labels and annotations that must not be there, as in `("labels", "tier")`.
    unwanted: Vec<(&'static str, String)>,
    method: Method,
    keeps_result: bool,
}

/// The part of a manifest that has changed since it was last written to its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Novelty {
    Body,
    /// Only its labels and annotations, or the list of its fields.
    Metadata,
}

/// How an object is written, by its update strategy and its kind.
enum Method {
    /// A three-way merge, which is the default.
    Merge,
    CreateOnly,
    Update,
    Apply(ServerSideApply),
    /// A server-side apply with `ignoreFields`. The value is the body without those fields.
    ApplyIgnoring(ServerSideApply, Value),
}

impl Desired {
    pub(crate) fn new(
        mut body: Value,
        kind: Arc<Kind>,
        strategy: Option<&UpdateStrategy>,
    ) -> Result<Self, Unusable> {
        json::remove(&mut body, &["metadata", "uid"]);
        let mut unwanted = Vec::new();
        let mut method = match strategy.map(|strategy| (strategy.r#type, &strategy.server_side_apply)) {
            Some((UpdateStrategyType::ServerSideApply, settings)) => {
                server_side(&mut body, settings.clone().unwrap_or_default())?
            }
            other => {
                json::remove(&mut body, &["metadata", "ownerReferences"]);
                json::remove(&mut body, BODY_DIGEST);
                json::remove(&mut body, APPLIED_FIELDS);
                unwanted = take_unwanted(&mut body);
                if let Some(key) = kind.is_secret().then(|| kinds::fold_string_data(&mut body)).flatten() {
                    return Err(Unusable::Manifest(format!("stringData and data differ in the key {key:?}")));
                }
                match other {
                    Some((UpdateStrategyType::CreateOnly, _)) => {
                        unwanted.clear();
                        Method::CreateOnly
                    }
                    Some(_) if !kinds::is_never_replaced(&kind) => Method::Update,
                    _ => Method::Merge,
                }
            }
        };
        clean(&mut body, &kind);
        if let Method::ApplyIgnoring(_, stripped) = &mut method {
            clean(stripped, &kind);
        }
        let mut desired = Self { declared: Value::Null, kind, body, unwanted, method, keeps_result: false };
        desired.declared = desired.declared_fields();
        kinds::default_labels(&desired.kind, &mut desired.body);
        if matches!(desired.method, Method::Merge | Method::Update) {
            desired.annotate_body();
        }
        Ok(desired)
    }

    /// The settings, if the object is written by server-side apply.
    pub(crate) fn server_side(&self) -> Option<&ServerSideApply> {
        match &self.method {
            Method::Apply(settings) | Method::ApplyIgnoring(settings, _) => Some(settings),
            Method::Merge | Method::CreateOnly | Method::Update => None,
        }
    }

    /// `None` if this manifest has been written to `live`. `applied` says that this is already known.
    pub(crate) fn novelty(&self, live: &Value, applied: bool) -> Option<Novelty> {
        let differs = |path| json::get(live, path) != json::get(&self.body, path);
        let lacks = |path| json::get(live, path).is_null();
        match self.method {
            Method::CreateOnly => None,
            Method::Merge | Method::Update if !applied && differs(BODY_DIGEST) => Some(Novelty::Body),
            Method::Merge | Method::Update if applied => None,
            // An earlier agent's object gets the annotation with its next change. Writing it now would give
            // every Deployment a new generation.
            Method::Merge | Method::Update if lacks(APPLIED_FIELDS) => {
                self.has_lost_metadata(live).then_some(Novelty::Metadata)
            }
            Method::Merge | Method::Update => differs(APPLIED_FIELDS).then_some(Novelty::Metadata),
            Method::Apply(_) => (!applied).then_some(Novelty::Body),
            Method::ApplyIgnoring(..) => {
                (differs(SPEC_HASH) && (!applied || lacks(SPEC_HASH))).then_some(Novelty::Body)
            }
        }
    }

    /// Whether some agent has written exactly this manifest to `live`, as far as the object shows.
    pub(crate) fn was_written_to(&self, live: &Value) -> bool {
        match json::get(live, BODY_DIGEST) {
            Value::Null => self.difference(live).is_none(),
            hash => hash == json::get(&self.body, BODY_DIGEST),
        }
    }

    pub(crate) fn fingerprint(&self, live: &Value) -> Fingerprint {
        let declared = self.declared_for(live);
        let unwanted: Vec<_> = self.unwanted_on(live).collect();
        Fingerprint::new(&declared, &self.compared_part(live, &declared), unwanted)
    }

    /// The path of the first declared field in which `live` differs from the manifest.
    pub(crate) fn difference(&self, live: &Value) -> Option<Vec<String>> {
        let declared = self.declared_for(live);
        let unwanted = self.unwanted_on(live).next().map(|(field, key)| vec!["metadata", field, key]);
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
    pub(crate) fn rival<'a>(&self, live: &'a Value, field: &[String]) -> Option<&'a str> {
        let our_manager = self.server_side().map_or(FIELD_MANAGER, |settings| &settings.field_manager);
        compare::manager_of(live, &field.iter().map(String::as_str).collect::<Vec<_>>(), our_manager)
    }

    /// Makes a Job that would remove itself wait until the agent has seen how it ended.
    pub(crate) fn keeping_result(self) -> Self {
        Self { keeps_result: !self.body["spec"]["ttlSecondsAfterFinished"].is_null(), ..self }
    }

    pub(crate) fn creation(&self, marks: Marks<'_>) -> Value {
        let mut body = self.body.clone();
        marks.put_on(&mut body);
        if self.keeps_result {
            add_result_finalizer(&mut body);
        }
        body
    }

    /// `live` with the declared fields restored, and all others unchanged.
    pub(crate) fn repair(&self, live: &Value, marks: Marks<'_>) -> Value {
        let mut next = live.clone();
        let declared = self.declared_for(live);
        match self.method {
            Method::Merge => merge::merge(&mut next, &declared, &FieldSet::default(), Lists::of(&self.kind)),
            _ => compare::overlay(&mut next, &declared),
        }
        self.finish(next, live, marks)
    }

    /// `live`, updated to a new manifest.
    pub(crate) fn update(&self, live: &Value, change: Novelty, marks: Marks<'_>) -> Value {
        self.update_with(live, change, marks, Lists::of(&self.kind))
    }

    /// Like [`Self::update_body`], but it drops what others have added to the declared lists. It is for a merge that
    /// the server rejects, such as a probe with two handlers, or two ports of one name.
    pub(crate) fn overwrite(&self, live: &Value, marks: Marks<'_>) -> Value {
        self.update_with(live, Novelty::Body, marks, Lists::Replaced)
    }

    /// A new object to replace `live`, which keeps what others have written to it.
    pub(crate) fn recreation(&self, live: &Value, marks: Marks<'_>) -> Value {
        let mut next = self.update(live, Novelty::Body, marks);
        for field in SERVER_METADATA.into_iter().chain(["uid"]) {
            json::remove(&mut next, &["metadata", field]);
        }
        next
    }

    /// What a server-side apply sends to an object that exists.
    pub(crate) fn application(&self, live: &Value, marks: Marks<'_>) -> Value {
        let mut next = match &self.method {
            Method::ApplyIgnoring(settings, stripped) => {
                let mut next = stripped.clone();
                ignore::keep_held(&mut next, &self.body, live, &settings.field_manager);
                next
            }
            _ => self.body.clone(),
        };
        // Works that share a field manager would otherwise remove each other as owners.
        let owners = json::items(&next["metadata"]["ownerReferences"]).iter().chain(marks.owner.peers(live));
        let owners = owners.cloned().collect();
        json::set(&mut next, &["metadata", "ownerReferences"], owners);
        marks.put_on(&mut next);
        if has_result_finalizer(live) {
            add_result_finalizer(&mut next);
        }
        for precondition in ["uid", "resourceVersion"] {
            json::set(&mut next, &["metadata", precondition], live["metadata"][precondition].clone());
        }
        next
    }

    fn finish(&self, mut next: Value, live: &Value, marks: Marks<'_>) -> Value {
        for (field, key) in &self.unwanted {
            json::remove(&mut next, &["metadata", field, key]);
        }
        json::remove(&mut next, &["metadata", "managedFields"]);
        kinds::carry_over(&self.kind, &mut next, live);
        marks.put_on(&mut next);
        next
    }

    fn update_with(&self, live: &Value, change: Novelty, marks: Marks<'_>, lists: Lists) -> Value {
        let mut next = match (&self.method, change) {
            (Method::Update, Novelty::Body) => {
                let kept = ["apiVersion", "kind", "metadata", "status"].into_iter();
                kept.filter_map(|field| Some((field, live.get(field)?.clone()))).collect()
            }
            _ => live.clone(),
        };
        json::remove(&mut next, APPLIED_FIELDS);
        merge::merge(&mut next, &self.for_cluster(&self.body, live), &self.previous(live, change), lists);
        self.finish(next, live, marks)
    }

    /// The fields that the last manifest of `live` declared.
    fn previous(&self, live: &Value, change: Novelty) -> FieldSet {
        serde_json::from_str(json::text(json::get(live, APPLIED_FIELDS))).unwrap_or_else(|_| {
            let written = FieldSet::written_by_predecessor(live, Lists::of(&self.kind));
            // With the same body as before, nothing in it is left over, and no pod may restart.
            if change == Novelty::Metadata { written.only_metadata() } else { written }
        })
    }

    /// Whether an earlier agent has written a label or an annotation that the manifest no longer has.
    fn has_lost_metadata(&self, live: &Value) -> bool {
        let previous = self.previous(live, Novelty::Metadata);
        ["labels", "annotations"].into_iter().any(|field| {
            previous
                .child("metadata")
                .child(field)
                .keys()
                .any(|key| self.body["metadata"][field][key].is_null())
        })
    }

    fn annotate_body(&mut self) {
        let fields = serde_json::to_string(&FieldSet::of(&self.body, Lists::of(&self.kind)));
        if let Some(fields) = fields.ok().filter(|fields| fields.len() <= MAX_APPLIED_FIELDS_BYTES) {
            json::set(&mut self.body, APPLIED_FIELDS, fields.into());
        }
        let mut content = self.declared.clone();
        json::remove(&mut content, &["metadata"]);
        json::set(&mut self.body, BODY_DIGEST, digest::of_json(content).into());
    }

    fn declared_fields(&self) -> Value {
        let mut declared = match self.method {
            Method::CreateOnly | Method::ApplyIgnoring(..) => return Value::Null,
            Method::Merge | Method::Update | Method::Apply(_) => self.body.clone(),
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
        let mut declared = self.for_cluster(&self.declared, live);
        if matches!(self.method, Method::Merge) && self.kind.name.ends_with("WebhookConfiguration") {
            kinds::keep_enforced_webhooks(declared.to_mut(), live);
        }
        declared
    }

    /// `fields` without those that the cluster's controllers manage.
    fn for_cluster<'a>(&self, fields: &'a Value, live: &Value) -> Cow<'a, Value> {
        let mut fields = Cow::Borrowed(fields);
        if matches!(self.method, Method::Merge | Method::Update) && self.kind.group.ends_with(".k8s.io") {
            kinds::yield_to_cluster(&self.kind, fields.to_mut(), live);
            if matches!(self.method, Method::Update) {
                kinds::keep_default_class(fields.to_mut(), live);
            }
        }
        fields
    }

    /// The part of `live` that is checked for drift. Under a merge, an item that someone else adds to a list is not
    /// drift.
    fn compared_part<'a>(&self, live: &'a Value, declared: &Value) -> Cow<'a, Value> {
        match (&self.method, Lists::of(&self.kind)) {
            (Method::Merge, lists) if lists != Lists::Replaced => {
                Cow::Owned(merge::declared_part(live, declared, lists))
            }
            _ => Cow::Borrowed(live),
        }
    }

    fn unwanted_on<'a>(&'a self, live: &Value) -> impl Iterator<Item = (&'a str, &'a str)> {
        let unwanted = self.unwanted.iter().map(|(field, key)| (*field, key.as_str()));
        unwanted.filter(|(field, key)| live["metadata"][field].get(key).is_some())
    }
}

fn server_side(body: &mut Value, mut settings: ServerSideApply) -> Result<Method, Unusable> {
    if settings.field_manager.is_empty() {
        settings.field_manager = ServerSideApply::default().field_manager;
    }
    drop_null_creation_times(body);
    if settings.ignore_fields.is_empty() {
        return Ok(Method::Apply(settings));
    }
    let mut stripped = ignore::strip(body, &settings.ignore_fields).map_err(Unusable::IgnoreFields)?;
    let hash = ignore::hash(&stripped);
    json::set(&mut stripped, SPEC_HASH, hash.as_str().into());
    json::set(body, SPEC_HASH, hash.into());
    Ok(Method::ApplyIgnoring(settings, stripped))
}
