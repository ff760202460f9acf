//! The sources of the objects that an agent watches for its registration.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Client;
use kube::api::{Api, ApiResource, ListParams, ObjectMeta};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::to_raw_value;
use windrose_api::addon::ManagedClusterAddOn;
use windrose_api::cluster::{CLUSTER_LEASE, CLUSTER_NAME_LABEL, ManagedCluster};
use windrose_cloudevents::DataType;
use windrose_controller::{Key, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use crate::source::{self, ObjectCache, ObjectVersion, Payload, Source, SourceObject};
use crate::subscriptions::Subscriptions;

/// The source for one kind: ManagedClusters, or their signing requests, Leases or ManagedClusterAddOns.
pub(crate) struct ObjectSource {
    client: Client,
    data: DataType,
    resource: ApiResource,
    cache: ObjectCache,
    subscriptions: Arc<Subscriptions>,
}

impl ObjectSource {
    pub(crate) fn new(client: &Client, subscriptions: &Arc<Subscriptions>, data: DataType) -> Arc<Self> {
        let resource = match data {
            DataType::Clusters => ApiResource::erase::<ManagedCluster>(&()),
            DataType::SigningRequests => ApiResource::erase::<CertificateSigningRequest>(&()),
            DataType::Leases => ApiResource::erase::<Lease>(&()),
            _ => ApiResource::erase::<ManagedClusterAddOn>(&()),
        };
        Arc::new(Self {
            client: client.clone(),
            data,
            resource,
            cache: ObjectCache::default(),
            subscriptions: subscriptions.clone(),
        })
    }

    /// Runs the watch. `synced` is unready from this call until the initial list is cached.
    pub(crate) fn run(&self, synced: &Readiness) -> impl Future<Output = ()> + use<'_> {
        let watch = Watch::of_resource(&self.client, self.resource.clone());
        let watch = match self.data {
            DataType::SigningRequests => watch.labels(CLUSTER_NAME_LABEL),
            DataType::Leases => watch.fields(&format!("metadata.name={CLUSTER_LEASE}")),
            _ => watch,
        };
        // A signing request belongs to a cluster by a label. The label can change, and a deletion event lacks it, so
        // it is remembered here.
        let mut cluster_by_request = HashMap::<Arc<str>, Arc<str>>::new();
        watch.feed(synced, move |event: WatchEvent<Value>| {
            let (Key { namespace, name }, object) = match event {
                WatchEvent::Seen(key, object) => (key, Some(object)),
                WatchEvent::Gone(key) => (key, None),
                WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
            };
            let cluster = match self.data {
                DataType::Clusters => name.clone(),
                DataType::SigningRequests => {
                    let label = object
                        .as_ref()
                        .and_then(|object| object["metadata"]["labels"][CLUSTER_NAME_LABEL].as_str());
                    if let Some(former) =
                        cluster_by_request.remove(&name).filter(|former| Some(&**former) != label)
                    {
                        self.set(&former, name.clone(), None);
                    }
                    let Some(label) = label else { return };
                    cluster_by_request.entry(name.clone()).or_insert(label.into()).clone()
                }
                _ => namespace,
            };
            self.set(&cluster, name, object);
        })
    }

    fn set(&self, cluster: &Arc<str>, name: Arc<str>, object: Option<Value>) {
        match object {
            Some(object) => {
                if let Some(desired) = self.desired_object(name, object) {
                    self.cache.put(cluster, desired);
                }
            }
            None => self.cache.remove(cluster, &name),
        }
        self.subscriptions.mark_dirty(cluster, self.data);
    }

    fn desired_object(&self, name: Arc<str>, mut object: Value) -> Option<SourceObject> {
        object.get_mut("metadata")?.as_object_mut()?.remove("managedFields");
        // The items of a list of a built-in kind come without these.
        object["apiVersion"] = self.resource.api_version.clone().into();
        object["kind"] = self.resource.kind.clone().into();
        let version = version_of(&ObjectMeta::deserialize(&object["metadata"]).ok()?);
        let content = Payload::Object(to_raw_value(&object).ok()?);
        Some(SourceObject {
            name,
            change_hash: version.number.unsigned_abs(),
            version,
            is_deliverable: true,
            lacks_status: false,
            bundle: None,
            payload: content,
        })
    }
}

impl Source for ObjectSource {
    fn list_cached(&self, cluster: &str) -> Vec<Arc<SourceObject>> {
        self.cache.list(cluster)
    }

    fn list_live<'a>(&'a self, cluster: &'a str) -> BoxFuture<'a, anyhow::Result<Vec<ObjectVersion>>> {
        let client = self.client.clone();
        let all = ListParams::default();
        let named = |name: &str| ListParams::default().fields(&format!("metadata.name={name}"));
        let (api, selection) = match self.data {
            DataType::Clusters => (Api::all_with(client, &self.resource), named(cluster)),
            DataType::SigningRequests => (
                Api::all_with(client, &self.resource),
                all.labels(&format!("{CLUSTER_NAME_LABEL}={cluster}")),
            ),
            DataType::Leases => (Api::namespaced_with(client, cluster, &self.resource), named(CLUSTER_LEASE)),
            _ => (Api::namespaced_with(client, cluster, &self.resource), all),
        };
        Box::pin(source::list_versions(api, selection, version_of))
    }
}

/// The protocol treats resource versions as numbers.
fn version_of(metadata: &ObjectMeta) -> ObjectVersion {
    ObjectVersion::new(
        metadata,
        metadata.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or_default(),
    )
}
