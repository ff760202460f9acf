//! Finds the cluster that a join token was made for.
//!
//! All join tokens belong to one ServiceAccount. The API server tells them apart by their credential id, and the
//! registration service keeps a ConfigMap for each.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Client;
use windrose_api::cluster::BOOTSTRAP_ACCOUNT;
use windrose_controller::Objects;

/// On a token's ConfigMap: the `jti` claim of the token.
pub const ID_LABEL: &str = "windrose.dev/token-id";
/// In a token's ConfigMap. Empty for a token that works for any name.
pub const CLUSTER_KEY: &str = "cluster";

const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";

/// The cluster name that the user's join token is bound to. `None` for a user who has no join token, or one that works
/// for any name. `extra` is that field of the user's `UserInfo`.
pub async fn cluster_of(
    client: &Client,
    user: &str,
    extra: Option<&BTreeMap<String, Vec<String>>>,
) -> kube::Result<Option<String>> {
    let account = user.strip_prefix("system:serviceaccount:").and_then(|account| account.split_once(':'));
    let id = extra.and_then(|extra| extra.get(CREDENTIAL_ID)?.first()?.strip_prefix("JTI="));
    let (Some((namespace, BOOTSTRAP_ACCOUNT)), Some(id)) = (account, id) else { return Ok(None) };
    let config_maps =
        Objects::of::<ConfigMap>(client).list::<ConfigMap>(namespace, &format!("{ID_LABEL}={id}")).await?;
    let cluster = config_maps.into_iter().find_map(|config_map| config_map.data?.remove(CLUSTER_KEY));
    Ok(cluster.filter(|name| !name.is_empty()))
}
