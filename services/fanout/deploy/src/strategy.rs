//! An app's rollout strategy and decision groups: what is stored, with what a request changes.

#[cfg(test)]
mod tests;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use prost_types::Duration;
use serde_json::json;
use tonic::Status;
use windrose_api::amount::CountOrPercent;
use windrose_api::selector::is_label_value;
use windrose_api::work::RolloutType;
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployGroup, DeployPace, DeployRequest, DeploySetting, DeployStrategy};

use crate::request::{is_unset, label_selector, seconds};
use crate::specs::{DecisionGroup, Gate, GroupRef, RolloutStrategy, StrategySettings};
use crate::stored::StoredApp;

/// As long as Kubernetes gives a Deployment.
const DEFAULT_PROGRESS_DEADLINE: &str = "600s";
/// Long enough for a container that crashes on start-up to show it.
const DEFAULT_SOAK_SECONDS: i64 = 15;
/// The name of the gate that waits after the canary. The soak is a rollout gate, since `minSuccessTime` would slow down
/// every later cluster too.
const SOAK_GATE: &str = "canary-soak";

/// A [`DeploySetting`] that belongs to the strategy.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StrategySetting {
    MaxConcurrency,
    MaxFailures,
    MinSuccessTime,
    ProgressDeadline,
    Groups,
    Canary,
}

impl StrategySetting {
    /// `Groups` comes before `Canary`: once the canary is unset, its groups can no longer be told from the others.
    const ALL: [(Self, DeploySetting); 6] = [
        (Self::MaxConcurrency, DeploySetting::MaxConcurrency),
        (Self::MaxFailures, DeploySetting::MaxFailures),
        (Self::MinSuccessTime, DeploySetting::MinSuccessTime),
        (Self::ProgressDeadline, DeploySetting::ProgressDeadline),
        (Self::Groups, DeploySetting::Groups),
        (Self::Canary, DeploySetting::Canary),
    ];

    pub(crate) fn of(setting: DeploySetting) -> Option<Self> {
        Self::ALL.into_iter().find_map(|(own, named)| (named == setting).then_some(own))
    }

    pub(crate) fn is_given(self, strategy: &DeployStrategy) -> bool {
        match self {
            Self::MaxConcurrency => !strategy.max_concurrency.is_empty(),
            Self::MaxFailures => !strategy.max_failures.is_empty(),
            Self::MinSuccessTime => strategy.min_success_time.is_some(),
            Self::ProgressDeadline => strategy.progress_deadline.is_some(),
            Self::Groups => strategy.groups.iter().any(|group| !group.mandatory),
            Self::Canary => strategy.groups.iter().any(|group| group.mandatory),
        }
    }

    /// If a strategy of this type ignores the setting: the types that do not, in words.
    fn needs_other_type(self, r#type: RolloutType) -> Option<&'static str> {
        match self {
            Self::MaxConcurrency => (r#type != RolloutType::Progressive).then_some("progressive"),
            Self::Groups => (r#type != RolloutType::ProgressivePerGroup).then_some("per group"),
            Self::Canary | Self::MaxFailures | Self::MinSuccessTime => {
                (r#type == RolloutType::All).then_some("progressive or per group")
            }
            Self::ProgressDeadline => None,
        }
    }
}

/// An app's rollout strategy and decision groups, after a request has been merged into the stored ones.
#[derive(Debug)]
pub(crate) struct AppStrategy {
    /// The `rolloutStrategy` of the app's own placement.
    pub rollout: Option<RolloutStrategy>,
    /// The placement's `decisionGroups`.
    pub groups: Vec<DecisionGroup>,
    /// One warning for each stored setting that is dropped because the new strategy type ignores it.
    pub warnings: Vec<String>,
}

impl AppStrategy {
    /// Whatever the request neither gives nor unsets stays as it is stored.
    pub(crate) fn merge(request: &DeployRequest, stored: &StoredApp) -> Result<Self, Status> {
        let mut merged = Self {
            rollout: stored.strategy().cloned(),
            groups: stored.decision_groups().to_vec(),
            warnings: Vec::new(),
        };
        if stored.exists() && request.strategy.is_none() && request.unset.is_empty() {
            return Ok(merged);
        }
        let given = request.strategy.clone().unwrap_or_default();
        let mut old = merged.rollout.take().unwrap_or_default();
        let old_type = old.rollout_type();
        let new_type = requested_type(&given)?.unwrap_or(old_type);
        refuse_ignored(&given, new_type)?;

        let mut settings =
            old.section(new_type).take().or_else(|| old.section(old_type).take()).unwrap_or_default();
        let had_canary = !settings.canary().is_empty();
        if !stored.exists() {
            settings.progress_deadline.get_or_insert_with(|| DEFAULT_PROGRESS_DEADLINE.to_owned());
        }
        for (setting, named) in StrategySetting::ALL {
            let is_obsolete = new_type != old_type && setting.needs_other_type(new_type).is_some();
            let was_dropped =
                (is_obsolete || is_unset(request, named)) && merged.unset(setting, &mut settings);
            if was_dropped && is_obsolete {
                let name = describe(named);
                merged
                    .warnings
                    .push(format!("the app loses its {name}, which the strategy {new_type:?} ignores"));
            }
        }
        set_limits(&given, &mut settings)?;
        let has_new_concurrency = new_type != old_type || is_unset(request, DeploySetting::MaxConcurrency);
        if new_type == RolloutType::Progressive && has_new_concurrency {
            settings.max_concurrency.get_or_insert(IntOrString::Int(1));
        }
        merged.set_groups(&given.groups, &mut settings)?;

        let needs_soak = !had_canary
            && given.min_success_time.is_none()
            && settings.min_success_time.as_deref().is_none_or(is_default);
        let soak = seconds("strategy.canary_soak", given.canary_soak)?;
        let gates = with_soak(old.gates.unwrap_or_default(), &settings, soak, needs_soak)?;
        let mut rollout = RolloutStrategy {
            r#type: Some(json!(new_type)),
            all: None,
            progressive: None,
            progressive_per_group: None,
            gates: (!gates.is_empty()).then_some(gates),
            ..old
        };
        *rollout.section(new_type) = Some(settings);
        crate::gates::merge(request, &merged.groups, &mut rollout)?;
        Ok(Self { rollout: Some(rollout), ..merged })
    }

    /// Returns whether the setting had any effect.
    fn unset(&mut self, setting: StrategySetting, settings: &mut StrategySettings) -> bool {
        let take_time = |time: &mut Option<String>| time.take().is_some_and(|time| !is_default(&time));
        let take_amount = |amount: &mut Option<IntOrString>| match amount.take() {
            Some(IntOrString::Int(count)) => count != 0,
            Some(IntOrString::String(text)) => !is_default(&text),
            None => false,
        };
        match setting {
            StrategySetting::MaxConcurrency => take_amount(&mut settings.max_concurrency),
            StrategySetting::MaxFailures => take_amount(&mut settings.max_failures),
            StrategySetting::MinSuccessTime => take_time(&mut settings.min_success_time),
            StrategySetting::ProgressDeadline => take_time(&mut settings.progress_deadline),
            StrategySetting::Groups => {
                let count = self.groups.len();
                self.groups.retain(|group| settings.is_canary(group));
                self.groups.len() < count
            }
            StrategySetting::Canary => {
                self.groups.retain(|group| !settings.is_canary(group));
                settings.mandatory_decision_groups.take().is_some_and(|canary| !canary.is_empty())
            }
        }
    }

    /// The `given` mandatory groups replace the stored canary, and the other `given` groups replace the other stored
    /// groups.
    fn set_groups(&mut self, given: &[DeployGroup], settings: &mut StrategySettings) -> Result<(), Status> {
        let mut groups = Vec::new();
        for (index, group) in given.iter().enumerate() {
            let field = |name| format!("strategy.groups[{index}].{name}");
            if group.name.len() < 2 || !is_label_value(&group.name) {
                return Err(errors::invalid(
                    &field("name"),
                    "must be 2 to 63 letters, digits and inner dashes",
                ));
            }
            let same_name = self.groups.iter().find(|stored| stored.group_name == group.name);
            let is_taken = given[..index].iter().any(|earlier| earlier.name == group.name)
                || same_name.is_some_and(|stored| {
                    settings.is_canary(stored) && !given.iter().any(|group| group.mandatory)
                });
            if is_taken {
                return Err(errors::invalid(&field("name"), "is that of an earlier group"));
            }
            // An unset shell variable must not make the whole fleet the canary.
            errors::require(&field("selector"), &group.selector)?;
            let mut selector =
                same_name.and_then(|stored| stored.group_cluster_selector.clone()).unwrap_or_default();
            selector.label_selector = Some(label_selector(&field("selector"), &group.selector)?);
            groups.push(DecisionGroup {
                group_name: group.name.clone(),
                group_cluster_selector: Some(selector),
                ..DecisionGroup::default()
            });
        }
        let is_replaced = |stored: &DecisionGroup| {
            let is_canary = settings.is_canary(stored);
            given.iter().any(|group| group.mandatory == is_canary || stored.group_name == group.name)
        };
        self.groups.retain(|stored| !is_replaced(stored));

        let canary = given.iter().filter(|group| group.mandatory);
        let canary: Vec<_> = canary
            .map(|group| GroupRef { group_name: Some(group.name.clone()), ..GroupRef::default() })
            .collect();
        if canary.is_empty() {
            self.groups.extend(groups);
        } else {
            settings.mandatory_decision_groups = Some(canary);
            self.groups.splice(..0, groups);
        }
        Ok(())
    }
}

fn requested_type(strategy: &DeployStrategy) -> Result<Option<RolloutType>, Status> {
    match DeployPace::try_from(strategy.pace) {
        Ok(DeployPace::Unspecified) => Ok(None),
        Ok(DeployPace::All) => Ok(Some(RolloutType::All)),
        Ok(DeployPace::Progressive) => Ok(Some(RolloutType::Progressive)),
        Ok(DeployPace::PerGroup) => Ok(Some(RolloutType::ProgressivePerGroup)),
        Err(_) => Err(errors::invalid("strategy.pace", "is unknown")),
    }
}

/// Refuses the settings that the strategy's type ignores. A setting that is accepted and then has no effect would send
/// a change everywhere at once.
fn refuse_ignored(given: &DeployStrategy, r#type: RolloutType) -> Result<(), Status> {
    for (setting, named) in StrategySetting::ALL {
        if setting.is_given(given)
            && let Some(needed) = setting.needs_other_type(r#type)
        {
            let problem = format!("must be {needed} for the {} to have an effect", describe(named));
            return Err(errors::invalid("strategy", problem));
        }
    }
    Ok(())
}

/// Like `max failures`.
pub(crate) fn describe(setting: DeploySetting) -> String {
    setting.as_str_name().trim_start_matches("DEPLOY_SETTING_").replace('_', " ").to_lowercase()
}

fn set_limits(given: &DeployStrategy, settings: &mut StrategySettings) -> Result<(), Status> {
    let concurrency = amount("strategy.max_concurrency", &given.max_concurrency)?;
    if matches!(
        concurrency.as_ref().map(CountOrPercent::parse),
        Some(Ok(CountOrPercent::Count(0) | CountOrPercent::Percent(0)))
    ) {
        return Err(errors::invalid("strategy.max_concurrency", "must be more than 0"));
    }
    let failures = amount("strategy.max_failures", &given.max_failures)?;
    let success_time = duration("strategy.min_success_time", given.min_success_time)?;
    let deadline = duration("strategy.progress_deadline", given.progress_deadline)?;
    let stored = std::mem::take(settings);
    *settings = StrategySettings {
        max_concurrency: concurrency.or(stored.max_concurrency),
        max_failures: failures.or(stored.max_failures),
        min_success_time: success_time.or(stored.min_success_time),
        progress_deadline: deadline.or(stored.progress_deadline),
        mandatory_decision_groups: stored.mandatory_decision_groups,
        other: stored.other,
    };
    Ok(())
}

/// The rollout gates. The soak follows the last mandatory group, and is removed with the canary.
fn with_soak(
    mut gates: Vec<Gate>,
    settings: &StrategySettings,
    given: Option<i64>,
    is_needed: bool,
) -> Result<Vec<Gate>, Status> {
    let position = gates.iter().position(|gate| gate.name == SOAK_GATE);
    let stored = position.map(|position| gates.remove(position));
    let canary = settings.canary().last();
    if canary.is_none() && given.is_some_and(|seconds| seconds > 0) {
        return Err(errors::invalid("strategy.canary_soak", "needs a canary"));
    }
    let new_gate =
        |seconds| Gate { name: SOAK_GATE.to_owned(), wait: Some(format!("{seconds}s")), ..Gate::default() };
    let soak = match given {
        Some(seconds) => (seconds > 0).then(|| new_gate(seconds)),
        None => stored.or_else(|| is_needed.then(|| new_gate(DEFAULT_SOAK_SECONDS))),
    };
    if let Some((soak, canary)) = soak.zip(canary) {
        gates.insert(position.unwrap_or(0), Gate { after: Some(canary.clone()), ..soak });
    }
    Ok(gates)
}

/// Whether a limit is as the schema fills it in.
fn is_default(limit: &str) -> bool {
    matches!(limit, "0" | "0s" | "None")
}

/// `None` for an empty text.
fn amount(field: &str, text: &str) -> Result<Option<IntOrString>, Status> {
    if text.is_empty() {
        return Ok(None);
    }
    let amount = match text.parse() {
        Ok(CountOrPercent::Percent(share)) => Some(IntOrString::String(format!("{share}%"))),
        Ok(CountOrPercent::Count(count)) => i32::try_from(count).ok().map(IntOrString::Int),
        Err(_) => None,
    };
    amount
        .map(Some)
        .ok_or_else(|| errors::invalid(field, "must be a count such as 5, or a percentage such as 10%"))
}

fn duration(field: &str, given: Option<Duration>) -> Result<Option<String>, Status> {
    Ok(seconds(field, given)?.map(|seconds| format!("{seconds}s")))
}
