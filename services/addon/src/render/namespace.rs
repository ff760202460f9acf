//! Which namespace an add-on runs in.

use serde_json::Value;
use windrose_api::addon::{AddOnDeploymentConfigSpec, DEFAULT_INSTALL_NAMESPACE};
use windrose_api::work::ManifestWorkSpec;

use super::variables::Substitution;
use super::{RenderTarget, WorkloadKind, text};
use crate::view::StringMap;

/// What a deployment config's `agentInstallNamespace` asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum InstallNamespace<'a> {
    /// The template's namespaces stay, and `INSTALL_NAMESPACE` has no value. The same holds with no config.
    Empty,
    /// The API server has filled in its default, so the template's namespaces stay.
    Unset,
    Named(&'a str),
}

impl<'a> InstallNamespace<'a> {
    pub(super) fn of(settings: &'a AddOnDeploymentConfigSpec, target: &RenderTarget<'_>) -> Self {
        match settings.agent_install_namespace.as_str() {
            "" => Self::Empty,
            DEFAULT_INSTALL_NAMESPACE if !target.was_moved_by_default => Self::Unset,
            name => Self::Named(name),
        }
    }
}

/// The namespace of the first Deployment, or else of the first DaemonSet.
pub(super) fn namespace_of(manifests: &[Value]) -> &str {
    let first = |kind| {
        let workload = manifests.iter().find(|manifest| WorkloadKind::of(manifest) == Some(kind))?;
        Some(text(workload, "/metadata/namespace")).filter(|namespace| !namespace.is_empty())
    };
    first(WorkloadKind::Deployment).or(first(WorkloadKind::DaemonSet)).unwrap_or(DEFAULT_INSTALL_NAMESPACE)
}

/// The value of `INSTALL_NAMESPACE` where no config names one, from manifests that still have their variables.
pub(super) fn of_template(manifests: &[Value], variables: &StringMap) -> String {
    Some(namespace_of(manifests))
        .filter(|namespace| !namespace.contains("INSTALL_NAMESPACE"))
        .and_then(|namespace| Substitution::new(variables, true).in_text(namespace).ok())
        .unwrap_or_else(|| DEFAULT_INSTALL_NAMESPACE.to_owned())
}

/// Moves the manifests to `namespace`, and the orphaning rules and manifest configs with them. An orphaning rule that
/// no longer matched its object would let it be deleted.
pub(super) fn relocate(spec: &mut ManifestWorkSpec, namespace: &str) {
    for manifest in &mut spec.workload.manifests {
        let place = match text(manifest, "/kind") {
            "Namespace" => "/metadata/name",
            "RoleBinding" | "ClusterRoleBinding" => {
                let subjects =
                    manifest.get_mut("subjects").and_then(Value::as_array_mut).into_iter().flatten();
                for subject in subjects.filter_map(Value::as_object_mut) {
                    subject.insert("namespace".to_owned(), namespace.into());
                }
                "/metadata/namespace"
            }
            _ => "/metadata/namespace",
        };
        if let Some(name) = manifest.pointer_mut(place).filter(|name| *name != "") {
            *name = namespace.into();
        }
    }
    let orphans = spec.delete_option.iter_mut().flat_map(|option| &mut option.selectively_orphans);
    let configured = spec.manifest_configs.iter_mut().map(|config| &mut config.resource_identifier);
    for object in orphans.flat_map(|orphans| &mut orphans.orphaning_rules).chain(configured) {
        let name = if object.resource == "namespaces" { &mut object.name } else { &mut object.namespace };
        if !name.is_empty() {
            namespace.clone_into(name);
        }
    }
}
