//! Fetches, verifies and expands the bundles that works name, and their sealed Secrets. Each bundle is fetched once, and
//! kept in memory for as long as a work names it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use windrose_api::work::{BundleRef, SealedKey};
use windrose_bundle::{AgentKey, BundleContents, BundleDownload, BundleError, BundleKey};

use crate::hub::HubClient;
use crate::work::{SealedSpec, Work, WorkSpec};

/// Why a work's manifests are not known.
pub(crate) enum LoadError {
    /// The hub has answered, and the bundle cannot be used.
    Unusable(String),
    /// It may pass by itself, as when the hub is out of reach, or has yet to seal the key to this agent.
    Transient(anyhow::Error),
}

/// The expanded spec of each work that names a bundle, or has sealed Secrets.
pub(crate) struct BundleCache {
    /// The registration agent writes it.
    key_file: PathBuf,
    by_work: Mutex<HashMap<Arc<str>, LoadedWork>>,
}

struct LoadedWork {
    /// Kept so that new values, overrides or Secrets need no second download.
    bundle: Option<EncryptedBundle>,
    /// The spec as it was delivered, and with all its objects.
    original: Arc<WorkSpec>,
    expanded: Arc<WorkSpec>,
}

#[derive(Clone)]
struct EncryptedBundle {
    name: String,
    download: Arc<BundleDownload>,
    key: BundleKey,
}

impl BundleCache {
    pub(crate) fn new(key_file: PathBuf) -> Self {
        Self { key_file, by_work: Mutex::default() }
    }

    /// The work with its bundle's objects in its spec. Until those are loaded, its spec counts as unreadable, so that
    /// other works treat all of its objects as needed.
    pub(crate) fn expanded(&self, work: Arc<Work>) -> Arc<Work> {
        let Some(original) = work.spec.as_ref().ok().filter(|spec| spec.sealed.is_some()) else {
            return work;
        };
        let spec = self.cached(&work.name, original).ok_or_else(|| "its bundle is not loaded".to_owned());
        Arc::new(Work { spec, ..Work::clone(&work) })
    }

    /// `original` is the work's spec, and `sealed` is its part of that.
    pub(crate) async fn load(
        &self,
        hub: &HubClient,
        (work, original): (&Work, &Arc<WorkSpec>),
        sealed: &SealedSpec,
    ) -> Result<Arc<WorkSpec>, LoadError> {
        if let Some(expanded) = self.cached(&work.name, original) {
            return Ok(expanded);
        }
        let secrets = sealed.secrets.as_ref().map(|secrets| {
            let key = self.unseal(&secrets.name, Some(&secrets.sealed_key))?;
            let download = Arc::new(BundleDownload::from_base64(&secrets.data));
            Ok(EncryptedBundle { name: secrets.name.clone(), download, key })
        });
        let secrets = secrets.transpose().map_err(LoadError::Transient)?;
        let bundle = match &sealed.bundle {
            Some(bundle) => Some(self.download(hub, work, bundle).await?),
            None => None,
        };
        let expand = {
            let bundle = bundle.clone();
            let json = sealed.json.clone();
            move || {
                let [bundle, secrets] =
                    [bundle, secrets].map(|encrypted| encrypted.as_ref().map(EncryptedBundle::open));
                let inline = windrose_render::expand(&json, bundle.transpose()?, secrets.transpose()?);
                inline.and_then(|inline| WorkSpec::parse(&inline)).map(Arc::new).map_err(LoadError::Unusable)
            }
        };
        let expanded = tokio::task::spawn_blocking(expand)
            .await
            .map_err(|error| LoadError::Transient(error.into()))??;
        let loaded = LoadedWork { bundle, original: original.clone(), expanded: expanded.clone() };
        self.by_work.lock().insert(work.name.clone(), loaded);
        Ok(expanded)
    }

    /// Fetches the bundle, unless some work has it.
    async fn download(
        &self,
        hub: &HubClient,
        work: &Work,
        bundle: &BundleRef,
    ) -> Result<EncryptedBundle, LoadError> {
        let key = self.unseal(&bundle.name, bundle.sealed_key.as_ref()).map_err(LoadError::Transient)?;
        let known = self.by_work.lock().values().find_map(|loaded| {
            Some(loaded.bundle.as_ref().filter(|known| known.name == bundle.name)?.download.clone())
        });
        let download = match known {
            Some(download) => download,
            None => Arc::new(fetch(hub, work, bundle).await?),
        };
        Ok(EncryptedBundle { name: bundle.name.clone(), download, key })
    }

    pub(crate) fn forget(&self, work: &str) {
        self.by_work.lock().remove(work);
    }

    fn cached(&self, work: &str, original: &WorkSpec) -> Option<Arc<WorkSpec>> {
        let by_work = self.by_work.lock();
        let loaded = by_work.get(work).filter(|loaded| loaded.original.sealed == original.sealed)?;
        Some(loaded.expanded.clone())
    }

    fn unseal(&self, bundle: &str, sealed: Option<&SealedKey>) -> anyhow::Result<BundleKey> {
        let file = self.key_file.display();
        let bytes =
            std::fs::read(&self.key_file).with_context(|| format!("reading the agent's key {file}"))?;
        let agent_key =
            AgentKey::from_bytes(&bytes).with_context(|| format!("the agent's key {file} is damaged"))?;
        let sealed =
            sealed.context("the work has no bundle.sealedKey; only a rollout can deliver a bundle")?;
        agent_key.unseal(sealed).map_err(|error| anyhow!("the bundle {bundle} {error}"))
    }
}

impl EncryptedBundle {
    fn open(&self) -> Result<BundleContents, LoadError> {
        self.download.open(&self.name, &self.key).map_err(|error| unusable(&self.name, &error))
    }
}

async fn fetch(hub: &HubClient, work: &Work, bundle: &BundleRef) -> Result<BundleDownload, LoadError> {
    let mut download = BundleDownload::default();
    while let Some(offset) = download.next_offset() {
        let slice = hub.bundle_slice(work, bundle, offset).await;
        let slice = slice
            .with_context(|| format!("fetching the bundle {}", bundle.name))
            .map_err(LoadError::Transient)?;
        download.add(slice).map_err(|error| unusable(&bundle.name, &error))?;
    }
    tracing::info!(work = &*work.name, bundle = bundle.name, "fetched a bundle");
    Ok(download)
}

fn unusable(bundle: &str, error: &BundleError) -> LoadError {
    LoadError::Unusable(format!("the bundle {bundle} {error}"))
}
