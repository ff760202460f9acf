//! What `windrose uninstall` shows before it asks.

use std::collections::BTreeSet;

use anyhow::Result;
use windrose_operator::inventory::{Holdings, Inventory};

use crate::output;

/// More than an installation has of any kind. Only the lists that grow with the number of clusters are ever cut short.
const NAMED: usize = 25;

pub(super) fn print(inventory: &Inventory) -> Result<()> {
    print_holdings(&inventory.home, "    ")?;
    match &inventory.served {
        None => Ok(()),
        Some(Ok((server, objects))) => {
            output::line(format!("    and on {server}:"))?;
            print_holdings(objects, "      ")
        }
        Some(Err(error)) => output::line(format!(
            "    and all that it has on the cluster that it serves, unlisted: {error:#}"
        )),
    }
}

fn print_holdings(Holdings { objects, contents, namespaces }: &Holdings, indent: &str) -> Result<()> {
    for (plural, names) in objects {
        output::line(format!("{indent}{plural}: {}", listed(names)))?;
    }
    if !contents.is_empty() {
        let counts: Vec<_> = contents.iter().map(|(plural, count)| format!("{count} {plural}")).collect();
        output::line(format!("{indent}with the CRDs: {}", counts.join(", ")))?;
    }
    if !namespaces.is_empty() {
        output::line(format!("{indent}namespaces: {}", listed(namespaces)))?;
    }
    Ok(())
}

fn listed(names: &BTreeSet<String>) -> String {
    let first = names.iter().take(NAMED).cloned().collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(NAMED) {
        0 => first,
        more => format!("{first}, and {more} more"),
    }
}
