//! Connects to a cluster with a kubeconfig from a Secret.

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::Secret;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use serde_json::{Value, json};
use windrose_controller::{config_of, connect_with};

use crate::operator::read;
use crate::owner::Owner;
use crate::target::InstallTarget;

pub(crate) const KUBECONFIG: &str = "kubeconfig";

/// Connects to the cluster that hosted pods serve. Also returns its client configuration.
pub(crate) async fn connect_remote(
    local: &Client,
    namespace: &str,
    name: &str,
    owner: &Owner,
) -> Result<(InstallTarget, Config)> {
    let description = format!("the Secret {namespace}/{name}");
    let secret = read(local, namespace, name).await?.with_context(|| format!("{description} is missing"))?;
    let config = config_from_secret(&secret).await.context(description)?;
    let target = InstallTarget::load(&connect_with(config.clone(), None)?, owner).await;
    Ok((target.with_context(|| format!("reaching {}", config.cluster_url))?, config))
}

/// `None` if the key is missing or its value is empty.
pub(crate) fn secret_value<'a>(secret: &'a Secret, key: &str) -> Option<&'a [u8]> {
    secret.data.as_ref()?.get(key).map(|value| &value.0[..]).filter(|bytes| !bytes.is_empty())
}

pub(crate) async fn config_from_secret(secret: &Secret) -> Result<Config> {
    let config = config_of(self_contained(secret)?).await?;
    ensure!(config.cluster_url.scheme_str() == Some("https"), "its server must begin with https://");
    Ok(config)
}

/// Whoever can write the Secret must not get to read the operator's files, or to run programs as it. A
/// file that the kubeconfig names is looked for in the Secret.
fn self_contained(secret: &Secret) -> Result<Kubeconfig> {
    let text =
        String::from_utf8_lossy(secret_value(secret, KUBECONFIG).context("it has no entry kubeconfig")?);
    // The parser's errors quote the text, which holds credentials.
    let unreadable = || anyhow!("its kubeconfig cannot be read");
    let mut config = json!(Kubeconfig::from_yaml(&text).map_err(|_| unreadable())?);
    for (list, part) in [("clusters", "cluster"), ("users", "user")] {
        let parts = config[list].as_array_mut().into_iter().flatten();
        for fields in parts.filter_map(|named| named.get_mut(part)?.as_object_mut()) {
            let is_set = |key: &str| fields.get(key).is_some_and(|value| !value.is_null());
            ensure!(
                !is_set("exec") && !is_set("auth-provider"),
                "its kubeconfig may not use a credential plugin"
            );
            for file in ["certificate-authority", "client-certificate", "client-key", "tokenFile"] {
                let Some(Value::String(path)) = fields.remove(file) else { continue };
                let name = path.rsplit('/').next().unwrap_or_default();
                let content =
                    secret_value(secret, name).with_context(|| format!("it has no entry {name}"))?;
                match file {
                    "tokenFile" => {
                        fields.insert("token".into(), String::from_utf8_lossy(content).trim().into())
                    }
                    _ => fields.insert(format!("{file}-data"), BASE64_STANDARD.encode(content).into()),
                };
            }
        }
    }
    serde_json::from_value(config).map_err(|_| unreadable())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    fn user(fields: &Value) -> Result<Value> {
        let config = json!({"users": [{"name": "u", "user": fields}]}).to_string();
        let data = [(KUBECONFIG, config.as_str()), ("tls.key", "key")];
        let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
        let read = self_contained(&Secret { data: Some(data.into()), ..Secret::default() })?;
        Ok(json!(read)["users"][0]["user"].take())
    }

    #[test]
    fn nothing_comes_from_outside_the_secret() {
        assert_eq!(user(&json!({"client-key": "/any/tls.key"})).unwrap(), json!({"client-key-data": "a2V5"}));
        for (fields, complaint) in [
            (json!({"tokenFile": "/elsewhere/token"}), "no entry token"),
            (json!({"exec": {"command": "true"}}), "credential plugin"),
        ] {
            assert!(user(&fields).unwrap_err().to_string().contains(complaint), "{fields}");
        }
    }
}
