//! The placement and the replica sets of an app.

use kube::Resource;
use kube::api::{ApiResource, DynamicObject};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::Placement;
use windrose_api::selector::is_label_value;
use windrose_api::work::{
    DeleteOption, Lifecycle, ManifestWorkReplicaSet, ObjectReference, RemovalConfirmation, Workload,
};
use windrose_grpc_server::errors;
use windrose_hub_cache::CachedReplicaSet;
use windrose_proto::v1::DeployRequest;

use crate::parts::Part;
use crate::request::check_unset;
use crate::specs::{Dependency, PlacementRef, PlacementSpec, ReplicaSetSpec, WorkTemplate};
use crate::stored::StoredApp;
use crate::{
    APP_LABEL, LEFTOVERS_ANNOTATION, SPLIT_UNTIL_ANNOTATION, TARGET_NAMESPACE_ANNOTATION, is_part, lifecycle,
};

/// The last part depends on all others, and a replica set may depend on 32.
const MAX_PARTS: usize = 33;

/// What every part gets beside its manifests.
#[derive(Default)]
pub(crate) struct PartSettings {
    /// The `placementRefs`.
    pub placements: Vec<PlacementRef>,
    pub confirmation: Option<RemovalConfirmation>,
    pub allowed_data_loss: Vec<ObjectReference>,
}

/// The app that a `DeployRequest` names. It builds the app's placement and replica sets.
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
            if !is_label_value(name) || name.contains(|c: char| c.is_ascii_uppercase() || "._".contains(c)) {
                return Err(errors::invalid(
                    field,
                    "must be up to 63 lower-case letters, digits and inner dashes",
                ));
            }
        }
        check_unset(request)?;
        Ok(app)
    }

    pub(crate) fn target_namespace<'b>(&'b self, stored: &'b StoredApp) -> &'b str {
        let given = Some(self.request.target_namespace.as_str()).filter(|given| !given.is_empty());
        given.or(stored.target_namespace()).unwrap_or(self.namespace)
    }

    pub(crate) fn placement(&self, spec: &PlacementSpec) -> DynamicObject {
        self.resource::<Placement>(self.name, spec)
    }

    pub(crate) fn replica_sets(
        &self,
        parts: &[Part],
        stored: &StoredApp,
        changes: &PartSettings,
    ) -> Result<Vec<DynamicObject>, Status> {
        if parts.len() > MAX_PARTS {
            let problem = format!("need more than {MAX_PARTS} works; deploy them as several apps");
            return Err(errors::invalid("files", problem));
        }
        let is_same_version = lifecycle::is_same_version(parts, &stored.parts());
        let target = self.target_namespace(stored);
        let settings = lifecycle::settings(
            self.request,
            target,
            stored.lifecycle(),
            is_same_version,
            changes.allowed_data_loss.clone(),
        );
        let hashes = lifecycle::part_hashes(parts, stored.lifecycle(), is_same_version);
        let absent = ReplicaSetSpec::default();
        let last = stored.spec_of(self.name).unwrap_or(&absent);
        let replica_set = |(index, part): (usize, &Part)| {
            let own = stored.spec_of(&part.name).cloned().unwrap_or_default();
            let mut spec = with_shared(own, last);
            // Depend on every earlier part: the previous one may be unchanged, and would then not make this one wait.
            let earlier = parts[..index]
                .iter()
                .map(|part| Dependency { name: part.name.clone(), ..Dependency::default() });
            let foreign =
                spec.depends_on.into_iter().filter(|dependency| !is_part(self.name, &dependency.name));
            spec.depends_on = earlier.chain(foreign).collect();
            spec.placement_refs.clone_from(&changes.placements);
            if let Some(confirmation) = &changes.confirmation {
                spec.confirm_removal = Some(json!(confirmation));
            }
            let (hooks, manifests): (Vec<_>, Vec<_>) =
                part.objects.iter().partition(|object| object.is_deferred_hook());
            let [hooks, manifests] = [hooks, manifests]
                .map(|objects| objects.into_iter().map(|object| object.manifest.clone()).collect());
            let lifecycle = Lifecycle { hooks, part: hashes.get(index).cloned(), ..settings.clone() };
            let template = spec.manifest_work_template.get_or_insert_default();
            template.workload = Some(Workload { manifests });
            template.lifecycle = (lifecycle != Lifecycle::default()).then_some(lifecycle);
            if !is_same_version {
                spec.rollback_revision = None;
            }

            let mut replica_set = self.resource::<ManifestWorkReplicaSet>(&part.name, &spec);
            let leftovers = part.objects.iter().filter(|object| object.is_leftover).count();
            let annotations = [
                (TARGET_NAMESPACE_ANNOTATION, Some(target.to_owned())),
                (LEFTOVERS_ANNOTATION, (leftovers > 0).then(|| leftovers.to_string())),
                (
                    CachedReplicaSet::PART_OF_ANNOTATION,
                    (part.name != self.name).then(|| self.name.to_owned()),
                ),
                (
                    SPLIT_UNTIL_ANNOTATION,
                    stored.split_until().filter(|_| parts.len() == 1).map(|number| number.to_string()),
                ),
            ];
            let annotations =
                annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
            replica_set.metadata.annotations = Some(annotations.collect());
            replica_set
        };
        Ok(parts.iter().enumerate().map(replica_set).collect())
    }

    fn resource<K: Resource<DynamicType = ()>>(&self, name: &str, spec: &impl Serialize) -> DynamicObject {
        let mut object = DynamicObject::new(name, &ApiResource::erase::<K>(&())).within(self.namespace);
        object.metadata.labels = Some([(APP_LABEL.to_owned(), self.name.to_owned())].into());
        object.data(json!({"spec": spec}))
    }
}

/// A part's stored spec, overridden by the `last` part's app-wide settings. Otherwise a Namespace in an earlier part
/// would be removed while the workloads in it are paused, blocked or orphaned.
fn with_shared(own: ReplicaSetSpec, last: &ReplicaSetSpec) -> ReplicaSetSpec {
    let template = own.manifest_work_template.unwrap_or_default();
    ReplicaSetSpec {
        // The whole app's.
        manifest_work_template: Some(with_shared_template(template, last.manifest_work_template.as_ref())),
        cascade_deletion_policy: last.cascade_deletion_policy.clone().or(own.cascade_deletion_policy),
        cluster_values: last.cluster_values.clone().or(own.cluster_values),
        paused: last.paused.or(own.paused),
        revision_history_limit: last.revision_history_limit.or(own.revision_history_limit),
        // Consent to a loss ends for every part once it is taken off the last one.
        failover: last.failover.clone(),
        // Each part's own.
        placement_refs: own.placement_refs,
        overrides: own.overrides,
        replica_split: own.replica_split,
        depends_on: own.depends_on,
        confirm_removal: own.confirm_removal,
        abort_revision: own.abort_revision,
        rollback_revision: own.rollback_revision,
        retry: own.retry,
        approvals: own.approvals,
        other: own.other,
    }
}

/// All of a template is app-wide, but its objects and their `lifecycle`.
fn with_shared_template(mut own: WorkTemplate, last: Option<&WorkTemplate>) -> WorkTemplate {
    let deletes_data =
        |option: &Value| DeleteOption::deserialize(option).is_ok_and(|option| option.deletes_data());
    // Like `failover`, this consent to a loss holds only while the last part has it.
    own.delete_option = own.delete_option.filter(|option| !deletes_data(option));
    if let Some(last) = last {
        own.delete_option = last.delete_option.clone().or(own.delete_option);
        own.other.extend(last.other.clone());
    }
    own
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement;

    fn merged(own: &Value, last: &Value) -> Value {
        let [own, last] = [own, last].map(|spec| ReplicaSetSpec::deserialize(spec).unwrap());
        let mut spec = json!(with_shared(own, &last));
        spec.as_object_mut().unwrap().remove("placementRefs");
        spec
    }

    #[test]
    fn what_a_request_does_not_speak_of_stays() {
        let placement = json!({"metadata": {}, "spec": {"clusterSets": ["eu"]}});
        let replica_set = json!({
            "metadata": {"name": "shop", "annotations": {TARGET_NAMESPACE_ANNOTATION: "web"}},
            "spec": {"paused": true},
        });
        let [placement, replica_set] =
            [placement, replica_set].map(|object| serde_json::from_value::<DynamicObject>(object).unwrap());
        let stored = StoredApp::new("shop", Some(placement), vec![replica_set]).unwrap();
        let request = DeployRequest { name: "shop".into(), ..DeployRequest::default() };
        let app = App::new(&request).unwrap();

        assert_eq!(app.target_namespace(&stored), "web");
        assert_eq!(placement::spec(&request, &stored, &[]).unwrap().other["clusterSets"], json!(["eu"]));
        assert_eq!(
            app.replica_sets(&stored.parts(), &stored, &PartSettings::default()).unwrap()[0].data["spec"]["paused"],
            true
        );
        assert_eq!(
            ["shop", "shop-0123abcd", "shop-staging"].map(|replica_set| is_part("shop", replica_set)),
            [true, true, false]
        );
    }

    #[test]
    fn a_new_part_is_paused_and_orphaned_like_the_last() {
        let template = json!({"deleteOption": {"propagationPolicy": "Orphan"}});
        let shared =
            json!({"paused": true, "failover": {"maxRemovals": 1}, "manifestWorkTemplate": template});
        let mut last = shared.clone();
        (last["approvals"], last["manifestWorkTemplate"]["workload"]) = (json!([1]), json!({}));
        assert_eq!(merged(&json!({}), &last), shared);
    }

    #[test]
    fn an_earlier_part_keeps_no_consent_to_a_loss_that_the_last_has_dropped() {
        for (policy, stays) in [("Foreground", false), ("Orphan", true)] {
            let template = json!({"deleteOption": {"propagationPolicy": policy}});
            let own = json!({"failover": {"maxRemovals": "100%"}, "manifestWorkTemplate": template});
            let spec = merged(&own, &json!({"manifestWorkTemplate": {"workload": {}}}));
            assert_eq!(spec["failover"], Value::Null);
            assert_eq!(spec["manifestWorkTemplate"] == template, stays, "{policy}");
            assert_eq!(merged(&own, &own), own);
        }
    }
}
