//! Which of a chart's bundles a cluster gets. The source service renders for the inputs that fan-out then looks up.

use windrose_api::work::{BundleVariant, BundleVariants, ValueSource, VariantDimensions, VariantInput};

use crate::ClusterFacts;
use crate::renderer::SizeBudget;
use crate::selector::ClusterMatcher;
use crate::values::{DeclaredValues, why_missing};

/// Compiled [`VariantDimensions`].
#[derive(Debug)]
pub struct VariantInputs {
    pub dimensions: VariantDimensions,
    selectors: Vec<ClusterMatcher>,
    values: DeclaredValues,
}

/// Compiled [`BundleVariants`].
#[derive(Debug)]
pub struct VariantChooser {
    inputs: VariantInputs,
    bundles: Vec<BundleVariant>,
}

impl VariantInputs {
    pub fn new(dimensions: VariantDimensions) -> Result<Self, String> {
        if let Some(secret) = dimensions.values.iter().find(|value| value.from == ValueSource::Secret) {
            return Err(format!(
                "the value {} is from a Secret; give the chart that Secret itself",
                secret.name
            ));
        }
        let selectors = dimensions.selectors.iter().map(|selector| ClusterMatcher::compile(Some(selector)));
        Ok(Self {
            selectors: selectors
                .collect::<Result<_, _>>()
                .map_err(|why| format!("clusterSelector: {why}"))?,
            values: DeclaredValues::compile(&dimensions.values, &[]).map_err(|fault| fault.problem)?,
            dimensions,
        })
    }

    /// The error says why no chart can be rendered for the cluster.
    pub fn of(&self, cluster: &str, facts: &ClusterFacts) -> Result<VariantInput, String> {
        let mut input = VariantInput::default();
        for (value, text) in self.dimensions.values.iter().zip(self.values.resolve(cluster, facts)) {
            let Some(text) = text else { continue };
            // A cluster sets its own claims, and a chart may run a value as a template or write it as YAML.
            if text.contains("{{") || text.contains(char::is_control) {
                return Err(format!(
                    "the value {} has a line break or {{{{, which no chart is given",
                    value.name
                ));
            }
            input.values.insert(value.name.clone(), text.into());
        }
        let selectors = self.selectors.iter().enumerate();
        input.selectors =
            selectors.filter(|(_, selector)| selector.matches(cluster, facts)).map(|(at, _)| at).collect();
        if self.dimensions.kubernetes_version {
            let version = facts.kubernetes_version.as_deref().and_then(MinorVersion::parse);
            let MinorVersion { major, minor, distribution } = version
                .ok_or("its agent has not reported the version of Kubernetes, which the chart needs")?;
            input.kubernetes_version = Some(format!("v{major}.{minor}.0{distribution}"));
        }
        Ok(input)
    }

    /// Puts the input's text in place of each `{{values.NAME}}`.
    pub fn substitute(&self, json: &mut serde_json::Value, input: &VariantInput) -> Result<(), String> {
        let texts = self.dimensions.values.iter().map(|value| input.values.get(&value.name));
        let resolved = texts.map(|text| text.map(|text| text.as_str().into())).collect();
        self.values.substitute(json, &resolved, &mut SizeBudget::default())
    }
}

impl VariantChooser {
    /// Why a cluster with a new input has no bundle.
    pub const NOT_RENDERED: &str =
        "the chart has not been rendered for its values and its version of Kubernetes";

    pub fn new(BundleVariants { depends_on, bundles }: BundleVariants) -> Result<Self, String> {
        Ok(Self { inputs: VariantInputs::new(depends_on)?, bundles })
    }

    /// The name of the cluster's bundle. Like a Helm release, a cluster that is upgraded keeps what it has until the
    /// chart is rendered again.
    pub fn bundle_of(&self, cluster: &str, facts: &ClusterFacts) -> Result<&str, String> {
        let wanted = self.inputs.of(cluster, facts)?;
        let newest = MinorVersion::of(&wanted);
        let fits = |input: &VariantInput| {
            let versions = MinorVersion::of(input).zip(newest);
            (&input.selectors, &input.values) == (&wanted.selectors, &wanted.values)
                && versions
                    .is_none_or(|(own, newest)| own.distribution == newest.distribution && own <= newest)
        };
        let fitting = self.bundles.iter().filter(|variant| fits(&variant.input));
        let chosen = fitting.max_by_key(|variant| MinorVersion::of(&variant.input));
        chosen.map(|variant| &*variant.name).ok_or_else(|| {
            let missing =
                self.inputs.dimensions.values.iter().find(|value| !wanted.values.contains_key(&value.name));
            missing.map_or_else(|| Self::NOT_RENDERED.to_owned(), why_missing)
        })
    }
}

/// A version of Kubernetes without its patch and its build, which would give most clusters a variant of their own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MinorVersion<'a> {
    major: u16,
    minor: u16,
    /// Like `-gke` or `+k3s`. Some charts look for it.
    distribution: &'a str,
}

impl<'a> MinorVersion<'a> {
    fn of(input: &'a VariantInput) -> Option<Self> {
        Self::parse(input.kubernetes_version.as_deref()?)
    }

    fn parse(text: &'a str) -> Option<Self> {
        const DISTRIBUTIONS: [&str; 6] = ["-eks", "-gke", "-aliyun", "+k3s", "+k0s", "+rke2"];
        let mut numbers = text.trim_start_matches('v').split(['.', '-', '+']).map(str::parse);
        let distribution = DISTRIBUTIONS.into_iter().find(|name| text.contains(name)).unwrap_or_default();
        Some(Self { major: numbers.next()?.ok()?, minor: numbers.next()?.ok()?, distribution })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_cluster_gets_the_bundle_of_its_input_or_of_an_earlier_minor_version() {
        let bundle = |name, selectors: &[usize], version| json!({"name": name, "input": {"selectors": selectors, "values": {"zone": "a"}, "kubernetesVersion": version}});
        let variants = json!({
            "dependsOn": {
                "selectors": [{"labelSelector": {"matchLabels": {"env": "prod"}}}],
                "values": [{"name": "zone", "from": "Claim", "key": "zone"}],
                "kubernetesVersion": true,
            },
            "bundles": [
                bundle("old", &[], "v1.9.0"), bundle("new", &[], "v1.33.0"), bundle("prod", &[0], "v1.33.0-eks"),
            ],
        });
        let chooser = VariantChooser::new(serde_json::from_value(variants).unwrap()).unwrap();
        for (env, zone, version, expected) in [
            ("dev", "a", "v1.32.7", "old"),
            ("dev", "a", "v1.33.1", "new"),
            ("dev", "a", "v1.35.0-rc.1", "new"),
            ("prod", "a", "v1.33.4-eks-1a2b3c", "prod"),
            ("prod", "a", "v1.33.4", "the chart has not been rendered"),
            ("prod", "a", "v1.32.0-eks-1", "the chart has not been rendered"),
            ("dev", "b", "v1.33.0", "the chart has not been rendered"),
            ("dev", "", "v1.33.0", "the value zone needs the claim zone"),
            ("dev", "{{ .Values }}", "v1.33.0", "the value zone has a line break or {{"),
            ("dev", "a", "", "its agent has not reported"),
        ] {
            let claims = Vec::from_iter((!zone.is_empty()).then(|| json!({"name": "zone", "value": zone})));
            let status = json!({"clusterClaims": claims, "version": {"kubernetes": version}});
            let facts =
                serde_json::from_value(json!({"metadata": {"labels": {"env": env}}, "status": status}));
            let chosen = chooser.bundle_of("c", &facts.unwrap()).map_or_else(|why| why, str::to_owned);
            assert!(chosen.starts_with(expected), "{env} {zone} {version}: {chosen}");
        }
    }
}
