//! How many placements have each cluster, for the Balance prioritizer.

use std::collections::BTreeMap;

use foldhash::HashMap;
use windrose_controller::Key;

use crate::cluster::ClusterName;

/// Everything is kept in the order of names, so that a pass walks through it once and looks nothing up.
#[derive(Debug, Default)]
pub(crate) struct Loads {
    totals: BTreeMap<ClusterName, u32>,
    held: HashMap<Key, Vec<ClusterName>>,
}

/// For each cluster that any placement other than one has, how many do. In the order of names.
#[derive(Debug)]
pub(crate) struct OtherLoads(Vec<(ClusterName, u32)>);

impl Loads {
    /// Replaces the clusters that count for a placement. They must come in order, each once.
    pub(crate) fn set(&mut self, placement: &Key, clusters: Vec<ClusterName>) {
        let old = self.held.remove(placement).unwrap_or_default();
        if old != clusters {
            for joined in clusters.iter().filter(absent_from(&old)) {
                *self.totals.entry(joined.clone()).or_default() += 1;
            }
            for left in old.iter().filter(absent_from(&clusters)) {
                match self.totals.get_mut(left) {
                    Some(total @ 2..) => *total -= 1,
                    _ => drop(self.totals.remove(left)),
                }
            }
        }
        if !clusters.is_empty() {
            self.held.insert(placement.clone(), clusters);
        }
    }

    pub(crate) fn besides(&self, placement: &Key) -> OtherLoads {
        let mut own = self.held.get(placement).into_iter().flatten().peekable();
        let others = self.totals.iter().filter_map(|(cluster, total)| {
            let count = total - u32::from(own.next_if_eq(&cluster).is_some());
            (count > 0).then(|| (cluster.clone(), count))
        });
        OtherLoads(others.collect())
    }
}

impl OtherLoads {
    pub(crate) fn heaviest(&self) -> Option<u32> {
        self.0.iter().map(|(_, load)| *load).max()
    }

    /// The load of each cluster that it is asked for. They must come in order.
    pub(crate) fn reader(&self) -> impl FnMut(&ClusterName) -> Option<u32> {
        let mut rest = self.0.iter().peekable();
        move |cluster| {
            while rest.next_if(|(name, _)| name < cluster).is_some() {}
            rest.next_if(|(name, _)| name == cluster).map(|(_, load)| *load)
        }
    }
}

/// A test for clusters that come in order.
fn absent_from(sorted: &[ClusterName]) -> impl FnMut(&&ClusterName) -> bool {
    let mut rest = sorted.iter().peekable();
    move |&cluster| {
        while rest.next_if(|&name| name < cluster).is_some() {}
        rest.peek() != Some(&cluster)
    }
}
