//! Deletes a rollout, and reports which objects are deleted and which stay. The options are stored on the replica set,
//! where its teardown reads them.

use kube::ResourceExt;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, Preconditions};
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_controller::{ErrorExt, Key};
use windrose_deploy::RemovedObjects;
use windrose_grpc_server::{Caller, Permission, Resources, convert, errors};
use windrose_hub_cache::OnDelete;
use windrose_proto::v1::{DeleteRolloutRequest, DeleteRolloutResponse};

use super::removal::current_impact;
use super::{ROLLOUTS, RolloutApi};

impl RolloutApi {
    pub(super) async fn delete(
        &self,
        caller: &Caller,
        request: &DeleteRolloutRequest,
    ) -> Result<DeleteRolloutResponse, Status> {
        let DeleteRolloutRequest { namespace, name, validate_only, .. } = request;
        // A dry run comes first, so nothing is read or changed for a caller who may not delete the rollout.
        ROLLOUTS.delete(caller, namespace, name, true).await?;
        let key = Key::new(namespace.as_str(), name.as_str());
        let live = self.replica_sets.get::<DynamicObject>(&key).await;
        let live = live.map_err(|error| {
            Status::unavailable(format!("cannot read the rollout {name}: {}", error.one_line()))
        })?;
        let live = live.ok_or_else(|| Status::not_found(format!("the rollout {name} no longer exists")))?;

        let on_delete = choose_on_delete(request, &live)?;
        let mut template = self.with_known_objects(namespace, &live.data["spec"]).await?;
        if let (Some(on_delete), Value::Object(fields)) = (on_delete, &mut template) {
            fields.insert("deleteOption".to_owned(), on_delete.delete_option());
        }
        let objects = RemovedObjects::of_template(&template);
        let mut impact = current_impact(&self.cache.lock(), &key);
        impact.leaving = std::mem::take(&mut impact.staying);
        if !request.allow_data_loss && live.metadata.deletion_timestamp.is_none() {
            let remedy =
                "give --keep-workloads or --allow-data-loss (keep_workloads or allow_data_loss in the API)";
            impact.check_agents(&impact.leaving, &objects, remedy)?;
        }
        let may_get = caller
            .is_allowed(&Permission::to::<ManifestWorkReplicaSet>("get", namespace).named(name))
            .await?;

        let api = Resources::<ManifestWorkReplicaSet, ()>::api(caller, namespace);
        if let Some(patch) = patch(&live, on_delete, request.foreground) {
            let params = PatchParams { dry_run: *validate_only, ..PatchParams::default() };
            api.patch(name, &params, &Patch::Merge(patch)).await.map_err(errors::from_kubernetes)?;
        }
        if !validate_only {
            let same = Preconditions { uid: live.uid(), resource_version: None };
            let params = DeleteParams::background().preconditions(same);
            api.delete(name, &params).await.map_err(errors::from_kubernetes)?;
        }
        Ok(DeleteRolloutResponse { removal: may_get.then(|| impact.removal(convert::name(&key), &objects)) })
    }
}

/// The option that the rollout is deleted with, if any. A deletion that is under way goes on as it began, and what the
/// template orphans stays orphaned.
fn choose_on_delete(
    request: &DeleteRolloutRequest,
    live: &DynamicObject,
) -> Result<Option<OnDelete>, Status> {
    let policy = &live.data["spec"]["manifestWorkTemplate"]["deleteOption"]["propagationPolicy"];
    let asked = match (request.keep_workloads, request.allow_data_loss) {
        (true, true) => return Err(errors::invalid("keep_workloads", "contradicts allow_data_loss")),
        (true, false) => Some(OnDelete::KeepWorkloads),
        (false, true) if policy.is_null() || policy == "Foreground" => Some(OnDelete::DeleteData),
        (false, _) => None,
    };
    if live.metadata.deletion_timestamp.is_none() {
        return Ok(asked);
    }
    let begun = OnDelete::of(&live.metadata).map_err(Status::failed_precondition)?;
    match asked.is_none() || asked == begun {
        true => Ok(begun),
        false => Err(Status::failed_precondition(format!(
            "{} is being deleted already; it is too late to change how",
            request.name
        ))),
    }
}

/// The patch that stores the delete options, or `None` if the rollout has them already. It also clears an option that
/// an interrupted call has left.
fn patch(live: &DynamicObject, on_delete: Option<OnDelete>, foreground: bool) -> Option<Value> {
    let needs_cascade = foreground && live.data["spec"]["cascadeDeletionPolicy"] != "Foreground";
    let mut patch =
        json!({"metadata": {"uid": live.uid(), "annotations": {OnDelete::ANNOTATION: on_delete}}});
    if needs_cascade {
        patch["spec"] = json!({"cascadeDeletionPolicy": "Foreground"});
    }
    (needs_cascade || OnDelete::of(&live.metadata) != Ok(on_delete)).then_some(patch)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words among `keep`, `lose`, `terminating`, `orphans`, and a value of the annotation.
    fn chosen(words: &str) -> Result<Option<OnDelete>, Status> {
        let annotation = ["KeepWorkloads", "DeleteData"].into_iter().find(|value| words.contains(value));
        let metadata = json!({
            "annotations": annotation.map(|value| json!({OnDelete::ANNOTATION: value})),
            "deletionTimestamp": words.contains("terminating").then_some("2027-01-01T00:00:00Z"),
        });
        let option = json!({"propagationPolicy": words.contains("orphans").then_some("Orphan")});
        let live = json!({"metadata": metadata, "spec": {"manifestWorkTemplate": {"deleteOption": option}}});
        let request = DeleteRolloutRequest {
            keep_workloads: words.contains("keep"),
            allow_data_loss: words.contains("lose"),
            ..DeleteRolloutRequest::default()
        };
        choose_on_delete(&request, &serde_json::from_value(live).unwrap())
    }

    #[test]
    fn data_goes_only_if_this_call_or_the_deletion_under_way_asks_for_it() {
        for (words, expected) in [
            ("", None),
            ("lose", Some(OnDelete::DeleteData)),
            ("lose orphans", None),
            ("DeleteData", None),
            ("keep DeleteData", Some(OnDelete::KeepWorkloads)),
            ("terminating KeepWorkloads", Some(OnDelete::KeepWorkloads)),
        ] {
            assert_eq!(chosen(words).unwrap(), expected, "{words}");
        }
        for words in ["keep lose", "keep terminating", "lose terminating KeepWorkloads"] {
            assert!(chosen(words).is_err(), "{words}");
        }
    }
}
