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
use windrose_controller::{Key, Objects, plain};
use windrose_install::operator::Side;
use windrose_install::{PULL_SECRET, TLS_PROFILE};
use windrose_takeover::Action;

use crate::install::target::{self, Target};

pub(super) async fn perform(target: &Target, action: &Action, image: Option<&str>) -> Result<()> {
    let outcome = match action {
        Action::Stop { deployment, .. } => {
            let api = Api::<Deployment>::namespaced(target.client.clone(), &deployment.namespace);
            let patch = Patch::Merge(json!({"spec": {"replicas": 0}}));
            api.patch_scale(&deployment.name, &PatchParams::default(), &patch).await.map(drop).map_err(plain)
        }
        Action::Delete { deployment, uid } => {
            let key = Key::new(deployment.namespace.as_str(), deployment.name.as_str());
            Objects::of::<Deployment>(&target.client).delete(&key, uid, None).await.map(drop).map_err(plain)
        }
        Action::DeleteMutatingWebhooks(name) => delete::<MutatingWebhookConfiguration>(target, name).await,
        Action::DeleteValidatingWebhooks(name) => {
            delete::<ValidatingWebhookConfiguration>(target, name).await
        }
        Action::ApplyOperator(side) => apply_operator(target, *side, image).await,
    };
    outcome.with_context(|| format!("cannot {action}"))
}

async fn delete<K: Resource<DynamicType = ()>>(target: &Target, name: &str) -> Result<()> {
    let objects = Objects::of::<K>(&target.client);
    let key = Key::new("", name);
    let Some(live) = objects.get::<PartialObjectMeta>(&key).await.map_err(plain)? else { return Ok(()) };
    objects.delete(&key, &live.metadata.uid.unwrap_or_default(), None).await.map(drop).map_err(plain)
}

/// It inherits what its predecessor passed on to pods, and the flag that guards the hub's CRDs.
async fn apply_operator(target: &Target, side: Side, image: Option<&str>) -> Result<()> {
    let (old_home, name) = side.other_operator();
    let home = side.name();
    let predecessor = json!(target.get::<Deployment>(old_home, name).await?);
    let pull_secret = target::args(&predecessor).find_map(|it| it.strip_prefix("--image-pull-secret-name="));
    let secret = target.get::<Secret>(old_home, pull_secret.unwrap_or(PULL_SECRET)).await?;
    let secret = secret.map(|it| Object::of(&Secret { metadata: meta(&home, PULL_SECRET), ..it }));
    let profile = target.get::<ConfigMap>(old_home, TLS_PROFILE).await?;
    let profile = profile.map(|it| Object::of(&ConfigMap { metadata: meta(&home, TLS_PROFILE), ..it }));

    let (mut objects, _) = target.operator(side, image, None, target::keeps_crds(&predecessor)).await?;
    // The Deployment stays last: the plan takes it for proof of all the rest.
    let deployment = objects.pop();
    for object in objects.into_iter().chain(secret).chain(profile).chain(deployment) {
        target.apply(&object).await?;
    }
    Ok(())
}
