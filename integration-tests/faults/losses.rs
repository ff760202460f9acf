//! Judges what is deleted on the clusters while users make mistakes. No I/O, and none of the product's code.

use std::collections::{BTreeMap, BTreeSet};

/// Each app has a ConfigMap of this name, in a namespace named after the app.
pub(super) const WORKLOAD: &str = "workload";

#[derive(Default)]
pub(super) struct LossChecker {
    /// The clusters that have each app's workload. The other objects in these namespaces must never go.
    copies: BTreeMap<String, BTreeSet<String>>,
    /// How often a workload has left a cluster.
    pub removals: usize,
}

impl LossChecker {
    pub(super) fn of(apps: &[&str]) -> Self {
        Self { copies: apps.iter().map(|&app| (app.to_owned(), BTreeSet::new())).collect(), removals: 0 }
    }

    /// Takes the next write to a key in etcd, and says which promise it breaks.
    pub(super) fn observe(&mut self, key: &str, exists: bool) -> Result<(), String> {
        let (cluster, resource, app, name) = match key.split('/').skip(1).collect::<Vec<_>>()[..] {
            [cluster, _, "namespaces", app] => (cluster, "namespaces", app, app),
            [cluster, _, resource @ ("configmaps" | "persistentvolumeclaims"), app, name] => {
                (cluster, resource, app, name)
            }
            _ => return Ok(()),
        };
        let Some(copies) = self.copies.get_mut(app) else { return Ok(()) };
        match (name == WORKLOAD, exists) {
            (true, true) => drop(copies.insert(cluster.to_owned())),
            (true, false) => {
                copies.remove(cluster);
                self.removals += 1;
                if copies.is_empty() {
                    return Err(format!("{app} has lost its last copy, on {cluster}"));
                }
            }
            (false, true) => {}
            (false, false) => return Err(format!("{resource}/{name} of {app} was deleted on {cluster}")),
        }
        Ok(())
    }
}

#[test]
fn only_a_copy_that_is_not_the_last_may_go() {
    let mut losses = LossChecker::of(&["shop"]);
    for (key, exists, is_allowed) in [
        ("/a/registry/configmaps/shop/workload", true, true),
        ("/b/registry/configmaps/shop/workload", true, true),
        ("/a/registry/configmaps/shop/workload", false, true),
        ("/b/registry/configmaps/shop/workload", false, false),
        ("/a/registry/configmaps/shop/theirs", false, false),
        ("/a/registry/persistentvolumeclaims/shop/data", false, false),
        ("/a/registry/namespaces/shop", false, false),
        ("/a/registry/namespaces/other", false, true),
    ] {
        assert_eq!(losses.observe(key, exists).is_ok(), is_allowed, "{key} {exists}");
    }
}
