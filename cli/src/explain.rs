//! `windrose explain`.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use windrose_api::cluster::{PLACEMENT_MISCONFIGURED, PLACEMENT_SATISFIED};
use windrose_proto::v1::explain_placement_request::Placement as RequestedPlacement;
use windrose_proto::v1::{
    ClusterExplanation, ClusterOutcome, ConditionStatus, ExplainPlacementRequest, ExplainPlacementResponse,
    Prioritizer,
};

use crate::client::{GatewayClient, rpc_error};
use crate::kind::Kind;
use crate::scope::ScopeOptions;
use crate::{files, output};

const PAGE_SIZE: i32 = 1000;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Say for each cluster why a placement selects it or not. Exits with 1 if it is misconfigured
    Placement(ExplainPlacement),
}

#[derive(Debug, clap::Args)]
pub(crate) struct ExplainPlacement {
    /// A saved placement or, with --filename, one of several in the file
    #[arg(required_unless_present = "file")]
    name: Option<String>,
    /// Explain a placement as it would be if this file were applied; - is standard input
    #[arg(short, long = "filename", value_name = "FILE")]
    file: Option<PathBuf>,
    /// Show this cluster only
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    #[command(flatten)]
    scope: ScopeOptions,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        let Self::Placement(args) = self;
        let request = args.request()?;
        let response = read_all_pages(&args.scope.connect().await?, request).await?;
        let condition = |name| response.conditions.iter().find(|condition| condition.r#type == name);
        if let Some(misconfigured) =
            condition(PLACEMENT_MISCONFIGURED).filter(|condition| condition.status() == ConditionStatus::True)
        {
            bail!("the placement is misconfigured, and keeps its last decisions: {}", misconfigured.message);
        }
        if let Some(cluster) = &args.cluster {
            ensure!(!response.clusters.is_empty(), "there is no cluster {cluster} that you may see");
        }
        let reason = condition(PLACEMENT_SATISFIED).map_or("", |condition| &condition.reason);
        let cluster_sets = if response.cluster_sets.is_empty() {
            "none".to_owned()
        } else {
            response.cluster_sets.join(", ")
        };
        output::line(format!("Sets:     {cluster_sets}"))?;
        output::line(format!("Selected: {} ({reason})", response.selected_cluster_count))?;
        if response.cluster_sets.is_empty() {
            output::note(
                "hint: a ManagedClusterSetBinding in the placement's namespace lets it use a cluster set",
            );
        }
        if !response.not_scheduled_reason.is_empty() {
            output::note(format!(
                "Windrose does not schedule this placement: {}",
                response.not_scheduled_reason
            ));
        }
        output::line("")?;
        let rows = response.clusters.iter().map(|cluster| row(cluster, &response.prioritizers));
        output::table(&["CLUSTER", "SELECTED", "GROUP", "SCORE", "REASON"], rows)
    }
}

impl ExplainPlacement {
    fn request(&self) -> Result<ExplainPlacementRequest> {
        let (namespace, placement) = match &self.file {
            Some(file) => {
                let mut found = self.scope.read(std::slice::from_ref(file), false)?;
                found.retain(|resource| {
                    resource.kind == Kind::Placement
                        && self.name.as_ref().is_none_or(|name| *name == resource.name)
                });
                let source = files::display_name(file);
                match (found.as_slice(), &self.name) {
                    ([only], _) => {
                        (only.namespace.clone(), RequestedPlacement::Document(only.value.to_string()))
                    }
                    ([], None) => bail!("{source} holds no Placement"),
                    ([], Some(name)) => bail!("{source} holds no Placement named {name}"),
                    (_, None) => bail!("{source} holds {} placements; name the one to explain", found.len()),
                    (_, Some(name)) => bail!("{source} holds a Placement named {name} in several namespaces"),
                }
            }
            None => (
                self.scope.namespace(Kind::Placement)?,
                RequestedPlacement::Name(self.name.clone().unwrap_or_default()),
            ),
        };
        Ok(ExplainPlacementRequest {
            namespace,
            placement: Some(placement),
            cluster: self.cluster.clone().unwrap_or_default(),
            page_size: PAGE_SIZE,
            page_token: String::new(),
        })
    }
}

/// The last page of the response, with the clusters of all pages.
async fn read_all_pages(
    client: &GatewayClient,
    mut request: ExplainPlacementRequest,
) -> Result<ExplainPlacementResponse> {
    let mut clusters = Vec::new();
    loop {
        let mut page =
            client.placements().explain_placement(request.clone()).await.map_err(rpc_error)?.into_inner();
        clusters.append(&mut page.clusters);
        if page.next_page_token.is_empty() {
            return Ok(ExplainPlacementResponse { clusters, ..page });
        }
        request.page_token = page.next_page_token;
    }
}

fn row(cluster: &ClusterExplanation, prioritizers: &[Prioritizer]) -> Vec<String> {
    let is_selected = cluster.outcome() == ClusterOutcome::Selected;
    let selected = match (is_selected, cluster.in_decisions) {
        (true, true) => "yes",
        (true, false) => "yes (joins)",
        (false, true) => "no (leaves)",
        (false, false) => "no",
    };
    let group =
        if is_selected { format!("{} {}", cluster.group_index, cluster.group_name) } else { "-".to_owned() };
    let term = |(Prioritizer { name, weight }, score): (&Prioritizer, &i32)| match weight {
        1 => format!("{name} {score}"),
        _ => format!("{name} {score} x {weight}"),
    };
    let terms: Vec<_> = prioritizers.iter().zip(&cluster.scores).map(term).collect();
    let score = if terms.is_empty() {
        "-".to_owned()
    } else {
        format!("{} ({})", cluster.total_score, terms.join(", "))
    };
    vec![
        cluster.cluster.clone(),
        selected.to_owned(),
        group.trim_end().to_owned(),
        score,
        cluster.reason.clone(),
    ]
}
