//! `windrose render` and `windrose diff`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use serde_json::Value;
use windrose_api::cluster::PLACEMENT_MISCONFIGURED;
use windrose_api::message::truncated_list;
use windrose_proto::v1::diff_rollout_request::Rollout;
use windrose_proto::v1::explain_placement_request::Placement;
use windrose_proto::v1::{
    AssumedCluster, AssumedPlacement, ClusterDiff, ClusterOutcome, ConditionStatus, DiffAction,
    DiffRolloutRequest, DiffRolloutResponse, ExplainPlacementRequest, FieldDiff, ListRolloutsRequest,
    RenderRolloutRequest,
};

use super::RolloutArgs;
use crate::client::{GatewayClient, all_pages, rpc_error};
use crate::files::FileResource;
use crate::kind::Kind;
use crate::output;
use crate::scope::ScopeOptions;

const NAMED_CLUSTERS: usize = 10;
const SHOWN_WAVES: usize = 20;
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
                    let selection = selection_of(&client, resource).await;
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
        if rollouts.is_empty() {
            return output::line("no rollout is concerned");
        }
        for ((namespace, name), rollout) in rollouts {
            let placements = assumed.get(namespace).cloned().unwrap_or_default();
            let request =
                DiffRolloutRequest { namespace: namespace.clone(), rollout: Some(rollout), placements };
            let title = format!("rollout {namespace}/{name}");
            let response =
                client.rollouts().diff_rollout(request).await.map_err(rpc_error).context(title.clone())?;
            lines(&title, &response.into_inner(), self.all).iter().try_for_each(output::line)?;
        }
        Ok(())
    }
}

/// What the placement would select if it were applied.
async fn selection_of(client: &GatewayClient, placement: &FileResource) -> Result<AssumedPlacement> {
    let mut clusters = Vec::new();
    let mut page_token = String::new();
    loop {
        let request = ExplainPlacementRequest {
            namespace: placement.namespace.clone(),
            placement: Some(Placement::Document(placement.value.to_string())),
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
            return Ok(AssumedPlacement { name: placement.name.clone(), clusters });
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

fn lines(title: &str, response: &DiffRolloutResponse, shows_all: bool) -> Vec<String> {
    let [most_clusters, most_waves] = if shows_all { [usize::MAX; 2] } else { [NAMED_CLUSTERS, SHOWN_WAVES] };
    let named = |clusters: &[String]| truncated_list(clusters, most_clusters, clusters.len());
    let unchanged = output::counted(response.unchanged_cluster_count, "cluster");
    let mut lines = vec![format!("{title}, revision {}: {unchanged} unchanged", response.revision)];
    for diff in &response.diffs {
        let verb = match diff.action() {
            DiffAction::Add => "gain it",
            DiffAction::Remove => "lose it",
            DiffAction::Fail => "fail",
            DiffAction::Change | DiffAction::Unspecified => "change",
        };
        let count = output::counted(diff.clusters.len(), "cluster");
        lines.extend([String::new(), format!("{count} would {verb}: {}", named(&diff.clusters))]);
        lines.extend(details(diff));
    }
    if response.omitted_cluster_count > 0 {
        let count = output::counted(response.omitted_cluster_count, "more cluster");
        lines.extend([String::new(), format!("{count} would change in other ways; see `windrose render`")]);
    }
    lines.extend((!response.waves.is_empty() || !response.notes.is_empty()).then(String::new));
    for wave in response.waves.iter().take(most_waves) {
        let gates = wave.gates.iter().map(|gate| format!(", after gate {gate}")).collect::<String>();
        lines.push(format!("wave {} of {}{gates}: {}", wave.number, wave.placement, named(&wave.clusters)));
    }
    if response.waves.len() > most_waves {
        lines.push(format!("and {}", output::counted(response.waves.len() - most_waves, "more wave")));
    }
    lines.extend(response.notes.iter().map(|note| format!("note: {note}")));
    lines
}

fn details(diff: &ClusterDiff) -> Vec<String> {
    let mut lines = Vec::from_iter((!diff.failure.is_empty()).then(|| format!("  ! {}", diff.failure)));
    for object in &diff.objects {
        let sign = match object.action() {
            DiffAction::Add => '+',
            DiffAction::Remove => '-',
            _ => '~',
        };
        let name = object.object.as_ref().map_or("the work's settings".to_owned(), output::object);
        lines.push(format!("  {sign} {name}"));
        for FieldDiff { path, before, after } in &object.fields {
            let [before, after] = [before, after].map(|value| value.as_deref().unwrap_or("(none)"));
            lines.push(format!("      {path}: {before} -> {after}"));
        }
    }
    lines
}
