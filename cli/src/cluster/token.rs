//! `windrose cluster token`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::TlsConnector;
use windrose_certs::JoinToken;
use windrose_dial::{Connector, Proxy, TrustStore, describe};
use windrose_proto::v1;

use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::install::hub_url;
use crate::{ca_file, output};

const IN_CLUSTER_URL: &str = "https://kubernetes.default.svc";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
pub(super) struct TokenCommand {
    /// The only name under which the token can join. Without one, it works for any, and the agent makes one up
    #[arg(value_parser = parse_cluster_name)]
    name: Option<String>,
    /// How long the command works, from 10m to 7d
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    ttl: Duration,
    /// The URL at which the cluster reaches the hub's API server, if not the one that the hub is configured with
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true, value_parser = hub_url::parse)]
    hub_url: String,
    /// Make the token for the hub's own cluster, whose agent reaches it by its Service
    #[arg(long, conflicts_with_all = ["hub_url", "list", "revoke"])]
    in_cluster: bool,
    /// The PEM certificates of the CAs of that URL, if not those that the hub is configured with
    #[arg(long, value_name = "FILE")]
    hub_ca: Option<PathBuf>,
    /// Have the cluster join through the hub's broker. It does so anyway if the hub offers no other way
    #[arg(long)]
    broker: bool,
    /// List the tokens that still work, and make none
    #[arg(long, conflicts_with_all = ["name", "ttl", "hub_url", "hub_ca", "broker", "revoke"])]
    list: bool,
    /// Make the token with this id invalid. A cluster that has joined with it stays
    #[arg(long, value_name = "ID", conflicts_with_all = ["name", "ttl", "hub_url", "hub_ca", "broker"])]
    revoke: Option<String>,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl TokenCommand {
    pub(super) async fn run(self) -> Result<()> {
        let client = self.connection.connect().await?;
        match self.revoke.clone() {
            Some(id) => {
                let request = v1::RevokeInvitationRequest { id: id.clone() };
                client.clusters().revoke_invitation(request).await.map_err(rpc_error)?;
                output::line(format!("join token {id} revoked"))
            }
            None if self.list => list(&client).await,
            None => self.create(&client).await,
        }
    }

    /// Only the command goes to standard output.
    async fn create(self, client: &GatewayClient) -> Result<()> {
        let ttl = Some(self.ttl.try_into().map_err(|_| anyhow!("--ttl must be from 10m to 7d"))?);
        let cluster = self.name.clone().unwrap_or_default();
        let given_ca = self.hub_ca.as_ref().map(|file| ca_file::read("--hub-ca", file)).transpose()?;
        let ca = given_ca.clone().unwrap_or_default();
        let server = if self.in_cluster { IN_CLUSTER_URL.to_owned() } else { self.hub_url };
        let request = v1::CreateInvitationRequest { ttl, server, cluster, ca, broker: self.broker };
        let response = client.clusters().create_invitation(request).await.map_err(rpc_error)?;
        let v1::CreateInvitationResponse { invitation, expire_time, id } = response.into_inner();
        let JoinToken { server, ca, broker, .. } = invitation.parse()?;
        let tried = if self.in_cluster { Ok(None) } else { certificate_error(&server, &ca).await };
        match tried {
            Ok(None) => {}
            Err(error) => output::note(format!(
                "From here, {server} cannot be reached, so check the address: {}",
                describe(&*error)
            )),
            Ok(Some(error)) if given_ca.is_some() => {
                output::note(format!("From here, {server} does not match --hub-ca: {error}"));
            }
            Ok(Some(error)) => {
                let request = v1::RevokeInvitationRequest { id };
                client.clusters().revoke_invitation(request).await.map_err(rpc_error)?;
                bail!(
                    "an agent would not trust {server}: {error}; give its CA with --hub-ca, or another address \
                     with --hub-url"
                );
            }
        }
        output::note(match broker {
            Some(broker) => {
                format!("The cluster must reach the broker at {}, and its add-ons {server}.", broker.address)
            }
            None => format!("The cluster must reach the hub at {server}."),
        });
        let until = expire_time.unwrap_or_default();
        output::note(format!(
            "Run this before {until}, with kubectl set to the cluster. Then accept it here. The token's id is {id}."
        ));
        let name = self.name.map(|name| format!(" --cluster-name {name}")).unwrap_or_default();
        output::line(format!("windrose join{name} {invitation}"))
    }
}

/// Why the server's certificate does not match the join token's CA. An error says why this machine cannot reach the
/// server, which the cluster may reach all the same.
async fn certificate_error(server: &str, ca: &str) -> Result<Option<String>> {
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(ca.as_bytes()).flatten().collect();
    let server: Uri = server.parse()?;
    let name = ServerName::try_from(server.host().unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
    let connector = Connector::new(Proxy::from_env(&server)?, &trusted)?;
    let tls = TrustStore::new(trusted)?.client_config()?.with_no_client_auth();
    let handshake = async {
        let stream = TokioIo::new(connector.connect(server).await?);
        let Err(error) = TlsConnector::from(Arc::new(tls)).connect(name, stream).await else {
            return Ok(None);
        };
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => Ok(Some(error.to_string())),
            _ => Err(error.into()),
        }
    };
    let answer = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await;
    answer.ok().with_context(|| format!("no answer within {HANDSHAKE_TIMEOUT:?}"))?
}

async fn list(client: &GatewayClient) -> Result<()> {
    let response =
        client.clusters().list_invitations(v1::ListInvitationsRequest {}).await.map_err(rpc_error)?;
    let tokens = response.into_inner().invitations;
    if tokens.is_empty() {
        output::note("No join tokens found.");
        return Ok(());
    }
    let row = |token: v1::Invitation| {
        let cluster = if token.cluster.is_empty() { "(any)".to_owned() } else { token.cluster };
        vec![token.id, cluster, token.expire_time.unwrap_or_default().to_string()]
    };
    output::table(&["ID", "CLUSTER", "EXPIRES"], tokens.into_iter().map(row))
}

fn parse_cluster_name(text: &str) -> Result<String, &'static str> {
    windrose_api::cluster::check_cluster_name(text).map(|()| text.to_owned())
}
