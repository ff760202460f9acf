//! Computes the capacity and the claims in a ManagedCluster's status. No I/O.

use std::collections::BTreeMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use windrose_api::cluster::Claim;
use windrose_expr::cel::ParsedQuantity;

const PRIVATE_LABEL: &str = "open-cluster-management.io/spoke-only";
const RESERVED_CLAIMS: [&str; 4] = [
    "id.k8s.io",
    "kubeversion.open-cluster-management.io",
    "platform.open-cluster-management.io",
    "product.open-cluster-management.io",
];
/// The hub refuses a longer value, and the whole status with it.
const MAX_CLAIM_CHARACTERS: usize = 1024;

/// Quantities by resource name.
pub(super) type ResourceList = BTreeMap<String, String>;

/// The fields of a Node that the totals need.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct NodeView {
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeStatus {
    capacity: ResourceList,
    allocatable: ResourceList,
}

/// The total capacity of all nodes, and the total that is allocatable on the schedulable ones.
pub(super) fn resources<'a>(
    nodes: impl Iterator<Item = &'a NodeView> + Clone,
) -> (ResourceList, ResourceList) {
    let schedulable = nodes.clone().filter(|node| !node.spec.unschedulable);
    (sum(nodes.map(|node| &node.status.capacity)), sum(schedulable.map(|node| &node.status.allocatable)))
}

fn sum<'a>(amounts: impl Iterator<Item = &'a ResourceList>) -> ResourceList {
    let mut totals = BTreeMap::<&String, (i128, bool)>::new();
    for (name, text) in amounts.flatten() {
        let (nanos, is_binary) = totals.entry(name).or_default();
        *nanos = nanos.saturating_add(ParsedQuantity::parse(text).map_or(0, ParsedQuantity::nanos));
        *is_binary |= text.ends_with('i');
    }
    totals
        .into_iter()
        .map(|(name, (nanos, is_binary))| (name.clone(), format_quantity(nanos, is_binary)))
        .collect()
}

/// Formats a quantity in the largest unit that leaves a whole number.
fn format_quantity(nanos: i128, is_binary: bool) -> String {
    const ONE: i128 = 1_000_000_000;
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip(1..)
        .map(|(unit, power)| (unit, ONE << (10 * power)));
    let units = [("u", 1_000), ("m", 1_000_000), ("", ONE)]
        .into_iter()
        .chain(binary.filter(|_| is_binary && nanos != 0));
    let (unit, size) = units.take_while(|(_, size)| nanos % size == 0).last().unwrap_or(("n", 1));
    format!("{}{unit}", nanos / size)
}

/// The value of a ClusterClaim or a ClusterProperty. `None` if it is not to be reported to the hub.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "DynamicObject")]
pub(super) struct ClaimValue(Option<String>);

impl From<DynamicObject> for ClaimValue {
    fn from(object: DynamicObject) -> Self {
        let value =
            object.data["spec"]["value"].as_str().filter(|_| !object.labels().contains_key(PRIVATE_LABEL));
        Self(
            value
                .filter(|text| (1..=MAX_CLAIM_CHARACTERS).contains(&text.chars().count()))
                .map(str::to_owned),
        )
    }
}

/// The reserved claims and then up to `limit` others, each group sorted by name. A later value replaces an earlier one
/// of the same name.
pub(super) fn claims<'a>(
    values: impl Iterator<Item = (&'a str, &'a ClaimValue)>,
    suffixes: &[String],
    limit: usize,
) -> Vec<Claim> {
    let by_name: BTreeMap<_, _> =
        values.filter_map(|(name, ClaimValue(value))| Some((name, value.as_ref()?))).collect();
    let is_reserved =
        |name: &str| RESERVED_CLAIMS.contains(&name) || suffixes.iter().any(|suffix| name.ends_with(suffix));
    let (reserved, others): (Vec<_>, Vec<_>) = by_name.into_iter().partition(|(name, _)| is_reserved(name));
    let chosen = reserved.into_iter().chain(others.into_iter().take(limit));
    chosen.map(|(name, value)| Claim { name: name.to_owned(), value: value.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_nodes_that_take_pods_are_allocatable() {
        let nodes = [(false, "1500m", "1Gi"), (false, "2", "1048576Ki"), (true, "500m", "1Mi")].map(|(unschedulable, cpu, memory)| {
            let amounts = json!({"cpu": cpu, "memory": memory, "hugepages": "0Gi"});
            let node = json!({"spec": {"unschedulable": unschedulable}, "status": {"capacity": amounts, "allocatable": amounts}});
            serde_json::from_value(node).unwrap()
        });
        let (capacity, allocatable) = resources(nodes.iter());
        assert_eq!(json!(capacity), json!({"cpu": "4", "memory": "2049Mi", "hugepages": "0"}));
        assert_eq!(json!(allocatable), json!({"cpu": "3500m", "memory": "2Gi", "hugepages": "0"}));
    }

    #[test]
    fn reserved_claims_come_first_and_take_no_place_of_the_others() {
        let fact = |value: &str, labels| {
            serde_json::from_value(json!({"metadata": {"labels": labels}, "spec": {"value": value}})).unwrap()
        };
        let facts: [(_, ClaimValue); 8] = [
            ("z.mine", fact("1", json!({}))),
            ("id.k8s.io", fact("1", json!({}))),
            ("a", fact("1", json!({PRIVATE_LABEL: ""}))),
            ("a.long", fact(&"x".repeat(1025), json!({}))),
            ("d", fact("1", json!({}))),
            ("c", fact("1", json!({}))),
            ("b", fact("1", json!({}))),
            ("b", fact("2", json!({}))),
        ];
        let chosen = claims(facts.iter().map(|(name, fact)| (*name, fact)), &[".mine".into()], 2);
        assert!(chosen.iter().map(|claim| format!("{}={}", claim.name, claim.value)).eq([
            "id.k8s.io=1",
            "z.mine=1",
            "b=2",
            "c=1"
        ]));
    }
}
