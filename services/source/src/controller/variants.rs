//! Renders a source once for each distinct input that its clusters have.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::Semaphore;
use windrose_api::work::{BundleVariants, VariantDimensions, VariantInput};
use windrose_controller::Key;
use windrose_render::{ClustersWithFacts, VariantInputs};

use super::cache::SeenClusters;
use super::deliver::Attempt;
use super::summaries::Summaries;
use super::{PollError, SourceController};
use crate::fetch::{FetchError, Files, Location};
use crate::folder::blocking;
use crate::helm::{
    Chart, ChartValues, Dependency, HelmInput, HelmRelease, RenderedChart, ValuesLayer, dimensions_of,
};
use crate::metrics::count_render;
use crate::render::{ObjectSettings, SourceFolder};
use crate::rendering::{DeliveredVariant, Rendering, StoredRevision, Variant};

/// Limits how many apps are in memory at once.
static RENDER_PERMITS: Semaphore = Semaphore::const_new(3);
/// Fan-out opens all the bundles of a revision at once.
const MAX_VARIANTS_BYTES: usize = 128 << 20;
const DEPENDENCY_RETRY: Duration = Duration::from_millis(50);

/// The clusters that have each input.
type ClusterGroups = BTreeMap<VariantInput, ClustersWithFacts>;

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

    async fn gather_chart(
        &self,
        attempt: &mut Attempt<'_>,
        files: &Files,
        folder: &SourceFolder,
    ) -> Result<GatheredChart, PollError> {
        let root = files.folder().await?;
        let path = root.path().join(&folder.path);
        let layers = self.values_layers(attempt, root.path(), &path).await?;
        let is_packaged = matches!(files, Files::Unpacked(_));
        let mut chart = blocking(move || Chart::copy(root.path(), &path, is_packaged)).await?;
        for dependency in std::mem::take(&mut chart.missing) {
            let unpacked = self.fetch_dependency(attempt, &dependency).await?.folder().await?;
            chart =
                blocking(move || chart.add_dependency(&dependency, unpacked.path()).map(|()| chart)).await?;
        }
        Ok(GatheredChart { chart, layers })
    }

    /// Waits for a repository that is busy, since all that has been gathered would be lost.
    async fn fetch_dependency(
        &self,
        attempt: &mut Attempt<'_>,
        dependency: &Dependency,
    ) -> Result<Files, PollError> {
        let location = Location::of_dependency(&dependency.repository, &dependency.name, &dependency.version);
        let mut repositories = attempt.source.helm.iter().flat_map(|helm| &helm.repositories);
        let own = repositories
            .find(|given| given.url.trim_end_matches('/') == dependency.repository.trim_end_matches('/'));
        let credentials = match own {
            Some(given) => self.credentials(attempt.key, Some(&given.secret_name)).await?,
            None => attempt.credentials.passed_on(&attempt.location.url, &location.url),
        };
        loop {
            let poll = &mut attempt.dependencies;
            match async { self.repositories.locate(&location, &credentials, poll).await?.files(&[]).await }
                .await
            {
                Ok(files) => return Ok(files),
                Err(FetchError::Busy) => tokio::time::sleep(DEPENDENCY_RETRY).await,
                Err(FetchError::Failed(why)) => {
                    return Err(PollError::Fetch(format!("the dependency {}: {why}", dependency.name)));
                }
            }
        }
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
        let naming_key = self.bundles.naming_key().await.context("reading the hub's naming key")?;
        let delivered = attempt.replica_set.delivery.as_ref().map_or(&[][..], |delivery| &delivery.variants);
        // Every variant gets the same generated credentials, so that a cluster can move from one to another.
        let mut shared = attempt.remembered.clone();
        let hash_of = |layer: &ValuesLayer| {
            naming_key.name_of(&attempt.key.namespace, layer.values.to_string().as_bytes())
        };
        let values =
            layers.iter().map(|layer| (layer.name.clone(), hash_of(layer)[..8].to_owned())).collect();
        let warnings = chart.warnings(&settings.api_versions);
        let mut rendering = Rendering { dimensions, variants: Vec::new(), values, warnings };
        for (input, clusters) in groups {
            let for_clusters =
                |why: String| clusters.first().map_or(why.clone(), |(name, _)| format!("for {name}: {why}"));
            let values = match ChartValues::new(&layers, &inputs, &input) {
                Ok(values) => values,
                Err(why) => {
                    left_out.get_or_insert_with(|| for_clusters(why));
                    continue;
                }
            };
            let helm_input = HelmInput { values, kubernetes_version: input.kubernetes_version.clone() };
            // A reader must not be able to test guesses at a secret value against it.
            let fingerprint =
                naming_key.name_of(&attempt.key.namespace, release.describe(&helm_input).as_bytes());
            let known = rendering
                .variants
                .iter()
                .map(|variant| &variant.record)
                .chain(delivered)
                .find(|record| record.fingerprint == fingerprint)
                .cloned();
            let stored = match &known {
                Some(record) => summaries.get(&record.bundle).await?,
                None => None,
            };
            let (record, summary) = if let Some((record, summary)) = known.zip(stored) {
                (DeliveredVariant { input, ..record }, summary)
            } else {
                let _permit = RENDER_PERMITS.acquire().await;
                let mut running = shared.clone();
                running.extend(current.into_iter().flat_map(|current| current.credentials_on(&clusters)));
                let rendered = release.render(&helm_input, &running).await;
                count_render("helm", &rendered);
                let RenderedChart { files, generated } = rendered.map_err(for_clusters)?;
                let (bundle, summary) = summaries.add(files.contents).await?;
                (DeliveredVariant::new(input, fingerprint, bundle, generated, files.warnings), summary)
            };
            for (id, text) in record.generated_in(&summary) {
                shared.entry(id).or_insert(text);
            }
            rendering.variants.push(Variant { record, clusters, summary });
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

/// A chart with its dependencies, and its values.
struct GatheredChart {
    chart: Chart,
    layers: Vec<ValuesLayer>,
}

fn object_settings(Attempt { key, source, .. }: &Attempt<'_>) -> ObjectSettings {
    ObjectSettings {
        namespace: source.target_namespace.clone().unwrap_or_else(|| key.namespace.to_string()),
        allows_unknown_fields: source.allow_unknown_fields,
    }
}
