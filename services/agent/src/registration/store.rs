//! A Secret that holds credentials for the hub, and its copy as files.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::{fs, future};

use anyhow::{Context, ensure};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Client;
use serde::de::IgnoredAny;
use serde_json::json;
use windrose_controller::{Key, Objects, Preconditions, Watch, WatchEvent, WriteOutcome};

pub(crate) const KUBECONFIG: &str = "kubeconfig";
/// The configuration of the grpc driver. If it is stored, the certificate is for the broker, not the API server.
pub(crate) const BROKER_CONFIG: &str = "config.yaml";
/// The CA bundle that the broker has last sent.
pub(crate) const BROKER_CA_BUNDLE: &str = "broker-ca.crt";
pub(crate) const CERTIFICATE: &str = "tls.crt";
pub(crate) const KEY: &str = "tls.key";
pub(crate) const CLUSTER_NAME: &str = "cluster-name";
pub(crate) const AGENT_NAME: &str = "agent-name";
/// The [`AgentKey`](windrose_bundle::AgentKey), to which the hub seals the keys of bundles.
pub(crate) const AGENT_KEY: &str = "bundle.key";
/// The private key of a signing request that is still pending.
pub(crate) const PENDING_KEY: &str = "pending.key";

/// The Secret's content.
pub(crate) type SecretData = BTreeMap<String, Vec<u8>>;

/// Reads and writes one Secret with credentials.
pub(crate) struct SecretStore {
    client: Client,
    key: Key,
}

impl SecretStore {
    pub(crate) fn new(client: &Client, key: Key) -> Self {
        Self { client: client.clone(), key }
    }

    /// Empty if there is no Secret.
    pub(crate) async fn read(&self) -> anyhow::Result<SecretData> {
        Ok(secret_data(self.get().await?.as_ref()))
    }

    /// Changes the Secret in one write, creating it if need be. Returns its new content.
    pub(crate) async fn update(&self, change: impl FnOnce(&mut SecretData)) -> anyhow::Result<SecretData> {
        let secret = self.get().await?;
        let old = secret_data(secret.as_ref());
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return Ok(new);
        }
        let value = |key: &String| (key.clone(), new.get(key).cloned().map(ByteString));
        let data: BTreeMap<_, _> = old.keys().chain(new.keys()).map(value).collect();
        let secrets = Objects::of::<Secret>(&self.client);
        let outcome = match &secret {
            Some(secret) => {
                secrets.merge(&self.key, Preconditions::of(&secret.metadata), json!({"data": data})).await
            }
            None => {
                secrets
                    .create(&self.key.namespace, &json!({"metadata": {"name": self.key.name}, "data": data}))
                    .await
            }
        };
        let outcome = outcome.with_context(|| format!("writing the Secret {}", self.key))?;
        ensure!(outcome != WriteOutcome::Stale, "someone else is writing the Secret {}", self.key);
        Ok(new)
    }

    /// Returns once the Secret has been seen and then deleted.
    pub(super) async fn deleted(&self) {
        let watch = Watch::of::<Secret>(&self.client).namespace(&self.key.namespace);
        let changes = watch.fields(&format!("metadata.name={}", self.key.name)).into_stream::<IgnoredAny>();
        changes.any(|change| future::ready(matches!(change, WatchEvent::Gone(_)))).await;
    }

    async fn get(&self) -> anyhow::Result<Option<Secret>> {
        Objects::of::<Secret>(&self.client)
            .get(&self.key)
            .await
            .with_context(|| format!("reading the Secret {}", self.key))
    }
}

fn secret_data(secret: Option<&Secret>) -> SecretData {
    let data = secret.iter().flat_map(|secret| &secret.data).flatten();
    data.map(|(key, value)| (key.clone(), value.0.clone())).collect()
}

/// Writes the Secret's entries as files in `dir`. Each file is replaced atomically, and is never readable by others.
/// The key is written before the certificate, which is the file that readers watch.
pub(super) fn write_files(entries: &SecretData, dir: &Path) -> anyhow::Result<()> {
    let write = || -> std::io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        for name in [
            AGENT_KEY,
            KEY,
            CERTIFICATE,
            CLUSTER_NAME,
            AGENT_NAME,
            KUBECONFIG,
            BROKER_CA_BUNDLE,
            BROKER_CONFIG,
        ] {
            let path = dir.join(name);
            let draft = dir.join(format!(".{name}.new"));
            let Some(content) = entries.get(name).filter(|&new| fs::read(&path).ok().as_ref() != Some(new))
            else {
                continue;
            };
            fs::OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?
                .write_all(content)?;
            fs::rename(draft, path)?;
        }
        Ok(())
    };
    write().with_context(|| format!("writing to --hub-kubeconfig-dir {}", dir.display()))
}
