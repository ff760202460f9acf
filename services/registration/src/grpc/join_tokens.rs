//! The RPCs for join tokens, which the API calls invitations. A join token is a short-lived token of the bootstrap
//! account, with the hub's URL and CA.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Client, Config};
use tonic::Status;
use windrose_api::cluster::{BOOTSTRAP_ACCOUNT, check_cluster_name};
use windrose_certs::{JoinToken, to_pem};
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
    server: String,
    /// Read again for each join token, since the CA may have been rotated.
    ca_file: Option<PathBuf>,
    own_ca: String,
}

impl JoinTokenHandler {
    pub(crate) fn new(client: &Client, own_config: &Config, options: &Options) -> Self {
        Self {
            namespace: own_config.default_namespace.clone(),
            tokens: JoinTokenStore::new(client, &own_config.default_namespace),
            server: options
                .hub_url
                .clone()
                .unwrap_or_else(|| own_config.cluster_url.to_string().trim_end_matches('/').to_owned()),
            ca_file: options.hub_ca_file.clone(),
            own_ca: to_pem(own_config.root_cert.iter().flatten()),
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
        let server = if request.server.is_empty() { self.server.clone() } else { request.server };
        if !server.starts_with("https://") {
            return Err(errors::invalid("server", format!("{server} must begin with https://")));
        }
        if !request.cluster.is_empty() {
            check_cluster_name(&request.cluster).map_err(|why| errors::invalid("cluster", why))?;
        }
        self.authorize(caller).await?;
        let ca = self.ca().await?;
        let (info, token) = self.tokens.issue(request.cluster, seconds).await.map_err(unavailable)?;
        Ok(CreateInvitationResponse {
            invitation: JoinToken { server, ca, token }.encode(),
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
        let ca = match &self.ca_file {
            Some(path) => tokio::fs::read_to_string(path).await.map_err(|error| {
                Status::failed_precondition(format!(
                    "the registration service cannot read its --hub-ca-file: {error}"
                ))
            })?,
            None => self.own_ca.clone(),
        };
        match ca.contains("BEGIN CERTIFICATE") && !ca.contains("PRIVATE KEY") {
            true => Ok(ca),
            false => Err(Status::failed_precondition(
                "the registration service has no CA to put in a join token; \
                 its --hub-ca-file must hold certificates, and no key",
            )),
        }
    }
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}
