//! An app's rollout strategy and decision groups: what is stored, with what a request changes.

#[cfg(test)]
mod tests;

use prost_types::Duration;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::amount::CountOrPercent;
use windrose_api::selector::is_label_value;
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployGroup, DeployPace, DeployRequest, DeploySetting, DeployStrategy};

use crate::json::{editable, items, without_nulls};
use crate::request::{is_unset, label_selector, seconds};
use crate::stored::StoredApp;

/// As long as Kubernetes gives a Deployment.
const DEFAULT_PROGRESS_DEADLINE: &str = "600s";
/// Long enough for a container that crashes on start-up to show it.
const DEFAULT_SOAK_SECONDS: i64 = 15;
/// The name of the gate that waits after the canary. The soak is a rollout gate, since `minSuccessTime` would slow down
/// every later cluster too.
const SOAK_GATE: &str = "canary-soak";
const MANDATORY: &str = "mandatoryDecisionGroups";

/// The settings that hold one value, each with its field in a strategy's section.
const LIMITS: [(DeploySetting, &str); 4] = [
    (DeploySetting::MaxConcurrency, "maxConcurrency"),
    (DeploySetting::MaxFailures, "maxFailures"),
    (DeploySetting::MinSuccessTime, "minSuccessTime"),
    (DeploySetting::ProgressDeadline, "progressDeadline"),
];

/// An app's rollout strategy and decision groups, after a request has been merged into the stored ones.
#[derive(Debug)]
pub(crate) struct AppStrategy {
    /// The `rolloutStrategy` of the app's own placement, or null.
    pub rollout: Value,
    /// The placement's `decisionGroups`.
    pub groups: Vec<Value>,
    /// One warning for each stored setting that is dropped because the new strategy type ignores it.
    pub warnings: Vec<String>,
}

/// The `type` of a `rolloutStrategy`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum StrategyType {
    All,
    Progressive,
    PerGroup,
}

impl StrategyType {
    const EACH: [Self; 3] = [Self::All, Self::Progressive, Self::PerGroup];

    fn name(self) -> &'static str {
        match self {
            Self::All => "All",
            Self::Progressive => "Progressive",
            Self::PerGroup => "ProgressivePerGroup",
        }
    }

    fn section(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Progressive => "progressive",
            Self::PerGroup => "progressivePerGroup",
        }
    }

    fn of_stored(strategy: &Value) -> Self {
        Self::EACH.into_iter().find(|r#type| strategy["type"] == r#type.name()).unwrap_or(Self::All)
    }

    fn of_request(strategy: &DeployStrategy) -> Result<Option<Self>, Status> {
        match DeployPace::try_from(strategy.pace) {
            Ok(DeployPace::Unspecified) => Ok(None),
            Ok(DeployPace::All) => Ok(Some(Self::All)),
            Ok(DeployPace::Progressive) => Ok(Some(Self::Progressive)),
            Ok(DeployPace::PerGroup) => Ok(Some(Self::PerGroup)),
            Err(_) => Err(errors::invalid("strategy.pace", "is unknown")),
        }
    }

    fn supports(self, setting: DeploySetting) -> bool {
        match setting {
            DeploySetting::MaxConcurrency => self == Self::Progressive,
            DeploySetting::Groups => self == Self::PerGroup,
            DeploySetting::Canary | DeploySetting::MaxFailures | DeploySetting::MinSuccessTime => {
                self != Self::All
            }
            _ => true,
        }
    }
}

impl AppStrategy {
    /// Whatever the request neither gives nor unsets stays as it is stored.
    pub(crate) fn merge(request: &DeployRequest, stored: &StoredApp) -> Result<Self, Status> {
        let mut merged = Self {
            rollout: stored.strategy(),
            groups: stored.decision_groups().to_vec(),
            warnings: Vec::new(),
        };
        if stored.exists() && request.strategy.is_none() && request.unset.is_empty() {
            return Ok(merged);
        }
        let given = request.strategy.clone().unwrap_or_default();
        let old_type = StrategyType::of_stored(&merged.rollout);
        let new_type = StrategyType::of_request(&given)?.unwrap_or(old_type);
        refuse_ignored(&given, new_type)?;

        let own_section = &merged.rollout[new_type.section()];
        let mut settings =
            editable(if own_section.is_null() { &merged.rollout[old_type.section()] } else { own_section });
        let had_canary = !items(&settings[MANDATORY]).is_empty();
        if !stored.exists() {
            settings["progressDeadline"] = DEFAULT_PROGRESS_DEADLINE.into();
        }
        for setting in LIMITS.map(|(setting, _)| setting).into_iter().chain(GROUP_SETTINGS) {
            let is_obsolete = new_type != old_type && !new_type.supports(setting);
            let was_dropped =
                (is_obsolete || is_unset(request, setting)) && merged.unset(setting, &mut settings);
            if was_dropped && is_obsolete {
                let name = describe(setting);
                let r#type = new_type.name();
                merged.warnings.push(format!("the app loses its {name}, which the strategy {type} ignores"));
            }
        }
        set_limits(&given, &mut settings)?;
        let has_new_concurrency = new_type != old_type || is_unset(request, DeploySetting::MaxConcurrency);
        if new_type == StrategyType::Progressive
            && has_new_concurrency
            && settings["maxConcurrency"].is_null()
        {
            settings["maxConcurrency"] = 1.into();
        }
        merged.set_groups(&given.groups, &mut settings)?;

        let needs_soak =
            !had_canary && given.min_success_time.is_none() && is_default(&settings["minSuccessTime"]);
        let soak = seconds("strategy.canary_soak", given.canary_soak)?;
        let mut rollout = editable(&merged.rollout);
        rollout["gates"] = with_soak(items(&rollout["gates"]), &settings, soak, needs_soak)?;
        rollout["type"] = new_type.name().into();
        StrategyType::EACH.into_iter().for_each(|r#type| rollout[r#type.section()] = Value::Null);
        rollout[new_type.section()] = without_nulls(settings);
        Ok(Self { rollout: without_nulls(rollout), ..merged })
    }

    /// Returns whether the setting had any effect.
    fn unset(&mut self, setting: DeploySetting, settings: &mut Value) -> bool {
        if let Some((_, field)) = LIMITS.iter().find(|(limit, _)| *limit == setting) {
            return !is_default(&settings[field].take());
        }
        let count = self.groups.len();
        let keeps_canary = setting == DeploySetting::Groups;
        self.groups.retain(|group| is_mandatory(group, settings) == keeps_canary);
        let had_canary = !keeps_canary && !items(&settings[MANDATORY].take()).is_empty();
        had_canary || self.groups.len() < count
    }

    /// The `given` mandatory groups replace the stored canary, and the other `given` groups replace the other stored
    /// groups.
    fn set_groups(&mut self, given: &[DeployGroup], settings: &mut Value) -> Result<(), Status> {
        let mut groups = Vec::new();
        for (index, group) in given.iter().enumerate() {
            let field = |name| format!("strategy.groups[{index}].{name}");
            if group.name.len() < 2 || !is_label_value(&group.name) {
                return Err(errors::invalid(
                    &field("name"),
                    "must be 2 to 63 letters, digits and inner dashes",
                ));
            }
            let same_name = self.groups.iter().find(|stored| stored["groupName"] == *group.name);
            let is_taken = given[..index].iter().any(|earlier| earlier.name == group.name)
                || same_name.is_some_and(|stored| {
                    is_mandatory(stored, settings) && !given.iter().any(|group| group.mandatory)
                });
            if is_taken {
                return Err(errors::invalid(&field("name"), "is that of an earlier group"));
            }
            // An unset shell variable must not make the whole fleet the canary.
            errors::require(&field("selector"), &group.selector)?;
            let mut selector = editable(&same_name.unwrap_or(&Value::Null)["groupClusterSelector"]);
            selector["labelSelector"] = label_selector(&field("selector"), &group.selector)?;
            groups.push(json!({"groupName": group.name, "groupClusterSelector": selector}));
        }
        let is_replaced = |stored: &Value| {
            let is_canary = is_mandatory(stored, settings);
            given.iter().any(|group| group.mandatory == is_canary || stored["groupName"] == *group.name)
        };
        self.groups.retain(|stored| !is_replaced(stored));

        let canary = given.iter().filter(|group| group.mandatory);
        let canary: Vec<_> = canary.map(|group| json!({"groupName": group.name})).collect();
        if canary.is_empty() {
            self.groups.extend(groups);
        } else {
            settings[MANDATORY] = canary.into();
            self.groups.splice(..0, groups);
        }
        Ok(())
    }
}

/// `Groups` comes first: once the canary is unset, its groups can no longer be told from the other groups.
const GROUP_SETTINGS: [DeploySetting; 2] = [DeploySetting::Groups, DeploySetting::Canary];

/// Refuses the settings that the strategy's type ignores. A setting that is accepted and then has no effect would send
/// a change everywhere at once.
fn refuse_ignored(given: &DeployStrategy, r#type: StrategyType) -> Result<(), Status> {
    for setting in LIMITS.map(|(setting, _)| setting).into_iter().chain(GROUP_SETTINGS) {
        if is_given(given, setting) && !r#type.supports(setting) {
            let needed = match setting {
                DeploySetting::MaxConcurrency => "progressive",
                DeploySetting::Groups => "per group",
                _ => "progressive or per group",
            };
            let problem = format!("must be {needed} for the {} to have an effect", describe(setting));
            return Err(errors::invalid("strategy.pace", problem));
        }
    }
    Ok(())
}

pub(crate) fn is_given(strategy: &DeployStrategy, setting: DeploySetting) -> bool {
    match setting {
        DeploySetting::Canary => strategy.groups.iter().any(|group| group.mandatory),
        DeploySetting::Groups => strategy.groups.iter().any(|group| !group.mandatory),
        DeploySetting::MaxConcurrency => !strategy.max_concurrency.is_empty(),
        DeploySetting::MaxFailures => !strategy.max_failures.is_empty(),
        DeploySetting::MinSuccessTime => strategy.min_success_time.is_some(),
        DeploySetting::ProgressDeadline => strategy.progress_deadline.is_some(),
        _ => false,
    }
}

/// Like `max failures`.
pub(crate) fn describe(setting: DeploySetting) -> String {
    setting.as_str_name().trim_start_matches("DEPLOY_SETTING_").replace('_', " ").to_lowercase()
}

fn set_limits(given: &DeployStrategy, settings: &mut Value) -> Result<(), Status> {
    let concurrency = amount("strategy.max_concurrency", &given.max_concurrency)?;
    if concurrency == 0 || concurrency == "0%" {
        return Err(errors::invalid("strategy.max_concurrency", "must be more than 0"));
    }
    let limits = [
        ("maxConcurrency", concurrency),
        ("maxFailures", amount("strategy.max_failures", &given.max_failures)?),
        ("minSuccessTime", duration("strategy.min_success_time", given.min_success_time)?),
        ("progressDeadline", duration("strategy.progress_deadline", given.progress_deadline)?),
    ];
    for (field, value) in limits.into_iter().filter(|(_, value)| !value.is_null()) {
        settings[field] = value;
    }
    Ok(())
}

/// The rollout gates, or null for none. The soak follows the last mandatory group, and is removed with the canary.
fn with_soak(
    gates: &[Value],
    settings: &Value,
    given: Option<i64>,
    is_needed: bool,
) -> Result<Value, Status> {
    let mut gates = gates.to_vec();
    let position = gates.iter().position(|gate| gate["name"] == SOAK_GATE);
    let stored = position.map(|position| gates.remove(position));
    let canary = items(&settings[MANDATORY]).last();
    if canary.is_none() && given.is_some_and(|seconds| seconds > 0) {
        return Err(errors::invalid("strategy.canary_soak", "needs a canary"));
    }
    let new_gate = |seconds| json!({"name": SOAK_GATE, "wait": format!("{seconds}s")});
    let soak = match given {
        Some(seconds) => (seconds > 0).then(|| new_gate(seconds)),
        None => stored.or_else(|| is_needed.then(|| new_gate(DEFAULT_SOAK_SECONDS))),
    };
    if let Some((mut soak, canary)) = soak.zip(canary) {
        soak["after"] = canary.clone();
        gates.insert(position.unwrap_or(0), soak);
    }
    Ok(if gates.is_empty() { Value::Null } else { gates.into() })
}

fn is_mandatory(group: &Value, settings: &Value) -> bool {
    items(&settings[MANDATORY]).iter().any(|mandatory| mandatory["groupName"] == group["groupName"])
}

/// Whether a limit is absent, or as the schema fills it in.
fn is_default(limit: &Value) -> bool {
    limit.is_null() || *limit == 0 || matches!(limit.as_str(), Some("0" | "0s" | "None"))
}

/// Null for an empty text.
fn amount(field: &str, text: &str) -> Result<Value, Status> {
    let amount = match text.parse() {
        Ok(CountOrPercent::Percent(share)) => Some(format!("{share}%").into()),
        Ok(CountOrPercent::Count(count)) => i32::try_from(count).ok().map(Value::from),
        Err(_) => text.is_empty().then_some(Value::Null),
    };
    amount.ok_or_else(|| errors::invalid(field, "must be a count such as 5, or a percentage such as 10%"))
}

fn duration(field: &str, given: Option<Duration>) -> Result<Value, Status> {
    Ok(seconds(field, given)?.map(|seconds| format!("{seconds}s")).into())
}
