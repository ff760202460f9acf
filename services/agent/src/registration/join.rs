//! Obtains a certificate for a hub, resuming from whatever an earlier run has stored.

mod route;

use std::borrow::Cow;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use kube::{Client, ResourceExt};
use tokio::time::sleep;
use windrose_api::cluster::{
    AGENT_ANNOTATION_PREFIX, ALL_AGENTS_GROUP, CLIENT_SIGNER, CLUSTER_NAME_LABEL, ClientConfig,
    ManagedCluster, ManagedClusterSpec, WINDROSE_AGENT_ANNOTATION, agent_group, agent_user,
    check_cluster_name,
};
use windrose_bundle::AgentKey;
use windrose_certs::{Certificate, Subject, to_pem};
use windrose_controller::{ErrorExt, Key, Objects};

use super::certificate::{AFTER_DENIAL, CsrNotSigned, CsrParams, CsrRefused, pending_key};
use super::store::{
    self, AGENT_NAME, BROKER_CA_BUNDLE, BROKER_CONFIG, CERTIFICATE, CLUSTER_NAME, KEY, SecretData,
};
use super::{HubConfig, RETRY, Registration};

/// The names under which the agent joins a hub.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct JoinIdentity {
    pub cluster: String,
    pub agent: String,
}

/// The hub that the agent now has a certificate for.
pub(super) struct JoinResult<'a> {
    pub identity: JoinIdentity,
    /// Owned if the agent keeps to its stored CA and proxy, in place of the configured ones.
    pub hub: Cow<'a, HubConfig>,
    /// The certificate has just been issued.
    pub is_new: bool,
}

impl JoinIdentity {
    /// Each name is the given one, or else the stored one, or else random.
    fn choose(cluster: Option<&str>, agent: Option<&str>, stored: &SecretData) -> Self {
        let stored = |key| {
            stored
                .get(key)
                .map(|bytes| String::from_utf8_lossy(bytes).trim().to_owned())
                .filter(|name| !name.is_empty())
        };
        let random_id = || std::iter::repeat_with(fastrand::lowercase).take(5).collect();
        Self {
            cluster: cluster
                .map(str::to_owned)
                .or_else(|| stored(CLUSTER_NAME))
                .unwrap_or_else(|| uuid::Uuid::new_v4().to_string()),
            agent: agent.map(str::to_owned).or_else(|| stored(AGENT_NAME)).unwrap_or_else(random_id),
        }
    }

    /// The stored certificate, if it is this agent's, for this hub, and not expired.
    pub(super) fn valid_certificate(
        &self,
        stored: &SecretData,
        hub: &HubConfig,
        now: Timestamp,
    ) -> Option<Certificate> {
        let certificate = Certificate::parse(stored.get(CERTIFICATE)?).ok()?;
        let suffix = certificate.subject.user.strip_prefix(&agent_user(&self.cluster, &self.agent));
        let is_ours = suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with('.'));
        (is_ours && now < certificate.not_after && stored.contains_key(KEY) && hub.has_issued(stored))
            .then_some(certificate)
    }

    pub(super) fn key(&self) -> Key {
        Key::new("", self.cluster.as_str())
    }
}

/// Whether the error is a 401 or a 403.
pub(super) fn is_access_denied(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if [401, 403].contains(&status.code))
}

/// Why an attempt to join has failed, and what would help.
fn explain(error: &anyhow::Error) -> String {
    let has_expired = matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 401);
    let advice = match error.downcast_ref::<CsrNotSigned>() {
        Some(unsigned) if unsigned.signer == CLIENT_SIGNER => {
            "; a hub that signs no client certificates, such as EKS, must be joined through its broker"
        }
        _ if has_expired => "; the join token may have expired, or been revoked",
        _ => "",
    };
    error.one_line() + advice
}

pub(super) fn agent_key(entries: &SecretData) -> Option<AgentKey> {
    AgentKey::from_bytes(entries.get(store::AGENT_KEY)?)
}

impl Registration<'_> {
    /// Retries until the agent has a certificate, and returns the Secret's content too. Fails only if the credentials cannot be written to local files.
    pub(super) async fn join(&self) -> anyhow::Result<(JoinResult<'_>, SecretData)> {
        let mut failures = 0;
        let mut denials = 0;
        store::write_files(&SecretData::new(), &self.options.hub_kubeconfig_dir)?;
        loop {
            let error = match self.try_join().await {
                Ok((joined, entries)) => {
                    return store::write_files(&entries, &self.options.hub_kubeconfig_dir)
                        .map(|()| (joined, entries));
                }
                Err(error) => error,
            };
            let (count, backoff) =
                if error.is::<CsrRefused>() { (&mut denials, AFTER_DENIAL) } else { (&mut failures, RETRY) };
            *count += 1;
            let delay = backoff.after(*count);
            tracing::warn!("cannot join: {}; trying again in {delay:.0?}", explain(&error));
            sleep(delay).await;
        }
    }

    async fn try_join(&self) -> anyhow::Result<(JoinResult<'_>, SecretData)> {
        let cluster = self.shared.spoke_cluster_name.as_deref();
        let agent = self.shared.agent_id.as_deref();
        let identity = JoinIdentity::choose(cluster, agent, &self.store.read().await?);
        check_cluster_name(&identity.cluster)
            .map_err(|why| anyhow!("the stored cluster name {} {why}", identity.cluster))?;
        let names = [(CLUSTER_NAME, &identity.cluster), (AGENT_NAME, &identity.agent)];
        let stored = self
            .store
            .update(|entries| {
                entries.extend(names.map(|(key, name)| (key.into(), name.clone().into())));
                if agent_key(entries).is_none() {
                    entries.insert(store::AGENT_KEY.to_owned(), AgentKey::generate());
                }
            })
            .await?;

        let hub = self.choose_hub(&identity, &stored).await?;
        let (hub, stored) = self.choose_route(hub, &identity, stored).await?;
        let files = hub.config_files(&self.options.hub_kubeconfig_dir)?;
        if identity.valid_certificate(&stored, &hub, Timestamp::now()).is_some() {
            // The broker's configuration file has a directory and settings that may have changed since it was stored.
            let is_outdated = files.get(BROKER_CONFIG) != stored.get(BROKER_CONFIG);
            let stored =
                if is_outdated { self.store.update(|entries| entries.extend(files)).await? } else { stored };
            return Ok((JoinResult { identity, hub, is_new: false }, stored));
        }
        tracing::info!(
            cluster = identity.cluster,
            agent = identity.agent,
            hub = hub.server(),
            "asking to join"
        );
        if stored.contains_key(BROKER_CONFIG) && !files.contains_key(BROKER_CONFIG) {
            self.store
                .update(|entries| entries.retain(|key, _| ![BROKER_CONFIG, CERTIFICATE].contains(&&**key)))
                .await?;
        }
        self.restore_ca_bundle(&hub, &stored).await?;
        let bootstrap = hub.bootstrap_client(&identity.cluster).await?;
        self.create_managed_cluster(&bootstrap, &identity).await.context("creating the ManagedCluster")?;
        // An earlier certificate may still be valid, and must not share the new one's permissions.
        let key = pending_key(&self.store).await?;
        let user = agent_user(&identity.cluster, &format!("{}.{:.8}", identity.agent, key.fingerprint()));
        let request = self.csr_params(&identity.cluster, user, &hub);
        request.submit(&bootstrap, &key).await?;
        // `windrose join` waits for this.
        let pending = windrose_certs::pending_request(&identity.cluster, hub.address()).into_bytes();
        self.store
            .update(|entries| drop(entries.insert(windrose_certs::PENDING_REQUEST_ENTRY.into(), pending)))
            .await?;
        let stored = request.obtain(&bootstrap, &self.store, files).await?;
        Ok((JoinResult { identity, hub, is_new: true }, stored))
    }

    /// Writes the stored CA bundle to its file if it is from this hub's broker. Another broker's bundle is cleared.
    async fn restore_ca_bundle(&self, hub: &HubConfig, stored: &SecretData) -> anyhow::Result<()> {
        let dir = &self.options.hub_kubeconfig_dir;
        let name = BROKER_CA_BUNDLE;
        match stored.get(name) {
            Some(bundle) if hub.has_issued(stored) => {
                store::write_files(&[(name.into(), bundle.clone())].into(), dir)
            }
            None if !dir.join(name).exists() => Ok(()),
            _ => {
                store::write_files(&[(name.into(), Vec::new())].into(), dir)?;
                self.store.update(|entries| drop(entries.remove(name))).await.map(drop)
            }
        }
    }

    /// The first hub that answers and has not denied the cluster, beginning with the current hub.
    async fn choose_hub(&self, identity: &JoinIdentity, stored: &SecretData) -> anyhow::Result<&HubConfig> {
        if let [only] = &self.hubs[..] {
            return Ok(only);
        }
        let is_current =
            |hub: &&HubConfig| identity.valid_certificate(stored, hub, Timestamp::now()).is_some();
        if let Some(hub) = self.hubs.iter().find(is_current) {
            // Try the certificate first, as this hub's bootstrap credentials may have expired long ago.
            store::write_files(stored, &self.options.hub_kubeconfig_dir)?;
            if self.check_may_join(&self.member_client(&identity.cluster).await?, identity).await.is_ok() {
                return Ok(hub);
            }
        }
        let (current, others): (Vec<_>, Vec<_>) = self.hubs.iter().partition(is_current);
        let mut reasons = Vec::new();
        for hub in current.into_iter().chain(others) {
            match self.check_may_join(&hub.bootstrap_client(&identity.cluster).await?, identity).await {
                Ok(()) => return Ok(hub),
                Err(error) => reasons.push(format!("{}: {}", hub.server(), explain(&error))),
            }
        }
        bail!("no hub can be joined ({})", reasons.join("; "))
    }

    /// Passes if the hub answers and has not denied the cluster. A ManagedCluster that the hub has never decided on is
    /// one that we created before a restart.
    async fn check_may_join(&self, hub: &Client, identity: &JoinIdentity) -> anyhow::Result<()> {
        let found = Objects::of::<ManagedCluster>(hub).get::<ManagedCluster>(&identity.key()).await?;
        ensure!(!found.as_ref().is_some_and(super::member::is_denied), "it has denied the cluster");
        Ok(())
    }

    /// A 401 or a 403 is not an error, as a hub may prefer to create its ManagedClusters itself.
    async fn create_managed_cluster(&self, bootstrap: &Client, identity: &JoinIdentity) -> kube::Result<()> {
        let spec = ManagedClusterSpec {
            managed_cluster_client_configs: self.client_configs(),
            ..Default::default()
        };
        let mut cluster = ManagedCluster::new(&identity.cluster, spec);
        let annotations = self
            .options
            .cluster_annotations
            .iter()
            .filter(|(key, _)| key.starts_with(AGENT_ANNOTATION_PREFIX));
        cluster
            .annotations_mut()
            .extend(annotations.cloned().chain([(WINDROSE_AGENT_ANNOTATION.into(), "true".into())]));
        match Objects::of::<ManagedCluster>(bootstrap).create("", &cluster).await {
            Err(kube::Error::Api(status)) if status.is_forbidden() => {
                tracing::warn!(error = status.message, "the ManagedCluster must be created on the hub");
            }
            // The signing request that follows fails too, and says why.
            Err(error) if is_access_denied(&error) => {}
            outcome => drop(outcome?),
        }
        Ok(())
    }

    pub(super) fn client_configs(&self) -> Vec<ClientConfig> {
        let pem = to_pem(self.cluster_config.root_cert.iter().flatten());
        let ca_bundle = (!pem.is_empty()).then(|| ByteString(pem.into()));
        let urls = self.options.spoke_external_server_urls.iter();
        urls.map(|url| ClientConfig { url: url.clone(), ca_bundle: ca_bundle.clone() }).collect()
    }

    pub(super) fn csr_params(&self, cluster: &str, user: String, hub: &HubConfig) -> CsrParams {
        let groups = vec![agent_group(cluster), ALL_AGENTS_GROUP.to_owned()];
        CsrParams {
            name_prefix: format!("{cluster}-"),
            labels: [(CLUSTER_NAME_LABEL, cluster.to_owned())].into(),
            signer: hub.signer().to_owned(),
            subject: Subject { user, groups, units: Vec::new() },
            dns_names: Vec::new(),
            lifetime_seconds: self.options.certificate_seconds(),
        }
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair};

    use super::*;
    use crate::registration::hub::tests::hub;
    use crate::registration::store::KUBECONFIG;

    #[test]
    fn a_name_is_the_given_one_or_the_stored_one_or_random() {
        let stored = SecretData::from([
            (CLUSTER_NAME.into(), b"kept\n".to_vec()),
            (AGENT_NAME.into(), b"old".to_vec()),
        ]);
        assert_eq!(
            JoinIdentity::choose(None, Some("new"), &stored),
            JoinIdentity { cluster: "kept".into(), agent: "new".into() }
        );
        let JoinIdentity { cluster, agent } = JoinIdentity::choose(None, None, &SecretData::new());
        assert_eq!((check_cluster_name(&cluster), cluster.len(), agent.len()), (Ok(()), 36, 5));
    }

    #[test]
    fn a_certificate_counts_only_for_its_agent_and_until_it_expires() {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, agent_user("a", "x"));
        let pem = params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem();
        let stored = SecretData::from([
            (CERTIFICATE.into(), pem.into()),
            (KEY.into(), vec![1]),
            (KUBECONFIG.into(), hub().kubeconfig().unwrap()),
        ]);
        let counts = |cluster: &str, agent: &str, stored: &SecretData, now| {
            JoinIdentity { cluster: cluster.into(), agent: agent.into() }.valid_certificate(
                stored,
                &hub(),
                now,
            )
        };
        let now = Timestamp::now();
        let certificate = counts("a", "x", &stored, now).unwrap();
        let left = certificate.not_after.duration_since(certificate.renew_at());
        assert!(
            (0.199..0.251).contains(
                &left.div_duration_f64(certificate.not_after.duration_since(certificate.not_before))
            )
        );
        assert_eq!([counts("b", "x", &stored, now), counts("a", "y", &stored, now)], [None, None]);
        assert_eq!(counts("a", "x", &stored, certificate.not_after), None);
        for key in [CERTIFICATE, KEY, KUBECONFIG] {
            assert_eq!(
                counts("a", "x", &stored.clone().into_iter().filter(|(name, _)| name != key).collect(), now),
                None
            );
        }
    }
}

#[cfg(test)]
mod bootstrap_tests;
