//! The webhook configurations. They fail closed, so match conditions keep the calls to a minimum.

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhook, MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhook,
    ValidatingWebhookConfiguration, WebhookClientConfig,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_api::HubService;
use windrose_api::cluster::CLUSTER_SET_LABEL;
use windrose_api::groups::{CERTIFICATES, CLUSTER, WORK};
use windrose_api::work::CHANGE_ANNOTATION;

use super::expressions::{
    changes, changes_revision, deletes_crds, may_approve, may_approve_addon, may_execute_as_agent,
    template_account, uses_join_token,
};
use super::{match_condition, strings};

pub const MUTATE_CLUSTER: &str = "/mutate-cluster-open-cluster-management-io-v1-managedcluster";
pub const MUTATE_REPLICA_SET: &str =
    "/mutate-work-open-cluster-management-io-v1alpha1-manifestworkreplicaset";
pub const RECORD_CHANGE: &str = "/record-change";
pub const VALIDATE_JOIN: &str = "/validate-join";
pub const VALIDATE_PLACEMENT: &str = "/validate-cluster-open-cluster-management-io-v1beta1-placement";
pub const VALIDATE_CLUSTER: &str = "/validate-cluster-open-cluster-management-io-v1-managedcluster";
pub const VALIDATE_WORK: &str = "/validate-work-open-cluster-management-io-v1-manifestwork";
pub const VALIDATE_REPLICA_SET: &str =
    "/validate-work-open-cluster-management-io-v1alpha1-manifestworkreplicaset";

/// Whether the service's own writes bypass the webhooks.
fn skips_webhooks(service: HubService) -> bool {
    match service {
        HubService::Placement
        | HubService::Fanout
        | HubService::Status
        | HubService::Addon
        | HubService::Registration
        | HubService::Source
        | HubService::Webhook => true,
        // The broker writes what agents send, and the other two write nothing under their own names.
        HubService::Broker | HubService::Operator | HubService::Gateway => false,
    }
}

/// For a hub whose services run in `namespace`. `client_config` says how the API server reaches a path of the webhook.
pub fn webhooks(
    namespace: &str,
    client_config: impl Fn(&str) -> WebhookClientConfig,
) -> (MutatingWebhookConfiguration, ValidatingWebhookConfiguration) {
    let services: Vec<_> = (HubService::ALL.into_iter().filter(|&service| skips_webhooks(service)))
        .map(|service| format!("system:serviceaccount:{namespace}:{}", service.object_name()))
        .collect();
    let webhook = |group: &str, resource: &str, path, condition: &str| ValidatingWebhook {
        name: format!("{resource}.admission.windrose.dev"),
        client_config: client_config(path),
        rules: Some(vec![RuleWithOperations {
            api_groups: strings(&[group]),
            api_versions: strings(&["*"]),
            resources: strings(&[resource]),
            operations: strings(&["CREATE", "UPDATE"]),
            scope: None,
        }]),
        match_conditions: Some(vec![
            match_condition("is-not-windrose", format!("!(request.userInfo.username in {services:?})")),
            match_condition("matters", condition),
        ]),
        admission_review_versions: vec!["v1".to_owned()],
        failure_policy: Some("Fail".to_owned()),
        side_effects: "None".to_owned(),
        timeout_seconds: Some(10),
        ..ValidatingWebhook::default()
    };
    let differs = |field: &str| changes(&[field]);
    let accepts =
        format!("object.?spec.?hubAcceptsClient.orValue(false) && ({})", differs("spec.?hubAcceptsClient"));
    let join_webhook = |group, resource: &str| ValidatingWebhook {
        name: format!("{resource}.join.admission.windrose.dev"),
        ..webhook(group, resource, VALIDATE_JOIN, &uses_join_token())
    };
    let by_non_approver = format!("!({} && {})", may_approve("''"), may_approve_addon("''"));
    let mut placement_deletions = webhook(
        CLUSTER,
        "placements",
        VALIDATE_PLACEMENT,
        &format!("{by_non_approver} && !{}", deletes_crds()),
    );
    placement_deletions.name.insert_str(0, "deleted.");
    placement_deletions.rules.iter_mut().flatten().for_each(|rule| rule.operations = strings(&["DELETE"]));
    let validating = vec![
        webhook(CLUSTER, "managedclusters", VALIDATE_CLUSTER, &accepts),
        webhook(
            CLUSTER,
            "placements",
            VALIDATE_PLACEMENT,
            &format!("({}) && {by_non_approver}", differs("spec")),
        ),
        placement_deletions,
        webhook(WORK, "manifestworks", VALIDATE_WORK, &differs("spec")),
        webhook(WORK, "manifestworkreplicasets", VALIDATE_REPLICA_SET, &differs("spec")),
        join_webhook(CLUSTER, "managedclusters"),
        join_webhook(CERTIFICATES, "certificatesigningrequests"),
    ];
    let has_no_cluster_set = format!("object.metadata.?labels[?'{CLUSTER_SET_LABEL}'].orValue('') == ''");
    let by_a_team = format!(
        "!{}.hasValue() && ({}) && !{}",
        template_account(),
        changes_revision(),
        may_execute_as_agent("''")
    );
    let needs_an_author = format!(
        "{} || {}",
        changes_revision(),
        differs(&format!("metadata.?annotations[?'{CHANGE_ANNOTATION}']"))
    );
    let mutating = [
        webhook(
            CLUSTER,
            "managedclusters",
            MUTATE_CLUSTER,
            &format!("{} || {has_no_cluster_set}", differs("spec.?taints")),
        ),
        webhook(WORK, "manifestworkreplicasets", MUTATE_REPLICA_SET, &by_a_team),
        ValidatingWebhook {
            name: "changes.admission.windrose.dev".to_owned(),
            ..webhook(WORK, "manifestworkreplicasets", RECORD_CHANGE, &needs_an_author)
        },
    ];
    let metadata = ObjectMeta { name: Some("windrose".to_owned()), ..ObjectMeta::default() };
    (
        MutatingWebhookConfiguration {
            metadata: metadata.clone(),
            webhooks: Some(mutating.map(as_mutating).into()),
        },
        ValidatingWebhookConfiguration { metadata, webhooks: Some(validating) },
    )
}

fn as_mutating(webhook: ValidatingWebhook) -> MutatingWebhook {
    MutatingWebhook {
        name: webhook.name,
        client_config: webhook.client_config,
        rules: webhook.rules,
        match_conditions: webhook.match_conditions,
        admission_review_versions: webhook.admission_review_versions,
        failure_policy: webhook.failure_policy,
        side_effects: webhook.side_effects,
        timeout_seconds: webhook.timeout_seconds,
        ..MutatingWebhook::default()
    }
}
