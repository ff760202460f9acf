//! The placement and the replica set of an app.

use kube::api::{ApiResource, DynamicObject};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::Placement;
use windrose_api::work::{
    Lifecycle, MESSAGE_ANNOTATION, ManifestWorkReplicaSet, ManifestWorkReplicaSetSpec, ObjectReference,
    RemovalConfirmation, RevisionOrigin, SOURCE_ANNOTATION, SecretRef, Source, Workload, is_part,
};
use windrose_grpc_server::errors;
use windrose_proto::v1::DeployRequest;

use crate::content::AppContent;
use crate::request::check_unset;
use crate::settings::{MOMENTARY_FIELDS, secret_override_problem};
use crate::specs::{PlacementRef, PlacementSpec};
use crate::stored::StoredApp;
use crate::{APP_LABEL, SPLIT_UNTIL_ANNOTATION, TARGET_NAMESPACE_ANNOTATION, lifecycle};

/// What a deploy sets in the replica set beside its objects.
#[derive(Default)]
pub(crate) struct RolloutChanges {
    /// The `placementRefs`.
    pub placements: Vec<PlacementRef>,
    pub values: Option<Vec<Value>>,
    pub secret_refs: Vec<SecretRef>,
    pub source: Option<Source>,
    pub confirmation: Option<RemovalConfirmation>,
    pub allowed_data_loss: Vec<ObjectReference>,
}

/// The app that a `DeployRequest` names. It builds the app's placement and replica set.
pub(crate) struct App<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    request: &'a DeployRequest,
}

impl<'a> App<'a> {
    pub(crate) fn new(request: &'a DeployRequest) -> Result<Self, Status> {
        let namespace = if request.namespace.is_empty() { "default" } else { &request.namespace };
        let target = if request.target_namespace.is_empty() { namespace } else { &request.target_namespace };
        let app = Self { namespace, name: &request.name, request };
        for (field, name) in [("name", app.name), ("namespace", namespace), ("target_namespace", target)] {
            errors::require(field, name)?;
            if !windrose_app_files::is_dns_label(name) {
                return Err(errors::invalid(
                    field,
                    "must be up to 63 lower-case letters, digits and inner dashes",
                ));
            }
        }
        for (field, text) in [("source", &request.source), ("message", &request.message)] {
            if text.len() > RevisionOrigin::MAX_FIELD_BYTES {
                return Err(errors::invalid(
                    field,
                    format!("must be at most {} bytes", RevisionOrigin::MAX_FIELD_BYTES),
                ));
            }
        }
        check_unset(request)?;
        Ok(app)
    }

    pub(crate) fn target_namespace<'b>(&'b self, stored: &'b StoredApp) -> &'b str {
        let given = Some(self.request.target_namespace.as_str()).filter(|given| !given.is_empty());
        let of_source = stored.spec().and_then(|spec| spec.source.as_ref()?.target_namespace.as_deref());
        given.or(of_source).or(stored.target_namespace()).unwrap_or(self.namespace)
    }

    pub(crate) fn placement(&self, spec: &PlacementSpec) -> DynamicObject {
        self.resource::<Placement>(spec)
    }

    pub(crate) fn replica_set(
        &self,
        content: &AppContent,
        stored: &StoredApp,
        changes: RolloutChanges,
    ) -> DynamicObject {
        let target = self.target_namespace(stored);
        let is_same_version = content.is_same_version;
        let mut lifecycle = lifecycle::settings(
            self.request,
            target,
            stored.lifecycle(),
            is_same_version,
            changes.allowed_data_loss,
        );
        if lifecycle.replaces_parts.is_empty() {
            lifecycle.replaces_parts.extend(stored.earlier_parts());
        }

        let mut spec = stored.spec().cloned().unwrap_or_default();
        spec.depends_on.retain(|dependency| !is_part(self.name, &dependency.name));
        spec.placement_refs = changes.placements;
        spec.cluster_values = changes.values;
        spec.secret_refs = changes.secret_refs;
        spec.source = changes.source;
        if let Some(confirmation) = changes.confirmation {
            spec.confirm_removal = Some(json!(confirmation));
        }
        if !is_same_version {
            spec.rollback_revision = None;
        }
        let template = spec.manifest_work_template.get_or_insert_default();
        template.workload = Some(Workload { manifests: content.manifests.clone() });
        template.bundle = content.bundle.as_ref().map(|bundle| json!(bundle.reference));
        template.lifecycle = (lifecycle != Lifecycle::default()).then_some(lifecycle);

        let mut replica_set = self.resource::<ManifestWorkReplicaSet>(&spec);
        let annotations = replica_set.metadata.annotations.get_or_insert_default();
        annotations.insert(TARGET_NAMESPACE_ANNOTATION.to_owned(), target.to_owned());
        annotations.extend(
            stored.split_until().map(|number| (SPLIT_UNTIL_ANNOTATION.to_owned(), number.to_string())),
        );
        // The same app from another commit is no change.
        let is_unchanged = stored.replica_set().filter(|old| {
            is_same_version
                && ManifestWorkReplicaSetSpec::is_same_revision(&old.data["spec"], &replica_set.data["spec"])
        });
        let given = [(SOURCE_ANNOTATION, &self.request.source), (MESSAGE_ANNOTATION, &self.request.message)];
        // The source service says where the manifests came from.
        for (key, text) in given.into_iter().filter(|_| spec.source.is_none()) {
            let text = is_unchanged
                .map_or(Some(text), |old| old.annotations().get(key))
                .filter(|text| !text.is_empty());
            // An apply that left the annotation out would keep it if kubectl owns it too.
            let emptied =
                stored.replica_set().and_then(|old| old.annotations().get(key)).map(|_| String::new());
            replica_set
                .annotations_mut()
                .extend(text.cloned().or(emptied).map(|text| (key.to_owned(), text)));
        }
        replica_set
    }

    fn resource<K: Resource<DynamicType = ()>>(&self, spec: &impl Serialize) -> DynamicObject {
        let mut object = DynamicObject::new(self.name, &ApiResource::erase::<K>(&())).within(self.namespace);
        object.metadata.labels = Some([(APP_LABEL.to_owned(), self.name.to_owned())].into());
        object.data(json!({"spec": spec}))
    }
}

/// What decides where and how the app rolls out, as opposed to what clusters run.
pub fn rollout_settings(placement: Option<&DynamicObject>, replica_set: &DynamicObject) -> Value {
    let mut rollout = replica_set.data["spec"].as_object().cloned().unwrap_or_default();
    rollout.retain(|field, _| {
        !ManifestWorkReplicaSetSpec::REVISION_FIELDS
            .iter()
            .chain(&MOMENTARY_FIELDS)
            .any(|other| other == field)
    });
    json!({"placement": placement.map(|placement| &placement.data["spec"]), "rollout": rollout})
}

/// Refuses to print an override that has a Secret's value.
pub(crate) fn check_printable(replica_set: &DynamicObject) -> Result<(), Status> {
    let problem = match replica_set.data["spec"]["manifestWorkTemplate"]["bundle"].is_object() {
        true => secret_override_problem(&replica_set.data["spec"]),
        false => None,
    };
    problem.map_or(Ok(()), |problem| Err(Status::failed_precondition(problem)))
}

/// The resource as JSON, without what belongs to one moment of its rollout. Git would keep putting that back.
pub(crate) fn to_document(resource: &DynamicObject) -> String {
    let mut document = json!(resource);
    if let Some(Value::Object(spec)) = document.get_mut("spec") {
        spec.retain(|field, _| !MOMENTARY_FIELDS.contains(&field.as_str()));
        // Applying the document later must not take the app back to today's commit.
        if spec.contains_key("source")
            && let Some(Value::Object(template)) = spec.get_mut("manifestWorkTemplate")
        {
            template.retain(|field, _| field != "workload" && field != "bundle");
        }
    }
    document.to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement;

    fn stored(replica_sets: &Value) -> StoredApp {
        let placement =
            serde_json::from_value(json!({"metadata": {}, "spec": {"clusterSets": ["eu"]}})).unwrap();
        StoredApp::new("shop", Some(placement), serde_json::from_value(replica_sets.clone()).unwrap())
            .unwrap()
    }

    fn redeployed(stored: &StoredApp) -> Value {
        let request = DeployRequest { name: "shop".into(), ..DeployRequest::default() };
        let content = AppContent { manifests: Vec::new(), bundle: None, is_same_version: false };
        json!(App::new(&request).unwrap().replica_set(&content, stored, RolloutChanges::default()))
    }

    #[test]
    fn what_a_request_does_not_speak_of_stays() {
        let metadata = json!({"name": "shop", "annotations": {TARGET_NAMESPACE_ANNOTATION: "web"}});
        let stored = stored(&json!([{"metadata": metadata, "spec": {"paused": true}}]));
        let written = redeployed(&stored);
        assert_eq!(written["metadata"]["annotations"], metadata["annotations"]);
        assert_eq!(written["spec"]["paused"], true);
        let placement = placement::spec(&DeployRequest::default(), &stored, &[]).unwrap();
        assert_eq!(placement.other["clusterSets"], json!(["eu"]));
    }

    #[test]
    fn a_split_app_replaces_its_parts_and_remembers_its_first_whole_revision() {
        let part = json!({"metadata": {"name": "shop-0123abcd"}, "spec": {}});
        let last = json!({"metadata": {"name": "shop"}, "status": {"history": [{"number": 4}]},
                          "spec": {"dependsOn": [{"name": "shop-0123abcd"}, {"name": "database"}]}});
        let mut whole = redeployed(&stored(&json!([part, last])));
        assert_eq!(whole["spec"]["dependsOn"], json!([{"name": "database"}]));
        assert_eq!(
            whole["spec"]["manifestWorkTemplate"]["lifecycle"]["replacesParts"],
            json!(["shop-0123abcd"])
        );
        whole["status"] = json!({"history": [{"number": 5}]});
        for replica_sets in [json!([part, whole]), json!([whole])] {
            assert_eq!(
                redeployed(&stored(&replica_sets))["metadata"]["annotations"][SPLIT_UNTIL_ANNOTATION],
                "5"
            );
        }
    }
}
