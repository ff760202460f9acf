//! How many placements have each cluster, for the Balance prioritizer.

use foldhash::HashMap;
use windrose_controller::Key;

use crate::cluster::ClusterName;

/// The number of placements that select each cluster, and the selection that is counted for each placement.
/// Everything is kept in the order of names, so that a reconcile walks through it once and looks nothing up.
#[derive(Debug, Default)]
pub(crate) struct Loads {
    totals: Vec<(ClusterName, u32)>,
    selections: HashMap<Key, Vec<ClusterName>>,
}

/// The loads without one placement's own selection, in the order of names. A cluster with no other load is left out.
#[derive(Debug)]
pub(crate) struct OtherLoads(Vec<(ClusterName, u32)>);

impl Loads {
    /// Replaces the clusters that count for a placement. They must come in order, each once.
    pub(crate) fn set(&mut self, placement: &Key, clusters: Vec<ClusterName>) {
        let old = self.selections.remove(placement).unwrap_or_default();
        if old != clusters {
            self.count_in(clusters.iter().filter(absent_from(&old)));
            self.count_out(old.iter().filter(absent_from(&clusters)));
        }
        if !clusters.is_empty() {
            self.selections.insert(placement.clone(), clusters);
        }
    }

    pub(crate) fn selection_of(&self, placement: &Key) -> &[ClusterName] {
        self.selections.get(placement).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn excluding(&self, placement: &Key) -> OtherLoads {
        let mut own = self.selections.get(placement).into_iter().flatten().peekable();
        let others = self.totals.iter().filter_map(|(cluster, total)| {
            let count = total - u32::from(own.next_if_eq(&cluster).is_some());
            (count > 0).then(|| (cluster.clone(), count))
        });
        OtherLoads(others.collect())
    }

    fn count_in<'a>(&mut self, joined: impl Iterator<Item = &'a ClusterName>) {
        let known = self.totals.len();
        for cluster in joined {
            match self.totals[..known].binary_search_by(|(name, _)| name.cmp(cluster)) {
                Ok(at) => self.totals[at].1 += 1,
                Err(_) => self.totals.push((cluster.clone(), 1)),
            }
        }
        if known > 0 && known < self.totals.len() {
            // The stable sort finds the two runs and merges them.
            self.totals.sort_by(|(a, _), (b, _)| a.cmp(b));
        }
    }

    fn count_out<'a>(&mut self, left: impl Iterator<Item = &'a ClusterName>) {
        for cluster in left {
            if let Ok(at) = self.totals.binary_search_by(|(name, _)| name.cmp(cluster)) {
                self.totals[at].1 -= 1;
            }
        }
        self.totals.retain(|(_, total)| *total > 0);
    }
}

impl OtherLoads {
    pub(crate) fn heaviest(&self) -> Option<u32> {
        self.0.iter().map(|(_, load)| *load).max()
    }

    /// Returns a function that looks up a cluster's load. It must be called in the order of the clusters' names.
    pub(crate) fn reader(&self) -> impl FnMut(&ClusterName) -> Option<u32> {
        let mut rest = self.0.iter().peekable();
        move |cluster| {
            while rest.next_if(|(name, _)| name < cluster).is_some() {}
            rest.next_if(|(name, _)| name == cluster).map(|(_, load)| *load)
        }
    }
}

/// Returns a filter for the clusters that are not in `sorted`. It must be called in the order of their names.
fn absent_from(sorted: &[ClusterName]) -> impl FnMut(&&ClusterName) -> bool {
    let mut rest = sorted.iter().peekable();
    move |&cluster| {
        while rest.next_if(|&name| name < cluster).is_some() {}
        rest.peek() != Some(&cluster)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn running_totals_equal_a_recount_after_any_history() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut loads = Loads::default();
        let names = ["a", "b", "c", "d", "e"].map(ClusterName::from);
        let keys = ["x", "y", "z"];
        let mut selections = keys.map(|_| Vec::new());
        for _ in 0..500 {
            let at = random.usize(..keys.len());
            selections[at] = names.iter().filter(|_| random.bool()).cloned().collect();
            loads.set(&Key::new("", keys[at]), selections[at].clone());
            let others = |name| {
                selections[1..].iter().map(|selection| u32::from(selection.contains(name))).sum::<u32>()
            };
            let recount = names.iter().map(|name| (name.clone(), others(name))).filter(|load| load.1 > 0);
            assert_eq!(loads.excluding(&Key::new("", keys[0])).0, recount.collect::<Vec<_>>());
        }
    }
}
