//! Requests to one repository of a registry, with the token that the registry asks for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::ACCEPT;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use ipnet::IpNet;
use parking_lot::Mutex;
use serde_json::Value;

use super::reference::OciReference;
use crate::fetch::Credentials;
use crate::fetch::http::{HttpClient, HttpResponse, server_of};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, \
                              application/vnd.docker.distribution.manifest.v2+json, */*";

pub(super) struct Registry {
    client: HttpClient,
    host: String,
    repository: String,
    is_plain_http: AtomicBool,
    /// The header `Authorization` that has the Secret's password.
    basic: Option<String>,
    /// The header that has last answered a challenge.
    authorization: Mutex<Option<String>>,
}

impl Registry {
    pub(super) fn new(
        reference: &OciReference,
        is_plain_http: bool,
        credentials: &Credentials,
        networks: Arc<[IpNet]>,
    ) -> Result<Self, String> {
        Ok(Self {
            client: HttpClient::new(credentials, networks)?,
            host: reference.registry.clone(),
            repository: reference.repository.clone(),
            is_plain_http: is_plain_http.into(),
            basic: credentials.for_registry(&reference.registry),
            authorization: Mutex::default(),
        })
    }

    /// `path` is below the repository's, like `tags/list`.
    pub(super) async fn send(&self, method: Method, path: &str) -> Result<HttpResponse, String> {
        let mut outcome = self.send_once(method.clone(), path).await;
        // As for docker and oras, a registry on loopback needs no TLS.
        if outcome.as_ref().is_err_and(|why| why.contains("not TLS"))
            && self.url(path)?.host().is_some_and(windrose_dial::is_loopback)
        {
            self.is_plain_http.store(true, Ordering::Relaxed);
            outcome = self.send_once(method.clone(), path).await;
        }
        let response = outcome?;
        // A server that the registry has redirected to must not ask for the credentials.
        let is_challenged = response.status() == StatusCode::UNAUTHORIZED
            && server_of(&response.url) == server_of(&self.url(path)?);
        let Some(challenge) = response.header("www-authenticate").filter(|_| is_challenged) else {
            return Ok(response);
        };
        let authorization = match parameter(challenge, "realm").filter(|_| challenge.starts_with("Bearer")) {
            Some(realm) => {
                Some(self.token(realm, parameter(challenge, "service").unwrap_or_default()).await?)
            }
            None => self.basic.clone(),
        };
        *self.authorization.lock() = authorization;
        self.send_once(method, path).await
    }

    pub(super) fn not_a_registry(&self) -> String {
        format!("{} does not answer as an OCI registry does", self.host)
    }

    async fn send_once(&self, method: Method, path: &str) -> Result<HttpResponse, String> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
        let authorization = self.authorization.lock().clone();
        self.client.send(method, &self.url(path)?, headers, authorization.as_deref()).await
    }

    fn url(&self, path: &str) -> Result<Uri, String> {
        let scheme = if self.is_plain_http.load(Ordering::Relaxed) { "http" } else { "https" };
        format!("{scheme}://{}/v2/{}/{path}", self.host, self.repository)
            .parse()
            .map_err(|_| self.not_a_registry())
    }

    /// The registry says which service takes its passwords. That may be on another host, as Docker Hub's is.
    async fn token(&self, realm: &str, service: &str) -> Result<String, String> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        let scope = format!("repository:{}:pull", self.repository);
        let query = query.append_pair("service", service).append_pair("scope", &scope).finish();
        let separator = if realm.contains('?') { '&' } else { '?' };
        let url = format!("{realm}{separator}{query}").parse().map_err(|_| self.not_a_registry())?;
        let response = self.client.send(Method::GET, &url, HeaderMap::new(), self.basic.as_deref()).await?;
        let bytes = response.success(&format!("token for {}", self.repository))?.bytes().await?;
        let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let token = answer["token"].as_str().or(answer["access_token"].as_str());
        Ok(format!("Bearer {}", token.ok_or_else(|| self.not_a_registry())?))
    }
}

/// The value of `NAME="VALUE"` in a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    Some(challenge.split_once(&format!("{name}=\""))?.1.split_once('"')?.0)
}
