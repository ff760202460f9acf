//! Writes the objects that give an instance its rights, and reports on them.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{Role, RoleBinding};
use windrose_api::addon::{REGISTRATION_APPLIED, TOKEN_INFRASTRUCTURE_READY, token_account};
use windrose_api::condition::{Condition, Conditions};
use windrose_controller::{Guard, Key, Objects, Outcome};

use super::{Reconciler, explain};
use crate::rights::{Grant, Granted, Purpose};

pub(super) enum Wanted {
    /// Empty unless the cluster's agent uses the token driver.
    Tokens(Vec<Grant>),
    Permissions {
        bindings: Vec<Grant>,
        missing_role: Option<String>,
    },
    /// The template's permissions make no sense, so those in place stay.
    Invalid(String),
    /// The cluster is not accepted. The add-on's certificate stays valid, so it must open nothing.
    Withdrawn,
}

impl Reconciler<'_> {
    /// Sets the condition either way. An error asks for another attempt.
    pub(super) async fn grant(
        &self,
        key: &Key,
        generation: i64,
        wanted: Wanted,
        conditions: &mut Conditions,
    ) -> Result<()> {
        let registration =
            |holds, reason, message: &str| Some(Condition::new(REGISTRATION_APPLIED, holds, reason, message));
        let (written, condition) = match wanted {
            Wanted::Invalid(why) => (Ok(()), registration(false, "SetPermissionFailed", &why)),
            Wanted::Withdrawn => {
                let written = self.write_grants(key, &[], |purpose| purpose == Purpose::Permission).await;
                let was_granted = conditions.get(REGISTRATION_APPLIED).is_some();
                (
                    written,
                    registration(false, "SetPermissionFailed", "the cluster is not accepted")
                        .filter(|_| was_granted),
                )
            }
            Wanted::Tokens(grants) => {
                let written = self.write_grants(key, &grants, |purpose| purpose != Purpose::Permission).await;
                let account = self.account_uid(key).filter(|_| !grants.is_empty());
                let condition = match (&written, account) {
                    (Err(error), _) => Some((false, "TokenInfrastructureApplyFailed", explain(error))),
                    (Ok(()), Some(uid)) => {
                        let name = Key::new(key.namespace.clone(), token_account(&key.name));
                        Some((
                            true,
                            TOKEN_INFRASTRUCTURE_READY,
                            format!("ServiceAccount {name} (UID: {uid}) is ready"),
                        ))
                    }
                    (Ok(()), None) => None,
                };
                conditions.retain(|it| it.r#type != TOKEN_INFRASTRUCTURE_READY || condition.is_some());
                (
                    written,
                    condition.map(|(holds, reason, message)| {
                        Condition::new(TOKEN_INFRASTRUCTURE_READY, holds, reason, message)
                    }),
                )
            }
            Wanted::Permissions { bindings, missing_role } => {
                let written =
                    self.write_grants(key, &bindings, |purpose| purpose == Purpose::Permission).await;
                let awaits_account = self.awaits_account(key);
                let condition = match missing_role.or(written.as_ref().err().map(explain)) {
                    Some(why) => registration(false, "SetPermissionFailed", &why),
                    None if awaits_account => registration(
                        false,
                        "PermissionConfigPending",
                        "waiting for the add-on's service account",
                    ),
                    None => {
                        registration(true, "SetPermissionApplied", "the add-on has its rights on the hub")
                    }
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
            .grants
            .of(key)
            .iter()
            .find(|((purpose, _), _)| *purpose == Purpose::TokenAccount)
            .map(|(_, it)| it.uid.clone())
    }

    fn awaits_account(&self, key: &Key) -> bool {
        let has_role =
            self.cache.lock().grants.of(key).iter().any(|((purpose, _), _)| *purpose == Purpose::TokenRole);
        has_role && self.account_uid(key).is_none()
    }

    /// Makes the instance's objects of the `covered` purposes those in `wanted`. One that is refused
    /// holds up no other, so a right that was withdrawn goes even if a new one cannot be given.
    pub(super) async fn write_grants(
        &self,
        key: &Key,
        wanted: &[Grant],
        covered: fn(Purpose) -> bool,
    ) -> Result<()> {
        let existing = self.cache.lock().grants.of(key).to_vec();
        let mut outcome = Ok(());
        for grant in wanted {
            let old =
                existing.iter().find(|((purpose, name), _)| (*purpose, name) == (grant.purpose, &grant.key));
            let written = self.write_grant(key, grant, old.map(|(_, it)| it)).await;
            outcome = outcome.and(written.with_context(|| format!("writing {}", grant.key)));
            // The account may be someone else's, and then nobody must be given its tokens.
            if grant.purpose == Purpose::TokenAccount && outcome.is_err() {
                break;
            }
        }
        for ((purpose, name), old) in &existing {
            if covered(*purpose)
                && old.is_exclusive
                && wanted.iter().all(|it| (it.purpose, &it.key) != (*purpose, name))
            {
                let deleted = self.delete(key, &self.objects_for(*purpose), name, &old.uid).await;
                outcome = outcome.and(deleted.with_context(|| format!("deleting {name}")));
            }
        }
        outcome
    }

    async fn write_grant(&self, key: &Key, grant: &Grant, old: Option<&Granted>) -> Result<()> {
        let objects = self.objects_for(grant.purpose);
        let new = Granted::from(grant.object.clone());
        match old {
            Some(old) if (&old.role, &old.content) == (&new.role, &new.content) => return Ok(()),
            Some(old) if old.role == new.role => {
                let guard = Guard { uid: &old.uid, resource_version: &old.resource_version };
                return Ok(self
                    .write(key, objects.merge(&grant.key, guard, grant.object.clone()))
                    .await
                    .map(drop)?);
            }
            Some(old) => self.delete(key, &objects, &grant.key, &old.uid).await?,
            None => {}
        }
        if self.write(key, objects.create(&grant.key.namespace, &grant.object)).await? == Outcome::Stale {
            let live: Option<Granted> = objects.get(&grant.key).await?;
            if live.is_some_and(|it| it.instance.as_ref() != Some(key)) {
                bail!("the name is taken by an object that lacks the add-on's labels");
            }
        }
        Ok(())
    }

    fn objects_for(&self, purpose: Purpose) -> Objects {
        match purpose {
            Purpose::Permission | Purpose::TokenBinding => Objects::of::<RoleBinding>(self.client),
            Purpose::TokenAccount => Objects::of::<ServiceAccount>(self.client),
            Purpose::TokenRole => Objects::of::<Role>(self.client),
        }
    }
}
