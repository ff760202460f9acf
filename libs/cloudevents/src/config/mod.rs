//! The clients' configuration files, as Open Cluster Management defines them.

mod tls;
mod topics;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::Uri;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use windrose_dial::{Connector, Proxy};

pub use self::tls::ClientTls;
pub use self::topics::Topics;
use crate::mqtt::RefusedPayload;

/// The configuration file of the `grpc` driver.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GrpcConfig {
    /// As `host:port`.
    pub url: String,
    #[serde(flatten)]
    pub certificates: ClientTls,
    pub token: Option<String>,
    /// The file is read again for each call.
    pub token_file: Option<PathBuf>,
    /// How long a stream may go without an event or a heartbeat.
    #[serde(deserialize_with = "duration")]
    pub server_healthiness_timeout: Option<Duration>,
    pub keep_alive_config: KeepAlive,
    /// A Windrose extension: the proxy to use, whatever `HTTPS_PROXY` and `NO_PROXY` say.
    #[serde(rename = "windroseProxyURL")]
    pub proxy_url: Option<String>,
    /// A Windrose extension: what an HTTPS proxy is verified against beside the system's CAs, as PEM in base64.
    #[serde(rename = "windroseProxyCAData")]
    pub proxy_ca_data: Option<String>,
}

/// The HTTP/2 pings of a gRPC connection.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KeepAlive {
    #[serde(deserialize_with = "duration")]
    pub time: Option<Duration>,
    #[serde(deserialize_with = "duration")]
    pub timeout: Option<Duration>,
    pub enable: bool,
    pub permit_without_stream: bool,
}

/// The configuration file of the `mqtt` driver.
#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MqttConfig {
    /// As `host:port`.
    pub broker_host: String,
    pub topics: Topics,
    #[serde(flatten)]
    pub(crate) certificates: ClientTls,
    #[serde(deserialize_with = "text")]
    pub(crate) username: Option<String>,
    #[serde(deserialize_with = "text")]
    pub(crate) password: Option<String>,
    /// In seconds.
    pub(crate) keep_alive: Option<u16>,
    #[serde(deserialize_with = "duration")]
    pub(crate) dial_timeout: Option<Duration>,
    #[serde(rename = "pubQoS")]
    pub(crate) publish_qos: Option<u8>,
    #[serde(rename = "subQoS")]
    pub(crate) subscribe_qos: Option<u8>,
    /// Outlasts a connection, since finding it out ends one.
    #[serde(skip)]
    pub(crate) refused_payload: RefusedPayload,
}

impl GrpcConfig {
    pub fn load(path: &Path) -> Result<Self> {
        load(path, |config: &Self| {
            let (host, _) = config.address()?;
            config.certificates.check()?;
            config.connector()?;
            let has_token = config.token.is_some() || config.token_file.is_some();
            ensure!(
                !has_token || config.certificates.is_enabled_for(host),
                "a token needs TLS; give caFile or caData"
            );
            Ok(())
        })
    }

    /// Reads a file's content, and none of the files that it names.
    pub fn parse(file: &[u8]) -> Result<Self> {
        parse(file)
    }

    /// The server's host and port.
    pub fn address(&self) -> Result<(&str, u16)> {
        // The schemes by which Go's gRPC is told how to resolve a name.
        let url = ["dns:///", "passthrough:///"].iter().find_map(|scheme| self.url.strip_prefix(scheme));
        host_and_port(url.unwrap_or(&self.url), 443).context("url")
    }

    /// The server, with the scheme that says whether it has TLS.
    pub(crate) fn origin(&self) -> Result<Uri> {
        let (host, port) = self.address()?;
        let scheme = if self.certificates.is_enabled_for(host) { "https" } else { "http" };
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        Ok(format!("{scheme}://{host}:{port}").parse()?)
    }

    pub(crate) fn connector(&self) -> Result<Connector> {
        let proxy = match &self.proxy_url {
            Some(url) => Some(url.parse().context("windroseProxyURL")?),
            None => Proxy::from_env(&self.origin()?)?,
        };
        let proxy_ca = tls::read(self.proxy_ca_data.as_deref(), None).context("windroseProxyCAData")?;
        Connector::new(proxy, &tls::chain(&proxy_ca.unwrap_or_default()).context("windroseProxyCAData")?)
    }

    /// Whether the configuration in `file` names the same server and trusts the same CA.
    pub fn has_server_of(&self, file: &[u8]) -> bool {
        let server = |config: &Self| Some((config.url.clone(), config.certificates.ca_base64().ok()?));
        parse(file).ok().as_ref().and_then(server).is_some_and(|other| Some(other) == server(self))
    }

    /// The same server, with this certificate and key, as PEM, in place of the current credentials.
    #[must_use]
    pub fn with_identity(&self, certificate: &[u8], key: &[u8]) -> Self {
        let certificates = ClientTls {
            client_cert_data: Some(BASE64_STANDARD.encode(certificate)),
            client_key_data: Some(BASE64_STANDARD.encode(key)),
            ..self.certificates.clone()
        };
        Self { certificates, token: None, token_file: None, ..self.clone() }
    }

    /// Renders a configuration file for the same server, with a client certificate in place of the current credentials.
    pub fn with_certificate(&self, certificate: &Path, key: &Path) -> Result<Vec<u8>> {
        let text = |time: Option<Duration>| time.map(|duration| format!("{}ms", duration.as_millis()));
        let KeepAlive { time, timeout, enable, permit_without_stream } = self.keep_alive_config;
        let mut file = json!({
            "url": self.url,
            "caData": self.certificates.ca_base64()?,
            "windroseFetchedCAFile": self.certificates.fetched_ca_file,
            "windroseProxyURL": self.proxy_url,
            "windroseProxyCAData": self.proxy_ca_data,
            "clientCertFile": certificate,
            "clientKeyFile": key,
            "serverHealthinessTimeout": text(self.server_healthiness_timeout),
            "keepAliveConfig": {
                "enable": enable, "time": text(time), "timeout": text(timeout),
                "permitWithoutStream": permit_without_stream,
            },
        });
        drop_unset(&mut file);
        Ok(serde_json::to_vec_pretty(&file)?)
    }
}

impl MqttConfig {
    pub fn load(path: &Path) -> Result<Self> {
        load(path, |config: &Self| {
            config.address()?;
            let levels = [config.publish_qos, config.subscribe_qos];
            ensure!(levels.iter().flatten().all(|&level| level <= 2), "pubQoS and subQoS must be 0, 1 or 2");
            config.certificates.check()?;
            config.topics.check()
        })
    }

    pub(crate) fn address(&self) -> Result<(&str, u16)> {
        let (host, _) = host_and_port(&self.broker_host, 0).context("brokerHost")?;
        host_and_port(&self.broker_host, if self.certificates.is_enabled_for(host) { 8883 } else { 1883 })
    }
}

/// Reads a file of YAML or JSON. An empty value counts as unset, and an unknown key is ignored.
pub fn load<T: DeserializeOwned>(path: &Path, check: impl Fn(&T) -> Result<()>) -> Result<T> {
    let read = || {
        let config = parse(&std::fs::read(path)?)?;
        check(&config).map(|()| config)
    };
    read().with_context(|| format!("reading {}", path.display()))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let text = windrose_document::decode(bytes)?;
    // The parser's own message quotes the lines around, and they may hold a password.
    let mut value: Value = serde_saphyr::from_str(&text).map_err(|error| match error.location() {
        Some(place) => anyhow!("line {} is not valid YAML", place.line()),
        None => anyhow!("the file is not valid YAML"),
    })?;
    drop_unset(&mut value);
    ensure!(value.is_null() || value.is_object(), "the file must be a mapping of settings");
    for (key, _) in value.as_object().into_iter().flatten() {
        if let Some(known) = ClientTls::misspelt_key(key) {
            bail!("there is no setting {key}; write {known}");
        }
    }
    Ok(serde_json::from_value(if value.is_null() { json!({}) } else { value })?)
}

fn drop_unset(value: &mut Value) {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && value != "" && *value != json!([]));
        fields.values_mut().for_each(drop_unset);
    }
}

/// Deserializes a duration like `30s`, or a number of nanoseconds. Zero counts as unset.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let parsed =
        value.as_u64().map(Duration::from_nanos).or_else(|| humantime::parse_duration(value.as_str()?).ok());
    let parsed = parsed.ok_or_else(|| D::Error::custom(format!("{value} is not a duration like 30s")))?;
    // A longer duration would overflow a timer.
    Ok(Some(parsed.min(Duration::from_secs(u32::MAX.into()))).filter(|duration| !duration.is_zero()))
}

/// Deserializes a string that YAML may have taken for a number.
pub fn text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    Ok(Some(match Value::deserialize(deserializer)? {
        Value::String(text) => text,
        other => other.to_string(),
    }))
}

fn host_and_port(address: &str, default_port: u16) -> Result<(&str, u16)> {
    ensure!(!address.is_empty(), "an address is required");
    let wrong = || format!("{address} must be written as HOST:PORT");
    ensure!(!address.contains(['/', '@']), wrong());
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.parse().with_context(wrong)?),
        None => (address, default_port),
    };
    Ok((host.trim_matches(['[', ']']), port))
}

#[cfg(test)]
mod tests;
