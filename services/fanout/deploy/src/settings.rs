//! An app's settings file: its placement and its replica set, each with only the fields to set.

use kube::Resource;
use serde_json::Value;
use tonic::Status;
use windrose_api::cluster::Placement;
use windrose_api::work::{ManifestWorkReplicaSet, mask_override};
use windrose_document::Document;
use windrose_grpc_server::errors;
use windrose_proto::v1::ManifestFile;

use crate::json::items;

/// What the app's files decide.
const CONTENT_FIELDS: [&str; 3] =
    ["manifestWorkTemplate.workload", "manifestWorkTemplate.bundle", "manifestWorkTemplate.lifecycle"];
/// What belongs to one moment of a rollout.
pub(crate) const MOMENTARY_FIELDS: [&str; 6] =
    ["abortRevision", "approvals", "confirmRemoval", "paused", "retry", "rollbackRevision"];

/// A JSON merge patch for each spec.
#[derive(Debug, Default)]
pub(crate) struct SettingsFile {
    pub placement: Option<Value>,
    pub replica_set: Option<Value>,
}

impl SettingsFile {
    pub(crate) fn read(file: Option<&ManifestFile>, app: &str, namespace: &str) -> Result<Self, Status> {
        let Some(ManifestFile { name: file, content }) = file else { return Ok(Self::default()) };
        let documents = windrose_document::parse(content)
            .map_err(|error| errors::invalid("settings", error.in_file(file)))?;
        let mut settings = Self::default();
        for Document { value, line, .. } in documents {
            let added = settings.add(value, app, namespace);
            added.map_err(|problem| errors::invalid("settings", format!("{file}:{line}: {problem}")))?;
        }
        if settings.placement.is_none() && settings.replica_set.is_none() {
            return Err(errors::invalid("settings", format!("{file} holds no resource")));
        }
        Ok(settings)
    }

    fn add(&mut self, mut resource: Value, app: &str, namespace: &str) -> Result<(), String> {
        let kind = resource["kind"].as_str().unwrap_or_default().to_owned();
        let slot = match kind.as_str() {
            kind if kind == Placement::kind(&()) => &mut self.placement,
            kind if kind == ManifestWorkReplicaSet::kind(&()) => &mut self.replica_set,
            _ => return Err(format!("a {kind} is no setting; give a Placement or a ManifestWorkReplicaSet")),
        };
        let metadata = &resource["metadata"];
        if metadata["name"] != app || metadata["namespace"].as_str().is_some_and(|stated| stated != namespace)
        {
            return Err(format!("metadata: must name the app, {namespace}/{app}"));
        }
        let mut fields = resource.as_object().into_iter().flatten().map(|(field, _)| field.as_str());
        if let Some(unknown) =
            fields.find(|field| !["apiVersion", "kind", "metadata", "spec"].contains(field))
        {
            return Err(format!("{unknown}: unknown field; settings go under spec"));
        }
        let spec = resource["spec"].take();
        if !spec.is_object() {
            return Err("spec: must hold the fields to set".to_owned());
        }
        let is_given = |field: &&str| spec.pointer(&format!("/{}", field.replace('.', "/"))).is_some();
        if let Some(field) = CONTENT_FIELDS.into_iter().chain(MOMENTARY_FIELDS).find(is_given) {
            return Err(format!("spec.{field}: is no setting; `deploy` and `rollout` write it"));
        }
        // A key whose value was cut off, or indented wrongly, must not take a gate off the app.
        if let Some(field) = first_null(&spec) {
            return Err(format!("spec.{field}: has no value; write [] to empty a list"));
        }
        if let Some(problem) = strategy_problem(&spec).or_else(|| secret_override_problem(&spec)) {
            return Err(problem);
        }
        if items(&spec["dependsOn"]).iter().any(|dependency| dependency["name"] == app) {
            return Err("spec.dependsOn: an app cannot depend on itself".to_owned());
        }
        match slot.replace(spec) {
            None => Ok(()),
            Some(_) => Err(format!("the {kind} is given twice")),
        }
    }
}

/// A deploy reads an unknown type as `All`, and drops the sections of other types. Either would update every cluster
/// at once.
fn strategy_problem(spec: &Value) -> Option<String> {
    const SECTIONS: [(&str, &str); 3] =
        [("All", "all"), ("Progressive", "progressive"), ("ProgressivePerGroup", "progressivePerGroup")];
    items(&spec["placementRefs"]).iter().enumerate().find_map(|(index, reference)| {
        let strategy = reference.get("rolloutStrategy")?;
        let field = format!("spec.placementRefs[{index}].rolloutStrategy");
        let r#type = strategy.get("type").map_or(Some("All"), Value::as_str);
        if !SECTIONS.iter().any(|(known, _)| r#type == Some(known)) {
            return Some(format!("{field}.type: must be All, Progressive or ProgressivePerGroup"));
        }
        let (needed, section) = SECTIONS
            .into_iter()
            .find(|&(other, section)| r#type != Some(other) && strategy.get(section).is_some())?;
        Some(format!("{field}.{section}: needs type: {needed}"))
    })
}

/// An override is stored in the rollout and its works as it is written.
pub(crate) fn secret_override_problem(spec: &Value) -> Option<String> {
    let index = items(&spec["overrides"]).iter().position(|rule| mask_override(&mut rule.clone()))?;
    Some(format!(
        "spec.overrides[{index}]: may set a Secret's data, which would not be encrypted; put the value in the \
         app's files or in a Secret on the hub, or give the override a target.kind"
    ))
}

/// Lists are not searched. They replace the stored ones whole, and a null in an override means something.
fn first_null(value: &Value) -> Option<String> {
    value.as_object()?.iter().find_map(|(key, value)| match value {
        Value::Null => Some(key.clone()),
        _ => Some(format!("{key}.{}", first_null(value)?)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_apps_own_specs_are_settings() {
        let rollout = "apiVersion: v1\nkind: ManifestWorkReplicaSet\nmetadata: {name: shop}\n";
        let valid = format!("{rollout}spec: {{overrides: [{{mergePatch: {{a: null}}}}]}}\n");
        for (content, expected) in [
            (valid.clone(), ""),
            (format!("{valid}---\n{valid}"), "s.yaml:6: the ManifestWorkReplicaSet is given twice"),
            (valid.replace("shop", "bank"), "must name the app, default/shop"),
            (valid.replace("ManifestWorkReplicaSet", "Deployment"), "a Deployment is no setting"),
            (format!("{rollout}overrides: []"), "overrides: unknown field"),
            (
                format!("{rollout}spec:\n  failover:\n    maxRemovals:"),
                "spec.failover.maxRemovals: has no value",
            ),
            (
                format!("{rollout}spec: {{manifestWorkTemplate: {{workload: {{}}}}}}"),
                "workload: is no setting",
            ),
            ("# nothing".to_owned(), "holds no resource"),
        ] {
            let file = ManifestFile { name: "s.yaml".into(), content };
            let refusal = SettingsFile::read(Some(&file), "shop", "default").err();
            let message = refusal.as_ref().map_or("", Status::message);
            assert!(message.contains(expected) && message.is_empty() == expected.is_empty(), "{message}");
        }
    }
}
