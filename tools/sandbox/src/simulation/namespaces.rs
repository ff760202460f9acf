//! Lets a deleted namespace go although an APIService is unavailable.
//!
//! Kubernetes keeps such a namespace, since that API may hold objects in it. An API whose pods are simulated
//! has never answered, and holds none.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Namespace;
use kube::api::{DynamicObject, ListParams, PostParams};
use kube::discovery::{Scope, verbs};
use kube::runtime::controller::Action;
use kube::{Api, Client, Discovery, ResourceExt};

use super::RETRY_INTERVAL;

pub(super) async fn finalize(namespace: Arc<Namespace>, client: Arc<Client>) -> kube::Result<Action> {
    let conditions = namespace.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let obstacles = conditions.filter(|condition| condition.status == "True");
    if !obstacles.map(|condition| condition.type_.as_str()).eq(["NamespaceDeletionDiscoveryFailure"]) {
        return Ok(Action::await_change());
    }
    // The conditions can be older than the last deletion of content.
    if !is_empty(&namespace.name_any(), &client).await? {
        return Ok(Action::requeue(RETRY_INTERVAL));
    }
    let finalized = Namespace { spec: None, ..Namespace::clone(&namespace) };
    Api::<Namespace>::all(Client::clone(&client))
        .replace_subresource("finalize", &namespace.name_any(), &PostParams::default(), &finalized)
        .await?;
    Ok(Action::await_change())
}

async fn is_empty(namespace: &str, client: &Client) -> kube::Result<bool> {
    let discovery = Discovery::new(client.clone()).run_aggregated().await?;
    for (resource, capabilities) in discovery.groups().flat_map(|group| group.resources_by_stability()) {
        if capabilities.scope == Scope::Namespaced && capabilities.supports_operation(verbs::LIST) {
            let objects = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
            if !objects.list_metadata(&ListParams::default().limit(1)).await?.items.is_empty() {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
