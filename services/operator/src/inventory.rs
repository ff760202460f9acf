//! What deleting an installation would delete, for whoever must agree to it first.
//!
//! It comes from the labels that the clean-up goes by. The status would not do: it lists only what the last
//! complete pass installed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kube::Client;
use kube::api::PartialObjectMeta;
use serde::de::IgnoredAny;
use windrose_api::operator::{ClusterManager, Klusterlet};
use windrose_controller::{Key, Objects, plain};
use windrose_install::agent::{ADDON_NAMESPACE, Agent, MANAGED_SECRET};
use windrose_install::hub::Hub;
use windrose_install::operator::Side;

use crate::crds::{self, Crds};
use crate::hub::EXTERNAL_SECRET;
use crate::kubeconfig::open_remote;
use crate::leftovers::{self, Leftover};
use crate::operator::read;
use crate::owner::{Owner, cluster_id};
use crate::target::Site;

/// Of one installation.
pub struct Inventory {
    /// On the operator's cluster.
    pub home: Holdings,
    /// If it is hosted: the address of the cluster that it serves and what it has there, if that answers.
    pub served: Option<Result<(String, Holdings)>>,
}

/// On one cluster.
#[derive(Default)]
pub struct Holdings {
    /// Their names by the plural of their kind, each with its namespace if it has one.
    pub objects: BTreeMap<String, BTreeSet<String>>,
    /// How many objects go with each CRD, by its plural.
    pub contents: BTreeMap<String, usize>,
    /// These go only as [`crate::namespaces::remove`] allows.
    pub namespaces: BTreeSet<String>,
}

impl Inventory {
    pub async fn of_hub(client: &Client, name: &str, keeps_crds: bool) -> Result<Self> {
        let manager: ClusterManager = read(client, "", name).await?.context("the ClusterManager is gone")?;
        let hub = Hub::new(name, &manager.spec);
        let secret = hub.is_hosted().then(|| Key::new(hub.namespace, EXTERNAL_SECRET));
        let target = open(client, Side::Hub, name).await?;
        Self::take(&target, secret, async |target, contents| contents.add_hub(target, hub.namespace, keeps_crds).await)
            .await
    }

    pub async fn of_agent(client: &Client, name: &str) -> Result<Self> {
        let klusterlet: Klusterlet = read(client, "", name).await?.context("the Klusterlet is gone")?;
        let agent = Agent::new(name, &klusterlet.spec);
        let secret = agent.is_hosted().then(|| Key::new(agent.namespace(), MANAGED_SECRET));
        let target = open(client, Side::Agent, name).await?;
        let add_shared = async |_: &Site, contents: &mut Holdings| {
            contents.namespaces.insert(ADDON_NAMESPACE.to_owned());
            Ok(())
        };
        let mut inventory = Self::take(&target, secret, add_shared).await?;
        if !target.is_empty() {
            inventory.home.add_existing(client, leftovers::of_agent(&agent)).await?;
        }
        Ok(inventory)
    }

    /// `complete` adds what is on the served cluster without the labels. `secret` leads to that cluster.
    async fn take(
        local: &Site,
        secret: Option<Key>,
        add_unlabelled: impl AsyncFn(&Site, &mut Holdings) -> Result<()>,
    ) -> Result<Self> {
        let of_served = async |target: &Site| {
            let mut inventory = Holdings::of(target);
            if !target.is_empty() {
                add_unlabelled(target, &mut inventory).await?;
            }
            anyhow::Ok(inventory)
        };
        let Some(secret) = secret else { return Ok(Self { home: of_served(local).await?, served: None }) };
        let served = async {
            let (target, config) =
                open_remote(&local.client, &secret.namespace, &secret.name, &local.owner).await?;
            Ok((config.cluster_url.to_string().trim_end_matches('/').to_owned(), of_served(&target).await?))
        };
        Ok(Self { home: Holdings::of(local), served: Some(served.await) })
    }
}

impl Holdings {
    fn of(target: &Site) -> Self {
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
            if live.map_err(plain)?.is_some() {
                self.add(&kind.plural, &key);
            }
        }
        Ok(())
    }

    async fn add_hub(&mut self, target: &Site, namespace: &str, keeps_crds: bool) -> Result<()> {
        if keeps_crds {
            return Ok(());
        }
        let crds = Crds::read(&target.client, &windrose_api::crds::hub()).await?;
        for (name, crd) in crds.live.iter().filter(|(_, crd)| target.owner.owns(crd)) {
            self.add("customresourcedefinitions", &Key::new("", name.as_str()));
            let resource = crds::resource(crd);
            let all =
                Objects::of_resource(&target.client, resource.clone()).list::<PartialObjectMeta>("", "").await;
            let count = all.map_err(plain).with_context(|| format!("counting {}", resource.plural))?.len();
            self.contents.extend((count > 0).then_some((resource.plural, count)));
        }
        if leftovers::clusters_crd(&target.client).await?.is_some_and(|crd| !target.owner.owns(&crd)) {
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

async fn open(client: &Client, install_kind: Side, name: &str) -> Result<Site> {
    Site::open(client, &Owner::new(install_kind, name, &cluster_id(client).await?, BTreeMap::new())).await
}
