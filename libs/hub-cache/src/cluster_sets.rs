//! Which clusters a namespace may use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use windrose_api::cluster::{
    CLUSTER_SET_LABEL, ClusterSetSelectorType, ManagedClusterSet, ManagedClusterSetBinding,
};
use windrose_api::selector::Matcher;
use windrose_api::work::Grant;
use windrose_controller::{Key, WatchEvent};

/// How a ManagedClusterSet selects its members.
#[derive(Clone, Debug, PartialEq)]
pub enum ClusterSetRule {
    /// By the cluster set label, which must have this value.
    Exclusive(Arc<str>),
    Selector(Matcher),
    Empty,
    /// The cluster set cannot be read or its selector is invalid, so its members are unknown.
    Invalid(String),
}

impl ClusterSetRule {
    /// `label` gives the value of one of the cluster's labels.
    pub fn contains<'a>(&'a self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        match self {
            Self::Exclusive(name) => label(CLUSTER_SET_LABEL) == Some(name),
            Self::Selector(matcher) => matcher.check(label).is_ok(),
            Self::Empty | Self::Invalid(_) => false,
        }
    }

    pub fn of(name: &Arc<str>, cluster_set: &ManagedClusterSet) -> Self {
        let selector = &cluster_set.spec.cluster_selector;
        match (selector.selector_type, &selector.label_selector) {
            (ClusterSetSelectorType::ExclusiveClusterSetLabel, _) => Self::Exclusive(name.clone()),
            (ClusterSetSelectorType::LabelSelector, None) => Self::Empty,
            (ClusterSetSelectorType::LabelSelector, Some(labels)) => {
                labels.compile().map_or_else(Self::Invalid, Self::Selector)
            }
        }
    }
}

/// The cluster sets and their bindings.
#[derive(Debug, Default)]
pub struct ClusterSets {
    rules: HashMap<Arc<str>, ClusterSetRule>,
    /// By namespace and name.
    bindings: HashMap<Arc<str>, BTreeMap<Arc<str>, Binding>>,
}

/// A ManagedClusterSetBinding: its cluster set, and what it adds to the team's grant there.
#[derive(Clone, Debug, PartialEq)]
struct Binding {
    cluster_set: Arc<str>,
    grant: Grant,
}

impl ClusterSets {
    /// Returns the name of the cluster set if its rule has changed.
    pub fn update_cluster_set(&mut self, change: WatchEvent<ManagedClusterSet>) -> Option<Arc<str>> {
        let (name, rule) = match change {
            WatchEvent::Seen(key, cluster_set) => {
                (key.name.clone(), ClusterSetRule::of(&key.name, &cluster_set))
            }
            WatchEvent::Unreadable(key, error) => (key.name, ClusterSetRule::Invalid(error)),
            WatchEvent::Gone(key) => return self.rules.remove(&key.name).map(|_| key.name),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        (self.rules.insert(name.clone(), rule.clone()) != Some(rule)).then_some(name)
    }

    /// Returns the binding's namespace if the binding has changed.
    pub fn update_binding(&mut self, change: WatchEvent<ManagedClusterSetBinding>) -> Option<Arc<str>> {
        let (Key { namespace, name }, new) = match change {
            WatchEvent::Seen(key, ManagedClusterSetBinding { spec, .. }) => (
                key,
                Some(Binding { cluster_set: spec.cluster_set.into(), grant: spec.grant.unwrap_or_default() }),
            ),
            // A binding has the name of its cluster set.
            WatchEvent::Unreadable(key, _) => {
                (key.clone(), Some(Binding { cluster_set: key.name, grant: Grant::default() }))
            }
            WatchEvent::Gone(key) => (key, None),
            WatchEvent::Synced | WatchEvent::Interrupted(_) => return None,
        };
        let bound = self.bindings.entry(namespace.clone()).or_default();
        let old = match new.clone() {
            Some(binding) => bound.insert(name, binding),
            None => bound.remove(&name),
        };
        if bound.is_empty() {
            self.bindings.remove(&namespace);
        }
        (old != new).then_some(namespace)
    }

    /// The cluster sets that exist and are bound to the namespace.
    pub fn bound_to(&self, namespace: &str) -> impl Iterator<Item = (&Arc<str>, &ClusterSetRule)> {
        self.bindings_in(namespace).filter_map(|binding| self.rules.get_key_value(&binding.cluster_set))
    }

    /// For each binding in the namespace: what it adds to the team's grant, and the rule of its cluster set.
    pub fn grants_to(&self, namespace: &str) -> impl Iterator<Item = (&Grant, &ClusterSetRule)> {
        self.bindings_in(namespace)
            .filter_map(|binding| Some((&binding.grant, self.rules.get(&binding.cluster_set)?)))
    }

    fn bindings_in(&self, namespace: &str) -> impl Iterator<Item = &Binding> {
        self.bindings.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    /// The namespaces that have a binding to the cluster set.
    pub fn namespaces_of<'a>(&'a self, cluster_set: &'a str) -> impl Iterator<Item = &'a Arc<str>> {
        let binds = move |bound: &BTreeMap<_, Binding>| {
            bound.values().any(|binding| *binding.cluster_set == *cluster_set)
        };
        self.bindings.iter().filter(move |(_, bound)| binds(bound)).map(|(namespace, _)| namespace)
    }
}
