//! `windrose addon`.

mod control;
mod status;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::Value;
use windrose_proto::v1;
use windrose_proto::v1::addon_target::{Clusters, Where};

use self::control::ChangeOptions;
pub(crate) use self::status::describe;
use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::overview::{addon_state, list_addons};
use crate::{files, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Install an add-on on some clusters, or wherever a placement selects
    Enable(ToggleOptions),
    /// Remove an add-on from some clusters, or from those of a placement
    Disable(ToggleOptions),
    /// Give no further cluster new configs, and remove the add-on from no deselected cluster
    Pause(ChangeOptions),
    /// End a pause
    Resume(ChangeOptions),
    /// Approve a rollout gate for one revision of a placement's configs
    Approve {
        /// Without it: the one gate that awaits approval
        #[arg(long)]
        gate: Option<String>,
        /// The revision that you have reviewed, as `describe addon` shows it. Without it: the one at the gate
        #[arg(long, value_name = "HASH")]
        revision: Option<String>,
        #[command(flatten)]
        change: ChangeOptions,
    },
    /// List the add-ons
    List(ConnectionOptions),
    /// Say how an add-on stands on each cluster
    Status {
        name: String,
        #[command(flatten)]
        connection: ConnectionOptions,
    },
    /// Print the works that one cluster gets from an add-on, and that of its pre-delete hook
    Render {
        name: String,
        #[arg(long)]
        cluster: String,
        #[command(flatten)]
        connection: ConnectionOptions,
    },
    /// Check the add-ons in files, and render each from the configs beside it. Needs no hub
    Lint {
        /// A YAML or JSON file, or - for standard input. May be given several times
        #[arg(short, long = "filename", value_name = "FILE", required = true)]
        files: Vec<PathBuf>,
    },
}

/// The arguments of `addon enable` and `addon disable`.
#[derive(Debug, clap::Args)]
pub(crate) struct ToggleOptions {
    name: String,
    /// Clusters by name, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',', required_unless_present = "placement")]
    clusters: Vec<String>,
    /// A placement. Without a namespace, one in the context's
    #[arg(long, value_name = "[NS/]NAME", conflicts_with = "clusters")]
    placement: Option<String>,
    /// Say what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionOptions,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Enable(options) => options.enable().await,
            Self::Disable(options) => options.disable().await,
            Self::Pause(change) => change.pause().await,
            Self::Resume(change) => change.resume().await,
            Self::Approve { gate, revision, change } => change.approve(gate, revision).await,
            Self::List(connection) => list(&connection.connect().await?).await,
            Self::Status { name, connection } => status::status(&connection.connect().await?, &name).await,
            Self::Render { name, cluster, connection } => {
                let mut addons = connection.connect().await?.addons();
                let response = addons
                    .render_addon(v1::RenderAddonRequest { name, cluster })
                    .await
                    .map_err(rpc_error)?
                    .into_inner();
                let works =
                    response.works.iter().chain([&response.pre_delete_work]).filter(|work| !work.is_empty());
                output::yaml(
                    &works.map(|work| serde_json::from_str(work)).collect::<Result<Vec<Value>, _>>()?,
                )
            }
            Self::Lint { files } => lint(&files),
        }
    }
}

impl ToggleOptions {
    async fn enable(self) -> Result<()> {
        let request = v1::EnableAddonRequest {
            name: self.name.clone(),
            target: Some(self.target()?),
            validate_only: self.dry_run,
        };
        let mut addons = self.connection.connect().await?.addons();
        let response = addons.enable_addon(request).await.map_err(rpc_error)?.into_inner();
        self.note_pause(response.paused);
        output::line(match (response.changed, self.dry_run) {
            (false, _) => format!("addon {} is enabled there already", self.name),
            (true, true) => format!("addon {} enabled (dry run)", self.name),
            (true, false) => format!("addon {} enabled, trace {}", self.name, response.trace_id),
        })
    }

    async fn disable(self) -> Result<()> {
        let request = v1::DisableAddonRequest {
            name: self.name.clone(),
            target: Some(self.target()?),
            validate_only: self.dry_run,
        };
        let mut addons = self.connection.connect().await?.addons();
        let response = addons.disable_addon(request).await.map_err(rpc_error)?.into_inner();
        ensure!(response.changed, "addon {} is not enabled there", self.name);
        if self.placement.is_some() {
            output::note("The add-on's configs, strategy and gates for that placement go with it.");
        }
        self.note_pause(response.paused);
        output::line(format!("addon {} disabled{}", self.name, if self.dry_run { " (dry run)" } else { "" }))
    }

    fn note_pause(&self, is_paused: bool) {
        if is_paused {
            output::note(format!(
                "The add-on is paused, so no cluster changes until `windrose addon resume {}`.",
                self.name
            ));
        }
    }

    fn target(&self) -> Result<v1::AddonTarget> {
        let default_namespace = self.connection.namespace()?;
        let default_namespace = default_namespace.as_deref().unwrap_or("default");
        let placement = self
            .placement
            .as_deref()
            .map(|reference| reference.split_once('/').unwrap_or((default_namespace, reference)));
        let place = match placement {
            Some((namespace, name)) => {
                Where::Placement(v1::ResourceName { namespace: namespace.into(), name: name.into() })
            }
            None => Where::Clusters(Clusters { names: self.clusters.clone() }),
        };
        Ok(v1::AddonTarget { r#where: Some(place) })
    }
}

async fn list(client: &GatewayClient) -> Result<()> {
    let addons = list_addons(client).await.map_err(rpc_error)?;
    if addons.is_empty() {
        output::note("No add-ons found.");
        return Ok(());
    }
    let rows = addons.into_iter().map(|addon| {
        let counts = [addon.cluster_count, addon.available_count, addon.completed_count, addon.failed_count];
        let state = addon_state(&addon);
        [addon.name]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain([state, addon.depends_on.join(",")])
            .collect()
    });
    output::table(&["NAME", "CLUSTERS", "AVAILABLE", "COMPLETED", "FAILED", "STATE", "DEPENDS ON"], rows)
}

fn lint(paths: &[PathBuf]) -> Result<()> {
    let (origins, resources): (Vec<_>, Vec<_>) = files::read_any(paths)?.into_iter().unzip();
    let addons = resources.iter().filter(|resource| resource["kind"] == "ClusterManagementAddOn").count();
    let findings = windrose_addon::lint(&resources);
    for finding in &findings {
        output::note(format!(
            "{}: {}",
            origins.get(finding.resource).map_or("", String::as_str),
            finding.problem
        ));
    }
    ensure!(findings.is_empty(), "problems found: {}", findings.len());
    ensure!(addons > 0, "the files hold no ClusterManagementAddOn, so nothing could be rendered");
    output::line(format!("add-ons checked: {addons}; no problem found"))
}
