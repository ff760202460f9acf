//! A placement decides which clusters come before an approval gate, so only approvers may change or delete it.

use k8s_openapi::api::authentication::v1::UserInfo;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde::de::IgnoredAny;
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

pub(crate) async fn check(client: &Client, review: &AdmissionRequest) -> kube::Result<AdmissionResult> {
    let placement = review.subject()["metadata"]["name"].as_str().unwrap_or_default();
    let rollouts = Objects::of::<ManifestWorkReplicaSet>(client);
    let all =
        rollouts.empty_if_unserved(rollouts.list::<PartialReplicaSet>(&review.namespace, "").await).await?;
    for rollout in
        all.into_iter().filter(|rollout| rollout.is_gated_by(placement, review.old_object.is_null()))
    {
        let name = rollout.metadata.name.unwrap_or_default();
        if !may_approve(client, review, &name).await? {
            let problem = format!(
                "the rollout {name} has a gate that asks for approval, so changing its clusters or their groups needs \
                 approve on manifestworkreplicasets"
            );
            return Ok(Err(FieldError { field: "spec".to_owned(), problem }));
        }
    }
    Ok(Ok(None))
}

async fn may_approve(client: &Client, review: &AdmissionRequest, rollout: &str) -> kube::Result<bool> {
    let UserInfo { username, uid, groups, extra } = review.user_info.clone();
    let attributes = ResourceAttributes {
        verb: Some(APPROVE_VERB.to_owned()),
        group: Some(ManifestWorkReplicaSet::group(&()).into_owned()),
        resource: Some(ManifestWorkReplicaSet::plural(&()).into_owned()),
        namespace: Some(review.namespace.clone()),
        name: Some(rollout.to_owned()),
        ..ResourceAttributes::default()
    };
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
