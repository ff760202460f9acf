//! Where an app's objects are stored: inline in its replica set, or in a bundle.

use std::borrow::Cow;
use std::collections::HashSet;

use serde_json::Value;
use serde_json::value::to_raw_value;
use tonic::Status;
use windrose_api::work::BundleRef;
use windrose_app_files::{AppFiles, AppObject, without_empty_metadata};
use windrose_bundle::{BundleContents, PackedBundle};
use windrose_hub_cache::{BundleStore, BundleStoreError};
use windrose_render::OpenBundle;

use crate::stored::{StoredApp, deferred_hooks, manifests};

/// Up to this size an app may stay inline, where `kubectl` can read and edit it. Each cluster then costs a copy.
const MAX_INLINE_BYTES: usize = 32 << 10;

/// What a deploy writes into the template for its objects.
pub(crate) struct AppContent {
    /// `workload.manifests`.
    pub manifests: Vec<Value>,
    pub bundle: Option<AppBundle>,
    /// The stored replica set has the same objects.
    pub is_same_version: bool,
}

pub(crate) struct AppBundle {
    pub reference: BundleRef,
    pub contents: BundleContents,
    /// `None` if the hub has the bundle, intact.
    pub packed: Option<PackedBundle>,
}

/// A hook needs a bundle so that an agent which would create it as an ordinary object never gets it.
fn needs_bundle(objects: &[AppObject], contents: &BundleContents) -> bool {
    let is_secret = |object: &AppObject| object.identity.0[..2] == ["", "Secret"];
    contents.bytes() > MAX_INLINE_BYTES
        || objects.iter().any(|object| is_secret(object) || object.directives.hook.is_some())
}

impl AppContent {
    /// The bundle, unless the hub had it already.
    pub(crate) fn into_new_bundle(self) -> Option<OpenBundle> {
        let AppBundle { contents, packed, .. } = self.bundle?;
        let packed = packed?;
        Some(OpenBundle { name: packed.name, storage_namespace: String::new(), key: packed.key, contents })
    }

    /// The text of each object.
    pub(crate) fn objects(&self) -> Cow<'_, BundleContents> {
        let manifests = self.manifests.iter().filter_map(|manifest| to_raw_value(manifest).ok());
        let inline = || BundleContents::new(manifests.collect(), Vec::new());
        self.bundle.as_ref().map_or_else(|| Cow::Owned(inline()), |bundle| Cow::Borrowed(&bundle.contents))
    }

    /// What the app has now, for one whose source writes it.
    pub(crate) fn of_stored(stored: &StoredApp) -> Self {
        let contents = stored.contents().cloned().unwrap_or_default();
        let bundle =
            BundleRef::of(stored.template()).map(|reference| AppBundle { reference, contents, packed: None });
        Self { manifests: manifests(stored.template()).to_vec(), bundle, is_same_version: true }
    }

    /// `objects` are those of the `contents`. Stores nothing of them.
    pub(crate) async fn new(
        (objects, contents): (&[AppObject], BundleContents),
        stored: &StoredApp,
        bundles: &BundleStore,
        namespace: &str,
    ) -> Result<Self, Status> {
        let template = stored.template();
        let stored_name = BundleRef::of(template).map(|bundle| bundle.name);
        let is_same_as_inline = stored_name.is_none() && is_same_as_inline(&contents, template);
        if !needs_bundle(objects, &contents) {
            // Another order of the same objects is no new revision.
            let manifests =
                if is_same_as_inline { manifests(template).to_vec() } else { parsed(&contents).collect() };
            return Ok(Self { manifests, bundle: None, is_same_version: is_same_as_inline });
        }
        // The stored name stays, even if packing would now give another, since a new name starts a rollout.
        let (name, packed) = match stored_name.clone().filter(|_| stored.contents() == Some(&contents)) {
            Some(name) => (name, None),
            None => {
                let packed = bundles.pack(namespace, contents.clone()).await.map_err(to_status)?;
                (packed.name.clone(), Some(packed))
            }
        };
        let is_same_version = is_same_as_inline || stored_name.as_ref() == Some(&name);
        let (reference, manifests) = AppFiles::in_bundle(objects, name);
        Ok(Self { manifests, is_same_version, bundle: Some(AppBundle { reference, contents, packed }) })
    }
}

/// The status for a bundle that an RPC needs.
#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
pub fn to_status(error: BundleStoreError) -> Status {
    match error {
        BundleStoreError::Unusable(..) => Status::failed_precondition(error.to_string()),
        BundleStoreError::Unavailable(_) => Status::unavailable(error.to_string()),
    }
}

fn parsed(contents: &BundleContents) -> impl Iterator<Item = Value> {
    contents.all().map(|manifest| manifest.get().parse().unwrap_or_default())
}

/// Whether the template has these objects, in any order.
fn is_same_as_inline(contents: &BundleContents, template: &Value) -> bool {
    let stored: HashSet<_> = manifests(template)
        .iter()
        .chain(deferred_hooks(template))
        .cloned()
        .map(without_empty_metadata)
        .collect();
    stored.len() == contents.all().count() && parsed(contents).all(|manifest| stored.contains(&manifest))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_small_app_with_no_secret_and_no_hook_stays_inline() {
        let hook = json!({"annotations": {"helm.sh/hook": "post-install"}});
        for (manifest, expected) in [
            (json!({"apiVersion": "v1", "kind": "ConfigMap"}), false),
            (json!({"apiVersion": "example.com/v1", "kind": "Secret"}), false),
            (json!({"apiVersion": "v1", "kind": "Secret"}), true),
            (json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": hook}), true),
            (json!({"apiVersion": "v1", "kind": "ConfigMap", "data": "x".repeat(MAX_INLINE_BYTES)}), true),
        ] {
            let manifests = vec![to_raw_value(&manifest).unwrap()];
            let objects = [AppObject::new(manifest)];
            assert_eq!(
                needs_bundle(&objects, &BundleContents::new(manifests, Vec::new())),
                expected,
                "{}",
                objects[0].identity
            );
        }
    }
}
