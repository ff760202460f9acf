//! Which replica sets depend on which.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use windrose_controller::Key;
use windrose_fleet::ReplicaSet;

/// For each set, whether it exists or not, those that name it in `dependsOn`.
#[derive(Default)]
pub(crate) struct Dependents(HashMap<Key, BTreeSet<Key>>);

impl Dependents {
    pub(crate) fn update(&mut self, key: &Key, old: Option<&ReplicaSet>, new: Option<&ReplicaSet>) {
        let named = |set: Option<&ReplicaSet>| -> Vec<_> {
            let names = set.into_iter().flat_map(|set| &set.depends_on);
            names.map(|name| Key::new(key.namespace.clone(), name.clone())).collect()
        };
        for dependency in named(old) {
            if self.0.get_mut(&dependency).is_some_and(|all| all.remove(key) && all.is_empty()) {
                self.0.remove(&dependency);
            }
        }
        for dependency in named(new) {
            self.0.entry(dependency).or_default().insert(key.clone());
        }
    }

    pub(crate) fn of(&self, key: &Key) -> impl Iterator<Item = &Key> {
        self.0.get(key).into_iter().flatten()
    }
}

/// A search for a way from a set back to itself. The caller supplies the edges, from memory or live.
pub(crate) struct CycleSearch {
    start: Arc<str>,
    reached_from: HashMap<Arc<str>, Arc<str>>,
    unvisited: VecDeque<Arc<str>>,
}

impl CycleSearch {
    pub(crate) fn new(start: Arc<str>) -> Self {
        Self { reached_from: HashMap::new(), unvisited: [start.clone()].into(), start }
    }

    /// The next set whose dependencies are needed.
    pub(crate) fn next_set(&mut self) -> Option<Arc<str>> {
        self.unvisited.pop_front().filter(|_| !self.reached_from.contains_key(&self.start))
    }

    pub(crate) fn visit(&mut self, set: &Arc<str>, dependencies: &[Arc<str>]) {
        for dependency in dependencies {
            if !self.reached_from.contains_key(dependency) {
                self.reached_from.insert(dependency.clone(), set.clone());
                self.unvisited.push_back(dependency.clone());
            }
        }
    }

    /// Like `a -> b -> a`.
    pub(crate) fn cycle(&self) -> Option<String> {
        let back = std::iter::successors(self.reached_from.get(&self.start), |&it| {
            self.reached_from.get(it).filter(|_| *it != self.start)
        });
        let mut path: Vec<_> = std::iter::once(&self.start).chain(back).map(|it| &**it).collect();
        path.reverse();
        (path.len() > 1).then(|| path.join(" -> "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_way_back_to_the_set_itself_is_its_cycle() {
        for (edges, expected) in [
            ("ab ac bd cd", None),
            ("ab bc cb", None),
            ("aa", Some("a -> a")),
            ("ab ax bc cb ca", Some("a -> b -> c -> a")),
        ] {
            let mut search = CycleSearch::new("a".into());
            while let Some(set) = search.next_set() {
                let named = edges.split(' ').filter_map(|edge| edge.strip_prefix(&*set)).map(Arc::from);
                search.visit(&set, &named.collect::<Vec<_>>());
            }
            assert_eq!(search.cycle().as_deref(), expected, "{edges}");
        }
    }
}
