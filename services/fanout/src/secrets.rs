//! Watches the Secrets of the hub namespaces whose rollouts refer to any. A hub with no such rollout reads none.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use windrose_controller::{ErrorExt, Watch, WatchEvent};
use windrose_render::{HubSecret, HubSecrets};

/// How long a namespace is still watched after its last subscription has ended.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const SYNC_TIMEOUT: Duration = Duration::from_secs(10);
/// Helm stores its releases in large Secrets that nobody refers to.
const FIELD_SELECTOR: &str = "type!=helm.sh/release.v1";

/// Hands out subscriptions to the Secrets of a namespace.
#[derive(Clone)]
pub(crate) struct SecretCache {
    by_namespace: Arc<Mutex<HashMap<Arc<str>, watch::Sender<NamespaceSecrets>>>>,
    new_watches: mpsc::UnboundedSender<NamespaceWatch>,
}

/// Runs the watches that a [`SecretCache`] needs.
pub(crate) struct SecretWatcher {
    cache: SecretCache,
    new_watches: mpsc::UnboundedReceiver<NamespaceWatch>,
}

/// Keeps one namespace's Secrets watched.
#[derive(Clone)]
pub(crate) struct SecretSubscription(watch::Receiver<NamespaceSecrets>);

type NamespaceWatch = (Arc<str>, watch::Sender<NamespaceSecrets>);

#[derive(Default)]
struct NamespaceSecrets {
    secrets: Arc<HubSecrets>,
    /// Until the first list has ended, a Secret that is not here may still exist.
    is_synced: bool,
}

impl SecretCache {
    pub(crate) fn new() -> (Self, SecretWatcher) {
        let (sender, new_watches) = mpsc::unbounded();
        let cache = Self { by_namespace: Arc::default(), new_watches: sender };
        (cache.clone(), SecretWatcher { cache, new_watches })
    }

    pub(crate) fn subscribe(&self, namespace: &Arc<str>) -> SecretSubscription {
        let mut by_namespace = self.by_namespace.lock();
        let sender = by_namespace.entry(namespace.clone()).or_insert_with(|| {
            let sender = watch::Sender::default();
            // This fails only while the service shuts down.
            let _ = self.new_watches.unbounded_send((namespace.clone(), sender.clone()));
            sender
        });
        SecretSubscription(sender.subscribe())
    }
}

impl SecretSubscription {
    /// Waits for the first list. `None` if that takes too long.
    pub(crate) async fn secrets(mut self) -> Option<Arc<HubSecrets>> {
        let synced = timeout(SYNC_TIMEOUT, self.0.wait_for(|namespace| namespace.is_synced)).await;
        Some(synced.ok()?.ok()?.secrets.clone())
    }
}

/// Leaves out the Secrets.
impl std::fmt::Debug for SecretSubscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SecretSubscription")
    }
}

impl SecretWatcher {
    /// Calls `on_change` with each namespace whose Secrets have changed, for as long as the future is polled.
    pub(crate) async fn run(self, client: &Client, on_change: impl Fn(&str)) {
        let cache = &self.cache;
        let on_change = &on_change;
        let watch = |(namespace, sender): NamespaceWatch| async move {
            tokio::select! {
                () = follow(client, &namespace, &sender, on_change) => {}
                () = remove_when_idle(cache, &namespace, &sender) => {}
            }
        };
        self.new_watches.for_each_concurrent(None, watch).await;
    }
}

async fn follow(
    client: &Client,
    namespace: &str,
    sender: &watch::Sender<NamespaceSecrets>,
    on_change: impl Fn(&str),
) {
    let mut events =
        pin!(Watch::of::<Secret>(client).namespace(namespace).fields(FIELD_SELECTOR).into_stream());
    while let Some(event) = events.next().await {
        if let WatchEvent::Interrupted(error) = &event {
            tracing::warn!(namespace, error = error.one_line(), "cannot watch Secrets; trying again");
        }
        if sender.send_if_modified(|secrets| secrets.update(event)) {
            on_change(namespace);
        }
    }
}

async fn remove_when_idle(cache: &SecretCache, namespace: &str, sender: &watch::Sender<NamespaceSecrets>) {
    loop {
        sender.closed().await;
        sleep(IDLE_TIMEOUT).await;
        let mut by_namespace = cache.by_namespace.lock();
        if sender.is_closed() {
            by_namespace.remove(namespace);
            return;
        }
    }
}

impl NamespaceSecrets {
    /// Returns whether the subscribers have something new to read.
    fn update(&mut self, event: WatchEvent<HubSecret>) -> bool {
        match event {
            WatchEvent::Seen(key, secret)
                if self.secrets.get(&key.name).is_none_or(|old| **old != secret) =>
            {
                Arc::make_mut(&mut self.secrets).insert(key.name, Arc::new(secret));
            }
            WatchEvent::Gone(key) => _ = Arc::make_mut(&mut self.secrets).remove(&key.name),
            WatchEvent::Synced if !self.is_synced => self.is_synced = true,
            _ => return false,
        }
        self.is_synced
    }
}
