//! An app's placement, and its rollouts' references to it: what is stored, with what a request changes.

use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::{UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::json::{editable, items, without_nulls};
use crate::request::{is_unset, label_selector, seconds};
use crate::stored::StoredApp;

const AVAILABILITY_TAINTS: [&str; 2] = [UNREACHABLE_TAINT, UNAVAILABLE_TAINT];

/// The spec of the app's placement. `groups` are its decision groups.
pub(crate) fn spec(request: &DeployRequest, stored: &StoredApp, groups: &[Value]) -> Result<Value, Status> {
    let uses_own = stored.placement_references().iter().any(|reference| reference["name"] == *request.name);
    if uses_own && stored.placement_spec().is_null() && request.selector.is_none() {
        return Err(Status::failed_precondition(format!(
            "the placement {} has been deleted, and the app's selector with it; give --selector (selector in the \
             API) again, or '' for every cluster",
            request.name
        )));
    }
    let mut spec = editable(stored.placement_spec());
    spec["predicates"] = predicates(request, &spec["predicates"])?;
    spec["tolerations"] = tolerations(request, items(&spec["tolerations"]))?.into();
    if groups != stored.decision_groups() {
        // An empty list is written out. An apply that left the field out would keep it if kubectl owns it too.
        spec["decisionStrategy"]["groupStrategy"]["decisionGroups"] = groups.into();
    }
    Ok(spec)
}

/// The request's selector is the label selector of the first predicate, and nothing else.
fn predicates(request: &DeployRequest, stored: &Value) -> Result<Value, Status> {
    let mut predicates = items(stored).to_vec();
    if is_unset(request, DeploySetting::Predicates) && !predicates.is_empty() {
        let labels = &predicates[0]["requiredClusterSelector"]["labelSelector"];
        predicates =
            vec![json!({"requiredClusterSelector": without_nulls(json!({"labelSelector": labels}))})];
    }
    if let Some(text) = &request.selector {
        predicates.resize(predicates.len().max(1), json!({}));
        predicates[0]["requiredClusterSelector"]["labelSelector"] = label_selector("selector", text)?;
    }
    Ok(if predicates.is_empty() { stored.clone() } else { predicates.into() })
}

fn tolerations(request: &DeployRequest, stored: &[Value]) -> Result<Vec<Value>, Status> {
    let failover_seconds = seconds("failover_after", request.failover_after)?;
    let mut tolerations = stored.to_vec();
    if failover_seconds.is_some() || is_unset(request, DeploySetting::FailoverAfter) {
        tolerations.retain(|toleration| AVAILABILITY_TAINTS.iter().all(|key| toleration["key"] != *key));
    }
    let is_missing = |key: &&str| tolerations.iter().all(|toleration| toleration["key"] != *key);
    let missing = AVAILABILITY_TAINTS.into_iter().filter(is_missing).map(|key| {
        without_nulls(json!({"key": key, "operator": "Exists", "tolerationSeconds": failover_seconds}))
    });
    Ok(missing.chain(tolerations.iter().cloned()).collect())
}

/// The `placementRefs` of each part. `strategy` is that of the app's own placement, or null.
pub(crate) fn references(request: &DeployRequest, stored: &StoredApp, strategy: &Value) -> Vec<Value> {
    let own = without_nulls(json!({"name": request.name, "rolloutStrategy": strategy}));
    let mut references = stored.placement_references().to_vec();
    if is_unset(request, DeploySetting::Placements) {
        references.clear();
    }
    let is_asked_for = references.is_empty() || request.selector.is_some() || request.strategy.is_some();
    match references.iter_mut().find(|reference| reference["name"] == *request.name) {
        Some(reference) => *reference = own,
        None if is_asked_for => references.push(own),
        // A user has replaced the app's own placement with others.
        None => {}
    }
    references
}

/// Whether the stored app has a placement that the `references` lack.
pub(crate) fn drops_any(stored: &StoredApp, references: &[Value]) -> bool {
    let is_kept = |old: &Value| references.iter().any(|new| new["name"] == old["name"]);
    !stored.placement_references().iter().all(is_kept)
}

/// A warning, if a selector is given and is not all that chooses the app's clusters.
pub(crate) fn other_selectors(request: &DeployRequest, spec: &Value, references: &[Value]) -> Option<String> {
    request.selector.as_ref()?;
    let (what, setting) = match (items(&spec["predicates"]).len(), references.len()) {
        (2.., _) => ("its placement's other predicates", "predicates"),
        (_, 2..) => ("its other placements", "placements"),
        _ => return None,
    };
    Some(format!("the app also runs on the clusters that {what} select; --unset {setting} drops them"))
}

#[cfg(test)]
mod tests {
    use prost_types::Duration;

    use super::*;

    fn unsetting(setting: DeploySetting) -> DeployRequest {
        DeployRequest { name: "shop".into(), unset: vec![setting.into()], ..DeployRequest::default() }
    }

    #[test]
    fn a_failover_is_off_until_it_is_asked_for_and_then_stays() {
        let failover_after = Some(Duration { seconds: 90, nanos: 1 });
        let own = json!({"key": "spot", "operator": "Exists"});
        let mut stored = vec![own.clone()];
        for (request, expected) in [
            (DeployRequest::default(), None),
            (DeployRequest { failover_after, ..DeployRequest::default() }, Some(91)),
            (DeployRequest::default(), Some(91)),
            (unsetting(DeploySetting::FailoverAfter), None),
        ] {
            stored = tolerations(&request, &stored).unwrap();
            let found =
                stored.iter().map(|one| (one["key"].as_str().unwrap(), one["tolerationSeconds"].as_i64()));
            assert!(found.eq([(UNREACHABLE_TAINT, expected), (UNAVAILABLE_TAINT, expected), ("spot", None)]));
            assert_eq!(stored[2], own);
        }
    }

    #[test]
    fn a_selector_replaces_the_first_label_selector_alone() {
        let predicate = |selector: Value| json!({"requiredClusterSelector": selector});
        let labels = json!({"matchLabels": {"env": "prod"}});
        let second = predicate(json!({"labelSelector": labels}));
        let stored = json!([predicate(json!({"labelSelector": labels, "celSelector": {}})), second]);
        let everywhere = DeployRequest { selector: Some(String::new()), ..DeployRequest::default() };
        for (request, expected) in [
            (DeployRequest::default(), stored.clone()),
            (everywhere, json!([predicate(json!({"labelSelector": {}, "celSelector": {}})), second])),
            (unsetting(DeploySetting::Predicates), json!([second])),
        ] {
            assert_eq!(predicates(&request, &stored).unwrap(), expected);
        }
    }

    #[test]
    fn other_placements_stay_in_their_order() {
        let keeping = DeployRequest { name: "shop".into(), ..DeployRequest::default() };
        let selecting = DeployRequest { selector: Some("a=b".into()), ..keeping.clone() };
        for (before, request, expected) in [
            (&[][..], &keeping, &["shop"][..]),
            (&["edge", "shop"], &keeping, &["edge", "shop"]),
            (&["edge"], &keeping, &["edge"]),
            (&["edge"], &selecting, &["edge", "shop"]),
            (&["edge", "shop"], &unsetting(DeploySetting::Placements), &["shop"]),
        ] {
            let named = |names: &[&str]| names.iter().map(|name| json!({"name": name})).collect::<Vec<_>>();
            let replica_set = json!({"metadata": {"name": "shop"}, "spec": {"placementRefs": named(before)}});
            let stored = StoredApp::new("shop", None, vec![serde_json::from_value(replica_set).unwrap()]);
            assert_eq!(references(request, &stored, &Value::Null), named(expected));
        }
    }
}
