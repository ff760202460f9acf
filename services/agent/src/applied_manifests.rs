//! Remembers which manifest was last applied to each object of a work.
//!
//! An object that has completed is not written again, and may be gone. So only these hashes can tell whether a later
//! generation has a manifest that was never applied.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use windrose_api::hash;

use crate::work::Manifest;

/// On the AppliedManifestWork of a work that can complete: its [`AppliedManifests`], as JSON.
pub(crate) const APPLIED_MANIFESTS_ANNOTATION: &str = "windrose.dev/applied-manifests";

/// The hash of each applied manifest, by the hash of its object's name. Both are short, so that the largest work fits
/// in an annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AppliedManifests(BTreeMap<String, String>);

impl AppliedManifests {
    pub(crate) fn contains(&self, manifest: &Manifest) -> bool {
        self.0.get(&name_hash(manifest)) == Some(&content_hash(manifest))
    }

    /// Whether an object was applied that is not among `manifests`.
    pub(crate) fn has_objects_outside(&self, manifests: &[Manifest]) -> bool {
        let names: HashSet<_> = manifests.iter().map(name_hash).collect();
        self.0.keys().any(|stored| !names.contains(stored))
    }

    pub(crate) fn add(&mut self, manifest: &Manifest) {
        self.0.insert(name_hash(manifest), content_hash(manifest));
    }

    pub(crate) fn retain(&mut self, manifests: &[Manifest]) {
        let names: HashSet<_> = manifests.iter().map(name_hash).collect();
        self.0.retain(|stored, _| names.contains(stored));
    }
}

fn name_hash(Manifest { identity: id, .. }: &Manifest) -> String {
    let hash = hash::of_bytes(format!("{}/{}/{}/{}", id.group, id.kind, id.namespace, id.name));
    hash.chars().take(12).collect()
}

fn content_hash(manifest: &Manifest) -> String {
    manifest.content_hash().chars().take(8).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::value::RawValue;

    use super::*;

    fn manifest(text: &str) -> Manifest {
        Manifest::new(RawValue::from_string(text.to_owned()).unwrap())
    }

    #[test]
    fn the_stored_form_knows_a_manifest_however_it_is_spelt() {
        let applied: AppliedManifests = serde_json::from_str(r#"{"62fdf98642be": "9980d9f3"}"#).unwrap();
        let same = manifest(r#"{"metadata": {"name": "a"}, "kind": "Job", "apiVersion": "batch/v1"}"#);
        let changed = manifest(r#"{"apiVersion":"batch/v1","kind":"Job","metadata":{"name":"a"},"spec":{}}"#);
        let other = manifest(r#"{"apiVersion":"batch/v1","kind":"Job","metadata":{"name":"b"}}"#);
        assert_eq!(
            [&same, &changed, &other].map(|manifest| applied.contains(manifest)),
            [true, false, false]
        );
        assert_eq!([changed, other].map(|manifest| applied.has_objects_outside(&[manifest])), [false, true]);
    }
}
