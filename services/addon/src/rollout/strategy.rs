//! Validates the rollout strategies of an add-on's placements.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::addon::InstallPlacement;
use windrose_api::work::RolloutType;
use windrose_rollout::{GateCompiler, InvalidStrategy, Strategy};

use crate::view::CachedAddon;

/// The strategy of each of `installStrategy.placements`, in order. `group_size` gives a placement's
/// `clustersPerDecisionGroup`, which is the default of `maxConcurrency`.
pub(crate) fn parse_strategies(
    addon: &CachedAddon,
    group_size: impl Fn(&InstallPlacement) -> Option<IntOrString>,
) -> Vec<Result<Strategy, InvalidStrategy>> {
    let has_defaults = !addon.defaults().is_empty();
    let mut compiler = GateCompiler::default();
    let parse = |placement: &InstallPlacement| {
        let mut base = placement.rollout_strategy.base.clone();
        if base.r#type == RolloutType::Progressive {
            let concurrency = &mut base.progressive.get_or_insert_default().max_concurrency;
            if concurrency.as_ref().is_none_or(|amount| *amount == IntOrString::Int(0)) {
                *concurrency = group_size(placement);
            }
        }
        let strategy =
            Strategy::parse(&base)?.with_gates(&placement.rollout_strategy.gates, &mut compiler)?;
        // With no config the revision never changes, so every upgrade would skip the gates.
        if !strategy.gates.is_empty() && !has_defaults && placement.configs.is_empty() {
            let problem = "need a config to roll out; give the placement one, or the add-on a default";
            return Err(InvalidStrategy { field: "gates".to_owned(), problem: problem.to_owned() });
        }
        Ok(strategy)
    };
    addon.spec.install.install_strategy.placements.iter().map(parse).collect()
}
