//! Lists what deleting an installation would delete, so that the user can confirm it first.
//!
//! The list comes from the same labels that the clean-up uses. The status would not do: it lists only what the last
//! complete reconcile installed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kube::Client;
use kube::api::PartialObjectMeta;
use serde::de::IgnoredAny;
use windrose_api::operator::{ClusterManager, Klusterlet};
use windrose_controller::{Key, Objects, simplify_api_error};
use windrose_install::agent::{ADDON_NAMESPACE, AgentInstallation, MANAGED_SECRET};
use windrose_install::hub::HubInstallation;
use windrose_install::operator::InstallKind;

use crate::crds::{self, LiveCrds};
use crate::hub::EXTERNAL_SECRET;
use crate::kubeconfig::connect_remote;
use crate::leftovers::{self, Leftover};
use crate::operator::read;
use crate::owner::{Owner, cluster_id};
use crate::target::InstallTarget;

/// The objects of one installation, by the cluster that they are on.
pub struct InstallationInventory {
    /// The objects on the operator's own cluster.
    pub local: ClusterInventory,
    /// For a hosted installation: the URL of the cluster that it serves and the objects there, or the error from
    /// reading them.
    pub remote: Option<Result<(String, ClusterInventory)>>,
}

/// An installation's objects on one cluster.
#[derive(Default)]
pub struct ClusterInventory {
    /// The objects' names, each with its namespace if it has one, by the plural of their kind.
    pub objects: BTreeMap<String, BTreeSet<String>>,
    /// How many custom resources are deleted with each CRD, by its plural.
    pub custom_resource_counts: BTreeMap<String, usize>,
    /// These namespaces are deleted only if [`crate::namespaces::remove`] allows it.
    pub namespaces: BTreeSet<String>,
}

impl InstallationInventory {
    pub async fn of_hub(client: &Client, name: &str, keeps_crds: bool) -> Result<Self> {
        let manager: ClusterManager = read(client, "", name).await?.context("the ClusterManager is gone")?;
        let hub = HubInstallation::new(name, &manager.spec);
        let secret = hub.is_hosted().then(|| Key::new(hub.namespace, EXTERNAL_SECRET));
        let target = load_local(client, InstallKind::Hub, name).await?;
        Self::collect(&target, secret, async |target, contents| {
            contents.add_hub(target, hub.namespace, keeps_crds).await
        })
        .await
    }

    pub async fn of_agent(client: &Client, name: &str) -> Result<Self> {
        let klusterlet: Klusterlet = read(client, "", name).await?.context("the Klusterlet is gone")?;
        let agent = AgentInstallation::new(name, &klusterlet.spec);
        let secret = agent.is_hosted().then(|| Key::new(agent.namespace(), MANAGED_SECRET));
        let target = load_local(client, InstallKind::Agent, name).await?;
        let add_shared = async |_: &InstallTarget, contents: &mut ClusterInventory| {
            contents.namespaces.insert(ADDON_NAMESPACE.to_owned());
            Ok(())
        };
        let mut inventory = Self::collect(&target, secret, add_shared).await?;
        if !target.is_empty() {
            inventory.local.add_existing(client, leftovers::of_agent(&agent)).await?;
        }
        Ok(inventory)
    }

    /// `add_unlabelled` adds the objects on the served cluster that have no owner labels. `secret` holds the kubeconfig
    /// for that cluster, if the installation is hosted.
    async fn collect(
        local: &InstallTarget,
        secret: Option<Key>,
        add_unlabelled: impl AsyncFn(&InstallTarget, &mut ClusterInventory) -> Result<()>,
    ) -> Result<Self> {
        let of_served = async |target: &InstallTarget| {
            let mut inventory = ClusterInventory::of(target);
            if !target.is_empty() {
                add_unlabelled(target, &mut inventory).await?;
            }
            anyhow::Ok(inventory)
        };
        let Some(secret) = secret else { return Ok(Self { local: of_served(local).await?, remote: None }) };
        let served = async {
            let (target, config) =
                connect_remote(&local.client, &secret.namespace, &secret.name, &local.owner).await?;
            Ok((config.cluster_url.to_string().trim_end_matches('/').to_owned(), of_served(&target).await?))
        };
        Ok(Self { local: ClusterInventory::of(local), remote: Some(served.await) })
    }
}

impl ClusterInventory {
    fn of(target: &InstallTarget) -> Self {
        let mut inventory = Self::default();
        for id in target.ids() {
            if id.resource == "namespaces" {
                inventory.namespaces.insert(id.name);
            } else {
                inventory.add(&id.resource, &Key::new(id.namespace, id.name));
            }
        }
        inventory
    }

    fn add(&mut self, plural: &str, key: &Key) {
        self.objects.entry(plural.to_owned()).or_default().insert(key.to_string());
    }

    async fn add_existing(&mut self, client: &Client, leftovers: Vec<Leftover>) -> Result<()> {
        for (kind, key) in leftovers {
            let live = Objects::of_resource(client, kind.clone()).get::<IgnoredAny>(&key).await;
            if live.map_err(simplify_api_error)?.is_some() {
                self.add(&kind.plural, &key);
            }
        }
        Ok(())
    }

    async fn add_hub(&mut self, target: &InstallTarget, namespace: &str, keeps_crds: bool) -> Result<()> {
        if keeps_crds {
            return Ok(());
        }
        let crds = LiveCrds::read(&target.client, &windrose_api::crds::hub()).await?;
        for (name, crd) in crds.live.iter().filter(|(_, crd)| target.owner.owns(crd)) {
            self.add("customresourcedefinitions", &Key::new("", name.as_str()));
            let resource = crds::storage_resource(crd);
            let all = Objects::of_resource(&target.client, resource.clone())
                .list::<PartialObjectMeta>("", "")
                .await;
            let count = all
                .map_err(simplify_api_error)
                .with_context(|| format!("counting {}", resource.plural))?
                .len();
            self.custom_resource_counts.extend((count > 0).then_some((resource.plural, count)));
        }
        if leftovers::managed_cluster_crd(&target.client).await?.is_some_and(|crd| !target.owner.owns(&crd)) {
            return Ok(());
        }
        self.add_existing(&target.client, leftovers::of_hub()).await?;
        let (namespaces, mut leftovers) = leftovers::of_clusters(&target.client).await?;
        leftovers.extend(leftovers::of_services(&target.client, namespace).await?);
        self.namespaces.extend(namespaces);
        leftovers.iter().for_each(|(kind, key)| self.add(&kind.plural, key));
        Ok(())
    }
}

async fn load_local(client: &Client, install_kind: InstallKind, name: &str) -> Result<InstallTarget> {
    InstallTarget::load(client, &Owner::new(install_kind, name, &cluster_id(client).await?, BTreeMap::new()))
        .await
}
