//! Whoever decides what a work does must be allowed to act as the identity that it runs as.

use windrose_api::groups::WORK;
use windrose_api::work::{AGENT_EXECUTOR, ManifestWorkSpec, TEAMS_NAMESPACE};

use super::{PolicyBuilder, PolicyWithBinding, WRITES, forbidden_unless, match_condition};
use crate::expressions::{changes_revision, changes_spec, may_execute_as, template_account};

pub(super) fn works(check_nil_executor: bool) -> PolicyWithBinding {
    let has_executor =
        "object.?spec.?executor.hasValue() || oldObject != null && oldObject.?spec.?executor.hasValue()";
    PolicyBuilder::on("manifestworks-executor", WORK, "manifestworks", WRITES)
        .only_if(match_condition("is-checked", format!("{check_nil_executor} || {has_executor}")))
        .only_if(match_condition("changes-what-runs", changes_spec(&ManifestWorkSpec::CONTENT_FIELDS)))
        .variable("user", user("object.?spec"))
        .build([forbidden_unless(
            may_execute_as("request.namespace", "variables.user"),
            "'spec.executor: ' + variables.user + ' needs execute-as on manifestworks in this namespace'",
        )])
}

/// Anyone may run a replica set as the team of its namespace, which the webhook fills in. For any other identity its
/// author needs the permission in every namespace, since a replica set can reach any cluster.
pub(super) fn replica_sets() -> PolicyWithBinding {
    let team = format!("'system:serviceaccount:{TEAMS_NAMESPACE}:' + request.namespace");
    PolicyBuilder::on("manifestworkreplicasets-executor", WORK, "manifestworkreplicasets", WRITES)
        .only_if(match_condition("changes-what-runs", changes_revision()))
        .variable("user", user("object.?spec.?manifestWorkTemplate"))
        .build([forbidden_unless(
            format!(
                "{}.hasValue() && variables.user == {team} || {}",
                template_account(),
                may_execute_as("''", "variables.user")
            ),
            "'spec.manifestWorkTemplate.executor: ' + variables.user + ' needs execute-as on manifestworks in all namespaces'",
        )])
}

/// The user that a work's spec acts as. The agent creates the RBAC for a grant, so writing a grant counts as acting as
/// the agent.
fn user(spec: &str) -> String {
    format!(
        "{spec}.?executor.?grant.hasValue() ? '{AGENT_EXECUTOR}' : {spec}.?executor.?subject.?serviceAccount\
         .optMap(account, 'system:serviceaccount:' + account.namespace + ':' + account.name).orValue('{AGENT_EXECUTOR}')"
    )
}
