//! `windrose addon pause`, `resume` and `approve`.

use anyhow::{Result, bail};
use windrose_proto::v1;

use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::output;

/// The arguments of a command that changes an add-on's rollout.
#[derive(Debug, clap::Args)]
pub(crate) struct ChangeOptions {
    name: String,
    /// Say what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl ChangeOptions {
    pub(super) async fn pause(self) -> Result<()> {
        let request = v1::PauseAddonRequest { name: self.name.clone(), validate_only: self.dry_run };
        self.connection.connect().await?.addons().pause_addon(request).await.map_err(rpc_error)?;
        self.report("is paused")
    }

    pub(super) async fn resume(self) -> Result<()> {
        let request = v1::ResumeAddonRequest { name: self.name.clone(), validate_only: self.dry_run };
        self.connection.connect().await?.addons().resume_addon(request).await.map_err(rpc_error)?;
        self.report("is not paused now")
    }

    pub(super) async fn approve(self, gate: Option<String>, revision: Option<String>) -> Result<()> {
        let client = self.connection.connect().await?;
        let (gate, revision) = match revision {
            Some(revision) => (gate.unwrap_or_default(), revision),
            None => self.awaited_gate(&client, gate.as_deref()).await?,
        };
        let request = v1::ApproveAddonRequest {
            name: self.name.clone(),
            revision: revision.clone(),
            gate,
            validate_only: self.dry_run,
        };
        let v1::ApproveAddonResponse { gate, approved_by } =
            client.addons().approve_addon(request).await.map_err(rpc_error)?.into_inner();
        self.report(&format!("has gate {gate} approved by {approved_by} for revision {revision}"))
    }

    /// The `named` gate or the only one that awaits approval, with the revision that waits at it.
    async fn awaited_gate(&self, client: &GatewayClient, named: Option<&str>) -> Result<(String, String)> {
        let request =
            v1::GetAddonStatusRequest { name: self.name.clone(), page_size: 1, ..Default::default() };
        let response = client.addons().get_addon_status(request).await.map_err(rpc_error)?.into_inner();
        let mut awaited = Vec::new();
        for v1::AddonPlacement { gates, revision, .. } in response.addon.unwrap_or_default().placements {
            let gates = gates
                .into_iter()
                .filter(|gate| gate.awaits_approval && named.is_none_or(|name| name == gate.name));
            awaited.extend(gates.map(|gate| (gate.name, revision.clone())));
        }
        match &awaited[..] {
            [only] => Ok(only.clone()),
            [] if named.is_some() => {
                bail!(
                    "no gate of that name awaits approval; see `windrose describe addon {}`, or give --revision to \
                     approve ahead",
                    self.name
                )
            }
            [] => bail!("no gate awaits approval in the add-on {}", self.name),
            several => {
                let names: Vec<_> = several.iter().map(|(gate, _)| gate.as_str()).collect();
                bail!("several gates await approval; name one of {} with --gate", names.join(", "))
            }
        }
    }

    fn report(&self, done: &str) -> Result<()> {
        output::line(format!("addon {} {done}{}", self.name, if self.dry_run { " (dry run)" } else { "" }))
    }
}
