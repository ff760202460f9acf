//! Has the operator try new settings from inside the cluster, before they replace the agent's.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use windrose_install::agent::{CANDIDATE_SECRET, CHECK_ANNOTATION, CHECK_MAY_JOIN, CHECK_MEMBER};

use super::bootstrap::{self, Entries};
use crate::install::target::InstallTarget;
use crate::uninstall::delete;

/// Fails unless the entries reach the hub. Returns whether the agent stays a member with them, or must ask to join.
pub(super) async fn keeps_membership(
    target: &InstallTarget,
    namespace: &str,
    entries: Entries,
) -> Result<bool> {
    let candidate = bootstrap::secret(namespace, CANDIDATE_SECRET, entries);
    // An interrupted run may have left one, with the finding for other settings.
    delete(target, &candidate).await?;
    target.apply(&candidate).await?;
    let read_finding = async || {
        let live =
            target.get::<Secret>(namespace, CANDIDATE_SECRET).await?.context("the Secret was deleted")?;
        anyhow::Ok(live.annotations().get(CHECK_ANNOTATION).cloned())
    };
    let finding = async {
        let reason =
            "Waiting for the operator to try the new settings. One of version 0.1.0 needs a newer --image";
        target.wait(async || Ok(read_finding().await?.is_none().then(|| reason.to_owned()))).await?;
        read_finding().await
    };
    let finding = finding.await;
    delete(target, &candidate).await?;
    match finding?.unwrap_or_default().as_str() {
        CHECK_MEMBER => Ok(true),
        CHECK_MAY_JOIN => Ok(false),
        cause => {
            bail!("the agent keeps its settings, as the new ones do not work from this cluster: {cause}")
        }
    }
}
