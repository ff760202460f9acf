//! `windrose get`.

mod apps;
mod listed;
mod rollout_state;
mod watch;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use windrose_api::work::mask_for_export;
use windrose_proto::v1::{self, View};

pub(crate) use self::apps::ListedApp;
pub(crate) use self::listed::{ListQuery, Listed, age, labels};
pub(crate) use self::rollout_state::ListedState;
use crate::client::rpc_error;
use crate::kind::{Kind, ResourceArgs};
use crate::output::{self, Columns};
use crate::scope::ScopeOptions;

#[derive(Debug, clap::Args)]
pub(crate) struct Get {
    #[command(flatten)]
    subjects: ResourceArgs,
    /// List in every namespace
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Only those with these labels, such as team=shop
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    /// How to print them
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
    /// Leave out the table's first line
    #[arg(long)]
    no_headers: bool,
    /// Print the values of Secrets in YAML and JSON, and not masks
    #[arg(long)]
    show_secrets: bool,
    /// Go on, and print each change
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    scope: ScopeOptions,
    /// The namespace that is listed, or empty for all.
    #[arg(skip)]
    listed_namespace: String,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum OutputFormat {
    Table,
    /// The table, with further columns
    Wide,
    Yaml,
    Json,
    /// KIND/NAME, one a line
    Name,
}

impl Get {
    pub(crate) async fn run(mut self) -> Result<()> {
        if !self.all_namespaces && self.subjects.kind().has_namespace() {
            self.listed_namespace = self.scope.namespace(self.subjects.kind())?;
        }
        match self.subjects.kind() {
            Kind::Cluster => self.run_for::<v1::Cluster>().await,
            Kind::Placement => self.run_for::<v1::Placement>().await,
            Kind::Rollout => self.run_for::<v1::Rollout>().await,
            Kind::Work => self.run_for::<v1::Work>().await,
            Kind::App => self.run_for::<ListedApp>().await,
            Kind::Addon => bail!("use `windrose addon list` to list add-ons"),
            other => bail!("use kubectl to list the kind {other}"),
        }
    }

    async fn run_for<T: Listed>(&self) -> Result<()> {
        let kind = self.subjects.kind();
        let namespace = &*self.listed_namespace;
        let names = self.subjects.names()?;
        if !names.is_empty() {
            ensure!(self.selector.is_none(), "give names or --selector, but not both");
            ensure!(
                !namespace.is_empty() || kind == Kind::Cluster,
                "name the {kind}'s namespace with --namespace"
            );
        }
        let client = self.scope.connect().await?;
        let query = ListQuery {
            namespace: namespace.to_owned(),
            label_selector: self.selector.clone().unwrap_or_default(),
            view: if matches!(self.output, OutputFormat::Yaml | OutputFormat::Json) {
                View::Full
            } else {
                View::Basic
            }
            .into(),
        };
        if self.watch {
            return watch::run::<T>(self, &client, &query, &names).await;
        }
        let mut items =
            if names.is_empty() { T::list(&client, &query).await.map_err(rpc_error)? } else { Vec::new() };
        for name in &names {
            items.push(T::get(&client, namespace.to_owned(), name.clone()).await.map_err(rpc_error)?);
        }
        match self.output {
            OutputFormat::Json => match &self.documents(&items)?[..] {
                [only] if names.len() == 1 => output::json(only),
                all => output::json(&json!({"apiVersion": "v1", "kind": "List", "items": all})),
            },
            OutputFormat::Table | OutputFormat::Wide if items.is_empty() => {
                output::note(match namespace {
                    "" => format!("No {kind}s found."),
                    namespace => format!("No {kind}s found in {namespace}."),
                });
                Ok(())
            }
            _ => self.print(&items, &mut Columns::default(), true),
        }
    }

    fn documents<T: Listed>(&self, items: &[T]) -> Result<Vec<Value>> {
        let parsed = items.iter().flat_map(T::documents).map(serde_json::from_str);
        let mut documents = parsed.collect::<Result<Vec<Value>, _>>()?;
        if !self.show_secrets
            && documents.iter_mut().map(mask_for_export).filter(|&is_masked| is_masked).count() > 0
        {
            output::note("The values of Secrets are masked; --show-secrets prints them.");
        }
        Ok(documents)
    }

    /// Prints one batch of items. `is_first` is false for the later batches of a watch.
    fn print<T: Listed>(&self, items: &[T], columns: &mut Columns, is_first: bool) -> Result<()> {
        match self.output {
            OutputFormat::Json => self.documents(items)?.iter().try_for_each(output::json),
            OutputFormat::Yaml => {
                output::text_block(if is_first || items.is_empty() { "" } else { "---\n" })?;
                output::yaml(&self.documents(items)?)
            }
            OutputFormat::Name => items.iter().try_for_each(|item| {
                output::line(format!("{}/{}", self.subjects.kind(), item.metadata().name))
            }),
            OutputFormat::Table | OutputFormat::Wide => {
                let header = self.table_row(
                    [T::NAMESPACE, "NAME", "AGE", "LABELS"].map(String::from),
                    T::COLUMNS.iter().map(|&column| column.to_owned()).collect(),
                    "DETAIL".to_owned(),
                );
                let rows = items.iter().map(|item| {
                    let metadata = item.metadata();
                    let common = [
                        metadata.namespace.clone(),
                        metadata.name.clone(),
                        age(&metadata),
                        labels(&metadata),
                    ];
                    self.table_row(common, item.cells(), item.detail())
                });
                columns.print((is_first && !self.no_headers).then_some(header).into_iter().chain(rows))
            }
        }
    }

    /// Orders a row's cells. The namespace is left out when the user has named it.
    fn table_row(&self, common: [String; 4], cells: Vec<String>, detail: String) -> Vec<String> {
        let [namespace, name, age, labels] = common;
        let is_wide = self.output == OutputFormat::Wide;
        let has_namespace = self.listed_namespace.is_empty() && self.subjects.kind().has_namespace();
        let front = has_namespace.then_some(namespace).into_iter().chain([name]).chain(cells).chain([age]);
        // A cluster's detail is empty unless the cluster needs attention, so it is always shown.
        let has_detail = is_wide || self.subjects.kind() == Kind::Cluster;
        front.chain(is_wide.then_some(labels)).chain(has_detail.then_some(detail)).collect()
    }
}
