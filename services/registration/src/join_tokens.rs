//! Issues, lists and revokes join tokens.
//!
//! Each is bound to an empty Secret, without which the API server does not honour it. A ConfigMap of the same name
//! says what it is for, since the webhook and the broker may not read the Secrets of the hub's namespace.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::{Value, json};
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, REGISTRATION_LABEL};
use windrose_grpc_server::join_token::{CLUSTER_KEY, ID_LABEL};

const NAME_PREFIX: &str = "windrose-join-";
const KIND: &str = "join-token";
const EXPIRES_KEY: &str = "expires";

pub(crate) struct JoinTokens {
    records: Api<ConfigMap>,
    secrets: Api<Secret>,
    accounts: Api<ServiceAccount>,
}

pub(crate) struct Record {
    pub id: String,
    /// Empty if the token works for any name.
    pub cluster: String,
    pub expires: Timestamp,
}

impl JoinTokens {
    pub(crate) fn new(client: &Client, namespace: &str) -> Self {
        Self {
            records: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client.clone(), namespace),
            accounts: Api::namespaced(client.clone(), namespace),
        }
    }

    /// Returns the token too, which is stored nowhere.
    pub(crate) async fn issue(&self, cluster: String, seconds: i64) -> Result<(Record, String)> {
        self.unexpired().await?;
        let post = PostParams::default();
        let labels = Some([(REGISTRATION_LABEL.to_owned(), KIND.to_owned())].into());
        let expires = Timestamp::now() + SignedDuration::from_secs(seconds);
        let config_map = ConfigMap {
            metadata: ObjectMeta {
                generate_name: Some(NAME_PREFIX.to_owned()),
                labels: labels.clone(),
                ..ObjectMeta::default()
            },
            data: Some(
                [(CLUSTER_KEY.to_owned(), cluster), (EXPIRES_KEY.to_owned(), format!("{expires:.0}"))].into(),
            ),
            ..ConfigMap::default()
        };
        let config_map = self.records.create(&post, &config_map).await.context("recording the token")?;

        // A token whose record is deleted must stop working, or it would work for any name.
        let owner_references = Some(Vec::from_iter(config_map.owner_ref(&())));
        let metadata =
            ObjectMeta { name: Some(config_map.name_any()), labels, owner_references, ..ObjectMeta::default() };
        let secret = Secret { metadata, ..Secret::default() };
        let secret = self.secrets.create(&post, &secret).await.context("creating the token's Secret")?;

        let bound =
            json!({"apiVersion": "v1", "kind": "Secret", "name": secret.name_any(), "uid": secret.uid()});
        let request = json!({"spec": {"expirationSeconds": seconds, "boundObjectRef": bound}});
        let issued =
            self.accounts.create_subresource::<_, TokenRequest>("token", BOOTSTRAP_ACCOUNT, &post, &request);
        let issued =
            issued.await.context("asking for a token")?.status.context("the API server sent no token")?;

        let id = id_of(&issued.token).context("the API server's tokens have no id")?;
        let patch = json!({"metadata": {"labels": {ID_LABEL: id}}, "data": {EXPIRES_KEY: issued.expiration_timestamp}});
        let config_map = self.records.patch(&config_map.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await;
        Ok((Record::of(config_map.context("recording the token's id")?), issued.token))
    }

    /// Deletes the records of the others. The one that expires first comes first.
    pub(crate) async fn unexpired(&self) -> Result<Vec<Record>> {
        let params = ListParams::default().labels(&format!("{REGISTRATION_LABEL}={KIND}"));
        let all = self.records.list(&params).await.context("listing the tokens")?;
        let mut tokens: Vec<_> = all.into_iter().map(Record::of).collect();
        tokens.sort_by_key(|token| token.expires);
        let unexpired =
            tokens.split_off(tokens.partition_point(|token| token.expires < Timestamp::now()));
        for expired in tokens {
            self.revoke(&expired.id).await?;
        }
        Ok(unexpired)
    }

    pub(crate) async fn revoke(&self, id: &str) -> Result<()> {
        let name = format!("{NAME_PREFIX}{id}");
        unless_absent(self.secrets.delete(&name, &DeleteParams::default()).await)
            .context("revoking the token")?;
        unless_absent(self.records.delete(&name, &DeleteParams::default()).await)
            .context("deleting its record")
    }
}

impl Record {
    fn of(config_map: ConfigMap) -> Self {
        let id = config_map.name_any().trim_start_matches(NAME_PREFIX).to_owned();
        let mut data = config_map.data.unwrap_or_default();
        let expires = data.get(EXPIRES_KEY).and_then(|time| time.parse().ok()).unwrap_or_default();
        Self { id, cluster: data.remove(CLUSTER_KEY).unwrap_or_default(), expires }
    }
}

/// The `jti` claim of a JSON Web Token.
fn id_of(token: &str) -> Option<String> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["jti"].as_str().map(str::to_owned)
}

fn unless_absent<T>(outcome: kube::Result<T>) -> kube::Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}
