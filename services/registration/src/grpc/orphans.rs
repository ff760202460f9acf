//! Works that still run on a cluster although the hub no longer has them.

use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::{ManagedCluster, OrphanedWork, REMOVE_ORPHANS_ANNOTATION};
use windrose_api::work::ManifestWork;
use windrose_grpc_server::{Caller, Permission, convert, errors};
use windrose_proto::v1::{self, PruneClusterRequest};

use super::describe::StoredCluster;
use super::update;

/// Asks the cluster's agent to remove the orphaned works that the request names.
pub(super) async fn prune(caller: &Caller, request: &PruneClusterRequest) -> Result<StoredCluster, Status> {
    errors::require("name", &request.name)?;
    caller.require_and_wait_ready(&Permission::to::<ManifestWork>("delete", &request.name)).await?;
    update(caller, &request.name, request.validate_only, |cluster| patch(cluster, &request.ids)).await
}

/// The annotation keeps the ids from earlier calls that the agent has not removed yet, and drops the rest.
fn patch(cluster: &ManagedCluster, ids: &[String]) -> Result<Value, Status> {
    errors::require("ids", &ids.concat())?;
    let orphans = reported(cluster);
    if let Some(unknown) = ids.iter().find(|id| orphans.iter().all(|orphan| orphan.id != **id)) {
        return Err(Status::failed_precondition(format!(
            "the cluster reports no orphan with the id {unknown}"
        )));
    }
    let to_remove =
        orphans.iter().filter(|orphan| ids.contains(&orphan.id) || orphan.is_to_be_removed(cluster));
    let to_remove: Vec<_> = to_remove.map(|orphan| orphan.id.as_str()).collect();
    Ok(json!({"metadata": {"annotations": {REMOVE_ORPHANS_ANNOTATION: to_remove.join(",")}}}))
}

pub(super) fn messages(cluster: &ManagedCluster) -> Vec<v1::Orphan> {
    let message = |orphan: &OrphanedWork| v1::Orphan {
        work: orphan.name.clone(),
        id: orphan.id.clone(),
        orphan_time: orphan.since.parse().ok().map(convert::time),
        object_count: orphan.objects,
        removing: orphan.is_to_be_removed(cluster),
    };
    reported(cluster).iter().map(message).collect()
}

fn reported(cluster: &ManagedCluster) -> &[OrphanedWork] {
    cluster.status.as_ref().map_or(&[], |status| &status.orphaned_works)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_reported_orphans_are_named_and_an_open_request_stays() {
        let cluster = json!({
            "metadata": {"annotations": {REMOVE_ORPHANS_ANNOTATION: "gone,a"}},
            "spec": {"hubAcceptsClient": true},
            "status": {"orphanedWorks": [{"id": "a"}, {"id": "b"}, {"id": "c"}]},
        });
        let cluster = serde_json::from_value(cluster).unwrap();
        let asked = patch(&cluster, &["c".to_owned()]).unwrap();
        assert_eq!(asked["metadata"]["annotations"][REMOVE_ORPHANS_ANNOTATION], "a,c");
        assert!(patch(&cluster, &["gone".to_owned()]).is_err());
        assert!(patch(&cluster, &[]).is_err());
    }
}
