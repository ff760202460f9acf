//! Asks the hub for a certificate, and waits for it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::Client;
use serde_json::json;
use tokio::time::{Instant, sleep};
use windrose_api::cluster::WINDROSE_AGENT_ANNOTATION;
use windrose_api::hash;
use windrose_certs::{Certificate, CsrState, PENDING_REQUEST_ENTRY, PrivateKey, SIGNING_DEADLINE, Subject};
use windrose_controller::{Backoff, Key, Objects};

use super::store::{CERTIFICATE, KEY, PENDING_KEY, SecretData, SecretStore};

/// The backoff after a denied request. Kubernetes deletes a denied request after an hour, so the hub has at most ten at
/// a time.
pub(crate) const AFTER_DENIAL: Backoff =
    Backoff { first: Duration::from_secs(30), limit: Duration::from_secs(30 * 60) };
/// The shortest and longest polling interval. The agent may not watch signing requests, as that would show it every
/// cluster's. It polls often at first, when a controller may be the approver.
const POLL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(3));

/// The content of a CertificateSigningRequest, apart from its key.
#[derive(Clone, Debug)]
pub(crate) struct CsrParams {
    pub name_prefix: String,
    pub labels: BTreeMap<&'static str, String>,
    pub signer: String,
    pub subject: Subject,
    pub dns_names: Vec<String>,
    pub lifetime_seconds: Option<i32>,
}

/// The request was denied, or gave no usable certificate. A retry creates a new request.
#[derive(Debug, thiserror::Error)]
#[error("the hub has refused the request {request}: {why}")]
pub(crate) struct CsrRefused {
    pub request: String,
    pub why: String,
}

/// The request is approved, and its signer is overdue. A retry waits for the same request.
#[derive(Debug, thiserror::Error)]
#[error("the request {request} is approved, but the hub has not signed it as {signer}")]
pub(crate) struct CsrNotSigned {
    request: String,
    pub signer: String,
}

impl CsrParams {
    /// Requests a certificate, stores it with its key and the entries of `also`, and returns the Secret's data.
    ///
    /// The key is stored first and the request is named after it. So there is one request, however
    /// often this is interrupted and called again.
    pub(crate) async fn obtain(
        &self,
        hub: &Client,
        store: &SecretStore,
        also: SecretData,
    ) -> anyhow::Result<SecretData> {
        let key = pending_key(store).await?;
        let certificate = match self.await_certificate(hub, &key).await {
            Err(error) if error.is::<CsrRefused>() => {
                store.update(forget_request).await?;
                return Err(error);
            }
            answer => answer?,
        };
        let issued = [(CERTIFICATE.to_owned(), certificate), (KEY.to_owned(), key.to_pem().into())];
        let keep = |entries: &mut SecretData| {
            forget_request(entries);
            entries.extend(also.into_iter().chain(issued));
        };
        store.update(keep).await
    }

    /// Creates the request, unless it exists.
    pub(super) async fn submit(&self, hub: &Client, key: &PrivateKey) -> anyhow::Result<()> {
        self.get_or_create(hub, key).await.map(drop)
    }

    /// `None` if the request was missing, and has just been created.
    async fn get_or_create(
        &self,
        hub: &Client,
        key: &PrivateKey,
    ) -> anyhow::Result<Option<CertificateSigningRequest>> {
        let name = self.name(key);
        let requests = Objects::of::<CertificateSigningRequest>(hub);
        let found =
            requests.get(&Key::new("", name.as_str())).await.context("reading the signing request")?;
        if found.is_none() {
            drop(requests.create("", &self.request(&name, key)?).await.context("asking for a certificate")?);
        }
        Ok(found)
    }

    fn name(&self, key: &PrivateKey) -> String {
        let Subject { user, groups, units } = &self.subject;
        let content = hash::of_json(json!([key.fingerprint(), self.signer, user, groups, units]));
        format!("{}{}", self.name_prefix, &content[..10])
    }

    async fn await_certificate(&self, hub: &Client, key: &PrivateKey) -> anyhow::Result<Vec<u8>> {
        let name = self.name(key);
        let began = Instant::now();
        let mut has_logged = false;
        let mut approved_at = None;
        loop {
            if let Some(request) = self.get_or_create(hub, key).await? {
                match issued_certificate(&request, key) {
                    Ok(Some(certificate)) => return Ok(certificate),
                    Ok(None) if CsrState::of(&request) == CsrState::Approved => {
                        if approved_at.get_or_insert_with(Instant::now).elapsed() > SIGNING_DEADLINE {
                            bail!(CsrNotSigned { request: name, signer: self.signer.clone() });
                        }
                    }
                    Ok(None) => {}
                    Err(why) => bail!(CsrRefused { request: name, why }),
                }
            }
            if approved_at.is_none() && !std::mem::replace(&mut has_logged, true) {
                tracing::info!(
                    request = name,
                    key = key.fingerprint(),
                    "waiting for the hub to approve the request"
                );
            }
            sleep((began.elapsed() / 10).clamp(POLL.0, POLL.1)).await;
        }
    }

    fn request(&self, name: &str, key: &PrivateKey) -> anyhow::Result<serde_json::Value> {
        Ok(json!({
            "metadata": {"name": name, "labels": self.labels, "annotations": {WINDROSE_AGENT_ANNOTATION: "true"}},
            "spec": {
                "request": ByteString(key.request(&self.subject, &self.dns_names)?.into()),
                "signerName": self.signer,
                "usages": ["digital signature", "key encipherment", "client auth"],
                "expirationSeconds": self.lifetime_seconds,
            },
        }))
    }
}

fn forget_request(entries: &mut SecretData) {
    entries.remove(PENDING_KEY);
    entries.remove(PENDING_REQUEST_ENTRY);
}

pub(super) async fn pending_key(store: &SecretStore) -> anyhow::Result<PrivateKey> {
    if let Some(key) = store.read().await?.get(PENDING_KEY).and_then(|pem| PrivateKey::parse(pem).ok()) {
        return Ok(key);
    }
    let key = PrivateKey::generate()?;
    store.update(|entries| drop(entries.insert(PENDING_KEY.to_owned(), key.to_pem().into()))).await?;
    Ok(key)
}

/// The issued certificate, or `None` while the request is pending. The error says why there will be no certificate.
fn issued_certificate(
    request: &CertificateSigningRequest,
    key: &PrivateKey,
) -> Result<Option<Vec<u8>>, String> {
    let pem = match CsrState::of(request) {
        CsrState::Refused(why) => return Err(why),
        CsrState::Undecided | CsrState::Approved => return Ok(None),
        CsrState::Issued(pem) => pem.to_vec(),
    };
    match Certificate::parse(&pem) {
        Ok(issued) if issued.fingerprint != key.fingerprint() => {
            Err("the certificate is for another key".to_owned())
        }
        Ok(issued) if issued.not_after <= Timestamp::now() => Err("the certificate has expired".to_owned()),
        Ok(_) => Ok(Some(pem)),
        Err(error) => Err(format!("the certificate cannot be read: {error}")),
    }
}

/// Sleeps until a wall-clock time. It rereads the clock now and then, as a suspend or a correction can move it.
pub(crate) async fn sleep_until(time: Timestamp) {
    while let Ok(left) = Duration::try_from(time.duration_since(Timestamp::now())) {
        sleep(left.min(Duration::from_secs(5 * 60))).await;
    }
}
