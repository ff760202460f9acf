//! What a team may deploy on a cluster. A team is a hub namespace.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Executor, ExecutorServiceAccount, ExecutorSubject, ExecutorType, ObjectReference};
use crate::hash;

/// The namespace in a team's executor. Neither it nor the account needs to exist on a cluster.
pub const TEAMS_NAMESPACE: &str = "windrose-teams";
/// The resource name on which the RBAC verb `execute-as` lets an author deploy with the agent's own permissions.
pub const AGENT_EXECUTOR: &str = "system:serviceaccount::klusterlet-work-sa";

/// A team with such a name does not get the cluster namespace of that name by default.
const SYSTEM_PREFIXES: [&str; 3] = ["kube-", "open-cluster-management", "windrose-"];
/// Any other kind that is written without a group is a mistake.
const CORE_KINDS: [&str; 17] = [
    "Binding",
    "ComponentStatus",
    "ConfigMap",
    "Endpoints",
    "Event",
    "LimitRange",
    "Namespace",
    "Node",
    "PersistentVolume",
    "PersistentVolumeClaim",
    "Pod",
    "PodTemplate",
    "ReplicationController",
    "ResourceQuota",
    "Secret",
    "Service",
    "ServiceAccount",
];

/// The namespaces and kinds that a team may use on a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The namespaces in which the team has the cluster's role admin.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 63), pattern(crate::cluster::NAMESPACE_PATTERN)))]
    pub namespaces: Vec<String>,
    /// Further kinds. One that has no namespace is granted on the whole cluster, and any other, like the kind
    /// Namespace itself, in those namespaces.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub kinds: Vec<GroupKind>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct GroupKind {
    /// The API group. Empty for the core group.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253))]
    pub group: String,
    /// The kind, such as StorageClass.
    #[schemars(length(max = 63), pattern("^[A-Z][A-Za-z0-9]*$"))]
    pub kind: String,
}

impl Grant {
    /// A team's whole grant on a cluster: the namespace of its own name, and what its cluster set bindings add.
    pub fn of_team<'a>(team: &str, added: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut total = Self::default();
        if !is_system_namespace(team) {
            total.namespaces.push(team.to_owned());
        }
        added.into_iter().for_each(|grant| total.add(grant));
        total
    }

    pub fn add(&mut self, other: &Self) {
        self.namespaces.extend_from_slice(&other.namespaces);
        self.namespaces.sort();
        self.namespaces.dedup();
        self.kinds.extend_from_slice(&other.kinds);
        self.kinds.sort();
        self.kinds.dedup();
    }

    pub fn content_hash(&self) -> String {
        hash::of_json(json!(self))
    }

    /// Puts the grant into the spec of a team's work, and moves the rules that read objects beside it.
    ///
    /// A cluster's agent can be replaced at any time by one that knows no grants, such as Open Cluster Management's.
    /// That one reports on every object that a rule in `manifestConfigs` selects, whoever the executor is.
    pub fn write_into(&self, spec: &mut Value) {
        let configs = spec.get_mut("manifestConfigs").and_then(Value::as_array_mut).into_iter().flatten();
        let status_rules: Vec<_> = configs.filter_map(take_status_rules).collect();
        if let Some(Value::Object(executor)) = spec.get_mut("executor") {
            executor.insert("grant".to_owned(), json!(self));
            if !status_rules.is_empty() {
                executor.insert("statusRules".to_owned(), status_rules.into());
            }
        }
    }

    pub fn has_kind(&self, group: &str, kind: &str) -> bool {
        self.kinds.iter().any(|granted| granted.group == group && granted.kind == kind)
    }

    /// Checks that the grant covers the object. Within the grant, the cluster's RBAC still decides.
    pub fn check(&self, object: &ObjectReference, only_reads: bool) -> Result<(), Box<UngrantedObject>> {
        let ObjectReference { group, kind, namespace, name } = object;
        let is_namespace = group.is_empty() && kind == "Namespace";
        let target_namespace = if is_namespace { name } else { namespace };
        let lacks_namespace = !target_namespace.is_empty() && !self.namespaces.contains(target_namespace);
        let needs_kind = if is_namespace { !only_reads } else { namespace.is_empty() };
        let lacks_kind = needs_kind && !self.has_kind(group, kind);
        if !lacks_namespace && !lacks_kind {
            return Ok(());
        }
        let missing = Self {
            namespaces: Vec::from_iter(lacks_namespace.then(|| target_namespace.clone())),
            kinds: Vec::from_iter(lacks_kind.then(|| GroupKind { group: group.clone(), kind: kind.clone() })),
        };
        Err(Box::new(UngrantedObject { object: object.clone(), missing }))
    }

    /// A hint for error messages, with the command that adds this grant to the team's.
    pub fn command_hint(&self, team: &str) -> String {
        let namespaces = self.namespaces.iter().map(|name| format!(" --target-namespace {name}"));
        let kinds = self.kinds.iter().map(|kind| format!(" --kind {kind}"));
        let flags: String = namespaces.chain(kinds).collect();
        format!("an administrator can allow that with `windrose team grant {team}{flags}`")
    }
}

/// Splits an entry of `manifestConfigs`. The new entry selects the same objects, and has the rules that read them.
fn take_status_rules(config: &mut Value) -> Option<Value> {
    let config = config.as_object_mut()?;
    let mut taken: Map<_, _> = ["feedbackRules", "conditionRules"]
        .into_iter()
        .filter_map(|field| config.remove_entry(field))
        .collect();
    if taken.is_empty() {
        return None;
    }
    taken.insert("resourceIdentifier".to_owned(), config.get("resourceIdentifier")?.clone());
    Some(taken.into())
}

/// An object that a team's grant does not cover.
#[derive(Debug)]
pub struct UngrantedObject {
    object: ObjectReference,
    pub missing: Grant,
}

impl UngrantedObject {
    /// The error message. `others` is how many more objects need the `missing` grant.
    pub fn describe(&self, team: &str, others: usize) -> String {
        let ObjectReference { kind, namespace, name, .. } = &self.object;
        let subject = match namespace.as_str() {
            "" if kind == "Namespace" && !self.missing.namespaces.contains(name) => {
                format!("Namespace {name}, with labels or annotations,")
            }
            "" => format!("{kind} {name}"),
            _ => format!("{kind} {namespace}/{name}"),
        };
        let verb = if others == 0 { "is".to_owned() } else { format!("and {others} more are") };
        format!("{subject} {verb} not granted to the team {team}; {}", self.missing.command_hint(team))
    }
}

/// Whether the manifest asks for a namespace to exist, and for no more. The agent creates a team's namespaces itself,
/// so a team only reads such an object.
pub fn is_plain_namespace(manifest: &Value) -> bool {
    let keys = |field: &str| manifest["metadata"][field].as_object().into_iter().flat_map(|map| map.keys());
    manifest["apiVersion"] == "v1"
        && manifest["kind"] == "Namespace"
        && keys("labels").chain(keys("annotations")).all(|key| key == "kubernetes.io/metadata.name")
}

/// Whether Kubernetes or Windrose keeps this name for itself.
pub fn is_system_namespace(name: &str) -> bool {
    SYSTEM_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

impl Executor {
    pub fn of_team(team: &str) -> Self {
        let account = ExecutorServiceAccount { namespace: TEAMS_NAMESPACE.to_owned(), name: team.to_owned() };
        let subject =
            ExecutorSubject { r#type: ExecutorType::ServiceAccount, service_account: Some(account) };
        Self { subject: Some(subject), grant: None, status_rules: Vec::new() }
    }

    pub fn account(&self) -> Option<&ExecutorServiceAccount> {
        self.subject.as_ref()?.service_account.as_ref()
    }

    pub fn team(&self) -> Option<&str> {
        self.account().filter(|account| account.namespace == TEAMS_NAMESPACE).map(|account| &*account.name)
    }
}

/// Like `StorageClass.storage.k8s.io`.
impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.group.is_empty() { "" } else { "." };
        write!(f, "{}{separator}{}", self.kind, self.group)
    }
}

impl FromStr for GroupKind {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (kind, group) = text.split_once('.').unwrap_or((text, ""));
        let is_kind = kind.starts_with(|c: char| c.is_ascii_uppercase())
            && kind.bytes().all(|c| c.is_ascii_alphanumeric());
        let is_group =
            group.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || b".-".contains(&c));
        match is_kind && is_group && (!group.is_empty() || CORE_KINDS.contains(&kind)) {
            true => Ok(Self { group: group.to_owned(), kind: kind.to_owned() }),
            false => Err("write the kind and its API group, like StorageClass.storage.k8s.io"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_what_is_missing() {
        let added = Grant { namespaces: vec!["logs".into()], kinds: vec!["Node".parse().unwrap()] };
        let grant = Grant::of_team("shop", [&added]);
        for (kind, namespace, name, only_reads, missing) in [
            ("Secret", "shop", "a", false, None),
            ("Secret", "logs", "a", false, None),
            ("Secret", "bank", "a", true, Some("--target-namespace bank")),
            ("Node", "", "a", false, None),
            ("PersistentVolume", "", "a", true, Some("--kind PersistentVolume")),
            ("Namespace", "", "shop", true, None),
            ("Namespace", "", "shop", false, Some("--kind Namespace")),
            ("Namespace", "", "bank", true, Some("--target-namespace bank")),
        ] {
            let [kind, namespace, name] = [kind, namespace, name].map(str::to_owned);
            let object = ObjectReference { group: String::new(), kind, namespace, name };
            let refusal = grant.check(&object, only_reads).err().map(|refusal| refusal.describe("shop", 0));
            let flags = refusal.as_ref().map(|text| text.split_once("team grant shop ").unwrap().1);
            assert_eq!(flags.map(|flags| flags.trim_end_matches('`')), missing, "{object:?}");
        }
    }

    #[test]
    fn a_teams_work_has_no_rule_where_another_agent_would_read_it() {
        let id = json!({"resource": "secrets", "namespace": "bank", "name": "key"});
        let strategy = json!({"type": "ReadOnly"});
        let feedback = json!([{"type": "JSONPaths", "jsonPaths": [{"name": "a", "path": ".data.a"}]}]);
        let conditions = json!([{"type": "CEL", "condition": "A", "messageExpression": "object.data.a"}]);
        let mut spec = json!({"executor": Executor::of_team("shop"), "manifestConfigs": [
            {"resourceIdentifier": id, "updateStrategy": strategy, "feedbackRules": feedback},
            {"resourceIdentifier": id},
            {"resourceIdentifier": id, "conditionRules": conditions},
        ]});
        Grant::of_team("shop", []).write_into(&mut spec);
        let unread = json!({"resourceIdentifier": id});
        assert_eq!(
            spec["manifestConfigs"],
            json!([{"resourceIdentifier": id, "updateStrategy": strategy}, unread, unread])
        );
        let moved = json!([
            {"resourceIdentifier": id, "feedbackRules": feedback},
            {"resourceIdentifier": id, "conditionRules": conditions},
        ]);
        assert_eq!(spec["executor"]["statusRules"], moved);
        assert_eq!(spec["executor"]["grant"], json!({"namespaces": ["shop"]}));
    }

    #[test]
    fn no_system_namespace_is_granted_by_its_name() {
        for team in ["kube-system", "open-cluster-management-agent", "windrose-system"] {
            assert_eq!(Grant::of_team(team, []), Grant::default());
        }
    }

    #[test]
    fn a_kind_needs_its_group() {
        for text in ["Namespace", "Certificate.cert-manager.io"] {
            assert_eq!(text.parse::<GroupKind>().unwrap().to_string(), text);
        }
        for text in ["ClusterRole", "storageclasses.storage.k8s.io", "storage.k8s.io/StorageClass", "*", ""] {
            assert!(text.parse::<GroupKind>().is_err(), "{text}");
        }
    }
}
