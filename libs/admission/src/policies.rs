//! The ValidatingAdmissionPolicies. They run inside the API server, so they apply even while Windrose is down.

mod approvals;
mod secrets;
mod shards;
mod teams;

use k8s_openapi::api::admissionregistration::v1::{
    MatchCondition, MatchResources, NamedRuleWithOperations, ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding, ValidatingAdmissionPolicyBindingSpec, ValidatingAdmissionPolicySpec,
    Validation, Variable,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use windrose_api::cluster::{
    AGENT_ANNOTATION_PREFIX, AGENT_IDENTITY_ANNOTATION, CLUSTER_NAME_LABEL, CLUSTER_SET_LABEL,
    REGISTER_GROUP, RESERVED_CLUSTER_NAMES, WINDROSE_AGENT_ANNOTATION, agent_groups,
};
use windrose_api::groups::{CERTIFICATES, CLUSTER, WORK};

use super::expressions::{changes, may_execute_as_agent, uses_clusteradm_token, uses_join_token};
use super::{match_condition, strings};

const WRITES: &[&str] = &["CREATE", "UPDATE"];

type PolicyWithBinding = (ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding);

/// Each policy with its binding. With `check_nil_executor`, a ManifestWork that names no executor needs `execute-as`
/// for the agent's account.
pub fn policies(check_nil_executor: bool) -> Vec<PolicyWithBinding> {
    vec![
        clusters(),
        cluster_set_bindings(),
        teams::works(check_nil_executor),
        teams::replica_sets(),
        secrets::references(),
        secrets::config_map_references(),
        approvals::replica_set_edits(),
        approvals::replica_set_deletions(),
        approvals::addon_edits(),
        approvals::addon_deletions(),
        joining_clusters(),
        restrict_agent_cluster_updates(),
        restrict_agent_work_updates(),
        restrict_agent_csrs(),
        shards::writes(),
    ]
}

fn clusters() -> PolicyWithBinding {
    let set_of = |object| format!("{object}.metadata.?labels[?'{CLUSTER_SET_LABEL}'].orValue('')");
    let may_join = |cluster_set: &str| {
        let permission = is_authorized(CLUSTER, "managedclustersets", "join", cluster_set, "create");
        forbidden_unless(
            format!("variables.set == variables.oldSet || {cluster_set} == '' || {permission}"),
            format!(
                "'metadata.labels[{CLUSTER_SET_LABEL}]: moving a cluster into or out of the set ' + {cluster_set} \
                 + ' needs create on managedclustersets/join'"
            ),
        )
    };
    let accepts = |object| format!("{object}.?spec.?hubAcceptsClient.orValue(false)");
    let may_accept =
        is_authorized(REGISTER_GROUP, "managedclusters", "accept", "object.metadata.name", "update");
    let configs = |object| format!("{object}.?spec.?managedClusterClientConfigs.orValue([])");
    let identity = format!("metadata.?annotations[?'{AGENT_IDENTITY_ANNOTATION}']");
    PolicyBuilder::on("clusters", CLUSTER, "managedclusters", WRITES)
        .variable("set", set_of("object"))
        .variable("oldSet", format!("oldObject == null ? '' : {}", set_of("oldObject")))
        .build([
            // Clusters that an earlier hub has stored must stay deletable, so only new values are checked.
            invalid_unless(
                "oldObject != null || object.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')",
                "'metadata.name: must be 1 to 63 lower-case letters, digits and inner dashes'",
            ),
            invalid_unless(
                format!("oldObject != null || !(object.metadata.name in {RESERVED_CLUSTER_NAMES:?})"),
                "'metadata.name: is the name of a group or role that all agents share'",
            ),
            invalid_unless(
                format!(
                    "{}.all(config, config.url.startsWith('https://') && isURL(config.url) \
                     || oldObject != null && config in {})",
                    configs("object"),
                    configs("oldObject")
                ),
                "'spec.managedClusterClientConfigs: each url must be an https URL'",
            ),
            forbidden_unless(
                format!("!{} || oldObject != null && {} || {may_accept}", accepts("object"), accepts("oldObject")),
                format!("'spec.hubAcceptsClient: needs update on managedclusters/accept in {REGISTER_GROUP}'"),
            ),
            forbidden_unless(
                format!("oldObject == null || !({}) || {may_accept}", changes(&[&identity])),
                format!("'metadata.annotations[{AGENT_IDENTITY_ANNOTATION}]: needs update on managedclusters/accept'"),
            ),
            may_join("variables.set"),
            may_join("variables.oldSet"),
        ])
}

fn cluster_set_bindings() -> PolicyWithBinding {
    let may_bind = is_authorized(CLUSTER, "managedclustersets", "bind", "object.metadata.name", "create");
    PolicyBuilder::on("set-bindings", CLUSTER, "managedclustersetbindings", WRITES).build([
        invalid_unless(
            "object.?spec.?clusterSet.orValue('') == object.metadata.name",
            "'spec.clusterSet: must be the same as metadata.name, ' + object.metadata.name",
        ),
        forbidden_unless(
            format!("oldObject != null || {may_bind}"),
            "'spec.clusterSet: binding ' + object.metadata.name + ' needs create on managedclustersets/bind'",
        ),
        forbidden_unless(
            format!(
                "(oldObject == null ? !object.?spec.?grant.hasValue() : object.?spec.?grant == oldObject.?spec.?grant) || {}",
                may_execute_as_agent("''")
            ),
            "'spec.grant: only an administrator, who has execute-as on manifestworks, may change it'",
        ),
    ])
}

/// Whoever creates a ManagedCluster with a join token may not set the fields that an agent may not change later.
fn joining_clusters() -> PolicyWithBinding {
    let rule = |field: &str, expression: String| {
        forbidden_unless(expression, format!("'{field}: a join token does not allow setting this'"))
    };
    let keys = |field: &str, is_allowed: String| {
        let expression = format!("object.metadata.?{field}.orValue({{}}).all(key, {is_allowed})");
        rule(&format!("metadata.{field}"), expression)
    };
    let absent = |field: &str| rule(field, format!("!has(object.{field})"));
    PolicyBuilder::on("invited-clusters", CLUSTER, "managedclusters", &["CREATE"])
        .only_if(match_condition(
            "is-invited",
            format!("{} || {}", uses_join_token(), uses_clusteradm_token()),
        ))
        .build([
            keys("labels", format!("key == '{CLUSTER_SET_LABEL}'")),
            keys(
                "annotations",
                format!(
                    "key.startsWith('{AGENT_ANNOTATION_PREFIX}') || key == '{WINDROSE_AGENT_ANNOTATION}'"
                ),
            ),
            absent("metadata.finalizers"),
            absent("metadata.ownerReferences"),
            rule(
                "spec.leaseDurationSeconds",
                "object.?spec.?leaseDurationSeconds.orValue(0) in [0, 60]".to_owned(),
            ),
        ])
}

/// An agent may not change its ManagedCluster's labels, taints, finalizers, owners or lease duration, nor others'
/// annotations. Labels and taints decide which workloads, and so which secrets, a cluster gets.
fn restrict_agent_cluster_updates() -> PolicyWithBinding {
    let keeps_annotations = |from, to| {
        let [from, to] = [from, to].map(|object| format!("{object}.metadata.?annotations.orValue({{}})"));
        format!(
            "{from}.all(key, key.startsWith('{AGENT_ANNOTATION_PREFIX}') || key in {to} && {from}[key] == {to}[key])"
        )
    };
    let annotations = forbidden_unless(
        format!(
            "{} && {}",
            keeps_annotations("object", "oldObject"),
            keeps_annotations("oldObject", "object")
        ),
        format!("'metadata.annotations: an agent may change only those under {AGENT_ANNOTATION_PREFIX}'"),
    );
    let read_only = ["labels", "finalizers", "ownerReferences"].map(|field| format!("metadata.{field}"));
    let read_only = read_only.iter().map(String::as_str).chain(["spec.taints", "spec.leaseDurationSeconds"]);
    PolicyBuilder::on("agents-on-clusters", CLUSTER, "managedclusters", &["UPDATE"])
        .only_if(match_condition("is-its-agent", is_agent_of("object.metadata.name")))
        .build(read_only.map(unchanged).chain([annotations]))
}

/// An agent may change only a work's finalizers and its status.
fn restrict_agent_work_updates() -> PolicyWithBinding {
    PolicyBuilder::on("agents-on-works", WORK, "manifestworks", &["UPDATE"])
        .only_if(match_condition("is-its-agent", is_agent_of("request.namespace")))
        .build(["spec", "metadata.labels", "metadata.annotations", "metadata.ownerReferences"].map(unchanged))
}

/// An agent may request certificates for its own cluster only. It is recognized by its cluster's group, since it could
/// leave the group of all agents out of a renewal.
fn restrict_agent_csrs() -> PolicyWithBinding {
    let [system_prefix, plain_prefix] = agent_groups("");
    let cluster = format!("object.metadata.?labels[?'{CLUSTER_NAME_LABEL}'].orValue('')");
    PolicyBuilder::on("agents-on-requests", CERTIFICATES, "certificatesigningrequests", &["CREATE"])
        .only_if(match_condition(
            "is-an-agent",
            format!(
                "request.userInfo.?groups.orValue([]).exists(name, name.matches('^({system_prefix}|{plain_prefix})[^:]+$'))"
            ),
        ))
        .variable("cluster", cluster)
        .build([forbidden_unless(
            format!(
                "!(variables.cluster in {RESERVED_CLUSTER_NAMES:?}) && {}",
                is_agent_of("variables.cluster")
            ),
            format!("'metadata.labels[{CLUSTER_NAME_LABEL}]: an agent may ask for its own cluster only'"),
        )])
}

fn is_agent_of(cluster: &str) -> String {
    let [system_prefix, plain_prefix] = agent_groups("");
    format!(
        "request.userInfo.?groups.orValue([]).exists(name, name in ['{system_prefix}' + {cluster}, '{plain_prefix}' + {cluster}])"
    )
}

fn unchanged(field: &str) -> Validation {
    let path = field.replace('.', ".?");
    forbidden_unless(
        format!("object.?{path} == oldObject.?{path}"),
        format!("'{field}: an agent may not change this'"),
    )
}

fn is_authorized(group: &str, resource: &str, subresource: &str, name: &str, verb: &str) -> String {
    format!(
        "authorizer.group('{group}').resource('{resource}').subresource('{subresource}')\
         .name({name}).check('{verb}').allowed()"
    )
}

/// Rejects the object as `Invalid` unless `expression` is true. `message` is a CEL expression too.
fn invalid_unless(expression: impl Into<String>, message: impl Into<String>) -> Validation {
    let reason = Some("Invalid".to_owned());
    Validation {
        expression: expression.into(),
        message_expression: Some(message.into()),
        reason,
        message: None,
    }
}

/// Rejects the request as `Forbidden` unless `expression` is true.
fn forbidden_unless(expression: impl Into<String>, message: impl Into<String>) -> Validation {
    Validation { reason: Some("Forbidden".to_owned()), ..invalid_unless(expression, message) }
}

/// Builds a ValidatingAdmissionPolicy for one resource, with the binding that enforces it.
struct PolicyBuilder {
    name: String,
    spec: ValidatingAdmissionPolicySpec,
}

impl PolicyBuilder {
    fn on(name: &str, group: &str, resource: &str, operations: &[&str]) -> Self {
        let rule = NamedRuleWithOperations {
            api_groups: strings(&[group]),
            api_versions: strings(&["*"]),
            resources: strings(&[resource]),
            operations: strings(operations),
            ..Default::default()
        };
        let spec = ValidatingAdmissionPolicySpec {
            failure_policy: Some("Fail".to_owned()),
            match_constraints: Some(MatchResources {
                resource_rules: Some(vec![rule]),
                ..Default::default()
            }),
            ..Default::default()
        };
        Self { name: format!("windrose-{name}"), spec }
    }

    fn only_if(mut self, condition: MatchCondition) -> Self {
        self.spec.match_conditions.get_or_insert_default().push(condition);
        self
    }

    fn variable(mut self, name: &str, expression: String) -> Self {
        self.spec.variables.get_or_insert_default().push(Variable { name: name.to_owned(), expression });
        self
    }

    fn build(mut self, validations: impl IntoIterator<Item = Validation>) -> PolicyWithBinding {
        self.spec.validations = Some(validations.into_iter().collect());
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let binding = ValidatingAdmissionPolicyBindingSpec {
            policy_name: Some(self.name),
            validation_actions: strings(&["Deny"]),
            ..Default::default()
        };
        (
            ValidatingAdmissionPolicy { metadata: metadata.clone(), spec: Some(self.spec), status: None },
            ValidatingAdmissionPolicyBinding { metadata, spec: Some(binding) },
        )
    }
}
