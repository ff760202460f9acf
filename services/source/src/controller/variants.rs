//! Renders a source once for each distinct input that its clusters have.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::Semaphore;
use windrose_api::work::{BundleVariants, VariantDimensions, VariantInput};
use windrose_bundle::NamingKey;
use windrose_controller::Key;
use windrose_render::{ClustersWithFacts, VariantInputs};

use super::cache::SeenClusters;
use super::deliver::Attempt;
use super::gather::GatheredChart;
use super::summaries::Summaries;
use super::{PollError, SourceController};
use crate::fetch::Files;
use crate::helm::{
    ChartValues, CredentialValues, HelmInput, HelmRelease, RenderedChart, ValuesLayer, dimensions_of,
    mark_secrets,
};
use crate::metrics::count_render;
use crate::render::{ObjectSettings, SourceFolder};
use crate::rendering::{DeliveredVariant, Rendering, StoredRevision, Variant};

/// Limits how many apps are in memory at once.
static RENDER_PERMITS: Semaphore = Semaphore::const_new(3);
/// Fan-out opens all the bundles of a revision at once.
const MAX_VARIANTS_BYTES: usize = 128 << 20;

/// The clusters that have each input.
type ClusterGroups = BTreeMap<VariantInput, ClustersWithFacts>;

/// Gives each input of one release its variant.
struct VariantRenderer<'a> {
    release: HelmRelease<'a>,
    namespace: &'a str,
    naming_key: NamingKey,
    current: Option<&'a StoredRevision>,
    /// Those of the last delivery, and those rendered since.
    known: Vec<DeliveredVariant>,
    /// Every variant gets the same generated credentials, so that a cluster can move from one to another.
    shared: CredentialValues,
}

impl SourceController {
    /// `current` is the revision in the replica set's spec.
    pub(super) async fn render(
        &self,
        attempt: &mut Attempt<'_>,
        files: &Files,
        current: Option<&StoredRevision>,
        summaries: &mut Summaries<'_>,
    ) -> Result<Rendering, PollError> {
        let folder = SourceFolder::open(files, &attempt.location.path).await?;
        attempt.only_path = folder.reads_only_itself().then(|| folder.path.clone());
        if folder.is_chart() {
            let chart = self.gather_chart(attempt, files, &folder).await?;
            return self.render_chart(attempt, chart, current, summaries).await;
        }
        if attempt.source.helm.is_some() {
            return Err("it has settings for Helm, but no Chart.yaml at its path".to_owned().into());
        }
        let _permit = RENDER_PERMITS.acquire().await;
        let rendered = folder.render(files, object_settings(attempt), &self.options.kustomize).await?;
        let (bundle, summary) = summaries.add(rendered.contents).await?;
        let record = DeliveredVariant::new(
            VariantInput::default(),
            bundle.clone(),
            bundle,
            Vec::new(),
            rendered.warnings,
        );
        Ok(Rendering {
            variants: vec![Variant { record, clusters: Vec::new(), summary }],
            ..Rendering::default()
        })
    }

    pub(super) fn selected_clusters(&self, key: &Key) -> Option<ClustersWithFacts> {
        self.cache.lock().selected_clusters(key)
    }

    async fn render_chart(
        &self,
        attempt: &mut Attempt<'_>,
        GatheredChart { chart, layers }: GatheredChart,
        current: Option<&StoredRevision>,
        summaries: &mut Summaries<'_>,
    ) -> Result<Rendering, PollError> {
        let settings = attempt.source.helm.clone().unwrap_or_default();
        let mut dimensions = dimensions_of(&layers, &attempt.replica_set.cluster_values)?;
        dimensions.kubernetes_version |= chart.reads_kubernetes_version();
        let inputs = Arc::new(VariantInputs::new(dimensions.clone())?);
        let (groups, mut left_out) = self.group_clusters(attempt, &inputs)?;
        let release = HelmRelease {
            program: &self.options.helm,
            chart: &chart,
            settings: &settings,
            name: settings.release_name.as_deref().unwrap_or(&attempt.key.name),
            objects: &object_settings(attempt),
        };
        let mut renderer = VariantRenderer {
            release,
            namespace: &attempt.key.namespace,
            naming_key: self.bundles.naming_key().await.context("reading the hub's naming key")?,
            current,
            known: attempt
                .replica_set
                .delivery
                .iter()
                .flat_map(|delivery| delivery.variants.clone())
                .collect(),
            shared: attempt.remembered.clone(),
        };
        let hash_of = |layer: &ValuesLayer| renderer.keyed_hash(&layer.values.to_string())[..8].to_owned();
        let values = layers.iter().map(|layer| (layer.name.clone(), hash_of(layer))).collect();
        let warnings = chart.warnings(&settings.api_versions);
        let mut rendering = Rendering { dimensions, variants: Vec::new(), values, warnings };
        for (input, clusters) in groups {
            match ChartValues::new(&layers, &inputs, &input) {
                Ok(values) => {
                    rendering.variants.push(renderer.variant(input, values, clusters, summaries).await?);
                }
                Err(why) => _ = left_out.get_or_insert_with(|| for_clusters(&clusters, why)),
            }
            if rendering.bytes() > MAX_VARIANTS_BYTES {
                return Err(format!("its variants come to more than {} MiB", MAX_VARIANTS_BYTES >> 20).into());
            }
        }
        match left_out {
            why if rendering.variants.is_empty() => Err(why
                .unwrap_or_else(|| "the chart depends on the clusters, and none is selected".to_owned())
                .into()),
            why => {
                rendering.warnings.splice(0..0, why.map(|why| format!("the chart is not rendered {why}")));
                Ok(rendering)
            }
        }
    }

    /// Also says why the first cluster that has no input has none.
    fn group_clusters(
        &self,
        attempt: &mut Attempt<'_>,
        inputs: &Arc<VariantInputs>,
    ) -> Result<(ClusterGroups, Option<String>), PollError> {
        if inputs.dimensions == VariantDimensions::default() {
            return Ok(([(VariantInput::default(), Vec::new())].into(), None));
        }
        let clusters = self.selected_clusters(attempt.key).ok_or(PollError::Unscheduled)?;
        attempt.clusters = Some(SeenClusters::new(inputs.clone(), &clusters));
        let mut groups = ClusterGroups::new();
        let mut left_out = None;
        for (name, facts) in clusters {
            match inputs.of(&name, &facts) {
                Ok(input) => groups.entry(input).or_default().push((name, facts)),
                Err(why) => _ = left_out.get_or_insert_with(|| format!("for {name}: {why}")),
            }
        }
        if groups.len() > BundleVariants::MAX {
            return Err(PollError::Render(format!(
                "its clusters have {} distinct sets of values and versions of Kubernetes, and the limit is {}; put what \
                 differs for each cluster into spec.overrides",
                groups.len(),
                BundleVariants::MAX
            )));
        }
        Ok((groups, left_out))
    }
}

impl VariantRenderer<'_> {
    /// Renders only if no bundle has been made from the same chart and values.
    async fn variant(
        &mut self,
        input: VariantInput,
        values: ChartValues,
        clusters: ClustersWithFacts,
        summaries: &mut Summaries<'_>,
    ) -> Result<Variant, PollError> {
        let helm_input = HelmInput { values, kubernetes_version: input.kubernetes_version.clone() };
        let fingerprint = self.keyed_hash(&self.release.describe(&helm_input));
        if let Some(record) = self.known.iter().rfind(|record| record.fingerprint == fingerprint)
            && let Some(summary) = summaries.get(&record.bundle).await?
        {
            return Ok(Variant { record: DeliveredVariant { input, ..record.clone() }, clusters, summary });
        }
        let _permit = RENDER_PERMITS.acquire().await;
        let mut running = self.shared.clone();
        running.extend(self.current.into_iter().flat_map(|current| current.credentials_on(&clusters)));
        let rendered = self.release.render(&helm_input, &running).await;
        count_render("helm", &rendered);
        let RenderedChart { mut files, generated } = rendered.map_err(|why| for_clusters(&clusters, why))?;
        mark_secrets(&mut files.contents, &generated, &self.shared);
        let (bundle, summary) = summaries.add(files.contents).await?;
        let record = DeliveredVariant::new(input, fingerprint, bundle, generated, files.warnings);
        for (id, text) in record.generated_in(&summary) {
            self.shared.entry(id).or_insert(text);
        }
        self.known.push(record.clone());
        Ok(Variant { record, clusters, summary })
    }

    /// A reader of the replica set cannot test guesses at a secret value against it.
    fn keyed_hash(&self, text: &str) -> String {
        self.naming_key.name_of(self.namespace, text.as_bytes())
    }
}

/// Names one of the clusters that a problem is about.
fn for_clusters(clusters: &ClustersWithFacts, why: String) -> String {
    clusters.first().map(|(name, _)| format!("for {name}: {why}")).unwrap_or(why)
}

fn object_settings(Attempt { key, source, .. }: &Attempt<'_>) -> ObjectSettings {
    ObjectSettings {
        namespace: source.target_namespace.clone().unwrap_or_else(|| key.namespace.to_string()),
        allows_unknown_fields: source.allow_unknown_fields,
    }
}
