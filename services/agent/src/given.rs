//! Which manifest each object of a work was last given.
//!
//! What has run to its end is not written again, and may be gone. So only this can tell whether a later
//! generation asks for something that never happened.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use windrose_api::digest;

use crate::work::Manifest;

/// On the AppliedManifestWork of a work that can complete: a [`Given`], as JSON.
pub(crate) const GIVEN_ANNOTATION: &str = "windrose.dev/applied-manifests";

/// Digests of manifests, by digests of their names. Short ones let the largest work fit in an annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Given(BTreeMap<String, String>);

impl Given {
    pub(crate) fn has(&self, manifest: &Manifest) -> bool {
        self.0.get(&name(manifest)) == Some(&content(manifest))
    }

    /// Whether it knows an object that none of these names.
    pub(crate) fn exceeds(&self, manifests: &[Manifest]) -> bool {
        let names: HashSet<_> = manifests.iter().map(name).collect();
        self.0.keys().any(|it| !names.contains(it))
    }

    pub(crate) fn add(&mut self, manifest: &Manifest) {
        self.0.insert(name(manifest), content(manifest));
    }

    pub(crate) fn keep_only(&mut self, manifests: &[Manifest]) {
        let names: HashSet<_> = manifests.iter().map(name).collect();
        self.0.retain(|it, _| names.contains(it));
    }
}

fn name(Manifest { identity: it, .. }: &Manifest) -> String {
    let whole = digest::of_bytes(format!("{}/{}/{}/{}", it.group, it.kind, it.namespace, it.name));
    whole.chars().take(12).collect()
}

fn content(manifest: &Manifest) -> String {
    manifest.digest().chars().take(8).collect()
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
        let given: Given = serde_json::from_str(r#"{"62fdf98642be": "9980d9f3"}"#).unwrap();
        let same = manifest(r#"{"metadata": {"name": "a"}, "kind": "Job", "apiVersion": "batch/v1"}"#);
        let changed = manifest(r#"{"apiVersion":"batch/v1","kind":"Job","metadata":{"name":"a"},"spec":{}}"#);
        let other = manifest(r#"{"apiVersion":"batch/v1","kind":"Job","metadata":{"name":"b"}}"#);
        assert_eq!([&same, &changed, &other].map(|it| given.has(it)), [true, false, false]);
        assert_eq!([changed, other].map(|it| given.exceeds(&[it])), [false, true]);
    }
}
