//! `windrose render` and `windrose diff`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use windrose_api::cluster::PLACEMENT_MISCONFIGURED;
use windrose_proto::v1::diff_rollout_request::Rollout;
use windrose_proto::v1::explain_placement_request::Placement;
use windrose_proto::v1::{
    AssumedCluster, AssumedPlacement, ClusterOutcome, ConditionStatus, DiffRolloutRequest,
    ExplainPlacementRequest, ListRolloutsRequest, RenderRolloutRequest,
};

use super::RolloutArgs;
use crate::client::{GatewayClient, all_pages, rpc_error};
use crate::diff_output::{DiffOptions, DiffReport};
use crate::files::FileResource;
use crate::kind::Kind;
use crate::output;
use crate::scope::ScopeOptions;

const PAGE_SIZE: i32 = 1000;

#[derive(Debug, clap::Args)]
pub(crate) struct Render {
    /// A cluster in a cluster set that is bound to the rollout's namespace
    #[arg(long)]
    cluster: String,
    #[command(flatten)]
    target: RolloutArgs,
}

impl Render {
    pub(crate) async fn run(self) -> Result<()> {
        let cluster = self.cluster;
        let RolloutArgs { name, scope } = self.target;
        let namespace = scope.namespace(Kind::Rollout)?;
        let request = RenderRolloutRequest { namespace, name, cluster: cluster.clone() };
        let response = scope.connect().await?.rollouts().render_rollout(request).await;
        let response = response.map_err(rpc_error)?.into_inner();
        if !response.selected {
            output::note(format!("{cluster} is not selected; this is what it would get"));
        }
        let spec: Value =
            serde_json::from_str(&response.work_spec).context("parsing the rendered ManifestWork spec")?;
        let lists = [&spec["workload"]["manifests"], &spec["lifecycle"]["hooks"]];
        output::yaml(&lists.into_iter().filter_map(Value::as_array).flatten().cloned().collect::<Vec<_>>())
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct Diff {
    /// A YAML or JSON file with rollouts or placements, or - for standard input. May be given several times
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Name every cluster and every wave
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    printing: DiffOptions,
    #[command(flatten)]
    scope: ScopeOptions,
}

impl Diff {
    pub(crate) async fn run(self) -> Result<()> {
        let resources = self.scope.read(&self.files, false)?;
        let client = self.scope.connect().await?;
        let mut rollouts = BTreeMap::new();
        let mut assumed = BTreeMap::<_, Vec<_>>::new();
        for resource @ FileResource { namespace, name, value, .. } in &resources {
            match resource.kind {
                Kind::Rollout => {
                    rollouts.insert((namespace, name.clone()), Rollout::Document(value.to_string()));
                }
                Kind::Placement => {
                    let selection = selection_of(&client, namespace, name, value.to_string()).await;
                    let selection = selection.with_context(|| format!("{}: {resource}", resource.origin))?;
                    assumed.entry(namespace).or_default().push(selection);
                    for user in users_of(&client, resource).await? {
                        rollouts.entry((namespace, user.clone())).or_insert(Rollout::Name(user));
                    }
                }
                _ => {
                    output::note(format!("{resource} is neither a rollout nor a placement, and is left out"));
                }
            }
        }
        if rollouts.is_empty() && self.printing.output.is_none() {
            return output::line("no rollout is concerned");
        }
        let mut reports = Vec::new();
        for ((namespace, name), rollout) in rollouts {
            let placements = assumed.get(namespace).cloned().unwrap_or_default();
            let request =
                DiffRolloutRequest { namespace: namespace.clone(), rollout: Some(rollout), placements };
            let title = format!("rollout {namespace}/{name}");
            let response =
                client.rollouts().diff_rollout(request).await.map_err(rpc_error).context(title.clone())?;
            reports.push(DiffReport::of_rollout(&title, &response.into_inner(), self.all));
        }
        self.printing.print(&reports)
    }
}

/// What the placement in `document` would select if it were applied.
pub(crate) async fn selection_of(
    client: &GatewayClient,
    namespace: &str,
    name: &str,
    document: String,
) -> Result<AssumedPlacement> {
    let mut clusters = Vec::new();
    let mut page_token = String::new();
    loop {
        let request = ExplainPlacementRequest {
            namespace: namespace.to_owned(),
            placement: Some(Placement::Document(document.clone())),
            page_size: PAGE_SIZE,
            page_token,
            ..ExplainPlacementRequest::default()
        };
        let page = client.placements().explain_placement(request).await.map_err(rpc_error)?.into_inner();
        let mut faults =
            page.conditions.iter().filter(|condition| condition.r#type == PLACEMENT_MISCONFIGURED);
        if let Some(fault) = faults.find(|condition| condition.status() == ConditionStatus::True) {
            bail!("the placement is misconfigured: {}", fault.message);
        }
        let is_ours = page.not_scheduled_reason.is_empty();
        let selected = page.clusters.into_iter();
        let selected = selected.filter(|cluster| {
            if is_ours { cluster.outcome() == ClusterOutcome::Selected } else { cluster.in_decisions }
        });
        clusters.extend(selected.map(|explained| AssumedCluster {
            cluster: explained.cluster,
            group_index: explained.group_index,
            group_name: explained.group_name,
        }));
        page_token = page.next_page_token;
        if page_token.is_empty() {
            return Ok(AssumedPlacement { name: name.to_owned(), clusters });
        }
    }
}

/// The saved rollouts that use the placement.
async fn users_of(client: &GatewayClient, placement: &FileResource) -> Result<Vec<String>> {
    let rollouts = all_pages(async |page_token| {
        let namespace = placement.namespace.clone();
        let request =
            ListRolloutsRequest { namespace, page_size: PAGE_SIZE, page_token, ..Default::default() };
        let page = client.rollouts().list_rollouts(request).await?.into_inner();
        Ok((page.rollouts, page.next_page_token))
    });
    let users = rollouts
        .await
        .map_err(rpc_error)?
        .into_iter()
        .filter(|rollout| rollout.placements.contains(&placement.name));
    Ok(users.filter_map(|rollout| Some(rollout.metadata?.name)).collect())
}
