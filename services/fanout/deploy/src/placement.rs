//! An app's placement, and its rollout's references to it: what is stored, with what a request changes.

use tonic::Status;
use windrose_api::cluster::{UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::request::{is_unset, label_selector, seconds};
use crate::specs::{
    ClusterSelector, DecisionGroup, PlacementRef, PlacementSpec, Predicate, RolloutStrategy, Toleration,
};
use crate::stored::StoredApp;

const AVAILABILITY_TAINTS: [&str; 2] = [UNREACHABLE_TAINT, UNAVAILABLE_TAINT];

/// The spec of the app's placement. `groups` are its decision groups.
pub(crate) fn spec(
    request: &DeployRequest,
    stored: &StoredApp,
    groups: &[DecisionGroup],
) -> Result<PlacementSpec, Status> {
    let uses_own = stored.placement_references().iter().any(|reference| reference.name == request.name);
    if stored.exists() && uses_own && stored.placement_spec().is_none() && request.selector.is_none() {
        return Err(Status::failed_precondition(format!(
            "the placement {} has been deleted, and the app's selector with it; give --selector (selector in the \
             API) again, or '' for every cluster",
            request.name
        )));
    }
    let mut spec = stored.placement_spec().cloned().unwrap_or_default();
    set_predicates(request, &mut spec)?;
    spec.tolerations = tolerations(request, spec.tolerations)?;
    if groups != stored.decision_groups() {
        let strategy = spec.decision_strategy.get_or_insert_default().group_strategy.get_or_insert_default();
        // An empty list is written out. An apply that left the field out would keep it if kubectl owns it too.
        strategy.decision_groups = Some(groups.to_vec());
    }
    Ok(spec)
}

/// The request's selector is the label selector of the first predicate, and nothing else.
fn set_predicates(request: &DeployRequest, spec: &mut PlacementSpec) -> Result<(), Status> {
    if is_unset(request, DeploySetting::Predicates)
        && let Some(first) = spec.predicates().first()
    {
        let selector =
            ClusterSelector { label_selector: first.label_selector().cloned(), ..ClusterSelector::default() };
        spec.predicates =
            Some(vec![Predicate { required_cluster_selector: Some(selector), ..Predicate::default() }]);
    }
    if let Some(text) = &request.selector {
        let predicates = spec.predicates.get_or_insert_default();
        predicates.resize(predicates.len().max(1), Predicate::default());
        let selector = predicates[0].required_cluster_selector.get_or_insert_default();
        selector.label_selector = Some(label_selector("selector", text)?);
    }
    Ok(())
}

fn tolerations(request: &DeployRequest, mut stored: Vec<Toleration>) -> Result<Vec<Toleration>, Status> {
    let failover_seconds = seconds("failover_after", request.failover_after)?;
    let has_key = |toleration: &Toleration, key: &str| toleration.key.as_deref() == Some(key);
    if failover_seconds.is_some() || is_unset(request, DeploySetting::FailoverAfter) {
        stored.retain(|toleration| !AVAILABILITY_TAINTS.iter().any(|key| has_key(toleration, key)));
    }
    let is_missing = |key: &&str| !stored.iter().any(|toleration| has_key(toleration, key));
    let missing = AVAILABILITY_TAINTS.into_iter().filter(is_missing).map(|key| Toleration {
        key: Some(key.to_owned()),
        operator: Some("Exists".to_owned()),
        toleration_seconds: failover_seconds,
        ..Toleration::default()
    });
    Ok(missing.chain(stored.iter().cloned()).collect())
}

/// The `placementRefs`. `rollout_strategy` is that of the app's own placement.
pub(crate) fn references(
    request: &DeployRequest,
    stored: &StoredApp,
    rollout_strategy: Option<RolloutStrategy>,
) -> Vec<PlacementRef> {
    let own = PlacementRef { name: request.name.clone(), rollout_strategy, ..PlacementRef::default() };
    let mut references = stored.placement_references().to_vec();
    if is_unset(request, DeploySetting::Placements) {
        references.clear();
    }
    let is_asked_for = references.is_empty() || request.selector.is_some() || request.strategy.is_some();
    match references.iter_mut().find(|reference| reference.name == request.name) {
        Some(reference) => *reference = own,
        None if is_asked_for => references.push(own),
        // A user has replaced the app's own placement with others.
        None => {}
    }
    references
}

/// Whether the stored app has a placement that the `references` lack.
pub(crate) fn drops_any(stored: &StoredApp, references: &[PlacementRef]) -> bool {
    let is_kept = |old: &PlacementRef| references.iter().any(|new| new.name == old.name);
    !stored.placement_references().iter().all(is_kept)
}

/// A warning, if a selector is given and is not all that chooses the app's clusters.
pub(crate) fn other_selectors(
    request: &DeployRequest,
    spec: &PlacementSpec,
    references: &[PlacementRef],
) -> Option<String> {
    request.selector.as_ref()?;
    let (what, setting) = match (spec.predicates().len(), references.len()) {
        (2.., _) => ("its placement's other predicates", "predicates"),
        (_, 2..) => ("its other placements", "placements"),
        _ => return None,
    };
    Some(format!("the app also runs on the clusters that {what} select; --unset {setting} drops them"))
}

#[cfg(test)]
mod tests {
    use prost_types::Duration;
    use serde_json::{Value, json};

    use super::*;

    fn unsetting(setting: DeploySetting) -> DeployRequest {
        DeployRequest { name: "shop".into(), unset: vec![setting.into()], ..DeployRequest::default() }
    }

    #[test]
    fn a_failover_is_off_until_it_is_asked_for_and_then_stays() {
        let failover_after = Some(Duration { seconds: 90, nanos: 1 });
        let own = Toleration { key: Some("spot".into()), ..Toleration::default() };
        let mut stored = vec![own.clone()];
        for (request, expected) in [
            (DeployRequest::default(), None),
            (DeployRequest { failover_after, ..DeployRequest::default() }, Some(91)),
            (DeployRequest::default(), Some(91)),
            (unsetting(DeploySetting::FailoverAfter), None),
        ] {
            stored = tolerations(&request, stored).unwrap();
            let found = stored.iter().map(|one| (one.key.as_deref().unwrap(), one.toleration_seconds));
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
            let mut spec = serde_json::from_value(json!({"predicates": stored})).unwrap();
            set_predicates(&request, &mut spec).unwrap();
            assert_eq!(json!(spec.predicates), expected);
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
            let stored =
                StoredApp::new("shop", None, vec![serde_json::from_value(replica_set).unwrap()]).unwrap();
            assert_eq!(json!(references(request, &stored, None)), json!(named(expected)));
        }
    }
}
