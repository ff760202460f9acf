//! `windrose cluster token`.

use std::time::Duration;

use anyhow::{Result, anyhow};
use windrose_proto::v1;

use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::output;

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
    /// List the tokens that still work, and make none
    #[arg(long, conflicts_with_all = ["name", "ttl", "hub_url", "revoke"])]
    list: bool,
    /// Make the token with this id invalid. A cluster that has joined with it stays
    #[arg(long, value_name = "ID", conflicts_with_all = ["name", "ttl", "hub_url"])]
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
        let request = v1::CreateInvitationRequest { ttl, server: self.hub_url, cluster };
        let response = client.clusters().create_invitation(request).await.map_err(rpc_error)?;
        let v1::CreateInvitationResponse { invitation, expire_time, id } = response.into_inner();
        let until = expire_time.unwrap_or_default();
        output::note(format!(
            "Run this before {until}, with kubectl set to the cluster. Then accept it here. The token's id is {id}."
        ));
        let name = self.name.map(|name| format!(" --cluster-name {name}")).unwrap_or_default();
        output::line(format!("windrose join{name} {invitation}"))
    }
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
