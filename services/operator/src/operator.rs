//! The operator's own settings, and what it reads from its own cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, Secret};
use kube::api::{ListParams, ObjectMeta};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use windrose_api::object::{Object, meta};
use windrose_controller::{Backoff, ErrorExt, Key, Objects};
use windrose_grpc_server::tls::TlsProfile;
use windrose_install::operator::InstallKind;
use windrose_install::{OperatorEnvironment, PULL_SECRET, TLS_PROFILE};

use crate::Options;
use crate::owner::{Owner, cluster_id};

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(5) };

/// What every reconcile shares.
pub(crate) struct Operator {
    /// The client for the cluster that the operator runs on.
    pub client: Client,
    pub options: Options,
    image: String,
    cluster_id: String,
}

/// The objects in the operator's namespace that it propagates to what it installs.
pub(crate) struct PropagatedConfig {
    pull_secret: Option<Secret>,
    tls_profile: Option<ConfigMap>,
}

/// The image for a spec that names none.
pub(crate) enum DefaultImage {
    Given(String),
    /// The image of the operator's own pod, which has this name. Changing the operator's image then upgrades
    /// everything.
    OfPod(String),
}

impl DefaultImage {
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
        let image = containers
            .into_iter()
            .find(|container| container.name == "windrose")
            .and_then(|container| container.image);
        image.with_context(|| format!("the pod {name} has no container named windrose; give --image"))
    }
}

impl Operator {
    /// Retries for as long as the API server is down or refuses requests, as it does while starting.
    pub(crate) async fn start(client: Client, image: &DefaultImage, options: Options) -> Self {
        let mut failures = 0;
        loop {
            match tokio::try_join!(image.find(&client), cluster_id(&client)) {
                Ok((image, cluster_id)) => return Self { client, options, image, cluster_id },
                Err(error) => tracing::warn!(error = error.one_line(), "cannot start yet"),
            }
            failures += 1;
            tokio::time::sleep(RETRY.after(failures)).await;
        }
    }

    pub(crate) fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) async fn propagated_config(&self) -> Result<PropagatedConfig> {
        Ok(PropagatedConfig {
            pull_secret: read(&self.client, self.namespace(), &self.options.image_pull_secret_name).await?,
            tls_profile: read(&self.client, self.namespace(), TLS_PROFILE).await?,
        })
    }

    pub(crate) async fn environment(
        &self,
        propagated: &PropagatedConfig,
        is_hosted: bool,
    ) -> Result<OperatorEnvironment> {
        let profile = propagated.tls_profile.as_ref().and_then(|config_map| config_map.data.as_ref());
        Ok(OperatorEnvironment {
            image: self.image.clone(),
            replicas: self.replicas(is_hosted).await,
            has_pull_secret: propagated.pull_secret.is_some(),
            tls_flags: (profile.map(tls_flags).transpose())
                .with_context(|| format!("the ConfigMap {}/{TLS_PROFILE}", self.namespace()))?
                .unwrap_or_default(),
        })
    }

    async fn replicas(&self, is_hosted: bool) -> i32 {
        let nodes = async {
            let params = ListParams::default().labels(&self.options.control_plane_node_label_selector);
            let nodes = Api::<Node>::all(self.client.clone()).list_metadata(&params.limit(2)).await;
            nodes.ok().map(|list| list.items.len())
        };
        initial_replicas(self.options.deployment_replicas, is_hosted, nodes).await
    }

    /// The [`Owner`] for a ClusterManager or a Klusterlet, with the labels that are propagated from it.
    pub(crate) fn owner(&self, install_kind: InstallKind, meta: &ObjectMeta) -> Owner {
        let labels = propagated_labels(meta.labels.as_ref(), &self.options);
        Owner::new(install_kind, meta.name.as_deref().unwrap_or_default(), &self.cluster_id, labels)
    }
}

impl PropagatedConfig {
    pub(crate) fn pull_secret_for(&self, namespace: &str) -> Option<Object> {
        self.pull_secret.as_ref().map(|secret| copy_secret(secret, namespace, PULL_SECRET))
    }

    pub(crate) fn tls_profile_for(&self, namespace: &str) -> Option<Object> {
        let data = self.tls_profile.as_ref()?.data.clone();
        Some(Object::of(&ConfigMap { metadata: meta(namespace, TLS_PROFILE), data, ..ConfigMap::default() }))
    }
}

pub(crate) fn copy_secret(source: &Secret, namespace: &str, name: &str) -> Object {
    let data = source.data.clone();
    let type_ = source.type_.clone();
    Object::of(&Secret { metadata: meta(namespace, name), data, type_, ..Secret::default() })
}

/// The flags for a TLS profile's data. They are checked here, since every pod that got a wrong one would fail to start.
fn tls_flags(data: &BTreeMap<String, String>) -> Result<Vec<String>> {
    let setting = |key: &str| {
        Some(data.get(key)?.split_whitespace().collect::<String>()).filter(|value| !value.is_empty())
    };
    let profile = TlsProfile {
        min_version: setting("minTLSVersion"),
        max_version: None,
        cipher_suites: setting("cipherSuites"),
    };
    profile.check()?;
    let flags = [("tls-min-version", profile.min_version), ("tls-cipher-suites", profile.cipher_suites)];
    Ok(flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))).collect())
}

/// Says that a cluster is too old, before a later stage fails for want of some API.
pub(crate) async fn check_kubernetes(client: &Client, side: InstallKind) -> Result<()> {
    let version = client.apiserver_version().await.context("reading the cluster's version")?;
    side.check_kubernetes(&version).map_err(anyhow::Error::msg)
}

/// A live read, whose error names the object.
pub(crate) async fn read<K>(client: &Client, namespace: &str, name: &str) -> Result<Option<K>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    let key = Key::new(namespace, name);
    Objects::of::<K>(client).get(&key).await.with_context(|| format!("reading the {} {key}", K::kind(&())))
}

/// Selectors use `app` and Open Cluster Management's labels, so those are never propagated.
fn propagated_labels(
    labels: Option<&BTreeMap<String, String>>,
    options: &Options,
) -> BTreeMap<String, String> {
    let mut labels = labels.filter(|_| options.enable_sync_labels).cloned().unwrap_or_default();
    labels.retain(|key, _| key != "app" && !key.contains("open-cluster-management.io/"));
    labels
}

/// The replicas of a new Deployment. `nodes` yields the number of control-plane nodes, if they can be listed.
async fn initial_replicas(given: u16, is_hosted: bool, nodes: impl Future<Output = Option<usize>>) -> i32 {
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
        rate: windrose_controller::RateLimitOptions,
    }

    #[tokio::test(start_paused = true)]
    async fn by_default_100_requests_pass_at_once_and_then_50_a_second() {
        let limit = Flags::parse_from(["operator"]).rate.limit_or_default();
        let start = Instant::now();
        for (requests, seconds) in [(100, 0), (50, 1)] {
            for _ in 0..requests {
                limit.acquire().await;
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
                initial_replicas(given, is_hosted, async { nodes }).await,
                replicas,
                "{given} {nodes:?}"
            );
        }
    }

    #[test]
    fn a_tls_profile_that_no_pod_could_start_with_is_refused() {
        let flags = |key: &str, value: &str| tls_flags(&[(key.to_owned(), value.to_owned())].into());
        assert_eq!(flags("minTLSVersion", " VersionTLS13\n").unwrap(), ["--tls-min-version=VersionTLS13"]);
        assert!(flags("minTLSVersion", "1.3").is_err());
        assert!(flags("cipherSuites", "AES128").is_err());
    }

    #[test]
    fn labels_are_passed_on_only_when_asked_and_never_those_that_select() {
        let keys = ["app", "open-cluster-management.io/a", "operator.open-cluster-management.io/a", "team"];
        let labels = keys.map(|key| (key.to_owned(), "value".to_owned())).into();
        for (args, passed) in
            [(&["operator"][..], &[][..]), (&["operator", "--enable-sync-labels"], &["team"])]
        {
            let options = Flags::parse_from(args).options;
            assert_eq!(propagated_labels(Some(&labels), &options).keys().collect::<Vec<_>>(), passed);
        }
    }
}
