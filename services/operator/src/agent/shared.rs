//! What the Klusterlets of one cluster have in common: the CRDs, the add-ons' namespace, and the copies of
//! the operator's supplies that add-ons use. The last Klusterlet to go gives them up.
//!
//! A Klusterlet counts while its namespace has [`NAMESPACE_LABEL`]. One that comes sets the label and then
//! writes to what is common. One that goes takes its label off, reads what is common, looks for others,
//! and deletes only the versions that it read. So of two that go at once, one at least is the last, and
//! one that comes meanwhile is either seen, or makes the deletion fail, or finds it done.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use kube::api::ApiResource;
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use windrose_api::object::namespace;
use windrose_controller::{Guard, Key, Objects, Outcome, plain};
use windrose_install::agent::ADDON_NAMESPACE;
use windrose_install::operator::Side;
use windrose_install::{PULL_SECRET, TLS_PROFILE};

use super::{NAMESPACE_LABEL, Pass};
use crate::crds::Crds;
use crate::namespaces;
use crate::operator::Supplies;
use crate::owner::{MANAGED_BY, owner_label};
use crate::installation::{Halt, Step};
use crate::target::{Site, is_original};
use crate::untyped::{self, key, kind};

/// A namespace with this label, set to `true`, gets the pull secret and the TLS profile.
pub(crate) const ADDON_NAMESPACE_LABEL: &str = "addon.open-cluster-management.io/namespace";
/// On [`ADDON_NAMESPACE`]: the uid of the Klusterlet that came last. Writing it is all that it is for.
const NEWCOMER_ANNOTATION: &str = "windrose.dev/latest-klusterlet";
const SUPPLIES: [&str; 2] = [PULL_SECRET, TLS_PROFILE];

impl Pass<'_> {
    /// `is_new` if this pass has made the Klusterlet's claim.
    pub(super) async fn supply_addons(&mut self, propagated: &Supplies, is_new: bool) -> Step {
        let target = self.sites.served();
        let mut labelled = labelled(&target.client, &format!("{ADDON_NAMESPACE_LABEL}=true")).await?;
        let lacks_default = labelled.iter().all(|namespace| namespace.name_any() != ADDON_NAMESPACE);
        if (lacks_default || is_new) && !self.operator.options.disable_default_addon_namespace {
            namespaces::create(&target.client, ADDON_NAMESPACE).await?;
            // It carries no label that would have it pruned.
            let mut shared = namespace(ADDON_NAMESPACE, &[(ADDON_NAMESPACE_LABEL, "true")]);
            shared.body["metadata"]["annotations"] = json!({NEWCOMER_ANNOTATION: self.record.meta.uid});
            labelled.retain(|namespace| namespace.name_any() != ADDON_NAMESPACE);
            labelled.push(serde_json::from_value(untyped::write(&target.client, &shared).await?)?);
        }
        for name in labelled.iter().filter(|namespace| is_active(namespace)).map(ResourceExt::name_any) {
            target.apply(propagated.pull_secret_for(&name).into_iter().chain(propagated.tls_profile_for(&name)))
                .await?;
        }
        Ok(())
    }

    /// Copies that stay keep this Klusterlet's labels, until the next pass of another takes them over.
    pub(super) fn spare_what_is_common(&mut self) {
        let own = [self.agent.namespace(), self.agent.managed_namespace()];
        for target in self.sites.remote.iter_mut().chain([&mut self.sites.home]) {
            target.spare(|id| SUPPLIES.contains(&id.name.as_str()) && !own.contains(&id.namespace.as_str()));
        }
    }

    pub(super) async fn leave_what_is_common(&mut self, crds: &Crds) -> Step {
        self.spare_what_is_common();
        let target = self.sites.served();
        let client = &target.client;
        stop_counting(target).await?;
        let copies = copies(client).await?;
        let default = namespaces::find(client, [ADDON_NAMESPACE]).await?;
        if labelled(client, NAMESPACE_LABEL).await?.iter().any(is_active) {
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

async fn labelled(client: &Client, selector: &str) -> Result<Vec<Namespace>> {
    Objects::of::<Namespace>(client).list("", selector).await.map_err(plain).context("listing namespaces")
}

fn is_active(namespace: &Namespace) -> bool {
    namespace.metadata.deletion_timestamp.is_none()
}

async fn stop_counting(target: &Site) -> Step {
    for namespace in target.all::<Namespace>().filter(|namespace| namespace.labels().contains_key(NAMESPACE_LABEL)) {
        let key = Key::of(&namespace.metadata);
        let patch = json!({"metadata": {"labels": {NAMESPACE_LABEL: null}}});
        let outcome =
            Objects::of::<Namespace>(&target.client).merge(&key, Guard::of(&namespace.metadata), patch).await;
        if outcome.map_err(plain).with_context(|| format!("unlabelling the namespace {key}"))?
            == Outcome::Stale
        {
            return Err(Halt::Raced);
        }
    }
    Ok(())
}

/// Whichever Klusterlet wrote them last.
async fn copies(client: &Client) -> Result<Vec<(ApiResource, Value)>> {
    let mut copies = Vec::new();
    let (label, value) = MANAGED_BY;
    let selector = format!("{},{label}={value}", owner_label(Side::Agent));
    for kind in [kind::<Secret>(), kind::<ConfigMap>()] {
        let all = Objects::of_resource(client, kind.clone()).list::<Value>("", &selector).await;
        let all = all.map_err(plain).with_context(|| format!("listing {}", kind.plural))?;
        copies.extend(all.into_iter().filter(is_a_copy_for_addons).map(|object| (kind.clone(), object)));
    }
    Ok(copies)
}

/// An agent that is hosted here for another cluster has its pull secret in a namespace named like itself.
fn is_a_copy_for_addons(object: &Value) -> bool {
    let Key { namespace, name } = key(object);
    let holder = &object["metadata"]["labels"][owner_label(Side::Agent)];
    SUPPLIES.contains(&&*name) && is_original(object) && *holder != *namespace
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
                "labels": {owner_label(Side::Agent): "hosted"},
                "annotations": {"windrose.dev/applied-as": format!("{applied_in}/{name}")},
            }});
            assert_eq!(is_a_copy_for_addons(&object), goes, "{object}");
        }
    }
}
