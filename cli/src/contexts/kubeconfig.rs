//! Bearer tokens from a kubeconfig.
//!
//! A client certificate proves nothing beyond the connection that it is used on, so the gateway cannot pass
//! it to the hub. It can, though, ask the hub for the token of a service account.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http::header::AUTHORIZATION;
use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::client::{Body, ConfigExt};
use kube::config::Kubeconfig;
use kube::{Api, Config};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use windrose_controller::{config_of, connect_with, simplify_api_error};

/// The token lives in one command's memory only, and must outlast a slow rollout that it follows.
const TOKEN_SECONDS: i64 = 8 * 3600;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

/// The kubeconfig from which each command gets its token. This holds no secret.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct KubeconfigSource {
    /// Without it: kubectl's default.
    file: Option<PathBuf>,
    pub context: String,
    /// The API server that the context pointed at when it was saved. Another cluster's token must not reach this
    /// gateway.
    api_server: String,
    /// Without it: the kubeconfig's own token.
    pub service_account: Option<HubServiceAccount>,
}

/// The ServiceAccount on the hub for which to request a token.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct HubServiceAccount {
    pub namespace: String,
    pub name: String,
}

impl KubeconfigSource {
    /// `account` is `[NAMESPACE/]NAME`. Its namespace and `context` default to the kubeconfig's.
    pub(crate) async fn new(
        file: Option<PathBuf>,
        context: Option<String>,
        account: Option<&str>,
    ) -> Result<Self> {
        let file = file.map(std::path::absolute).transpose()?;
        let (context, config) = load(file.as_ref(), context).await?;
        let service_account = account.map(|account| {
            let (namespace, name) = account.split_once('/').unwrap_or((&config.default_namespace, account));
            HubServiceAccount { namespace: namespace.to_owned(), name: name.to_owned() }
        });
        Ok(Self { file, context, api_server: config.cluster_url.to_string(), service_account })
    }

    pub(crate) async fn token(&self) -> Result<String> {
        let Self { context, api_server, .. } = self;
        let (_, config) = load(self.file.as_ref(), Some(context.clone())).await?;
        ensure!(
            config.cluster_url.to_string() == *api_server,
            "the kubeconfig's context {context} no longer points at {api_server}; run `windrose login` again"
        );
        let Some(account) = &self.service_account else {
            return own_token(&config).await?.with_context(|| {
                format!(
                    "the kubeconfig's context {context} has no token, and a certificate cannot pass through the \
                     gateway; run `windrose login --service-account [NS/]NAME`"
                )
            });
        };
        let token = tokio::time::timeout(REQUEST_TIMEOUT, account.token(config)).await;
        token.unwrap_or_else(|_| Err(anyhow!("no answer within {REQUEST_TIMEOUT:?}"))).with_context(|| {
            format!("cannot get a token for {}/{} from {api_server}", account.namespace, account.name)
        })
    }
}

impl HubServiceAccount {
    async fn token(&self, config: Config) -> Result<String> {
        let Self { namespace, name } = self;
        let request: TokenRequest = serde_json::from_value(
            json!({"metadata": {}, "spec": {"audiences": [], "expirationSeconds": TOKEN_SECONDS}}),
        )?;
        let accounts = Api::<ServiceAccount>::namespaced(connect_with(config, None)?, namespace);
        let response = accounts.create_token_request(name, &PostParams::default(), &request).await;
        let response = response.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 404 => anyhow!(
                "{}; create it with `kubectl create serviceaccount {name} -n {namespace}`, and bind a role to it",
                status.message
            ),
            other => simplify_api_error(other),
        })?;
        let token = serde_json::to_value(response)?["status"]["token"].as_str().map(String::from);
        token.context("the answer holds no token")
    }
}

/// The token that kube would send, whether it is in the file or comes from a credential plugin.
async fn own_token(config: &Config) -> Result<Option<String>> {
    let Some(authorize) = config.auth_layer().context("cannot get the kubeconfig's token")? else {
        return Ok(None);
    };
    let read_header = service_fn(|request: http::Request<Body>| {
        let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = header.and_then(|header| header.strip_prefix("Bearer ")).map(String::from);
        std::future::ready(Ok::<_, BoxError>(http::Response::new(token)))
    });
    let response = authorize.layer(read_header).oneshot(http::Request::new(Body::empty())).await;
    Ok(response.map_err(|error| anyhow!("cannot get the kubeconfig's token: {error}"))?.into_body())
}

async fn load(file: Option<&PathBuf>, context: Option<String>) -> Result<(String, Config)> {
    let load = async {
        let kubeconfig = file.map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
        let context = context.or_else(|| kubeconfig.current_context.clone());
        let context = context.context("it has no current context; name one with --kube-context")?;
        let config = config_of(Kubeconfig { current_context: Some(context.clone()), ..kubeconfig }).await?;
        anyhow::Ok((context, config))
    };
    load.await.context("cannot use the kubeconfig")
}
