//! What is remembered of removals from one reconcile to the next. It is stored as a [`RemovalStatus`].
//!
//! A *copy* is the workload on one cluster, and a *removal* deletes the copy of a cluster that is no longer selected.
//! The *limit* is how many removals are allowed within the [`REMOVAL_WINDOW`].

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windrose_api::work::{RemovalConfirmation, RemovalStatus, ReselectedCluster};

use super::{CopyHealth, REMOVAL_WINDOW, RemovalBlock, RemovalInput, WorkloadCluster};
use crate::whole_seconds;

/// The recent removals of one workload, and the clusters that replace them.
#[derive(Clone, Debug, Default)]
pub(super) struct RemovalState {
    /// How many clusters had a copy before these removals. A percentage limit is a share of this.
    pub cluster_count: usize,
    /// When a removal was last allowed or begun.
    pub since: Timestamp,
    /// The clusters that count against the limit.
    pub allowed: BTreeSet<String>,
    /// The clusters whose copy may be deleted, or has been.
    pub removed: BTreeSet<String>,
    /// The removed clusters that are selected again. A cache may still show their old copy, or its deletion may be in
    /// flight, so they count as having none until they have one from this time or later.
    reselected: BTreeMap<String, Timestamp>,
    /// The clusters that were selected and had no copy while a deselected cluster still had one.
    replacements: BTreeSet<String>,
    used_confirmation: Option<RemovalConfirmation>,
}

impl RemovalState {
    /// Loads the stored state, and drops what has expired or what the current selection has outdated.
    /// `credits_replacements` says that a replaced copy does not count against the limit.
    pub(super) fn load(input: &RemovalInput<'_, '_>, credits_replacements: bool, now: Timestamp) -> Self {
        let Some(stored) = input.recorded else {
            return Self { since: whole_seconds(now), ..Self::default() };
        };
        let set_of = |names: &[String]| names.iter().cloned().collect::<BTreeSet<_>>();
        let mut state = Self {
            cluster_count: stored.cluster_count.try_into().unwrap_or(0),
            since: stored.since.0,
            allowed: set_of(&stored.allowed),
            removed: set_of(&stored.removed),
            reselected: stored
                .reselected
                .iter()
                .map(|entry| (entry.cluster.clone(), entry.since.0))
                .collect(),
            replacements: set_of(&stored.replacements),
            used_confirmation: stored.used_confirmation.clone().filter(|used| now < used.expires.0),
        };
        let has_ended = state.window_end() <= now;
        // A blocked removal stays blocked however long it waits.
        let has_lapsed = has_ended && stored.gate.is_none() && stored.blocked.is_empty();
        let reselected = state.removed.extract_if(.., |name| input.is_selected(name));
        state.reselected.extend(reselected.map(|name| (name, stored.since.0)));
        state.removed.retain(|name| input.is_deselected(name) || !has_ended);
        state.reselected.retain(|name, since| {
            let copy = input.cluster(name).and_then(|member| member.copy);
            !has_ended && copy.is_none_or(|copy| copy.started < *since)
        });
        // A cluster that is selected again either stops counting against the limit or replaces another, never both.
        let has_returned = |member: &WorkloadCluster<'_>| {
            let may_replace = member.copy.is_none()
                || state.reselected.contains_key(member.name)
                || state.replacements.contains(member.name);
            member.is_selected && !(credits_replacements && may_replace)
        };
        state.allowed.retain(|name| {
            input.is_deselected(name) || !(has_lapsed || input.cluster(name).is_some_and(has_returned))
        });
        state
    }

    /// The clusters that the confirmation names, and that have not lost a copy under it.
    pub(super) fn unused_confirmation<'i>(
        &self,
        input: &RemovalInput<'_, 'i>,
        now: Timestamp,
    ) -> BTreeSet<&'i str> {
        let Some(given) = input.confirmation.filter(|given| now < given.expires.0) else {
            return BTreeSet::new();
        };
        let mut unused: BTreeSet<_> = given.clusters.iter().map(String::as_str).collect();
        let used = self.used_confirmation.iter().filter(|used| used.expires == given.expires);
        for name in used.flat_map(|used| &used.clusters) {
            unused.remove(name.as_str());
        }
        unused
    }

    pub(super) fn use_confirmation(&mut self, input: &RemovalInput<'_, '_>, unused: &BTreeSet<&str>) {
        let Some(given) = input.confirmation else { return };
        let newly_used =
            unused.iter().filter(|name| self.removed.contains(**name) && input.is_deselected(name));
        let mut clusters: Vec<_> = newly_used.map(|&name| name.to_owned()).collect();
        if !clusters.is_empty() {
            let earlier = self.used_confirmation.take().filter(|used| used.expires == given.expires);
            clusters.extend(earlier.into_iter().flat_map(|used| used.clusters));
            self.used_confirmation = Some(RemovalConfirmation { clusters, expires: given.expires.clone() });
        }
    }

    /// While a deselected cluster still has its copy, each selected cluster that has none counts as a replacement.
    pub(super) fn track_replacements(&mut self, input: &RemovalInput<'_, '_>, has_pending_removals: bool) {
        self.replacements.retain(|name| has_pending_removals && !self.removed.contains(name));
        let lacks_copy = |member: &&WorkloadCluster<'_>| {
            member.copy.is_none() || self.reselected.contains_key(member.name)
        };
        let new = input.selected().filter(|_| has_pending_removals).filter(lacks_copy);
        self.replacements.extend(new.map(|member| member.name.to_owned()));
        self.count_clusters(input);
    }

    pub(super) fn is_replacement(&self, cluster: &str) -> bool {
        self.replacements.contains(cluster)
    }

    /// How many of the replacements that are still selected are healthy, and how many are not yet.
    pub(super) fn count_replacements(&self, input: &RemovalInput<'_, '_>) -> (usize, usize) {
        let selected = self
            .replacements
            .iter()
            .filter_map(|name| input.cluster(name))
            .filter(|member| member.is_selected);
        let healthy = selected.clone().filter(|member| self.is_healthy(member)).count();
        (healthy, selected.count() - healthy)
    }

    /// Forgets the healthy replacements, as each replaces one copy only. If a replacement's own earlier removal still
    /// counts against the limit, one of the `removed` clusters counts in its place.
    pub(super) fn use_replacements(
        &mut self,
        input: &RemovalInput<'_, '_>,
        removed: &[&str],
        awaits_replacements: bool,
    ) {
        let healthy =
            input.selected().filter(|member| self.is_replacement(member.name) && self.is_healthy(member));
        let healthy: Vec<_> = healthy.map(|member| member.name).collect();
        let mut uncounted: Vec<_> = removed.iter().filter(|name| !self.allowed.contains(**name)).collect();
        for name in healthy {
            self.replacements.remove(name);
            if self.allowed.remove(name) {
                self.allowed.extend(uncounted.pop().map(|&replaced| replaced.to_owned()));
            }
        }
        if !awaits_replacements {
            self.replacements.clear();
        }
    }

    pub(super) fn is_healthy(&self, member: &WorkloadCluster<'_>) -> bool {
        member.copy.is_some_and(|copy| copy.health == CopyHealth::Healthy)
            && !self.reselected.contains_key(member.name)
    }

    /// Counts the clusters against the limit.
    pub(super) fn allow(&mut self, clusters: &[&str], now: Timestamp) {
        for &name in clusters {
            if self.allowed.insert(name.to_owned()) {
                self.since = whole_seconds(now);
            }
        }
    }

    pub(super) fn remove(&mut self, clusters: &[&str], now: Timestamp) {
        for &name in clusters {
            self.removed.insert(name.to_owned());
            self.since = whole_seconds(now);
        }
    }

    /// Removes confirmed clusters. The limit then starts over for the clusters that remain.
    pub(super) fn remove_confirmed(
        &mut self,
        input: &RemovalInput<'_, '_>,
        clusters: &[&str],
        now: Timestamp,
    ) {
        if !clusters.is_empty() {
            self.remove(clusters, now);
            self.allowed.clear();
            self.count_clusters(input);
        }
    }

    /// When the state will change with no new event.
    pub(super) fn next_change(&self, now: Timestamp) -> Option<Timestamp> {
        let expiry = self.used_confirmation.iter().map(|used| used.expires.0);
        expiry.chain(self.has_window().then(|| self.window_end())).filter(|&time| time > now).min()
    }

    /// `None` if there is nothing to remember.
    pub(super) fn into_status(self, block: Option<&RemovalBlock>) -> Option<RemovalStatus> {
        let is_empty = !self.has_window() && self.replacements.is_empty() && self.used_confirmation.is_none();
        let reselected = |(cluster, since)| ReselectedCluster { cluster, since: Time(since) };
        (block.is_some() || !is_empty).then(|| RemovalStatus {
            cluster_count: self.cluster_count.try_into().unwrap_or(i64::MAX),
            since: Time(self.since),
            allowed: Vec::from_iter(self.allowed),
            blocked: block.map(|block| block.clusters.clone()).unwrap_or_default(),
            gate: block.and_then(|block| block.gate.clone()),
            removed: Vec::from_iter(self.removed),
            reselected: self.reselected.into_iter().map(reselected).collect(),
            replacements: Vec::from_iter(self.replacements),
            used_confirmation: self.used_confirmation,
        })
    }

    /// Updates `cluster_count`, except while removals count against it: replacements would then raise the limit.
    fn count_clusters(&mut self, input: &RemovalInput<'_, '_>) {
        if self.allowed.is_empty() {
            let counts = |member: &&WorkloadCluster<'_>| {
                member.copy.is_some()
                    && !self.removed.contains(member.name)
                    && !self.replacements.contains(member.name)
            };
            self.cluster_count = input.clusters.iter().filter(counts).count();
        }
    }

    fn has_window(&self) -> bool {
        !(self.allowed.is_empty() && self.removed.is_empty() && self.reselected.is_empty())
    }

    fn window_end(&self) -> Timestamp {
        self.since.checked_add(REMOVAL_WINDOW).unwrap_or(Timestamp::MAX)
    }
}
