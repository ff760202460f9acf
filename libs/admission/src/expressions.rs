//! The CEL that several policies and webhooks share. Each function's parameters are CEL expressions too.

use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, CLUSTERADM_ACCOUNT, CLUSTERADM_NAMESPACE};
use windrose_api::groups::{ADDON, WORK};
use windrose_api::work::{AGENT_EXECUTOR, APPROVE_VERB, ManifestWorkReplicaSetSpec};

/// True if a replica set is new, or changes what its clusters run or where that is fetched.
pub(super) fn changes_revision() -> String {
    changes_spec(&[&ManifestWorkReplicaSetSpec::REVISION_FIELDS[..], &["source"]].concat())
}

/// Like [`changes`], for fields of the spec.
pub(super) fn changes_spec(fields: &[&str]) -> String {
    let paths: Vec<_> = fields.iter().map(|field| format!("spec.?{field}")).collect();
    changes(&paths.iter().map(String::as_str).collect::<Vec<_>>())
}

/// True if the object is new, or differs from the old one in one of `fields`.
pub(super) fn changes(fields: &[&str]) -> String {
    let differences = fields.iter().map(|field| format!("object.?{field} != oldObject.?{field}"));
    format!("oldObject == null || {}", differences.collect::<Vec<_>>().join(" || "))
}

/// The optional service account that a replica set runs as.
pub(super) fn template_account() -> &'static str {
    "object.?spec.?manifestWorkTemplate.?executor.?subject.?serviceAccount"
}

pub(super) fn may_execute_as(namespace: &str, user: &str) -> String {
    format!(
        "authorizer.group('{WORK}').resource('manifestworks').namespace({namespace})\
         .name({user}).check('execute-as').allowed()"
    )
}

pub(super) fn may_execute_as_agent(namespace: &str) -> String {
    may_execute_as(namespace, &format!("'{AGENT_EXECUTOR}'"))
}

/// An empty name stands for every replica set in the request's namespace.
pub(super) fn may_approve(name: &str) -> String {
    format!(
        "authorizer.group('{WORK}').resource('manifestworkreplicasets').namespace(request.namespace)\
         .name({name}).check('{APPROVE_VERB}').allowed()"
    )
}

pub(super) fn may_approve_addon(name: &str) -> String {
    format!(
        "authorizer.group('{ADDON}').resource('clustermanagementaddons').name({name}).check('{APPROVE_VERB}').allowed()"
    )
}

/// True if the request is made with a join token.
pub(super) fn uses_join_token() -> String {
    format!("request.userInfo.username.matches('^system:serviceaccount:[^:]+:{BOOTSTRAP_ACCOUNT}$')")
}

pub(super) fn uses_clusteradm_token() -> String {
    format!(
        "request.userInfo.username == 'system:serviceaccount:{CLUSTERADM_NAMESPACE}:{CLUSTERADM_ACCOUNT}'"
    )
}

/// True of the operator and of Kubernetes' own controllers, which can delete every rollout anyway.
pub(super) fn deletes_crds() -> &'static str {
    "authorizer.group('apiextensions.k8s.io').resource('customresourcedefinitions').check('delete').allowed()"
}
