//! The merge patches that change labels and taints. No I/O.

use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::{ManagedCluster, Taint, UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use windrose_grpc_server::errors;
use windrose_proto::v1::{LabelClusterRequest, TaintClusterRequest};

pub(super) fn labels(request: &LabelClusterRequest) -> Result<Value, Status> {
    let mut labels = json!(request.set);
    for key in &request.remove {
        if request.set.contains_key(key) {
            return Err(errors::invalid("remove", format!("{key} is also being set")));
        }
        labels[key] = Value::Null;
    }
    Ok(json!({"metadata": {"labels": labels}}))
}

/// An unchanged taint keeps its `timeAdded`. The webhook sets it on the others.
pub(super) fn taints(request: &TaintClusterRequest, cluster: &ManagedCluster) -> Result<Value, Status> {
    let mut keys = request.remove.iter().chain(request.set.iter().map(|taint| &taint.key));
    if let Some(key) = keys.find(|key| [UNAVAILABLE_TAINT, UNREACHABLE_TAINT].contains(&key.as_str())) {
        return Err(errors::invalid(
            "key",
            format!("{key} follows the cluster's availability; use another key"),
        ));
    }
    let mut taints = cluster.spec.taints.clone();
    taints.retain(|taint| !request.remove.contains(&taint.key));
    for (index, desired) in request.set.iter().enumerate() {
        let effect = serde_json::from_value(json!(desired.effect)).map_err(|_| {
            errors::invalid(
                &format!("set[{index}].effect"),
                "must be NoSelect, NoSelectIfNew or PreferNoSelect",
            )
        })?;
        let new = Taint { key: desired.key.clone(), value: desired.value.clone(), effect, time_added: None };
        match taints.iter_mut().find(|old| old.key == new.key) {
            Some(old) if (&old.value, old.effect) == (&new.value, new.effect) => {}
            Some(old) => *old = new,
            None => taints.push(new),
        }
    }
    Ok(json!({"spec": {"taints": taints}}))
}
