//! Deletes the bundles that no replica set, revision or work names.
//!
//! A bundle's objects are first marked as unused, and deleted a grace period later if they are still unused and
//! unchanged. A deploy stores its bundle before the replica set names it, and a restore may bring them back in any
//! order. The grace period covers both, and storing a bundle again removes the mark. No cache is trusted.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::json;
use windrose_api::work::{
    BUNDLE_LABEL, BundleRef, DELIVERY_ANNOTATION, ManifestWork, ManifestWorkReplicaSet, Source,
    VARIANTS_ANNOTATION, credentials_bundle,
};
use windrose_controller::{Key, Objects, Peers, Preconditions, Queue, Requeue};
use windrose_hub_cache::{BUNDLE_OWNER_LABEL, BundleStore, RevisionSecrets, UNUSED_SINCE_ANNOTATION};

/// How many times the bundles are checked in one grace period.
const CHECKS_PER_GRACE_PERIOD: u32 = 8;

pub(crate) struct BundleCollector {
    store: BundleStore,
    revisions: RevisionSecrets,
    replica_sets: Objects,
    works: Objects,
    grace_period: Duration,
}

/// What to do with one of a bundle's objects.
#[derive(Debug, PartialEq)]
enum Collection {
    Leave,
    /// Set or remove the mark.
    Mark(Option<Timestamp>),
    Delete,
}

impl BundleCollector {
    /// `namespace` is the one that Windrose runs in.
    pub(crate) fn new(client: &Client, namespace: &str, grace_period: Duration) -> Self {
        Self {
            store: BundleStore::new(client, namespace),
            revisions: RevisionSecrets::new(client, namespace),
            replica_sets: Objects::of::<ManifestWorkReplicaSet>(client),
            works: Objects::of::<ManifestWork>(client),
            grace_period,
        }
    }

    /// Collects on one replica, for as long as the future is polled.
    pub(crate) async fn run(self, peers: &Peers) {
        const KEY: &str = "bundles";
        let (queue, runner) = Queue::new("bundle-gc");
        queue.add(KEY);
        runner.shared(peers, || vec![KEY]).run(1, |_| self.collect()).await;
    }

    async fn collect(&self) -> Result<Requeue> {
        // Listed before their users, so a bundle that is stored again meanwhile has a newer resource version.
        let stored = self.store.list().await.context("listing the bundles")?;
        let unused =
            self.unused(stored.iter().filter_map(|(_, metadata)| bundle_of(metadata)).collect()).await?;
        let grace_period = SignedDuration::try_from(self.grace_period).unwrap_or(SignedDuration::MAX);
        for (objects, metadata) in &stored {
            let key = Key::of(metadata);
            let seen = Preconditions::of(metadata);
            let is_unused = bundle_of(metadata).is_some_and(|name| unused.contains(name));
            match decide(metadata, is_unused, grace_period, Timestamp::now()) {
                Collection::Leave => {}
                Collection::Mark(since) => {
                    let patch = json!({"metadata": {"annotations": {UNUSED_SINCE_ANNOTATION: since}}});
                    // After a conflict, the next check decides anew.
                    let _ =
                        objects.merge(&key, seen, patch).await.with_context(|| format!("marking {key}"))?;
                }
                Collection::Delete => {
                    let deleted = objects.delete(&key, seen.uid, Some(seen.resource_version)).await;
                    deleted.with_context(|| format!("deleting {key}"))?;
                }
            }
        }
        Ok(Requeue::After(self.grace_period / CHECKS_PER_GRACE_PERIOD))
    }

    /// Asks in the order in which a name travels: from a replica set to its revisions, and on to the works.
    async fn unused<'a>(&self, mut bundles: BTreeSet<&'a str>) -> Result<HashSet<&'a str>> {
        #[derive(Deserialize)]
        struct ReplicaSet {
            metadata: ObjectMeta,
            spec: Spec,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec {
            manifest_work_template: Option<Template>,
            source: Option<Source>,
        }
        #[derive(Deserialize)]
        struct Template {
            bundle: Option<BundleRef>,
        }

        if bundles.is_empty() {
            return Ok(HashSet::new());
        }
        // An undo copies a name back from a revision, which is then pruned. So the replica sets are listed twice.
        let in_replica_sets = async || {
            let all =
                self.replica_sets.list::<ReplicaSet>("", "").await.context("listing the replica sets")?;
            let mut names = HashSet::new();
            for ReplicaSet { metadata, spec } in all {
                let annotations = metadata.annotations.unwrap_or_default();
                names.extend(annotations.get(DELIVERY_ANNOTATION).and_then(|json| credentials_bundle(json)));
                let bundle = spec.manifest_work_template.and_then(|template| template.bundle);
                let of_source = spec.source.iter().flat_map(Source::bundle_names);
                names.extend(bundle.iter().flat_map(BundleRef::names).chain(of_source).map(str::to_owned));
            }
            anyhow::Ok(names)
        };
        in_replica_sets().await?.iter().for_each(|name| _ = bundles.remove(name.as_str()));
        let revisions = self.revisions.list(&format!("{BUNDLE_LABEL},!{BUNDLE_OWNER_LABEL}")).await;
        for revision in &revisions.context("listing the revisions")? {
            let variants = revision.annotations.as_ref().and_then(|all| all.get(VARIANTS_ANNOTATION));
            for name in variants.into_iter().flat_map(|names| names.split(',')).chain(bundle_of(revision)) {
                bundles.remove(name);
            }
        }
        if !bundles.is_empty() {
            in_replica_sets().await?.iter().for_each(|name| _ = bundles.remove(name.as_str()));
        }
        let mut unused = HashSet::new();
        for name in bundles {
            let works = self.works.list_metadata("", &format!("{BUNDLE_LABEL}={name}")).await;
            if works.context("listing the works")?.is_empty() {
                unused.insert(name);
            }
        }
        Ok(unused)
    }
}

fn bundle_of(metadata: &ObjectMeta) -> Option<&str> {
    metadata.labels.as_ref()?.get(BUNDLE_LABEL).map(String::as_str)
}

/// An object from a backup may have an old mark, so it must also have existed for the grace period.
fn decide(
    metadata: &ObjectMeta,
    is_unused: bool,
    grace_period: SignedDuration,
    now: Timestamp,
) -> Collection {
    let mark = metadata.annotations.as_ref().and_then(|annotations| annotations.get(UNUSED_SINCE_ANNOTATION));
    let created = metadata.creation_timestamp.as_ref().map_or(now, |time| time.0);
    match (is_unused, mark.and_then(|since| since.parse::<Timestamp>().ok())) {
        (false, _) if mark.is_some() => Collection::Mark(None),
        (true, None) => Collection::Mark(Some(now)),
        (true, Some(since)) if now.duration_since(since.max(created)) >= grace_period => Collection::Delete,
        _ => Collection::Leave,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_was_unused_and_present_for_the_whole_grace_period_is_deleted() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (created, marked, is_unused, expected) in [
            (0, None, false, Collection::Leave),
            (0, None, true, Collection::Mark(Some(at(100)))),
            (0, Some(95), true, Collection::Leave),
            (0, Some(90), true, Collection::Delete),
            (0, Some(90), false, Collection::Mark(None)),
            (95, Some(0), true, Collection::Leave),
        ] {
            let annotations = marked.map(|second| json!({UNUSED_SINCE_ANNOTATION: at(second)}));
            let metadata = json!({"creationTimestamp": at(created), "annotations": annotations});
            let metadata = serde_json::from_value(metadata).unwrap();
            assert_eq!(decide(&metadata, is_unused, SignedDuration::from_secs(10), at(100)), expected);
        }
    }
}
