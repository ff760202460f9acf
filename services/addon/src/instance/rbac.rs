//! Writes the RBAC objects that give an instance its permissions on the hub, and sets their conditions.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use windrose_api::addon::{REGISTRATION_APPLIED, TOKEN_INFRASTRUCTURE_READY, token_account};
use windrose_api::condition::{Condition, Conditions};
use windrose_controller::{Key, Objects, Preconditions, WriteOutcome};

use super::{InstanceReconciler, condition_message};
use crate::permissions::{CachedRbacObject, RbacObject, RbacPurpose};

/// The desired state of one group of an instance's RBAC objects.
pub(super) enum DesiredRbac {
    /// The ServiceAccount, Role and RoleBinding of the token driver. Empty unless the cluster's agent uses that driver.
    Tokens(Vec<RbacObject>),
    /// The RoleBindings for the template's hub permissions.
    Permissions { bindings: Vec<RbacObject>, missing_role: Option<String> },
    /// The template's hub permissions are invalid, so the existing RoleBindings stay.
    Invalid(String),
    /// The cluster is not accepted. The add-on's certificate stays valid, so its RoleBindings must be deleted.
    Revoked,
}

impl InstanceReconciler<'_> {
    /// Writes the objects, and sets their condition even if that fails. An error asks for a retry.
    pub(super) async fn reconcile_rbac(
        &self,
        key: &Key,
        generation: i64,
        wanted: DesiredRbac,
        conditions: &mut Conditions,
    ) -> Result<()> {
        let registration = |is_true, reason, message: &str| {
            Some(Condition::new(REGISTRATION_APPLIED, is_true, reason, message))
        };
        let (written, condition) = match wanted {
            DesiredRbac::Invalid(why) => (Ok(()), registration(false, "SetPermissionFailed", &why)),
            DesiredRbac::Revoked => {
                let written =
                    self.write_rbac_objects(key, &[], |purpose| purpose == RbacPurpose::Permission).await;
                let was_granted = conditions.get(REGISTRATION_APPLIED).is_some();
                (
                    written,
                    registration(false, "SetPermissionFailed", "the cluster is not accepted")
                        .filter(|_| was_granted),
                )
            }
            DesiredRbac::Tokens(objects) => {
                let written = self
                    .write_rbac_objects(key, &objects, |purpose| purpose != RbacPurpose::Permission)
                    .await;
                let account = self.account_uid(key).filter(|_| !objects.is_empty());
                let condition = match (&written, account) {
                    (Err(error), _) => {
                        Some((false, "TokenInfrastructureApplyFailed", condition_message(error)))
                    }
                    (Ok(()), Some(uid)) => {
                        let name = Key::new(key.namespace.clone(), token_account(&key.name));
                        Some((
                            true,
                            TOKEN_INFRASTRUCTURE_READY,
                            // Agents, Open Cluster Management's too, parse the uid out of `(UID: ...)`.
                            format!(
                                "the add-on's tokens are issued for the service account {name} (UID: {uid})"
                            ),
                        ))
                    }
                    (Ok(()), None) => None,
                };
                conditions
                    .retain(|existing| existing.r#type != TOKEN_INFRASTRUCTURE_READY || condition.is_some());
                (
                    written,
                    condition.map(|(is_true, reason, message)| {
                        Condition::new(TOKEN_INFRASTRUCTURE_READY, is_true, reason, message)
                    }),
                )
            }
            DesiredRbac::Permissions { bindings, missing_role } => {
                let written = self
                    .write_rbac_objects(key, &bindings, |purpose| purpose == RbacPurpose::Permission)
                    .await;
                let awaits_account = self.awaits_account(key);
                let condition = match missing_role.or(written.as_ref().err().map(condition_message)) {
                    Some(why) => registration(false, "SetPermissionFailed", &why),
                    None if awaits_account => registration(
                        false,
                        "PermissionConfigPending",
                        "waiting for the add-on's service account",
                    ),
                    None => registration(
                        true,
                        "SetPermissionApplied",
                        "the add-on has its permissions on the hub",
                    ),
                };
                (written, condition)
            }
        };
        if let Some(condition) = condition {
            conditions.set(condition.observed(generation), Timestamp::now());
        }
        written
    }

    fn account_uid(&self, key: &Key) -> Option<Box<str>> {
        let cache = self.cache.lock();
        cache
            .rbac_objects
            .of(key)
            .iter()
            .find(|((purpose, _), _)| *purpose == RbacPurpose::TokenAccount)
            .map(|(_, account)| account.uid.clone())
    }

    fn awaits_account(&self, key: &Key) -> bool {
        let has_role = self
            .cache
            .lock()
            .rbac_objects
            .of(key)
            .iter()
            .any(|((purpose, _), _)| *purpose == RbacPurpose::TokenRole);
        has_role && self.account_uid(key).is_none()
    }

    /// Writes `wanted`, and deletes the instance's other objects of the `covered` purposes. A failed write does not
    /// stop the others, so a permission that was withdrawn is removed even if a new one cannot be granted.
    pub(super) async fn write_rbac_objects(
        &self,
        key: &Key,
        wanted: &[RbacObject],
        covered: fn(RbacPurpose) -> bool,
    ) -> Result<()> {
        let existing = self.cache.lock().rbac_objects.of(key).to_vec();
        let mut outcome = Ok(());
        for object in wanted {
            let old = existing
                .iter()
                .find(|((purpose, name), _)| (*purpose, name) == (object.purpose, &object.key));
            let written = self.write_rbac_object(key, object, old.map(|(_, cached)| cached)).await;
            outcome = outcome.and(written.with_context(|| format!("writing {}", object.key)));
            // The ServiceAccount may be someone else's, and then nobody must be given its tokens.
            if object.purpose == RbacPurpose::TokenAccount && outcome.is_err() {
                break;
            }
        }
        for ((purpose, name), old) in &existing {
            if covered(*purpose)
                && old.is_exclusive
                && wanted.iter().all(|desired| (desired.purpose, &desired.key) != (*purpose, name))
            {
                let deleted = self.delete(key, &self.objects_for(*purpose), name, &old.uid).await;
                outcome = outcome.and(deleted.with_context(|| format!("deleting {name}")));
            }
        }
        outcome
    }

    async fn write_rbac_object(
        &self,
        key: &Key,
        desired: &RbacObject,
        old: Option<&CachedRbacObject>,
    ) -> Result<()> {
        let objects = self.objects_for(desired.purpose);
        let new = CachedRbacObject::from(desired.object.clone());
        match old {
            Some(old) if (&old.immutable, &old.content) == (&new.immutable, &new.content) => return Ok(()),
            Some(old) if old.immutable == new.immutable => {
                let guard = Preconditions { uid: &old.uid, resource_version: &old.resource_version };
                return Ok(self
                    .write(key, objects.merge(&desired.key, guard, desired.object.clone()))
                    .await
                    .map(drop)?);
            }
            Some(old) => self.delete(key, &objects, &desired.key, &old.uid).await?,
            None => {}
        }
        if self.write(key, objects.create(&desired.key.namespace, &desired.object)).await?
            == WriteOutcome::Stale
        {
            let live: Option<CachedRbacObject> = objects.get(&desired.key).await?;
            if live.is_some_and(|live| live.instance.as_ref() != Some(key)) {
                bail!("the name is taken by an object that lacks the add-on's labels");
            }
        }
        Ok(())
    }

    fn objects_for(&self, purpose: RbacPurpose) -> Objects {
        match purpose {
            RbacPurpose::Permission | RbacPurpose::TokenBinding => Objects::of::<RoleBinding>(self.client),
            RbacPurpose::TokenAccount => Objects::of::<ServiceAccount>(self.client),
            RbacPurpose::TokenRole => Objects::of::<Role>(self.client),
        }
    }
}
