//! The token that `windrose cluster token` prints.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::Uri;
use serde::{Deserialize, Serialize};

/// The version of the format. JSON in URL-safe base64 follows it.
const PREFIX: &str = "windrose1.";

/// All that an agent needs to ask to join a hub. Users copy it as one word.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JoinToken {
    /// The URL of the hub's API server.
    pub server: String,
    /// The only CAs that the agent will trust for `server`, as PEM.
    pub ca: String,
    /// The bearer token with which the agent sends its first signing request.
    pub token: String,
    /// If it is set, the agent joins through the broker, and only its add-ons use `server`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub broker: Option<BrokerEndpoint>,
}

/// How an agent reaches the hub's broker.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BrokerEndpoint {
    /// As `host:port`.
    pub address: String,
    /// The CAs that may sign the broker's certificate, as PEM.
    pub ca: String,
}

/// Checks that an API server could be dialled at this URL. The error follows the URL in a sentence.
pub fn check_server_url(text: &str) -> Result<(), &'static str> {
    let url = text.parse::<Uri>().ok().filter(|_| text.starts_with("https://"));
    let url =
        url.filter(|url| !host_of(url).is_empty()).ok_or("must begin with https://, and name a host")?;
    let authority = url.authority().map_or("", |authority| authority.as_str());
    if authority.contains('@') {
        return Err("must have no user or password");
    }
    // `Uri` takes a port that is out of range for no port.
    if Some(authority) != url.host() && url.port_u16().is_none_or(|port| port == 0) {
        return Err("must have a port from 1 to 65535");
    }
    match host_of(&url).parse::<IpAddr>() {
        Ok(address) if address.is_unspecified() => Err("is an address to listen on, and cannot be dialled"),
        _ => Ok(()),
    }
}

/// Whether this URL names a Service, which only pods of that cluster can resolve.
pub fn is_service_url(url: &str) -> bool {
    url.parse().is_ok_and(|url| {
        let host = host_of(&url);
        host.ends_with(".svc")
            || host.ends_with(".svc.cluster.local")
            || ["kubernetes", "kubernetes.default"].contains(&host.as_str())
    })
}

/// Whether this is an https URL that another cluster could reach: not on loopback, and not a Service's name.
pub fn is_external_url(url: &str) -> bool {
    let host = url.parse().map(|url| host_of(&url)).unwrap_or_default();
    let is_loopback =
        host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    check_server_url(url).is_ok() && !is_service_url(url) && !is_loopback
}

fn host_of(url: &Uri) -> String {
    url.host().unwrap_or_default().trim_matches(['[', ']', '.']).to_ascii_lowercase()
}

impl JoinToken {
    pub fn encode(&self) -> String {
        format!("{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(serde_json::json!(self).to_string()))
    }
}

impl FromStr for JoinToken {
    type Err = anyhow::Error;

    /// Ignores whitespace, as a mail program or a terminal may have broken the token into lines.
    fn from_str(text: &str) -> anyhow::Result<Self> {
        let word: String = text.split_whitespace().collect();
        let encoded =
            word.strip_prefix(PREFIX).with_context(|| format!("a join token begins with {PREFIX}"))?;
        let read =
            BASE64_URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let join_token: Self = read.context("the join token is damaged; copy the whole of it")?;
        ensure!(join_token.server.starts_with("https://"), "the join token's server is not https");
        ensure!(!join_token.ca.is_empty(), "the join token has no CA certificate");
        Ok(join_token)
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinToken").field("server", &self.server).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_token_survives_line_breaks_and_a_cut_one_is_refused() {
        let join_token =
            JoinToken { server: "https://h".into(), ca: "c".into(), token: "t".into(), broker: None };
        let stored = "windrose1.eyJjYSI6ImMiLCJzZXJ2ZXIiOiJodHRwczovL2giLCJ0b2tlbiI6InQifQ";
        for text in [stored, &join_token.encode(), &stored.replace("ZX", "Z\r\n X")] {
            assert_eq!(text.parse::<JoinToken>().unwrap(), join_token);
        }
        assert!(stored[..30].parse::<JoinToken>().unwrap_err().to_string().contains("damaged"));
    }

    #[test]
    fn another_cluster_reaches_neither_loopback_nor_a_service() {
        for url in
            ["https://hub.example:6443", "https://10.0.0.1", "https://[2001:db8::1]", "https://a.svc.example"]
        {
            assert!(is_external_url(url), "{url}");
        }
        for host in
            ["", "[::1]:6443", "0.0.0.0", "localhost", "kubernetes.default.svc", "api.a.svc.cluster.local."]
        {
            assert!(!is_external_url(&format!("https://{host}")), "{host}");
        }
    }

    #[test]
    fn a_url_that_cannot_be_dialled_is_refused() {
        for url in ["https://127.0.0.1:6443", "https://[2001:db8::1]", "https://hub.example/clusters/a"] {
            assert_eq!(check_server_url(url), Ok(()), "{url}");
        }
        for (url, complaint) in [
            ("hub.example:6443", "https://"),
            ("https://:6443", "name a host"),
            ("https://hub.example:66443", "port"),
            ("https://hub.example:0", "port"),
            ("https://me:secret@hub.example", "password"),
            ("https://0.0.0.0:6443", "listen"),
            ("https://[::]:6443", "listen"),
        ] {
            assert!(check_server_url(url).unwrap_err().contains(complaint), "{url}");
        }
    }
}
