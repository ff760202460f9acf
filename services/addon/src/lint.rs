//! Finds mistakes in add-on resources without a hub.

use serde::Deserialize;
use serde_json::Value;
use windrose_api::addon::{
    ALPHA, AddOnRolloutStrategy, AddOnTemplateSpec, ClusterManagementAddOn, GROUP, ManagedClusterAddOn,
    convert,
};
use windrose_controller::Key;

use crate::configs::{CachedConfig, ConfigCache, PinnedConfig};
use crate::render::{RenderTarget, render};
use crate::rollout::{dependency_cycle, parse_strategies};
use crate::view::CachedAddon;
use crate::{permissions, unknown_fields};

/// A mistake in one of the linted resources.
#[derive(Debug, PartialEq, Eq)]
pub struct LintFinding {
    /// The resource's position in the input.
    pub resource: usize,
    pub problem: String,
}

/// Checks each add-on resource, and renders each add-on from the configs among `resources`.
pub fn lint(resources: &[Value]) -> Vec<LintFinding> {
    let mut input = LintInput::default();
    let mut findings = Vec::new();
    let crds = windrose_api::crds::hub();
    let ours = resources.iter().enumerate().filter(|(_, resource)| {
        resource["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP))
    });
    for (resource, value) in ours {
        let read = convert(value.clone(), ALPHA).and_then(|converted| {
            check(&converted)?;
            input.add(resource, converted).map_err(|error| error.to_string())?;
            unknown_fields::check(value, &crds)
        });
        findings.extend(read.err().map(|problem| LintFinding { resource, problem }));
    }
    for (resource, addon) in &input.addons {
        findings.extend(
            input.problems_of(addon).into_iter().map(|problem| LintFinding { resource: *resource, problem }),
        );
    }
    findings.dedup();
    findings
}

/// Checks the spec of one `v1alpha1` resource by itself, for mistakes that its schema does not catch.
pub(crate) fn check(resource: &Value) -> Result<(), String> {
    let spec = &resource["spec"];
    if let Some(placements) = spec["installStrategy"]["placements"].as_array() {
        let field = |index| format!("spec.installStrategy.placements[{index}].rolloutStrategy");
        for (index, strategy) in placements.iter().map(|placement| &placement["rolloutStrategy"]).enumerate()
        {
            if strategy.get("failureStrategy").is_some() {
                return Err(format!(
                    "{}.failureStrategy: an add-on has no revision to go back to",
                    field(index)
                ));
            }
            Option::<AddOnRolloutStrategy>::deserialize(strategy)
                .map_err(|error| format!("{}: {error}", field(index)))?;
        }
        let spec = Deserialize::deserialize(spec).map_err(|error| format!("spec: {error}"))?;
        let addon = CachedAddon::from(ClusterManagementAddOn::new("", spec));
        for (index, strategy) in parse_strategies(&addon, |_| None).into_iter().enumerate() {
            strategy.map_err(|invalid| format!("{}.{invalid}", field(index)))?;
        }
    }
    if spec.get("agentSpec").is_some() {
        let template = AddOnTemplateSpec::deserialize(spec).map_err(|error| format!("spec: {error}"))?;
        template
            .registration
            .iter()
            .try_for_each(|registration| permissions::signer_of(registration).map(drop))?;
        permissions::hub_permissions(&template, "")?;
    }
    Ok(())
}

/// The add-on resources that are linted together.
#[derive(Default)]
struct LintInput {
    configs: ConfigCache,
    addons: Vec<(usize, CachedAddon)>,
    instances: Vec<ManagedClusterAddOn>,
}

impl LintInput {
    fn add(&mut self, position: usize, resource: Value) -> serde_json::Result<()> {
        let text = |field| resource["metadata"][field].as_str();
        let key = |namespace| Key::new(namespace, text("name").unwrap_or_default());
        match resource["kind"].as_str().unwrap_or_default() {
            "AddOnTemplate" => {
                drop(self.configs.templates.insert(key(""), CachedConfig::deserialize(&resource)?));
            }
            "AddOnDeploymentConfig" => {
                self.configs.deployment_configs.insert(
                    key(text("namespace").unwrap_or("default")),
                    CachedConfig::deserialize(&resource)?,
                );
            }
            "ManagedClusterAddOn" => self.instances.push(serde_json::from_value(resource)?),
            _ => self.addons.push((position, ClusterManagementAddOn::deserialize(resource)?.into())),
        }
        Ok(())
    }

    fn problems_of(&self, addon: &CachedAddon) -> Vec<String> {
        let dependencies = |name: &str| {
            let found = self.addons.iter().find(|(_, other)| other.name == name);
            found.map_or(&[][..], |(_, other)| &other.spec.install.depends_on)
        };
        let mut problems = Vec::from_iter(dependency_cycle(&addon.name, dependencies));
        if !addon.is_managed && (addon.is_paused() || addon.gates().next().is_some()) {
            problems
                .push("an add-on that is left to its own manager cannot be paused or have gates".to_owned());
        }
        if addon.is_template() {
            for (whose, configs) in self.combinations(addon) {
                let target = RenderTarget {
                    addon: &addon.name,
                    cluster: "cluster",
                    registries: None,
                    was_moved_by_default: false,
                };
                let problem = render(&self.configs, &configs, &target)
                    .map_or_else(Some, |rendered| rendered.undefined_variables());
                problems.extend(problem.map(|why| format!("with {whose}: {why}")));
            }
        }
        problems
    }

    /// Each list of configs that a cluster could get, with a description of where it comes from.
    fn combinations(&self, addon: &CachedAddon) -> Vec<(String, Vec<PinnedConfig>)> {
        let defaults = self.configs.overlay(addon, &[], &addon.defaults(), &[]);
        let placed = addon.placements().iter().map(|placement| {
            let whose = format!("the configs of the placement {}/{}", placement.namespace, placement.name);
            (whose, self.configs.overlay(addon, &defaults, &placement.configs, &[]))
        });
        let mut levels: Vec<_> = placed.collect();
        if levels.is_empty() {
            levels.push(("the default configs".to_owned(), defaults));
        }
        let own = self
            .instances
            .iter()
            .filter(|instance| instance.metadata.name.as_ref() == Some(&addon.name))
            .flat_map(|instance| {
                let whose = format!(
                    "the configs of the cluster {}",
                    instance.metadata.namespace.as_deref().unwrap_or_default()
                );
                levels.iter().map(move |(_, lower)| {
                    (whose.clone(), self.configs.overlay(addon, lower, &instance.spec.configs, &[]))
                })
            });
        let own: Vec<_> = own.collect();
        // The template may be left to each cluster's own configs.
        let has_template = |(_, configs): &(String, Vec<PinnedConfig>)| {
            configs.iter().any(|config| config.kind.is_template())
        };
        if addon.placements().is_empty() || own.iter().any(has_template) {
            levels.retain(has_template);
        }
        [levels, own].concat()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_template_may_be_given_for_each_cluster() {
        let object = |kind: &str, spec: Value| json!({"apiVersion": ALPHA, "kind": kind, "metadata": {"name": "a", "namespace": "c"}, "spec": spec});
        let manifest =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "namespace": "n"}});
        let template = json!({"addonName": "a", "agentSpec": {"workload": {"manifests": [manifest]}}});
        let addon = json!({"supportedConfigs": [{"group": GROUP, "resource": "addontemplates"}]});
        let with_configs = |configs: Value| {
            lint(&[
                object("AddOnTemplate", template.clone()),
                object("ClusterManagementAddOn", addon.clone()),
                object("ManagedClusterAddOn", json!({"configs": configs})),
            ])
        };
        assert_eq!(with_configs(json!([{"group": GROUP, "resource": "addontemplates", "name": "a"}])), []);
        let problem = "with the configs of the cluster c: none of its configs is an AddOnTemplate".to_owned();
        assert_eq!(with_configs(json!([])), [LintFinding { resource: 1, problem }]);
    }
}
