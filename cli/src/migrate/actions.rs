//! The writes of a takeover. Each is safe to repeat.

use anyhow::{Context, Result};
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::{Api, Resource};
use serde_json::json;
use windrose_api::object::{Object, meta};
use windrose_controller::{Key, Objects, simplify_api_error};
use windrose_install::operator::InstallKind;
use windrose_install::{PULL_SECRET, TLS_PROFILE};
use windrose_takeover::TakeoverAction;

use crate::install::target::{self, InstallTarget};

pub(super) async fn perform(
    target: &InstallTarget,
    action: &TakeoverAction,
    image: Option<&str>,
) -> Result<()> {
    let outcome = match action {
        TakeoverAction::Stop { deployment, .. } => {
            let api = Api::<Deployment>::namespaced(target.client.clone(), &deployment.namespace);
            let patch = Patch::Merge(json!({"spec": {"replicas": 0}}));
            api.patch_scale(&deployment.name, &PatchParams::default(), &patch)
                .await
                .map(drop)
                .map_err(simplify_api_error)
        }
        TakeoverAction::Delete { deployment, uid } => {
            let key = Key::new(deployment.namespace.as_str(), deployment.name.as_str());
            Objects::of::<Deployment>(&target.client)
                .delete(&key, uid, None)
                .await
                .map(drop)
                .map_err(simplify_api_error)
        }
        TakeoverAction::DeleteMutatingWebhooks(name) => {
            delete::<MutatingWebhookConfiguration>(target, name).await
        }
        TakeoverAction::DeleteValidatingWebhooks(name) => {
            delete::<ValidatingWebhookConfiguration>(target, name).await
        }
        TakeoverAction::ApplyOperator(side) => apply_operator(target, *side, image).await,
    };
    outcome.with_context(|| format!("cannot {action}"))
}

async fn delete<K: Resource<DynamicType = ()>>(target: &InstallTarget, name: &str) -> Result<()> {
    let objects = Objects::of::<K>(&target.client);
    let key = Key::new("", name);
    let Some(live) = objects.get::<PartialObjectMeta>(&key).await.map_err(simplify_api_error)? else {
        return Ok(());
    };
    objects
        .delete(&key, &live.metadata.uid.unwrap_or_default(), None)
        .await
        .map(drop)
        .map_err(simplify_api_error)
}

/// The new operator inherits the pull secret and TLS profile of OCM's, and the flag that keeps the hub's CRDs.
async fn apply_operator(target: &InstallTarget, side: InstallKind, image: Option<&str>) -> Result<()> {
    let (old_namespace, name) = side.ocm_operator();
    let namespace = side.operator_name();
    let predecessor = json!(target.get::<Deployment>(old_namespace, name).await?);
    let pull_secret =
        target::args(&predecessor).find_map(|arg| arg.strip_prefix("--image-pull-secret-name="));
    let secret = target.get::<Secret>(old_namespace, pull_secret.unwrap_or(PULL_SECRET)).await?;
    let secret =
        secret.map(|secret| Object::of(&Secret { metadata: meta(&namespace, PULL_SECRET), ..secret }));
    let profile = target.get::<ConfigMap>(old_namespace, TLS_PROFILE).await?;
    let profile =
        profile.map(|profile| Object::of(&ConfigMap { metadata: meta(&namespace, TLS_PROFILE), ..profile }));

    let (mut objects, _) = target.operator(side, image, None, target::keeps_crds(&predecessor)).await?;
    // The Deployment is applied last: the plan takes its presence as proof that all the other objects exist.
    let deployment = objects.pop();
    for object in objects.into_iter().chain(secret).chain(profile).chain(deployment) {
        target.apply(&object).await?;
    }
    Ok(())
}
