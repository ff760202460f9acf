//! Stores bundles beside the revisions: each key in a Secret, and the encrypted chunks in ConfigMaps, which agents may
//! read by name.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::ObjectMeta;
use kube::{Client, ResourceExt};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use windrose_api::work::{BUNDLE_LABEL, BundleRef, ObjectReference};
use windrose_bundle::{
    BundleContents, BundleDownload, BundleError, BundleKey, BundleSlice, CHUNK_BYTES, NamingKey,
    PackedBundle, chunk_name, outline,
};
use windrose_controller::{ErrorExt, Key, Objects};
use windrose_render::OpenBundle;

use crate::RevisionSecrets;

/// On a bundle's Secret and ConfigMaps: the hub namespace whose rollouts may use it.
pub const BUNDLE_OWNER_LABEL: &str = "windrose.dev/bundle-owner";
/// On a bundle's Secret and ConfigMaps: since when nothing has needed it. Storing the bundle again removes it.
pub const UNUSED_SINCE_ANNOTATION: &str = "windrose.dev/unused-since";

const NAMING_KEY_SECRET: &str = "bundle-naming-key";
const KEY_FIELD: &str = "key";
const CHUNK_FIELD: &str = "chunk";
/// How often a write is tried. It fails only if the object is created or deleted at that very moment.
const ATTEMPTS: usize = 3;

/// Why a bundle could not be read or stored.
#[derive(Debug, thiserror::Error)]
pub enum BundleStoreError {
    /// Trying again does not help.
    #[error("the bundle {0} {1}")]
    Unusable(String, BundleError),
    #[error("cannot reach the hub's bundles: {0}")]
    Unavailable(String),
}

type Result<T> = std::result::Result<T, BundleStoreError>;

/// A client for the hub's bundles.
#[derive(Clone)]
pub struct BundleStore {
    secrets: RevisionSecrets,
    keys: Objects,
    chunks: Objects,
}

/// Reads the chunk that has a bundle's `offset`. `None` if it does not exist.
pub async fn read_chunk(
    chunks: &Objects,
    namespace: &str,
    bundle: &str,
    offset: usize,
) -> kube::Result<Option<Vec<u8>>> {
    let stored =
        chunks.get::<ConfigMap>(&Key::new(namespace, chunk_name(bundle, offset / CHUNK_BYTES))).await?;
    Ok(stored.map(|chunk| chunk.binary_data.unwrap_or_default().remove(CHUNK_FIELD).unwrap_or_default().0))
}

impl BundleStore {
    /// `hub_namespace` is the namespace that Windrose runs in.
    pub fn new(client: &Client, hub_namespace: &str) -> Self {
        Self {
            secrets: RevisionSecrets::new(client, hub_namespace),
            keys: Objects::of::<Secret>(client),
            chunks: Objects::of::<ConfigMap>(client),
        }
    }

    /// Names and encrypts the contents for the hub namespace `owner`. Stores nothing of them.
    pub async fn pack(&self, owner: &str, contents: BundleContents) -> Result<PackedBundle> {
        let naming_key = self.naming_key().await?;
        let owner = owner.to_owned();
        let packed =
            tokio::task::spawn_blocking(move || PackedBundle::new(&contents, &owner, &naming_key)).await;
        packed.map_err(unavailable)?.map_err(unavailable)
    }

    /// Stores the bundle or, if it is stored, repairs it and keeps it from being collected. Safe to repeat and to race.
    pub async fn store(&self, owner: &str, bundle: &PackedBundle) -> Result<()> {
        let object = |name: String, field: &str, key: &str, bytes: &[u8]| {
            let labels = json!({BUNDLE_LABEL: bundle.name, BUNDLE_OWNER_LABEL: owner});
            json!({"metadata": {"name": name, "labels": labels}, field: {key: ByteString(bytes.to_vec())}})
        };
        for (index, chunk) in bundle.chunks().enumerate() {
            self.put(&self.chunks, object(chunk_name(&bundle.name, index), "binaryData", CHUNK_FIELD, chunk))
                .await?;
        }
        self.put(&self.keys, object(key_name(&bundle.name), "data", KEY_FIELD, bundle.key.as_bytes())).await
    }

    /// Reads and verifies a bundle. One that belongs to another hub namespace than `owner` counts as missing.
    pub async fn open(&self, owner: &str, name: &str) -> Result<OpenBundle> {
        let unusable = |error| BundleStoreError::Unusable(name.to_owned(), error);
        let key = self.key(owner, name).await?;
        let mut download = BundleDownload::default();
        while let Some(offset) = download.next_offset() {
            let chunk = self.chunk(name, offset).await?;
            download
                .add(chunk.map(|chunk| BundleSlice::of_chunk(&chunk, offset, CHUNK_BYTES)))
                .map_err(unusable)?;
        }
        let name = name.to_owned();
        let storage_namespace = self.secrets.namespace().to_owned();
        let open =
            move || Ok(OpenBundle { contents: download.open(&name, &key)?, name, storage_namespace, key });
        tokio::task::spawn_blocking(open).await.map_err(unavailable)?.map_err(unusable)
    }

    /// Opens the bundle, or those of all its variants.
    pub async fn open_all(&self, owner: &str, bundle: &BundleRef) -> Result<Vec<OpenBundle>> {
        let mut opened = Vec::new();
        for name in bundle.names() {
            opened.push(self.open(owner, name).await?);
        }
        Ok(opened)
    }

    /// `spec` with the [outline](windrose_bundle::outline) of each object of its bundle, if it names one. An object that
    /// several variants have is there once.
    pub async fn outlined(&self, owner: &str, mut spec: Value) -> Result<Value> {
        let Some(bundle) = BundleRef::of(&spec) else { return Ok(spec) };
        let mut all = BundleContents::default();
        let mut seen = HashSet::new();
        let mut is_new = |manifest: &RawValue| seen.insert(ObjectReference::of(&outline(manifest)));
        for name in bundle.names() {
            let BundleContents { manifests, hooks, .. } = self.open(owner, name).await?.contents;
            all.manifests.extend(manifests.into_iter().filter(|manifest| is_new(manifest)));
            all.hooks.extend(hooks.into_iter().filter(|hook| is_new(hook)));
        }
        all.outline_into(&mut spec);
        Ok(spec)
    }

    pub async fn key(&self, owner: &str, name: &str) -> Result<BundleKey> {
        let unusable = |error| BundleStoreError::Unusable(name.to_owned(), error);
        let secret = self.secrets.get(&key_name(name)).await.map_err(unavailable)?;
        let secret = secret
            .filter(|secret| secret.labels().get(BUNDLE_OWNER_LABEL).is_some_and(|label| label == owner));
        let bytes = key_in(secret.ok_or_else(|| unusable(BundleError::Missing))?);
        BundleKey::from_bytes(&bytes).ok_or_else(|| unusable(BundleError::Damaged))
    }

    /// Like [`read_chunk`].
    pub async fn chunk(&self, name: &str, offset: usize) -> Result<Option<Vec<u8>>> {
        read_chunk(&self.chunks, self.secrets.namespace(), name, offset).await.map_err(unavailable)
    }

    /// The Secrets and ConfigMaps of all bundles, each with the client for its kind.
    pub async fn list(&self) -> kube::Result<Vec<(&Objects, ObjectMeta)>> {
        let mut all = Vec::new();
        for objects in [&self.keys, &self.chunks] {
            let listed = objects.list_metadata(self.secrets.namespace(), BUNDLE_OWNER_LABEL).await?;
            all.extend(listed.into_iter().map(|metadata| (objects, metadata)));
        }
        Ok(all)
    }

    /// The first call on a hub creates the key. Losing it only gives the same contents a new name.
    pub async fn naming_key(&self) -> Result<NamingKey> {
        let mut stored = self.secrets.get(NAMING_KEY_SECRET).await.map_err(unavailable)?;
        if stored.is_none() {
            let labels = Some([(BUNDLE_LABEL.to_owned(), String::new())].into());
            let metadata =
                ObjectMeta { name: Some(NAMING_KEY_SECRET.to_owned()), labels, ..ObjectMeta::default() };
            let data = BTreeMap::from([(KEY_FIELD.to_owned(), ByteString(NamingKey::generate()))]);
            let secret = Secret { metadata, data: Some(data), immutable: Some(true), ..Secret::default() };
            self.secrets.create(&secret).await.map_err(unavailable)?;
            stored = self.secrets.get(NAMING_KEY_SECRET).await.map_err(unavailable)?;
        }
        stored.and_then(|secret| NamingKey::from_bytes(&key_in(secret))).ok_or_else(|| {
            BundleStoreError::Unavailable(format!(
                "the Secret {}/{NAMING_KEY_SECRET} is damaged; delete it",
                self.secrets.namespace()
            ))
        })
    }

    /// Overwrites what exists. Any collector's pending deletion then fails on its resource version.
    async fn put(&self, objects: &Objects, object: Value) -> Result<()> {
        let key = Key::new(self.secrets.namespace(), object["metadata"]["name"].as_str().unwrap_or_default());
        for _ in 0..ATTEMPTS {
            if objects.create(&key.namespace, &object).await.map_err(unavailable)?.is_written() {
                return Ok(());
            }
            let mut patch = object.clone();
            patch["metadata"]["annotations"] = json!({UNUSED_SINCE_ANNOTATION: null});
            if objects.overwrite(&key, patch).await.map_err(unavailable)?.is_written() {
                return Ok(());
            }
        }
        Err(BundleStoreError::Unavailable(format!("{key}: conflict after {ATTEMPTS} attempts")))
    }
}

fn key_name(bundle: &str) -> String {
    format!("bundle-{bundle}")
}

fn key_in(secret: Secret) -> Vec<u8> {
    secret.data.unwrap_or_default().remove(KEY_FIELD).unwrap_or_default().0
}

fn unavailable(error: impl Into<anyhow::Error>) -> BundleStoreError {
    BundleStoreError::Unavailable(error.into().one_line())
}
