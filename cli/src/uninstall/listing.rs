//! What `windrose uninstall` shows before it asks.

use std::collections::BTreeSet;

use anyhow::Result;
use windrose_api::message::truncated_list;
use windrose_controller::ErrorExt;
use windrose_operator::inventory::{ClusterInventory, InstallationInventory};

use crate::output;

/// More than an installation has of any kind. Only the lists that grow with the number of clusters are ever cut short.
const MAX_NAMES: usize = 25;

pub(super) fn print(inventory: &InstallationInventory) -> Result<()> {
    print_objects(&inventory.local, "    ")?;
    match &inventory.remote {
        None => Ok(()),
        Some(Ok((server, objects))) => {
            output::line(format!("    and on {server}:"))?;
            print_objects(objects, "      ")
        }
        Some(Err(error)) => output::line(format!(
            "    and all that it has on the cluster that it serves, unlisted: {}",
            error.one_line()
        )),
    }
}

fn print_objects(
    ClusterInventory { objects, custom_resource_counts: contents, namespaces }: &ClusterInventory,
    indent: &str,
) -> Result<()> {
    for (plural, names) in objects {
        output::line(format!("{indent}{plural}: {}", format_names(names)))?;
    }
    if !contents.is_empty() {
        let counts: Vec<_> = contents.iter().map(|(plural, count)| format!("{count} {plural}")).collect();
        output::line(format!("{indent}with the CRDs: {}", counts.join(", ")))?;
    }
    if !namespaces.is_empty() {
        output::line(format!("{indent}namespaces: {}", format_names(namespaces)))?;
    }
    Ok(())
}

fn format_names(names: &BTreeSet<String>) -> String {
    truncated_list(names, MAX_NAMES, names.len())
}
