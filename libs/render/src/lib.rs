//! Makes one cluster's work from a revision and that cluster's facts. No I/O, no clock and no state.
//!
//! A [`Revision`] is compiled into a [`Renderer`]. The renderer picks from [`ClusterFacts`] the [`RenderInputs`] that
//! matter, and renders a work from those alone: first the overrides, then the share of replicas, then the values. Only
//! the shares depend on other clusters, and [`Renderer::render_all`] computes them. A [`RenderedRevision`] holds the
//! result for all of a rollout's clusters.
//!
//! Where a revision's manifests are in a bundle, the hub renders only to check and to hash. A work then names the
//! bundle, and [`expand`] makes the same changes to its contents, usually in the agent. A chart may have a bundle for
//! each kind of cluster, and a [`VariantChooser`] says which.
//!
//! Secrets that get data from the hub's own Secrets are rendered on the hub, and go into the work encrypted. That data
//! is no part of a revision.

mod bundled_spec;
mod bundled_works;
mod config_limits;
mod facts;
mod overrides;
mod rendered;
mod rendered_revision;
mod renderer;
mod revision;
mod sealed_secrets;
mod secret_refs;
mod selector;
mod split;
#[cfg(test)]
mod tests;
mod values;
mod variants;

pub use bundled_spec::{bundled_spec, expand};
pub use bundled_works::{BundleForm, OpenBundle};
pub use config_limits::check_config_limits;
pub use facts::{BundleSupport, ClusterFacts};
pub use rendered::{RenderedWork, RenderedWorks, UNBOUND_MESSAGE};
pub use rendered_revision::{ClustersWithFacts, Grants, RenderedRevision, RevisionSources};
pub use renderer::{RenderInputs, Renderer};
pub use revision::{Revision, content_hash};
pub use sealed_secrets::{SecretSource, WorkSecrets};
pub use secret_refs::{HubSecret, HubSecrets};
pub use values::{first_placeholder, placeholders};
pub use variants::{VariantChooser, VariantInputs};
