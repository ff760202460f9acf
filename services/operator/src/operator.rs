//! The operator's own settings and surroundings.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Secret};
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use windrose_api::object::{Object, meta};
use windrose_controller::{Backoff, Key, Objects};
use windrose_install::operator::Side;
use windrose_install::{PULL_SECRET, Surroundings, TLS_PROFILE};

use crate::Options;
use crate::owner::{Owner, cluster_id};

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(5) };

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

/// The image for a spec that names none.
pub(crate) enum Image {
    Given(String),
    /// So that changing the image of the operator's Deployment upgrades everything.
    OfPod(String),
}

impl Image {
    pub(crate) fn of(options: &Options) -> Result<Self> {
        let own = || std::env::var("POD_NAME").ok().map(Self::OfPod);
        let image = options.image.clone().map(Self::Given).or_else(own);
        image.context("POD_NAME is not set, so the operator cannot find its own image; give --image")
    }

    async fn find(&self, client: &Client) -> Result<String> {
        let name = match self {
            Self::Given(image) => return Ok(image.clone()),
            Self::OfPod(name) => name,
        };
        let pod: Option<Pod> = read(client, client.default_namespace(), name).await?;
        let containers = pod.and_then(|pod| pod.spec).map(|spec| spec.containers).unwrap_or_default();
        let image = containers.into_iter().find(|container| container.name == "windrose").and_then(|container| container.image);
        image.with_context(|| format!("the pod {name} has no container named windrose; give --image"))
    }
}

impl Operator {
    /// Waits for as long as the API server is down or refuses, as one that is starting does.
    pub(crate) async fn start(client: Client, image: &Image, options: Options) -> Self {
        let mut failures = 0;
        loop {
            match tokio::try_join!(image.find(&client), cluster_id(&client)) {
                Ok((image, cluster_id)) => return Self { client, options, image, cluster_id },
                Err(error) => tracing::warn!(error = format!("{error:#}"), "cannot start yet"),
            }
            failures += 1;
            tokio::time::sleep(RETRY.after(failures)).await;
        }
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

    pub(crate) async fn surroundings(&self, propagated: &Supplies, is_hosted: bool) -> Surroundings {
        let profile = propagated.tls_profile.as_ref().and_then(|config_map| config_map.data.as_ref());
        let flag = |(key, flag)| {
            let value: String = profile?.get(key)?.split_whitespace().collect();
            (!value.is_empty()).then(|| format!("--{flag}={value}"))
        };
        let flags = [("minTLSVersion", "tls-min-version"), ("cipherSuites", "tls-cipher-suites")];
        Surroundings {
            image: self.image.clone(),
            replicas: self.replicas(is_hosted).await,
            has_pull_secret: propagated.pull_secret.is_some(),
            tls_flags: flags.into_iter().filter_map(flag).collect(),
        }
    }

    async fn replicas(&self, is_hosted: bool) -> i32 {
        let nodes = async {
            let params = ListParams::default().labels(&self.options.control_plane_node_label_selector);
            let nodes = Api::<Node>::all(self.client.clone()).list_metadata(&params.limit(2)).await;
            nodes.ok().map(|list| list.items.len())
        };
        first_replicas(self.options.deployment_replicas, is_hosted, nodes).await
    }

    /// For a ClusterManager or a Klusterlet, with those of its labels that are passed on.
    pub(crate) fn owner(&self, install_kind: Side, meta: &ObjectMeta) -> Owner {
        let labels = passed_on(meta.labels.as_ref(), &self.options);
        Owner::new(install_kind, meta.name.as_deref().unwrap_or_default(), &self.cluster_id, labels)
    }
}

impl Supplies {
    pub(crate) fn pull_secret_for(&self, namespace: &str) -> Option<Object> {
        self.pull_secret.as_ref().map(|secret| copy(secret, namespace, PULL_SECRET))
    }

    pub(crate) fn tls_profile_for(&self, namespace: &str) -> Option<Object> {
        let data = self.tls_profile.as_ref()?.data.clone();
        Some(Object::of(&ConfigMap { metadata: meta(namespace, TLS_PROFILE), data, ..ConfigMap::default() }))
    }
}

pub(crate) fn copy(source: &Secret, namespace: &str, name: &str) -> Object {
    let data = source.data.clone();
    let type_ = source.type_.clone();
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

/// Selectors go by `app` and by Open Cluster Management's labels, so those stay behind.
fn passed_on(labels: Option<&BTreeMap<String, String>>, options: &Options) -> BTreeMap<String, String> {
    let mut labels = labels.filter(|_| options.enable_sync_labels).cloned().unwrap_or_default();
    labels.retain(|key, _| key != "app" && !key.contains("open-cluster-management.io/"));
    labels
}

/// Of a new Deployment. `nodes` counts those that run the control plane, if it can.
async fn first_replicas(given: u16, is_hosted: bool, nodes: impl Future<Output = Option<usize>>) -> i32 {
    match given {
        0 if is_hosted || nodes.await.is_some_and(|count| count <= 1) => 1,
        0 => 3,
        given => given.into(),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use tokio::time::Instant;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        rate: windrose_controller::RateOptions,
    }

    #[tokio::test(start_paused = true)]
    async fn by_default_100_requests_pass_at_once_and_then_50_a_second() {
        let limit = Flags::parse_from(["operator"]).rate.limit_or_default();
        let start = Instant::now();
        for (requests, seconds) in [(100, 0), (50, 1)] {
            for _ in 0..requests {
                limit.admit().await;
            }
            assert_eq!(start.elapsed(), Duration::from_secs(seconds));
        }
    }

    #[tokio::test]
    async fn a_deployment_starts_with_three_replicas_unless_the_cluster_is_known_to_be_small() {
        for (given, is_hosted, nodes, replicas) in [
            (2, true, Some(1), 2),
            (0, true, Some(2), 1),
            (0, false, Some(1), 1),
            (0, false, Some(2), 3),
            (0, false, None, 3),
        ] {
            assert_eq!(
                first_replicas(given, is_hosted, async { nodes }).await,
                replicas,
                "{given} {nodes:?}"
            );
        }
    }

    #[test]
    fn labels_are_passed_on_only_when_asked_and_never_those_that_select() {
        let keys = ["app", "open-cluster-management.io/a", "operator.open-cluster-management.io/a", "team"];
        let labels = keys.map(|key| (key.to_owned(), "value".to_owned())).into();
        for (args, passed) in
            [(&["operator"][..], &[][..]), (&["operator", "--enable-sync-labels"], &["team"])]
        {
            let options = Flags::parse_from(args).options;
            assert_eq!(passed_on(Some(&labels), &options).keys().collect::<Vec<_>>(), passed);
        }
    }
}
