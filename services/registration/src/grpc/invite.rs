//! Invitations: a short-lived token of the bootstrap account, with the hub's address and authority.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use k8s_openapi::api::authentication::v1::TokenRequest;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::PostParams;
use kube::{Api, Config};
use serde_json::json;
use tonic::Status;
use windrose_certs::{Invitation, to_pem};
use windrose_install::BOOTSTRAP_ACCOUNT;
use windrose_proto::v1::{CreateInvitationRequest, CreateInvitationResponse};
use windrose_serve::{Caller, convert, errors};

use crate::Options;

const DEFAULT_SECONDS: i64 = 60 * 60;
/// Kubernetes issues no token for less than ten minutes.
const SECONDS: RangeInclusive<i64> = 10 * 60..=7 * 24 * 60 * 60;

pub(crate) struct Inviter {
    /// The hub's own.
    pub(super) namespace: String,
    server: String,
    /// Read for each invitation, as it may have been replaced.
    ca_file: Option<PathBuf>,
    own_ca: String,
}

impl Inviter {
    pub(crate) fn new(own: &Config, options: &Options) -> Self {
        Self {
            namespace: own.default_namespace.clone(),
            server: options
                .hub_url
                .clone()
                .unwrap_or_else(|| own.cluster_url.to_string().trim_end_matches('/').to_owned()),
            ca_file: options.hub_ca_file.clone(),
            own_ca: to_pem(own.root_cert.iter().flatten()),
        }
    }

    pub(super) async fn invite(
        &self,
        caller: &Caller,
        asked: CreateInvitationRequest,
    ) -> Result<CreateInvitationResponse, Status> {
        let seconds = asked.ttl.map_or(DEFAULT_SECONDS, |ttl| ttl.seconds);
        if !SECONDS.contains(&seconds) {
            return Err(errors::invalid("ttl", "must be from 10 minutes to 7 days"));
        }
        let server = if asked.server.is_empty() { self.server.clone() } else { asked.server };
        if !server.starts_with("https://") {
            return Err(errors::invalid("server", format!("{server} must begin with https://")));
        }
        let accounts = Api::<ServiceAccount>::namespaced(caller.client().clone(), &self.namespace);
        let request = json!({"spec": {"expirationSeconds": seconds}});
        let issued: TokenRequest = accounts
            .create_subresource("token", BOOTSTRAP_ACCOUNT, &PostParams::default(), &request)
            .await
            .map_err(errors::from_kubernetes)?;
        let issued = issued.status.ok_or_else(|| Status::internal("the hub's API server sent no token"))?;
        Ok(CreateInvitationResponse {
            invitation: Invitation { server, ca: self.ca().await?, token: issued.token }.encode(),
            expire_time: Some(convert::time(issued.expiration_timestamp.0)),
        })
    }

    async fn ca(&self) -> Result<String, Status> {
        let ca = match &self.ca_file {
            Some(path) => tokio::fs::read_to_string(path).await.unwrap_or_default(),
            None => self.own_ca.clone(),
        };
        match ca.contains("BEGIN CERTIFICATE") && !ca.contains("PRIVATE KEY") {
            true => Ok(ca),
            false => Err(Status::failed_precondition(
                "the registration service has no authority to pin; \
                 its --hub-ca-file must hold certificates, and no key",
            )),
        }
    }
}
