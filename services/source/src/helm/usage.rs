//! What a chart's templates ask of the cluster and of chance, as far as their text shows. No I/O.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use windrose_api::message::truncated_list;

use super::chart::METADATA_FILE;

/// The groups with a dot that Kubernetes itself serves, each without `.k8s.io`.
const BUILT_IN_GROUPS: &str = "admissionregistration apiextensions apiregistration authentication authorization \
                               certificates coordination discovery events flowcontrol.apiserver networking node \
                               rbac.authorization resource scheduling storage";
/// Without a cluster, Helm knows only groups and versions. A chart that asks for one of these kinds would then fall
/// back to a version that Kubernetes has removed.
const BUILT_IN_KINDS: &str = "apiregistration.k8s.io/v1 apiregistration.k8s.io/v1/APIService apps/v1/Deployment \
                              apps/v1/StatefulSet apps/v1/DaemonSet autoscaling/v2/HorizontalPodAutoscaler \
                              batch/v1/CronJob networking.k8s.io/v1/Ingress networking.k8s.io/v1/IngressClass \
                              networking.k8s.io/v1/NetworkPolicy policy/v1/PodDisruptionBudget";

static LOOKUP: LazyLock<Regex> = LazyLock::new(|| regex(r#"[({=|]-?\s*lookup\s+["$(.]"#));
static API_QUESTION: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"APIVersions\.Has\s+"([-./A-Za-z0-9]{1,200})""#));
static VERSION_CONSTRAINT: LazyLock<Regex> = LazyLock::new(|| regex(r"(?m)^kubeVersion:.*[0-9]"));
pub(super) static GENERATOR: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"(?-u:\b)(rand(Alpha|Ascii|Bytes|Int|Numeric)|gen(CA|PrivateKey|SelfSigned|Signed)|uuidv4|shuffle|now)",
    )
});

#[derive(Default)]
pub(super) struct ChartUsage {
    pub reads_kubernetes_version: bool,
    /// It may render differently each time.
    pub generates: bool,
    /// The first file that calls `lookup`.
    lookup: Option<String>,
    /// Like `policy/v1/PodDisruptionBudget`.
    asked_apis: BTreeSet<String>,
    /// The dependencies that have a range of versions, and no lock.
    pub unlocked: BTreeSet<String>,
}

#[allow(clippy::expect_used, reason = "the patterns are constants, and the tests use each")]
pub(super) fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

impl ChartUsage {
    pub(super) fn scan(&mut self, path: &Path, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes);
        if path.ends_with(METADATA_FILE) {
            self.reads_kubernetes_version |= VERSION_CONSTRAINT.is_match(&text);
        }
        // `tpl` can make a template of any file or value.
        if !text.contains("{{") || path.extension().is_some_and(|extension| extension == "md") {
            return;
        }
        self.reads_kubernetes_version |= text.contains("KubeVersion");
        self.generates |= GENERATOR.is_match(&text);
        if self.lookup.is_none() && LOOKUP.is_match(&text) {
            self.lookup = Some(path.display().to_string());
        }
        self.asked_apis.extend(API_QUESTION.captures_iter(&text).map(|found| found[1].to_owned()).take(500));
    }

    /// What Helm is to be told that the clusters have, where they have the `given` APIs beside those of Kubernetes.
    pub(super) fn api_versions<'a>(&'a self, given: &'a [String]) -> Vec<&'a str> {
        let asked = self.asked_apis.iter().filter(|api| is_served(api, given));
        given.iter().chain(asked).map(String::as_str).chain(BUILT_IN_KINDS.split_whitespace()).collect()
    }

    pub(super) fn warnings(&self, given: &[String]) -> Vec<String> {
        let listed =
            |names: Vec<&String>| (!names.is_empty()).then(|| truncated_list(&names, 3, names.len()));
        let denied = self.asked_apis.iter().filter(|api| !is_built_in(api) && !is_served(api, given));
        let warnings = [
            self.lookup.as_ref().map(|file| format!("{file} calls lookup, which finds nothing here")),
            listed(denied.collect()).map(|apis| {
                format!("the chart is told that clusters lack {apis}, unless helm.apiVersions has them")
            }),
            listed(self.unlocked.iter().collect()).map(|names| {
                format!("no Chart.lock pins {names}, so the chart's next change takes the highest version")
            }),
        ];
        warnings.into_iter().flatten().collect()
    }
}

fn is_built_in(api: &str) -> bool {
    let group = api.split('/').next().unwrap_or_default();
    let is_listed = |name| BUILT_IN_GROUPS.split_whitespace().any(|known| known == name);
    !group.contains('.') || group.strip_suffix(".k8s.io").is_some_and(is_listed)
}

fn is_served(api: &str, given: &[String]) -> bool {
    let is_stable = !api.contains("alpha") && !api.contains("beta");
    let is_given = |given: &String| {
        api.strip_prefix(given.as_str()).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    (is_built_in(api) && is_stable) || given.iter().any(is_given)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_is_told_of_stable_and_given_apis_and_the_others_get_a_warning() {
        let apis = [
            "storage.k8s.io/v1/CSIDriver",
            "policy/v1beta1/PodSecurityPolicy",
            "a.example.com/v1/A",
            "b.example.com/v1",
        ];
        let mut usage = ChartUsage::default();
        for api in apis {
            usage.scan(
                Path::new("templates/a.yaml"),
                format!("{{{{ .Capabilities.APIVersions.Has {api:?} }}}}").as_bytes(),
            );
        }
        usage.scan(Path::new("Chart.yaml"), b"kubeVersion: '>=1.25'");
        let given = ["a.example.com/v1".to_owned()];
        assert_eq!(apis.map(|api| usage.api_versions(&given).contains(&api)), [true, false, true, false]);
        assert!(usage.reads_kubernetes_version && !usage.generates);
        assert!(usage.warnings(&given).concat().contains("clusters lack b.example.com/v1,"));
    }
}
