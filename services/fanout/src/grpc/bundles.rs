//! Reads bundles for the RPCs.

use std::collections::HashMap;

use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::Value;
use tokio::sync::Mutex;
use tonic::Status;
use windrose_api::work::{BundleRef, ManifestWorkReplicaSet};
use windrose_bundle::BundleContents;
use windrose_deploy::bundle_status;
use windrose_grpc_server::{Caller, Permission};
use windrose_hub_cache::{BundleStore, BundleStoreError};
use windrose_render::OpenBundle;

use super::RolloutApi;

/// Expands the specs of one hub namespace's works. It reads each bundle once.
pub(super) struct SpecExpander<'a> {
    bundles: &'a BundleStore,
    namespace: &'a str,
    by_name: Mutex<HashMap<String, BundleContents>>,
}

impl RolloutApi {
    /// The contents of the bundle that a caller's document names, if it names one.
    pub(super) async fn bundle_of(
        &self,
        caller: &Caller,
        replica_set: &DynamicObject,
    ) -> Result<Option<BundleContents>, Status> {
        let Some(bundle) = BundleRef::of(&replica_set.data["spec"]["manifestWorkTemplate"]) else {
            return Ok(None);
        };
        let namespace = replica_set.namespace().unwrap_or_default();
        let permission =
            Permission::to::<ManifestWorkReplicaSet>("patch", &namespace).named(&replica_set.name_any());
        caller.require(&permission).await?;
        Ok(Some(self.bundles.open(&namespace, &bundle.name).await.map_err(bundle_status)?.contents))
    }

    /// A template with the objects of its bundle, for listing what is removed. It has none if the bundle is lost, which
    /// must block neither a deletion nor the way back to another revision.
    pub(super) async fn with_known_objects(
        &self,
        namespace: &str,
        mut template: Value,
    ) -> Result<Value, Status> {
        match self.bundles.outlined(namespace, template.clone()).await {
            Err(BundleStoreError::Unusable(..)) => {
                BundleContents::default().outline_into(&mut template);
                Ok(template)
            }
            outlined => outlined.map_err(bundle_status),
        }
    }
}

impl<'a> SpecExpander<'a> {
    pub(super) fn new(bundles: &'a BundleStore, namespace: &'a str) -> Self {
        Self { bundles, namespace, by_name: Mutex::default() }
    }

    /// For a bundle that is not stored yet.
    pub(super) fn add(&mut self, bundle: &OpenBundle) {
        self.by_name.get_mut().insert(bundle.name.clone(), bundle.contents.clone());
    }

    /// The JSON of `spec` with inline manifests.
    pub(super) async fn expand(&self, spec: &Value) -> Result<String, Status> {
        let Some(BundleRef { name, .. }) = BundleRef::of(spec) else { return Ok(spec.to_string()) };
        let mut by_name = self.by_name.lock().await;
        if !by_name.contains_key(&name) {
            let bundle = self.bundles.open(self.namespace, &name).await.map_err(bundle_status)?;
            by_name.insert(name.clone(), bundle.contents);
        }
        let contents = by_name.get(&name).cloned().unwrap_or_default();
        windrose_render::expand(spec, contents).map_err(Status::failed_precondition)
    }
}
