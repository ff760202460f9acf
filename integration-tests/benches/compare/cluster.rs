//! A fresh control plane, from which the benchmark reads its times and its counts of requests.

use std::collections::HashSet;
use std::pin::pin;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, future, stream};
use http::{Method, Request};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, TypeMeta};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use windrose_sandbox::{ControlPlane, Controllers, Credentials, ProcessGroup, Usage};

use crate::rest::Rest;

const TIMEOUT: Duration = Duration::from_secs(15 * 60);
const QUIET: Duration = Duration::from_secs(3);
/// How many requests the benchmark has in flight.
const WRITERS: usize = 32;
/// Only the product has a ServiceAccount. The benchmark is the administrator, and no controller runs.
const PRODUCT_REQUESTS: &str =
    r#"apiserver_flowcontrol_dispatched_requests_total{flow_schema="service-accounts""#;

/// One control plane, as the hub or as a managed cluster, with the clients that drive and observe it.
pub(crate) struct BenchCluster {
    pub rest: Rest,
    /// The product's ServiceAccount, which is a cluster-admin.
    pub account: Credentials,
    /// A client separate from `rest`, so that a watch takes none of its open connections.
    observer: Client,
    plane: ControlPlane,
}

/// What ends a measurement: `count` objects change so that they satisfy `is_met`.
pub(crate) struct Goal<'a> {
    /// Like `every work exists`.
    pub name: &'static str,
    pub count: usize,
    pub is_met: &'a dyn Fn(&DynamicObject) -> bool,
}

impl BenchCluster {
    pub(crate) async fn start(
        process_group: &ProcessGroup,
        name: &str,
        crds: &[CustomResourceDefinition],
    ) -> Result<Self> {
        let plane = ControlPlane::start(process_group, name, crds, Controllers::None).await?;
        let account = plane.service_account("default", "product").await?;
        let role =
            json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
        let binding = json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
            "metadata": {"name": "product"},
            "roleRef": role,
            "subjects": [{"kind": "ServiceAccount", "namespace": "default", "name": "product"}],
        });
        plane.apply([binding]).await?;
        Ok(Self { rest: Rest::of(&plane), account, observer: plane.client()?, plane })
    }

    pub(crate) async fn create(&self, object: Value) -> Result<()> {
        let collection = collection(&object)?;
        self.rest.send(Method::POST, &collection, Some(object)).await.map(drop).context(collection)
    }

    pub(crate) async fn merge(&self, object: &Value, patch: Value) -> Result<()> {
        let subresource = if patch.get("status").is_some() { "/status" } else { "" };
        let name = object["metadata"]["name"].as_str().context("an object has no name")?;
        let path = format!("{}/{name}{subresource}", collection(object)?);
        self.rest.send(Method::PATCH, &path, Some(patch)).await.map(drop).context(path)
    }

    /// From the start of `cause` until a watch on the kind `K` has shown the goal.
    pub(crate) async fn time<K: Resource<DynamicType = ()>>(
        &self,
        cause: impl Future<Output = Result<()>>,
        goal: Goal<'_>,
    ) -> Result<Duration> {
        let name = goal.name;
        let took = self.time_within::<K>(TIMEOUT, cause, goal).await?;
        took.with_context(|| format!("gave up waiting until {name}"))
    }

    /// `None` once the limit has passed.
    pub(crate) async fn time_within<K: Resource<DynamicType = ()>>(
        &self,
        limit: Duration,
        cause: impl Future<Output = Result<()>>,
        goal: Goal<'_>,
    ) -> Result<Option<Duration>> {
        let api = Api::<DynamicObject>::all_with(self.observer.clone(), &ApiResource::erase::<K>(&()));
        // The watcher retries after an error, and misses nothing.
        let events = watcher::watcher(api, watcher::Config::default()).default_backoff();
        let mut events = pin!(events.filter_map(|event| future::ready(event.ok())));
        let listed = events.by_ref().any(|event| future::ready(matches!(event, Event::InitDone)));
        timeout(TIMEOUT, listed).await.with_context(|| format!("cannot list {}", K::plural(&())))?;

        let began = Instant::now();
        let mut met = HashSet::new();
        let effect = async {
            while met.len() < goal.count {
                if let Event::Apply(object) | Event::InitApply(object) =
                    events.next().await.context("no watch")?
                    && (goal.is_met)(&object)
                {
                    met.insert(object.uid());
                }
            }
            Ok(began.elapsed())
        };
        let both = timeout(limit, future::try_join(cause, effect)).await;
        Ok(both.ok().transpose()?.map(|((), took)| took))
    }

    /// The API server's user and system time so far.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        Ok(Usage::of(self.plane.api_server().pid())?.cpu)
    }

    /// How many requests the product has made, by the API server's count.
    pub(crate) async fn requests(&self) -> Result<f64> {
        let metrics = self.observer.request_text(Request::get("/metrics").body(Vec::new())?).await?;
        let sample = metrics.lines().find_map(|line| line.strip_prefix(PRODUCT_REQUESTS)?.rsplit(' ').next());
        Ok(sample.context("the API server has counted no request of the product")?.parse()?)
    }

    /// Like [`Self::requests`], once that has stopped rising.
    pub(crate) async fn requests_when_quiet(&self) -> Result<f64> {
        let quiet = async {
            let mut earlier = self.requests().await?;
            loop {
                sleep(QUIET).await;
                let later = self.requests().await?;
                if later <= earlier {
                    return Ok(later);
                }
                earlier = later;
            }
        };
        timeout(TIMEOUT, quiet).await.context("the product never goes quiet")?
    }
}

pub(crate) async fn for_each<T>(
    items: impl IntoIterator<Item = T>,
    write: impl AsyncFn(T) -> Result<()>,
) -> Result<()> {
    stream::iter(items).map(Ok).try_for_each_concurrent(WRITERS, |item| write(item)).await
}

/// Every kind of the workload has a regular plural.
fn collection(object: &Value) -> Result<String> {
    let kind = GroupVersionKind::try_from(TypeMeta::deserialize(object)?)?;
    Ok(DynamicObject::url_path(&ApiResource::from_gvk(&kind), object["metadata"]["namespace"].as_str()))
}
