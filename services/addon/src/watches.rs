//! The watches, which are the same for any number of add-ons.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, join_all};
use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{ClusterRole, Role, RoleBinding};
use kube::Client;
use parking_lot::Mutex;
use serde::de::{DeserializeOwned, IgnoredAny};
use windrose_api::addon::{
    AddOnDeploymentConfig, AddOnTemplate, ClusterManagementAddOn, ManagedClusterAddOn,
};
use windrose_api::cluster::{
    ADDON_NAME_LABEL, ManagedCluster, Placement, PlacementDecision, placement_label_value,
};
use windrose_api::work::ManifestWork;
use windrose_controller::{Key, Watch, WatchEvent};
use windrose_telemetry::Readiness;

use crate::cache::Cache;
use crate::configs::CachedConfig;
use crate::permissions::{CachedRbacObject, RbacPurpose, TEMPLATE_LABEL, TOKEN_LABEL};
use crate::signing::AddonCsr;
use crate::view::{AddonWork, CachedPlacement};

/// Keeps the cache up to date for as long as the future is polled.
pub(crate) fn run<'a>(
    client: &Client,
    readiness: &Readiness,
    cache: &'a Mutex<Cache>,
) -> impl Future<Output = ()> + use<'a> {
    let feeder = CacheFeeder { readiness, cache };
    let rbac_objects = |watch: Watch, label, purpose| {
        feeder.objects(watch.labels(label), move |cache, key, object| {
            set_rbac_object(cache, purpose, key, object);
        })
    };
    let all = [
        feeder.objects(Watch::of::<ClusterManagementAddOn>(client), |cache, key, addon| {
            cache.set_addon(key.name, addon);
        }),
        feeder.objects(Watch::of::<ManagedClusterAddOn>(client), |cache, key, instance| {
            cache.set_instance(&key, instance);
        }),
        feeder.objects(Watch::of::<ManagedCluster>(client), |cache, key, cluster| {
            cache.set_cluster(&key.name, cluster);
        }),
        feeder.objects(Watch::of::<AddOnTemplate>(client), |cache, key, template| {
            if set_config(&mut cache.configs.templates, &key, template) {
                cache.enqueue_users_of_config(&key);
            }
        }),
        feeder.objects(Watch::of::<AddOnDeploymentConfig>(client), |cache, key, config| {
            if set_config(&mut cache.configs.deployment_configs, &key, config) {
                cache.enqueue_users_of_config(&key);
            }
        }),
        feeder.changes(Watch::of::<Placement>(client), update_placement),
        feeder.changes(Watch::of::<PlacementDecision>(client), |cache, change| {
            let changed = cache.selections.update_decision(change, Timestamp::now());
            changed.iter().for_each(|placement| cache.enqueue_users_of_placement(placement));
        }),
        feeder.objects(Watch::of::<ManifestWork>(client).labels(ADDON_NAME_LABEL), set_work),
        feeder.objects(Watch::of::<CertificateSigningRequest>(client).labels(ADDON_NAME_LABEL), set_request),
        feeder.objects(Watch::of::<ClusterRole>(client), set_role),
        feeder.objects(Watch::of::<Role>(client), set_role),
        rbac_objects(Watch::of::<RoleBinding>(client), TEMPLATE_LABEL, RbacPurpose::Permission),
        rbac_objects(Watch::of::<ServiceAccount>(client), TOKEN_LABEL, RbacPurpose::TokenAccount),
        rbac_objects(Watch::of::<Role>(client), TOKEN_LABEL, RbacPurpose::TokenRole),
        rbac_objects(Watch::of::<RoleBinding>(client), TOKEN_LABEL, RbacPurpose::TokenBinding),
    ];
    join_all(all).map(drop)
}

/// Connects watches to the cache and to the readiness checks.
struct CacheFeeder<'r, 'a> {
    readiness: &'r Readiness,
    cache: &'a Mutex<Cache>,
}

impl<'a> CacheFeeder<'_, 'a> {
    fn changes<T>(
        &self,
        watch: Watch,
        update: impl Fn(&mut Cache, WatchEvent<T>) + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        let cache = self.cache;
        watch.feed(self.readiness, move |change| update(&mut cache.lock(), change)).boxed()
    }

    /// `set` gets `None` for an object that is gone. An object that cannot be parsed keeps its cached version.
    fn objects<T>(
        &self,
        watch: Watch,
        set: impl Fn(&mut Cache, Key, Option<T>) + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        T: DeserializeOwned + Clone + Debug + Send + 'static,
    {
        self.changes(watch, move |cache, change| match change {
            WatchEvent::Seen(key, object) => set(cache, key, Some(object)),
            WatchEvent::Gone(key) => set(cache, key, None),
            WatchEvent::Unreadable(..) | WatchEvent::Synced | WatchEvent::Interrupted(_) => {}
        })
    }
}

/// Returns whether the content has changed.
fn set_config<S>(all: &mut HashMap<Key, CachedConfig<S>>, key: &Key, new: Option<CachedConfig<S>>) -> bool {
    let changed = all.remove(key).map(|old| old.hash).as_ref() != new.as_ref().map(|new| &new.hash);
    all.extend(new.map(|new| (key.clone(), new)));
    changed
}

fn update_placement(cache: &mut Cache, change: WatchEvent<CachedPlacement>) {
    let change = match change {
        WatchEvent::Seen(key, CachedPlacement { state, group_size }) => {
            if cache.group_sizes.remove(&key) != group_size {
                cache.enqueue_users_of_placement(&Key::new(
                    key.namespace.clone(),
                    placement_label_value(&key.name),
                ));
            }
            cache.group_sizes.extend(group_size.map(|size| (key.clone(), size)));
            WatchEvent::Seen(key, state)
        }
        WatchEvent::Gone(key) => {
            cache.group_sizes.remove(&key);
            WatchEvent::Gone(key)
        }
        WatchEvent::Unreadable(key, error) => WatchEvent::Unreadable(key, error),
        WatchEvent::Synced | WatchEvent::Interrupted(_) => return,
    };
    if let Some(placement) = cache.selections.update_placement(change, Timestamp::now()) {
        cache.enqueue_users_of_placement(&placement);
    }
}

fn set_work(cache: &mut Cache, key: Key, work: Option<AddonWork>) {
    let concerned = cache.works.set(key, work.map(|work| (work.instance.clone(), work)));
    enqueue_instances(cache, concerned);
}

fn set_rbac_object(cache: &mut Cache, purpose: RbacPurpose, key: Key, object: Option<CachedRbacObject>) {
    let concerned = cache
        .rbac_objects
        .set((purpose, key), object.and_then(|mut object| Some((object.instance.take()?, object))));
    enqueue_instances(cache, concerned);
}

fn enqueue_instances(cache: &mut Cache, instances: Vec<Key>) {
    for instance in instances {
        cache.expectations.observe(&instance);
        cache.queues.instances.add(instance);
    }
}

fn set_request(cache: &mut Cache, key: Key, request: Option<AddonCsr>) {
    cache.requests.remove(&key.name);
    if let Some(request) = request.filter(AddonCsr::is_pending) {
        cache.requests.insert(key.name.clone(), Arc::new(request));
        cache.queues.requests.add(key.name);
    }
}

fn set_role(cache: &mut Cache, key: Key, role: Option<IgnoredAny>) {
    if role.is_some() {
        if cache.roles.insert(key) {
            cache.awaiting_roles.iter().for_each(|instance| cache.queues.instances.add(instance.clone()));
        }
    } else if cache.roles.remove(&key) {
        let binds_role = |template| {
            let permissions = crate::permissions::hub_permissions(template, "").unwrap_or_default();
            permissions.iter().any(|(_, role)| *role.name == *key.name)
        };
        for template in cache
            .configs
            .templates
            .values()
            .map(|template| &template.spec)
            .filter(|template| binds_role(template))
        {
            for (cluster, _) in cache.instances_of(&template.addon_name) {
                cache.queues.instances.add(Key::new(cluster.clone(), template.addon_name.as_str()));
            }
        }
    }
}
