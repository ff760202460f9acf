//! The cluster that a kubeconfig names, and waiting for its operator.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::{Client, Resource};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windrose_api::object::Object;
use windrose_api::operator::Tracing;
use windrose_controller::{ErrorExt, Key, Objects, connect_with, load_config, simplify_api_error};
use windrose_install::operator::{IMAGE, InstallKind};
use windrose_operator::namespaces;

use crate::output;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const FIELD_MANAGER: &str = "windrose-install";
const CONTAINER: &str = "/spec/template/spec/containers/0";
const OTLP_VARIABLE: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const SKIP_REMOVE_CRDS: &str = "--skip-remove-crds";

/// The flags that choose an [`InstallTarget`].
#[derive(Debug, clap::Args)]
pub(crate) struct TargetOptions {
    /// The cluster's kubeconfig. Without it: kubectl's default
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// How long to wait. The operator carries on after that
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

/// The cluster that `install`, `join`, `migrate` or `uninstall` acts on, through its own Kubernetes API.
pub(crate) struct InstallTarget {
    pub client: Client,
    pub server: String,
    /// The CAs in the kubeconfig, as DER.
    pub trusted: Vec<Vec<u8>>,
    version: Info,
    timeout: Duration,
}

impl TargetOptions {
    pub(crate) async fn connect(&self) -> Result<InstallTarget> {
        let config = load_config(self.kubeconfig.as_deref()).await?;
        let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
        let trusted = config.root_cert.clone().unwrap_or_default();
        let client = connect_with(config, None)?;
        let version = client
            .apiserver_version()
            .await
            .map_err(simplify_api_error)
            .with_context(|| format!("cannot reach {server}"))?;
        Ok(InstallTarget { client, server, trusted, version, timeout: self.timeout })
    }
}

impl InstallTarget {
    pub(crate) async fn apply(&self, object: &Object) -> Result<()> {
        if object.resource.kind == "Namespace" {
            namespaces::create(&self.client, object.name()).await?;
        }
        let objects = Objects::of_resource(&self.client, object.resource.clone());
        let applied =
            objects.apply(&Key::new(object.namespace(), object.name()), FIELD_MANAGER, &object.body).await;
        applied.map_err(simplify_api_error).with_context(|| format!("applying the {object}"))?;
        output::line(format!("{object} applied"))
    }

    pub(crate) async fn get<K>(&self, namespace: &str, name: &str) -> Result<Option<K>>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        Objects::of::<K>(&self.client).get(&Key::new(namespace, name)).await.map_err(simplify_api_error)
    }

    pub(crate) fn check_version(&self, side: InstallKind) -> Result<()> {
        side.check_kubernetes(&self.version).map_err(|why| anyhow!("nothing was changed: {why}"))
    }

    /// Open Cluster Management's operator acts on the same resources, and cleans up by its own rules.
    pub(crate) async fn check_no_other_operator(&self, side: InstallKind) -> Result<()> {
        let (namespace, name) = side.ocm_operator();
        let other = self.get::<Deployment>(namespace, name).await?;
        ensure!(
            other.and_then(|deployment| deployment.spec?.replicas).unwrap_or_default() == 0,
            "nothing was changed: Open Cluster Management's operator runs here; take over from it with \
             `windrose migrate`, or scale the Deployment {namespace}/{name} to 0 first"
        );
        Ok(())
    }

    /// Applies an operator, and returns its image once it runs.
    pub(crate) async fn start_operator(
        &self,
        side: InstallKind,
        image: Option<&str>,
        otlp_endpoint: Option<&str>,
    ) -> Result<String> {
        let name = side.operator_name();
        let (objects, image) = self.operator(side, image, otlp_endpoint, false).await?;
        for object in &objects {
            self.apply(object).await?;
        }
        self.wait(async || {
            let deployment: Deployment = self.get(&name, &name).await?.context("the operator was deleted")?;
            let status = deployment.status.unwrap_or_default();
            let runs = status.observed_generation >= deployment.metadata.generation
                && [status.replicas, status.updated_replicas, status.available_replicas] == [Some(1); 3];
            Ok((!runs).then(|| {
                format!("Waiting for the operator's pod in the namespace {name}, from the image {image}")
            }))
        })
        .await?;
        Ok(image)
    }

    /// An operator's objects and its image. An existing operator keeps its `--skip-remove-crds`, and keeps its image
    /// and OTLP endpoint unless others are given.
    pub(crate) async fn operator(
        &self,
        side: InstallKind,
        image: Option<&str>,
        otlp_endpoint: Option<&str>,
        must_keep_crds: bool,
    ) -> Result<(Vec<Object>, String)> {
        let live = json!(self.get::<Deployment>(&side.operator_name(), &side.operator_name()).await?);
        let image = image.or_else(|| live.pointer(CONTAINER)?["image"].as_str()).unwrap_or(IMAGE);
        let mut objects = side.objects(image, tracing(otlp_endpoint, tracing_of(&live)));
        if must_keep_crds || keeps_crds(&live) {
            let containers = objects.iter_mut().filter_map(|object| object.body.pointer_mut(CONTAINER));
            containers
                .filter_map(|container| container["args"].as_array_mut())
                .for_each(|args| args.push(SKIP_REMOVE_CRDS.into()));
        }
        Ok((objects, image.to_owned()))
    }

    /// Polls `pending` until it returns `None`, and prints its message whenever that changes. An error counts as
    /// pending too, since the API server may be back soon.
    pub(crate) async fn wait(&self, pending: impl AsyncFn() -> Result<Option<String>>) -> Result<()> {
        let started = Instant::now();
        let mut shown = String::new();
        while let Some(state) = pending().await.unwrap_or_else(|error| Some(error.one_line())) {
            if started.elapsed() >= self.timeout {
                bail!("gave up after {}: {state}", humantime::format_duration(self.timeout));
            }
            if state != shown {
                output::line(&state)?;
                shown = state;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

/// A flag that is left out keeps the stored value, and an empty one unsets it.
pub(crate) fn flag_or_stored(flag: Option<&str>, stored: Option<String>) -> Option<String> {
    flag.map(String::from).or(stored).filter(|value| !value.is_empty())
}

/// Parses `--otlp-endpoint`.
pub(crate) fn parse_otlp_endpoint(text: &str) -> Result<String, String> {
    if !text.is_empty() {
        windrose_telemetry::check_otlp_endpoint(text)?;
    }
    Ok(text.to_owned())
}

/// [`flag_or_stored`] for `--otlp-endpoint`.
pub(crate) fn tracing(flag: Option<&str>, stored: Option<Tracing>) -> Option<Tracing> {
    flag_or_stored(flag, stored.map(|tracing| tracing.endpoint)).map(|endpoint| Tracing { endpoint })
}

fn tracing_of(deployment: &Value) -> Option<Tracing> {
    let variables = deployment.pointer(CONTAINER)?["env"].as_array()?;
    let variable = variables.iter().find(|variable| variable["name"] == OTLP_VARIABLE)?;
    Some(Tracing { endpoint: variable["value"].as_str()?.to_owned() })
}

/// Whether an operator's Deployment has the flag that keeps a hub's CRDs.
pub(crate) fn keeps_crds(operator: &Value) -> bool {
    args(operator).any(|arg| matches!(arg.strip_prefix(SKIP_REMOVE_CRDS), Some("" | "=true")))
}

/// The arguments of a Deployment's first container.
pub(crate) fn args(deployment: &Value) -> impl Iterator<Item = &str> {
    deployment
        .pointer(CONTAINER)
        .and_then(|container| container["args"].as_array())
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
}
