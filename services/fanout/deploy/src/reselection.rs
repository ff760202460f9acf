//! Which clusters an app's placement selects once its predicates have changed. No I/O.

use serde::Deserialize;
use windrose_api::selector::{LabelSelector, Matcher};

use crate::specs::{PlacementSpec, Predicate};

/// A change to the predicates of an app's placement, and a forecast of what it then selects.
///
/// The forecast uses labels alone, which are all that a deploy changes. Claims, CEL and taints may select fewer
/// clusters than it says. The hub then blocks the removal after the write.
#[derive(Debug)]
pub struct Reselection {
    pub placement: String,
    old: PredicateSelectors,
    new: PredicateSelectors,
    /// The placement's `numberOfClusters`.
    pub limit: Option<usize>,
}

/// The label selector of each predicate. With none, every cluster passes.
#[derive(Debug)]
struct PredicateSelectors(Vec<Matcher>);

impl PredicateSelectors {
    fn of(predicates: &[Predicate]) -> Self {
        let matcher = |predicate: &Predicate| {
            let selector =
                predicate.label_selector().and_then(|selector| LabelSelector::deserialize(selector).ok());
            selector.unwrap_or_default().compile().unwrap_or_default()
        };
        Self(predicates.iter().map(matcher).collect())
    }

    fn matches<'a>(&'a self, label: &impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.is_empty() || self.0.iter().any(|matcher| matcher.check(label).is_ok())
    }
}

impl Reselection {
    /// From the placement's old and new specs. `None` if their predicates are the same.
    pub(crate) fn new(placement: &str, old: Option<&PlacementSpec>, new: &PlacementSpec) -> Option<Self> {
        old.is_none_or(|old| old.predicates != new.predicates).then(|| Self {
            placement: placement.to_owned(),
            old: PredicateSelectors::of(old.map(PlacementSpec::predicates).unwrap_or_default()),
            new: PredicateSelectors::of(new.predicates()),
            limit: new.number_of_clusters.and_then(|limit| limit.try_into().ok()),
        })
    }

    /// Whether a cluster that is selected now stays so.
    pub fn keeps<'a>(&'a self, label: &impl Fn(&str) -> Option<&'a str>) -> bool {
        self.new.matches(label)
    }

    /// Whether a cluster that is not selected now may be. One whose labels passed before is kept out by
    /// something else, unless it was only outranked.
    pub fn admits<'a>(&'a self, label: &impl Fn(&str) -> Option<&'a str>) -> bool {
        self.new.matches(label) && (self.limit.is_some() || !self.old.matches(label))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::selector;

    fn spec(selectors: &[&str], limit: Option<usize>) -> PlacementSpec {
        let predicate = |text: &&str| json!({"requiredClusterSelector": {"labelSelector": selector::parse(text).unwrap()}});
        let predicates: Vec<_> = selectors.iter().map(predicate).collect();
        serde_json::from_value(json!({"predicates": predicates, "numberOfClusters": limit})).unwrap()
    }

    #[test]
    fn a_cluster_stays_or_comes_by_any_predicate() {
        for (old, new, limit, expected) in [
            (&["env=prod"][..], &["env=prdo"][..], None, (false, false)),
            (&["env=prod"], &["env=prdo", "env"], None, (true, false)),
            (&["env=dev"], &[""], None, (true, true)),
            (&[], &["env=prod"], None, (true, false)),
            (&[], &["env=prod"], Some(1), (true, true)),
        ] {
            let change = Reselection::new("shop", Some(&spec(old, limit)), &spec(new, limit)).unwrap();
            let label = |key: &str| (key == "env").then_some("prod");
            assert_eq!((change.keeps(&label), change.admits(&label)), expected, "{old:?} to {new:?}");
        }
        assert!(Reselection::new("shop", Some(&spec(&["a"], None)), &spec(&["a"], None)).is_none());
    }
}
