//! `windrose describe`.

use anyhow::{Result, bail, ensure};
use windrose_api::work::TEAMS_NAMESPACE;
use windrose_proto::v1::{self, Condition, WorkStatus};

use crate::addon;
use crate::client::{GatewayClient, all_pages, rpc_error};
use crate::cluster::{ORPHAN_COLUMNS, orphan_row};
use crate::get::{Listed, ListedApp, age, labels};
use crate::kind::{Kind, ResourceArgs};
use crate::output::{self, Columns};
use crate::scope::ScopeOptions;

const PAGE_SIZE: i32 = 1000;

#[derive(Debug, clap::Args)]
pub(crate) struct Describe {
    #[command(flatten)]
    subjects: ResourceArgs,
    #[command(flatten)]
    scope: ScopeOptions,
}

impl Describe {
    pub(crate) async fn run(self) -> Result<()> {
        let kind = self.subjects.kind();
        let names = self.subjects.names()?;
        let namespace = &self.scope.namespace(kind)?;
        ensure!(!names.is_empty(), "name the {kind} to describe; `windrose get {kind}s` lists them");
        ensure!(!namespace.is_empty(), "name the {kind}'s cluster with --namespace");
        let client = &self.scope.connect().await?;
        for (index, name) in names.iter().enumerate() {
            output::text_block(if index == 0 { "" } else { "\n" })?;
            match kind {
                Kind::Cluster => print_cluster(client, print_summary(client, namespace, name).await?).await?,
                Kind::Placement => print_placement(&print_summary(client, namespace, name).await?)?,
                Kind::Work => print_work(&print_summary(client, namespace, name).await?)?,
                Kind::Rollout => {
                    let rollout: v1::Rollout = print_summary(client, namespace, name).await?;
                    print_executor(&rollout)?;
                    print_delivery(&rollout)?;
                    print_conditions(&rollout.conditions)?;
                    print_clusters(client, "Clusters", &rollout).await?;
                }
                Kind::App => {
                    let parts = print_summary::<ListedApp>(client, namespace, name).await?.parts;
                    parts.last().map_or(Ok(()), print_executor)?;
                    for part in parts {
                        print_clusters(client, &format!("Rollout {}", part.metadata().name), &part).await?;
                    }
                }
                Kind::Addon => addon::describe(client, name).await?,
                other => bail!("use kubectl to describe the kind {other}"),
            }
        }
        Ok(())
    }
}

/// Fetches a resource, and prints the fields that every kind has.
async fn print_summary<T: Listed>(client: &GatewayClient, namespace: &str, name: &str) -> Result<T> {
    let item = T::get(client, namespace.to_owned(), name.to_owned()).await.map_err(rpc_error)?;
    let metadata = item.metadata();
    let common = [
        ("NAME", metadata.name.clone()),
        (T::NAMESPACE, metadata.namespace.clone()),
        ("LABELS", labels(&metadata)),
        ("AGE", age(&metadata)),
    ];
    let fields = common.into_iter().chain(T::COLUMNS.iter().copied().zip(item.cells()));
    let rows = fields.chain([("DETAIL", item.detail())]).filter(|(_, value)| !value.is_empty());
    Columns::default()
        .print(rows.map(|(key, value)| vec![format!("{}{}:", &key[..1], key[1..].to_lowercase()), value]))?;
    Ok(item)
}

async fn print_cluster(client: &GatewayClient, cluster: v1::Cluster) -> Result<()> {
    let taints =
        cluster.taints.iter().map(|taint| vec![taint.key.clone(), taint.value.clone(), taint.effect.clone()]);
    print_section("Taints", &["KEY", "VALUE", "EFFECT"], taints)?;
    print_conditions(&cluster.conditions)?;
    print_section("Orphans", ORPHAN_COLUMNS, cluster.orphans.iter().map(orphan_row))?;
    let works = all_pages(async |page_token| {
        let cluster = cluster.metadata().name;
        let request =
            v1::GetClusterStatusRequest { cluster, page_size: PAGE_SIZE, page_token, ..Default::default() };
        let page = client.status().get_cluster_status(request).await?.into_inner();
        Ok((page.works, page.next_page_token))
    });
    let rows = works.await.map_err(rpc_error)?.into_iter().map(|status| row(&status.work, &status));
    print_section("Works", &["NAME", "STATE", "CAUSE"], rows)
}

fn print_placement(placement: &v1::Placement) -> Result<()> {
    print_conditions(&placement.conditions)?;
    let groups = placement.groups.iter();
    let rows = groups
        .map(|group| vec![group.index.to_string(), group.name.clone(), group.cluster_count.to_string()]);
    print_section("Groups", &["INDEX", "NAME", "CLUSTERS"], rows)
}

fn print_work(work: &v1::Work) -> Result<()> {
    print_conditions(&work.conditions)?;
    let rows = work.manifests.iter().flat_map(|manifest| {
        let object = manifest.object.as_ref().map(output::object).unwrap_or_default();
        let conditions = manifest.conditions.iter();
        conditions.map(move |condition| {
            vec![
                object.clone(),
                condition.r#type.clone(),
                format!("{:?}", condition.status()),
                condition.message.clone(),
            ]
        })
    });
    print_section("Objects", &["OBJECT", "CONDITION", "STATUS", "MESSAGE"], rows)
}

fn print_executor(rollout: &v1::Rollout) -> Result<()> {
    let runs_as = match rollout.executor.split_once('/') {
        None => "administrator".to_owned(),
        Some((TEAMS_NAMESPACE, team)) => format!("the team {team}"),
        Some(_) => format!("the service account {}", rollout.executor),
    };
    output::line(format!("Runs as:       {runs_as}"))
}

fn print_delivery(rollout: &v1::Rollout) -> Result<()> {
    let document: serde_json::Value = serde_json::from_str(&rollout.document)?;
    document["status"]["delivery"]
        .as_str()
        .map_or(Ok(()), |mode| output::line(format!("Delivery:      {mode}")))
}

async fn print_clusters(client: &GatewayClient, title: &str, rollout: &v1::Rollout) -> Result<()> {
    let clusters = all_pages(async |page_token| {
        let v1::Metadata { namespace, name, .. } = rollout.metadata();
        let request = v1::GetRolloutStatusRequest {
            namespace,
            name,
            page_size: PAGE_SIZE,
            page_token,
            ..Default::default()
        };
        let page = client.status().get_rollout_status(request).await?.into_inner();
        Ok((page.clusters, page.next_page_token))
    });
    let rows = clusters.await.map_err(rpc_error)?.into_iter().map(|status| row(&status.cluster, &status));
    print_section(title, &["CLUSTER", "STATE", "CAUSE"], rows)
}

fn row(name: &str, work: &WorkStatus) -> Vec<String> {
    vec![name.to_owned(), format!("{:?}", work.state()), output::cause(work.cause.as_ref())]
}

pub(crate) fn print_conditions(conditions: &[Condition]) -> Result<()> {
    let row = |condition: &Condition| {
        vec![
            condition.r#type.clone(),
            format!("{:?}", condition.status()),
            condition.reason.clone(),
            condition.message.clone(),
        ]
    };
    print_section("Conditions", &["TYPE", "STATUS", "REASON", "MESSAGE"], conditions.iter().map(row))
}

/// Prints an indented table under a title, unless it has no rows.
pub(crate) fn print_section(
    title: &str,
    header: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> Result<()> {
    let mut rows: Vec<Vec<_>> =
        std::iter::once(header.iter().map(|&column| column.to_owned()).collect()).chain(rows).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    rows.iter_mut().filter_map(|row| row.first_mut()).for_each(|cell| cell.insert_str(0, "  "));
    output::line("")?;
    output::line(format!("{title}:"))?;
    Columns::default().print(rows)
}
