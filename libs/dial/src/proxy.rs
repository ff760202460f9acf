//! A proxy's URL, and the proxy that the environment names.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use http::Uri;
use http::uri::Scheme;
use percent_encoding::percent_decode_str;

use crate::no_proxy::is_exempt;

const EXPECTED: &str = "a proxy must be written as [http|https|socks5]://[USER:PASSWORD@]HOST[:PORT]";

/// An HTTP, HTTPS or SOCKS5 proxy. Neither its `Display` nor its errors show its credentials.
#[derive(Clone)]
pub struct Proxy {
    pub(crate) protocol: Protocol,
    /// With a port, and without credentials.
    pub(crate) address: Uri,
    /// The user and the password.
    pub(crate) credentials: Option<(String, String)>,
    url: Uri,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http,
    Https,
    /// The proxy resolves the server's name.
    Socks5,
}

impl Proxy {
    /// The proxy that `HTTPS_PROXY` and `NO_PROXY` give for `server`. A server without TLS has none.
    pub fn from_env(server: &Uri) -> Result<Option<Self>> {
        let Some(url) = variable("HTTPS_PROXY") else { return Ok(None) };
        let exemptions = variable("NO_PROXY").unwrap_or_default();
        let is_direct = server.scheme() != Some(&Scheme::HTTPS)
            || is_exempt(&exemptions, server.host().unwrap_or_default(), port_of(server));
        if is_direct { Ok(None) } else { url.parse().map(Some).context("HTTPS_PROXY") }
    }

    /// The URL with its scheme and its credentials, as a kubeconfig has it.
    pub fn url(&self) -> &Uri {
        &self.url
    }

    /// Whether the connection to the proxy itself has TLS.
    pub fn has_tls(&self) -> bool {
        self.protocol == Protocol::Https
    }
}

impl FromStr for Proxy {
    type Err = anyhow::Error;

    /// Without a scheme, the proxy speaks HTTP.
    fn from_str(text: &str) -> Result<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let (protocol, scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (Protocol::Http, "http", 80),
            "https" => (Protocol::Https, "https", 443),
            // Both mean the same to Go, and a kubeconfig may have only the first.
            "socks5" | "socks5h" => (Protocol::Socks5, "socks5", 1080),
            _ => bail!(EXPECTED),
        };
        let authority = rest.trim_end_matches('/');
        let url: Uri = format!("{scheme}://{authority}").parse().context(EXPECTED)?;
        let (user_info, host_and_port) = authority.rsplit_once('@').unwrap_or(("", authority));
        let host = url.host().unwrap_or_default();
        let has_valid_port = url.port_u16().is_some() || host_and_port == host;
        ensure!(!host.is_empty() && has_valid_port && !authority.contains(['/', '?', '#']), EXPECTED);
        let address = format!("{scheme}://{host}:{}", url.port_u16().unwrap_or(default_port));
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        let credentials = (!user_info.is_empty()).then(|| (decode(user), decode(password)));
        Ok(Self { protocol, address: address.parse().context(EXPECTED)?, credentials, url })
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.address.to_string().trim_end_matches('/'))
    }
}

pub(crate) fn port_of(server: &Uri) -> u16 {
    server.port_u16().unwrap_or(if server.scheme() == Some(&Scheme::HTTP) { 80 } else { 443 })
}

/// Reads an environment variable by its upper-case name, or else its lower-case one. An empty value counts as unset.
fn variable(name: &str) -> Option<String> {
    let read = |name: &str| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    read(name).or_else(|| read(&name.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_gets_its_scheme_and_its_port_and_shows_no_password() {
        for (text, shown) in [
            ("proxy.example:3128", "http://proxy.example:3128"),
            (" HTTPS://proxy.example/\n", "https://proxy.example:443"),
            ("socks5h://me:hunter2@[2001:db8::1]", "socks5://[2001:db8::1]:1080"),
        ] {
            assert_eq!(text.parse::<Proxy>().unwrap().to_string(), shown);
        }
        let proxy: Proxy = "http://corp%5Cme:a%40b:c@proxy.example".parse().unwrap();
        assert_eq!(proxy.credentials, Some((r"corp\me".to_owned(), "a@b:c".to_owned())));
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_refused_without_being_quoted() {
        for text in ["socks4://me:hunter2@proxy", "http://me:hunter2/x@proxy", "http://proxy:port", "http://"]
        {
            let error = format!("{:#}", text.parse::<Proxy>().err().unwrap());
            assert!(error.starts_with(EXPECTED) && !error.contains("hunter2"), "{error}");
        }
    }
}
