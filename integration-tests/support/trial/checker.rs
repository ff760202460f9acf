//! Checks a history of progressive rollouts. No I/O, and none of the product's code.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

/// What one write meant. A rollout is a replica set or an add-on, and its name is never used again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// The user put a cluster into the fleet that every rollout selects, or took it out.
    Selection {
        cluster: String,
        selected: bool,
    },
    /// The user gave a rollout this version of its template. Versions only rise.
    Wanted {
        rollout: String,
        version: u32,
    },
    Withdrawn {
        rollout: String,
    },
    /// `healthy` is what the agent says of this very version.
    Work {
        cluster: String,
        name: String,
        rollout: String,
        version: u32,
        healthy: bool,
    },
    /// A work is gone, or has been told to go.
    WorkRemoved {
        cluster: String,
        name: String,
    },
    /// A rollout's object is gone from a real cluster.
    ObjectRemoved {
        cluster: String,
        rollout: String,
    },
}

/// What the checker knows of one work.
struct Work {
    rollout: String,
    version: u32,
    healthy: bool,
    /// Whether the work takes a concurrency slot: from the write of a version until that version is first healthy,
    /// while the cluster is selected.
    holds_slot: bool,
    /// The work was unwanted at some time in its life. A removal that was decided then may come late.
    is_removable: bool,
}

/// Replays events, and finds those that exceed the concurrency limit, go back a version or remove a wanted work.
#[derive(Default)]
pub(crate) struct Checker {
    max_concurrency: usize,
    selected: BTreeSet<String>,
    wanted: BTreeMap<String, u32>,
    /// By cluster and name.
    works: BTreeMap<(String, String), Work>,
    /// How often a cluster was given a version.
    pub updates: usize,
    /// The most clusters that one version was under way on.
    pub peak_concurrency: usize,
}

impl Checker {
    pub(crate) fn new(max_concurrency: usize) -> Self {
        Self { max_concurrency, ..Self::default() }
    }

    /// Takes the next event, and fails with the invariant that the event violates.
    pub(crate) fn observe(&mut self, event: Event) -> Result<(), String> {
        match event {
            Event::Selection { cluster, selected: true } => drop(self.selected.insert(cluster)),
            Event::Selection { cluster, selected: false } => {
                self.mark_removable(|its_cluster, _| its_cluster == cluster);
                self.selected.remove(&cluster);
            }
            Event::Wanted { rollout, version } => drop(self.wanted.insert(rollout, version)),
            Event::Withdrawn { rollout } => {
                self.mark_removable(|_, work| work.rollout == rollout);
                self.wanted.remove(&rollout);
            }
            Event::Work { cluster, name, rollout, version, healthy } => {
                return self.write((cluster, name), &rollout, version, healthy);
            }
            Event::WorkRemoved { cluster, name } => {
                if let Some(work) =
                    self.works.remove(&(cluster.clone(), name)).filter(|work| !work.is_removable)
                {
                    return Err(format!("{cluster} is selected, and lost its work of {}", work.rollout));
                }
            }
            Event::ObjectRemoved { cluster, rollout } => {
                if self.work_of(&rollout, &cluster).is_some_and(|work| !work.is_removable) {
                    return Err(format!("{cluster} is selected, and lost its object of {rollout}"));
                }
            }
        }
        Ok(())
    }

    fn mark_removable(&mut self, concerns: impl Fn(&str, &Work) -> bool) {
        for ((cluster, _), work) in &mut self.works {
            if concerns(cluster, work) {
                work.is_removable = true;
                work.holds_slot = false;
            }
        }
    }

    fn write(
        &mut self,
        key: (String, String),
        rollout: &str,
        version: u32,
        healthy: bool,
    ) -> Result<(), String> {
        let cluster = key.0.clone();
        let is_wanted = self.selected.contains(&cluster) && self.wanted.contains_key(rollout);
        let has_one = self.work_of(rollout, &cluster).is_some();
        let may_go = match self.works.get_mut(&key) {
            Some(old) if version < old.version => {
                return Err(format!("version {version} of {rollout} went over {} on {cluster}", old.version));
            }
            Some(old) if version == old.version => {
                old.healthy = healthy;
                old.holds_slot = old.holds_slot && !healthy;
                return Ok(());
            }
            Some(old) => old.is_removable,
            None if has_one => return Err(format!("{cluster} has two works of {rollout}")),
            None => !is_wanted,
        };
        let holds_slot = is_wanted && !healthy;
        self.works.insert(
            key,
            Work { rollout: rollout.to_owned(), version, healthy, holds_slot, is_removable: may_go },
        );
        self.updates += 1;

        // A new version starts with all its concurrency slots free, whatever the one before left unfinished.
        let rivals = self
            .works
            .iter()
            .filter(|(_, work)| work.holds_slot && work.version == version && work.rollout == rollout);
        let rivals: Vec<_> = rivals.map(|((cluster, _), _)| cluster.as_str()).collect();
        self.peak_concurrency = self.peak_concurrency.max(rivals.len());
        if rivals.len() > self.max_concurrency {
            return Err(format!("version {version} of {rollout} is under way on {}", rivals.join(", ")));
        }
        Ok(())
    }

    fn work_of(&self, rollout: &str, cluster: &str) -> Option<&Work> {
        let from = self.works.range((cluster.to_owned(), String::new())..);
        from.take_while(|((its, _), _)| its == cluster)
            .map(|(_, work)| work)
            .find(|work| work.rollout == rollout)
    }

    pub(crate) fn selected(&self) -> &BTreeSet<String> {
        &self.selected
    }

    /// The selected clusters that are not healthy on this version.
    pub(crate) fn behind(&self, rollout: &str, version: u32) -> Vec<&str> {
        let is_done = |work: &Work| work.version == version && work.healthy;
        let clusters = self.selected.iter().map(String::as_str);
        clusters.filter(|cluster| !self.work_of(rollout, cluster).is_some_and(is_done)).collect()
    }

    /// Whether the history may end here: all that is wanted is healthy, and nothing else exists.
    pub(crate) fn converged(&self) -> Result<(), String> {
        for (rollout, &version) in &self.wanted {
            if let [first, others @ ..] = &self.behind(rollout, version)[..] {
                return Err(format!("{first} and {} more lack version {version} of {rollout}", others.len()));
            }
        }
        let mut works = self.works.iter();
        match works
            .find(|((on, _), work)| !self.selected.contains(on) || !self.wanted.contains_key(&work.rollout))
        {
            Some(((cluster, name), _)) => Err(format!("the work {cluster}/{name} is left over")),
            None => Ok(()),
        }
    }
}
