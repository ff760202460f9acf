//! Refuses a team's objects that no cluster would let it touch, to save the author a failed rollout. Each cluster's
//! agent enforces the grant. No I/O.

use serde_json::Value;
use tonic::Status;
use windrose_api::groups::RBAC;
use windrose_api::work::{BundleRef, Grant, ObjectReference, is_plain_namespace};

use crate::json::items;

/// The core group's resources that can be granted on the whole cluster.
const GRANTABLE_CORE_RESOURCES: [&str; 3] = ["componentstatuses", "nodes", "persistentvolumes"];

/// Refuses the `manifests` of a team's replica set that are outside its grant. The error names one command that grants
/// all that they lack.
pub fn check_grant<'a>(
    team: &str,
    grant: &Grant,
    spec: &Value,
    manifests: impl IntoIterator<Item = &'a Value>,
) -> Result<(), Status> {
    // An override may move an object to another namespace, as a value may rename a Namespace.
    let is_checked = |manifest: &&Value| spec["overrides"].is_null() && !BundleRef::is_placeholder(manifest);
    let manifests: Vec<_> = manifests.into_iter().filter(is_checked).collect();
    // This comes first, so that nobody grants a team the rest of a chart that it can never deploy.
    manifests.iter().try_for_each(|manifest| check_cluster_role(manifest))?;
    let mut refusals = manifests
        .into_iter()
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

/// A team has namespaced kinds only in its own namespaces, so it cannot pass them on for the whole cluster.
fn check_cluster_role(manifest: &Value) -> Result<(), Status> {
    let ObjectReference { group, kind, name, .. } = ObjectReference::of(manifest);
    let rules = items(&manifest["rules"]).iter().filter(|_| group == RBAC && kind == "ClusterRole");
    let core_rules =
        rules.filter(|rule| items(&rule["apiGroups"]).iter().any(|group| group == "" || group == "*"));
    let mut resources = core_rules.flat_map(|rule| items(&rule["resources"])).filter_map(Value::as_str);
    match resources.find(|resource| !GRANTABLE_CORE_RESOURCES.iter().any(|known| resource.starts_with(known)))
    {
        Some(resource) if !resource.contains("{{") => Err(Status::failed_precondition(format!(
            "ClusterRole {name} is for {resource} in every namespace, which no grant gives a team; make it a Role, or \
             have an administrator deploy it"
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_role_that_no_grant_allows_is_refused_before_any_grant_is_advised() {
        for (resource, advice) in
            [("secrets", "have an administrator deploy it"), ("nodes/status", "team grant")]
        {
            let role = json!({"apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": "a"},
                "rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["list"]}]});
            let refusal = check_grant("shop", &Grant::of_team("shop", []), &json!({}), [&role]).unwrap_err();
            assert!(refusal.message().contains(advice), "{refusal}");
        }
    }

    #[test]
    fn one_command_grants_all_that_is_lacking() {
        let object = |api: &str, kind: &str, namespace: &str| json!({"apiVersion": api, "kind": kind, "metadata": {"name": "shop", "namespace": namespace}});
        let manifests = [
            object("v1", "Namespace", ""),
            object("v1", "Secret", "bank"),
            object("v1", "Secret", "shop"),
            object("storage.k8s.io/v1", "StorageClass", ""),
        ];
        assert_eq!(
            check_grant("shop", &Grant::of_team("shop", []), &json!({}), &manifests).unwrap_err().message(),
            "Secret bank/shop and 1 more are not granted to the team shop; an administrator can allow that with \
             `windrose team grant shop --target-namespace bank --kind StorageClass.storage.k8s.io`"
        );
    }
}
