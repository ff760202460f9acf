//! The address for the join tokens of a hub that publishes none.

use anyhow::Result;
use k8s_openapi::api::core::v1::ConfigMap;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use windrose_certs::is_external_url;

use super::target::InstallTarget;

/// The kubeconfig's server, if the cluster has no `cluster-info`, as on GKE and EKS.
pub(super) async fn of_kubeconfig(target: &InstallTarget) -> Result<Option<String>> {
    if target.get::<ConfigMap>("kube-public", "cluster-info").await?.is_some() {
        return Ok(None);
    }
    let root = target.get::<ConfigMap>("kube-public", "kube-root-ca.crt").await?;
    let cluster_ca = root.and_then(|config_map| config_map.data?.remove("ca.crt")).unwrap_or_default();
    Ok(serves_agents(&target.server, &target.trusted, &cluster_ca).then(|| target.server.clone()))
}

/// A server with another CA than the cluster's may be a gateway for people, which takes no agent's credentials.
fn serves_agents(server: &str, trusted: &[Vec<u8>], cluster_ca: &str) -> bool {
    let mut own = CertificateDer::pem_slice_iter(cluster_ca.as_bytes()).flatten();
    is_external_url(server) && own.any(|ca| trusted.iter().any(|der| der[..] == ca[..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_api_server_itself_is_taken_and_never_a_tunnel_to_it() {
        let cluster_ca = windrose_certs::to_pem([b"own"]);
        for (server, trusted, expected) in [
            ("https://192.0.2.1", "own", true),
            ("https://gateway.example/clusters/a", "other", false),
            ("https://127.0.0.1:6443", "own", false),
        ] {
            assert_eq!(serves_agents(server, &[trusted.into()], &cluster_ca), expected, "{server}");
        }
    }
}
