//! A map from cluster to value, serialized so that a value which many clusters share is stored once.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// By cluster: the value that it may share with other clusters (`S`), and its own value (`O`).
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grouped<S, O>(pub BTreeMap<Arc<str>, (Arc<S>, O)>);

/// The serialized form: one shared value, and the clusters that have it.
#[derive(Serialize, Deserialize)]
struct Group<S, C> {
    shared: S,
    clusters: C,
}

impl<S, O> Default for Grouped<S, O> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: PartialEq, O: PartialEq> Grouped<S, O> {
    /// The clusters that are in only one of the two maps, or whose values differ.
    pub(crate) fn differences(&self, other: &Self) -> Vec<Arc<str>> {
        let changed = self.0.iter().filter(|(cluster, value)| other.0.get(*cluster) != Some(value));
        let added = other.0.iter().filter(|(cluster, _)| !self.0.contains_key(*cluster));
        changed.chain(added).map(|(cluster, _)| cluster.clone()).collect()
    }
}

impl<S: Serialize, O: Serialize> Serialize for Grouped<S, O> {
    fn serialize<W: Serializer>(&self, serializer: W) -> Result<W::Ok, W::Error> {
        let mut by_address: HashMap<_, (&S, Vec<_>)> = HashMap::new();
        for (cluster, (shared, own)) in &self.0 {
            by_address.entry(Arc::as_ptr(shared)).or_insert((shared, Vec::new())).1.push((cluster, own));
        }
        let mut by_text: BTreeMap<String, BTreeMap<_, _>> = BTreeMap::new();
        for (shared, clusters) in by_address.into_values() {
            by_text
                .entry(serde_json::to_string(shared).map_err(W::Error::custom)?)
                .or_default()
                .extend(clusters);
        }
        let group = |(text, clusters)| Ok(Group { shared: RawValue::from_string(text)?, clusters });
        let groups: serde_json::Result<Vec<_>> = by_text.into_iter().map(group).collect();
        groups.map_err(W::Error::custom)?.serialize(serializer)
    }
}

impl<'de, S: Deserialize<'de>, O: Deserialize<'de>> Deserialize<'de> for Grouped<S, O> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let groups = Vec::<Group<Arc<S>, BTreeMap<Arc<str>, O>>>::deserialize(deserializer)?;
        let entries = groups.into_iter().flat_map(|Group { shared, clusters }| {
            clusters.into_iter().map(move |(cluster, own)| (cluster, (shared.clone(), own)))
        });
        Ok(Self(entries.collect()))
    }
}
