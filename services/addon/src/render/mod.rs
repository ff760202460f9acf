//! Turns a template and a cluster's settings into the specs of works. Nothing here does I/O.

mod namespace;
mod pack;
mod pods;
mod rules;
#[cfg(test)]
mod tests;
mod variables;

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use windrose_api::addon::{
    AddOnDeploymentConfigSpec, AddOnTemplateSpec, DEFAULT_INSTALL_NAMESPACE, ImageMirror,
};
use windrose_api::work::{MAX_MANIFEST_BYTES, ManifestWorkSpec, ResourceIdentifier};
use windrose_api::{hash, message};

use self::namespace::{InstallNamespace, namespace_of, relocate};
pub(crate) use self::pack::{
    HASHES_ANNOTATION, HOOK_ANNOTATION, NAMESPACE_ANNOTATION, STAMP_ANNOTATION, deploy_work_index, hook_work,
    hook_work_name,
};
use self::pods::PodOverrides;
use self::rules::with_rules;
use crate::configs::{self, ConfigCache, PinnedConfig};
use crate::view::{REGISTRIES_ANNOTATION, StringMap};

/// The label or annotation of a hook, and the finalizer that waits for it.
pub(crate) const PRE_DELETE: &str = "addon.open-cluster-management.io/addon-pre-delete";
/// The hook is kept in an annotation, and an object's annotations may come to 256 KiB.
const MAX_HOOK_BYTES: usize = 200 << 10;

/// An add-on as it is rendered for one cluster.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RenderedAddon {
    /// Where the add-on runs.
    pub namespace: String,
    /// It is there only because it [was moved by default](RenderTarget::was_moved_by_default).
    is_moved_by_default: bool,
    undefined_variables: BTreeSet<String>,
    /// The spec with all manifests but the hooks, before they are packed into works.
    pub deploy: ManifestWorkSpec,
    /// The spec of the pre-delete hook's work.
    pub hook: Option<ManifestWorkSpec>,
    pub config_hashes: StringMap,
    /// The hash of the specs and of `config_hashes`.
    pub hash: String,
}

impl RenderedAddon {
    /// Names the variables that were left empty, if there are any.
    pub(crate) fn undefined_variables(&self) -> Option<String> {
        let names: Vec<_> =
            self.undefined_variables.iter().take(10).map(|name| format!("{{{{{name:.64}}}}}")).collect();
        let list = message::truncated_list(&names, names.len(), self.undefined_variables.len());
        (!names.is_empty())
            .then(|| format!("no config defines {list}, so the template gets an empty string there"))
    }
}

/// The add-on and the cluster to render for.
pub(crate) struct RenderTarget<'a> {
    pub addon: &'a str,
    pub cluster: &'a str,
    /// The cluster's `image-registries` annotation.
    pub registries: Option<&'a str>,
    /// Open Cluster Management or our first release has put the add-on in the default namespace, for a config that
    /// named none. It stays there.
    pub was_moved_by_default: bool,
}

/// The kinds whose status decides whether an add-on is healthy or its hook has run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum WorkloadKind {
    Deployment,
    DaemonSet,
    Job,
    Pod,
}

impl WorkloadKind {
    pub(crate) fn of(manifest: &Value) -> Option<Self> {
        match (text(manifest, "/apiVersion"), text(manifest, "/kind")) {
            ("apps/v1", "Deployment") => Some(Self::Deployment),
            ("apps/v1", "DaemonSet") => Some(Self::DaemonSet),
            ("batch/v1", "Job") => Some(Self::Job),
            ("v1", "Pod") => Some(Self::Pod),
            _ => None,
        }
    }

    fn resource(self) -> &'static str {
        match self {
            Self::Deployment => "deployments",
            Self::DaemonSet => "daemonsets",
            Self::Job => "jobs",
            Self::Pod => "pods",
        }
    }
}

/// Fails unless each cached config still has the hash that it is pinned to.
pub(crate) fn render(
    config_cache: &ConfigCache,
    configs: &[PinnedConfig],
    target: &RenderTarget<'_>,
) -> Result<RenderedAddon, String> {
    match (config_cache.why_not_renderable(configs), config_cache.template(configs)) {
        (None, Some(template)) => {
            let settings = config_cache.deployment_config(configs).unwrap_or_default();
            from_parts(template, &settings, configs::hashes(configs), target)
        }
        (problem, _) => Err(problem.unwrap_or_default()),
    }
}

fn from_parts(
    template: &AddOnTemplateSpec,
    settings: &AddOnDeploymentConfigSpec,
    config_hashes: StringMap,
    target: &RenderTarget<'_>,
) -> Result<RenderedAddon, String> {
    let mut variables = variables_of(template, settings, target.cluster);
    let install_namespace = InstallNamespace::of(settings, target);
    if install_namespace == InstallNamespace::Unset {
        let own = namespace::of_template(&template.agent_spec.workload.manifests, &variables);
        variables.insert("INSTALL_NAMESPACE".to_owned(), own);
    }
    let mut substitution = variables::Substitution::new(&variables, template.strict_variables);
    let mut spec = template.agent_spec.clone();
    for manifest in &mut spec.workload.manifests {
        *manifest = substitution.apply(manifest).map_err(|why| format!("{}: {why}", describe(manifest)))?;
    }
    let namespace = match install_namespace {
        InstallNamespace::Named(namespace) => {
            relocate(&mut spec, namespace);
            namespace.to_owned()
        }
        InstallNamespace::Empty | InstallNamespace::Unset => {
            namespace_of(&spec.workload.manifests).to_owned()
        }
    };

    let mirrors = mirrors_of(settings, target)?;
    let mut overrides = PodOverrides::new(settings, &mirrors);
    let named = [
        ("HUB_KUBECONFIG", !template.registration.is_empty()),
        ("CLUSTER_NAME", true),
        ("INSTALL_NAMESPACE", !settings.agent_install_namespace.is_empty()),
    ];
    for (name, value) in
        named.iter().filter(|(_, is_set)| *is_set).filter_map(|(name, _)| variables.get_key_value(*name))
    {
        overrides.set_env(name, value);
    }
    for registration in &template.registration {
        overrides.mount_credentials(target.addon, crate::permissions::signer_of(registration)?);
    }
    let proxy_ca =
        settings.proxy_config.as_ref().and_then(|proxy| overrides.use_proxy(target.addon, &namespace, proxy));
    spec.workload.manifests.iter_mut().for_each(|manifest| overrides.apply(manifest));
    spec.workload.manifests.extend(proxy_ca);
    check(&spec.workload.manifests)?;

    let (hooks, others): (Vec<_>, Vec<_>) =
        std::mem::take(&mut spec.workload.manifests).into_iter().partition(is_hook);
    if others.is_empty() {
        return Err("the template has no manifest to deploy".to_owned());
    }
    let hook = (!hooks.is_empty()).then(|| with_rules(&spec, hooks, [WorkloadKind::Job, WorkloadKind::Pod]));
    if json!(hook).to_string().len() > MAX_HOOK_BYTES {
        return Err(format!("the pre-delete hooks come to more than {MAX_HOOK_BYTES} bytes"));
    }
    let deploy = with_rules(&spec, others, [WorkloadKind::Deployment, WorkloadKind::DaemonSet]);
    let hash = hash::of_json(json!([deploy, hook, config_hashes]));
    let is_moved_by_default = install_namespace == InstallNamespace::Named(DEFAULT_INSTALL_NAMESPACE);
    let undefined_variables = substitution.undefined;
    Ok(RenderedAddon {
        namespace,
        is_moved_by_default,
        undefined_variables,
        deploy,
        hook,
        config_hashes,
        hash,
    })
}

fn variables_of(
    template: &AddOnTemplateSpec,
    settings: &AddOnDeploymentConfigSpec,
    cluster: &str,
) -> StringMap {
    let kubeconfig = (!template.registration.is_empty())
        .then_some(("HUB_KUBECONFIG", "/managed/hub-kubeconfig/kubeconfig"));
    let custom = settings.customized_variables.iter().map(|variable| (&*variable.name, &*variable.value));
    let namespace = Some(("INSTALL_NAMESPACE", &*settings.agent_install_namespace))
        .filter(|(_, value)| !value.is_empty());
    let by_precedence =
        kubeconfig.into_iter().chain(custom).chain([("CLUSTER_NAME", cluster)]).chain(namespace);
    by_precedence.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn mirrors_of(
    settings: &AddOnDeploymentConfigSpec,
    target: &RenderTarget<'_>,
) -> Result<Vec<ImageMirror>, String> {
    #[derive(Deserialize)]
    struct Annotation {
        registries: Option<Vec<ImageMirror>>,
    }
    match (&settings.registries, target.registries) {
        (None, Some(annotation)) => match serde_json::from_str::<Annotation>(annotation) {
            Ok(parsed) => Ok(parsed.registries.unwrap_or_default()),
            Err(error) => {
                Err(format!("the cluster's annotation {REGISTRIES_ANNOTATION} cannot be read: {error}"))
            }
        },
        (own, _) => Ok(own.clone().unwrap_or_default()),
    }
}

fn check(manifests: &[Value]) -> Result<(), String> {
    let mut seen = HashSet::new();
    manifests.iter().try_for_each(|manifest| {
        let problem = if text(manifest, "/metadata/name").is_empty() {
            "has no name".to_owned()
        } else if !seen.insert(resource_identifier(manifest)) {
            "is in the template twice".to_owned()
        } else if manifest.to_string().len() > MAX_MANIFEST_BYTES {
            format!("is larger than the {MAX_MANIFEST_BYTES} bytes that a work holds")
        } else {
            return Ok(());
        };
        Err(format!("{} {problem}", describe(manifest)))
    })
}

fn is_hook(manifest: &Value) -> bool {
    matches!(WorkloadKind::of(manifest), Some(WorkloadKind::Job | WorkloadKind::Pod))
        && ["labels", "annotations"].iter().any(|field| manifest["metadata"][field].get(PRE_DELETE).is_some())
}

/// Merges a config that has `inherit: true` over the one below it.
pub(crate) fn inherit(
    upper: AddOnDeploymentConfigSpec,
    lower: AddOnDeploymentConfigSpec,
) -> AddOnDeploymentConfigSpec {
    AddOnDeploymentConfigSpec {
        // The API server fills the default in, so the default value is taken to mean "not set".
        agent_install_namespace: match upper.agent_install_namespace.as_str() {
            DEFAULT_INSTALL_NAMESPACE => lower.agent_install_namespace,
            _ => upper.agent_install_namespace,
        },
        // In these three lists the last entry wins.
        customized_variables: [lower.customized_variables, upper.customized_variables].concat(),
        resource_requirements: [lower.resource_requirements, upper.resource_requirements].concat(),
        registries: lower.registries.into_iter().chain(upper.registries).reduce(|a, b| [a, b].concat()),
        node_placement: upper.node_placement.or(lower.node_placement),
        proxy_config: upper.proxy_config.or(lower.proxy_config),
        inherit: lower.inherit,
    }
}

/// The hub cannot ask the cluster for a kind's plural, so it follows the usual rules.
fn resource_identifier(manifest: &Value) -> ResourceIdentifier {
    let kind = text(manifest, "/kind").to_lowercase();
    let resource = match kind.strip_suffix('y') {
        _ if kind == "endpoints" => kind,
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if ["s", "x", "ch", "sh"].iter().any(|end| kind.ends_with(end)) => format!("{kind}es"),
        _ => format!("{kind}s"),
    };
    ResourceIdentifier {
        group: text(manifest, "/apiVersion").split_once('/').map_or("", |(group, _)| group).to_owned(),
        resource,
        namespace: text(manifest, "/metadata/namespace").to_owned(),
        name: text(manifest, "/metadata/name").to_owned(),
    }
}

fn describe(manifest: &Value) -> String {
    format!("{} {}", text(manifest, "/kind"), text(manifest, "/metadata/name"))
}

fn text<'a>(manifest: &'a Value, pointer: &str) -> &'a str {
    manifest.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}
