//! Approves the CSRs that renew an agent's certificate, and the first CSR of a trusted user. It never denies one.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use windrose_api::cluster::{
    AGENT_IDENTITY_ANNOTATION, AgentIdentity, CLUSTER_ACCEPTED, CLUSTER_JOINED, GRPC_SIGNER, ManagedCluster,
    REGISTER_GROUP, WINDROSE_AGENT_ANNOTATION,
};
use windrose_certs::CsrDecision;
use windrose_controller::{Key, Objects, Preconditions, Requeue};

use crate::cache::Cache;
use crate::csr::AgentCsr;
use crate::options::Settings;
use crate::{metadata, status};

const REASON: &str = "AutoApprovedByHubCSRApprovingController";
/// A new permission takes a moment to reach every API server, and no watch event says when it has.
const ACCESS_REVIEW_RETRY: Duration = Duration::from_secs(30);

/// What to do about one open CSR.
#[derive(Debug, PartialEq)]
enum ApprovalAction {
    Ignore,
    /// Approve, if the requester has the permission to renew.
    ApproveRenewal,
    /// Send this merge patch to the ManagedCluster. It gives the cluster's identity to this CSR and to no other.
    AcceptCluster(Value),
    Approve,
}

fn decide(
    csr: &AgentCsr,
    cluster: &ManagedCluster,
    trusted_users: &[String],
    now: Timestamp,
) -> ApprovalAction {
    let annotations = cluster.annotations();
    let is_accepted = cluster.spec.hub_accepts_client;
    if cluster.metadata.deletion_timestamp.is_some() {
        return ApprovalAction::Ignore;
    }
    if csr.is_renewal() {
        return if is_accepted { ApprovalAction::ApproveRenewal } else { ApprovalAction::Ignore };
    }
    let was_denied = !is_accepted
        && (status::condition(cluster, CLUSTER_ACCEPTED).is_some()
            || [metadata::AUTO_ACCEPTED_ANNOTATION, metadata::DENIED_ANNOTATION]
                .iter()
                .any(|key| annotations.contains_key(*key)));
    if was_denied || !trusted_users.iter().any(|user| user == csr.requester()) {
        return ApprovalAction::Ignore;
    }
    match annotations.get(metadata::APPROVED_REQUEST_ANNOTATION) {
        Some(uid) if is_accepted && Some(uid) == csr.object.metadata.uid.as_ref() => ApprovalAction::Approve,
        None if !status::is_true(cluster, CLUSTER_JOINED) => {
            let mut patch = acceptance_patch(Some(csr), now);
            patch["metadata"]["annotations"][metadata::AUTO_ACCEPTED_ANNOTATION] = format!("{now:.0}").into();
            ApprovalAction::AcceptCluster(patch)
        }
        _ => ApprovalAction::Ignore,
    }
}

/// The merge patch that accepts a cluster, and records the CSR that is about to be approved.
pub(crate) fn acceptance_patch(csr: Option<&AgentCsr>, now: Timestamp) -> Value {
    let mut annotations = json!({metadata::DENIED_ANNOTATION: null});
    if let Some(csr) = csr {
        annotations[metadata::APPROVED_REQUEST_ANNOTATION] = json!(csr.object.uid());
        let identity = AgentIdentity { agent: Some(csr.agent.clone()), since: now };
        annotations[AGENT_IDENTITY_ANNOTATION] = identity.annotation().into();
        annotations[WINDROSE_AGENT_ANNOTATION] = json!(csr.windrose_agent_annotation());
    }
    json!({"metadata": {"annotations": annotations}, "spec": {"hubAcceptsClient": true}})
}

pub(crate) async fn reconcile(
    client: &Client,
    cache: &Mutex<Cache>,
    settings: &Settings,
    name: Arc<str>,
) -> anyhow::Result<Requeue> {
    let csr = cache.lock().open_csrs.get(&name).cloned();
    let cluster = csr.as_ref().and_then(|csr| cache.lock().clusters.get(&*csr.cluster).cloned());
    let Some((csr, cluster)) = csr.zip(cluster) else { return Ok(Requeue::OnChange) };
    let is_for_broker = csr.object.spec.signer_name == GRPC_SIGNER;
    let trusted_users = if is_for_broker { &settings.trusted_grpc_users } else { &settings.trusted_users };
    match decide(&csr, &cluster, trusted_users, Timestamp::now()) {
        ApprovalAction::Ignore => {}
        ApprovalAction::AcceptCluster(patch) => {
            let key = Key::of(&cluster.metadata);
            let guard = Preconditions::of(&cluster.metadata);
            let _ = Objects::of::<ManagedCluster>(client)
                .merge(&key, guard, patch)
                .await
                .context("accepting the cluster")?;
        }
        ApprovalAction::ApproveRenewal
            if !may_renew(client, &csr).await.context("reviewing the requester")? =>
        {
            return Ok(Requeue::After(ACCESS_REVIEW_RETRY));
        }
        ApprovalAction::ApproveRenewal | ApprovalAction::Approve => {
            match csr.decide(client, CsrDecision::Approved, REASON, false).await {
                Ok(()) => tracing::info!(request = %name, requester = csr.requester(), "approved"),
                Err(kube::Error::Api(refusal)) if refusal.is_conflict() || refusal.is_not_found() => {}
                Err(error) => return Err(error).context("approving the request"),
            }
        }
    }
    Ok(Requeue::OnChange)
}

async fn may_renew(client: &Client, csr: &AgentCsr) -> kube::Result<bool> {
    let csr_spec = &csr.object.spec;
    let spec = SubjectAccessReviewSpec {
        user: csr_spec.username.clone(),
        uid: csr_spec.uid.clone(),
        groups: csr_spec.groups.clone(),
        extra: csr_spec.extra.clone(),
        resource_attributes: Some(ResourceAttributes {
            group: Some(REGISTER_GROUP.to_owned()),
            resource: Some("managedclusters".to_owned()),
            subresource: Some("clientcertificates".to_owned()),
            verb: Some("renew".to_owned()),
            ..ResourceAttributes::default()
        }),
        non_resource_attributes: None,
    };
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    Ok(Api::all(client.clone())
        .create(&PostParams::default(), &review)
        .await?
        .status
        .is_some_and(|status| status.allowed))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::csr::tests::csr_for;
    use crate::testing::{FakeHub, cache_of, cluster};

    fn action_for(requester: &str, cluster: &ManagedCluster) -> &'static str {
        let csr = AgentCsr::new(csr_for(requester, "~a:x", &["~a"]), "hub").unwrap();
        match decide(&csr, cluster, &["trusted".into()], Timestamp::UNIX_EPOCH) {
            ApprovalAction::Ignore => "leave",
            ApprovalAction::ApproveRenewal => "renew",
            ApprovalAction::AcceptCluster(_) => "claim",
            ApprovalAction::Approve => "approve",
        }
    }

    #[test]
    fn a_trusted_user_gets_new_identities_only_and_a_denial_sticks() {
        for (requester, accepted, conditions, annotation, expected) in [
            ("~a:x", true, "", None, "renew"),
            ("~a:x", false, "", None, "leave"),
            ("~a:y", true, "", None, "leave"),
            ("~b:x", true, "", None, "leave"),
            ("stranger", false, "", None, "leave"),
            ("trusted", false, "", None, "claim"),
            ("trusted", true, "HubAcceptedManagedCluster=True", None, "claim"),
            ("trusted", true, "", Some((metadata::APPROVED_REQUEST_ANNOTATION, "request")), "approve"),
            ("trusted", false, "", Some((metadata::APPROVED_REQUEST_ANNOTATION, "request")), "leave"),
            ("trusted", true, "", Some((metadata::APPROVED_REQUEST_ANNOTATION, "another")), "leave"),
            ("trusted", true, "ManagedClusterJoined=True", None, "leave"),
            ("trusted", false, "HubAcceptedManagedCluster=False", None, "leave"),
            ("trusted", false, "", Some((metadata::AUTO_ACCEPTED_ANNOTATION, "then")), "leave"),
            ("trusted", false, "", Some((metadata::DENIED_ANNOTATION, "then")), "leave"),
        ] {
            let mut cluster = cluster(accepted, conditions);
            cluster
                .annotations_mut()
                .extend(annotation.map(|(key, value)| (key.to_owned(), value.to_owned())));
            assert_eq!(
                action_for(requester, &cluster),
                expected,
                "{requester} {accepted} {conditions} {annotation:?}"
            );
        }
    }

    #[test]
    fn an_automatic_acceptance_says_when_it_was_given() {
        let csr = AgentCsr::new(csr_for("trusted", "~a:x", &["~a"]), "hub").unwrap();
        let action = decide(&csr, &cluster(false, ""), &["trusted".into()], Timestamp::constant(1, 5));
        let ApprovalAction::AcceptCluster(patch) = action else { panic!("{action:?}") };
        assert_eq!(
            patch["metadata"]["annotations"][metadata::AUTO_ACCEPTED_ANNOTATION],
            "1970-01-01T00:00:01Z"
        );
        assert_eq!(patch["spec"], json!({"hubAcceptsClient": true}));
    }

    #[tokio::test]
    async fn a_renewal_needs_the_permission_to_renew_and_is_never_denied() {
        for allowed in [false, true] {
            let mut object = csr_for("~a:x", "~a:x", &["~a"]);
            object.metadata.name = Some("r".into());
            let cache = cache_of(cluster(true, ""));
            let csr = AgentCsr::new(object, "hub").unwrap();
            cache.lock().open_csrs.insert("r".into(), csr.into());
            let hub = FakeHub::new(move |_, _| json!({"spec": {}, "status": {"allowed": allowed}}));
            reconcile(&hub.client, &cache, &Settings::default(), "r".into()).await.unwrap();
            let writes = hub.writes();
            let permission = json!({"group": "register.open-cluster-management.io", "verb": "renew",
                "resource": "managedclusters", "subresource": "clientcertificates"});
            let review =
                json!({"user": "system:open-cluster-management:a:x", "resourceAttributes": permission});
            assert_eq!(writes[0].body["spec"], review);
            let decisions: Vec<_> = writes[1..].iter().map(|write| write.last_condition()).collect();
            assert_eq!(decisions, Vec::from_iter(allowed.then(|| format!("Approved True {REASON}"))));
        }
    }
}
