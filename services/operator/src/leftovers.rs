//! What an installation's pods make while they run. It has none of the installation's labels.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{ApiResource, PartialObjectMeta};
use kube::{Client, CustomResourceExt, Resource, ResourceExt};
use serde_json::{Value, json};
use windrose_api::PAGE_LABEL;
use windrose_api::addon::{KEEP_WORKS_FINALIZER, ManagedClusterAddOn};
use windrose_api::cluster::{CLUSTER_LEASE, CLUSTER_NAME_LABEL, ManagedCluster, REGISTRATION_LABEL};
use windrose_controller::{Guard, Key, Objects, Outcome, plain};
use windrose_install::agent::{Agent, BOOTSTRAP_SECRET, HUB_SECRET, LEASES};

use crate::crds::Crds;
use crate::untyped::{self, kind};

/// The registration service makes these for all agents.
const SHARED_ROLES: [&str; 2] =
    ["open-cluster-management:managedcluster:registration", "open-cluster-management:managedcluster:work"];

/// An object that may exist.
pub(crate) type Leftover = (ApiResource, Key);

pub(crate) async fn clusters_crd(hub: &Client) -> Result<Option<Value>> {
    Ok(Crds::read(hub, &[ManagedCluster::crd()]).await?.live.into_values().next())
}

pub(crate) fn of_hub() -> Vec<Leftover> {
    SHARED_ROLES.map(|name| (kind::<ClusterRole>(), Key::new("", name))).into()
}

/// What the services store beside the hub's resources. Once those are gone, it would only keep the namespaces.
pub(crate) async fn of_services(hub: &Client, namespace: &str) -> Result<Vec<Leftover>> {
    let revisions = windrose_api::revisions_namespace(namespace);
    let mut leftovers = Vec::new();
    for (kind, namespace, label) in [
        (kind::<ConfigMap>(), namespace, PAGE_LABEL),
        (kind::<ConfigMap>(), namespace, REGISTRATION_LABEL),
        (kind::<Secret>(), namespace, REGISTRATION_LABEL),
        (kind::<Secret>(), &revisions, PAGE_LABEL),
    ] {
        let found = Objects::of_resource(hub, kind.clone()).list_metadata(namespace, label).await;
        let found = found.map_err(plain).with_context(|| format!("listing {}", kind.plural))?;
        leftovers.extend(found.iter().map(|metadata| (kind.clone(), Key::of(metadata))));
    }
    Ok(leftovers)
}

/// Where the pods ran. A hosted agent's invitation is the user's, like all that they put there.
pub(crate) fn of_agent(agent: &Agent<'_>) -> Vec<Leftover> {
    let secrets = [HUB_SECRET].into_iter().chain((!agent.is_hosted()).then_some(BOOTSTRAP_SECRET));
    let named =
        secrets.map(|name| (kind::<Secret>(), name)).chain(LEASES.map(|name| (kind::<Lease>(), name)));
    named.map(|(kind, name)| (kind, Key::new(agent.namespace(), name))).collect()
}

/// What outlasts a hub's clusters: their namespaces, and apart from those their Leases and requests.
pub(crate) async fn of_clusters(hub: &Client) -> Result<(Vec<String>, Vec<Leftover>)> {
    let namespaces = named_for_clusters::<Namespace>(hub).await?;
    let requests = named_for_clusters::<CertificateSigningRequest>(hub).await?;
    let leases = namespaces.iter().map(|namespace| (kind::<Lease>(), Key::new(namespace.as_str(), CLUSTER_LEASE)));
    let requests = requests.into_iter().map(|name| (kind::<CertificateSigningRequest>(), Key::new("", name)));
    let objects = leases.chain(requests).collect();
    Ok((namespaces, objects))
}

/// Takes the add-on service's finalizer off every ManagedClusterAddOn, which could not be deleted otherwise.
pub(crate) async fn remove_addon_finalizers(hub: &Client) -> Result<()> {
    let addons = Objects::of::<ManagedClusterAddOn>(hub);
    for metadata in addons.list_metadata("", "").await.map_err(plain).context("listing the add-ons")? {
        let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
        if finalizers.extract_if(.., |name| name == KEEP_WORKS_FINALIZER).count() > 0 {
            let key = Key::of(&metadata);
            let patch = json!({"metadata": {"finalizers": finalizers}});
            let outcome = addons.merge(&key, Guard::of(&metadata), patch).await.map_err(plain);
            let outcome = outcome.with_context(|| format!("removing a finalizer from the add-on {key}"))?;
            ensure!(outcome != Outcome::Stale, "the add-on {key} has changed meanwhile");
        }
    }
    Ok(())
}

pub(crate) async fn remove(client: &Client, leftovers: &[Leftover]) -> Result<()> {
    for (kind, key) in leftovers {
        let live = Objects::of_resource(client, kind.clone()).get(key).await.map_err(plain);
        if let Some(live) = live.with_context(|| format!("reading the {} {key}", kind.kind))? {
            untyped::delete(client, kind, &live).await?;
        }
    }
    Ok(())
}

async fn named_for_clusters<K: Resource<DynamicType = ()>>(hub: &Client) -> Result<Vec<String>> {
    let all = Objects::of::<K>(hub).list::<PartialObjectMeta>("", CLUSTER_NAME_LABEL).await.map_err(plain);
    Ok(all
        .with_context(|| format!("listing {}", K::plural(&())))?
        .iter()
        .map(ResourceExt::name_any)
        .collect())
}
