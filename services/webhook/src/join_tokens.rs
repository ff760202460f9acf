//! Restricts a join token to the cluster that it was made for.

use kube::Client;
use windrose_api::cluster::CLUSTER_NAME_LABEL;
use windrose_api::work::FieldError;
use windrose_grpc_server::join_token;

use crate::review::{AdmissionRequest, AdmissionResult};

/// Checks a ManagedCluster or a CertificateSigningRequest. For the latter the label is enough: the hub ignores a
/// request whose subject does not match it.
pub(crate) async fn check(
    client: &Client,
    AdmissionRequest { object, user_info, .. }: &AdmissionRequest,
) -> kube::Result<AdmissionResult> {
    let user = user_info.username.as_deref().unwrap_or_default();
    let allowed_cluster = join_token::cluster_of(client, user, user_info.extra.as_ref()).await?;
    let (field, requested) = match object["kind"] == "ManagedCluster" {
        true => ("metadata.name".to_owned(), &object["metadata"]["name"]),
        false => (
            format!("metadata.labels[{CLUSTER_NAME_LABEL}]"),
            &object["metadata"]["labels"][CLUSTER_NAME_LABEL],
        ),
    };
    Ok(match allowed_cluster.filter(|name| requested != name) {
        Some(name) => {
            Err(FieldError { field, problem: format!("this join token is for the cluster {name}") })
        }
        None => Ok(None),
    })
}
