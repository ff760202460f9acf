//! An app, as one row.

use std::collections::BTreeMap;

use futures::{StreamExt, TryStreamExt, future};
use tonic::Status;
use windrose_api::work::{APP_LABEL, RolloutPhase, is_part};
use windrose_proto::v1::{Metadata, ResourceName, Rollout, RolloutSummary, View};

use super::ListedState;
use super::listed::{ListQuery, Listed, ResourceChange, ResourceChanges};
use crate::client::GatewayClient;
use crate::{app, source};

/// An app with its rollout or, if version 0.1.0 has split it, with several.
#[derive(Clone)]
pub(crate) struct ListedApp {
    name: String,
    pub parts: Vec<Rollout>,
}

impl ListedApp {
    /// The part whose state most needs attention.
    fn most_urgent(&self) -> Option<&Rollout> {
        self.parts.iter().min_by_key(|part| match ListedState::of(part) {
            ListedState::Phase(RolloutPhase::Failed)
            | ListedState::Degraded
            | ListedState::DeletionStuck
            | ListedState::RemovalBlocked => 0,
            ListedState::Phase(RolloutPhase::Waiting) => 2,
            ListedState::Phase(RolloutPhase::Complete) => 3,
            _ => 1,
        })
    }
}

impl Listed for ListedApp {
    const COLUMNS: &[&str] = &["AVAILABLE", "PROGRESSING", "DEGRADED", "STATE", "SOURCE"];

    async fn get(client: &GatewayClient, namespace: String, name: String) -> Result<Self, Status> {
        Ok(Self { parts: app::parts(client, &namespace, &name, View::Full).await?, name })
    }

    async fn list(client: &GatewayClient, query: &ListQuery) -> Result<Vec<Self>, Status> {
        let mut apps = AppIndex::default();
        for part in Rollout::list(client, &with_app_label(query.clone())).await? {
            apps.put(part);
        }
        Ok(apps.0.into_values().collect())
    }

    async fn watch(client: &GatewayClient, query: ListQuery) -> Result<ResourceChanges<Self>, Status> {
        let mut apps = AppIndex::default();
        let changes = Rollout::watch(client, with_app_label(query)).await?.try_filter_map(move |change| {
            future::ready(Ok(match change {
                ResourceChange::Exists(part) => apps.put(part).cloned().map(ResourceChange::Exists),
                ResourceChange::Deleted(part) => apps.remove(&part),
                ResourceChange::Synced => Some(ResourceChange::Synced),
            }))
        });
        Ok(changes.boxed())
    }

    fn metadata(&self) -> Metadata {
        let last = self.parts.iter().max_by_key(|part| app::name_of(part) == self.name);
        Metadata { name: self.name.clone(), ..last.map(Rollout::metadata).unwrap_or_default() }
    }

    fn documents(&self) -> Vec<&str> {
        self.parts.iter().map(|part| part.document.as_str()).collect()
    }

    fn cells(&self) -> Vec<String> {
        let counts = || self.parts.iter().map(|part| part.summary.unwrap_or_default());
        let most = |count: fn(RolloutSummary) -> i64| counts().map(count).max().unwrap_or(0);
        vec![
            format!(
                "{}/{}",
                counts().map(|summary| summary.available).min().unwrap_or(0),
                most(|summary| summary.desired_total)
            ),
            most(|summary| summary.progressing).to_string(),
            most(|summary| summary.degraded).to_string(),
            self.most_urgent().map(|part| ListedState::of(part).to_string()).unwrap_or_default(),
            self.parts
                .iter()
                .find_map(|part| part.source.as_ref())
                .map(|source| source::short_version(&source.version))
                .unwrap_or_default()
                .to_owned(),
        ]
    }

    fn detail(&self) -> String {
        self.most_urgent().map(Rollout::detail).unwrap_or_default()
    }
}

/// Groups rollouts into apps, keyed by the app's namespace and name.
#[derive(Default)]
struct AppIndex(BTreeMap<(String, String), ListedApp>);

impl AppIndex {
    fn put(&mut self, part: Rollout) -> Option<&ListedApp> {
        let mut metadata = part.metadata();
        let name = metadata.labels.remove(APP_LABEL).unwrap_or_default();
        if !is_part(&name, &metadata.name) {
            return None;
        }
        let app =
            self.0.entry((metadata.namespace, name.clone())).or_insert(ListedApp { name, parts: Vec::new() });
        app.parts.retain(|known| app::name_of(known) != metadata.name);
        app.parts.push(part);
        Some(app)
    }

    fn remove(&mut self, part: &ResourceName) -> Option<ResourceChange<ListedApp>> {
        let is_removed = |rollout: &Rollout| app::name_of(rollout) == part.name;
        let (key, app) = self
            .0
            .iter_mut()
            .find(|(key, app)| key.0 == part.namespace && app.parts.iter().any(is_removed))?;
        app.parts.retain(|rollout| !is_removed(rollout));
        if !app.parts.is_empty() {
            return Some(ResourceChange::Exists(app.clone()));
        }
        let key = key.clone();
        self.0.remove(&key);
        Some(ResourceChange::Deleted(ResourceName { namespace: key.0, name: key.1 }))
    }
}

fn with_app_label(query: ListQuery) -> ListQuery {
    let comma = if query.label_selector.is_empty() { "" } else { "," };
    ListQuery { label_selector: format!("{APP_LABEL}{comma}{}", query.label_selector), ..query }
}
