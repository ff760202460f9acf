//! Reads bundles for the RPCs.

use std::collections::HashMap;

use futures::future::OptionFuture;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;
use tonic::Status;
use windrose_api::work::{BundleRef, ManifestWorkReplicaSet, SealedSecrets, SecretRef, mask_texts};
use windrose_bundle::{BundleContents, BundleDownload};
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

    /// A revision's template with an outline of each object that it names, for listing what is removed. `revision` has
    /// the spec's `REVISION_FIELDS`.
    pub(super) async fn with_all_objects(
        &self,
        namespace: &str,
        revision: &Value,
    ) -> Result<Value, BundleStoreError> {
        let template = self.bundles.outlined(namespace, revision["manifestWorkTemplate"].clone()).await?;
        Ok(with_referenced_secrets(template, revision))
    }

    /// Like [`Self::with_all_objects`], but a lost bundle counts as empty. It must block neither a deletion nor the way
    /// back to another revision.
    pub(super) async fn with_known_objects(
        &self,
        namespace: &str,
        revision: &Value,
    ) -> Result<Value, Status> {
        match self.with_all_objects(namespace, revision).await {
            Err(BundleStoreError::Unusable(..)) => {
                let mut template = revision["manifestWorkTemplate"].clone();
                BundleContents::default().outline_into(&mut template);
                Ok(with_referenced_secrets(template, revision))
            }
            outlined => outlined.map_err(bundle_status),
        }
    }
}

fn with_referenced_secrets(mut template: Value, revision: &Value) -> Value {
    let references = Vec::deserialize(&revision["secretRefs"]).unwrap_or_default();
    if let Some(Value::Array(manifests)) = template.pointer_mut("/workload/manifests") {
        manifests.extend(SecretRef::missing_targets(&references, manifests.iter()));
    }
    template
}

/// What identifies an object stays, as any status shows it too.
fn with_texts_masked(spec: &str, texts: &[String]) -> String {
    let mut spec: Value = spec.parse().unwrap_or_default();
    for list in ["/workload/manifests", "/lifecycle/hooks"] {
        let manifests = spec.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
        for manifest in manifests.filter(|manifest| manifest["kind"] != "Secret") {
            let kept = ["/apiVersion", "/kind", "/metadata/namespace", "/metadata/name"]
                .map(|path| (path, manifest.pointer(path).cloned()));
            mask_strings(manifest, texts);
            for (path, value) in kept {
                manifest.pointer_mut(path).into_iter().zip(value).for_each(|(field, value)| *field = value);
            }
        }
    }
    spec.to_string()
}

fn mask_strings(json: &mut Value, texts: &[String]) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(|item| mask_strings(item, texts)),
        Value::Object(fields) => fields.values_mut().for_each(|field| mask_strings(field, texts)),
        Value::String(text) => *text = mask_texts(text, texts),
        _ => {}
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

    /// The JSON of `spec` with inline manifests, in which the data of Secrets is readable. Secret values in other
    /// objects are masked.
    pub(super) async fn expand(&self, spec: &Value) -> Result<String, Status> {
        let bundle = OptionFuture::from(BundleRef::of(spec).map(|bundle| self.contents(bundle.name)));
        let secrets = OptionFuture::from(SealedSecrets::of(spec).map(|sealed| self.secrets(sealed)));
        match (bundle.await.transpose()?, secrets.await.transpose()?) {
            (None, None) => Ok(spec.to_string()),
            (bundle, secrets) => {
                let texts = bundle.as_ref().map(|bundle| bundle.secret_texts.clone()).unwrap_or_default();
                let expanded =
                    windrose_render::expand(spec, bundle, secrets).map_err(Status::failed_precondition)?;
                Ok(if texts.is_empty() { expanded } else { with_texts_masked(&expanded, &texts) })
            }
        }
    }

    async fn contents(&self, name: String) -> Result<BundleContents, Status> {
        let mut by_name = self.by_name.lock().await;
        if !by_name.contains_key(&name) {
            let bundle = self.bundles.open(self.namespace, &name).await.map_err(bundle_status)?;
            by_name.insert(name.clone(), bundle.contents);
        }
        Ok(by_name.get(&name).cloned().unwrap_or_default())
    }

    /// Those that were encrypted under a naming key that is lost count as none.
    async fn secrets(
        &self,
        SealedSecrets { name, data, .. }: SealedSecrets,
    ) -> Result<BundleContents, Status> {
        let key = self.bundles.naming_key().await.map_err(bundle_status)?.key_of(self.namespace, &name);
        Ok(BundleDownload::from_base64(&data).open(&name, &key).unwrap_or_default())
    }
}
