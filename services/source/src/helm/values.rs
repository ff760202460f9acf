//! Merges a chart's values for one input, and keeps track of those that are secret. No I/O.

use serde_json::{Value, json};
use windrose_api::work::{ClusterValue, TargetClusterSelector, VariantDimensions, VariantInput};
use windrose_app_files::helm_set::ValuePath;
use windrose_app_files::helm_values;
use windrose_render::{VariantInputs, placeholders};

/// One entry of `helm.values`, read.
pub(crate) struct ValuesLayer {
    pub name: String,
    pub selector: Option<TargetClusterSelector>,
    /// Set if `values` is the one value at this path.
    pub path: Option<ValuePath>,
    pub values: Value,
    /// Every text in it is a credential.
    pub is_secret: bool,
}

/// The values for one run of `helm`.
#[derive(Clone)]
pub(crate) struct ChartValues {
    pub merged: Value,
    pub(super) secrets: Vec<String>,
    /// Those that were set one by one.
    paths: Vec<ValuePath>,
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
                format!("{layer}: {{{{values.{name}}}}} is used, and {name} is not declared by --value or clusterValues")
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
        let mut all = Self { merged: json!({}), secrets: Vec::new(), paths: Vec::new() };
        for layer in
            layers.iter().filter(|layer| layer.selector.as_ref().is_none_or(|own| matching.contains(&own)))
        {
            let mut values = layer.values.clone();
            inputs.substitute(&mut values, input)?;
            all.secrets.extend(helm_values::credentials(&values, layer.is_secret));
            match &layer.path {
                Some(path) => path.set(&mut all.merged, values),
                None => helm_values::merge(&mut all.merged, values),
            }
            all.paths.extend(layer.path.clone());
        }
        // The name beside an `env[0].value` may have come in another layer.
        all.secrets.extend(helm_values::credentials(&all.merged, false));
        Ok(all)
    }

    /// Sets one value to a secret text. `path` is one that a probe has found.
    pub(super) fn pin(&mut self, path: &str, text: &[u8]) {
        let text = String::from_utf8_lossy(text).into_owned();
        ValuePath::parse(path).iter().for_each(|path| path.set(&mut self.merged, text.as_str().into()));
        self.secrets.push(text);
    }

    /// The arguments for the integers that were set one by one. Helm reads a number in a file as a float, which a chart
    /// prints as `1e+07`, and cannot compare with an integer.
    pub(super) fn integer_flags(&self) -> Vec<String> {
        let mut flags = Vec::new();
        for path in &self.paths {
            let value = path.get(&self.merged);
            let items = value
                .as_array()
                .into_iter()
                .flatten()
                .enumerate()
                .map(|(index, item)| (format!("[{index}]"), item));
            for (index, value) in items.chain([(String::new(), value)]) {
                let number = value.as_i64().filter(|number| !self.secrets.contains(&number.to_string()));
                flags.extend(number.map(|number| format!("--set={}{index}={number}", path.as_str())));
            }
        }
        flags
    }
}
