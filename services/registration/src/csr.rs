//! Parses, approves and denies the CertificateSigningRequests (CSRs) of agents.

use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use windrose_api::cluster::{
    ADDON_NAME_LABEL, ALL_AGENTS_GROUP, AgentIdentity, CLIENT_SIGNER, CLUSTER_NAME_LABEL, GRPC_SIGNER,
    WINDROSE_AGENT_ANNOTATION, agent_group, agent_user, check_cluster_name,
};
use windrose_certs::{CsrDecision, CsrState, SigningRequest, with_true_requester};

/// A CSR that asks for the identity of one cluster's agent, and for nothing else.
#[derive(Clone, Debug)]
pub(crate) struct AgentCsr {
    pub cluster: String,
    pub agent: String,
    pub fingerprint: String,
    pub object: CertificateSigningRequest,
}

impl AgentCsr {
    /// `None` if the CSR is an add-on's, or asks for anything but the identity of an agent of the cluster that its
    /// label names. `namespace` is the one that the hub's services run in.
    pub(crate) fn new(object: CertificateSigningRequest, namespace: &str) -> Option<Self> {
        let object = with_true_requester(object, namespace);
        let cluster =
            object.labels().get(CLUSTER_NAME_LABEL).filter(|name| check_cluster_name(name).is_ok())?.clone();
        if object.labels().contains_key(ADDON_NAME_LABEL)
            || ![CLIENT_SIGNER, GRPC_SIGNER].contains(&&*object.spec.signer_name)
        {
            return None;
        }
        let SigningRequest { subject, fingerprint } = SigningRequest::parse(&object.spec.request.0).ok()?;
        // With a colon in the id, an agent of a cluster named `cluster` could pose as another cluster's add-on.
        let agent = subject
            .user
            .strip_prefix(&agent_user(&cluster, ""))
            .filter(|id| !id.is_empty() && !id.contains(':'))?;
        let own_groups = subject.groups.iter().filter(|group| *group != ALL_AGENTS_GROUP);
        own_groups.eq([&agent_group(&cluster)]).then(|| Self {
            agent: agent.to_owned(),
            cluster,
            fingerprint,
            object,
        })
    }

    pub(crate) fn is_open(&self) -> bool {
        CsrState::of(&self.object) == CsrState::Undecided
    }

    /// The agent that this CSR was approved for, and when. `None` for a renewal.
    pub(crate) fn approved_agent(&self) -> Option<AgentIdentity> {
        let is_granted = matches!(CsrState::of(&self.object), CsrState::Approved | CsrState::Issued(_));
        let mut conditions = self.object.status.as_ref()?.conditions.iter().flatten();
        let since = conditions.find(|condition| condition.type_ == "Approved")?.last_update_time.as_ref()?.0;
        (is_granted && !self.is_renewal()).then(|| AgentIdentity { agent: Some(self.agent.clone()), since })
    }

    pub(crate) fn requester(&self) -> &str {
        self.object.spec.username.as_deref().unwrap_or_default()
    }

    /// Whether the requester already has the identity that it asks for.
    pub(crate) fn is_renewal(&self) -> bool {
        self.requester() == agent_user(&self.cluster, &self.agent)
    }

    /// The value for [`WINDROSE_AGENT_ANNOTATION`] on the cluster, once this CSR is approved.
    pub(crate) fn windrose_agent_annotation(&self) -> Option<&String> {
        self.object.annotations().get(WINDROSE_AGENT_ANNOTATION)
    }

    /// Approves or denies the CSR. Fails with a conflict if it has changed since it was read.
    pub(crate) async fn decide(
        &self,
        client: &Client,
        decision: CsrDecision,
        reason: &str,
        dry_run: bool,
    ) -> kube::Result<()> {
        let message = format!("{decision:?} for the agent {} of the cluster {}", self.agent, self.cluster);
        let decided = decision.apply_to(&self.object, reason, &message);
        let api = Api::all(client.clone());
        let params = PostParams { dry_run, field_manager: None };
        let _: CertificateSigningRequest =
            api.replace_subresource("approval", &decided.name_any(), &params, &decided).await?;
        Ok(())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use k8s_openapi::ByteString;
    use windrose_certs::{PrivateKey, Subject};

    use super::*;

    /// A CSR that is labelled for the cluster `a`. A `~` in a user or a group stands for the agents' prefix.
    pub(crate) fn csr_for(requester: &str, user: &str, groups: &[&str]) -> CertificateSigningRequest {
        let full = |name: &str| name.replace('~', "system:open-cluster-management:");
        let subject = Subject {
            user: full(user),
            groups: groups.iter().map(|group| full(group)).collect(),
            units: vec![],
        };
        let mut object = CertificateSigningRequest::default();
        object.metadata.uid = Some("request".into());
        object.labels_mut().insert(CLUSTER_NAME_LABEL.into(), "a".into());
        object.spec.request =
            ByteString(PrivateKey::generate().unwrap().request(&subject, &[]).unwrap().into());
        object.spec.signer_name = CLIENT_SIGNER.into();
        object.spec.username = Some(full(requester));
        object
    }

    #[test]
    fn only_the_identity_of_the_labelled_cluster_is_considered() {
        for (user, groups, is_considered) in [
            ("~a:x", &["~a", "~managed-clusters"][..], true),
            ("~a:x", &["~a"], true),
            ("~a:x", &["~managed-clusters"], false),
            ("~a:x", &["~a", "~b"], false),
            ("~a:x", &["~a", "admins"], false),
            ("~a1:x", &["~a"], false),
            ("~a:", &["~a"], false),
            ("~a:x:addon:y", &["~a"], false),
            ("admin", &["~a"], false),
        ] {
            assert_eq!(
                AgentCsr::new(csr_for("me", user, groups), "hub").is_some(),
                is_considered,
                "{user} {groups:?}"
            );
        }
    }

    #[test]
    fn a_decided_or_foreign_request_is_not() {
        let changes: [fn(&mut CertificateSigningRequest); 4] = [
            |csr| csr.spec.signer_name = "example.com/other".into(),
            |csr| csr.spec.request.0.truncate(100),
            |csr| drop(csr.labels_mut().insert(ADDON_NAME_LABEL.into(), "x".into())),
            |csr| *csr = CsrDecision::Denied.apply_to(csr, "Why", ""),
        ];
        for change in changes {
            let mut object = csr_for("me", "~a:x", &["~a"]);
            change(&mut object);
            assert!(AgentCsr::new(object, "hub").is_none_or(|csr| !csr.is_open()));
        }
    }
}
