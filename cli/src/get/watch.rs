//! `windrose get --watch`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures::StreamExt;
use tonic::Status;

use super::listed::{ListQuery, Listed, ResourceChange};
use super::{Get, OutputFormat};
use crate::client::{GatewayClient, RECONNECT_DELAY, is_transient, rpc_error};
use crate::output::{self, Columns};

/// A namespace and a name.
type NamespacedName = (String, String);

/// Runs until it is interrupted or standard output is closed. Reconnects after a restart of any service.
pub(super) async fn run<T: Listed>(
    get: &Get,
    client: &GatewayClient,
    query: &ListQuery,
    names: &[String],
) -> Result<()> {
    let mut watch =
        WatchPrinter { get, names, shown: BTreeMap::new(), columns: Columns::default(), is_first: true };
    let mut has_begun = false;
    let mut is_disconnected = false;
    loop {
        let mut is_synced = false;
        let error = match watch.follow::<T>(client, query, &mut is_synced).await? {
            Ok(()) => return Ok(()),
            Err(error) => error,
        };
        has_begun |= is_synced;
        if !has_begun || !is_transient(&error) {
            return Err(rpc_error(error));
        }
        if is_synced || !is_disconnected {
            output::note(format!("{}; trying again", rpc_error(error)));
        }
        is_disconnected = true;
        tokio::time::sleep(RECONNECT_DELAY).await;
    }
}

/// Prints the changes of a watch, and remembers what it has printed across reconnects.
struct WatchPrinter<'a> {
    get: &'a Get,
    names: &'a [String],
    /// A hash of what was last printed for each resource, so that only changes are printed.
    shown: BTreeMap<NamespacedName, String>,
    columns: Columns,
    is_first: bool,
}

impl WatchPrinter<'_> {
    /// The outer error is the output's, and the inner one the stream's.
    async fn follow<T: Listed>(
        &mut self,
        client: &GatewayClient,
        query: &ListQuery,
        is_synced: &mut bool,
    ) -> Result<Result<(), Status>> {
        let mut changes = match T::watch(client, query.clone()).await {
            Ok(changes) => changes,
            Err(status) => return Ok(Err(status)),
        };
        let mut listing = BTreeMap::new();
        while !output::is_closed() {
            match changes.next().await.unwrap_or_else(|| Err(Status::unavailable("the stream has ended"))) {
                Err(status) => return Ok(Err(status)),
                Ok(ResourceChange::Exists(item)) if *is_synced => self.show(vec![item])?,
                Ok(ResourceChange::Exists(item)) => drop(listing.insert(key(&item), item)),
                Ok(ResourceChange::Deleted(deleted)) => {
                    let key = (deleted.namespace, deleted.name);
                    listing.remove(&key);
                    self.forget(&key);
                }
                Ok(ResourceChange::Synced) => {
                    *is_synced = true;
                    let gone: BTreeSet<_> =
                        self.shown.keys().filter(|key| !listing.contains_key(*key)).cloned().collect();
                    gone.iter().for_each(|key| self.forget(key));
                    self.show(std::mem::take(&mut listing).into_values().collect())?;
                }
            }
        }
        Ok(Ok(()))
    }

    fn show<T: Listed>(&mut self, mut items: Vec<T>) -> Result<()> {
        items.retain(|item| {
            let content = match self.get.output {
                OutputFormat::Yaml | OutputFormat::Json => item.documents().concat(),
                OutputFormat::Name => String::new(),
                OutputFormat::Table if self.get.subjects.kind().has_namespace() => item.cells().join("\n"),
                OutputFormat::Table => item.cells().join("\n") + &item.detail(),
                OutputFormat::Wide => {
                    item.cells().join("\n") + &item.detail() + &super::labels(&item.metadata())
                }
            };
            let key = key(item);
            let hash = windrose_api::hash::of_bytes(content);
            (self.names.is_empty() || self.names.contains(&key.1))
                && self.shown.insert(key, hash.clone()) != Some(hash)
        });
        if !items.is_empty() {
            self.get.print(&items, &mut self.columns, std::mem::take(&mut self.is_first))?;
        }
        Ok(())
    }

    fn forget(&mut self, key: &NamespacedName) {
        if self.shown.remove(key).is_some() {
            output::note(format!("{} is gone", self.get.subjects.kind().describe(&key.0, &key.1)));
        }
    }
}

fn key(item: &impl Listed) -> NamespacedName {
    let metadata = item.metadata();
    (metadata.namespace, metadata.name)
}
