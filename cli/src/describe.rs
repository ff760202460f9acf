//! `windrose describe`.

use anyhow::{Result, bail, ensure};
use windrose_api::work::TEAMS_NAMESPACE;
use windrose_proto::v1::{self, Condition, WorkStatus};

use crate::client::{Client, all_pages, refusal};
use crate::cluster::{ORPHAN_COLUMNS, orphan_row};
use crate::get::{App, Listed, age, labels};
use crate::kind::{Kind, Subjects};
use crate::output::{self, Columns};
use crate::scope::Scope;

const PAGE_SIZE: i32 = 1000;

#[derive(Debug, clap::Args)]
pub(crate) struct Describe {
    #[command(flatten)]
    subjects: Subjects,
    #[command(flatten)]
    scope: Scope,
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
                Kind::Cluster => cluster(client, summary(client, namespace, name).await?).await?,
                Kind::Placement => placement(&summary(client, namespace, name).await?)?,
                Kind::Work => work(&summary(client, namespace, name).await?)?,
                Kind::Rollout => {
                    let rollout: v1::Rollout = summary(client, namespace, name).await?;
                    executor(&rollout)?;
                    delivery(&rollout)?;
                    conditions(&rollout.conditions)?;
                    clusters(client, "Clusters", &rollout).await?;
                }
                Kind::App => {
                    let parts = summary::<App>(client, namespace, name).await?.parts;
                    parts.last().map_or(Ok(()), executor)?;
                    for part in parts {
                        clusters(client, &format!("Rollout {}", part.metadata().name), &part).await?;
                    }
                }
                other => bail!("use kubectl to describe the kind {other}"),
            }
        }
        Ok(())
    }
}

/// Fetches a resource, and prints the fields that every kind has.
async fn summary<T: Listed>(client: &Client, namespace: &str, name: &str) -> Result<T> {
    let item = T::get(client, namespace.to_owned(), name.to_owned()).await.map_err(refusal)?;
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

async fn cluster(client: &Client, cluster: v1::Cluster) -> Result<()> {
    let taints =
        cluster.taints.iter().map(|taint| vec![taint.key.clone(), taint.value.clone(), taint.effect.clone()]);
    section("Taints", &["KEY", "VALUE", "EFFECT"], taints)?;
    conditions(&cluster.conditions)?;
    section("Orphans", ORPHAN_COLUMNS, cluster.orphans.iter().map(orphan_row))?;
    let works = all_pages(async |page_token| {
        let cluster = cluster.metadata().name;
        let request =
            v1::GetClusterStatusRequest { cluster, page_size: PAGE_SIZE, page_token, ..Default::default() };
        let page = client.status().get_cluster_status(request).await?.into_inner();
        Ok((page.works, page.next_page_token))
    });
    let rows = works.await.map_err(refusal)?.into_iter().map(|status| row(&status.work, &status));
    section("Works", &["NAME", "STATE", "CAUSE"], rows)
}

fn placement(placement: &v1::Placement) -> Result<()> {
    conditions(&placement.conditions)?;
    let groups = placement.groups.iter();
    let rows = groups
        .map(|group| vec![group.index.to_string(), group.name.clone(), group.cluster_count.to_string()]);
    section("Groups", &["INDEX", "NAME", "CLUSTERS"], rows)
}

fn work(work: &v1::Work) -> Result<()> {
    conditions(&work.conditions)?;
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
    section("Objects", &["OBJECT", "CONDITION", "STATUS", "MESSAGE"], rows)
}

fn executor(rollout: &v1::Rollout) -> Result<()> {
    let runs_as = match rollout.executor.split_once('/') {
        None => "administrator".to_owned(),
        Some((TEAMS_NAMESPACE, team)) => format!("the team {team}"),
        Some(_) => format!("the service account {}", rollout.executor),
    };
    output::line(format!("Runs as:       {runs_as}"))
}

fn delivery(rollout: &v1::Rollout) -> Result<()> {
    let document: serde_json::Value = serde_json::from_str(&rollout.document)?;
    document["status"]["delivery"]
        .as_str()
        .map_or(Ok(()), |mode| output::line(format!("Delivery:      {mode}")))
}

async fn clusters(client: &Client, title: &str, rollout: &v1::Rollout) -> Result<()> {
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
    let rows = clusters.await.map_err(refusal)?.into_iter().map(|status| row(&status.cluster, &status));
    section(title, &["CLUSTER", "STATE", "CAUSE"], rows)
}

fn row(name: &str, work: &WorkStatus) -> Vec<String> {
    vec![name.to_owned(), format!("{:?}", work.state()), output::cause(work.cause.as_ref())]
}

fn conditions(conditions: &[Condition]) -> Result<()> {
    let row = |condition: &Condition| {
        vec![
            condition.r#type.clone(),
            format!("{:?}", condition.status()),
            condition.reason.clone(),
            condition.message.clone(),
        ]
    };
    section("Conditions", &["TYPE", "STATUS", "REASON", "MESSAGE"], conditions.iter().map(row))
}

/// Prints an indented table under a title, unless it has no rows.
pub(crate) fn section(title: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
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
