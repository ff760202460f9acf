//! The objects that an installation's pods create while they run. They have none of the installation's labels.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{ApiResource, PartialObjectMeta};
use kube::{Client, CustomResourceExt, Resource, ResourceExt};
use serde_json::{Value, json};
use windrose_api::SHARD_LABEL;
use windrose_api::addon::{KEEP_WORKS_FINALIZER, ManagedClusterAddOn};
use windrose_api::cluster::{CLUSTER_LEASE, CLUSTER_NAME_LABEL, ManagedCluster, REGISTRATION_LABEL};
use windrose_api::work::BUNDLE_LABEL;
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome, simplify_api_error};
use windrose_install::agent::{
    AgentInstallation, BOOTSTRAP_SECRET, CANDIDATE_SECRET, HUB_SECRET, LEADER_ELECTION_LEASES,
};

use crate::crds::LiveCrds;
use crate::untyped::{self, kind};

/// The registration service creates these ClusterRoles for all agents.
const SHARED_ROLES: [&str; 2] =
    ["open-cluster-management:managedcluster:registration", "open-cluster-management:managedcluster:work"];

/// The kind and the key of an object to delete, if it exists.
pub(crate) type Leftover = (ApiResource, Key);

pub(crate) async fn managed_cluster_crd(hub: &Client) -> Result<Option<Value>> {
    Ok(LiveCrds::read(hub, &[ManagedCluster::crd()]).await?.live.into_values().next())
}

pub(crate) fn of_hub() -> Vec<Leftover> {
    SHARED_ROLES.map(|name| (kind::<ClusterRole>(), Key::new("", name))).into()
}

/// The shards, revision Secrets, bundles, join tokens and agent identities that the services store. Once the hub's custom
/// resources are gone, they would only keep the namespaces from being deleted.
pub(crate) async fn of_services(hub: &Client, namespace: &str) -> Result<Vec<Leftover>> {
    let revisions = windrose_api::revisions_namespace(namespace);
    let mut leftovers = Vec::new();
    for (kind, namespace, label) in [
        (kind::<ConfigMap>(), namespace, SHARD_LABEL),
        (kind::<ConfigMap>(), namespace, REGISTRATION_LABEL),
        (kind::<Secret>(), namespace, REGISTRATION_LABEL),
        (kind::<Secret>(), &revisions, SHARD_LABEL),
        (kind::<Secret>(), &revisions, BUNDLE_LABEL),
        (kind::<ConfigMap>(), &revisions, BUNDLE_LABEL),
    ] {
        let found = Objects::of_resource(hub, kind.clone()).list_metadata(namespace, label).await;
        let found = found.map_err(simplify_api_error).with_context(|| format!("listing {}", kind.plural))?;
        leftovers.extend(found.iter().map(|metadata| (kind.clone(), Key::of(metadata))));
    }
    Ok(leftovers)
}

/// The agent's Secrets and Leases, in its pods' namespace. A hosted agent's bootstrap Secret stays, like everything
/// else that the user put there.
pub(crate) fn of_agent(agent: &AgentInstallation<'_>) -> Vec<Leftover> {
    let secrets =
        [HUB_SECRET, CANDIDATE_SECRET].into_iter().chain((!agent.is_hosted()).then_some(BOOTSTRAP_SECRET));
    let named = secrets
        .map(|name| (kind::<Secret>(), name))
        .chain(LEADER_ELECTION_LEASES.map(|name| (kind::<Lease>(), name)));
    named.map(|(kind, name)| (kind, Key::new(agent.namespace(), name))).collect()
}

/// What outlasts a hub's ManagedClusters: the names of their namespaces, and their Leases and CSRs.
pub(crate) async fn of_clusters(hub: &Client) -> Result<(Vec<String>, Vec<Leftover>)> {
    let namespaces = names_with_cluster_label::<Namespace>(hub).await?;
    let requests = names_with_cluster_label::<CertificateSigningRequest>(hub).await?;
    let leases =
        namespaces.iter().map(|namespace| (kind::<Lease>(), Key::new(namespace.as_str(), CLUSTER_LEASE)));
    let requests = requests.into_iter().map(|name| (kind::<CertificateSigningRequest>(), Key::new("", name)));
    let objects = leases.chain(requests).collect();
    Ok((namespaces, objects))
}

/// Takes the add-on service's finalizer off every ManagedClusterAddOn, which could not be deleted otherwise.
pub(crate) async fn remove_addon_finalizers(hub: &Client) -> Result<()> {
    let addons = Objects::of::<ManagedClusterAddOn>(hub);
    for metadata in
        addons.list_metadata("", "").await.map_err(simplify_api_error).context("listing the add-ons")?
    {
        let mut finalizers = metadata.finalizers.clone().unwrap_or_default();
        if finalizers.extract_if(.., |name| name == KEEP_WORKS_FINALIZER).count() > 0 {
            let key = Key::of(&metadata);
            let patch = json!({"metadata": {"finalizers": finalizers}});
            let outcome =
                addons.merge(&key, Preconditions::of(&metadata), patch).await.map_err(simplify_api_error);
            let outcome = outcome.with_context(|| format!("removing a finalizer from the add-on {key}"))?;
            ensure!(outcome != WriteOutcome::Stale, "the add-on {key} has changed meanwhile");
        }
    }
    Ok(())
}

pub(crate) async fn remove(client: &Client, leftovers: &[Leftover]) -> Result<()> {
    for (kind, key) in leftovers {
        let live = Objects::of_resource(client, kind.clone()).get(key).await.map_err(simplify_api_error);
        if let Some(live) = live.with_context(|| format!("reading the {} {key}", kind.kind))? {
            untyped::delete(client, kind, &live).await?;
        }
    }
    Ok(())
}

async fn names_with_cluster_label<K: Resource<DynamicType = ()>>(hub: &Client) -> Result<Vec<String>> {
    let all = Objects::of::<K>(hub)
        .list::<PartialObjectMeta>("", CLUSTER_NAME_LABEL)
        .await
        .map_err(simplify_api_error);
    Ok(all
        .with_context(|| format!("listing {}", K::plural(&())))?
        .iter()
        .map(ResourceExt::name_any)
        .collect())
}
