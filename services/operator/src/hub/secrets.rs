//! The Secrets that a hub's pods mount.

use anyhow::anyhow;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::json;
use windrose_api::HubService;
use windrose_api::object::{Object, meta};
use windrose_install::hub::{CA_BUNDLE, CA_BUNDLE_KEY, HubFacts, SIGNER_SECRET, WORK_DRIVER_SECRET};

use super::HubReconciler;
use crate::certificates::{self, CertAndKey};
use crate::installation::StageResult;
use crate::kubeconfig::secret_value;
use crate::operator::{copy_secret, read};

/// The key of the [`certificates::chain`] in the signer's Secret.
const CHAIN_KEY: &str = "chain.crt";
const DRIVER_SYNCED: &str = "WorkDriverConfigSecretSynced";

impl HubReconciler<'_> {
    /// Creates or renews the signer and the serving certificates, and returns the CA bundle. The bundle is stored
    /// before any certificate that depends on it.
    pub(super) async fn ensure_certificates(&mut self, facts: &HubFacts) -> StageResult<String> {
        let namespace = self.hub.namespace;
        let now = Timestamp::now();
        let stored_signer = read::<Secret>(&self.operator.client, namespace, SIGNER_SECRET).await?;
        let previous = stored_signer.as_ref().and_then(cert_and_key_in);
        let signer = certificates::ensure_signer(previous.clone(), now)?;
        let chain =
            stored_signer.as_ref().and_then(|secret| secret_value(secret, CHAIN_KEY)).unwrap_or_default();
        let chain = certificates::chain(previous.as_ref(), &signer, chain, now)?;
        let stored = read::<ConfigMap>(&self.operator.client, namespace, CA_BUNDLE).await?;
        let stored = stored.and_then(|config_map| config_map.data?.remove(CA_BUNDLE_KEY)).unwrap_or_default();
        let bundle = certificates::bundle(&signer, &stored, now);
        let data = Some([(CA_BUNDLE_KEY.to_owned(), bundle.clone())].into());
        let config_map = ConfigMap { metadata: meta(namespace, CA_BUNDLE), data, ..ConfigMap::default() };
        let mut signer_secret = tls_secret(namespace, SIGNER_SECRET, signer.clone());
        if !chain.is_empty() {
            signer_secret.body["data"][CHAIN_KEY] = json!(ByteString(chain.clone()));
        }
        let mut objects = vec![signer_secret, Object::of(&config_map)];
        for component in self.hub.components() {
            let name = component.certificate_secret();
            let hosts = self.hub.certificate_hosts(component, facts);
            let stored = read::<Secret>(&self.operator.client, namespace, &name)
                .await?
                .as_ref()
                .and_then(cert_and_key_in);
            let mut pair = certificates::ensure_serving_cert(stored.clone(), &hosts, &signer, &bundle, now)?;
            if component == HubService::Gateway && stored.as_ref() != Some(&pair) {
                pair.certificate.extend(&chain);
            }
            objects.push(tls_secret(namespace, &name, pair));
        }
        self.targets.local.apply(objects).await?;
        Ok(bundle)
    }

    /// A copy that is no longer needed is pruned with everything else.
    pub(super) async fn copy_work_driver_secret(&mut self) -> StageResult {
        if !self.hub.needs_work_driver_secret() {
            self.installation.remove_condition(DRIVER_SYNCED);
            return Ok(());
        }
        let operator_namespace = self.operator.namespace();
        let Some(source) = read(&self.operator.client, operator_namespace, WORK_DRIVER_SECRET).await? else {
            let message = format!("the Secret {operator_namespace}/{WORK_DRIVER_SECRET} is missing");
            self.installation.set_condition(DRIVER_SYNCED, false, "WorkDriverConfigSecretNotFound", &message);
            return Err(anyhow!(message).into());
        };
        self.targets.local.apply([copy_secret(&source, self.hub.namespace, WORK_DRIVER_SECRET)]).await?;
        self.installation.set_condition(
            DRIVER_SYNCED,
            true,
            DRIVER_SYNCED,
            "The work driver's Secret is copied",
        );
        Ok(())
    }
}

fn cert_and_key_in(secret: &Secret) -> Option<CertAndKey> {
    Some(CertAndKey {
        certificate: secret_value(secret, "tls.crt")?.into(),
        key: secret_value(secret, "tls.key")?.into(),
    })
}

fn tls_secret(namespace: &str, name: &str, CertAndKey { certificate, key }: CertAndKey) -> Object {
    let data =
        [("tls.crt", certificate), ("tls.key", key)].map(|(name, pem)| (name.to_owned(), ByteString(pem)));
    let type_ = Some("kubernetes.io/tls".to_owned());
    Object::of(&Secret {
        metadata: meta(namespace, name),
        data: Some(data.into()),
        type_,
        ..Secret::default()
    })
}
