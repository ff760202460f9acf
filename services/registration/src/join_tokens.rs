//! Issues, lists and revokes join tokens.
//!
//! Each token is bound to an empty Secret, and deleting that Secret revokes it. A ConfigMap of the same name says which
//! cluster the token is for, since the webhook and the broker may not read the Secrets of the hub's namespace.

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

/// Stores join tokens in the hub's namespace.
pub(crate) struct JoinTokenStore {
    config_maps: Api<ConfigMap>,
    secrets: Api<Secret>,
    accounts: Api<ServiceAccount>,
}

/// What is stored about a join token. It does not include the token itself.
pub(crate) struct JoinTokenInfo {
    pub id: String,
    /// Empty if the token works for any name.
    pub cluster: String,
    pub expires: Timestamp,
}

impl JoinTokenStore {
    pub(crate) fn new(client: &Client, namespace: &str) -> Self {
        Self {
            config_maps: Api::namespaced(client.clone(), namespace),
            secrets: Api::namespaced(client.clone(), namespace),
            accounts: Api::namespaced(client.clone(), namespace),
        }
    }

    /// Returns the token too, which is stored nowhere.
    pub(crate) async fn issue(&self, cluster: String, seconds: i64) -> Result<(JoinTokenInfo, String)> {
        self.prune_and_list().await?;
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
        let config_map = self
            .config_maps
            .create(&post, &config_map)
            .await
            .context("creating the join token's ConfigMap")?;

        // A token whose ConfigMap is deleted must stop working, or it would work for any cluster name.
        let owner_references = Some(Vec::from_iter(config_map.owner_ref(&())));
        let metadata = ObjectMeta {
            name: Some(config_map.name_any()),
            labels,
            owner_references,
            ..ObjectMeta::default()
        };
        let secret = Secret { metadata, ..Secret::default() };
        let secret = self.secrets.create(&post, &secret).await.context("creating the token's Secret")?;

        let bound =
            json!({"apiVersion": "v1", "kind": "Secret", "name": secret.name_any(), "uid": secret.uid()});
        let request = json!({"spec": {"expirationSeconds": seconds, "boundObjectRef": bound}});
        let issued =
            self.accounts.create_subresource::<_, TokenRequest>("token", BOOTSTRAP_ACCOUNT, &post, &request);
        let issued =
            issued.await.context("asking for a token")?.status.context("the API server sent no token")?;

        let id = jwt_id(&issued.token).context("the API server's tokens have no id")?;
        let patch = json!({"metadata": {"labels": {ID_LABEL: id}}, "data": {EXPIRES_KEY: issued.expiration_timestamp}});
        let config_map = self
            .config_maps
            .patch(&config_map.name_any(), &PatchParams::default(), &Patch::Merge(patch))
            .await;
        Ok((
            JoinTokenInfo::of(config_map.context("writing the join token's id to its ConfigMap")?),
            issued.token,
        ))
    }

    /// Deletes the expired tokens, and returns the rest in the order in which they expire.
    pub(crate) async fn prune_and_list(&self) -> Result<Vec<JoinTokenInfo>> {
        let params = ListParams::default().labels(&format!("{REGISTRATION_LABEL}={KIND}"));
        let all = self.config_maps.list(&params).await.context("listing the join tokens")?;
        let mut tokens: Vec<_> = all.into_iter().map(JoinTokenInfo::of).collect();
        tokens.sort_by_key(|token| token.expires);
        let unexpired = tokens.split_off(tokens.partition_point(|token| token.expires < Timestamp::now()));
        for expired in tokens {
            self.revoke(&expired.id).await?;
        }
        Ok(unexpired)
    }

    pub(crate) async fn revoke(&self, id: &str) -> Result<()> {
        let name = format!("{NAME_PREFIX}{id}");
        ignore_not_found(self.secrets.delete(&name, &DeleteParams::default()).await)
            .with_context(|| format!("deleting the Secret {name}"))?;
        ignore_not_found(self.config_maps.delete(&name, &DeleteParams::default()).await)
            .with_context(|| format!("deleting the ConfigMap {name}"))
    }
}

impl JoinTokenInfo {
    fn of(config_map: ConfigMap) -> Self {
        let id = config_map.name_any().trim_start_matches(NAME_PREFIX).to_owned();
        let mut data = config_map.data.unwrap_or_default();
        let expires = data.get(EXPIRES_KEY).and_then(|time| time.parse().ok()).unwrap_or_default();
        Self { id, cluster: data.remove(CLUSTER_KEY).unwrap_or_default(), expires }
    }
}

/// The `jti` claim of a JSON Web Token.
fn jwt_id(token: &str) -> Option<String> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["jti"].as_str().map(str::to_owned)
}

fn ignore_not_found<T>(outcome: kube::Result<T>) -> kube::Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop),
    }
}
