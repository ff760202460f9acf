//! Finds a misspelt field without a hub, as the API server's strict validation would.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use serde_json::Value;

/// Fails with the path of the first field in the resource's spec that its CRD lacks.
pub(crate) fn check(resource: &Value, crds: &[CustomResourceDefinition]) -> Result<(), String> {
    let spec_schema = || {
        let crd = crds.iter().find(|crd| resource["kind"] == crd.spec.names.kind)?;
        let (_, name) = resource["apiVersion"].as_str()?.split_once('/')?;
        let version = crd.spec.versions.iter().find(|version| version.name == name)?;
        version.schema.as_ref()?.open_api_v3_schema.as_ref()?.properties.as_ref()?.get("spec")
    };
    let unknown = spec_schema().and_then(|schema| first_unknown(&resource["spec"], schema));
    unknown.map_or(Ok(()), |path| Err(format!("spec{path}: unknown field")))
}

fn first_unknown(value: &Value, schema: &JSONSchemaProps) -> Option<String> {
    match (value, &schema.items) {
        _ if schema.x_kubernetes_preserve_unknown_fields == Some(true) => None,
        (Value::Array(items), Some(JSONSchemaPropsOrArray::Schema(schema))) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("[{index}]{}", first_unknown(item, schema)?))),
        (Value::Object(fields), _) => fields.iter().find_map(|(name, field)| {
            let declared = schema.properties.as_ref().and_then(|properties| properties.get(name));
            let rest = match (declared, &schema.additional_properties) {
                (Some(schema), _) => first_unknown(field, schema)?,
                (None, Some(JSONSchemaPropsOrBool::Schema(schema))) => first_unknown(field, schema)?,
                (None, Some(JSONSchemaPropsOrBool::Bool(true))) => return None,
                (None, _) => String::new(),
            };
            Some(format!(".{name}{rest}"))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_misspelt_field_is_named_and_manifests_are_not_looked_into() {
        let crds = windrose_api::crds::hub();
        let check = |kind: &str, spec: Value| {
            let api_version = "addon.open-cluster-management.io/v1alpha1";
            check(&json!({"apiVersion": api_version, "kind": kind, "spec": spec}), &crds)
        };
        let placements = json!([{"name": "a"}, {"name": "b", "rolloutStrategy": {"typ": "All"}}]);
        assert_eq!(
            check("ClusterManagementAddOn", json!({"installStrategy": {"placements": placements}})),
            Err("spec.installStrategy.placements[1].rolloutStrategy.typ: unknown field".to_owned())
        );
        let agent = json!({"workload": {"manifests": [{"kind": "Widget", "anything": 1}]}});
        assert_eq!(check("AddOnTemplate", json!({"agentSpec": agent})), Ok(()));
        let placement = json!({"nodeSelector": {"any-label": "a"}});
        assert_eq!(check("AddOnDeploymentConfig", json!({"nodePlacement": placement})), Ok(()));
    }
}
