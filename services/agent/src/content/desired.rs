//! A manifest, made ready for writing and comparing under one update strategy.

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::{Value, json};
use windrose_api::digest;
use windrose_api::work::{ServerSideApply, UpdateStrategy, UpdateStrategyType};

use super::{Fingerprint, Marks, compare, ignore, kinds, marks};
use crate::cluster::{FIELD_MANAGER, Kind};
use crate::json;

/// A digest of the last body written under Update. Comparing fields cannot tell that the manifest has
/// lost one, and this can, even after a restart.
const BODY_DIGEST: &[&str] = &["metadata", "annotations", "windrose.dev/manifest-digest"];
const SPEC_HASH: &[&str] = &["metadata", "annotations", "open-cluster-management.io/config-spec-hash"];
/// A manifest that was copied from a cluster has these, and they would be refused or misread.
const SERVER_METADATA: [&str; 7] = [
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// Why a manifest cannot be sent.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unusable {
    #[error("{0}")]
    Manifest(String),
    #[error("{0}")]
    IgnoreFields(String),
}

pub(crate) struct Desired {
    kind: Arc<Kind>,
    /// What creating the object sends, but for the marks.
    body: Value,
    /// The fields whose change is drift.
    declared: Value,
    /// Labels and annotations that must not be there, as in `("labels", "tier")`.
    unwanted: Vec<(&'static str, String)>,
    method: Method,
}

enum Method {
    CreateOnly,
    Update,
    Apply(ServerSideApply),
    /// With the body less its ignored fields.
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
                unwanted = take_unwanted(&mut body);
                if let Some(key) = kind.is_secret().then(|| kinds::fold_string_data(&mut body)).flatten() {
                    return Err(Unusable::Manifest(format!("stringData and data differ in the key {key:?}")));
                }
                let creates_only = matches!(other, Some((UpdateStrategyType::CreateOnly, _)));
                unwanted.retain(|_| !creates_only);
                if creates_only { Method::CreateOnly } else { Method::Update }
            }
        };
        clean(&mut body, &kind);
        if let Method::ApplyIgnoring(_, stripped) = &mut method {
            clean(stripped, &kind);
        }
        let mut desired = Self { declared: Value::Null, kind, body, unwanted, method };
        desired.declared = desired.declared_fields();
        if desired.replaces_body() {
            let mut content = desired.declared.clone();
            json::remove(&mut content, &["metadata"]);
            json::set(&mut desired.body, BODY_DIGEST, digest::of_json(content).into());
        }
        kinds::default_labels(&desired.kind, &mut desired.body);
        Ok(desired)
    }

    /// The settings, if the object is written by server-side apply.
    pub(crate) fn server_side(&self) -> Option<&ServerSideApply> {
        match &self.method {
            Method::Apply(settings) | Method::ApplyIgnoring(settings, _) => Some(settings),
            Method::CreateOnly | Method::Update => None,
        }
    }

    /// Whether `live` has yet to get this manifest. `applied` says that it is known to have got it.
    pub(crate) fn is_new_to(&self, live: &Value, applied: bool) -> bool {
        let differs = |path| json::get(live, path) != json::get(&self.body, path);
        match self.method {
            Method::CreateOnly => false,
            Method::Update => !applied && self.replaces_body() && differs(BODY_DIGEST),
            Method::Apply(_) => !applied,
            Method::ApplyIgnoring(..) => {
                differs(SPEC_HASH) && (!applied || json::get(live, SPEC_HASH).is_null())
            }
        }
    }

    pub(crate) fn fingerprint(&self, live: &Value) -> Fingerprint {
        Fingerprint::new(&self.declared_for(live), live, self.unwanted_on(live).collect::<Vec<_>>())
    }

    /// The first declared field that `live` does not have as written, as its keys.
    pub(crate) fn difference(&self, live: &Value) -> Option<Vec<String>> {
        let declared = self.declared_for(live);
        let unwanted = self.unwanted_on(live).next().map(|(place, key)| vec!["metadata", place, key]);
        let path = unwanted.or_else(|| compare::difference(&declared, live))?;
        Some(path.into_iter().map(str::to_owned).collect())
    }

    /// The field manager that wrote a field in our place.
    pub(crate) fn rival<'a>(&self, live: &'a Value, field: &[String]) -> Option<&'a str> {
        let ours = self.server_side().map_or(FIELD_MANAGER, |settings| &settings.field_manager);
        compare::manager_of(live, &field.iter().map(String::as_str).collect::<Vec<_>>(), ours)
    }

    pub(crate) fn creation(&self, marks: Marks<'_>) -> Value {
        let mut body = self.body.clone();
        marks.put_on(&mut body);
        body
    }

    /// `live` with the declared fields put right and all else as it is.
    pub(crate) fn repair(&self, live: &Value, marks: Marks<'_>) -> Value {
        let mut next = live.clone();
        compare::overlay(&mut next, &self.declared_for(live));
        self.finish(next, live, marks)
    }

    /// The manifest's body under the merged metadata of both.
    pub(crate) fn replacement(&self, live: &Value, marks: Marks<'_>) -> Value {
        if !self.replaces_body() {
            return self.repair(live, marks);
        }
        let mut next =
            json!({"apiVersion": live["apiVersion"], "kind": live["kind"], "metadata": live["metadata"]});
        if let Some(status) = self.body.get("status").or(live.get("status")) {
            next["status"] = status.clone();
        }
        compare::overlay(&mut next, &self.declared_for(live));
        json::set(&mut next, BODY_DIGEST, json::get(&self.body, BODY_DIGEST).clone());
        self.finish(next, live, marks)
    }

    /// A new object to stand in for `live`.
    pub(crate) fn recreation(&self, live: &Value, marks: Marks<'_>) -> Value {
        let mut next = self.replacement(live, marks);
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
        for guard in ["uid", "resourceVersion"] {
            json::set(&mut next, &["metadata", guard], live["metadata"][guard].clone());
        }
        next
    }

    fn finish(&self, mut next: Value, live: &Value, marks: Marks<'_>) -> Value {
        for (place, key) in &self.unwanted {
            json::remove(&mut next, &["metadata", place, key]);
        }
        json::remove(&mut next, &["metadata", "managedFields"]);
        kinds::carry_over(&self.kind, &mut next, live);
        marks.put_on(&mut next);
        next
    }

    fn replaces_body(&self) -> bool {
        matches!(self.method, Method::Update) && !kinds::is_metadata_only(&self.kind)
    }

    fn declared_fields(&self) -> Value {
        let mut declared = match self.method {
            Method::CreateOnly | Method::ApplyIgnoring(..) => return Value::Null,
            Method::Update if !self.replaces_body() => json!({}),
            Method::Update | Method::Apply(_) => self.body.clone(),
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

    fn declared_for(&self, live: &Value) -> Cow<'_, Value> {
        let mut declared = Cow::Borrowed(&self.declared);
        if matches!(self.method, Method::Update) && self.kind.group.ends_with(".k8s.io") {
            kinds::yield_to_cluster(&self.kind, declared.to_mut(), live);
        }
        declared
    }

    fn unwanted_on<'a>(&'a self, live: &Value) -> impl Iterator<Item = (&'a str, &'a str)> {
        let unwanted = self.unwanted.iter().map(|(place, key)| (*place, key.as_str()));
        unwanted.filter(|(place, key)| live["metadata"][place].get(key).is_some())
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

/// Go writes them into every template, and applying one counts as a change each time.
fn drop_null_creation_times(value: &mut Value) {
    if value["metadata"].get("creationTimestamp").is_some_and(Value::is_null) {
        json::remove(value, &["metadata", "creationTimestamp"]);
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(drop_null_creation_times),
        Value::Array(items) => items.iter_mut().for_each(drop_null_creation_times),
        _ => {}
    }
}

fn clean(body: &mut Value, kind: &Kind) {
    for field in SERVER_METADATA.into_iter().chain((!kind.namespaced).then_some("namespace")) {
        json::remove(body, &["metadata", field]);
    }
    json::remove(body, marks::LABEL);
}

/// A key that ends in a dash asks for the removal of the key without it.
fn take_unwanted(body: &mut Value) -> Vec<(&'static str, String)> {
    let mut unwanted = Vec::new();
    for place in ["labels", "annotations"] {
        let map = body.get_mut("metadata").and_then(|metadata| metadata.get_mut(place)?.as_object_mut());
        let Some(map) = map else { continue };
        let keys: Vec<_> = map.keys().filter_map(|key| Some(key.strip_suffix('-')?.to_owned())).collect();
        map.retain(|key, _| !key.ends_with('-') && !keys.contains(key));
        unwanted.extend(keys.into_iter().map(|key| (place, key)));
    }
    unwanted
}
