//! A placement decides which clusters come before an approval gate, so only approvers may change or delete it.

use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::IgnoredAny;
use windrose_api::addon::{ClusterManagementAddOn, InstallStrategy};
use windrose_api::work::{APPROVE_VERB, FieldError, ManifestWorkReplicaSet, PlacementRef};
use windrose_controller::Objects;

use crate::review::{AdmissionRequest, AdmissionResult};

/// The fields of a ManifestWorkReplicaSet that this check needs.
#[derive(Deserialize)]
struct PartialReplicaSet {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PartialReplicaSetSpec,
    #[serde(default)]
    status: PartialReplicaSetStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartialReplicaSetSpec {
    placement_refs: Vec<PlacementRef>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartialReplicaSetStatus {
    history: Vec<IgnoredAny>,
}

impl PartialReplicaSet {
    /// Any of a gated rollout's placements could move clusters in front of the gate. A rollout that has never started
    /// may still be waiting for its placements, so creating them is allowed.
    fn is_gated_by(&self, placement: &str, is_new: bool) -> bool {
        let references = &self.spec.placement_refs;
        let mut gates = references.iter().flat_map(|reference| &reference.rollout_strategy.gates);
        gates.any(|gate| gate.approval)
            && references.iter().any(|reference| reference.name == placement)
            && !(is_new && self.status.history.is_empty())
    }
}

/// The fields of a ClusterManagementAddOn that this check needs.
#[derive(Deserialize)]
struct PartialAddon {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: PartialAddonSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartialAddonSpec {
    install_strategy: InstallStrategy,
}

impl PartialAddon {
    fn is_gated_by(&self, namespace: &str, placement: &str) -> bool {
        let references = &self.spec.install_strategy.placements;
        let mut gates = references.iter().flat_map(|reference| &reference.rollout_strategy.gates);
        gates.any(|gate| gate.approval)
            && references
                .iter()
                .any(|reference| reference.namespace == namespace && reference.name == placement)
    }
}

pub(crate) async fn check(client: &Client, review: &AdmissionRequest) -> kube::Result<AdmissionResult> {
    let placement = review.subject()["metadata"]["name"].as_str().unwrap_or_default();
    let rollouts = Objects::of::<ManifestWorkReplicaSet>(client);
    let rollouts =
        rollouts.empty_if_unserved(rollouts.list::<PartialReplicaSet>(&review.namespace, "").await).await?;
    let addons = Objects::of::<ClusterManagementAddOn>(client);
    let addons = addons.empty_if_unserved(addons.list::<PartialAddon>("", "").await).await?;
    let gated_rollouts = rollouts
        .into_iter()
        .filter(|rollout| rollout.is_gated_by(placement, review.old_object.is_null()))
        .map(|rollout| ("rollout", approval_of::<ManifestWorkReplicaSet>(rollout.metadata)));
    let gated_addons = addons
        .into_iter()
        .filter(|addon| addon.is_gated_by(&review.namespace, placement))
        .map(|addon| ("add-on", approval_of::<ClusterManagementAddOn>(addon.metadata)));
    for (noun, approval) in gated_rollouts.chain(gated_addons).collect::<Vec<_>>() {
        if !is_allowed(client, review, approval.clone()).await? {
            let problem = format!(
                "the {noun} {} has a gate that asks for approval, so changing its clusters or their groups needs \
                 approve on {}",
                approval.name.unwrap_or_default(),
                approval.resource.unwrap_or_default()
            );
            return Ok(Err(FieldError { field: "spec".to_owned(), problem }));
        }
    }
    Ok(Ok(None))
}

/// The permission to approve the gates of this object.
fn approval_of<K: Resource<DynamicType = ()>>(metadata: ObjectMeta) -> ResourceAttributes {
    ResourceAttributes {
        verb: Some(APPROVE_VERB.to_owned()),
        group: Some(K::group(&()).into_owned()),
        resource: Some(K::plural(&()).into_owned()),
        namespace: metadata.namespace,
        name: metadata.name,
        ..ResourceAttributes::default()
    }
}

async fn is_allowed(
    client: &Client,
    review: &AdmissionRequest,
    attributes: ResourceAttributes,
) -> kube::Result<bool> {
    let UserInfo { username, uid, groups, extra } = review.user_info.clone();
    let spec = SubjectAccessReviewSpec {
        user: username,
        uid,
        groups,
        extra,
        resource_attributes: Some(attributes),
        non_resource_attributes: None,
    };
    let access_review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let response = Api::all(client.clone()).create(&PostParams::default(), &access_review).await?;
    Ok(response.status.is_some_and(|status| status.allowed))
}
