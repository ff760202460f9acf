//! Whoever decides what a replica set's clusters run must be allowed to read the Secrets and the ConfigMaps that it
//! refers to.

use k8s_openapi::api::admissionregistration::v1::Validation;
use windrose_api::groups::WORK;

use super::{PolicyBuilder, PolicyWithBinding, WRITES, forbidden_unless, invalid_unless, match_condition};
use crate::expressions::changes_revision;

/// The most references that are authorized one by one. The API server's CEL cost limits allow 2 access checks in an
/// expression, and 28 in a policy.
const MAX_CHECKS: usize = 20;
const HELM_VALUES: &str = "object.?spec.?source.?helm.?values.orValue([])";

pub(super) fn references() -> PolicyWithBinding {
    let of_source = ["git.?secretName", "oci.?secretName", "helmRepository.?secretName", "webhookSecretName"]
        .map(|field| format!("object.?spec.?source.?{field}.optMap(name, [name]).orValue([])"));
    let names = format!(
        "object.?spec.?secretRefs.orValue([]).map(reference, reference.name) \
         + object.?spec.?clusterValues.orValue([]).filter(value, has(value.secretName)).map(value, value.secretName) \
         + {HELM_VALUES}.filter(values, has(values.secret)).map(values, values.secret.name) \
         + object.?spec.?source.?helm.?repositories.orValue([]).map(repository, repository.secretName) + {}",
        of_source.join(" + ")
    );
    let is_not_sealed = invalid_unless(
        "!object.?spec.?manifestWorkTemplate.?sealedSecrets.hasValue()",
        "'spec.manifestWorkTemplate.sealedSecrets: only the hub sets this, in works; use spec.secretRefs'",
    );
    may_read("Secret", names, Some(is_not_sealed))
}

pub(super) fn config_map_references() -> PolicyWithBinding {
    let names =
        format!("{HELM_VALUES}.filter(values, has(values.configMap)).map(values, values.configMap.name)");
    may_read("ConfigMap", names, None)
}

/// `names` is the CEL for those of the objects of this kind.
fn may_read(kind: &str, names: String, first: Option<Validation>) -> PolicyWithBinding {
    let resource = format!("{}s", kind.to_lowercase());
    let may_get = |name: &str| {
        format!(
            "authorizer.group('').resource('{resource}').namespace(request.namespace).name({name}).check('get').allowed()"
        )
    };
    let may_get_each = (0..MAX_CHECKS).map(|index| {
        let name = format!("variables.names[{index}]");
        forbidden_unless(
            format!("size(variables.names) <= {index} || variables.mayGetAll || {}", may_get(&name)),
            format!("'spec: referring to the {kind} ' + {name} + ' needs get on it in this namespace'"),
        )
    });
    let are_few = forbidden_unless(
        format!(
            "size(variables.names) <= {MAX_CHECKS} && !variables.names.exists(name, name.contains('{{{{')) \
             || variables.mayGetAll"
        ),
        format!(
            "'spec: a {kind} for each cluster, or more than {MAX_CHECKS} references to {kind}s, need get on every {kind} \
             in this namespace'"
        ),
    );
    PolicyBuilder::on(&format!("manifestworkreplicasets-{resource}"), WORK, "manifestworkreplicasets", WRITES)
        .only_if(match_condition("changes-what-runs", changes_revision()))
        .variable("names", names)
        .variable("mayGetAll", may_get("''"))
        .build(first.into_iter().chain([are_few]).chain(may_get_each))
}
