//! Whether a replica set or an add-on depends on itself.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

/// A breadth-first search for a dependency cycle through one name. The caller supplies the edges, so it can read them
/// from the API server.
pub struct CycleSearch {
    start: Arc<str>,
    reached_from: HashMap<Arc<str>, Arc<str>>,
    unvisited: VecDeque<Arc<str>>,
}

impl CycleSearch {
    pub fn new(start: Arc<str>) -> Self {
        Self { reached_from: HashMap::new(), unvisited: [start.clone()].into(), start }
    }

    /// The whole search, over edges that are in memory.
    pub fn run<'a, T: AsRef<str> + 'a>(
        start: &str,
        dependencies: impl Fn(&str) -> &'a [T],
    ) -> Option<String> {
        let mut search = Self::new(start.into());
        while let Some(name) = search.next_name() {
            search.visit(&name, dependencies(&name));
        }
        search.cycle()
    }

    /// The next name to pass to [`CycleSearch::visit`]. `None` when the search has ended.
    pub fn next_name(&mut self) -> Option<Arc<str>> {
        self.unvisited.pop_front().filter(|_| !self.reached_from.contains_key(&self.start))
    }

    pub fn visit(&mut self, name: &Arc<str>, dependencies: &[impl AsRef<str>]) {
        for dependency in dependencies.iter().map(AsRef::as_ref) {
            if !self.reached_from.contains_key(dependency) {
                self.reached_from.insert(dependency.into(), name.clone());
                self.unvisited.push_back(dependency.into());
            }
        }
    }

    /// The cycle that was found, like `a -> b -> a`.
    pub fn cycle(&self) -> Option<String> {
        let back = std::iter::successors(self.reached_from.get(&self.start), |&name| {
            self.reached_from.get(name).filter(|_| *name != self.start)
        });
        let mut path: Vec<_> = std::iter::once(&self.start).chain(back).map(|name| &**name).collect();
        path.reverse();
        (path.len() > 1).then(|| path.join(" -> "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_way_back_to_the_start_is_its_cycle() {
        for (edges, expected) in [
            ("ab ac bd cd", None),
            ("ab bc cb", None),
            ("aa", Some("a -> a")),
            ("ab ax bc cb ca", Some("a -> b -> c -> a")),
        ] {
            let mut graph = HashMap::<_, Vec<_>>::new();
            for (from, to) in edges.split(' ').map(|edge| edge.split_at(1)) {
                graph.entry(from).or_default().push(to);
            }
            let cycle = CycleSearch::run("a", |name| graph.get(name).map_or(&[], Vec::as_slice));
            assert_eq!(cycle.as_deref(), expected, "{edges}");
        }
    }
}
