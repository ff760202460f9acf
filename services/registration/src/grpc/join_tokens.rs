//! The RPCs for join tokens, which the API calls invitations. A join token is a short-lived token of the bootstrap
//! account, with the hub's URL and CA, and perhaps its broker's.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use http::Uri;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Client, Config};
use tonic::Status;
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, check_cluster_name};
use windrose_certs::{BrokerEndpoint, JoinToken, ca_bundle, check_server_url, is_external_url, to_pem};
use windrose_controller::ErrorExt;
use windrose_grpc_server::{Caller, Permission, convert, errors};
use windrose_proto::v1::{self, CreateInvitationRequest, CreateInvitationResponse};

use crate::Options;
use crate::join_tokens::JoinTokenStore;

const DEFAULT_TTL_SECONDS: i64 = 60 * 60;
/// Kubernetes issues no token for less than ten minutes.
const TTL_SECONDS: RangeInclusive<i64> = 10 * 60..=7 * 24 * 60 * 60;

/// Authorizes and serves the RPCs that create, list and revoke join tokens.
pub(crate) struct JoinTokenHandler {
    /// The namespace that the hub's services run in.
    pub(super) namespace: String,
    tokens: JoinTokenStore,
    /// `None` if the service knows only an address that works inside the hub.
    server: Option<String>,
    /// The API server's host for pods.
    service_host: Option<String>,
    /// Read again for each join token, since the CA may have been rotated.
    ca_file: Option<PathBuf>,
    own_ca: String,
    /// The broker's address, and the file of its CAs.
    broker: Option<(String, PathBuf)>,
    prefers_broker: bool,
}

impl JoinTokenHandler {
    pub(crate) fn new(client: &Client, own_config: &Config, options: &Options) -> Self {
        let service_host = std::env::var("KUBERNETES_SERVICE_HOST").ok();
        Self {
            namespace: own_config.default_namespace.clone(),
            tokens: JoinTokenStore::new(client, &own_config.default_namespace),
            server: options.hub_url.clone().or_else(|| own_server(own_config, service_host.as_deref())),
            service_host,
            ca_file: options.hub_ca_file.clone(),
            own_ca: to_pem(own_config.root_cert.iter().flatten()),
            broker: options.broker_address.clone().zip(options.broker_ca_file.clone()),
            prefers_broker: options.enabled_registration_drivers.iter().all(|driver| driver == "grpc"),
        }
    }

    pub(super) async fn create(
        &self,
        caller: &Caller,
        request: CreateInvitationRequest,
    ) -> Result<CreateInvitationResponse, Status> {
        let seconds = request.ttl.map_or(DEFAULT_TTL_SECONDS, |ttl| ttl.seconds);
        if !TTL_SECONDS.contains(&seconds) {
            return Err(errors::invalid("ttl", "must be from 10 minutes to 7 days"));
        }
        let server = if request.server.is_empty() { self.server.clone() } else { Some(request.server) };
        if let Some(server) = &server {
            check_server_url(server).map_err(|why| errors::invalid("server", format!("{server} {why}")))?;
        }
        let given_ca = (!request.ca.is_empty()).then(|| ca_bundle(&request.ca)).transpose();
        let given_ca = given_ca.map_err(|why| errors::invalid("ca", why.to_string()))?;
        if !request.cluster.is_empty() {
            check_cluster_name(&request.cluster).map_err(|why| errors::invalid("cluster", why))?;
        }
        self.authorize(caller).await?;
        let server = server.ok_or_else(|| {
            Status::failed_precondition(
                "the hub knows only an address of its API server that no other cluster can reach; give the right \
                 one with --hub-url, to `windrose cluster token` or, for good, to `windrose install`",
            )
        })?;
        if is_cluster_ip(&server, self.service_host.as_deref()) {
            let why = "is the hub's cluster IP, which no other cluster can reach; for the hub itself, give --in-cluster";
            return Err(errors::invalid("server", format!("{server} {why}")));
        }
        let ca = match given_ca {
            Some(ca) => ca,
            None => self.ca().await?,
        };
        let broker = self.broker(request.broker).await?;
        let (info, token) = self.tokens.issue(request.cluster, seconds).await.map_err(unavailable)?;
        Ok(CreateInvitationResponse {
            invitation: JoinToken { server, ca, token, broker }.encode(),
            expire_time: Some(convert::time(info.expires)),
            id: info.id,
        })
    }

    pub(super) async fn list(&self, caller: &Caller) -> Result<Vec<v1::Invitation>, Status> {
        self.authorize(caller).await?;
        let tokens = self.tokens.prune_and_list().await.map_err(unavailable)?.into_iter();
        let messages = tokens.map(|info| v1::Invitation {
            id: info.id,
            cluster: info.cluster,
            expire_time: Some(convert::time(info.expires)),
        });
        Ok(messages.collect())
    }

    pub(super) async fn revoke(&self, caller: &Caller, id: &str) -> Result<(), Status> {
        errors::require("id", id)?;
        if self.list(caller).await?.iter().all(|token| token.id != id) {
            return Err(Status::not_found(format!(
                "there is no join token {id}, or it has expired; `windrose cluster token --list` shows the others"
            )));
        }
        self.tokens.revoke(id).await.map_err(unavailable)
    }

    /// The service stores tokens with its own permissions, so it requires a caller who could request a token directly.
    async fn authorize(&self, caller: &Caller) -> Result<(), Status> {
        let permission = Permission::to::<ServiceAccount>("create", &self.namespace);
        caller.require(&permission.subresource("token").named(BOOTSTRAP_ACCOUNT)).await
    }

    async fn ca(&self) -> Result<String, Status> {
        match &self.ca_file {
            Some(path) => read_ca("--hub-ca-file", path).await,
            None if self.own_ca.is_empty() => Err(Status::failed_precondition(
                "the registration service has no CA to put in a join token; give it one with --hub-ca",
            )),
            None => Ok(self.own_ca.clone()),
        }
    }

    async fn broker(&self, is_requested: bool) -> Result<Option<BrokerEndpoint>, Status> {
        match &self.broker {
            Some((address, ca_file)) if is_requested || self.prefers_broker => {
                let ca = read_ca("--broker-ca-file", ca_file).await?;
                Ok(Some(BrokerEndpoint { address: address.clone(), ca }))
            }
            None if is_requested => Err(Status::failed_precondition(
                "the hub has no broker with an address; run `windrose install --broker` on it",
            )),
            _ => Ok(None),
        }
    }
}

async fn read_ca(flag: &str, path: &Path) -> Result<String, Status> {
    let text = tokio::fs::read_to_string(path).await.map_err(anyhow::Error::from);
    text.and_then(|text| ca_bundle(&text)).map_err(|error| {
        Status::failed_precondition(format!("the registration service cannot use its {flag}: {error}"))
    })
}

/// Whether the URL has the IP address that the kubelet tells pods. On loopback that is no cluster IP.
fn is_cluster_ip(server: &str, service_host: Option<&str>) -> bool {
    let address = service_host.and_then(|host| host.parse::<IpAddr>().ok());
    let url = server.parse::<Uri>().unwrap_or_default();
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    address.is_some_and(|address| !address.is_loopback() && host.parse() == Ok(address))
}

/// The address at which the service itself reaches the hub, unless that works only in a pod. `service_host` is what
/// the kubelet tells a pod: a cluster IP or, on AKS, a public name.
fn own_server(config: &Config, service_host: Option<&str>) -> Option<String> {
    let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
    let is_usable =
        service_host.is_none() || (is_external_url(&server) && !is_cluster_ip(&server, service_host));
    is_usable.then_some(server)
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(error.one_line())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_offers_no_address_that_works_only_in_its_own_cluster() {
        for (server, service_host, is_offered) in [
            ("https://127.0.0.1:6443", None, true),
            ("https://192.0.2.1", Some("192.0.2.1"), false),
            ("https://[2001:db8::1]", Some("2001:db8::1"), false),
            ("https://apiserver.hosted.svc", Some("192.0.2.1"), false),
            ("https://hub.example", Some("192.0.2.1"), true),
            ("https://hub.example", Some("hub.example"), true),
        ] {
            let offered = own_server(&Config::new(server.parse().unwrap()), service_host);
            assert_eq!(offered.as_deref(), is_offered.then_some(server));
        }
    }
}
