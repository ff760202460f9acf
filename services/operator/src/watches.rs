//! The watches that enqueue installations.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret, Service};
use kube::api::{ObjectMeta, PartialObjectMeta};
use parking_lot::Mutex;
use windrose_api::operator::{ClusterManager, Klusterlet};
use windrose_controller::{Key, Queue, Watch, WatchEvent};
use windrose_install::agent::{BOOTSTRAP_SECRET, CANDIDATE_SECRET, HUB_SECRET, MANAGED_SECRET};
use windrose_install::operator::InstallKind;
use windrose_telemetry::Readiness;

use crate::agent::shared::ADDON_NAMESPACE_LABEL;
use crate::hub::EXTERNAL_SECRET;
use crate::operator::Operator;
use crate::owner::owner_label;

/// A Deployment changes many times while it rolls out, and one reconcile can handle several changes.
const DEBOUNCE: Duration = Duration::from_millis(500);

/// Each installation's metadata by name, without the fields that a status write changes.
pub(crate) type KnownInstallations = Arc<Mutex<BTreeMap<String, ObjectMeta>>>;

pub(crate) fn run(
    operator: &Operator,
    install_kind: InstallKind,
    readiness: &Readiness,
    known: &KnownInstallations,
    queue: &Queue<String>,
) -> impl Future<Output = ()> + use<> {
    let client = &operator.client;
    let label = owner_label(install_kind);
    let named = |name: &str| Watch::of::<Secret>(client).fields(&format!("metadata.name={name}"));
    let mut owned = vec![Watch::of::<Deployment>(client)];
    let mut inputs = vec![
        Watch::of::<Secret>(client).namespace(operator.namespace()),
        Watch::of::<ConfigMap>(client).namespace(operator.namespace()),
    ];
    let installations = match install_kind {
        InstallKind::Hub => {
            owned.extend([
                Watch::of::<Secret>(client),
                Watch::of::<ConfigMap>(client),
                Watch::of::<Service>(client),
            ]);
            inputs.push(named(EXTERNAL_SECRET));
            Watch::of::<ClusterManager>(client)
        }
        InstallKind::Agent => {
            inputs.extend([BOOTSTRAP_SECRET, CANDIDATE_SECRET, HUB_SECRET, MANAGED_SECRET].map(named));
            inputs.push(Watch::of::<Namespace>(client).labels(&format!("{ADDON_NAMESPACE_LABEL}=true")));
            Watch::of::<Klusterlet>(client)
        }
    };
    let mut all = vec![enqueue_self(installations, readiness, known.clone(), queue.clone())];
    all.extend(
        owned.into_iter().map(|watch| enqueue_owner(watch.labels(label), label, readiness, queue.clone())),
    );
    all.extend(
        inputs.into_iter().map(|watch| enqueue_dependents(watch, readiness, known.clone(), queue.clone())),
    );
    join_all(all).map(drop)
}

fn enqueue_self(
    watch: Watch,
    readiness: &Readiness,
    known: KnownInstallations,
    queue: Queue<String>,
) -> BoxFuture<'static, ()> {
    let handler = move |event| match event {
        WatchEvent::<PartialObjectMeta>::Seen(key, seen) => {
            let meta = ObjectMeta { resource_version: None, managed_fields: None, ..seen.metadata };
            if known.lock().insert(key.name.to_string(), meta.clone()) != Some(meta) {
                queue.add(key.name.to_string());
            }
        }
        WatchEvent::Gone(key) => {
            let mut known = known.lock();
            known.remove(&*key.name);
            // Other installations may be waiting for the deleted one's claim, and they inherit the objects that it
            // shared.
            known.keys().for_each(|name| queue.add_within(name.clone(), DEBOUNCE));
        }
        _ => {}
    };
    watch.feed(readiness, handler).boxed()
}

fn enqueue_owner(
    watch: Watch,
    label: &'static str,
    readiness: &Readiness,
    queue: Queue<String>,
) -> BoxFuture<'static, ()> {
    let mut owners = BTreeMap::<Key, String>::new();
    let handler = move |event| {
        let owner = match event {
            WatchEvent::<PartialObjectMeta>::Seen(key, seen) => {
                let owner = seen.metadata.labels.and_then(|mut labels| labels.remove(label));
                owner.inspect(|owner| drop(owners.insert(key, owner.clone())))
            }
            WatchEvent::Gone(key) => owners.remove(&key),
            _ => None,
        };
        if let Some(owner) = owner {
            queue.add_within(owner, DEBOUNCE);
        }
    };
    watch.feed(readiness, handler).boxed()
}

/// An object in a hosted installation's namespace enqueues that installation alone. Any other enqueues them all.
fn enqueue_dependents(
    watch: Watch,
    readiness: &Readiness,
    known: KnownInstallations,
    queue: Queue<String>,
) -> BoxFuture<'static, ()> {
    let handler = move |event| {
        if let WatchEvent::<PartialObjectMeta>::Seen(key, _) | WatchEvent::Gone(key) = event {
            let known = known.lock();
            let is_private = known.contains_key(&*key.namespace);
            for name in known.keys().filter(|&name| !is_private || **name == *key.namespace) {
                queue.add_within(name.clone(), DEBOUNCE);
            }
        }
    };
    watch.feed(readiness, handler).boxed()
}
