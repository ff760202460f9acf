//! Reads the fields of a `DeployRequest`.

use prost_types::Duration;
use serde_json::{Value, json};
use tonic::Status;
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::strategy::StrategySetting;
use crate::{selector, strategy};

pub(crate) fn is_unset(request: &DeployRequest, setting: DeploySetting) -> bool {
    request.unset.contains(&setting.into())
}

/// Refuses to unset what this version does not know, or what the request also sets.
pub(crate) fn check_unset(request: &DeployRequest) -> Result<(), Status> {
    for &number in &request.unset {
        let setting = DeploySetting::try_from(number).unwrap_or_default();
        let is_given = match setting {
            DeploySetting::Unspecified => return Err(errors::invalid("unset", "names an unknown setting")),
            DeploySetting::FailoverAfter => request.failover_after.is_some(),
            DeploySetting::CreateNamespace => request.create_namespace,
            DeploySetting::Values => !request.values.is_empty(),
            DeploySetting::Secrets => !request.secrets.is_empty(),
            DeploySetting::Source => request.app_source.is_some(),
            DeploySetting::PublicKeys => {
                request.app_source.as_ref().is_some_and(|given| !given.public_keys.is_empty())
            }
            DeploySetting::AutoRollback => request.strategy.as_ref().is_some_and(|given| given.auto_rollback),
            DeploySetting::ApproveAfter => {
                request.strategy.as_ref().is_some_and(|given| !given.approve_after.is_empty())
            }
            _ => StrategySetting::of(setting)
                .zip(request.strategy.as_ref())
                .is_some_and(|(setting, given)| setting.is_given(given)),
        };
        if is_given {
            return Err(errors::invalid(
                "unset",
                format!("{} is also being set", strategy::describe(setting)),
            ));
        }
    }
    Ok(())
}

pub(crate) fn label_selector(field: &str, text: &str) -> Result<Value, Status> {
    Ok(json!(selector::parse(text).map_err(|problem| errors::invalid(field, problem))?))
}

/// The duration in seconds, rounded up.
pub(crate) fn seconds(field: &str, duration: Option<Duration>) -> Result<Option<i64>, Status> {
    match duration {
        Some(given) if given.seconds < 0 || given.nanos < 0 => {
            Err(errors::invalid(field, "must not be negative"))
        }
        _ => Ok(duration.map(|given| given.seconds.saturating_add((given.nanos > 0).into()))),
    }
}
