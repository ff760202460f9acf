//! Checks the kinds that an administrator grants to a team.

use anyhow::{Context, Result, ensure};
use kube::Client;
use windrose_api::work::GroupKind;
use windrose_controller::simplify_api_error;

use crate::output;

/// Whoever may write one of these can take over the cluster.
const ADMINISTRATIVE_KINDS: [&str; 10] = [
    "APIService",
    "CustomResourceDefinition",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "Node",
    "PersistentVolume",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
];

/// Refuses a kind that is not in its API group. Only the groups that the hub serves can be checked.
pub(super) async fn check(client: &Client, kinds: &[GroupKind]) -> Result<()> {
    let groups = client.list_api_groups().await.map_err(simplify_api_error);
    let groups = groups.context("listing the hub's API groups")?.groups;
    for granted in kinds {
        if let Some(group) = groups.iter().find(|group| group.name == granted.group) {
            let mut known = Vec::new();
            for version in &group.versions {
                let served = client.list_api_group_resources(&version.group_version).await;
                let resources = served.map_err(simplify_api_error)?.resources.into_iter();
                known.extend(resources.filter(|served| !served.name.contains('/')).map(|served| served.kind));
            }
            known.sort();
            known.dedup();
            ensure!(
                known.contains(&granted.kind),
                "nothing was changed: the API group {} has no kind {}; it has {}",
                granted.group,
                granted.kind,
                known.join(", ")
            );
        }
        if ADMINISTRATIVE_KINDS.contains(&granted.kind.as_str()) {
            output::note(format!("A team that may write a {} can make itself administrator.", granted.kind));
        }
    }
    Ok(())
}
