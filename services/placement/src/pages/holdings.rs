//! Where a placement's pages have each cluster.

use foldhash::HashMap;

use super::{Entry, NAME_INFIX, Pages};
use crate::cluster::ClusterName;

#[derive(Clone, Debug, Default)]
pub(crate) struct Holdings(HashMap<ClusterName, Holding>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holding {
    /// The number of the first page that has the cluster.
    pub page: usize,
    pub score: Option<i64>,
}

impl Holdings {
    pub(crate) fn new(pages: &Pages) -> Self {
        let mut holdings = HashMap::<_, Holding>::default();
        holdings.reserve(pages.values().map(|stored| stored.page.entries.len()).sum());
        for (name, stored) in pages {
            let page = name.rsplit_once(NAME_INFIX).and_then(|(_, it)| it.parse().ok()).unwrap_or(0);
            for Entry { cluster_name, score } in &stored.page.entries {
                let holding = Holding { page, score: *score };
                let first = holdings.entry(cluster_name.clone()).or_insert(holding);
                *first = holding.min(*first);
            }
        }
        Self(holdings)
    }

    /// Adds clusters that were selected, and whose page is lost.
    pub(crate) fn assume(&mut self, clusters: &[ClusterName]) {
        for cluster in clusters {
            self.0.entry(cluster.clone()).or_insert(Holding { page: 0, score: None });
        }
    }

    pub(crate) fn of(&self, cluster: &ClusterName) -> Option<Holding> {
        self.0.get(cluster).copied()
    }

    pub(crate) fn contains(&self, cluster: &ClusterName) -> bool {
        self.0.contains_key(cluster)
    }

    pub(crate) fn clusters(&self) -> impl ExactSizeIterator<Item = &ClusterName> {
        self.0.keys()
    }
}
