//! What earlier deploys of an app left on the hub.

use std::sync::Arc;

use kube::ResourceExt;
use kube::api::{DynamicObject, ObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;
use windrose_api::work::{Lifecycle, SecretRef};
use windrose_app_files::AppObject;
use windrose_bundle::{BundleContents, outline};
use windrose_grpc_server::errors;

use crate::json::items;
use crate::secret_refs::add_targets;
use crate::settings::SettingsFile;
use crate::specs::{DecisionGroup, PlacementRef, PlacementSpec, ReplicaSetSpec, RolloutStrategy};
use crate::{APP_LABEL, SPLIT_UNTIL_ANNOTATION, TARGET_NAMESPACE_ANNOTATION};

/// An app's placement and replica set, as they are on the hub.
#[derive(Clone, Default)]
pub(crate) struct StoredApp {
    app: String,
    placement: Stored<PlacementSpec>,
    replica_set: Stored<ReplicaSetSpec>,
    /// The contents of the replica set's bundle, if it names one that is intact.
    contents: Option<Arc<BundleContents>>,
    /// The replica sets of its [earlier parts](windrose_api::work::is_part).
    earlier_parts: Vec<DynamicObject>,
}

/// A resource as it was read, and its parsed spec. Settings can give a spec to a resource that does not exist.
#[derive(Clone, Default)]
struct Stored<Spec> {
    object: Option<DynamicObject>,
    spec: Option<Spec>,
}

impl<Spec: DeserializeOwned> Stored<Spec> {
    fn parse(kind: &str, object: Option<DynamicObject>) -> Result<Self, Status> {
        let spec = object.as_ref().map(|object| {
            Spec::deserialize(&object.data["spec"]).map_err(|error| {
                Status::failed_precondition(format!(
                    "cannot read the spec of the {kind} {}: {error}",
                    object.name_any()
                ))
            })
        });
        Ok(Self { spec: spec.transpose()?, object })
    }

    fn merge(&mut self, kind: &str, patch: Option<&Value>) -> Result<(), Status> {
        let Some(patch) = patch else { return Ok(()) };
        let mut spec = self.object.as_ref().map_or(Value::Null, |object| object.data["spec"].clone());
        json_patch::merge(&mut spec, patch);
        let spec = Spec::deserialize(spec)
            .map_err(|error| errors::invalid("settings", format!("the {kind}'s spec: {error}")))?;
        self.spec = Some(spec);
        Ok(())
    }

    /// 0 if the resource does not exist.
    fn generation(&self) -> i64 {
        self.object.as_ref().and_then(|object| object.metadata.generation).unwrap_or(0)
    }
}

/// Refuses to take over a resource that only has the app's name.
pub(crate) fn require_ours(app: &str, kind: &str, metadata: Option<&ObjectMeta>) -> Result<(), Status> {
    let Some(metadata) = metadata else { return Ok(()) };
    if metadata.labels.as_ref().and_then(|labels| labels.get(APP_LABEL)).is_some_and(|owner| owner == app) {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the {kind} {app} exists, and is no part of an app; choose another name, or label it \
         {APP_LABEL}={app} to have it replaced"
    )))
}

impl StoredApp {
    pub(crate) fn new(
        app: &str,
        placement: Option<DynamicObject>,
        mut replica_sets: Vec<DynamicObject>,
    ) -> Result<Self, Status> {
        replica_sets.retain(|replica_set| replica_set.metadata.deletion_timestamp.is_none());
        let own = replica_sets.extract_if(.., |replica_set| replica_set.name_any() == app).last();
        Ok(Self {
            app: app.to_owned(),
            placement: Stored::parse("placement", placement)?,
            replica_set: Stored::parse("rollout", own)?,
            contents: None,
            earlier_parts: replica_sets,
        })
    }

    pub(crate) fn with_contents(self, contents: BundleContents) -> Self {
        Self { contents: Some(contents.into()), ..self }
    }

    /// The app as if its specs had been stored with these settings.
    pub(crate) fn with_settings(&self, settings: &SettingsFile) -> Result<Self, Status> {
        let mut app = self.clone();
        app.placement.merge("placement", settings.placement.as_ref())?;
        app.replica_set.merge("rollout", settings.replica_set.as_ref())?;
        Ok(app)
    }

    pub(crate) fn contents(&self) -> Option<&BundleContents> {
        self.contents.as_deref()
    }

    /// False for a new app.
    pub(crate) fn exists(&self) -> bool {
        self.replica_set.object.is_some()
    }

    pub(crate) fn replica_set(&self) -> Option<&DynamicObject> {
        self.replica_set.object.as_ref()
    }

    pub(crate) fn earlier_parts(&self) -> impl Iterator<Item = String> {
        self.earlier_parts.iter().map(ResourceExt::name_any)
    }

    /// The objects that the clusters should have.
    pub(crate) fn objects(&self) -> Vec<AppObject> {
        let mut objects = self.own_objects();
        let in_parts =
            self.earlier_parts.iter().flat_map(|part| manifests(&part.data["spec"]["manifestWorkTemplate"]));
        objects.extend(in_parts.cloned().map(AppObject::new));
        add_targets(&mut objects, self.secret_refs());
        objects
    }

    pub(crate) fn secret_refs(&self) -> &[SecretRef] {
        self.spec().map_or(&[], |spec| &spec.secret_refs)
    }

    /// Those of its replica set's template.
    pub(crate) fn own_objects(&self) -> Vec<AppObject> {
        match &self.contents {
            Some(contents) => {
                contents.manifests.iter().map(|manifest| AppObject::new(outline(manifest))).collect()
            }
            None if self.template()["bundle"].is_object() => Vec::new(),
            None => manifests(self.template()).iter().cloned().map(AppObject::new).collect(),
        }
    }

    /// Whether the replica set names a bundle that is missing or damaged, so that its objects are not known.
    pub(crate) fn has_lost_objects(&self) -> bool {
        self.contents.is_none() && self.template()["bundle"].is_object()
    }

    /// 0 if the replica set does not exist.
    pub(crate) fn generation(&self) -> i64 {
        self.replica_set.generation()
    }

    pub(crate) fn spec(&self) -> Option<&ReplicaSetSpec> {
        self.replica_set.spec.as_ref()
    }

    /// The template as JSON. Null for a new app.
    pub(crate) fn template(&self) -> &Value {
        self.replica_set()
            .map_or(&Value::Null, |replica_set| &replica_set.data["spec"]["manifestWorkTemplate"])
    }

    pub(crate) fn lifecycle(&self) -> Option<&Lifecycle> {
        self.spec()?.manifest_work_template.as_ref()?.lifecycle.as_ref()
    }

    pub(crate) fn placement(&self) -> Option<&DynamicObject> {
        self.placement.object.as_ref()
    }

    pub(crate) fn placement_generation(&self) -> i64 {
        self.placement.generation()
    }

    pub(crate) fn placement_spec(&self) -> Option<&PlacementSpec> {
        self.placement.spec.as_ref()
    }

    pub(crate) fn target_namespace(&self) -> Option<&str> {
        self.replica_set()?.annotations().get(TARGET_NAMESPACE_ANNOTATION).map(String::as_str)
    }

    /// For an app that has been split: the number of its first revision that is the whole app, counting the one that
    /// is about to be written.
    pub(crate) fn split_until(&self) -> Option<i64> {
        let replica_set = self.replica_set()?;
        if self.earlier_parts.is_empty()
            || self.lifecycle().is_some_and(|lifecycle| !lifecycle.replaces_parts.is_empty())
        {
            return split_until(replica_set);
        }
        let latest = items(&replica_set.data["status"]["history"]).last();
        Some(latest.and_then(|entry| entry["number"].as_i64()).unwrap_or(0) + 1)
    }

    pub(crate) fn placement_references(&self) -> &[PlacementRef] {
        self.spec().map_or(&[], |spec| &spec.placement_refs)
    }

    /// The rollout strategy of the app's own placement.
    pub(crate) fn strategy(&self) -> Option<&RolloutStrategy> {
        let own = self.placement_references().iter().find(|reference| reference.name == self.app);
        own?.rollout_strategy.as_ref()
    }

    pub(crate) fn decision_groups(&self) -> &[DecisionGroup] {
        let strategy =
            self.placement_spec().and_then(|spec| spec.decision_strategy.as_ref()?.group_strategy.as_ref());
        strategy.and_then(|strategy| strategy.decision_groups.as_deref()).unwrap_or_default()
    }
}

pub(crate) fn split_until(replica_set: &DynamicObject) -> Option<i64> {
    replica_set.annotations().get(SPLIT_UNTIL_ANNOTATION)?.parse().ok()
}

pub(crate) fn manifests(template: &Value) -> &[Value] {
    items(&template["workload"]["manifests"])
}

pub(crate) fn deferred_hooks(template: &Value) -> &[Value] {
    items(&template["lifecycle"]["hooks"])
}
