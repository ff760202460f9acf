//! Whoever decides what a replica set's clusters run must be allowed to read the Secrets that it refers to.

use windrose_api::groups::WORK;

use super::{PolicyBuilder, PolicyWithBinding, WRITES, forbidden_unless, invalid_unless, match_condition};
use crate::expressions::changes_revision;

/// The most references that are authorized one by one. The API server's CEL cost limits allow 2 access checks in an
/// expression, and 28 in a policy.
const MAX_CHECKS: usize = 20;

pub(super) fn references() -> PolicyWithBinding {
    let names = "object.?spec.?secretRefs.orValue([]).map(reference, reference.name) \
                 + object.?spec.?clusterValues.orValue([]).filter(value, has(value.secretName))\
                 .map(value, value.secretName) \
                 + object.?spec.?source.?git.?secretName.optMap(name, [name]).orValue([])";
    let may_get = |name: &str| {
        format!(
            "authorizer.group('').resource('secrets').namespace(request.namespace).name({name}).check('get').allowed()"
        )
    };
    let may_get_each = (0..MAX_CHECKS).map(|index| {
        let name = format!("variables.names[{index}]");
        forbidden_unless(
            format!("size(variables.names) <= {index} || variables.mayGetAll || {}", may_get(&name)),
            format!("'spec: referring to the Secret ' + {name} + ' needs get on it in this namespace'"),
        )
    });
    let checks = [
        invalid_unless(
            "!object.?spec.?manifestWorkTemplate.?sealedSecrets.hasValue()",
            "'spec.manifestWorkTemplate.sealedSecrets: only the hub sets this, in works; use spec.secretRefs'",
        ),
        forbidden_unless(
            format!(
                "size(variables.names) <= {MAX_CHECKS} && !variables.names.exists(name, name.contains('{{{{')) \
                 || variables.mayGetAll"
            ),
            format!(
                "'spec: a Secret for each cluster, or more than {MAX_CHECKS} references to Secrets, need get on \
                 every Secret in this namespace'"
            ),
        ),
    ];
    PolicyBuilder::on("manifestworkreplicasets-secrets", WORK, "manifestworkreplicasets", WRITES)
        .only_if(match_condition("changes-what-runs", changes_revision()))
        .variable("names", names.to_owned())
        .variable("mayGetAll", may_get("''"))
        .build(checks.into_iter().chain(may_get_each))
}
