//! The ValidatingAdmissionPolicies. They run inside the API server, so they hold when we are down.

mod approvals;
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
    OWN_AGENT_ANNOTATION, REGISTER_GROUP, RESERVED_CLUSTER_NAMES, agent_groups,
};
use windrose_api::groups::{CERTIFICATES, CLUSTER, WORK};

use super::expressions::{changes, is_invited, may_execute_as_agent};
use super::{only_if, words};

const WRITES: &[&str] = &["CREATE", "UPDATE"];

type Bound = (ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding);

/// Each policy with its binding. With `check_nil_executor`, a ManifestWork that names no executor needs `execute-as`
/// for the agent's account.
pub fn policies(check_nil_executor: bool) -> Vec<Bound> {
    vec![
        clusters(),
        set_bindings(),
        teams::works(check_nil_executor),
        teams::replica_sets(),
        approvals::edits(),
        approvals::deletions(),
        invited_clusters(),
        agents_on_clusters(),
        agents_on_works(),
        agents_on_requests(),
        shards::pages(),
    ]
}

fn clusters() -> Bound {
    let set_of = |object| format!("{object}.metadata.?labels[?'{CLUSTER_SET_LABEL}'].orValue('')");
    let may_join = |set: &str| {
        let permission = allowed(CLUSTER, "managedclustersets", "join", set, "create");
        forbid(
            format!("variables.set == variables.oldSet || {set} == '' || {permission}"),
            format!(
                "'metadata.labels[{CLUSTER_SET_LABEL}]: moving a cluster into or out of the set ' + {set} \
                 + ' needs create on managedclustersets/join'"
            ),
        )
    };
    let accepts = |object| format!("{object}.?spec.?hubAcceptsClient.orValue(false)");
    let may_accept = allowed(REGISTER_GROUP, "managedclusters", "accept", "object.metadata.name", "update");
    let configs = |object| format!("{object}.?spec.?managedClusterClientConfigs.orValue([])");
    let identity = format!("metadata.?annotations[?'{AGENT_IDENTITY_ANNOTATION}']");
    Policy::on("clusters", CLUSTER, "managedclusters", WRITES)
        .variable("set", set_of("object"))
        .variable("oldSet", format!("oldObject == null ? '' : {}", set_of("oldObject")))
        .require([
            // What an earlier hub has stored must stay deletable, so only what is new is checked.
            refuse(
                "oldObject != null || object.metadata.name.matches('^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$')",
                "'metadata.name: must be 1 to 63 lower-case letters, digits and inner dashes'",
            ),
            refuse(
                format!("oldObject != null || !(object.metadata.name in {RESERVED_CLUSTER_NAMES:?})"),
                "'metadata.name: is the name of a group or role that all agents share'",
            ),
            refuse(
                format!(
                    "{}.all(config, config.url.startsWith('https://') && isURL(config.url) \
                     || oldObject != null && config in {})",
                    configs("object"),
                    configs("oldObject")
                ),
                "'spec.managedClusterClientConfigs: each url must be an https URL'",
            ),
            forbid(
                format!("!{} || oldObject != null && {} || {may_accept}", accepts("object"), accepts("oldObject")),
                format!("'spec.hubAcceptsClient: needs update on managedclusters/accept in {REGISTER_GROUP}'"),
            ),
            forbid(
                format!("oldObject == null || !({}) || {may_accept}", changes(&[&identity])),
                format!("'metadata.annotations[{AGENT_IDENTITY_ANNOTATION}]: needs update on managedclusters/accept'"),
            ),
            may_join("variables.set"),
            may_join("variables.oldSet"),
        ])
}

fn set_bindings() -> Bound {
    let may_bind = allowed(CLUSTER, "managedclustersets", "bind", "object.metadata.name", "create");
    Policy::on("set-bindings", CLUSTER, "managedclustersetbindings", WRITES).require([
        refuse(
            "object.?spec.?clusterSet.orValue('') == object.metadata.name",
            "'spec.clusterSet: must be the same as metadata.name, ' + object.metadata.name",
        ),
        forbid(
            format!("oldObject != null || {may_bind}"),
            "'spec.clusterSet: binding ' + object.metadata.name + ' needs create on managedclustersets/bind'",
        ),
        forbid(
            format!(
                "(oldObject == null ? !object.?spec.?grant.hasValue() : object.?spec.?grant == oldObject.?spec.?grant) || {}",
                may_execute_as_agent("''")
            ),
            "'spec.grant: only an administrator, who has execute-as on manifestworks, may change it'",
        ),
    ])
}

/// What an agent may not change afterwards, it may not bring along either.
fn invited_clusters() -> Bound {
    let rule = |field: &str, expression: String| {
        forbid(expression, format!("'{field}: an invitation does not allow setting this'"))
    };
    let keys = |field: &str, is_allowed: String| {
        let expression = format!("object.metadata.?{field}.orValue({{}}).all(key, {is_allowed})");
        rule(&format!("metadata.{field}"), expression)
    };
    let absent = |field: &str| rule(field, format!("!has(object.{field})"));
    Policy::on("invited-clusters", CLUSTER, "managedclusters", &["CREATE"])
        .only_if(only_if("is-invited", is_invited()))
        .require([
            keys("labels", format!("key == '{CLUSTER_SET_LABEL}'")),
            keys(
                "annotations",
                format!("key.startsWith('{AGENT_ANNOTATION_PREFIX}') || key == '{OWN_AGENT_ANNOTATION}'"),
            ),
            absent("metadata.finalizers"),
            absent("metadata.ownerReferences"),
            rule(
                "spec.leaseDurationSeconds",
                "object.?spec.?leaseDurationSeconds.orValue(0) in [0, 60]".to_owned(),
            ),
        ])
}

/// Labels and taints decide which workloads, and so which secrets, a cluster gets.
fn agents_on_clusters() -> Bound {
    let covers = |a, b| {
        let [a, b] = [a, b].map(|object| format!("{object}.metadata.?annotations.orValue({{}})"));
        format!(
            "{a}.all(key, key.startsWith('{AGENT_ANNOTATION_PREFIX}') || key in {b} && {a}[key] == {b}[key])"
        )
    };
    let annotations = forbid(
        format!("{} && {}", covers("object", "oldObject"), covers("oldObject", "object")),
        format!("'metadata.annotations: an agent may change only those under {AGENT_ANNOTATION_PREFIX}'"),
    );
    let read_only = ["labels", "finalizers", "ownerReferences"].map(|field| format!("metadata.{field}"));
    let read_only = read_only.iter().map(String::as_str).chain(["spec.taints", "spec.leaseDurationSeconds"]);
    Policy::on("agents-on-clusters", CLUSTER, "managedclusters", &["UPDATE"])
        .only_if(only_if("is-its-agent", is_agent_of("object.metadata.name")))
        .require(read_only.map(unchanged).chain([annotations]))
}

/// An agent needs to write a work's finalizers and its status.
fn agents_on_works() -> Bound {
    Policy::on("agents-on-works", WORK, "manifestworks", &["UPDATE"])
        .only_if(only_if("is-its-agent", is_agent_of("request.namespace")))
        .require(
            ["spec", "metadata.labels", "metadata.annotations", "metadata.ownerReferences"].map(unchanged),
        )
}

/// An agent is known by its cluster's group, since it can renew its way out of the one that all share.
fn agents_on_requests() -> Bound {
    let [system, plain] = agent_groups("");
    let cluster = format!("object.metadata.?labels[?'{CLUSTER_NAME_LABEL}'].orValue('')");
    Policy::on("agents-on-requests", CERTIFICATES, "certificatesigningrequests", &["CREATE"])
        .only_if(only_if(
            "is-an-agent",
            format!(
                "request.userInfo.?groups.orValue([]).exists(name, name.matches('^({system}|{plain})[^:]+$'))"
            ),
        ))
        .variable("cluster", cluster)
        .require([forbid(
            format!(
                "!(variables.cluster in {RESERVED_CLUSTER_NAMES:?}) && {}",
                is_agent_of("variables.cluster")
            ),
            format!("'metadata.labels[{CLUSTER_NAME_LABEL}]: an agent may ask for its own cluster only'"),
        )])
}

fn is_agent_of(cluster: &str) -> String {
    let [system, plain] = agent_groups("");
    format!(
        "request.userInfo.?groups.orValue([]).exists(name, name in ['{system}' + {cluster}, '{plain}' + {cluster}])"
    )
}

fn unchanged(field: &str) -> Validation {
    let path = field.replace('.', ".?");
    forbid(format!("object.?{path} == oldObject.?{path}"), format!("'{field}: an agent may not change this'"))
}

fn allowed(group: &str, resource: &str, subresource: &str, name: &str, verb: &str) -> String {
    format!(
        "authorizer.group('{group}').resource('{resource}').subresource('{subresource}')\
         .name({name}).check('{verb}').allowed()"
    )
}

/// Unless `holds`, the object is invalid. `message` is an expression too.
fn refuse(expression: impl Into<String>, message: impl Into<String>) -> Validation {
    let reason = Some("Invalid".to_owned());
    Validation { expression: expression.into(), message_expression: Some(message.into()), reason, message: None }
}

/// Unless `holds`, the writer lacks a right.
fn forbid(expression: impl Into<String>, message: impl Into<String>) -> Validation {
    Validation { reason: Some("Forbidden".to_owned()), ..refuse(expression, message) }
}

struct Policy {
    name: String,
    spec: ValidatingAdmissionPolicySpec,
}

impl Policy {
    fn on(name: &str, group: &str, resource: &str, operations: &[&str]) -> Self {
        let rule = NamedRuleWithOperations {
            api_groups: words(&[group]),
            api_versions: words(&["*"]),
            resources: words(&[resource]),
            operations: words(operations),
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

    fn require(mut self, validations: impl IntoIterator<Item = Validation>) -> Bound {
        self.spec.validations = Some(validations.into_iter().collect());
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let binding = ValidatingAdmissionPolicyBindingSpec {
            policy_name: Some(self.name),
            validation_actions: words(&["Deny"]),
            ..Default::default()
        };
        (
            ValidatingAdmissionPolicy { metadata: metadata.clone(), spec: Some(self.spec), status: None },
            ValidatingAdmissionPolicyBinding { metadata, spec: Some(binding) },
        )
    }
}
