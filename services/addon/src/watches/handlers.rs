//! One handler for each watch. It stores the change, and enqueues whatever must be reconciled because of it.
//!
//! A handler gets `None` for an object that is gone.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::de::IgnoredAny;
use windrose_api::addon::{AddOnDeploymentConfigSpec, AddOnTemplateSpec};
use windrose_api::cluster::placement_label_value;
use windrose_controller::{Key, WatchEvent};
use windrose_hub_cache::CachedDecision;

use crate::cache::{Cache, Name};
use crate::configs::CachedConfig;
use crate::permissions::{self, CachedRbacObject, RbacPurpose};
use crate::queues::Queues;
use crate::signing::AddonCsr;
use crate::view::{AddonInstance, AddonWork, CachedAddon, CachedPlacement, LabelledCluster};

pub(super) fn addon(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<CachedAddon>) {
    let name = &key.name;
    let old = match new {
        Some(new) => cache.addons.insert(name.clone(), Arc::new(new)),
        None => cache.addons.remove(name),
    };
    if old.zip(cache.addons.get(name)).is_some_and(|(old, new)| old.has_same_spec(new)) {
        return queues.add_addon_debounced(cache, name);
    }
    // The change may have created or broken a dependency cycle.
    queues.add_addons(cache, |addon| !addon.spec.install.depends_on.is_empty());
    queues.addons.add(name.clone());
}

pub(super) fn instance(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<AddonInstance>) {
    let available = new.as_ref().map(|instance| instance.summary.available);
    let was_available = cache.instances.set(key, new).map(|old| old.summary.available);
    cache.attempts.expectations.observe(key);
    queues.instances.add(key.clone());
    queues.add_addon_debounced(cache, &key.name);
    queues.add_requests(cache, |request| request.instance == *key);
    if available == was_available {
        return;
    }
    match was_available {
        None => queues.add_cluster_debounced(cache, &key.namespace),
        Some(_) => queues.clusters.add(key.namespace.clone()),
    }
    for (name, addon) in &cache.addons {
        if addon.spec.install.depends_on.iter().any(|dependency| **dependency == *key.name) {
            queues.add_instance(name, &key.namespace);
        }
    }
}

pub(super) fn cluster(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<LabelledCluster>) {
    let name = &key.name;
    let old = match new {
        Some(new) => cache.clusters.insert(name.clone(), new),
        None => cache.clusters.remove(name),
    };
    let old = old.as_ref();
    let new = cache.clusters.get(name);
    if old.map(|known| &known.features) != new.map(|known| &known.features) {
        queues.add_cluster_debounced(cache, name);
    }
    if old.map(|known| &known.cluster) != new.map(|known| &known.cluster) {
        let installed = cache.instances.on_cluster(name).map(|(addon, _)| addon);
        for addon in installed.chain(cache.assignments.addons_for(name)) {
            queues.add_instance(addon, name);
            queues.add_addon_debounced(cache, addon);
        }
        queues.add_requests(cache, |request| request.instance.namespace == *name);
    }
}

pub(super) fn template(
    cache: &mut Cache,
    queues: &Queues,
    key: &Key,
    new: Option<CachedConfig<AddOnTemplateSpec>>,
) {
    if set_config(&mut cache.configs.templates, key, new) {
        enqueue_users_of_config(cache, queues, key);
    }
}

pub(super) fn deployment_config(
    cache: &mut Cache,
    queues: &Queues,
    key: &Key,
    new: Option<CachedConfig<AddOnDeploymentConfigSpec>>,
) {
    if set_config(&mut cache.configs.deployment_configs, key, new) {
        enqueue_users_of_config(cache, queues, key);
    }
}

/// Returns whether the content has changed.
fn set_config<S>(all: &mut HashMap<Key, CachedConfig<S>>, key: &Key, new: Option<CachedConfig<S>>) -> bool {
    let changed = all.remove(key).map(|old| old.hash).as_ref() != new.as_ref().map(|new| &new.hash);
    all.extend(new.map(|new| (key.clone(), new)));
    changed
}

fn enqueue_users_of_config(cache: &Cache, queues: &Queues, config: &Key) {
    queues.add_addons(cache, CachedAddon::is_template);
    for (key, instance) in cache.instances.iter() {
        if instance.configs.iter().any(|used| *used.name.name == *config.name) {
            queues.instances.add(key);
        }
    }
}

pub(super) fn placement(cache: &mut Cache, queues: &Queues, change: WatchEvent<CachedPlacement>) {
    if let Some(placement) = cache.placements.update(change, Timestamp::now()) {
        enqueue_users_of_placement(cache, queues, &placement);
    }
}

pub(super) fn decision(cache: &mut Cache, queues: &Queues, change: WatchEvent<CachedDecision>) {
    for placement in cache.placements.selections.update_decision(change, Timestamp::now()) {
        enqueue_users_of_placement(cache, queues, &placement);
    }
}

/// `placement` has its name as a label value.
fn enqueue_users_of_placement(cache: &Cache, queues: &Queues, placement: &Key) {
    queues.add_addons(cache, |addon| {
        addon.placements().iter().any(|used| {
            *used.namespace == *placement.namespace && *placement_label_value(&used.name) == *placement.name
        })
    });
}

pub(super) fn work(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<AddonWork>) {
    for instance in cache.works.set(key.clone(), new.map(|work| (work.instance.clone(), work))) {
        // A rollout gate's check reads the works' feedback, which no instance's status shows.
        if cache
            .addons
            .get(&instance.name)
            .is_some_and(|addon| addon.gates().any(|gate| gate.check.is_some()))
        {
            queues.add_addon_debounced(cache, &instance.name);
        }
        observe_owned_object(cache, queues, instance);
    }
}

pub(super) fn rbac_object(
    purpose: RbacPurpose,
) -> impl Fn(&mut Cache, &Queues, &Key, Option<CachedRbacObject>) {
    move |cache, queues, key, new| {
        let owned = new.and_then(|mut object| Some((object.instance.take()?, object)));
        for instance in cache.rbac_objects.set((purpose, key.clone()), owned) {
            observe_owned_object(cache, queues, instance);
        }
    }
}

fn observe_owned_object(cache: &mut Cache, queues: &Queues, instance: Key) {
    cache.attempts.expectations.observe(&instance);
    queues.instances.add(instance);
}

pub(super) fn request(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<AddonCsr>) {
    cache.requests.remove(&key.name);
    if let Some(request) = new.filter(AddonCsr::is_pending) {
        cache.requests.insert(key.name.clone(), Arc::new(request));
        queues.requests.add(key.name.clone());
    }
}

pub(super) fn role(cache: &mut Cache, queues: &Queues, key: &Key, new: Option<IgnoredAny>) {
    if !cache.roles.set(key, new.is_some()) {
        return;
    }
    if new.is_some() {
        return cache
            .attempts
            .awaiting_roles
            .iter()
            .for_each(|instance| queues.instances.add(instance.clone()));
    }
    for CachedConfig { spec: template, .. } in cache.configs.templates.values() {
        let permissions = permissions::hub_permissions(template, "").unwrap_or_default();
        if permissions.iter().any(|(_, role)| *role.name == *key.name) {
            let addon = Name::from(template.addon_name.as_str());
            cache.instances.of_addon(&addon).for_each(|(cluster, _)| queues.add_instance(&addon, cluster));
        }
    }
}
