//! Reads the bundles that one attempt compares, each once, and holds those that it has rendered until they are stored.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use windrose_bundle::{BundleContents, PackedBundle};
use windrose_hub_cache::{BundleStore, BundleStoreError};
use windrose_render::Revision;

use super::PollError;
use crate::folder::blocking;
use crate::rendering::{BundleSummary, StoredRevision};

/// The bundles of one replica set.
pub(super) struct Summaries<'a> {
    store: &'a BundleStore,
    namespace: &'a str,
    /// The replica set's, which each bundle must fit.
    spec: Arc<Value>,
    /// `None` for a bundle that is lost.
    by_name: HashMap<String, Option<Arc<BundleSummary>>>,
    rendered: BTreeMap<String, PackedBundle>,
}

impl<'a> Summaries<'a> {
    pub(super) fn new(store: &'a BundleStore, namespace: &'a str, spec: Value) -> Self {
        Self { store, namespace, spec: Arc::new(spec), by_name: HashMap::new(), rendered: BTreeMap::new() }
    }

    /// `None` if the bundle is lost.
    pub(super) async fn get(&mut self, name: &str) -> Result<Option<Arc<BundleSummary>>, PollError> {
        if let Some(known) = self.by_name.get(name) {
            return Ok(known.clone());
        }
        let summary = match self.store.open(self.namespace, name).await {
            Ok(bundle) => Some(self.summarize(bundle.contents).await?.0),
            Err(BundleStoreError::Unusable(..)) => None,
            Err(error) => return Err(PollError::Hub(error.into())),
        };
        self.by_name.insert(name.to_owned(), summary.clone());
        Ok(summary)
    }

    /// Names and encrypts what has been rendered.
    pub(super) async fn add(
        &mut self,
        contents: BundleContents,
    ) -> Result<(String, Arc<BundleSummary>), PollError> {
        let (summary, contents) = self.summarize(contents).await?;
        let name = self.pack(contents).await?;
        self.by_name.entry(name.clone()).or_insert_with(|| Some(summary.clone()));
        Ok((name, summary))
    }

    /// Like [`Self::add`], for a bundle that is never compared.
    pub(super) async fn pack(&mut self, contents: BundleContents) -> Result<String, PollError> {
        let packed = self.store.pack(self.namespace, contents).await.context("encrypting a bundle")?;
        let name = packed.name.clone();
        self.rendered.insert(name.clone(), packed);
        Ok(name)
    }

    pub(super) async fn of_revision(&mut self, revision: &Revision) -> Result<StoredRevision, PollError> {
        let Some(reference) = revision.bundle() else {
            let template = revision.template.get().parse().context("reading a template")?;
            let contents = BundleContents::of_inline(&template).context("reading a template")?;
            return Ok(StoredRevision::inline(self.summarize(contents).await?.0));
        };
        let mut bundles = BTreeMap::new();
        for name in reference.names() {
            bundles.insert(name.to_owned(), self.get(name).await?);
        }
        Ok(StoredRevision::bundled(reference, bundles))
    }

    /// Stores what has been rendered, also if the hub has it, since that keeps it from being collected.
    pub(super) async fn store_all(&self) -> Result<(), PollError> {
        self.store_if(|_| true).await
    }

    /// Stores what has been rendered again, and was found to be lost.
    pub(super) async fn repair(&self) -> Result<(), PollError> {
        self.store_if(|name| self.by_name.get(name).is_some_and(Option::is_none)).await
    }

    async fn store_if(&self, is_wanted: impl Fn(&str) -> bool) -> Result<(), PollError> {
        for bundle in self.rendered.values().filter(|bundle| is_wanted(&bundle.name)) {
            self.store.store(self.namespace, bundle).await.context("storing a bundle")?;
        }
        Ok(())
    }

    async fn summarize(
        &self,
        contents: BundleContents,
    ) -> Result<(Arc<BundleSummary>, BundleContents), String> {
        let spec = self.spec.clone();
        blocking(move || Ok((Arc::new(BundleSummary::new(&contents, &spec)), contents))).await
    }
}
