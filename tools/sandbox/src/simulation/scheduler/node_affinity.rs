//! Whether a pod's node selector and required node affinity allow a node.

use k8s_openapi::api::core::v1::{Node, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use kube::ResourceExt;

pub(super) fn allows(pod: &PodSpec, node: &Node) -> bool {
    pod.node_selector.iter().flatten().all(|(key, value)| node.labels().get(key) == Some(value))
        && required(pod).is_none_or(|any| any.node_selector_terms.iter().any(|term| matches(term, node)))
}

fn required(pod: &PodSpec) -> Option<&NodeSelector> {
    pod.affinity
        .as_ref()?
        .node_affinity
        .as_ref()?
        .required_during_scheduling_ignored_during_execution
        .as_ref()
}

/// The only field that a term may name is the node's name. A DaemonSet's pods do.
fn matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    term.match_expressions.iter().flatten().all(|label| is_satisfied(label, node.labels().get(&label.key)))
        && term.match_fields.iter().flatten().all(|field| is_satisfied(field, node.metadata.name.as_ref()))
}

fn is_satisfied(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.contains(value));
    let number = |text: Option<&String>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first()));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn one_term_must_match_in_full() {
        let node =
            from_value(json!({"metadata": {"name": "a", "labels": {"os": "linux", "cores": "8"}}})).unwrap();
        let is = |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        for (terms, expected) in [
            (json!([{"matchExpressions": [is("os", "In", "linux"), is("cores", "Gt", "4")]}]), true),
            (json!([{"matchExpressions": [is("os", "In", "linux"), is("cores", "Lt", "4")]}]), false),
            (json!([{"matchExpressions": [is("pool", "NotIn", "spot")]}]), true),
            (json!([{"matchExpressions": [{"key": "pool", "operator": "Exists"}]}]), false),
            (json!([{"matchFields": [is("metadata.name", "In", "b")]}]), false),
            (
                json!([{"matchFields": [is("metadata.name", "In", "b")]}, {"matchFields": [is("metadata.name", "In", "a")]}]),
                true,
            ),
        ] {
            let required =
                json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
            let pod = from_value(json!({"containers": [], "affinity": {"nodeAffinity": required}})).unwrap();
            assert_eq!(allows(&pod, &node), expected, "{terms}");
        }
    }
}
