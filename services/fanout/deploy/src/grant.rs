//! Refuses a team's objects that no cluster would let it touch, to save the author a failed rollout. Each cluster's
//! agent enforces the grant. No I/O.

use serde_json::Value;
use tonic::Status;
use windrose_api::work::{Grant, ObjectReference, is_plain_namespace};

use crate::json::items;

/// Refuses the objects that are outside the team's grant. The error names one command that grants all that the `specs`
/// of the team's replica sets lack.
pub fn check_grant<'a>(
    team: &str,
    grant: &Grant,
    specs: impl IntoIterator<Item = &'a Value>,
) -> Result<(), Status> {
    // An override may move an object to another namespace, as a value may rename a Namespace.
    let templates = specs
        .into_iter()
        .filter(|spec| spec["overrides"].is_null())
        .map(|spec| &spec["manifestWorkTemplate"]);
    let mut refusals = templates
        .flat_map(|template| [&template["workload"]["manifests"], &template["lifecycle"]["hooks"]])
        .flat_map(items)
        .map(|manifest| (ObjectReference::of(manifest), is_plain_namespace(manifest)))
        .filter(|(object, _)| !object.name.contains("{{"))
        .filter_map(|(object, only_reads)| grant.check(&object, only_reads).err());
    let Some(mut first) = refusals.next() else { return Ok(()) };
    let mut others = 0;
    for refusal in refusals {
        first.missing.add(&refusal.missing);
        others += 1;
    }
    Err(Status::failed_precondition(first.describe(team, others)))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn one_command_grants_all_that_any_part_lacks() {
        let object = |api: &str, kind: &str, namespace: &str| json!({"apiVersion": api, "kind": kind, "metadata": {"name": "shop", "namespace": namespace}});
        let specs = [
            [object("v1", "Namespace", ""), object("v1", "Secret", "bank")],
            [object("v1", "Secret", "shop"), object("storage.k8s.io/v1", "StorageClass", "")],
        ]
        .map(|manifests| json!({"manifestWorkTemplate": {"workload": {"manifests": manifests}}}));
        assert_eq!(
            check_grant("shop", &Grant::of_team("shop", []), &specs).unwrap_err().message(),
            "Secret bank/shop and 1 more are not granted to the team shop; an administrator can allow that with \
             `windrose team grant shop --target-namespace bank --kind StorageClass.storage.k8s.io`"
        );
    }
}
