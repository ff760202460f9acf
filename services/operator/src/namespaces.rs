//! Deleting a namespace deletes everything in it, so one is deleted only if Windrose created it and it is unused.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{ApiResource, ObjectMeta};
use kube::{Client, ResourceExt};
use serde::de::IgnoredAny;
use tokio::time::{Instant, sleep};
use windrose_api::object::{CREATED_ANNOTATION, new_namespace};
use windrose_controller::{
    Key, Objects, Preconditions, is_namespace_default, namespaced_kinds, simplify_api_error,
};

use crate::owner::MANAGED_BY;

/// Why each namespace is kept, by its name.
pub type KeepReasons = BTreeMap<String, String>;

const DISCOVERY_LAG: Duration = Duration::from_secs(20);

/// Creates a missing namespace, with an annotation that says Windrose did. An existing one is left as it is.
pub async fn create(client: &Client, name: &str) -> Result<()> {
    let created = Objects::of::<Namespace>(client).create("", &new_namespace(name)).await;
    created.map(drop).map_err(simplify_api_error).with_context(|| format!("creating the namespace {name}"))
}

/// Deletes the namespaces that Windrose created and that are unused. Returns why the others are kept.
pub async fn remove(client: &Client, names: impl IntoIterator<Item = &str>) -> Result<KeepReasons> {
    remove_found(client, &find(client, names).await?).await
}

/// Like [`remove`], for namespaces that are already read. One that has changed since is kept.
pub(crate) async fn remove_found(client: &Client, found: &[Namespace]) -> Result<KeepReasons> {
    let mut reasons = keep_reasons(client, found).await?;
    let all = Objects::of::<Namespace>(client);
    for Namespace { metadata, .. } in found {
        let key = Key::of(metadata);
        let Preconditions { uid, resource_version } = Preconditions::of(metadata);
        if let Entry::Vacant(reason) = reasons.entry(key.name.to_string()) {
            tracing::info!(%key, "deleting a namespace");
            let deleted = all.delete(&key, uid, Some(resource_version)).await.map_err(simplify_api_error);
            if !deleted.with_context(|| format!("deleting the namespace {key}"))?
                && all.get::<IgnoredAny>(&key).await?.is_some()
            {
                reason.insert("it was changed meanwhile".to_owned());
            }
        }
    }
    Ok(reasons)
}

/// The namespaces that [`remove`] would keep, and why. Deletes nothing.
pub async fn preview_kept(client: &Client, names: impl IntoIterator<Item = &str>) -> Result<KeepReasons> {
    keep_reasons(client, &find(client, names).await?).await
}

pub(crate) async fn find(client: &Client, names: impl IntoIterator<Item = &str>) -> Result<Vec<Namespace>> {
    let names: BTreeSet<_> = names.into_iter().collect();
    let all = Objects::of::<Namespace>(client).list::<Namespace>("", "").await;
    let mut all = all.map_err(simplify_api_error).context("listing namespaces")?;
    all.retain(|namespace| {
        names.contains(namespace.name_any().as_str()) && namespace.metadata.deletion_timestamp.is_none()
    });
    Ok(all)
}

async fn keep_reasons(client: &Client, namespaces: &[Namespace]) -> Result<KeepReasons> {
    let mut reasons = KeepReasons::new();
    let mut ours = BTreeSet::new();
    for namespace in namespaces {
        if namespace.annotations().get(CREATED_ANNOTATION) == namespace.metadata.name.as_ref() {
            ours.insert(namespace.name_any());
        } else {
            reasons.insert(namespace.name_any(), "Windrose did not create it".to_owned());
        }
    }
    match find_in_use_with_retry(client, &ours).await {
        Ok(occupied) => reasons.extend(occupied),
        // For example, an aggregated API is down. That must neither delete unseen objects nor block an uninstall.
        Err(kube::Error::Api(refusal)) => {
            let reason = format!("its objects cannot all be listed: {}", refusal.message);
            reasons.extend(ours.into_iter().map(|name| (name, reason.clone())));
        }
        Err(error) => return Err(error).context("listing the objects in namespaces"),
    }
    for (namespace, reason) in &reasons {
        tracing::info!(namespace, reason, "a namespace stays");
    }
    Ok(reasons)
}

/// Discovery still lists a kind for a moment after its CRD is deleted, so a 404 is retried. One that lasts is an error.
async fn find_in_use_with_retry(client: &Client, names: &BTreeSet<String>) -> kube::Result<KeepReasons> {
    let deadline = Instant::now() + DISCOVERY_LAG;
    loop {
        match find_in_use(client, names).await {
            Err(kube::Error::Api(status)) if status.code == 404 && Instant::now() < deadline => {
                sleep(Duration::from_millis(500)).await;
            }
            settled => return settled,
        }
    }
}

/// Sends one list request for each kind, whether there is one namespace or a thousand.
async fn find_in_use(client: &Client, names: &BTreeSet<String>) -> kube::Result<KeepReasons> {
    let mut reasons = KeepReasons::new();
    let Some(first) = names.first() else { return Ok(reasons) };
    let scope = if names.len() == 1 { first.as_str() } else { "" };
    for resource in namespaced_kinds(client).await? {
        let objects = Objects::of_resource(client, resource.clone());
        for meta in objects.empty_if_unserved(objects.list_metadata(scope, "").await).await? {
            let [namespace, name] =
                [&meta.namespace, &meta.name].map(|field| field.clone().unwrap_or_default());
            if names.contains(&namespace) && !is_disposable(&resource, &meta) {
                reasons.entry(namespace).or_insert_with(|| format!("it holds the {} {name}", resource.kind));
            }
        }
    }
    Ok(reasons)
}

/// Whether an object may go with its namespace: it is being deleted anyway, or Kubernetes created it, either for every
/// namespace or for one of Windrose's objects.
fn is_disposable(resource: &ApiResource, meta: &ObjectMeta) -> bool {
    let has = |(key, value): (&str, &str)| meta.labels.iter().flatten().any(|(k, v)| k == key && v == value);
    match (resource.group.as_str(), resource.kind.as_str()) {
        _ if meta.deletion_timestamp.is_some() || is_namespace_default(resource, meta) => true,
        ("", "Pod") | ("apps", "ReplicaSet") => {
            has(("app.kubernetes.io/part-of", "windrose")) && meta.owner_references.is_some()
        }
        ("", "Endpoints") | ("discovery.k8s.io", "EndpointSlice") => has(MANAGED_BY),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
    use kube::client::Body;
    use serde_json::json;

    use super::*;
    use crate::untyped::kind;

    /// Why a namespace that Windrose created is kept, when discovery lists an unserved group `times_named` times.
    async fn keep_reason(mut times_named: usize) -> Option<String> {
        let server = tower::service_fn(move |request: http::Request<Body>| {
            let version = json!({"groupVersion": "a.io/v1", "version": "v1"});
            let (code, body) = match request.uri().path() {
                "/api/v1" => (200, json!({"groupVersion": "v1", "resources": []})),
                "/apis" if times_named == 0 => (200, json!({"groups": []})),
                "/apis" => {
                    times_named -= 1;
                    (200, json!({"groups": [{"name": "a.io", "versions": [version]}]}))
                }
                _ => (404, json!("not found")),
            };
            ready(http::Response::builder().status(code).body(Body::from(body.to_string().into_bytes())))
        });
        let ours = serde_json::from_value(json!(new_namespace("ours"))).unwrap();
        keep_reasons(&Client::new(server, "default"), &[ours]).await.unwrap().remove("ours")
    }

    #[tokio::test(start_paused = true)]
    async fn a_group_that_answers_404_is_waited_out_or_keeps_the_namespace() {
        assert_eq!(keep_reason(3).await, None);
        assert!(keep_reason(usize::MAX).await.unwrap().contains("cannot all be listed"));
    }

    #[test]
    fn only_what_kubernetes_made_for_us_is_disposable() {
        let labels = json!({"app.kubernetes.io/part-of": "windrose", MANAGED_BY.0: MANAGED_BY.1});
        let owners = json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "r", "uid": "u"}]);
        for (resource, meta, disposable) in [
            (kind::<ConfigMap>(), json!({"name": "kube-root-ca.crt"}), true),
            (kind::<Secret>(), json!({"name": "default"}), false),
            (kind::<Secret>(), json!({"labels": labels}), false),
            (kind::<Pod>(), json!({"labels": labels, "ownerReferences": owners}), true),
            (kind::<Pod>(), json!({"labels": labels}), false),
            (kind::<Pod>(), json!({"ownerReferences": owners}), false),
        ] {
            let read = serde_json::from_value(meta.clone()).unwrap();
            assert_eq!(is_disposable(&resource, &read), disposable, "{} {meta}", resource.kind);
        }
    }
}
