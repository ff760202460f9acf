//! The CustomResourceDefinitions, grouped by where they are installed.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceConversion, CustomResourceDefinition, JSONSchemaProps, JSONSchemaPropsOrArray,
    JSONSchemaPropsOrBool, WebhookClientConfig, WebhookConversion,
};
use kube::CustomResourceExt;

use crate::{addon, cluster, operator, work};

/// Where the webhook answers conversion requests.
pub const CONVERSION_PATH: &str = "/convert";

/// The hub's CRDs, in the versions that need no conversion webhook. [`with_conversion_webhook`] adds the others.
pub fn hub() -> Vec<CustomResourceDefinition> {
    vec![
        optional_spec(definition::<cluster::ManagedCluster>()),
        optional_spec(definition::<cluster::ManagedClusterSet>()),
        optional_spec(definition::<cluster::ManagedClusterSetBinding>()),
        definition::<cluster::ClusterProfile>(),
        definition::<cluster::Placement>(),
        definition::<cluster::PlacementDecision>(),
        definition::<cluster::AddOnPlacementScore>(),
        optional_spec(definition::<work::ManifestWork>()),
        optional_spec(definition::<work::ManifestWorkReplicaSet>()),
        definition::<addon::ClusterManagementAddOn>(),
        definition::<addon::ManagedClusterAddOn>(),
        with_beta::<addon::AddOnTemplate, addon::AddOnTemplate>(),
        with_beta::<addon::AddOnDeploymentConfig, addon::AddOnDeploymentConfig>(),
    ]
}

/// Replacements for two CRDs of [`hub`] that also serve `v1beta1`. Install them once `webhook` is ready.
pub fn with_conversion_webhook(webhook: &WebhookClientConfig) -> Vec<CustomResourceDefinition> {
    let mut crds = vec![
        with_beta::<addon::ClusterManagementAddOn, addon::beta::ClusterManagementAddOn>(),
        with_beta::<addon::ManagedClusterAddOn, addon::beta::ManagedClusterAddOn>(),
    ];
    for crd in &mut crds {
        crd.spec.conversion = Some(CustomResourceConversion {
            strategy: "Webhook".to_owned(),
            webhook: Some(WebhookConversion {
                client_config: Some(webhook.clone()),
                conversion_review_versions: vec!["v1".to_owned()],
            }),
        });
    }
    crds
}

/// The CRDs for each managed cluster.
pub fn agent() -> Vec<CustomResourceDefinition> {
    vec![
        optional_spec(definition::<work::AppliedManifestWork>()),
        optional_spec(definition::<cluster::ClusterClaim>()),
        optional_spec(definition::<cluster::ClusterProperty>()),
    ]
}

/// The CRDs for the operators: ClusterManager for a hub's, and Klusterlet for an agent's.
pub fn operator() -> [CustomResourceDefinition; 2] {
    [definition::<operator::ClusterManager>(), definition::<operator::Klusterlet>()].map(optional_spec)
}

fn definition<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = K::crd();
    schemas(&mut crd).for_each(forbid_null);
    crd
}

/// Stores `K`, and also serves the schema of `Beta` as `v1beta1`.
fn with_beta<K: CustomResourceExt, Beta: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = definition::<K>();
    for mut version in definition::<Beta>().spec.versions {
        version.name = "v1beta1".to_owned();
        version.storage = false;
        crd.spec.versions.push(version);
    }
    crd
}

/// Makes `spec` optional, since Open Cluster Management accepts objects of these kinds that have none.
fn optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    schemas(&mut crd).for_each(|schema| schema.required = None);
    crd
}

fn schemas(crd: &mut CustomResourceDefinition) -> impl Iterator<Item = &mut JSONSchemaProps> {
    crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut())
}

/// The API server drops or defaults a null in a field that is not nullable. With no nullable field,
/// "absent" has one spelling in storage.
fn forbid_null(schema: &mut JSONSchemaProps) {
    schema.nullable = None;
    if let Some(values) = &mut schema.enum_ {
        values.retain(|value| !value.0.is_null());
    }
    schema.properties.iter_mut().flat_map(|properties| properties.values_mut()).for_each(forbid_null);
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        forbid_null(items);
    }
    if let Some(JSONSchemaPropsOrBool::Schema(values)) = &mut schema.additional_properties {
        forbid_null(values);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn undescribed(schema: &JSONSchemaProps, path: &str, found: &mut Vec<String>) {
        for (name, field) in schema.properties.iter().flatten() {
            let path = format!("{path}.{name}");
            if field.description.is_none() {
                found.push(path.clone());
            }
            match &field.items {
                Some(JSONSchemaPropsOrArray::Schema(items)) => undescribed(items, &path, found),
                _ => undescribed(field, &path, found),
            }
        }
    }

    #[test]
    fn kubectl_explain_has_words_for_every_field() {
        let mut found = Vec::new();
        for mut crd in hub()
            .into_iter()
            .chain(agent())
            .chain(operator())
            .chain(with_conversion_webhook(&WebhookClientConfig::default()))
        {
            let kind = crd.spec.names.kind.clone();
            schemas(&mut crd).for_each(|schema| undescribed(schema, &kind, &mut found));
        }
        assert_eq!(found, Vec::<String>::new());
    }
}
