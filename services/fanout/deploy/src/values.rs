//! The values that a request declares for the placeholders in an app's files.

use serde_json::{Value, json};
use tonic::Status;
use windrose_api::work::{ClusterValue, ValueSource, ValueType};
use windrose_app_files::AppObject;
use windrose_bundle::{BundleContents, outline};
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployRequest, DeploySetting, DeployValue, DeployValueSource};

use crate::request::is_unset;

/// The `clusterValues`. Each value of the request replaces the stored one of its name.
pub(crate) fn merge(
    request: &DeployRequest,
    stored: Option<Vec<Value>>,
) -> Result<Option<Vec<Value>>, Status> {
    if is_unset(request, DeploySetting::Values) {
        return Ok(None);
    }
    let mut values = stored;
    for (index, given) in request.values.iter().enumerate() {
        let DeployValue { name, key, default_text, secret_name, .. } = given.clone();
        let from = match given.source() {
            DeployValueSource::Name => ValueSource::Name,
            DeployValueSource::Label => ValueSource::Label,
            DeployValueSource::Claim => ValueSource::Claim,
            DeployValueSource::Secret => ValueSource::Secret,
            DeployValueSource::Unspecified => {
                return Err(errors::invalid(&format!("values[{index}].source"), "is required"));
            }
        };
        let values = values.get_or_insert_default();
        let secret_name = Some(secret_name).filter(|name| !name.is_empty());
        let new = json!(ClusterValue {
            name,
            from,
            secret_name,
            key,
            r#type: ValueType::String,
            default: default_text
        });
        match values.iter_mut().find(|old| old["name"] == given.name) {
            Some(old) if from == ValueSource::Secret => *old = new,
            Some(old) => {
                let r#type = old["type"].take();
                *old = new;
                old["type"] = r#type;
            }
            None => values.push(new),
        }
    }
    Ok(values)
}

/// A warning for an app that declares no values, whose placeholders would reach the clusters as text. It is an error
/// for one of those that the app has `declared` so far, since the text would replace a value that clusters run with.
pub(crate) fn undeclared_placeholder(
    contents: &BundleContents,
    declared: &[Value],
) -> Result<Option<String>, Status> {
    let mut warning = None;
    for manifest in contents.all() {
        let Some(name) = windrose_render::first_placeholder(manifest) else { continue };
        let used = format!("{} has {{{{values.{name}}}}}", AppObject::new(outline(manifest)).identity);
        if declared.iter().any(|value| value["name"] == name) {
            return Err(Status::failed_precondition(format!("{used}, so the app's values cannot be unset")));
        }
        warning.get_or_insert(format!("{used}, which stays as it is; declare it with --value {name}=SOURCE"));
    }
    Ok(warning)
}
