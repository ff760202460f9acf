//! The connection to the gateway.

use std::error::Error;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Status};
use windrose_controller::root_cause;
use windrose_dial::{Connector, Proxy, TrustStore, explain_tls, system_certificates};
use windrose_proto::MAX_RESPONSE_BYTES;
use windrose_proto::v1::addon_service_client::AddonServiceClient;
use windrose_proto::v1::cluster_service_client::ClusterServiceClient;
use windrose_proto::v1::operator_service_client::OperatorServiceClient;
use windrose_proto::v1::placement_service_client::PlacementServiceClient;
use windrose_proto::v1::rollout_service_client::RolloutServiceClient;
use windrose_proto::v1::source_service_client::SourceServiceClient;
use windrose_proto::v1::status_service_client::StatusServiceClient;

use crate::contexts::{Contexts, Credential, HubContext};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A gateway that has vanished is noticed within twice this time.
const PING_INTERVAL: Duration = Duration::from_secs(15);
/// The delay before a broken stream is opened again.
pub(crate) const RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// The flags that say which gateway to call, and with which token.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct ConnectionOptions {
    /// The gateway. Without it: that of the current context
    #[arg(long, value_name = "HOST:PORT", env = "WINDROSE_SERVER")]
    pub server: Option<String>,
    /// The PEM certificate of the CA that signed the gateway's. Without it: the system's CAs
    #[arg(long, value_name = "FILE", env = "WINDROSE_CA")]
    pub ca: Option<PathBuf>,
    /// A Kubernetes bearer token for the hub
    #[arg(long, env = "WINDROSE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// A context that `windrose login` has saved, in place of the three above
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl fmt::Debug for ConnectionOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("server", &self.server).finish_non_exhaustive()
    }
}

impl ConnectionOptions {
    pub(crate) async fn connect(&self) -> Result<GatewayClient> {
        let hub = self.hub()?.context(NO_HUB)?;
        let token = hub.token().await?;
        GatewayClient::new(dial(&hub).await?, &token)
    }

    /// The namespace of the context, if a context is in use and has one.
    pub(crate) fn namespace(&self) -> Result<Option<String>> {
        Ok(self.hub()?.and_then(|hub| hub.namespace))
    }

    /// A saved context is never mixed with flags or variables, so no token goes to a hub it is not for.
    pub(crate) fn hub(&self) -> Result<Option<HubContext>> {
        if let Some(name) = &self.context {
            return Contexts::load()?.get(name).cloned().map(Some);
        }
        let token = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let Some(server) = self.server.clone().filter(|server| !server.is_empty()) else {
            let current = Contexts::load()?.current().cloned();
            ensure!(
                current.is_none() || (token.is_none() && self.ca.is_none()),
                "a token or a CA is given, but no server: set WINDROSE_SERVER, or choose a context with --context"
            );
            return Ok(current);
        };
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("reading WINDROSE_CA {}", path.display()))
        };
        let credential = token.map(|token| Credential::Token(token.to_owned()));
        Ok(Some(HubContext {
            server,
            ca: self.ca.as_ref().map(read).transpose()?,
            credential,
            namespace: None,
        }))
    }
}

pub(crate) const NO_HUB: &str = "set WINDROSE_SERVER to the gateway's host:port, or run `windrose login`; for a \
                                 sandbox, run `. .windrose/env`";

pub(crate) async fn dial(HubContext { server, ca, .. }: &HubContext) -> Result<Channel> {
    let address = server.trim_start_matches("https://");
    ensure!(!address.contains("://"), "WINDROSE_SERVER must be host:port, and is always reached by TLS");
    let trusted = match ca {
        Some(pem) => CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect(),
        None => system_certificates(),
    };
    let verifier = TrustStore::new(trusted.clone()).context("give the gateway's CA, as PEM, with --ca")?;
    let endpoint = Endpoint::from_shared(format!("https://{address}"))
        .with_context(|| format!("WINDROSE_SERVER is {server:?}, which is not host:port"))?
        .tls_config_with_verifier(ClientTlsConfig::new(), verifier)
        .context("setting up TLS")?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_INTERVAL);
    let proxy = Proxy::from_env(endpoint.uri())?;
    let has_proxy = proxy.is_some();
    let connecting = endpoint.connect_with_connector(Connector::new(proxy, &trusted)?);
    let message = match tokio::time::timeout(CONNECT_TIMEOUT, connecting).await {
        Ok(Ok(channel)) => return Ok(channel),
        Ok(Err(error)) => explain_tls(&root_cause(&error).to_string()),
        Err(_) => format!("no answer within {CONNECT_TIMEOUT:?}"),
    };
    let hint = match message.contains("certificate") {
        true => "give the gateway's CA with --ca, and reach it by a name that its certificate has",
        false if has_proxy => "check the address and HTTPS_PROXY, or list the gateway in NO_PROXY",
        false => "check the address, and that the gateway, or the port-forward to it, is running",
    };
    Err(anyhow!(ErrorWithHint { message, hint: Some(hint) })
        .context(format!("cannot reach the gateway at {server}")))
}

type Transport = InterceptedService<Channel, BearerInterceptor>;

/// Creates an authenticated client for each service behind the gateway.
#[derive(Clone)]
pub(crate) struct GatewayClient(Transport);

impl GatewayClient {
    pub(crate) fn new(channel: Channel, token: &str) -> Result<Self> {
        let mut header: AsciiMetadataValue =
            format!("Bearer {token}").parse().context("WINDROSE_TOKEN has characters that no token has")?;
        header.set_sensitive(true);
        Ok(Self(InterceptedService::new(channel, BearerInterceptor(header))))
    }

    pub(crate) fn addons(&self) -> AddonServiceClient<Transport> {
        AddonServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn clusters(&self) -> ClusterServiceClient<Transport> {
        ClusterServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn operator(&self) -> OperatorServiceClient<Transport> {
        OperatorServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn placements(&self) -> PlacementServiceClient<Transport> {
        PlacementServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn rollouts(&self) -> RolloutServiceClient<Transport> {
        RolloutServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn sources(&self) -> SourceServiceClient<Transport> {
        SourceServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }

    pub(crate) fn status(&self) -> StatusServiceClient<Transport> {
        StatusServiceClient::new(self.0.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
    }
}

/// Adds the `authorization` header to each request.
#[derive(Clone)]
pub(crate) struct BearerInterceptor(AsciiMetadataValue);

impl Interceptor for BearerInterceptor {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

/// Every item of a list. `page` gets a page's token, and returns its items and the next token.
pub(crate) async fn all_pages<T>(
    page: impl AsyncFn(String) -> Result<(Vec<T>, String), Status>,
) -> Result<Vec<T>, Status> {
    let (mut all, mut token) = page(String::new()).await?;
    while !token.is_empty() {
        let (items, next) = page(token).await?;
        all.extend(items);
        token = next;
    }
    Ok(all)
}

/// Whether a retry may succeed. A status that has a source was created in this process, from a broken connection.
pub(crate) fn is_transient(status: &Status) -> bool {
    status.code() == Code::Unavailable || status.source().is_some()
}

/// Turns a failed call into an error with the service's message, the status code and a hint.
#[allow(clippy::needless_pass_by_value, reason = "made for map_err")]
pub(crate) fn rpc_error(status: Status) -> anyhow::Error {
    let message = status
        .source()
        .map_or_else(|| status.message().to_owned(), |source| explain_tls(&root_cause(source).to_string()));
    let hint = match status.code() {
        Code::NotFound if message.contains("`windrose ") => None,
        Code::Unauthenticated => Some("run `windrose login`, or set WINDROSE_TOKEN to a new token"),
        Code::PermissionDenied => {
            Some("the hub's RBAC decides, as for kubectl; try another --namespace, or ask for the permission")
        }
        Code::NotFound => Some("check the name and --namespace; `windrose get KIND -A` lists what exists"),
        Code::Unavailable => Some("try again, or run `windrose doctor`"),
        Code::ResourceExhausted => Some("wait a moment and try again, or send less"),
        Code::Unimplemented => Some("the hub may be older than this client; see `windrose version`"),
        _ => None,
    };
    anyhow!(ErrorWithHint { message: format!("{message} ({:?})", status.code()), hint })
}

/// What to do about an error, if its own message does not say.
pub(crate) fn hint_of(error: &anyhow::Error) -> Option<&'static str> {
    error.downcast_ref::<ErrorWithHint>()?.hint
}

/// Puts `prefix` before the error's message, to form one sentence, and keeps the hint.
pub(crate) fn with_prefix(prefix: &str, error: &anyhow::Error) -> anyhow::Error {
    anyhow!(ErrorWithHint { message: format!("{prefix} {error:#}"), hint: hint_of(error) })
}

/// An error, and a suggestion that is printed after it as `hint:`.
#[derive(Debug)]
struct ErrorWithHint {
    message: String,
    hint: Option<&'static str>,
}

impl fmt::Display for ErrorWithHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl Error for ErrorWithHint {}
