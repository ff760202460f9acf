//! The decision for an instance that exists and is not being deleted.

use jiff::Timestamp;
use serde_json::{Map, Value, json};
use windrose_api::addon::{
    AVAILABLE, CONFIGURED, ConfigKind, HealthCheck, HealthMode, KEEP_WORKS_FINALIZER, KubeClientDriver,
    ManagedClusterAddOnStatus, VARIABLES_DEFINED,
};
use windrose_api::cluster::CLIENT_SIGNER;
use windrose_api::condition::{Condition, ConditionStatus};
use windrose_controller::Key;
use windrose_telemetry::TraceParent;

use super::configure::InstanceContext;
use super::observe::{DeliveryState, WorkObservation};
use super::rbac::DesiredRbac;
use crate::cache::Cache;
use crate::configs::{self, PinnedConfig};
use crate::permissions;
use crate::render::{PRE_DELETE, RenderedAddon, render};
use crate::view::{AddonInstance, AddonWork};

/// What one reconcile of an instance should write.
#[derive(Default)]
pub(super) struct InstanceDecision {
    /// The owner reference to the ClusterManagementAddOn, if the instance lacks it.
    pub owner: Option<Value>,
    /// The instance is managed by this service, and lacks the finalizer [`KEEP_WORKS_FINALIZER`].
    pub lacks_finalizer: bool,
    /// The instance's works are current but it does not own them, as after a restore from a backup.
    pub needs_adoption: bool,
    /// A merge patch of the instance's metadata.
    pub metadata: Map<String, Value>,
    /// The new status, without the conditions that `rbac` and `observation` add later.
    pub status: ManagedClusterAddOnStatus,
    /// The new configs of a template add-on, when they replace others.
    pub new_configs: Vec<PinnedConfig>,
    pub rbac: Vec<DesiredRbac>,
    /// A role that the template binds does not exist.
    pub lacks_role: bool,
    pub observation: Option<WorkObservation>,
    /// The rendered add-on to write to the works, and the trace to write it in.
    pub delivery: Option<(RenderedAddon, TraceParent)>,
}

pub(super) fn decide(cache: &Cache, key: &Key, instance: &AddonInstance, now: Timestamp) -> InstanceDecision {
    let mut decision = decide_as_accepted(cache, key, instance, now);
    if cache.clusters.get(&key.namespace).is_some_and(|known| !known.cluster.accepted) {
        decision.rbac = vec![DesiredRbac::Tokens(Vec::new()), DesiredRbac::Revoked];
    }
    decision
}

fn decide_as_accepted(
    cache: &Cache,
    key: &Key,
    instance: &AddonInstance,
    now: Timestamp,
) -> InstanceDecision {
    let mut decision = InstanceDecision { status: instance.status(), ..InstanceDecision::default() };
    let cluster = cache.clusters.get(&key.namespace).map(|known| &known.cluster);
    let unknown_availability = cluster.and_then(|cluster| cluster.unknown_availability.as_ref());
    if let Some((reason, message)) = unknown_availability {
        let condition = Condition::new(AVAILABLE, ConditionStatus::Unknown, reason, message);
        decision.status.state.conditions.set(condition.observed(instance.generation), now);
    }
    let asks_for_tokens = decision.status.kube_client_driver == Some(KubeClientDriver::Token)
        && decision.status.registrations.iter().any(|registration| registration.signer_name == CLIENT_SIGNER);
    let agent = cluster.and_then(|cluster| cluster.agent.as_ref());
    let tokens = asks_for_tokens.then(|| {
        permissions::token_infrastructure(key, agent, &instance.as_owner(&key.name), &cache.namespace)
    });
    decision.rbac.push(DesiredRbac::Tokens(tokens.unwrap_or_default()));

    // The rest is for add-ons that we manage.
    let Some((addon, assignment)) = cache.assignment_for(key) else { return decision };
    // Setting the owner would hide that the instance was restored and has not been selected since.
    if addon.follows_placements() && !assignment.install && instance.is_restored(&addon.uid) {
        return decision;
    }
    decision.lacks_finalizer = !instance.has_finalizer(KEEP_WORKS_FINALIZER);
    decision.owner = (instance.owner.as_deref() != Some(&addon.uid)).then(|| addon.as_owner());
    if let Some(cluster) = cluster.filter(|_| assignment.install) {
        let annotations = instance.annotations_from(cluster);
        decision
            .metadata
            .extend((!annotations.is_empty()).then(|| ("annotations".to_owned(), annotations.into())));
    }

    let context = InstanceContext { cache, key, instance, addon, now };
    let earlier = decision.status.clone();
    let in_force = context.configure(&assignment.action, &mut decision.status);
    let works = cache.works.of(key).iter().filter(|(name, work)| work.is_deployed_for(name, addon, instance));
    let works: Vec<_> = works.map(|(_, work)| work.clone()).collect();
    let mut delivery = DeliveryState::Unknown;
    if addon.is_template() {
        let state = &mut decision.status.state;
        state.supported_configs =
            [ConfigKind::DEPLOYMENT_CONFIGS, ConfigKind::TEMPLATES].map(ConfigKind::in_addon_group).into();
        state.health_check = Some(HealthCheck { mode: HealthMode::Customized });
        if let Some(configs) = in_force.filter(|_| cluster.is_some_and(|cluster| !cluster.terminating)) {
            delivery = match render(&cache.configs, &configs, &cache.render_target(key)) {
                Ok(rendering) => {
                    decision.report_variables(&rendering, instance.generation, now);
                    decision.register(&context, &configs);
                    let trace = trace_of(&context, &earlier, &configs, assignment.traced);
                    decision.deliver(&context, &works, rendering, trace)
                }
                Err(why) => DeliveryState::Failed(why),
            };
            decision.new_configs = configs;
        }
    }

    decision.observation = Some(WorkObservation {
        works,
        is_template: addon.is_template(),
        is_hosted: instance.hosting_cluster(addon).is_some(),
        is_cluster_unknown: unknown_availability.is_some(),
        own_configs: instance.configs.clone(),
        delivery,
    });
    decision
}

impl InstanceDecision {
    fn report_variables(&mut self, rendering: &RenderedAddon, generation: i64, now: Timestamp) {
        let conditions = &mut self.status.state.conditions;
        match rendering.undefined_variables() {
            Some(message) => {
                let condition = Condition::new(VARIABLES_DEFINED, false, "UndefinedVariables", message);
                conditions.set(condition.observed(generation), now);
            }
            None => conditions.retain(|condition| condition.r#type != VARIABLES_DEFINED),
        }
    }

    fn register(
        &mut self,
        InstanceContext { cache, key, instance, .. }: &InstanceContext<'_>,
        configs: &[PinnedConfig],
    ) {
        let Some(template) = cache.configs.template(configs) else { return };
        let driver = self.status.kube_client_driver;
        let agent = cache.clusters.get(&key.namespace).and_then(|known| known.cluster.agent.as_ref());
        self.status.registrations = permissions::registrations(template, key, agent, driver);
        self.rbac.push(match permissions::hub_permissions(template, &key.namespace) {
            Err(why) => DesiredRbac::Invalid(why),
            Ok(permissions) => {
                let missing =
                    permissions.iter().find(|(namespace, role)| !cache.roles.contains(namespace, role));
                self.lacks_role = missing.is_some();
                DesiredRbac::Permissions {
                    bindings: permissions::bindings(
                        &permissions,
                        key,
                        agent,
                        driver,
                        &instance.as_owner(&key.name),
                    ),
                    missing_role: missing
                        .map(|(_, role)| format!("the {} {} does not exist", role.kind, role.name)),
                }
            }
        });
    }

    fn deliver(
        &mut self,
        context: &InstanceContext<'_>,
        works: &[AddonWork],
        rendering: RenderedAddon,
        trace: TraceParent,
    ) -> DeliveryState {
        let InstanceContext { cache, key, instance, .. } = context;
        let is_part = |work: &AddonWork| {
            !work.terminating
                && work
                    .stamp
                    .as_ref()
                    .is_some_and(|stamp| *stamp.hash == rendering.hash && stamp.works == works.len())
        };
        let is_current = !works.is_empty() && works.iter().all(is_part);
        // The finalizer is added before the first work with a hook is written, and removed after the last has gone.
        let has_hook = rendering.hook.is_some();
        let has_finalizer = instance.has_finalizer(PRE_DELETE);
        if has_hook != has_finalizer && (has_hook || is_current) {
            let others = instance.finalizers.iter().map(String::as_str).filter(|name| *name != PRE_DELETE);
            let finalizers: Vec<_> = others.chain(has_hook.then_some(PRE_DELETE)).collect();
            self.metadata.insert("finalizers".to_owned(), json!(finalizers));
        }
        self.status.state.namespace.clone_from(&rendering.namespace);
        if is_current {
            self.needs_adoption = works.iter().any(|work| work.owner.as_ref() != Some(&instance.uid));
            return DeliveryState::Current;
        }
        self.delivery = Some((rendering, trace));
        cache
            .attempts
            .work_errors
            .get(key)
            .map_or(DeliveryState::Pending, |why| DeliveryState::Failed(why.clone()))
    }
}

/// The trace of the change that the cluster is about to get.
fn trace_of(
    context: &InstanceContext<'_>,
    earlier: &ManagedClusterAddOnStatus,
    configs: &[PinnedConfig],
    traced: bool,
) -> TraceParent {
    let InstanceContext { cache, instance, addon, .. } = context;
    let given = configs::from_status(earlier);
    let is_own_change =
        given.is_empty() || earlier.state.conditions.current(CONFIGURED, instance.generation).is_none();
    let edited = configs.iter().find(|new| given.iter().any(|old| old.is_same_object(new) && old != *new));
    let shared =
        edited.and_then(|config| cache.configs.current(config)).map_or(addon.trace, |(.., trace)| trace);
    let trace = instance.trace.filter(|_| is_own_change).unwrap_or(shared);
    trace.sampled(trace.is_sampled() && traced)
}
