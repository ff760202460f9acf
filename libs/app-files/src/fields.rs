//! Finds misspelt and mistyped fields in the common kinds of Kubernetes.
//!
//! The hub stores manifests without looking inside, and a cluster drops an unknown field in silence.

use std::sync::LazyLock;

use k8s_openapi::Resource;
use k8s_openapi::api::{apps, autoscaling, batch, core, networking, policy, rbac};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value};
use windrose_api::work::{FieldError, masked_field, masked_value_message};

static SCHEMAS: LazyLock<Schemas> = LazyLock::new(Schemas::new);

/// The JSON schemas of the built-in kinds that are checked.
struct Schemas {
    /// By `<apiVersion> <kind>`.
    kinds: Vec<(String, Value)>,
    metadata: Value,
    definitions: Map<String, Value>,
}

/// Checks a manifest against its kind's schema. For an unknown kind only the metadata is checked. Unless `is_strict`,
/// unknown fields are allowed and only types are checked.
pub(crate) fn check(manifest: &Value, is_strict: bool) -> Result<(), FieldError> {
    if let Some(field) = masked_field(manifest) {
        return Err(FieldError { field: field.to_owned(), problem: masked_value_message() });
    }
    let text = |field: &str| manifest[field].as_str().unwrap_or_default();
    let r#type = format!("{} {}", text("apiVersion"), text("kind"));
    let outcome = match SCHEMAS.kinds.iter().find(|(known, _)| known.eq_ignore_ascii_case(&r#type)) {
        Some((known, _)) if *known != r#type => {
            Err(FieldError { field: "kind".to_owned(), problem: format!("must be spelt {known}") })
        }
        Some((_, schema)) => SCHEMAS.check(manifest, schema, is_strict),
        None => {
            SCHEMAS.check(&manifest["metadata"], &SCHEMAS.metadata, is_strict).map_err(within(".metadata"))
        }
    };
    outcome.map_err(|fault| FieldError { field: fault.field.trim_start_matches('.').to_owned(), ..fault })
}

/// Runs the same check on each manifest in a work, a replica set or an add-on's template.
pub fn check_embedded_manifests(resource: &Value, is_strict: bool) -> Result<(), FieldError> {
    for path in ["spec", "spec.manifestWorkTemplate", "spec.agentSpec"] {
        let template = at(resource, path);
        for list in ["workload.manifests", "lifecycle.hooks"] {
            for (index, manifest) in at(template, list).as_array().into_iter().flatten().enumerate() {
                check(manifest, is_strict).map_err(within(&format!("{path}.{list}[{index}].")))?;
            }
        }
    }
    Ok(())
}

fn at<'a>(value: &'a Value, dotted_path: &str) -> &'a Value {
    dotted_path.split('.').fold(value, |value, field| &value[field])
}

impl Schemas {
    fn new() -> Self {
        fn of<K: Resource + JsonSchema>(generator: &mut SchemaGenerator) -> (String, Value) {
            (format!("{} {}", K::API_VERSION, K::KIND), generator.subschema_for::<K>().to_value())
        }
        let kinds = [
            of::<apps::v1::DaemonSet>,
            of::<apps::v1::Deployment>,
            of::<apps::v1::ReplicaSet>,
            of::<apps::v1::StatefulSet>,
            of::<autoscaling::v2::HorizontalPodAutoscaler>,
            of::<batch::v1::CronJob>,
            of::<batch::v1::Job>,
            of::<core::v1::ConfigMap>,
            of::<core::v1::LimitRange>,
            of::<core::v1::Namespace>,
            of::<core::v1::PersistentVolume>,
            of::<core::v1::PersistentVolumeClaim>,
            of::<core::v1::Pod>,
            of::<core::v1::ResourceQuota>,
            of::<core::v1::Secret>,
            of::<core::v1::Service>,
            of::<core::v1::ServiceAccount>,
            of::<networking::v1::Ingress>,
            of::<networking::v1::NetworkPolicy>,
            of::<policy::v1::PodDisruptionBudget>,
            of::<rbac::v1::ClusterRole>,
            of::<rbac::v1::ClusterRoleBinding>,
            of::<rbac::v1::Role>,
            of::<rbac::v1::RoleBinding>,
        ];
        let mut generator = SchemaGenerator::default();
        let kinds = kinds.into_iter().map(|of| of(&mut generator)).collect();
        let metadata = generator.subschema_for::<ObjectMeta>().to_value();
        Self { kinds, metadata, definitions: generator.take_definitions(false) }
    }

    fn check(&self, value: &Value, schema: &Value, is_strict: bool) -> Result<(), FieldError> {
        if let Some((_, name)) = schema["$ref"].as_str().and_then(|path| path.rsplit_once('/')) {
            // The named types that are not objects, such as Quantity, take several forms.
            let definition = self.definitions.get(name).filter(|definition| definition["type"] == "object");
            return definition.map_or(Ok(()), |definition| self.check(value, definition, is_strict));
        }
        let fault = |problem: &str| Err(FieldError { field: String::new(), problem: problem.to_owned() });
        match (schema["type"].as_str().unwrap_or_default(), value) {
            ("object", Value::Object(fields)) => fields.iter().try_for_each(|(name, value)| {
                let checked = match (schema.get("properties"), &schema["properties"][name]) {
                    (None, _) => self.check(value, &schema["additionalProperties"], is_strict),
                    (_, Value::Null) if is_strict => fault(
                        "unknown field; correct it, or give --allow-unknown-fields if the clusters have it",
                    ),
                    (_, schema) => self.check(value, schema, is_strict),
                };
                checked.map_err(|fault| within(&format!(".{name}"))(fault))
            }),
            ("array", Value::Array(items)) => items.iter().enumerate().try_for_each(|(index, item)| {
                let checked = self.check(item, &schema["items"], is_strict);
                checked.map_err(|fault| within(&format!("[{index}]"))(fault))
            }),
            (_, Value::Null) | ("string", Value::String(_)) | ("boolean", Value::Bool(_)) => Ok(()),
            // A placeholder, which takes its type when it is filled in.
            ("integer" | "boolean", Value::String(text)) if text.starts_with("{{") => Ok(()),
            ("integer", _) if !value.is_i64() => fault("must be a whole number, without quotes"),
            ("string", Value::Bool(_) | Value::Number(_)) => fault("must be a string; put it in quotes"),
            ("string", _) => fault("must be a string"),
            ("boolean", _) => fault("must be true or false, without quotes"),
            ("object", _) => fault("must be a map"),
            ("array", _) => fault("must be a list"),
            _ => Ok(()),
        }
    }
}

fn within(step: &str) -> impl Fn(FieldError) -> FieldError {
    move |fault| FieldError { field: format!("{step}{}", fault.field), ..fault }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fault_is_found_at_any_depth() {
        for (container, is_strict, expected) in [
            (json!({"resources": {"limits": {"cpu": 1, "memory": "1Gi"}}, "command": null}), true, ""),
            (json!({"livenessProbe": {"httpGet": {"port": "web"}}}), true, ""),
            (json!({"imagePullPolicey": "Always"}), true, "imagePullPolicey: unknown field"),
            (json!({"imagePullPolicey": "Always"}), false, ""),
            (json!({"env": [{"name": "A", "value": 80}]}), false, "env[0].value: must be a string; put"),
            (json!({"ports": [{"containerPort": "80"}]}), true, "ports[0].containerPort: must be a whole"),
            (json!({"ports": [{"containerPort": "{{values.port}}"}]}), true, ""),
            (json!({"args": "-v"}), true, "args: must be a list"),
        ] {
            let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container]}});
            match check(&pod, is_strict) {
                Ok(()) => assert_eq!(expected, ""),
                Err(FieldError { field, problem }) => {
                    let said = format!("{field}: {problem}");
                    assert!(!expected.is_empty(), "{said}");
                    assert!(said.starts_with(&format!("spec.containers[0].{expected}")), "{said}");
                }
            }
        }
    }

    #[test]
    fn of_an_unknown_kind_only_the_metadata_is_checked() {
        let widget = |metadata| json!({"apiVersion": "a/v1", "kind": "Widget", "metadata": metadata, "x": 1});
        assert_eq!(check(&widget(json!({"name": "a"})), true), Ok(()));
        assert_eq!(check(&widget(json!({"lables": {}})), true).unwrap_err().field, "metadata.lables");
    }
}
