//! The annotations that control how a manifest is applied: Helm's, Argo CD's and our own.

use serde::Deserialize;
use serde_json::Value;

/// Set to `true`, this lets an agent delete and recreate the object where a change cannot be made in place.
pub const ALLOW_REPLACE_ANNOTATION: &str = "windrose.dev/allow-replace";
/// On a Secret: the keys that a chart has made up, like `password=auth.password,salt`, each with the value that would
/// set it. An agent never changes them in a Secret that is older than its work.
pub const GENERATED_KEYS_ANNOTATION: &str = "windrose.dev/generated-keys";

const HELM_HOOK: &str = "helm.sh/hook";
const ARGO_HOOK: &str = "argocd.argoproj.io/hook";

/// The raw values of the annotations that [`Directives`] are parsed from.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct DirectiveAnnotations {
    #[serde(rename = "helm.sh/hook")]
    helm_hook: Option<String>,
    #[serde(rename = "helm.sh/hook-weight")]
    helm_weight: Option<String>,
    #[serde(rename = "helm.sh/hook-delete-policy")]
    helm_delete_policy: Option<String>,
    #[serde(rename = "helm.sh/resource-policy")]
    helm_resource_policy: Option<String>,
    #[serde(rename = "argocd.argoproj.io/hook")]
    argo_hook: Option<String>,
    #[serde(rename = "argocd.argoproj.io/sync-wave")]
    argo_wave: Option<String>,
    #[serde(rename = "argocd.argoproj.io/hook-delete-policy")]
    argo_delete_policy: Option<String>,
    #[serde(rename = "argocd.argoproj.io/sync-options")]
    argo_sync_options: Option<String>,
    #[serde(rename = "windrose.dev/allow-replace")]
    allow_replace: Option<String>,
}

/// How a manifest's annotations ask for it to be applied and pruned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Directives {
    pub hook: Option<Hook>,
    /// The sync wave, or a hook's weight. Lower ones come first.
    pub wave: i32,
    /// The object stays on the cluster when it leaves its work.
    pub keep: bool,
    pub allow_replace: bool,
}

/// When a hook runs, and when its object is deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hook {
    pub style: HookStyle,
    /// Empty for a hook that never runs, such as a Helm test.
    pub events: Vec<HookEvent>,
    pub delete_before_creation: bool,
    pub delete_on_success: bool,
    pub delete_on_failure: bool,
}

/// The tool whose annotation made the object a hook. With both, Argo CD's wins, as it does in Argo CD.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookStyle {
    Helm,
    Argo,
}

/// A point in a work's lifecycle at which hooks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookEvent {
    PreInstall,
    PostInstall,
    PreUpgrade,
    PostUpgrade,
    PreRollback,
    PostRollback,
    PreDelete,
    PostDelete,
    /// The hook runs together with the objects of its sync wave.
    Sync,
    SyncFail,
}

impl Directives {
    pub fn of_manifest(manifest: &Value) -> Self {
        Self::new(&DirectiveAnnotations::of_manifest(manifest))
    }

    pub fn new(annotations: &DirectiveAnnotations) -> Self {
        let hook = annotations.hook();
        let weight = annotations.helm_weight.as_ref().filter(|_| hook.is_some());
        let has_option =
            |option: &str| list_entries(&annotations.argo_sync_options).any(|word| word == option);
        Self {
            wave: annotations.argo_wave.as_ref().or(weight).and_then(|text| number(text)).unwrap_or(0),
            keep: list_entries(&annotations.helm_resource_policy).any(|word| word == "keep")
                || has_option("prune=false")
                || has_option("delete=false"),
            allow_replace: list_entries(&annotations.allow_replace).any(|word| word == "true")
                || has_option("force=true"),
            hook,
        }
    }
}

impl Hook {
    /// Whether the hook runs on an install or an upgrade.
    pub fn runs_on_deploy(&self) -> bool {
        use HookEvent::{PostInstall, PostUpgrade, PreInstall, PreUpgrade, Sync};
        self.events
            .iter()
            .any(|event| [PreInstall, PostInstall, PreUpgrade, PostUpgrade, Sync].contains(event))
    }

    pub fn runs_on_delete(&self) -> bool {
        self.events.iter().any(|event| matches!(event, HookEvent::PreDelete | HookEvent::PostDelete))
    }
}

impl HookEvent {
    /// The event's name for messages, as the hook's own annotation spells it.
    pub fn name(self, style: HookStyle) -> &'static str {
        let name_in = |(name, events): &(&'static str, &[Self])| events.contains(&self).then_some(*name);
        style.events().iter().find_map(name_in).unwrap_or_default()
    }
}

impl HookStyle {
    /// The events that this tool's hook annotation can name.
    pub fn event_names(self) -> impl Iterator<Item = &'static str> {
        self.events().iter().filter(|(_, events)| !events.is_empty()).map(|(name, _)| *name)
    }

    fn events(self) -> &'static [(&'static str, &'static [HookEvent])] {
        use HookEvent::*;
        match self {
            Self::Helm => &[
                ("pre-install", &[PreInstall]),
                ("post-install", &[PostInstall]),
                ("pre-upgrade", &[PreUpgrade]),
                ("post-upgrade", &[PostUpgrade]),
                ("pre-rollback", &[PreRollback]),
                ("post-rollback", &[PostRollback]),
                ("pre-delete", &[PreDelete]),
                ("post-delete", &[PostDelete]),
            ],
            Self::Argo => &[
                ("PreSync", &[PreInstall, PreUpgrade, PreRollback]),
                ("Sync", &[Sync]),
                ("PostSync", &[PostInstall, PostUpgrade, PostRollback]),
                ("SyncFail", &[SyncFail]),
                ("PreDelete", &[PreDelete]),
                ("PostDelete", &[PostDelete]),
                ("Skip", &[]),
            ],
        }
    }

    fn parse(self, word: &str) -> Option<&'static [HookEvent]> {
        self.events().iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|(_, events)| *events)
    }
}

impl DirectiveAnnotations {
    fn of_manifest(manifest: &Value) -> Self {
        Self::deserialize(&manifest["metadata"]["annotations"]).unwrap_or_default()
    }

    fn hook(&self) -> Option<Hook> {
        let (style, events) = match (&self.argo_hook, &self.helm_hook) {
            (Some(_), _) => (HookStyle::Argo, &self.argo_hook),
            // Helm 2 installed CRDs by this hook. Argo CD takes them for ordinary objects too.
            (None, Some(events)) if events.trim() != "crd-install" => (HookStyle::Helm, &self.helm_hook),
            (None, _) => return None,
        };
        let policies = list_entries(&self.helm_delete_policy).chain(list_entries(&self.argo_delete_policy));
        let policies: Vec<_> = policies.filter_map(|word| DeletePolicy::parse(&word)).collect();
        Some(Hook {
            style,
            events: list_entries(events).filter_map(|word| style.parse(&word)).flatten().copied().collect(),
            delete_before_creation: policies.is_empty() || policies.contains(&DeletePolicy::BeforeCreation),
            delete_on_success: policies.contains(&DeletePolicy::Succeeded),
            delete_on_failure: policies.contains(&DeletePolicy::Failed),
        })
    }
}

/// When a hook's object is deleted.
#[derive(PartialEq)]
enum DeletePolicy {
    BeforeCreation,
    Succeeded,
    Failed,
}

impl DeletePolicy {
    /// Helm writes `hook-failed` where Argo CD writes `HookFailed`.
    fn parse(word: &str) -> Option<Self> {
        match word.replace('-', "").as_str() {
            "beforehookcreation" => Some(Self::BeforeCreation),
            "hooksucceeded" => Some(Self::Succeeded),
            "hookfailed" => Some(Self::Failed),
            _ => None,
        }
    }
}

/// The annotations on a manifest that ask for something which Windrose does not do, each
/// like `helm.sh/hook-weight: first`. Of a list, only the entries that have no effect are given.
pub fn ignored_directives(manifest: &Value) -> Vec<String> {
    let style = Directives::of_manifest(manifest).hook.map(|hook| hook.style);
    let mut ignored = Vec::new();
    for (key, value) in manifest["metadata"]["annotations"].as_object().into_iter().flatten() {
        if !["helm.sh/", "argocd.argoproj.io/", "windrose.dev/allow"]
            .iter()
            .any(|prefix| key.starts_with(prefix))
        {
            continue;
        }
        let entries = value.as_str().unwrap_or_default().split(',').map(str::trim);
        let unknown: Vec<_> =
            entries.filter(|entry| !has_effect(key, &entry.to_lowercase(), style)).collect();
        if !unknown.is_empty() {
            ignored.push(format!("{key}: {}", unknown.join(",")));
        }
    }
    ignored
}

fn has_effect(key: &str, word: &str, style: Option<HookStyle>) -> bool {
    /// Windrose honours the first three, and always behaves as the others ask.
    const SYNC_OPTIONS: [&str; 6] = [
        "prune=false",
        "delete=false",
        "force=true",
        "prunelast=true",
        "skipdryrunonmissingresource=true",
        "applyoutofsynconly=true",
    ];
    match key {
        HELM_HOOK => style != Some(HookStyle::Helm) || HookStyle::Helm.parse(word).is_some(),
        ARGO_HOOK => HookStyle::Argo.parse(word).is_some(),
        "helm.sh/hook-weight" => style.is_some() && number(word).is_some(),
        "argocd.argoproj.io/sync-wave" => number(word).is_some(),
        "helm.sh/hook-delete-policy" | "argocd.argoproj.io/hook-delete-policy" => {
            style.is_some() && DeletePolicy::parse(word).is_some()
        }
        ALLOW_REPLACE_ANNOTATION => word == "true" || word == "false",
        "helm.sh/resource-policy" => word == "keep",
        "argocd.argoproj.io/sync-options" => SYNC_OPTIONS.contains(&word),
        // These describe the object, and ask for nothing.
        "helm.sh/chart" | "argocd.argoproj.io/tracking-id" => true,
        _ => false,
    }
}

/// The entries of a comma-separated list, in lower case.
fn list_entries(list: &Option<String>) -> impl Iterator<Item = String> {
    list.iter().flat_map(|list| list.split(',')).map(|word| word.trim().to_lowercase())
}

fn number(text: &str) -> Option<i32> {
    text.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn annotated(annotations: &Value) -> Value {
        json!({"metadata": {"annotations": annotations}})
    }

    #[test]
    fn helm_hooks_are_read_as_helm_reads_them() {
        let annotations = json!({
            HELM_HOOK: "Pre-Install, post-upgrade", "helm.sh/hook-weight": " -5",
            "helm.sh/hook-delete-policy": "hook-succeeded, hook-failed",
        });
        let directives = Directives::of_manifest(&annotated(&annotations));
        let hook = directives.hook.unwrap();
        assert_eq!(directives.wave, -5);
        assert_eq!(hook.events, [HookEvent::PreInstall, HookEvent::PostUpgrade]);
        assert!(!hook.delete_before_creation && hook.delete_on_success && hook.delete_on_failure);
    }

    #[test]
    fn argo_annotations_win_over_helm_annotations() {
        let annotations = json!({
            HELM_HOOK: "pre-delete", "helm.sh/hook-weight": "1",
            ARGO_HOOK: "PostSync", "argocd.argoproj.io/sync-wave": "2",
        });
        let directives = Directives::of_manifest(&annotated(&annotations));
        let hook = directives.hook.unwrap();
        assert_eq!(directives.wave, 2);
        assert!(hook.delete_before_creation && !hook.events.contains(&HookEvent::PreDelete));
        assert_eq!(HookEvent::PostRollback.name(hook.style), "PostSync");
    }

    #[test]
    fn each_tool_can_keep_an_object() {
        for (annotations, expected) in [
            (json!({"helm.sh/resource-policy": "keep"}), true),
            (json!({"argocd.argoproj.io/sync-options": "Validate=false, Prune=false"}), true),
            (json!({"argocd.argoproj.io/sync-options": "Delete=false"}), true),
            (json!({"argocd.argoproj.io/sync-options": "Prune=true"}), false),
            (json!(null), false),
        ] {
            assert_eq!(Directives::of_manifest(&annotated(&annotations)).keep, expected, "{annotations}");
        }
    }

    #[test]
    fn only_what_has_no_effect_is_reported() {
        let annotations = json!({
            HELM_HOOK: "pre-install,pre-upgarde",
            "helm.sh/hook-weight": "first",
            "helm.sh/hook-delete-policy": "hook-succeeded",
            "helm.sh/hook-output-log-policy": "hook-failed",
            "argocd.argoproj.io/sync-options": "Prune=false,Replace=true",
            "example.com/other": "1",
        });
        let mut ignored = ignored_directives(&annotated(&annotations));
        ignored.sort();
        let expected = [
            "argocd.argoproj.io/sync-options: Replace=true",
            "helm.sh/hook-output-log-policy: hook-failed",
            "helm.sh/hook-weight: first",
            "helm.sh/hook: pre-upgarde",
        ];
        assert_eq!(ignored, expected);
    }
}
