//! The labels that say which installation owns an object.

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
use windrose_install::operator::InstallKind;

use crate::operator::read;
use crate::untyped::{key, kind};

pub(crate) const FIELD_MANAGER: &str = "windrose-operator";
/// The owner label alone is not enough: Open Cluster Management also puts it on objects that its operator does not
/// manage.
pub(crate) const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", FIELD_MANAGER);
/// Its value is a [`cluster_id`]. Operators on two clusters may have installations of one name.
pub(crate) const OPERATOR_CLUSTER_LABEL: &str = "windrose.dev/operator-cluster";

/// The label whose value is the name of the owning ClusterManager or Klusterlet.
pub(crate) fn owner_label(install_kind: InstallKind) -> &'static str {
    match install_kind {
        InstallKind::Hub => "open-cluster-management.io/created-by-clustermanager",
        InstallKind::Agent => "open-cluster-management.io/created-by-klusterlet",
    }
}

/// The uid of `kube-system`. Unlike the uid of a ClusterManager or a Klusterlet, it survives deleting and restoring
/// that resource.
pub(crate) async fn cluster_id(client: &Client) -> Result<String> {
    let system = read::<Namespace>(client, "", "kube-system").await?;
    system.and_then(|namespace| namespace.uid()).context("the cluster has no namespace kube-system")
}

/// Identifies one ClusterManager or Klusterlet in the labels of the objects that are installed for it.
#[derive(Clone)]
pub(crate) struct Owner {
    install_kind: InstallKind,
    name: String,
    /// The [`cluster_id`] of the cluster that the resource is on.
    cluster_id: String,
    /// The labels to put on every installed object.
    pub labels: BTreeMap<String, String>,
}

impl Owner {
    pub(crate) fn new(
        install_kind: InstallKind,
        name: &str,
        cluster_id: &str,
        labels: BTreeMap<String, String>,
    ) -> Self {
        let mut owner =
            Self { install_kind, name: name.to_owned(), cluster_id: cluster_id.to_owned(), labels };
        let identifying = owner.identifying_labels().map(|(key, value)| (key.to_owned(), value.to_owned()));
        owner.labels.extend(identifying);
        owner
    }

    fn identifying_labels(&self) -> [(&str, &str); 3] {
        [(owner_label(self.install_kind), &self.name), (OPERATOR_CLUSTER_LABEL, &self.cluster_id), MANAGED_BY]
    }

    pub(crate) fn selector(&self) -> String {
        self.identifying_labels().map(|(key, value)| format!("{key}={value}")).join(",")
    }

    pub(crate) fn owns(&self, object: &Value) -> bool {
        self.identifying_labels().iter().all(|&(key, value)| object["metadata"]["labels"][key] == value)
    }

    /// `claim` is the object of `kind` that serves as the lock on a hub or on an agent's namespace. Fails if its labels
    /// name another ClusterManager or Klusterlet `K`: one that still exists on the `local` cluster, or one on any other
    /// cluster.
    pub(crate) async fn check_claim<K: Resource<DynamicType = ()>>(
        &self,
        local: &Client,
        kind: &str,
        claim: &Value,
        description: &str,
    ) -> Result<()> {
        let label = |name: &str| claim["metadata"]["labels"][name].as_str();
        let Some(holder) = label(owner_label(self.install_kind)) else { return Ok(()) };
        let conflict = format!("{description} belongs to the {} {holder}", K::kind(&()));
        if label(OPERATOR_CLUSTER_LABEL).is_some_and(|cluster_id| cluster_id != self.cluster_id) {
            bail!(
                "{conflict} of an operator on another cluster; if that is gone for good, take the label \
                 {OPERATOR_CLUSTER_LABEL} off the {kind} {}",
                key(claim)
            );
        }
        if holder != self.name
            && Objects::of::<K>(local).get::<IgnoredAny>(&Key::new("", holder)).await?.is_some()
        {
            bail!(conflict);
        }
        Ok(())
    }

    /// The kinds that an installation can own, in the order to delete them: each goes before the kinds that it calls or
    /// needs.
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
        of_hubs.into_iter().filter(|_| self.install_kind == InstallKind::Hub).chain(of_both).collect()
    }
}
