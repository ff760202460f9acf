//! Keeps one credential of an add-on valid, in a secret beside the add-on.

use std::pin::pin;

use anyhow::{Context, Result};
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use serde::de::IgnoredAny;
use tokio::time::sleep;
use windrose_api::addon::{
    self, KubeClientDriver, ManagedClusterAddOn, Registration, cluster_group, dns_name, token_user,
};
use windrose_api::cluster::{ADDON_NAME_LABEL, CLIENT_SIGNER, CLUSTER_NAME_LABEL};
use windrose_api::condition::Condition;
use windrose_certs::{Certificate, Subject};
use windrose_controller::{ErrorExt, Key, Watch};

use super::{AddonTask, InstallLocation, RETRY, token};
use crate::registration::certificate::{AFTER_DENIAL, CsrNotSigned, CsrParams, CsrRefused, sleep_until};
use crate::registration::store::{CERTIFICATE, KEY, KUBECONFIG, SecretData, SecretStore};

/// One entry of an add-on's `status.registrations`, with the defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Credential {
    pub location: InstallLocation,
    addon: String,
    signer: String,
    auth: AuthMethod,
}

/// How an add-on authenticates.
#[derive(Clone, Debug, PartialEq)]
enum AuthMethod {
    Certificate(Subject),
    /// A token for the ServiceAccount with this uid.
    Token(String),
    /// The hub has not yet acted on the agent's choice between a certificate and a token. An existing Secret is kept.
    Pending,
}

/// Keeps the certificate that was last issued for half of the life that it had left. One that is short-lived or
/// backdated is due as soon as it is issued, and each renewal changes the Secret, which prompts another check.
#[derive(Default)]
struct RenewalLimit {
    fingerprint: String,
    earliest: Timestamp,
}

impl RenewalLimit {
    fn after_issue(certificate: &Certificate, now: Timestamp) -> Self {
        let earliest = now + (certificate.not_after.duration_since(now) / 2);
        Self { fingerprint: certificate.fingerprint.clone(), earliest: earliest.max(now + RETRY.limit) }
    }

    fn renew_at(&self, certificate: &Certificate) -> Timestamp {
        match certificate.fingerprint == self.fingerprint {
            true => certificate.renew_at().max(self.earliest),
            false => certificate.renew_at(),
        }
    }
}

impl Credential {
    pub(super) fn all(addon: &ManagedClusterAddOn, driver: KubeClientDriver) -> Vec<Self> {
        let Some(status) = &addon.status else { return Vec::new() };
        let cluster = addon.namespace().unwrap_or_default();
        let name = addon.name_any();
        let credential = |Registration { signer_name, subject }: &Registration| {
            let addon::RegistrationSubject { identity, organization_unit: units } =
                subject.clone().unwrap_or_default();
            let is_client = signer_name == CLIENT_SIGNER;
            let group = cluster_group(&cluster, &name);
            let auth = match driver {
                KubeClientDriver::Token if is_client => token::account_uid(&status.state.conditions)
                    .map_or(AuthMethod::Pending, AuthMethod::Token),
                _ if is_client && identity.user == token_user(&cluster, &name) => AuthMethod::Pending,
                _ => AuthMethod::Certificate(Subject {
                    user: if identity.user.is_empty() {
                        format!("{group}:agent:{name}")
                    } else {
                        identity.user
                    },
                    groups: if identity.groups.is_empty() && is_client {
                        vec![group]
                    } else {
                        identity.groups
                    },
                    units,
                }),
            };
            Self {
                location: InstallLocation::of(addon),
                addon: name.clone(),
                signer: signer_name.clone(),
                auth,
            }
        };
        let mut all: Vec<Self> = Vec::new();
        // Two credentials that shared a Secret would overwrite each other for ever.
        for credential in status.registrations.iter().map(credential) {
            if all.iter().all(|other| other.secret() != credential.secret()) {
                all.push(credential);
            }
        }
        all
    }

    pub(super) fn secret(&self) -> Key {
        Key::new(self.location.namespace.as_str(), addon::secret_name(&self.addon, &self.signer))
    }
}

impl AddonTask<'_> {
    /// Keeps the credential valid. Checks it when it is due for renewal, and whenever its Secret changes.
    pub(super) async fn rotate_credential(&self, credential: &Credential) {
        let client = self.controller.client_for(credential.location.is_hosted);
        let secret = credential.secret();
        let (r#type, success_reason, failure_reason) = match credential.auth {
            AuthMethod::Pending => return,
            AuthMethod::Token(_) => ("TokenRefreshed", "TokenRefreshed", "TokenRefreshFailed"),
            AuthMethod::Certificate(_) => {
                ("ClusterCertificateRotated", "ClientCertificateUpdated", "ClientCertificateUpdateFailed")
            }
        };
        let watch = Watch::of::<Secret>(client)
            .namespace(&secret.namespace)
            .fields(&format!("metadata.name={}", secret.name));
        let mut changes = pin!(watch.into_stream::<IgnoredAny>());
        let mut failures = 0;
        let mut limit = RenewalLimit::default();
        loop {
            match self.ensure(credential, &SecretStore::new(client, secret.clone()), &mut limit).await {
                Ok(due) => {
                    failures = 0;
                    self.set_condition(Condition::new(
                        r#type,
                        true,
                        success_reason,
                        "the add-on has valid credentials",
                    ))
                    .await;
                    // An issuer that is about to expire issues credentials that are due for renewal at once.
                    let due = due.max(Timestamp::now() + RETRY.limit);
                    tokio::select! {
                        () = sleep_until(due) => {}
                        _ = changes.next() => {}
                    }
                }
                Err(error) => {
                    failures += 1;
                    // The first failures are expected: the add-on's namespace usually does not exist yet.
                    if failures > 3 || error.is::<CsrRefused>() || error.is::<CsrNotSigned>() {
                        tracing::warn!(addon = %self.key.name, "cannot obtain credentials: {}", error.one_line());
                        self.set_condition(Condition::new(r#type, false, failure_reason, error.one_line()))
                            .await;
                    }
                    sleep(if error.is::<CsrRefused>() { AFTER_DENIAL } else { RETRY }.after(failures)).await;
                }
            }
        }
    }

    /// Makes the Secret hold a valid credential, and returns the time to renew it.
    async fn ensure(
        &self,
        credential: &Credential,
        store: &SecretStore,
        limit: &mut RenewalLimit,
    ) -> Result<Timestamp> {
        self.controller.label_secret(credential.location.is_hosted, &credential.secret()).await?;
        match &credential.auth {
            AuthMethod::Certificate(subject) => {
                self.ensure_certificate(&credential.signer, subject, store, limit).await
            }
            AuthMethod::Token(account) => self.ensure_token(account, store).await,
            AuthMethod::Pending => Ok(Timestamp::MAX),
        }
    }

    async fn ensure_certificate(
        &self,
        signer: &str,
        subject: &Subject,
        store: &SecretStore,
        limit: &mut RenewalLimit,
    ) -> Result<Timestamp> {
        let member = self.controller.member;
        let Key { namespace: cluster, name } = &self.key;
        let renewal_time = |stored: &SecretData, limit: &RenewalLimit| {
            let certificate =
                Certificate::parse(stored.get(CERTIFICATE).filter(|_| stored.contains_key(KEY))?).ok()?;
            (sorted(&certificate.subject) == sorted(subject)).then(|| limit.renew_at(&certificate))
        };
        let mut stored = store.read().await?;
        let is_client = signer == CLIENT_SIGNER;
        let is_for_this_hub = !is_client
            || stored.get(KUBECONFIG).is_some_and(|kubeconfig| member.hub.matches_kubeconfig(kubeconfig));
        let is_due =
            !is_for_this_hub || renewal_time(&stored, limit).is_none_or(|due| due <= Timestamp::now());
        if is_due {
            let csr_params = CsrParams {
                name_prefix: format!("addon-{cluster}-{name}-"),
                labels: [(CLUSTER_NAME_LABEL, cluster.to_string()), (ADDON_NAME_LABEL, name.to_string())]
                    .into(),
                signer: signer.to_owned(),
                subject: subject.clone(),
                dns_names: vec![dns_name(name)],
                lifetime_seconds: self.controller.certificate_seconds,
            };
            let kubeconfig = is_client.then(|| member.hub.kubeconfig()).transpose()?;
            let kubeconfig = kubeconfig.map(|file| (KUBECONFIG.to_owned(), file));
            stored = csr_params.obtain(&member.client, store, kubeconfig.into_iter().collect()).await?;
        }
        if stored.contains_key(token::TOKEN) {
            store.update(|entries| drop(entries.remove(token::TOKEN))).await?;
        }
        // If the signer changed the subject, asking again would get the same certificate for ever.
        let issued = stored
            .get(CERTIFICATE)
            .and_then(|pem| Certificate::parse(pem).ok())
            .with_context(|| format!("the Secret of the add-on {name} has no readable certificate"))?;
        if is_due {
            *limit = RenewalLimit::after_issue(&issued, Timestamp::now());
        }
        match renewal_time(&stored, limit) {
            Some(due) => Ok(due),
            None => Err(CsrRefused {
                request: format!("to {signer}"),
                why: format!("the certificate was issued for {:?} instead", issued.subject),
            }
            .into()),
        }
    }
}

fn sorted(subject: &Subject) -> Subject {
    let mut subject = subject.clone();
    for names in [&mut subject.groups, &mut subject.units] {
        names.sort();
        names.dedup();
    }
    subject
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_an_entry_leaves_out_is_filled_in() {
        let addon = json!({"metadata": {"name": "a", "namespace": "c"}, "spec": {"installNamespace": "n"},
            "status": {"registrations": [{"signerName": CLIENT_SIGNER}, {"signerName": "b.io/d"}, {"signerName": "b.io/d"}]}});
        let all = Credential::all(&serde_json::from_value(addon).unwrap(), KubeClientDriver::Csr);
        let secrets: Vec<_> = all.iter().map(|credential| credential.secret().to_string()).collect();
        assert_eq!(secrets, ["n/a-hub-kubeconfig", "n/a-b.io-d-client-cert"]);
        let group = "system:open-cluster-management:cluster:c:addon:a";
        let subject = |groups| {
            AuthMethod::Certificate(Subject { user: format!("{group}:agent:a"), groups, units: Vec::new() })
        };
        assert_eq!([&all[0].auth, &all[1].auth], [&subject(vec![group.to_owned()]), &subject(Vec::new())]);
    }

    #[test]
    fn a_certificate_that_is_due_when_issued_is_kept_for_half_of_its_life() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let certificate = |fingerprint: &str, seconds| Certificate {
            subject: Subject { user: String::new(), groups: Vec::new(), units: Vec::new() },
            fingerprint: fingerprint.to_owned(),
            not_before: at(-300),
            not_after: at(seconds),
        };
        for (seconds, renewal) in [(2, 10), (60, 30), (9700, 7700)] {
            let issued = certificate("00", seconds);
            assert_eq!(RenewalLimit::after_issue(&issued, at(0)).renew_at(&issued), at(renewal));
        }
        let limit = RenewalLimit::after_issue(&certificate("00", 9700), at(0));
        assert!(limit.renew_at(&certificate("01", 60)) < at(0));
    }
}
