//! The operator's own settings and surroundings.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Secret};
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client, Config, Resource};
use serde::de::DeserializeOwned;
use windrose_controller::{Key, Objects, RateLimit, connect_with};
use windrose_install::object::{Object, meta};
use windrose_install::operator::Side;
use windrose_install::{PULL_SECRET, Surroundings, TLS_PROFILE};

use crate::Options;
use crate::owner::{Owner, cluster_id};

pub(crate) struct Operator {
    /// For the cluster that it runs on.
    pub client: Client,
    pub options: Options,
    image: String,
    cluster_id: String,
}

/// What lies in the operator's namespace for it to pass on.
pub(crate) struct Supplies {
    pull_secret: Option<Secret>,
    tls_profile: Option<ConfigMap>,
}

impl Operator {
    pub(crate) async fn new(config: &Config, limit: RateLimit, options: Options) -> Result<Self> {
        let client = connect_with(config.clone(), Some(limit))?;
        let image = match options.image.clone() {
            Some(image) => image,
            None => own_image(&client).await.context("finding the operator's own image; give --image")?,
        };
        Ok(Self { cluster_id: cluster_id(&client).await?, client, options, image })
    }

    pub(crate) fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) async fn supplies(&self) -> Result<Supplies> {
        Ok(Supplies {
            pull_secret: read(&self.client, self.namespace(), &self.options.image_pull_secret_name).await?,
            tls_profile: read(&self.client, self.namespace(), TLS_PROFILE).await?,
        })
    }

    pub(crate) async fn surroundings(&self, supplies: &Supplies, is_hosted: bool) -> Surroundings {
        let profile = supplies.tls_profile.as_ref().and_then(|it| it.data.as_ref());
        let flag = |(key, flag)| {
            let value: String = profile?.get(key)?.split_whitespace().collect();
            (!value.is_empty()).then(|| format!("--{flag}={value}"))
        };
        let flags = [("minTLSVersion", "tls-min-version"), ("cipherSuites", "tls-cipher-suites")];
        Surroundings {
            image: self.image.clone(),
            replicas: self.replicas(is_hosted).await,
            has_pull_secret: supplies.pull_secret.is_some(),
            tls_flags: flags.into_iter().filter_map(flag).collect(),
        }
    }

    async fn replicas(&self, is_hosted: bool) -> i32 {
        match self.options.deployment_replicas {
            0 if is_hosted => 1,
            0 => {
                let params = ListParams::default().labels(&self.options.control_plane_node_label_selector);
                let nodes = Api::<Node>::all(self.client.clone()).list_metadata(&params.limit(2)).await;
                if nodes.is_ok_and(|it| it.items.len() <= 1) { 1 } else { 3 }
            }
            given => given.into(),
        }
    }

    /// For a ClusterManager or a Klusterlet, with those of its labels that are passed on.
    pub(crate) fn owner(&self, side: Side, meta: &ObjectMeta) -> Owner {
        let mut labels = meta.labels.clone().filter(|_| self.options.enable_sync_labels).unwrap_or_default();
        labels.retain(|key, _| key != "app" && !key.contains("open-cluster-management.io/"));
        Owner::new(side, meta.name.as_deref().unwrap_or_default(), &self.cluster_id, labels)
    }
}

impl Supplies {
    pub(crate) fn pull_secret_for(&self, namespace: &str) -> Option<Object> {
        self.pull_secret.as_ref().map(|it| copy(it, namespace, PULL_SECRET))
    }

    pub(crate) fn tls_profile_for(&self, namespace: &str) -> Option<Object> {
        let data = self.tls_profile.as_ref()?.data.clone();
        Some(Object::of(&ConfigMap { metadata: meta(namespace, TLS_PROFILE), data, ..ConfigMap::default() }))
    }
}

pub(crate) fn copy(source: &Secret, namespace: &str, name: &str) -> Object {
    let (data, type_) = (source.data.clone(), source.type_.clone());
    Object::of(&Secret { metadata: meta(namespace, name), data, type_, ..Secret::default() })
}

/// A live read, whose error names the object.
pub(crate) async fn read<K>(client: &Client, namespace: &str, name: &str) -> Result<Option<K>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let key = Key::new(namespace, name);
    Objects::of::<K>(client).get(&key).await.with_context(|| format!("reading the {} {key}", K::kind(&())))
}

/// Read from the pod, so that changing the image of the operator's Deployment upgrades everything.
async fn own_image(client: &Client) -> Result<String> {
    let name = std::env::var("POD_NAME").context("POD_NAME is not set")?;
    let pod: Option<Pod> = read(client, client.default_namespace(), &name).await?;
    let containers = pod.and_then(|it| it.spec).map(|it| it.containers).unwrap_or_default();
    let own = containers.into_iter().find(|it| it.name == "windrose");
    own.and_then(|it| it.image).context("the pod has no container named windrose")
}
