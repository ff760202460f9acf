//! The labels that say whose an object is.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret, Service, ServiceAccount};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding};
use k8s_openapi::api::{admissionregistration, autoscaling, networking, policy};
use kube::api::ApiResource;
use kube::{Client, Resource, ResourceExt};
use serde::de::IgnoredAny;
use serde_json::Value;
use windrose_controller::{Key, Objects};
use windrose_install::operator::Side;

use crate::operator::read;
use crate::untyped::{key, kind};

pub(crate) const FIELD_MANAGER: &str = "windrose-operator";
/// Open Cluster Management puts the owner's label on objects that its operator does not keep, too.
pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", FIELD_MANAGER);
/// Its value is a [`cluster_id`]. Operators on two clusters may have installations of one name.
pub(crate) const HOME_LABEL: &str = "windrose.dev/operator-cluster";

/// Its value is the name of the ClusterManager or the Klusterlet.
pub(crate) fn owner_label(install_kind: Side) -> &'static str {
    match install_kind {
        Side::Hub => "open-cluster-management.io/created-by-clustermanager",
        Side::Agent => "open-cluster-management.io/created-by-klusterlet",
    }
}

/// The uid of `kube-system`. Unlike the resource's own, it outlasts deleting and restoring that.
pub(crate) async fn cluster_id(client: &Client) -> Result<String> {
    let system = read::<Namespace>(client, "", "kube-system").await?;
    system.and_then(|namespace| namespace.uid()).context("the cluster has no namespace kube-system")
}

#[derive(Clone)]
pub(crate) struct Owner {
    side: Side,
    name: String,
    /// The cluster that it is on.
    home: String,
    /// For everything that is installed.
    pub labels: BTreeMap<String, String>,
}

impl Owner {
    pub(crate) fn new(install_kind: Side, name: &str, cluster_id: &str, labels: BTreeMap<String, String>) -> Self {
        let mut owner = Self { side: install_kind, name: name.to_owned(), home: cluster_id.to_owned(), labels };
        let identifying = owner.marks().map(|(key, value)| (key.to_owned(), value.to_owned()));
        owner.labels.extend(identifying);
        owner
    }

    fn marks(&self) -> [(&str, &str); 3] {
        [(owner_label(self.side), &self.name), (HOME_LABEL, &self.home), MANAGED_BY]
    }

    pub(crate) fn selector(&self) -> String {
        self.marks().map(|(key, value)| format!("{key}={value}")).join(",")
    }

    pub(crate) fn owns(&self, object: &Value) -> bool {
        self.marks().iter().all(|&(key, value)| object["metadata"]["labels"][key] == value)
    }

    /// Fails if `claim`, a `kind`, belongs to another `K`: one that `home` still has, or one elsewhere.
    pub(crate) async fn check_claim<K: Resource<DynamicType = ()>>(
        &self,
        local: &Client,
        kind: &str,
        claim: &Value,
        description: &str,
    ) -> Result<()> {
        let label = |name: &str| claim["metadata"]["labels"][name].as_str();
        let Some(holder) = label(owner_label(self.side)) else { return Ok(()) };
        let taken = format!("{description} belongs to the {} {holder}", K::kind(&()));
        if label(HOME_LABEL).is_some_and(|cluster_id| cluster_id != self.home) {
            bail!(
                "{taken} of an operator on another cluster; if that is gone for good, take the label \
                 {HOME_LABEL} off the {kind} {}",
                key(claim)
            );
        }
        if holder != self.name
            && Objects::of::<K>(local).get::<IgnoredAny>(&Key::new("", holder)).await?.is_some()
        {
            bail!(taken);
        }
        Ok(())
    }

    /// In the order of their removal: what calls or needs something goes before it.
    pub(crate) fn kinds(&self) -> Vec<ApiResource> {
        use admissionregistration::v1 as admission;
        let of_hubs = [
            kind::<admission::MutatingWebhookConfiguration>(),
            kind::<admission::ValidatingWebhookConfiguration>(),
            kind::<admission::ValidatingAdmissionPolicyBinding>(),
            kind::<admission::ValidatingAdmissionPolicy>(),
            kind::<autoscaling::v2::HorizontalPodAutoscaler>(),
            kind::<Service>(),
        ];
        let of_both = [
            kind::<Deployment>(),
            kind::<policy::v1::PodDisruptionBudget>(),
            kind::<networking::v1::NetworkPolicy>(),
            kind::<ClusterRoleBinding>(),
            kind::<ClusterRole>(),
            kind::<RoleBinding>(),
            kind::<Role>(),
            kind::<ServiceAccount>(),
            kind::<Secret>(),
            kind::<ConfigMap>(),
            kind::<Namespace>(),
        ];
        of_hubs.into_iter().filter(|_| self.side == Side::Hub).chain(of_both).collect()
    }
}
