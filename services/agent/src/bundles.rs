//! Fetches, verifies and expands the bundles that works name. Each is fetched once, and kept in memory for as long as a
//! work names it.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use parking_lot::Mutex;
use serde_json::Value;
use windrose_api::work::BundleRef;
use windrose_bundle::{AgentKey, BundleDownload, BundleError, BundleKey};

use crate::hub::HubClient;
use crate::work::{Work, WorkSpec};

/// Why a work's manifests are not known.
pub(crate) enum LoadError {
    /// The hub has answered, and the bundle cannot be used.
    Unusable(String),
    /// It may pass by itself, as when the hub is out of reach, or has yet to seal the key to this agent.
    Transient(anyhow::Error),
}

/// The expanded spec of each work that names a bundle.
pub(crate) struct BundleCache {
    /// The registration agent writes it.
    key_file: PathBuf,
    by_work: Mutex<HashMap<Arc<str>, LoadedBundle>>,
}

struct LoadedBundle {
    name: String,
    /// Kept so that new values or overrides need no second download.
    download: Arc<BundleDownload>,
    /// The spec that names the bundle, and that spec with the bundle's objects.
    original: Arc<WorkSpec>,
    expanded: Arc<WorkSpec>,
}

impl BundleCache {
    pub(crate) fn new(key_file: PathBuf) -> Self {
        Self { key_file, by_work: Mutex::default() }
    }

    /// The work with its bundle's objects in its spec. Until those are loaded, its spec counts as unreadable, so that
    /// other works treat all of its objects as needed.
    pub(crate) fn expanded(&self, work: Arc<Work>) -> Arc<Work> {
        let Some(original) = work.spec.as_ref().ok().filter(|spec| spec.bundle.is_some()) else {
            return work;
        };
        let spec = self.cached(&work.name, original).ok_or_else(|| "its bundle is not loaded".to_owned());
        Arc::new(Work { spec, ..Work::clone(&work) })
    }

    /// `original` is the work's spec, and `bundle` is what that names.
    pub(crate) async fn load(
        &self,
        hub: &HubClient,
        (work, original): (&Work, &Arc<WorkSpec>),
        (bundle, json): &(BundleRef, Value),
    ) -> Result<Arc<WorkSpec>, LoadError> {
        if let Some(expanded) = self.cached(&work.name, original) {
            return Ok(expanded);
        }
        let key = self.unseal(bundle).map_err(LoadError::Transient)?;
        let known = self
            .by_work
            .lock()
            .values()
            .find(|loaded| loaded.name == bundle.name)
            .map(|loaded| loaded.download.clone());
        let download = match known {
            Some(download) => download,
            None => Arc::new(fetch(hub, work, bundle).await?),
        };
        let expand = {
            let download = download.clone();
            let name = bundle.name.clone();
            let json = json.clone();
            move || {
                let contents = download.open(&name, &key).map_err(|error| unusable(&name, &error))?;
                let inline = windrose_render::expand(&json, contents).map_err(LoadError::Unusable)?;
                WorkSpec::parse(&inline).map(Arc::new).map_err(LoadError::Unusable)
            }
        };
        let expanded = tokio::task::spawn_blocking(expand)
            .await
            .map_err(|error| LoadError::Transient(error.into()))??;
        let loaded = LoadedBundle {
            name: bundle.name.clone(),
            download,
            original: original.clone(),
            expanded: expanded.clone(),
        };
        self.by_work.lock().insert(work.name.clone(), loaded);
        Ok(expanded)
    }

    pub(crate) fn forget(&self, work: &str) {
        self.by_work.lock().remove(work);
    }

    fn cached(&self, work: &str, original: &WorkSpec) -> Option<Arc<WorkSpec>> {
        let by_work = self.by_work.lock();
        let loaded = by_work.get(work).filter(|loaded| loaded.original.bundle == original.bundle)?;
        Some(loaded.expanded.clone())
    }

    fn unseal(&self, bundle: &BundleRef) -> anyhow::Result<BundleKey> {
        let file = self.key_file.display();
        let bytes =
            std::fs::read(&self.key_file).with_context(|| format!("reading the agent's key {file}"))?;
        let agent_key =
            AgentKey::from_bytes(&bytes).with_context(|| format!("the agent's key {file} is damaged"))?;
        let sealed = bundle
            .sealed_key
            .as_ref()
            .context("the work has no bundle.sealedKey; only a rollout can deliver a bundle")?;
        agent_key.unseal(sealed).map_err(|error| anyhow!("the bundle {} {error}", bundle.name))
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
