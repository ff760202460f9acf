//! A hub that the agent may ask to join.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::Client;
use kube::config::Kubeconfig;
use serde_json::{Value, json};
use windrose_api::cluster::{CLIENT_SIGNER, GRPC_SIGNER};
use windrose_certs::{BrokerEndpoint, JoinToken};
use windrose_cloudevents::config::{ClientTls, GrpcConfig};
use windrose_controller::{config_of, connect_with};

use super::bridge;
use super::store::{BROKER_CA_BUNDLE, BROKER_CONFIG, CERTIFICATE, KEY, KUBECONFIG, SecretData};
use crate::kubeconfig::CurrentContextCluster;

/// A hub's address, with the bootstrap credentials for it.
#[derive(Clone)]
pub(crate) struct HubConfig {
    endpoint: BootstrapEndpoint,
    /// The hub's entry in a kubeconfig's `clusters`, with the CA inlined. With a broker, only add-ons need it, and it
    /// may be null.
    cluster_entry: Value,
}

/// Where the agent sends its first signing request, and with which credentials.
#[derive(Clone)]
enum BootstrapEndpoint {
    Api(Box<Kubeconfig>),
    Broker(Arc<GrpcConfig>),
}

impl HubConfig {
    pub(super) fn of_file(path: &Path) -> anyhow::Result<Self> {
        let read = Kubeconfig::read_from(path).map_err(anyhow::Error::from).and_then(Self::new);
        read.with_context(|| format!("reading the bootstrap kubeconfig {}", path.display()))
    }

    /// `dir` is where the credentials will be.
    pub(super) fn of_join_token(join_token: &JoinToken, dir: &Path) -> anyhow::Result<Self> {
        let JoinToken { server, ca, token, broker } = join_token;
        let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(ca)});
        let bootstrap = kubeconfig(&json!({"name": "hub", "cluster": cluster}), &json!({"token": token}));
        let mut hub = Self::new(serde_json::from_value(bootstrap)?)?;
        if let Some(BrokerEndpoint { address, ca }) = broker {
            let certificates = ClientTls {
                ca_data: Some(BASE64_STANDARD.encode(ca)),
                fetched_ca_file: Some(dir.join(BROKER_CA_BUNDLE)),
                ..ClientTls::default()
            };
            let token = Some(token.clone());
            let config = GrpcConfig { url: address.clone(), certificates, token, ..GrpcConfig::default() };
            hub.endpoint = BootstrapEndpoint::Broker(config.into());
        }
        Ok(hub)
    }

    /// `dir` is where the credentials will be.
    pub(super) fn of_broker(config: &Path, kubeconfig: Option<&Path>, dir: &Path) -> anyhow::Result<Self> {
        let cluster_entry =
            kubeconfig.map(Self::of_file).transpose()?.map(|hub| hub.cluster_entry).unwrap_or_default();
        let mut config = GrpcConfig::load(config)?;
        config.certificates.fetched_ca_file = Some(dir.join(BROKER_CA_BUNDLE));
        Ok(Self { endpoint: BootstrapEndpoint::Broker(config.into()), cluster_entry })
    }

    fn new(bootstrap: Kubeconfig) -> anyhow::Result<Self> {
        Ok(Self {
            cluster_entry: cluster_entry_of(&bootstrap)?,
            endpoint: BootstrapEndpoint::Api(bootstrap.into()),
        })
    }

    pub(crate) fn server(&self) -> &str {
        match (self.cluster_entry["cluster"]["server"].as_str(), &self.endpoint) {
            (None, BootstrapEndpoint::Broker(config)) => &config.url,
            (server, _) => server.unwrap_or_default(),
        }
    }

    /// Where the agent asks to join: the broker, or else the API server.
    pub(super) fn address(&self) -> &str {
        match &self.endpoint {
            BootstrapEndpoint::Api(_) => self.server(),
            BootstrapEndpoint::Broker(config) => &config.url,
        }
    }

    /// This hub with the CA and the proxy that are stored. `None` if they are the same, or are for another address.
    pub(super) fn with_stored_route(&self, stored: &SecretData) -> Option<Self> {
        let stored_entry = stored.get(KUBECONFIG).and_then(|file| {
            cluster_entry_of(&Kubeconfig::from_yaml(&String::from_utf8_lossy(file)).ok()?).ok()
        });
        let endpoint = match (&self.endpoint, stored.get(BROKER_CONFIG)) {
            (BootstrapEndpoint::Api(bootstrap), None) if !self.has_issued(stored) => {
                let cluster = &stored_entry.as_ref()?["cluster"];
                if cluster["server"] != self.server() {
                    return None;
                }
                let mut bootstrap = bootstrap.clone();
                let current =
                    bootstrap.clusters.iter_mut().find(|named| self.cluster_entry["name"] == named.name)?;
                current.cluster = serde_json::from_value(cluster.clone()).ok()?;
                BootstrapEndpoint::Api(bootstrap)
            }
            (BootstrapEndpoint::Broker(config), Some(file)) => {
                let GrpcConfig { url, certificates, proxy_url, proxy_ca_data, .. } =
                    GrpcConfig::parse(file).ok()?;
                let has_same_proxy = proxy_url == config.proxy_url && proxy_ca_data == config.proxy_ca_data;
                if url != config.url || (has_same_proxy && self.has_issued(stored)) {
                    return None;
                }
                let ClientTls { ca_file, ca_data, .. } = certificates;
                let certificates = ClientTls { ca_file, ca_data, ..config.certificates.clone() };
                BootstrapEndpoint::Broker(
                    GrpcConfig { certificates, proxy_url, proxy_ca_data, ..(**config).clone() }.into(),
                )
            }
            _ => return None,
        };
        Some(Self { endpoint, cluster_entry: stored_entry.unwrap_or_else(|| self.cluster_entry.clone()) })
    }

    /// A client with the stored certificate, which reads none of its files.
    pub(super) async fn certificate_client(
        &self,
        cluster: &str,
        stored: &SecretData,
    ) -> anyhow::Result<Client> {
        let (certificate, key) =
            stored.get(CERTIFICATE).zip(stored.get(KEY)).context("no certificate is stored")?;
        match &self.endpoint {
            BootstrapEndpoint::Api(_) => {
                let [certificate, key] = [certificate, key].map(|pem| BASE64_STANDARD.encode(pem));
                let user = json!({"client-certificate-data": certificate, "client-key-data": key});
                let kubeconfig = serde_json::from_value(kubeconfig(&self.cluster_entry, &user))?;
                connect_with(config_of(kubeconfig).await?, None)
            }
            BootstrapEndpoint::Broker(config) => {
                bridge::client(config.with_identity(certificate, key).into(), cluster)
            }
        }
    }

    pub(super) fn signer(&self) -> &'static str {
        match self.endpoint {
            BootstrapEndpoint::Api(_) => CLIENT_SIGNER,
            BootstrapEndpoint::Broker(_) => GRPC_SIGNER,
        }
    }

    /// A client with the bootstrap credentials, which only permit asking to join.
    pub(super) async fn bootstrap_client(&self, cluster: &str) -> anyhow::Result<Client> {
        match &self.endpoint {
            BootstrapEndpoint::Api(kubeconfig) => {
                connect_with(config_of((**kubeconfig).clone()).await?, None)
            }
            BootstrapEndpoint::Broker(config) => bridge::client(config.clone(), cluster),
        }
    }

    /// The configuration files for connecting to this hub with the certificate and key in `dir`.
    pub(super) fn config_files(&self, dir: &Path) -> anyhow::Result<SecretData> {
        let mut entries = SecretData::new();
        if !self.cluster_entry.is_null() {
            entries.insert(KUBECONFIG.to_owned(), self.kubeconfig()?);
        }
        if let BootstrapEndpoint::Broker(config) = &self.endpoint {
            let file = config.with_certificate(&dir.join(CERTIFICATE), &dir.join(KEY))?;
            entries.insert(BROKER_CONFIG.to_owned(), file);
        }
        Ok(entries)
    }

    /// Whether the stored certificate is for this hub and this endpoint, judging by the files stored with it.
    pub(super) fn has_issued(&self, stored: &SecretData) -> bool {
        match (&self.endpoint, stored.get(BROKER_CONFIG)) {
            (BootstrapEndpoint::Api(_), None) => {
                stored.get(KUBECONFIG).is_some_and(|kubeconfig| self.matches_kubeconfig(kubeconfig))
            }
            (BootstrapEndpoint::Broker(config), Some(file)) => config.has_server_of(file),
            _ => false,
        }
    }

    /// A kubeconfig that uses the certificate and key in its own directory.
    pub(crate) fn kubeconfig(&self) -> anyhow::Result<Vec<u8>> {
        self.kubeconfig_for(&json!({"client-certificate": CERTIFICATE, "client-key": KEY}))
    }

    /// `user` is the `user` of an entry in a kubeconfig.
    pub(crate) fn kubeconfig_for(&self, user: &Value) -> anyhow::Result<Vec<u8>> {
        ensure!(
            !self.cluster_entry.is_null(),
            "the address of the hub's API is unknown; give --bootstrap-kubeconfig"
        );
        Ok(serde_json::to_vec_pretty(&kubeconfig(&self.cluster_entry, user))?)
    }

    /// Whether a stored kubeconfig has this hub's name, server, CA and proxy. Other TLS settings are not compared, as
    /// Open Cluster Management's agent never stored them.
    pub(crate) fn matches_kubeconfig(&self, stored: &[u8]) -> bool {
        let is_same = |stored: Value| {
            let fields =
                ["/name", "/cluster/server", "/cluster/certificate-authority-data", "/cluster/proxy-url"];
            fields.iter().all(|field| stored.pointer(field) == self.cluster_entry.pointer(field))
        };
        Kubeconfig::from_yaml(&String::from_utf8_lossy(stored))
            .is_ok_and(|config| cluster_entry_of(&config).is_ok_and(is_same))
    }
}

fn kubeconfig(cluster_entry: &Value, user: &Value) -> Value {
    let context =
        json!({"cluster": cluster_entry["name"], "user": "default-auth", "namespace": "configuration"});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [cluster_entry],
        "users": [{"name": "default-auth", "user": user}],
        "contexts": [{"name": "default-context", "context": context}],
        "current-context": "default-context",
    })
}

fn cluster_entry_of(config: &Kubeconfig) -> anyhow::Result<Value> {
    let CurrentContextCluster { name, server, cluster } = CurrentContextCluster::of(config)?;
    ensure!(server.starts_with("https://"), "the server {server} does not begin with https://");
    let ca = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (None, Some(file)) => {
            Some(BASE64_STANDARD.encode(std::fs::read(file).with_context(|| format!("reading {file}"))?))
        }
        (data, _) => data.clone(),
    };
    let mut fields = json!({});
    // A merge leaves out what is null.
    json_patch::merge(
        &mut fields,
        &json!({
            "server": server,
            "certificate-authority-data": ca,
            "proxy-url": cluster.proxy_url,
            "tls-server-name": cluster.tls_server_name,
        }),
    );
    Ok(json!({"name": name, "cluster": fields}))
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::registration) fn hub() -> HubConfig {
        HubConfig::of_join_token(
            &JoinToken {
                server: "https://hub".into(),
                ca: "ca".into(),
                token: "secret".into(),
                broker: None,
            },
            Path::new(""),
        )
        .unwrap()
    }

    #[test]
    fn a_stored_kubeconfig_counts_only_for_the_same_way_to_the_same_hub() {
        let stored = String::from_utf8(hub().kubeconfig().unwrap()).unwrap();
        assert!(hub().matches_kubeconfig(stored.as_bytes()) && !stored.contains("secret"));
        assert!(hub().matches_kubeconfig(
            stored.replace(r#""server""#, r#""tls-server-name": "a", "server""#).as_bytes()
        ));
        assert!(stored.contains("default-context") && stored.contains("default-auth"));
        let proxied = r#""proxy-url": "http://proxy", "server""#;
        for (from, to) in [
            ("https://hub", "https://other"),
            ("Y2E=", "eHg="),
            (r#""hub""#, r#""renamed""#),
            (r#""server""#, proxied),
        ] {
            assert!(!hub().matches_kubeconfig(stored.replace(from, to).as_bytes()), "{to}");
        }
    }

    #[test]
    fn a_stored_route_is_another_ca_or_proxy_for_the_same_address() {
        let config = |server: &str, ca: &str, broker: Option<&str>| {
            let broker = broker.map(|address| BrokerEndpoint { address: address.into(), ca: ca.into() });
            let join_token = JoinToken { server: server.into(), ca: ca.into(), token: "t".into(), broker };
            HubConfig::of_join_token(&join_token, Path::new("")).unwrap()
        };
        for broker in [None, Some("broker:443")] {
            let stored = config("https://hub", "old", broker).config_files(Path::new("")).unwrap();
            let previous = config("https://hub", "new", broker).with_stored_route(&stored).unwrap();
            assert_eq!(previous.config_files(Path::new("")).unwrap(), stored);
            assert!(config("https://hub", "old", broker).with_stored_route(&stored).is_none());
            assert!(
                config("https://other", "new", broker.map(|_| "other:443"))
                    .with_stored_route(&stored)
                    .is_none()
            );
        }
    }
}
