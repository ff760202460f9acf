//! Loads a client's configuration, with the proxy that `kubectl` would use.

use std::path::Path;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use http::Uri;
use kube::Config;
use kube::config::{Cluster, KubeConfigOptions, Kubeconfig};
use windrose_dial::{Proxy, is_loopback};

/// Without a file: `kubectl`'s default, or else the pod's account. A pod reaches its own API server with no proxy.
pub fn load_config(kubeconfig: Option<&Path>) -> BoxFuture<'_, Result<Config>> {
    Box::pin(async move {
        let loaded =
            async { as_written(kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?).await };
        match (loaded.await, kubeconfig) {
            (Ok(config), _) => with_proxy_from_env(config),
            (Err(error), Some(path)) => {
                Err(error.context(format!("reading the kubeconfig {}", path.display())))
            }
            (Err(error), None) => {
                Config::incluster().map_err(|_| error.context("not in a pod, and found no kubeconfig"))
            }
        }
    })
}

/// The configuration of the current context. As in client-go, its `proxy-url` holds whatever `NO_PROXY` says.
pub fn config_of(kubeconfig: Kubeconfig) -> BoxFuture<'static, Result<Config>> {
    Box::pin(async move { with_proxy_from_env(as_written(kubeconfig).await?) })
}

/// The configuration of the current context, with no proxy but its own.
async fn as_written(mut kubeconfig: Kubeconfig) -> Result<Config> {
    let mut proxy = None;
    if let Some(cluster) = current_cluster(&mut kubeconfig) {
        add_scheme(cluster);
        // Given no proxy, kube would parse `HTTPS_PROXY` by stricter rules than ours.
        let named = cluster.proxy_url.replace("http://unused.invalid".to_owned());
        proxy = named
            .filter(|url| !url.is_empty())
            .map(|url| url.parse::<Proxy>())
            .transpose()
            .context("proxy-url")?;
    }
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
    config.proxy_url = proxy.map(|proxy| proxy.url().clone());
    Ok(config)
}

fn with_proxy_from_env(mut config: Config) -> Result<Config> {
    if config.proxy_url.is_none() {
        config.proxy_url = Proxy::from_env(&config.cluster_url)?.map(|proxy| proxy.url().clone());
    }
    Ok(config)
}

fn current_cluster(kubeconfig: &mut Kubeconfig) -> Option<&mut Cluster> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|named| named.name == *current)?.context.as_ref()?;
    kubeconfig.clusters.iter_mut().find(|named| named.name == context.cluster)?.cluster.as_mut()
}

/// `kubectl` accepts a bare `HOST:PORT`. So that no credentials cross a network in plain text, that means HTTP only on
/// loopback and with no TLS settings, as for `kubectl proxy`.
fn add_scheme(cluster: &mut Cluster) {
    let has_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true);
    if let Some(server) = cluster.server.as_mut().filter(|server| !server.contains("://")) {
        let plain = format!("http://{server}");
        let is_local = plain.parse::<Uri>().is_ok_and(|url| url.host().is_some_and(is_loopback));
        *server = if is_local && !has_tls { plain } else { format!("https://{server}") };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_without_a_scheme_gets_tls_unless_it_is_a_local_one_with_no_ca() {
        for (server, ca, expected) in [
            ("hub.example:6443", None, "https://hub.example:6443"),
            ("127.0.0.1:6443", Some("ca.crt"), "https://127.0.0.1:6443"),
            ("localhost:8001", None, "http://localhost:8001"),
            ("http://hub.example", Some("ca.crt"), "http://hub.example"),
        ] {
            let certificate_authority = ca.map(String::from);
            let mut cluster =
                Cluster { server: Some(server.into()), certificate_authority, ..Cluster::default() };
            add_scheme(&mut cluster);
            assert_eq!(cluster.server.unwrap(), expected);
        }
    }
}
