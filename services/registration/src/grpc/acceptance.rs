//! Accepting and denying a cluster, along with its agent's CSR.

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::ResourceExt;
use serde_json::json;
use tonic::Status;
use windrose_api::cluster::{CLUSTER_JOINED, CLUSTER_NAME_LABEL, ManagedCluster};
use windrose_certs::CsrDecision;
use windrose_controller::Objects;
use windrose_grpc_server::{Caller, convert, errors};
use windrose_proto::v1::{AcceptClusterRequest, DenyClusterRequest, JoinRequest};

use super::{StoredCluster, read, update};
use crate::csr::AgentCsr;
use crate::{approval, metadata, status};

pub(super) async fn accept(
    caller: &Caller,
    request: &AcceptClusterRequest,
    namespace: &str,
) -> Result<(StoredCluster, Option<JoinRequest>), Status> {
    let cluster = read(caller, &request.name).await?.object;
    if cluster.metadata.deletion_timestamp.is_some() {
        return Err(Status::failed_precondition(format!("{} is being removed", request.name)));
    }
    let csrs = list_csrs(caller, &request.name, namespace).await?;
    let csr = choose_csr(&cluster, &csrs, &request.request)?;
    let approve = async |dry_run| match csr {
        Some(csr) => csr.decide(caller.client(), CsrDecision::Approved, "AcceptedWithCluster", dry_run).await,
        None => Ok(()),
    };
    // The dry run comes first, so a caller who may accept clusters but not approve CSRs changes nothing.
    approve(true).await.map_err(errors::from_kubernetes)?;
    let accepted = update(caller, &request.name, request.validate_only, |_| {
        Ok(approval::acceptance_patch(csr, Timestamp::now()))
    })
    .await?;
    if !request.validate_only {
        approve(false).await.map_err(errors::from_kubernetes)?;
    }
    Ok((accepted, csr.map(to_message)))
}

pub(super) async fn deny(
    caller: &Caller,
    request: &DenyClusterRequest,
    namespace: &str,
) -> Result<(StoredCluster, Vec<JoinRequest>), Status> {
    let annotations = json!({metadata::DENIED_ANNOTATION: format!("{:.0}", Timestamp::now())});
    let patch = json!({"metadata": {"annotations": annotations}, "spec": {"hubAcceptsClient": false}});
    // Cutting the agent off is urgent, so it does not depend on the permission to deny CSRs.
    let denied = update(caller, &request.name, request.validate_only, |_| Ok(patch.clone())).await?;
    let mut open = list_csrs(caller, &request.name, namespace).await?;
    open.retain(AgentCsr::is_open);
    for csr in &open {
        let decision =
            csr.decide(caller.client(), CsrDecision::Denied, "DeniedWithCluster", request.validate_only);
        decision.await.map_err(errors::from_kubernetes)?;
    }
    Ok((denied, open.iter().map(to_message).collect()))
}

/// Skips renewals: the service approves those by itself while the cluster is accepted.
async fn list_csrs(caller: &Caller, cluster: &str, namespace: &str) -> Result<Vec<AgentCsr>, Status> {
    let csrs = Objects::of::<CertificateSigningRequest>(caller.client());
    let labels = format!("{CLUSTER_NAME_LABEL}={cluster}");
    let all = csrs.list("", &labels).await.map_err(errors::from_kubernetes)?;
    Ok(all
        .into_iter()
        .filter_map(|object| AgentCsr::new(object, namespace))
        .filter(|csr| !csr.is_renewal())
        .collect())
}

/// Picks the CSR to approve. A join token may be valid for any name, or have leaked, so unless the caller names a CSR,
/// one is picked only if no other agent asks for this name or has had it.
fn choose_csr<'a>(
    cluster: &ManagedCluster,
    csrs: &'a [AgentCsr],
    named: &str,
) -> Result<Option<&'a AgentCsr>, Status> {
    let name = cluster.name_any();
    let open: Vec<_> = csrs.iter().filter(|csr| csr.is_open()).collect();
    if !named.is_empty() {
        let found = open.into_iter().find(|csr| csr.object.name_any() == named);
        return found
            .map(Some)
            .ok_or_else(|| errors::invalid("request", format!("{name} has no open request {named}")));
    }
    let approved = cluster.annotations().get(metadata::APPROVED_REQUEST_ANNOTATION);
    let is_taken = status::is_true(cluster, CLUSTER_JOINED) || approved.is_some();
    // An agent whose request was never signed keeps its key when it asks another signer.
    let has_approved_key = |asking: &AgentCsr| {
        csrs.iter()
            .any(|csr| approved == csr.object.metadata.uid.as_ref() && csr.fingerprint == asking.fingerprint)
    };
    let problem = match open[..] {
        [] => return Ok(None),
        [only] if !is_taken || has_approved_key(only) => return Ok(Some(only)),
        [_] => "an agent has been given this name before, and another asks for it",
        _ => "several agents ask for this name",
    };
    let lines = open.iter().map(|csr| {
        format!(
            "{} by {} (agent {}, key {})",
            csr.object.name_any(),
            csr.requester(),
            csr.agent,
            csr.fingerprint
        )
    });
    Err(Status::failed_precondition(format!(
        "{problem}; name the request to approve: {}",
        lines.collect::<Vec<_>>().join(", ")
    )))
}

fn to_message(csr: &AgentCsr) -> JoinRequest {
    JoinRequest {
        name: csr.object.name_any(),
        requester: csr.requester().to_owned(),
        agent: csr.agent.clone(),
        fingerprint: csr.fingerprint.clone(),
        create_time: csr.object.creation_timestamp().map(|created| convert::time(created.0)),
    }
}
