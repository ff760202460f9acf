//! Renders a revision without stalling the watches or the Lease.

use std::sync::Arc;

use windrose_controller::Key;
use windrose_render::{ClustersWithFacts, Grants, RenderedRevision, Revision};

/// A revision's id and content.
pub(crate) type RevisionWithId = (Arc<str>, Arc<Revision>);

/// Like [`RenderedRevision::new`], but on a blocking thread unless the revision is uniform.
pub(crate) async fn render(
    replica_set: &Key,
    source: RevisionWithId,
    clusters: ClustersWithFacts,
    grants: Option<Grants>,
    earlier: Option<Arc<RenderedRevision>>,
) -> Result<Arc<RenderedRevision>, String> {
    let replica_set = replica_set.clone();
    let is_uniform = source.1.is_uniform();
    let render = move || {
        let rendered = RenderedRevision::new(&replica_set, source, &clusters, earlier.as_deref())?;
        Ok(Arc::new(rendered.with_grants(grants)))
    };
    if is_uniform {
        render()
    } else {
        tokio::task::spawn_blocking(render).await.map_err(|error| error.to_string())?
    }
}
