//! Says what a change to a cluster's labels or taints would take off which clusters.

use std::collections::BTreeSet;

use tonic::Status;
use windrose_api::message::truncated_list;
use windrose_proto::v1::{self, ResourceName};

use crate::client::{GatewayClient, rpc_error};
use crate::kind::Kind;
use crate::output::{self, counted};
use crate::removal;

const SHOWN_ROLLOUTS: usize = 20;
const NAMED_PLACEMENTS: usize = 10;

/// `changed` is the cluster as a dry run has returned it. Editing a cluster needs neither the placement nor the fanout
/// service, nor permissions on rollouts, so a failure here is only a warning.
pub(super) async fn print_removals(client: &GatewayClient, changed: &v1::Cluster) {
    if let Err(status) = try_print(client, changed.document.clone()).await {
        output::note(format!("warning: cannot say which workloads this removes: {}", rpc_error(status)));
    }
}

async fn try_print(client: &GatewayClient, document: String) -> Result<(), Status> {
    let request = v1::ExplainClusterChangeRequest { document };
    let changes = client.placements().explain_cluster_change(request).await?.into_inner().changes;
    let narrowed = changes.iter().filter(|change| !change.removed.is_empty());
    let narrowed: BTreeSet<_> = narrowed.map(|change| qualified_name(change.placement.as_ref())).collect();
    if narrowed.is_empty() {
        output::note("no placement loses a cluster");
        return Ok(());
    }
    let total = narrowed.len();
    let names = truncated_list(narrowed, NAMED_PLACEMENTS, total);
    output::note(format!("deselected by {}: {names}", counted(total, "placement")));

    let request = v1::ExplainRemovalsRequest { changes };
    let response = client.rollouts().explain_removals(request).await?.into_inner();
    for removal in response.removals.iter().take(SHOWN_ROLLOUTS) {
        removal::print_cluster_removal(
            &format!("{} {}", Kind::Rollout, qualified_name(removal.rollout.as_ref())),
            removal,
        );
    }
    match response.removals.len().saturating_sub(SHOWN_ROLLOUTS)
        + usize::try_from(response.omitted_count).unwrap_or(0)
    {
        0 => {}
        more => output::note(format!("and {}", counted(more, "more rollout"))),
    }
    Ok(())
}

fn qualified_name(name: Option<&ResourceName>) -> String {
    name.map(|ResourceName { namespace, name }| format!("{namespace}/{name}")).unwrap_or_default()
}
