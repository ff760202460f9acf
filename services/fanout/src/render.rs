//! Reads what a revision names, and renders it without stalling the watches or the Lease.

use std::sync::Arc;

use windrose_controller::Key;
use windrose_hub_cache::{BundleStore, BundleStoreError};
use windrose_render::{
    ClustersWithFacts, Grants, OpenBundle, RenderedRevision, Revision, RevisionSources, SecretSource,
};

use crate::secrets::SecretSubscription;

/// A revision's id and content.
pub(crate) type RevisionWithId = (Arc<str>, Arc<Revision>);

/// Why a revision that refers to Secrets cannot be rendered, if [`secret_source`] has none.
pub(crate) const SECRETS_UNREADABLE: &str =
    "fanout cannot list the Secrets in the rollout's hub namespace; its log says why";

/// Whether the works of a revision depend on the clusters' facts.
pub(crate) fn needs_facts(replica_set: &Key, revision: &Revision) -> bool {
    !revision.is_uniform() || revision.runs_as(&replica_set.namespace) || revision.bundle().is_some()
}

/// The revision's bundles, unless `earlier` has all that rendering needs of them.
pub(crate) async fn open_bundles(
    bundles: &BundleStore,
    replica_set: &Key,
    (id, revision): &RevisionWithId,
    earlier: Option<&RenderedRevision>,
) -> Result<Vec<OpenBundle>, BundleStoreError> {
    match revision.bundle().filter(|_| earlier.is_none_or(|earlier| earlier.id != *id)) {
        Some(bundle) => bundles.open_all(&replica_set.namespace, &bundle).await,
        None => Ok(Vec::new()),
    }
}

/// The Secrets in the replica set's namespace. `None` if they cannot be listed.
pub(crate) async fn secret_source(
    bundles: &BundleStore,
    replica_set: &Key,
    subscription: SecretSubscription,
) -> Result<Option<SecretSource>, BundleStoreError> {
    let naming_key = bundles.naming_key().await?;
    let namespace = replica_set.namespace.clone();
    Ok(subscription.secrets().await.map(|secrets| SecretSource { namespace, secrets, naming_key }))
}

/// Like [`RenderedRevision::new`], but on a blocking thread unless every cluster gets the template as it is.
pub(crate) async fn render(
    replica_set: &Key,
    revision: RevisionWithId,
    sources: RevisionSources,
    clusters: ClustersWithFacts,
    grants: Option<Grants>,
    earlier: Option<Arc<RenderedRevision>>,
) -> Result<Arc<RenderedRevision>, String> {
    let replica_set = replica_set.clone();
    let is_copy = revision.1.is_uniform() && revision.1.bundle().is_none();
    let render = move || {
        let rendered = RenderedRevision::new(&replica_set, revision, sources, &clusters, earlier.as_deref())?;
        Ok(Arc::new(rendered.with_grants(grants)))
    };
    if is_copy {
        render()
    } else {
        tokio::task::spawn_blocking(render).await.map_err(|error| error.to_string())?
    }
}
