//! What a cluster has stored of its agent, and how far that has come.

use anyhow::Result;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use serde_json::json;
use windrose_api::operator::{
    APPLIED, AgentRegistrationConfiguration, HUB_CONNECTION_DEGRADED, Klusterlet, KlusterletSpec,
};
use windrose_certs::{BrokerEndpoint, JoinToken, PENDING_REQUEST_ENTRY, pending_request};
use windrose_install::agent::{AgentInstallation, BOOTSTRAP_SECRET, HUB_SECRET, NAMESPACE};
use windrose_install::operator::{InstallKind, klusterlet};

use super::bootstrap::{self, BROKER_ENTRY, Entries, KUBECONFIG_ENTRY};
use crate::install::target::InstallTarget;

pub(super) const CERTIFICATE_ENTRY: &str = "tls.crt";
pub(super) const NAME_ENTRY: &str = "cluster-name";

/// What a cluster has stored of an earlier `join`.
pub(super) struct StoredAgent {
    pub klusterlet: Option<Klusterlet>,
    pub namespace: String,
    pub uses_broker: bool,
    pub bootstrap: Entries,
    pub credentials: Entries,
}

/// How far an agent has come.
#[derive(Debug, PartialEq)]
pub(super) enum Progress {
    /// With the reason.
    Waiting(String),
    /// Its request to join under this name is open.
    Asking(String),
    Member,
}

impl StoredAgent {
    pub(super) async fn read(target: &InstallTarget) -> Result<Self> {
        let crd = target.get::<CustomResourceDefinition>("", &InstallKind::Agent.crd().name_any()).await?;
        let klusterlet: Option<Klusterlet> = match crd {
            Some(_) => target.get("", &klusterlet(KlusterletSpec::default()).name_any()).await?,
            None => None,
        };
        let agent = klusterlet.as_ref().map(|stored| AgentInstallation::new("klusterlet", &stored.spec));
        let uses_broker = agent.as_ref().is_some_and(AgentInstallation::uses_broker);
        let namespace = agent.map_or(NAMESPACE, |agent| agent.namespace()).to_owned();
        let bootstrap = secret_entries(target, &namespace, BOOTSTRAP_SECRET).await?;
        let credentials = secret_entries(target, &namespace, HUB_SECRET).await?;
        Ok(Self { klusterlet, namespace, uses_broker, bootstrap, credentials })
    }

    pub(super) fn cluster_name(&self) -> Option<&String> {
        let named = self.klusterlet.as_ref().and_then(|klusterlet| klusterlet.spec.cluster_name.as_ref());
        named.or(self.credentials.get(NAME_ENTRY)).filter(|name| !name.is_empty())
    }

    /// Whether a hub has ever given the agent a certificate. The files that come with one stay when it is dropped.
    pub(super) fn has_joined(&self) -> bool {
        [CERTIFICATE_ENTRY, KUBECONFIG_ENTRY, BROKER_ENTRY]
            .iter()
            .any(|key| self.credentials.contains_key(*key))
    }

    /// A newer join token moves a member neither to the broker, nor to another of the broker's addresses.
    pub(super) fn broker_to_keep(&self, offered: Option<BrokerEndpoint>) -> Option<BrokerEndpoint> {
        let BrokerEndpoint { address, ca } = offered.filter(|_| !self.has_joined_by_api())?;
        Some(BrokerEndpoint { address: bootstrap::broker_in(&self.credentials).unwrap_or(address), ca })
    }

    /// Whether `entries` would change how an installed agent reaches its hub.
    pub(super) fn has_other_route(&self, entries: &Entries) -> bool {
        let has_route = self.has_joined() || !self.bootstrap.is_empty();
        self.klusterlet.is_some()
            && has_route
            && bootstrap::route_in(&self.bootstrap) != bootstrap::route_in(entries)
    }

    /// How far the agent has come at `address`. A certificate that is `outdated` makes it no member.
    pub(super) fn progress(&self, address: &str, outdated: Option<&String>) -> Progress {
        let Some(klusterlet) = &self.klusterlet else {
            return Progress::Waiting("The Klusterlet was deleted".into());
        };
        if let Some(reason) = wait_reason(klusterlet) {
            return Progress::Waiting(reason);
        }
        let name = self.cluster_name().map_or("NAME", String::as_str);
        if self.credentials.get(PENDING_REQUEST_ENTRY) == Some(&pending_request(name, address)) {
            return Progress::Asking(name.to_owned());
        }
        let certificate = self.credentials.get(CERTIFICATE_ENTRY);
        let is_degraded = klusterlet
            .status
            .as_ref()
            .is_none_or(|status| status.conditions.is_true(HUB_CONNECTION_DEGRADED));
        match certificate {
            Some(_) if certificate == outdated => {
                Progress::Waiting("Waiting for the agent to ask to join again".into())
            }
            Some(_) if is_degraded => Progress::Waiting(format!(
                "Waiting for the agent to reach the hub. If that has denied it, run there: windrose cluster accept {name}"
            )),
            Some(_) => Progress::Member,
            None => Progress::Waiting("Waiting for the agent to ask to join".into()),
        }
    }

    pub(super) fn has_joined_by_api(&self) -> bool {
        self.credentials.contains_key(CERTIFICATE_ENTRY) && !self.credentials.contains_key(BROKER_ENTRY)
    }

    /// The existing registration settings are sent too, or their defaults would replace them.
    pub(super) fn settings_for_broker(
        &self,
        join_token: &JoinToken,
    ) -> Result<AgentRegistrationConfiguration> {
        let mut settings = json!(
            self.klusterlet.as_ref().and_then(|stored| stored.spec.registration_configuration.as_ref())
        );
        settings["registrationDriver"] = json!({"authType": "grpc"});
        // The hub may sign no client certificates, and its add-ons then need tokens.
        if join_token.broker.is_some() && !self.uses_broker {
            let addon_driver = &mut settings["addOnKubeClientRegistrationDriver"]["authType"];
            if addon_driver.is_null() {
                *addon_driver = json!("token");
            }
        }
        Ok(serde_json::from_value(settings)?)
    }
}

/// Empty if there is no such Secret.
async fn secret_entries(target: &InstallTarget, namespace: &str, name: &str) -> Result<Entries> {
    let data =
        target.get::<Secret>(namespace, name).await?.and_then(|secret| secret.data).unwrap_or_default();
    Ok(data.into_iter().map(|(key, value)| (key, String::from_utf8_lossy(&value.0).into_owned())).collect())
}

/// Why the agent cannot ask the hub to join yet. `None` once it can.
fn wait_reason(klusterlet: &Klusterlet) -> Option<String> {
    let conditions = klusterlet.status.clone().unwrap_or_default().conditions;
    [APPLIED, "RegistrationDesiredDegraded", HUB_CONNECTION_DEGRADED].into_iter().find_map(|name| {
        let Some(condition) = conditions.current(name, klusterlet.metadata.generation.unwrap_or_default())
        else {
            return Some("The operator has not reported on this generation yet".to_owned());
        };
        let is_good = condition.is_true() == (name == APPLIED)
            || condition.reason.starts_with("BootstrapSecretFunctional");
        (!is_good).then(|| condition.message.clone())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent(is_degraded: &str, credentials: &[(&str, &str)]) -> StoredAgent {
        let conditions = [
            (APPLIED, "True"),
            ("RegistrationDesiredDegraded", "False"),
            (HUB_CONNECTION_DEGRADED, is_degraded),
        ];
        let conditions = conditions.map(|(name, status)| {
            json!({"type": name, "status": status, "reason": "BootstrapSecretFunctional", "message": "",
                   "observedGeneration": 1, "lastTransitionTime": "1970-01-01T00:00:00Z"})
        });
        let klusterlet = json!({"metadata": {"generation": 1}, "spec": {"clusterName": "edge"},
                                "status": {"conditions": conditions}});
        StoredAgent {
            klusterlet: serde_json::from_value(klusterlet).unwrap(),
            namespace: String::new(),
            uses_broker: false,
            bootstrap: Entries::new(),
            credentials: credentials.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
        }
    }

    #[test]
    fn an_agent_is_asking_only_once_its_request_exists_at_this_address() {
        let asking = agent("True", &[(PENDING_REQUEST_ENTRY, &pending_request("edge", "a"))]);
        assert_eq!(asking.progress("a", None), Progress::Asking("edge".into()));
        assert!(matches!(asking.progress("b", None), Progress::Waiting(_)));

        let member = agent("False", &[(CERTIFICATE_ENTRY, "old")]);
        assert_eq!(member.progress("a", None), Progress::Member);
        assert!(matches!(member.progress("a", Some(&"old".into())), Progress::Waiting(_)));
    }

    #[test]
    fn a_member_stays_at_its_address_of_the_broker() {
        let at = |address: &str| Some(BrokerEndpoint { address: address.into(), ca: "new".into() });
        let by_broker = agent("False", &[(CERTIFICATE_ENTRY, "c"), (BROKER_ENTRY, r#"{"url": "old:443"}"#)]);
        assert_eq!(by_broker.broker_to_keep(at("new:443")), at("old:443"));
        assert_eq!(agent("False", &[(CERTIFICATE_ENTRY, "c")]).broker_to_keep(at("new:443")), None);
        assert_eq!(agent("True", &[]).broker_to_keep(at("new:443")), at("new:443"));
    }
}
