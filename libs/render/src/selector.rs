//! Selects the clusters and the manifests that an override or a replica split applies to.

use serde_json::Value;
use windrose_api::selector::Matcher;
use windrose_api::work::{ManifestTarget, TargetClusterSelector};

use crate::ClusterFacts;

/// A compiled `clusterSelector`. The default matches every cluster.
#[derive(Debug, Default)]
pub(crate) struct ClusterMatcher {
    labels: Matcher,
    claims: Matcher,
    names: Vec<String>,
}

impl ClusterMatcher {
    pub(crate) fn compile(choice: Option<&TargetClusterSelector>) -> Result<Self, String> {
        let Some(TargetClusterSelector { label_selector, claim_selector, names }) = choice else {
            return Ok(Self::default());
        };
        let claims = claim_selector.as_ref().map(|selector| Matcher::new(&selector.match_expressions));
        Ok(Self {
            labels: label_selector
                .as_ref()
                .map(|selector| selector.compile())
                .transpose()?
                .unwrap_or_default(),
            claims: claims.transpose()?.unwrap_or_default(),
            names: names.clone(),
        })
    }

    pub(crate) fn matches(&self, cluster: &str, facts: &ClusterFacts) -> bool {
        (self.names.is_empty() || self.names.iter().any(|name| name == cluster))
            && self.labels.check(|key| facts.label(key)).is_ok()
            && self.claims.check(|name| facts.claim(name)).is_ok()
    }
}

/// The positions of the manifests that the target names. Naming none is an error, as it is probably a typo.
pub(crate) fn target_positions(
    target: Option<&ManifestTarget>,
    manifests: &[Value],
) -> Result<Vec<usize>, String> {
    let any = ManifestTarget::default();
    let ManifestTarget { api_version, kind, namespace, name } = target.unwrap_or(&any);
    let wanted = [
        ("/apiVersion", api_version),
        ("/kind", kind),
        ("/metadata/namespace", namespace),
        ("/metadata/name", name),
    ];
    let is_named = |manifest: &Value| {
        wanted
            .iter()
            .all(|(path, wanted)| wanted.as_deref().is_none_or(|expected| expected == text(manifest, path)))
    };
    let found: Vec<_> =
        (0..).zip(manifests).filter(|(_, manifest)| is_named(manifest)).map(|(at, _)| at).collect();
    if found.is_empty() { Err("names no manifest of the template".to_owned()) } else { Ok(found) }
}

/// Like "Deployment web".
pub(crate) fn describe(manifest: &Value) -> String {
    format!("{} {}", text(manifest, "/kind"), text(manifest, "/metadata/name"))
}

fn text<'a>(manifest: &'a Value, path: &str) -> &'a str {
    manifest.pointer(path).and_then(Value::as_str).unwrap_or_default()
}
