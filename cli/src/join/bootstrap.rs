//! The Secret with which an agent first reaches its hub.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::config::{Cluster, Kubeconfig};
use serde_json::{Value, json};
use windrose_api::object::{Object, meta};
use windrose_certs::{BrokerEndpoint, JoinToken};
use windrose_dial::Proxy;

use crate::ca_file;
use crate::install::target::flag_or_stored;

/// The key, in the agent's Secrets, of the configuration of the `grpc` driver.
pub(super) const BROKER_ENTRY: &str = "config.yaml";
pub(super) const KUBECONFIG_ENTRY: &str = "kubeconfig";
/// Only `join` reads this entry, to keep the proxy's CA when it is run again.
const PROXY_CA_ENTRY: &str = "proxy-ca.crt";

/// The entries of a Secret, as text.
pub(super) type Entries = BTreeMap<String, String>;

/// The flags that say how the agent reaches the hub.
#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the hub")]
pub(super) struct RouteOptions {
    /// Join through the hub's broker at this address, with no access to the hub's Kubernetes API [default: the
    /// join token's broker, if it has one]
    #[arg(long, value_name = "HOST:PORT")]
    pub broker: Option<String>,
    /// The PEM certificates of the CAs that signed the broker's [default: those in the join token]
    #[arg(long, value_name = "FILE")]
    broker_ca: Option<PathBuf>,
    /// The http, https or socks5 proxy through which the agent and its add-ons reach the hub. '' unsets it
    /// [default: as before]
    #[arg(long, value_name = "URL")]
    proxy_url: Option<String>,
    /// The PEM certificate of an https proxy, or of its CA [default: as before]
    #[arg(long, value_name = "FILE")]
    proxy_ca: Option<PathBuf>,
}

impl RouteOptions {
    /// The broker of the flags, or else that of the join token.
    pub(super) fn broker(&self, join_token: &JoinToken) -> Result<Option<BrokerEndpoint>> {
        let offered = join_token.broker.as_ref();
        let Some(address) = self.broker.clone().or_else(|| offered.map(|broker| broker.address.clone()))
        else {
            ensure!(
                self.broker_ca.is_none(),
                "--broker-ca needs --broker, as the join token names no broker"
            );
            return Ok(None);
        };
        let has_port = address
            .rsplit_once(':')
            .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
        ensure!(has_port && !address.contains(['/', '@']), "--broker {address} must be written as HOST:PORT");
        let given = self.broker_ca.as_ref().map(|file| ca_file::read("--broker-ca", file)).transpose()?;
        let ca = given.or_else(|| offered.map(|broker| broker.ca.clone()));
        let ca = ca.context("--broker needs --broker-ca, as the join token names no broker")?;
        Ok(Some(BrokerEndpoint { address, ca }))
    }

    /// The Secret's entries. A proxy flag that is left out keeps its value in `stored`. Behind a broker, the kubeconfig
    /// only tells add-ons how to reach the hub.
    pub(super) fn entries(
        &self,
        join_token: &JoinToken,
        broker: Option<&BrokerEndpoint>,
        stored: &Entries,
    ) -> Result<Entries> {
        let JoinToken { server, ca, token, .. } = join_token;
        let stored_url = clusters_in(stored).find_map(|cluster| cluster.proxy_url);
        let proxy = flag_or_stored(self.proxy_url.as_deref(), stored_url).map(|url| url.parse::<Proxy>());
        let proxy = proxy.transpose().context("--proxy-url")?;
        let has_tls = proxy.as_ref().is_some_and(Proxy::has_tls);
        ensure!(
            has_tls || self.proxy_ca.is_none(),
            "--proxy-ca needs a --proxy-url that begins with https://"
        );
        let proxy_ca = self.proxy_ca.as_ref().map(|file| ca_file::read("--proxy-ca", file)).transpose()?;
        let proxy_ca = proxy_ca.or_else(|| stored.get(PROXY_CA_ENTRY).cloned()).filter(|_| has_tls);
        let proxy_url = proxy.map(|proxy| proxy.url().to_string().trim_end_matches('/').to_owned());

        // A kubeconfig has one list of CAs, for the server and the proxy alike.
        let trusted =
            proxy_ca.as_ref().map_or(ca.clone(), |proxy_ca| format!("{}\n{proxy_ca}", ca.trim_end()));
        let mut cluster =
            json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(trusted)});
        if let Some(url) = &proxy_url {
            cluster["proxy-url"] = json!(url);
        }
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "hub", "cluster": cluster}],
            "users": [{"name": "bootstrap", "user": {"token": token}}],
            "contexts": [{"name": "bootstrap", "context": {"cluster": "hub", "user": "bootstrap"}}],
            "current-context": "bootstrap",
        });
        let mut entries = Entries::from([(KUBECONFIG_ENTRY.to_owned(), kubeconfig.to_string())]);
        if let Some(BrokerEndpoint { address, ca }) = broker {
            let mut config = json!({"url": address, "caData": BASE64_STANDARD.encode(ca), "token": token});
            if let Some(url) = proxy_url {
                config["windroseProxyURL"] = json!(url);
            }
            if let Some(pem) = &proxy_ca {
                config["windroseProxyCAData"] = json!(BASE64_STANDARD.encode(pem));
            }
            entries.insert(BROKER_ENTRY.to_owned(), config.to_string());
        }
        entries.extend(proxy_ca.map(|pem| (PROXY_CA_ENTRY.to_owned(), pem)));
        Ok(entries)
    }
}

/// The clusters of a Secret's kubeconfig.
pub(super) fn clusters_in(entries: &Entries) -> impl Iterator<Item = Cluster> + use<> {
    let kubeconfig = entries.get(KUBECONFIG_ENTRY).and_then(|yaml| Kubeconfig::from_yaml(yaml).ok());
    kubeconfig.unwrap_or_default().clusters.into_iter().filter_map(|named| named.cluster)
}

/// The address of the broker that a Secret names. `join` and the agent both write its file as JSON.
pub(super) fn broker_in(entries: &Entries) -> Option<String> {
    Some(serde_json::from_str::<Value>(entries.get(BROKER_ENTRY)?).ok()?["url"].as_str()?.to_owned())
}

/// All that a Secret says of the way to the hub, without its token.
pub(super) fn route_in(entries: &Entries) -> Value {
    let mut broker = entries.get(BROKER_ENTRY).and_then(|file| serde_json::from_str::<Value>(file).ok());
    if let Some(Value::Object(config)) = &mut broker {
        config.remove("token");
    }
    json!([clusters_in(entries).collect::<Vec<_>>(), broker])
}

pub(super) fn secret(namespace: &str, name: &str, entries: Entries) -> Object {
    let data = Some(entries.into_iter().map(|(key, text)| (key, ByteString(text.into()))).collect());
    Object::of(&Secret { metadata: meta(namespace, name), data, ..Secret::default() })
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn entries(flags: &[&str], stored: &Entries) -> Result<Entries> {
        let command = RouteOptions::augment_args(clap::Command::new("").no_binary_name(true));
        let options = RouteOptions::from_arg_matches(&command.try_get_matches_from(flags)?)?;
        let broker = Some(BrokerEndpoint { address: "broker:443".into(), ca: "b".into() });
        let join_token =
            JoinToken { server: "https://hub".into(), ca: "c".into(), token: "t".into(), broker };
        options.entries(&join_token, options.broker(&join_token)?.as_ref(), stored)
    }

    #[test]
    fn the_proxy_and_its_ca_stay_until_they_are_unset() {
        let plain = entries(&[], &Entries::new()).unwrap();
        let stored = Entries::from([(PROXY_CA_ENTRY.to_owned(), "p".to_owned())]);
        let proxied = entries(&["--proxy-url", "https://proxy:3128"], &stored).unwrap();
        let cluster = clusters_in(&proxied).next().unwrap();
        assert_eq!(cluster.proxy_url.unwrap(), "https://proxy:3128");
        assert_eq!(cluster.certificate_authority_data.unwrap(), BASE64_STANDARD.encode("c\np"));
        assert!(proxied[BROKER_ENTRY].contains(r#""windroseProxyURL":"https://proxy:3128""#));
        assert_eq!(entries(&[], &proxied).unwrap(), proxied);
        assert_eq!(entries(&["--proxy-url", ""], &proxied).unwrap(), plain);
    }

    #[test]
    fn a_flag_that_cannot_work_is_named() {
        for (flags, complaint) in [
            (["--proxy-url", "ftp://proxy"], "--proxy-url"),
            (["--proxy-ca", "ca.crt"], "needs a --proxy-url"),
            (["--broker", "https://broker"], "HOST:PORT"),
        ] {
            assert!(entries(&flags, &Entries::new()).unwrap_err().to_string().contains(complaint));
        }
    }
}
