//! The watches, which are the same for any number of add-ons.

mod handlers;

use std::fmt::Debug;

use futures::future::{BoxFuture, FutureExt, join_all};
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, Role, RoleBinding};
use kube::Client;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use windrose_api::addon::{
    AddOnDeploymentConfig, AddOnTemplate, ClusterManagementAddOn, ManagedClusterAddOn,
};
use windrose_api::cluster::{ADDON_NAME_LABEL, ManagedCluster, Placement, PlacementDecision};
use windrose_api::work::ManifestWork;
use windrose_controller::{Key, Watch, WatchEvent};
use windrose_hub_cache::BlockedRemovals;
use windrose_telemetry::Readiness;

use crate::cache::Cache;
use crate::permissions::{RbacPurpose, TEMPLATE_LABEL, TOKEN_LABEL};
use crate::queues::Queues;

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn run<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
    queues: &'a Queues,
) -> impl Future<Output = ()> + use<'a> {
    let feeder = CacheFeeder { readiness, cache, queues };
    let rbac_objects =
        |watch: Watch, label, purpose| feeder.objects(watch.labels(label), handlers::rbac_object(purpose));
    let mut blocked_removals = BlockedRemovals::default();
    let all = [
        feeder.objects(Watch::of::<ClusterManagementAddOn>(client), move |cache, queues, key, addon| {
            handlers::addon(cache, queues, key, addon);
            blocked_removals.update(key, cache.addons.get(&key.name).map(|addon| &addon.status.conditions));
        }),
        feeder.objects(Watch::of::<ManagedClusterAddOn>(client), handlers::instance),
        feeder.objects(Watch::of::<ManagedCluster>(client), handlers::cluster),
        feeder.objects(Watch::of::<AddOnTemplate>(client), handlers::template),
        feeder.objects(Watch::of::<AddOnDeploymentConfig>(client), handlers::deployment_config),
        feeder.changes(Watch::of::<Placement>(client), handlers::placement),
        feeder.changes(Watch::of::<PlacementDecision>(client), handlers::decision),
        feeder.objects(Watch::of::<ManifestWork>(client).labels(ADDON_NAME_LABEL), handlers::work),
        feeder.objects(
            Watch::of::<CertificateSigningRequest>(client).labels(ADDON_NAME_LABEL),
            handlers::request,
        ),
        feeder.objects(Watch::of::<ClusterRole>(client), handlers::role),
        feeder.objects(Watch::of::<Role>(client), handlers::role),
        rbac_objects(Watch::of::<RoleBinding>(client), TEMPLATE_LABEL, RbacPurpose::Permission),
        rbac_objects(Watch::of::<ServiceAccount>(client), TOKEN_LABEL, RbacPurpose::TokenAccount),
        rbac_objects(Watch::of::<Role>(client), TOKEN_LABEL, RbacPurpose::TokenRole),
        rbac_objects(Watch::of::<RoleBinding>(client), TOKEN_LABEL, RbacPurpose::TokenBinding),
    ];
    join_all(all).map(drop)
}

/// Connects watches to their handlers and to the readiness checks.
struct CacheFeeder<'r, 'a> {
    readiness: &'r Readiness,
    cache: &'a Mutex<Cache>,
    queues: &'a Queues,
}

impl<'a> CacheFeeder<'_, 'a> {
    fn changes<T>(
        &self,
        watch: Watch,
        mut update: impl FnMut(&mut Cache, &Queues, WatchEvent<T>) + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        let Self { cache, queues, .. } = *self;
        watch.feed(self.readiness, move |change| update(&mut cache.lock(), queues, change)).boxed()
    }

    /// `set` gets `None` for an object that is gone. An object that cannot be parsed keeps its cached version.
    fn objects<T>(
        &self,
        watch: Watch,
        mut set: impl FnMut(&mut Cache, &Queues, &Key, Option<T>) + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        self.changes(watch, move |cache, queues, change| match change {
            WatchEvent::Seen(key, object) => set(cache, queues, &key, Some(object)),
            WatchEvent::Gone(key) => set(cache, queues, &key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {}
        })
    }
}
