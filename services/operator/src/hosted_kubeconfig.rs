//! Gives a hosted pod a kubeconfig for its own account on the cluster that it serves.

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use kube::api::PostParams;
use kube::{Api, Client, Config, ResourceExt};
use serde_json::json;
use windrose_api::object::{Object, meta};
use windrose_certs::to_pem;
use windrose_controller::{Key, simplify_api_error};

use crate::installation::StageResult;
use crate::kubeconfig::{KUBECONFIG, secret_value};
use crate::operator::{copy_secret, read};
use crate::target::InstallTargets;

const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(360 * 24);

/// Makes sure that `secret` holds a kubeconfig and a valid token for `account` on the API server in `config`. The pod
/// mounts the Secret at `folder`.
pub(crate) async fn ensure_kubeconfig_secret(
    targets: &mut InstallTargets,
    config: &Config,
    account: &Key,
    secret: &Key,
    folder: &str,
) -> StageResult {
    let remote = targets.served().client.clone();
    let live: Option<ServiceAccount> = read(&remote, &account.namespace, &account.name).await?;
    let uid = live
        .and_then(|service_account| service_account.uid())
        .with_context(|| format!("the ServiceAccount {account} is missing"))?;
    let expected = [
        (KUBECONFIG, kubeconfig(config, folder)?),
        ("serviceaccount_namespace", account.namespace.to_string()),
        ("serviceaccount_name", account.name.to_string()),
        ("serviceaccount_uid", uid),
    ];
    let stored: Option<Secret> = read(&targets.local.client, &secret.namespace, &secret.name).await?;
    let object = match stored.filter(|stored| is_reusable(stored, &expected, Timestamp::now())) {
        Some(stored) => copy_secret(&stored, &secret.namespace, &secret.name),
        None => {
            let entries = expected.into_iter().chain(request_token(remote, account).await?);
            let data = Some(entries.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).collect());
            let metadata = meta(&secret.namespace, &secret.name);
            let type_ = Some("Opaque".to_owned());
            Object::of(&Secret { metadata, data, type_, ..Secret::default() })
        }
    };
    targets.local.apply([object]).await.map(drop)
}

/// The token is a separate file, which clients re-read, so renewing it needs no restart.
fn kubeconfig(config: &Config, folder: &str) -> Result<String> {
    ensure!(!config.accept_invalid_certs, "the external kubeconfig must verify its server's certificate");
    let ca_bundle = to_pem(config.root_cert.iter().flatten());
    let cluster = json!({
        "server": config.cluster_url.to_string().trim_end_matches('/'),
        "certificate-authority-data": (!ca_bundle.is_empty()).then(|| BASE64_STANDARD.encode(&ca_bundle)),
        "tls-server-name": config.tls_server_name,
        "proxy-url": config.proxy_url.as_ref().map(ToString::to_string),
    });
    let mut kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "cluster", "cluster": cluster}],
        "users": [{"name": "user", "user": {"tokenFile": format!("{folder}/token")}}],
        "contexts": [{"name": "context", "context": {"cluster": "cluster", "user": "user"}}],
        "current-context": "context",
    });
    kubeconfig.sort_all_objects();
    Ok(kubeconfig.to_string())
}

async fn request_token(client: Client, account: &Key) -> Result<[(&'static str, String); 3]> {
    let now = Timestamp::now();
    let request = json!({"spec": {"expirationSeconds": TOKEN_LIFETIME.as_secs()}});
    let accounts = Api::<ServiceAccount>::namespaced(client, &account.namespace);
    let issued = accounts.create_subresource("token", &account.name, &PostParams::default(), &request).await;
    let issued: TokenRequest =
        issued.map_err(simplify_api_error).with_context(|| format!("asking for a token of {account}"))?;
    let issued = issued.status.context("the API server sent no token")?;
    let [creation, expiration] = [now, issued.expiration_timestamp.0].map(|time| format!("{time:.0}"));
    Ok([("token", issued.token), ("creation", creation), ("expiration", expiration)])
}

/// A token is renewed in the last fifth of its actual lifetime, which may be shorter than the one requested.
fn is_reusable(stored: &Secret, expected: &[(&str, String)], now: Timestamp) -> bool {
    let time = |key| str::from_utf8(secret_value(stored, key)?).ok()?.parse::<Timestamp>().ok();
    let is_fresh =
        |(from, until): (Timestamp, Timestamp)| until.duration_since(now) > until.duration_since(from) / 5;
    expected.iter().all(|(key, value)| secret_value(stored, key) == Some(value.as_bytes()))
        && secret_value(stored, "token").is_some()
        && time("creation").zip(time("expiration")).is_some_and(is_fresh)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_kubeconfig_has_the_server_and_its_ca_and_nothing_of_the_administrators() {
        let mut config = Config::new("https://hub:6443".parse().unwrap());
        config.root_cert = Some(vec![vec![1]]);
        config.auth_info.token = Some("secret".to_owned().into());
        let written: serde_json::Value = serde_json::from_str(&kubeconfig(&config, "/in").unwrap()).unwrap();
        let cluster = &written["clusters"][0]["cluster"];
        let ca = BASE64_STANDARD.decode(cluster["certificate-authority-data"].as_str().unwrap()).unwrap();
        assert_eq!(pem::parse(ca).unwrap().contents(), [1]);
        assert_eq!(cluster["server"], "https://hub:6443");
        assert_eq!(written["users"][0]["user"], json!({"tokenFile": "/in/token"}));

        config.root_cert = None;
        assert!(!kubeconfig(&config, "/in").unwrap().contains("insecure"));
    }

    #[test]
    fn a_token_is_renewed_in_its_last_fifth_or_for_another_account() {
        let data = [
            ("uid", "a"),
            ("token", "t"),
            ("creation", "1970-01-01T00:00:00Z"),
            ("expiration", "1970-01-01T00:01:40Z"),
        ];
        let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
        let stored = Secret { data: Some(data.into()), ..Secret::default() };
        for (uid, second, good) in [("a", 79, true), ("a", 80, false), ("b", 0, false)] {
            let now = Timestamp::from_second(second).unwrap();
            assert_eq!(is_reusable(&stored, &[("uid", uid.to_owned())], now), good, "{uid} {second}");
        }
    }
}
