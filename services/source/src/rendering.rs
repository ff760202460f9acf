//! What a source has been rendered to, and what a revision has, in a form in which they can be compared. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::hash;
use windrose_api::message::truncated_list;
use windrose_api::work::{BundleRef, BundleVariant, BundleVariants, VariantDimensions, VariantInput};
use windrose_app_files::{AppFiles, AppObject};
use windrose_bundle::{BundleContents, outline};
use windrose_render::{ClustersWithFacts, Renderer, Revision, VariantChooser};

use crate::fetch::SourceVersion;
use crate::helm::{CredentialId, CredentialValues, Generated, credentials_in};
use crate::replica_set::Delivery;

/// Of those about the objects. A chart with many tests has one for each.
const SHOWN_WARNINGS: usize = 3;
const SHOWN_CREDENTIALS: usize = 12;

/// What decisions need of a bundle.
pub(crate) struct BundleSummary {
    /// Each has only its outline.
    pub objects: Vec<AppObject>,
    pub credentials: CredentialValues,
    bytes: usize,
    /// Why the replica set's overrides and values do not fit it. That would block its rollout.
    misfit: Option<String>,
}

/// One version of a source, rendered for all its clusters.
#[derive(Default)]
pub(crate) struct Rendering {
    pub dimensions: VariantDimensions,
    /// At least one.
    pub variants: Vec<Variant>,
    /// The name and a keyed hash of each of a chart's values.
    pub values: BTreeSet<(String, String)>,
    /// About all variants.
    pub warnings: Vec<String>,
}

pub(crate) struct Variant {
    pub record: DeliveredVariant,
    /// Empty if it is for every cluster.
    pub clusters: ClustersWithFacts,
    pub summary: Arc<BundleSummary>,
}

/// What is stored of a variant, so that it is not rendered again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeliveredVariant {
    pub input: VariantInput,
    /// Stands for all that it was rendered from.
    pub fingerprint: String,
    pub bundle: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub generated: Vec<Generated>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

/// A revision that the hub has.
pub(crate) struct StoredRevision {
    reference: Option<BundleRef>,
    chooser: Option<VariantChooser>,
    /// By name, with `None` for one that is lost. Inline manifests count as a bundle with no name.
    bundles: BTreeMap<String, Option<Arc<BundleSummary>>>,
}

impl BundleSummary {
    /// `spec` is the replica set's.
    pub(crate) fn new(contents: &BundleContents, spec: &Value) -> Self {
        Self {
            objects: contents.all().map(|manifest| AppObject::new(outline(manifest))).collect(),
            credentials: credentials_in(contents),
            bytes: contents.bytes(),
            misfit: check_customization(spec, contents).err(),
        }
    }
}

fn check_customization(spec: &Value, contents: &BundleContents) -> Result<(), String> {
    let mut spec = spec.clone();
    spec["manifestWorkTemplate"] = json!({});
    let revision: Revision = serde_json::from_str(&spec.to_string()).map_err(|error| error.to_string())?;
    if revision.is_uniform() {
        return Ok(());
    }
    let checked = Renderer::of_bundle(&revision, contents).and_then(|renderer| renderer.check_growth());
    checked.map_err(|fault| format!("it does not fit the rollout's spec.{}: {}", fault.field, fault.problem))
}

impl DeliveredVariant {
    pub(crate) fn new(
        input: VariantInput,
        fingerprint: String,
        bundle: String,
        generated: Vec<Generated>,
        mut warnings: Vec<String>,
    ) -> Self {
        let hidden = warnings.split_off(warnings.len().min(SHOWN_WARNINGS)).len();
        warnings.extend((hidden > 0).then(|| format!("and {hidden} more")));
        Self { input, fingerprint, bundle, generated, warnings }
    }

    /// The text of each credential that the chart has generated. `summary` is of its bundle.
    pub(crate) fn generated_in(&self, summary: &BundleSummary) -> Vec<(CredentialId, Vec<u8>)> {
        let with_text =
            |Generated { id, .. }: &Generated| Some((id.clone(), summary.credentials.get(id)?.clone()));
        self.generated.iter().filter_map(with_text).collect()
    }
}

impl Rendering {
    /// The size of its distinct bundles.
    pub(crate) fn bytes(&self) -> usize {
        let sizes = self.variants.iter().map(|variant| (&variant.record.bundle, variant.summary.bytes));
        sizes.collect::<BTreeMap<_, _>>().into_values().sum()
    }

    pub(crate) fn check_fit(&self) -> Result<(), String> {
        self.variants.iter().find_map(|variant| variant.summary.misfit.clone()).map_or(Ok(()), Err)
    }

    /// What a confirmation names. Unlike the name of a bundle with random values, it is the same in each attempt.
    pub(crate) fn fingerprint(&self) -> String {
        let variants =
            self.variants.iter().map(|Variant { record, .. }| json!([record.input, record.fingerprint]));
        hash::of_json(json!([self.dimensions, Value::from_iter(variants)]))
    }

    /// The warnings, for the status.
    pub(crate) fn message(&self) -> String {
        let first = self.variants.first().map(|variant| &variant.record);
        let generated = first.map_or(&[][..], |record| &record.generated);
        let listed =
            generated.iter().map(|Generated { id, value }| value.clone().unwrap_or_else(|| id.to_string()));
        let listed: BTreeSet<_> = listed.collect();
        let kept = (!generated.is_empty()).then(|| {
            format!(
                "the chart generates {}, which no upgrade changes unasked",
                truncated_list(&listed, SHOWN_CREDENTIALS, listed.len())
            )
        });
        let others = self.warnings.iter().chain(first.iter().flat_map(|record| &record.warnings)).cloned();
        kept.into_iter().chain(others).collect::<Vec<_>>().join("; ")
    }

    /// The credentials to remember once this is delivered. One that leaves the app may come back, to the same volume.
    pub(crate) fn remembered_after(&self, before: &CredentialValues) -> CredentialValues {
        let mut remembered = before.clone();
        for (id, text) in &mut remembered {
            // A text that only some clusters were given must not reach the others.
            let texts: BTreeSet<_> =
                self.variants.iter().map(|variant| variant.summary.credentials.get(id)).collect();
            if let [Some(latest)] = Vec::from_iter(texts)[..] {
                text.clone_from(latest);
            }
        }
        for (id, text) in
            self.variants.iter().flat_map(|variant| variant.record.generated_in(&variant.summary))
        {
            remembered.entry(id).or_insert(text);
        }
        remembered
    }

    /// Whether the revision gives each cluster the bundle that this has for it.
    pub(crate) fn is_in(&self, revision: &StoredRevision) -> bool {
        let variants = revision.reference.as_ref().and_then(|reference| reference.variants.as_ref());
        let has = |variant: &Variant| {
            revision.names_on(&variant.clusters) == [Some(&*variant.record.bundle)].into()
        };
        variants.map(|variants| variants.depends_on.clone()).unwrap_or_default() == self.dimensions
            && self.variants.iter().all(has)
    }

    /// Whether the source renders as it did at that delivery. An input that only a new cluster has does not count.
    pub(crate) fn repeats(&self, delivery: &Delivery, version: &SourceVersion) -> bool {
        let with_earlier = |Variant { record, .. }: &Variant| {
            Some(
                delivery.variants.iter().find(|earlier| earlier.input == record.input)?.bundle
                    == record.bundle,
            )
        };
        let are_same: Vec<_> = self.variants.iter().filter_map(with_earlier).collect();
        delivery.dimensions == hash::of_json(json!(self.dimensions))
            && !are_same.contains(&false)
            && (!are_same.is_empty() || delivery.version == *version)
    }

    /// A template's `bundle`, and its `workload.manifests`.
    pub(crate) fn to_template(&self) -> (BundleRef, Vec<Value>) {
        let to_variant = |Variant { record, summary, .. }: &Variant| {
            let (BundleRef { name, has_delete_hooks, .. }, _) =
                AppFiles::in_bundle(&summary.objects, record.bundle.clone());
            BundleVariant { input: record.input.clone(), name, has_delete_hooks }
        };
        let bundles: Vec<_> = self.variants.iter().map(to_variant).collect();
        let first = bundles.first().map(|first| first.name.clone()).unwrap_or_default();
        let (mut bundle, placeholders) =
            AppFiles::in_bundle(self.variants.iter().flat_map(|variant| &variant.summary.objects), first);
        if self.dimensions != VariantDimensions::default() {
            bundle.variants = Some(Box::new(BundleVariants { depends_on: self.dimensions.clone(), bundles }));
        }
        (bundle, placeholders)
    }
}

impl StoredRevision {
    pub(crate) fn inline(summary: Arc<BundleSummary>) -> Self {
        Self { reference: None, chooser: None, bundles: [(String::new(), Some(summary))].into() }
    }

    pub(crate) fn lost() -> Self {
        Self { reference: None, chooser: None, bundles: [(String::new(), None)].into() }
    }

    pub(crate) fn bundled(
        reference: BundleRef,
        bundles: BTreeMap<String, Option<Arc<BundleSummary>>>,
    ) -> Self {
        let chooser = reference.variants.clone().and_then(|variants| VariantChooser::new(*variants).ok());
        Self { reference: Some(reference), chooser, bundles }
    }

    pub(crate) fn reference(&self) -> Option<&BundleRef> {
        self.reference.as_ref()
    }

    /// The distinct bundles that it gives these clusters, with `None` for one that is lost.
    pub(crate) fn bundles_on(&self, clusters: &ClustersWithFacts) -> Vec<Option<&BundleSummary>> {
        self.names_on(clusters).into_iter().flatten().map(|name| self.bundles.get(name)?.as_deref()).collect()
    }

    pub(crate) fn credentials_on(&self, clusters: &ClustersWithFacts) -> CredentialValues {
        self.bundles_on(clusters)
            .into_iter()
            .flatten()
            .flat_map(|summary| summary.credentials.clone())
            .collect()
    }

    /// Has `None` if it has no bundle for one of the clusters. No clusters stand for all.
    fn names_on(&self, clusters: &ClustersWithFacts) -> BTreeSet<Option<&str>> {
        match self.chooser.as_ref().filter(|_| !clusters.is_empty()) {
            Some(chooser) => {
                clusters.iter().map(|(name, facts)| chooser.bundle_of(name, facts).ok()).collect()
            }
            None => self.bundles.keys().map(|name| Some(name.as_str())).collect(),
        }
    }
}
