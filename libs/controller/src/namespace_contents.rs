//! Finds out what a namespace can contain. Deleting a namespace deletes its contents, so callers check those first.

use std::collections::BTreeMap;

use kube::Client;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};

/// The metrics API stores no objects, and its server is often down.
const METRICS_GROUP: &str = "metrics.k8s.io";

/// Each kind that stores objects in namespaces, in one of its versions, except for Events and Leases.
pub async fn namespaced_kinds(client: &Client) -> kube::Result<Vec<ApiResource>> {
    let mut lists = vec![(String::new(), "v1".to_owned(), client.list_core_api_resources("v1").await?)];
    for group in client.list_api_groups().await?.groups {
        for served in group.versions.into_iter().filter(|_| group.name != METRICS_GROUP) {
            let list = client.list_api_group_resources(&served.group_version).await?;
            lists.push((group.name.clone(), served.version, list));
        }
    }
    let mut kinds = BTreeMap::new();
    for (group, version, list) in lists {
        for resource in list.resources {
            let allows = |verb: &str| resource.verbs.iter().any(|allowed| allowed == verb);
            let is_stored = allows("list") && allows("delete") && !resource.name.contains('/');
            let is_short_lived = matches!(
                (group.as_str(), resource.kind.as_str()),
                ("" | "events.k8s.io", "Event") | ("coordination.k8s.io", "Lease")
            );
            if resource.namespaced && is_stored && !is_short_lived {
                let kind = GroupVersionKind::gvk(&group, &version, &resource.kind);
                let api_resource = ApiResource::from_gvk_with_plural(&kind, &resource.name);
                kinds.entry((group.clone(), resource.name)).or_insert(api_resource);
            }
        }
    }
    Ok(kinds.into_values().collect())
}

/// Whether the cluster itself creates this object in every namespace.
pub fn is_namespace_default(resource: &ApiResource, meta: &ObjectMeta) -> bool {
    matches!(
        (resource.group.as_str(), resource.kind.as_str(), meta.name.as_deref().unwrap_or_default()),
        ("", "ServiceAccount", "default")
            | ("", "ConfigMap", "kube-root-ca.crt" | "istio-ca-root-cert" | "openshift-service-ca.crt")
    )
}
