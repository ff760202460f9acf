//! The three-way merge of `kubectl apply`: set what is declared, remove what no longer is, and leave the rest.
//!
//! It is not a server-side apply, which refuses repeated `env` names, keeps a dropped field that another
//! manager has also set, and cannot switch a Deployment to `Recreate`.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::fields::FieldSet;
use super::lists::{ListStrategy, MergeKey};
use crate::json;

/// Others add keys to these maps, and those stay even when the whole map leaves the manifest.
const SHARED_MAPS: [&str; 5] = ["metadata", "labels", "annotations", "data", "binaryData"];
/// The fields of these exclude each other, so a change also removes the undeclared ones, such as defaults.
const UNIONS: [&str; 3] = ["strategy", "updateStrategy", "volumes"];

/// `previous` is what the last manifest declared. A null declares nothing, as charts leave many keys empty.
pub(super) fn merge(live: &mut Value, declared: &Value, previous: &FieldSet, lists: ListStrategy) {
    merge_map("", live, declared, previous, lists);
}

/// The fields of `live` that `declared` has, without the list items that others have added.
pub(super) fn declared_part(live: &Value, declared: &Value, lists: ListStrategy) -> Value {
    part_of_map("", live, declared, lists)
}

/// `live` is the value of the field `name`, or an item of that list.
fn merge_map(name: &str, live: &mut Value, declared: &Value, previous: &FieldSet, lists: ListStrategy) {
    let Value::Object(fields) = live else { return };
    let union_before = (lists != ListStrategy::Replaced && UNIONS.contains(&name)).then(|| fields.clone());
    for key in previous.keys().filter(|key| declared[key].is_null()) {
        remove_field(name, fields, key, previous.child(key), lists);
    }
    for (key, value) in json::entries(declared).filter(|(_, value)| !value.is_null()) {
        match (fields.get_mut(key), value, lists.merge_key(name, key)) {
            (Some(map @ Value::Object(_)), Value::Object(_), _) => {
                merge_map(key, map, value, previous.child(key), lists);
            }
            (Some(Value::Array(items)), Value::Array(declared), Some(merge_key)) => {
                merge_list(key, items, declared, previous.child(key), lists, merge_key);
            }
            _ => drop(fields.insert(key.clone(), value.clone())),
        }
    }
    if union_before.is_some_and(|before| before != *fields) {
        fields.retain(|key, _| !declared[key].is_null());
    }
}

fn remove_field(
    parent: &str,
    fields: &mut Map<String, Value>,
    key: &str,
    previous: &FieldSet,
    lists: ListStrategy,
) {
    let has_foreign_content = match (fields.get_mut(key), lists.merge_key(parent, key)) {
        (Some(map @ Value::Object(_)), _) if SHARED_MAPS.contains(&key) || previous.is_shared => {
            merge_map(key, map, &Value::Null, previous, lists);
            json::entries(map).next().is_some()
        }
        (Some(Value::Array(items)), Some(merge_key)) => {
            merge_list(key, items, &[], previous, lists, merge_key);
            !items.is_empty()
        }
        _ => false,
    };
    if !has_foreign_content {
        fields.remove(key);
    }
    // The server would fill it in again from its deprecated alias.
    if key == "serviceAccountName" && lists != ListStrategy::Replaced {
        fields.remove("serviceAccount");
    }
}

/// The declared items come in their declared order. An item that someone else has added stays in front, or before the
/// item that it preceded.
fn merge_list(
    name: &str,
    live: &mut Vec<Value>,
    declared: &[Value],
    previous: &FieldSet,
    lists: ListStrategy,
    merge_key: MergeKey,
) {
    let declared_keys = merge_key.of_items(declared);
    let mut existing = HashMap::new();
    let mut foreign = Vec::new();
    for (key, item) in merge_key.of_items(live).into_iter().zip(std::mem::take(live)) {
        let is_declared = declared_keys.contains(&key);
        if !is_declared && !previous.contains(&key) {
            foreign.push(item);
            continue;
        }
        if existing.is_empty() {
            live.append(&mut foreign);
        }
        if is_declared {
            existing.insert(key, (std::mem::take(&mut foreign), item));
        }
    }
    for (key, declared) in declared_keys.iter().zip(declared) {
        match existing.remove(key) {
            Some((preceding, mut item)) => {
                merge_map(name, &mut item, declared, previous.child(key), lists);
                live.extend(preceding.into_iter().chain([item]));
            }
            None => live.push(declared.clone()),
        }
    }
    live.extend(foreign);
}

fn part_of_map(name: &str, live: &Value, declared: &Value, lists: ListStrategy) -> Value {
    if !live.is_object() || !declared.is_object() {
        return live.clone();
    }
    let part = |(key, declared): (&String, &Value)| {
        let part = match (&live[key], declared, lists.merge_key(name, key)) {
            (Value::Array(items), Value::Array(declared), Some(merge_key)) => {
                let declared: HashMap<_, _> =
                    merge_key.of_items(declared).into_iter().zip(declared).collect();
                let items = merge_key.of_items(items).into_iter().zip(items);
                let part = |(item_key, item)| Some(part_of_map(key, item, declared.get(&item_key)?, lists));
                items.filter_map(part).collect()
            }
            (live, ..) => part_of_map(key, live, declared, lists),
        };
        (key.clone(), part)
    };
    Value::Object(json::entries(declared).map(part).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn merged(previous: &Value, mut live: Value, declared: &Value, lists: ListStrategy) -> Value {
        merge(&mut live, declared, &FieldSet::of(previous, lists), lists);
        live
    }

    fn pod(env: &Value) -> Value {
        json!({"containers": [{"name": "web", "env": env}]})
    }

    fn variable(name: &str, value: &str) -> Value {
        json!({"name": name, "value": value})
    }

    #[test]
    fn what_left_the_manifest_goes_and_what_others_wrote_stays() {
        let previous = json!({"data": {"old": "1"}, "spec": {"probe": {"httpGet": {"port": 80}}}});
        let live = json!({"data": {"old": "1", "generated": "1"},
                          "spec": {"probe": {"httpGet": {"port": 80, "scheme": "HTTP"}, "period": 10}}});
        let declared = json!({"data": null, "spec": {"probe": {"tcpSocket": {"port": 80}}}});
        let expected =
            json!({"data": {"generated": "1"}, "spec": {"probe": {"tcpSocket": {"port": 80}, "period": 10}}});
        assert_eq!(merged(&previous, live, &declared, ListStrategy::OfOtherBuiltIn), expected);
    }

    #[test]
    fn items_are_merged_by_key_and_others_keep_their_place() {
        let [a, b, c, injected] = ["A", "B", "C", "INJECTED"].map(|name| variable(name, "1"));
        for (previous, live, declared, expected) in [
            (json!([a, b]), json!([injected, a, b]), json!([a, b]), json!([injected, a, b])),
            (json!([a, b]), json!([a, b, injected]), json!([c, a]), json!([c, a, injected])),
            (json!([a]), json!([injected, a]), json!([b]), json!([injected, b])),
            (json!([a]), json!([a, injected]), json!(null), json!([injected])),
            (json!([b, b]), json!([b, b]), json!([b, variable("B", "2")]), json!([b, variable("B", "2")])),
            (json!([b, b]), json!([b, b]), json!([b]), json!([b])),
        ] {
            let result = merged(&pod(&previous), pod(&live), &pod(&declared), ListStrategy::OfOtherBuiltIn);
            assert_eq!(result, pod(&expected));
        }
    }

    #[test]
    fn a_custom_resource_has_its_lists_replaced() {
        let ours = pod(&json!([variable("A", "1")]));
        let live = pod(&json!([variable("A", "1"), variable("B", "1")]));
        assert_eq!(merged(&ours, live, &ours, ListStrategy::Replaced), ours);
    }

    #[test]
    fn a_port_keeps_its_node_port_and_differs_by_protocol() {
        let ports = |ports: Value| json!({"spec": {"ports": ports}});
        let live = ports(json!([{"port": 53, "protocol": "TCP", "nodePort": 30053}]));
        let declared = ports(json!([{"port": 53, "protocol": "UDP"}, {"port": 53}]));
        let expected = ports(
            json!([{"port": 53, "protocol": "UDP"}, {"port": 53, "protocol": "TCP", "nodePort": 30053}]),
        );
        assert_eq!(merged(&json!({}), live, &declared, ListStrategy::OfService), expected);
    }

    #[test]
    fn another_strategy_drops_the_defaults_of_the_old_one() {
        let live = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%"}}});
        let [same, other] = ["RollingUpdate", "Recreate"].map(|name| json!({"strategy": {"type": name}}));
        assert_eq!(merged(&json!({}), live.clone(), &same, ListStrategy::OfOtherBuiltIn), live);
        assert_eq!(merged(&json!({}), live, &other, ListStrategy::OfOtherBuiltIn), other);
    }

    #[test]
    fn what_someone_has_tuned_among_an_earlier_agents_defaults_stays() {
        let owning = |manager: &str, field: &str| json!({"manager": manager, "fieldsV1": {"f:spec": {"f:policy": {format!("f:{field}"): {}}}}});
        let managed = [owning("work", "default"), owning("kubectl-edit", "tuned")];
        let mut live =
            json!({"metadata": {"managedFields": managed}, "spec": {"policy": {"default": 1, "tuned": 2}}});
        let previous = FieldSet::written_by_predecessor(&live, ListStrategy::OfOtherBuiltIn);
        merge(&mut live, &json!({"spec": {}}), &previous, ListStrategy::OfOtherBuiltIn);
        assert_eq!(live["spec"], json!({"policy": {"tuned": 2}}));
    }

    #[test]
    fn an_earlier_agents_fields_are_found_in_the_managed_fields() {
        let item = |name: &str| format!(r#"k:{{"name":"{name}"}}"#);
        let container = json!({"f:resources": {}, "f:env": {item("OLD"): {"f:value": {}}}});
        let ours = json!({
            "f:metadata": {"f:labels": {"f:old": {}}, "f:ownerReferences": {}},
            "f:spec": {"f:nodeSelector": {}, "f:containers": {item("web"): container}},
        });
        let managed = json!([{"manager": "windrose-agent", "fieldsV1": ours}]);
        let object = |labels: Value, selector: Value, env: Value| {
            let container = json!({"name": "web", "env": env, "resources": {"limits": {"cpu": "1"}}});
            json!({"metadata": {"labels": labels, "managedFields": managed, "ownerReferences": [{}]},
                   "spec": {"nodeSelector": selector, "containers": [container]}})
        };
        let mut live = object(
            json!({"old": "1", "theirs": "1"}),
            json!({"old": "1", "zone": "a"}),
            json!([variable("OLD", "1"), variable("THEIRS", "1")]),
        );
        let previous = FieldSet::written_by_predecessor(&live, ListStrategy::OfOtherBuiltIn);
        let declared = json!({"spec": {"nodeSelector": {"zone": "a"}, "containers": [{"name": "web"}]}});
        merge(&mut live, &declared, &previous, ListStrategy::OfOtherBuiltIn);
        assert_eq!(
            live,
            object(json!({"theirs": "1"}), json!({"zone": "a"}), json!([variable("THEIRS", "1")]))
        );
    }
}
