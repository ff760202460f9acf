//! Orders the writes to a placement's pages so that a cluster that stays selected is in some page
//! at every moment.
//!
//! A page gives up such a cluster only after this same plan has written a page that has it. Every
//! write is conditional on the page's version, so the rule holds against a stale cache, after a crash,
//! and against another scheduler that follows it.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::{Page, Pages, page_name};
use crate::cluster::ClusterName;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Step {
    /// Creates the page, or changes it to this.
    Put(Arc<str>, Page),
    /// Gives a page that is right already a new version, because another is about to rely on it.
    Confirm(Arc<str>),
    Delete(Arc<str>),
}

/// The steps in waves. Those of a wave may go in any order, once all earlier waves have succeeded.
pub(crate) fn plan(placement: &str, stored: &Pages, wanted: &BTreeMap<Arc<str>, Page>) -> Vec<Vec<Step>> {
    let differs = |name: &Arc<str>| stored.get(name).map(|it| &it.page) != wanted.get(name);
    let changing: BTreeSet<_> = stored.keys().chain(wanted.keys()).filter(|name| differs(name)).collect();
    if changing.is_empty() {
        return Vec::new();
    }
    // Only a page that exists hands clusters on, so a first pass never asks.
    let homes = LazyCell::new(|| homes(wanted));
    let heirs_of = |name: &Arc<str>| -> BTreeSet<&Arc<str>> {
        let entries = stored.get(name).into_iter().flat_map(|it| &it.page.entries);
        entries.filter_map(|it| homes.get(&it.cluster_name).copied()).filter(|&home| home != name).collect()
    };
    // Each page that has yet to change, with the pages that take over clusters from it.
    let mut pending: BTreeMap<_, _> = changing.iter().map(|&name| (name, heirs_of(name))).collect();
    let unchanged_heirs: BTreeSet<_> =
        pending.values().flatten().filter(|it| !changing.contains(*it)).collect();
    let mut waves = vec![unchanged_heirs.into_iter().map(|&name| Step::Confirm(name.clone())).collect()];
    let mut removals: Vec<_> =
        stored.keys().filter(|it| !wanted.contains_key(*it)).flat_map(|it| removal(stored, it)).collect();
    pending.retain(|name, _| wanted.contains_key(*name));

    let spare_names = (wanted.len() + 1..).map(|number| page_name(placement, number));
    let mut spare_names = spare_names.filter(|name| !stored.contains_key(name));
    while let Some(&first) = pending.keys().next() {
        let is_free = |heirs: &BTreeSet<_>| !heirs.iter().any(|heir| pending.contains_key(heir));
        let mut free: Vec<_> =
            pending.iter().filter(|(_, heirs)| is_free(heirs)).map(|(&it, _)| it).collect();
        if free.is_empty() {
            // Pages wait for each other in a circle. A copy of one holds its clusters meanwhile.
            if let Some((old, spare)) = stored.get(first).zip(spare_names.next()) {
                let copy = Page { entries: old.page.entries.clone(), ..wanted[first].clone() };
                waves.push(vec![Step::Put(spare.clone(), copy)]);
                removals.push(Step::Delete(spare));
            }
            free.push(first);
        }
        pending.retain(|name, _| !free.contains(name));
        waves.push(free.into_iter().map(|name| Step::Put(name.clone(), wanted[name].clone())).collect());
    }
    waves.push(removals);
    waves.retain(|wave: &Vec<_>| !wave.is_empty());
    waves
}

/// The page that has each cluster.
fn homes(pages: &BTreeMap<Arc<str>, Page>) -> HashMap<&ClusterName, &Arc<str>> {
    let mut homes = HashMap::default();
    homes.reserve(pages.values().map(|page| page.entries.len()).sum());
    for (name, page) in pages {
        homes.extend(page.entries.iter().map(|it| (&it.cluster_name, name)));
    }
    homes
}

/// A page that somebody's finalizer holds would go on naming its clusters, so it is emptied.
fn removal(stored: &Pages, name: &Arc<str>) -> Option<Step> {
    let old = stored.get(name)?;
    match (old.terminating, old.page.entries.is_empty()) {
        (false, _) => Some(Step::Delete(name.clone())),
        (true, false) => Some(Step::Put(name.clone(), Page { entries: Vec::new(), ..old.page.clone() })),
        (true, true) => None,
    }
}
