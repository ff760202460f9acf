//! `windrose cluster token`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::TlsConnector;
use windrose_certs::JoinToken;
use windrose_dial::{Connector, Proxy, TrustStore};
use windrose_proto::v1;

use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::{ca_file, output};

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
    #[arg(long, value_name = "URL", default_value = "", hide_default_value = true)]
    hub_url: String,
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
        let request =
            v1::CreateInvitationRequest { ttl, server: self.hub_url, cluster, ca, broker: self.broker };
        let response = client.clusters().create_invitation(request).await.map_err(rpc_error)?;
        let v1::CreateInvitationResponse { invitation, expire_time, id } = response.into_inner();
        let JoinToken { server, ca, broker, .. } = invitation.parse()?;
        match certificate_error(&server, &ca).await {
            None => {}
            Some(error) if given_ca.is_some() => {
                output::note(format!("From here, {server} does not match --hub-ca: {error}"));
            }
            Some(error) => {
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

/// Why the server's certificate does not match the join token's CA. A server that this machine cannot reach passes,
/// since the cluster may reach it all the same.
async fn certificate_error(server: &str, ca: &str) -> Option<String> {
    let trusted: Vec<_> = CertificateDer::pem_slice_iter(ca.as_bytes()).flatten().collect();
    let server: Uri = server.parse().ok()?;
    let name = ServerName::try_from(server.host()?.trim_matches(['[', ']']).to_owned()).ok()?;
    let connector = Connector::new(Proxy::from_env(&server).ok()?, &trusted).ok()?;
    let tls = TrustStore::new(trusted).ok()?.client_config().ok()?.with_no_client_auth();
    let handshake = async {
        let stream = TokioIo::new(connector.connect(server).await.ok()?);
        TlsConnector::from(Arc::new(tls)).connect(name, stream).await.err()
    };
    let error = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()??;
    matches!(error.get_ref()?.downcast_ref()?, rustls::Error::InvalidCertificate(_))
        .then(|| error.to_string())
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
