//! Obtains hub credentials for this cluster's add-ons, and reports their health from their Leases.

mod credential;
mod lease;
mod secrets;
#[cfg(test)]
mod tests;
mod token;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;
use windrose_api::addon::{
    HOSTING_CLUSTER_ANNOTATION, KubeClientDriver, ManagedClusterAddOn, ManagedClusterAddOnStatus,
    REGISTRATION_APPLIED,
};
use windrose_api::condition::Condition;
use windrose_controller::{Backoff, ErrorExt, Key, Objects, Preconditions, Watch, WatchEvent, WriteOutcome};

use self::credential::Credential;
use self::secrets::DesiredSecrets;
use crate::registration::{Membership, RegistrationOptions};

const RETRY: Backoff = Backoff { first: Duration::from_millis(250), limit: Duration::from_secs(10) };

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Add-ons")]
pub(crate) struct AddonOptions {
    /// Whether add-ons reach the hub with a certificate or with a service account's token [default: csr, or token if
    /// the join token names a broker]
    #[arg(long = "addon-kubeclient-registration-auth", value_name = "csr|token", value_parser = driver)]
    driver: Option<KubeClientDriver>,
    /// The lifetime to ask for in an add-on's token: at least 600, or 0 for a year
    #[arg(long = "addon-token-expiration-seconds", value_name = "N", default_value_t = 0, value_parser = token_seconds)]
    token_seconds: u32,
}

impl AddonOptions {
    /// A hub that is joined through its broker may sign no client certificates.
    pub(crate) fn driver(&self, registration: &RegistrationOptions) -> KubeClientDriver {
        let by_broker = registration.join_token_names_broker();
        self.driver.unwrap_or(if by_broker { KubeClientDriver::Token } else { KubeClientDriver::Csr })
    }
}

fn driver(text: &str) -> Result<KubeClientDriver, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "it must be csr or token")
}

fn token_seconds(text: &str) -> Result<u32, &'static str> {
    match text.parse() {
        Ok(0) => Ok(365 * 24 * 60 * 60),
        Ok(seconds @ 600..) => Ok(seconds),
        _ => Err("it must be 0, or a whole number from 600"),
    }
}

/// Watches this cluster's ManagedClusterAddOns, and runs an [`AddonTask`] for each.
pub(crate) struct AddonController<'a> {
    pub options: &'a AddonOptions,
    pub driver: KubeClientDriver,
    pub member: &'a Membership,
    /// The managed cluster.
    pub cluster: &'a Client,
    /// The cluster that the agent runs on.
    pub host: &'a Client,
    pub certificate_seconds: Option<i32>,
}

/// Where an add-on runs.
#[derive(Clone, Debug, PartialEq)]
struct InstallLocation {
    is_hosted: bool,
    namespace: String,
}

impl InstallLocation {
    fn of(addon: &ManagedClusterAddOn) -> Self {
        let stated = addon
            .status
            .as_ref()
            .map(|status| &status.state.namespace)
            .filter(|namespace| !namespace.is_empty());
        Self {
            is_hosted: addon
                .annotations()
                .get(HOSTING_CLUSTER_ANNOTATION)
                .is_some_and(|cluster| !cluster.is_empty()),
            namespace: stated.unwrap_or(&addon.spec.install_namespace).clone(),
        }
    }
}

/// Maintains the credentials and the health condition of one add-on, until the add-on is deleted.
struct AddonTask<'a> {
    controller: &'a AddonController<'a>,
    key: Key,
    addon: watch::Receiver<Arc<ManagedClusterAddOn>>,
}

impl AddonController<'_> {
    /// Runs for as long as it is polled.
    pub(crate) async fn run(&self) {
        self.member.accepted().await;
        let watch =
            Watch::of::<ManagedClusterAddOn>(&self.member.client).namespace(&self.member.identity.cluster);
        let mut changes = pin!(watch.into_stream::<Arc<ManagedClusterAddOn>>());
        let mut senders = HashMap::<Key, watch::Sender<_>>::new();
        let mut tasks = FuturesUnordered::new();
        // The secrets that should exist. `None` until every add-on has been listed.
        let (desired, desired_changes) = watch::channel(None);
        let mut garbage_collector = pin!(self.collect_garbage(desired_changes));
        let mut is_synced = false;
        let mut unreadable = std::collections::HashSet::new();
        loop {
            let change = tokio::select! {
                Some(change) = changes.next() => change,
                Some(()) = tasks.next() => continue,
                () = &mut garbage_collector => return,
            };
            match change {
                WatchEvent::Seen(key, addon) => {
                    unreadable.remove(&key);
                    if let Some(sender) = senders.get(&key) {
                        sender.send_replace(addon);
                    } else {
                        let (sender, seen) = watch::channel(addon);
                        senders.insert(key.clone(), sender);
                        tasks.push(AddonTask { controller: self, key, addon: seen }.run());
                    }
                }
                WatchEvent::Gone(key) => drop((senders.remove(&key), unreadable.remove(&key))),
                WatchEvent::Unreadable(key, error) => {
                    tracing::warn!(addon = %key.name, error, "cannot read an add-on");
                    unreadable.insert(key);
                }
                WatchEvent::Synced => is_synced = true,
                WatchEvent::Interrupted(error) => {
                    tracing::debug!(error = error.one_line(), "cannot watch add-ons; trying again");
                }
            }
            let new = (is_synced && unreadable.is_empty())
                .then(|| self.desired_secrets(senders.values().map(|sender| sender.borrow().clone())));
            desired.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
        }
    }

    fn desired_secrets(&self, addons: impl Iterator<Item = Arc<ManagedClusterAddOn>>) -> DesiredSecrets {
        let mut desired = DesiredSecrets::default();
        for addon in addons {
            let credentials = Credential::all(&addon, self.driver);
            desired.secrets.extend(
                credentials.iter().map(|credential| (credential.location.is_hosted, credential.secret())),
            );
            let is_registered = |status: &ManagedClusterAddOnStatus| {
                !credentials.is_empty() || status.state.conditions.get(REGISTRATION_APPLIED).is_some()
            };
            desired.addons.extend(addon.status.as_ref().is_some_and(is_registered).then(|| addon.name_any()));
        }
        desired
    }

    fn client_for(&self, is_hosted: bool) -> &Client {
        if is_hosted { self.host } else { self.cluster }
    }
}

impl AddonTask<'_> {
    async fn run(self) {
        let driver = self.controller.driver;
        let credentials = self.restart_on_change(
            |addon| Credential::all(addon, driver),
            async |credentials| {
                join_all(credentials.iter().map(|credential| self.rotate_credential(credential))).await;
            },
        );
        let announce_driver = self.restart_on_change(
            |addon| token::driver_patch(addon, driver).is_some(),
            async |&is_due| {
                if is_due {
                    self.write_status(|addon| token::driver_patch(addon, driver)).await;
                }
            },
        );
        let lease = self.restart_on_change(lease::location_of, async |location| {
            if let Some(location) = location {
                self.report_on_lease(location).await;
            }
        });
        tokio::join!(credentials, announce_driver, lease);
    }

    /// Runs `work` with the value that `aspect` extracts from the add-on, and restarts it whenever that value changes.
    /// Returns when the add-on is deleted.
    async fn restart_on_change<T: PartialEq>(
        &self,
        aspect: impl Fn(&ManagedClusterAddOn) -> T,
        work: impl AsyncFn(&T),
    ) {
        let mut seen = self.addon.clone();
        loop {
            let current = aspect(&seen.borrow_and_update());
            let working = async {
                work(&current).await;
                std::future::pending::<()>().await;
            };
            tokio::select! {
                biased;
                is_gone = async { seen.wait_for(|addon| aspect(addon) != current).await.is_err() } => if is_gone { return },
                () = working => {}
            }
        }
    }

    async fn set_condition(&self, condition: Condition) {
        self.write_status(|addon| {
            let ManagedClusterAddOnStatus { state, .. } = addon.status.clone().unwrap_or_default();
            let mut conditions = state.conditions.clone();
            conditions.set(condition.clone(), Timestamp::now());
            (conditions != state.conditions).then(|| json!({"conditions": conditions}))
        })
        .await;
    }

    /// Computes `patch` from the latest add-on and sends it, until the write succeeds or `patch` returns `None`.
    async fn write_status(&self, patch: impl Fn(&ManagedClusterAddOn) -> Option<Value>) {
        let addons = Objects::of::<ManagedClusterAddOn>(&self.controller.member.client);
        for failures in 1.. {
            let addon = self.addon.borrow().clone();
            let Some(patch) = patch(&addon) else { return };
            match addons.merge_status(&self.key, Preconditions::of(&addon.metadata), patch).await {
                Ok(WriteOutcome::Written { .. }) => return,
                Ok(WriteOutcome::Stale) => {}
                Err(error) => {
                    tracing::warn!(addon = %self.key.name, error = error.one_line(), "cannot report on an add-on");
                }
            }
            sleep(RETRY.after(failures)).await;
        }
    }
}
