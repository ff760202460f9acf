//! Finds each service's replicas in its EndpointSlices.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail};
use futures::future::join_all;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointPort, EndpointSlice};
use serde::Deserialize;
use windrose_controller::{Watch, WatchEvent};
use windrose_telemetry::Readiness;

use crate::Options;
use crate::backend::{Backend, Backends};
use crate::replica::ReplicaAddress;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// The port to use when a Service has several.
const PORT_NAME: &str = "https";

/// Keeps each backend's replicas in step with the EndpointSlices of its Service.
pub(crate) struct Discovery {
    kubeconfig: Option<PathBuf>,
    services: Vec<KubeService>,
}

/// The Kubernetes Service in front of a backend.
struct KubeService {
    namespace: String,
    name: String,
    /// The Service's own address.
    address: ReplicaAddress,
    backend: Arc<Backend>,
}

/// The fields of an EndpointSlice that the gateway reads. The API server sends null for an empty list.
#[derive(Clone, Debug, Deserialize)]
struct SliceEndpoints {
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<EndpointPort>>,
}

impl Discovery {
    pub(crate) fn new(options: &Options, backends: &Backends) -> anyhow::Result<Self> {
        let services = backends.iter().filter(|_| options.discover_replicas).map(KubeService::of);
        Ok(Self { kubeconfig: options.kubeconfig.clone(), services: services.collect::<Result<_, _>>()? })
    }

    /// Returns at once if there is nothing to discover, and otherwise only if it cannot connect to Kubernetes.
    pub(crate) async fn run(self) -> anyhow::Result<()> {
        if self.services.is_empty() {
            return Ok(());
        }
        let client = windrose_controller::connect(self.kubeconfig.as_deref()).await;
        let client = client.context("--discover-replicas needs to reach Kubernetes")?;
        let watches = self
            .services
            .into_iter()
            .map(|service| service.watch_endpoints(Watch::of::<EndpointSlice>(&client)));
        join_all(watches).await;
        Ok(())
    }
}

impl KubeService {
    fn of(backend: &Arc<Backend>) -> anyhow::Result<Self> {
        if let [service_address] = &backend.configured[..]
            && let [name, namespace, "svc", ..] =
                service_address.server_name.to_str().split('.').collect::<Vec<_>>()[..]
        {
            let namespace = namespace.to_owned();
            let name = name.to_owned();
            return Ok(Self { namespace, name, address: service_address.clone(), backend: backend.clone() });
        }
        bail!(
            "--discover-replicas needs exactly one --backend {}=https://SERVICE.NAMESPACE.svc",
            backend.name
        )
    }

    /// While the API server is unreachable, the replicas stay as they were.
    async fn watch_endpoints(self, watch: Watch) {
        let watch = watch.namespace(&self.namespace).labels(&format!("{SERVICE_LABEL}={}", self.name));
        let mut slices = BTreeMap::new();
        // The gateway's readiness does not wait for this watch: the Service's own address is used until then.
        let following = watch.feed(&Readiness::default(), move |change: WatchEvent<SliceEndpoints>| {
            match change {
                WatchEvent::Seen(key, slice) => slices.insert(key, slice.targets(&self.address)),
                WatchEvent::Gone(key) => slices.remove(&key),
                _ => return,
            };
            self.backend.set_replicas(&slices.values().flatten().cloned().collect::<Vec<_>>());
        });
        following.await;
    }
}

impl SliceEndpoints {
    /// The ready endpoints. Each must present a certificate for the Service's name, so permission to write an
    /// EndpointSlice is not enough to receive callers' tokens.
    fn targets(&self, service_address: &ReplicaAddress) -> Vec<ReplicaAddress> {
        let port = match self.ports.as_deref().unwrap_or_default() {
            [only] => Some(only),
            several => several.iter().find(|port| port.name.as_deref() == Some(PORT_NAME)),
        };
        let target = |endpoint: &Endpoint| {
            let host = endpoint.addresses.first()?;
            let port = port?.port?;
            let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
            Some(ReplicaAddress {
                origin: format!("https://{host}:{port}").parse().ok()?,
                ..service_address.clone()
            })
        };
        let is_ready = |endpoint: &&Endpoint| {
            endpoint.conditions.as_ref().and_then(|conditions| conditions.ready).unwrap_or(true)
        };
        self.endpoints.iter().flatten().filter(is_ready).filter_map(target).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::options::BackendFlag;

    #[test]
    fn a_slice_gives_its_ready_endpoints_under_the_name_of_the_service() {
        let service_address = "status=https://status.hub.svc".parse::<BackendFlag>().unwrap().target;
        let endpoints = json!([
            {"addresses": ["192.0.2.1"], "conditions": {"ready": true}},
            {"addresses": ["192.0.2.2"], "conditions": {"ready": false}},
            {"addresses": ["2001:db8::3"]},
        ]);
        let both = ["https://192.0.2.1:8443/", "https://[2001:db8::3]:8443/"];
        for (ports, endpoints, expected) in [
            (json!([{"port": 8443}]), &endpoints, &both[..]),
            (json!([{"name": "admin", "port": 1}, {"name": "https", "port": 8443}]), &endpoints, &both),
            (json!(null), &endpoints, &[]),
            (json!([{"port": 8443}]), &json!(null), &[]),
        ] {
            let slice: SliceEndpoints =
                serde_json::from_value(json!({"ports": ports, "endpoints": endpoints})).unwrap();
            let targets = slice.targets(&service_address);
            assert_eq!(targets.iter().map(|target| target.origin.to_string()).collect::<Vec<_>>(), expected);
            assert!(targets.iter().all(|target| target.server_name == service_address.server_name));
        }
    }
}
