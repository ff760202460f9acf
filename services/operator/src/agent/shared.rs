//! What the Klusterlets of one cluster share: the CRDs, the add-ons' namespace, and the copies of the pull secret and
//! the TLS profile that add-ons use. The last Klusterlet to be deleted releases them.
//!
//! A Klusterlet counts as a user while its namespace has [`NAMESPACE_LABEL`]. A new one sets the label and then writes
//! to the shared objects. One that is being deleted removes its label, reads the shared objects, looks for other users,
//! and deletes only the versions that it read. So if two are deleted at once, at least one finds itself last. And one
//! that is created meanwhile is either seen, or makes the deletion conflict, or starts after the deletion.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::api::ApiResource;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use windrose_api::object::namespace;
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome, simplify_api_error};
use windrose_install::agent::ADDON_NAMESPACE;
use windrose_install::operator::InstallKind;
use windrose_install::{PULL_SECRET, TLS_PROFILE};

use super::{AgentReconciler, NAMESPACE_LABEL};
use crate::crds::LiveCrds;
use crate::installation::{StageError, StageResult};
use crate::namespaces;
use crate::operator::PropagatedConfig;
use crate::owner::{MANAGED_BY, owner_label};
use crate::target::{InstallTarget, is_original};
use crate::untyped::{self, key, kind};

/// A namespace with this label, set to `true`, gets the pull secret and the TLS profile.
pub(crate) const ADDON_NAMESPACE_LABEL: &str = "addon.open-cluster-management.io/namespace";
/// On [`ADDON_NAMESPACE`]: the uid of the newest Klusterlet. Nothing reads it. Writing it changes the namespace's
/// resource version, so that a concurrent deletion fails.
const LATEST_KLUSTERLET_ANNOTATION: &str = "windrose.dev/latest-klusterlet";
const PROPAGATED_NAMES: [&str; 2] = [PULL_SECRET, TLS_PROFILE];

impl AgentReconciler<'_> {
    /// Copies the pull secret and the TLS profile to the add-ons' namespaces. `is_new` says that this reconcile has
    /// just claimed the Klusterlet's namespace.
    pub(super) async fn propagate_to_addon_namespaces(
        &mut self,
        propagated: &PropagatedConfig,
        is_new: bool,
    ) -> StageResult {
        let target = self.targets.served();
        let mut labelled = list_namespaces(&target.client, &format!("{ADDON_NAMESPACE_LABEL}=true")).await?;
        let lacks_default = labelled.iter().all(|namespace| namespace.name_any() != ADDON_NAMESPACE);
        if (lacks_default || is_new) && !self.operator.options.disable_default_addon_namespace {
            namespaces::create(&target.client, ADDON_NAMESPACE).await?;
            // The namespace gets no owner labels, so it is never pruned.
            let mut shared = namespace(ADDON_NAMESPACE, &[(ADDON_NAMESPACE_LABEL, "true")]);
            shared.body["metadata"]["annotations"] =
                json!({LATEST_KLUSTERLET_ANNOTATION: self.installation.meta.uid});
            labelled.retain(|namespace| namespace.name_any() != ADDON_NAMESPACE);
            labelled
                .push(serde_json::from_value(untyped::server_side_apply(&target.client, &shared).await?)?);
        }
        for name in labelled.iter().filter(|namespace| is_active(namespace)).map(ResourceExt::name_any) {
            target
                .apply(propagated.pull_secret_for(&name).into_iter().chain(propagated.tls_profile_for(&name)))
                .await?;
        }
        Ok(())
    }

    /// The copies that stay keep this Klusterlet's labels, until another Klusterlet's reconcile takes them over.
    pub(super) fn exclude_shared_from_removal(&mut self) {
        let own = [self.agent.namespace(), self.agent.managed_namespace()];
        for target in self.targets.remote.iter_mut().chain([&mut self.targets.local]) {
            target.exclude_from_removal(|id| {
                PROPAGATED_NAMES.contains(&id.name.as_str()) && !own.contains(&id.namespace.as_str())
            });
        }
    }

    pub(super) async fn release_shared(&mut self, crds: &LiveCrds) -> StageResult {
        self.exclude_shared_from_removal();
        let target = self.targets.served();
        let client = &target.client;
        remove_klusterlet_label(target).await?;
        let copies = list_addon_copies(client).await?;
        let default = namespaces::find(client, [ADDON_NAMESPACE]).await?;
        if list_namespaces(client, NAMESPACE_LABEL).await?.iter().any(is_active) {
            return Ok(());
        }
        crds.disown(&[]).await?;
        if !target.is_empty() {
            for (kind, copy) in &copies {
                untyped::delete_unchanged(client, kind, copy).await?;
            }
            namespaces::remove_found(client, &default).await?;
        }
        Ok(())
    }
}

async fn list_namespaces(client: &Client, selector: &str) -> Result<Vec<Namespace>> {
    Objects::of::<Namespace>(client)
        .list("", selector)
        .await
        .map_err(simplify_api_error)
        .context("listing namespaces")
}

fn is_active(namespace: &Namespace) -> bool {
    namespace.metadata.deletion_timestamp.is_none()
}

async fn remove_klusterlet_label(target: &InstallTarget) -> StageResult {
    for namespace in
        target.objects_of::<Namespace>().filter(|namespace| namespace.labels().contains_key(NAMESPACE_LABEL))
    {
        let key = Key::of(&namespace.metadata);
        let patch = json!({"metadata": {"labels": {NAMESPACE_LABEL: null}}});
        let outcome = Objects::of::<Namespace>(&target.client)
            .merge(&key, Preconditions::of(&namespace.metadata), patch)
            .await;
        if outcome.map_err(simplify_api_error).with_context(|| format!("unlabelling the namespace {key}"))?
            == WriteOutcome::Stale
        {
            return Err(StageError::Conflict);
        }
    }
    Ok(())
}

/// The copies in the add-ons' namespaces, whichever Klusterlet wrote them last.
async fn list_addon_copies(client: &Client) -> Result<Vec<(ApiResource, Value)>> {
    let mut copies = Vec::new();
    let (label, value) = MANAGED_BY;
    let selector = format!("{},{label}={value}", owner_label(InstallKind::Agent));
    for kind in [kind::<Secret>(), kind::<ConfigMap>()] {
        let all = Objects::of_resource(client, kind.clone()).list::<Value>("", &selector).await;
        let all = all.map_err(simplify_api_error).with_context(|| format!("listing {}", kind.plural))?;
        copies.extend(all.into_iter().filter(is_a_copy_for_addons).map(|object| (kind.clone(), object)));
    }
    Ok(copies)
}

/// Excludes the pull secret of an agent that is hosted here for another cluster. That one is in the namespace named
/// after its Klusterlet.
fn is_a_copy_for_addons(object: &Value) -> bool {
    let Key { namespace, name } = key(object);
    let holder = &object["metadata"]["labels"][owner_label(InstallKind::Agent)];
    PROPAGATED_NAMES.contains(&&*name) && is_original(object) && *holder != *namespace
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_klusterlet_takes_nothing_of_a_hosted_agents_or_a_users() {
        for (namespace, name, applied_in, goes) in [
            ("addons", PULL_SECRET, "addons", true),
            ("addons", TLS_PROFILE, "addons", true),
            ("addons", "other", "addons", false),
            ("mine", PULL_SECRET, "addons", false),
            ("hosted", PULL_SECRET, "hosted", false),
        ] {
            let object = json!({"metadata": {
                "namespace": namespace,
                "name": name,
                "labels": {owner_label(InstallKind::Agent): "hosted"},
                "annotations": {"windrose.dev/applied-as": format!("{applied_in}/{name}")},
            }});
            assert_eq!(is_a_copy_for_addons(&object), goes, "{object}");
        }
    }
}
