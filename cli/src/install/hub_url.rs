//! The address that join tokens give for the hub.

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use windrose_certs::{check_server_url, is_external_url, is_service_url};

use super::target::InstallTarget;

/// Parses `--hub-url`, which may be empty.
pub(crate) fn parse(text: &str) -> Result<String, String> {
    if !text.is_empty() {
        check_server_url(text).map_err(|why| format!("it {why}"))?;
    }
    if is_service_url(text) {
        let advice = "for the hub itself, use `windrose cluster token --in-cluster`";
        return Err(format!("no other cluster can reach a Service; {advice}"));
    }
    Ok(text.to_owned())
}

pub(super) async fn check_not_cluster_ip(target: &InstallTarget, url: &str) -> Result<()> {
    let url = url.parse::<http::Uri>().unwrap_or_default();
    let Some(host) = url.host().map(|host| host.trim_matches(['[', ']'])) else { return Ok(()) };
    let service = target.get::<Service>("default", "kubernetes").await?;
    let addresses = service.and_then(|service| service.spec?.cluster_ips).unwrap_or_default();
    ensure!(
        addresses.iter().all(|address| address != host),
        "nothing was changed: --hub-url has the hub's cluster IP, which no other cluster can reach"
    );
    Ok(())
}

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
