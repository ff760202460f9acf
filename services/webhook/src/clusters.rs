//! The defaults that the hub sets on a ManagedCluster. No I/O.

use jiff::Timestamp;
use serde_json::{Value, json};
use windrose_api::cluster::CLUSTER_SET_LABEL;
use windrose_api::work::FieldError;

use crate::review::AdmissionResult;

/// Sets `timeAdded` on new and changed taints. With `default_cluster_set`, it also puts a cluster that has no cluster
/// set into `default`.
pub(crate) fn set_defaults(
    cluster: &Value,
    old: &Value,
    default_cluster_set: bool,
    now: Timestamp,
) -> AdmissionResult {
    let mut defaulted = cluster.clone();
    if default_cluster_set
        && cluster["metadata"]["labels"][CLUSTER_SET_LABEL].as_str().is_none_or(str::is_empty)
    {
        json_patch::merge(&mut defaulted, &json!({"metadata": {"labels": {CLUSTER_SET_LABEL: "default"}}}));
    }
    let taints = defaulted.pointer_mut("/spec/taints").and_then(Value::as_array_mut);
    for (index, taint) in taints.into_iter().flatten().enumerate() {
        let time = time_added(taint, old).map_err(|problem| FieldError {
            field: format!("spec.taints[{index}].timeAdded"),
            problem: problem.to_owned(),
        })?;
        json_patch::merge(taint, &json!({"timeAdded": time.unwrap_or_else(|| format!("{now:.0}").into())}));
    }
    Ok((defaulted != *cluster).then_some(defaulted))
}

/// The time that the taint keeps, or `None` if it starts now. Timed tolerations count from it.
fn time_added(taint: &Value, old_cluster: &Value) -> Result<Option<Value>, &'static str> {
    let identity = |taint: &Value| {
        ["key", "value", "effect"].map(|field| taint[field].as_str().unwrap_or_default().to_owned())
    };
    let mut earlier = old_cluster["spec"]["taints"].as_array().into_iter().flatten();
    let same = earlier.find(|old| identity(old) == identity(taint));
    let given = &taint["timeAdded"];
    match same.map(|old| &old["timeAdded"]) {
        _ if old_cluster.is_null() => Ok(None),
        None if given.is_null() => Ok(None),
        None => Err("must be left out of a new or changed taint; the hub sets it"),
        // A manifest that is applied again has no `timeAdded`, which does not count as changing it.
        Some(kept) if given.is_null() || given == kept => {
            Ok(Some(kept.clone()).filter(|time| !time.is_null()))
        }
        Some(_) => Err("cannot be changed"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: &str = "1970-01-01T00:00:00Z";

    fn tainted(value: &str, time: Option<&str>) -> Value {
        json!({"spec": {"taints": [{"key": "k", "value": value, "effect": "NoSelect", "timeAdded": time}]}})
    }

    #[test]
    fn only_the_hub_sets_the_time_of_a_taint() {
        let old = tainted("a", Some("then"));
        for (new, old, expected) in [
            (tainted("a", None), &Value::Null, Some(NOW)),
            (tainted("a", Some("forged")), &Value::Null, Some(NOW)),
            (tainted("a", None), &json!({}), Some(NOW)),
            (tainted("a", Some("forged")), &json!({}), None),
            (tainted("a", Some("then")), &old, Some("then")),
            (tainted("a", None), &old, Some("then")),
            (tainted("a", Some("forged")), &old, None),
            (tainted("b", None), &old, Some(NOW)),
            (tainted("b", Some("then")), &old, None),
        ] {
            let stored = set_defaults(&new, old, false, Timestamp::UNIX_EPOCH)
                .map(|mutated| mutated.unwrap_or(new.clone()))
                .ok();
            assert_eq!(
                stored.as_ref().and_then(|cluster| cluster["spec"]["taints"][0]["timeAdded"].as_str()),
                expected,
                "{new} {old}"
            );
        }
    }

    #[test]
    fn a_cluster_of_no_cluster_set_joins_the_default_one() {
        let in_set = |cluster_set: &str| json!({"metadata": {"labels": {CLUSTER_SET_LABEL: cluster_set}}});
        let defaulted =
            |cluster: Value, gate| set_defaults(&cluster, &Value::Null, gate, Timestamp::UNIX_EPOCH).unwrap();
        assert_eq!(defaulted(json!({}), true), Some(in_set("default")));
        assert_eq!(defaulted(in_set(""), true), Some(in_set("default")));
        assert_eq!(defaulted(in_set("mine"), true), None);
        assert_eq!(defaulted(json!({}), false), None);
    }
}
