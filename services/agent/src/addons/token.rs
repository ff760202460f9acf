//! The token driver: an add-on reaches the hub as a service account in its cluster's namespace.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use windrose_api::addon::{
    KubeClientDriver, ManagedClusterAddOn, RegistrationSubject, SubjectIdentity, TOKEN_INFRASTRUCTURE_READY,
    token_account, token_user,
};
use windrose_api::cluster::CLIENT_SIGNER;
use windrose_api::condition::Conditions;

use super::AddonTask;
use crate::registration::store::{KUBECONFIG, SecretData, SecretStore};

pub(super) const TOKEN: &str = "token";

/// The status patch that tells the hub which driver this agent uses. `None` if the status already says so.
pub(super) fn driver_patch(addon: &ManagedClusterAddOn, driver: KubeClientDriver) -> Option<Value> {
    let status = addon.status.as_ref()?;
    let mut registrations = status.registrations.clone();
    let client = registrations.iter_mut().find(|registration| registration.signer_name == CLIENT_SIGNER)?;
    let user = token_user(&addon.namespace()?, &addon.name_any());
    if driver == KubeClientDriver::Token
        && client.subject.as_ref().is_none_or(|subject| subject.identity.user != user)
    {
        client.subject = Some(RegistrationSubject {
            identity: SubjectIdentity { user, groups: Vec::new() },
            ..RegistrationSubject::default()
        });
    }
    let is_known = status.kube_client_driver == Some(driver) && registrations == status.registrations;
    (!is_known).then(|| json!({"kubeClientDriver": driver, "registrations": registrations}))
}

/// The uid of the add-on's service account, once the hub has created it.
pub(super) fn account_uid(conditions: &Conditions) -> Option<String> {
    let ready = conditions.get(TOKEN_INFRASTRUCTURE_READY).filter(|condition| condition.is_true())?;
    Some(ready.message.split_once("(UID: ")?.1.split_once(')')?.0.to_owned())
}

impl AddonTask<'_> {
    /// Makes the Secret hold a valid token, and returns the time to renew it.
    pub(super) async fn ensure_token(&self, account: &str, store: &SecretStore) -> Result<Timestamp> {
        let member = self.controller.member;
        let stored = store.read().await?;
        let is_for_this_hub =
            stored.get(KUBECONFIG).is_some_and(|kubeconfig| member.hub.matches_kubeconfig(kubeconfig));
        if let Some(due) = stored
            .get(TOKEN)
            .and_then(|token| renewal_time(token, account))
            .filter(|&due| is_for_this_hub && due > Timestamp::now())
        {
            return Ok(due);
        }
        let request = serde_json::from_value::<TokenRequest>(
            json!({"spec": {"audiences": [], "expirationSeconds": self.controller.options.token_seconds}}),
        )?;
        let accounts = Api::<ServiceAccount>::namespaced(member.client.clone(), &self.key.namespace);
        let answer = accounts
            .create_token_request(&token_account(&self.key.name), &PostParams::default(), &request)
            .await;
        let token = json!(answer.context("asking for a token")?)["status"]["token"]
            .as_str()
            .unwrap_or_default()
            .as_bytes()
            .to_vec();
        let due = renewal_time(&token, account)
            .context("the hub's token is not for the account that the add-on's status names")?;
        let kubeconfig = member.hub.kubeconfig_for(&json!({"tokenFile": TOKEN}))?;
        store
            .update(|entries| {
                *entries = SecretData::from([(TOKEN.to_owned(), token), (KUBECONFIG.to_owned(), kubeconfig)]);
            })
            .await?;
        Ok(due)
    }
}

/// The time when a fifth of the token's lifetime is left. `None` for a token of another account, such as a deleted one.
fn renewal_time(token: &[u8], account: &str) -> Option<Timestamp> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split(|&byte| byte == b'.').nth(1)?).ok()?;
    let claims: Value = serde_json::from_slice(&claims).ok()?;
    let issued = claims["iat"].as_i64()?;
    let expires = claims["exp"].as_i64()?;
    let due = Timestamp::from_second(expires.checked_sub(expires.checked_sub(issued)? / 5)?).ok()?;
    (claims["kubernetes.io"]["serviceaccount"]["uid"] == account).then_some(due)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_due_with_a_fifth_left_or_when_its_account_is_replaced() {
        let claims = json!({"iat": 1000, "exp": 2000, "kubernetes.io": {"serviceaccount": {"uid": "old"}}});
        let token = format!("header.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
        assert_eq!(renewal_time(token.as_bytes(), "old"), Timestamp::from_second(1800).ok());
        assert_eq!((renewal_time(token.as_bytes(), "new"), renewal_time(b"junk", "old")), (None, None));
    }
}
