//! Writes an instance's desired configs to its status once the rollout has reached its cluster.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::addon::{
    self, CONFIGURED, ConfigReference, ManagedClusterAddOnStatus, NamedConfigReference, PROGRESSING,
};
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_controller::Key;

use crate::cache::{Cache, ConfigAction, StartTime};
use crate::configs::{self, PinnedConfig};
use crate::view::{AddonInstance, CachedAddon};

const NOT_CONFIGURED: &str = "ConfigurationsNotConfigured";

/// The instance that is being reconciled, and what deciding about it needs.
pub(super) struct InstanceContext<'a> {
    pub cache: &'a Cache,
    pub key: &'a Key,
    pub instance: &'a AddonInstance,
    pub addon: &'a CachedAddon,
    pub now: Timestamp,
}

impl InstanceContext<'_> {
    /// Updates the configs in `status`, and returns them if they are the ones that the cluster should have. No others
    /// may be acted on, since the cluster's agent can write the status.
    pub(super) fn configure(
        &self,
        action: &ConfigAction,
        status: &mut ManagedClusterAddOnStatus,
    ) -> Option<Vec<PinnedConfig>> {
        let given = configs::from_status(status);
        let is_new = given.is_empty() && !status.state.conditions.is_true(CONFIGURED);
        let recorded = status.state.rollout_start.as_ref().filter(|start| start.add_on_uid == self.addon.uid);
        let outcome = match action {
            // Another replica has seen a later spec than we have.
            _ if recorded.is_some_and(|start| start.add_on_generation > self.addon.generation) => {
                return None;
            }
            ConfigAction::Keep { reason, why } if is_new => Err((*reason, why.to_string())),
            ConfigAction::Keep { .. } => return None,
            ConfigAction::Apply { configs, start } => {
                let desired = self.cache.configs.overlay(self.addon, configs, &self.instance.configs, &given);
                self.why_blocked(&desired, is_new, desired == given || *start != StartTime::Later)
                    .map_or(Ok((desired, *start)), Err)
            }
        };
        let (condition, in_force) = match outcome {
            Ok((desired, start)) => {
                self.assign_configs(status, &desired, start, is_new || desired != given);
                (
                    Condition::new(
                        CONFIGURED,
                        true,
                        "ConfigurationsConfigured",
                        "the cluster has its configs",
                    ),
                    Some(desired),
                )
            }
            Err((reason, why)) => (Condition::new(CONFIGURED, false, reason, why), None),
        };
        status.state.conditions.set(condition.observed(self.instance.generation), self.now);
        in_force
    }

    fn why_blocked(
        &self,
        desired: &[PinnedConfig],
        is_new: bool,
        may_start: bool,
    ) -> Option<(&'static str, String)> {
        let is_available = |name: &str| {
            let other = self.cache.instances.get(&Key::new(self.key.namespace.clone(), name));
            other.is_some_and(|instance| {
                !instance.terminating && instance.summary.available == ConditionStatus::True
            })
        };
        let awaited =
            self.addon.spec.install.depends_on.iter().find(|dependency| is_new && !is_available(dependency));
        if let Some(problem) =
            self.cache.configs.why_not_renderable(desired).filter(|_| self.addon.is_template())
        {
            Some((NOT_CONFIGURED, problem))
        } else if let Some(other) = awaited {
            Some((
                "WaitingForDependency",
                format!("waiting for the add-on {other} to be available on this cluster"),
            ))
        } else {
            let why = self
                .addon
                .suspension()
                .map_or("waiting for the rollout to reach this cluster", |(_, why)| why);
            (!may_start).then(|| (NOT_CONFIGURED, why.to_owned()))
        }
    }

    fn assign_configs(
        &self,
        status: &mut ManagedClusterAddOnStatus,
        desired: &[PinnedConfig],
        start: StartTime,
        is_change: bool,
    ) {
        let started = self.instance.summary.started;
        // The planner ignores a report from before the start time that it gave.
        let is_restarted = matches!(start, StartTime::At(since) if since > started);
        if is_change || is_restarted {
            let now = Timestamp::from_second(self.now.as_second()).unwrap_or(self.now);
            status.state.rollout_start = Some(addon::ConfigRolloutStart {
                since: Time(if let StartTime::At(since) = start { since.max(now) } else { now }),
                add_on_uid: self.addon.uid.clone(),
                add_on_generation: self.addon.generation,
            });
        }
        if is_change {
            // The condition is about the configs that are being replaced.
            status.state.conditions.retain(|condition| condition.r#type != PROGRESSING);
        }
        let earlier: Vec<_> = status.config_references.drain(..).map(|named| named.reference).collect();
        status.config_references.extend(desired.iter().map(|config| {
            let same = earlier.iter().find(|reference| {
                PinnedConfig::of(&reference.kind, reference.desired_config.as_ref())
                    .is_some_and(|other| other.is_same_object(config))
            });
            let generation = self
                .cache
                .configs
                .current(config)
                .filter(|_| self.addon.is_template())
                .map(|(_, generation, _)| generation);
            let reference = ConfigReference {
                kind: config.kind.clone(),
                desired_config: Some(config.version.clone()),
                last_applied_config: same.and_then(|reference| reference.last_applied_config.clone()),
                last_observed_generation: generation
                    .or(same.and_then(|reference| reference.last_observed_generation)),
            };
            NamedConfigReference { reference, name: config.version.name.clone() }
        }));
    }
}
