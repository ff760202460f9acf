//! Loads a client's configuration, with the proxy that `kubectl` would use.

use std::path::Path;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use windrose_dial::Proxy;

/// Without a file: `kubectl`'s default, or else the pod's account. A pod reaches its own API server with no proxy.
pub fn load_config(kubeconfig: Option<&Path>) -> BoxFuture<'_, Result<Config>> {
    Box::pin(async move {
        let loaded =
            async { config_of(kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?).await };
        match kubeconfig {
            Some(path) => loaded.await.with_context(|| format!("reading the kubeconfig {}", path.display())),
            None => loaded.await.or_else(|error| {
                Config::incluster().map_err(|_| error.context("not in a pod, and found no kubeconfig"))
            }),
        }
    })
}

/// The configuration of the current context. As in client-go, its `proxy-url` holds whatever `NO_PROXY` says.
pub fn config_of(kubeconfig: Kubeconfig) -> BoxFuture<'static, Result<Config>> {
    Box::pin(async move {
        let named_proxy = proxy_url(&kubeconfig).map(str::parse::<Proxy>).transpose().context("proxy-url")?;
        let mut config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        let proxy = match named_proxy {
            Some(proxy) => Some(proxy),
            None => Proxy::from_env(&config.cluster_url)?,
        };
        config.proxy_url = proxy.map(|proxy| proxy.url().clone());
        Ok(config)
    })
}

fn proxy_url(kubeconfig: &Kubeconfig) -> Option<&str> {
    let current = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|named| named.name == *current)?.context.as_ref()?;
    let cluster = kubeconfig.clusters.iter().find(|named| named.name == context.cluster)?.cluster.as_ref()?;
    cluster.proxy_url.as_deref().filter(|url| !url.is_empty())
}
