//! Chooses for each cluster the form in which it gets a bundle.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use windrose_api::hash;
use windrose_api::work::{BundleRef, FieldError, MAX_MANIFEST_BYTES, SealedKey};
use windrose_bundle::{BundleContents, BundleKey};

use crate::rendered::RenderResult;
use crate::renderer::field_error;
use crate::{
    BundleSupport, ClusterFacts, ClustersWithFacts, RenderInputs, RenderedWork, RenderedWorks, Renderer,
    Revision, VariantChooser, bundled_spec, expand,
};

/// A bundle that has been read from the hub and decrypted.
#[derive(Clone, Debug)]
pub struct OpenBundle {
    pub name: String,
    /// The hub namespace that stores its chunks.
    pub storage_namespace: String,
    pub key: BundleKey,
    pub contents: BundleContents,
}

/// How one cluster's work carries a bundle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum BundleForm {
    /// The work names the bundle, and has its key.
    Sealed(SealedKey),
    /// The agent knows no bundles, so the work has the manifests.
    Inline,
}

/// Renders the works of a revision that names a bundle.
#[derive(Debug)]
pub(crate) struct BundleRenderer {
    /// The bundle of a work that has no variant.
    name: String,
    bundles: BTreeMap<String, ServedBundle>,
    pub(crate) variable_objects: Renderer,
}

#[derive(Debug)]
struct ServedBundle {
    /// It keeps its contents only if they can go inline.
    bundle: OpenBundle,
    /// Why an agent that knows no bundles can get no work.
    inline_refusal: Option<&'static str>,
}

impl ServedBundle {
    fn new(mut bundle: OpenBundle) -> Self {
        let inline_refusal = if bundle.contents.bytes() > MAX_MANIFEST_BYTES {
            Some("the app is too large for an agent that knows no bundles; upgrade the agent to Windrose's")
        } else if bundle.contents.has_hooks() {
            Some("the app has hooks, which its agent cannot run; upgrade the agent to Windrose's")
        } else {
            None
        };
        if inline_refusal.is_some() {
            bundle.contents = BundleContents::default();
        }
        Self { bundle, inline_refusal }
    }

    fn form(
        &self,
        support: &BundleSupport,
        earlier: Option<&Arc<RenderedWork>>,
    ) -> Result<BundleForm, &'static str> {
        match support {
            // Inline manifests would show the app's Secrets, for an agent that is about to report its key.
            BundleSupport::Unknown => Err(BundleSupport::NOT_REPORTED),
            BundleSupport::Unsupported => self.inline_refusal.map_or(Ok(BundleForm::Inline), Err),
            BundleSupport::Key(recipient) => {
                let reused = earlier
                    .filter(|work| work.variant().is_none_or(|name| name == self.bundle.name))
                    .and_then(|work| work.sealed_key())
                    .filter(|key| *key.recipient == **recipient);
                let sealed = reused.cloned().or_else(|| self.bundle.key.seal_to(recipient));
                sealed.map(BundleForm::Sealed).ok_or(BundleSupport::INVALID_KEY)
            }
        }
    }
}

impl BundleRenderer {
    /// `bundles` are all that the `reference` names.
    pub(crate) fn new(
        revision: &Revision,
        reference: BundleRef,
        bundles: Vec<OpenBundle>,
    ) -> Result<Self, FieldError> {
        let at_bundle = || field_error("manifestWorkTemplate.bundle");
        let first = bundles.first().ok_or_else(|| at_bundle()("has not been read".to_owned()))?;
        let mut variable_objects = Renderer::of_bundle(revision, &first.contents)?;
        if let Some(variants) = reference.variants {
            let renderers = bundles.iter().map(|bundle| {
                Ok((bundle.name.as_str().into(), Renderer::of_bundle(revision, &bundle.contents)?))
            });
            let chooser = VariantChooser::new(*variants).map_err(at_bundle())?;
            variable_objects = variable_objects.with_variants(chooser, renderers.collect::<Result<_, _>>()?);
        }
        let bundles = bundles.into_iter().map(|bundle| (bundle.name.clone(), ServedBundle::new(bundle)));
        Ok(Self { name: reference.name, bundles: bundles.collect(), variable_objects })
    }

    /// The name of the work's bundle.
    pub(crate) fn name<'a>(&'a self, work: &'a RenderedWork) -> &'a str {
        work.variant().unwrap_or(&self.name)
    }

    fn served(&self, inputs: &RenderInputs) -> Result<&ServedBundle, &'static str> {
        self.bundles
            .get(inputs.variant.as_deref().unwrap_or(&self.name))
            .ok_or("its bundle has not been read")
    }

    /// Like [`Renderer::render_all`]. A key that `earlier` has sealed to the same agent is reused.
    pub(crate) fn render_all(
        &self,
        replica_set: &str,
        clusters: &ClustersWithFacts,
        earlier: &RenderedWorks,
    ) -> RenderedWorks {
        let form = |(name, facts): &(Arc<str>, Arc<ClusterFacts>)| -> Result<_, Arc<str>> {
            let bundle = self.served(&self.variable_objects.inputs(name, facts)?)?;
            Ok(bundle.form(&facts.bundle_support, earlier.of(name).ok())?)
        };
        let forms: Vec<_> = clusters.iter().map(form).collect();
        // Only these clusters get a share of the replicas.
        let served =
            clusters.iter().zip(&forms).filter(|(_, form)| form.is_ok()).map(|(cluster, _)| cluster.clone());
        let mut works = self.variable_objects.render_all(replica_set, &served.collect::<Vec<_>>(), earlier);
        for ((name, _), form) in clusters.iter().zip(forms) {
            let outcome = form.and_then(|form| self.in_form(works.of(name)?, form));
            works.set(name, outcome);
        }
        works
    }

    /// The hash covers the bundle's key, or a reader could test guesses at a Secret against it. It covers no sealed
    /// key, which can change with no rollout.
    fn in_form(&self, work: &RenderedWork, form: BundleForm) -> RenderResult {
        let is_inline = u8::from(form == BundleForm::Inline);
        let key = &self.served(&work.inputs)?.bundle.key;
        let content = hash::of_bytes([key.as_bytes(), &[is_inline], work.content.as_bytes()].concat());
        Ok(Arc::new(RenderedWork {
            inputs: work.inputs.clone(),
            content: content.into(),
            bundle: Some(form),
            secrets: None,
        }))
    }

    /// The spec of a ManifestWork.
    pub(crate) fn spec(&self, revision: &Revision, work: &RenderedWork) -> Result<Value, String> {
        let mut spec = bundled_spec(revision, work)?;
        let bundle = &self.served(&work.inputs)?.bundle;
        if work.bundle == Some(BundleForm::Inline) {
            let inline = expand(&spec, Some(bundle.contents.clone()), None)?;
            return serde_json::from_str(&inline).map_err(|error| error.to_string());
        }
        spec["bundle"]["storageNamespace"] = bundle.storage_namespace.as_str().into();
        Ok(spec)
    }
}
