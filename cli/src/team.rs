//! `windrose team`: a team is a hub namespace, and its ManagedClusterSetBindings say what it may touch on the clusters.

mod kinds;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kube::api::PartialObjectMeta;
use kube::{Client, ResourceExt};
use serde_json::json;
use windrose_api::cluster::{ManagedCluster, ManagedClusterSet, ManagedClusterSetBinding};
use windrose_api::work::{Grant, GroupKind, is_system_namespace};
use windrose_controller::{
    Key, Objects, Preconditions, WriteOutcome, connect_with, load_config, simplify_api_error,
};
use windrose_rbac::roles::{TEAM_ACCOUNT, Team};

use crate::login::parse_namespace;
use crate::output;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Set a team up: its namespace on the hub, its cluster sets, what it may touch there, and an account
    Create(Create),
    /// Let a team touch further namespaces or kinds
    Grant(EditGrant),
    /// Take namespaces or kinds from a team. Its objects there keep running, and are no longer its own
    Revoke(EditGrant),
    /// List what each team may touch
    List(HubKubeconfig),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Create {
    /// The team. It may deploy to the namespace of this name on each of its clusters
    #[arg(value_parser = parse_namespace)]
    name: String,
    /// The cluster sets that it may deploy to. The set global has every cluster
    #[arg(long = "set", value_name = "SET", required = true, value_delimiter = ',')]
    cluster_sets: Vec<String>,
    #[command(flatten)]
    grant: GrantOptions,
    /// A group of users who may deploy, beside the team's service account
    #[arg(long = "group", value_name = "GROUP")]
    deployers: Vec<String>,
    /// A group of users who may also approve gates
    #[arg(long = "approver-group", value_name = "GROUP")]
    approvers: Vec<String>,
    /// Print the YAML, and create nothing. It needs no hub
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    hub: HubKubeconfig,
}

#[derive(Debug, clap::Args)]
pub(crate) struct EditGrant {
    /// The team
    #[arg(value_parser = parse_namespace)]
    name: String,
    /// On the clusters of these cluster sets [default: all of the team's]
    #[arg(long = "set", value_name = "SET", value_delimiter = ',')]
    cluster_sets: Vec<String>,
    #[command(flatten)]
    grant: GrantOptions,
    #[command(flatten)]
    hub: HubKubeconfig,
}

#[derive(Debug, clap::Args)]
struct GrantOptions {
    /// A further namespace on the clusters
    #[arg(long = "target-namespace", value_name = "NS", value_delimiter = ',', value_parser = parse_namespace)]
    namespaces: Vec<String>,
    /// A kind that has no namespace, or that the clusters' role admin lacks, like StorageClass.storage.k8s.io
    #[arg(long = "kind", value_name = "KIND.GROUP", value_delimiter = ',')]
    kinds: Vec<GroupKind>,
}

#[derive(Debug, clap::Args)]
pub(crate) struct HubKubeconfig {
    /// The hub's kubeconfig. Without it: kubectl's default
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

impl Command {
    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Create(create) => create.run().await,
            Self::Grant(edit) => edit.grant().await,
            Self::Revoke(edit) => edit.revoke().await,
            Self::List(hub) => {
                let all = bindings(&hub.connect().await?, "").await?;
                output::table(&["TEAM", "SET", "NAMESPACES", "KINDS"], all.iter().map(row))
            }
        }
    }
}

impl Create {
    /// Leaves existing objects as they are, so running the command again only adds.
    async fn run(self) -> Result<()> {
        let Self { name, cluster_sets, deployers, approvers, .. } = &self;
        ensure!(
            !is_system_namespace(name),
            "the namespace {name} is the system's; give the team another name"
        );
        let grant = self.grant.to_grant();
        let objects = Team { name, cluster_sets, grant: &grant, deployers, approvers }.objects();
        if self.dry_run {
            return output::yaml(&objects.iter().map(|object| &object.body).collect::<Vec<_>>());
        }
        let client = self.hub.connect().await?;
        let known = Objects::of::<ManagedClusterSet>(&client).list::<PartialObjectMeta>("", "").await;
        let known: Vec<_> = known
            .map_err(simplify_api_error)
            .context("listing the hub's cluster sets")?
            .iter()
            .map(ResourceExt::name_any)
            .collect();
        if let Some(unknown) = cluster_sets.iter().find(|cluster_set| !known.contains(cluster_set)) {
            bail!("there is no cluster set {unknown}; the hub has {}", known.join(", "));
        }
        let cluster = Objects::of::<ManagedCluster>(&client)
            .get::<PartialObjectMeta>(&Key::new("", name.as_str()))
            .await;
        ensure!(
            cluster.map_err(simplify_api_error).context("reading the hub's clusters")?.is_none(),
            "the namespace {name} holds the works of the cluster {name}; give the team another name"
        );
        kinds::check(&client, &grant.kinds).await?;
        for object in &objects {
            let created = Objects::of_resource(&client, object.resource.clone());
            let outcome = created.create(object.namespace(), &object.body).await.map_err(simplify_api_error);
            let outcome = outcome.with_context(|| format!("creating the {object}"))?;
            output::line(format!(
                "{object} {}",
                if outcome == WriteOutcome::Stale { "exists" } else { "created" }
            ))?;
        }
        for binding in
            bindings(&client, name).await?.iter().filter(|binding| cluster_sets.contains(&binding.name_any()))
        {
            update_grant(&client, binding, |stored| stored.add(&grant)).await?;
        }
        output::note(format!(
            "To act as the team: windrose login --server HOST:PORT -n {name} --service-account {name}/{TEAM_ACCOUNT}"
        ));
        Ok(())
    }
}

impl EditGrant {
    async fn grant(self) -> Result<()> {
        let (client, bindings, added) = self.load().await?;
        kinds::check(&client, &added.kinds).await?;
        for binding in &bindings {
            update_grant(&client, binding, |stored| stored.add(&added)).await?;
        }
        Ok(())
    }

    async fn revoke(self) -> Result<()> {
        let (client, bindings, removed) = self.load().await?;
        let mut granted = Grant::default();
        bindings.iter().flat_map(|binding| &binding.spec.grant).for_each(|grant| granted.add(grant));
        let namespaces = removed.namespaces.iter().filter(|name| !granted.namespaces.contains(name)).cloned();
        let kinds =
            removed.kinds.iter().filter(|kind| !granted.kinds.contains(kind)).map(ToString::to_string);
        if let Some(unknown) = namespaces.chain(kinds).next() {
            bail!(
                "nothing was changed: no grant to the team {} names {unknown}; see `windrose team list`",
                self.name
            );
        }
        for binding in &bindings {
            let remove = |stored: &mut Grant| {
                stored.namespaces.retain(|name| !removed.namespaces.contains(name));
                stored.kinds.retain(|kind| !removed.kinds.contains(kind));
            };
            update_grant(&client, binding, remove).await?;
        }
        Ok(())
    }

    /// Returns the team's bindings that `--set` selects, and the grant in the flags.
    async fn load(&self) -> Result<(Client, Vec<ManagedClusterSetBinding>, Grant)> {
        let Self { name, cluster_sets, .. } = self;
        let grant = self.grant.to_grant();
        ensure!(grant != Grant::default(), "give --target-namespace or --kind");
        let client = self.hub.connect().await?;
        let mut all = bindings(&client, name).await?;
        ensure!(
            !all.is_empty(),
            "there is no team {name}; `windrose team create {name} --set SET` sets it up"
        );
        if let Some(cluster_set) = cluster_sets
            .iter()
            .find(|cluster_set| all.iter().all(|binding| binding.name_any() != **cluster_set))
        {
            bail!(
                "the team {name} does not have the cluster set {cluster_set}; \
                 `windrose team create {name} --set {cluster_set}` adds it"
            );
        }
        all.retain(|binding| cluster_sets.is_empty() || cluster_sets.contains(&binding.name_any()));
        Ok((client, all, grant))
    }
}

impl GrantOptions {
    fn to_grant(&self) -> Grant {
        let mut sorted = Grant::default();
        sorted.add(&Grant { namespaces: self.namespaces.clone(), kinds: self.kinds.clone() });
        sorted
    }
}

impl HubKubeconfig {
    async fn connect(&self) -> Result<Client> {
        connect_with(load_config(self.kubeconfig.as_deref()).await?, None)
    }
}

/// The team's ManagedClusterSetBindings. An empty name means every team.
async fn bindings(client: &Client, team: &str) -> Result<Vec<ManagedClusterSetBinding>> {
    let all = Objects::of::<ManagedClusterSetBinding>(client).list(team, "").await;
    all.map_err(simplify_api_error).context("listing the hub's ManagedClusterSetBindings")
}

/// Edits the binding's grant, retrying on a conflict, and prints what the team then has on that cluster set.
async fn update_grant(
    client: &Client,
    binding: &ManagedClusterSetBinding,
    edit: impl Fn(&mut Grant),
) -> Result<()> {
    let bindings = Objects::of::<ManagedClusterSetBinding>(client);
    let key = Key::of(&binding.metadata);
    let mut binding = binding.clone();
    loop {
        let old = binding.spec.grant.clone().unwrap_or_default();
        let new = binding.spec.grant.insert(old.clone());
        edit(new);
        let patch = json!({"spec": {"grant": {"namespaces": new.namespaces, "kinds": new.kinds}}});
        if *new == old
            || bindings
                .merge(&key, Preconditions::of(&binding.metadata), patch)
                .await
                .map_err(simplify_api_error)?
                != WriteOutcome::Stale
        {
            let [team, cluster_set, namespaces, kinds] = cells(&binding);
            return output::line(format!(
                "team {team} on the set {cluster_set}: namespaces {namespaces}; further kinds {kinds}"
            ));
        }
        // A conflict is likely: the hub writes a new binding's status at about this time.
        binding = bindings
            .get(&key)
            .await
            .map_err(simplify_api_error)?
            .with_context(|| format!("the ManagedClusterSetBinding {key} was deleted meanwhile"))?;
    }
}

fn row(binding: &ManagedClusterSetBinding) -> Vec<String> {
    cells(binding).into()
}

fn cells(binding: &ManagedClusterSetBinding) -> [String; 4] {
    let team = binding.namespace().unwrap_or_default();
    let Grant { namespaces, kinds } = Grant::of_team(&team, &binding.spec.grant);
    let list = |words: Vec<String>| if words.is_empty() { "none".to_owned() } else { words.join(",") };
    [team, binding.name_any(), list(namespaces), list(kinds.iter().map(ToString::to_string).collect())]
}
