//! The Secrets that a hub's pods mount.

use anyhow::anyhow;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::json;
use windrose_api::object::{Object, meta};
use windrose_install::hub::{CA_BUNDLE, CA_BUNDLE_KEY, Facts, Part, SIGNER_SECRET, WORK_DRIVER_SECRET};

use super::Pass;
use crate::certificates::{self, Pair};
use crate::kubeconfig::entry;
use crate::operator::{copy, read};
use crate::installation::Step;

/// In the signer's Secret: its [`certificates::chain`].
const CHAIN_KEY: &str = "chain.crt";
const DRIVER_SYNCED: &str = "WorkDriverConfigSecretSynced";

impl Pass<'_> {
    /// Returns the bundle. It is stored before any certificate that depends on it.
    pub(super) async fn keep_certificates(&mut self, facts: &Facts) -> Step<String> {
        let namespace = self.hub.namespace;
        let now = Timestamp::now();
        let stored_signer = read::<Secret>(&self.operator.client, namespace, SIGNER_SECRET).await?;
        let previous = stored_signer.as_ref().and_then(pair_in);
        let signer = certificates::signer(previous.clone(), now)?;
        let chain = stored_signer.as_ref().and_then(|secret| entry(secret, CHAIN_KEY)).unwrap_or_default();
        let chain = certificates::chain(previous.as_ref(), &signer, chain, now)?;
        let stored = read::<ConfigMap>(&self.operator.client, namespace, CA_BUNDLE).await?;
        let stored = stored.and_then(|config_map| config_map.data?.remove(CA_BUNDLE_KEY)).unwrap_or_default();
        let bundle = certificates::bundle(&signer, &stored, now);
        let data = Some([(CA_BUNDLE_KEY.to_owned(), bundle.clone())].into());
        let config_map = ConfigMap { metadata: meta(namespace, CA_BUNDLE), data, ..ConfigMap::default() };
        let mut signer_secret = secret(namespace, SIGNER_SECRET, signer.clone());
        if !chain.is_empty() {
            signer_secret.body["data"][CHAIN_KEY] = json!(ByteString(chain.clone()));
        }
        let mut objects = vec![signer_secret, Object::of(&config_map)];
        for component in self.hub.parts() {
            let name = component.certificate_secret();
            let hosts = self.hub.hosts(component, facts);
            let stored =
                read::<Secret>(&self.operator.client, namespace, &name).await?.as_ref().and_then(pair_in);
            let mut pair = certificates::serving(stored.clone(), &hosts, &signer, &bundle, now)?;
            if component == Part::Gateway && stored.as_ref() != Some(&pair) {
                pair.certificate.extend(&chain);
            }
            objects.push(secret(namespace, &name, pair));
        }
        self.sites.home.apply(objects).await?;
        Ok(bundle)
    }

    /// A copy that is no longer needed is pruned with everything else.
    pub(super) async fn copy_work_driver_secret(&mut self) -> Step {
        if !self.hub.needs_work_driver_secret() {
            self.record.unsay(DRIVER_SYNCED);
            return Ok(());
        }
        let operator_namespace = self.operator.namespace();
        let Some(source) = read(&self.operator.client, operator_namespace, WORK_DRIVER_SECRET).await? else {
            let message = format!("the Secret {operator_namespace}/{WORK_DRIVER_SECRET} is missing");
            self.record.say(DRIVER_SYNCED, false, "WorkDriverConfigSecretNotFound", &message);
            return Err(anyhow!(message).into());
        };
        self.sites.home.apply([copy(&source, self.hub.namespace, WORK_DRIVER_SECRET)]).await?;
        self.record.say(DRIVER_SYNCED, true, DRIVER_SYNCED, "The work driver's Secret is copied");
        Ok(())
    }
}

fn pair_in(secret: &Secret) -> Option<Pair> {
    Some(Pair { certificate: entry(secret, "tls.crt")?.into(), key: entry(secret, "tls.key")?.into() })
}

fn secret(namespace: &str, name: &str, Pair { certificate, key }: Pair) -> Object {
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
