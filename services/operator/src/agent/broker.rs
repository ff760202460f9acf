//! Tries a Secret's settings against the hub's broker.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1::Secret;
use tokio::time::timeout;
use windrose_api::operator::HostAlias;
use windrose_cloudevents::config::{ClientTls, GrpcConfig};
use windrose_cloudevents::{DataType, GrpcClient, PeerRole, to_kube_status};

use super::connection::CHECK_TIMEOUT;
use crate::kubeconfig::secret_value;

pub(super) const BROKER_ENTRY: &str = "config.yaml";

/// Whoever can write the Secret must not get to read the operator's files. A file that the configuration names is
/// looked for in the Secret.
pub(super) fn config_from_secret(secret: &Secret) -> Result<GrpcConfig> {
    let entry = |name: &str| secret_value(secret, name).with_context(|| format!("it has no entry {name}"));
    let read = |path: &PathBuf| entry(&path.file_name().unwrap_or_default().to_string_lossy());
    let inline = |data: Option<String>, file: Option<PathBuf>| match (data, file) {
        (None, Some(file)) => read(&file).map(|pem| Some(BASE64_STANDARD.encode(pem))),
        (data, _) => Ok(data),
    };
    let mut config = GrpcConfig::parse(entry(BROKER_ENTRY)?)?;
    if let Some(file) = config.token_file.take().filter(|_| config.token.is_none()) {
        config.token = Some(String::from_utf8_lossy(read(&file)?).into_owned());
    }
    let given = config.certificates;
    config.certificates = ClientTls {
        ca_data: inline(given.ca_data, given.ca_file)?,
        client_cert_data: inline(given.client_cert_data, given.client_cert_file)?,
        client_key_data: inline(given.client_key_data, given.client_key_file)?,
        insecure: given.insecure,
        ..ClientTls::default()
    };
    Ok(config)
}

/// Opens the stream that an agent needs first, and closes it. A broker behind a host alias passes untried, as the alias
/// is not in the operator's hosts file.
pub(super) async fn check(config: GrpcConfig, cluster: &str, alias: Option<&HostAlias>) -> Result<()> {
    let (host, _) = config.address()?;
    if alias.is_some_and(|alias| alias.hostname == host) {
        return Ok(());
    }
    let broker = format!("the broker at {}", config.url);
    let role = PeerRole::Agent { cluster: cluster.to_owned(), id: cluster.to_owned() };
    let client = GrpcClient::new(config.into())?;
    let answer = timeout(CHECK_TIMEOUT, client.subscribe(&role, DataType::SigningRequests)).await;
    let subscription = answer.map_err(|_| anyhow!("{broker} does not answer"))?;
    subscription.map(drop).map_err(|status| anyhow!("{broker}: {}", to_kube_status(&status).message))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;

    use super::*;

    #[test]
    fn no_file_comes_from_outside_the_secret() {
        let read = |config: &str| {
            let data = [(BROKER_ENTRY, config), ("ca.crt", "ca")];
            let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
            config_from_secret(&Secret { data: Some(data.into()), ..Secret::default() })
        };
        let tls = read("{caFile: /any/ca.crt, windroseFetchedCAFile: /any/more.crt}").unwrap().certificates;
        assert_eq!((tls.ca_data.as_deref(), tls.ca_file, tls.fetched_ca_file), (Some("Y2E="), None, None));
        assert_eq!(read("tokenFile: /elsewhere/token").err().unwrap().to_string(), "it has no entry token");
    }
}
