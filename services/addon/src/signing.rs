//! Approves the signing requests of template add-ons, and signs those for their own signers.
//!
//! A request that fails the checks is left undecided and not denied, since another approver may accept it.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use windrose_api::addon::{AddOnTemplateSpec, ConfigName, cluster_group, dns_name};
use windrose_api::cluster::{ADDON_NAME_LABEL, CLIENT_SIGNER, CLUSTER_NAME_LABEL, agent_subjects};
use windrose_certs::{CertificateAuthority, CsrDecision, CsrState, SigningRequest, Subject};
use windrose_controller::{ErrorExt, Events, Key, Objects, Preconditions, Requeue};

use crate::cache::{Cache, ConfigAction, Name};
use crate::{configs, permissions};

const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(24);
/// How many undecided CSRs are kept for one instance, each for a different signer.
const MAX_UNDECIDED: usize = 10;

/// A CertificateSigningRequest of an add-on, with the instance that its labels name.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "CertificateSigningRequest")]
pub(crate) struct AddonCsr {
    pub instance: Key,
    object: CertificateSigningRequest,
}

impl From<CertificateSigningRequest> for AddonCsr {
    fn from(mut object: CertificateSigningRequest) -> Self {
        object.metadata.managed_fields = None;
        let [cluster, addon] = [CLUSTER_NAME_LABEL, ADDON_NAME_LABEL]
            .map(|label| object.labels().get(label).map_or("", String::as_str));
        Self { instance: Key::new(cluster, addon), object }
    }
}

impl AddonCsr {
    /// Whether the request may still need our approval or signature.
    pub(crate) fn is_pending(&self) -> bool {
        self.object.name_any().starts_with("addon")
            && match CsrState::of(&self.object) {
                CsrState::Undecided => true,
                CsrState::Approved => self.object.spec.signer_name != CLIENT_SIGNER,
                CsrState::Issued(_) | CsrState::Refused(_) => false,
            }
    }
}

pub(crate) async fn reconcile(client: &Client, cache: &Mutex<Cache>, name: Name) -> Result<Requeue> {
    let checked = {
        let cache = cache.lock();
        cache.requests.get(&name).map(|request| (request.clone(), check(&cache, request)))
    };
    let (request, ca) = match checked {
        Some((request, Ok(ca))) => (request, ca),
        Some((request, Err(why))) => {
            tracing::debug!(request = %name, why, "leaving a signing request undecided");
            let outdated = superseded(&cache.lock(), &request.instance);
            for metadata in outdated.iter().map(|request| &request.object.metadata) {
                let Preconditions { uid, resource_version } = Preconditions::of(metadata);
                let requests = Objects::of::<CertificateSigningRequest>(client);
                let deleted = requests.delete(&Key::of(metadata), uid, Some(resource_version)).await;
                deleted.context("deleting a superseded CertificateSigningRequest")?;
            }
            return Ok(Requeue::OnChange);
        }
        None => return Ok(Requeue::OnChange),
    };
    let preconditions = Preconditions::of(&request.object.metadata);
    if CsrState::of(&request.object) == CsrState::Undecided {
        let message = "the cluster's agent asked for the add-on's own identity";
        let approved =
            CsrDecision::Approved.apply_to(&request.object, "AutoApprovedByHubCSRApprover", message);
        let patch = json!({"metadata": {"uid": preconditions.uid, "resourceVersion": preconditions.resource_version},
            "status": approved.status});
        let requests = Api::<CertificateSigningRequest>::all(client.clone());
        match requests.patch_approval(&name, &PatchParams::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {}
            outcome => drop(outcome.context("approving the CertificateSigningRequest")?),
        }
    } else if let Some(ca) = ca {
        let key = Key::new("", name);
        let certificate = sign(client, &ca, &request).await;
        if let Err(error) = &certificate {
            let events = Events::new(client, "addon");
            events
                .warning::<CertificateSigningRequest>(
                    &key,
                    preconditions.uid,
                    "SigningFailed",
                    &error.one_line(),
                )
                .await;
            tracing::warn!(request = %key, error = error.one_line(), "cannot sign; trying again");
            return Ok(Requeue::After(std::time::Duration::from_secs(30)));
        }
        let status = json!({"certificate": ByteString(certificate?.into_bytes())});
        let requests = Objects::of::<CertificateSigningRequest>(client);
        let _ = requests
            .merge_status(&key, preconditions, status)
            .await
            .context("writing the certificate to the CertificateSigningRequest")?;
    }
    Ok(Requeue::OnChange)
}

/// The instance's undecided CSRs to delete. An agent waits for one CSR for each signer, and may not delete those that
/// it has given up on. If the wrong one of two from the same second is deleted, the agent creates it again.
fn superseded(cache: &Cache, instance: &Key) -> Vec<Arc<AddonCsr>> {
    let own = cache.requests.values().filter(|request| request.instance == *instance);
    let mut undecided: Vec<_> = own
        .filter(|request| CsrState::of(&request.object) == CsrState::Undecided)
        .filter(|request| check(cache, request).is_err())
        .collect();
    undecided.sort_by_key(|request| Reverse(request.object.creation_timestamp()));
    let mut signers = HashSet::new();
    undecided.retain(|request| {
        signers.len() >= MAX_UNDECIDED || !signers.insert(&request.object.spec.signer_name)
    });
    undecided.into_iter().cloned().collect()
}

/// Accepts only a CSR that the cluster's own agent made for the identity that the template gives. Returns the Secret of
/// the CA to sign it with, or `None` if Kubernetes signs it.
fn check(
    cache: &Cache,
    AddonCsr { instance: key, object }: &AddonCsr,
) -> Result<Option<ConfigName>, &'static str> {
    let cluster = cache.clusters.get(&key.namespace).map(|known| &known.cluster);
    let agent =
        cluster.filter(|cluster| cluster.accepted).ok_or("its cluster is not accepted")?.agent.as_ref();
    let requester = windrose_certs::with_true_requester(object.clone(), &cache.namespace).spec;
    let is_requester = |(kind, name): &(&str, String)| match *kind {
        "User" => requester.username.as_ref() == Some(name),
        _ => requester.groups.iter().flatten().any(|group| group == name),
    };
    if !agent_subjects(&key.namespace, agent).iter().any(is_requester) {
        return Err("the cluster's agent did not make it");
    }
    let asked = SigningRequest::parse(&object.spec.request.0)
        .map_err(|_| "its certificate request cannot be parsed")?
        .subject;
    for template in templates_of(cache, key) {
        let offered = permissions::registrations(template, key, agent, None).into_iter();
        let mut offered = offered.filter(|registration| registration.signer_name == object.spec.signer_name);
        if offered.any(|registration| is_same_subject(&asked, registration.subject.unwrap_or_default(), key))
        {
            let mut signers =
                template.registration.iter().flat_map(|registration| &registration.custom_signer);
            let signer = signers.find(|signer| signer.signer_name == object.spec.signer_name);
            return Ok(signer.map(|signer| signer.signing_ca.clone()));
        }
    }
    Err("no template of the add-on gives that subject for that signer")
}

/// The template that the cluster should run, and the one that it runs: certificates must be renewed
/// while a rollout is halted too.
fn templates_of<'a>(cache: &'a Cache, key: &Key) -> Vec<&'a AddOnTemplateSpec> {
    let Some(instance) = cache.instances.get(key) else { return Vec::new() };
    let desired = cache.assignment_for(key).and_then(|(addon, assignment)| match &assignment.action {
        ConfigAction::Apply { configs, .. } if addon.is_template() => {
            cache.configs.template(&cache.configs.overlay(addon, configs, &instance.configs, &[]))
        }
        _ => None,
    });
    // The cluster's agent can write the status, so what it names must be a version of this add-on.
    let given = cache
        .configs
        .template(&configs::from_status(&instance.status()))
        .filter(|template| *template.addon_name == *key.name);
    desired.into_iter().chain(given).collect()
}

fn is_same_subject(asked: &Subject, offered: windrose_api::addon::RegistrationSubject, key: &Key) -> bool {
    let sorted = |mut names: Vec<String>| {
        names.sort();
        names.dedup();
        names
    };
    // An agent fills in a user that the template leaves out.
    let user = match offered.identity.user {
        user if user.is_empty() => format!("{}:agent:{}", cluster_group(&key.namespace, &key.name), key.name),
        user => user,
    };
    asked.user == user
        && sorted(asked.groups.clone()) == sorted(offered.identity.groups)
        && sorted(asked.units.clone()) == sorted(offered.organization_unit)
}

async fn sign(client: &Client, name: &ConfigName, request: &AddonCsr) -> Result<String> {
    let namespace = if name.namespace.is_empty() { client.default_namespace() } else { &name.namespace };
    let key = Key::new(namespace, name.name.as_str());
    let secret: Option<Secret> = Objects::of::<Secret>(client).get(&key).await?;
    let data = secret.with_context(|| format!("the secret {key} does not exist"))?.data.unwrap_or_default();
    let part = |name| data.get(name).map_or(&[][..], |bytes| &bytes.0);
    let ca = CertificateAuthority::parse(part("tls.crt"), part("tls.key"))
        .with_context(|| format!("the secret {key}"))?;
    ca.issue(
        &request.object.spec.request.0,
        &dns_name(&request.instance.name),
        Timestamp::now(),
        CERTIFICATE_LIFETIME,
    )
}

#[cfg(test)]
mod tests {
    use windrose_certs::PrivateKey;

    use super::*;
    use crate::cache::StartTime;
    use crate::testing::{key, read, with_defaults};

    const CUSTOM: &str = "example.com/custom";

    fn request(name: &str, asker: &str, user: &str) -> AddonCsr {
        let subject = Subject { user: user.into(), ..Subject::default() };
        let pem = ByteString(PrivateKey::generate().unwrap().request(&subject, &[]).unwrap().into());
        let groups = [format!("system:open-cluster-management:{asker}")];
        read(&json!({"metadata": {"name": name, "labels": {CLUSTER_NAME_LABEL: "c", ADDON_NAME_LABEL: "a"}},
            "spec": {"request": pem, "signerName": CUSTOM, "groups": groups}}))
    }

    fn installed() -> Cache {
        let mut cache = Cache::for_tests();
        let signer = json!({"signerName": CUSTOM, "signingCA": {"name": "ca"}, "subject": {"user": "u"}});
        let template =
            cache.put_template("t", &[], &json!([{"type": "CustomSigner", "customSigner": signer}]));
        cache.put_addon(&with_defaults(&[template]));
        cache.put_instance("c", json!({}));
        cache.assign(true, StartTime::Now);
        cache
    }

    #[test]
    fn a_custom_signer_signs_only_the_templates_subject_for_the_clusters_agent() {
        let mut cache = installed();
        let right = request("addon-c-a-1", "c", "u");
        assert_eq!(check(&cache, &right).unwrap().unwrap().name, "ca");
        assert!(right.is_pending() && !request("other", "c", "u").is_pending());
        for (asker, user) in [("c1", "u"), ("c", "admin")] {
            assert!(check(&cache, &request("addon-c-a-1", asker, user)).is_err(), "{asker} {user}");
        }
        cache.instances.set(&key(), None);
        assert!(check(&cache, &right).is_err());
        let mut cache = installed();
        cache.clusters.clear();
        assert!(check(&cache, &right).is_err());
    }
}
