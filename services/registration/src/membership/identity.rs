//! Decides which agent has a cluster's permissions, and remembers that past the cluster's deletion.
//!
//! A cluster that was deleted with `kubectl` may be restored from Git or a backup, and its agent then keeps working.
//! After `windrose cluster remove`, a new cluster of the same name must not let the old agent back in.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PartialObjectMeta;
use serde_json::json;
use windrose_api::cluster::{AGENT_IDENTITY_ANNOTATION, AgentIdentity, ManagedCluster, REGISTRATION_LABEL};
use windrose_controller::{Key, Objects};

use super::access::AccessObjectRef;
use super::{FIELD_MANAGER, Reconciler};

impl Reconciler<'_> {
    /// The identity to write to the cluster's annotation, or `None` if the annotation is up to date.
    pub(super) async fn new_identity(&self, cluster: &ManagedCluster) -> Result<Option<AgentIdentity>> {
        let name = cluster.name_any();
        let recorded = AgentIdentity::of(&cluster.metadata);
        let approved = self.cache.lock().last_approved_agent(&name);
        let gains_access = cluster.spec.hub_accepts_client
            && self.cached(&AccessObjectRef::registration_binding(&name)).is_none();
        let known = match recorded.clone() {
            None if gains_access || approved.is_some() => {
                let config_maps = Objects::of::<ConfigMap>(self.client);
                let earlier = config_maps.get::<PartialObjectMeta>(&self.identity_config_map(&name)).await;
                earlier
                    .context("reading the identity of the cluster's previous agent")?
                    .and_then(|config_map| AgentIdentity::of(&config_map.metadata))
            }
            recorded => recorded,
        };
        Ok(latest(known, approved).filter(|identity| Some(identity) != recorded.as_ref()))
    }

    pub(super) async fn store_identity(&self, cluster: &ManagedCluster, is_removed: bool) -> Result<()> {
        let nobody = is_removed.then(|| AgentIdentity { agent: None, since: Timestamp::now() });
        let Some(identity) = nobody.or_else(|| AgentIdentity::of(&cluster.metadata)) else { return Ok(()) };
        let key = self.identity_config_map(&cluster.name_any());
        let metadata = json!({
            "name": key.name,
            "labels": {REGISTRATION_LABEL: "agent"},
            "annotations": {AGENT_IDENTITY_ANNOTATION: identity.annotation()},
        });
        let config_map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        Objects::of::<ConfigMap>(self.client)
            .apply(&key, FIELD_MANAGER, &config_map)
            .await
            .context("storing the agent's identity in a ConfigMap")
    }

    fn identity_config_map(&self, cluster: &str) -> Key {
        Key::new(self.client.default_namespace(), format!("windrose-agent-of-{cluster}"))
    }
}

/// Kubernetes keeps an approved CSR for an hour, so the CSR of a replaced agent may still exist.
fn latest(known: Option<AgentIdentity>, approved: Option<AgentIdentity>) -> Option<AgentIdentity> {
    let replaces = |new: &AgentIdentity| {
        known.as_ref().is_none_or(|old| new.agent != old.agent && new.since > old.since)
    };
    approved.filter(replaces).or(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_approval_moves_the_permissions() {
        let at = |agent: Option<&str>, second| {
            Some(AgentIdentity { agent: agent.map(str::to_owned), since: Timestamp::constant(second, 0) })
        };
        for (known, approved, expected) in [
            (None, None, None),
            (None, at(Some("a"), 1), at(Some("a"), 1)),
            (at(Some("a"), 1), at(Some("a"), 2), at(Some("a"), 1)),
            (at(Some("a"), 1), at(Some("b"), 2), at(Some("b"), 2)),
            (at(Some("b"), 2), at(Some("a"), 1), at(Some("b"), 2)),
            (at(None, 2), at(Some("a"), 1), at(None, 2)),
            (at(None, 2), at(Some("b"), 3), at(Some("b"), 3)),
        ] {
            assert_eq!(latest(known, approved), expected);
        }
    }
}
