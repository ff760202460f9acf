//! Merges a chart's values for one input, and keeps track of those that are secret. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};
use windrose_api::work::{ClusterValue, TargetClusterSelector, VariantDimensions, VariantInput};
use windrose_app_files::{AppFiles, helm_values};
use windrose_bundle::outline;
use windrose_render::{VariantInputs, placeholders};

/// Masking a shorter text would make all else unreadable.
const MIN_SECRET_BYTES: usize = 4;

/// One entry of `helm.values`, read.
pub(crate) struct ValuesLayer {
    pub name: String,
    pub selector: Option<TargetClusterSelector>,
    pub values: Value,
    /// It is from a Secret.
    pub is_secret: bool,
}

/// The values for one run of `helm`.
#[derive(Clone)]
pub(crate) struct ChartValues {
    pub merged: Value,
    secrets: Vec<String>,
}

/// What about a cluster these values depend on. `declared` is the replica set's `clusterValues`.
pub(crate) fn dimensions_of(
    layers: &[ValuesLayer],
    declared: &[ClusterValue],
) -> Result<VariantDimensions, String> {
    let mut dimensions = VariantDimensions::default();
    for ValuesLayer { name: layer, selector, values, .. } in layers {
        dimensions.selectors.extend(selector.clone().filter(|new| !dimensions.selectors.contains(new)));
        let text = values.to_string();
        dimensions.kubernetes_version |= text.contains("KubeVersion");
        for name in placeholders(&text) {
            let value = declared.iter().find(|value| value.name == name);
            let value = value.ok_or_else(|| {
                format!("{layer}: {{{{values.{name}}}}} is used, and {name} is not declared")
            })?;
            dimensions.values.extend(Some(value.clone()).filter(|new| !dimensions.values.contains(new)));
        }
    }
    Ok(dimensions)
}

impl ChartValues {
    /// Fails if the `input` lacks a value that its layers use.
    pub(crate) fn new(
        layers: &[ValuesLayer],
        inputs: &VariantInputs,
        input: &VariantInput,
    ) -> Result<Self, String> {
        let matching: Vec<_> =
            input.selectors.iter().filter_map(|&at| inputs.dimensions.selectors.get(at)).collect();
        let mut all = Self { merged: json!({}), secrets: Vec::new() };
        for layer in
            layers.iter().filter(|layer| layer.selector.as_ref().is_none_or(|own| matching.contains(&own)))
        {
            let mut values = layer.values.clone();
            inputs.substitute(&mut values, input)?;
            all.secrets.extend(helm_values::credentials(&values, layer.is_secret));
            helm_values::merge(&mut all.merged, values);
        }
        Ok(all)
    }

    /// Sets one value to a secret text.
    pub(super) fn pin(&mut self, path: &str, text: &[u8]) {
        let text = String::from_utf8_lossy(text).into_owned();
        helm_values::merge(&mut self.merged, helm_values::at_path(path, text.as_str().into()));
        self.secrets.push(text);
    }

    /// The forms in which a chart may write the secret values, the longest first. It may indent each line.
    pub(super) fn secret_texts(&self) -> Vec<String> {
        let is_long = |text: &&str| text.len() >= MIN_SECRET_BYTES;
        let secrets = self.secrets.iter().map(String::as_str).filter(is_long);
        let lines = secrets.clone().flat_map(str::lines).map(str::trim).filter(is_long).map(str::to_owned);
        let distinct: BTreeSet<_> = lines.chain(secrets.map(|text| BASE64.encode(text))).collect();
        let mut texts = Vec::from_iter(distinct);
        texts.sort_by_key(|text| Reverse(text.len()));
        texts
    }
}

/// Those of the `texts` that are in an object other than a Secret.
pub(super) fn outside_secrets(mut texts: Vec<String>, files: &AppFiles) -> Vec<String> {
    texts.retain(|text| {
        let quoted = json!(text).to_string();
        let escaped = &quoted[1..quoted.len() - 1];
        files
            .contents
            .all()
            .any(|manifest| manifest.get().contains(escaped) && outline(manifest)["kind"] != "Secret")
    });
    texts
}
